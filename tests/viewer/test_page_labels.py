"""Labelling on the page, in a real browser."""

from pathlib import Path

import fakes
from page_helpers import at_step, ids_in, saved
from playwright.sync_api import expect

from robofeed.datamodules import create


def test_two_tabs_label_with_keys_and_lose_nothing(visit, serve, root):
    address = serve(create("lerobot", root=root)).address + "?episode=1"
    one, other = visit(address), visit(address)
    for page in (one, other):
        at_step(page, 1, 0)
    one.keyboard.press("d")
    other.keyboard.press("4")
    saved(one)
    assert saved(other) == {"keep": {"1": False}, "score": {"1": 4}, "note": {}}
    expect(one.locator("#labels [aria-pressed=true]")).to_have_text(["Drop D", "4"])
    # This tab hears of nothing further, as if it had been in the background.
    other.route("**/api/remarks*", lambda route: route.abort())
    for page, note in ((one, "kind 2 dark"), (other, "slow")):
        page.keyboard.type(f"n{note}\n")
        expect(one.locator("#saving")).to_have_text("Saved in labels.csv")
    expect(other.locator("#unsaved")).to_contain_text("changed elsewhere, to “kind 2 dark”")
    other.click("text=Keep both")
    assert saved(other) == {
        "keep": {"1": False},
        "score": {"1": 4},
        "note": {"1": "kind 2 dark; slow"},
    }
    expect(one.locator("#note")).to_have_value("kind 2 dark; slow")
    one.keyboard.press("Escape")
    expect(one.locator("#labelled .key")).to_have_text(["keep 0", "drop 1", "undecided 11"])
    other.evaluate("window.setTimeout = () => 1")  # So the tab closes before typing is saved.
    other.fill("#note", "last words")
    other.close()
    expect(one.locator("#rows td", has_text="last words")).to_have_count(1)


def held_back(page, name):
    """The page's requests of one kind, which wait until the test lets them go."""
    held = []
    page.route(f"**/api/{name}", lambda route: held.append(route))
    return held


def test_keys_that_outrun_the_server_label_the_episodes_that_they_name(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?where=keep IS NULL")
    expect(ids_in(page)).to_have_count(12)
    held = held_back(page, "episode?*")
    ids_in(page).first.click()
    for keys in ("d", "k", "", "3nlate\n", "nhalf"):
        page.keyboard.type(keys)
        page.keyboard.press("ArrowDown")
    page.click("#next")
    labels = {"keep": {"0": False, "1": True}, "score": {"3": 3}}
    assert saved(page) == labels | {"note": {"3": "late", "4": "half"}}
    page.keyboard.press("Space")
    held[-1].continue_()
    at_step(page, 5, fakes.LENGTHS[5] - 1)


def test_going_back_finds_an_episode_that_its_label_took_out_of_the_filter(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?episode=1&where=keep IS NULL")
    at_step(page, 1, 0)
    page.keyboard.press("d")
    saved(page)
    page.keyboard.press("ArrowDown")
    at_step(page, 2, 0)
    # The save of one episode ends while the labels of another are on their way.
    page.route("**/api/status*", lambda route: route.abort())
    saves, remarks = held_back(page, "label"), held_back(page, "remarks*")
    page.keyboard.press("4")
    page.keyboard.press("ArrowUp")
    at_step(page, 1, 0)
    saves[0].continue_()
    saved(page)
    remarks[-1].continue_()
    expect(page.locator("#labels [aria-pressed=true]")).to_have_text(["Drop D"])


def test_a_failed_save_is_shown_and_can_be_tried_again(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?episode=1")
    at_step(page, 1, 0)
    Path("labels.csv").mkdir()
    page.keyboard.press("k")
    page.keyboard.press("ArrowDown")
    at_step(page, 2, 0)
    page.keyboard.press("3")
    expect(page.locator("#unsaved")).to_contain_text("2 changes could not be saved.")
    expect(page.locator("#saving")).to_have_text("Not saved")
    Path("labels.csv").rmdir()
    page.click("text=Try again")
    assert saved(page) == {"keep": {"1": True}, "score": {"2": 3}, "note": {}}
    expect(page.locator("#unsaved")).to_be_hidden()


def test_keys_pass_a_list_that_has_kept_the_focus(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?episode=1")
    at_step(page, 1, 0)
    page.focus("#speed")
    page.dispatch_event("#speed", "pointerdown")
    for key in ("ArrowDown", "d"):
        page.keyboard.press(key)
    assert saved(page)["keep"] == {"2": False}
    expect(page.locator("#speed")).to_have_value("1")


def test_a_turn_before_the_list_has_come_takes_the_next_label_along(visit, serve, root):
    page, waiting = visit(address := serve(create("lerobot", root=root)).address), []
    page.route("**/api/episode?*", lambda route: waiting.append(route), times=1)
    with page.expect_request("**/api/episode?*"):
        page.goto(address + "?episode=1")
    for key in ("k", "ArrowDown", "d", "n", "k"):
        page.keyboard.press(key)
    saved(page)
    waiting[0].continue_()
    at_step(page, 2, 0)
    expect(page.locator("#labels [aria-pressed=true]")).to_have_text(["Drop D"])
    assert saved(page)["keep"] == {"1": True, "2": False}


def test_a_label_that_cannot_be_saved_may_be_discarded(visit, serve, root):
    page = visit(serve(create("lerobot", root=root)).address + "?episode=1")
    at_step(page, 1, 0)
    page.route("**/api/label", lambda route: route.fulfill(status=404), times=1)
    page.keyboard.press("k")
    page.click("#unsaved >> text=Discard")
    page.keyboard.press("4")
    assert saved(page) == {"keep": {}, "score": {"1": 4}, "note": {}}
    expect(page.locator("#unsaved")).to_be_hidden()
