"""What the data tools share: their arguments, and the DataModule that those describe."""

import argparse
import os
import warnings
from pathlib import Path
from typing import Any

import jsonargparse
import yaml

from ..datamodules import MixtureDataModule, NormalizationMixin, RobotDataModule
from ..datamodules.registry import DATAMODULES, datamodule_class
from ..episodes.errors import check_choice, listing
from ..formats.registry import BUILT_IN, format_names
from ..pipeline.options import Loading, Options
from ..storage.files import existing
from ..storage.remote import is_url
from .completing import config_path, detected
from .config_files import config_text
from .errors import UsageError, no_yaml
from .names import class_path, register_short_names
from .quiet import quiet_lightning, show_our_log
from .quoting import as_argument, with_texts_quoted

CHUNKS = {"class_path": "robofeed.collate.WindowCollator", "init_args": {"action_steps": 16}}
"""The collator for a path that comes without a config."""

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# A user's own LightningCLI may well have a `seed` or `batch_size` at the top, which it links.
_OF_DATA = {"root", "class_path", "init_args", *Options.names()} - set(Loading.names())


def tool_parser(
    command: str, description: str | None, prints_facts: bool = True
) -> argparse.ArgumentParser:
    epilog = (
        "Further --data.OPTION VALUE arguments are passed to the DataModule. "
        "`robofeed fit --data.help FORMAT` lists them."
    )
    parser = argparse.ArgumentParser(
        f"robofeed {command}", description=description, epilog=epilog, allow_abbrev=False
    )
    parser.add_argument(
        "source", help="a dataset's path or URL, or a training config's path or name"
    )
    formats = f"the path's format, which is otherwise detected: {', '.join(BUILT_IN)}"
    parser.add_argument("--format", metavar="NAME", help=formats)
    if prints_facts:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def parse(
    parser: argparse.ArgumentParser, arguments: list[str], **defaults: Any
) -> tuple[argparse.Namespace, Any]:
    """The tool's options and the DataModule. `defaults` are its options if a path was given."""
    options, overrides = parser.parse_known_args(arguments)
    quiet_lightning()
    show_our_log()
    register_short_names()
    data_parser = jsonargparse.ArgumentParser(exit_on_error=False)
    data_parser.add_subclass_arguments(RobotDataModule, "data", required=True)
    options.sections = _sections(options.source, options.format, defaults, overrides)
    section = as_argument(options.sections["data"])
    dotted = [
        f"--{key}={value if isinstance(value, str) else as_argument(value)}"
        for key, value in options.sections.items()
        if str(key).startswith("data.")
    ]
    config = data_parser.parse_args(["--data", section, *with_texts_quoted(dotted + overrides)])
    options.config = yaml.safe_load(data_parser.dump(config))["data"]
    try:
        return options, data_parser.instantiate_classes(config)["data"]
    except ValueError as error:
        raise UsageError(str(error)) from error


def datasets_of(module: Any) -> dict[str, NormalizationMixin]:
    """A mixture's datasets by name, or the one dataset under an empty name."""
    return module.datasets if isinstance(module, MixtureDataModule) else {"": module}


def format_name(module: RobotDataModule) -> str:
    return next(
        (n for n, kind in DATAMODULES.items() if isinstance(module, kind)), type(module).__name__
    )


def _sections(source: str, name: str | None, defaults: dict[str, Any], overrides: list[str]) -> Any:
    path = None
    if not is_url(os.path.expandvars(source)):
        is_ours = not source.startswith(("~", "$"))
        source = str(path := existing(config_path(source, True) if is_ours else source, "source"))
    if not (path and path.is_file() and path.suffix.lower() in _CONFIG_SUFFIXES):
        check_choice("--format", name := name or detected(source, overrides), format_names())
        kind = class_path(datamodule_class(name))
        # The parser would hand a default's arguments on to the class that replaces it.
        given = {each.partition("=")[0].replace(".init_args", "") for each in overrides}
        kept = {option: own for option, own in defaults.items() if f"--data.{option}" not in given}
        return {"data": {"class_path": kind, "init_args": {"root": source, **kept}}}
    if name:
        raise UsageError(
            f"--format: expected a dataset's path, found the config {path}, which names one."
        )
    sections = config.get("fit", config) if isinstance(config := _loaded(path), dict) else None
    if not (isinstance(sections, dict) and "data" in sections):
        raise UsageError(f"{path}: expected a config with a `data` section, found none.")
    if astray := sorted(sections.keys() & _OF_DATA):
        warnings.warn(
            f"{path}: {listing(astray)} stand outside `data`, and do nothing here.", stacklevel=1
        )
    if isinstance(name := sections["data"], str) and (beside := path.parent / name).is_file():
        return sections | {"data": _loaded(beside)}
    return sections


def _loaded(path: Path) -> Any:
    try:
        return yaml.safe_load(config_text(path))
    except yaml.YAMLError as error:
        raise no_yaml(path, error) from error
