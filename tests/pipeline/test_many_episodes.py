"""The state of a dataset that has too many episodes for the plain form."""

import zlib

import numpy as np
import pytest
import torch

from robofeed.episodes import DatasetError
from robofeed.pipeline import Feed
from robofeed.pipeline.packed_records import MOST_PLAIN_EPISODES, plain
from robofeed.transforms import Processor

COUNT = MOST_PLAIN_EPISODES + 1


def write(path, count=COUNT, edited=None):
    states = np.arange(2 * count, dtype=np.float32)[:, None]
    actions = -states
    if edited is not None:
        actions[2 * edited] = 0.5
    np.savez(path, states=states, actions=actions, traj_lengths=np.full(count, 2))
    return path


def feed(root, state=None, **options):
    made = Feed("stitched", root, batch_size=4, **options)
    if state:
        made.load_state_dict(state)
    return made


def first_states(made):
    return next(iter(made.train_dataloader()))["observation.state"].tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The root, its feed after one batch, the checkpoint's path, its state, and the next batch."""
    folder = tmp_path_factory.mktemp("many")
    made = feed(root := write(folder / "train.npz"), cache_dir=folder / "cache")
    first_states(made)
    torch.save(made.state_dict(), path := folder / "state.pt")
    return root, made, path, torch.load(path, weights_only=True), first_states(made)


def test_it_is_small_has_its_own_version_and_holds_what_the_plain_form_would(saved):
    _, made, path, state, _ = saved
    assert (state["robofeed_state"], path.stat().st_size < 12 * COUNT) == (2, True)
    record = plain(state["data"])
    assert list(record["episodes"]) == made.episodes
    checksum = zlib.crc32(np.array([14, 15, -14, -15], np.float32))
    assert record["episodes"][made.episodes[7]] == [2, checksum]
    assert record["split"] == {"train": made.train_episodes, "val": made.val_episodes, "test": []}


def test_one_episode_fewer_keeps_the_plain_form(tmp_path):
    state = feed(write(tmp_path / "train.npz", COUNT - 1)).state_dict()
    assert (state["robofeed_state"], len(state["data"]["episodes"])) == (1, COUNT - 1)


def test_a_run_resumes_from_it_and_from_the_plain_form(saved):
    root, _, path, state, following = saved
    (adopting := feed(root)).adopt_checkpoint(path)
    assert first_states(adopting) == following
    released = state | {"robofeed_state": 1, "data": plain(state["data"])}
    assert first_states(feed(root, released)) == following
    assert isinstance(Processor.from_checkpoint(path), Processor)


def test_changes_are_named_and_known_episodes_keep_their_side(saved, tmp_path):
    _, made, _, state, _ = saved
    root = write(tmp_path / "train.npz", COUNT + 1, edited=7)
    changed = feed(root, state, allow_data_change=True)
    added, edited = changed.episodes[-1], made.episodes[7]
    assert changed.changes()[:2] == [f"episodes added: {added!r}", f"episodes edited: {edited!r}"]
    assert [i for i in changed.val_episodes if i != added] == made.val_episodes


def test_another_split_is_refused_and_its_leak_pointed_out(saved):
    other = feed(saved[0], saved[3], split_seed=1)
    with pytest.raises(DatasetError, match="episodes moved to another split"):
        first_states(other)
    with pytest.warns(UserWarning, match="was trained on these val episodes"):
        other.val_dataloader()


def test_a_changed_label_is_named(saved, tmp_path):
    root, first, labels = saved[0], saved[1].episodes[0], tmp_path / "labels.csv"
    labels.write_text(f"id,grade\n{first},1\n")
    state = feed(root, labels=labels).state_dict()
    labels.write_text(f"id,grade\n{first},2\n")
    expected = [f"labels changed: 'grade' of {first!r} was 1 and is 2"]
    assert feed(root, state, labels=labels).changes() == expected


def test_a_damaged_record_is_an_error(saved):
    root, _, _, state, _ = saved
    data = state["data"] | {"packed": state["data"]["packed"] | {"sides": "cut"}}
    with pytest.raises(DatasetError, match="a record of its episodes, found a damaged one"):
        feed(root, state | {"data": data}).changes()
