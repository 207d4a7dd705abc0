"""The Hub's own client, against a server on this machine that speaks its protocol."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import fakes
import pytest
from helpers import TESTS, python

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": oid(c)} for n, c in files.items()
            ]
            content = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            content = json.dumps({"id": "lab/cups", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            content = files[name := path.partition(f"/resolve/{COMMIT}/")[2]]
            self.server.fetched += [name] * (self.command == "GET")
        self.send_response(200)
        for header in {
            "X-Repo-Commit": COMMIT,
            "ETag": oid(content),
            "Content-Length": len(content),
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in [
            name for name in os.environ if name.upper().startswith("HF_") or "PROXY" in name.upper()
        ]:
            del os.environ[name]
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        os.environ["HF_HOME"], os.environ["HF_HUB_DISABLE_TELEMETRY"] = str(tmp_path / "home"), "1"
        yield server
        server.shutdown()


RUN = """
import fakes
from robofeed.pipeline import Feed

def serve(**options):
    feed = Feed("lerobot", repo_id="lab/cups", val_fraction=0, image_dtype="uint8", **options)
    batch = next(iter(feed.predict_dataloader()))
    frames = [batch[name][:, 0].movedim(1, -1).numpy() for name in feed.data.cameras]
    numbers = [fakes.frame_numbers(each).tolist() for each in frames]
    print(len(batch["action"]), numbers)

serve(cameras=[], max_episodes=1)
serve(cameras=["1"], include=[2])
serve(cameras=["1"], include=[2])
serve()
"""


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("v3.0", ["file-000.parquet", "file-001.parquet", "images.1/chunk-000/file-001.mp4"]),
        ("v2.1", ["000000.parquet", "000002.parquet", "images.1/episode_000002.mp4"]),
    ],
)
def test_only_the_files_of_the_chosen_episodes_and_cameras_are_fetched(
    hub, tmp_path, version, expected
):
    data = fakes.episodes([2, 1, 2], cameras=0)
    for episode, first in zip(data, (0, 2, 3), strict=True):
        numbers = range(first, first + len(episode))
        episode.frames = [
            [fakes.numbered_frame(10 * camera + n) for n in numbers] for camera in (0, 1)
        ]
    root = fakes.write_lerobot(tmp_path / "data", data, version, {}, per_file=2)
    paths = filter(os.path.isfile, root.rglob("*"))
    hub.files, hub.fetched = {p.relative_to(root).as_posix(): p.read_bytes() for p in paths}, []
    result = python("-c", f"import sys; sys.path.append({str(TESTS)!r})\n{RUN}")
    assert result.stdout.splitlines() == [
        "2 []",
        *["2 [[13, 14]]"] * 2,
        "5 [[0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]",
    ], result.stderr
    fetched = [name for name in hub.fetched if not name.startswith("meta/")]
    assert all(map(str.endswith, fetched, expected)), fetched
    assert sorted(hub.fetched) == sorted(hub.files)
