"""What many tests do with loaders and Trainers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

from robofeed.datamodules import create
from robofeed.episodes import ACTION, DatasetError

TESTS = Path(__file__).parent
CAMERA = "observation.images.0"


def everything(loader):
    """All batches of a loader, joined."""
    return joined(list(loader))


def joined(batches):
    first = batches[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(batches)
    if isinstance(first, dict):
        return {key: joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple) and not isinstance(first[0], str):
        parts = map(joined, map(list, zip(*batches, strict=True)))
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return [item for batch in batches for item in batch]


def all_samples(name, root=None, **options):
    """Every sample of a dataset, in order and by default not normalized."""
    options = {"normalize": {}, "val_fraction": 0} | options
    return everything(create(name, root=root, **options).predict_dataloader())


def sound_ones(name, root, message):
    """The numbers of the episodes that `skip_broken` keeps, of a dataset that has this error."""
    with pytest.raises(DatasetError, match=message):
        create(name, root=root).setup("fit")
    module = create(name, root=root, skip_broken=True)
    batch = all_samples(name, root, exclude=list(module.skipped_episodes))
    return sorted({-int(first) for first in batch[ACTION][:, 0, 0]})


def collated(dataset):
    """Every sample of an original loader's dataset."""
    return torch.utils.data.default_collate([dataset[index] for index in range(len(dataset))])


def anchors(batch):
    return list(zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True))


def assert_same(actual, expected):
    """Equal to the bit, in shape and in dtype, at any depth."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def pixels(images):
    """(..., 3, height, width) tensors as uint8 frames."""
    images = (images * 255).round().byte() if images.is_floating_point() else images
    return images.movedim(-3, -1).numpy()


def assert_colours(images, expected):
    """JPEG blurs the white corner, so the far one is compared."""
    found = pixels(images)[:, 0, -1, -1].astype(int)
    np.testing.assert_allclose(found, np.asarray(expected)[:, -1, -1], atol=3)


def trainer(kind=Trainer, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    return kind(**quiet | options)


def open_under(folder):
    """A path for each descriptor. Threads may close some meanwhile, which psutil allows for."""
    return [own.path for own in psutil.Process().open_files() if own.path.startswith(str(folder))]


def show_to_children(folder):
    """Lets the processes that this test starts import from it."""
    earlier = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), *earlier])


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


class Recorder(LightningModule):
    """Keeps every batch that it is given, by stage."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = {"train": [], "val": [], "test": [], "predict": []}

    def training_step(self, batch, batch_idx):
        self.seen["train"].append(batch)
        return (self.weight - 1) ** 2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen["val"].append(batch)

    def test_step(self, batch, batch_idx):
        self.seen["test"].append(batch)

    def predict_step(self, batch, batch_idx):
        self.seen["predict"].append(batch)
        return batch_idx

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def write_labels(path, ids, **columns):
    rows = [["id", *columns], *zip(ids, *columns.values(), strict=True)]
    lines = (",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in rows)
    Path(path).write_text("".join(lines))
    return str(path)


def first_bag(root, **options):
    """The arrays of an MCAP dataset's first episode."""
    module = create("mcap", root=root, **options)
    return module.episode(module.episodes[0])
