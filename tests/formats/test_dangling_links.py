"""A link to nothing must not pass for a file that the dataset never had."""

import fakes
import pytest
from fakes.d4rl import write_d4rl
from fakes.lerobot import write_lerobot
from helpers import all_samples

from robofeed.datamodules import create
from robofeed.episodes import DatasetError


def write_v2(root):
    return write_lerobot(root, version="v2.1")


@pytest.mark.parametrize(
    ("name", "write", "file"),
    [
        ("stitched", fakes.write_stitched, "normalization.npz"),
        ("d4rl", write_d4rl, "hopper-val.hdf5"),
        ("trajectory", fakes.write_trajectory, "seq_lengths.pkl"),
        ("aloha", fakes.write_aloha, "instructions.json"),
        ("lerobot", write_v2, "meta/tasks.jsonl"),
    ],
)
def test_in_place_of_an_optional_file(tmp_path, name, write, file):
    (link := write(tmp_path) / file).unlink(missing_ok=True)
    link.symlink_to("gone")
    with pytest.raises(DatasetError, match=f"{file}: .*a link to gone, which is not there"):
        all_samples(name, tmp_path)
        create(name, root=tmp_path).table  # noqa: B018


def test_in_place_of_a_shard(tmp_path):
    fakes.write_memmap(tmp_path / "a")
    (tmp_path / "b").symlink_to("gone")
    with pytest.warns(UserWarning, match="b links to nothing"):
        assert len(create("memmap", root=tmp_path).episodes) == 12
