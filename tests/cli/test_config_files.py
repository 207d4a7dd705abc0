"""What people type into a config, and YAML would take for something else."""

from pathlib import Path

import fakes
import pytest
import yaml

from robofeed.cli import main


def write_config(tmp_path, *lines, name="lerobot"):
    options = [f"root: {fakes.write_lerobot(tmp_path / 'data')}", *lines]
    text = f"data:\n  class_path: {name}\n  init_args:\n" + "".join(f"    {o}\n" for o in options)
    Path("run.yaml").write_text(text, "utf-8")
    return "run.yaml"


def test_leading_zeros_make_no_octal_number(tool, tmp_path):
    config = write_config(tmp_path, "include: [000008, 000010, 000011]", "val_fraction: 0")
    assert tool("inspect", config, "--json")["split"]["train"] == ["8", "10", "11"]
    tool("fit", "-c", config, "--trainer.max_steps=1")
    printed = yaml.safe_load(Path("lightning_logs/version_0/config.yaml").read_text())
    assert list(map(int, printed["data"]["init_args"]["include"])) == [8, 10, 11]


def test_an_emoji_reaches_the_tools(tool, tmp_path):
    report = tool("inspect", write_config(tmp_path, r'default_task: "pick\x92 🍎"'), "--json")
    assert report["config"]["data"]["init_args"]["default_task"] == "pick\x92 🍎"


def test_a_key_that_stands_twice_is_named(tool, tmp_path):
    config = write_config(tmp_path, "where: length > 5", "where: length < 3")
    with pytest.warns(UserWarning, match="'where' stands in lines 5 and 6"):
        assert tool("inspect", config, "--json")["episodes"] == 2


@pytest.mark.parametrize("command", [["inspect"], ["fit", "-c"]])
@pytest.mark.parametrize(
    ("name", "line", "message"),
    [("lerobot", "where: ! keep", "line 5, found a '!'"), ("LeRobot", "seed: 1", "in lower case")],
)
def test_what_cannot_be_meant_is_refused(tool, tmp_path, capsys, command, name, line, message):
    assert main([*command, write_config(tmp_path, line, name=name)]) == 2
    assert message in capsys.readouterr().err
