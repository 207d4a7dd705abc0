"""Diffusion Policy's real-robot videos, `videos/<episode>/<camera>.mp4` beside the buffer."""

from pathlib import Path

import numpy as np

from ..episodes.errors import DatasetError, mismatch
from ..episodes.features import Feature
from ..episodes.selection import natural_key
from ..storage.video import Video


class RobotVideos:
    """Cameras by the key `videos/<camera>`. They run faster than the buffer's rows."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        paths = sorted(
            (p for p in folder.glob("*/*.mp4") if p.name[0] != "."),
            key=lambda p: natural_key(str(p)),
        )
        self.videos = {path: Video(path) for path in paths}
        self.features: dict[str, Feature] = {}
        self._faults: dict[str, str] = {}
        for path, video in self.videos.items():
            if (key := f"videos/{path.stem}") not in self.features:
                self.features[key] = Feature((0, 0, 3), "uint8", is_image=True)
                try:
                    self.features[key] = Feature((*video.size, 3), "uint8", is_image=True)
                except DatasetError as error:
                    self._faults[key] = str(error)

    def faults(self, episode_id: str) -> dict[str, str]:
        fix = "Copy it, or leave the camera out of `cameras`."
        return self._faults | {
            key: str(mismatch(path, repr(key), "a video", "no such file", fix))
            for key in self.features
            if (path := self._path(episode_id, key)) not in self.videos
        }

    def read(self, episode_id: str, key: str, seconds: np.ndarray, out: np.ndarray) -> None:
        """The nearest frames. The last one repeats if the video runs short."""
        video = self.videos[self._path(episode_id, key)]
        video.read_into(video.nearest(seconds), out)

    def _path(self, episode_id: str, key: str) -> Path:
        return self._folder / episode_id / f"{key.partition('/')[2]}.mp4"
