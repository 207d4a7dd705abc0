"""What a reader may say about many episodes at once, where one by one would take too long."""

from abc import ABC, abstractmethod

import numpy as np

DOUBTFUL = -1


class Bulk(ABC):
    """A reader's listed episodes as the rows of a table. `rows` is an array of places in `ids`.

    It vouches only for what is plainly sound, and raises nothing about the rest. That goes to the
    reader's own methods, which know how to repair it or what to say.
    """

    @property
    @abstractmethod
    def ids(self) -> list[str]:
        """Those of `list_episodes`, in natural order."""

    @property
    @abstractmethod
    def splits(self) -> np.ndarray:
        """Each one's stored split or None, as an array of objects."""

    @abstractmethod
    def describe(self, rows: np.ndarray) -> np.ndarray:
        """Each episode's length, or `DOUBTFUL`.

        For those with a length, the reader's `describe` is called only when an `Episode` is needed.
        It must then be quick, and give all of them one `arrays`, with no `source`, `real_robot` or
        `unreadable`. `seekable` must be alike for them, and their files pinned by now.
        """

    def passes(self, rows: np.ndarray, key: str) -> np.ndarray:
        """For each episode, True if `check_array` would surely raise nothing."""
        return np.zeros(len(rows), bool)

    def read(self, rows: np.ndarray, key: str) -> np.ndarray | None:
        """All that `read` gives for these episodes, end to end and from pinned files, or None."""
        return None

    def text_runs(self, rows: np.ndarray, key: str) -> list[tuple[str, int]] | None:
        """The same for text, as each string with the number of steps that it lasts."""
        return None

    def release(self) -> None:  # noqa: B027
        """Told that a pass of reads is over, so that it can free what it kept for the next one."""
