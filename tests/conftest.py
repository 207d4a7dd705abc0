import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import fakes
import pytest
import stores
import torch
from helpers import TESTS, show_to_children
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
pytest.register_assert_rewrite(
    "contract", "choosing_contract", "export_contract", "remote_contract", "transitions"
)


@pytest.fixture(autouse=True, scope="session")
def libraries_frozen():
    """A full collection would go through all their objects, which takes half a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """pytest lists all of its numbered folders to make another, so the many go into this one."""
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(autouse=True)
def isolated(scratch, monkeypatch):
    """Each test has its own cache and working folder, and leaves the environment as it was."""
    environment = dict(os.environ)
    os.environ["ROBOFEED_CACHE"] = tempfile.mkdtemp(prefix="cache", dir=scratch)
    os.environ["OMP_NUM_THREADS"] = "1"
    show_to_children(TESTS / "children")
    monkeypatch.chdir(tempfile.mkdtemp(prefix="cwd", dir=scratch))
    torch.set_num_threads(1)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="session")
def reference():
    if "ROBOFEED_REFERENCE" not in os.environ:
        pytest.skip("ROBOFEED_REFERENCE does not name the folder of original loaders and samples")
    return Path(__file__).parents[1] / os.environ["ROBOFEED_REFERENCE"]


@pytest.fixture(scope="session")
def originals(reference):
    """The module whose `load(name)` imports an original loader."""
    sys.path.append(str(reference / "originals"))
    import load

    return load


@pytest.fixture(scope="session")
def pusht(reference):
    return reference / "samples/zarr-pusht-cchi/pusht_cchi_v7_replay.zarr"


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """What the docs and the shipped configs expect under `data/`."""
    fakes.write_examples(folder := tmp_path_factory.mktemp("examples"))
    return folder


@pytest.fixture(scope="session")
def moto_port():
    with stores.moto() as port:
        yield port


@pytest.fixture
def s3(moto_port):
    stores.reach_nothing_else()
    with stores.S3(moto_port) as bucket:
        yield bucket


@pytest.fixture
def empty_fetched():
    return lambda: shutil.rmtree(Path(os.environ["ROBOFEED_CACHE"], "v1/fetched"))


@pytest.fixture
def limit():
    """Lowers one of this process's limits for the rest of the test."""
    resource, before = pytest.importorskip("resource"), {}

    def lower(kind, value):
        before[kind] = resource.getrlimit(kind)
        resource.setrlimit(kind, (value, before[kind][1]))

    yield lower
    for kind, values in before.items():
        resource.setrlimit(kind, values)
