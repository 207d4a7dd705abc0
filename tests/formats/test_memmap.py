"""Reading HMA and 1X folders."""

import json
import math
import os

import fakes
import numpy as np
import pytest
import torch
from contract import FormatContract
from helpers import all_samples, assert_same
from hma_helpers import counting, frames, plain, samples

from robofeed.cli import main
from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MemmapDataModule, detect
from robofeed.episodes import ACTION, LATENT, DatasetError


class TestContract(FormatContract):
    name = "memmap"
    has_state = False
    cameras = ("0",)


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float16", (4, 2, 3)),
        ("float16", (18, 2, 3)),
        ("float32", (4, 2, 3)),
        ("uint32", (2, 3)),
        ("uint16", (2, 3)),
    ],
)
def test_h10_variants_are_told_apart_by_dtype_and_size(tmp_path, dtype, shape, declared):
    counting(tmp_path, [3], dtype, shape, **({} if declared else {"token_dtype": ...}))
    latent = samples(tmp_path)[LATENT].numpy()
    assert (latent.shape, latent.dtype.name) == ((3, 1, *shape), dtype)
    assert latent.reshape(3, -1).max(axis=1).tolist() == [0, 1, 2]


def test_h10_a_size_that_contradicts_the_metadata_is_an_error(tmp_path):
    with pytest.raises(DatasetError, match="video.bin: size.*float16.*16 for each cell"):
        samples(counting(tmp_path, [3], np.float32, token_dtype="float16"))


@pytest.mark.parametrize("stored", [..., None])
def test_h4_latent_channels_may_be_absent(tmp_path, stored):
    batch = samples(
        counting(tmp_path, [2], latent_channels=stored, token_dtype=...), collate=plain(2)
    )
    assert batch["input_ids"].shape == (1, 8, 4)


def test_raw_pixels_can_stand_in_for_latents(tmp_path):
    video = np.random.default_rng(0).integers(0, 256, (2, 64, 80, 3), np.uint8)
    fakes.write_hma(tmp_path, video, [0, 0], token_dtype=...)
    batch = samples(
        tmp_path, use_raw_image_as_latent=True, collate=MaskGitCollator(2, apply_mask=False)
    )
    small = torch.nn.functional.interpolate(
        torch.tensor(video).permute(0, 3, 1, 2).float(), (32, 32)
    )
    assert_same(batch["input_ids"][0], (small / 255 - 0.5).permute(0, 2, 3, 1).reshape(-1, 3))
    assert (batch["h"], batch["w"]) == ([32], [32])


def test_1x_joins_five_action_files_in_name_order(tmp_path):
    counting(tmp_path, [40], np.uint32, (2, 2), actions=False, name=..., h=..., w=..., s=2, hz=30)
    widths = {
        "r_hand_closure": 1,
        "joint_pos": 21,
        "neck_desired": 3,
        "driving_command": 2,
        "l_hand_closure": 1,
    }
    for number, name in enumerate(sorted(widths)):
        np.full((40, widths[name]), number, np.float32).tofile(tmp_path / f"actions/{name}.bin")
    (tmp_path / "actions/notes.txt").write_text("litter")
    assert samples(tmp_path)[ACTION][0, 0].tolist() == [0] * 2 + [1] * 21 + [2] + [3] * 3 + [4]
    batch = samples(tmp_path, collate=plain(2))
    assert (batch["domain"][0], frames(batch)[0], batch["action_ids"].shape[1:]) == (
        "1x_humanoid",
        [0, 15],
        (2, 420),
    )


def test_1x_v2_is_refused_by_name(tmp_path):
    (tmp_path / "metadata.json").write_text(
        json.dumps({"num_shards": 2, "num_images": 99, "hz": 30})
    )
    assert detect(tmp_path) == "memmap"
    with pytest.raises(DatasetError, match="1X v2.0"):
        samples(tmp_path)


def test_without_segment_ids_the_file_is_one_episode_on_request(tmp_path):
    with pytest.raises(DatasetError, match="segment_ids.bin.*filter_interrupts=False"):
        samples(counting(tmp_path / "none", [4], ids=None))
    for root in (tmp_path / "none", counting(tmp_path / "some", [2, 2])):
        assert frames(samples(root, filter_interrupts=False, collate=plain(3))) == [
            [0, 1, 2],
            [1, 2, 3],
        ]


def test_train_and_validation_folders_and_shards(tmp_path):
    names = ["toy_vae_shard0_of_2_train", "toy_vae_shard1_of_2_train", "toy_vae_max9_val"]
    roots = [counting(tmp_path / name, [2, 2]) for name in names]
    (failed := tmp_path / "toy_vae_shard2_train").mkdir()
    (failed / "error.json").write_text("{}")
    for root in (tmp_path, [*roots, failed]):
        module = MemmapDataModule(root)
        assert (len(module.train_episodes), module.val_episodes) == (
            4,
            [f"{names[2]}/0", f"{names[2]}/1"],
        )
    assert len(MemmapDataModule(roots[2]).train_episodes) == 1
    with pytest.raises(DatasetError, match="name: expected toy.*found other.*Mixture"):
        samples([roots[0], counting(tmp_path / "x", [2], name="other")])


def test_action_statistics_have_hmas_form(tmp_path):
    mean, std = MemmapDataModule(counting(tmp_path, [2, 3]), val_fraction=0).action_stat
    assert (mean, std) == ([2], pytest.approx([math.sqrt(2)]))


@pytest.mark.parametrize("filter_interrupts", [True, False])
@pytest.mark.parametrize(
    ("length", "options", "name"),
    [
        (20, {"latent_channels": ...}, "video"),
        (15, {"latent_channels": ...}, "video"),
        (20, {"latent_channels": ..., "ids": [0] * 21}, "video"),
        (20, {"token_dtype": ...}, "video"),
        (10, {"ids": [0] * 20, "actions": np.zeros((20, 2))}, "actions"),
    ],
)
def test_a_longer_file_does_not_pass_for_a_wider_one(
    tmp_path, length, options, name, filter_interrupts
):
    options = {"ids": [0] * length, "num_images": 10} | options
    fakes.write_hma(tmp_path, np.zeros((length, 4, 2, 2), np.float16), **options)
    message = f"{name}.bin: frames: expected 10, .* found {len(options['ids'])} ids"
    with pytest.raises(DatasetError, match=message):
        samples(tmp_path, filter_interrupts=filter_interrupts)


def test_spare_ids_leave_no_doubt_if_they_are_few_or_the_widths_are_declared(tmp_path):
    few = counting(tmp_path / "few", [10], ids=[0] * 11, latent_channels=..., token_dtype=...)
    for root in (few, counting(tmp_path / "many", [10], ids=[0] * 20, action_dim=1)):
        assert samples(root)[ACTION].flatten().tolist() == list(range(10))


@pytest.mark.parametrize("as_list", [False, True])
def test_a_cut_shard_costs_only_its_own_episodes(tmp_path, as_list, capsys):
    shards = [counting(tmp_path / f"shard{n}", [n + 2]) for n in range(3)]
    (shards[0] / "video.bin").write_bytes(bytes(10))
    root = shards if as_list else tmp_path
    with pytest.raises(DatasetError, match="video.bin: size.*exclude 'shard0/episodes'"):
        samples(root)
    for options in ({"skip_broken": True}, {"exclude": "shard0/*"}):
        assert MemmapDataModule(root, **options).episodes == ["shard1/0", "shard2/0"]
        assert samples(root, **options)[ACTION].flatten().tolist() == [0, 1, 2, 0, 1, 2, 3]
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["exclude"] == ["shard0/episodes"]


def test_a_folder_without_metadata_is_an_error_unless_it_failed_to_encode(tmp_path, caplog):
    roots = [counting(tmp_path / name, [2, 2]) for name in ("train", "val")]
    (tmp_path / "val/metadata.json").unlink()
    (tmp_path / "logs").mkdir()
    for root in (tmp_path, roots):
        with pytest.raises(DatasetError, match="val: HMA data: expected metadata.json, found none"):
            samples(root)
        assert MemmapDataModule(root, skip_broken=True).episodes == ["train/0", "train/1"]
    (tmp_path / "val/error.json").write_text("{}")
    for root, ids in ((tmp_path, ["0", "1"]), (roots, ["train/0", "train/1"])):
        caplog.clear()
        assert MemmapDataModule(root).episodes == ids
        assert caplog.text.count("skipped 'val', a shard that failed to encode") == 1


def test_ids_of_64_bits_give_the_same_episodes(tmp_path):
    expected = all_samples("memmap", fakes.write_memmap(tmp_path))
    np.fromfile(ids := tmp_path / "segment_ids.bin", np.int32).astype(np.int64).tofile(ids)
    assert_same(all_samples("memmap", tmp_path), expected)
    os.truncate(ids, 77 * 8)
    with pytest.raises(DatasetError, match="expected 78 int64 values, found 77"):
        all_samples("memmap", tmp_path)


def test_a_halved_file_does_not_pass_for_a_narrower_one(tmp_path):
    tokens, ids = np.ones((4, 2, 2), np.uint32), fakes.segment_ids([4])
    fakes.write_hma(
        tmp_path, tokens, ids, np.ones((4, 4)), action_dim=5, token_dtype=..., vocab_size=2**18
    )
    np.ones(4, np.float32).tofile(tmp_path / "actions/grip.bin")
    assert MemmapDataModule(tmp_path).action_dim == 5
    for name, message in [
        ("actions/actions.bin", r"5 columns.*\[2, 1\]"),
        ("video.bin", "262144 tokens"),
    ]:
        os.truncate(tmp_path / name, 32)
        with pytest.raises(DatasetError, match=message):
            MemmapDataModule(tmp_path).setup("fit")
