import json

import fakes
import h5py
import numpy as np
import pytest
from contract import FormatContract
from fakes.damage import edit_json
from fakes.maniskill import write_maniskill
from helpers import all_samples, assert_same, sound_ones
from transitions import TransitionContract, steps_of, transitions

from robofeed.datamodules import create, detect
from robofeed.episodes import STATE, DatasetError

DATA = fakes.episodes([3, 2])
STEPS = [(0, 0, 0, 1, 0), (0, 1, 0, 2, 0), (0, 2, 0, 3, 1), (1, 0, 1, 1, 0), (1, 1, 1, 2, 0)]


class TestManiSkill(FormatContract, TransitionContract):
    name = "maniskill"


def write_download(root):
    return write_maniskill(root, DATA, "trajectory", lambda _: {}, obs_mode="none")


@pytest.mark.parametrize(
    "observe", [lambda own: own.states, lambda own: {"state": own.states, "rgb": own.frames[0]}]
)
def test_flat_observations_are_the_state(tmp_path, observe):
    root = write_maniskill(tmp_path, DATA, observe=observe)
    assert steps_of(transitions("maniskill", root / "trajectory.rgbd.h5")) == STEPS


def test_a_download_says_that_it_must_be_replayed_first(tmp_path):
    assert detect(write_download(tmp_path)) == "maniskill"
    with pytest.raises(DatasetError, match="must be replayed first.*--traj-path trajectory.h5"):
        create("maniskill", root=tmp_path).setup("fit")
    keys = {STATE: "env_states/actors/cube"}
    assert steps_of(transitions("maniskill", tmp_path, keys=keys)) == STEPS


def test_of_a_folder_the_replay_is_read_and_two_modes_are_refused(tmp_path, caplog):
    write_maniskill(write_download(tmp_path), DATA, control_mode="pd_joint_pos")
    assert steps_of(transitions("maniskill", tmp_path)) == STEPS
    assert "left out 'trajectory.h5', without observations" in caplog.text
    write_maniskill(tmp_path, DATA, "other", control_mode="pd_joint_delta_pos")
    with pytest.raises(DatasetError, match="control_mode: expected one.*delta_pos' in other.h5"):
        all_samples("maniskill", tmp_path)


def test_flags_inside_a_trajectory_do_not_split_it(tmp_path):
    with h5py.File(write_maniskill(tmp_path, DATA) / "trajectory.rgbd.h5", "r+") as file:
        file["traj_0/truncated"][:] = file["traj_1/terminated"][0] = True
    assert steps_of(transitions("maniskill", tmp_path)) == [*STEPS[:3], (1, 0, 1, 1, 1), STEPS[4]]


def test_the_json_gives_the_table_and_the_rate_and_an_edit_is_noticed(tmp_path):
    write_maniskill(tmp_path, DATA, failed=[1], sim_config={"control_freq": 20})
    table = create("maniskill", root=tmp_path).table
    assert table[["success", "episode_seed", "seconds", "env_id"]].to_numpy().tolist() == [
        [True, 0, 0.15, "PickCube-v1"],
        [False, 7, 0.1, "PickCube-v1"],
    ]
    content = json.loads((path := tmp_path / "trajectory.rgbd.json").read_text())
    content["episodes"].reverse()
    content["episodes"][0]["success"] = True
    path.write_text(json.dumps(content), "utf-16")
    assert create("maniskill", root=tmp_path).table.success.tolist() == [True, True]


def test_a_json_that_is_absent_foreign_or_of_another_file_is_named(tmp_path, caplog):
    expected = all_samples("maniskill", write_maniskill(tmp_path / "data", DATA))
    other = write_maniskill(tmp_path / "other", fakes.episodes([3, 4, 5]))
    path = (other / "trajectory.rgbd.json").replace(tmp_path / "data/trajectory.rgbd.json")
    assert_same(all_samples("maniskill", path.parent), expected)
    assert "lacks 'traj_2'" in caplog.text and "4 steps, but it has 2 actions" in caplog.text
    path.write_text('{"episodes": []}')
    with pytest.raises(DatasetError, match=r"rgbd\.json.*expected 'env_info'"):
        all_samples("maniskill", path.parent)
    path.unlink()
    assert_same(all_samples("maniskill", path.parent), expected)
    assert "trajectory.rgbd.json is missing" in caplog.text


def test_depth_is_named_after_its_camera_and_an_array_of_other_length_is_refused(tmp_path):
    with h5py.File(write_maniskill(tmp_path, DATA) / "trajectory.rgbd.h5", "r+") as file:
        del file["traj_1/obs/agent/qpos"]
        file["traj_1/obs/agent/qpos"] = np.zeros((5, 1), np.float32)
    with pytest.raises(DatasetError, match="'traj_1/obs/agent/qpos': expected 2 rows.*found 5"):
        all_samples("maniskill", tmp_path)
    module = create("maniskill", root=tmp_path, skip_broken=True)
    assert module.episodes == ["trajectory.rgbd.h5/traj_0"]
    depth = module.episode(module.episodes[0])["observation.depth.1"]
    assert depth[:, -1, -1].tolist() == [[5], [15], [25]]


def test_the_json_of_an_unregistered_environment_is_sound(tmp_path):
    path = write_maniskill(tmp_path, DATA, failed=[0]) / "trajectory.rgbd.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"env_info": None}))
    assert steps_of(transitions("maniskill", tmp_path, where="success")) == STEPS[3:]


@pytest.mark.parametrize("key", ["obs/extra/tcp", "obs"])
def test_the_first_trajectory_is_blamed_for_what_it_lacks(tmp_path, key):
    data = fakes.episodes([1, 2])
    write_maniskill(write_maniskill(tmp_path, data, "a"), data[1:], "b")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        del file[f"traj_0/{key}"]
    with pytest.raises(DatasetError, match=f"'{key}.*as in other episodes.*exclude 'a.h5/traj_0'"):
        all_samples("maniskill", tmp_path)
    for options in ({"skip_broken": True}, {"exclude": "a.h5/traj_0"}):
        states = all_samples("maniskill", tmp_path, **options)[STATE]
        assert states[:, 0].tolist() == data[1].states.tolist() * 2


def test_a_trajectory_with_a_part_too_many_is_the_one_to_exclude(tmp_path):
    write_maniskill(tmp_path, data := fakes.episodes([1, 2, 2]), "a")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["traj_1/obs/agent/more"] = np.zeros((3, 1), np.float32)
    with pytest.raises(DatasetError, match="more'.*exclude the few that have it: 'a.h5/traj_1'"):
        all_samples("maniskill", tmp_path)
    states = all_samples("maniskill", tmp_path, exclude="a.h5/traj_1")[STATE]
    assert states[:, 0].tolist() == data[0].states.tolist() + data[2].states.tolist()


def write_linked(root, *keys):
    with h5py.File(write_maniskill(root, DATA) / "trajectory.rgbd.h5", "r+") as file:
        for key in keys:
            file.pop(key, None)
            file[key] = h5py.ExternalLink("other.bin", "x")
    return root


@pytest.mark.parametrize("key", ["obs", "obs/agent", "obs/extra/camera_pose", "actions"])
def test_a_link_in_the_state_or_the_action_is_refused(tmp_path, key):
    write_linked(tmp_path, f"traj_0/{key}", f"traj_1/{key}")
    with pytest.raises(DatasetError, match=f"'{key}': expected data in this file.*other.bin"):
        all_samples("maniskill", tmp_path, cameras=[])


def test_a_linked_group_costs_only_its_episode_or_is_named(tmp_path, caplog):
    root = write_linked(tmp_path / "one", "traj_0/obs/agent")
    assert steps_of(transitions("maniskill", root, skip_broken=True)) == STEPS[3:]
    root = write_linked(tmp_path / "all", "traj_0/obs/sensor_data", "traj_1/obs/sensor_data")
    assert steps_of(transitions("maniskill", root)) == STEPS
    assert "cannot read 'obs/sensor_data', first in 'trajectory.rgbd.h5/traj_0'" in caplog.text


def test_roots_must_share_their_control_mode(tmp_path):
    roots = [write_maniskill(tmp_path / n, DATA, control_mode="pd_joint_pos") for n in "ab"]
    assert steps_of(transitions("maniskill", roots)) == STEPS * 2
    path = write_maniskill(roots[1], DATA) / "trajectory.rgbd.json"
    edit_json(path, episodes=[{"episode_id": n, "control_mode": "pd_ee_pose"} for n in (0, 1)])
    with pytest.raises(DatasetError, match="b: control_mode: expected pd_joint_pos.*pd_ee_pose"):
        all_samples("maniskill", roots)


def test_an_episode_with_two_entries_that_differ_is_refused(tmp_path):
    path = write_maniskill(tmp_path, DATA, failed=[1]) / "trajectory.rgbd.json"
    first, second = json.loads(path.read_text())["episodes"]
    edit_json(path, episodes=[first, second, first, second | {"success": True}])
    message = "'traj_1': expected one entry, found {'success': False} and {'success': True}"
    with pytest.raises(DatasetError, match=message):
        all_samples("maniskill", tmp_path, where="success")
    assert steps_of(transitions("maniskill", tmp_path, skip_broken=True)) == STEPS[:3]


def test_a_link_in_place_of_the_first_trajectory_costs_only_that(tmp_path):
    assert detect(write_linked(tmp_path, "traj_0")) == "maniskill"
    with pytest.raises(DatasetError, match="'traj_0': expected data in this file.*other.bin"):
        all_samples("maniskill", tmp_path)
    assert steps_of(transitions("maniskill", tmp_path, skip_broken=True)) == STEPS[3:]


def test_a_cut_json_costs_only_its_own_episodes(tmp_path):
    for name in "ab":
        write_maniskill(tmp_path, DATA, name, sim_config={"control_freq": 20})
    (tmp_path / "a.json").write_text('{"env_info": {')
    with pytest.raises(DatasetError, match=r"a\.json.*expected JSON"):
        all_samples("maniskill", tmp_path)
    for options in ({"skip_broken": True}, {"exclude": ["a.h5/*"]}, {"include": ["b.h5/*"]}):
        module = create("maniskill", root=tmp_path, **options)
        assert module.episodes == ["b.h5/traj_0", "b.h5/traj_1"] and module.data.traits.fps == 20


def test_control_modes_may_not_differ_within_a_file(tmp_path):
    path = write_maniskill(tmp_path, fakes.episodes([3, 3, 3])) / "trajectory.rgbd.json"
    content = json.loads(path.read_text())
    for entry, mode in zip(
        content["episodes"], ["pd_joint_delta_pos", "pd_joint_pos", "pd_joint_pos"], strict=True
    ):
        entry["control_mode"] = mode
    content["episodes"] += [content["episodes"][0] | {"episode_id": n} for n in (7, 8, 9)]
    path.write_text(json.dumps(content))
    message = "expected 'pd_joint_pos', as in most episodes, found 'pd_joint_delta_pos'"
    assert sound_ones("maniskill", tmp_path, message) == [1, 2]
