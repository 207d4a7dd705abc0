"""The `robofeed` command. This module imports nothing heavy, so that `--help` is instant."""

import difflib
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

# Each command's module, which has a `run(command, arguments)`, and its line in the help.
COMMANDS = {
    "fit": ("lightning_cli", "train a model; without --model, a small built-in policy"),
    "validate": ("lightning_cli", "evaluate on the validation episodes"),
    "test": ("lightning_cli", "evaluate on the test episodes"),
    "predict": ("lightning_cli", "run a model over every episode and save its output"),
    "inspect": ("inspect", "describe a dataset: episodes, features, split and a config"),
    "check": ("check", "read everything, and report what would stop or spoil a run"),
    "view": ("view", "see and label a dataset in the browser"),
    "preview": ("preview", "draw what the model gets, or play an episode"),
    "stats": ("stats", "compute, print and save statistics"),
    "prepare": ("prepare", "fill the cache ahead of a run, on local processes or a Dask cluster"),
    "export": ("export", "write the chosen episodes as a LeRobot dataset"),
    "bench": ("bench", "measure a config's loader, and say what would help"),
    "cache": ("cache", "list what the cache holds, or prune it"),
    "demo": ("demo", "record a simulated task, train on it, and run the policy in closed loop"),
}

HELP = """\
usage: robofeed COMMAND [options]
       robofeed --version

Lightning DataModules that read robot-learning datasets in place.

commands:
{commands}

examples:
  robofeed inspect DIR                          what a dataset holds, in any format
  robofeed view DIR                             its episodes, in the browser
  robofeed fit --data aloha --data.root DIR --trainer.max_epochs 3
  robofeed fit --config act --data.root DIR     a YAML file, or a shipped config by name
  robofeed fit --data.help aloha                the options of one format
  robofeed COMMAND --help                       the options of one command
"""


def main(arguments: Sequence[str] | None = None) -> int:
    command, *options = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        lines = [f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()]
        print(HELP.format(commands="\n".join(lines)), end="")
        return 0
    if command == "--version":
        print("robofeed", metadata.version("robofeed"))
        return 0
    if command not in COMMANDS:
        nearest = "".join(
            f" Did you mean {c!r}?" for c in difflib.get_close_matches(command, COMMANDS, 1)
        )
        return _fail(
            f"expected one of the commands {', '.join(COMMANDS)}, found {command!r}.{nearest}"
        )

    from .errors import USER_MISTAKES, explain
    from .printing import printable

    try:
        return import_module(f".{COMMANDS[command][0]}", __name__).run(command, options) or 0
    except USER_MISTAKES as error:
        return _fail(printable(explain(error)))
    except KeyboardInterrupt:
        return 130


def _fail(message: str) -> int:
    print(f"robofeed: error: {message}", file=sys.stderr)
    return 2
