"""A user's own trajectory dataset under `SliceCollator`, with DynaMo's faults put right."""

import pickle

import numpy as np
import pytest
import torch
from helpers import all_samples, assert_same, collated, everything
from hypothesis import given
from hypothesis import strategies as st

from robofeed.collate import SliceCollator
from robofeed.datamodules import TrajectoryDataModule
from robofeed.episodes import STATE, DatasetError, TrajectoryDataset, split_traj_datasets
from robofeed.formats.trajectory import dataset as trajectory_dataset


class Fields:
    """Has a trajectory dataset's methods and no more. `whole` are appended without slicing."""

    def __init__(self, episodes, lengths=None, whole=()):
        self.episodes, self.whole = episodes, whole
        self.lengths = lengths or [len(fields[1]) for fields in episodes]
        self.calls = 0

    def __len__(self):
        return len(self.episodes)

    def get_seq_length(self, idx):
        return self.lengths[idx]

    def get_frames(self, idx, frames):
        self.calls += 1
        return *(field[list(frames)] for field in self.episodes[idx]), *self.whole


class Indexed(Fields, TrajectoryDataset):
    def __getitem__(self, idx):
        return *self.episodes[idx], *self.whole


def steps(length):
    return torch.arange(1.0, length + 1)[:, None]


def counting(*lengths, **options):
    return Fields([(steps(n), steps(n)) for n in lengths], **options)


def slices(dataset, *arguments, module=(), **options):
    return all_samples(
        "trajectory", dataset=dataset, collate=SliceCollator(*arguments, **options), **dict(module)
    )


def rows(tensor):
    return tensor.flatten(1).tolist()


@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=3),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
    st.booleans(),
)
def test_slices_equal_a_slow_oracle(lengths, window, chunk, future_only, pads):
    lengths, expected = [*lengths, 8], []
    for length in lengths:
        for t in range(length):
            if pads or (t + chunk <= length and length >= window + chunk - 1):
                spans = [
                    range(t - window + 1, t + 1),
                    range(t if future_only else t - window + 1, t + chunk),
                ]
                values = [[min(max(step, 0), length - 1) + 1 for step in span] for span in spans]
                expected.append(
                    (*values, *([not 0 <= step < length for step in span] for span in spans))
                )
    found = slices(counting(*lengths), window, chunk, future_only, pads, padding_mask=True)
    assert list(zip(*map(rows, found), strict=True)) == expected


def test_s1_one_sample_for_each_step_and_none_for_an_empty_episode():
    assert rows(slices(counting(1, 0), 3)[0]) == [[1, 1, 1]]


def test_s2_missing_future_actions_are_padded_at_the_end():
    obs, actions = slices(counting(2), 2, 3)
    assert (rows(obs)[0], rows(actions)[0]) == ([1, 1], [1, 2, 2])


def test_s3_an_ignored_episode_gives_no_sample():
    assert rows(slices(counting(2, 4), 2, 3, pad_seq_length=False)[1]) == [[1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize("kind", [Fields, Indexed])
@pytest.mark.parametrize("lengths", [[5], [3, 3], [3, 5]])
def test_s4_a_goal_without_a_time_axis_stays_whole(kind, lengths):
    dataset = kind(counting(*lengths).episodes, whole=[torch.tensor([7, 8, 9])])
    assert slices(dataset, 2)[2].tolist() == [[7, 8, 9]] * sum(lengths)


def test_s5_padding_has_its_own_masks():
    dataset = Fields([(steps(2), steps(2), torch.ones(2, dtype=torch.bool))])
    *_, valid, obs_is_pad, action_is_pad = slices(dataset, 3, 2, padding_mask=True)
    assert valid.all() and valid.dtype == torch.bool
    assert obs_is_pad.tolist() == [[True, True, False], [True, False, False]]
    assert action_is_pad.tolist() == [[False, False], [False, True]]


def test_s6_storage_padding_is_never_served():
    stored = torch.tensor([1.0, 2, 3, 0, 0])[:, None]
    _, actions, other = slices(Indexed([(stored, stored, stored)], [3]), 1, 3)
    assert (rows(actions)[1], rows(other)) == ([2, 3, 3], [[1], [2], [3]])


@pytest.mark.parametrize("lengths", [[3], [3, 2]])
def test_s7_all_actions_are_every_episodes_also_when_embedded(lengths):
    module = TrajectoryDataModule(
        dataset=counting(*lengths), encoder=torch.nn.Linear(1, 4), val_fraction=0
    )
    assert module.get_all_actions().equal(torch.cat([steps(length) for length in lengths]))


@pytest.mark.parametrize("kind", [Fields, Indexed])
def test_s8_a_subset_gives_its_own_actions_only(kind):
    dataset = kind([(steps(3), torch.full((3, 1), float(number))) for number in range(4)], [2] * 4)
    train, val = split_traj_datasets(dataset, 0.75)
    assert (
        train.get_all_actions().flatten().tolist(),
        val.get_all_actions().flatten().tolist(),
    ) == ([2, 2, 3, 3, 0, 0], [1, 1])
    module = TrajectoryDataModule(dataset=dataset, val_fraction=0.25)
    assert module.get_all_actions().flatten().tolist() == [0, 0, 2, 2, 3, 3]
    assert (
        module.get_all_actions("val").flatten().tolist(),
        module.get_all_actions("test").shape,
    ) == ([1, 1], (0, 1))


def test_s9_an_empty_training_set_is_an_error():
    with pytest.raises(DatasetError, match="at least one of the 1 episodes"):
        split_traj_datasets(counting(3))


class TestFutureGoals:
    def goals(self, **options):
        """For each step of an episode of 10, the goals that many passes give it."""
        collate = SliceCollator(2, future_conditional=True, future_seq_len=3, **options)
        module = TrajectoryDataModule(
            dataset=counting(10), collate=collate, val_fraction=0, batches_per_epoch=60
        )
        obs, _, goals = everything(module.train_dataloader())
        assert (goals[:, :, 0] == goals[:, :1, 0] + torch.arange(3)).all()
        return [
            sorted(set(goals[obs[:, 1, 0] == t + 1, 0, 0].int().sub(1).tolist())) for t in range(10)
        ]

    def test_they_start_after_the_separation_and_else_are_the_last_frames(self):
        assert self.goals(min_future_sep=2) == [[3, 4, 5, 6], [4, 5, 6], [5, 6], [6]] + [[7]] * 6

    def test_only_sample_tail(self):
        assert self.goals(only_sample_tail=True) == [[7]] * 10

    def test_a_short_episode_repeats_its_first_frame_and_a_length_is_required(self):
        assert (
            rows(slices(counting(2), future_conditional=True, future_seq_len=3)[2])
            == [[1, 1, 2]] * 2
        )
        with pytest.raises(DatasetError, match="future_seq_len"):
            SliceCollator(future_conditional=True)


def test_a_transform_gets_each_samples_values_with_seeded_randomness():
    def transform(values):
        obs, actions = values
        return [obs.sum() + torch.rand(()), actions * 2, "name"]

    state = torch.get_rng_state()
    obs, actions, names = slices(counting(3), 2, transform=transform)
    assert (obs.floor().tolist(), rows(actions), names) == (
        [2, 3, 5],
        [[2], [4], [6]],
        ["name"] * 3,
    )
    assert len(obs.frac().unique()) == 3 and torch.get_rng_state().equal(state)
    assert_same(slices(counting(3), 2, transform=transform)[0], obs)


def test_obs_and_others_choose_features():
    dataset = Fields([(steps(2), -steps(2), steps(2) * 10, steps(2) * 100)])
    obs, _, other = slices(dataset, obs=[STATE, "extra.1"], others=["extra.0"])
    assert (rows(obs), rows(other)) == ([[1, 100], [2, 200]], [[10], [20]])


def test_a_small_dataset_is_read_once_and_a_large_one_by_the_frame(monkeypatch):
    episodes = [(torch.rand(n, 2, 3, 8, 8), steps(n)) for n in (4, 6)]
    small, large = Fields(episodes), Fields(episodes)
    expected = slices(small, 2)
    monkeypatch.setattr(trajectory_dataset, "PACKED_BYTES", 1000)
    assert_same(slices(large, 2), expected)
    assert (small.calls, large.calls) == (4, 4 + 10)
    loader = TrajectoryDataModule(dataset=large, collate=SliceCollator(2)).predict_dataloader()
    assert_same(pickle.loads(pickle.dumps(loader.dataset))[next(iter(loader.sampler))], expected)


def test_statistics_are_cached_by_content():
    means = [
        TrajectoryDataModule(dataset=Fields([(steps(3), steps(3) + n)]), val_fraction=0).stats[
            "action"
        ]["mean"]
        for n in (0, 1)
    ]
    assert np.concatenate(means).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`root` or `dataset`, found neither"),
        ({"dataset": [1, 2]}, "expected the method get_seq_length"),
        (
            {"dataset": Indexed([(steps(2), steps(2))], [3])},
            r"episode 0, field 0: expected shape \(3, 1\)",
        ),
    ],
)
def test_a_dataset_that_breaks_the_protocol_is_named(options, message):
    with pytest.raises(DatasetError, match=message):
        TrajectoryDataModule(val_fraction=0, **options).setup("fit")


class TestParity:
    def dataset(self, dynamo, shape):
        class Theirs(Fields, dynamo.TrajectoryDataset):
            def __getitem__(self, idx):
                return self.episodes[idx]

        torch.manual_seed(0)
        return Theirs(
            [
                (
                    torch.rand(n, *shape),
                    torch.randn(n, 2),
                    torch.ones(n).bool(),
                    torch.rand(n, *shape),
                )
                for n in (9, 14, 8)
            ]
        )

    @pytest.mark.parametrize("shape", [(6,), (2, 5), (2, 3, 8, 8), (3, 8, 8)], ids=str)
    @pytest.mark.parametrize(("window", "chunk"), [(1, 1), (5, 4), (3, 1)])
    @pytest.mark.parametrize(("future_only", "pads"), [(True, True), (False, True), (True, False)])
    def test_every_sample_equals_the_originals(
        self, originals, shape, window, chunk, future_only, pads
    ):
        dataset = self.dataset(dynamo := originals.load("dynamo"), shape)
        theirs = dynamo.TrajectorySlicerDataset(
            dataset, window, chunk, future_only, pad_seq_length=pads
        )
        assert_same(slices(dataset, window, chunk, future_only, pads), collated(theirs))

    @pytest.mark.parametrize("embed_goal", [False, True])
    def test_embeddings_equal_the_originals(self, originals, embed_goal):
        dataset = self.dataset(dynamo := originals.load("dynamo"), (2, 3, 8, 8))
        encoder = torch.nn.Sequential(torch.nn.Flatten(-3), torch.nn.Linear(192, 5))
        theirs = dynamo.TrajectorySlicerDataset(
            dynamo.TrajectoryEmbeddingDataset(encoder, dataset, embed_goal=embed_goal), 3, 2
        )
        ours = slices(dataset, 3, 2, module={"encoder": encoder, "embed_goal": embed_goal})
        torch.testing.assert_close(list(ours), collated(theirs))
