import io
import json
import struct
import zlib
from functools import partial

import fakes
import numpy as np
import pytest
from contract import FormatContract
from helpers import CAMERA, all_samples, everything, pixels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from robofeed.collate import WindowCollator
from robofeed.datamodules import RldsDataModule, detect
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


def test_a_frame_is_read_without_its_episode(tmp_path):
    shard = next(fakes.write_rlds(tmp_path, fakes.episodes([9], cameras=1)).glob("*tfrecord*"))
    loader = RldsDataModule(tmp_path, val_fraction=0, batch_size=1).predict_dataloader()
    content, wanted = shard.read_bytes(), fakes.png(fakes.frame(0, 0))
    shard.write_bytes(bytes(content.index(wanted)) + wanted)
    assert (pixels(next(iter(loader))[CAMERA][0, 0]) == fakes.frame(0, 0)).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda data, at: data[: at + 40],
            "record 1 at offset {at}: expected a whole record, found a damaged or cut",
        ),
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
