"""The part of every format's contract that chooses episodes, columns and steps."""

import shutil
from collections import Counter

import fakes
import numpy as np
import pytest
from fakes import ALL_ANCHORS
from helpers import anchors, assert_same, everything, pixels, write_labels

from robofeed.collate import WindowCollator
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.transforms import DropIdle


class ChoosingContract:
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
