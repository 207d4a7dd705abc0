"""A user's own collator, transform or reader, and the slips that those may have."""

import fakes
import numpy as np
import pytest
import torch
from helpers import everything

from robofeed.collate import Collator, Window, WindowCollator
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats.aloha import AlohaReader
from robofeed.pipeline import Feed, MixedFeed
from robofeed.transforms import FeatureTransform, Runner


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("data"), fakes.episodes([3, 4], cameras=0))


class Listed(Collator):
    def windows(self, data):
        return {"state": Window(STATE), "action": Window(ACTION)}

    def layout(self, samples):
        return [samples["state"], samples["action"]]


def test_a_mixture_refuses_a_layout_that_it_cannot_join(root):
    feeds = {name: Feed(root=root, collate=Listed()) for name in "ab"}
    with pytest.raises(DatasetError, match="batch: .*found a list.*a tuple or a dict"):
        MixedFeed(feeds).train_dataloader()


class Root(FeatureTransform):
    changes = ACTION

    def forward(self, values, current):
        return values.sqrt()


def test_a_transform_that_gives_nan_does_not_spoil_the_statistics(root):
    message = "'action' of episode 'episode_1.hdf5', step 0: .*NaN or infinity after .*Root"
    with pytest.raises(DatasetError, match=message):
        Feed(root=root, transforms=[Root()], val_fraction=0).train_dataloader()


class Ahead(Collator):
    def windows(self, data):
        return {"state": Window(STATE, [0, 1, 2], fill=-7, reaches_final=True)}

    def layout(self, samples):
        return samples["state"][..., 0], samples.is_pad("state")


def test_the_final_observation_is_no_padding(tmp_path):
    np.savez(tmp_path / "0.npz", state=np.arange(3.0)[:, None], action=np.zeros((2, 1)))
    states, is_pad = everything(Feed("arrays", tmp_path, collate=Ahead()).predict_dataloader())
    assert states.tolist() == [[0, 1, 2], [1, 2, -7]]
    assert is_pad.tolist() == [[False] * 3, [False, False, True]]


class Shadowing(Listed):
    def derive(self, data):
        return {ACTION: np.ones((data.lengths.sum(), 2), np.float32)}


def test_a_derived_feature_with_the_stored_ones_statistics_is_pointed_out(root):
    with pytest.warns(UserWarning, match="derives 'action', which is normalized as the stored"):
        Feed(root=root, collate=Shadowing(), normalize={ACTION: "mean_std"}).train_dataloader()


class Slipping(AlohaReader):
    def list_episodes(self):
        return dict.fromkeys(super().list_episodes(), "validation")

    def read(self, episode, key, steps, out):
        return np.full(out.shape, 12345.0)


def test_a_readers_unknown_split_and_unfilled_array_are_named(root, caplog):
    feed = Feed(Slipping, root)
    with pytest.raises(DatasetError, match="Slipping.read: out: expected it to be filled"):
        feed.episode("episode_0.hdf5")[ACTION]
    assert "the splits 'validation' are none of" in caplog.text


class WithHistory(Collator):
    def __init__(self, fill):
        self.fill = fill

    def windows(self, data):
        return {
            "state": Window(STATE, [-1, 0], fill=self.fill),
            "own": Window("own"),
            "action": Window(ACTION),
        }

    def derive(self, data):
        return {"own": np.ones((data.lengths.sum(), 5), np.float32)}

    def layout(self, samples):
        return samples["state"], samples["own"], samples["action"]


def test_a_runner_knows_a_derived_features_shape_and_refuses_a_filled_history(root):
    seen = []
    runner = Runner(
        Feed(root=root, collate=WithHistory(None)).processor(),
        lambda batch: seen.append(batch) or torch.zeros(1, 1, 2),
    )
    runner.step({STATE: np.zeros(3)})
    assert seen[0][1].shape == (1, 1, 5)
    with pytest.raises(DatasetError, match="window 'state': .*found one with a `fill`"):
        Runner(Feed(root=root, collate=WithHistory(0)).processor(), print)


def test_a_subclass_keeps_an_fps_of_its_own(root):
    class Timed(WindowCollator):
        def __init__(self):
            super().__init__(action_steps=2)
            self.fps = 10

    batch = everything(Feed(root=root, collate=Timed(), normalize={}).predict_dataloader())
    assert batch[ACTION][0, :, 1].tolist() == [0.5, 1.5]


def test_a_subclass_that_only_reads_fps_is_resampled_by_it(tmp_path):
    class Timed(WindowCollator):
        def layout(self, samples):
            return super().layout(samples) | {"seconds": [1 / self.fps]}

    (collate := Timed(action_steps=2)).fps = 15
    root = fakes.write_lerobot(tmp_path, fakes.episodes([4], cameras=0))
    batch = everything(Feed(root=root, collate=collate, normalize={}).predict_dataloader())
    assert batch[ACTION][0, :, 1].tolist() == [0.5, 2.5]
