"""Replay: a policy that returns the training targets sees the training inputs, and the robot gets
the recorded actions."""

import fakes
import numpy as np
import pytest
import torch
from helpers import assert_same, python
from runner_helpers import LENGTH, RELATIVE, counting_runner, from_file, observations

from robofeed import collate as c
from robofeed import transforms as t
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Runner


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = fakes.write_lerobot(tmp_path_factory.mktemp("data"), fakes.episodes([LENGTH, 9]))
    fakes.edit_table(root / "data/chunk-000/file-000.parquet", **{"next.reward": np.ones(21)})
    return root


def dict_inputs(batch):
    only_training = (
        "action",
        "next.",
        "timestamp",
        "index",
        "task_index",
        "episode_index",
        "frame_index",
    )
    return {key: value for key, value in batch.items() if not key.startswith(only_training)}


def current(batch):
    return {key: value for key, value in batch.conditions.items() if not key.startswith("next")}


def of(key):
    return lambda batch: batch[key]


COLLATORS = {
    "window": (c.WindowCollator(3, 4, features=["task"]), dict_inputs, of(ACTION)),
    "stride": (c.WindowCollator(2, 3, stride=2, action_offset=-2), dict_inputs, of(ACTION)),
    "horizon": (c.HorizonCollator(6, 1, 4, obs_steps=2), dict_inputs, of(ACTION)),
    "act": (c.ActCollator(4), lambda batch: batch[:2], of(2)),
    "sequence": (c.SequenceCollator(3, 2, 2, use_img=True), current, of(0)),
    "transition": (c.TransitionCollator(2, 2, use_img=True, get_mc_return=True), current, of(0)),
    "slice": (c.SliceCollator(3, 4), of(0), of(1)),
    "slice from the past": (c.SliceCollator(3, 2, False, obs=[STATE]), of(0), of(1)),
    "lerobot": (
        c.LeRobotCollator({STATE: [-1 / 30, 0], ACTION: [0, 1 / 30]}),
        dict_inputs,
        of(ACTION),
    ),
    "smolvla": (c.LeRobotCollator(action_steps=3), dict_inputs, of(ACTION)),
    "openpi": (c.OpenPiCollator({"left_wrist_0_rgb": "1"}, 4), dict_inputs, of("actions")),
    "gr00t": (c.Gr00tCollator(4), dict_inputs, of(ACTION)),
    "openvla": (c.OpenVlaCollator(3), dict_inputs, of("actions")),
}


def replayed(data, processor, inputs, targets, episode="0", **options):
    """The actions, and the steps at which the policy was asked."""
    data.batch_size = 1
    batches, asked, commands = list(data.predict_dataloader()), [], []
    first = 0 if episode.endswith("a/0") or "/" not in episode else LENGTH + 9

    def policy(batch):
        asked.append(len(commands))
        assert_same(inputs(batch), inputs(batches[first + asked[-1]]))
        return targets(batches[first + asked[-1]])

    runner = Runner(processor, policy, **options)
    for _ in range(2):
        asked, commands = [], []
        runner.reset()
        for observation in observations(data, episode)[:8]:
            commands.append(runner.step(observation))
    return np.stack(commands), asked


@pytest.mark.parametrize("execute", [None, 1])
@pytest.mark.parametrize("name", COLLATORS)
def test_replay_under_every_collator(root, name, execute):
    collate, inputs, targets = COLLATORS[name]
    options = {"normalize": {STATE: "mean_std", ACTION: "min_max"}, "image_size": (8, 8)}
    data = create(
        "lerobot", root=root, collate=collate, transforms=[RELATIVE], val_fraction=0, **options
    )
    commands, asked = replayed(data, from_file(data), inputs, targets, execute=execute)
    held = np.arange(8) // 2 * 2 if name == "stride" else np.arange(8)
    assert (type(commands[0]), commands.dtype) == (np.ndarray, np.float32)
    np.testing.assert_allclose(commands, fakes.action(0, held), atol=1e-4)
    assert len(asked) == (8 if execute and name != "stride" else 4) if execute else len(asked) < 5


@pytest.mark.parametrize("name", ["window", "act"])
@pytest.mark.parametrize(
    "options",
    [
        {"pad_to": {ACTION: 6, STATE: 5}, "camera_slots": {"a": None, "b": 1}},
        {"eval_transforms": [t.CenterCrop(0.8)], "image_size": (9, 9), "resize": "pad"},
        {"normalize": {ACTION: {"mode": "quantile", "per_step": True}}, "transforms": [RELATIVE]},
        {"encoder": torch.nn.AdaptiveMaxPool2d(2)},
    ],
)
def test_replay_with_other_steps(root, name, options):
    collate, inputs, targets = COLLATORS[name]
    data = create("lerobot", root=root, collate=collate, val_fraction=0, **options)
    commands, _ = replayed(data, data.processor(), inputs, targets, execute=3)
    np.testing.assert_allclose(commands, fakes.action(0, np.arange(8)), atol=1e-4)


@pytest.mark.parametrize("name", ["window", "act"])
def test_replay_of_a_dataset_that_its_mixture_pads(root, tmp_path, name):
    collate, inputs, targets = COLLATORS[name]
    keys = {STATE: "observation.state[0:2]", ACTION: "action[1]"}
    datasets = {
        "a": create("lerobot", root=root),
        "b": create("lerobot", root=root, cameras=[1], keys=keys),
    }
    data = MixtureDataModule(datasets, collate=collate, pad=True, val_fraction=0)
    commands, _ = replayed(data, from_file(data, "b"), inputs, targets, "b/0")
    np.testing.assert_allclose(commands[:, 0], np.arange(8) + 0.5, atol=1e-4)


def run(runner, steps):
    state, commands = np.zeros(3, np.float32), []
    for step in range(steps):
        state[1] = step  # The same array each time, as a driver's buffer is.
        commands.append(runner.step({STATE: state})[1])
    return commands


def test_relative_actions_keep_the_anchor_of_their_own_chunk(root):
    runner, seen = counting_runner(root, execute=2)
    assert run(runner, 5) == [0, 1, 202, 203, 404]
    assert [batch[STATE][0, :, 1].tolist() for batch in seen] == [[0, 0], [1, 2], [3, 4]]
    assert [batch[f"{STATE}_is_pad"].tolist() for batch in seen[:2]] == [
        [[True, False]],
        [[False, False]],
    ]
    assert ACTION not in seen[0]


def test_ensembling_weights_the_oldest_chunk_most(root):
    weights = np.exp(-0.5 * np.arange(3))
    expected = [
        0,
        np.average([1, 101], 0, weights[:2]),
        *np.add([0, 101], np.average([2, 102, 202], 0, weights)),
    ]
    np.testing.assert_allclose(run(counting_runner(root, ensemble=0.5)[0], 4), expected, rtol=1e-6)


def test_with_fps_each_call_is_one_of_the_models_steps(root):
    runner, seen = counting_runner(root, c.WindowCollator(2, 3, fps=10))
    assert run(runner, 4) == [0, 1, 2, 303]
    assert seen[1][STATE][0, :, 1].tolist() == [2, 3]


def test_a_future_goal_is_given_at_the_reset(root):
    collate = c.SliceCollator(
        2, 2, future_conditional=True, future_seq_len=1, only_sample_tail=True, obs=[STATE]
    )
    data = create("lerobot", root=root, collate=collate, batch_size=1)
    batch = next(iter(data.predict_dataloader()))
    runner = Runner(from_file(data), lambda seen: assert_same(seen[::2], batch[::2]) or batch[1])
    with pytest.raises(DatasetError, match="Give it to `reset`"):
        runner.step({STATE: fakes.state(0, 0)})
    runner.reset(goal={STATE: [fakes.state(0, LENGTH - 1)]})
    assert runner.step({STATE: fakes.state(0, 0)}).tolist() == [0, 0.5]


def test_it_needs_neither_the_data_nor_lightning(root):
    counting_runner(root)
    program = """
import sys, torch
from robofeed.transforms import Processor, Runner
runner = Runner(Processor.load("processor.json"), lambda batch: torch.ones(1, 3, 2))
print(runner.step({"observation.state": [1, 2, 3]}), [m for m in sys.modules if "lightning" in m])
"""
    assert python("-c", program).stdout == "[2. 3.] []\n"


def turning(root, predictions, **options):
    """The stored action is a grip and a quaternion, and the policy gives these rotations about x."""
    steps = [t.ConvertRotation(ACTION, [1, 5], "quat_xyzw", "rot6d_rows")]
    keys = {ACTION: ["action[0]", "action", "action"]}
    data = create(
        "lerobot",
        root=root,
        keys=keys,
        transforms=steps,
        normalize={},
        cameras=[],
        collate=c.WindowCollator(1, 2),
    )
    rows = iter([0, 1, 0, 0, 0, np.cos(angle), -np.sin(angle)] for angle in predictions)
    return Runner(data.processor(), lambda _: np.array([[next(rows)] * 2]), **options)


def test_ensembling_averages_rotations_across_half_a_turn(root):
    runner = turning(root, [np.pi - 0.02, np.pi + 0.02], ensemble=0)
    commands = [runner.step({STATE: np.zeros(3)}) for _ in range(2)]
    np.testing.assert_allclose(np.abs(commands[1]), [0, 1, 0, 0, 0], atol=1e-6)


def test_a_rotation_that_is_not_finite_never_becomes_a_command(root):
    runner = turning(root, [np.nan])
    with pytest.raises(DatasetError, match="finite"):
        runner.step({STATE: np.zeros(3)})
    assert runner.processor.action([0, 1, 0, 0, 0, np.nan, 0])[1:].isnan().all()


def test_an_input_from_an_earlier_step_comes_from_the_history(root):
    def runner(steps):
        data = create("lerobot", root=root, cameras=[], normalize={}, shift={STATE: steps})
        return Runner(data.processor(), lambda batch: batch[STATE][..., :2])

    assert run(runner(-2), 5) == [0, 0, 0, 1, 2]
    with pytest.raises(DatasetError, match="an input that a robot can know"):
        run(runner(1), 1)


def test_a_shift_counts_stored_steps_also_at_a_models_rate(root):
    def runner(steps, fps):
        options = {"shift": {STATE: steps}, "collate": c.WindowCollator(fps=fps)}
        data = create("lerobot", root=root, cameras=[], normalize={}, **options)
        return Runner(from_file(data), lambda batch: batch[STATE][..., :2])

    assert run(runner(-3, 10), 4) == [0, 0, 1, 2]
    assert run(runner(-1, 60), 4) == [0, 0, 0, 1]
    with pytest.raises(DatasetError, match="a multiple of the 3 stored steps .* found -2"):
        run(runner(-2, 10), 1)


def test_the_anchor_of_a_history_above_the_datas_rate_is_its_last_row(root):
    data = create(
        "lerobot",
        root=root,
        collate=c.WindowCollator(3, 2, fps=60),
        transforms=[RELATIVE],
        normalize={},
    )
    history = fakes.state(0, np.arange(3))[None]
    assert data.processor().action(torch.zeros(1, 2, 2), {STATE: history})[0, 0, 1] == 2
