"""MaskGitCollator's windows, options and layout."""

import fakes
import numpy as np
import pytest
import torch
from helpers import assert_same, everything
from hma_helpers import counting, frames, plain, samples
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import MaskGitCollator
from robofeed.datamodules import MemmapDataModule
from robofeed.episodes import DatasetError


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
