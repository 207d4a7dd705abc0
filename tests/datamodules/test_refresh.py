"""Data that grows while a run goes on."""

import shutil

import fakes
import pytest
import torch
from helpers import anchors, assert_same, everything, joined, write_labels
from lightning.pytorch.callbacks import ModelCheckpoint
from runs import Recording, SaveEverywhere, fit

from robofeed.datamodules import AlohaDataModule, MixtureDataModule, create
from robofeed.episodes import ACTION, DatasetError
from robofeed.pipeline import Feed
from robofeed.transforms import RelativeActions

OPTIONS = {"batch_size": 2, "val_fraction": 0.3}


@pytest.fixture
def root(tmp_path):
    return Recording(tmp_path / "data").up_to(4)


def each_sample(data, side):
    episodes = [
        e for e, name in enumerate(data.episodes) if name in getattr(data, f"{side}_episodes")
    ]
    return [(e, t) for e in episodes for t in range(4)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "hook", ["on_train_epoch_end", "on_train_epoch_start", "on_validation_end"]
)
def test_the_next_epoch_has_each_sample_once_and_validation_grows_too(root, hook, workers):
    data = create("aloha", root=root, num_workers=workers, **OPTIONS)
    val, mean = data.val_episodes, data.stats[ACTION]["mean"].tolist()
    seen = fit(data, callbacks=[Recording(root, hook)], max_epochs=2)
    assert len(data.episodes) == 12
    assert [name for name in data.val_episodes if name in data.episodes[:4]] == val
    assert data.stats[ACTION]["mean"].tolist() == mean
    known = 12 if hook == "on_train_epoch_start" else 8
    for side in ("train", "val"):
        first = [(e, t) for e, t in each_sample(data, side) if e < known - 4]
        second = [(e, t) for e, t in each_sample(data, side) if e < known]
        found = anchors(joined(seen[side]))
        assert (sorted(found[: len(first)]), sorted(found[len(first) :])) == (first, second)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("stats", [False, True])
@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_train_epoch_start"])
def test_a_checkpoint_from_any_point_resumes_exactly(root, hook, stats, is_mixed):
    def data():
        own = create("aloha", root=root, **OPTIONS | {"batch_size": 5})
        if not is_mixed:
            return own
        other = create("aloha", root=Recording(root.with_name("other")).up_to(2))
        return MixtureDataModule({"a": own, "b": other}, stats_from="pooled", batch_size=7)

    class Saver(SaveEverywhere):
        def save(self, trainer, module, *_):
            super().save(trainer, module)
            sizes.append(len(list(root.iterdir())))

        def on_train_batch_end(self, trainer, module, *_):
            # Going on from an epoch's last batch, Lightning skips the hook that records.
            if not trainer.is_last_batch:
                self.save(trainer, module)

        on_validation_end = on_train_epoch_end = save

    sizes, saver = [], Saver("saved")
    unbroken = fit(data(), callbacks=[Recording(root, hook, stats), saver], max_epochs=3)["train"]
    for (path, done), size in list(zip(saver.saved.items(), sizes, strict=True))[:: 1 + stats]:
        shutil.rmtree(root)
        callbacks = [recording := Recording(root, hook, stats)]
        recording.up_to(size)
        assert_same(
            fit(data(), ckpt_path=path, callbacks=callbacks, max_epochs=3)["train"], unbroken[done:]
        )


def test_episodes_from_after_the_checkpoint_need_a_refresh(root):
    hook, saver = "on_train_epoch_start", ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    unbroken = fit(
        create("aloha", root=root, **OPTIONS),
        callbacks=[Recording(root, hook), saver],
        enable_checkpointing=True,
        max_epochs=2,
    )
    done = torch.load(path := "saved/epoch=0.ckpt")["global_step"]
    with pytest.raises(DatasetError, match="episodes added: 'episode_8.hdf5'"):
        fit(create("aloha", root=root, **OPTIONS), ckpt_path=path, max_epochs=2)
    resumed = fit(
        create("aloha", root=root, **OPTIONS),
        ckpt_path=path,
        callbacks=[Recording(root, hook)],
        max_epochs=2,
    )
    assert_same(resumed["train"], unbroken["train"][done:])


def test_it_may_be_called_as_the_trainer_reloads(root):
    class Growing(AlohaDataModule):
        def train_dataloader(self):
            Recording(root).up_to(4 + 4 * self.trainer.current_epoch)
            self.refresh()
            return super().train_dataloader()

    data = Growing(root, batch_size=4, val_fraction=0)
    assert len(fit(data, max_epochs=3, reload_dataloaders_every_n_epochs=1)["train"]) == 4 + 8 + 12


def test_a_call_during_an_epoch_is_refused(root):
    with pytest.raises(DatasetError, match="expected a call between epochs"):
        fit(
            create("aloha", root=root, **OPTIONS),
            callbacks=[Recording(root, "on_train_batch_end")],
            max_epochs=1,
        )


def test_a_bare_loop_builds_its_loader_again(root):
    feed = Feed(root=root, **OPTIONS)
    list(stale := feed.train_dataloader())
    Recording(root).up_to(9)
    assert feed.refresh() == [f"episode_{number}.hdf5" for number in range(4, 9)]
    with pytest.raises(DatasetError, match="refreshed split"):
        next(iter(stale))
    resumed = Feed(root=root, **OPTIONS)
    resumed.load_state_dict(feed.state_dict())
    batches = everything(feed.train_dataloader())
    assert sorted(anchors(batches)) == each_sample(feed, "train")
    assert_same(everything(resumed.train_dataloader()), batches)


def test_a_refresh_that_fails_changes_nothing(root):
    data = create("aloha", root=root, **OPTIONS)
    before = everything(data.predict_dataloader())
    (root / "episode_4.hdf5").write_bytes(b"half")
    with pytest.raises(DatasetError, match="episode_4.hdf5"):
        data.refresh()
    assert_same(everything(data.predict_dataloader()), before)


def test_new_labels_count_and_a_new_episode_joins_its_group(root):
    def label(count, dropped=()):
        ids = [f"episode_{number}.hdf5" for number in range(count)]
        columns = {
            "scene": [n % 4 for n in range(count)],
            "keep": [n not in dropped for n in range(count)],
        }
        return write_labels("labels.csv", ids, **columns)

    data = create(
        "aloha", root=root, labels=label(4), where="keep", group_by="scene", val_fraction=0.5
    )
    sides = data.table.split.tolist()
    Recording(root).up_to(12)
    label(12, dropped=[0, 4, 8])
    assert len(data.refresh()) == 6
    assert data.table.split.tolist() == sides[1:] * 3
    label(12)
    assert data.refresh() == ["episode_4.hdf5", "episode_8.hdf5"]
    assert data.table.split.tolist() == sides * 3


def test_options_that_are_set_afterwards_take_effect_on_the_kept_split(root):
    data = create("aloha", root=root, val_fraction=0.5)
    data.setup("fit")
    Recording(root).up_to(12)
    data.refresh()
    val, data.keys = data.val_episodes, {ACTION: "action[1]"}
    assert (
        data.val_episodes,
        data.stats[ACTION]["count"],
        data.stats[ACTION]["mean"].tolist(),
    ) == (val, 8, [2])
    data.val_fraction = 0.25
    assert data.val_episodes == create("aloha", root=root, val_fraction=0.25).val_episodes


def label(count, **columns):
    ids = [f"episode_{number}.hdf5" for number in range(count)]
    return write_labels("labels.csv", ids, **{name: own[:count] for name, own in columns.items()})


def test_other_choices_afterwards_start_the_split_and_the_statistics_afresh(root):
    data = create("aloha", root=root, where="id < 'episode_1'", val_fraction=0)
    data.refresh()
    data.where = None
    assert data.stats[ACTION]["count"] == 16
    mixture = MixtureDataModule({"a": create("aloha", root=root)}, val_where="id LIKE '%0.%'")
    mixture.refresh()
    mixture.val_where = "id LIKE '%1.%'"
    assert mixture.val_episodes == ["a/episode_1.hdf5"]
    with pytest.raises(DatasetError, match="a call on the mixture"):
        mixture.datasets["a"].refresh()


@pytest.mark.parametrize(
    ("options", "scenes", "message"),
    [
        ({"seed": 1}, "abcde", "seed was 42 and is 1"),
        ({}, "axcde", "'scene' of 'episode_1.hdf5' was 'b' and is 'x'"),
        ({"val_where": lambda table: table.scene == "b"}, "abcde", "val_where was 'a function"),
    ],
)
def test_a_refresh_on_resuming_excuses_only_the_new_episodes(root, options, scenes, message):
    usual = {"root": root, "val_where": lambda table: table.scene == "a", "batch_size": 2}
    feed = Feed(labels=label(4, scene="abcd"), **usual)
    feed.refresh()
    next(iter(feed.train_dataloader()))
    state = feed.state_dict()
    Recording(root).up_to(5)
    (same := Feed(labels=label(5, scene="abcde"), **usual)).load_state_dict(state)
    assert same.refresh() == ["episode_4.hdf5"]
    (other := Feed(labels=label(5, scene=scenes), **usual | options)).load_state_dict(state)
    with pytest.raises(DatasetError, match=message):
        other.refresh()


def test_an_earlier_checkpoint_of_the_same_run_leaves_every_side_as_it_is(root):
    data = create("aloha", root=root, val_fraction=0.25, test_fraction=0.25)
    state = data.state_dict()
    Recording(root).up_to(24)
    data.refresh()
    sides = data.table.split.tolist()
    data.load_state_dict(state)
    assert data.table.split.tolist() == sides


def test_the_last_batch_is_still_within_its_epoch_and_a_sanity_check_is_not(root):
    data, recording = (
        create("aloha", root=root, val_fraction=0.25),
        Recording(root, "on_train_batch_end"),
    )
    with pytest.raises(DatasetError, match="between epochs"):
        fit(data, callbacks=[recording], max_epochs=1)
    data, recording = create("aloha", root=root, **OPTIONS), Recording(root, "on_validation_end")
    fit(data, callbacks=[recording], max_epochs=2, num_sanity_val_steps=1)
    assert len(data.episodes) == 12


def test_other_encoder_weights_need_other_statistics(root):
    data = create("aloha", root=root, encoder=(encoder := torch.nn.Linear(3, 2)))
    data.setup("fit")
    torch.nn.init.ones_(encoder.weight)
    with pytest.raises(DatasetError, match="weights have changed.*stats=True"):
        data.refresh()
    assert data.refresh(stats=True) == []


def test_labels_cannot_move_a_known_episode_into_a_group_of_the_other_side(root):
    data = create(
        "aloha", root=root, labels=label(4, scene="aabb"), group_by="scene", val_fraction=0.5
    )
    data.setup("fit")
    label(4, scene="abbb")
    with pytest.raises(DatasetError, match="each group on one side, found 'b' in"):
        data.refresh()


@pytest.mark.parametrize("seed", range(4))
def test_in_a_mixture_a_new_episode_joins_a_group_that_a_later_dataset_had(root, seed):
    other = Recording(root.with_name("other")).up_to(4)
    ids = [f"{name}/episode_{number}.hdf5" for name in "ba" for number in range(4)]
    labels = write_labels("labels.csv", ids, scene="pqrswxyz")
    datasets = {"a": create("aloha", root=root), "b": create("aloha", root=other)}
    data = MixtureDataModule(
        datasets, labels=labels, group_by="scene", val_fraction=0.5, split_seed=seed
    )
    data.setup("fit")
    Recording(root).up_to(8)
    write_labels(labels, ids + [f"a/episode_{n}.hdf5" for n in range(4, 8)], scene="pqrswxyzpqrs")
    assert len(data.refresh()) == 4
    assert set(data.table.groupby("scene").split.nunique()) == {1}


@pytest.mark.parametrize("stats_from", [None, "each", "pooled"])
def test_statistics_that_a_refresh_kept_outlast_the_options_for_drawing(root, stats_from):
    ids = create("aloha", root=root).episodes
    path = write_labels("labels.csv", ids, good=[1] * 4)
    data = create("aloha", root=root, labels=path, where="good = 1", val_fraction=0)
    if stats_from:
        data = MixtureDataModule({"a": data}, stats_from=stats_from)
    assert data.stats[ACTION]["count"] == 16
    write_labels(path, ids, good=[1, 1, 0, 0])
    data.refresh()
    for name, value in [("batch_size", 8), ("balance_by", "length"), ("seed", 3)]:
        setattr(data, name, value)
        assert (len(data.episodes), data.stats[ACTION]["count"]) == (2, 16)
    data.transforms = [RelativeActions(state_columns=[0, 1])]
    assert data.stats[ACTION]["count"] == 8


def test_a_grown_split_does_not_bind_other_data_with_the_same_ids(root, tmp_path):
    data = create("aloha", root=root, val_where="length = 5 OR id = 'episode_0.hdf5'")
    data.refresh()
    other = fakes.write_aloha(tmp_path / "other", fakes.episodes([6, 6, 5, 6], cameras=0))
    restored = create("aloha", root=other, val_where=data.val_where)
    restored.load_state_dict(data.state_dict())
    assert restored.val_episodes == ["episode_0.hdf5", "episode_2.hdf5"]


def test_episodes_whose_ids_change_are_not_taken_for_new_ones(tmp_path):
    data = create("stitched", root=fakes.write_stitched(tmp_path / "a"), **OPTIONS)
    val = data.val_episodes
    fakes.write_stitched(tmp_path / "a", name="val.npz")
    with pytest.raises(DatasetError, match="the episode '0', found 'train/0'"):
        data.refresh()
    assert data.val_episodes == val
    (data := create("stitched", root=tmp_path / "a")).setup("fit")
    (tmp_path / "a/val.npz").unlink()
    with pytest.raises(DatasetError, match="the episode 'train/0', found '0'"):
        data.refresh()
