"""The files beside an episode, and how a `*` finds them."""

import fakes
import numpy as np
import pytest
from fakes.arrays import write_file

from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.formats.arrays.beside import Listings
from robofeed.storage.files import files_in


@pytest.mark.parametrize(
    "pattern",
    ["e1_*.json", "e1*.json", "*_e1.json", "*e1*.json", "[[]e]*.json", "*[1_]a.json"],
)
def test_a_listing_matches_as_a_glob_does(tmp_path, pattern):
    for name in [
        "e1_a.json",
        "e1_b.JSON",
        "e10_a.json",
        "a.b_e1.json",
        "._e1.json",
        "e1_a.txt",
        "[e]1.json",
    ]:
        (tmp_path / name).touch()
    assert Listings().matches(tmp_path, pattern) == files_in(tmp_path, pattern)


def test_a_folder_is_listed_once(tmp_path):
    listings = Listings()
    (tmp_path / "e1_a.json").touch()
    assert listings.matches(tmp_path, "e0_*.json") == []
    (tmp_path / "e1_b.json").touch()
    assert listings.matches(tmp_path, "e1_*.json") == [tmp_path / "e1_a.json"]


def test_each_episode_finds_its_own_file_and_each_start_looks_again(tmp_path):
    for number in (1, 10):
        write_file(tmp_path / f"e{number}.npz", {"action": np.ones((3, 2))})
    for number, expected in ((1, [1]), (10, [1, 10])):
        (tmp_path / f"e{number}_meta.json").write_text(f'{{"take": {number}}}')
        table = create("arrays", root=tmp_path, metadata="{stem}_*.json").table
        assert table["take"].dropna().tolist() == expected


@pytest.mark.parametrize("pattern", ["E1_*", "E1_a.*"])
def test_a_star_may_stand_for_the_suffix(tmp_path, pattern):
    (tmp_path / "E1_a.JSON").touch()
    assert Listings().matches(tmp_path, pattern) == [tmp_path / "E1_a.JSON"]
    assert Listings().matches(tmp_path / "absent", pattern) == []


@pytest.mark.parametrize(
    ("times", "is_sound"),
    [([0, 1, 2, 3, 4], True), ([0, 1, 2.6, 3, 4], True), ([0, 1, 3, 4, 5], False)],
)
def test_drop_last_spares_only_frames_that_are_missing_at_the_end(tmp_path, times, is_sound):
    np.savez(tmp_path / "a.npz", state=np.ones((6, 2)), action=np.ones((6, 2)))
    fakes.write_numbered_video(tmp_path / "a.mp4", range(5), times=times)
    module = create("arrays", root=tmp_path, videos={"top": "{stem}.mp4"}, drop_last=1)
    if is_sound:
        frames = module.episode("a.npz")["observation.images.top"]
        assert fakes.frame_numbers(frames).tolist() == list(range(5))
    else:
        with pytest.raises(DatasetError, match="found 5, with a gap before frame 2"):
            module.setup("fit")
