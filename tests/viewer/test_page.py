"""The page, in a real browser."""

import socket
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import fakes
import numpy as np
import pytest
import yaml
from page_helpers import CORNERS, at_step, ids_in, saved
from playwright.sync_api import expect

from robofeed.collate import HorizonCollator, WindowCollator
from robofeed.datamodules import create
from robofeed.episodes import ACTION, STATE
from robofeed.formats.registry import detect
from robofeed.transforms import CropRotateJitter

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


def test_the_table_sorts_filters_and_offers_its_filter_as_config(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address)
    expect(ids_in(page)).to_have_count(12)
    expect(page.locator("#split .key")).to_have_text(["train 11", "val 1", "test 0"])
    expect(page.locator(".task")).to_have_text(["task 06", "task 16"])
    expect(page.locator("#lengths .point")).to_have_count(12)
    page.fill("#where", "lenght > 9")
    page.keyboard.press("Enter")
    expect(page.locator("#filter-error")).to_contain_text('"lenght" not found')
    page.fill("#where", "length > 9")
    page.keyboard.press("Enter")
    for order in (["9", "11", "4"], ["4", "11", "9"]):
        page.click("th:has-text('length') button")
        expect(ids_in(page)).to_have_text(order)
    expect(page.locator("#filter-error")).to_be_hidden()
    page.click("#show-config")
    expect(page.locator("#config-verdict")).to_contain_text("3 episodes, the same as the table")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert yaml.safe_load(page.evaluate("navigator.clipboard.readText()")) == {
        "where": "length > 9"
    }
    page.keyboard.press("Escape")
    ids_in(page).first.click()
    page.keyboard.press("ArrowDown")
    at_step(page, 11, 0)
    page.keyboard.press("Escape")
    page.fill("#where", "length > 99")
    page.keyboard.press("Enter")
    expect(page.locator("#no-rows")).to_have_text("No episode meets this condition.")


def test_cameras_plots_and_the_address_follow_the_step(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?episode=4&step=3")
    at_step(page, 4, 3)
    expect(page.locator("#instruction")).to_have_text("task 0")
    page.keyboard.press("ArrowRight")
    at_step(page, 4, 4)
    expect(page.locator("#instruction")).to_have_text("task 1")
    legend = ["episode4", "step4", "both404", "minus-4", "half4.5"]
    expect(page.locator(".legend button")).to_have_text(legend)
    expect(page.locator(".plot .point")).to_have_count(5 * 12)
    for plot in page.locator(".plot").all():
        point, cursor = (
            plot.locator(".point").nth(4).bounding_box(),
            plot.locator(".cursor").bounding_box(),
        )
        assert cursor["x"] == pytest.approx(point["x"] + point["width"] / 2, abs=1.5)
    page.mouse.click(page.locator(".plot .point").nth(9).bounding_box()["x"], cursor["y"] + 20)
    at_step(page, 4, 9)
    page.fill("#scrubber", "7")
    page.wait_for_url("**/?episode=4&step=7")
    page.reload()
    at_step(page, 4, 7)
    page.keyboard.press("Space")
    at_step(page, 4, 11)
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator(".legend output")).to_have_text(["4", "11", "411", "-4", "11.5"])
    page.keyboard.press("ArrowDown")
    at_step(page, 5, 0)
    page.go_back()
    at_step(page, 4, 11)


def test_the_sample_shows_padding_normalized_values_and_new_draws(visit, serve, root):
    options = {"collate": WindowCollator(2, 4), "augment": [CropRotateJitter()], "cameras": [0]}
    module = create("lerobot", root=root, **options)
    page = visit(serve(module).address + "?episode=0&step=3")
    page.click("[data-view=model]")
    actions = page.locator(f".window[data-feature='{ACTION}']")
    expect(actions.locator("h3")).to_contain_text("4 steps, from 3 to 62 steps of padding")
    normalized = module.normalizer.normalize(ACTION, fakes.action(0, np.array([3, 4, 4, 4])))
    raw, given = (
        table.locator("td").all_text_contents() for table in actions.locator("table").all()
    )
    assert raw == ["0", "3.5", "0", "4.5", *"\u2013" * 4]
    assert list(map(float, given)) == pytest.approx(normalized.ravel().tolist(), rel=1e-3)
    pictures = page.locator("#windows img")
    before = pictures.evaluate_all("(images) => images.map((image) => image.src)")
    page.keyboard.press("a")
    page.wait_for_selector("#windows[data-draw='1']")
    after = pictures.evaluate_all("(images) => images.map((image) => image.src)")
    assert [a == b for a, b in zip(before, after, strict=True)] == [True, True, False, False]
    address = serve(create("lerobot", root=root, collate=HorizonCollator(4))).address
    page.goto(address + "?view=model&episode=0&step=4")
    page.click("text=Go to step 1")
    expect(actions.locator("h3")).to_contain_text("from 1 to 4")


def test_text_from_the_data_and_the_labels_stays_text(visit, serve, tmp_path):
    features = {STATE: {"dtype": "float32", "shape": [3], "names": [MARKUP, "b", "c"]}}
    options = {"version": "v2.1", "info": {"features": features}}
    root = fakes.write_lerobot(tmp_path / "<i>data", fakes.episodes([4, 5], cameras=0), **options)
    for path in (root / "meta").glob("*.jsonl"):
        path.write_text(path.read_text().replace("task 0", MARKUP.replace('"', '\\"')))
    Path("labels.csv").write_text(f"id,note,<u>own\n0,{MARKUP},{MARKUP}\n")
    collate = WindowCollator(3, features=["task"])
    page = visit(serve(create("lerobot", root=root, collate=collate)).address)
    expect(page.locator("#rows td", has_text=MARKUP)).to_have_count(3)
    ids_in(page).first.click()
    expect(page.locator("#instruction")).to_have_text(MARKUP)
    expect(page.locator("#note")).to_have_value(MARKUP)
    expect(page.locator(".legend .clipped").first).to_have_text(MARKUP)
    page.keyboard.press("m")
    expect(page.locator("#windows p")).to_have_text([MARKUP] * 2)
    expect(page.locator("main :is(img, b, u)")).to_have_count(0)
    assert "<i>data" in page.title()


def test_a_broken_episode_shows_its_error_and_the_next_one_plays(visit, serve, tmp_path):
    data = fakes.episodes([4, 5, 6])
    data[2].actions[3] = np.nan
    root = fakes.write_aloha(tmp_path, data)
    (root / "episode_1.hdf5").write_bytes(b"cut")
    page = visit(serve(create("aloha", root=root, val_fraction=0)).address)
    expect(page.locator("#rows td:first-child .chip")).to_have_text(["unreadable", "not finite"])
    page.click("#findings summary:has-text('unreadable')")
    page.click("#findings a:visible")
    expect(page.locator("#no-episode")).to_contain_text("episode_1.hdf5: file: expected")
    page.keyboard.press("d")
    page.keyboard.press("ArrowDown")
    page.click("#problems a")
    expect(page.locator("canvas[data-step='3']")).to_have_count(2)
    expect(page.locator(".legend output")).to_have_text(["2", "3", "203", "nan", "nan"])
    assert saved(page)["keep"] == {"episode_1.hdf5": False}


def test_it_works_through_a_forwarded_port(visit, serve, root):
    target = "127.0.0.1", urlsplit(serve(create("lerobot", root=root)).address).port

    def pump(source, sink):
        with suppress(OSError), source:
            while content := source.recv(2**16):
                sink.sendall(content)
            sink.shutdown(socket.SHUT_RDWR)

    def forward():
        with suppress(OSError):
            while True:
                ends = near.accept()[0], socket.create_connection(target)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as near:
        threading.Thread(target=forward, daemon=True).start()
        page = visit(f"http://localhost:{near.getsockname()[1]}/?episode=3&step=2")
        at_step(page, 3, 2)
        page.keyboard.press("k")
        assert saved(page)["keep"] == {"3": True}
        near.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "name",
    [
        "zarr-pusht-cchi",
        "lerobot-v21-unitree-g1",
        "lerobot-v20-gr00t-picknplace",
        "lerobot-v30-cosmos-droid",
        "lerobot-v30-images",
        "lerobot-v30-shared-video",
        "rlds-bridge-octo",
    ],
)
def test_the_real_samples_show_in_every_view(visit, serve, reference, name):
    root = reference / "samples" / name
    sound = create(detect(root), root=root, skip_broken=True)
    episode = sound.episode(sound.episodes[0])
    page = visit(serve(create(detect(root), root=root)).address)
    page.get_by_role("link", name=episode.id, exact=True).first.click()
    expect(page.locator("#step")).to_contain_text("step 0")
    page.keyboard.press("ArrowRight")
    expect(page.locator("canvas[data-step='1']")).to_have_count(len(sound.data.cameras))
    frames = [episode.read(camera, [1])[0, -1, -1] for camera in sound.data.cameras]
    np.testing.assert_allclose(page.evaluate(CORNERS), frames, atol=25)
    values = page.locator(".plot").last.locator("output")
    expect(values).to_have_count(sound.action_dim)
    recorded = pytest.approx(episode[ACTION][1].tolist(), rel=1e-3)
    assert list(map(float, values.all_text_contents())) == recorded
    page.keyboard.press("m")
    cells = page.locator(f".window[data-feature='{ACTION}'] table").first.locator("td")
    expect(cells).to_have_count(sound.action_dim)
    assert list(map(float, cells.all_text_contents())) == recorded


def test_an_episode_that_did_not_come_is_asked_for_again(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?episode=1")
    at_step(page, 1, 0)
    page.route("**/api/episode?*", lambda route: route.abort(), times=1)
    page.keyboard.press("ArrowDown")
    at_step(page, 2, 0)


def test_back_marks_the_row_and_sorting_keeps_what_is_typed(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address)
    ids_in(page).nth(7).click()
    at_step(page, 7, 0)
    page.go_back()
    expect(page.locator("#rows [aria-current] a")).to_have_text("7")
    page.fill("#where", "length >")
    page.click("th:has-text('length') button")
    expect(ids_in(page).first).to_have_text("2")
    expect(page.locator("#where")).to_have_value("length >")


@pytest.mark.parametrize("query", ["", "?episode=4", "?episode=4&view=model"])
def test_every_control_fits_into_half_a_screen(visit, serve, root, query):
    page = visit(serve(create("lerobot", root=root)).address + query)
    page.set_viewport_size({"width": 680, "height": 720})
    page.wait_for_selector("#rows a:visible, .plot .point:visible, .window:visible")
    assert page.evaluate("document.documentElement.scrollWidth") == 680
