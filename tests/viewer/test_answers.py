"""What the server tells the page about episodes and samples."""

import base64
import io
import json
import struct
from pathlib import Path

import fakes
import numpy as np
import pytest
import stores
import yaml
from helpers import CAMERA, everything, pixels
from PIL import Image

from robofeed.cli.tools import parse, tool_parser
from robofeed.collate import ActCollator, HorizonCollator, OpenPiCollator, WindowCollator
from robofeed.datamodules import MixtureDataModule, create
from robofeed.demo.rlds_writer import write_shards
from robofeed.episodes import ACTION, STATE, Window
from robofeed.pipeline.batching.nested import map_tensors
from robofeed.transforms import CropRotateJitter, TrimIdle


def frames_in(content):
    frames, file = [], io.BytesIO(content)
    while head := file.read(4):
        (size,) = struct.unpack("<i", head)
        own = file.read(abs(size))
        frames.append(np.asarray(Image.open(io.BytesIO(own))) if size > 0 else own.decode())
    return frames


def picture_at(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def windows_of(sample):
    return {window["feature"]: window for window in sample["windows"]}


def rows_of(curves):
    return np.array(curves["columns"]).T


@pytest.fixture
def lerobot(tmp_path):
    return fakes.write_lerobot(tmp_path / "data")


@pytest.mark.parametrize("name", fakes.WRITERS)
def test_every_format_gives_its_episodes_frames_numbers_and_samples(serve, tmp_path, name):
    module = create(name, root=fakes.WRITERS[name](tmp_path / "data"))
    client, episode = serve(module), module.episodes[4]
    assert client.column("id") == module.episodes
    assert client.column("split") == module.table.split.tolist()
    assert client.column("length") == list(fakes.LENGTHS)
    camera = client.get("episode", episode=episode)["cameras"][0]
    frames = frames_in(client.get("frames", episode=episode, camera=camera, first=8, count=8))
    np.testing.assert_array_equal(frames, [fakes.frame(4, step) for step in range(8, 12)])
    plot = client.get("plot", episode=episode, feature=ACTION)
    np.testing.assert_array_equal(rows_of(plot), fakes.action(4, np.arange(12)))
    window = windows_of(client.get("sample", episode=episode, step=3))[ACTION]
    np.testing.assert_array_equal(rows_of(window["raw"])[0], fakes.action(4, 3))


def test_the_table_is_filtered_sorted_paged_and_counted(serve, tmp_path):
    lengths = [2 + number % 5 for number in range(230)]
    root = fakes.write_lerobot(tmp_path, fakes.episodes(lengths, cameras=0), per_file=230)
    client, asked = serve(create("lerobot", root=root)), {"where": "length > 2", "sort": "-length"}
    wanted = sorted((n for n in range(230) if lengths[n] > 2), key=lambda n: -lengths[n])
    pages = [client.column("id", page=page, **asked) for page in (0, 99)]
    assert pages == [list(map(str, wanted[:100])), list(map(str, wanted[100:]))]
    summary = client.get("episodes", **asked)["summary"]
    assert summary["lengths"] == [[length, length, 46] for length in (3, 4, 5, 6)]
    assert sorted(summary["tasks"]) == [["task 0", 92], ["task 1", 92]]
    assert (summary["steps"], sum(summary["splits"].values())) == (46 * 18, 184)
    around = client.get("episode", episode="9", lists=1, **asked)
    assert (around["position"], around["ids"]) == (2, pages[0] + pages[1])
    outside = client.get("episode", episode="0", lists=1, **asked)
    assert (outside["position"], outside["ids"]) == (None, [*around["ids"], "0"])


def test_a_wrong_condition_is_explained_and_reaches_no_file(serve, lerobot):
    client = serve(create("lerobot", root=lerobot))
    assert "'length'" in client.get("episodes", 422, where="lenght > 3")["error"]
    Path("own.csv").write_text("id\n1\n")
    error = client.get("episodes", 422, where="id IN (SELECT id FROM 'own.csv')")["error"]
    assert "expected one SQL condition" in error


def test_the_config_for_a_filter_chooses_what_the_table_shows_or_says_why_not(serve, lerobot):
    client = serve(create("lerobot", root=lerobot, where="length > 3"))
    client.label("4", "keep", False)
    where = "keep IS NOT FALSE AND task = 'task 0'"
    config = client.get("config", where=where)
    chosen = create("lerobot", root=lerobot, **yaml.safe_load(config["text"])).episodes
    assert chosen == client.column("id", where=where) == ["0", "6", "8"]
    assert (config["chosen"], config["differing"]) == (3, 0)
    assert "split" in client.get("config", where="split = 'train'")["refusal"]
    shortest = "length = (SELECT min(length) FROM episodes) OR id = '0'"
    assert client.get("config", where=shortest)["differing"] == 1


def test_a_sample_is_the_loaders_own_with_history_chunk_and_padding(serve, lerobot):
    module = create("lerobot", root=lerobot, collate=WindowCollator(3, 6), image_size=(6, 8))
    sample = serve(module).get("sample", episode="0", step=1, stage="eval")
    batch, windows = everything(module.predict_dataloader()), windows_of(sample)
    assert (windows[STATE]["steps"], windows[ACTION]["steps"]) == ([-1, 0, 1], [1, 2, 3, 4, 5, 6])
    for name in (STATE, ACTION):
        assert windows[name]["is_pad"] == batch[f"{name}_is_pad"][1].tolist()
        np.testing.assert_allclose(rows_of(windows[name]["given"]), batch[name][1], 1e-6)
    np.testing.assert_array_equal(rows_of(windows[STATE]["raw"])[1:], fakes.state(0, np.arange(2)))
    np.testing.assert_array_equal(picture_at(windows[CAMERA]["raw"][2]), fakes.frame(0, 1))
    given = list(map(picture_at, windows[CAMERA]["given"]))
    np.testing.assert_array_equal(given, pixels(batch[CAMERA][1]))
    assert {leaf["path"]: leaf["shape"] for leaf in sample["batch"]} == {
        f"batch[{key!r}]": [1, *values.shape[1:]] for key, values in batch.items()
    }


def test_each_draw_is_the_one_that_training_gets_at_that_place(serve, lerobot):
    module = create("lerobot", root=lerobot, augment=[CropRotateJitter()], batch_size=2)
    client, batch = serve(module), next(iter(module.train_dataloader()))
    asked = {
        "episode": str(batch["episode_index"][1].item()),
        "step": batch["frame_index"][1].item(),
    }

    def given(**more):
        return picture_at(windows_of(client.get("sample", **asked, **more))[CAMERA]["given"][0])

    np.testing.assert_array_equal(given(draw=1), pixels(batch[CAMERA][1, 0]))
    assert (given(draw=2) != given(draw=1)).any()
    np.testing.assert_array_equal(
        given(stage="eval"), fakes.frame(int(asked["episode"]), asked["step"])
    )


def test_batches_of_other_layouts_show_what_the_layout_did(serve, lerobot):
    act = create("lerobot", root=lerobot, collate=ActCollator(4, "normalized_zeros"))
    sample = serve(act).get("sample", episode="0", step=3)
    assert rows_of(windows_of(sample)[ACTION]["given"])[2:].tolist() == [[0, 0], [0, 0]]
    assert sample["batch"][3]["text"] == "[[False, False,  True,  True]]"
    pi0 = serve(create("lerobot", root=lerobot, collate=OpenPiCollator(width=5)))
    leaves = {leaf["path"]: leaf for leaf in pi0.get("sample", episode="1", step=0)["batch"]}
    assert leaves["batch['prompt']"]["text"] == "['task 1']"
    assert leaves["batch['actions']"]["shape"] == [1, 50, 5]
    assert picture_at(leaves["batch['image']['base_0_rgb']"]["pictures"][0]).shape == (224, 224, 3)


def test_a_step_that_anchors_no_sample_names_the_nearest_that_does(serve, lerobot):
    client = serve(create("lerobot", root=lerobot, collate=HorizonCollator(4)))
    assert client.get("sample", episode="1", step=8)["nearest"] == 5
    assert client.get("sample", episode="2", step=0)["nearest"] is None
    assert windows_of(client.get("sample", episode="3", step=3))[ACTION]["steps"] == [3, 4, 5, 6]


def test_steps_count_alike_in_the_recording_and_the_sample_after_shift_and_trim(serve, tmp_path):
    data = fakes.episodes([12, 12])
    data[1].states[:5], data[1].frames[1][:] = data[1].states[4], 0
    options = {"transforms": [TrimIdle()], "shift": {ACTION: 1}, "val_fraction": 0}
    client = serve(create("lerobot", root=fakes.write_lerobot(tmp_path, data), **options))
    assert client.get("sample", episode="1", step=0)["nearest"] > 0
    windows = windows_of(client.get("sample", episode="1", step=7))
    recorded = rows_of(client.get("plot", episode="1", feature=ACTION))[7]
    assert recorded.tolist() == rows_of(windows[ACTION]["raw"])[0].tolist() == [-1, 8.5]
    for side in ("raw", "given"):
        np.testing.assert_array_equal(picture_at(windows[CAMERA][side][0]), fakes.frame(1, 7))


def test_the_observation_after_the_last_action_is_no_padding(serve, tmp_path):
    class Next(WindowCollator):
        def windows(self, data):
            return {name: Window(name, [1, 2], reaches_final=True) for name in (STATE, CAMERA)}

    module = create("minari", root=fakes.WRITERS["minari"](tmp_path), collate=Next(), normalize={})
    windows = windows_of(serve(module).get("sample", episode=module.episodes[0], step=4))
    assert windows[STATE]["is_pad"] == [False, True]
    assert rows_of(windows[STATE]["raw"])[0].tolist() == fakes.state(0, 5).tolist()
    np.testing.assert_array_equal(picture_at(windows[CAMERA]["raw"][0]), fakes.frame(0, 5))


def test_a_mixture_has_its_ids_its_padding_and_labels_that_it_reads(serve, tmp_path, lerobot):
    def mixture(**options):
        memmap = create("memmap", root=tmp_path / "other", collate=WindowCollator())
        datasets = {"arm": create("lerobot", root=lerobot, cameras=[]), "toy": memmap}
        return MixtureDataModule(datasets, pad=True, **options)

    fakes.write_memmap(tmp_path / "other")
    client, episode = serve(module := mixture()), module.episodes[13]
    assert client.column("id") == module.episodes
    assert client.column("split") == module.table.split.tolist()
    leaves = {leaf["path"]: leaf for leaf in client.get("sample", episode=episode, step=2)["batch"]}
    texts = [leaves[f"batch[{key!r}]"]["text"] for key in ("dataset_index", "episode_index")]
    assert (texts, leaves[f"batch['{STATE}_mask']"]["range"]) == (["[1]", "[13]"], [False, False])
    client.label(episode, "keep", False)
    options = yaml.safe_load(client.get("config", where="keep IS NOT FALSE")["text"])
    assert set(module.episodes) - set(mixture(**options).episodes) == {episode}


def test_broken_episodes_give_their_errors_and_the_rest_work(serve, tmp_path):
    data = fakes.episodes([4, 4, 4, 4])
    data[2].actions[1, 0] = np.nan
    root = fakes.write_aloha(tmp_path, data)
    (root / "episode_1.hdf5").write_bytes(b"cut")
    client = serve(create("aloha", root=root, val_fraction=0))
    assert client.column("length") == [4, None, 4, 4]
    assert (
        "episode_1.hdf5: file: expected" in client.get("episode", episode="episode_1.hdf5")["error"]
    )
    plot = client.get("plot", episode="episode_2.hdf5", feature=ACTION)
    assert (plot["not_finite"], plot["columns"][0]) == ([1], [-2, "nan", -2, -2])
    assert "NaN" in client.get("sample", 422, episode="episode_2.hdf5")["error"]
    sample = client.get("sample", episode="episode_3.hdf5", step=1)
    assert "episode_1.hdf5" in sample["caveat"]
    assert rows_of(windows_of(sample)[STATE]["raw"]).tolist() == [[3, 1, 301]]
    errors = [(f["episode"], f["kind"], f["step"]) for f in client.findings() if f["episode"]]
    assert errors == [("episode_2.hdf5", "not finite", 1), ("episode_1.hdf5", "unreadable", None)]
    assert client.get("config", where="length > 1")["unopened"] == 2


def test_a_depth_map_plays_as_a_camera(serve, tmp_path):
    depth = np.broadcast_to(np.arange(1000, 1600, 100, dtype=np.uint16), (3, 8, 6))
    root = fakes.write_aloha(tmp_path, fakes.episodes([3, 3], 1), observations__depth=depth)
    client = serve(create("aloha", root=root))
    _, name = client.get("episode", episode="episode_0.hdf5")["cameras"]
    (frame,) = frames_in(client.get("frames", episode="episode_0.hdf5", camera=name, count=1))
    assert frame[0, :, 0].tolist() == [0, 51, 102, 153, 204, 255]


def test_a_frame_that_does_not_decode_fails_alone(serve, tmp_path):
    steps = fakes.rlds_steps(fakes.episodes([3])[0])
    steps["observation/0"][1] = steps["observation/0"][1][:50]
    write_shards(tmp_path, {"train": [steps]}, per_shard=1)
    client = serve(module := create("rlds", root=tmp_path, val_fraction=0))
    content = client.get("frames", episode=module.episodes[0], camera=CAMERA, count=3)
    _, error, last = frames_in(content)
    assert "step 1" in error and (last == fakes.frame(0, 2)).all()


def test_a_bucket_is_checked_on_request_and_its_secret_stays_off_the_page(serve, s3, lerobot):
    def telling(frames):
        raise RuntimeError(f"The key is {stores.SECRET}.")

    options = {"storage_options": s3.options, "augment": [telling]}
    client = serve(create("lerobot", root=s3.upload(lerobot), **options))
    frames = frames_in(client.get("frames", episode="3", camera=CAMERA, first=2, count=1))
    np.testing.assert_array_equal(frames, [fakes.frame(3, 2)])
    assert client.get("status")["check"]["state"] == "idle"
    client.post("check", run=True)
    answers = [client.findings(), client.get("status"), client.get("config", where="length > 3")]
    answers += [client.get("sample", episode="3", stage="eval")]
    status, failure = client.send("api/sample?episode=3")
    assert status >= 400 and b"The key is ***." in failure
    assert stores.SECRET not in json.dumps(answers) and answers[1]["check"]["done"] == 12


def test_only_this_machines_own_page_is_answered(serve, lerobot):
    client = serve(create("lerobot", root=lerobot))
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert client.send("api/episodes", headers=tunnel)[0] == 200
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert client.send("", headers=link)[0] == 200
    label = json.dumps({"episode": "0", "field": "keep", "value": True}).encode()
    for headers in (
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        tunnel | {"Origin": "http://localhost:9001"},
        link,
    ):
        assert client.send("api/episodes", headers=headers)[0] == 403
        assert (
            client.send("api/label", label, headers | {"Content-Type": "application/json"})[0]
            == 403
        )
    assert client.send("api/label", label, {"Content-Type": "text/plain"})[0] == 400
    assert not Path("labels.csv").exists()


def test_nothing_is_served_but_the_page_and_the_episodes(serve, lerobot):
    client = serve(create("lerobot", root=lerobot, exclude=[3]))
    for path in ("page/../app.py", "page/%2e%2e/app.py", "page/", "labels.csv"):
        assert client.send(path)[0] == 404
    for query in (
        {"episode": "3"},
        {"episode": "../meta/info.json"},
        {"episode": "0", "first": -1},
    ):
        client.get("frames", 422, camera=CAMERA, count=1, **query)
    client.get("frames", 422, episode="0", camera=ACTION, count=1)
    client.get("sample", 422, episode="0", step=5)


@pytest.mark.parametrize("config", ["dppo_q_learning", "dynamo", "gr00t", "hma", "smolvla"])
def test_a_sample_has_every_part_of_a_shipped_configs_batch(serve, examples, config):
    Path("data").symlink_to(examples)
    _, module = parse(tool_parser("view", None), [config, "--data.batch_size=1"])
    shapes = []
    map_tensors(lambda own: shapes.append(list(own.shape)), next(iter(module.train_dataloader())))
    client, episode = serve(module), module.episodes[4]
    sample = client.get("sample", episode=episode)
    sample = client.get("sample", episode=episode, step=sample.get("nearest", 0))
    assert [leaf["shape"] for leaf in sample["batch"] if "shape" in leaf] == shapes


def test_a_config_may_filter_on_labels_that_are_still_to_be_made(serve, tmp_path):
    root, where = fakes.write_aloha(tmp_path / "data", fakes.episodes([2, 2])), "keep IS NOT FALSE"
    client = serve(create("aloha", root=root, labels="labels.csv", where=where))
    assert client.column("id") == ["episode_0.hdf5", "episode_1.hdf5"]
    assert client.get("config", where=where)["refusal"].startswith("No label is saved yet. ")
    client.label("episode_0.hdf5", "keep", False)
    assert f"({where}) AND (length > 1)" in client.get("config", where="length > 1")["text"]
    other = serve(create("aloha", root=root, labels="labels.csv", where=where), "other.csv")
    other.label("episode_1.hdf5", "score", 2)
    offered = other.get("config", where=where)
    assert (offered["replaced"], offered["text"].count(where)) == ("labels.csv", 1)
