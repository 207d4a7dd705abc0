import gzip
import io
import json
import struct
import sys
import zlib
from functools import partial

import fakes
import numpy as np
import psutil
import pytest
from contract import FormatContract
from helpers import CAMERA, all_samples, assert_same, everything, pixels, sound_ones
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from robofeed.collate import WindowCollator
from robofeed.datamodules import MixtureDataModule, RldsDataModule, detect
from robofeed.demo.rlds_writer import record, write_shards
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats.rlds import tfrecord

samples = partial(all_samples, "rlds")


class TestContract(FormatContract):
    name = "rlds"


def test_splits_dict_actions_jpeg_and_language(tmp_path):
    def steps(episode):
        found = fakes.rlds_steps(episode, lambda image: fakes.jpeg(image[..., ::-1]).tobytes())
        parts = {
            "terminate_episode": 9,
            "world_vector": 1,
            "gripper_closedness_action": 3,
            "rotation_delta": 2,
        }
        found |= {
            f"action/{name}": np.full(len(episode), float(value)) for name, value in parts.items()
        }
        found["observation/natural_language_instruction"] = [
            f"größe {t}" for t in range(len(episode))
        ]
        return {key: value for key, value in found.items() if key != "action"}

    data = list(map(steps, fakes.episodes([2, 3, 2, 1], size=(64, 64))))
    write_shards(
        tmp_path / "demo/1.0.0",
        {"train": data[:2], "val": data[2:3], "test": data[3:]},
        per_shard=1,
    )
    module = RldsDataModule(tmp_path, normalize={}, collate=WindowCollator(features=["task"]))
    assert (module.train_episodes, module.val_episodes, module.test_episodes) == (
        ["train/0", "train/1"],
        ["val/0"],
        ["test/0"],
    )
    batch = everything(module.val_dataloader())
    assert (batch[ACTION][0, 0].tolist(), batch["task"]) == ([1, 2, 3], ["größe 0", "größe 1"])
    np.testing.assert_allclose(
        pixels(batch[CAMERA])[1, 0, -1, -1], fakes.frame(2, 1)[-1, -1], atol=3
    )
    assert samples(tmp_path, keys={ACTION: "action/terminate_episode"})[
        ACTION
    ].unique().tolist() == [9]
    (tmp_path / "demo/1.0.0/demo-train.tfrecord-00000-of-00002").unlink()
    assert RldsDataModule(tmp_path).train_episodes == ["train/1"]


@pytest.mark.parametrize(("encoding", "pack"), [("bytes", bytes), ("zlib", zlib.compress)])
def test_tensors_stored_as_bytes(tmp_path, encoding, pack):
    values = np.arange(12.0).reshape(2, 2, 3)
    write_shards(
        tmp_path,
        {"train": [{"action": np.ones((2, 1)), "grid": [pack(v.tobytes()) for v in values]}]},
    )
    features = json.loads((path := tmp_path / "features.json").read_text())
    leaf = {
        "tensor": {"shape": {"dimensions": ["2", "3"]}, "dtype": "float64", "encoding": encoding}
    }
    features["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"][
        "features"
    ]["grid"] = leaf
    path.write_text(json.dumps(features))
    assert (
        samples(tmp_path, collate=WindowCollator(features=["grid"]))["grid"][:, 0].tolist()
        == values.tolist()
    )


@pytest.mark.skipif(sys.platform != "linux", reason="counts the bytes that Linux reads")
def test_a_frame_is_read_without_its_episode(tmp_path):
    data = fakes.episodes([9], cameras=1)
    data[0].frames = [np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8)]
    store = RldsDataModule(fakes.write_rlds(tmp_path, data)).data
    store.gather(CAMERA, np.array([0]), np.array([[0]]))
    before = psutil.Process().io_counters().read_chars
    assert (store.gather(CAMERA, np.array([0]), np.array([[4]])) == data[0].frames[0][4]).all()
    assert psutil.Process().io_counters().read_chars - before < 2 * data[0].frames[0][4].nbytes


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda data, at: data[: at + 40],
            "record 1 at offset {at}: expected a whole record, found a damaged or cut",
        ),
        (lambda data, at: data[:-20] + bytes(20), "record 1 at offset {at}: .*a wrong checksum"),
        (lambda data, at: data[:at], "record 1: .*the file's end at offset {at}"),
        (
            lambda data, at: data[: at + 99] + b"\xff" + data[at + 100 :],
            "record 1 at offset {at}: .*a wrong checksum",
        ),
    ],
)
def test_a_cut_or_corrupt_record_names_the_shard_and_offset(tmp_path, damage, message):
    data = fakes.episodes([3, 3])
    shard, at = (
        next(fakes.write_rlds(tmp_path, data).glob("*tfrecord*")),
        len(record(fakes.rlds_steps(data[0]))),
    )
    shard.write_bytes(damage(shard.read_bytes(), at))
    with pytest.raises(DatasetError, match=f"{shard.name}: {message.format(at=at)}"):
        samples(tmp_path)
    assert len(samples(tmp_path, exclude="train/1")[ACTION]) == 3


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_integers_survive(values):
    payload = record({"x": np.array(values)})[12:-4]
    ((start, stop),) = tfrecord.parse_example(payload)["steps/x"][1]
    assert tfrecord.unpack_integers(payload[start:stop]).tolist() == values


def fuzz(root, rounds):
    """Damage behind a valid checksum must give batches or a `DatasetError`, and nothing else."""
    steps = fakes.rlds_steps(fakes.episodes([2], cameras=1, size=(4, 4))[0]) | {
        "language_instruction": ["a", "b"]
    }
    write_shards(root, {"train": [steps]})
    shard, random, refused = next(root.glob("*tfrecord*")), np.random.default_rng(0), 0
    for _ in range(rounds):
        payload = bytearray(record(steps)[12:-4])
        for at in random.integers(len(payload), size=random.integers(1, 4)):
            payload[at : at + random.choice([1, 1, 1, 1, 0, 3])] = random.bytes(1)
        shard.write_bytes(struct.pack("<QI", len(payload), 0) + payload + bytes(4))
        try:
            samples(root, collate=WindowCollator(features=["task"]), cache_dir=root / f"cache/{_}")
        except DatasetError:
            refused += 1
    return refused


def test_fuzzed_records_never_crash(tmp_path):
    assert 100 < fuzz(tmp_path, 200) < 200


def plain_fields(data):
    """A second protobuf reader, which shares nothing with the first."""
    stream = io.BytesIO(data)

    def number():
        byte = stream.read(1)[0]
        return byte if byte < 128 else byte - 128 + 128 * number()

    while stream.tell() < len(data):
        number()
        yield stream.read(number())


def test_the_bridge_sample_equals_an_independent_reading(reference):
    root = reference / "samples/rlds-bridge-octo"
    module = RldsDataModule(
        root, normalize={}, cameras=["image_0"], collate=WindowCollator(features=["task"])
    )
    assert (detect(root), len(module.train_episodes), len(module.val_episodes)) == ("rlds", 25, 25)
    content, columns = io.BytesIO(next(root.rglob("*-val.*")).read_bytes()), {}
    while header := content.read(12):
        (features,) = plain_fields(content.read(int.from_bytes(header[:8], "little") + 4)[:-4])
        for name, value in map(plain_fields, plain_fields(features)):
            columns.setdefault(name.decode(), []).extend(plain_fields(*plain_fields(value)))
    batch = everything(module.val_dataloader())
    for feature, key in ((ACTION, "steps/action"), (STATE, "steps/observation/state")):
        assert batch[feature].numpy().tobytes() == b"".join(columns[key])
    assert batch["task"] == [text.decode() for text in columns["steps/language_instruction"]]
    frames = [
        np.asarray(Image.open(io.BytesIO(item))) for item in columns["steps/observation/image_0"]
    ]
    assert (pixels(batch["observation.images.image_0"][:, 0]) == frames).all()


def ending(actions, **others):
    count = len(actions)
    steps = {
        "action": np.array(actions)[:, None],
        "observation/state": np.arange(count, dtype="f4"),
    }
    flags = {key: np.arange(count) == count - 1 for key in ("is_last", "is_terminal")}
    return steps | {"reward": np.zeros(count)} | flags | {k: np.array(v) for k, v in others.items()}


@pytest.mark.parametrize(
    ("steps", "is_filler"),
    [
        (ending([5.0, 6, 7, 0]), True),
        (ending([0.0, 6, 7, np.nan]), True),
        (ending([5.0, 6, 7, 8]), False),
        (ending([5.0, 0, 7, 0]), False),
        (ending([5, 6, 7, 0]), False),
        (ending([5.0, 6, 7, 0], reward=[0.0, 0, 0, 1]), False),
        (ending([5.0, 6, 7, 0], is_last=[False] * 4), False),
    ],
    ids=["zeros", "nan", "real", "pauses", "discrete", "rewarded", "not last"],
)
def test_the_last_step_is_dropped_if_it_is_plainly_filler(tmp_path, caplog, steps, is_filler):
    write_shards(tmp_path, {"train": [steps] * 2})
    for last_step, length in (("auto", 4 - is_filler), ("keep", 4), ("drop", 3)):
        data = RldsDataModule(tmp_path, last_step=last_step).data
        assert data.read(STATE, 1).ravel().tolist() == list(range(length))
        assert data.read("next.done", 1).tolist() == [False] * (length - 1) + [True]
    assert caplog.text.count("dropped the last step of 2 episodes") == is_filler


def test_frames_and_text_stay_with_their_steps_when_the_last_is_dropped(tmp_path):
    steps = fakes.rlds_steps(fakes.episodes([3])[0]) | {"language_instruction": list("abc")}
    write_shards(tmp_path, {"train": [steps]})
    batch = samples(tmp_path, last_step="drop", collate=WindowCollator(features=["task"]))
    assert (batch["task"], pixels(batch[CAMERA])[:, 0, -1, -1, 1].tolist()) == (["a", "b"], [5, 15])


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{SPLIT}/part{SHARD_INDEX}.{FILEFORMAT}", "train/part{:05d}.tfrecord"),
        ("{DATASET}_{SHARD_X_OF_Y}_{NUM_SHARDS}", "demo_{:05d}-of-00003_00003"),
        ("{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}", "renamed-train.tfrecord-{:05d}-of-00003"),
    ],
)
def test_shards_are_found_by_their_template(tmp_path, template, name):
    expected = samples(fakes.write_rlds(tmp_path))
    (tmp_path / "train").mkdir()
    for number, path in enumerate(sorted(tmp_path.glob("*.tfrecord-*"))):
        path.rename(tmp_path / name.format(number))
    split = {"name": "train", "shardLengths": [5, 5, 2], "filepathTemplate": template}
    fakes.edit_json(tmp_path / "dataset_info.json", splits=[split])
    assert_same(samples(tmp_path), expected)


def test_shards_that_another_build_left_behind_are_never_read(tmp_path):
    def write(first, count):
        write_shards(tmp_path, {"train": [ending([first + e, 1.0]) for e in range(count)]}, 1)

    def first_actions():
        return samples(tmp_path)[ACTION][::2].ravel().tolist()

    for first, count in ((50, 3), (70, 4), (10, 2)):
        write(first, count)
    assert first_actions() == [10, 11]
    (tmp_path / "demo-train.tfrecord-00001-of-00002").unlink()
    assert first_actions() == [10]
    (tmp_path / "demo-train.tfrecord-00000-of-00002").unlink()
    with pytest.raises(DatasetError, match="those of one build.*00000-of-00003.*00000-of-00004"):
        first_actions()


def test_only_a_split_without_shards_may_lack_their_lengths(tmp_path):
    expected = samples(fakes.write_rlds(tmp_path))
    train = {"name": "train", "shardLengths": [5, 5, 2]}
    fakes.edit_json(tmp_path / "dataset_info.json", splits=[train, {"name": "val"}])
    assert_same(samples(tmp_path), expected)
    fakes.edit_json(tmp_path / "dataset_info.json", splits=[{"name": "train"}])
    with pytest.raises(DatasetError, match="expected names and shardLengths"):
        samples(tmp_path)


def test_a_gzipped_shard_is_not_called_cut(tmp_path):
    path = min(fakes.write_rlds(tmp_path).glob("*.tfrecord-*"))
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(DatasetError, match="found a gzipped one. Unpack it"):
        samples(tmp_path)


def test_shards_that_a_stale_declaration_lacks_are_named(tmp_path, caplog):
    steps = list(map(fakes.rlds_steps, fakes.episodes([2] * 4, cameras=0)))
    write_shards(tmp_path, {"train": steps[:3], "val": steps[3:]}, per_shard=1)
    splits = [{"name": "train", "shardLengths": ["1", "1"]}]
    fakes.edit_json(tmp_path / "dataset_info.json", splits=splits)
    assert sound_ones("rlds", tmp_path, "00002-of-00003.*one of the 2 that .* 1 more") == [0, 1]
    assert "val.tfrecord-00000-of-00001', whose split dataset_info.json lacks" in caplog.text


def test_an_episode_whose_frames_are_not_as_declared_is_found_at_setup(tmp_path):
    steps = list(map(fakes.rlds_steps, fakes.episodes([2] * 3, cameras=1)))
    write_shards(tmp_path / "sound", {"train": steps})
    steps[0]["observation/0"] = [fakes.png(np.full((24, 32, 3), 7, "u1"))] * 2
    write_shards(root := tmp_path / "odd", {"train": steps})
    (root / "features.json").write_bytes((tmp_path / "sound/features.json").read_bytes())
    with pytest.raises(DatasetError, match=r"one size, .* \(24, 32\) .* in train/0"):
        RldsDataModule(root).setup("fit")
    frames = pixels(samples(root, image_size=(12, 16))[CAMERA][:, 0])
    assert (frames[0] == 7).all() and (frames[2] == fakes.frame(1, 0)).all()


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_checkpoint_of_the_first_release_keeps_the_filler_it_was_trained_on(tmp_path, is_mixed):
    def data(**options):
        own = RldsDataModule(tmp_path, batch_size=2, **options)
        return MixtureDataModule({"a": own}) if is_mixed else own

    write_shards(tmp_path, {"train": [ending([5.0, 6, 7, 0])] * 2})
    state = data(last_step="keep").state_dict()
    del (state["datasets"]["a"] if is_mixed else state)["steps"]
    for _ in range(2):
        (restored := data()).load_state_dict(state)
        assert restored.table.length.tolist() == [4, 4]
        state = restored.state_dict()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("observation/raw", "expected 1728 values.*found 1152"),
        ("observation/0", "a frame of .* at step 0"),
    ],
)
def test_a_camera_at_fault_costs_only_its_episode(tmp_path, key, message):
    data = fakes.episodes([3, 3, 3], cameras=1)
    steps = [fakes.rlds_steps(own) | {"observation/raw": own.frames[0]} for own in data]
    frames = steps[1][key]
    steps[1][key] = frames[:-1] if "raw" in key else [frames[0][:5], *frames[1:]]
    write_shards(tmp_path, {"train": steps})
    assert sound_ones("rlds", tmp_path, message) == [0, 2]


def test_a_gripper_of_another_name_is_pointed_out(tmp_path, caplog):
    steps = fakes.rlds_steps(fakes.episodes([3], cameras=0)[0])
    arm = steps.pop("action")
    write_shards(
        tmp_path, {"train": [steps | {"action/world_vector": arm, "action/gripper": arm[:, :1]}]}
    )
    assert (
        RldsDataModule(
            tmp_path, keys={ACTION: ["action/world_vector", "action/gripper"]}
        ).action_dim
        == 3
    )
    assert "lacks" not in caplog.text
    assert RldsDataModule(tmp_path).action_dim == 2
    assert "the action lacks 'steps/action/gripper'" in caplog.text


def test_an_unused_instruction_is_pointed_out(tmp_path, caplog):
    steps = fakes.rlds_steps(fakes.episodes([3], cameras=0)[0])
    write_shards(tmp_path, {"train": [steps | {"observation/instruction": np.ones((3, 8), int)}]})
    RldsDataModule(tmp_path, default_task="go").setup("fit")
    assert "no 'task'. `keys` can make it of 'steps/observation/instruction'" in caplog.text


def test_an_instruction_may_be_stored_as_numbers(tmp_path):
    codes = np.array([list(text.encode().ljust(8, b"\0")) for text in ("push", "schön", "")])
    steps = fakes.rlds_steps(fakes.episodes([3], cameras=0)[0])
    write_shards(tmp_path, {"train": [steps | {"observation/instruction": codes}]})
    module = RldsDataModule(tmp_path, keys={"task": "observation/instruction"})
    assert list(module.episode("train/0")["task"]) == ["push", "schön", ""]
