"""Several roots that name or group their columns in different orders."""

import json
import pickle
from functools import partial

import fakes
import numpy as np
import pytest
from helpers import all_samples, assert_same

from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats.lerobot import LeRobotReader
from robofeed.storage.store import EpisodeStore

DATA = fakes.episodes([3, 2, 4, 3], cameras=0)
ARMS, SWAPPED = {"left": (0, 2), "right": (2, 4)}, {"left": (2, 4), "right": (0, 2)}
MOTORS = [f"motor_{place}" for place in range(4)]
samples = partial(all_samples, "lerobot")


class TestColumnNames:
    def named(self, root, names, order=(0, 1, 2)):
        data = [fakes.Episode(e.states[:, order], e.actions, []) for e in DATA]
        features = {STATE: {"dtype": "float32", "shape": [3], "names": names}}
        return fakes.write_lerobot(root, data, info={"features": features})

    @pytest.mark.parametrize(
        "names", [list("cab"), [list("cab")], {"motors": list("cab")}, {"a": 1, "b": 2, "c": 0}]
    )
    def test_columns_line_up_by_name_in_the_first_roots_order(self, tmp_path, names):
        roots = [
            self.named(tmp_path / "a", list("abc")),
            self.named(tmp_path / "b", names, (2, 0, 1)),
        ]
        for chosen in (roots, roots[::-1]):
            assert_same(samples(chosen)[STATE], samples(chosen[0])[STATE].repeat(2, 1, 1))
        own = create("lerobot", root=roots[0], val_fraction=0).stats[STATE]["max"]
        other = create("lerobot", root=roots[0], stats_dir=roots[1]).stats[STATE]["max"]
        assert other.tolist() == own.tolist() == [3, 3, 302]

    def test_other_names_warn_and_the_same_name_in_another_place_raises(self, tmp_path, caplog):
        first = self.named(tmp_path / "a", list("abc"))
        assert len(samples([first, self.named(tmp_path / "b", list("xyz"))])[STATE]) == 24
        assert "['x', 'y', 'z'], and are taken for ['a', 'b', 'c']" in caplog.text
        with pytest.raises(DatasetError, match="expected 'a', 'b', 'c', found 'b', 'x', 'c'"):
            samples([first, self.named(tmp_path / "c", list("bxc"))])

    def arms(self, root, values, names=None, groups=None):
        (data,) = fakes.episodes([2], cameras=0)
        data.actions = np.float32([values] * 2)
        features = {ACTION: {"dtype": "float32", "names": names}}
        fakes.write_lerobot(root, [data], info={"features": features})
        if groups:
            spans = {name: {"start": a, "end": b} for name, (a, b) in groups.items()}
            (root / "meta/modality.json").write_text(json.dumps({"action": spans}))
        return root

    @pytest.mark.parametrize(
        ("first", "second", "names"),
        [
            (
                ([1, 2, 3, 4], {"left": ["j", "grip"], "right": ["j", "grip"]}),
                ([4, 3, 1, 2], {"right": ["grip", "j"], "left": ["j", "grip"]}),
                None,
            ),
            (([1, 2, 3, 4], None, ARMS), ([3, 4, 1, 2], None, SWAPPED), None),
            (([1, 2, 3, 4], MOTORS, ARMS), ([3, 4, 1, 2], MOTORS, SWAPPED), tuple(MOTORS)),
            (([1, 2, 3, 4], list("agbg")), ([1, 2, 3, 4], list("agbg")), None),
            (([1, 2, 3, 4], list("abgg")), ([1, 2, 3, 4], list("cdgg")), None),
            (([1, 2, 3, 4], None, {"g": (2, 4)}), ([1, 2, 3, 4], None, {"g": (2, 3)}), None),
        ],
    )
    def test_groups_line_up_what_names_do_not(self, tmp_path, first, second, names):
        roots = [self.arms(tmp_path / "a", *first), self.arms(tmp_path / "b", *second)]
        assert samples(roots)[ACTION][:, 0].tolist() == [[1, 2, 3, 4]] * 4
        module = create("lerobot", root=roots[0], stats_dir=roots[1])
        assert module.stats[ACTION]["max"].tolist() == [1, 2, 3, 4]
        assert module.features[ACTION].names == names
        sent = pickle.dumps(module.data.column_order.names)
        assert b"Reader" not in sent
        other = EpisodeStore([LeRobotReader(roots[1])], column_names=pickle.loads(sent))
        assert other.read(ACTION, 0).tolist() == [[1, 2, 3, 4]] * 2

    @pytest.mark.parametrize(
        ("first", "second", "message"),
        [
            ([list("agbg")], [list("bgag")], "expected 'a', 'g', 'b', 'g', found 'b', 'g', 'a'"),
            ([None, ARMS], [None, {"left": (1, 3)}], r"'left': \[0, 1\].*found {'left': \[1, 2\]}"),
        ],
    )
    def test_an_order_that_nothing_settles_is_refused(self, tmp_path, first, second, message):
        roots = [
            self.arms(tmp_path / n, range(4), *own) for n, own in (("a", first), ("b", second))
        ]
        with pytest.raises(DatasetError, match=message):
            samples(roots)
