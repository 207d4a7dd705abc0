"""The chosen episodes."""

from typing import NamedTuple

import numpy as np

from .reader import Encoded, Episode, Reader, Split


class Entry(NamedTuple):
    """A chosen episode, under the id that it has in the whole dataset."""

    id: str
    split: Split | None
    reader: Reader
    episode: Episode

    def read(self, key: str, steps: np.ndarray, out: np.ndarray) -> None:
        try:
            self.reader.read(self.episode, key, steps, out)
        finally:
            for path in self.reader.files_of(self.episode, key):
                self.reader.pins.check(path)

    def read_encoded(self, key: str, steps: np.ndarray) -> Encoded | None:
        with self.reader.pins.unchanged(*self.reader.files_of(self.episode, key)):
            return self.reader.read_encoded(self.episode, key, steps)
