import functools
import os
import re
import sys
import threading
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
import torchvision
from helpers import TESTS, all_samples, assert_same, python, show_to_children
from torch import nn

from robofeed.datamodules import AlohaDataModule
from robofeed.episodes import ACTION, LATENT, STATE, DatasetError
from robofeed.storage.identity import differ, identity
from robofeed.transforms import FeatureTransform

SOURCE = """
import dataclasses, enum, functools, re
import torch

LIMIT = 1
TABLE = {"gain": 2}

class Kind(enum.Enum):
    ONE = 3

@dataclasses.dataclass(slots=True)
class Settings:
    bias: float = 4

@functools.cache
def helper(x, *, extra=5):
    return x * 6

class Base(torch.nn.Module):
    power = 7

    @staticmethod
    def inner(x):
        return [v + 8 for v in x]

class Encoder(Base):
    def __init__(self, factor=9):
        super().__init__()
        self.renamed, self.settings, self.pattern = factor, Settings(), re.compile("10")
        self.register_buffer("hidden", torch.tensor(11), persistent=False)
        self.register_forward_hook(lambda *_: 12)
        self.me, self.bound = [self], functools.partial(helper, extra=13)

    @property
    def shift(self):
        return 14

    @functools.cached_property
    def memo(self):
        return 15

    @torch.no_grad()
    def forward(self, x):
        return helper(x.clamp(max=LIMIT)) * TABLE["gain"] * Kind.ONE.value - 16

made = Encoder()
"""


def identity_of(source):
    exec(source, namespace := {})
    return identity(namespace["made"])


def test_every_number_in_the_code_the_globals_and_the_attributes_counts():
    edits = [SOURCE[: m.end()] + "0" + SOURCE[m.end() :] for m in re.finditer(r"\d+", SOURCE)]
    found = [identity_of(source) for source in (SOURCE, *edits, SOURCE.replace("- 16", "+ 16"))]
    assert len(edits) == 16 and len({each.digest for each in found}) == 18


def test_comments_names_of_variables_and_the_mode_do_not():
    edited = SOURCE.replace("v + 8 for v", "w + 8 for w").replace("Encoder()", "Encoder().eval()")
    edited = edited.replace("        return 14", '        """Why."""\n        return 14  # so')
    assert identity_of("\n\n" + edited) == identity_of(SOURCE) is not None


def test_another_process_finds_the_same():
    code = "from test_identity import *; print(identity_of(SOURCE).digest)"
    show_to_children(TESTS)
    result = python("-c", code, cwd=Path(__file__).parent)
    assert result.stdout.strip() == identity_of(SOURCE).digest, result.stderr


@pytest.mark.parametrize(
    "source",
    [
        "__gain = 1\nmade = lambda x: x * __gain",
        "class Gain:\n  @staticmethod\n  def __call__(x): return x * 1\nmade = Gain()",
        "import collections\nGain = collections.namedtuple('Gain', 'by', defaults=[1])\nmade = Gain",
        "def f(a1, a3): return a1 - a3\nmade = lambda x: f(a1=x, a3=0)",
    ],
)
def test_unusual_code_counts_too(source):
    edited = (
        source.replace("1", "2")
        if "a1" not in source
        else source.replace("a1, a3): return a1 - a3", "a3, a1): return a3 - a1")
    )
    assert differ(identity_of(source), identity_of(edited))


@pytest.mark.parametrize(
    "made",
    ["lambda: os.environ['GAIN']", "lambda: os.getenv(NAME)", "lambda n=NAME: os.environ[n]"],
)
def test_an_environment_variable_counts_wherever_its_name_stands(monkeypatch, made):
    source, found = f"import os\nNAME = 'GAIN'\nmade = {made}", []
    for name in ("GAIN", "ANOTHER", "GAIN"):
        monkeypatch.setenv(name, str(len(found)))
        found.append(identity_of(source))
    assert found[0] == found[1] != found[2]


def test_modules_are_followed_to_any_depth_and_round_a_circle():
    source = """
import types
lab = inner = types.ModuleType("lab")
for _ in range(5):
    inner.part = inner = types.ModuleType("part")
inner.part, inner.GAIN = lab, 1
made = lambda: lab.part.part.part.part.part.GAIN
"""
    assert differ(identity_of(source), identity_of(source.replace("lab, 1", "lab, 2")))


def test_a_users_module_is_followed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lab_tools.py").write_text("GAIN = 1\ndef scale(x): return x * GAIN")
    first = identity_of(source := "import lab_tools\nmade = lambda x: lab_tools.scale(x)")
    sys.modules["lab_tools"].GAIN = 2
    assert differ(first, identity_of(source))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_library_models_count_by_their_weights_and_the_librarys_release():
    def resnet(seed):
        torch.manual_seed(seed)
        return identity(torchvision.models.resnet18())

    first = resnet(0)
    assert (differ(first, resnet(0)), differ(first, resnet(1))) == (False, True)
    assert first.libraries["torchvision.models.resnet"].startswith(torchvision.__version__)
    assert differ(first, [first.digest, first.libraries | {"python": "other"}]) is None
    assert differ(*(identity(torch.jit.script(nn.Linear(2, 2))) for _ in range(2)))


class Scale(nn.Module):
    def __init__(self, factor, extra=None):
        super().__init__()
        self.gain, self.extra = factor, extra

    def forward(self, states):
        return states * (self.gain() if callable(self.gain) else self.gain)


class ScaleActions(FeatureTransform):
    changes = ACTION

    def __init__(self, factor):
        self.scale = Scale(factor)

    def forward(self, values, current):
        return self.scale(values)

    def inverse(self, values, current):
        return values / self.scale(1)


def opaque(factor):
    """Gives the factor from where nothing can see it."""
    (local := threading.local()).factor = factor
    return functools.partial(getattr, local, "factor")


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "data", fakes.episodes([3, 4], cameras=0))


@pytest.mark.parametrize("setting", [int, opaque])
def test_embeddings_and_statistics_follow_any_setting(root, setting):
    states, std = all_samples("aloha", root)[STATE], AlohaDataModule(root).stats[ACTION]["std"]
    assert (identity(setting(1)) is None) == (setting is opaque)
    for factor in (2, 8):
        options = {"encoder": Scale(setting(factor)), "prefetch_factor": 0}
        assert_same(all_samples("aloha", root, **options)[LATENT], factor * states)
        module = AlohaDataModule(root, transforms=[ScaleActions(setting(factor))])
        np.testing.assert_allclose(module.stats[ACTION]["std"], factor * std)


def test_what_cannot_be_identified_leaves_nothing_in_the_cache(root, tmp_path):
    code = f"""
import threading, torch
from helpers import all_samples
encoder = torch.nn.Identity()
encoder.lock = threading.Lock()
print(all_samples("aloha", {str(root)!r}, encoder=encoder)["observation.latent"][-1, 0].tolist())
"""
    all_samples("aloha", root)
    before = set(Path(os.environ["ROBOFEED_CACHE"]).rglob("*"))
    result = python("-c", code, cwd=TESTS)
    assert result.stdout.strip() == "[1.0, 3.0, 103.0]" and "this run only" in result.stderr
    assert set(Path(os.environ["ROBOFEED_CACHE"]).rglob("*")) == before


def test_an_encoder_that_changes_before_it_runs_does_not_spoil_the_cache(root):
    module = AlohaDataModule(root, encoder=(encoder := nn.Linear(3, 2)))
    assert module.features[LATENT].shape == (2,)
    nn.init.zeros_(encoder.weight)
    with pytest.raises(DatasetError, match="encoder: .*has changed"):
        module.prepare_data()
