"""Keeps a condition or an instruction on the command line as the text that was typed."""

import json
import re

_UNPRINTABLE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_TEXT_OPTION = re.compile(
    r"(--data(?:\.\w+)*?)(?:\.init_args)?\.((?:val_|test_)?where|default_task)(?:=(.*))?", re.S
)


def as_argument(value: object) -> str:
    """JSON that YAML reads alike. YAML refuses control characters, and splits an escaped emoji."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def with_texts_quoted(arguments: list[str]) -> list[str]:
    """The parser reads each value as YAML, and would make a mapping of `task = 'a: b'`."""
    quoted, waiting = [], iter(arguments)
    for argument in waiting:
        if not (match := _TEXT_OPTION.fullmatch(argument)):
            quoted.append(argument)
            continue
        owner, option, value = match.groups()
        value = next(waiting, "") if value is None else value
        section = as_argument({"init_args": {option: value}})
        quoted.append(f"{owner}={section}" if ":" in value else f"{owner}.{option}={value}")
    return quoted
