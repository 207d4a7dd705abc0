"""Draw what the model gets for a few training samples, or play one episode as a GIF or MP4."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from ..demo.examples import as_examples
from ..episodes import ACTION
from ..episodes.errors import check_at_least, check_choice, import_extra
from ..episodes.progress import with_progress
from ..pipeline import Feed
from ..viewer.pictures import as_pixels
from .chunk_plot import HEIGHT, chunk_plot
from .errors import UsageError
from .outputs import checked_out
from .tools import CHUNKS, datasets_of, parse, tool_parser

_MARGIN, _BACKGROUND = 4, 110


def run(command: str, arguments: list[str]) -> None:
    parser = tool_parser(command, __doc__, prints_facts=False)
    parser.add_argument("--samples", type=int, default=4, help="how many to draw; default: 4")
    parser.add_argument("--episode", metavar="ID", help="play this episode instead")
    parser.add_argument(
        "--out", metavar="FILE", help="default: preview.png, or episode.gif for an episode"
    )
    options, module = parse(parser, arguments, collate=CHUNKS)
    check_at_least(1, samples=options.samples)
    usual = "preview.png" if options.episode is None else "episode.gif"
    out = checked_out(options.out or usual, module, _may_be_a_preview)
    check_choice(
        "--out",
        out.suffix.lower(),
        [".png", ".jpg"] if options.episode is None else [".gif", ".mp4"],
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    if options.episode is None:
        Image.fromarray(_draw_samples(module, options.samples)).save(out)
    else:
        _save_episode(module, options.episode, out)
    print(f"Saved to {out}")


def _may_be_a_preview(path: Path, root: Path) -> bool:
    """No format keeps its frames as pictures at the top of its folder."""
    is_named_so = "preview" in f"{path.parent.name}/{path.name}".lower() and path.parent != root
    is_at_top = path.parent == root and (path.suffix.lower() != ".mp4" or "preview" in path.name)
    return is_at_top or is_named_so


def _draw_samples(module: Any, count: int) -> np.ndarray:
    module.batch_size = count
    batch = next(iter(module.train_dataloader()))
    images, _, actions, is_pad = as_examples(
        getattr(module, "finish_batch", lambda same: same)(batch)
    )
    rows, feeds = [], [dataset.feed for dataset in datasets_of(module).values()]
    for sample in range(len(actions)):
        frames = [
            frame for camera in images for frame in camera[sample].reshape(-1, *camera.shape[-3:])
        ]
        padded = (
            np.zeros(actions.shape[1], bool) if is_pad is None else is_pad[sample].cpu().numpy()
        )
        has_owner = isinstance(batch, dict) and "dataset_index" in batch
        own = [feeds[int(batch["dataset_index"][sample])]] if has_owner else feeds
        names = _column_names(own, actions.shape[-1], module.action_dim)
        is_normalized = all(ACTION in feed.normalizer.entries for feed in own)
        what = "action" + ", normalized" * is_normalized
        plot = chunk_plot(actions[sample].float().cpu().numpy(), padded, names, what)
        rows.append(_side_by_side([*map(_tile, frames), plot]))
    gaps = [((0, 0), (0, max(r.shape[1] for r in rows) - row.shape[1]), (0, 0)) for row in rows]
    return np.vstack(
        [np.pad(*each, constant_values=_BACKGROUND) for each in zip(rows, gaps, strict=True)]
    )


def _column_names(feeds: list[Feed], width: int, padded_width: int) -> list[str]:
    """Those of the real columns, if the datasets agree on them and the collator has kept them."""
    features = [feed.parts[0].opened.features.get(ACTION) for feed in feeds]
    kinds = {tuple(map(own.label, range(own.size))) if own else () for own in features}
    names = kinds.pop() if len(kinds) == 1 else ()
    return list(names if names and width in (len(names), padded_width) else map(str, range(width)))


def _tile(image: torch.Tensor) -> np.ndarray:
    """One frame at a common height."""
    frame = as_pixels((image.float() if image.is_floating_point() else image).cpu().numpy())
    method = cv2.INTER_NEAREST if len(frame) < HEIGHT else cv2.INTER_AREA
    width = 2 * max(1, round(HEIGHT * frame.shape[1] / len(frame) / 2))
    return cv2.resize(frame, (width, HEIGHT), interpolation=method)


def _side_by_side(tiles: list[np.ndarray]) -> np.ndarray:
    margins = ((_MARGIN, _MARGIN), (_MARGIN, _MARGIN), (0, 0))
    return np.hstack([np.pad(tile, margins, constant_values=_BACKGROUND) for tile in tiles])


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
