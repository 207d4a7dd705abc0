"""What the HDF5 formats share."""

from .contents import (
    Contents,
    contents_of,
    foreign_filters,
    load_filters,
    own_item,
    scalars_of,
    with_filters,
)
from .opening import HDF5_SUFFIXES, open_hdf5
from .rows import MOST_OPEN_FILES, Hdf5Rows, row_layout, start_of
from .written import unwritten

__all__ = [
    "HDF5_SUFFIXES",
    "MOST_OPEN_FILES",
    "Contents",
    "Hdf5Rows",
    "contents_of",
    "foreign_filters",
    "load_filters",
    "open_hdf5",
    "own_item",
    "row_layout",
    "scalars_of",
    "start_of",
    "unwritten",
    "with_filters",
]
