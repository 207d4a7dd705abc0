"""Keeps a condition or an instruction on the command line as the text that was typed."""

import json
import re

_TEXT_OPTION = re.compile(
    r"(--data(?:\.\w+)*?)(?:\.init_args)?\.((?:val_|test_)?where|default_task)(?:=(.*))?", re.S
)


def with_texts_quoted(arguments: list[str]) -> list[str]:
    """The parser reads each value as YAML, and would make a mapping of `task = 'a: b'`."""
    quoted, waiting = [], iter(arguments)
    for argument in waiting:
        if not (match := _TEXT_OPTION.fullmatch(argument)):
            quoted.append(argument)
            continue
        owner, option, value = match.groups()
        value = next(waiting, "") if value is None else value
        section = json.dumps({"init_args": {option: value}}, ensure_ascii=False)
        quoted.append(f"{owner}={section}" if ":" in value else f"{owner}.{option}={value}")
    return quoted
