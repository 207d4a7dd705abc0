"""What the tests of the Runner share."""

import torch

from robofeed import collate as c
from robofeed import transforms as t
from robofeed.datamodules import create
from robofeed.episodes import STATE
from robofeed.transforms import Processor, Runner

LENGTH = 12
CAMERAS = [f"observation.images.{name}" for name in "01"]
RELATIVE = t.RelativeActions(state_columns=[0, 1])


def from_file(data, *dataset):
    data.processor(*dataset).save("processor.json")
    return Processor.load("processor.json")


def observations(data, episode="0"):
    arrays = data.episode(episode)
    own = {name: arrays[name] for name in (STATE, "task", *CAMERAS) if name in arrays}
    return [{name: steps[step] for name, steps in own.items()} for step in range(arrays.length)]


def counting_runner(root, collate=None, **options):
    """Row k of the chunk from step s is 100 s + k beyond that step's state."""
    collate = collate or c.WindowCollator(2, 3)
    data = create(
        "lerobot", root=root, collate=collate, transforms=[RELATIVE], normalize={}, cameras=[]
    )
    seen = []

    def policy(batch):
        seen.append(batch)
        return (100 * batch[STATE][:, -1:, 1:2] + torch.arange(3)[:, None]).expand(1, 3, 2)

    return Runner(from_file(data), policy, **options), seen
