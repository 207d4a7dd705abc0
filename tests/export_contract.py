"""What every format promises an export."""

import numpy as np

from robofeed.formats.lerobot.writer import COUNTERS
from robofeed.pipeline import Feed


class ExportContract:
    def test_an_export_gives_every_number_and_pixel_back(self, root, tmp_path):
        source = self.module(root, max_episodes=3).feed
        copy = Feed(root=source.export(tmp_path / "out", fps=10, codec="png"))
        assert copy.plain_table().get("source_id") == source.episodes
        assert copy.data.cameras == source.data.cameras
        numbers = [n for n, own in source.features.items() if own.is_numeric and n not in COUNTERS]
        for new, old in zip(copy.episodes, source.episodes, strict=True):
            for name in [*numbers, *source.data.cameras]:
                found, expected = copy.episode(new)[name], source.episode(old)[name]
                np.testing.assert_array_equal(found.ravel(), expected.ravel(), name, strict=True)
