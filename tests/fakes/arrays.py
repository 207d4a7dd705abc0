"""Files of one episode each: with plain names, and as RoboTwin and DROID lay them out."""

import json

import h5py
import numpy as np

from .steps import SIZE, episodes, frame, jpeg
from .videos import write_numbered_video, write_video

SERIALS = {"wrist": "13062452", "ext1": "20521388", "ext2": "24259877"}


def write_file(path, arrays, attrs=(), save=np.savez):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        save(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        file.update(arrays)
        file.attrs.update(dict(attrs))
    return path


def write_arrays(root, data=None):
    """HDF5 and .npz files take turns."""
    for number, episode in enumerate(data or episodes()):
        arrays = {"state": episode.states, "actions": episode.actions}
        arrays |= {f"cameras/{camera}/rgb": own for camera, own in enumerate(episode.frames)}
        write_file(root / f"run_{number}/steps.{('h5', 'npz')[number % 2]}", arrays)
    return root


def joints(episode, rows):
    """Fourteen columns, which tell the episode, the row and the column."""
    return 1000.0 * episode + 20 * np.asarray(rows)[..., None] + np.arange(14)


def robotwin_jpegs(episode, rows, camera, is_marked=False):
    """OpenCV gets RGB, unless the JPEG has the comment that calls it standard."""
    frames = (frame(episode, row, camera) for row in range(rows))
    files = [jpeg(f[..., ::-1] if is_marked else f, 100).tobytes() for f in frames]
    comment = b"\xff\xfe\x00\x0aXPL-RGB1" * is_marked
    return np.array([file[:2] + comment + file[2:] for file in files])


def write_robotwin(root, lengths=(6, 5, 7)):
    """`lengths` count rows."""
    for number, rows in enumerate(lengths):
        values = joints(number, range(rows))
        arrays = {"joint_action/vector": values, "pointcloud": np.zeros((rows, 0))}
        for side, first in (("left", 0), ("right", 7)):
            arrays[f"joint_action/{side}_arm"] = values[:, first : first + 6]
            arrays[f"joint_action/{side}_gripper"] = values[:, first + 6]
        for camera, name in enumerate(("head", "left", "right", "front")):
            arrays[f"observation/{name}_camera/rgb"] = robotwin_jpegs(number, rows, camera % 3)
            arrays[f"observation/{name}_camera/intrinsic_cv"] = np.ones((rows, 3, 3))
        write_file(root / f"lift/clean/data/episode{number}.hdf5", arrays)
        (folder := root / "lift/clean/instructions").mkdir(exist_ok=True)
        wordings = {"seen": [f"lift pot {number}", "raise it"], "unseen": ["hoist it"]}
        (folder / f"episode{number}.json").write_text(json.dumps(wordings))
    return root


def write_robotwin_xpolicy(root, lengths=(6, 5, 7)):
    """`lengths` count rows before the shift. The odd episodes' JPEGs are marked as standard."""
    for number, rows in enumerate(lengths):
        values = joints(number, range(rows)).astype(np.float32)
        arrays = {"data_format_version": "v1.0", "additional_info/frequency": np.int32(15)}
        arrays["instructions"] = json.dumps([f"lift pot {number}", "raise it"])
        for group, own in (("state", values[:-1]), ("action", values[1:])):
            for side, first in (("left", 0), ("right", 7)):
                arrays[f"{group}/{side}_arm_joint_states"] = own[:, first : first + 6]
                arrays[f"{group}/{side}_ee_joint_states"] = own[:, first + 6 : first + 7]
        for camera, name in enumerate(("head", "left_wrist", "right_wrist")):
            arrays[f"vision/cam_{name}/colors"] = robotwin_jpegs(
                number, rows - 1, camera, number % 2
            )
            arrays[f"vision/cam_{name}/shape"] = np.array([*SIZE, 3], np.int32)
        write_file(root / f"lift/aloha_agilex/data/episode_{number:07d}.hdf5", arrays)
    return root


def write_droid(root, lengths=(7, 6, 8)):
    """Rows 0 and 3 are paused. Frame numbers are 80 x camera + 10 x episode + row.

    Each episode has its own serials, and the even ones' videos lack the last frame.
    """
    for number, rows in enumerate(lengths):
        folder = root / f"LAB/success/2023-07-07/Fri_Jul__7_09_4{number}_2023"
        values, is_moving = joints(number, range(rows)), ~np.isin(np.arange(rows), (0, 3))
        serials = {role: f"{number}{serial}" for role, serial in SERIALS.items()}
        arrays = {
            "observation/robot_state/joint_positions": values[:, :7],
            "observation/robot_state/gripper_position": values[:, 7],
            "observation/controller_info/movement_enabled": is_moving,
            "action/joint_velocity": -values[:, :7],
            "action/gripper_position": -values[:, 7],
        }
        for role, serial in serials.items():
            arrays[f"observation/camera_type/{serial}"] = np.full(rows, int(role != "wrist"))
            arrays[f"observation/camera_extrinsics/{serial}_left"] = values[:, :6] * (
                role == "ext2"
            )
        facts = {"success": number != 1, "current_task": f"Move object {number}"}
        write_file(folder / "trajectory.h5", arrays, facts)
        facts |= {f"{role}_cam_serial": serial for role, serial in serials.items()}
        facts |= {"lab": "LAB", "wrist_cam_extrinsics": [0.0] * 6}
        (folder / f"metadata_LAB+{number}.json").write_text(json.dumps(facts))
        for camera, serial in enumerate(serials.values()):
            numbers = 80 * camera + 10 * number + np.arange(rows - 1 + number % 2)
            write_numbered_video(folder / f"recordings/MP4/{serial}.mp4", numbers, codec="mpeg4")
    return root


def write_examples(folder):
    write_arrays(folder / "arrays")
    write_robotwin(folder / "robotwin")
    write_robotwin_xpolicy(folder / "robotwin_xpolicy")
    write_droid(folder / "droid_raw")
    for number, episode in enumerate(episodes([6, 5, 7])):
        arrays = {"arm/q": episode.states[:, :2], "grip": episode.states[:, 2]}
        arrays |= {"command": episode.actions, "eye": episode.frames[0]}
        write_file(folder / f"lab/take_{number}.h5", arrays)
        write_video(folder / f"lab/take_{number}_wrist.mp4", episode.frames[1])
