"""A checkpoint gives its statistics or an error, never a quiet refit."""

import argparse
import collections
import warnings
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from helpers import Recorder, trainer

from robofeed.datamodules import AlohaDataModule, create
from robofeed.episodes import ACTION, DatasetError
from robofeed.transforms import Processor

pytestmark = pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")


class WithObjects(Recorder):
    def __init__(self, settings=None):
        super().__init__()
        self.save_hyperparameters()


@pytest.fixture
def trained(tmp_path):
    return AlohaDataModule(fakes.write_aloha(tmp_path / "a", fakes.episodes([4, 4], cameras=0)))


@pytest.fixture
def other(tmp_path):
    return create(
        "zarr", root=fakes.write_zarr(tmp_path / "z", fakes.episodes([30, 30], cameras=0))
    )


def save(module, path, model=None):
    run = trainer(max_steps=1)
    run.fit(model or Recorder(), module)
    run.save_checkpoint(path)
    return path


def mean_of(module):
    return module.stats[ACTION]["mean"][1]


@pytest.mark.parametrize("path", ["run [1].ckpt", "memory://bucket/run.ckpt"])
def test_a_url_and_objects_among_the_hyperparameters_still_give_the_statistics(
    trained, other, path
):
    objects = [Path("out"), np.arange(3), {1}, argparse.Namespace(a=1), collections.deque([1])]
    save(trained, path, WithObjects([*objects, collections.defaultdict(list, a=[1])]))
    trainer().validate(Recorder(), other, ckpt_path=path, verbose=False, weights_only=False)
    assert mean_of(other) == 2
    assert Processor.from_checkpoint(path).action(torch.zeros(2))[1] == 2


def test_no_code_of_a_checkpoint_runs(trained, other):
    torch.save({"data": trained.state_dict(), "settings": fakes.MakesAFolder()}, "run.ckpt")
    other.adopt_checkpoint("run.ckpt")
    assert mean_of(other) == 2 and not Path("made").exists()


def test_the_old_file_format_and_a_sharded_folder_open(trained, other):
    Path("sharded").mkdir()
    torch.save({"data": trained.state_dict()}, "sharded/meta.pt")
    torch.save(trained.state_dict(), "old.ckpt", _use_new_zipfile_serialization=False)
    for path in ("sharded", "old.ckpt"):
        (module := create("zarr", root=other.root)).adopt_checkpoint(path)
        assert mean_of(module) == 2


@pytest.mark.parametrize(
    "path", ["absent.ckpt", "cut.ckpt", "empty.ckpt", "memory://absent", "x://y"]
)
def test_a_checkpoint_that_is_absent_or_cut_raises(trained, path):
    Path("cut.ckpt").write_bytes(Path(save(trained, "run.ckpt")).read_bytes()[:900])
    Path("empty.ckpt").touch()
    for read in (trained.adopt_checkpoint, Processor.from_checkpoint):
        with pytest.raises(DatasetError, match=path):
            read(path)


def test_a_checkpoint_of_another_project_is_pointed_out(other):
    torch.save({"state_dict": {}}, "foreign.ckpt")
    with pytest.warns(UserWarning, match="holds no robofeed state"):
        other.adopt_checkpoint("foreign.ckpt")
    assert mean_of(other) == 15


def test_each_runs_checkpoint_replaces_the_last_ones_even_at_the_same_path(
    trained, other, tmp_path
):
    longer = AlohaDataModule(fakes.write_aloha(tmp_path / "b", fakes.episodes([8, 8], cameras=0)))
    for module, mean in [(trained, 2), (longer, 4)]:
        trainer().validate(Recorder(), other, ckpt_path=save(module, "last.ckpt"), verbose=False)
        assert mean_of(other) == mean


@pytest.mark.parametrize("stage", ["validate", "predict"])
def test_a_bare_loader_with_other_statistics_is_pointed_out(trained, other, stage):
    def evaluate(module):
        loader = module.predict_dataloader()
        getattr(trainer(), stage)(model := Recorder(), loader, ckpt_path="run.ckpt")
        return len(model.seen["val"] + model.seen["predict"])

    save(trained, "run.ckpt")
    with pytest.warns(UserWarning, match="normalizes otherwise than .*run.ckpt"):
        evaluate(other)
    warnings.filterwarnings("error", ".*normalizes otherwise")
    assert evaluate(trained) == 1
    fixed = type("Fixed", (type(other),), {"normalizer": trained.normalizer})
    assert evaluate(fixed(other.root)) == 2
    other.adopt_checkpoint("run.ckpt")
    assert evaluate(other) == 2
