"""The one error that bad data or options raise, and helpers that word it."""

import difflib
import importlib
from collections.abc import Iterable
from numbers import Integral
from types import ModuleType

_MOST_NAMES_SHOWN = 12


class DatasetError(ValueError):
    """The data is not what it should be, or an option does not match it."""


def mismatch(where: object, what: str, expected: object, found: object, fix: str) -> DatasetError:
    """Word an error with everything that a user needs to act on it."""
    return DatasetError(f"{where}: {what}: expected {expected}, found {found}. {fix}")


def listing(names: Iterable[object]) -> str:
    """Names for a message, cut short if there are many."""
    quoted = [repr(name) for name in names]
    hidden = len(quoted) - _MOST_NAMES_SHOWN
    shown = ", ".join(quoted[:_MOST_NAMES_SHOWN]) or "none"
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence with the nearest known name, or nothing if none is near."""
    nearest = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise DatasetError(
            f"{option}: expected one of {listing(choices)}, found {value!r}."
            + suggestion(value, choices)
        )


def both_given(first: str, second: str) -> DatasetError:
    return DatasetError(f"Expected `{first}` or `{second}`, found both. Drop one.")


def check_at_least(minimum: int, **options: int | None) -> None:
    """Refuse options that are set and are not whole numbers from `minimum` up."""
    for option, value in options.items():
        if value is not None and not (isinstance(value, Integral) and value >= minimum):
            raise DatasetError(
                f"{option}: expected a whole number of at least {minimum}, found {value!r}."
            )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DatasetError(
            f"This needs the {module!r} package ({error}). "
            f"Install it with: pip install 'robofeed[{extra}]'"
        ) from error
