"""Replay buffers with links, damaged files and uneven timestamps."""

import json
import os
import shutil
from functools import partial

import fakes
import numpy as np
import pytest
import zarr
from helpers import CAMERA, all_samples, assert_same, pixels

from robofeed.datamodules import ZarrDataModule
from robofeed.episodes import ACTION, DatasetError

samples = partial(all_samples, "zarr")
needs_zarr3 = pytest.mark.skipif(zarr.__version__[0] == "2", reason="needs zarr 3")
DATA = fakes.episodes([2, 2])


def move_and_link(folder, target):
    shutil.move(folder, target)
    folder.symlink_to(target)


def write_real_robot(root, times):
    """Videos at 30 Hz, and an episode for each row of `times`."""
    blind = fakes.episodes(list(map(len, times)), cameras=0)
    extra = {"data/timestamp": 1.7e9 + np.concatenate(times)}
    fakes.write_zarr(root / "replay_buffer.zarr", blind, extra=extra, rows_per_chunk=99)
    first = root / "videos/0/0.mp4"
    fakes.write_numbered_video(first, range(9))
    for episode in range(1, len(times)):
        shutil.copytree(first.parent, root / f"videos/{episode}")
    return root


def served(root, **options):
    return fakes.frame_numbers(pixels(samples(root, **options)[CAMERA][:, 0])).tolist()


def test_linked_arrays_are_read_and_loops_are_not_followed(tmp_path, caplog):
    root = fakes.write_zarr(tmp_path / "store", DATA)
    expected = samples(root)
    move_and_link(root / "data/1", tmp_path / "big")
    (root / "data/twin").symlink_to("0")
    (root / "data/up").symlink_to("..")
    (tmp_path / "big/back").symlink_to(root / "data")
    batch = samples(root)
    assert_same(batch.pop("observation.images.twin"), expected[CAMERA])
    del batch["observation.images.twin_is_pad"]
    assert_same(batch, expected)
    assert "left out" not in caplog.text


def test_a_linked_folder_of_videos_is_read(tmp_path):
    root = write_real_robot(tmp_path / "robot", [[0, 0.1, 0.2]])
    move_and_link(root / "videos/0", tmp_path / "big")
    assert served(root) == [0, 3, 6]


@pytest.mark.parametrize("zarr_format", [2, pytest.param(3, marks=needs_zarr3)])
def test_chunks_without_metadata_and_dead_links_are_named(tmp_path, caplog, zarr_format):
    root = fakes.write_zarr(tmp_path, DATA, zarr_format=zarr_format)
    (root / "data/1" / (".zarray" if zarr_format == 2 else "zarr.json")).unlink()
    (root / "data/far").symlink_to("unmounted")
    (root / "data/notes.txt").write_text("no array")
    assert [name for name in samples(root) if "images" in name] == [CAMERA, f"{CAMERA}_is_pad"]
    assert "left out 'data/1', 'data/far', which have no .zarray" in caplog.text


FRAMES = np.random.default_rng(0).integers(1, 256, (7, 4, 6, 3), np.uint8)
BYTES, CRC = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}
ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
TRANSPOSE = {"name": "transpose", "configuration": {"order": [1, 2, 0, 3]}}


def shard(chunk=(1, 4, 6, 3), codecs=(BYTES,), index_codecs=(BYTES, CRC), **settings):
    settings |= {"chunk_shape": chunk, "codecs": codecs, "index_codecs": index_codecs}
    return {"name": "sharding_indexed", "configuration": settings}


def write_sharded(root, codecs, frames=FRAMES):
    """Episodes of 4, 1 and 2 steps, in two shards. Black chunks are not written."""
    fakes.write_zarr(root, fakes.episodes([4, 1, 2], cameras=0), zarr_format=3, rows_per_chunk=7)
    options = {"shape": frames.shape, "dtype": frames.dtype, "chunks": (4, 4, 6, 3)}
    codecs = json.loads(json.dumps(codecs))
    zarr.create(store=root, path="data/0", codecs=codecs, **options)[:] = frames
    return root


def frames_of(root, **options):
    return pixels(samples(root, **options)[CAMERA][:, 0]).tolist()


@needs_zarr3
@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize(
    "codecs",
    [
        [shard(), ZSTD, CRC],
        [TRANSPOSE, shard((2, 2, 1, 3))],
        [shard((2, 4, 6, 3), [shard((1, 2, 6, 3), index_location="start")])],
        [shard((2, 4, 6, 3), [TRANSPOSE, shard((4, 2, 1, 3)), ZSTD])],
    ],
    ids=["compressed", "transposed", "nested", "all"],
)
def test_an_absent_chunk_is_found_in_any_kind_of_shard(tmp_path, codecs):
    frames = FRAMES.copy()
    frames[4] = 0
    write_sharded(tmp_path, codecs, frames)
    with pytest.raises(DatasetError, match="episode 1: expected a chunk for row 4"):
        samples(tmp_path)
    assert frames_of(tmp_path, skip_broken=True) == FRAMES[[0, 1, 2, 3, 5, 6]].tolist()


@needs_zarr3
def test_shards_inside_an_unknown_codec_are_refused(tmp_path):
    write_sharded(tmp_path, [shard()])
    fakes.edit_json(tmp_path / "data/0/zarr.json", codecs=[shard(), {"name": "numcodecs.pickle"}])
    with pytest.raises(DatasetError, match="around its shards.*found 'numcodecs.pickle'"):
        samples(tmp_path)


def test_equal_first_timestamps_spoil_only_their_episodes_video(tmp_path):
    root = write_real_robot(tmp_path, [[0, 0, 0.2], [60, 60.1, 60.2], [90, 90.1, 90.2]])
    with pytest.raises(DatasetError, match="0/0.mp4: episode 0.*no new one for row 1"):
        samples(root)
    assert served(root, skip_broken=True) == served(root, exclude=["0"]) == [0, 3, 6] * 2
    assert ZarrDataModule(root, cameras=[]).data.traits.fps == 10


def test_without_timestamps_only_the_videos_are_refused(tmp_path, caplog):
    root = write_real_robot(tmp_path, [[0, 0.1, 0.2]])
    shutil.rmtree(root / "replay_buffer.zarr/data/timestamp")
    with pytest.raises(DatasetError, match="expected a time for each row, found none"):
        samples(root)
    assert len(samples(root, cameras=[])[ACTION]) == 3
    assert "it has no rate, since 'data/timestamp' is absent or cannot be read" in caplog.text


def test_roots_whose_timestamps_jitter_have_one_rate(tmp_path):
    roots = [
        write_real_robot(tmp_path / name, [times])
        for name, times in {"a": [0, 0.1004, 0.2003], "b": [0, 0.0997, 0.1998]}.items()
    ]
    assert served(roots) == [0, 3, 6] * 2
    assert ZarrDataModule(roots).data.traits.fps == 10


@pytest.mark.parametrize(
    ("times", "rate"),
    [
        (np.r_[0:5, 6:9] / 29.97, 29.97),
        ([0, 0.1337, 0.2668], 7.5),
        ([0, 0, 0], None),
        ([0, 100, 200], None),
        ([0, 1e8, 2e8], None),
    ],
)
def test_a_rate_is_rounded_only_as_far_as_its_jitter_goes(tmp_path, times, rate):
    assert ZarrDataModule(write_real_robot(tmp_path, [times]), cameras=[]).data.traits.fps == rate


@needs_zarr3
@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed`")
@pytest.mark.parametrize(
    ("codecs", "missing_chunks", "found"),
    [
        ([shard()], "error", "an index that fails its checksum"),
        ([shard(index_location="start")], "fill", "an index of chunks past those"),
        ([shard(index_codecs=[BYTES])], "error", "an index of chunks past those"),
        ([shard(), ZSTD], "error", "bytes that zstd cannot decode"),
    ],
)
def test_a_cut_shard_spoils_only_its_episodes(tmp_path, codecs, missing_chunks, found):
    # Floats, since the search for their white level starts at the first shard.
    write_sharded(tmp_path, codecs, FRAMES.astype(np.float32))
    os.truncate(tmp_path / "data/0/c/0/0/0/0", 200)
    with pytest.raises(DatasetError, match=f"episode 0: expected the whole shard 'c/0.*{found}"):
        ZarrDataModule(tmp_path, missing_chunks=missing_chunks).setup("fit")
    options = {"missing_chunks": missing_chunks, "skip_broken": True}
    assert frames_of(tmp_path, **options) == FRAMES[4:].tolist()


@pytest.mark.parametrize("content", ["", "null", "{}"])
def test_a_camera_with_damaged_metadata_can_be_left_out(tmp_path, content):
    expected = samples(fakes.write_zarr(tmp_path, DATA), cameras=["0"])
    (tmp_path / "data/1/.zarray").write_text(content)
    with pytest.raises(DatasetError, match="data/1.*leave the camera out of `cameras`"):
        samples(tmp_path)
    assert_same(samples(tmp_path, cameras=["0"]), expected)


def test_damaged_metadata_matters_only_where_its_array_is_used(tmp_path, caplog):
    fakes.write_zarr(tmp_path, DATA, extra={"data/robot_joint": np.ones((4, 3))})
    path = tmp_path / "data/state/.zarray"
    path.write_text("")
    with pytest.raises(DatasetError, match="state/.zarray: file: expected JSON"):
        samples(tmp_path)
    batch = samples(tmp_path, keys={"observation.state": "robot_joint"})
    assert batch["observation.state"].tolist() == [[[1, 1, 1]]] * 4
    assert "cannot read 'data/state', whose metadata is damaged" in caplog.text


def test_videos_past_the_last_episode_are_refused_unless_their_recorder_was_killed(tmp_path):
    root = write_real_robot(tmp_path, [[0, 0.1], [1, 1.1]])
    shutil.copytree(root / "videos/0", root / "videos/2")
    with pytest.raises(DatasetError, match="expected folders 0 to 1, .*found 2 too"):
        samples(root)
    assert len(samples(root, cameras=[])[ACTION]) == 4
    os.truncate(root / "videos/2/0.mp4", 100)
    assert len(samples(root)[CAMERA]) == 4


@pytest.mark.parametrize("name", ["preview/all.mp4", "0/1.avi"])
def test_a_video_that_is_no_camera_is_named(tmp_path, caplog, name):
    root = write_real_robot(tmp_path, [[0, 0.1], [1, 1.1]])
    fakes.write_numbered_video(root / "videos" / name, range(9))
    assert ZarrDataModule(root).data.cameras == [CAMERA]
    assert f"{name} is not read" in caplog.text
    (root / "replay_buffer.zarr").rename(root / "cups.zarr")
    assert ZarrDataModule(root / "cups.zarr").data.cameras == []
    assert "is read only beside a `replay_buffer.zarr`" in caplog.text


@pytest.mark.parametrize("kept", [0.5, 0.99])
@pytest.mark.parametrize("version", [2, pytest.param(3, marks=needs_zarr3)])
def test_a_cut_blosc_chunk_is_an_error_also_if_it_was_not_compressed(tmp_path, version, kept):
    noise = np.random.default_rng(0).normal(size=(100, 2)).astype("f4")
    fakes.write_zarr(tmp_path, [fakes.Episode(noise, noise, [])], rows_per_chunk=100)
    if version == 3:
        shutil.rmtree(tmp_path / "data/action")
        codec = zarr.codecs.BloscCodec(clevel=0)
        zarr.create_array(str(tmp_path / "data/action"), data=noise, compressors=codec)
    chunk = tmp_path / "data/action" / {2: "0.0", 3: "c/0/0"}[version]
    assert (ZarrDataModule(tmp_path).episode("0")["action"] == noise).all()
    os.truncate(chunk, size := int(kept * chunk.stat().st_size))
    with pytest.raises(
        DatasetError, match=f"chunks that decode, .* {size} bytes, where its header"
    ):
        ZarrDataModule(tmp_path).episode("0")["action"]
