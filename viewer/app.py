"""The page's files, and the addresses under /api that it asks."""

import json
import logging
import struct
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from ..episodes import DatasetError
from .guard import Guard
from .labelling import Conflict
from .viewer import Viewer

log = logging.getLogger(__name__)

_PAGE = Path(__file__).with_name("page")
_MEDIA = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_MOST_FRAMES, _MOST_BODY_BYTES = 32, 2**16
_MESSAGES = ("error", "message", "caveat", "refusal", "notice")


class _Asked(dict[str, Any]):
    """A request's query, or its body."""

    def text(self, name: str) -> str:
        if not isinstance(value := self.get(name) or "", str):
            raise DatasetError(f"{name}: expected text, found {value!r:.60}.")
        return value

    def number(self, name: str) -> int:
        if not ((text := self.text(name) or "0").isdecimal() and len(text) < 16):
            raise DatasetError(f"{name}: expected a whole number from 0, found {text!r:.60}.")
        return int(text)


class _Api:
    """Each method answers the address of its name. All run on threads."""

    READS = ("episodes", "config", "episode", "plot", "frames", "sample")
    POLLS = ("status", "findings", "remarks")
    WRITES = ("label", "check")

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer

    def status(self, _: _Asked) -> Any:
        return self._viewer.status()

    def findings(self, _: _Asked) -> Any:
        return self._viewer.checking.groups()

    def episodes(self, asked: _Asked) -> Any:
        return self._viewer.page(asked.text("where"), asked.text("sort"), asked.number("page"))

    def config(self, asked: _Asked) -> Any:
        return self._viewer.as_config(asked.text("where"))

    def episode(self, asked: _Asked) -> Any:
        episode, where, sort = map(asked.text, ("episode", "where", "sort"))
        return self._viewer.describe(episode, where, sort, bool(asked.number("lists")))

    def remarks(self, asked: _Asked) -> Any:
        """What the check and people have to say about an episode."""
        viewer, episode = self._viewer, asked.text("episode")
        return {"problems": viewer.problems(episode), "labels": viewer.labels_of(episode)}

    def plot(self, asked: _Asked) -> Any:
        return self._viewer.episode(asked.text("episode")).plot(asked.text("feature"))

    def frames(self, asked: _Asked) -> Any:
        """Each image file after its size. A negative size is that of an error's text."""
        episode, first = self._viewer.episode(asked.text("episode")), asked.number("first")
        steps = range(first, min(first + min(asked.number("count"), _MOST_FRAMES), episode.length))
        parts = []
        for frame in episode.frames(asked.text("camera"), steps):
            is_file = isinstance(frame, bytes)
            content = frame if is_file else self._viewer.without_secrets(str(frame)).encode()
            parts += [struct.pack("<i", len(content) * (1 if is_file else -1)), content]
        return Response(b"".join(parts), media_type="application/octet-stream")

    def sample(self, asked: _Asked) -> Any:
        episode, training = (
            self._viewer.episode(asked.text("episode")),
            asked.text("stage") != "eval",
        )
        step, draw = asked.number("step"), asked.number("draw")
        return self._viewer.sampler.sample(episode, step, training, draw)

    def label(self, asked: _Asked) -> Any:
        if asked.text("path") not in ("", str(self._viewer.labels.path)):
            raise DatasetError("This port now serves other labels. Start the earlier viewer again.")
        self._viewer.episode(episode := asked.text("episode"))
        self._viewer.labels.set(episode, asked.text("field"), asked.get("value"), asked.text("was"))
        return self._viewer.labels_of(episode)

    def check(self, asked: _Asked) -> Any:
        checking = self._viewer.checking
        (checking.start if asked.get("run") else checking.stop)()
        return checking.progress()

    def route(self, name: str) -> Route:
        async def endpoint(request: Request) -> Response:
            if name not in self.POLLS:
                self._viewer.checking.give_way()
            asked = await _body(request) if name in self.WRITES else dict(request.query_params)
            if not isinstance(asked, dict):
                return self._json({"error": "Expected a small JSON object."}, 400)
            return await run_in_threadpool(self._answer, getattr(self, name), _Asked(asked))

        return Route(f"/api/{name}", endpoint, methods=["POST" if name in self.WRITES else "GET"])

    def _answer(self, work: Callable[[_Asked], Any], asked: _Asked) -> Response:
        try:
            answer = work(asked)
            return answer if isinstance(answer, Response) else self._json(answer)
        except Conflict as error:
            return self._json({"error": str(error), "note": error.note}, 409)
        except DatasetError as error:
            return self._json({"error": str(error)}, 422)
        except Exception as error:  # A user's own reader, transform or collator may raise anything.
            log.exception("The viewer could not answer a request.")
            return self._json({"error": f"{type(error).__name__}: {error}"}, 500)

    def _json(self, answer: Any, status: int = 200) -> Response:
        text = json.dumps(self._scrubbed(answer), allow_nan=False, separators=(",", ":"))
        return Response(text, status, media_type="application/json")

    def _scrubbed(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self._scrubbed(own, name) for name, own in value.items()}
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            return list(map(self._scrubbed, value))
        if isinstance(value, str) and key in _MESSAGES:
            return self._viewer.without_secrets(value)
        return value


async def _body(request: Request) -> Any:
    """Another site's form can send text, but not JSON."""
    is_json = request.headers.get("content-type", "").startswith("application/json")
    size = request.headers.get("content-length", "")
    if not (is_json and size.isdecimal() and int(size) <= _MOST_BODY_BYTES):
        return None
    try:
        return await request.json()
    except (ValueError, RecursionError):
        return None


def _file(address: str, path: Path) -> Route:
    return Route(address, lambda _: FileResponse(path, media_type=_MEDIA[path.suffix]))


def application(viewer: Viewer) -> Starlette:
    """No address names a file: each of the page's own has its route."""
    api, plotly = _Api(viewer), Path(str(files("plotly") / "package_data" / "plotly.min.js"))
    routes = [api.route(name) for name in (*api.READS, *api.POLLS, *api.WRITES)]
    routes += [_file(f"/page/{own.name}", own) for own in _PAGE.iterdir() if own.suffix in _MEDIA]
    routes += [_file("/", _PAGE / "index.html"), _file("/page/plotly.min.js", plotly)]
    return Starlette(routes=routes, middleware=[Middleware(Guard)])
