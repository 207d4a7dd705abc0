"""Entries of `normalize` with options."""

import numpy as np
import pytest
import torch
from device_roads import assert_close, on_each_device
from foreign_files import FILES, HIGH, VALUES, actions, module, write, write_arm
from helpers import assert_same

from robofeed.collate import WindowCollator
from robofeed.datamodules import MixtureDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import Normalizer, RelativeActions


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm"))


def test_skip_leaves_columns_raw_and_clip_holds_the_others(root):
    data = module(root, normalize={ACTION: {"mode": "quantile", "skip": [-1], "clip": True}})
    plain, batch = actions(module(root, normalize={ACTION: "quantile"})), actions(data)
    assert plain.abs().max() > 1
    assert_same(batch[..., :3], plain[..., :3].clamp(-1, 1))
    assert batch[:, 0, 3].tolist() == VALUES[:, 3].tolist()
    data.normalizer.save("normalizer.json")
    loaded = Normalizer.load("normalizer.json")
    assert_same(loaded.normalize(ACTION, VALUES), batch[:, 0])
    assert loaded.unnormalize(ACTION, torch.tensor([1.0, 0, 0, 7]))[
        [0, 3]
    ].tolist() == pytest.approx([HIGH[0], 7])


@pytest.mark.parametrize("is_mixed", [False, True])
def test_per_step_fits_each_step_of_a_chunk_apart(root, is_mixed):
    options = {
        "collate": WindowCollator(1, 3),
        "transforms": [RelativeActions()],
        "val_fraction": 0,
    }
    options["normalize"] = {ACTION: {"mode": "mean_std", "per_step": True}}
    data = module(root, **options)
    if is_mixed:
        parts = {name: module(root, include=name) for name in "01"}
        data = MixtureDataModule(parts, stats_from="pooled", **options)
    for step in range(3):
        moves = np.concatenate(
            [own[step:] - own[: len(own) - step] for own in np.split(VALUES, [20])]
        )
        np.testing.assert_allclose(
            data.stats[ACTION]["std"][step], moves.std(0, float, ddof=1), rtol=1e-6
        )
    processor = data.processor(*["0"] * is_mixed)
    np.testing.assert_allclose(
        processor.action(actions(data)[2], {STATE: VALUES[2]}), VALUES[2:5], atol=1e-5
    )
    with pytest.raises(DatasetError, match="ends in .3, 4."):
        processor.action(actions(data)[2, :2], {STATE: VALUES[2]})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"mode": "quantile", "skips": [1]}, "Did you mean 'skip'"),
        ({"skip": [4]}, "columns under 4"),
        ({"skip": ["grip"]}, "column numbers"),
        ({"skip": [False, True]}, "column numbers"),
        ({"mode": "mean_std", "clip": True}, "to clip"),
        ({"mode": "min_max", "clip": "no"}, "true or false"),
        ({"per_step": True}, "reaches step 20"),
    ],
)
def test_a_wrong_entry_is_named(root, entry, message):
    with pytest.raises(DatasetError, match=message):
        actions(module(root, normalize={ACTION: entry}, collate=WindowCollator(1, 21)))


def test_per_step_statistics_of_other_steps_are_pointed_out(root):
    normalize = {ACTION: {"mode": "mean_std", "per_step": True}}
    module(root, collate=WindowCollator(action_steps=2), normalize=normalize).save_stats("a.json")
    other = WindowCollator(action_steps=2, stride=2)
    with pytest.warns(UserWarning, match="fitted on the steps 0, 1, and is read at 0, 2"):
        module(root, collate=other, normalize=normalize, stats_file="a.json").setup("fit")


@on_each_device
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("owner", [None, *FILES])
def test_entries_formulas_and_another_rate_hold_on_the_device_road(root, owner, resident, device):
    entry = {"mode": "quantile", "skip": [-1], "clip": True, "per_step": not owner}
    options = {"collate": WindowCollator(2, 3, fps=5), "normalize": {ACTION: entry}}
    options["stats_file"] = owner and write("stats.json", FILES[owner])
    plain, there = (
        module(root, **options),
        module(root, device=device, resident=resident, **options),
    )
    assert_close(list(there.train_dataloader()), list(plain.train_dataloader()), device)
