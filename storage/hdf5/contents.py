"""What an HDF5 file holds itself: its links are followed, but never to another file."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5l  # pyright: ignore[reportAttributeAccessIssue]

from ...episodes.errors import DatasetError, mismatch
from ...episodes.scalars import as_written

_MOST_NAMES = 20_000
_BUILT_IN_FILTERS = (1, 2, 3, 5, 6, 32000)


class Contents(NamedTuple):
    """What a group holds at any depth, by path.

    Attributes:
        links: Errors about links and datasets that lead nowhere, or to another file, and about
            names that are not UTF-8.
    """

    datasets: dict[str, h5py.Dataset]
    links: dict[str, str]


def contents_of(group: h5py.Group) -> Contents:
    """Soft and hard links are followed, so a dataset is there under each of its names."""
    found, file, visits = Contents({}, {}), group.file, 0
    waiting, own_number = [("", group, [group.id])], file.id.fileno
    for prefix, parent, ancestors in waiting:
        for name in parent:
            if (visits := visits + 1) > _MOST_NAMES:
                fix = "Remove links between groups."
                raise mismatch(
                    file.filename, str(group.name), f"up to {_MOST_NAMES:,} names", "more", fix
                )
            if not isinstance(name, str):
                key = prefix + _printable(name)
                fault = mismatch(file.filename, repr(key), "a name in UTF-8", name, "Rename it.")
                found.links[key] = str(fault)
            elif (item := _followed(parent, name)) is None or item.id.fileno != own_number:
                found.links[prefix + name] = str(_bad_link(parent, name, prefix + name))
            elif isinstance(item, h5py.Group) and item.id not in ancestors:
                waiting.append((f"{prefix}{name}/", item, [*ancestors, item.id]))
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                try:
                    found.datasets[prefix + name] = stored_here(file, item)
                except DatasetError as error:
                    found.links[prefix + name] = str(error)
    in_order = sorted(found.datasets, key=lambda key: key.split("/"))
    return Contents({key: found.datasets[key] for key in in_order}, found.links)


def _followed(group: h5py.Group, name: str) -> Any:
    """None if the link leads nowhere, or names another file."""
    kind = group.id.links.get_info(name.encode()).type
    try:
        return None if kind == h5l.TYPE_EXTERNAL else group[name]
    except (KeyError, RuntimeError):
        if kind == h5l.TYPE_HARD:
            raise
        return None


def _bad_link(group: h5py.Group, name: str, key: str) -> DatasetError:
    link = group.get(name, getlink=True)
    target = ":".join(filter(None, (getattr(link, part, "") for part in ("filename", "path"))))
    return _stored_elsewhere(group.file, key, target)


def stored_here(file: h5py.File, dataset: h5py.Dataset) -> h5py.Dataset:
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    elsewhere = [name for name, *_ in dataset.external or []]
    elsewhere += [source.file_name for source in sources if source.file_name != "."]
    elsewhere += [s.dset_name for s in sources if s.file_name == "." and s.dset_name not in file]
    if elsewhere:
        raise _stored_elsewhere(file, dataset.name, elsewhere[0])
    return dataset


def own_item(file: h5py.File, key: str) -> Any:
    """A group or dataset, which no link may have taken from another file."""
    try:
        item = file[key]
    except (KeyError, RuntimeError, OSError):
        _refuse_bad_links(file, key)
        raise
    if item.id.fileno != file.id.fileno:
        raise _stored_elsewhere(file, key, item.file.filename)
    return with_filters(item) if isinstance(item, h5py.Dataset) else item


def _refuse_bad_links(group: h5py.Group, key: str) -> None:
    """HDF5 reports a link that dangles as it does damage."""
    names = key.strip("/").split("/")
    for depth, name in enumerate(names, 1):
        if not (isinstance(group, h5py.Group) and group.id.links.exists(name.encode())):
            return
        if (item := _followed(group, name)) is None:
            raise _bad_link(group, name, "/".join(names[:depth]))
        group = item


def _stored_elsewhere(file: h5py.File, key: object, where: str) -> DatasetError:
    fix = "Copy the data into the file, as `h5repack --merge -l CONTI` does."
    return mismatch(file.filename, repr(key), "data in this file", f"a link to {where!r}", fix)


def foreign_filters(dataset: h5py.Dataset) -> list[int]:
    """Those of its filters that h5py does not always have."""
    settings = dataset.id.get_create_plist()
    numbers = (settings.get_filter(place)[0] for place in range(settings.get_nfilters()))
    return [number for number in numbers if number not in _BUILT_IN_FILTERS]


def load_filters(path: object, key: object, numbers: Sequence[int]) -> None:
    for number in numbers:
        if not h5py.h5z.filter_avail(number):
            with suppress(ImportError):
                import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(number):
            fix = "hdf5plugin has the usual ones: pip install 'robofeed[hdf5]'."
            raise mismatch(path, repr(key), "a filter that is installed", f"filter {number}", fix)


def with_filters(dataset: h5py.Dataset) -> h5py.Dataset:
    if dataset.chunks and (numbers := foreign_filters(dataset)):
        load_filters(dataset.file.filename, dataset.name, numbers)
    return dataset


def scalars_of(group: h5py.Group) -> dict[str, Any]:
    """Its attributes that hold one value, and such datasets at any depth."""
    found: dict[str, Any] = {}
    for name in group.attrs:
        with suppress(TypeError):  # NumPy has no such type.
            found[_printable(name)] = group.attrs[name]
    for key, dataset in contents_of(group).datasets.items():
        if not dataset.ndim:
            found[key] = with_filters(dataset)[()]
    single = {name: as_written(np.asarray(v))[0] for name, v in found.items() if np.size(v) == 1}
    return {name: _printable(value) for name, value in single.items()}


def _printable(value: Any) -> Any:
    value = value.encode(errors="replace") if isinstance(value, str) else value
    return value.decode(errors="replace") if isinstance(value, bytes) else value
