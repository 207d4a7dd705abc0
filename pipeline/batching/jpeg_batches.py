"""The images of a batch, from JPEG bytes that are decoded on the device."""

import warnings
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from ...episodes import Anchors, DatasetError
from ...episodes.devices import sent
from ...episodes.reader import Encoded
from ...storage.images import JPEG_END, JPEG_START
from ...storage.sizing import Sizing
from ...transforms.frames import as_tensor
from ...transforms.whole_batches import fitted, resized
from ..loading.threads import Later, later
from .lane import Lane
from .sample_plan import SamplePlan


class JpegBatcher:
    """Gives what an `ImageBatcher` without transforms does. Other cameras are decoded as usual."""

    def __init__(self, plan: SamplePlan, sizing: Sizing, lane: Lane, threads: int) -> None:
        self._plan, self._sizing, self._lane, self._threads = plan, sizing, lane, threads
        cameras = [name for w in plan.windows.values() if w.is_image for name in w.features]
        self._stored_sizes = {name: list(plan.data.frame_sizes(name)) for name in cameras}
        self._jpeg = {name for name in cameras if plan.data.column(name).holds_jpeg()}
        if cameras and not self._jpeg:
            raise DatasetError(
                f"decode_on_device: expected a camera that is stored as JPEG, found none in "
                f"{plan.data.where}. Set cache_frames='jpeg', or drop the option."
            )

    def begin(
        self, anchors: Anchors, steps: Mapping[str, np.ndarray]
    ) -> Later[dict[str, torch.Tensor]]:
        begun = {
            key: [
                later(partial(self._frames, name, anchors.episodes, own), self._threads)
                for name in self._plan.windows[key].features
            ]
            for key, own in steps.items()
        }
        lane = self._lane
        return lambda: {
            key: self._plan.joined(key, [lane.send(lane.adopt(frames())) for frames in cameras])
            for key, cameras in begun.items()
        }

    def _frames(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> torch.Tensor:
        data, failure = self._plan.data, None
        if name in self._jpeg and (encoded := data.column(name).encoded(episodes, steps)):
            try:
                with self._lane.decoding():
                    return self._decoded(encoded, name).unflatten(0, steps.shape)
            except (ImportError, RuntimeError, ValueError) as error:
                failure = error
        # The usual way either works, or says which step of which file is at fault.
        feature = data.features[name]
        shape = (*feature.shape[:-3], *(self._sizing.of(name) or self._stored_sizes[name][0]), 3)
        frames = data.gather(name, episodes, steps, np.empty(steps.shape + shape, feature.dtype))
        if failure:
            warnings.warn(f"{name!r}: decoded a batch on the CPU instead: {failure}", stacklevel=2)
        return as_tensor(frames)

    def _decoded(self, encoded: Encoded, name: str) -> torch.Tensor:
        # torchvision has announced its removal, after which frames take the usual way.
        from torchvision.io import ImageReadMode, decode_jpeg

        files = [file[: file.rfind(JPEG_END) + len(JPEG_END)] for file in encoded.files]
        if not all(file.startswith(JPEG_START) and file.endswith(JPEG_END) for file in files):
            raise ValueError("a frame is no whole JPEG")
        joined = torch.frombuffer(bytearray().join(files), dtype=torch.uint8)
        device = self._lane.device if self._lane.device.type == "cuda" else torch.device("cpu")
        frames = decode_jpeg(list(joined.split(list(map(len, files)))), ImageReadMode.RGB, device)
        by_size: dict[tuple[int, ...], list[int]] = {}
        for place, frame in enumerate(frames):
            by_size.setdefault(tuple(frame.shape[1:]), []).append(place)
        if by_size.keys() - self._stored_sizes[name]:
            raise ValueError(f"frames have the sizes {list(by_size)}")
        groups = (torch.stack([frames[place] for place in places]) for places in by_size.values())
        size = self._sizing.of(name)
        images, *others = (fitted(g, self._sizing, size, resized) if size else g for g in groups)
        if others:
            order = np.argsort(np.concatenate(list(by_size.values())))
            images = torch.cat([images, *others])[sent(torch.from_numpy(order), device)]
        return images.flip(1) if encoded.is_bgr else images
