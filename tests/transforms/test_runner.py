"""Replay: a policy that returns the training targets sees the training inputs, and the robot gets
the recorded actions."""

import fakes
import numpy as np
import pytest
import torch
from helpers import TESTS, assert_same, python

from robofeed import collate as c
from robofeed import transforms as t
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Processor, Runner

LENGTH = 12
CAMERAS = [f"observation.images.{name}" for name in "01"]
RELATIVE = t.RelativeActions(state_columns=[0, 1])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = fakes.write_lerobot(tmp_path_factory.mktemp("data"), fakes.episodes([LENGTH, 9]))
    fakes.edit_table(root / "data/chunk-000/file-000.parquet", **{"next.reward": np.ones(21)})
    return root


def from_file(data, *dataset):
    data.processor(*dataset).save("processor.json")
    return Processor.load("processor.json")


def observations(data, episode="0"):
    arrays = data.episode(episode)
    own = {name: arrays[name] for name in (STATE, "task", *CAMERAS) if name in arrays}
    return [{name: steps[step] for name, steps in own.items()} for step in range(arrays.length)]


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


def counting_runner(root, collate=None, **options):
    """Row k of the chunk from step s is 100 s + k beyond that step's state."""
    collate = collate or c.WindowCollator(2, 3)
    data = create(
        "lerobot", root=root, collate=collate, transforms=[RELATIVE], normalize={}, cameras=[]
    )
    seen = []

    def policy(batch):
        seen.append(batch)
        return (100 * batch[STATE][:, -1:, 1:2] + torch.arange(3)[:, None]).expand(1, 3, 2)

    return Runner(from_file(data), policy, **options), seen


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


def test_mistakes_are_named(root, tmp_path):
    runner, _ = counting_runner(root)
    for observation, message in [
        ({}, "expected 'observation.state', found none"),
        ({STATE: np.zeros((2, 3))}, "Give one step"),
        ({"observation.sate": np.zeros(3)}, "Did you mean"),
    ]:
        with pytest.raises(DatasetError, match=message):
            runner.step(observation)
    for prediction, message in [
        (torch.zeros(3, 2), r"\(1, 3, width\)"),
        (torch.full((1, 3, 2), torch.nan), "finite"),
    ]:
        with pytest.raises(DatasetError, match=message):
            Runner(runner.processor, lambda _, own=prediction: own).step({STATE: np.zeros(3)})
    with pytest.raises(DatasetError, match="up to a chunk's 3 actions"):
        Runner(runner.processor, print, execute=4)
    with pytest.raises(DatasetError, match="first release"):
        Runner(Processor.load(TESTS / "fixtures/v1/processor.json"), print)
    root = fakes.write_hma(tmp_path, np.zeros((9, 4, 2, 2), np.float16), [0] * 9, np.ones((9, 2)))
    masks = create("memmap", root=root, collate=c.MaskGitCollator(2, 1, num_prompt_frames=1))
    with pytest.raises(DatasetError, match="MaskGitCollator's"):
        Runner(masks.processor(), print)


def test_arguments_of_a_wrong_type_are_named(root):
    runner, _ = counting_runner(root)
    for call, message in [
        (lambda: Runner(runner.processor, print, ensemble="0.01"), "found '0.01'"),
        (lambda: Runner(create("lerobot", root=root), print), "found LeRobotDataModule"),
        (lambda: runner.step(np.zeros(3)), "a dict by feature, found ndarray"),
        (lambda: c.WindowCollator(fps="10"), "fps: .* found '10'"),
        (lambda: t.StateNoise("a"), "std: .* found 'a'"),
    ]:
        with pytest.raises(DatasetError, match=message):
            call()


def test_bad_live_inputs_never_reach_the_policy(root):
    collate, tasks = c.WindowCollator(features=["task"]), []
    data = create("lerobot", root=root, collate=collate, cameras=[], default_task="tidy")
    runner = Runner(from_file(data), lambda b: tasks.extend(b["task"]) or torch.zeros(1, 1, 2))
    for task in ("déjà".encode(), np.array(b"pick"), None, b""):
        runner.step({STATE: np.zeros(3), "task": task})
    for bad, message in [
        ({"task": 3}, "one text, found 3"),
        ({"task": b"\xff"}, "one text"),
        ({STATE: None}, "expected 'observation.state'"),
        ({STATE: [0, np.nan, 0]}, "'observation.state': expected finite numbers"),
        ({STATE: torch.full((3,), torch.inf)}, "finite numbers"),
    ]:
        with pytest.raises(DatasetError, match=message):
            runner.step({STATE: np.zeros(3)} | bad)
    assert tasks == ["déjà", "pick", "tidy", "tidy"]
    assert runner.processor.observation({"task": [None, "go"]}) == {"task": ["tidy", "go"]}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_a_column_that_the_robot_does_not_give_is_left_out(tmp_path, dtype):
    root, key, seen = fakes.write_lerobot(tmp_path, fakes.episodes([4], cameras=0)), "force", []
    fakes.edit_table(root / "data/chunk-000/file-000.parquet", **{key: np.ones(4, dtype)})
    data = create("lerobot", root=root, collate=c.LeRobotCollator(action_steps=2), val_fraction=0)
    runner = Runner(from_file(data), lambda b: seen.append(b) or torch.zeros(1, 2, 2), execute=1)
    for more in ({}, {key: np.reshape(5, data.features[key].shape)}):
        runner.step({STATE: np.zeros(3), "task": "go"} | more)
    assert key not in seen[0]
    assert seen[1][key].item() == 5


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({STATE: np.zeros(2)}, r"ends in \(3,\), found \(2,\)"),
        ({STATE: {"joints": [1, 2, 3]}}, "'observation.state': expected an array of numbers"),
        ({STATE: [[1, 2], [3]]}, "an array of numbers"),
        ({STATE: "1 2 3"}, "an array of numbers, found '1 2 3'"),
        ({CAMERAS[0]: [[1, 2], [3]]}, "an array of numbers"),
        ({CAMERAS[0]: np.zeros((2, 2), np.uint8)}, "Give frames as the camera does"),
    ],
)
def test_a_bad_observation_within_a_chunk_is_refused_and_forgotten(root, bad, message):
    data = create("lerobot", root=root, collate=c.WindowCollator(2, 2), normalize={})
    runner, steps = Runner(from_file(data), lambda b: b[STATE][..., :2]), observations(data)
    runner.step(steps[0])
    with pytest.raises(DatasetError, match=message):
        runner.step(steps[1] | bad)
    assert [runner.step(step)[1] for step in steps[1:4]] == [0, 1, 2]


def test_a_state_and_a_prediction_may_require_grad(root):
    chunk = torch.ones(1, 3, 2, requires_grad=True)
    runner = Runner(counting_runner(root)[0].processor, lambda _: chunk)
    assert runner.step({STATE: torch.ones(3, requires_grad=True) * 2}).tolist() == [3, 3]


def test_a_collator_that_cannot_be_stored_is_passed(root):
    class Own(c.WindowCollator):
        def layout(self, samples):
            return samples[STATE], samples[ACTION]

    processor = from_file(create("lerobot", root=root, collate=Own(), cameras=[], normalize={}))
    with pytest.raises(DatasetError, match="a Own that could not be stored"):
        Runner(processor, print)
    runner = Runner(processor, lambda batch: batch[0][..., 1:], collate=Own())
    assert runner.step({STATE: [1, 2, 3]}).tolist() == [2, 3]


def test_a_passed_collator_is_compared_with_trainings(root):
    def pi05(**options):
        return c.OpenPiCollator(**{"tokenizer": lambda _: [1], "state_bins": 256} | options)

    processor = from_file(create("lerobot", root=root, collate=pi05()))
    for other, message in [
        (pi05(state_bins=None, max_tokens=200), "state_bins: expected training's 256, found None"),
        (pi05(max_tokens=48), "max_tokens: expected training's 200, found 48"),
        (pi05(tokenizer=None, state_bins=None), "tokenizer: expected training's <object>"),
        (c.Gr00tCollator(), "class: expected training's OpenPiCollator, found Gr00tCollator"),
    ]:
        with pytest.raises(DatasetError, match=message):
            Runner(processor, print, collate=other)
    seen, live = [], observations(create("lerobot", root=root))[0]
    unchecked = Processor.load("processor.json", check=False)
    for own, collate in [(processor, pi05()), (unchecked, pi05(max_tokens=48))]:
        Runner(own, lambda b: seen.append(b) or torch.zeros(1, 50, 32), collate=collate).step(live)
    assert [batch["tokenized_prompt"].shape[1] for batch in seen] == [200, 48]
    stored = from_file(create("lerobot", root=root, collate=c.Gr00tCollator(embodiment_id=2)))
    with pytest.raises(DatasetError, match="embodiment_id: expected training's 2"):
        Runner(stored, print, collate=c.Gr00tCollator())


def test_a_subclasss_inherited_options_are_compared_by_value(root):
    class Own(c.OpenPiCollator):
        def __init__(self, **options):
            super().__init__(**options)

    data = create("lerobot", root=root, collate=Own(cameras={"base_0_rgb": 1}, fps=10.0))
    for processor in (data.processor(), from_file(data)):
        same = Own(cameras={"base_0_rgb": "1"}, fps=10)
        runner = Runner(processor, lambda _: torch.zeros(1, 50, 32), collate=same)
        assert runner.step(observations(data)[0]).shape == (2,)
        with pytest.raises(DatasetError, match="fps: expected training's 10.0, found None"):
            Runner(processor, print, collate=Own(cameras={"base_0_rgb": 1}))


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
