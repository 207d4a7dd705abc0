import fakes
import h5py
import numpy as np
import pytest
from contract import FormatContract
from fakes.d4rl import flat_arrays, write_d4rl, write_ogbench
from helpers import CAMERA, all_samples, anchors, assert_same, pixels
from transitions import TransitionContract, steps_of, transitions

from robofeed.collate import TransitionCollator
from robofeed.datamodules import create, detect
from robofeed.episodes import ACTION, DONE, STATE, TRUNCATED, DatasetError

DATA = fakes.episodes([2, 3, 2])
ARRAYS = flat_arrays(DATA)
EVERY_STEP = [
    (e, t, e, t + 1, e != 1 and t == 1) for e, own in enumerate(DATA) for t in range(len(own))
]
# Without a final observation, a timeout loses its step, and a terminal step repeats its own.
WITHOUT_NEXT = [(e, t, e, t + 1 - done, done) for e, t, *_, done in EVERY_STEP if (e, t) != (1, 2)]


class TestD4rl(FormatContract, TransitionContract):
    name = "d4rl"


def flags(root, name, **options):
    module = create("d4rl", root=root, **options)
    return [module.episode(episode)[name].astype(int).tolist() for episode in module.episodes]


@pytest.mark.parametrize("compression", ["gzip", None])
def test_flags_and_rewards_may_be_columns_of_floats(tmp_path, compression):
    columns = {
        key: ARRAYS[key][:, None].astype(">f4") for key in ("rewards", "terminals", "timeouts")
    }
    root = write_d4rl(tmp_path, DATA, compression, next_observations=None, **columns)
    batch = transitions("d4rl", root)
    assert steps_of(batch) == WITHOUT_NEXT
    assert batch.rewards.tolist() == [[e + t / 16] for e, t, *_ in WITHOUT_NEXT]
    assert not [name for name in create("d4rl", root=root).features if "metadata" in name]


def test_without_timeouts_a_step_limit_ends_episodes(tmp_path, caplog):
    root = write_d4rl(tmp_path, DATA, timeouts=None, next_observations=None)
    assert steps_of(transitions("d4rl", root, max_episode_steps=3)) == WITHOUT_NEXT
    assert flags(root, TRUNCATED, max_episode_steps=3) == [[0, 0], [0, 0, 1], [0, 0]]
    assert "max_episode_steps" not in caplog.text
    assert flags(root, DONE) == [[0, 1], [0, 0, 0, 0, 1]]
    assert "give that as `max_episode_steps`" in caplog.text


def test_without_timeouts_a_jump_of_the_observations_ends_an_episode(tmp_path, caplog):
    assert steps_of(transitions("d4rl", write_d4rl(tmp_path, DATA, timeouts=None))) == EVERY_STEP
    assert "1 rows without a flag, first at row 4" in caplog.text


def test_without_terminals_nothing_is_done_and_trailing_steps_are_an_episode(tmp_path):
    timeouts = np.arange(7) == 1
    root = write_d4rl(tmp_path, DATA[:2], terminals=None, timeouts=timeouts[:5])
    assert detect(root) == "d4rl"
    assert steps_of(transitions("d4rl", root)) == [(*own[:4], 0) for own in EVERY_STEP[:5]]
    assert flags(root, TRUNCATED) == [[0, 1], [0, 0, 1]]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"terminals": np.zeros(6)}, "'terminals': expected 7 flags, one per action, found .6,."),
        ({"timeouts": np.full(7, np.nan)}, "'timeouts': expected 0 or 1, found nan in row 0"),
        ({"observations": np.zeros((8, 3))}, "'observations': expected 7 rows.*found 8"),
        ({"next_observations": np.zeros((6, 3))}, "'next_observations': expected 7 rows.*found 6"),
        ({"actions": None}, "expected the arrays 'observations' and 'actions', found 'images/0'"),
    ],
)
def test_arrays_that_do_not_fit_are_named(tmp_path, changed, message):
    with pytest.raises(DatasetError, match=f"hopper.hdf5: .*{message}"):
        transitions("d4rl", write_d4rl(tmp_path, DATA, **changed))


def test_rows_that_were_never_written_are_no_zeros(tmp_path):
    with h5py.File(write_d4rl(tmp_path, DATA, rewards=None) / "hopper.hdf5", "r+") as file:
        file.create_dataset("rewards", (7,), "f4", chunks=(2,))[:2] = 1
    with pytest.raises(DatasetError, match="'rewards': expected 4 written chunks, found 1"):
        transitions("d4rl", tmp_path)


def test_a_folder_of_several_files_is_neither_detected_nor_joined(tmp_path):
    for name in ("a", "b"):
        write_ogbench(tmp_path / f"{name}.npz", DATA)
    assert not create("d4rl", root=tmp_path).reader_class.recognizes(tmp_path)
    with pytest.raises(DatasetError, match="found 'a.npz', 'b.npz'. Point `root` at the file"):
        all_samples("d4rl", tmp_path)


def test_ogbenchs_last_row_is_no_step_and_no_success(tmp_path):
    path = write_ogbench(tmp_path / "cube-v0.npz", DATA)
    assert detect(path) == "d4rl"
    batch = transitions("d4rl", path, keys={"next.reward": TRUNCATED})
    assert steps_of(batch) == [(*own[:4], 0) for own in EVERY_STEP]
    assert batch.rewards.ravel().tolist() == [0, 1, 0, 0, 1, 0, 1]
    assert batch.actions[:, 0].tolist() == ARRAYS["actions"].tolist()
    assert flags(path, DONE, layout="d4rl") == [[0, 0, 1], [0, 0, 0, 1], [0, 0, 1]]


@pytest.mark.parametrize("root", ["cube-v0.npz", ""])
def test_ogbenchs_val_file_is_the_stored_split_and_its_frames_are_a_camera(tmp_path, root):
    write_ogbench(tmp_path / "cube-v0.npz", DATA, visual=True)
    write_ogbench(tmp_path / "cube-v0-val.npz", DATA[:1], visual=True)
    module = create("d4rl", root=tmp_path / root, keys={STATE: "qpos"}, normalize={})
    assert (module.val_episodes, len(module.train_episodes)) == (["val/0"], 3)
    batch = next(iter(module.val_dataloader()))
    assert anchors(batch) == [(3, 0), (3, 1)]
    assert (pixels(batch[CAMERA][:, 0]) == DATA[0].frames[0]).all()
    assert batch[ACTION][:, 0].tolist() == DATA[0].actions.tolist()


def test_an_archive_with_rewards_has_d4rls_rows_and_its_masks_say_what_is_done(tmp_path):
    arrays = {key: values for key, values in ARRAYS.items() if "images" not in key}
    np.savez(tmp_path / "plain.npz", **arrays)
    ends = arrays.pop("timeouts") | arrays["terminals"]
    np.savez(tmp_path / "masked.npz", **arrays | {"terminals": ends, "masks": ~arrays["terminals"]})
    for name in ("plain.npz", "masked.npz"):
        assert steps_of(transitions("d4rl", tmp_path / name)) == EVERY_STEP


def test_ogbench_gives_transitions_without_rewards_and_states(tmp_path):
    path = write_ogbench(tmp_path / "cube-v0.npz", DATA, visual=True)
    with pytest.raises(DatasetError, match="'qpos'. If it is stored.*set use_reward=False"):
        transitions("d4rl", path)
    with pytest.raises(DatasetError, match="'qpos'. If it is stored.*use_state=False"):
        all_samples("d4rl", path, collate=TransitionCollator(1, use_reward=False))
    collate = TransitionCollator(1, use_img=True, use_state=False, use_reward=False)
    actions, conditions = all_samples("d4rl", path, collate=collate)
    assert actions[:, 0].tolist() == ARRAYS["actions"].tolist()
    assert (pixels(conditions["rgb"][:, 0]) == ARRAYS["images/0"]).all()
    assert (pixels(conditions["next_rgb"][:, 0]) == ARRAYS["next_images/0"]).all()


def test_ogbenchs_compact_arrays_keep_each_last_transition(tmp_path):
    arrays = dict(np.load(path := write_ogbench(tmp_path / "cube-v0.npz", DATA)))
    is_final, masks = arrays["terminals"] == 1, np.arange(10) != 3
    arrays |= {"valids": ~is_final, "terminals": is_final | np.roll(is_final, -1)}
    np.savez(path, **arrays, masks=masks, rewards=-1.0 * masks)
    assert steps_of(transitions("d4rl", path)) == [(*s[:4], s[:2] == (1, 0)) for s in EVERY_STEP]


def test_masks_of_pictures_are_no_flags(tmp_path):
    root = write_d4rl(tmp_path, DATA, masks=np.zeros((7, 2, 2), bool))
    assert steps_of(transitions("d4rl", root)) == EVERY_STEP


def test_goals_without_a_reset_are_each_done_even_at_a_timeout(tmp_path):
    """As in antmaze, which goes on at the goal until its time is up."""
    terminals = np.isin(np.arange(7), [3, 4])
    ends = {"terminals": terminals, "timeouts": np.isin(np.arange(7), [1, 4])}
    batch = transitions("d4rl", write_d4rl(tmp_path, DATA, next_observations=None, **ends))
    expected = [(0, 0, 0, 1, 0), (1, 0, 1, 1, 0), (1, 1, 1, 1, 1), (1, 2, 1, 2, 1), (2, 0, 2, 1, 0)]
    assert steps_of(batch) == expected


def test_plain_frames_in_a_bucket_are_fetched_by_rows(tmp_path, s3):
    root = write_d4rl(tmp_path, DATA, None, **{"next_images/0": None})
    remote = {"root": s3.upload(root), "storage_options": s3.options}
    assert_same(transitions("d4rl", use_img=True, **remote), transitions("d4rl", root, True))


def with_link(root, key):
    with h5py.File(write_d4rl(root, DATA) / "hopper.hdf5", "r+") as file:
        del file[key]
        file[key] = h5py.ExternalLink("other.bin", key)
    return root


@pytest.mark.parametrize(
    "key", ["observations", "next_observations", "rewards", "terminals", "timeouts"]
)
def test_a_linked_or_pickled_array_does_not_pass_for_an_absent_one(tmp_path, key):
    with pytest.raises(DatasetError, match=f"'{key}': expected data in.*a link to 'other.bin"):
        transitions("d4rl", with_link(tmp_path / "linked", key))
    np.savez(tmp_path / "pickled.npz", **ARRAYS | {key: ARRAYS[key].astype(object)})
    with pytest.raises(DatasetError, match=f"'{key}': expected numbers, found object"):
        transitions("d4rl", tmp_path / "pickled.npz")


def test_a_link_that_is_not_needed_is_named(tmp_path, caplog):
    assert steps_of(transitions("d4rl", with_link(tmp_path, "images"))) == EVERY_STEP
    assert "left out 'images'" in caplog.text and "a link to 'other.bin:images'" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"), [(7, "7 written chunks, found 6"), (6, "7 rows, one per action, found 6")]
)
def test_a_cameras_missing_next_frames_fail_at_setup(tmp_path, rows, message):
    key, shape = "next_images/0", ARRAYS["images/0"].shape[1:]
    with h5py.File(write_d4rl(tmp_path, DATA, **{key: None}) / "hopper.hdf5", "r+") as file:
        file.create_dataset(key, (rows, *shape), "u1", chunks=(1, *shape))[:6] = ARRAYS[key][:6]
    with pytest.raises(DatasetError, match=f"'{key}': expected {message}"):
        create("d4rl", root=tmp_path, collate=TransitionCollator(1, use_img=True)).setup("fit")
    assert steps_of(transitions("d4rl", tmp_path)) == EVERY_STEP


@pytest.mark.parametrize("key", ["masks", "valids"])
def test_ogbenchs_flags_of_another_length_are_refused(tmp_path, key):
    ends = np.arange(6) % 3 == 2
    flags = {"terminals": ends, "masks": np.ones(6), "valids": ~ends}
    flags[key] = flags[key][:-1]
    np.savez(tmp_path / "a.npz", observations=np.ones((6, 2)), actions=np.ones((6, 2)), **flags)
    with pytest.raises(DatasetError, match=rf"'{key}': expected 6 flags, one per action.*\(5,\)"):
        module = create("d4rl", root=tmp_path)
        module.episode(module.episodes[0])["next.done"]


def test_masks_that_overrule_terminals_are_named(tmp_path, caplog):
    terminals = flat_arrays()["terminals"]
    create("d4rl", root=write_d4rl(tmp_path, masks=~terminals)).setup("fit")
    assert "disagree" not in caplog.text
    create("d4rl", root=write_d4rl(tmp_path, masks=np.ones(len(terminals)))).setup("fit")
    assert f"'masks' and 'terminals' disagree in {terminals.sum()} rows" in caplog.text


def test_masks_of_discounts_matter_only_to_the_flags(tmp_path):
    module = create("d4rl", root=write_d4rl(tmp_path, masks=np.full(78, 0.99)))
    assert module.episode("0")["action"].tolist() == fakes.action(0, np.arange(5)).tolist()
    with pytest.raises(DatasetError, match="'masks': expected 0 or 1"):
        module.episode("0")["next.done"]
