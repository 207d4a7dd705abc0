"""Files as people really have them, and files that lie."""

import json
import os
import shutil

import fakes
import h5py
import numpy as np
import psutil
import pytest
from fakes import edit_json
from helpers import all_samples, assert_same

from robofeed.collate import WindowCollator
from robofeed.datamodules import create, detect
from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import DatasetError

resource = pytest.importorskip("resource")
DATA = fakes.episodes([3, 1, 4])


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_litter_links_and_a_trailing_slash_change_nothing(tmp_path, name):
    root = fakes.WRITERS[name](tmp_path / "data", DATA)
    expected = all_samples(name, root)
    for path in list(root.rglob("*")):
        for litter in (f"._{path.name}", ".DS_Store", "Thumbs.db"):
            path.with_name(litter).write_bytes(b"\0\5\26\7 litter")
    # As the Hugging Face cache and git-annex have it: real folders of linked files.
    linked = shutil.copytree(root, tmp_path / "linked", copy_function=os.symlink)
    (tmp_path / "link").symlink_to(linked)
    assert detect(f"{tmp_path}/link/") == name
    assert_same(all_samples(name, f"{tmp_path}/link/"), expected)


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_suffixes_may_be_in_upper_case(tmp_path, name):
    if name == "lerobot":
        fakes.write_lerobot(tmp_path, DATA, video={})
    else:
        fakes.WRITERS[name](tmp_path / "replay.zarr" if name == "zarr" else tmp_path, DATA)
    expected = all_samples(name, tmp_path)
    for path in sorted(tmp_path.rglob("?*.*"), reverse=True):
        path.rename(path.with_suffix(path.suffix.upper()))
    assert detect(tmp_path) == name
    assert_same(all_samples(name, tmp_path), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["lerobot", "memmap", "rlds"])
def test_json_may_have_a_bom_crlf_utf_16_and_numbers_as_strings(tmp_path, name, encoding):
    root = (
        fakes.write_lerobot(tmp_path, DATA, "v2.1")
        if name == "lerobot"
        else fakes.WRITERS[name](tmp_path, DATA)
    )
    expected = all_samples(name, root)
    for path in root.rglob("*.json*"):
        lines = [
            json.dumps(json.loads(line, parse_int=str)) for line in path.read_text().splitlines()
        ]
        path.write_bytes("".join(f"{line}\r\n" for line in lines).encode(encoding))
    assert_same(all_samples(name, root), expected)


@pytest.mark.parametrize("name", ["aloha", "robomimic", "zarr"])
def test_big_endian_doubles_in_fortran_order(tmp_path, name):
    odd = [
        fakes.Episode(
            np.asfortranarray(e.states, ">f8"), np.asfortranarray(e.actions, ">f8"), e.frames
        )
        for e in DATA
    ]
    assert_same(
        *(
            all_samples(name, fakes.WRITERS[name](tmp_path / f, d))
            for f, d in (("odd", odd), ("plain", DATA))
        )
    )


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("aloha", "episode_0.hdf5"),
        ("stitched", "train.npz"),
        ("trajectory", "states.pth"),
        ("trajectory", "seq_lengths.pkl"),
        ("lerobot", "data/chunk-000/file-000.parquet"),
        ("robomimic", "demos.hdf5"),
        ("rlds", "demo-train.tfrecord-00000-of-00001"),
        ("memmap", "video.bin"),
        ("zarr", "data/state/0.0"),
    ],
)
def test_a_git_lfs_pointer_is_called_that(tmp_path, name, file):
    (fakes.WRITERS[name](tmp_path, DATA) / file).write_text(
        "version https://git-lfs.github.com/spec/v1\nsize 9\n"
    )
    with pytest.raises(DatasetError, match=f"{file}.*Git LFS pointer. Run `git lfs pull`"):
        all_samples(name, tmp_path)


def test_a_statistics_file_may_be_saved_again_with_sorted_keys_and_floats(tmp_path):
    root, path = fakes.write_aloha(tmp_path / "data"), tmp_path / "stats.json"
    create("aloha", root=root, val_fraction=0).save_stats(path)
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float), sort_keys=True))
    expected = all_samples("aloha", root, normalize=None)
    assert_same(all_samples("aloha", root, normalize=None, stats_file=path), expected)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("info.json", '"image"', '"imgae"', "'imgae' for 'observation.images.0'"),
        ("episodes.jsonl", '"length": 3', '"length": Infinity', "infinity"),
        ("tasks.jsonl", '"task 0"', "null", "tasks.jsonl.*no task in"),
    ],
)
def test_a_slip_in_lerobots_metadata_is_named(tmp_path, file, old, new, message):
    path = fakes.write_lerobot(tmp_path, DATA, "v2.1") / "meta" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DatasetError, match=message):
        all_samples("lerobot", tmp_path, collate=WindowCollator(features=["task"]))


def declare(path, key, shape, dtype):
    with h5py.File(path, "r+") as file:
        del file[key]
        file.create_dataset(key, shape, dtype, chunks=(1,) * len(shape))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("memmap", lambda root: os.truncate(root / "metadata.json", 2**33), "over the limit"),
        ("memmap", lambda root: (root / "metadata.json").write_text("[" * 10**6), "expected JSON"),
        ("memmap", lambda root: edit_json(root / "metadata.json", num_images=10**12), "size"),
        (
            "aloha",
            lambda root: declare(root / "episode_0.hdf5", "action", (10**12, 2), "f4"),
            "1,000,000,000 steps",
        ),
        (
            "aloha",
            lambda root: declare(root / "episode_0.hdf5", "action", (3, 2), "f4"),
            "6 written chunks, found 0",
        ),
        (
            "aloha",
            lambda root: declare(
                root / "episode_0.hdf5", "observations/images/0", (3, 10**5, 10**5, 3), "u1"
            ),
            "a step of up to",
        ),
        ("zarr", lambda root: os.truncate(root / "data/state/.zarray", 2**33), "over the limit"),
        (
            "zarr",
            lambda root: edit_json(root / "data/state/.zarray", shape=[8, 10**12]),
            "about as many as files",
        ),
    ],
)
@pytest.mark.timeout(30)
def test_sizes_past_the_limits_are_refused_in_little_memory_and_time(
    tmp_path, limit, name, spoil, message
):
    spoil(fakes.WRITERS[name](tmp_path, DATA))
    limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + 2**30)
    with pytest.raises(DatasetError, match=message):
        create(name, root=tmp_path).setup("fit")


@pytest.mark.parametrize("kind", ["external", "virtual", "link"])
@pytest.mark.parametrize(
    ("name", "file", "key", "group"),
    [
        ("aloha", "episode_0.hdf5", "action", "base_action"),
        ("robomimic", "demos.hdf5", "data/demo_0/actions", "data/demo_0"),
    ],
)
def test_hdf5_cannot_serve_what_lies_in_another_file(tmp_path, name, file, key, group, kind):
    root, outside = (fakes.WRITERS[name](tmp_path / n, DATA) for n in ("data", "outside"))
    with h5py.File(root / file, "r+") as hdf5:
        if kind == "link":
            hdf5.pop(group, None)
            hdf5[group] = h5py.ExternalLink(outside / file, group if name == "robomimic" else key)
        elif kind == "external":
            del hdf5[key]
            hdf5.create_dataset(key, (3, 2), "f4", external=[(outside / file, 0, 24)])
        else:
            layout = h5py.VirtualLayout((3, 2), "f4")
            layout[:] = h5py.VirtualSource(outside / file, key, (3, 2))
            del hdf5[key]
            hdf5.create_virtual_dataset(key, layout)
    options = {"base_action": "always"} if name == "aloha" else {}
    with pytest.raises(DatasetError, match="expected data in this file, found a link to .*outside"):
        create(name, root=root, **options).setup("fit")


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [
        ("aloha", "episode_2.hdf5", "observations/images/1"),
        ("robomimic", "demos.hdf5", "data/demo_2/obs/1"),
    ],
)
def test_frames_that_were_never_written_fail_at_setup(tmp_path, name, file, key):
    with h5py.File(fakes.WRITERS[name](tmp_path, DATA) / file, "r+") as hdf5:
        frames = hdf5.pop(key)[()]
        hdf5.create_dataset(key, frames.shape, "u1", chunks=frames[:1].shape)[:3] = frames[:3]
    with pytest.raises(DatasetError, match=f"{file}.*4 written chunks, found 3"):
        create(name, root=tmp_path).setup("fit")
    assert len(create(name, root=tmp_path, skip_broken=True).episodes) == 2


@pytest.mark.parametrize("index_first", [False, True])
def test_a_cut_video_fails_at_setup(tmp_path, index_first):
    fakes.write_lerobot(tmp_path, DATA, "v2.1", video={})
    path = tmp_path / "videos/chunk-000/observation.images.1/episode_000002.mp4"
    content = path.read_bytes()
    frames, index = content.index(b"mdat") - 4, content.index(b"moov") - 4
    if index_first:
        content = content[:frames] + content[index:] + content[frames:index]
    path.write_bytes(content[:-20])
    with pytest.raises(DatasetError, match="episode_000002.mp4.*cut short"):
        create("lerobot", root=tmp_path).setup("fit")
    assert create("lerobot", root=tmp_path, skip_broken=True).episodes == ["0", "1"]


@pytest.mark.parametrize("loading", [{"num_workers": 2}, {"num_threads": 2}])
def test_an_error_from_a_worker_or_a_thread_keeps_its_file_and_cause(tmp_path, loading):
    fakes.write_aloha(tmp_path, DATA, storage="padded")
    with h5py.File(tmp_path / "episode_2.hdf5", "r+") as file:
        file["observations/images/0"][3] = 7
    with pytest.raises(DatasetError, match="episode_2.hdf5.*step 3.*bytes that do not decode"):
        all_samples("aloha", tmp_path, batch_size=2, **loading)


class Latin1(str):
    def encode(self):
        return str(self).encode("latin-1")


@pytest.mark.parametrize("place", ["dataset", "attribute", "rlds"])
def test_an_instruction_that_is_not_utf_8_is_an_error_only_if_it_is_read(tmp_path, place):
    text, name = "pour café".encode("latin-1"), "rlds" if place == "rlds" else "aloha"
    if place == "rlds":
        steps = fakes.rlds_steps(DATA[0]) | {
            "language_instruction": [Latin1("pour café")] * len(DATA[0])
        }
        write_shards(tmp_path, {"train": [steps]}, per_shard=1)
    elif place == "dataset":
        fakes.write_aloha(tmp_path, DATA[:1], language_raw=np.array([text]))
    else:
        fakes.write_aloha(tmp_path, DATA[:1], attrs={"language_raw": np.bytes_(text)})
    assert len(all_samples(name, tmp_path)["action"]) == len(DATA[0])
    with pytest.raises(DatasetError, match=r"expected .*UTF-8.*pour caf\\xe9"):
        all_samples(name, tmp_path, collate=WindowCollator(features=["task"]))


@pytest.mark.parametrize(
    ("name", "keys", "nearest"),
    [
        ("demos.hdf5", ["states_0", "actions_0"], "robomimic"),
        ("run/0.h5", ["qpos", "action"], "aloha"),
        ("final.npz", ["obs", "acts"], "stitched"),
        ("meta/episodes.parquet", [], "lerobot"),
        ("notes.txt", [], None),
    ],
)
def test_an_unknown_files_error_lists_what_it_holds_and_the_nearest_format(
    tmp_path, name, keys, nearest
):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    arrays = dict.fromkeys(keys, np.ones((6, 7)))
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif keys:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        path.write_text("text")
    with pytest.raises(DatasetError) as error:
        detect(tmp_path if "/" in name else path)
    found = str(error.value).partition("found")[2]
    assert all(key in found for key in keys)
    assert (
        f"The nearest is '{nearest}'" in found if nearest else "starts with b'text'. Point" in found
    )


def test_a_file_that_is_being_written_is_not_called_cut(tmp_path):
    path = fakes.write_aloha_file(tmp_path / "0.hdf5", DATA[0])
    with path.open() as file:
        pytest.importorskip("fcntl").flock(file, 2)
        with pytest.raises(DatasetError, match="a program has open for writing"):
            create("aloha", root=tmp_path).setup("fit")
