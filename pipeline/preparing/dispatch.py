"""The caller's side of an executor: datasets sent to its workers, and tasks awaited."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ...episodes.errors import DatasetError, mismatch
from ...episodes.progress import with_progress
from ...storage.files import expand
from ...storage.identity import identity
from ..loading.host import usable_cores
from ..opened_data import OpenedData, Recipe
from .parcels import CannotSend, Post
from .tasks import Job, job_from

log = logging.getLogger(__name__)

Task = Callable[[], Any]

_MOST_THREADS = 16


class Dispatcher:
    """One run. The executor decides what runs where and when, and what is tried again."""

    def __init__(self, command: str, executor: Executor) -> None:
        self._command, self._executor, self._post = command, executor, Post()
        self._shares_memory = isinstance(executor, ThreadPoolExecutor)
        # By id, each with the object, so that the id stays its own.
        self._sent: dict[int, tuple[Any, Any]] = {}
        self._said: set[str] = set()

    def job(self, opened: OpenedData) -> Callable[[], Job] | None:
        """What gives a worker the dataset. None if it has to stay in this process."""
        if id(opened) not in self._sent:
            self._sent[id(opened)] = opened, self._send_job(opened)
        return self._sent[id(opened)][1]

    def can_embed(self, opened: OpenedData) -> bool:
        """Whether workers get the encoder, if there is one."""
        recipe = opened.recipe
        return self._shares_memory or recipe.options.encoder is None or bool(self._encoder(recipe))

    def send(self, value: Any, folder: Path) -> Callable[[], Any]:
        if self._shares_memory:
            return lambda: value
        if id(value) not in self._sent:
            self._sent[id(value)] = value, self._post.send(value, folder)
        return self._sent[id(value)][1]

    @contextmanager
    def running(self, doing: str, tasks: Sequence[Task]) -> Iterator[Iterator[Any]]:
        """Submit all tasks, and give their results in order. Leaving cancels those that are left."""
        futures = deque()

        def results() -> Iterator[Any]:
            for _ in with_progress(range(len(tasks)), doing, "task"):
                result = futures[0].result()
                futures.popleft()
                yield result

        try:
            futures.extend(map(self._executor.submit, tasks))
            yield results()
        except BrokenExecutor as error:
            raise DatasetError(
                f"{self._command}: expected a working executor, found that it broke ({error}). Finished "
                f"parts are kept, so {self._command} again; with fewer workers, if memory ran out."
            ) from error
        finally:
            wait([future for future in futures if not future.cancel()])

    def works_alone(self, what: str, why: str) -> None:
        if (
            message := f"{self._command}: this process works alone on {what}, since {why}"
        ) not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def close(self) -> None:
        self._post.close()

    def _send_job(self, opened: OpenedData) -> Callable[[], Job] | None:
        if self._shares_memory:
            return self.send(Job(opened), Path())
        recipe = opened.recipe
        sent, secret = (_portable(recipe), self._encoder(recipe)), recipe.options.storage_options
        try:
            return self._post.send(sent, recipe.cache.folder, secret, job_from)
        except CannotSend as error:
            why = f"its options do not pickle ({error}). Use threads, or options that do."
            self.works_alone("a dataset", why)
            return None

    def _encoder(self, recipe: Recipe) -> Callable[[], Any] | None:
        """Apart from the other options, since a mixture's datasets may share a large one."""
        if (encoder := recipe.options.encoder) is None:
            return None
        if (key := id(encoder)) not in self._sent:
            self._sent[key] = encoder, None
            try:
                if identity(encoder):  # Otherwise, its embeddings say that they are not kept.
                    self._sent[key] = encoder, self._post.send(encoder, recipe.cache.folder)
            except CannotSend as error:
                self.works_alone("embeddings", f"the encoder does not pickle ({error}).")
        return self._sent[key][1]


@contextmanager
def dispatching(
    command: str, executor: Executor | None, datasets: Sequence[OpenedData]
) -> Iterator[Dispatcher]:
    """Without an executor, on as many threads as the datasets ask for."""
    with ExitStack() as stack:
        if executor is None:
            wanted = max(opened.recipe.options.num_threads or 0 for opened in datasets)
            count = wanted or min(_MOST_THREADS, usable_cores())
            executor = stack.enter_context(ThreadPoolExecutor(count, f"robofeed-{command}"))
        if not isinstance(executor, Executor):
            expected = "a concurrent.futures.Executor"
            fix = "Of a Dask client, pass `client.get_executor(pure=False)`."
            raise mismatch(command, "executor", expected, f"a {type(executor).__name__}", fix)
        yield stack.enter_context(closing(Dispatcher(command, executor)))


def _portable(recipe: Recipe) -> Recipe:
    """Without secrets or what only batches need, and with paths that hold in any working folder."""
    source, options = recipe.source, recipe.options
    lent = options.lent and replace(
        options.lent,
        choices=replace(options.lent.choices, labels=_absolute(options.lent.choices.labels)),
    )
    options = replace(options, labels=_absolute(options.labels), lent=lent, storage_options=None)
    # Which features are checked and read depends on whether there is an encoder.
    stand_in = None if options.encoder is None else nn.Identity()
    options = replace(options, encoder=stand_in, augment=(), eval_transforms=())
    return recipe._replace(source=replace(source, root=_absolute(source.root)), options=options)


def _absolute(paths: Any) -> Any:
    if isinstance(paths, list | tuple):
        return list(map(_absolute, paths))
    if not paths:
        return paths
    text = os.path.expandvars(str(paths)).removeprefix("file://")
    return text if "://" in text else expand(text)
