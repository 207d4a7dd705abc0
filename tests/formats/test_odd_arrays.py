"""Sound arrays that are stored in unusual ways are read, or else named."""

import sys

import cv2
import fakes
import h5py
import imagecodecs
import imagecodecs.numcodecs
import numpy as np
import pyarrow as pa
import pytest
import zarr
from helpers import CAMERA, all_samples, assert_same, pixels, python

from robofeed.collate import WindowCollator
from robofeed.datamodules import create
from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import ACTION, STATE, DatasetError

DATA = fakes.episodes([3, 2], cameras=1)
FRAMES = np.concatenate([episode.frames[0] for episode in DATA])
GREY = FRAMES[..., 1:2].repeat(3, -1)
PARQUET = "data/chunk-000/file-000.parquet"
SHAPES = {
    "channels first": (lambda frames: np.moveaxis(frames, -1, 1), FRAMES),
    "alpha": (lambda frames: np.concatenate([frames, frames[..., :1]], -1), FRAMES),
    "one channel": (lambda frames: frames[..., 1:2], GREY),
    "no channel": (lambda frames: frames[..., 1], GREY),
}


def reshaped(change):
    return [fakes.Episode(e.states, e.actions, [change(e.frames[0])]) for e in DATA]


def frames_of(name, root, camera=CAMERA, **options):
    return pixels(all_samples(name, root, **options)[camera][:, 0])


def feature_of(name, root, feature, **options):
    collate = WindowCollator(features=[feature])
    return all_samples(name, root, collate=collate, **options)[feature][:, 0].numpy()


def with_column(root, key, column, **declared):
    fakes.write_lerobot(root, fakes.episodes([3, 2], cameras=0), info={"features": {key: declared}})
    fakes.edit_table(root / PARQUET, **{key: column})
    return root


def encoded(images, kind=".png"):
    return [{"bytes": cv2.imencode(kind, image)[1].tobytes(), "path": "x"} for image in images]


@pytest.mark.parametrize("shape", SHAPES)
class TestCamerasOfOtherShapes:
    def test_in_a_group_of_cameras_they_are_cameras(self, tmp_path, shape):
        change, expected = SHAPES[shape]
        fakes.write_aloha(tmp_path, reshaped(change))
        assert (frames_of("aloha", tmp_path) == expected).all()
        assert (frames_of("aloha", tmp_path, channel_order="bgr") == expected[..., ::-1]).all()
        assert (
            frames_of("aloha", tmp_path, image_size=(6, 8))[:, -1, -1] == expected[:, -1, -1]
        ).all()

    def test_elsewhere_they_are_named_and_keys_makes_them_cameras(self, tmp_path, caplog, shape):
        change, expected = SHAPES[shape]
        fakes.write_robomimic(tmp_path, reshaped(change))
        assert CAMERA not in all_samples("robomimic", tmp_path)
        assert "'0' look like pictures, but are no cameras" in caplog.text
        assert (frames_of("robomimic", tmp_path, keys={CAMERA: "0"}) == expected).all()

    @pytest.mark.parametrize("is_flat", [False, True])
    def test_lerobots_lists_of_integers(self, tmp_path, shape, is_flat):
        stored, expected = SHAPES[shape][0](FRAMES), SHAPES[shape][1]
        column = (stored.reshape(5, -1) if is_flat else stored).tolist()
        with_column(tmp_path, CAMERA, column, dtype="uint8", shape=stored.shape[1:])
        assert (frames_of("lerobot", tmp_path) == expected).all()


def test_a_value_that_the_declared_dtype_cannot_hold_is_an_error(tmp_path):
    with_column(tmp_path, CAMERA, (FRAMES.astype(int) + 1).tolist(), dtype="uint8")
    with pytest.raises(DatasetError, match="expected uint8, found 256"):
        create("lerobot", root=tmp_path).setup("fit")


def test_cameras_that_share_a_name_or_lie_deeper_are_all_served(tmp_path):
    blind = fakes.episodes([3, 2], cameras=0)
    fakes.write_zarr(tmp_path / "z", blind, extra={"data/left/rgb": FRAMES, "data/right/rgb": GREY})
    assert (frames_of("zarr", tmp_path / "z", "observation.images.rgb") == GREY).all()
    assert (frames_of("zarr", tmp_path / "z", "observation.images.data.left.rgb") == FRAMES).all()
    parts = {"rgb": FRAMES[:3], "depth": np.ones((3, 12, 16), "u2"), "pose": np.ones((3, 4, 4))}
    extra = {f"observations__images__top__{part}": values for part, values in parts.items()}
    fakes.write_aloha(tmp_path / "a", blind[:1], **extra)
    assert (frames_of("aloha", tmp_path / "a", "observation.images.top.rgb") == FRAMES[:3]).all()
    assert {"observation.depth.top", "top.pose"} < create(
        "aloha", root=tmp_path / "a"
    ).features.keys()


class TestEncodedImages:
    @pytest.mark.parametrize(
        ("images", "expected"),
        [
            (SHAPES["alpha"][0](FRAMES[..., ::-1]), FRAMES),
            (FRAMES[..., ::-1].astype("u2") * 256 + 7, FRAMES),
            (FRAMES[..., 1], GREY),
        ],
        ids=["alpha", "16 bits", "grey"],
    )
    def test_a_camera_is_rgb_of_8_bits(self, tmp_path, images, expected):
        with_column(tmp_path, CAMERA, encoded(images), dtype="image")
        assert (frames_of("lerobot", tmp_path) == expected).all()

    @pytest.mark.parametrize(("dtype", "kind"), [("u2", ".png"), ("u2", ".tiff"), ("f4", ".tiff")])
    def test_lerobots_depth_keeps_its_values(self, tmp_path, dtype, kind):
        depth = (FRAMES[..., 1] * 100.5).astype(dtype)
        with_column(tmp_path, f"{CAMERA}_depth", encoded(depth, kind), dtype="image")
        found = feature_of("lerobot", tmp_path, "observation.depth.0")
        assert found.dtype == dtype and (found == depth).all()

    @pytest.mark.parametrize(
        ("dtype", "channels"), [("uint8", 4), ("uint16", 3), ("uint16", 4), ("float32", 1)]
    )
    def test_rlds_keeps_every_channel_and_bit(self, tmp_path, dtype, channels):
        values = np.random.default_rng(0).uniform(
            0, 2 ** (8 if dtype == "uint8" else 16), (3, 6, 8, channels)
        )
        values = values.astype(dtype)
        stored = values.view(np.uint8) if dtype == "float32" else values
        files = [imagecodecs.png_encode(image) for image in stored]
        steps = fakes.rlds_steps(DATA[0]) | {"observation/x": list(map(bytes, files))}
        write_shards(tmp_path, {"train": [steps]})
        before, _, after = (
            (path := tmp_path / "features.json").read_text().rpartition('"3"]}, "dtype": "uint8"')
        )
        path.write_text(f'{before}"{channels}"]}}, "dtype": "{dtype}"{after}')
        found = feature_of("rlds", tmp_path, "x")
        assert found.dtype == dtype and (found.reshape(values.shape) == values).all()

    def test_rlds_frames_may_differ_in_size_between_episodes(self, tmp_path):
        fakes.write_rlds(tmp_path, [DATA[0], fakes.episodes([1, 2], 1, (24, 32))[1]])
        assert (frames_of("rlds", tmp_path, image_size=fakes.SIZE) == FRAMES).all()


def test_arrow_extension_columns(tmp_path):
    class Grid(pa.ExtensionType):
        value_type = "float32"

        def __init__(self):
            super().__init__(pa.list_(pa.list_(pa.float32())), "test.Grid")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            return cls()

    values = np.arange(30, dtype="f4").reshape(5, 2, 3)
    pa.register_extension_type(kind := Grid())
    grid = pa.ExtensionArray.from_storage(kind, pa.array(values.tolist(), kind.storage_type))
    for name, column in (("a", grid), ("b", pa.FixedShapeTensorArray.from_numpy_ndarray(values))):
        with_column(tmp_path / name, "pose", column, dtype="float32")
        assert feature_of("lerobot", tmp_path / name, "pose").tolist() == values.tolist()
    pa.unregister_extension_type("test.Grid")


def test_a_depth_video_is_named(tmp_path, caplog):
    features = {f"{CAMERA}_depth": {"dtype": "video", "info": {"is_depth_map": True}}}
    all_samples(
        "lerobot",
        fakes.write_lerobot(tmp_path, fakes.episodes([2], 0), info={"features": features}),
    )
    assert f"left out '{CAMERA}_depth'" in caplog.text


class TestHdf5:
    @pytest.mark.parametrize("kind", ["hard", "soft"])
    @pytest.mark.parametrize(
        ("name", "key"),
        [("aloha", "observations/images"), ("aloha", "action"), ("robomimic", "data/demo_0/obs/0")],
    )
    def test_links_inside_a_file_are_followed(self, tmp_path, name, key, kind):
        expected = all_samples(name, fakes.WRITERS[name](tmp_path, DATA))
        with h5py.File(min(tmp_path.iterdir()), "r+") as file:
            file.move(key, moved := "A" if name == "aloha" else "data/demo_0/A")
            file[key] = file[moved] if kind == "hard" else h5py.SoftLink(f"/{moved}")
            file[f"{key.rpartition('/')[0]}/circle"] = h5py.SoftLink(f"/{key.rpartition('/')[0]}")
        assert_same(all_samples(name, tmp_path), expected)

    @pytest.mark.parametrize(
        "link",
        [h5py.ExternalLink("other.bin", "x"), h5py.SoftLink("/gone"), h5py.SoftLink("/out/x")],
    )
    @pytest.mark.parametrize(
        ("name", "key"),
        [("aloha", "observations/images/cam"), ("robomimic", "data/demo_0/obs/cam")],
    )
    def test_a_camera_behind_any_other_link_is_an_error_if_it_is_used(
        self, tmp_path, name, key, link
    ):
        with h5py.File(min(fakes.WRITERS[name](tmp_path, DATA[:1]).iterdir()), "r+") as file:
            file[key], file["out"] = link, h5py.ExternalLink("other.bin", "/")
        with h5py.File(tmp_path / "other.bin", "w") as file:
            file["x"] = FRAMES[:3]
        with pytest.raises(DatasetError, match="cam': expected data in this file, found a link to"):
            create(name, root=tmp_path).setup("fit")
        assert (frames_of(name, tmp_path, cameras=["0"]) == FRAMES[:3]).all()

    @pytest.mark.timeout(120)
    def test_links_that_multiply_are_refused(self, tmp_path):
        with h5py.File(fakes.write_aloha_file(tmp_path / "0.hdf5", DATA[0]), "r+") as file:
            group = file.create_group("deep")
            for _ in range(40):
                group["b"] = group = group.create_group("a")
        with pytest.raises(DatasetError, match="up to .* names"):
            create("aloha", root=tmp_path).setup("fit")

    def test_a_plugins_filter_is_loaded_or_its_package_named(self, tmp_path):
        hdf5plugin = pytest.importorskip("hdf5plugin")
        fakes.write_robomimic(tmp_path, DATA, **hdf5plugin.Zstd())
        code = f"""import sys; sys.modules.update(dict.fromkeys(sys.argv[1:]))
from robofeed.pipeline import Feed
(feed := Feed(root={str(tmp_path)!r}, image_dtype="uint8")).check()
print("set up", next(iter(feed.predict_dataloader()))[{CAMERA!r}][:, 0, 1, -1, -1].tolist())"""
        without = python("-c", code, "hdf5plugin")
        assert "found filter 32015" in without.stderr and "robofeed[hdf5]" in without.stderr
        assert python("-c", code).stdout == "set up [5, 15, 25, 5, 15]\n"

    @pytest.mark.parametrize("storage", ["raw", "padded", "variable"])
    def test_episodes_with_a_labs_own_names(self, tmp_path, storage):
        expected = all_samples("aloha", fakes.write_aloha(tmp_path, DATA, storage=storage))
        for path in tmp_path.iterdir():
            with h5py.File(path, "r+") as file:
                for old, new in {
                    "action": "cmd",
                    "observations/qpos": "arm/q",
                    "observations/images/0": "eye",
                }.items():
                    file.move(old, new)
                del file["observations"]
        keys = {STATE: "arm/q", ACTION: "cmd", CAMERA: "eye"}
        assert_same(all_samples("aloha", tmp_path, keys=keys), expected)
        with pytest.raises(DatasetError, match="found 'arm/q', 'cmd', 'eye'.*`keys`"):
            all_samples("aloha", tmp_path)

    def test_robosuites_raw_demos(self, tmp_path):
        with h5py.File(tmp_path / "demo.hdf5", "w") as file:
            for number, episode in enumerate(DATA, 1):
                demo = file.create_group(f"data/demo_{number}")
                demo["states"], demo["left_dpos"] = episode.states, np.ones((0, 3))
                demo["joint_velocities"], demo["gripper"] = episode.actions.T[:, :, None]
        batch = all_samples(
            "robomimic", tmp_path, keys={STATE: "states", ACTION: ["joint_velocities", "gripper"]}
        )
        assert batch[ACTION][:, 0].tolist() == [row for e in DATA for row in e.actions.tolist()]


class TestZarr:
    def with_codec(self, root, codec):
        fakes.write_zarr(root, DATA, rows_per_chunk=1)
        fakes.edit_json(root / "data/0/.zarray", compressor={"id": f"imagecodecs_{codec}"})
        return root

    @pytest.mark.parametrize(
        "codec", ["png", "webp", "qoi", "tiff", "jpegls", "zstd", "lzma", "brotli"]
    )
    def test_the_codecs_of_imagecodecs(self, tmp_path, codec):
        self.with_codec(tmp_path, codec)
        for row, frame in enumerate(FRAMES):
            content = getattr(imagecodecs, f"{codec}_encode")(
                frame, **{"lossless": True} if codec == "webp" else {}
            )
            (tmp_path / f"data/0/{row}.0.0.0").write_bytes(content)
        assert (frames_of("zarr", tmp_path) == FRAMES).all()

    def test_every_codec_that_can_write_a_frame_gives_what_it_decodes(self, tmp_path):
        kinds = [k for k in vars(imagecodecs.numcodecs).values() if isinstance(k, type)]
        data, read = fakes.episodes([2], 1, (32, 32)), []
        for kind in (
            k for k in kinds if str(getattr(k, "codec_id", "")).startswith("imagecodecs_")
        ):
            try:
                codec = kind()
                chunks = [bytes(codec.encode(frame[None].copy())) for frame in data[0].frames[0]]
                expected = [bytes(codec.decode(chunk)) for chunk in chunks]
            except (TypeError, ValueError, NotImplementedError):
                continue  # It needs settings or floats, or only decodes.
            root = fakes.write_zarr(tmp_path / kind.codec_id, data, rows_per_chunk=1)
            fakes.edit_json(root / "data/0/.zarray", compressor=codec.get_config())
            for row, chunk in enumerate(chunks):
                (root / f"data/0/{row}.0.0.0").write_bytes(chunk)
            found = create("zarr", root=root).episode("0")[CAMERA]
            assert [frame.tobytes() for frame in found] == expected, kind
            read.append(kind.codec_id.removeprefix("imagecodecs_"))
        assert {"jpeg", "jpeg2k", "jpegxl", "avif", "blosc2", "lz4"} <= set(read)

    @pytest.mark.parametrize("codec", ["png", "qoi"])
    def test_without_it_setup_names_the_package(self, tmp_path, monkeypatch, codec):
        for module in ("imagecodecs", "imagecodecs.numcodecs"):
            monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(DatasetError, match=r"pip install 'robofeed\[imagecodecs\]'"):
            create("zarr", root=self.with_codec(tmp_path, codec)).setup("fit")

    def test_an_unknown_codec_is_not_called_damage(self, tmp_path):
        with pytest.raises(DatasetError, match="imagecodecs_new.*Install the package"):
            create("zarr", root=self.with_codec(tmp_path, "new")).setup("fit")

    @pytest.mark.skipif(zarr.__version__[0] == "2", reason="needs zarr 3")
    @pytest.mark.parametrize("index_location", ["start", "end"])
    def test_absent_chunks_inside_a_shard(self, tmp_path, index_location):
        fakes.write_zarr(tmp_path, fakes.episodes([3, 2], cameras=0), zarr_format=3)
        shards = {"shape": (4, 12, 32, 3), "index_location": index_location}
        array = zarr.open_group(tmp_path).create_array(
            "data/0", shape=FRAMES.shape, dtype="u1", chunks=(1, 6, 8, 3), shards=shards
        )
        array[:] = FRAMES
        assert (frames_of("zarr", tmp_path) == FRAMES).all()
        array[3, 6:, 8:] = 0
        with pytest.raises(
            DatasetError, match="episode 1: expected a chunk for row 3, found none in its shard"
        ):
            create("zarr", root=tmp_path).setup("fit")
        assert (frames_of("zarr", tmp_path, skip_broken=True) == FRAMES[:3]).all()
        assert (frames_of("zarr", tmp_path, missing_chunks="fill") == array[:]).all()
