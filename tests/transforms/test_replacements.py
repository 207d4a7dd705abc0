"""Steps that an identity alone does not tell apart."""

import os
import sys
import threading
from pathlib import Path

import fakes
import pytest

from robofeed.datamodules import create
from robofeed.episodes import ACTION, DatasetError
from robofeed.storage.identity import identity
from robofeed.transforms import FeatureTransform, Processor


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"))


def first(data):
    return next(iter(data.predict_dataloader()))


@pytest.mark.parametrize(
    "expression",
    ["scaled(config)", "getattr(config, 'SCALE')", "os.environ['SCALE']", "scaled.factor"],
)
def test_a_setting_counts_however_a_function_reaches_it(expression):
    def identity_with(scale):
        (config := type(os)("my_config")).SCALE = scale * ("config" in expression)
        os.environ["SCALE"] = str(scale)
        scope = {"__name__": "my_steps", "config": config, "os": os}
        exec(f"def scaled(config): return config.SCALE\ndef step(): return {expression}", scope)
        scope["scaled"].factor = scale * ("factor" in expression)
        return identity(scope["step"])

    assert None is not identity_with(1) == identity_with(1) != identity_with(2)


def test_a_function_that_may_use_anything_has_no_identity():
    assert identity(lambda: globals()["SCALE"]) is None


class Locked(FeatureTransform):
    changes = ACTION

    def __init__(self, by):
        self.by, self.lock = by, threading.Lock()

    def forward(self, values, current):
        return values * self.by


def test_a_step_without_an_identity_goes_by_its_description_with_a_warning(root):
    create("aloha", root=root, transforms=[Locked(1)]).processor().save("processor.json")
    for other in (Locked(100), lambda images: images):
        with pytest.raises(DatasetError, match="Pass what training ran"):
            Processor.load("processor.json", transforms=[other])
    with pytest.warns(UserWarning, match="Cannot tell whether Locked"):
        Processor.load("processor.json", transforms=[Locked(1)])


def brighten(images):
    return images * 2


def test_so_does_a_function_from_another_python(root):
    create("aloha", root=root, transforms=[brighten]).processor().save(
        path := Path("processor.json")
    )
    path.write_text(path.read_text().replace(sys.implementation.cache_tag, "cpython-39"))
    with pytest.raises(DatasetError, match="expected <function brighten"):
        Processor.load(path, transforms=[first])
    with pytest.warns(UserWarning, match="Cannot tell whether <function brighten"):
        Processor.load(path, transforms=[brighten])
