"""What a worker does for an export: one part's files, and the statistics of its episodes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...episodes.errors import mismatch
from ...formats.lerobot.writer import COUNTERS, Design, Part, blocks_of, write_part
from ...storage.staging import Staging
from ..preparing.tasks import Seen
from .features import written_name
from .source import Steps
from .stats import described, histogram_of, image_stats, number_stats


@dataclass(frozen=True, repr=False)
class PartTask:
    """It may run more than once.

    Attributes:
        episodes: The part's episodes, as the source numbers them.
        facts: For each feature by its served name, what its values follow from for the caller.
    """

    job: Seen
    episodes: np.ndarray
    facts: Mapping[str, object]
    design: Design
    part: Part
    staging: Staging

    def __call__(self) -> None:
        design, part = self.design, self.part
        sources = self._sources()
        histograms = defaultdict[tuple[str, int], Any](int)

        def read(name: str, place: int, steps: np.ndarray) -> np.ndarray:
            if name in COUNTERS:
                return part.counter(name, design.fps, place, steps)
            values = sources[name](int(self.episodes[place]), steps)
            if design.features[name].is_image:
                histograms[name, place] += histogram_of(values)
            return values

        def of_episode(place: int, length: int) -> dict[str, Any]:
            def blocks(name: str, size: int) -> Any:
                return (read(name, place, steps) for steps in blocks_of(length, size))

            numbers = {
                name: number_stats(partial(blocks, name, feature.step_bytes))
                for name, feature in described(design).items()
            }
            return numbers | {name: image_stats(histograms[name, place], length) for name in images}

        names = write_part(design, part, read, self.staging.create)
        images, places = dict.fromkeys(name for name, _ in histograms), range(len(part.lengths))
        result = {
            "stats": list(map(of_episode, places, part.lengths.tolist())),
            "histograms": {
                n: np.sum([histograms[n, p] for p in places], 0).tolist() for n in images
            },
        }
        self.staging.finish_part(part.number, names, result)

    def _sources(self) -> dict[str, Steps]:
        if not self.staging.folder.is_dir():
            expected, fix = "workers that share it", "Export to a path that all machines have."
            raise mismatch(self.staging.folder.parents[1], "out", expected, "one without", fix)
        with (job := self.job()).lock:
            data = job.opened.data
            for name in (name for name, facts in self.facts.items() if data.facts(name) != facts):
                expected, fix = "the files that the export began with", "Export again."
                raise mismatch(data.where, repr(name), expected, "others", fix)
            return {written_name(name): Steps(job.opened, name) for name in self.facts}
