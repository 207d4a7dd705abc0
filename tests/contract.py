"""What every format promises. A format's test class inherits this and names its writer."""

import os
import pickle
import shutil
from pathlib import Path

import fakes
import numpy as np
import pytest
import torch
from choosing_contract import ChoosingContract
from export_contract import ExportContract
from fakes import ALL_ANCHORS
from helpers import Recorder, anchors, assert_same, everything, pixels, trainer
from remote_contract import RemoteContract
from torch.utils.data import DataLoader
from warm_starts import WARM

from robofeed.collate import WindowCollator
from robofeed.datamodules import create, detect
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.pipeline import Feed


def snapshot(root):
    paths = [root] if root.is_file() else root.rglob("*")
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in paths}


def copy_files(source, target, copy):
    if source.is_file():
        copy(source, target)
    else:
        shutil.copytree(source, target, copy_function=copy, dirs_exist_ok=True)


class FormatContract(ChoosingContract, ExportContract, RemoteContract):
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

    def test_a_worker_that_is_no_fork_of_ours_gives_the_same_batches(self, root):
        loader = self.module(root).predict_dataloader()
        expected = list(loader)
        options = {"sampler": loader.sampler, "batch_size": None, "collate_fn": loader.collate_fn}
        spawned = DataLoader(loader.dataset, num_workers=1, multiprocessing_context=WARM, **options)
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
