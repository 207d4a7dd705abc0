"""MCAP files that are cut, damaged, or made to run code."""

from pathlib import Path

import pytest
import yaml
from fakes.mcap import commands, write_bag, write_file
from helpers import first_bag
from mcap.reader import NonSeekingReader, make_reader
from rosbags.interfaces import Nodetype

from robofeed.episodes import ACTION, DatasetError
from robofeed.formats.mcap.schemas import harmless


@pytest.mark.parametrize("tail", [b"", bytes(5000)])
def test_a_cut_file_gives_its_whole_chunks_under_skip_broken(tmp_path, tail, caplog):
    path = write_file(tmp_path / "a.mcap", commands(60), chunk_size=300)
    path.write_bytes((cut := path.read_bytes()[:2000]) + tail)
    Path("plain.mcap").write_bytes(cut)
    whole = []
    with Path("plain.mcap").open("rb") as file, pytest.raises(Exception):  # noqa: B017
        for *_, message in NonSeekingReader(file).iter_messages(log_time_order=False):
            whole.append(message)
    assert 5 < len(whole) < 60
    episode = first_bag(path, skip_broken=True)
    assert episode[ACTION][:, 0].tolist() == list(range(len(whole)))
    assert "'a.mcap' is cut" in caplog.text
    with pytest.raises(DatasetError, match="a.mcap: file: .* a cut one. Set skip_broken"):
        first_bag(path)


def test_a_damaged_byte_gives_the_same_data_or_an_error(tmp_path):
    content = write_file(tmp_path / "a.mcap", commands(6), chunk_size=300).read_bytes()
    errors = 0
    for place in range(0, len(content), 23):
        path = tmp_path / f"{place}.mcap"
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :])
        try:
            assert first_bag(path)[ACTION][:, 0].tolist() == list(range(6)), place
        except DatasetError as error:
            errors += path.name in str(error)
    assert errors > 10


def test_a_chunk_that_a_damaged_byte_hides_is_missed(tmp_path):
    path = write_file(tmp_path / "a.mcap", commands(20), chunk_size=300)
    with path.open("rb") as file:
        last = make_reader(file).get_summary().chunk_indexes[-1].chunk_start_offset
    content = bytearray(path.read_bytes())
    content[last] = 0x86
    path.write_bytes(content)
    with pytest.raises(DatasetError, match="counts 20 messages"):
        first_bag(path)


CODE = "open('ran','w')"


@pytest.mark.parametrize(
    ("name", "language", "text"),
    [
        (f'a/msg/B"""+{CODE}+"""', "ros2msg", "float64 data"),
        ("a/msg/B", "ros2msg", f"float64 data={CODE}"),
        (
            "a/msg/B",
            "ros2idl",
            f'module a {{ module msg {{ struct B {{ double data["{CODE}"]; }}; }}; }};',
        ),
        ("a/msg/B", "ros2msg", "string[999999999] data"),
        ("a/msg/B", "ros2msg", "B data"),
    ],
)
def test_a_schema_runs_no_code(tmp_path, name, language, text):
    message = name, language, text.encode(), "cdr", b"\0\1\0\0" + bytes(8)
    with pytest.raises(DatasetError, match="'/a': .* found a schema that does not parse"):
        first_bag(write_file(tmp_path / "a.mcap", [("/a", 0, message)]), keys={ACTION: "/a.data"})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "field",
    [
        (f"x: {CODE}", (Nodetype.BASE, ("bool", 0))),
        ("x", (Nodetype.NAME, f'a/B"+{CODE}+"')),
        ("x", (Nodetype.BASE, (f"int8({CODE})", 0))),
        ("x", (Nodetype.ARRAY, ((Nodetype.BASE, ("bool", 0)), CODE))),
    ],
)
def test_whatever_a_parser_lets_through_only_plain_names_reach_the_generated_code(field):
    with pytest.raises(ValueError, match="is no (plain name|size)"):
        harmless({"a/msg/B": ([], [field])})
    assert harmless({"a/msg/B": ([("C", "string", CODE)], [])}) == {"a/msg/B": ([], [])}


def test_a_last_part_of_no_bytes_does_not_cost_its_bag(tmp_path):
    bag = write_bag(tmp_path / "bag", commands(6))
    listed = yaml.safe_load((bag / "metadata.yaml").read_text())
    listed["rosbag2_bagfile_information"]["relative_file_paths"].append("bag_1.mcap")
    (bag / "metadata.yaml").write_text(yaml.safe_dump(listed))
    (bag / "bag_1.mcap").touch()
    with pytest.raises(DatasetError, match="bag_1.mcap: file: .* a cut one"):
        first_bag(bag)
    assert first_bag(bag, skip_broken=True)[ACTION][:, 0].tolist() == list(range(6))
