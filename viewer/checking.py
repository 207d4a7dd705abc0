"""`robofeed check`, on a thread that lets the page's requests go first."""

import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from ..episodes import DatasetError
from ..pipeline.findings import Examiner, Finding
from ..storage.remote import is_remote
from ..storage.trimmed import steps_lost_to
from .episodes import Dataset

log = logging.getLogger(__name__)

_SMALL_BYTES, _SMALL_EPISODES = 2**37, 10_000
_MOST_LISTED = 100
_COURTESY_SECONDS = 1.0


class _Stopped(Exception):
    pass


class Checking:
    """Its findings have a mixture's ids, and count steps as the page does."""

    def __init__(self, datasets: list[Dataset]) -> None:
        self._datasets, self._lock, self._thread = datasets, threading.Lock(), None
        self._stopping, self._busy_until = threading.Event(), 0.0
        self._state, self._error, self._examiners = "idle", None, list[Examiner]()
        self._found: list[Finding] = []
        self._by_episode: dict[str | None, list[Finding]] = {}

    @property
    def is_cheap(self) -> bool:
        """Whether to read everything without being asked."""
        stores = [dataset.stored for dataset in self._datasets]
        size = sum(
            int(data.lengths.sum()) * feature.step_bytes
            for data in stores
            for feature in data.features.values()
        )
        is_local = not any(is_remote(reader.root) for data in stores for reader in data.readers)
        return is_local and size <= _SMALL_BYTES and self._total <= _SMALL_EPISODES

    def start(self) -> None:
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._stopping.clear()
                self._state, self._error, self._examiners = "running", None, []
                self._found, self._by_episode = [], {}
                self._thread = threading.Thread(target=self._run, name="check", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if thread := self._thread:
            thread.join()

    def give_way(self) -> None:
        self._busy_until = time.monotonic() + _COURTESY_SECONDS

    def progress(self) -> dict[str, Any]:
        done = sum(examiner.done for examiner in self._examiners)
        counts = {"done": done, "total": self._total, "found": len(self._found)}
        return {"state": self._state, "error": self._error} | counts

    def groups(self) -> list[dict[str, Any]]:
        """Findings of one kind together, errors first."""
        groups: dict[tuple[str, str, str], list[Finding]] = {}
        for each in self._found[:]:
            groups.setdefault((each.severity, each.kind, each.feature or ""), []).append(each)
        return [
            {"count": len(own), "findings": list(map(_plain, own[:_MOST_LISTED]))}
            for _, own in sorted(groups.items())
        ]

    def of(self, episode_id: str) -> list[dict[str, Any]]:
        return list(map(_plain, self._by_episode.get(episode_id, ())))

    @property
    def _total(self) -> int:
        return sum(len(dataset.places) for dataset in self._datasets)

    def _run(self) -> None:
        try:
            for finding in (each for own in self._datasets for each in self._findings(own)):
                self._by_episode.setdefault(finding.episode, []).append(finding)
                self._found.append(finding)
            self._state = "done"
        except _Stopped:
            self._state = "stopped"
        except Exception as error:
            if not isinstance(error, DatasetError):
                log.exception("The check failed.")
            self._state, self._error = "failed", str(error)

    def _findings(self, dataset: Dataset) -> Iterator[Finding]:
        lost = steps_lost_to(dataset.feed.options.shift)[0]
        self._examiners.append(examiner := Examiner(dataset.feed, self._before_read))
        for each in examiner.all_findings():
            earlier = lost + (dataset.feed.options.shift or {}).get(each.feature or "", 0)
            steps = [max(0, step - earlier) for step in each.steps]
            yield replace(each, episode=each.episode and dataset.prefix + each.episode, steps=steps)

    def _before_read(self) -> None:
        while not self._stopping.is_set() and (pause := self._busy_until - time.monotonic()) > 0:
            self._stopping.wait(pause)
        if self._stopping.is_set():
            raise _Stopped


def _plain(finding: Finding) -> dict[str, Any]:
    first = finding.steps[0] if finding.steps else None
    return asdict(replace(finding, steps=[])) | {"step": first, "steps": len(finding.steps)}
