import fakes
import numpy as np
import pytest
import torch
from helpers import all_samples, everything
from scipy.spatial.transform import Rotation

from robofeed.collate import WindowCollator
from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import ConvertRotation, Processor, RelativeActions, RelativePoses
from robofeed.transforms.rotations import WIDTHS

AXES = np.r_[np.eye(3), -np.eye(3), Rotation.random(20, 0).apply([1, 0, 0])]
NEAR = [0, 1e-7, 1e-5, 1e-3]
LOCKED = [
    [a, s * (np.pi / 2 - e), b]
    for s in (1, -1)
    for e in NEAR
    for a, b in [(0, 0), (0.4, -2), (3, 1)]
]
TURNS = Rotation.concatenate(
    [
        Rotation.random(200, 1),
        *(Rotation.from_rotvec(AXES * angle) for e in NEAR for angle in (e, np.pi - e)),
        Rotation.from_euler("xyz", LOCKED),
    ]
)


def written(turns, form):
    matrices = turns.as_matrix()
    return {
        "quat_xyzw": turns.as_quat(),
        "quat_wxyz": turns.as_quat()[:, [3, 0, 1, 2]],
        "euler_xyz": turns.as_euler("xyz"),
        "axis_angle": turns.as_rotvec(),
        "rot6d_rows": matrices[:, :2].reshape(-1, 6),
        "rot6d_columns": matrices.transpose(0, 2, 1)[:, :2].reshape(-1, 6),
    }[form]


def read(values, form):
    values = np.asarray(values, float)
    if form.startswith("quat"):
        np.testing.assert_allclose(np.linalg.norm(values, axis=1), 1, atol=1e-5)
        return Rotation.from_quat(values if form == "quat_xyzw" else values[:, [1, 2, 3, 0]])
    if not form.startswith("rot6d"):
        return (
            Rotation.from_euler("xyz", values)
            if form == "euler_xyz"
            else Rotation.from_rotvec(values)
        )
    rows = np.stack([values[:, :3], values[:, 3:], np.cross(values[:, :3], values[:, 3:])], 1)
    np.testing.assert_allclose(rows @ rows.transpose(0, 2, 1) - np.eye(3), 0, atol=1e-5)
    return Rotation.from_matrix(rows if form == "rot6d_rows" else rows.transpose(0, 2, 1))


def converter(source, target, start=0):
    return ConvertRotation(ACTION, list(range(start, start + WIDTHS[source])), source, target)


@pytest.mark.filterwarnings("ignore:Gimbal lock")
@pytest.mark.parametrize("target", WIDTHS)
@pytest.mark.parametrize("source", WIDTHS)
def test_every_pair_agrees_with_scipy_also_near_180_degrees_and_gimbal_lock(source, target):
    given = torch.tensor(
        np.pad(written(TURNS, source), ((0, 0), (1, 2)), constant_values=7)
    ).float()
    step = converter(source, target, start=1)
    there = step.forward(given[None], {})
    back = step.inverse(there, {})
    for values, form in ((there[0], target), (back[0], source)):
        assert (read(values[:, 1:-2], form).inv() * TURNS).magnitude().max() < 2e-6
        assert values[:, [0, -2, -1]].unique().tolist() == [7]
    if target.startswith("quat"):
        return
    np.testing.assert_allclose(there[0, :200, 1:-2], written(TURNS[:200], target), atol=2e-5)


@pytest.mark.parametrize("target", WIDTHS)
def test_any_prediction_becomes_a_valid_rotation(target):
    width = WIDTHS[target]
    noise = torch.randn(50, width, generator=torch.Generator().manual_seed(0))
    odd = torch.cat([torch.zeros(1, width), torch.ones(1, width), torch.eye(width), 1e4 * noise])
    for source in ("quat_wxyz", "rot6d_rows"):
        assert len(read(converter(source, target).inverse(odd[None], {})[0], source)) == len(odd)


def test_a_6d_prediction_keeps_its_first_row_and_the_plane_of_both():
    rows = converter("rot6d_rows", "rot6d_rows").inverse(torch.tensor([[[0.0, 2, 0, 3, 5, 0]]]), {})
    np.testing.assert_allclose(rows[0, 0], [0, 1, 0, 1, 0, 0], atol=1e-6)


@pytest.mark.parametrize("form", WIDTHS)
def test_gradients_are_exact_at_the_identity(form):
    step, still = converter("axis_angle", form), torch.zeros(1, 1, 3)
    slopes = torch.autograd.functional.jacobian(
        lambda turn: step.inverse(step.forward(turn, {}), {}), still
    )
    np.testing.assert_allclose(slopes.reshape(3, 3), np.eye(3), atol=1e-6)


def test_columns_are_checked():
    assert ConvertRotation(ACTION, (3, 6), "euler_xyz", "quat_xyzw").columns == [3, 4, 5]
    with pytest.raises(DatasetError, match="4 in a row for quat_xyzw"):
        ConvertRotation(ACTION, [3, 4, 5], "quat_xyzw", "euler_xyz")
    with pytest.raises(DatasetError, match="expected the columns 3:6, found the shape .5,."):
        converter("euler_xyz", "axis_angle", 3).forward(torch.zeros(1, 1, 5), {})
    with pytest.raises(DatasetError, match="separate poses"):
        RelativePoses([0, 5])
    assert RelativePoses(np.array([0, 7])).starts == [0, 7]
    with pytest.raises(DatasetError, match="starts: expected a list of column numbers, found 7"):
        RelativePoses(7)
    with pytest.raises(DatasetError, match="columns: expected a list of column numbers, found 3"):
        ConvertRotation(ACTION, 3, "euler_xyz", "quat_xyzw")


@pytest.mark.parametrize("device", [None, "cpu"])
def test_two_arms_poses_are_relative_in_se3_and_come_back_on_the_robot(tmp_path, device):
    random, turns = np.random.default_rng(0), [Rotation.random(6, seed) for seed in range(4)]
    places = random.normal(size=(4, 6, 3))
    grip = np.ones((6, 1))
    states = np.hstack([places[0], turns[0].as_quat(), places[1], turns[1].as_quat()])
    actions = np.hstack(
        [places[2], turns[2].as_rotvec(), grip, places[3], turns[3].as_rotvec(), grip]
    )
    root = fakes.write_aloha(
        tmp_path, [fakes.Episode(states.astype("f4"), actions.astype("f4"), [])]
    )
    steps = [RelativePoses([0, 7], "axis_angle", [0, 7], "quat_xyzw")]
    steps += [converter("axis_angle", "rot6d_rows", start) for start in (10, 3)]
    options = {"collate": WindowCollator(1, 3, pad=False), "val_fraction": 0, "device": device}
    data = create("aloha", root=root, transforms=steps, **options)
    batch = everything(data.predict_dataloader())[ACTION]
    assert data.action_dim == 20
    raw = data.unnormalize(ACTION, batch)
    for arm, anchor in np.ndindex(2, 4):
        chunk, back = slice(anchor, anchor + 3), turns[arm][anchor].inv()
        expected = np.c_[
            back.apply(places[2 + arm, chunk] - places[arm, anchor]),
            written(back * turns[2 + arm][chunk], "rot6d_rows"),
            grip[:3],
        ]
        np.testing.assert_allclose(raw[anchor, :, 10 * arm : 10 * arm + 10], expected, atol=1e-5)
    data.processor().save("processor.json")
    commands = Processor.load("processor.json").action(batch[1], {STATE: states[1]})
    np.testing.assert_allclose(commands, actions[1:4], atol=1e-4)


def test_a_conversion_before_a_relative_step_is_refused_unless_the_states_form_is_given(tmp_path):
    poses = np.random.default_rng(0).normal(size=(4, 6)).astype("f4")
    root = fakes.write_aloha(tmp_path, [fakes.Episode(poses, poses, [])])
    state, action = (ConvertRotation(n, [3, 6], "euler_xyz", "axis_angle") for n in (STATE, ACTION))

    def actions(*steps):
        return all_samples("aloha", root, transforms=list(steps))[ACTION]

    for steps, message in [
        ([state, action, RelativePoses()], "expected it as it is stored"),
        ([state, action, RelativeActions()], "expected it as it is stored"),
        ([action, RelativePoses(), state], "'state_starts', 'state_rotation': expected"),
        ([action, RelativePoses(state_rotation="euler_xyz")], "'state_starts': expected"),
        ([action, RelativeActions(), state], "'state_columns': expected the state's stored layout"),
    ]:
        with pytest.raises(DatasetError, match=message):
            actions(*steps)
    relative = actions(action, RelativePoses([0], "axis_angle", [0], "euler_xyz"), state)
    np.testing.assert_allclose(relative, np.zeros((4, 1, 6)), atol=1e-6)
