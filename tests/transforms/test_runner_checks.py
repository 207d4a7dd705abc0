"""What a Runner accepts as its arguments, observations and collator."""

import fakes
import numpy as np
import pytest
import torch
from helpers import TESTS
from runner_helpers import CAMERAS, LENGTH, counting_runner, from_file, observations

from robofeed import collate as c
from robofeed import transforms as t
from robofeed.datamodules import MixtureDataModule, create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Processor, Runner


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = fakes.write_lerobot(tmp_path_factory.mktemp("data"), fakes.episodes([LENGTH, 9]))
    fakes.edit_table(root / "data/chunk-000/file-000.parquet", **{"next.reward": np.ones(21)})
    return root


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
        ([torch.zeros(1, 3, 2), torch.zeros(1)], "an array, found list"),
        ([{"action": torch.zeros(3, 2)}], "an array, found list"),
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


def test_frames_and_a_list_of_chunks_may_be_bfloat16(root):
    data, seen = create("lerobot", root=root, collate=c.WindowCollator(1, 2), normalize={}), []
    chunk = torch.full((2, 2), 1.5, dtype=torch.bfloat16, requires_grad=True)
    runner = Runner(from_file(data), lambda batch: seen.append(batch) or [chunk])
    live = observations(data)[0]
    white = torch.ones(live[CAMERAS[0]].shape, dtype=torch.bfloat16)
    assert runner.step(live | {CAMERAS[0]: white}).tolist() == [1.5, 1.5]
    assert seen[0][CAMERAS[0]].unique().tolist() == [1]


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


def test_a_forgotten_input_is_not_zeros_in_a_tuple(tmp_path):
    fakes.write_stitched(tmp_path, fakes.episodes([4, 4], cameras=0), force=np.ones((8, 2)))
    data = create("stitched", root=tmp_path, collate=c.SliceCollator(obs=[STATE, "force"]))
    with pytest.raises(DatasetError, match="expected 'force', found 'observation.state'"):
        Runner(data.processor(), print).step({STATE: np.zeros(3)})


def test_an_input_forgotten_within_a_chunk_does_not_block_a_tuple(tmp_path):
    class Own(c.WindowCollator):
        def layout(self, samples):
            return samples["force"], samples[ACTION]

    fakes.write_stitched(tmp_path, fakes.episodes([4, 4], cameras=0), force=np.ones((8, 2)))
    collate = Own(2, 2, features=["force"])
    data = create("stitched", root=tmp_path, collate=collate, normalize={})
    runner, state = Runner(data.processor(), lambda batch: batch[0]), {STATE: np.zeros(3)}
    runner.step(state | {"force": [0, 0]})
    with pytest.raises(DatasetError, match="expected 'force', found 'observation.state'"):
        runner.step(state)
    assert [runner.step(state | {"force": [n, n]})[0] for n in (1, 2, 3)] == [0, 1, 2]


@pytest.mark.parametrize("action_width", [2, 4])
def test_a_joined_field_of_a_mixture_is_padded_at_its_end(tmp_path, action_width):
    datasets = {}
    for name, (states, actions) in {"a": (2, 2), "b": (4, action_width)}.items():
        (tmp_path / name).mkdir()
        arrays = {"state": np.ones((3, states)), "action": np.ones((3, actions))}
        np.savez(tmp_path / name / "0.npz", force=np.full((3, 1), 9.0), **arrays)
        collate = c.SliceCollator(1, 2, obs=[STATE, "force"])
        datasets[name] = create("arrays", root=tmp_path / name, collate=collate, normalize={})
    data, seen = MixtureDataModule(datasets, pad=True), []

    def policy(batch):
        seen.append(batch[0][0].tolist())
        return torch.zeros(1, 2, action_width)

    Runner(from_file(data, "a"), policy).step({STATE: np.ones(2), "force": np.full(1, 9.0)})
    assert seen == [next(iter(data.predict_dataloader()))[0][0].tolist()] == [[[1, 1, 9, 0, 0]]]


@pytest.mark.parametrize(("history", "shift"), [(2, 0), (1, -1)])
def test_a_missing_input_is_refused_at_the_step_that_the_next_chunk_needs(root, history, shift):
    options = {"collate": c.WindowCollator(history, 4), "shift": {STATE: shift}, "normalize": {}}
    data, seen = create("lerobot", root=root, cameras=[], **options), []
    runner = Runner(from_file(data), lambda batch: seen.append(batch) or torch.zeros(1, 4, 2))
    for step, observation in enumerate(observations(data)[:5]):
        if step == 3:
            with pytest.raises(DatasetError, match="expected 'observation.state', found"):
                runner.step(observation | {STATE: None})
        runner.step(observation | ({STATE: None} if step == 1 else {}))
    assert seen[1][STATE][0, :, 1].tolist() == [3, 4][:history]


@pytest.mark.parametrize("shape", [(1, 1, 4, 2), (1, 4, 2, 2)])
def test_a_prediction_with_a_further_axis_is_no_chunk(root, shape):
    data = create("lerobot", root=root, collate=c.WindowCollator(1, 4), cameras=[])
    with pytest.raises(DatasetError, match=r"prediction: expected the shape \(1, 4, width\)"):
        Runner(from_file(data), lambda _: torch.zeros(shape)).step(observations(data)[0])
