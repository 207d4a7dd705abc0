import json
import shutil

import fakes
import h5py
import numpy as np
import pyarrow as pa
import pytest
from contract import FormatContract
from fakes.damage import edit_json, edit_table
from fakes.minari import imported, write_early_minari, write_episodes, write_minari
from helpers import all_samples, assert_same, pixels, sound_ones
from transitions import TransitionContract, steps_of, transitions

from robofeed.datamodules import create, detect
from robofeed.episodes import ACTION, DONE, REWARD, STATE, TASK, TRUNCATED, DatasetError

DATA = fakes.episodes([2, 1])
STEPS = [(0, 0, 0, 1, 0), (0, 1, 0, 2, 1), (1, 0, 1, 1, 0)]
in_each_storage = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])


class TestMinari(FormatContract, TransitionContract):
    name = "minari"


class TestMinariTables(TestMinari):
    def write(self, root, data=None):
        return write_minari(root, data, "parquet")


def write_nested(root, storage, **options):
    """Every kind of space. The last episode's frames are all alike, and so of one size as JPEG."""
    spaces, random = imported("gymnasium").spaces, np.random.default_rng(0)
    parts = [spaces.Discrete(5), spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([3, 4])]
    observed = [
        ("pose", spaces.Box(-9, 9, (2, 3), np.float64)),
        ("arm", spaces.Dict({"parts": spaces.Tuple(parts)})),
        ("mission", spaces.Text(20)),
        ("rgb", spaces.Box(0, 255, (32, 40, 3), np.uint8)),
        ("grey", spaces.Box(0, 255, (32, 40), np.uint8)),
    ]
    episodes = []
    for length, stride in ((4, 7), (2, 0)):
        rows = length + 1
        frames = np.stack([fakes.SCENE[:32, stride * t :][:, :40] for t in range(rows)])
        drawn = [random.integers(0, 2, (rows, *part.shape), part.dtype) for part in parts]
        observations = {"pose": random.normal(size=(rows, 2, 3)), "arm": {"parts": tuple(drawn)}}
        observations |= {"mission": [f"öffne {t // 2}" for t in range(rows)]}
        actions = random.normal(size=(length, 2)).astype(np.float32), random.integers(0, 3, length)
        episodes.append(
            {"observations": observations | {"rgb": frames, "grey": frames[..., 0].copy()}}
            | {"actions": actions, "rewards": [1, 0.5, 2, 3] if stride else [4, 5], "seed": length}
            | {"terminations": [False] * length, "truncations": np.arange(length) == length - 1}
            | {"infos": {"contact": {"force": random.normal(size=(rows, 2, 2))}}}
            | {"options": {"goal": {"side": stride}}}
        )
    action = spaces.Tuple([spaces.Box(-9, 9, (2,)), spaces.Discrete(3)])
    return write_episodes(root, spaces.Dict(observed), action, episodes, storage, **options)


@in_each_storage
@pytest.mark.parametrize("jpeg_encoding", [True, False])
def test_nested_spaces_are_what_minari_reads(tmp_path, storage, jpeg_encoding):
    root = write_nested(tmp_path, storage, jpeg_encoding=jpeg_encoding)
    assert detect(root) == detect(root / "data") == "minari"
    module, theirs = create("minari", root=root), list(imported().MinariDataset(root / "data"))
    assert module.episodes == ["episode_0", "episode_1"]
    later = {"next_state": [], "next_rgb": []}
    for episode, expected in zip(map(module.episode, module.episodes), theirs, strict=True):
        seen = expected.observations
        state = np.hstack([v.reshape(len(v), -1) for v in (seen["pose"], *seen["arm"]["parts"])])
        grey = seen["grey"][..., None].repeat(3, -1)
        for name, values in {
            STATE: state[:-1].astype(np.float32),
            ACTION: np.column_stack(expected.actions).astype(np.float32),
            REWARD: expected.rewards,
            DONE: expected.terminations,
            TRUNCATED: expected.truncations,
            TASK: seen["mission"][:-1],
            "observation.images.rgb": seen["rgb"][:-1],
            "observation.images.grey": grey[:-1],
            "observations.arm.parts._index_1": seen["arm"]["parts"][1][:-1],
            "infos.contact.force": expected.infos["contact"]["force"][:-1],
        }.items():
            assert episode[name].tolist() == np.asarray(values).tolist(), name
        later["next_state"] += state[1:].astype(np.float32).tolist()
        later["next_rgb"] += np.concatenate([seen["rgb"], grey], -1)[1:].tolist()
    batch = transitions("minari", root, use_img=True)
    assert batch.conditions["next_state"][:, 0].tolist() == later["next_state"]
    assert pixels(batch.conditions["next_rgb"][:, 0]).tolist() == later["next_rgb"]
    assert not batch.dones.any()
    table = module.table[["id", "seed", "options/goal/side", "return", "task"]].to_numpy().tolist()
    assert table == [["episode_0", 4, 7, 6.5, "öffne 0"], ["episode_1", 2, 0, 9, "öffne 0"]]


@in_each_storage
def test_jpeg_frames_come_from_a_bucket_and_reach_a_device_as_files(tmp_path, storage, s3):
    root, options = write_nested(tmp_path, storage), {"use_img": True, "cameras": ["rgb"]}
    expected = transitions("minari", root, **options)
    remote = transitions("minari", s3.upload(root), storage_options=s3.options, **options)
    assert_same(remote, expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("robofeed.storage.images.decode")
        decoded = transitions("minari", root, device="cpu", decode_on_device=True, **options)
    found, wanted = (batch.conditions["next_rgb"].float() for batch in (decoded, expected))
    assert (found - wanted).abs().mean() < 1


def test_metadata_may_be_the_attributes_of_early_versions(tmp_path):
    path = write_early_minari(tmp_path, DATA) / "data/main_data.hdf5"
    assert detect(tmp_path) == detect(path) == "minari"
    assert steps_of(transitions("minari", path)) == STEPS


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
def test_a_table_that_is_cut_or_gone_is_named(tmp_path, storage, caplog):
    path = write_minari(tmp_path, DATA, storage) / f"data/1/part-0.{storage}"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DatasetError, match=f"1/part-0.{storage}: file: expected an? {storage}"):
        all_samples("minari", tmp_path)
    path.unlink()
    with pytest.raises(DatasetError, match=f"data/1: table: expected one file ..{storage}"):
        all_samples("minari", tmp_path)
    assert steps_of(transitions("minari", tmp_path, skip_broken=True)) == STEPS[:2]
    shutil.rmtree(path.parent)
    assert steps_of(transitions("minari", tmp_path)) == STEPS[:2]
    assert "counts 2 episodes, but it holds 1" in caplog.text


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"data_format": "lance"}, "data_format: expected one of 'hdf5', 'arrow', 'parquet'"),
        ({"action_space": "{"}, "metadata.json: metadata: expected 'total_episodes', and spaces"),
        (
            {"action_space": '{"type": "Box", "dtype": "float32", "shape": [3]}'},
            r"'actions': expected \(3,\), found 2 numbers",
        ),
    ],
)
def test_metadata_that_does_not_fit_is_named(tmp_path, changed, message):
    path = write_minari(tmp_path, DATA, "arrow") / "data/metadata.json"
    assert steps_of(transitions("minari", tmp_path)) == STEPS
    path.write_text(json.dumps(json.loads(path.read_text()) | changed))
    with pytest.raises(DatasetError, match=message):
        all_samples("minari", tmp_path)


def write_observed(root, observations, seeds=(0,), storage="hdf5"):
    """One-step episodes, which observe these bytes."""
    spaces = imported("gymnasium").spaces
    boxes = {key: spaces.Box(0, 255, own.shape[1:], np.uint8) for key, own in observations.items()}
    steps = {"actions": [0], "rewards": [1], "terminations": [True], "truncations": [False]}
    episodes = [steps | {"observations": observations, "seed": seed} for seed in seeds]
    return write_episodes(root, spaces.Dict(boxes), spaces.Discrete(2), episodes, storage)


def test_pictures_are_not_joined_into_the_state(tmp_path):
    frames = np.stack([fakes.SCENE[:32, :40], fakes.SCENE[1:33, :40]])
    observed = {"first": np.moveaxis(frames, -1, 1), "small": frames[:, :8, :8, 0]}
    root = write_observed(tmp_path, observed | {"joints": np.uint8([[1, 2], [3, 4]])})
    assert create("minari", root=root).state_dim == 2 + 8 * 8
    keys = {"observation.images.small": "observations/small"}
    conditions = transitions("minari", root, use_img=True, keys=keys, cameras=["first"]).conditions
    assert conditions["next_state"].tolist() == [[[3, 4]]]
    assert conditions["next_rgb"].tolist() == [observed["first"][1:].tolist()]


@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_the_seeds_that_minari_draws_are_exact_and_can_be_exported(tmp_path, storage):
    seeds, observed = [2**64 - 1, 3], {"joints": np.uint8([[1, 2], [3, 4]])}
    module = create("minari", root=write_observed(tmp_path / "in", observed, seeds, storage))
    assert list(map(int, module.table.seed)) == seeds
    module.export(tmp_path / "out", fps=10)
    assert list(map(int, create("lerobot", root=tmp_path / "out").table.seed)) == seeds


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_a_folder_of_datasets_names_one_to_point_at(tmp_path, storage):
    for name in ("expert-v0", "human-v0"):
        write_minari(tmp_path / "door" / name, DATA, storage)
    assert detect(tmp_path) == "minari"
    with pytest.raises(DatasetError, match="at one dataset, such as .*door/expert-v0, or"):
        all_samples("minari", tmp_path)


def test_a_leaf_that_the_space_declares_must_be_stored(tmp_path):
    observed = {"a": np.uint8([[1, 2], [3, 4]]), "b": np.uint8([[5], [6]])}
    with h5py.File(write_observed(tmp_path, observed) / "data/main_data.hdf5", "r+") as file:
        del file["episode_0/observations/b"]
    with pytest.raises(DatasetError, match="observations/b': expected the Box.*no such array"):
        all_samples("minari", tmp_path)
    assert all_samples("minari", tmp_path, keys={STATE: "observations/a"})[STATE].tolist() == [
        [[1, 2]]
    ]
    write_observed(tmp_path, observed, storage="parquet")
    fields = [pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8(), 2)), pa.array([[5], [6]])]
    edit_table(
        tmp_path / "data/0/part-0.parquet", observations=pa.StructArray.from_arrays(fields, "ab")
    )
    with pytest.raises(DatasetError, match="observations/b': expected the Box.*found list<"):
        all_samples("minari", tmp_path)


def test_a_linked_camera_is_an_error_only_if_it_is_used(tmp_path):
    with h5py.File(write_minari(tmp_path, DATA) / "data/main_data.hdf5", "r+") as file:
        for key in ("episode_0/observations/1", "episode_1/observations/1"):
            del file[key]
            file[key] = h5py.ExternalLink("other.bin", "x")
    with pytest.raises(DatasetError, match="'observations/1': expected data in this file"):
        all_samples("minari", tmp_path)
    assert steps_of(transitions("minari", tmp_path, cameras=["0"])) == STEPS


@pytest.mark.parametrize("storage", ["hdf5", "parquet"])
def test_steps_that_the_metadata_miscounts_are_named(tmp_path, storage, caplog):
    folder = write_minari(tmp_path, DATA, storage) / "data"
    assert steps_of(transitions("minari", tmp_path)) == STEPS and "but it holds" not in caplog.text
    edit_json(folder / "metadata.json", total_steps=70)
    assert steps_of(transitions("minari", tmp_path)) == STEPS
    assert "counts 70 steps, but it holds 3" in caplog.text
    if storage == "hdf5":
        with h5py.File(folder / "main_data.hdf5", "r+") as file:
            file["episode_0"].attrs["total_steps"] = 69
    else:
        edit_json(folder / "0/metadata.json", total_steps=69)
    assert steps_of(transitions("minari", tmp_path)) == STEPS
    assert "total_steps of 'episode_0' is 69, but it holds 2" in caplog.text


def test_cut_metadata_of_an_episode_costs_only_its_values(tmp_path, caplog):
    folder = write_minari(tmp_path, DATA, "arrow") / "data"
    edit_json(folder / "0/metadata.json", mark=5)
    (folder / "1/metadata.json").write_text('{"mark": 5')
    assert steps_of(transitions("minari", tmp_path)) == STEPS
    assert "lacks an episode's metadata" in caplog.text and "1/metadata.json" in caplog.text
    assert create("minari", root=tmp_path).table["mark"].fillna(0).tolist() == [5, 0]


def test_images_that_were_never_written_are_refused_at_set_up(tmp_path):
    write_minari(tmp_path, fakes.episodes([3, 3, 3], cameras=1, size=(32, 32)))
    with h5py.File(tmp_path / "data/main_data.hdf5", "r+") as file:
        rows = file.pop(key := "episode_1/observations/0")[:2]
        dataset = file.create_dataset(key, (4,), h5py.vlen_dtype(np.uint8), chunks=True)
        dataset[0], dataset[1] = rows
    assert sound_ones("minari", tmp_path, "expected an image in its last row") == [0, 2]
