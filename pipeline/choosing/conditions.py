"""Which rows of the episode table meet a condition in SQL, or a user's function."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from ...episodes.errors import DatasetError, import_extra, listing, mismatch
from .table import Table

log = logging.getLogger(__name__)

Condition = str | Callable[[Any], Any]

# A condition sees the table and nothing else: no file, host, extension or Python variable.
_SEALED = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
    "memory_limit": "2GB",
    "threads": 1,
    "lock_configuration": True,
}


def meets(table: Table, option: str, condition: Condition) -> np.ndarray:
    """For each row, whether it does. One for which a missing value leaves that open does not."""
    pandas, frame = import_extra("pandas", "table"), table.frame()
    where = f"{table.where}: {option}"
    if isinstance(condition, str):
        verdicts = _by_sql(frame, condition, where, table.listed)
    else:
        verdicts = _by_function(pandas, frame, condition, where, table.listed)
    is_open = verdicts.isna().to_numpy()
    known = verdicts.to_numpy()[~is_open]
    if len(verdicts) != len(frame) or not _are_truths(known.tolist()):
        found = f"{len(verdicts)} values, such as {listing(known[:3].tolist())}"
        expected, fix = f"true or false for each of {len(frame)} episodes", "Compare with a value."
        raise mismatch(table.where, option, expected, found, fix)
    if is_open.any():
        ids = listing(np.array(table.ids)[is_open].tolist())
        log.warning("%s is not met by %d episodes that lack a value: %s", where, is_open.sum(), ids)
    met = np.zeros(len(frame), bool)
    met[~is_open] = known
    return met


def _are_truths(values: list[Any]) -> bool:
    """The types come first, since a list cannot go into a set."""
    numbers = int | float | np.bool_ | np.number
    return all(issubclass(kind, numbers) for kind in set(map(type, values))) and set(values) <= {
        0,
        1,
    }


def _by_sql(frame: Any, condition: str, where: str, columns: str) -> Any:
    duckdb = import_extra("duckdb", "table")
    try:
        with duckdb.connect(config=_SEALED) as connection:
            duckdb.SQLExpression(condition)
            # Without brackets, the word after a forgotten AND would pass for the result's name.
            expression = duckdb.SQLExpression(f"(\n{condition}\n)")
            connection.register("episodes", frame)
            connection.execute(
                "SELECT setseed(0)"
            ).fetchall()  # All ranks must get the same random().
            result = connection.table("episodes").project("id", expression.alias("met")).df()
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())
        raise DatasetError(
            f"{where}: expected one SQL condition over {columns}, found {condition!r} ({cause}). "
            "Text goes in single quotes, and an odd column name in double ones."
        ) from error
    if result.shape[1] == 2 and result["id"].equals(frame["id"]):
        return result["met"]
    is_whole = len(result) == len(frame) and result.shape[1] == 2 and result["id"].is_unique
    # A window function may return the rows in its own order.
    return result.set_index("id")["met"].reindex(frame["id"]) if is_whole else result["id"]


def _by_function(pandas: Any, frame: Any, function: Any, where: str, columns: str) -> Any:
    index, ids = frame.index, frame["id"].copy()
    try:
        result = function(frame)
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise DatasetError(
            f"{where}: expected a function of a DataFrame with {columns}, found {error!r}."
        ) from error
    if isinstance(result, pandas.DataFrame) and "id" in result:
        return ids.isin(result["id"])
    if isinstance(result, pandas.Series):
        is_reordered = len(result) == len(index) and result.index.sort_values().equals(index)
        return result.reindex(index) if is_reordered else result
    return pandas.Series(
        list(result) if np.ndim(result) == 1 else [repr(result)[:80]], dtype=object
    )


def unmet(where: object, option: str, condition: object, found: str = "none") -> DatasetError:
    return mismatch(where, option, f"an episode that meets {condition!r}", found, "Loosen it.")
