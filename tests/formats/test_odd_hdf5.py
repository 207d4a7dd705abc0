"""HDF5 files with odd names, links and types: what is not read is named."""

import fakes
import h5py
import pytest
from helpers import all_samples, assert_same

from robofeed.datamodules import create
from robofeed.episodes import DatasetError

DATA = fakes.episodes([3, 2], cameras=1)


@pytest.mark.parametrize(
    ("name", "group"),
    [("aloha", "/"), ("arrays", "/"), ("d4rl", "/"), ("robomimic", "data/demo_0")],
)
def test_a_name_that_is_not_utf8_spoils_nothing_else(tmp_path, name, group):
    expected = all_samples(name, fakes.WRITERS[name.replace("arrays", "aloha")](tmp_path, DATA))
    with h5py.File(min(tmp_path.iterdir()), "r+") as file:
        file[group][b"temp\xe9rature"], file[group].attrs[b"op\xe9rateur"] = 1.0, "Ann"
    assert_same(all_samples(name, tmp_path), expected)
    assert len(create(name, root=tmp_path).table) == 2


@pytest.mark.parametrize("link", [h5py.ExternalLink("gone", "x"), h5py.SoftLink("/gone")])
def test_a_dangling_link_in_place_of_an_episode_is_named(tmp_path, link):
    with h5py.File(fakes.write_robomimic(tmp_path, DATA) / "demos.hdf5", "r+") as file:
        del file["data/demo_1"]
        file["data/demo_1"] = link
    with pytest.raises(DatasetError, match="'data/demo_1': expected data in.*a link to '/?gone"):
        create("robomimic", root=tmp_path).setup("fit")


@pytest.mark.parametrize("key", ["observations/images/0", "observations"])
def test_arrays_names_a_link_that_may_hide_a_camera(tmp_path, caplog, key):
    for path in fakes.write_aloha(tmp_path, DATA).iterdir():
        with h5py.File(path, "r+") as file:
            del file[key]
            file[key] = h5py.ExternalLink("other.bin", "x")
    for _ in ("first start", "from notes"):
        caplog.clear()
        create("arrays", root=tmp_path).setup("fit")
        assert caplog.text.count(f"left out {key!r}") == 1
        assert "a link to 'other.bin:x'" in caplog.text
