"""What every format promises. A format's test class inherits this and names its writer."""

import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from helpers import Recorder, anchors, assert_same, everything, pixels, trainer, write_labels
from torch.utils.data import DataLoader

from robofeed.collate import WindowCollator
from robofeed.datamodules import create, detect
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.pipeline import Feed
from robofeed.transforms import DropIdle

ALL_ANCHORS = [(e, t) for e, length in enumerate(fakes.LENGTHS) for t in range(length)]


def snapshot(root):
    paths = [root] if root.is_file() else root.rglob("*")
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def copy_files(source, target, copy):
    if source.is_file():
        copy(source, target)
    else:
        shutil.copytree(source, target, copy_function=copy, dirs_exist_ok=True)


class FormatContract:
    name: str
    has_state = True
    cameras = ("0", "1")

    def write(self, root, data=None):
        return fakes.WRITERS[self.name](root, data)

    @pytest.fixture(scope="class")
    @classmethod
    def root(cls, tmp_path_factory):
        return cls().write(tmp_path_factory.mktemp(cls.name) / "données [1] x")

    def module(self, root, **options):
        return create(self.name, root=root, **options)

    def test_is_detected(self, root):
        assert detect(root) == self.name

    def test_attributes_are_readable_before_setup(self, root):
        module = self.module(root)
        assert len(set(module.episodes)) == len(fakes.LENGTHS)
        assert not any(str(root) in episode for episode in module.episodes)
        assert (module.state_dim, module.action_dim) == (3 * self.has_state, 2)
        assert type(module.state_dim) is type(module.action_dim) is int
        assert module.features[f"observation.images.{self.cameras[0]}"].shape == (*fakes.SIZE, 3)

    def test_the_constructor_touches_no_file_and_a_missing_root_is_named(self, tmp_path):
        module = self.module(tmp_path / "absent")
        with pytest.raises(DatasetError, match="absent: root: expected a file or folder"):
            module.setup("fit")

    def test_an_empty_folder_is_an_error(self, tmp_path):
        with pytest.raises(DatasetError, match=tmp_path.name):
            self.module(tmp_path).setup("fit")

    @pytest.mark.parametrize("image_dtype", ["float32", "uint8"])
    def test_every_window_holds_exactly_its_own_steps(self, root, image_dtype):
        collate = WindowCollator(obs_steps=3, action_steps=4, stride=2, action_offset=-1)
        module = self.module(root, collate=collate, normalize={}, image_dtype=image_dtype)
        batch = everything(module.predict_dataloader())
        assert anchors(batch) == ALL_ANCHORS
        assert batch[ACTION].dtype == torch.float32
        for row, (e, t) in enumerate(ALL_ANCHORS):
            past, future = t + np.array([-4, -2, 0]), t + np.array([-1, 1, 3, 5])
            seen, done = (steps.clip(0, fakes.LENGTHS[e] - 1) for steps in (past, future))
            assert batch[ACTION][row].tolist() == fakes.action(e, done).tolist()
            assert batch["action_is_pad"][row].tolist() == (future != done).tolist()
            if self.has_state:
                assert batch[STATE][row].tolist() == fakes.state(e, seen).tolist()
            for number, camera in enumerate(self.cameras):
                images = batch[f"observation.images.{camera}"]
                assert images.dtype == getattr(torch, image_dtype)
                assert (pixels(images[row]) == [fakes.frame(e, s, number) for s in seen]).all()
                assert (
                    batch[f"observation.images.{camera}_is_pad"][row].tolist()
                    == (past < 0).tolist()
                )

    def test_splits_are_disjoint_and_loaders_keep_to_them(self, root):
        module = self.module(root, val_fraction=0.25, test_fraction=0.15, batch_size=1)
        splits = [module.train_episodes, module.val_episodes, module.test_episodes]
        assert [len(split) for split in splits] == [7, 3, 2]
        assert sorted(episode for split in splits for episode in split) == sorted(module.episodes)
        loaders = [module.train_dataloader(), module.val_dataloader(), module.test_dataloader()]
        for split, loader in zip(splits, loaders, strict=True):
            expected = [(e, t) for e, t in ALL_ANCHORS if module.episodes[e] in split]
            assert sorted(anchors(everything(loader))) == expected

    def test_statistics_come_from_training_episodes_only(self, root):
        module = self.module(root, val_fraction=0.5)
        kept = [module.episodes.index(episode) for episode in module.train_episodes]
        actions = np.concatenate([fakes.action(e, np.arange(fakes.LENGTHS[e])) for e in kept])
        actions = actions.astype(np.float64)
        mean, std = actions.mean(0), actions.std(0, ddof=1)
        np.testing.assert_allclose(module.stats[ACTION]["mean"], mean, rtol=1e-12)
        np.testing.assert_allclose(module.stats[ACTION]["std"], std, rtol=1e-12)
        batch = everything(module.val_dataloader())
        raw = fakes.action(batch["episode_index"].numpy(), batch["frame_index"].numpy())
        np.testing.assert_allclose(batch[ACTION][:, 0], (raw - mean) / std, atol=1e-5)

    def test_episodes_are_chosen_before_the_split(self, root):
        ids = self.module(root).episodes
        module = self.module(
            root, exclude=[ids[1]], max_episodes=4, val_fraction=0.25, normalize={}
        )
        assert module.episodes == [ids[0], *ids[2:5]]
        assert len(module.val_episodes) == 1
        assert set(everything(module.predict_dataloader())[ACTION][:, 0, 0].tolist()) == {
            0,
            -2,
            -3,
            -4,
        }

    def test_cameras_are_chosen_ordered_and_resized(self, root):
        names = [f"observation.images.{camera}" for camera in reversed(self.cameras)]
        module = self.module(root, cameras=self.cameras[::-1], image_size=(6, 8))
        batch = next(iter(module.predict_dataloader()))
        assert [key for key in batch if key in names] == names
        assert batch[names[-1]].shape == (32, 1, 3, 6, 8)
        assert pixels(batch[names[-1]])[6, 0, -1, -1].tolist() == fakes.frame(1, 1)[-1, -1].tolist()
        blind = next(iter(self.module(root, cameras=[]).predict_dataloader()))
        assert not [key for key in blind if "images" in key]
        with pytest.raises(DatasetError, match=f"expected 'wirst', found '{self.cameras[0]}'"):
            self.module(root, cameras=["wirst"]).setup("fit")

    def test_keys_select_columns(self, root):
        keys = {STATE: ["action[1]", "action[0:1]"], ACTION: "action[-1]"}
        batch = self.served(self.module(root, keys=keys, normalize={}))
        assert batch[STATE][:, 0].tolist() == [[t + 0.5, -e] for e, t in ALL_ANCHORS]
        assert batch[ACTION][:, 0].tolist() == [[t + 0.5] for _, t in ALL_ANCHORS]

    @pytest.mark.parametrize("cache_frames", [False, True])
    def test_shift_takes_other_steps_and_shortens_episodes(self, root, cache_frames):
        camera = f"observation.images.{self.cameras[0]}"
        options = {"keys": {STATE: ACTION}, "shift": {ACTION: 1, camera: -1}, "normalize": {}}
        module = self.module(
            root, collate=WindowCollator(1, 2), cache_frames=cache_frames, **options
        )
        batch = self.served(module)
        kept = [(e, t) for e, t in ALL_ANCHORS if 0 < t < fakes.LENGTHS[e] - 1]
        assert batch[STATE][:, 0].tolist() == [fakes.action(e, t).tolist() for e, t in kept]
        later = [fakes.action(e, np.minimum([t + 1, t + 2], fakes.LENGTHS[e] - 1)) for e, t in kept]
        assert batch[ACTION].tolist() == np.array(later).tolist()
        assert (pixels(batch[camera][:, 0]) == [fakes.frame(e, t - 1) for e, t in kept]).all()
        assert module.stats[ACTION]["min"][1] == 2.5
        assert len(module.episodes) == len(fakes.LENGTHS) - 2

    def test_idle_anchors_are_dropped(self, tmp_path):
        data = fakes.episodes([6, 2])
        data[0].actions[2:4] = data[0].actions[1]
        module = self.module(self.write(tmp_path, data), transforms=[DropIdle(feature=ACTION)])
        assert anchors(self.served(module)) == [(0, 0), (0, 1), (0, 4), (0, 5), (1, 0), (1, 1)]

    def test_one_episode_is_given_as_stored(self, root):
        module = self.module(root, image_size=(4, 4), shift={ACTION: 1})
        episode, camera = (
            module.episode(module.episodes[1]),
            f"observation.images.{self.cameras[0]}",
        )
        assert (episode.length, set(episode)) == (8, set(module.features))
        assert episode[ACTION].tolist() == fakes.action(1, np.arange(1, 9)).tolist()
        assert (episode[camera] == [fakes.frame(1, t) for t in range(8)]).all()
        assert (episode.read(camera, [-1, 2]) == [fakes.frame(1, 7), fakes.frame(1, 2)]).all()
        with pytest.raises(DatasetError, match="found 'nowhere'"):
            module.episode("nowhere")

    def labelled(self, root, **options):
        """Episode e succeeded unless 4 divides e, is of operator e // 3, and has the weight e % 3."""
        numbers = range(len(fakes.LENGTHS))
        columns = {"success": [e % 4 > 0 for e in numbers], "operator": [e // 3 for e in numbers]}
        columns |= {"kind": ["ab"[e < 4] for e in numbers], "weight": [e % 3 for e in numbers]}
        labels = write_labels("labels.csv", self.module(root).episodes, **columns)
        return self.module(root, labels=labels, cameras=[], normalize={}, **options)

    def numbers(self, loader):
        return (-everything(loader)[ACTION][:, 0, 0]).int().tolist()

    def test_the_table_has_a_row_for_each_episode_and_decodes_no_image(self, root):
        module = self.labelled(root, val_fraction=0.25)
        table = module.table
        assert table.columns[:3].tolist() == ["id", "length", "split"]
        assert (table.id.tolist(), table.length.tolist()) == (module.episodes, list(fakes.LENGTHS))
        assert table.id[table.split == "val"].tolist() == module.val_episodes
        assert table.success.tolist() == [False, True, True, True] * 3
        plain = self.module(root)
        assert len(plain.table) == 12
        assert not set(plain.data.cameras) & set(plain.data._columns)

    @pytest.mark.parametrize(
        "where", ["success AND length > 6", lambda table: table.success & (table.length > 6)]
    )
    def test_where_applies_before_the_split_and_the_statistics(self, root, where):
        module = self.labelled(root, where=where, val_fraction=0.2)
        ids = self.module(root).episodes
        assert module.episodes == module.table.id.tolist() == [ids[e] for e in (1, 3, 6, 9, 11)]
        assert len(module.val_episodes) == 1
        assert set(self.numbers(module.predict_dataloader())) == {1, 3, 6, 9, 11}
        trained = [ids.index(episode) for episode in module.train_episodes]
        assert module.stats[ACTION]["count"] == sum(fakes.LENGTHS[e] for e in trained)
        module.max_episodes = 2
        assert module.episodes == [ids[1], ids[3]]

    def test_conditions_name_the_held_out_episodes(self, root):
        module = self.labelled(root, val_where="operator = 1", test_where="operator = 3")
        assert set(self.numbers(module.val_dataloader())) == {3, 4, 5}
        assert set(self.numbers(module.test_dataloader())) == {9, 10, 11}
        assert len(module.train_episodes) == 6

    def test_a_hashed_split_stays_put(self, root):
        whole = self.module(root, split_method="hash", val_fraction=0.5)
        fewer = self.module(
            root, split_method="hash", val_fraction=0.5, exclude=whole.episodes[::3]
        )
        assert 0 < len(fewer.val_episodes) < 8
        assert fewer.val_episodes == [e for e in whole.val_episodes if e in fewer.episodes]

    def test_groups_strata_and_folds(self, root):
        table = self.labelled(root, group_by="operator", val_fraction=0.5).table
        assert sorted(table[table.split == "val"].operator.value_counts()) == [3, 3]
        table = self.labelled(root, stratify_by="kind", val_fraction=0.25).table
        assert sorted(table[table.split == "val"].kind) == ["a", "a", "b"]
        folds = [self.module(root, fold=(k, 4)).val_episodes for k in range(4)]
        assert list(map(len, folds)) == [3] * 4
        assert sorted(e for fold in folds for e in fold) == sorted(table.id)

    def test_values_are_balanced_and_steps_weighted(self, root):
        options = {"val_fraction": 0, "batch_size": 6}
        drawn = self.numbers(self.labelled(root, balance_by="kind", **options).train_dataloader())
        assert Counter(e < 4 for e in drawn) == {True: 39, False: 39}
        drawn = self.numbers(self.labelled(root, weight_by="weight", **options).train_dataloader())
        mass = np.array(fakes.LENGTHS) * (np.arange(12) % 3)
        assert not {0, 3, 6, 9} & set(drawn)
        expected = np.arange(12) % 3 * 78 / mass.sum()
        counts = np.bincount(drawn, minlength=12)
        assert (np.floor(expected) * fakes.LENGTHS <= counts).all()
        assert (counts <= np.ceil(expected) * fakes.LENGTHS).all()

    def test_refresh_takes_in_new_episodes_and_keeps_sides_and_statistics(self, tmp_path):
        root = self.write(tmp_path / "data", fakes.episodes(fakes.LENGTHS[:6]))
        module = self.module(root, val_fraction=0.5, batch_size=1)
        val, before = module.val_episodes, everything(module.predict_dataloader())
        old = module.episodes
        shutil.rmtree(root, ignore_errors=True)  # A file is replaced instead.
        self.write(tmp_path / "data")
        assert module.refresh() == module.episodes[6:] == self.module(root).episodes[6:]
        assert [episode for episode in module.val_episodes if episode in old] == val
        after = everything(module.predict_dataloader())
        assert anchors(after) == ALL_ANCHORS
        assert_same({key: values[: len(before[ACTION])] for key, values in after.items()}, before)
        assert module.refresh(stats=True) == []
        trained = [module.episodes.index(episode) for episode in module.train_episodes]
        assert module.stats[ACTION]["count"] == sum(fakes.LENGTHS[e] for e in trained)

    def test_several_roots_are_joined(self, root, tmp_path):
        other = self.write(tmp_path / "more", fakes.episodes([4, 2]))
        module = self.module([root, other], normalize={})
        assert len(set(module.episodes)) == len(fakes.LENGTHS) + 2
        batch = everything(module.predict_dataloader())
        stored = [(-a, b - 0.5) for a, b in batch[ACTION][:, 0].tolist()]
        assert stored == ALL_ANCHORS + [(0, t) for t in range(4)] + [(1, 0), (1, 1)]
        green = pixels(batch[f"observation.images.{self.cameras[0]}"])[:, 0, -1, -1, 1]
        assert green.tolist() == [5 + 10 * t for _, t in stored]

    def test_nan_names_its_episode_feature_and_step(self, tmp_path):
        data = fakes.episodes([4, 6, 5])
        data[1].actions[3, 1] = np.nan
        module = self.module(self.write(tmp_path / "data", data), normalize={})
        with pytest.raises(DatasetError) as error:
            module.setup("fit")
        assert f"episode {module.episodes[1]!r}, feature 'action', step 3" in str(error.value)

    def test_rewritten_data_is_not_served_from_the_cache(self, tmp_path):
        for shift in (0, 7):
            data = fakes.episodes([4, 6])
            data[1].actions += shift
            module = self.module(self.write(tmp_path / "data", data), val_fraction=0, normalize={})
            assert module.stats[ACTION]["max"][1] == 5.5 + shift
            assert everything(module.predict_dataloader())[ACTION].max() == 5.5 + shift

    def test_an_edit_of_the_same_size_and_time_and_a_retargeted_link_are_noticed(self, tmp_path):
        old, new = self.two_versions(tmp_path)
        expected = [self.served(self.module(root, normalize={})) for root in (old, new)]
        (link := tmp_path / "link").symlink_to(new)
        assert_same(self.served(self.module(link, normalize={})), expected[1])
        link.unlink()
        link.symlink_to(old)
        assert_same(self.served(self.module(link, normalize={})), expected[0])
        copy_files(new, old, shutil.copy2)
        assert_same(self.served(self.module(old, normalize={})), expected[1])

    @pytest.mark.parametrize("change", ["replace", "overwrite", "remove", "swap"])
    @pytest.mark.parametrize("when", ["listed", "set up", "read"])
    def test_a_change_during_a_run_gives_the_old_data_or_an_error(self, tmp_path, change, when):
        old, new = self.two_versions(tmp_path)
        expected = self.served(self.module(old, normalize={}, cache_dir=tmp_path / "other"))
        module = self.module(old, normalize={})
        assert len(module.episodes) == 2
        if when != "listed":
            module.setup("fit")
        if when == "read":
            self.served(module)
        if change == "swap":
            old.rename(tmp_path / "away")
            new.rename(old)
        elif change == "remove":
            old.rename(tmp_path / "away")
        else:
            copy_files(new, old, os.replace if change == "replace" else shutil.copy2)
        try:
            assert_same(self.served(module), expected)
        except DatasetError as error:
            assert "the one that this run started with" in str(error)
        if change in ("swap", "remove"):
            shutil.rmtree(old, ignore_errors=True)  # A file is replaced instead.
            (tmp_path / "away").rename(old)
            assert_same(self.served(self.module(old, normalize={})), expected)

    def test_other_rights_and_a_hard_link_during_a_run_are_no_change(self, tmp_path):
        module = self.module(root := self.write(tmp_path / "data", fakes.episodes([4, 6])))
        module.setup("fit")
        for path in filter(Path.is_file, root.rglob("*")):
            path.chmod(0o400)
        expected = self.served(module)
        copy_files(root, tmp_path / "backup", os.link)
        assert_same(self.served(module), expected)

    def served(self, module):
        return everything(module.predict_dataloader())

    def two_versions(self, folder):
        """Other values in files of the same names and times and, unless they compress, sizes."""
        other = [
            fakes.Episode(e.states + 1, e.actions + 1, [frames + 1 for frames in e.frames])
            for e in fakes.episodes([4, 6])
        ]
        roots = (
            self.write(folder / "old", fakes.episodes([4, 6])),
            self.write(folder / "new", other),
        )
        for path in folder.rglob("*"):
            os.utime(path, (1e9, 1e9))
        return roots

    def test_added_and_removed_episodes_are_noticed(self, tmp_path):
        for lengths in ([4, 6], [4, 6, 3], [4]):
            shutil.rmtree(tmp_path / "data", ignore_errors=True)
            root = self.write(tmp_path / "data", fakes.episodes(lengths))
            module = self.module(root, val_fraction=0)
            assert module.stats[ACTION]["min"][0] == 1 - len(lengths)
            assert len(anchors(everything(module.predict_dataloader()))) == sum(lengths)

    def test_editing_a_batch_changes_neither_later_ones_nor_the_files(self, root):
        before, module = snapshot(root), self.module(root, normalize={}, image_dtype="uint8")
        expected = everything(module.predict_dataloader())
        for batch in module.predict_dataloader():
            for tensor in batch.values():
                tensor.zero_()
        assert_same(everything(module.predict_dataloader()), expected)
        assert snapshot(root) == before

    def test_forked_workers_and_a_pickled_dataset_give_the_same_batches(self, root):
        loader = self.module(root, num_threads=1).predict_dataloader()
        expected = list(loader)
        assert_same(list(self.module(root, num_workers=2).predict_dataloader()), expected)
        copy = pickle.loads(pickle.dumps(loader.dataset))
        assert_same([copy[request] for request in loader.sampler], expected)

    def test_a_spawned_worker_gives_the_same_batches(self, root):
        loader = self.module(root).predict_dataloader()
        expected = list(loader)
        options = {"sampler": loader.sampler, "batch_size": None, "collate_fn": loader.collate_fn}
        spawned = DataLoader(
            loader.dataset, num_workers=1, multiprocessing_context="spawn", **options
        )
        assert_same(list(spawned), expected)

    def test_a_feed_gives_the_same_split_statistics_and_batches(self, root):
        options = {"root": root, "val_fraction": 0.25, "batch_size": 8}
        module, feed = self.module(**options), Feed(self.name, **options)
        assert feed.val_episodes == module.val_episodes == Feed(**options).val_episodes
        for loader in ("train_dataloader", "val_dataloader"):
            assert_same(list(getattr(feed, loader)()), list(getattr(module, loader)()))
        assert feed.state_dict() == module.state_dict()

    def test_a_trainer_runs_all_four_stages(self, root):
        options = {"val_fraction": 0.2, "test_fraction": 0.2, "batch_size": 8}
        module, model, run = self.module(root, **options), Recorder(), trainer(max_epochs=1)
        run.fit(model, module)
        run.test(model, module, verbose=False)
        run.predict(model, module)
        fresh = self.module(root, **options)
        for stage, batches in model.seen.items():
            assert_same(batches, list(getattr(fresh, f"{stage}_dataloader")()))
