"""Fixtures for tests that read a dataset from a server."""

import fakes
import pytest
import stores

from robofeed.storage.remote import retries


@pytest.fixture
def short_waits(monkeypatch):
    stores.reach_nothing_else()
    monkeypatch.setattr(retries, "WAITS", (0.01,) * 3)


@pytest.fixture
def root(tmp_path):
    return fakes.write_aloha(tmp_path / "served" / "cups [1] é")


@pytest.fixture
def web(root):
    with stores.Server(stores.Web, folder=root.parent) as server:
        server.root, server.options = f"{server.url}/cups%20%5B1%5D%20%C3%A9", {}
        yield server
