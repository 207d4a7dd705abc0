import pickle
from functools import partial

import fakes
import numpy as np
import pytest
import torch
from contract import FormatContract
from helpers import CAMERA, Recorder, all_samples, assert_same, collated, everything, trainer

from robofeed.collate import SequenceCollator, TransitionCollator, TransitionWithReturn
from robofeed.datamodules import StitchedDataModule
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats.stitched import StitchedReader
from robofeed.pipeline import Feed

samples = partial(all_samples, "stitched")


class TestContract(FormatContract):
    name = "stitched"


def save_pickle(path, **arrays):
    path.write_bytes(pickle.dumps(arrays))


def save_first_release(path, states, actions, images, traj_lengths):
    def padded(values):
        return fakes.padded(np.split(values, np.cumsum(traj_lengths)[:-1])).numpy()

    arrays = {"observations": padded(states), "actions": padded(actions)}
    save_pickle(
        path, **arrays, images=padded(np.moveaxis(images, 1, -1)), traj_length=traj_lengths.tolist()
    )


def converted(convert, save=np.savez):
    return lambda path, **arrays: save(
        path, **{key: convert(values) for key, values in arrays.items()}
    )


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (np.savez_compressed, "train.npz"),
        (save_pickle, "train.pkl"),
        (save_first_release, "train.pkl"),
        (converted(np.asfortranarray), "other.npz"),
        (converted(np.asfortranarray, np.savez_compressed), "train.npz"),
        (converted(lambda values: values.astype(">f8")), "train.npz"),
    ],
    ids=[
        "compressed",
        "pickle",
        "first_release",
        "fortran",
        "fortran_compressed",
        "big_endian_floats",
    ],
)
def test_every_stored_form_gives_the_same_batches(tmp_path, save, name):
    expected = samples(fakes.write_stitched(tmp_path / "plain"))
    root = fakes.write_stitched(tmp_path / "other", save=save, name=name)
    assert_same(samples(root), expected)
    assert_same(samples(root / name), expected)


def test_val_npz_is_the_stored_split_unless_it_is_empty(tmp_path):
    root = fakes.write_stitched(tmp_path)
    np.savez_compressed(
        root / "val.npz", **dict.fromkeys(["states", "actions", "traj_lengths"], np.array([]))
    )
    assert StitchedDataModule(root).val_episodes == ["9"]
    data = fakes.episodes([3, 2])
    data[1].actions += 50
    module = StitchedDataModule(fakes.write_stitched(root, data, name="val.npz"), normalize={})
    assert (module.train_episodes[0], module.val_episodes) == ("train/0", ["val/0", "val/1"])
    assert everything(module.val_dataloader())[ACTION][:, 0, 1].tolist() == [
        0.5,
        1.5,
        2.5,
        50.5,
        51.5,
    ]


def test_normalization_npz_takes_predictions_back_to_raw_units(tmp_path):
    root = fakes.write_stitched(tmp_path)
    ranges = {
        "obs_min": np.zeros(3),
        "obs_max": np.ones(3),
        "action_min": [10, 7],
        "action_max": [30, 7],
    }
    np.savez(root / "normalization.npz", **ranges)
    module = StitchedDataModule(root, collate=SequenceCollator(1))
    assert module.unnormalize(ACTION, torch.tensor([[0.5, -1], [-1, 0.3]])).tolist() == [
        [25, 7],
        [10, 7],
    ]
    assert module.stored_normalizer.normalize(
        ACTION, torch.tensor([25.0, 7])
    ).tolist() == pytest.approx([0.5, -1])
    twice = StitchedDataModule(root)
    first = next(iter(twice.predict_dataloader()))[ACTION][0, 0]
    assert twice.unnormalize(ACTION, first).tolist() == pytest.approx([20, 7], abs=1e-4)


def test_plain_arrays_are_mapped_and_large_compressed_ones_are_unpacked_once(tmp_path):
    data = fakes.episodes([20, 10], cameras=1, size=(480, 640))

    def cached_arrays(root):
        assert (
            samples(root, cache_dir=tmp_path / "cache", image_dtype="uint8")[CAMERA][
                -1, 0, 1, -1, -1
            ]
            == 95
        )
        return [
            (p.stat().st_size, p.stat().st_mtime_ns) for p in (tmp_path / "cache").rglob("*.bin")
        ]

    plain = fakes.write_stitched(tmp_path / "plain", data)
    assert cached_arrays(plain) == []
    compressed = fakes.write_stitched(tmp_path / "compressed", data, np.savez_compressed)
    (entry,) = cached_arrays(compressed)
    assert entry[0] == 30 * 3 * 480 * 640 and cached_arrays(compressed) == [entry]
    for root in (plain, compressed):
        loader = StitchedDataModule(root, cache_dir=tmp_path / "cache").train_dataloader()
        assert len(pickle.dumps(loader.dataset)) < 100_000


def test_a_pickle_with_code_is_refused(tmp_path):
    save_pickle(tmp_path / "train.pkl", traj_lengths=[1], states=print)
    with pytest.raises(DatasetError, match="train.pkl.*found builtins.print"):
        samples(tmp_path)


def counting(root, lengths, terminal=None, **extra):
    """States and rewards are 1, 2, 3, ..., and so is each pixel."""
    steps = np.arange(1.0, sum(lengths) + 1)
    arrays = {
        "states": steps[:, None],
        "actions": -steps[:, None],
        "rewards": steps,
        "traj_lengths": lengths,
    }
    arrays["images"] = np.broadcast_to(
        steps.astype(np.uint8)[:, None, None, None], (len(steps), 6, 8, 8)
    )
    if terminal is not None:
        arrays["terminals"] = np.isin(
            steps, np.cumsum(lengths)[np.broadcast_to(terminal, len(lengths))]
        )
    np.savez(root / "train.npz", **arrays | extra)
    return root


def transitions(root, lengths, terminal, *arguments, **options):
    return samples(
        counting(root, lengths, terminal), collate=TransitionCollator(*arguments, **options)
    )


def flat(tensor):
    return tensor.flatten().tolist()


def test_sequences_have_whole_chunks_and_a_history_that_repeats_the_first_step(tmp_path):
    batch = samples(counting(tmp_path, [4, 1, 2]), collate=SequenceCollator(2, 3, 2, use_img=True))
    assert batch.actions[..., 0].tolist() == [[-1, -2], [-2, -3], [-3, -4], [-6, -7]]
    assert batch.conditions["state"][..., 0].tolist() == [
        [1, 1, 1],
        [1, 1, 2],
        [1, 2, 3],
        [6, 6, 6],
    ]
    assert batch.conditions["rgb"][:, :, 5, 0, 0].tolist() == [[1, 1], [1, 2], [2, 3], [6, 6]]
    assert (batch.conditions["rgb"].shape, batch.conditions["rgb"].dtype) == (
        (4, 2, 6, 8, 8),
        torch.uint8,
    )


def test_returns_are_discounted_within_each_episode(tmp_path):
    batch = transitions(tmp_path, [3, 2], True, 1, discount_factor=0.5, get_mc_return=True)
    assert flat(batch.reward_to_gos) == [2.75, 3.5, 3, 6.5, 5]


def test_without_terminals_every_episode_is_cut_off(tmp_path, caplog):
    batch = transitions(tmp_path, [3, 2], None, 1)
    assert (flat(batch.conditions["state"]), flat(batch.dones)) == ([1, 2, 4], [0, 0, 0])
    assert "every episode counts as cut off" in caplog.text


def test_d1_a_truncated_episode_loses_its_last_window_and_keeps_its_next_state(tmp_path):
    batch = transitions(tmp_path, [3], False, 1)
    assert (flat(batch.conditions["next_state"]), flat(batch.dones)) == ([2, 3], [0, 0])


def test_d2_the_next_state_stays_in_its_episode(tmp_path):
    batch = transitions(tmp_path, [2, 5], True, 2)
    assert flat(batch.conditions["next_state"]) == [2, 5, 6, 7, 7]
    assert flat(batch.dones) == [1, 0, 0, 0, 1]


def test_d3_a_chunk_that_reaches_the_end_is_done_and_its_reward_can_be_summed(tmp_path):
    batch = transitions(tmp_path, [10] * 5, True, 2, discount_factor=0.5)
    assert flat(batch.dones) == ([0] * 8 + [1]) * 5
    assert flat(batch.rewards)[:9] == list(range(1, 10))
    summed = transitions(tmp_path, [10], True, 2, discount_factor=0.5, chunk_reward=True)
    assert flat(summed.rewards) == [reward + (reward + 1) / 2 for reward in range(1, 10)]


def test_d4_validation_is_disjoint_and_by_episode(tmp_path):
    module = StitchedDataModule(
        counting(tmp_path, [2] * 5), collate=SequenceCollator(1), val_fraction=0.2
    )
    train, val = (
        flat(everything(loader).conditions["state"])
        for loader in (module.train_dataloader(), module.val_dataloader())
    )
    assert (len(val), val[1] % 2, sorted(train + val)) == (2, 0, list(range(1, 11)))


def test_d5_shuffling_does_not_move_the_guard_at_the_end(tmp_path):
    for seed in range(20):
        options = {"collate": TransitionCollator(1), "val_fraction": 0, "seed": seed}
        conditions = everything(
            StitchedDataModule(counting(tmp_path, [10], True), **options).train_dataloader()
        ).conditions
        assert conditions["next_state"].equal((conditions["state"] + 1).clamp(max=10))


def test_d6_a_batch_with_returns_leaves_a_worker(tmp_path):
    batch = samples(
        counting(tmp_path, [2], True),
        collate=TransitionCollator(1, get_mc_return=True),
        num_workers=1,
    )
    assert (type(batch), flat(batch.reward_to_gos)) == (TransitionWithReturn, [3, 2])


def test_d7_next_images_come_with_the_next_state(tmp_path):
    conditions = transitions(tmp_path, [3], True, 1, use_img=True).conditions
    assert (flat(conditions["rgb"][..., 0, 0, 0]), flat(conditions["next_rgb"][..., 0, 0, 0])) == (
        [1, 2, 3],
        [2, 3, 3],
    )


def test_d8_there_is_no_cap_and_no_sample_is_an_error(tmp_path):
    assert len(StitchedDataModule(counting(tmp_path, [1] * 10_001)).episodes) == 10_001
    with pytest.raises(DatasetError, match="expected a training sample"):
        StitchedDataModule(counting(tmp_path, [3, 3]), collate=SequenceCollator(4)).setup("fit")


def test_d9_lengths_must_add_up_to_the_rows(tmp_path):
    with pytest.raises(
        DatasetError, match="train.npz: '(states|actions)': expected 4 rows.*found 3"
    ):
        samples(counting(tmp_path, [3], traj_lengths=[4]), collate=SequenceCollator(2))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_d10_a_batch_is_a_copy(tmp_path, device):
    loader = StitchedDataModule(
        counting(tmp_path, [2, 2]), collate=SequenceCollator(2), device=device
    ).predict_dataloader()
    next(iter(loader)).actions.zero_()
    assert flat(next(iter(loader)).actions) == [-1, -2, -3, -4]


def test_d11_the_next_history_is_the_next_samples_history(tmp_path):
    conditions = transitions(tmp_path, [3], True, 1, 2).conditions
    assert conditions["next_state"][0, :, 0].tolist() == [1, 2]
    assert conditions["next_state"][:-1].equal(conditions["state"][1:])


@pytest.mark.parametrize("collate", [None, TransitionCollator(2, 2, 1, True, 0.9, True, True)])
def test_a_dataset_kept_on_a_device_gives_the_same_batches_there(tmp_path, collate):
    root = counting(tmp_path, [5, 6, 4], [True, False, True])
    trainer(max_epochs=1).fit(
        model := Recorder(), StitchedDataModule(root, collate=collate, device="auto")
    )
    assert_same(
        model.seen["train"], list(StitchedDataModule(root, collate=collate).train_dataloader())
    )
    batch = next(iter(StitchedDataModule(root, collate=collate, device="meta").train_dataloader()))
    tensors = (
        [*batch[2:], batch.actions, *batch.conditions.values()]
        if collate
        else [batch[STATE], batch[CAMERA]]
    )
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    with pytest.raises(DatasetError, match="`device` or `num_workers`"):
        StitchedDataModule(root, device="cpu", num_workers=2)


class TestParity:
    @pytest.fixture
    def path(self, tmp_path):
        random, lengths = np.random.default_rng(0), [9, 14, 7, 11]
        arrays = {
            key: random.normal(size=(41, width)) for key, width in (("states", 5), ("actions", 3))
        }
        arrays |= {
            "rewards": random.normal(size=41),
            "images": random.integers(0, 256, (41, 6, 8, 8), np.uint8),
        }
        return str(counting(tmp_path, lengths, [True, False, True, False], **arrays) / "train.npz")

    @pytest.mark.parametrize("steps", [(1, 1, 1), (4, 3, 2), (8, 2, 2)])
    def test_sequences_equal_the_originals(self, originals, path, steps):
        theirs = originals.load("dppo").StitchedSequenceDataset(
            path, *steps, use_img=True, device="cpu"
        )
        ours = samples(path, collate=SequenceCollator(*steps, use_img=True))
        assert_same(ours, collated(theirs))
        assert ours._fields == theirs[0]._fields

    @pytest.mark.parametrize("horizon", [1, 3])
    def test_transitions_equal_the_originals_apart_from_its_faults(self, originals, path, horizon):
        options = {
            "horizon_steps": horizon,
            "discount_factor": 0.99,
            "get_mc_return": True,
            "use_img": True,
        }
        theirs = collated(
            originals.load("dppo").StitchedSequenceQLearningDataset(path, device="cpu", **options)
        )
        ours = samples(path, collate=TransitionCollator(**options))
        assert ours._fields == theirs._fields
        for field in ("actions", "rewards", "reward_to_gos", "dones")[: 4 if horizon == 1 else 3]:
            assert_same(getattr(ours, field), getattr(theirs, field))
        assert_same(
            [ours.conditions[k] for k in ("state", "rgb")],
            [theirs.conditions[k] for k in ("state", "rgb")],
        )
        sound = ours.dones[:-horizon, 0] == 0
        assert sound.sum() > 20
        assert_same(*(batch.conditions["next_state"][:-horizon][sound] for batch in (ours, theirs)))


def test_a_subclass_may_give_each_episode_an_array_of_its_own(tmp_path):
    class Numbered(StitchedReader):
        def flat(self, episode, key):
            return super().flat(episode, key) + 1000 * int(episode.id)

    data = fakes.episodes([3, 2, 4], cameras=0)
    feed = Feed(Numbered, fakes.write_stitched(tmp_path, data), normalize={}, val_fraction=0)
    expected = np.concatenate([each.actions + 1000 * n for n, each in enumerate(data)])
    assert everything(feed.predict_dataloader())[ACTION][:, 0].tolist() == expected.tolist()


def save_as_objects(path, key, **arrays):
    parts = np.split(arrays[key], np.cumsum(arrays["traj_lengths"])[:-1])
    save = np.savez if path.suffix == ".npz" else save_pickle
    save(path, **arrays | {key: np.array(parts, object)})


def save_an_episode_short(path, key, **arrays):
    save_first_release(path, **arrays)
    content, key = pickle.loads(path.read_bytes()), key.replace("states", "observations")
    save_pickle(path, **content | {key: content[key][:-1]})


@pytest.mark.parametrize("key", ["images", "states"])
@pytest.mark.parametrize(
    ("save", "suffix"),
    [(save_as_objects, "npz"), (save_as_objects, "pkl"), (save_an_episode_short, "pkl")],
)
def test_an_array_that_does_not_fit_the_episodes_is_an_error_if_used(tmp_path, save, suffix, key):
    data = fakes.episodes([3, 2, 4], cameras=1)
    fakes.write_stitched(tmp_path, data, save=partial(save, key=key), name=f"train.{suffix}")
    with pytest.raises(DatasetError, match=f"'{key}': expected numbers for 9 steps in 3 episodes"):
        samples(tmp_path)
    if key == "images":
        assert len(samples(tmp_path, cameras=[])[ACTION]) == 9
    expected = samples(fakes.write_stitched(tmp_path, data, name="val.npz") / "val.npz")
    found = samples(tmp_path, skip_broken=True)
    assert_same([found[CAMERA], found[STATE]], [expected[CAMERA], expected[STATE]])


@pytest.mark.parametrize("images", [None, []])
def test_a_pickle_may_hold_notes_and_no_images(tmp_path, images):
    steps = np.arange(4.0).reshape(2, 2, 1)
    arrays = {"observations": steps, "actions": steps, "images": images, "note": "by hand"}
    save_pickle(tmp_path / "train.pkl", traj_length=[1, 2], **arrays)
    assert samples(tmp_path)[ACTION].flatten().tolist() == [0, 2, 3]


def test_an_archive_may_hold_none_for_its_images(tmp_path):
    steps = np.arange(3.0)[:, None]
    np.savez(tmp_path / "train.npz", traj_lengths=[1, 2], states=steps, actions=steps, images=None)
    assert samples(tmp_path)[ACTION].flatten().tolist() == [0, 1, 2]
