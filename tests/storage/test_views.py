import itertools

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, LATENT, DatasetError
from robofeed.transforms import TrimIdle

VIEWS = [
    {"transforms": [TrimIdle()]},
    {"cache_frames": True, "image_size": (6, 8)},
    {"encoder": torch.nn.Flatten()},
]
STACKS = [part for count in (1, 2, 3) for part in itertools.combinations(VIEWS, count)]


@pytest.fixture
def root(tmp_path):
    data = fakes.episodes([7, 6])
    for episode in data:
        episode.states[:3] = episode.states[2]
    return fakes.write_aloha(tmp_path, data)


@pytest.mark.parametrize("stack", STACKS, ids=lambda stack: "+".join(map(min, stack)))
def test_every_way_to_read_a_view_gives_the_same_steps(root, stack):
    options = {name: value for view in stack for name, value in view.items()}
    data, first = AlohaDataModule(root, **options).data, 2 * ("transforms" in options)
    assert data.read(ACTION, 1).tolist() == fakes.action(1, np.arange(first, 6)).tolist()
    episode, steps = np.array([1]), np.arange(6 - first)
    for name in data.features:
        gathered = data.gather(name, episode, steps[None])
        data.column(name).gather(episode, steps[None], from_column := np.empty_like(gathered))
        ((*_, from_blocks),) = data.blocks(name, episode)
        for found in (data.read(name, 1), data.read(name, 1, steps), from_column[0], from_blocks):
            assert np.array_equal(found, gathered[0]), name


def test_a_hidden_camera_cannot_be_reached(root):
    data, one = AlohaDataModule(root, encoder=torch.nn.Flatten()).data, np.zeros(1, int)
    assert LATENT in data.features
    for reach in (data.column, lambda n: data.read(n, 0), lambda n: data.gather(n, one, one[None])):
        with pytest.raises(DatasetError, match=f"needs the feature '{CAMERA}'"):
            reach(CAMERA)
