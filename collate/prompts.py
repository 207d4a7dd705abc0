"""Instructions as token ids, with each distinct text tokenized once."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..episodes.errors import DatasetError, import_extra

# By collator, which keeps no state of its own: its tokenizer as given and as loaded, and its ids.
_known: WeakKeyDictionary[Any, tuple[Any, Any, dict[str, list[int]]]] = WeakKeyDictionary()


def tokenized(owner: Any, tokenizer: Any, texts: Sequence[str], length: int) -> list[torch.Tensor]:
    """(batch, length) int32 ids that end in zeros, and a mask that is True where they are real."""
    if owner not in _known or _known[owner][0] is not tokenizer:
        _known[owner] = tokenizer, _loaded(tokenizer), {}
    _, loaded, known = _known[owner]
    ids, is_real = np.zeros((len(texts), length), np.int32), np.zeros((len(texts), length), bool)
    for row, text in enumerate(texts):
        if text not in known:
            known[text] = _ids(loaded, text)
            if len(known[text]) > length:
                message = (
                    f"{text!r} has {len(known[text])} tokens, and is cut to max_tokens={length}."
                )
                warnings.warn(message, stacklevel=2)
        own = known[text][:length]
        ids[row, : len(own)], is_real[row, : len(own)] = own, True
    return [torch.from_numpy(ids), torch.from_numpy(is_real)]


def _loaded(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str):
        return tokenizer
    auto = import_extra("transformers", "text").AutoTokenizer
    try:
        return auto.from_pretrained(tokenizer, trust_remote_code=False)
    except (OSError, ValueError) as error:
        expected = "a Hugging Face model's name or folder"
        raise DatasetError(
            f"tokenizer: expected {expected}, found {tokenizer!r}: {error}"
        ) from error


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
