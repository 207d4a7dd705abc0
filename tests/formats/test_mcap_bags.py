"""Which files make a ROS 2 bag, and what its metadata says."""

import fakes
import pytest
import yaml
from fakes.mcap import (
    commands,
    messages_of,
    write_bag,
    write_file,
)
from helpers import first_bag
from mcap.writer import CompressionType

from robofeed.datamodules import McapDataModule, detect
from robofeed.episodes import STATE, DatasetError

DATA = fakes.episodes([3, 2, 4])
(LONG,) = fakes.episodes([20])


def test_a_split_bag_is_one_episode(tmp_path):
    bag, messages = write_bag(tmp_path / "train/run", messages_of(LONG)[:30]), messages_of(LONG)
    write_file(bag / "run_1.mcap", messages[30:], compression=CompressionType.NONE)
    content = yaml.safe_load((bag / "metadata.yaml").read_text())
    content["rosbag2_bagfile_information"]["relative_file_paths"].append("run/run_1.mcap")
    (bag / "metadata.yaml").write_text(yaml.safe_dump(content), "utf-16", newline="\r\n")
    write_file(tmp_path / "val/b.mcap", messages, {"success": "true"})
    (tmp_path / "val/metadata.yaml").write_text("robot: not a bag")
    module = McapDataModule(tmp_path)
    assert (module.train_episodes, module.val_episodes) == (["train/run"], ["val/b.mcap"])
    assert module.episode("train/run")[STATE].tolist() == LONG.states.tolist()
    assert (module.episode("train/run")["observation.images.0"] == LONG.frames[0]).all()
    assert (module.table.operator[0], module.table.success[1]) == ("left-handed", True)
    (bag / "run_1.mcap").unlink()
    with pytest.raises(DatasetError, match="metadata.yaml: run_1.mcap: expected this file"):
        McapDataModule(tmp_path).setup("fit")
    (bag / "metadata.yaml").write_text("")
    with pytest.raises(DatasetError, match="metadata.yaml: .*ros2 bag reindex"):
        McapDataModule(tmp_path).setup("fit")
    assert McapDataModule(tmp_path, exclude="train/*").episodes == ["val/b.mcap"]


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"storage": "SQLITE3", "compression": "NONE"}, "sqlite3"),
        ({"compression": "FILE"}, "mcap with each file compressed"),
        ({"compression": "MESSAGE"}, "mcap with each message compressed"),
    ],
)
def test_other_storage_says_how_to_convert_it(tmp_path, options, found):
    write_bag(tmp_path / "bag", commands(2), **options)
    assert detect(tmp_path) == "mcap"
    with pytest.raises(DatasetError, match=f"expected mcap, found {found}. .*ros2 bag convert"):
        first_bag(tmp_path)


def test_a_stray_recording_does_not_hide_another_format(tmp_path):
    write_file(fakes.write_aloha(tmp_path, DATA) / "a.mcap", commands(2))
    assert detect(tmp_path) == "aloha"


def test_an_edit_to_a_bags_custom_data_reaches_the_table(tmp_path):
    path = write_bag(tmp_path / "run", commands(2)) / "metadata.yaml"
    assert McapDataModule(tmp_path, val_fraction=0).table.operator[0] == "left-handed"
    path.write_text(path.read_text().replace("left-handed", "another"))
    assert McapDataModule(tmp_path, val_fraction=0).table.operator[0] == "another"


def test_a_bag_whose_files_contradict_its_metadata_is_named(tmp_path, caplog):
    caplog.set_level("WARNING")
    bag = write_bag(tmp_path / "run", commands(5))
    (listed,) = bag.glob("*.mcap")
    write_file(bag / "other_1.mcap", commands(2))
    assert len(McapDataModule(tmp_path).episodes) == 2 and not caplog.messages
    write_file(listed, commands(3))
    write_file(bag / "run_1.mcap", commands(2))
    assert McapDataModule(tmp_path).episodes == ["run", "run/other_1.mcap", "run/run_1.mcap"]
    short, stray = caplog.messages
    assert "of 'run' counts 5 messages, but its files hold 3" in short
    assert "'run/run_1.mcap' is named like a part of its folder's bag, but metadata.yaml" in stray


def test_a_bag_that_has_lost_its_only_file_is_an_error(tmp_path):
    for name in "ab":
        write_bag(tmp_path / name, commands(2))
    (tmp_path / "b/b.mcap").unlink()
    (tmp_path / "metadata.yaml").write_text("another: [program's")
    with pytest.raises(DatasetError, match="metadata.yaml: b.mcap: expected this file"):
        first_bag(tmp_path)
    assert McapDataModule(tmp_path, skip_broken=True).episodes == ["a"]


@pytest.mark.parametrize("name", ["b.db3", "run_0.db3", "run_0.mcap.zstd"])
def test_a_killed_bag_in_other_storage_is_an_error(tmp_path, name):
    write_bag(tmp_path / "a", commands(2))
    killed = write_bag(tmp_path / "b", commands(2), storage="SQLITE3", compression="NONE")
    (killed / "metadata.yaml").unlink()
    (killed / "b.db3").rename(killed / name)
    with pytest.raises(DatasetError, match=f"{name}: storage: expected mcap.*ros2 bag reindex"):
        first_bag(tmp_path)
    assert McapDataModule(tmp_path, skip_broken=True).episodes == ["a"]


def test_a_converted_or_unrelated_database_is_no_error(tmp_path, caplog):
    caplog.set_level("WARNING")
    write_file(tmp_path / "run_0.mcap", commands(2))
    for name in ("run_0.db3", "index.db3"):
        (tmp_path / name).touch()
    assert McapDataModule(tmp_path).episodes == ["run_0.mcap"]
    (warning,) = caplog.messages
    assert "left out a file" in warning and "index.db3" in warning
