"""Which exceptions are a user's mistake, and their one-line wording."""

import re
from argparse import ArgumentError

import yaml

from ..episodes import DatasetError


class UsageError(Exception):
    """The command line or a config asks for something that cannot be done."""


USER_MISTAKES = (
    DatasetError,
    UsageError,
    ArgumentError,
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


# What the config parser says about the alternatives that it tried, around the real complaint.
_PARSER_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>"
    r"|Expected a path but|Problem with given class_path '[^']*':$|Parser key \"(data|model)\":$"
)
_SHAPE = (
    "Give `--data FORMAT`, or in a config `class_path: FORMAT` with every option under `init_args`."
)
_REWORDED = {
    r"required: \w+\.data$": "required: --data FORMAT --data.root PATH",
    r"Expected an .* \S*RobotDataModule is abstract": f"data: expected a format, found none. {_SHAPE}",
    r"(Not a valid subclass of RobotDataModule).*": rf"data: \1. {_SHAPE}",
    r"Expected a dot import path string: (\w+)": (
        r"Expected a class's path or short name, found '\1'. A format's is in lower case."
    ),
    r"Expected a <class 'list'>": "Expected a list, as in [first, second]",
    # What follows may be a secret.
    r"(?i)(unrecognized arguments: .*?storage[_-]option\w*).*": r"\1",
}


def no_yaml(path: object, error: yaml.YAMLError) -> UsageError:
    """Without the line's own text, which may hold a secret."""
    mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
    place = f" in line {mark.line + 1}, column {mark.column + 1}" if mark else ""
    return UsageError(f"{path}: expected YAML, found this{place}: {problem}")


def explain(error: BaseException) -> str:
    if isinstance(error, ArgumentError | UsageError):
        lines = [line.strip(" -") for line in str(error).splitlines()]
        kept = dict.fromkeys(line for line in lines if line and not _PARSER_NOISE.match(line))
        message = " ".join(kept) or str(error)
        for theirs, ours in _REWORDED.items():
            message = re.sub(theirs, ours, message)
        return message
    # An error from a loader worker arrives with that worker's traceback before its message.
    return str(error).rpartition(f"{DatasetError.__name__}: ")[2].strip().replace("\n", " ")
