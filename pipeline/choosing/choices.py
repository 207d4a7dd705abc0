"""The options that choose, split and weight episodes by their table, for a dataset or a mixture."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from ...episodes.errors import DatasetError, both_given, check_choice
from ...episodes.splits import SplitMethod
from .conditions import Condition

CONDITIONS = ("where", "val_where", "test_where")
SPLITTING = ("val_where", "test_where", "split_method", "group_by", "stratify_by", "fold")
DRAWING = ("balance_by", "weight_by")

_RIVALS = [
    ("val_where", "val_fraction"),
    ("test_where", "test_fraction"),
    ("fold", "val_fraction"),
    ("fold", "val_where"),
]


@dataclass(frozen=True, kw_only=True)
class Choices:
    labels: str | Path | None = None
    where: Condition | None = None
    val_where: Condition | None = None
    test_where: Condition | None = None
    split_method: SplitMethod | None = None
    group_by: str | None = None
    stratify_by: str | None = None
    fold: tuple[int, int] | None = None
    balance_by: str | None = None
    weight_by: str | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name in CHOICES if (value := getattr(self, name)) is not None}


CHOICES = tuple(field.name for field in fields(Choices))


@dataclass(frozen=True)
class Lent:
    """A mixture's choices, as one of its datasets gets them."""

    dataset: str
    all_datasets: Sequence[str]
    choices: Choices


def accepted_choice(name: str, value: Any) -> Any:
    if name == "split_method":
        check_choice(name, value, get_args(SplitMethod))
    elif name == "fold":
        is_pair = isinstance(value, list) and [isinstance(n, Integral) for n in value] == [True] * 2
        if not (is_pair and 0 <= value[0] < value[1] > 1):
            raise DatasetError(
                f"fold: expected (k, n) with n from 2 and k from 0 to n - 1, found {value}."
            )
        return int(value[0]), int(value[1])
    elif name in CONDITIONS:
        if not (callable(value) or (isinstance(value, str) and value.strip())):
            raise DatasetError(
                f"{name}: expected a condition in SQL or a function, found {value!r}."
            )
    elif not isinstance(value, str | Path):
        expected = "a file's path" if name == "labels" else "a column's name"
        raise DatasetError(f"{name}: expected {expected}, found {value!r}.")
    return value


def check_agreement(options: dict[str, Any]) -> None:
    for first, second in _RIVALS:
        if options.get(first) is not None and options.get(second) is not None:
            raise both_given(first, second)
    if (strata := options.get("stratify_by")) is None:
        return
    if options.get("split_method") == "hash":
        raise DatasetError(
            "Expected `stratify_by` or split_method='hash', found both. Exact shares move episodes "
            "when others come or go. Drop one."
        )
    if strata.lower() == (options.get("group_by") or "").lower():
        raise DatasetError(
            f"Expected `group_by` or `stratify_by` for {strata!r}, found both. A value cannot stay "
            "on one side and have a share of each. Drop one."
        )


def overlaid(own: Any, lent: Lent | None) -> Any:
    """A dataset's options, with the mixture's in place of those for the split and the draw."""
    if lent is None:
        return own
    given = {n: v for n, v in lent.choices.given.items() if n in SPLITTING + DRAWING}
    if own.holds_nothing_out:
        given = {name: value for name, value in given.items() if name in DRAWING}
    rivals = {name: None for pair in _RIVALS if given.keys() & pair for name in pair}
    return replace(own, **rivals | given)
