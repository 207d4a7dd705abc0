"""Texts that a file stores as bytes."""

from ..episodes.errors import DatasetError, mismatch


def text_of(value: str | bytes) -> str:
    """Bytes that are not UTF-8 become surrogates, as in h5py's own attributes."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def not_utf8(path: object, what: str, text: str) -> DatasetError | None:
    if not any("\udc80" <= letter <= "\udcff" for letter in text):
        return None
    found = text[:200].encode(errors="surrogateescape")
    return mismatch(path, what, "UTF-8", found, "Store it as UTF-8.")
