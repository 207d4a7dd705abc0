"""An episode as an arrow or parquet table. Its last row holds the final observation, and padding."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...episodes.cached import cached
from ...episodes.errors import import_extra, listing, mismatch
from ...episodes.features import TEXT, Feature
from ...episodes.pictures import feature_of
from ...episodes.pins import Pins
from ...storage import parquet
from ...storage.cache import Cache
from ...storage.files import for_library, unreadable
from ...storage.joined_files import JoinedFiles, write_joined
from ...storage.remote import is_remote
from ..groups import served_dtype

EXTRA = "minari"
OBSERVED = ("observations", "infos")


def survey_table(path: Path, spaces: Mapping[str, Any]) -> dict[str, Any]:
    """What `survey_arrays` finds in a group, and the struct fields that lead to each array."""
    if _is_parquet(path):
        with parquet.opened(path, EXTRA) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
    else:
        with _arrow_table(path) as table:
            schema, rows = table.schema, table.num_rows
    if "actions" not in schema.names:
        raise mismatch(path, "columns", "'actions'", listing(schema.names), "Leave it out.")
    arrays, faults, fields, encoded, types = {}, {}, {}, [], {}
    for key, names, field in _leaves(schema, "", [], spaces):
        space, kind, has_final = spaces.get(key, {}), field.type, names[0] in OBSERVED
        width = getattr(kind, "list_size", None)
        dtype, fields[key] = _dtype(kind if width is None else kind.value_type), names
        if str(kind) == "binary" and space.get("is_picture"):
            arrays[key] = feature_of(tuple(space["shape"]), "uint8", has_final=has_final)
            encoded.append(key)
        elif str(kind) == "string":
            arrays[key] = Feature((), TEXT, has_final=has_final)
        elif dtype:
            shape = () if width is None else tuple(space.get("shape") or _shape(field, width))
            arrays[key] = feature_of(shape, served_dtype(key, dtype), has_final=has_final)
            if width is not None and math.prod(shape) != width:
                fix = "Correct the space in metadata.json."
                faults[key] = str(mismatch(path, repr(key), shape, f"{width} numbers", fix))
        else:
            types[key] = str(kind)
    found = {"length": max(0, rows - 1), "arrays": arrays, "faults": faults, "types": types}
    return found | {"rows": {}, "filters": {}, "fields": fields, "encoded": encoded}


def read_run(path: Path, names: Sequence[str], first: int, stop: int) -> np.ndarray:
    """Some rows of one leaf, flattened."""
    parts = []
    with _leaf(path, names) as column:
        for chunk in column.slice(first, stop - first).chunks:
            values = chunk.flatten() if hasattr(chunk.type, "list_size") else chunk
            if chunk.null_count or values.null_count:
                fix = "Repair the episode, or exclude it."
                raise mismatch(path, repr("/".join(names)), "a value in each row", "nulls", fix)
            parts.append(np.array(values.to_numpy(zero_copy_only=False)))
    return np.concatenate(parts)


class CachedFiles:
    """A column of image files. A table gives them only all at once, so they go into the cache."""

    def __init__(
        self, path: Path, names: Sequence[str], rows: int, cache: Cache, pins: Pins
    ) -> None:
        self._table, self._names, self._rows = path, names, rows
        self._cache, self._pins = cache, pins

    @cached
    def path(self) -> Path:
        def write(file: BinaryIO) -> None:
            with self._pins.unchanged(self._table):
                write_joined(file, read_run(self._table, self._names, 0, self._rows))

        facts = ["joined image files", self._pins.stamp(self._table), self._names]
        return self._cache.file(facts, write)

    def read_bytes(self, steps: np.ndarray) -> list[bytes]:
        return self._joined.read(steps)

    @cached
    def _joined(self) -> JoinedFiles:
        return JoinedFiles(self.path, self._rows)


@contextmanager
def _arrow_table(path: Path) -> Iterator[Any]:
    """Mapped, so that only the columns in use are read."""
    arrow = import_extra("pyarrow", EXTRA)
    try:
        with for_library(path) if is_remote(path) else arrow.memory_map(str(path)) as file:
            options = arrow.ipc.IpcReadOptions(use_threads=False)
            yield arrow.ipc.open_file(file, options=options).read_all()
    except (OSError, arrow.ArrowException) as error:
        raise unreadable(path, "an arrow file", error) from error


@contextmanager
def _leaf(path: Path, names: Sequence[str]) -> Iterator[Any]:
    with parquet.opened(path, EXTRA) if _is_parquet(path) else _arrow_table(path) as source:
        table = source.read([".".join(names)], use_threads=False) if _is_parquet(path) else source
        column = table[names[0]]
        column.validate()
        for name in names[1:]:
            column = column.flatten()[column.type.get_field_index(name)]
        column.validate(full=True)
        yield column


def _leaves(
    fields: Any, prefix: str, names: list[str], spaces: Mapping[str, Any]
) -> Iterator[tuple[str, list[str], Any]]:
    """A tuple's members get the keys that they have in HDF5."""
    for field in fields:
        as_member = f"{prefix}_index_{field.name}"
        is_member = any(f"{key}/".startswith(f"{as_member}/") for key in spaces)
        key, own = as_member if is_member else prefix + field.name, [*names, field.name]
        if str(field.type).startswith("struct"):
            yield from _leaves(field.type, f"{key}/", own, spaces)
        else:
            yield key, own, field


def _dtype(kind: Any) -> str | None:
    types = import_extra("pyarrow", EXTRA).types
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if types.is_integer(kind) or types.is_boolean(kind) else None


def _shape(field: Any, width: int) -> list[int]:
    """An array of `infos` has its shape in its field's metadata."""
    sides = (field.metadata or {}).get(b"shape", b"%d" % width)
    return [int(side) for side in sides.split(b",") if side.isdigit()]


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"
