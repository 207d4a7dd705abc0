"""What the tests of the viewer's page look at."""

import fakes
from playwright.sync_api import expect

from robofeed.storage.labels import Labels

CORNERS = """() => [...document.querySelectorAll("canvas")].map((canvas) => [
  ...canvas.getContext("2d").getImageData(canvas.width - 1, canvas.height - 1, 1, 1).data].slice(0, 3))"""


def ids_in(page):
    return page.locator("#rows tbody a")


def at_step(page, episode, step):
    """Wait until the cameras show the step, and then compare their pixels."""
    expect(page.locator("#episode-id")).to_have_text(str(episode))
    expect(page.locator(f"#recording:visible canvas[data-step='{step}']")).to_have_count(2)
    assert page.evaluate(CORNERS) == [
        fakes.frame(episode, step, c)[-1, -1].tolist() for c in (0, 1)
    ]


def saved(page):
    expect(page.locator("#saving")).to_have_text("Saved in labels.csv")
    return Labels.read("labels.csv").columns
