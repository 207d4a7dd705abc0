import fakes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robofeed.datamodules import AlohaDataModule, create
from robofeed.episodes import (
    DatasetError,
    Episode,
    TrajectoryDataset,
    random_split_traj,
    split_traj_datasets,
)
from robofeed.episodes.selection import Entry, natural_key
from robofeed.episodes.split_units import Marks
from robofeed.episodes.splits import Splitter


class Counting(TrajectoryDataset):
    """Episode i has i + 1 steps, whose actions are all i."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def get_seq_length(self, idx):
        return idx + 1

    def get_frames(self, idx, frames):
        return torch.tensor(list(frames))[:, None], torch.full((len(frames), 1), idx)


def split(size, *options, stored=lambda index: None):
    entries = [Entry(str(i), stored(i), None, Episode(str(i), None, 1, {})) for i in range(size)]
    return {name: part.tolist() for name, part in Splitter(*options).split(entries, "data").items()}


percent = st.integers(0, 50).map(lambda share: share / 100)


@given(st.integers(1, 200), percent, percent, st.integers(0, 2**32))
def test_every_episode_is_in_one_split_and_a_test_set_leaves_validation_alone(
    size, val, test, seed
):
    parts = split(size, val, test, seed)
    assert sorted(parts["train"] + parts["val"] + parts["test"]) == list(range(size))
    assert parts["val"] == split(size, val, 0, seed)["val"]
    assert bool(parts["val"]) == (val > 0)
    assert abs(len(parts["val"]) - val * size) < 1 + 1e-9


@given(st.integers(20, 200), st.integers(5, 100), st.integers(0, 2**32))
def test_datamodules_hold_out_what_split_traj_datasets_does(size, train_percent, seed):
    train, val = split_traj_datasets(Counting(size), train_percent / 100, seed)
    parts = split(size, (100 - train_percent) / 100, 0, seed)
    assert (parts["train"], parts["val"]) == (sorted(train.indices), sorted(val.indices))


def test_the_split_equals_dynamos(originals):
    dynamo = originals.load("dynamo")
    for size, fraction, seed in [(20, 0.95, 42), (206, 0.9, 42), (57, 0.7, 3), (10, 0.1, 0)]:
        theirs = dynamo.split_traj_datasets(Counting(size), fraction, seed)
        ours = split_traj_datasets(Counting(size), fraction, seed)
        assert [part.indices for part in ours] == [part.indices for part in theirs]


def test_random_split_traj_gives_subsets_with_their_own_episodes():
    parts = random_split_traj(Counting(6), [3, 2, 1], torch.Generator().manual_seed(42))
    assert [part.indices for part in parts] == [[0, 3, 2], [4, 1], [5]]
    assert (parts[1].get_seq_length(0), parts[1][1][1].tolist()) == (5, [[1], [1]])
    assert parts[1].get_frames(0, [1, 3])[0].tolist() == [[1], [3]]
    with pytest.raises(DatasetError, match="add up to the dataset's 6"):
        random_split_traj(Counting(6), [3, 2])


def test_a_stored_split_holds_until_a_fraction_replaces_it():
    stored = {8: "val", 9: "test"}.get
    assert split(10, stored=stored) == {"train": list(range(8)), "val": [8], "test": [9]}
    assert split(10, 0, stored=stored) == {"train": list(range(9)), "val": [], "test": [9]}


@pytest.mark.parametrize(("lengths", "fraction"), [([3], 0.05), ([3, 3], 1.0)])
def test_an_empty_training_set_is_an_error(tmp_path, lengths, fraction):
    module = AlohaDataModule(
        fakes.write_aloha(tmp_path, fakes.episodes(lengths)), val_fraction=fraction
    )
    with pytest.raises(DatasetError, match="expected a training episode, found none"):
        module.setup("fit")


def test_ids_sort_naturally():
    ordered = ["2", "10", "a/ep_1", "a/ep_02", "a/ep_2", "a/ep_10", "b"]
    assert sorted(set(ordered), key=natural_key) == ordered


def test_globs_choose_episodes_and_one_that_matches_nothing_warns(tmp_path):
    root = fakes.write_aloha(tmp_path)
    module = AlohaDataModule(root, include=["episode_1*", "episode_2.hdf5"], exclude="*_10.hdf5")
    assert module.episodes == ["episode_1.hdf5", "episode_2.hdf5", "episode_11.hdf5"]
    with pytest.warns(
        UserWarning, match="'episode_3' matches no episode id. Did you mean 'episode_3.hdf5'"
    ):
        assert len(AlohaDataModule(root, exclude="episode_3").episodes) == 12
    with pytest.raises(DatasetError, match="expected at least one episode"):
        AlohaDataModule(root, include=lambda name: False).setup("fit")


def test_roots_are_expanded_and_prefixed_only_as_far_as_needed(tmp_path, monkeypatch):
    for name in ("monday/cups", "tuesday/cups", "tuesday/towels"):
        fakes.write_aloha(tmp_path / name, fakes.episodes([2]))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DAY", str(tmp_path / "tuesday"))
    episodes = AlohaDataModule(["$DAY/towels/", "~/monday/cups"]).episodes
    assert episodes == ["cups/episode_0.hdf5", "towels/episode_0.hdf5"]
    episodes = AlohaDataModule(["~/monday/cups", "${DAY}/cups"]).episodes
    assert episodes == ["monday/cups/episode_0.hdf5", "tuesday/cups/episode_0.hdf5"]
    with pytest.raises(DatasetError, match="already holds"):
        AlohaDataModule(["$DAY", "$DAY/cups"]).setup("fit")
    with pytest.raises(DatasetError, match="Set the environment variable UNSET_DAY"):
        AlohaDataModule("$UNSET_DAY/cups").setup("fit")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("alhoa", {}, "Did you mean 'aloha'"),
        ("aloha", {"val_fraction": 0.7, "test_fraction": 0.7}, "add up to at most 1"),
        ("aloha", {"batch_size": 0}, "batch_size: expected a whole number of at least 1"),
        ("aloha", {"max_episodes": 0}, "max_episodes"),
        ("aloha", {"image_size": 224}, r"expected \(height, width\)"),
        ("aloha", {"image_dtype": "float"}, "Did you mean 'float32'"),
        ("aloha", {"normalize": {"action": "minmax"}}, "Did you mean 'min_max'"),
        ("aloha", {"base_action": "yes"}, "base_action: expected one of"),
        ("aloha", {"collate": "act"}, "instance of a Collator"),
        ("aloha", {"augment": ["flip"]}, "list of transform objects"),
        ("aloha", {"stats_dir": "a", "stats_file": "b"}, "found both"),
    ],
)
def test_bad_options_are_refused_at_once(name, options, message):
    with pytest.raises(DatasetError, match=message):
        create(name, root="data", **options)


SIDES = st.sampled_from([None, None, "train", "val", "test"])
SHARES = st.none() | percent


@pytest.mark.filterwarnings("ignore:.*single episode")
@given(
    st.lists(st.tuples(SIDES, SIDES, SIDES), min_size=1, max_size=30),
    st.tuples(SHARES, SHARES, st.integers(0, 99)),
    st.sampled_from([None, (0, 2), (2, 3)]),
    st.sets(st.sampled_from(["val", "test"])),
)
def test_the_split_on_arrays_is_that_of_episodes_that_may_have_copies(sides, options, fold, named):
    """An episode that names an absent source is alone too, but takes the road of units."""
    pinned = {str(i): own[1] for i, own in enumerate(sides) if own[1] and i % 2}
    marks = Marks({side: np.array([own[2] == side for own in sides]) for side in named})

    def outcome(source):
        entries = [
            Entry(str(i), own[0], None, Episode(str(i), None, 1, {}, source=source))
            for i, own in enumerate(sides)
        ]
        try:
            found = Splitter(*options, fold=fold).split(entries, "data", pinned, marks)
        except DatasetError as error:
            return str(error)
        return {side: own.tolist() for side, own in found.items()}

    assert outcome(None) == outcome("absent")


def in_folders(root, *folders):
    for folder in folders:
        fakes.write_aloha(root / folder, fakes.episodes()[:2])
    return root


@pytest.mark.parametrize("name", ["val_seen", "Test-unseen", "eval", "held_out", "testing2"])
def test_a_split_that_sounds_held_out_is_not_trained_on_in_silence(tmp_path, name):
    roots = [in_folders(tmp_path / "a", "train", "val", name), in_folders(tmp_path / "b", "train")]
    with pytest.warns(UserWarning, match=rf"'a/{name}/\*' are trained on"):
        assert len(AlohaDataModule(roots).train_episodes) == 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("folders", "options", "count"),
    [
        (["train", "val", "valve", "latest"], {}, 6),
        (["test_tube", "beaker"], {}, 3),
        (["train", "val_seen"], {"val_fraction": 0}, 4),
        (["train", "val_seen"], {"val_where": "id LIKE 'val_seen%'"}, 2),
    ],
)
def test_other_folders_and_those_that_are_dealt_with_need_no_warning(
    tmp_path, folders, options, count
):
    assert len(AlohaDataModule(in_folders(tmp_path, *folders), **options).train_episodes) == count
