"""Splits that a dataset stores as the names of its folders or files."""

import re
from collections.abc import Iterable

from ..episodes.reader import Split

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
_HOLDING_OUT = re.compile(r"(?<![a-z])(e?val(id|idation|uation)?|test(ing)?|h[eo]ld.?out)(?![a-z])")


def sounds_held_out(name: str) -> bool:
    """Such as `val_seen`. Whether it is for validation or for testing is the user's to say."""
    return name.lower() not in SPLIT_NAMES and bool(_HOLDING_OUT.search(name.lower()))


def splits_by_folder(ids: Iterable[str]) -> dict[str, Split | None]:
    """Each id's split, if top folders such as `train/` and `val/` give one."""
    splits: dict[str, Split | None] = {
        episode_id: SPLIT_NAMES.get(episode_id.partition("/")[0].lower()) for episode_id in ids
    }
    return splits if "train" in splits.values() else dict.fromkeys(splits)
