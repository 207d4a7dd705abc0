import pickle
from functools import partial

import fakes
import numpy as np
import psutil
import pytest
import torch
from contract import FormatContract
from fakes import MakesAFolder
from helpers import CAMERA, all_samples, assert_same, everything, pixels

from robofeed.collate import SliceCollator, WindowCollator
from robofeed.datamodules import TrajectoryDataModule, detect
from robofeed.episodes import ACTION, STATE, DatasetError

samples = partial(all_samples, "trajectory")
LENGTHS = [4, 2, 3]


class TestContract(FormatContract):
    name = "trajectory"


def check(root, data, action_scale=1, **options):
    """Compare with the episodes, and give the further fields."""
    assert detect(root) == "trajectory"
    obs, actions, *others = samples(root, collate=SliceCollator(), **options)
    assert (pixels(obs[:, 0]) == np.concatenate([np.stack(e.frames, 1) for e in data])).all()
    stored = torch.tensor(np.concatenate([episode.actions for episode in data]))
    assert_same(actions[:, 0], stored / action_scale)
    torch.testing.assert_close(
        TrajectoryDataModule(root, normalize={}).unnormalize(ACTION, actions[:, 0]),
        stored,
        atol=1e-4,
        rtol=0,
    )
    return others


def states(root):
    return samples(root, cameras=[])[STATE][:, 0].numpy()


def test_pusht_has_absolute_and_relative_actions(tmp_path):
    data = fakes.episodes(LENGTHS, cameras=1)
    torch.save(torch.ones(3, 4, 2), fakes.write_trajectory(tmp_path, data) / "rel_actions.pth")
    assert check(tmp_path, data) == []
    assert samples(tmp_path, relative=True)[ACTION].unique().tolist() == [1]
    assert samples(tmp_path, relative=True, action_scale=4)[ACTION].unique().tolist() == [0.25]


def test_cube_stores_numpy_frames_inside_torch_files(tmp_path):
    data = fakes.episodes(LENGTHS, cameras=1)
    fakes.write_trajectory(tmp_path, data, actions="actions", states="latents", frames=np.asarray)
    for path in (tmp_path / "obses").iterdir():
        path.rename(path.with_name(path.name.replace("_", "_00")))
    assert check(tmp_path, data) == []
    assert (states(tmp_path) == np.concatenate([episode.states for episode in data])).all()


def test_block_push(tmp_path):
    data = fakes.episodes(LENGTHS)
    np.save(
        tmp_path / "multimodal_push_observations.npy",
        fakes.padded([e.states for e in data]).double(),
    )
    np.save(
        tmp_path / "multimodal_push_actions.npy", fakes.padded([e.actions for e in data]).double()
    )
    np.save(tmp_path / "multimodal_push_masks.npy", fakes.padded([np.ones(n) for n in LENGTHS]))
    torch.save(torch.eye(3)[:, None].repeat(1, 4, 1), tmp_path / "onehot_goals.pth")
    (tmp_path / "obs_multiview").mkdir()
    for number, episode in enumerate(data):
        torch.save(
            torch.tensor(np.stack(episode.frames, 1)), tmp_path / f"obs_multiview/{number:03d}.pth"
        )
    (goal,) = check(tmp_path, data, action_scale=0.03)
    assert goal[:, 0].argmax(dim=1).tolist() == [0, 0, 0, 0, 1, 1, 2, 2, 2]


def test_kitchen_has_time_first_and_channels_first(tmp_path):
    data = fakes.episodes(LENGTHS, cameras=1)
    wide = [np.tile(episode.states, 20) for episode in data]
    for name, arrays in [
        ("observations_seq", wide),
        ("actions_seq", [e.actions for e in data]),
        ("existence_mask", [np.ones(n) for n in LENGTHS]),
    ]:
        np.save(tmp_path / f"{name}.npy", fakes.padded(arrays).transpose(0, 1).contiguous())
    torch.save(torch.eye(3)[None].repeat(4, 1, 1), tmp_path / "onehot_goals.pth")
    (tmp_path / "obses").mkdir()
    for number, episode in enumerate(data):
        frames = torch.tensor(episode.frames[0]).permute(0, 3, 1, 2)[:, None].float().contiguous()
        torch.save(frames, tmp_path / f"obses/{number:03d}.pth")
    (goal,) = check(tmp_path, data)
    assert goal[:, 0].argmax(dim=1).tolist() == [0, 0, 0, 0, 1, 1, 2, 2, 2]
    assert (states(tmp_path) == np.concatenate(wide)[:, :30]).all()


def write_libero(root, data, order):
    names = ["open/demo_2", "open/demo_10", "push/demo_0"]
    for index in order:
        (demo := root / "libero_goal" / names[index]).mkdir(parents=True)
        episode = data[index]
        np.save(demo / "actions.npy", episode.actions)
        for column, name in enumerate(["robot0_joint_pos", "robot0_eef", "robot0_gripper_pos"]):
            np.save(demo / f"{name}.npy", episode.states[:, column, None])
        np.save(demo / "object_states.npy", np.ones((len(episode), 1 + index)))
        for name, frames in zip(["agentview", "robot0_eye_in_hand"], episode.frames, strict=True):
            torch.save(torch.tensor(frames), demo / f"{name}_image.pth")
    return root


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_liberos_goal_is_the_end_of_its_tasks_lowest_demo(tmp_path, order):
    data = fakes.episodes(LENGTHS)
    (goal,) = check(write_libero(tmp_path, data, order), data)
    expected = [
        [fakes.frame(e, LENGTHS[e] - 1, camera) for camera in (0, 1)] for e in [0] * 6 + [2] * 3
    ]
    assert (pixels(goal) == expected).all()
    assert_same(samples(tmp_path, collate=SliceCollator(), exclude="*/demo_2")[2], goal[4:])
    assert states(tmp_path)[-1].tolist() == [2, 2, 202, 1, 1, 1] + [0] * 122


def test_dino_wm_pusht_has_videos_splits_and_scaled_actions(tmp_path):
    for split in ("train", "val"):
        root = fakes.write_trajectory(tmp_path / split, fakes.episodes(LENGTHS, cameras=0))
        torch.save(torch.ones(3, 4, 2), root / "velocities.pth")
        for number, length in enumerate(LENGTHS):
            frames = [fakes.numbered_frame(10 * number + step) for step in range(length)]
            fakes.write_video(root / f"obses/episode_{number:03d}.mp4", frames)
    module = TrajectoryDataModule(tmp_path, normalize={}, keys={STATE: ["states", "velocities"]})
    batch = everything(module.val_dataloader())
    assert module.val_episodes == ["val/0", "val/1", "val/2"]
    assert fakes.frame_numbers(pixels(batch[CAMERA][:, 0])).tolist() == [
        0,
        1,
        2,
        3,
        10,
        11,
        20,
        21,
        22,
    ]
    assert batch[ACTION][-1, 0].tolist() == pytest.approx([-0.02, 0.025])
    assert batch[STATE][-1, 0].tolist() == [2, 2, 202, 1, 1]


def test_dino_wm_maze_and_wall(tmp_path):
    data = fakes.episodes([3, 3], cameras=1)
    (fakes.write_trajectory(tmp_path, data, actions="actions") / "seq_lengths.pkl").unlink()
    with pytest.raises(DatasetError, match="padding would be taken for steps"):
        samples(tmp_path)
    torch.save(torch.full((2, 3, 1), 7.0), tmp_path / "door_locations.pth")
    assert (
        samples(tmp_path, collate=WindowCollator(features=["door_locations"]))["door_locations"]
        .flatten()
        .tolist()
        == [7] * 6
    )
    torch.save(torch.tensor([3, 1]), tmp_path / "seq_lengths.pth")
    assert samples(tmp_path)["frame_index"].tolist() == [0, 1, 2, 0]


def test_frame_files_are_mapped_and_not_loaded_for_each_sample(tmp_path):
    root = fakes.write_trajectory(tmp_path, fakes.episodes([2, 2], cameras=1))
    loader = TrajectoryDataModule(root, image_dtype="uint8").predict_dataloader()
    assert next(iter(loader))[CAMERA][:, 0, 0, 0, 0].tolist() == [255] * 4
    mapped = {mapping.path for mapping in psutil.Process().memory_maps()}
    assert {str(path) for path in (root / "obses").iterdir()} <= mapped


@pytest.mark.parametrize("name", ["states.pth", "obses/episode_000.pth", "seq_lengths.pkl"])
def test_no_file_can_run_code(tmp_path, monkeypatch, name):
    monkeypatch.chdir(fakes.write_trajectory(tmp_path))
    if name.endswith("pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(MakesAFolder()))
    else:
        torch.save(MakesAFolder(), name)
    with pytest.raises(DatasetError, match=f"{name}: pickle: expected only arrays"):
        samples(tmp_path)
    assert not (tmp_path / "made").exists()


def test_absent_or_short_frames_matter_only_if_they_are_used(tmp_path):
    root = fakes.write_trajectory(tmp_path, fakes.episodes(LENGTHS, cameras=1))
    torch.save(torch.zeros(1, *fakes.SIZE, 3, dtype=torch.uint8), root / "obses/episode_001.pth")
    (root / "obses/episode_002.pth").unlink()
    with pytest.raises(DatasetError, match="episode_001.pth: steps: expected at least 2"):
        samples(root)
    with pytest.raises(DatasetError, match="episode_002.pth: file.*No such file"):
        samples(root, exclude=[1])
    assert len(states(root)) == 9


def served_episodes(root, **options):
    return samples(root, **options)[STATE][:, 0, 0].tolist()


@pytest.mark.parametrize("frames", [torch.from_numpy, np.asarray])
def test_frames_may_be_padded_or_have_a_final_one_but_no_others(tmp_path, caplog, frames):
    fakes.write_trajectory(tmp_path, fakes.episodes([6, 6, 3], cameras=1), frames=frames)
    (tmp_path / "seq_lengths.pkl").write_bytes(pickle.dumps([6, 2, 2]))
    assert (pixels(samples(tmp_path)[CAMERA][-1, 0]) == fakes.frame(2, 1, 0)).all()
    assert "episode_002.pth has one frame more" in caplog.text
    (tmp_path / "seq_lengths.pkl").write_bytes(pickle.dumps([6, 2, 1]))
    with pytest.raises(DatasetError, match="002.pth: frames: expected 1, one for each.*found 3"):
        samples(tmp_path)


def test_a_libero_demo_with_more_actions_than_states_is_refused(tmp_path):
    write_libero(tmp_path, fakes.episodes(LENGTHS), range(3))
    np.save(tmp_path / "libero_goal/open/demo_10/actions.npy", np.ones((3, 2)))
    with pytest.raises(DatasetError, match="actions.npy: actions: expected 2, one for.*found 3"):
        samples(tmp_path)
    assert served_episodes(tmp_path, skip_broken=True) == [0] * 4 + [2] * 3


@pytest.mark.parametrize("count", [2, 4])
def test_tensors_must_agree_on_the_number_of_episodes(tmp_path, count):
    fakes.write_trajectory(tmp_path, fakes.episodes(LENGTHS, cameras=0))
    torch.save(torch.ones(count, 4, 3), tmp_path / "states.pth")
    message = f"states.pth: episodes: expected 3, as in abs_actions.pth, found {count}"
    with pytest.raises(DatasetError, match=message):
        samples(tmp_path, skip_broken=True)


def test_frame_files_that_are_numbered_from_one_are_refused(tmp_path):
    fakes.write_trajectory(tmp_path, fakes.episodes([2, 2], cameras=1))
    for n in (1, 0):
        (tmp_path / f"obses/episode_00{n}.pth").rename(tmp_path / f"obses/episode_00{n + 1}.pth")
    with pytest.raises(
        DatasetError, match="obses: file numbers: expected 0 to 1, .* found 2, and no 0"
    ):
        samples(tmp_path, skip_broken=True)
    assert served_episodes(tmp_path, cameras=[]) == [0, 0, 1, 1]


def test_float_frames_run_up_to_1_or_255(tmp_path):
    data = fakes.episodes(LENGTHS, cameras=1)
    fakes.write_trajectory(tmp_path, data, frames=lambda frames: torch.tensor(frames) / 255)
    fading_in = torch.tensor(data[0].frames[0]).float()
    fading_in[0], data[0].frames[0][0] = 0.75, 1
    torch.save(fading_in, tmp_path / "obses/episode_000.pth")
    assert check(tmp_path, data) == []


@pytest.mark.parametrize(
    ("axis", "names"),
    [
        (0, ["multimodal_push_masks", "multimodal_push_observations", "multimodal_push_actions"]),
        (1, ["existence_mask", "observations_seq", "actions_seq"]),
    ],
)
def test_an_episode_whose_mask_has_a_gap_is_refused(tmp_path, axis, names):
    mask, steps = np.array([[1, 1, 0, 1], [1, 1, 1, 0]]), np.arange(8.0).reshape(2, 4, 1)
    for name, array in zip(names, [mask, steps, steps], strict=True):
        np.save(tmp_path / f"{name}.npy", np.moveaxis(array, 0, axis))
    with pytest.raises(DatasetError, match=f"{names[0]}.npy: episode 0: .* a gap at step 2"):
        samples(tmp_path)
    assert samples(tmp_path, skip_broken=True)[STATE].flatten().tolist() == [4, 5, 6]


@pytest.mark.parametrize(("pattern", "goal"), [("actions.npy", (0, 3)), ("*.pth", (1, 1))])
def test_a_libero_demo_that_lacks_files_is_broken(tmp_path, pattern, goal):
    write_libero(tmp_path, fakes.episodes(LENGTHS), range(2))
    for path in list(tmp_path.glob(f"*/open/demo_2/{pattern}")):
        path.unlink()
    with pytest.raises(DatasetError, match="demo_2/.*No such file"):
        samples(tmp_path)
    obs, _, goals = samples(tmp_path, collate=SliceCollator(), skip_broken=True, action_scale=2)
    assert (pixels(obs[:, 0, 1]) == [fakes.frame(1, step, 1) for step in (0, 1)]).all()
    assert (pixels(goals[:, 0]) == fakes.frame(*goal, 0)).all()


def test_frames_in_other_files_are_read_or_named(tmp_path, caplog):
    fakes.write_trajectory(tmp_path, fakes.episodes([2, 1], cameras=0))
    (tmp_path / "obses/episode_000.gif").touch()
    assert CAMERA not in samples(tmp_path)
    assert "episode_000.gif is not read" in caplog.text
    fakes.write_numbered_video(tmp_path / "obses/episode_000.avi", [4, 5])
    fakes.write_numbered_video(tmp_path / "obses/episode_001.mkv", [9])
    assert fakes.frame_numbers(pixels(samples(tmp_path)[CAMERA][:, 0])).tolist() == [4, 5, 9]
    fakes.write_numbered_video(tmp_path / "obses/episode_000_wrist.mp4", [1, 2])
    samples(tmp_path)
    assert "episode_000_wrist.mp4 is not read" in caplog.text


def test_an_incomplete_split_folder_is_named(tmp_path):
    for split in ("train", "val"):
        fakes.write_trajectory(tmp_path / split, fakes.episodes([2, 1], cameras=0))
    (tmp_path / "val/states.pth").unlink()
    (tmp_path / "test/plots").mkdir(parents=True)
    with pytest.raises(DatasetError, match="val: files: expected those of train/.*'states.pth'"):
        samples(tmp_path)
    assert served_episodes(tmp_path, exclude="val") == [0, 0, 1]


@pytest.mark.parametrize("frames", [torch.from_numpy, np.asarray])
def test_a_bad_frame_file_breaks_only_its_episode(tmp_path, frames):
    data = fakes.episodes([2] * 5)
    paths = sorted(fakes.write_trajectory(tmp_path, data, frames=frames).glob("obses/*"))
    paths[0].write_bytes(paths[0].read_bytes()[:300])
    torch.save(frames(np.stack(data[2].frames, 1)[:1]), paths[2])
    paths[3].unlink()
    obs, _ = samples(tmp_path, collate=SliceCollator(), skip_broken=True)
    assert (pixels(obs[:, 0, 1]) == [fakes.frame(e, s, 1) for e in (1, 4) for s in (0, 1)]).all()
    assert served_episodes(tmp_path, exclude=[0, 2, 3]) == [1, 1, 4, 4]
    assert len(states(tmp_path)) == 10


def test_frame_files_that_outnumber_the_episodes_prove_nothing(tmp_path):
    fakes.write_trajectory(tmp_path, fakes.episodes([2, 2, 2]))
    for path in (tmp_path / "states.pth", tmp_path / "abs_actions.pth"):
        torch.save(torch.load(path)[[0, 2]], path)
    (tmp_path / "seq_lengths.pkl").write_bytes(pickle.dumps([2, 2]))
    with pytest.raises(DatasetError, match="expected 0 to 1, as in abs_actions.pth, found 2"):
        samples(tmp_path)
    assert samples(tmp_path, cameras=[])[STATE][:, 0, 0].tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize("odd", [0, 1])
def test_a_file_with_another_number_of_views_is_its_episodes_fault(tmp_path, odd):
    fakes.write_trajectory(tmp_path, fakes.episodes([2, 2, 2]))
    path = tmp_path / f"obses/episode_{odd:03d}.pth"
    torch.save(torch.load(path)[:, 1:].clone(), path)
    with pytest.raises(DatasetError, match=f"{path.name}: frames: expected 2 views"):
        samples(tmp_path, cameras=[0])
    data = TrajectoryDataModule(tmp_path, skip_broken=True)
    assert (list(data.skipped_episodes), len(data.data.cameras)) == ([str(odd)], 2)


def test_splits_must_have_actions_of_one_kind_and_scale(tmp_path):
    data = fakes.episodes(LENGTHS, cameras=0)
    train = fakes.write_trajectory(tmp_path / "train", data)
    fakes.write_trajectory(tmp_path / "val", data, actions="rel_actions")
    with pytest.raises(
        DatasetError, match="one kind in all splits.*abs_actions.pth.*rel_actions.pth"
    ):
        samples(tmp_path)
    (train / "abs_actions.pth").rename(train / "rel_actions.pth")
    torch.save(torch.ones(3, 4, 2), train / "velocities.pth")
    with pytest.raises(DatasetError, match="over 100.*over 1'"):
        samples(tmp_path)
    assert samples(tmp_path, action_scale=2)[ACTION][-1, 0].tolist() == [-1, 1.25]


def test_liberos_cameras_may_differ_in_size_unless_the_goal_is_used(tmp_path):
    data = fakes.episodes(LENGTHS)
    for episode in data:
        episode.frames[1] = episode.frames[1][:, :4].copy()
    root = write_libero(tmp_path, data, (0, 1, 2))
    assert samples(root)["observation.images.robot0_eye_in_hand"].shape[-2] == 4
    with pytest.raises(DatasetError, match="goal: expected cameras of one size"):
        samples(root, collate=SliceCollator(obs=[STATE]))


@pytest.mark.parametrize("count", [0, 2])
def test_a_camera_that_ends_early_gives_no_goal(tmp_path, count):
    data = fakes.episodes(LENGTHS)
    data[0].frames[0] = data[0].frames[0][:count]
    write_libero(tmp_path, data, range(3))
    with pytest.raises(DatasetError, match=rf"demo_2: goal: .*found \[{count}, 4\] frames"):
        samples(tmp_path, collate=SliceCollator(), exclude="*/demo_2")
    assert served_episodes(tmp_path, skip_broken=True) == [1] * 2 + [2] * 3


def test_a_libero_demo_without_steps_leaves_the_others_alone(tmp_path):
    write_libero(tmp_path, fakes.episodes(LENGTHS), range(3))
    for path in tmp_path.glob("*/open/demo_10/*.npy"):
        np.save(path, np.load(path)[:0])
    assert served_episodes(tmp_path, skip_broken=True) == [0] * 4 + [2] * 3
