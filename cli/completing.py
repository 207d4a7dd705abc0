"""Completes a command line: shipped configs, formats' short names, and a format that is not named."""

from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from ..datamodules import detect
from ..datamodules.arguments import storage_options_in
from ..datamodules.registry import datamodule_class, datamodule_names
from ..episodes.errors import check_choice
from ..pipeline.options import accepted
from ..storage import Cache
from .names import class_path

_NAME_A_FORMAT = {"--data", "--config", "-c", "--data.class_path"}


def completed(arguments: list[str]) -> list[str]:
    """Spell out shipped configs and format names, and detect the format if none is named."""
    given, spelled = _values_in(arguments), list(arguments)
    for position, argument in enumerate(arguments):
        before = arguments[position - 1] if position else ""
        option, value = (
            argument.split("=", 1)
            if argument.startswith("--") and "=" in argument
            else (before, argument)
        )
        if option in _SPELLERS:
            spelled[position] = argument.removesuffix(value) + _SPELLERS[option](value)
    if "--data.root" in given and not given.keys() & _NAME_A_FORMAT:
        return ["--data", _format_class(detected(given["--data.root"], arguments)), *spelled]
    return spelled


def detected(root: str, arguments: list[str]) -> str:
    """The format of a path, or of a URL that the `--data` arguments give access to."""
    given = _values_in(arguments)
    access = accepted("storage_options", storage_options_in(given.get("--data.storage_options")))
    return detect(
        root, access, Cache(given.get("--data.cache_dir"), given.get("--data.cache_limit"))
    )


def _values_in(arguments: list[str]) -> dict[str, str]:
    words = [w for a in arguments for w in (a.split("=", 1) if a.startswith("--") else [a])]
    return dict(pairwise(words))


def config_path(value: str, may_be_folder: bool = False) -> str:
    """The shipped config of that name, unless the user has something that is called so."""
    shipped = files("robofeed.configs") / f"{Path(value).name.removesuffix('.yaml')}.yaml"
    is_taken = Path(value).exists() if may_be_folder else Path(value).is_file()
    return (
        str(shipped) if Path(value).name == value and not is_taken and shipped.is_file() else value
    )


def _format_class(value: str) -> str:
    """The class path, since a file that is called `aloha` would be read as a config."""
    if value.isidentifier() and value.islower():
        check_choice("--data", value, datamodule_names())
        return class_path(datamodule_class(value))
    return value


_SPELLERS = {"--config": config_path, "-c": config_path, "--data": _format_class}
