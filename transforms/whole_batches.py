"""Image work on any device, in a number of operations that does not grow with the batch.

No matrix product stands where precision matters, since autocast would run it in half.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import cv2
import numpy as np
import torch

from ..episodes.devices import sent
from ..storage.sizing import Size, Sizing, centred, cut_to_fit, scaled_to_fit

LUMA = np.array([0.2989, 0.587, 0.114])


def fitted(
    images: torch.Tensor, sizing: Sizing, size: Size, stretch: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """(..., height, width) at `size`. `stretch(images, size)` does the part that is resampling."""
    if sizing.how == "stretch":
        return stretch(images, size)
    if sizing.how == "crop":
        rows, columns = cut_to_fit(images.shape[-2:], size)
        return stretch(images[..., rows, columns], size)
    rows, columns = centred(size, scaled := scaled_to_fit(images.shape[-2:], size))
    margins = columns.start, size[1] - columns.stop, rows.start, size[0] - rows.stop
    return torch.nn.functional.pad(stretch(images, scaled), margins)


def resized(images: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """(..., height, width), as `storage.images.resize` would give each frame."""
    if (stored := tuple(images.shape[-2:])) == size:
        return images
    # A tracer's tensors must not get into the cache.
    weights = _weights.__wrapped__ if torch.compiler.is_compiling() else _weights
    rows, columns = weights(stored, size, images.device)
    with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        done = rows @ (images.to(torch.float32, memory_format=torch.contiguous_format) @ columns.T)
    return done if images.is_floating_point() else done.round_().clamp_(0, 255).byte()


@lru_cache(maxsize=32)
def _weights(
    stored: tuple[int, ...], size: tuple[int, int], device: torch.device
) -> list[torch.Tensor]:
    """Resizing is linear along each axis, so OpenCV itself can say what each pixel adds where."""
    shrinks = size[0] < stored[0] or size[1] < stored[1]
    method, found = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR, []
    for axis in (0, 1):
        # Its way of averaging depends on whether the other axis grows.
        target = 1 + (size[1 - axis] > stored[1 - axis]), size[axis]
        pixels = np.eye(stored[axis], dtype=np.float32)[:, :, None]
        spread = [cv2.resize(pixel, target, interpolation=method)[:, 0] for pixel in pixels]
        found.append(torch.from_numpy(np.stack(spread, 1)).to(device))
    return found


def sampling_grid(
    crops: Sequence[tuple[slice, slice, np.ndarray]], height: int, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """For `grid_sample`, and (batch, 1, height, width) shares of each pixel that are not black.

    Args:
        crops: Each sample's rows and columns, and its map from an output pixel into that crop with
            a border of one pixel, which repeats the edge.
    """
    facts = [
        np.c_[
            matrix,
            [columns.start, rows.start],
            [columns.stop - columns.start, rows.stop - rows.start],
            [width, height],
        ]
        for rows, columns, matrix in crops
    ]
    per_axis = sent(torch.from_numpy(np.array(facts, np.float32)), device)[:, None, None]
    along_x, along_y, origin, start, extent, side = per_axis.unbind(-1)
    x, y = (torch.arange(n, device=device, dtype=torch.float32) for n in (width, height))
    source = (origin + along_x * x[:, None]) + along_y * y[:, None, None]
    outside = (source - (extent + 1) / 2).abs_()
    coverage = ((extent + 3) / 2 - outside).clamp_(0, 1).prod(-1)
    inside = torch.minimum(source.clamp_(min=1), extent)
    return torch.addcmul((2 * start - 1) / side - 1, inside, 2 / side), coverage[:, None]


def colour_rounds(
    colours: Sequence[Sequence[tuple[str, float]]], device: torch.device
) -> torch.Tensor:
    """For each round and sample: the shares of a pixel, of its grey, and of its frame's mean grey.

    So samples that take the adjustments in different orders still pass the same operations.
    """
    most = max(map(len, colours))
    shares = [
        [(f, (1 - f) * (name == "saturation"), (1 - f) * (name == "contrast")) for name, f in own]
        + [(1, 0, 0)] * (most - len(own))
        for own in colours
    ]
    rounds = np.array(shares, np.float32).reshape(len(colours), most, 3).transpose(1, 2, 0)
    return sent(torch.from_numpy(rounds.copy()), device)[..., None, None, None, None]


def jittered(frames: torch.Tensor, rounds: torch.Tensor) -> torch.Tensor:
    """Float (batch, frames, 3, height, width), in place."""
    red, green, blue = frames.split(1, dim=2)
    for own, of_grey, of_mean in rounds:
        grey = (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])
        added = torch.addcmul(of_mean * grey.mean((3, 4), keepdim=True), grey, of_grey)
        torch.addcmul(added, frames, own, out=frames).clamp_(0, 1)
    return frames
