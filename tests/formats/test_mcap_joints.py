"""Joints of ROS 2 recordings, lined up by name."""

import fakes
import numpy as np
import pytest
from fakes.mcap import (
    COMMANDS,
    JOINTS,
    STATES,
    commands,
    joints,
    numbers,
    own_type,
    protobuf,
    timed,
    write_file,
    write_mcap,
)
from helpers import all_samples, everything

from robofeed.datamodules import McapDataModule, MixtureDataModule
from robofeed.episodes import ACTION, STATE, DatasetError

DATA = fakes.episodes([3, 2, 4])


def test_joints_are_lined_up_across_messages_topics_and_episodes(tmp_path):
    def shuffled(step, order):
        return joints(np.array([10, 20, 30])[order] + step, [JOINTS[place] for place in order])

    for name, orders in {"a": [[0, 1, 2], [2, 0, 1], [1, 0, 2]], "b": [[2, 1, 0]] * 3}.items():
        states = [shuffled(step, order) for step, order in enumerate(orders)]
        targets = [shuffled(step, [1, 2, 0]) for step in range(3)]
        write_file(tmp_path / f"{name}.mcap", timed("/cmd", targets) + timed(STATES, states))
    batch, expected = all_samples("mcap", tmp_path), [[10 + t, 20 + t, 30 + t] for t in range(3)]
    assert batch[STATE][:, 0].tolist() == batch[ACTION][:, 0].tolist() == expected * 2
    assert McapDataModule(tmp_path).features[ACTION].names == tuple(JOINTS)
    both = all_samples("mcap", [tmp_path / "a.mcap", tmp_path / "b.mcap"])
    assert both[STATE][:, 0].tolist() == expected * 2
    wrist = all_samples("mcap", tmp_path, keys={STATE: f"{STATES}.position[wrist]"})
    assert wrist[STATE].flatten().tolist() == [30, 31, 32] * 2


def test_episodes_that_order_their_joints_differently_say_how_to_fix_one_order(tmp_path, caplog):
    write_file(tmp_path / "a.mcap", [(STATES, 0, joints([1, 2], "xy")), *commands(1)])
    write_file(tmp_path / "b.mcap", [(STATES, 0, joints([2, 1], "yx")), *commands(1)])
    all_samples("mcap", tmp_path)
    keys = {STATE: "joint_states.position[x, y]"}
    assert f"put {keys[STATE]!r} in `keys`" in caplog.text
    caplog.clear()
    for include in ("b.mcap", None):
        assert all_samples("mcap", tmp_path, keys=keys, include=include)[STATE][0].tolist() == [
            [1, 2]
        ]
    assert "another order" not in caplog.text


def test_a_mixture_warns_of_the_same_joints_in_two_orders(tmp_path, recwarn):
    def states(**options):
        options |= {"normalize": {}, "val_fraction": 0}
        datasets = {name: McapDataModule(tmp_path / name, **options) for name in "ab"}
        return everything(MixtureDataModule(datasets).predict_dataloader())[STATE][:, 0].tolist()

    write_file(tmp_path / "a/0.mcap", [(STATES, 0, joints([1, 2], "xy")), *commands(1)])
    write_file(tmp_path / "b/0.mcap", [(STATES, 0, joints([2, 1], "yx")), *commands(1)])
    assert states(keys={STATE: f"{STATES}.position[x, y]"}) == [[1, 2], [1, 2]]
    assert not any("line them up" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match=r"\('y', 'x'\) in 'b'. To line them up"):
        assert states() == [[1, 2], [2, 1]]


def test_foxgloves_joints_come_as_an_item_each(tmp_path):
    def message(**positions):
        return protobuf("Joints", joints=[{"name": n, "position": p} for n, p in positions.items()])

    states = timed(STATES, [message(a=0, b=1), message(b=3, a=2), message(a=4), message(a=6, b=7)])
    module = McapDataModule(write_file(tmp_path / "a.mcap", states + commands(4)))
    assert module.features[STATE].names == ("a", "b")
    assert module.episode("a.mcap")[STATE].tolist() == [[0, 1], [2, 3], [4, 3], [6, 7]]


def test_each_joint_takes_the_latest_message_that_names_it(tmp_path):
    left = timed(STATES, [joints([n, -n], ["l1", "l2"]) for n in range(7)])
    right = timed(STATES, [joints([10 * n, 5], ["r1", "r2"]) for n in range(3)], 10)
    module = McapDataModule(write_file(tmp_path / "a.mcap", left + right + commands(7)))
    assert module.features[STATE].names == ("l1", "l2", "r1", "r2")
    expected = [[n, -n, n // 3 * 10, 5] for n in range(7)]
    assert module.episode("a.mcap")[STATE].tolist() == expected
    module.max_age = 0.05
    with pytest.raises(DatasetError, match=r"'/joint_states' \(r1\), step 2"):
        module.setup("fit")


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([joints([1, 2, 3], "abc")] * 3, "columns of .*expected 'shoulder'.*found 'a', 'b', 'c'"),
        (
            [joints([1, 2, 3]), joints([1, 2]), joints([1, 2, 3])],
            "step 1: .*2 values, with no name",
        ),
    ],
)
def test_joints_that_cannot_be_lined_up_are_an_error(tmp_path, states, message):
    write_mcap(tmp_path, DATA)
    write_file(tmp_path / "a.mcap", timed(STATES, states) + timed(COMMANDS, [numbers([1, 2])] * 3))
    with pytest.raises(DatasetError, match=f"a.mcap: .*{message}"):
        McapDataModule(tmp_path, cameras=[]).setup("fit")


def test_a_pose_with_as_many_numbers_as_there_are_joints_keeps_its_order(tmp_path):
    arm = own_type("string[] joint_name\nfloat64[] proposed\nfloat64[] actualEndPose")
    for name, step in (("a", 1), ("b", -1)):
        own = {"joint_name": JOINTS[::step], "proposed": np.array([1.0, 2, 3])[::step].copy()}
        message = arm(**own, actualEndPose=np.array([10.0, 20, 30]))
        write_file(tmp_path / f"{name}.mcap", [("/arm", 0, message)])
    batch = all_samples(
        "mcap", tmp_path, keys={STATE: "/arm.proposed", ACTION: "/arm.actualEndPose"}
    )
    assert batch[STATE][:, 0].tolist() == [[1, 2, 3]] * 2
    assert batch[ACTION][:, 0].tolist() == [[10, 20, 30]] * 2


def test_the_action_follows_the_order_that_keys_lists_for_the_state(tmp_path):
    both = [(STATES, 0, joints([3, 1, 2], "cab")), ("/cmd", 0, joints([20, 30, 10], "bca"))]
    keys = {STATE: f"{STATES}.position[a, b, c]"}
    batch = all_samples("mcap", write_file(tmp_path / "a.mcap", both), keys=keys)
    assert (batch[STATE].tolist(), batch[ACTION].tolist()) == ([[[1, 2, 3]]], [[[10, 20, 30]]])


def test_another_nodes_joints_do_not_count_if_keys_leaves_them_out(tmp_path):
    arm = timed(STATES, [joints([step, -step], "ab") for step in range(30)])
    head = timed(STATES, [joints([9], ["head"])] * 2, fps=2, start=0.2)
    path = write_file(tmp_path / "a.mcap", arm + head + commands(30))
    states = all_samples("mcap", path, keys={STATE: f"{STATES}.position[b]"})[STATE]
    assert states.flatten().tolist() == [-step for step in range(30)]
    with pytest.raises(DatasetError, match=r"\(head\).*at most 0.25 s old"):
        all_samples("mcap", path, keys={STATE: f"{STATES}.position[b, head]"})
