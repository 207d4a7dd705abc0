"""ROS 2 bags and MCAP files: containers, schemas, topics and the grid."""

import json
import os
import shutil
import sys
from pathlib import Path

import fakes
import numpy as np
import pytest
from contract import FormatContract
from fakes.mcap import (
    COMMANDS,
    ROS2,
    START,
    STATES,
    commands,
    counting,
    encoded,
    joints,
    messages_of,
    numbers,
    protobuf,
    raw,
    ros,
    timed,
    write_bag,
    write_file,
    write_mcap,
)
from helpers import all_samples, assert_same, everything, first_bag
from hypothesis import given
from hypothesis import settings as with_settings
from hypothesis import strategies as st
from mcap.reader import make_reader
from mcap.writer import CompressionType
from mcap_protobuf.decoder import DecoderFactory
from opened_files import OpenedFiles
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from robofeed.cli import main
from robofeed.datamodules import McapDataModule
from robofeed.episodes import ACTION, STATE, DatasetError

DATA = fakes.episodes([3, 2, 4])
(LONG,) = fakes.episodes([20])


class TestContract(FormatContract):
    name = "mcap"


def latest(stored, ticks):
    return [[value for time, value in stored if time <= tick][-1] for tick in ticks]


def test_a_bag_gives_what_rosbags_reads_at_each_tick(tmp_path):
    random = np.random.default_rng(0)
    messages = [(STATES, t, joints(random.normal(size=3))) for t in random.uniform(0, 1, 200)]
    messages += [(COMMANDS, t, numbers(random.normal(size=2))) for t in random.uniform(0, 1, 50)]
    bag = write_bag(tmp_path / "bag", sorted(messages, key=lambda message: message[1]))
    stored = {STATES: [], COMMANDS: []}
    with AnyReader([bag]) as reader:
        for connection, time, content in reader.messages():
            message = reader.deserialize(content, connection.msgtype)
            values = message.position if connection.topic == STATES else message.data
            stored[connection.topic].append((time, values.astype(np.float32).tolist()))
    first, last = (
        max(own[0][0] for own in stored.values()),
        min(own[-1][0] for own in stored.values()),
    )
    ticks, episode = range(first, last + 1, 50_000_000), first_bag(bag, fps=20)
    assert episode[STATE].tolist() == latest(stored[STATES], ticks)
    assert episode[ACTION].tolist() == latest(stored[COMMANDS], ticks)
    assert McapDataModule(bag).episodes == ["bag"]


def test_protobuf_gives_what_mcap_reads_at_each_tick(tmp_path):
    messages = []
    for topic, fps in (
        ("/left-arm-state", 100),
        ("/right-arm-state", 70),
        ("/left-arm-action", 40),
    ):
        arms = [protobuf("Arm", position=[n, fps]) for n in range(fps + 1)]
        messages += timed(topic, arms, fps)
    with write_file(tmp_path / "episode.mcap", messages).open("rb") as file:
        stored = {}
        reader = make_reader(file, decoder_factories=[DecoderFactory()])
        for _, channel, message, arm in reader.iter_decoded_messages():
            stored.setdefault(channel.topic, []).append((message.log_time, list(arm.position)))
    ticks = range(START, START + 10**9 + 1, 40_000_000)
    left, right, action = (latest(stored[m], ticks) for m in dict.fromkeys(m[0] for m in messages))
    episode = first_bag(tmp_path / "episode.mcap", fps=25)
    assert episode[STATE].tolist() == np.hstack([left, right]).tolist()
    assert episode[ACTION].tolist() == action


@with_settings(max_examples=15)
@given(*[st.lists(st.integers(1, 399), unique=True, max_size=8)] * 2, st.sampled_from([8, 25, 50]))
def test_messages_may_be_stored_in_any_order(tmp_path_factory, first, second, fps):
    times = {STATES: [*first, 400, 0], COMMANDS: [500, *second, -30]}
    messages = [(topic, t / 1000, numbers([t])) for topic, own in times.items() for t in own]
    episode = first_bag(
        write_file(tmp_path_factory.mktemp("any") / "a.mcap", messages), fps=fps, max_age=1
    )
    for name, own in zip((STATE, ACTION), times.values(), strict=True):
        expected = [[max(t for t in own if t <= tick)] for tick in range(0, 401, 1000 // fps)]
        assert episode[name].tolist() == expected


@pytest.mark.parametrize(
    "options",
    [
        {"compression": CompressionType.LZ4, "chunk_size": 2000},
        {"compression": CompressionType.NONE, "chunk_size": 2000},
        {"chunk_size": 1, "enable_crcs": False},
        {"use_chunking": False},
    ],
)
def test_every_kind_of_chunk_gives_the_same(tmp_path, options):
    episode = first_bag(write_file(tmp_path / "a.mcap", messages_of(LONG), **options))
    assert episode[STATE].tolist() == LONG.states.tolist()
    assert (episode["observation.images.1"] == LONG.frames[1]).all()


def test_ros_1_big_endian_and_idl_messages(tmp_path):
    ros1, kind = get_typestore(Stores.ROS1_NOETIC), "sensor_msgs/msg/JointState"
    old = ros(kind, ros1, name=["a"], position=np.array([4.0]))
    text, content = ros1.generate_msgdef(kind)[0].encode(), bytes(ros1.serialize_ros1(old, kind))
    big = bytes(ROS2.serialize_cdr(joints([1, 2, 3]), kind, little_endian=False))
    idl = "module lab { module msg { struct Grip { double data[2]; }; }; };"
    idl = f"{'=' * 80}\nIDL: lab/msg/Grip\n{idl}\n".encode()
    messages = {
        "/old_state": ("sensor_msgs/JointState", "ros1msg", text, "ros1", content),
        "/state": (*encoded(joints([]))[:4], big),
        "/cmd": ("lab/msg/Grip", "ros2idl", idl, "cdr", b"\0\1\0\0" + np.array([5.0, 6]).tobytes()),
    }
    episode = first_bag(write_file(tmp_path / "a.mcap", [(t, 0, m) for t, m in messages.items()]))
    assert (episode[STATE].tolist(), episode[ACTION].tolist()) == ([[4, 1, 2, 3]], [[5, 6]])


def test_keys_name_topics_and_fields(tmp_path):
    def pose(n):
        message = ros("geometry_msgs/msg/PoseStamped")
        message.pose.position.y, message.pose.orientation.w = n, 1
        return message

    point = ros("trajectory_msgs/msg/JointTrajectoryPoint", positions=np.array([7.0, 8]))
    goal = ros("trajectory_msgs/msg/JointTrajectory", joint_names=["a", "b"], points=[point])
    messages = timed("/ee", map(pose, range(3))) + timed("/arm/joint_trajectory", [goal] * 3)
    messages += timed("/score", [ros("std_msgs/msg/Float32", data=n / 2) for n in range(3)])
    messages += timed("/task", [ros("std_msgs/msg/String", data=t) for t in ("é", "b")], start=0.02)
    messages += counting("/unused_and_late", [9])
    keys = {STATE: ["/ee.pose.position[y]", "ee.pose.orientation"], "next.reward": "/score.data"}
    module = McapDataModule(write_file(tmp_path / "a.mcap", messages), keys=keys)
    episode = module.episode("a.mcap")
    assert episode[STATE].tolist() == [[n, 0, 0, 0, 1] for n in range(3)]
    assert (episode[ACTION].tolist(), module.features[ACTION].names) == ([[7, 8]] * 3, ("a", "b"))
    assert episode["next.reward"].tolist() == [0, 0.5, 1]
    assert episode["task"].tolist() == ["é", "é", "b"]


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (
            "/joint_state.position",
            "found '/arm_controller/commands'.*mean '/joint_states.position'",
        ),
        (
            "/joint_states.effort",
            "the field '/joint_states.effort', found '/joint_states.position'",
        ),
        ("/notes.text", "'/notes': expected ROS or protobuf .* found messages in 'json'"),
        ("/mixed.data", "'/mixed': .* found two schemas"),
        ("/garbled.data", "'/garbled': .* found a message that does not parse"),
    ],
)
def test_a_topic_that_cannot_be_read_matters_only_if_it_is_named(tmp_path, key, message):
    odd = [("/notes", 0, ("Note", "jsonschema", b"{}", "json", b"{}"))]
    odd += [("/mixed", 0, numbers([1])), ("/mixed", 1, joints([]))]
    odd += [("/garbled", 0, (*encoded(numbers([]))[:4], b"\0\1\0\0\xff"))]
    path = write_file(tmp_path / "a.mcap", messages_of(DATA[0]) + odd)
    assert first_bag(path).length == 3
    with pytest.raises(DatasetError, match=f"a.mcap: .*{message}"):
        first_bag(path, keys={STATE: key})


def with_topics(path, *topics):
    """Each topic's value is its place among them."""
    messages = [(topic, 0, numbers([place])) for place, topic in enumerate(topics)]
    return write_file(path, messages + commands(1))


@pytest.mark.parametrize("odd", [["/arm_state", "/base_state", "/hand_state"], ["/hand_state"]])
def test_an_episode_with_other_topics_changes_no_others_state(tmp_path, odd, caplog):
    folder = with_topics(tmp_path / "all/a.mcap", *odd).parent
    others = [with_topics(folder / f"{n}.mcap", "/arm_state", "/hand_state") for n in "bc"]
    message = "[ad].mcap: .*(Name 'observation.state' in `keys`|Name the other parts)"
    for root in (folder, [*others, with_topics(tmp_path / "d.mcap", *odd)]):
        with pytest.raises(DatasetError, match=message):
            all_samples("mcap", root)
        assert all_samples("mcap", root, skip_broken=True)[STATE][:, 0].tolist() == [[0, 1]] * 2
    assert "joined 'arm_state.data', 'hand_state.data' into 'observation.state'" in caplog.text
    caplog.clear()
    named = all_samples("mcap", folder, keys={STATE: "/hand_state.data"})
    assert named[STATE].flatten().tolist() == [len(odd) - 1, 1, 1]
    assert "joined" not in caplog.text


def test_a_guessed_state_is_never_joined_with_the_action(tmp_path):
    path = with_topics(tmp_path / "a.mcap", "/joint_states", "/teleop/joint_states")
    with pytest.raises(DatasetError, match="found 'teleop/joint_states.data'. Name 'observation"):
        first_bag(path, keys={ACTION: "/teleop/joint_states.data"})
    assert first_bag(path, keys={ACTION: STATE})[ACTION].tolist() == [[0, 1]]


def test_a_part_of_the_state_that_does_not_decode_is_missed_aloud(tmp_path, caplog):
    hand = ("/hand_state", 0, ("Hand", "jsonschema", b"{}", "json", b"{}"))
    first_bag(write_file(tmp_path / "a.mcap", [*messages_of(DATA[0]), hand]))
    assert "left out '/hand_state' of 'a.mcap': messages in 'json'" in caplog.text


def test_annotations_and_empty_recordings_are_no_episodes(tmp_path, capsys):
    note = ("/subtask-annotation", 0, ros("std_msgs/msg/String", data="grasp"))
    write_file(tmp_path / "1/annotation.mcap", [note])
    write_file(tmp_path / "1/episode.mcap", counting("/x", [0, 0.1]))
    write_file(tmp_path / "2/episode.mcap", [])
    assert McapDataModule(tmp_path, keys={ACTION: "/x.data"}).episodes == ["1/episode.mcap"]
    assert main(["inspect", str(tmp_path)]) == 2
    assert "Topics of 1/episode.mcap" in capsys.readouterr().out


def test_a_message_older_than_max_age_is_an_error(tmp_path):
    write_file(tmp_path / "a.mcap", commands(31) + counting(STATES, np.arange(31) / 30))
    write_file(tmp_path / "b.mcap", commands(31) + counting(STATES, [0, 0.1, 0.6, 0.8, 1]))
    held = first_bag(tmp_path / "b.mcap", fps=10, max_age={STATES: 0.4})
    assert held[STATE][:, 0].tolist() == [0, 1, 1, 1, 1, 1, 2, 2, 3, 3, 4]
    message = (
        "b.mcap: '/joint_states', step 4 at 0.40 s: expected .* 0.25 s old, found one of 0.300 s"
    )
    with pytest.raises(DatasetError, match=message):
        McapDataModule(tmp_path, fps=10).setup("fit")
    assert McapDataModule(tmp_path, fps=10, skip_broken=True).episodes == ["a.mcap"]


def test_a_topic_that_stops_early_ends_the_episode_unless_it_has_no_max_age(tmp_path, caplog):
    path = write_file(tmp_path / "a.mcap", counting(STATES, range(5)) + counting(COMMANDS, [0, 1]))
    assert first_bag(path, fps=1).length == 2
    assert f"keeps only 1.0 s of 4.0 s, from the first message of {STATES!r}" in caplog.text
    held = first_bag(path, fps=1, max_age={COMMANDS: None, "/gone": 1})
    assert held[ACTION][:, 0].tolist() == [0, 1, 1, 1, 1]
    assert "`max_age` names 'gone'" in caplog.text


def test_only_chosen_cameras_bound_the_episode(tmp_path):
    path = write_file(tmp_path / "a.mcap", [*commands(4), ("/side", 5, raw(fakes.frame(0, 0)))])
    assert first_bag(path, cameras=[]).length == 4
    with pytest.raises(DatasetError, match="commands' ends 4.900 s before '/side' begins"):
        first_bag(path)


def test_a_clock_that_jumps_by_months_is_refused_quickly(tmp_path):
    with pytest.raises(DatasetError, match="step 8 at 0.27 s"):
        first_bag(write_file(tmp_path / "a.mcap", counting(COMMANDS, [0, 3e7])))[ACTION]


@pytest.mark.parametrize("option", [{"fps": 0}, {"fps": np.nan}, {"max_age": {"/a": -1}}])
def test_impossible_options_are_named(tmp_path, option):
    with pytest.raises(DatasetError, match=f"{next(iter(option))}: expected"):
        McapDataModule(tmp_path, **option).setup("fit")


def test_a_vector_that_changes_its_length_is_an_error(tmp_path):
    path = write_file(tmp_path / "a.mcap", timed(COMMANDS, [numbers([1, 2]), numbers([3])]))
    with pytest.raises(DatasetError, match=r"step 1: expected float64 \(2,\).*found 1 values"):
        first_bag(path)[ACTION]


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_second_start_and_its_batches_open_no_compressed_file(tmp_path):
    write_mcap(tmp_path, DATA)
    opened = OpenedFiles(tmp_path.rglob("*.*"))
    with opened.events:
        first = all_samples("mcap", tmp_path)
        assert opened.since()
        assert_same(all_samples("mcap", tmp_path), first)
        assert opened.since() == set()


def test_a_cache_that_is_damaged_or_partly_gone_is_rebuilt(tmp_path):
    expected = all_samples("mcap", write_mcap(tmp_path, DATA))
    cache = Path(os.environ["ROBOFEED_CACHE"])
    for path in cache.rglob("*.bin"):
        path.write_bytes(path.read_bytes().replace(b"\0", b"\1"))
    assert_same(all_samples("mcap", tmp_path), expected)
    module = McapDataModule(tmp_path, normalize={}, val_fraction=0)
    module.setup("fit")
    shutil.rmtree(cache)
    assert_same(everything(module.predict_dataloader()), expected)


def test_inspect_lists_topics_and_rates_and_proposes_keys_that_give_the_same(tmp_path, capsys):
    messages = timed(STATES, [joints([1, 2, 3])] * 101, 100) + counting("/cmd", np.arange(11) / 10)
    messages += timed("/ee\x1b", [ros("geometry_msgs/msg/PoseStamped")])
    path = write_file(tmp_path / "a.mcap", messages)
    assert main(["inspect", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = [
        (row["topic"], row["messages"], row["Hz"], row["fields"])
        for row in report["overview"]["rows"]
    ]
    assert rows == [
        ("/cmd", 11, 10, ".data float64 (1,)"),
        ("/ee\x1b", 1, None, "float64 (7,)"),
        (STATES, 101, 100, ".position float64 (3,)"),
    ]
    options = report["config"]["data"]["init_args"]
    assert options["keys"] == {STATE: "/joint_states.position", ACTION: "/cmd.data"}
    assert_same(all_samples("mcap", **options), all_samples("mcap", path, fps=10))
    assert main(["inspect", str(path), "--data.fps=5"]) == 0
    output = capsys.readouterr().out
    assert "sensor_msgs/msg/JointState" in output and "fps: 5" in output and "\x1b" not in output


def test_inspect_lists_the_topics_also_if_their_names_tell_nothing(tmp_path, capsys):
    assert main(["inspect", str(write_file(tmp_path / "a.mcap", counting("/x", [0, 0.5])))]) == 2
    output, error = capsys.readouterr()
    assert "/x std_msgs/msg/Float64MultiArray 2 2.0" in " ".join(output.split())
    assert "Name them in `keys`" in error


@pytest.mark.parametrize("keys", [{}, {ACTION: f"{COMMANDS}.data"}])
def test_a_list_that_is_empty_at_first_begins_with_its_first_values(tmp_path, keys):
    messages = timed(COMMANDS, map(numbers, [[], [], [1, 2], [3, 4], [5, 6]]))
    path = write_file(tmp_path / "a.mcap", messages + counting(STATES, np.arange(5) / 30))
    episode = first_bag(path, keys=keys)
    assert episode[ACTION].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert episode[STATE].tolist() == [[2], [3], [4]]


def test_the_episodes_that_lose_the_most_time_are_named_first(tmp_path, caplog):
    for name, count in {"a": 8, "b": 10, "c": 2, "d": 5}.items():
        messages = counting(STATES, range(10)) + counting(COMMANDS, range(count))
        write_file(tmp_path / f"{name}.mcap", messages)
    McapDataModule(tmp_path, fps=1).setup("fit")
    assert "'c.mcap' keeps only 1.0 s of 9.0 s" in caplog.text
    assert "the shortest first: 'd.mcap', 'a.mcap'." in caplog.text


def test_an_instruction_goes_before_a_status_and_another_topic_for_it_is_named(tmp_path, caplog):
    texts = {
        "a": {"/bt/task_status": "RUNNING", "/task": "a"},
        "b": {"/task": "b"},
        "c": {"/prompt": "c"},
    }
    for name, own in texts.items():
        said = [(topic, 0, ros("std_msgs/msg/String", data=text)) for topic, text in own.items()]
        write_file(tmp_path / f"{name}.mcap", said + counting(COMMANDS, [0]))
    data = McapDataModule(tmp_path, default_task="none")
    assert [data.episode(i)["task"][0] for i in data.episodes] == ["a", "b", "none"]
    assert "'c.mcap' have theirs in 'prompt.data'" in caplog.text


def test_metadata_records_with_one_key_both_reach_the_table(tmp_path):
    records = [
        ("left", {"serial": "111", "lens": "wide"}),
        ("right", {"serial": "222", "lens": "wide"}),
    ]
    table = McapDataModule(
        write_file(tmp_path / "a.mcap", counting(COMMANDS, [0]), records=records)
    ).table
    assert table[["left.serial", "right.serial", "lens"]].values.tolist() == [
        ["111", "222", "wide"]
    ]
