"""Every option takes effect or raises, however it is given."""

import dataclasses
import inspect
import warnings

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, Recorder, assert_same, everything, trainer
from omegaconf import OmegaConf

from robofeed.collate import SliceCollator, WindowCollator
from robofeed.datamodules import AlohaDataModule, MixtureDataModule, create
from robofeed.datamodules.registry import DATAMODULES
from robofeed.episodes import ACTION, LATENT, STATE, DatasetError
from robofeed.formats.aloha import AlohaReader
from robofeed.formats.source import options_of
from robofeed.pipeline.options import MixOptions, Options
from robofeed.storage import Cache
from robofeed.transforms import FeatureTransform, Normalizer, RelativeActions, Reorient

LATE = {
    "batch_size": 5,
    "val_batch_size": 3,
    "batches_per_epoch": 1,
    "seed": 1,
    "collate": WindowCollator(action_steps=2),
    "cameras": ["1"],
    "keys": {STATE: ["action"]},
    "val_fraction": 0.5,
    "test_fraction": 0.5,
    "split_seed": 1,
    "include": "episode_1*",
    "exclude": ["episode_1*"],
    "max_episodes": 5,
    "normalize": {ACTION: "min_max"},
    "image_size": (6, 8),
    "image_dtype": "uint8",
    "transforms": [RelativeActions()],
    "augment": [Reorient("rotate_180")],
    "encoder": torch.nn.Flatten(),
    "base_action": "always",
    "channel_order": "bgr",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fakes.write_aloha(tmp_path_factory.mktemp("aloha"), language_raw=[b"push"])


def batches(module):
    return [list(module.train_dataloader()), list(module.val_dataloader())]


def used(module):
    """Has worked everything out, and is still at the start of its stream."""
    module.setup("fit")
    list(module.val_dataloader()), module.train_dataloader(), module.state_dict()
    return module


def assert_takes_effect(module, given, default):
    assert_same(found := batches(module), batches(given))
    with pytest.raises(AssertionError):
        assert_same(found, batches(default))


@pytest.mark.parametrize("option", LATE)
def test_an_option_that_is_set_after_first_use_counts(root, option):
    setattr(module := used(AlohaDataModule(root)), option, LATE[option])
    given = AlohaDataModule(root, **{option: LATE[option]})
    assert_takes_effect(module, given, AlohaDataModule(root))


def test_so_do_the_paths(root, tmp_path):
    other = fakes.write_aloha(tmp_path / "other", fakes.episodes([20, 20]))
    AlohaDataModule(other).save_stats("stats.json")
    for option, value in {"root": other, "stats_dir": other, "stats_file": "stats.json"}.items():
        setattr(module := used(AlohaDataModule(root)), option, value)
        given = AlohaDataModule(**{"root": root, option: value})
        assert_takes_effect(module, given, AlohaDataModule(root))
    module.cache_dir = tmp_path / "cache"
    module.prepare_data()
    assert list(module.cache_dir.rglob("*.bin"))


def mixture(root, **options):
    return MixtureDataModule({name: AlohaDataModule(root) for name in "ab"}, **options)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *((o, v) for o, v in LATE.items() if o in inspect.signature(MixtureDataModule).parameters),
        *{
            "seed": 1,
            "weights": {"a": 1, "b": 5},
            "train_only": ["a"],
            "mix_batches": False,
        }.items(),
    ],
)
def test_a_mixtures_option_counts_too_and_can_be_taken_back(root, option, value):
    before = getattr(module := used(mixture(root)), option)
    setattr(module, option, value)
    assert_same(batches(used(module))[1], batches(mixture(root, **{option: value}))[1])
    setattr(module, option, before)
    assert_same(list(module.val_dataloader()), list(mixture(root).val_dataloader()))
    setattr(late := used(mixture(root)), option, value)
    assert_takes_effect(late, mixture(root, **{option: value}), mixture(root))


def test_a_mixtures_datasets_can_be_edited_and_added_to(root):
    module = used(mixture(root))
    module.datasets["b"].max_episodes = 2
    module.datasets["c"] = AlohaDataModule(root, max_episodes=3)
    owners = everything(module.predict_dataloader())["dataset_index"]
    assert owners.bincount().tolist() == [78, 14, 15]


def test_edits_in_place_count_but_the_callers_own_lists_are_left_behind(root):
    cameras, keys, steps = ["0"], {STATE: ["qpos"]}, [RelativeActions([0])]
    module = used(AlohaDataModule(root, cameras=cameras, keys=keys, transforms=steps))
    same = AlohaDataModule(root, cameras=["0"], transforms=[RelativeActions([0])])
    cameras.append("1"), keys[STATE].append("action"), steps.clear()
    assert_same(list(module.val_dataloader()), list(same.val_dataloader()))
    module.cameras.append("1")
    module.collate.action_steps, module.transforms[0].absolute = 3, [1]
    edited = {"collate": WindowCollator(action_steps=3), "transforms": [RelativeActions([1])]}
    assert_same(batches(module), batches(AlohaDataModule(root, **edited)))


def test_an_encoder_that_is_set_again_gives_its_new_weights(root):
    module = used(AlohaDataModule(root, cameras=[], encoder=(encoder := torch.nn.Linear(3, 1))))
    encoder.load_state_dict({"weight": torch.zeros(1, 3), "bias": torch.ones(1)})
    module.encoder = encoder
    assert everything(module.val_dataloader())[LATENT].unique().tolist() == [1]


@pytest.mark.filterwarnings("ignore:You have overridden `on_after_batch_transfer`")
def test_images_on_device_can_be_set_late(root):
    module = used(AlohaDataModule(root))
    module.images_on_device = True
    trainer().predict(model := Recorder(), module)
    assert_same(model.seen["predict"], list(AlohaDataModule(root).predict_dataloader()))


@pytest.mark.parametrize(
    ("option", "value"),
    [("batch_size", 0), ("collate", WindowCollator), ("base_action", "often"), ("val_fraction", 2)],
)
def test_a_bad_value_that_is_set_late_raises(root, option, value):
    module = used(AlohaDataModule(root))
    with pytest.raises(DatasetError, match=option):
        setattr(module, option, value)
        module.val_dataloader()


class Same(FeatureTransform):
    def __init__(self, changes, needs=()):
        self.changes, self.needs = changes, needs

    def forward(self, values, current):
        return values


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transforms": [Reorient("rotate_180", ["wrist"])]}, "cameras: expected one of"),
        ({"augment": [Reorient("rotate_180", ["wrist"])]}, "cameras: expected one of"),
        ({"transforms": [Same("actions")]}, "Did you mean 'action'"),
        ({"transforms": [Same(ACTION, ["state"])]}, "needs the feature 'state'"),
        ({"transforms": [Same("task")]}, "to read 'task'.*drop the transform"),
        ({"transforms": [Same(STATE)], "collate": SliceCollator()}, "to read 'observation.state'"),
        ({"keys": {"observation.states": "action"}}, "Did you mean 'observation.state'"),
        ({"keys": {"actions": "qpos"}}, "Did you mean 'action'"),
        ({"normalize": {"actions": "min_max"}}, "Did you mean 'action'"),
    ],
)
@pytest.mark.parametrize("road", ["setup", "train_dataloader", "predict_dataloader"])
def test_a_misspelt_name_or_an_idle_transform_raises_without_setup_too(
    root, options, message, road
):
    with pytest.raises(DatasetError, match=message):
        getattr(AlohaDataModule(root, **options), road)()


def test_a_transform_for_no_camera_is_pointed_out(root):
    with pytest.warns(UserWarning, match="none of its cameras, so Reorient.* never runs"):
        AlohaDataModule(root, transforms=[Reorient("rotate_180", [])]).train_dataloader()


def test_image_transforms_without_images_are_pointed_out(root):
    with pytest.warns(UserWarning, match="hold no image, so Reorient.* never run"):
        AlohaDataModule(root, cameras=[], augment=[Reorient("rotate_180")]).train_dataloader()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        steps = [Reorient("rotate_180"), Same(CAMERA)]
        AlohaDataModule(root, encoder=torch.nn.Flatten(), transforms=steps).train_dataloader()


def test_hydras_lists_and_dicts_serve_and_leave_a_plain_checkpoint(root):
    plain = {"root": [str(root)], "cameras": ["1", 0], "image_size": [6, 8], "exclude": ["*_3.*"]}
    plain |= {"keys": {STATE: ["qpos", "action"]}, "normalize": {ACTION: "min_max"}}
    plain |= {"transforms": [RelativeActions()], "augment": [Reorient("rotate_180")]}
    config = OmegaConf.create(plain, flags={"allow_objects": True})
    config.collate = WindowCollator(features=OmegaConf.create(["task"]))
    expected = AlohaDataModule(**plain, collate=WindowCollator(features=["task"]))
    assert_same(batches(module := AlohaDataModule(**config)), batches(expected))
    torch.save([module.state_dict(), dict(module.hparams)], "state.ckpt")
    assert torch.load("state.ckpt", weights_only=True)[1] == expected.hparams
    weights = OmegaConf.create({"a": 1, "b": 2})
    assert len(mixture(root, weights=weights, cameras=config.cameras).train_dataloader()) == 4


@pytest.mark.parametrize("name", DATAMODULES)
def test_the_constructors_and_the_feeds_options_agree(name):
    kind, parameters = DATAMODULES[name], {}
    for base in (base for base in kind.__mro__ if base.__module__.startswith("robofeed")):
        parameters |= inspect.signature(base.__init__).parameters
    options = MixOptions if name == "mixture" else Options
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    defaults.pop("lent", None)
    defaults |= dict.fromkeys(["collate", "transforms", "augment", "eval_transforms"])
    if name != "mixture":
        own = options_of(kind.reader_class).items()
        defaults |= {n: None if p.default is p.empty else p.default for n, p in own}
        assert parameters.keys() - defaults.keys() == {"self", "args", "kwargs", "root"}
    for option in defaults:
        assert parameters[option].default == defaults[option], option


class Scaled(AlohaDataModule):
    def __init__(self, root, order="rgb"):
        super().__init__(root)
        self.order = order

    def open_reader(self, root):
        return AlohaReader(root, channel_order=self.order)


def test_a_subclasss_own_option_counts_when_it_is_set_late(root):
    (module := used(Scaled(root))).order = "bgr"
    assert_takes_effect(module, AlohaDataModule(root, channel_order="bgr"), Scaled(root))


class Times(AlohaReader):
    def __init__(self, root, factor):
        super().__init__(root)
        self.factor = factor

    def read(self, episode, key, steps, out):
        super().read(episode, key, steps, out)
        out *= self.factor


class KeepsItsFactor(AlohaDataModule):
    def __init__(self, root, factor):
        super().__init__(root, cameras=[], normalize={})
        self._factor, self.opened = factor, 0

    def open_reader(self, root):
        self.opened += 1
        return Times(root, self._factor)


def test_an_argument_that_is_kept_under_another_name_tells_caches_apart(root):
    for factor in (2, 3):
        action = (module := KeepsItsFactor(root, factor)).predict_dataloader().dataset[6][ACTION]
        assert action[0].tolist() == [-factor, 1.5 * factor]
        assert (module.action_dim, module.opened) == (2, 1)
    (module := KeepsItsFactor(root, 2))._factor = 5
    assert module.episode("episode_1.hdf5")[ACTION][1].tolist() == [-5, 7.5]
    before = sorted(Cache().folder.rglob("*"))
    assert KeepsItsFactor(root, 2).predict_dataloader().dataset[6][ACTION][0].tolist() == [-2, 3]
    assert sorted(Cache().folder.rglob("*")) == before


class TimesLater(AlohaReader):
    def read(self, episode, key, steps, out):
        super().read(episode, key, steps, out)
        out *= self.factor


class SetsItsFactor(KeepsItsFactor):
    def open_reader(self, root):
        reader = TimesLater(root)
        reader.factor = self._factor
        return reader


def test_so_does_an_attribute_that_is_set_from_outside_the_reader(root):
    for factor in (2, 3):
        action = SetsItsFactor(root, factor).predict_dataloader().dataset[6][ACTION]
        assert action[0].tolist() == [-factor, 1.5 * factor]


def test_a_subclass_needs_no_constructor_for_its_own_reader(root):
    class Doubled(AlohaDataModule):
        def open_reader(self, root):
            return Times(root, 2)

    assert Doubled(root, cameras=[]).episode("episode_1.hdf5")[ACTION][1].tolist() == [-2, 3]


class Passing(AlohaReader):
    def __init__(self, folder, **options):
        super().__init__(folder, **options)


class WithPassing(AlohaDataModule):
    reader_class = Passing


def test_a_reader_that_passes_its_options_on_gets_them(root):
    own, usual = (kind(root, channel_order="bgr") for kind in (WithPassing, AlohaDataModule))
    assert_takes_effect(own, usual, AlohaDataModule(root))


def test_a_subclasss_own_store_is_not_passed_over_in_silence(root):
    class Other(AlohaDataModule):
        data = None

    with pytest.warns(UserWarning, match="Other has its own `data`, which the loaders do not read"):
        Other(root).train_dataloader()


class NeedsSpeeds(AlohaDataModule):
    def features_in_use(self, data):
        return [*super().features_in_use(data), "speeds"]


@pytest.mark.parametrize("is_mixed", [False, True])
def test_skip_broken_reads_the_features_that_a_subclass_says_it_uses(tmp_path, is_mixed):
    for number, episode in enumerate(fakes.episodes()[:3]):
        speeds = np.full((len(episode.actions), 2), np.nan if number == 1 else number)
        fakes.write_aloha_file(tmp_path / f"episode_{number}.hdf5", episode, speeds=speeds)
    options = {"keys": {"speeds": "speeds"}, "skip_broken": True, "val_fraction": 0}
    assert not AlohaDataModule(tmp_path, **options).skipped_episodes
    module = NeedsSpeeds(tmp_path, **options)
    found = (MixtureDataModule({"own": module}) if is_mixed else module).train_episodes
    assert [name.removeprefix("own/") for name in found] == ["episode_0.hdf5", "episode_2.hdf5"]


class OwnStats(AlohaDataModule):
    @property
    def stats(self):
        return {name: own | {"mean": 0 * own["mean"]} for name, own in super().stats.items()}


class OwnNormalizer(AlohaDataModule):
    @property
    def normalizer(self):
        own = super().normalizer
        stats = {name: each | {"mean": 0 * each["mean"]} for name, each in own.stats.items()}
        return Normalizer(stats, own.modes)


@pytest.mark.parametrize("kind", [OwnStats, OwnNormalizer])
def test_a_subclasss_own_statistics_reach_the_batches_and_the_robot(root, kind):
    module, std = kind(root), create("aloha", root=root).stats[ACTION]["std"]
    action = module.predict_dataloader().dataset[6][ACTION]
    np.testing.assert_allclose(action[0], fakes.action(1, 1) / std, rtol=1e-6)
    np.testing.assert_allclose(module.processor().action(action)[0], [-1, 1.5], rtol=1e-6)


def test_a_subclasss_own_statistics_are_the_ones_that_are_saved(root):
    (module := OwnStats(root)).save_stats("own.json")
    # An override that builds on the checkpoint's would otherwise apply twice after a resume.
    assert module.state_dict()["stats"] == AlohaDataModule(root).state_dict()["stats"]
    assert AlohaDataModule(root, stats_file="own.json").stats[ACTION]["mean"].tolist() == [0, 0]


def test_a_subclasss_own_stored_scaling_is_undone(root):
    class InPercent(AlohaDataModule):
        @property
        def stored_normalizer(self):
            return Normalizer(
                {ACTION: {"min": np.zeros(2), "max": np.full(2, 100.0)}}, {ACTION: "min_max"}
            )

    module = InPercent(root, normalize={})
    assert module.unnormalize(ACTION, np.zeros(2)).tolist() == [50, 50]
    assert module.processor().action(np.zeros(2)).tolist() == [50, 50]


def test_a_subclass_keeps_a_device_of_its_own(root):
    class Own(AlohaDataModule):
        def __init__(self, root):
            super().__init__(root)
            self.device = "the robot's tablet"

    with pytest.warns(UserWarning, match="Own has an attribute 'device' of its own"):
        assert next(iter(Own(root).predict_dataloader()))[ACTION].device.type == "cpu"
