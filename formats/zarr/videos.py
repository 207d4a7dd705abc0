"""Diffusion Policy's real-robot videos, `videos/<episode>/<camera>.mp4` beside the buffer."""

from pathlib import Path

import numpy as np

from ...episodes.errors import DatasetError
from ...episodes.features import Feature
from ...episodes.selection import natural_key
from ...storage.files import files_in
from ...storage.notes import Notes
from ...storage.video import Video


class RobotVideos:
    """Cameras by the key `videos/<camera>`. They run faster than the buffer's rows."""

    def __init__(self, folder: Path, notes: Notes) -> None:
        self._folder, self._notes = folder, notes
        paths = sorted(files_in(folder, "*/*.mp4"), key=lambda path: natural_key(str(path)))
        self.videos = {(p.parent.name, f"videos/{p.stem}"): Video(p, notes) for p in paths}
        self.features: dict[str, Feature] = {}
        self._faults: dict[str, str] = {}
        for (_, key), video in self.videos.items():
            if key not in self.features:
                self.features[key] = Feature((0, 0, 3), "uint8", is_image=True)
                try:
                    self.features[key] = Feature((*video.size, 3), "uint8", is_image=True)
                except DatasetError as error:
                    self._faults[key] = str(error)

    def faults(self, episode_id: str) -> dict[str, str]:
        faults = {key: self._video(episode_id, key).fault for key in self.features}
        return self._faults | {key: fault for key, fault in faults.items() if fault}

    def read(self, episode_id: str, key: str, seconds: np.ndarray, out: np.ndarray) -> None:
        """The nearest frames. The last one repeats if the video runs short."""
        video = self.videos[episode_id, key]
        video.read_into(video.nearest(seconds), out)

    def _video(self, episode_id: str, key: str) -> Video:
        usual = self._folder / episode_id / f"{key.partition('/')[2]}.mp4"
        return self.videos.get((episode_id, key), Video(usual, self._notes))
