"""HDF5 files with odd names, links and types: what is not read is named."""

from dataclasses import replace

import cv2
import fakes
import fakes.d4rl
import fakes.maniskill
import fakes.minari
import h5py
import numpy as np
import pytest
from helpers import all_samples, assert_same, pixels

from robofeed.datamodules import create
from robofeed.episodes import ACTION, DatasetError
from robofeed.formats.robomimic import RobomimicReader
from robofeed.storage.hdf5 import row_layout

DATA = fakes.episodes([3, 2], cameras=1)


@pytest.mark.parametrize(
    ("name", "group"),
    [("aloha", "/"), ("arrays", "/"), ("d4rl", "/"), ("robomimic", "data/demo_0")],
)
def test_a_name_that_is_not_utf8_spoils_nothing_else(tmp_path, name, group):
    expected = all_samples(name, fakes.WRITERS[name.replace("arrays", "aloha")](tmp_path, DATA))
    with h5py.File(min(tmp_path.iterdir()), "r+") as file:
        file[group][b"temp\xe9rature"], file[group].attrs[b"op\xe9rateur"] = 1.0, "Ann"
    assert_same(all_samples(name, tmp_path), expected)
    assert len(create(name, root=tmp_path).table) == 2


@pytest.mark.parametrize("link", [h5py.ExternalLink("gone", "x"), h5py.SoftLink("/gone")])
def test_a_dangling_link_in_place_of_an_episode_is_named(tmp_path, link):
    with h5py.File(fakes.write_robomimic(tmp_path, DATA) / "demos.hdf5", "r+") as file:
        del file["data/demo_1"]
        file["data/demo_1"] = link
    with pytest.raises(DatasetError, match="'data/demo_1': expected data in.*a link to '/?gone"):
        create("robomimic", root=tmp_path).setup("fit")


@pytest.mark.parametrize("key", ["observations/images/0", "observations"])
def test_arrays_names_a_link_that_may_hide_a_camera(tmp_path, caplog, key):
    for path in fakes.write_aloha(tmp_path, DATA).iterdir():
        with h5py.File(path, "r+") as file:
            del file[key]
            file[key] = h5py.ExternalLink("other.bin", "x")
    for _ in ("first start", "from notes"):
        caplog.clear()
        create("arrays", root=tmp_path).setup("fit")
        assert caplog.text.count(f"left out {key!r}") == 1
        assert "a link to 'other.bin:x'" in caplog.text


@pytest.mark.parametrize(
    ("pieces", "written", "message"),
    [
        ([(0, 2, 0), (2, 3, 2)], 6, None),
        ([(0, 3, 0)], 3, None),
        ([(0, h5py.h5s.UNLIMITED, 0)], 6, None),
        ([(0, 2, 0)], 6, "2 values without one"),
        ([(0, 2, 0), (1, 2, 1)], 6, "2 values without one"),
        ([(0, 3, 0)], 2, "a part of 'raw' that was never written"),
        ([(0, 3, 4)], 6, "a part of 'raw' that was never written"),
    ],
    ids=["pieces", "trimmed", "endless", "gap", "overlap", "unwritten", "past the end"],
)
def test_a_virtual_dataset_serves_no_fill_values(tmp_path, pieces, written, message):
    values = np.arange(1, 13, dtype="f4").reshape(6, 2)
    rows = 6 if pieces[0][1] > 6 else 3
    layout = h5py.VirtualLayout((rows, 2), "f4", maxshape=(None, 2))
    source = h5py.VirtualSource(".", "raw", (9, 2), maxshape=(None, 2))
    for start, stop, first in pieces:
        layout[start:stop] = source[first : first + stop - start]
    with h5py.File(tmp_path / "0.h5", "w") as file:
        raw = file.create_dataset("raw", (6, 2), "f4", chunks=(1, 2), maxshape=(None, 2))
        raw[:written] = values[:written]
        file.create_virtual_dataset("inner", layout)
        outer = h5py.VirtualLayout((rows, 2), "f4")
        outer[...] = h5py.VirtualSource(".", "inner", (rows, 2))
        file.create_virtual_dataset("action", outer)
    for name in ("aloha", "arrays"):
        if message:
            with pytest.raises(DatasetError, match=f"'action': expected a written .*{message}"):
                create(name, root=tmp_path).setup("fit")
        else:
            assert all_samples(name, tmp_path)[ACTION][:, 0].tolist() == values[:rows].tolist()


def with_encoded_camera(root, kind, is_text, blank_rows=0):
    files = [cv2.imencode(kind, frame[..., ::-1])[1].tobytes() for frame in DATA[0].frames[0]]
    rows = np.array([b""] * blank_rows + files[blank_rows:], "S1000")
    stored = rows if is_text else rows.view("u1").reshape(3, -1)
    fakes.write_aloha(root, fakes.episodes([3], 0), observations__images__top__rgb=stored)
    return root


@pytest.mark.parametrize("is_text", [False, True])
class TestEncodedCameras:
    @pytest.mark.parametrize(
        ("name", "kind"),
        [("arrays", ".webp"), ("arrays", ".tiff"), ("arrays", ".bmp"), ("aloha", ".webp")],
    )
    @pytest.mark.filterwarnings("error:Truncated")
    def test_other_kinds_of_image(self, tmp_path, name, kind, is_text):
        order, camera = ("bgr", "top.rgb") if name == "aloha" else ("standard", "top")
        batch = all_samples(name, with_encoded_camera(tmp_path, kind, is_text), channel_order=order)
        assert (pixels(batch[f"observation.images.{camera}"][:, 0]) == DATA[0].frames[0]).all()

    @pytest.mark.parametrize(
        ("name", "expected"), [("arrays", "an image in its first row"), ("aloha", "uint8 frames")]
    )
    def test_a_blank_first_row_does_not_hide_one(self, tmp_path, name, expected, is_text):
        with_encoded_camera(tmp_path, ".png", is_text, blank_rows=2)
        with pytest.raises(DatasetError, match=f"top/rgb': expected {expected}"):
            create(name, root=tmp_path).setup("fit")


@pytest.mark.parametrize("name", ["aloha", "arrays", "d4rl"])
def test_integers_with_a_bit_offset_keep_their_values(tmp_path, name):
    values, kind = np.arange(90, dtype="u2").reshape(3, 5, 6), h5py.h5t.STD_U16LE.copy()
    kind.set_precision(12)
    kind.set_offset(4)
    fakes.WRITERS[name.replace("arrays", "aloha")](tmp_path, DATA[:1])
    with h5py.File(min(tmp_path.iterdir()), "r+") as file:
        file.create_dataset("touch", values.shape, h5py.Datatype(kind))[...] = values
    module = create(name, root=tmp_path)
    assert module.episode(module.episodes[0])["touch"].tolist() == values.tolist()


def test_numpys_own_types_are_read_by_offset(tmp_path):
    with h5py.File(tmp_path / "0.h5", "w") as file:
        for dtype in ("u1", "i1", "?", "<u2", ">u2", "i8", "f2", "<f4", ">f4", "f8", "S9"):
            assert row_layout(file.create_dataset(dtype, data=np.ones((2, 2), dtype)))[2], dtype


@pytest.mark.parametrize("width", [3, 5000])
@pytest.mark.parametrize("name", ["aloha", "arrays", "d4rl", "robomimic"])
def test_flags_stored_as_four_bytes_keep_their_values(tmp_path, name, width):
    values = np.arange(3 * width).reshape(3, width) % 5 < 3
    kind = h5py.h5t.enum_create(h5py.h5t.STD_I32LE)
    kind.enum_insert(b"FALSE", 0)
    kind.enum_insert(b"TRUE", 1)
    fakes.WRITERS[name.replace("arrays", "aloha")](tmp_path, DATA[:1])
    with h5py.File(min(tmp_path.iterdir()), "r+") as file:
        group = file.get("data/demo_0", file)
        group.create_dataset("touch", values.shape, h5py.Datatype(kind))[...] = values
    module = create(name, root=tmp_path)
    assert module.episode(module.episodes[0])["touch"].tolist() == values.tolist()


@pytest.mark.parametrize("user_block", [0, 512])
@pytest.mark.parametrize("stored", [{}, {"chunks": (2, 1)}, {"compression": "gzip"}])
def test_narrow_arrays_of_a_group_keep_their_values(tmp_path, user_block, stored):
    values = np.arange(10).reshape(5, 2)
    dtypes = ["u1", "?", "<i2", ">i2", "i8", "f2", "<f4", ">f4", "f8"]
    with h5py.File(tmp_path / "0.h5", "w", userblock_size=user_block) as file:
        for key, dtype in [("actions", "f4"), *enumerate(dtypes)]:
            file.create_dataset(f"data/demo_0/{key}", data=values.astype(dtype), **stored)
    reader, steps = RobomimicReader(tmp_path), np.array([4, 2, 2])
    episode = reader.describe("0.h5/demo_0")
    for key, dtype in enumerate(dtypes):
        out = np.empty((3, 2), episode.arrays[str(key)].dtype)
        reader.read(episode, str(key), steps, out)
        assert out.tolist() == values.astype(dtype)[steps].tolist(), dtype


def test_a_subclass_may_describe_an_array_with_another_dtype(tmp_path):
    class Halving(RobomimicReader):
        def describe(self, episode_id):
            episode = super().describe(episode_id)
            episode.arrays["actions"] = replace(episode.arrays["actions"], dtype="float32")
            return episode

    reader = Halving(fakes.write_robomimic(tmp_path, DATA) / "demos.hdf5")
    for number, expected in enumerate(DATA):
        out = np.empty(expected.actions.shape, "float32")
        reader.read(reader.describe(f"demo_{number}"), "actions", np.arange(len(out)), out)
        assert out.tolist() == expected.actions.tolist()


@pytest.mark.parametrize(
    ("name", "write", "key"),
    [
        ("minari", fakes.minari.write_minari, "episode_{}/observations/0"),
        ("maniskill", fakes.maniskill.write_maniskill, "traj_{}/obs/sensor_data/0/rgb"),
    ],
)
def test_a_camera_without_the_frame_of_the_reset_is_refused(tmp_path, name, write, key):
    root = write(tmp_path / "data", DATA)
    with h5py.File(next(root.rglob("*.h*5")), "a") as file:
        for own in map(key.format, range(2)):
            file[own] = file.pop(own)[1:]
    with pytest.raises(DatasetError, match="3 rows, one per action, and the final one .* found 3"):
        all_samples(name, root)
    assert len(all_samples(name, root, cameras=[])[ACTION]) == 5


@pytest.mark.parametrize(
    ("name", "key"),
    [("robomimic", "data/demo_0/obs/0"), ("d4rl", "images/0")],
)
def test_a_virtual_camera_from_another_file_costs_only_itself(tmp_path, caplog, name, key):
    root = fakes.WRITERS[name](tmp_path, fakes.episodes([3], cameras=1))
    with h5py.File(min(root.rglob("*.hdf5")), "a") as file:
        layout = h5py.VirtualLayout(shape := file.pop(key).shape, "u1")
        layout[...] = h5py.VirtualSource("frames.bin", "frames", shape)
        file.create_virtual_dataset(key, layout)
    assert len(all_samples(name, root, cameras=[])[ACTION]) == 3
    assert "a link to 'frames.bin'" in caplog.text


@pytest.mark.parametrize("shape", [(3, 2, 12, 16, 3), (3, 12, 16, 6)])
def test_several_views_in_one_array_are_named(tmp_path, caplog, shape):
    fakes.write_robomimic(tmp_path, fakes.episodes([3], cameras=0))
    with h5py.File(tmp_path / "demos.hdf5", "a") as file:
        file["data/demo_0/obs/stereo"] = np.zeros(shape, "u1")
    assert create("robomimic", root=tmp_path).state_dim == 3
    assert "'stereo' look like pictures" in caplog.text


def test_grey_frames_that_are_two_rows_short_are_named(tmp_path, caplog):
    with h5py.File(tmp_path / "episode.h5", "w") as file:
        file.update(state=np.ones((8, 3)), action=np.ones((8, 2)), wrist=np.ones((6, 12, 16), "u1"))
    assert create("arrays", root=tmp_path).state_dim == 3
    assert "'wrist' look like pictures" in caplog.text
    with pytest.raises(DatasetError, match="'wrist': expected 8 rows, one per action, found 6"):
        all_samples("arrays", tmp_path, keys={"observation.images.wrist": "wrist"})


def test_aloha_names_a_link_that_may_hide_a_camera(tmp_path, caplog):
    fakes.write_aloha(tmp_path, DATA, observations__wrist=h5py.ExternalLink("other.bin", "x"))
    create("aloha", root=tmp_path).setup("fit")
    assert caplog.text.count("cannot read 'observations/wrist'") == 1


def test_alohas_padded_image_files_are_a_camera_wherever_they_lie(tmp_path, caplog):
    expected = all_samples("aloha", fakes.write_aloha(tmp_path, DATA, storage="padded"))
    for path in tmp_path.iterdir():
        with h5py.File(path, "r+") as file:
            file.move("observations/images/0", "observations/wrist")
    create("aloha", root=tmp_path).setup("fit")
    assert "'observations/wrist'" in caplog.text
    keys = {"observation.images.0": "observations/wrist"}
    assert_same(all_samples("aloha", tmp_path, keys=keys), expected)


@pytest.mark.parametrize(
    ("name", "write", "file", "key"),
    [
        ("maniskill", fakes.maniskill.write_maniskill, "trajectory.rgbd.h5", "traj_0/obs/side"),
        ("d4rl", fakes.d4rl.write_d4rl, "hopper.hdf5", "images/side"),
    ],
)
def test_rows_of_image_files_that_are_not_read_are_named(tmp_path, caplog, name, write, file, key):
    with h5py.File(write(tmp_path, DATA) / file, "r+") as opened:
        fakes.aloha.write_frames(opened, key, DATA[0].frames[0], "variable")
    create(name, root=tmp_path).setup("fit")
    assert "/side', which are no rows of numbers" in caplog.text
