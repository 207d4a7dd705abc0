"""Object stores on loopback: moto behind a gate that counts and fails, a web server, and a Hub."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

KEY, SECRET = "the-key-id", "s3cr3t/of+the-bucket"


def reach_nothing_else():
    for name in [n for n in os.environ if n.startswith(("AWS_", "HF_")) or "PROXY" in n.upper()]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"


class Handler(BaseHTTPRequestHandler):
    """A subclass gives `answer`. `server.faults` says what to do to the next requests for bytes."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, wants_bytes = self.server, self.headers["Range"] not in (None, "bytes=0-0")
        time.sleep(server.delay)
        with server.choosing:
            fault = next(server.faults, None) if wants_bytes else None
        time.sleep(2 * (fault == "silent"))
        status, headers, body = (fault, {}, b"") if isinstance(fault, int) else self.answer()
        if wants_bytes and status < 300:
            server.served.append((unquote(urlsplit(self.path).path), len(body)))
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(
                body[: len(body) // (2 if fault == "cut" else 1)] * (self.command == "GET")
            )
        self.close_connection = fault == "cut"

    do_HEAD = do_GET

    def part_of(self, path, tag):
        size, wanted = path.stat().st_size, re.findall(r"\d+", self.headers["Range"] or "")
        if not (wanted and self.server.serves_ranges):
            return 200, {"ETag": tag}, path.read_bytes()
        first, last = int(wanted[0]), min(int(wanted[1]), size - 1)
        with path.open("rb") as file:
            body = os.pread(file.fileno(), max(0, last + 1 - first), first)
        return 206, {"ETag": tag, "Content-Range": f"bytes {first}-{last}/{size}"}, body

    def log_message(self, *_):
        pass


class Gate(Handler):
    """moto takes any key, so this refuses the wrong ones as S3 does."""

    def answer(self):
        if f"Credential={KEY}/" not in (self.headers["Authorization"] or ""):
            return 403, {}, b"<Error><Code>InvalidAccessKeyId</Code><Message>No.</Message></Error>"
        connection = HTTPConnection("127.0.0.1", self.server.moto_port)
        connection.request(self.command, self.path, headers=dict(self.headers))
        with connection.getresponse() as reply:
            kept = {
                n: v for n, v in reply.getheaders() if n not in ("Connection", "Server", "Date")
            }
            return reply.status, kept, reply.read()


class Web(Handler):
    """A folder with index pages."""

    def answer(self):
        path = self.server.folder / unquote(urlsplit(self.path).path).strip("/")
        if self.server.token not in self.path:
            return 401, {}, b""
        if path.is_dir():
            names = (quote(child.name) + "/" * child.is_dir() for child in path.iterdir())
            page = "".join(f'<a href="{name}">x</a>' for name in ("../", "?C=N;O=D", *names))
            return 200, {"Content-Type": "text/html"}, page.encode()
        return self.part_of(path, tag_of(path)) if path.exists() else (404, {}, b"")


class Hub(Handler):
    """The dataset `lab/cups`. `server.commits` has each commit's folder, the newest last."""

    def answer(self):
        path, commits = unquote(urlsplit(self.path).path), self.server.commits
        match = re.fullmatch(r"(?:/api)?/datasets/lab/cups(?:/(\w+)/([^/]+)/?(.*))?", path)
        if not match:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = match[2] if match[2] in commits else list(commits)[-1]
        own = (folder := commits[commit]) / (match[3] or "")
        if match[1] == "resolve":
            return self.part_of(own, tag_of(own))
        if match[1] != "tree":
            return 200, {}, json.dumps({"id": "lab/cups", "sha": commit}).encode()
        if not own.is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        tree = [
            {
                "type": "file" if p.is_file() else "directory",
                "path": p.relative_to(folder).as_posix(),
            }
            | {"size": p.stat().st_size, "oid": tag_of(p)}
            for p in (own.rglob("*") if "recursive=true" in self.path.lower() else own.iterdir())
        ]
        return 200, {}, json.dumps(tree).encode()


def tag_of(path):
    return f'"{hashlib.md5(f"{path} {path.stat().st_mtime_ns}".encode()).hexdigest()}"'


class Server(ThreadingHTTPServer):
    request_queue_size, delay, token, serves_ranges = 128, 0, "", True

    def __init__(self, handler, **settings):
        super().__init__(("127.0.0.1", 0), handler)
        self.url, self.faults, self.served = f"http://127.0.0.1:{self.server_port}", iter(()), []
        vars(self).update(settings, choosing=threading.Lock())
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """Killed clients are part of the tests."""

    def bytes_of(self, part=""):
        return sum(size for name, size in self.served if part in name)


class S3(Server):
    """A new bucket."""

    def __init__(self, moto_port):
        super().__init__(Gate, moto_port=moto_port, bucket=f"lab-{uuid.uuid4().hex[:8]}")
        self.options = {"endpoint_url": self.url, "key": KEY, "secret": SECRET}
        self.send("PUT", "")

    def send(self, method, key, body=b""):
        connection = HTTPConnection("127.0.0.1", self.moto_port)
        signed = f"AWS4-HMAC-SHA256 Credential={KEY}/20260101/us-east-1/s3/aws4_request"
        headers = {"Authorization": signed, "Content-Type": "application/octet-stream"}
        connection.request(method, quote(f"/{self.bucket}/{key}"), body, headers)
        with connection.getresponse() as reply:
            assert reply.status < 300, reply.read()

    def upload(self, root):
        """Its URL."""
        for path in [root] if root.is_file() else filter(os.path.isfile, root.rglob("*")):
            self.send("PUT", path.relative_to(root.parent).as_posix(), path.read_bytes())
        return f"s3://{self.bucket}/{root.name}"


@contextmanager
def moto():
    """Its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, env=os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}, **quiet
    ) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()
