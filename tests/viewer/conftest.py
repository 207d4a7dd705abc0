import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import fakes
import pytest
from playwright.sync_api import expect, sync_playwright

from robofeed.episodes import ACTION, STATE
from robofeed.viewer.server import listening, serving
from robofeed.viewer.viewer import Viewer


class Client:
    """Asks a running viewer what its page would."""

    def __init__(self, address):
        self.address = address

    def send(self, path, body=None, headers=()):
        request = Request(self.address + path, body, dict(headers))
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, response.read()
        except HTTPError as error:
            with error:
                return error.code, error.read()

    def get(self, name, status=200, **query):
        found, content = self.send(f"api/{name}?{urlencode(query)}")
        assert found == status, content
        return content if name == "frames" and status == 200 else json.loads(content)

    def post(self, name, status=200, **body):
        as_json = {"Content-Type": "application/json"}
        found, content = self.send(f"api/{name}", json.dumps(body).encode(), as_json)
        assert found == status, content
        return json.loads(content)

    def label(self, episode, field, value, status=200, **more):
        return self.post("label", status, episode=episode, field=field, value=value, **more)

    def column(self, name, **query):
        page = self.get("episodes", **query)
        return [row[page["columns"].index(name)] for row in page["rows"]]

    def findings(self):
        while (state := self.get("status")["check"]["state"]) == "running":
            time.sleep(0.05)
        assert state == "done"
        return [each for group in self.get("findings") for each in group["findings"]]


@pytest.fixture
def client_of():
    return Client


@pytest.fixture
def serve():
    """Serves a DataModule until the test ends. Its labels go to the working folder."""
    with ExitStack() as stack:

        def start(module, labels=Path("labels.csv")):
            viewer = Viewer(module.feed, labels)
            return Client(stack.enter_context(serving(viewer, listening(0))))

        yield start


OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
OFFLINE += [
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost",
]


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("No Chromium is on the PATH, so the viewer's page is not tested.")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser, serve):
    """Opens a tab. No script may fail, and no request may leave for another host."""
    context, faults = browser.new_context(viewport={"width": 1366, "height": 680}), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))

    def open_tab(address):
        (page := context.new_page()).goto(address)
        return page

    yield open_tab
    context.close()
    assert faults == []


@pytest.fixture
def root(tmp_path):
    names = {STATE: ["episode", "step", "both"], ACTION: ["minus", "half"]}
    features = {f"observation.images.{camera}": {"dtype": "image"} for camera in range(2)}
    features |= {
        n: {"dtype": "float32", "shape": [len(own)], "names": own} for n, own in names.items()
    }
    return fakes.write_lerobot(tmp_path / "data", info={"features": features})
