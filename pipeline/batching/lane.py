"""The way to a device: pinned memory, and a stream beside the one that trains.

Other devices than CUDA take the same steps with torch's stand-ins, which do nothing.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ...episodes.devices import sent
from ...episodes.locks import process_lock
from ...storage.buffers import WORTH_REUSING_BYTES, BufferPool
from ..loading.threads import Later, in_turn
from .nested import map_tensors

_MOST_IN_FLIGHT = 3
_END = object()


class Lane:
    """One loader's."""

    def __init__(self, device: torch.device, pins: bool = True) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        self.pins = pins and self._is_cuda
        self._api: Any = torch.cuda if self._is_cuda else torch.cpu
        self.buffers = BufferPool(partial(_pinned_bytes, device) if self.pins else None)
        self._has_begun = False
        self._steps: deque[Any] = deque()
        self._sending: list[torch.Tensor] = []
        self._in_flight: deque[tuple[Any, list[torch.Tensor]]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lane, (self.device, self.pins)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Begin a copy. Recycled memory is held until that has ended."""
        arrived = sent(tensor, self.device) if self.pins else tensor.to(self.device)
        if arrived is not tensor and tensor.nbytes >= WORTH_REUSING_BYTES:
            self._sending.append(tensor)
        return arrived

    def deliver(self, batches: Iterator[Any], ahead: int, is_heavy: bool) -> Iterator[Any]:
        """Batches on the device, ready for the caller's stream.

        The device's work on a heavy one is begun a step early, so that it runs beside training.
        """
        try:
            if is_heavy:
                # For what set-up has put there. Accelerate comes here for every batch.
                if not self._has_begun:
                    self._side.wait_stream(self._api.current_stream(self.device))
                    self._has_begun = True
                yield from in_turn(self._launched(batches), min(1, ahead))
                return
            for batch in batches:
                batch = map_tensors(self.send, batch)
                if self._sending:
                    self._mark(self._api.current_stream(self.device))
                yield batch
        finally:
            self._release(0)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """For a thread that decodes on the device. What it makes is complete when this ends.

        nvJPEG writes from a stream of its own, so it must not get memory that another stream has
        freed and is still using.
        """
        if not self._is_cuda:
            yield
            return
        with process_lock("nvJPEG"), torch.cuda.stream(self._decoding):
            try:
                yield
            finally:
                self._decoding.synchronize()

    def adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keep another stream's tensor from being reused while the current one needs it."""
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor

    # These wait to be asked for, since a worker gets a lane too and must not start CUDA.
    @property
    def _side(self) -> Any:
        return _streams(self.device)[0]

    @property
    def _decoding(self) -> Any:
        return _streams(self.device)[1]

    def _launched(self, batches: Iterator[Any]) -> Iterator[Later[Any]]:
        while True:
            with self._api.stream(self._side):
                if (batch := next(batches, _END)) is _END:
                    return
                batch = map_tensors(self.send, batch)
            begun, batch = [partial(self._received, batch, self._mark(self._side))], None
            yield begun.pop()  # A name for it would keep a delivered batch's memory from reuse.

    def _received(self, batch: Any, ready: Any) -> Any:
        # A batch's memory is free only once its step has run, so the CPU must not get far ahead.
        self._steps.append(self._event_on(training := self._api.current_stream(self.device)))
        if len(self._steps) > _MOST_IN_FLIGHT:
            self._steps.popleft().synchronize()
        ready.wait(training)
        return map_tensors(self.adopt, batch)

    def _mark(self, stream: Any) -> Any:
        """An event after the copies that have been begun, whose sources are held until then."""
        sending, self._sending, event = self._sending, [], self._event_on(stream)
        self._in_flight.append((event, sending))
        self._release(_MOST_IN_FLIGHT)
        return event

    def _event_on(self, stream: Any) -> Any:
        # Waiting for one that is not blocking would keep a core from decoding.
        event: Any = torch.cuda.Event(blocking=True) if self._is_cuda else torch.cpu.Event()
        event.record(stream)
        return event

    def _release(self, most: int) -> None:
        while self._in_flight and (len(self._in_flight) > most or self._in_flight[0][0].query()):
            event, _held = self._in_flight.popleft()
            event.synchronize()


class Road(NamedTuple):
    """How a stage's batches reach a device."""

    lane: Lane
    has_workers: bool


def _pinned_bytes(device: torch.device, size: int) -> np.ndarray:
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()


@cache
def _streams(device: torch.device) -> list[Any]:
    """Shared by all loaders, since torch keeps freed memory apart for each stream."""
    return [
        torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream() for _ in range(2)
    ]
