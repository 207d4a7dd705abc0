"""The viewer in a real browser: a table of 100,000 episodes, and three 480x640 cameras playing."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import choosing
import lerobot_data
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

CAMERAS = [f"observation.images.{name}" for name in ("top", "left", "right")]
SCREEN = {"width": 1440, "height": 800}
OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
# Plays to the end, and notes when each step was on all cameras' canvases.
PLAY = """(last) => new Promise((done) => {
  const canvases = [...document.querySelectorAll("canvas")], times = [];
  new MutationObserver(() => {
    if (new Set(canvases.map((each) => each.dataset.step)).size === 1) times.push(performance.now());
    if (canvases[0].dataset.step == last) done(times);
  }).observe(canvases[0], { attributeFilter: ["data-step"] });
  document.querySelector("#play").click();
})"""


@contextmanager
def viewer(folder: Path) -> Iterator[tuple[str, float]]:
    """The address of `robofeed view` in a new process, and the seconds until it printed that."""
    command = [sys.executable, "-m", "robofeed.cli", "view", folder / "data", "--port=0"]
    command += ["--data.val_fraction=0"]
    command += ["--labels", folder / "labels.csv", "--data.cache_dir", folder / "cache"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = (re.search(r"http://\S+", line) for line in process.stdout)
            yield next(filter(None, lines))[0], time.perf_counter() - began
        finally:
            process.terminate()


def seconds_until(page: Page, act: Callable[[], object], selector: str) -> float:
    began = time.perf_counter()
    act()
    page.wait_for_function("(selector) => document.querySelector(selector)", arg=selector)
    page.evaluate(PAINTED)
    return time.perf_counter() - began


def table_times(browser: Browser, address: str, number: int) -> dict[str, float]:
    """In a tab with an empty cache. Each round has a condition and a label of its own."""
    with browser.new_context(viewport=SCREEN) as context:
        page = context.new_page()
        times = {"table": seconds_until(page, lambda: page.goto(address), "#rows tbody tr")}
        page.wait_for_selector("#lengths .point")
        sort = page.locator("th:has-text('score') button").click
        times["sort"] = seconds_until(page, sort, "[title='Sort by score']:is([aria-sort] *)")
        page.fill("#where", f"score > {number} AND success")
        enter = lambda: page.keyboard.press("Enter")  # noqa: E731
        times["filter"] = seconds_until(page, enter, "#show-config:enabled")
        page.locator("#rows tbody a").first.click()
        page.wait_for_selector(".plot svg")
        times["label"] = seconds_until(page, lambda: page.keyboard.press("d"), "[data-state=saved]")
    return times


def playing(browser: Browser, address: str, steps: int, speed: int) -> str:
    with browser.new_context(viewport=SCREEN) as context:
        (page := context.new_page()).goto(f"{address}?episode=0")
        page.wait_for_selector(".plot + .plot .trace")
        page.wait_for_selector("canvas[data-step='0']")
        page.select_option("#speed", str(speed))
        psutil.cpu_percent()
        times = page.evaluate(PLAY, steps - 1)
        busy = psutil.cpu_percent()
    rate = 1000 * (len(times) - 1) / (times[-1] - times[0])
    drawn = f"{len(times)} of {steps - 1} drawn"
    return f"{rate:.1f} steps a second at {speed}x ({drawn}, all cores {busy:.0f}% busy)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["table", "AV1", "H.264"], help="or a codec")
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        for part in options.parts:
            folder = Path(scratch, part)
            if part == "table":
                choosing.write(folder, options.episodes)
                with viewer(folder) as (address, start):
                    rounds = [table_times(browser, address, n) for n in range(options.rounds)]
                print(f"{options.episodes:,} labelled episodes: first start {start:.1f} s")
                for name in rounds[0]:
                    own = [each[name] for each in rounds]
                    print(f"  {name}: median {median(own):.2f} s, slowest {max(own):.2f} s")
                continue
            lerobot_data.write(folder / "data", 1, options.steps, CAMERAS, part)
            with viewer(folder) as (address, _):
                for speed in (1, 2):
                    print(
                        f"Three cameras in {part}: {playing(browser, address, options.steps, speed)}"
                    )


if __name__ == "__main__":
    main()
