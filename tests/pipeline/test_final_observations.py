"""The observation after an episode's last action, on every road from a reader to a batch."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import fakes
import numpy as np
import pytest
import torch
from helpers import CAMERA, everything, pixels

from robofeed.collate import Collator, TransitionCollator, WindowCollator
from robofeed.datamodules import (
    FormatDataModule,
    MixtureDataModule,
    NormalizationMixin,
    TransformMixin,
)
from robofeed.episodes import (
    ACTION,
    DONE,
    LATENT,
    REWARD,
    STATE,
    DatasetError,
    Episode,
    Feature,
    Reader,
    Window,
)
from robofeed.storage.files import stamps
from robofeed.storage.npz import parsing_header
from robofeed.transforms import Reorient, Runner
from robofeed.transforms.storing import collator_record, from_stored

LENGTHS = [4, 1, 6]
ANCHORS = [(e, t) for e, length in enumerate(LENGTHS) for t in range(length)]
PICTURES = TransitionCollator(1, use_img=True)


def write(root, lengths=LENGTHS, without_final=(), poisoned=None):
    """Even episodes end done, and odd ones by a timeout."""
    root.mkdir()
    for e, own in enumerate(fakes.episodes([n + 1 for n in lengths], cameras=1)):
        rows, length = len(own) - (e in without_final), lengths[e]
        own.states[-1, 1] = np.nan if e == poisoned else length
        arrays = {STATE: own.states[:rows], CAMERA: own.frames[0][:rows], ACTION: own.actions[:-1]}
        arrays |= {REWARD: np.ones(length), DONE: (np.arange(length) == length - 1) & (e % 2 == 0)}
        np.savez(root / f"{e}.npz", **arrays)
    return root


class Unpacked(Reader):
    @classmethod
    def recognizes(cls, root):
        return False

    def list_episodes(self):
        return {path.name: None for path in self.root.iterdir()}

    def describe(self, episode_id):
        with parsing_header(), np.load(self.root / episode_id) as file:
            length = len(file[ACTION])
            arrays = {
                key: Feature(v.shape[1:], v.dtype.name, v.ndim == 4, has_final=len(v) > length)
                for key, v in file.items()
            }
        return Episode(episode_id, self.root / episode_id, length, arrays)

    def name_features(self, stored, chosen):
        return {key: [key] for key in stored} | chosen

    def read(self, episode, key, steps, out):
        out[...] = self.whole(episode, key)[steps]

    def fingerprint(self, episodes):
        return stamps(episode.path for episode in episodes)

    def whole(self, episode, key):
        with parsing_header(), np.load(episode.path) as file:
            return file[key]


class Seeking(Unpacked):
    def seekable(self, episode, key):
        return True


class Flat(Unpacked):
    flat = Unpacked.whole


class Data(TransformMixin, NormalizationMixin, FormatDataModule):
    reader_class = Unpacked


def module(root, reader=Unpacked, **options):
    kind = type("Data", (Data,), {"reader_class": reader})
    return kind(root, **{"collate": PICTURES, "normalize": {}, "val_fraction": 0} | options)


def served(*given, **options):
    return everything(module(*given, **options).predict_dataloader())


def steps_in(images):
    """(episode, step) of each sample's last frame, which JPEG may have blurred."""
    corner = pixels(images[:, -1])[:, -2, -2].astype(int)
    return [(round((red - 10) / 10), round((green - 5) / 10)) for red, green, _ in corner]


def states(batch, key="next_state"):
    return [(e, t) for e, t, _ in batch.conditions[key][:, -1].int().tolist()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("finals") / "data")


@pytest.mark.parametrize("reader", [Unpacked, Seeking, Flat])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_frames": True},
        {"cache_frames": "jpeg", "decode_on_device": True, "device": "cpu"},
        {"image_size": (8, 8), "resize": "crop", "cache_frames": True},
        {"device": "cpu", "resident": True},
        {"device": "cpu", "image_size": (6, 8), "transforms": [Reorient("flip_vertical")] * 2},
    ],
)
def test_every_step_is_a_transition_and_only_done_stops_bootstrapping(root, reader, options):
    batch, later = served(root, reader, **options), [(e, t + 1) for e, t in ANCHORS]
    assert states(batch, "state") == steps_in(batch.conditions["rgb"]) == ANCHORS
    assert states(batch) == steps_in(batch.conditions["next_rgb"]) == later
    assert batch.dones.ravel().tolist() == [anchor in [(0, 3), (2, 5)] for anchor in ANCHORS]


def test_workers_prepare_the_final_rows_too(root):
    data = module(root, cache_frames=True)
    with ThreadPoolExecutor(2) as executor:
        data.prepare(executor)
    batch = everything(data.predict_dataloader())
    assert states(batch) == steps_in(batch.conditions["next_rgb"])
    assert states(batch) == [(e, t + 1) for e, t in ANCHORS]


def test_chunks_histories_and_shifts_end_at_the_final_observation(root):
    batch = served(root, collate=TransitionCollator(4, cond_steps=2))
    expected = [[3, 4], [3, 4], [4, 5], [5, 6]]
    assert batch.conditions["next_state"][..., 1].tolist() == expected
    batch = served(root, shift={STATE: 1, CAMERA: -1}, cache_frames=True)
    kept = [(e, t) for e, t in ANCHORS if 0 < t < LENGTHS[e] - 1]
    assert states(batch) == [(e, t + 2) for e, t in kept]
    assert steps_in(batch.conditions["next_rgb"]) == kept


def test_chosen_columns_keep_it_unless_a_part_has_none(root):
    batch = served(root, keys={STATE: [f"{STATE}[1]", f"{STATE}[0]"]})
    assert batch.conditions["next_state"][:, 0].tolist() == [[t + 1, e] for e, t in ANCHORS]
    batch = served(root, keys={STATE: [f"{STATE}[0:2]", REWARD]})
    assert states(batch) == [(e, min(t + 1, LENGTHS[e] - 1)) for e, t in ANCHORS if e != 1]


def test_it_is_normalized_like_the_steps_but_is_no_step(root):
    data = module(root, normalize={STATE: "min_max"})
    assert data.stats[STATE]["max"].tolist() == [2, 5, 205]
    last = everything(data.predict_dataloader()).conditions["next_state"][-1, 0]
    assert last.tolist() == pytest.approx([1, 2 * 6 / 5 - 1, 2 * 206 / 205 - 1], abs=1e-5)
    assert data.episode("2.npz")[STATE].shape == (6, 3)

    class Ahead(WindowCollator):
        def windows(self, data):
            return {k: replace(w, offsets=[1]) for k, w in super().windows(data).items()}

    assert served(root, collate=Ahead())[STATE][-1, 0].tolist() == [2, 5, 205]


def test_it_is_embedded(root):
    class Corner(torch.nn.Module):
        def forward(self, images):
            return (images[:, :2, -1, -1] * 255).round()

    class Later(Collator):
        def windows(self, data):
            return {"later": Window(LATENT, [1, 2], reaches_final=True)}

        def layout(self, samples):
            return samples["later"]

    green = served(root, encoder=Corner(), collate=Later())[:, :, 0, 1]
    assert green.tolist() == [[15 + 10 * t, 5 + 10 * min(t + 2, LENGTHS[e])] for e, t in ANCHORS]


def test_each_dataset_of_a_mixture_keeps_its_own_rule(root, tmp_path):
    other = write(tmp_path / "other", [1, 3], without_final=[0, 1])
    datasets = {"with": Data(root, val_fraction=0), "without": Data(other, val_fraction=0)}
    loaders = MixtureDataModule(datasets, collate=PICTURES, normalize={}).predict_dataloader()
    loaders = loaders.values() if isinstance(loaders, dict) else [loaders]
    found = [step for loader in loaders for batch in loader for step in states(batch)]
    assert found == [(e, t + 1) for e, t in ANCHORS] + [(0, 0), (1, 1), (1, 2)]


@pytest.mark.parametrize("reader", [Unpacked, Flat])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"poisoned": 0}, "step 4: expected finite numbers"),
        ({"without_final": [0]}, "expected the observation after the last action, as in most"),
    ],
)
def test_an_episode_whose_final_observation_is_bad_is_named(tmp_path, reader, fault, message):
    root = write(tmp_path / "data", **fault)
    with pytest.raises(DatasetError, match=f"0.npz.*{message}"):
        served(root, reader)
    assert states(served(root, reader, skip_broken=True)) == [(e, t + 1) for e, t in ANCHORS if e]


def test_without_rewards_only_a_stored_next_observation_makes_a_transition(root, tmp_path):
    collate = TransitionCollator(1, use_reward=False)
    batch = served(root, collate=collate)
    assert batch._fields == ("actions", "conditions")
    assert states(batch) == [(e, t + 1) for e, t in ANCHORS]
    batch = served(write(tmp_path / "data", [3, 2], without_final=[0, 1]), collate=collate)
    assert states(batch) == [(0, 1), (0, 2), (1, 1)]


def test_without_states_the_cameras_decide_and_a_robot_needs_none(root):
    collate = TransitionCollator(1, use_img=True, use_state=False)
    data = module(root, collate=collate, keys={STATE: REWARD})
    batch = everything(data.predict_dataloader())
    assert list(batch.conditions) == ["rgb", "next_rgb"]
    assert steps_in(batch.conditions["next_rgb"]) == [(e, t + 1) for e, t in ANCHORS]
    seen = []
    runner = Runner(data.processor(), lambda given: seen.append(given) or batch.actions[:1])
    runner.step({CAMERA: fakes.frame(2, 3, 0)})
    assert steps_in(seen[0].conditions["rgb"]) == [(2, 3)]


def test_the_options_that_leave_parts_out_are_checked_and_stored_only_if_set():
    with pytest.raises(DatasetError, match="use_state=False: expected `use_img`"):
        TransitionCollator(use_state=False)
    with pytest.raises(DatasetError, match="use_reward=False: expected no `get_mc_return`"):
        TransitionCollator(use_reward=False, get_mc_return=True)
    assert not re.search("use_(state|reward)", f"{PICTURES} {collator_record(PICTURES)}")
    rebuilt = from_stored(collator_record(TransitionCollator(use_reward=False)))
    assert (rebuilt.use_state, rebuilt.use_reward) == (True, False)
