import json
from pathlib import Path

import fakes
import h5py
import numpy as np
import pytest
from contract import FormatContract
from fakes.arrays import (
    write_file,
)
from helpers import (
    CAMERA,
    all_samples,
    anchors,
    assert_colours,
    pixels,
)

from robofeed.cli import main
from robofeed.collate import TransitionCollator, WindowCollator
from robofeed.datamodules import create, detect
from robofeed.episodes import ACTION, STATE, DatasetError
from robofeed.formats import registry
from robofeed.formats.aloha import AlohaReader

DATA = fakes.episodes([4, 6], cameras=1)
FRAMES = np.concatenate([episode.frames[0] for episode in DATA])
KEYS = {STATE: "x", ACTION: "u"}
WITH_TASK = WindowCollator(features=["task"])
SAVES = {"h5": None, "npz": np.savez, "zipped.npz": np.savez_compressed}


class TestArrays(FormatContract):
    name = "arrays"


def write(root, more=lambda episode: {}, suffix="h5", **options):
    for number, episode in enumerate(DATA):
        arrays = {"x": episode.states, "u": episode.actions} | more(episode)
        write_file(root / f"{number}.{suffix}", arrays, save=SAVES[suffix], **options)
    return root


def samples(root, keys=(), **options):
    return all_samples("arrays", root, keys=KEYS | dict(keys), **options)


class TestDetection:
    @pytest.mark.parametrize("suffix", SAVES)
    def test_files_with_any_names(self, tmp_path, suffix):
        assert detect(write(tmp_path, suffix=suffix)) == "arrays"

    @pytest.mark.parametrize("suffix", ["h5", "npz"])
    def test_episodes_with_the_names_of_offline_rl(self, tmp_path, suffix):
        for number, episode in enumerate(DATA):
            arrays = {"observations": episode.states, "actions": episode.actions}
            arrays |= {"rewards": np.ones(len(episode)), "terminals": np.zeros(len(episode), bool)}
            write_file(tmp_path / f"episode_{number}.{suffix}", arrays)
        assert detect(tmp_path) == "arrays"

    def test_other_formats_keep_theirs(self, tmp_path):
        assert detect(fakes.write_aloha(tmp_path / "aloha", DATA)) == "aloha"
        fakes.write_stitched(tmp_path / "dppo", DATA, name="val.npz")
        assert detect(fakes.write_stitched(tmp_path / "dppo", DATA)) == "stitched"

    def test_another_packages_format_comes_first(self, tmp_path, monkeypatch):
        class Theirs(AlohaReader):
            recognizes = classmethod(lambda cls, root: True)

        entry = type("Entry", (), {"value": "theirs", "load": lambda self: Theirs})()
        monkeypatch.setattr(registry, "_plugins", lambda: {"theirs": entry})
        assert detect(write(tmp_path, suffix="npz")) == "theirs"

    @pytest.mark.parametrize(
        ("names", "shapes"),
        [
            (["all.npz"], [(9, 3), (9, 2)]),
            (["train.npz", "val.npz"], [(9, 3), (9, 2)]),
            (["step_0.npz", "step_1.npz"], [(20, 20, 3), (7,), (7,), (15,), (24,)]),
        ],
    )
    def test_what_need_not_be_one_episode_a_file_is_not_guessed_at(self, tmp_path, names, shapes):
        for name in names:
            np.savez(tmp_path / name, *map(np.ones, shapes))
        with pytest.raises(DatasetError, match="If each file is one episode, the format is 'arr"):
            detect(tmp_path)

    def test_inspect_lists_the_arrays_before_there_are_keys(self, tmp_path, capsys, caplog):
        assert (
            main(["inspect", str(write(tmp_path, lambda e: {"a/b": e.frames[0]})), "--json"]) == 0
        )
        features = json.loads(capsys.readouterr().out)["features"]
        shapes = {name: feature["shape"] for name, feature in features.items()}
        assert shapes == {"observation.images.a.b": [12, 16, 3], "u": [2], "x": [3]}
        assert "Say in `keys` which it is" in caplog.text


class TestCameras:
    @pytest.mark.parametrize("storage", ["raw", "gzip", "padded", "bytes", "variable"])
    @pytest.mark.parametrize("order", ["standard", "rgb", "bgr"])
    def test_frames_in_hdf5(self, tmp_path, storage, order):
        is_swapped = order == "bgr" or (order == "standard" and storage not in ("raw", "gzip"))
        for path, episode in zip(sorted(write(tmp_path).iterdir()), DATA, strict=True):
            with h5py.File(path, "r+") as file:
                frames = episode.frames[0][..., :: -1 if is_swapped else 1]
                fakes.write_frames(file, "obs/0/rgb", frames, storage)
        assert_colours(samples(tmp_path, channel_order=order)[CAMERA], FRAMES)

    @pytest.mark.parametrize("suffix", SAVES)
    @pytest.mark.parametrize(
        "store",
        [
            lambda frames: np.array(list(map(fakes.png, frames))),
            lambda frames: np.asfortranarray(frames),
            lambda frames: np.moveaxis(frames, -1, 1).copy(),
            lambda frames: frames.reshape(len(frames), -1),
        ],
        ids=["png", "fortran", "channels first", "flat"],
    )
    def test_exact_frames(self, tmp_path, suffix, store):
        write(tmp_path, lambda e: {"0": store(e.frames[0])}, suffix)
        batch = samples(tmp_path, raw_sizes=[(8, 8), fakes.SIZE])
        assert (pixels(batch[CAMERA][:, 0]) == FRAMES).all()

    @pytest.mark.parametrize("dtype", [h5py.vlen_dtype(np.uint8), "S576"])
    def test_flat_rows_of_bytes_need_their_size(self, tmp_path, dtype):
        expected = FRAMES * (np.arange(12) < 9)[:, None, None].astype(np.uint8)
        rows = iter(expected[..., ::-1].reshape(10, -1))
        for path, episode in zip(sorted(write(tmp_path).iterdir()), DATA, strict=True):
            with h5py.File(path, "r+") as file:
                dataset = file.create_dataset("0", (len(episode),), dtype, compression="gzip")
                for step in range(len(episode)):
                    dataset[step] = next(rows).tobytes() if dtype == "S576" else next(rows)
        with pytest.raises(DatasetError, match="'0': expected JPEG.*`raw_sizes`"):
            samples(tmp_path, {CAMERA: "0"})
        batch = samples(tmp_path, raw_sizes=[fakes.SIZE], channel_order="bgr")
        assert (pixels(batch[CAMERA][:, 0]) == expected).all()

    def test_depth_masks_and_other_steps_are_no_cameras(self, tmp_path):
        def more(episode):
            depth = np.array([fakes.png(np.full((6, 8, 1), 1000 + t, np.uint16)) for t in range(9)])
            frames = dict.fromkeys(["0", "next_image", "seg"], episode.frames[0])
            return frames | {"depth": depth[: len(episode)], "goal": episode.frames[0][-1]}

        module = create("arrays", root=write(tmp_path, more), keys=KEYS)
        assert module.data.cameras == [CAMERA]
        assert module.episode("0.h5")["depth"][:, 0, 0].tolist() == [1000, 1001, 1002, 1003]

    @pytest.mark.parametrize("frames", [5, 7])
    def test_a_video_must_have_a_frame_for_each_row(self, tmp_path, frames):
        write(tmp_path / "rows/pick [1]")
        fakes.write_numbered_video(tmp_path / "clips/rows/pick [1]/0_a.mp4", range(4))
        fakes.write_numbered_video(tmp_path / "clips/rows/pick [1]/1_b.mp4", range(frames))
        options = {"videos": {"0": "../../clips/{parent}/{folder}/{stem}_*.mp4"}}
        with pytest.raises(DatasetError, match=f"1_b.mp4: .*6 frames.*found {frames}"):
            samples(tmp_path / "rows", **options)
        batch = samples(tmp_path / "rows", skip_broken=True, **options)
        assert fakes.frame_numbers(pixels(batch[CAMERA][:, 0])).tolist() == [0, 1, 2, 3]
        assert len(samples(tmp_path / "rows", cameras=[], **options)[ACTION]) == 10

    def test_an_odd_first_video_is_the_one_that_is_skipped(self, tmp_path):
        for number, size in enumerate([(24, 32), fakes.SIZE, fakes.SIZE]):
            write_file(tmp_path / f"{number}.h5", {"state": np.ones(2), "action": np.ones(2)})
            fakes.write_video(tmp_path / f"{number}.mp4", np.zeros((2, *size, 3), np.uint8))
        module = create("arrays", root=tmp_path, videos={"a": "{stem}.mp4"}, skip_broken=True)
        assert module.episodes == ["1.h5", "2.h5"]


class TestRows:
    @pytest.mark.parametrize("suffix", SAVES)
    def test_the_final_observation_is_the_last_transitions_next(self, tmp_path, suffix):
        """Episode 0 ends by itself, and episode 1 by a timeout."""
        for number, length in enumerate([3, 4]):
            rows, is_last = np.arange(length + 1), np.arange(length) == length - 1
            arrays = {"x": fakes.state(number, rows), "u": fakes.action(number, rows[:-1])}
            arrays |= {"x2": rows, "x3": rows, "x4": rows, "rewards": rows[:-1] / 2}
            arrays |= {"terminated": is_last & (number == 0), "truncated": is_last & (number == 1)}
            arrays["eye"] = np.stack([fakes.numbered_frame(10 * number + row) for row in rows])
            path = write_file(tmp_path / f"{number}.{suffix}", arrays, save=SAVES[suffix])
            fakes.write_numbered_video(path.with_suffix(".mp4"), 100 + 10 * number + rows)
        options = {"videos": {"side": "{stem}.mp4"}, "image_dtype": "uint8"}
        batch = samples(tmp_path, collate=TransitionCollator(1, use_img=True), **options)
        steps = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (1, 3)]
        following = [fakes.state(e, t + 1).tolist() for e, t in steps]
        assert batch.conditions["next_state"][:, 0].tolist() == following
        seen = pixels(batch.conditions["next_rgb"][:, 0].unflatten(1, (2, 3)))
        numbers = [[10 * e + t + 1, 100 + 10 * e + t + 1] for e, t in steps]
        assert fakes.frame_numbers(seen).tolist() == numbers
        assert batch.dones[:, 0].tolist() == [0, 0, 1, 0, 0, 0, 0]
        batch = samples(tmp_path, collate=WindowCollator(features=["next.truncated"]))
        assert anchors(batch) == steps
        assert batch["next.truncated"].flatten().tolist() == [0, 0, 0, 0, 0, 0, 1]

    @pytest.mark.parametrize(
        ("key", "change", "name"),
        [("x", -1, STATE), ("x", 2, STATE), ("0", -1, CAMERA), ("rewards", 1, "next.reward")],
    )
    def test_another_length_is_an_error(self, tmp_path, key, change, name):
        shape = {"x": (3,), "0": (*fakes.SIZE, 3), "rewards": ()}[key]
        write(tmp_path, lambda e: {key: np.ones((len(e) + change, *shape), np.uint8)})
        message = f"0.h5: '{key}': expected 4 rows, one per action, found {4 + change}"
        with pytest.raises(DatasetError, match=message):
            samples(tmp_path, collate=WindowCollator(features=[name] * (key == "rewards")))

    @pytest.mark.parametrize("suffix", SAVES)
    def test_arrays_without_a_time_axis_or_empty(self, tmp_path, suffix):
        more = {"K": np.arange(9.0).reshape(3, 3), "seed": 7, "force": np.zeros(0), "site": "lab"}
        write(tmp_path, lambda e: more | {"cloud": np.zeros((len(e), 0))}, suffix)
        batch = samples(tmp_path, collate=WindowCollator(features=["K", "seed"]))
        assert batch["K"].reshape(10, 9).tolist() == [list(range(9))] * 10
        module = create("arrays", root=tmp_path, keys=KEYS)
        table = module.table
        assert set(module.features) == {STATE, ACTION, "K", "seed", "site"}
        assert (table.seed.tolist(), table.site.tolist()) == ([7, 7], ["lab", "lab"])
        with pytest.raises(DatasetError, match=r"'force': expected values, found the shape \(0,\)"):
            samples(tmp_path, {ACTION: ["u", "force"]})
        with pytest.raises(DatasetError, match="'K': expected 4 rows, one per action, found 3"):
            samples(tmp_path, {STATE: ["x", "K"]})

    def test_a_timeout_is_not_done_although_both_flags_are_set(self, tmp_path):
        def flags(episode):
            is_last = np.arange(len(episode)) == len(episode) - 1
            return {"dones": is_last[:, None] * 1.0, "timeouts": is_last & (len(episode) == 6)}

        def done_at(keys):
            batch = samples(tmp_path, keys, collate=WindowCollator(features=["next.done"]))
            return np.flatnonzero(batch["next.done"]).tolist()

        write(tmp_path, flags)
        assert (done_at({}), done_at({"next.done": "dones"})) == ([3], [3, 9])

    def test_a_file_of_several_episodes_is_not_taken_for_one(self, tmp_path):
        write(tmp_path, lambda e: {"terminals": np.arange(len(e)) % 4 == 3}, "npz")
        with pytest.raises(DatasetError, match="1.npz: 'terminals'.*another after row 3.*'d4rl'"):
            samples(tmp_path)
        assert len(samples(tmp_path, {"next.done": "terminals"})[ACTION]) == 10

    def test_other_keys_give_other_lengths(self, tmp_path):
        write(tmp_path, lambda e: {"v": e.actions[1:]})
        module = create("arrays", root=tmp_path, keys=KEYS)
        assert module.table.length.tolist() == [4, 6]
        module.keys = KEYS | {ACTION: "/v[0]"}
        assert module.table.length.tolist() == [3, 5]

    @pytest.mark.parametrize(
        "options", [{}, {"cache_frames": True}, {"device": "cpu", "resident": True}]
    )
    def test_the_row_that_a_shift_cuts_off_is_the_final_observation(self, tmp_path, options):
        write(tmp_path, lambda e: {"0": e.frames[0], "reward": np.arange(len(e))})
        shift, collate = {ACTION: 1, "next.reward": 1}, TransitionCollator(1, use_img=True)
        batch = samples(tmp_path, {ACTION: "x"}, shift=shift, collate=collate, **options)
        later = [(e, t) for e, episode in enumerate(DATA) for t in range(1, len(episode))]
        expected = [fakes.state(e, t).tolist() for e, t in later]
        assert (
            batch.actions[:, 0].tolist()
            == batch.conditions["next_state"][:, 0].tolist()
            == expected
        )
        assert batch.rewards[:, 0].tolist() == [t for _, t in later]
        seen = pixels(batch.conditions["next_rgb"][:, 0])
        assert (seen == [fakes.frame(e, t) for e, t in later]).all()

    def test_a_pickle_is_never_loaded(self, tmp_path):
        write(tmp_path, lambda e: {"info": np.array([fakes.MakesAFolder()] * len(e))}, "npz")
        assert len(samples(tmp_path)[ACTION]) == 10
        with pytest.raises(DatasetError, match="'info'.*a pickle, which could run code"):
            samples(tmp_path, {STATE: "info"})
        assert not Path("made").exists()

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"keep_rows": "movin"}, "keep_rows: expected 'movin'.*Did you mean 'moving'"),
            ({"keep_rows": "x"}, r"one truth value for each row, found float32 \(3,\)"),
            ({"keep_rows": "moving"}, "expected 0 or 1, found 2"),
            ({"drop_last": -1}, "drop_last: expected a whole number"),
            ({"raw_sizes": [480, 640]}, r"raw_sizes: expected a list of \(height, width\)"),
            ({"videos": {"a": {"stem": None}}}, "videos: expected a path.*quote it"),
            ({"videos": {"a": "{stme}.mp4"}}, "a value for {stme}.*Did you mean 'stem'"),
            ({"videos": {"a": "{stem}.mp4"}}, "0.mp4.*no such file"),
            ({"metadata": "*.h5"}, "metadata: expected one file, found '0.h5', '1.h5'"),
            ({"fps": 0}, "fps: expected a rate"),
        ],
    )
    def test_wrong_options_are_named(self, tmp_path, options, message):
        with pytest.raises(DatasetError, match=message):
            samples(write(tmp_path, lambda e: {"moving": np.arange(len(e))}), **options)


class TestTask:
    @pytest.mark.parametrize("suffix", SAVES)
    @pytest.mark.parametrize(
        "stored", [np.array("café".encode()), np.array(["café".encode(), b"tea"]), '["café", "b"]']
    )
    def test_one_for_the_episode(self, tmp_path, suffix, stored):
        write(tmp_path, lambda e: {"instruction": stored}, suffix)
        assert samples(tmp_path, collate=WITH_TASK)["task"] == ["café"] * 10

    def test_one_for_each_step_or_in_an_attribute(self, tmp_path):
        write(tmp_path, lambda e: {"said": list("abcdef")[: len(e)]}, attrs={"goal": "[x] go"})
        assert samples(tmp_path, {"task": "said"}, collate=WITH_TASK)["task"] == list("abcdabcdef")
        assert (
            samples(tmp_path, {"task": "attrs/goal"}, collate=WITH_TASK)["task"] == ["[x] go"] * 10
        )

    def test_as_many_wordings_as_steps_are_not_dealt_out_to_the_steps(self, tmp_path):
        write(tmp_path, lambda e: {"instructions": list("abcd")})
        assert samples(tmp_path, collate=WITH_TASK)["task"] == ["a"] * 10

    def test_one_for_each_step_but_the_last_is_not_taken_for_wordings(self, tmp_path):
        write(tmp_path, lambda e: {"language": list("abcde")[: len(e)]})
        with pytest.raises(DatasetError, match="1.h5: 'language': expected 6 rows.*found 5"):
            samples(tmp_path, collate=WITH_TASK)

    def test_another_encoding_is_an_error_only_if_it_is_used(self, tmp_path):
        write(tmp_path, lambda e: {"task": np.array([b"ok"] + [b"caf\xe9"] * (len(e) - 1))})
        assert len(samples(tmp_path)[ACTION]) == 10
        with pytest.raises(DatasetError, match=r"0.h5: 'task': expected UTF-8, found b'caf\\xe9'"):
            samples(tmp_path, collate=WITH_TASK)


def test_a_task_under_another_name_than_in_most_episodes_is_pointed_out(tmp_path, caplog):
    for number, name in enumerate(["task", "instruction", "task"]):
        write_file(tmp_path / f"{number}.h5", {"action": DATA[0].actions, name: "go"})
    create("arrays", root=tmp_path, default_task="none").setup("fit")
    assert "'1.h5' have theirs in 'instruction'" in caplog.text


def test_no_transition_crosses_a_truncation_within_a_file(tmp_path):
    write(tmp_path, lambda episode: {"truncated": np.arange(len(episode.states)) == 1})
    with pytest.raises(
        DatasetError, match="'truncated': expected one episode, found another after row 1"
    ):
        samples(tmp_path)


@pytest.mark.parametrize(("shape", "keys"), [((6,), {"force": "own"}), ((32, 48), {})])
def test_an_array_that_is_a_row_short_does_not_pass_for_a_constant(tmp_path, shape, keys):
    write(tmp_path, lambda episode: {"own": np.ones((len(episode.states) - 1, *shape), np.uint16)})
    with pytest.raises(DatasetError, match="'own': expected 4 rows, one per action, found 3"):
        samples(tmp_path, keys, collate=WindowCollator(features=list(keys) or ["own"]))


def test_depth_and_masks_among_the_images_are_no_cameras(tmp_path):
    def images(episode):
        own = {"goal_cam": (frames := episode.frames[0]), "top_seg": frames}
        own["top_depth"] = frames[..., 0].astype(np.uint16)
        return {f"observation/images/{name}": array for name, array in own.items()}

    features = create("arrays", root=write(tmp_path, images), keys=KEYS).features
    assert [name for name in features if ".images." in name] == ["observation.images.goal_cam"]
    assert features["observation.top_depth"].dtype == "uint16"


def test_an_attribute_that_lists_wordings_gives_the_first_as_the_task(tmp_path):
    write(
        tmp_path,
        attrs={"task": ["reach", "grasp"], "language_instruction": ["pick the cup", "take it"]},
    )
    assert np.unique(samples(tmp_path, collate=WITH_TASK)["task"]).tolist() == ["pick the cup"]


def test_a_named_embedding_may_be_as_wide_as_an_episode_is_long_but_for_a_row_short(tmp_path):
    write(tmp_path, lambda _: {"own": np.ones(8), "table": np.ones((8, 2))})
    collate = WindowCollator(features=["goal"])
    assert samples(tmp_path, {"goal": "own"}, collate=collate)["goal"].shape == (10, 8)
    with pytest.raises(DatasetError, match="1.h5: 'table'"):
        samples(tmp_path, {"goal": "table"}, collate=collate)
