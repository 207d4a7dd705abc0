import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robofeed.storage import Cache
from robofeed.storage.notes import Notes, append_lines, collecting_lines
from robofeed.storage.parts import Parts, episode_bounds, held


@pytest.fixture
def computed():
    return []


@pytest.fixture
def parts(computed):
    def compute(start, stop):
        computed.append((start, stop))
        return (np.full((2, 3), row, np.float16) for row in range(start, stop))

    return Parts(Cache(), "rows", np.array([0, 2, 4, 6, 7]), compute)


def rows(blocks):
    return [block.tolist() for block in blocks]


def test_only_the_missing_are_computed_and_neighbours_at_once(parts, computed):
    parts.write(2, 4)
    parts.write(2, 4)
    assert parts.missing() == [(0, 2), (4, 6), (6, 7)]
    assert rows(parts.blocks()) == [[[row] * 3] * 2 for row in range(7)]
    assert computed == [(2, 4), (0, 2), (4, 7)]


def test_a_part_that_is_cut_or_changed_anywhere_is_computed_again(parts):
    expected = rows(parts.blocks())
    parts.write(2, 4)
    content = (path := parts.folder / "2-4").read_bytes()
    for place, byte in enumerate(content):
        changed = content[:place] + bytes([byte ^ 1]) + content[place + 1 :]
        for damaged in (content[:place], changed, content[:place].ljust(len(content), b"\0")):
            path.write_bytes(damaged)
            assert rows(parts.blocks()) == expected


def test_a_failed_part_leaves_nothing():
    def fail(*_):
        yield np.zeros(3)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        (parts := Parts(Cache(), "rows", np.arange(2), fail)).write(0, 1)
    assert list(parts.folder.iterdir()) == []


@pytest.mark.parametrize("most_bytes", [0, 30, 1000])
def test_held_blocks_are_computed_at_once_and_come_back(tmp_path, most_bytes):
    blocks = iter(np.arange(12).reshape(4, 3))
    kept = held(blocks, most_bytes, tmp_path)
    assert (list(blocks), list(tmp_path.iterdir())) == ([], [])
    assert rows(kept) == np.arange(12).reshape(4, 3).tolist()


@given(st.lists(st.integers(1, 30), min_size=1), st.integers(1, 40), st.integers(1, 20))
def test_bounds_cover_all_rows_and_cut_only_long_episodes(lengths, size, longest):
    bounds, ends = episode_bounds(np.array(lengths), size, longest), np.cumsum([0, *lengths])
    assert (bounds[0], bounds[-1]) == (0, sum(lengths))
    assert 0 < np.diff(bounds).min() <= np.diff(bounds).max() <= size + longest
    assert not ((bounds - ends[ends.searchsorted(bounds, "right") - 1]) % longest).any()


def test_notes_that_were_collected_reach_a_reader_that_is_already_open(tmp_path):
    (path := tmp_path / "file").touch()
    early = Notes(tmp_path)
    assert early.about(path, "first", lambda: 1) == 1
    with collecting_lines() as lines:
        for topic in ("second", "third"):
            Notes(tmp_path).about(path, topic, lambda: "worker")
    assert early.about(path, "second", lambda: "caller") == "caller"
    append_lines(lines)
    assert early.about(path, "third", lambda: "caller") == "worker"
