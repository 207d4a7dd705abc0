"""A user's own collator, transform or reader, and the slips that those may have."""

import fakes
import pytest

from robofeed.collate import Collator, Window
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.pipeline import Feed, MixedFeed
from robofeed.transforms import FeatureTransform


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
