"""Another package, really installed, adds two formats: a bare reader, and a DataModule."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import python, show_to_children
from warm_starts import warm_python

from robofeed.datamodules import AlohaDataModule, detect, registry

PACKAGE = """
import numpy as np

from robofeed.episodes import Episode, Feature, Reader
from robofeed.storage.files import stamps


class WalkReader(Reader):
    def __init__(self, root, scale: float = 1.0):
        super().__init__(root)
        self.scale = scale

    @classmethod
    def recognizes(cls, root):
        return any(root.glob("*.walk"))

    def list_episodes(self):
        return {path.name: None for path in self.root.glob("*.walk")}

    def describe(self, episode_id):
        path = self.root / episode_id
        return Episode(episode_id, path, len(np.loadtxt(path)), {"u": Feature((2,), "float32")})

    def name_features(self, stored, chosen):
        return {"action": ["u"], "observation.state": ["u"]} | chosen

    def read(self, episode, key, steps, out):
        out[...] = self.scale * np.loadtxt(episode.path)[steps]

    def fingerprint(self, episodes):
        return stamps(episode.path for episode in episodes)
"""
DATAMODULE = """
from robofeed.datamodules import FormatDataModule, NormalizationMixin, TransformMixin
from walks import WalkReader


class WalkDataModule(TransformMixin, NormalizationMixin, FormatDataModule):
    reader_class = WalkReader
"""
ENTRY_POINTS = """
[robofeed.formats]
walk = walks:WalkReader
walk_module = walks_lightning:WalkDataModule
zz_broken = absent_package:Reader
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, info = tmp_path_factory.mktemp("plugin"), "walks-1.0.dist-info"
    files = {"walks.py": PACKAGE, "walks_lightning.py": DATAMODULE, f"{info}/RECORD": ""}
    files[f"{info}/METADATA"] = "Metadata-Version: 2.1\nName: walks\nVersion: 1.0\n"
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{info}/entry_points.txt"] = ENTRY_POINTS
    with zipfile.ZipFile(wheel := folder / "walks-1.0-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    result = python("-m", "pip", "install", "--no-index", "--target", folder / "site", wheel)
    assert result.returncode == 0, result.stderr
    return folder / "site"


@pytest.fixture
def run(site):
    Path("data").mkdir()
    for episode in range(3):
        np.savetxt(f"data/{episode}.walk", [[episode, step] for step in range(4)])
    show_to_children(site)

    def run(*arguments):
        result = (warm_python if arguments[0] == "-m" else python)(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


LIBRARY = """
import pickle, sys
from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed

def last(data):
    return data.predict_dataloader().dataset[11]["action"].tolist()

print(last(Feed(root="data", normalize={})), last(Feed("walk", "data", scale=2, normalize={})))
print("lightning" in sys.modules)

from robofeed.datamodules import create, detect

module = pickle.loads(pickle.dumps(create(detect("data"), root="data", scale=3, normalize={})))
print(last(module), module.hparams["scale"])
module.scale = 4
print(last(module), last(create("walk_module", root="data", normalize={})))
try:
    create("zz_broken", root="data")
except DatasetError as error:
    print("absent_package" in str(error))
"""


def test_the_library_finds_them_and_each_of_their_options_counts(run):
    assert run("-c", LIBRARY).splitlines() == [
        "[[2.0, 3.0]] [[4.0, 6.0]]",
        "False",
        "[[6.0, 9.0]] 3",
        "[[8.0, 12.0]] [[2.0, 3.0]]",
        "True",
    ]


def test_the_command_line_trains_on_them_and_reads_its_own_config(run):
    options = ["--data", "walk", "--data.root", "data", "--data.scale", "2", "--data.batch_size=2"]
    run("-m", "robofeed.cli", "fit", *options, "--trainer.max_steps=1")
    config = Path("lightning_logs/version_0/config.yaml")
    assert yaml.safe_load(config.read_text())["data"]["init_args"]["scale"] == 2
    run("-m", "robofeed.cli", "stats", config, "--data.val_fraction=0", "--out", "stats.json")
    assert yaml.safe_load(Path("stats.json").read_text())["stats"]["action"]["max"] == [4, 6]


def test_an_edit_to_a_readers_code_is_noticed(run):
    code = "from robofeed.pipeline import Feed; from edited import WalkReader; "
    code += "print(Feed(WalkReader, 'data', val_fraction=0).stats['action']['max'])"
    for factor, expected in (("1", "[2. 3.]"), ("10", "[20. 30.]")):
        Path("edited.py").write_text(PACKAGE.replace("self.scale *", f"{factor} *"))
        assert run("-c", code).strip() == expected


def test_a_program_may_add_a_format_to_those_that_are_detected(tmp_path, monkeypatch):
    class MarkedReader(AlohaDataModule.reader_class):
        @classmethod
        def recognizes(cls, root):
            return (root / "marker").exists()

    monkeypatch.setitem(
        registry.FORMATS,
        "marked",
        type("Marked", (AlohaDataModule,), {"reader_class": MarkedReader}),
    )
    (tmp_path / "marker").touch()
    assert detect(tmp_path) == "marked"
