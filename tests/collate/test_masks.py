"""The distributions of MaskGIT's masks and token corruption."""

import math
import random

import numpy as np
import pytest
import torch
from helpers import assert_same
from hma_helpers import counting

from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MemmapDataModule
from robofeed.episodes import DatasetError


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
