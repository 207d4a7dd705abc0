"""A processor's tensor work as a module, eager and exported."""

import fakes
import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils._pytree import tree_map
from torchvision.transforms import v2

from robofeed import collate as c
from robofeed import transforms as t
from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE, DatasetError

CAMERAS = [f"observation.images.{name}" for name in "01"]


@pytest.fixture(scope="module")
def posed(tmp_path_factory):
    """A processor with every kind of tensor work, and a batch of raw inputs for it."""
    random = np.random.default_rng(0)
    frames = [np.stack([fakes.SCENE] * 6)]
    episode = fakes.Episode(*random.normal(size=(2, 6, 7)).astype("f4"), frames)
    data = create(
        "aloha",
        root=fakes.write_aloha(tmp_path_factory.mktemp("posed"), [episode]),
        collate=c.WindowCollator(2, 3),
        transforms=[
            t.Reorient("rotate_180"),
            t.RelativePoses(rotation="euler_xyz"),
            t.ConvertRotation(ACTION, [3, 4, 5], "euler_xyz", "rot6d_rows"),
        ],
        eval_transforms=[t.CenterCrop(0.9), v2.CenterCrop(28), t.ImageNetNormalize()],
        normalize={STATE: "mean_std", ACTION: {"mode": "quantile", "skip": [9], "clip": True}},
        pad_to={STATE: 8, ACTION: 12},
        image_size=(32, 32),
        resize="pad",
        val_fraction=0,
    )
    raw = {
        STATE: episode.states[:4].reshape(2, 2, 7),
        CAMERAS[0]: frames[0][:4].reshape(2, 2, 120, 160, 3),
    }
    return (
        data.processor(),
        tree_map(torch.from_numpy, raw),
        torch.tensor(random.normal(size=(2, 3, 12))).float(),
    )


@pytest.mark.parametrize("way", ["eager", "export", "onnx"])
def test_the_tensor_work_is_a_module_that_can_be_exported(posed, way):
    def exported(module, *arguments):
        if way == "eager":
            return module(*arguments)
        program = torch.export.export(module.eval(), arguments)
        if way == "export":
            return program.module()(*arguments)
        torch.onnx.export(program, f="step.onnx", dynamo=True, verbose=False)
        session = onnxruntime.InferenceSession("step.onnx")
        given = [leaf.numpy() for leaf in torch.utils._pytree.tree_leaves(arguments)]
        outputs = session.run(
            None, {own.name: v for own, v in zip(session.get_inputs(), given, strict=True)}
        )
        outputs = list(map(torch.from_numpy, outputs))
        return dict(zip(arguments[0], outputs, strict=True)) if len(outputs) > 1 else outputs[0]

    processor, raw, prediction = posed
    module, expected = processor.as_module(), processor.observation(raw)
    seen = exported(module, raw)
    torch.testing.assert_close(seen[STATE], expected[STATE])
    assert (seen[CAMERAS[0]] - expected[CAMERAS[0]]).abs().mean() < 1 / 255 / 0.22
    commands = exported(module.action, prediction, {STATE: raw[STATE]})
    torch.testing.assert_close(commands, processor.action(prediction, raw), atol=1e-4, rtol=0)


def test_the_module_selects_columns_and_checks_widths(tmp_path):
    root = fakes.write_lerobot(tmp_path, fakes.episodes([12, 9]))
    data = create(
        "lerobot", root=root, keys={STATE: f"{STATE}[1:]"}, pad_to={STATE: 4}, normalize={}
    )
    module = data.processor().as_module()
    assert module({STATE: torch.tensor([[[1.0, 2, 3]]])})[STATE].tolist() == [[[2, 3, 0, 0]]]
    frames = torch.full((1, 1, *fakes.SIZE, 3), 255, dtype=torch.uint8)
    assert module({CAMERAS[0]: frames})[CAMERAS[0]].unique().tolist() == [1]
    for call in (
        lambda: module({STATE: torch.zeros(1, 1, 1)}),
        lambda: module.action(torch.zeros(1, 1, 3)),
        lambda: module({CAMERAS[0]: frames.float()}),
        lambda: module({CAMERAS[0]: frames[:, :, 1:]}),
    ):
        with pytest.raises(DatasetError, match="batch, steps"):
            call()


def test_a_window_that_reaches_past_the_anchor_is_read_as_in_training(tmp_path):
    (episode,) = fakes.episodes([8], cameras=0)
    data = create(
        "aloha",
        root=fakes.write_aloha(tmp_path, [episode]),
        collate=c.HorizonCollator(4, 1, 2),
        transforms=[t.RelativeActions(state_columns=[0, 1])],
        val_fraction=0,
    )
    targets, module = (
        next(iter(data.predict_dataloader()))[ACTION][3:4],
        data.processor().as_module(),
    )
    for rows in (slice(2, 6), slice(2, 4), slice(3, 4)):
        actions = module.action(targets, {STATE: torch.tensor(episode.states[None, rows])})
        np.testing.assert_allclose(actions[0], episode.actions[2:6], atol=1e-5)


def test_text_is_refused_by_name(tmp_path):
    root = fakes.write_lerobot(tmp_path, fakes.episodes([3, 3], cameras=0))
    with pytest.raises(DatasetError, match="'task': expected a tensor, found list"):
        create("lerobot", root=root).processor().as_module()({"task": [["go"]]})


def test_slots_with_the_names_of_other_cameras_are_pointed_out(tmp_path):
    data = create("aloha", root=fakes.write_aloha(tmp_path), camera_slots={"0": "1", "side": "0"})
    with pytest.warns(UserWarning, match="its 'observation.images.0' are not training's"):
        data.processor().as_module()
