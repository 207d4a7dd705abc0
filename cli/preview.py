"""Draw what the model gets for a few training samples, or play one episode as a GIF or MP4."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from ..demo.examples import as_examples
from ..episodes.errors import check_at_least, check_choice, import_extra
from ..episodes.progress import with_progress
from ..storage.files import expand
from .errors import UsageError
from .tools import parse, tool_parser

CHUNKS = {"class_path": "robofeed.collate.WindowCollator", "init_args": {"action_steps": 16}}
"""The collator for a path that comes without a config."""

_HEIGHT, _PLOT_WIDTH, _MARGIN = 160, 360, 4
_COLOURS = [
    (31, 119, 180),
    (255, 127, 14),
    (44, 160, 44),
    (214, 39, 40),
    (148, 103, 189),
    (140, 86, 75),
]


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__, prints_facts=False)
    parser.add_argument("--samples", type=int, default=4, help="how many samples to draw")
    parser.add_argument("--episode", help="the id of an episode to play")
    parser.add_argument("--out", help="default: preview.png, or episode.gif")
    options, module = parse(parser, arguments, collate=CHUNKS)
    check_at_least(1, samples=options.samples)
    out = expand(options.out or ("preview.png" if options.episode is None else "episode.gif"))
    check_choice(
        "--out",
        out.suffix.lower(),
        [".png", ".jpg"] if options.episode is None else [".gif", ".mp4"],
    )
    if options.episode is None:
        Image.fromarray(_draw_samples(module, options.samples)).save(out)
    else:
        _save_episode(module, options.episode, out)
    print(f"Saved to {out}")


def _draw_samples(module: Any, count: int) -> np.ndarray:
    module.batch_size = count
    batch = next(iter(module.train_dataloader()))
    images, _, actions, is_pad = as_examples(
        getattr(module, "finish_batch", lambda same: same)(batch)
    )
    rows = []
    for sample in range(len(actions)):
        frames = [
            frame for camera in images for frame in camera[sample].reshape(-1, *camera.shape[-3:])
        ]
        padded = (
            np.zeros(actions.shape[1], bool) if is_pad is None else is_pad[sample].cpu().numpy()
        )
        rows.append(
            _side_by_side([*map(_tile, frames), _plot(actions[sample].cpu().numpy(), padded)])
        )
    return np.vstack(rows)


def _tile(image: torch.Tensor) -> np.ndarray:
    """One frame at a common height. Standardized images are stretched to be visible."""
    pixels = image.cpu().float() / (1 if image.is_floating_point() else 255)
    if pixels.min() < 0 or pixels.max() > 1:
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-9)
    frame = (pixels * 255).round().byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
    method = cv2.INTER_NEAREST if len(frame) < _HEIGHT else cv2.INTER_AREA
    width = 2 * max(1, round(_HEIGHT * frame.shape[1] / len(frame) / 2))
    return cv2.resize(frame, (width, _HEIGHT), interpolation=method)


def _plot(actions: np.ndarray, is_pad: np.ndarray) -> np.ndarray:
    """A curve for each column of (steps, width), over grey where the steps are padding."""
    plot, reach = (
        np.full((_HEIGHT, _PLOT_WIDTH, 3), 250, np.uint8),
        max(1.0, float(np.abs(actions).max())),
    )
    edges = np.linspace(0, _PLOT_WIDTH, len(actions) + 1).round().astype(int)
    for step in np.flatnonzero(is_pad):
        plot[:, edges[step] : edges[step + 1]] = 215
    plot[_HEIGHT // 2] = 190
    for number, column in enumerate(actions.T):
        points = np.stack(
            [(edges[:-1] + edges[1:]) / 2, _HEIGHT * (0.5 - 0.38 * column / reach)], 1
        ).astype(np.int32)
        colour = _COLOURS[number % len(_COLOURS)]
        cv2.polylines(plot, [points], False, colour, 1, cv2.LINE_AA)
        cv2.circle(plot, points[0].tolist(), 2, colour, -1, cv2.LINE_AA)
    caption = f"{len(actions)} actions within +-{reach:.3g}" + ", grey is padding" * bool(
        is_pad.any()
    )
    cv2.putText(
        plot, caption, (4, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (60, 60, 60), 1, cv2.LINE_AA
    )
    return plot


def _side_by_side(tiles: list[np.ndarray]) -> np.ndarray:
    margins = ((_MARGIN, _MARGIN), (_MARGIN, _MARGIN), (0, 0))
    return np.hstack([np.pad(tile, margins, constant_values=110) for tile in tiles])


def _episode_frames(module: Any, episode: int) -> Iterator[np.ndarray]:
    data, processor = module.data.recorded, module.processor()
    for step in with_progress(range(data.lengths[episode]), "Playing", "frame"):
        live = {camera: data.read(camera, episode, np.array([step]))[0] for camera in data.cameras}
        seen = processor.observation(live)
        yield _side_by_side([_tile(seen[camera]) for camera in data.cameras])


def _save_episode(module: Any, episode_id: str, out: Path) -> None:
    check_choice("--episode", episode_id, module.episodes)
    if hasattr(module, "datasets"):
        name = next(name for name in module.datasets if episode_id.startswith(f"{name}/"))
        module, episode_id = module.datasets[name], episode_id.removeprefix(f"{name}/")
    if not module.data.recorded.cameras:
        raise UsageError("--episode: expected a camera to play, found none.")
    frames, rate = (
        _episode_frames(module, module.episodes.index(episode_id)),
        module.data.traits.fps or 20,
    )
    if out.suffix.lower() == ".gif":
        first, *rest = map(Image.fromarray, frames)
        first.save(out, save_all=True, append_images=rest, duration=max(20, 1000 / rate), loop=0)
        return
    av = import_extra("av", "video")
    with av.open(str(out), "w") as container:
        stream = container.add_stream("libx264", max(1, round(rate)))
        for number, frame in enumerate(frames):
            if not number:
                stream.height, stream.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
