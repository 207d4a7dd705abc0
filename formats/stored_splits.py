"""Splits that a dataset stores as the names of its folders or files."""

from collections.abc import Iterable

from ..episodes.reader import Split

SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


def splits_by_folder(ids: Iterable[str]) -> dict[str, Split | None]:
    """Each id's split, if top folders such as `train/` and `val/` give one."""
    splits: dict[str, Split | None] = {
        episode_id: SPLIT_NAMES.get(episode_id.partition("/")[0].lower()) for episode_id in ids
    }
    return splits if "train" in splits.values() else dict.fromkeys(splits)
