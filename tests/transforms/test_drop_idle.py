import fakes
import numpy as np
import pytest
from helpers import all_samples, anchors
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import SequenceCollator, WindowCollator
from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE, AnchorRanges, DatasetError
from robofeed.transforms import DropIdle, Processor, RelativeActions, TrimIdle


def write(root, *positions):
    data = fakes.episodes(list(map(len, positions)), cameras=0)
    for episode, own in zip(data, positions, strict=True):
        episode.states[:] = np.array(own)[:, None]
    return fakes.write_stitched(root, data)


def test_idle_steps_anchor_nothing_and_chunks_still_cross_them(tmp_path):
    root = write(tmp_path, [0, 0, 1, 1, 1, 2, 3, 3], [5, 6])
    batch = all_samples("stitched", root, transforms=[DropIdle(0)], collate=WindowCollator(1, 4))
    assert anchors(batch) == [(0, 0), (0, 2), (0, 5), (0, 6), (1, 0), (1, 1)]
    assert batch[ACTION][1, :, 1].tolist() == [2.5, 3.5, 4.5, 5.5]


def test_it_narrows_a_collators_own_anchors_and_follows_trimming(tmp_path):
    root = write(tmp_path, [0, 0, 0, 1, 1, 2, 3, 4])
    options = {"transforms": [DropIdle(), TrimIdle()], "collate": SequenceCollator(3)}
    assert all_samples("stitched", root, **options).actions[:, 0, 1].tolist() == [2.5, 3.5, 5.5]


def by_the_recipe(velocities):
    """Step by step: pauses of 7 go, stretches under 16 go, and the others lose 10 steps."""
    idle = [t > 0 and abs(v - velocities[t - 1]) < 1e-3 for t, v in enumerate(velocities)]
    marks = "".join(".i"[int(flag)] for flag in idle)
    paused = ["i" * 7 in marks[max(0, t - 6) : t + 7] and idle[t] for t in range(len(idle))]
    kept, stretch = [], []
    for t, is_paused in enumerate([*paused, True]):
        if is_paused:
            kept, stretch = kept + stretch[:-10] * (len(stretch) >= 16), []
        else:
            stretch.append(t)
    return kept


def test_the_droid_filter_keeps_what_openpis_recipe_keeps(tmp_path):
    random = np.random.default_rng(0)
    moves = [
        np.concatenate([np.full(random.integers(1, 22), run % 2) for run in range(8)])
        for _ in range(20)
    ]
    velocities = [np.cumsum(own * 2e-3 + 4e-4) for own in moves]
    batch = all_samples(
        "stitched", write(tmp_path, *velocities), transforms=[DropIdle.droid(STATE)]
    )
    expected = [(e, t) for e, own in enumerate(velocities) for t in by_the_recipe(own)]
    assert anchors(batch) == expected
    assert 100 < len(expected) < sum(map(len, moves)) / 2


def test_statistics_of_windows_follow_the_anchors_and_the_robot_is_not_affected(tmp_path):
    root, options = write(tmp_path, [0, 0, 0, 1]), {"val_fraction": 0}
    relative = RelativeActions(state_columns=[0, 1])
    plain = create("stitched", root=root, transforms=[relative], **options)
    assert plain.stats[ACTION]["mean"][1] == 1.75
    data = create("stitched", root=root, transforms=[relative, DropIdle()], **options)
    assert data.stats[ACTION]["mean"][1] == 1.5
    data.processor().save("processor.json")
    assert Processor.load("processor.json").action([0.0, 0], {STATE: [1, 1, 1]})[1] == 2.5


def test_data_that_never_moves_is_an_error(tmp_path):
    data = create("stitched", root=write(tmp_path, [0] * 4), transforms=[DropIdle(min_active=2)])
    with pytest.raises(DatasetError, match="expected steps that are not idle, found none"):
        data.setup("fit")


MASKS = st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=3, max_size=3)


@given(MASKS, MASKS)
def test_anchors_within_others_are_the_common_ones(first, second):
    def ranges(mask):
        episodes, edges = np.nonzero(np.diff(mask, prepend=False, append=False))
        return AnchorRanges(edges[::2], edges[1::2], episodes[::2])

    common = ranges(first).within(ranges(second))
    found = np.stack(common.locate(np.arange(len(common))), 1)
    assert found.tolist() == np.argwhere(np.logical_and(first, second)).tolist()
