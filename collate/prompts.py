"""A collator's tokenizer or processor, loaded once, and instructions as token ids."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..episodes.errors import DatasetError, import_extra


class _Known(NamedTuple):
    given: Any
    loaded: Any
    ids: dict[str, list[int]]


# By collator, which keeps no state of its own.
_known: WeakKeyDictionary[Any, _Known] = WeakKeyDictionary()


def loaded(owner: Any, option: str) -> Any:
    """The collator's `tokenizer` or `processor` as an object, also if it was given by name."""
    given = getattr(owner, option)
    if owner not in _known or _known[owner].given is not given:
        own = _pretrained(given, option) if isinstance(given, str) else given
        _known[owner] = _Known(given, own, {})
    return _known[owner].loaded


def token_ids(owner: Any, texts: Sequence[str], remember: bool = True) -> list[list[int]]:
    """Each distinct text is tokenized once. Without `remember`, that holds for this call only."""
    tokenizer = loaded(owner, "tokenizer")
    known = _known[owner].ids if remember else {}
    for text in texts:
        if text not in known:
            known[text] = _ids(tokenizer, text)
    return [known[text] for text in texts]


def padded(rows: Sequence[list[int]], length: int, names: Sequence[str]) -> list[torch.Tensor]:
    """(batch, length) int32 ids that end in zeros, and a mask that is True where they are real."""
    ids, is_real = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for place, (row, name) in enumerate(zip(rows, names, strict=True)):
        if len(row) > length:
            message = f"{name!r} has {len(row)} tokens, and is cut to max_tokens={length}."
            warnings.warn(message, stacklevel=2)
        ids[place, : len(row)], is_real[place, : len(row)] = row[:length], True
    return [torch.from_numpy(ids), torch.from_numpy(is_real)]


def _pretrained(name: str, option: str) -> Any:
    auto = getattr(import_extra("transformers", "text"), f"Auto{option.title()}")
    try:
        return auto.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        expected = "a Hugging Face model's name or folder"
        raise DatasetError(f"{option}: expected {expected}, found {name!r}: {error}") from error


def _ids(tokenizer: Any, text: str) -> list[int]:
    if hasattr(tokenizer, "bos_id"):  # SentencePiece adds no start token by itself.
        return tokenizer.encode(text, add_bos=True)
    result = tokenizer(text) if callable(tokenizer) else tokenizer.encode(text)
    ids: Any = (
        result["input_ids"] if isinstance(result, Mapping) else getattr(result, "ids", result)
    )
    if not np.size(ids):
        return []
    if (found := np.asarray(ids).squeeze()).ndim > 1 or found.dtype.kind not in "iu":
        raise DatasetError(f"tokenizer: expected a list of ids for {text!r}, found {result!r}.")
    return found.ravel().tolist()
