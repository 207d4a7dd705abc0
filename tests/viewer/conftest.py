import json
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

import pytest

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
