"""The images of a batch: read, resized and transformed a few samples at a time, on threads."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ...episodes import Anchors
from ...episodes.errors import mismatch
from ...storage.buffers import BufferPool
from ...transforms.chain import Chain
from ...transforms.frames import as_tensor, convert_into
from ...transforms.image_steps import OnFrames, Resize
from ..loading.threads import Later, later
from .sample_plan import SamplePlan

# Small enough that frames are still in the CPU's cache when they are converted.
_TASK_BYTES = 2**21
# Decoding less is not worth waking a thread for.
_LEAST_DECODED_BYTES = 2**18
# A caller that takes one on is soon back at its training step.
_DECODING_TASKS_PER_THREAD = 4
# A frame of 480x640 is reused too. Nobody keeps scratch, so a huge page for each wastes little.
_LEAST_SCRATCH_BYTES = 2**19


@dataclass(frozen=True)
class _Layout:
    """One window's images. Shapes are of one step, channels last."""

    cameras: list[str]
    is_stacked: bool
    read_shapes: list[tuple[int, ...]]
    shape: tuple[int, ...]
    channels_first: bool
    is_direct: bool
    is_one_copy: bool


class ImageBatcher:
    """Gathers a plan's image windows, and does the work of a chain's first two steps on the way.

    Building it checks that the frames can be stacked.
    """

    def __init__(
        self, plan: SamplePlan, chain: Chain, threads: int = 0, buffers: BufferPool | None = None
    ) -> None:
        self._data, self.threads = plan.data, threads
        self._sizing, self._step = chain.find(Resize).sizing, chain.find(OnFrames)
        self._buffers = buffers or BufferPool()
        self._scratch = BufferPool(least_bytes=_LEAST_SCRATCH_BYTES)
        planned = {key: window for key, window in plan.windows.items() if window.is_image}
        self._layouts = {
            key: self._lay_out(window.features, window.is_stacked)
            for key, window in planned.items()
        }
        sample_bytes = sum(
            len(planned[key].offsets) * sum(map(math.prod, layout.read_shapes))
            for key, layout in self._layouts.items()
        )
        self.sample_bytes = sample_bytes * np.dtype(self._step.dtype).itemsize
        cameras = (camera for layout in self._layouts.values() for camera in layout.cameras)
        columns = list(map(plan.data.column, cameras))
        for column in columns:
            column.prepare_reading()
        decodes = any(column.asks_reader for column in columns)
        least = _LEAST_DECODED_BYTES if decodes else _TASK_BYTES
        self._least_samples = max(1, least // max(1, sample_bytes))
        self._most_samples = max(1, _TASK_BYTES // max(1, sample_bytes))

    def begin(
        self, anchors: Anchors, steps: Mapping[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        """Each window's images, as (batch, steps, [cameras,] 3, height, width)."""
        size, settings = len(anchors.steps), self._step.draw(anchors.draws)
        outputs = {
            key: self._empty(
                (*steps[key].shape, len(layout.cameras), *layout.shape),
                self._step.dtype,
                layout,
                self._buffers,
            )
            for key, layout in self._layouts.items()
        }
        per_task = self._task_size(size)

        def fill(start: int) -> None:
            part = slice(start, start + per_task)
            for key, layout in self._layouts.items():
                self._fill(
                    layout,
                    anchors.episodes[part],
                    steps[key][part],
                    settings[part],
                    outputs[key][part],
                )

        parts = [later(partial(fill, start), self.threads) for start in range(0, size, per_task)]
        return partial(self._finish, parts, outputs)

    def _task_size(self, batch_size: int) -> int:
        layouts, shares = self._layouts.values(), self.threads + 1
        if self.threads and not all(layout.is_one_copy for layout in layouts):
            shares *= _DECODING_TASKS_PER_THREAD
        # Even a batch of small frames is shared, since few batches are read at a time.
        size = max(self._least_samples, math.ceil(batch_size / shares))
        # Frames that go straight into the batch gain nothing from staying in the CPU's cache.
        if not all(layout.is_direct for layout in layouts):
            size = min(size, self._most_samples)
        # Tasks of one size end together.
        return math.ceil(batch_size / math.ceil(batch_size / size)) if batch_size else size

    def _finish(
        self, parts: list[Later[None]], outputs: dict[str, np.ndarray]
    ) -> dict[str, torch.Tensor]:
        for wait in parts:
            wait()
        return {
            key: as_tensor(frames if self._layouts[key].is_stacked else frames[:, :, 0])
            for key, frames in outputs.items()
        }

    def _fill(
        self,
        layout: _Layout,
        episodes: np.ndarray,
        steps: np.ndarray,
        settings: list[Any],
        out: np.ndarray,
    ) -> None:
        if layout.is_one_copy and (column := self._data.stacked(layout.cameras)):
            column.gather(episodes, steps, out)
            return
        for position, camera in enumerate(layout.cameras):
            target, stored = out[:, :, position], self._data.features[camera].dtype
            if out.dtype == stored and not settings:
                self._data.gather(camera, episodes, steps, target)
                continue
            frames = self._empty(
                steps.shape + layout.read_shapes[position], stored, layout, self._scratch
            )
            self._data.gather(camera, episodes, steps, frames)
            if not settings:
                convert_into(frames, target)
            for sample, drawn in enumerate(settings):
                self._step.finish_frames(frames[sample], drawn, camera, target[sample])

    def _empty(
        self, shape: tuple[int, ...], dtype: str, layout: _Layout, pool: BufferPool
    ) -> np.ndarray:
        if layout.channels_first:
            return np.moveaxis(pool.empty((*shape[:-3], 3, *shape[-3:-1]), dtype), -3, -1)
        return pool.empty(shape, dtype)

    def _lay_out(self, cameras: list[str], is_stacked: bool) -> _Layout:
        data, step = self._data, self._step
        views = data.features[cameras[0]].shape[:-3]
        read_shapes, found = [], {}
        for camera in cameras:
            sizes = data.frame_sizes(camera)
            resized = {wanted: "every episode"} if (wanted := self._sizing.of(camera)) else sizes
            for size, episode in resized.items():
                found.setdefault(step.frame_size(size, camera), f"{camera!r} in {episode}")
            read_shapes.append((*views, *next(iter(resized)), 3))
        if len(found) > 1:
            sizes = ", ".join(f"{size} ({where})" for size, where in found.items())
            raise mismatch(
                data.where, "frames", "one size", sizes, "Set `image_size` or `cameras`."
            )
        is_copied = not (step.transforms or any(map(self._sizing.of, cameras)))
        channels_first = is_copied and data.column(cameras[0]).channels_first
        keeps_dtype = data.features[cameras[0]].dtype == step.dtype == "uint8"
        is_one_copy = is_copied and keeps_dtype and data.stacked(cameras) is not None
        return _Layout(
            cameras,
            is_stacked,
            read_shapes,
            (*views, *next(iter(found)), 3),
            channels_first,
            keeps_dtype and not step.transforms,
            is_one_copy,
        )
