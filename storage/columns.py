"""One feature of all episodes, gathered a batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..episodes.selection import Entry

# From this row size on, a Python loop of plain copies beats an indexing pass and a second copy.
_COPY_ONE_BY_ONE_BYTES = 8192


class Column(ABC):
    channels_first = False
    """Whether frames lie in memory as (3, height, width), and are copied fastest that way."""

    @abstractmethod
    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        """Fill `out[i, k]` with step `steps[i, k]` of episode `episodes[i]`."""


class TableColumn(Column):
    """Episodes that lie end to end in one or more arrays.

    Args:
        tables: For each episode, the array that holds it.
        starts: For each episode, its first row there.
        per_step: False if each episode has one row for all its steps.
    """

    def __init__(
        self, tables: Sequence[np.ndarray], starts: np.ndarray, per_step: bool = True
    ) -> None:
        distinct = {id(table): table for table in tables}
        positions = {identity: position for position, identity in enumerate(distinct)}
        self._tables = list(distinct.values())
        self._table_of = np.array([positions[id(table)] for table in tables])
        self._starts, self._per_step = starts, per_step
        first = self._tables[0]
        self.channels_first = first.ndim >= 4 and first.strides[-1] > first.strides[-2]

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        rows = self._starts[episodes][:, None] + (steps if self._per_step else 0 * steps)
        if len(self._tables) == 1:
            _take(self._tables[0], rows, out)
            return
        table_of = self._table_of[episodes]
        if (table_of == table_of[0]).all():
            _take(self._tables[table_of[0]], rows, out)
        elif out[0].nbytes >= _COPY_ONE_BY_ONE_BYTES:
            for sample, table in enumerate(table_of.tolist()):
                _take(self._tables[table], rows[sample : sample + 1], out[sample : sample + 1])
        else:
            for table in np.unique(table_of):
                chosen = table_of == table
                out[chosen] = self._tables[table][rows[chosen]].reshape(-1, *out.shape[1:])


def _take(table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    is_plain = table.flags.c_contiguous and table.flags.aligned and out.flags.c_contiguous
    if is_plain and table.dtype == out.dtype:
        # The default mode would gather into a temporary array first.
        table.take(rows, axis=0, out=out.reshape(rows.shape + table.shape[1:]), mode="clip")
    elif table[0].nbytes >= _COPY_ONE_BY_ONE_BYTES and table.shape[1:] == out.shape[2:]:
        for sample, sample_rows in zip(out, rows.tolist(), strict=True):
            for position, row in enumerate(sample_rows):
                sample[position] = table[row]
    else:
        out[...] = table[rows].reshape(out.shape)


class ReaderColumn(Column):
    """Steps that the reader fetches from its files as they are needed."""

    def __init__(self, entries: Sequence[Entry], key: str) -> None:
        self._entries, self._key = entries, key

    def gather(self, episodes: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
        for sample, index in enumerate(episodes.tolist()):
            _, _, reader, episode = self._entries[index]
            reader.read(episode, self._key, steps[sample], out[sample])
