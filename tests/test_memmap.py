import json
import math
import random
from functools import partial

import fakes
import numpy as np
import pytest
import torch
from contract import FormatContract
from helpers import all_samples, assert_same, everything
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MemmapDataModule, detect
from robofeed.episodes import ACTION, LATENT, DatasetError

samples = partial(all_samples, "memmap")
plain = partial(MaskGitCollator, apply_mask=False, latent_scale=1)


class TestContract(FormatContract):
    name = "memmap"
    has_state = False
    cameras = ("0",)


def counting(root, lengths, dtype=np.float16, shape=(4, 2, 2), actions=True, **options):
    """Frame i and action i hold the value i."""
    steps = np.arange(sum(lengths))
    video = np.broadcast_to(steps.reshape(-1, *[1] * len(shape)), (len(steps), *shape)).astype(
        dtype
    )
    options = {"ids": fakes.segment_ids(lengths), "actions": steps if actions else None} | options
    return fakes.write_hma(root, video, **options)


def frames(batch):
    """The frame numbers of each sample."""
    first_cells = batch["labels"][:, :: batch["h"][0] * batch["w"][0]]
    return (first_cells[..., 0] if first_cells.ndim == 3 else first_cells).tolist()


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


@pytest.mark.parametrize(
    ("stored", "options", "collate", "domain", "stride"),
    [
        ({"name": "droid_noquant"}, {}, {}, "droid", 7),
        ({"name": "droid"}, {}, {"natural_hz": 5}, "droid", 3),
        ({"name": "droid"}, {"domain": "bridge_noquant"}, {}, "bridge", 2),
        ({"name": "droid"}, {}, {"stride": 1}, "droid", 1),
        ({"name": "mine", "hz": 1}, {}, {"stride": 3}, "mine", 3),
        ({"name": "mine", "hz": "10"}, {}, {}, "mine", 5),
        ({"name": "mine"}, {}, {}, "mine", 1),
    ],
)
def test_h7_the_stride_and_the_domain(tmp_path, caplog, stored, options, collate, domain, stride):
    batch = samples(counting(tmp_path, [20], **stored), collate=plain(2, **collate), **options)
    assert (batch["domain"][0], frames(batch)[0]) == (domain, [0, stride])
    assert ("not in HMA's frequency table" in caplog.text) == (domain == "mine" and not collate)


def test_h1_actions_never_come_from_the_next_episode(tmp_path):
    batch = samples(counting(tmp_path, [3, 5]), collate=plain(2, 2))
    assert frames(batch) == [[3, 5], [4, 6]]
    assert batch["action_ids"].tolist() == [[[3, 4], [5, 6]], [[4, 5], [6, 7]]]


def test_h2_the_last_windows_are_kept(tmp_path):
    assert frames(samples(counting(tmp_path / "two", [2]), collate=plain(2))) == [[0, 1]]
    for use_actions, starts in ((False, 7), (True, 5)):
        batch = samples(
            counting(tmp_path / "ten", [10]), collate=plain(2, 3, use_actions=use_actions)
        )
        assert frames(batch) == [[start, start + 3] for start in range(starts)]
        assert ("action_ids" in batch) == use_actions


def test_h3_the_cap_counts_episodes_and_is_off_by_default(tmp_path):
    assert (
        len(frames(samples(counting(tmp_path / "a", [5, 5, 5]), collate=plain(2), max_episodes=2)))
        == 8
    )
    large = counting(tmp_path / "b", [1_100_000], np.uint16, (1, 1))
    assert (
        len(MemmapDataModule(large, collate=plain(1), val_fraction=0).train_dataloader().dataset)
        == 1_100_000
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mask_ratio_min": 1.0},
        {"window_size": 1},
        {"window_size": 4, "num_prompt_frames": 4},
        {"natural_hz": 0},
        {"stride": 0},
        {"non_mlm_ratio": 2},
        {"max_corrupt_rate": -1},
    ],
)
def test_h5_h6_settings_that_could_hang_or_fail_later_are_refused(options):
    with pytest.raises(DatasetError, match=list(options)[-1]):
        MaskGitCollator(**options)


def test_h5_a_rate_of_almost_nothing_still_masks_something(tmp_path):
    collate = MaskGitCollator(2, non_mlm_ratio=0, mask_ratio_min=1 - 1e-9)
    assert (
        samples(counting(tmp_path, [3]), collate=collate)["masked_tokens_indicator"][:, 1].sum()
        == 1
    )


def test_h8_the_mask_has_one_dtype(tmp_path):
    for masks in (True, False):
        mask = samples(counting(tmp_path, [12]), collate=MaskGitCollator(apply_mask=masks))[
            "masked_tokens_indicator"
        ]
        assert (mask.dtype, mask.shape, bool(mask.any())) == (torch.bool, (1, 12, 2, 2), masks)


def test_h9_actions_in_only_some_shards_are_an_error(tmp_path):
    roots = [counting(tmp_path / "a", [2], actions=False), counting(tmp_path / "b", [2])]
    with pytest.raises(DatasetError, match="a: 'actions/actions': expected an array, as in other"):
        samples(roots, collate=plain(2))


def test_h11_every_change_of_id_ends_an_episode_and_a_spare_id_is_ignored(tmp_path):
    assert frames(samples(counting(tmp_path, [5], ids=[0, 1, 0, 0, 0, 0]), collate=plain(3))) == [
        [2, 3, 4]
    ]


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float16", (4, 2, 2)), ("float32", (1, 1, 1)), ("int64", (1, 1))]
)
def test_labels_never_share_memory_with_input_ids(tmp_path, dtype, shape):
    batch = next(
        iter(
            MemmapDataModule(
                counting(tmp_path, [2, 2], dtype, shape), collate=plain(2)
            ).predict_dataloader()
        )
    )
    batch["input_ids"].fill_(-1)
    assert frames(batch) == [[0, 1], [2, 3]]


def test_nan_in_a_wide_latent_is_found_when_it_is_read(tmp_path):
    video = np.zeros((5, 4, 32, 32), np.float16)
    video[3, 1, 2, 3] = -np.inf
    with pytest.raises(
        DatasetError, match=r"episode '1', feature 'observation.latent', step 1.*\[1, 2, 3\]"
    ):
        samples(fakes.write_hma(tmp_path, video, [0, 0, 1, 1, 1]), collate=plain(2))


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    return counting(tmp_path_factory.mktemp("hma"), [13, 1, 30, 7])


@given(st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_filter_overlaps_equals_a_greedy_choice(ragged, window, stride, use_actions):
    options = {"window_size": window, "stride": stride, "use_actions": use_actions}
    kept = []
    for candidate in frames(samples(ragged, collate=plain(**options))):
        if not any(set(candidate) & set(other) for other in kept):
            kept.append(candidate)
    assert frames(samples(ragged, collate=plain(filter_overlaps=True, **options))) == kept


def many_batches(root, collate, count=600):
    module = MemmapDataModule(
        root, collate=collate, batch_size=4, batches_per_epoch=count, val_fraction=0
    )
    return list(module.train_dataloader())


def mask_summary(masks):
    """Each frame's rate, each first frame's share, and the deciles of the last frame's rate."""
    rates = masks.float().mean(dim=3)
    firsts = (rates.amax(dim=1) > 0).float().argmax(dim=1)
    return (
        rates.mean(dim=(0, 1)),
        firsts.bincount(minlength=12) / len(masks),
        rates[..., -1].quantile(torch.linspace(0.1, 0.9, 9)),
    )


def latent_masks(root):
    masks = [batch["masked_tokens_indicator"] for batch in many_batches(root, MaskGitCollator())]
    return mask_summary(torch.stack(masks).flatten(3))


def test_masks_follow_the_cosine_schedule(tmp_path):
    rates, firsts, deciles = latent_masks(counting(tmp_path, [20], shape=(1, 16, 16)))
    expected_firsts = torch.tensor([0, 0.8, 0, 0] + [0.025] * 8)
    mean_rate = (1 - math.sin(math.pi / 20)) / (0.9 * math.pi / 2)
    assert rates[0] == 0 and firsts[[0, 2, 3]].sum() == 0
    torch.testing.assert_close(firsts, expected_firsts, atol=0.035, rtol=0)
    torch.testing.assert_close(rates, expected_firsts.cumsum(0) * mean_rate, atol=0.03, rtol=0)
    torch.testing.assert_close(
        deciles, torch.cos((1 - 0.9 * torch.linspace(0.1, 0.9, 9)) * math.pi / 2), atol=0.03, rtol=0
    )


class TestTokens:
    VOCAB = 262144

    def batches(self, root, **options):
        batches = many_batches(
            counting(root, [20], np.uint32, (16, 16)), MaskGitCollator(**options)
        )
        assert all("masked_tokens_indicator" not in batch for batch in batches)
        return (
            torch.stack([batch[key] for batch in batches]).unflatten(2, (12, 256))
            for key in ("input_ids", "labels")
        )

    def test_masks_write_the_vocabularys_size_and_labels_stay_clean(self, tmp_path):
        inputs, labels = self.batches(tmp_path, apply_corruption=False)
        assert inputs.dtype == labels.dtype == torch.int64
        assert (labels == labels[:, :, :1, :1] + torch.arange(12)[:, None]).all()
        assert ((inputs == labels) | (inputs == self.VOCAB)).all()
        rates, firsts, _ = mask_summary(inputs == self.VOCAB)
        assert (rates[0], rates[-1], firsts[1]) == pytest.approx((0, 2 / math.pi, 0.8), abs=0.035)

    def test_each_digit_of_every_frame_is_corrupted_at_one_rate_for_the_batch(self, tmp_path):
        inputs, labels = self.batches(
            tmp_path, apply_mask=False, apply_corruption=True, num_factored_vocabs=2
        )
        low, high = (inputs % 512 != labels).float(), (inputs >= 512).float()
        rates = low.mean(dim=(1, 2, 3))
        assert (rates.min(), rates.mean(), rates.max()) == pytest.approx((0, 0.1, 0.2), abs=0.012)
        assert (high.mean(), low[:, :, 0].mean(), (low * high).mean()) == pytest.approx(
            (0.1, 0.1, 0.04 / 3), rel=0.1
        )
        assert inputs.max() < self.VOCAB

    def test_frames_after_the_prompt_are_corrupted_more_and_more(self, tmp_path):
        inputs, labels = self.batches(
            tmp_path, non_mlm_ratio=1, num_prompt_frames=10, max_corrupt_rate=0
        )
        kept = [
            (inputs == labels)[:, :, f].sum() / (inputs != self.VOCAB)[:, :, f].sum()
            for f in (9, 11)
        ]
        assert kept == pytest.approx([1, 0.6 * (0.95 + 0.95**2) / 2], abs=0.03)

    def test_without_masking_tokens_are_clean(self, tmp_path):
        assert_same(*self.batches(tmp_path, apply_mask=False))

    @pytest.mark.parametrize(
        ("options", "message"),
        [({"image_vocab_size": 16}, "ids under 16"), ({"num_factored_vocabs": 4}, "power of 4")],
    )
    def test_a_vocabulary_that_does_not_fit_is_refused(self, tmp_path, options, message):
        with pytest.raises(DatasetError, match=message):
            self.batches(tmp_path, **options)


class TestParity:
    @pytest.mark.parametrize("filter_overlaps", [False, True])
    @pytest.mark.parametrize(
        ("name", "channels"), [("kuka", 4), ("bridge_noquant", 4), ("robomimic", 18)]
    )
    def test_every_sound_window_equals_the_originals(
        self, originals, tmp_path, name, channels, filter_overlaps
    ):
        hma, ids = originals.load("hma"), fakes.segment_ids([30, 2, 41, 1, 1, 1])
        video = np.random.default_rng(0).normal(size=(len(ids), channels, 3, 5)).astype(np.float16)
        fakes.write_hma(tmp_path, video, ids, video[:, :2, 0, 0], name=name, action_dim=2)
        theirs = hma.RawFeatureDataset(
            tmp_path, 3, use_actions=True, filter_overlaps=filter_overlaps
        )
        starts = theirs.valid_start_inds
        items = [
            theirs[i]
            for i, start in enumerate(starts)
            if ids[start] == ids[start + 3 * theirs.stride - 1]
        ]
        expected = hma.get_maskgit_collator_feature(
            originals.genie_config(T=3, dataloader_apply_mask=False)
        )(items)
        expected["masked_tokens_indicator"] = expected["masked_tokens_indicator"].bool()
        module = MemmapDataModule(
            tmp_path,
            collate=MaskGitCollator(3, apply_mask=False, filter_overlaps=filter_overlaps),
            val_fraction=0,
        )
        assert_same(everything(module.predict_dataloader()), expected)
        np.testing.assert_allclose(module.action_stat, theirs.action_stat, rtol=1e-5)

    def test_masks_have_the_originals_distribution(self, originals, tmp_path):
        hma, root = originals.load("hma"), counting(tmp_path, [20], shape=(1, 16, 16))
        collate, items = (
            hma.get_maskgit_collator_feature(originals.genie_config()),
            [hma.RawFeatureDataset(root, 12)[0]] * 4,
        )
        random.seed(0), torch.manual_seed(0)
        theirs = torch.stack([collate(items)["masked_tokens_indicator"] for _ in range(600)])
        torch.testing.assert_close(
            latent_masks(root), mask_summary(theirs.flatten(3)), atol=0.05, rtol=0
        )
