"""A config as it was meant, where YAML would read it otherwise without a word."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import yaml

from ..storage.files import read_metadata
from .errors import UsageError, no_yaml

_PADDED = re.compile(r"0[0-9]+")
_INT = "tag:yaml.org,2002:int"


def config_text(path: Path) -> str:
    """PyYAML gets the bytes, since the config parser reads only the locale's encoding."""
    content = read_metadata(path)
    try:
        document, events = yaml.compose(content), list(yaml.parse(content))
    except yaml.YAMLError as error:
        raise no_yaml(path, error) from error
    for event in (event for event in events if getattr(event, "tag", None) == "!"):
        raise UsageError(
            f"{path}: expected a value in line {event.start_mark.line + 1}, found a '!' before "
            "it, which YAML drops. In a condition, write NOT."
        )
    for node in _nodes(document, set()):
        if isinstance(node, yaml.MappingNode):
            _warn_of_repeated_keys(path, node)
            # With an 8 or a 9 it is text to YAML, which suits a camera's serial number.
            for ids in (own for key, own in node.value if key.value in ("include", "exclude")):
                for each in _nodes(ids, set()):
                    _unpad(each)
        elif node.tag == _INT:
            _unpad(node)
    return yaml.serialize(document) if document else ""


def _unpad(node: yaml.Node) -> None:
    """YAML takes the 000010 of LeRobot's episode_000010 for an octal number."""
    if isinstance(node, yaml.ScalarNode) and not node.style and _PADDED.fullmatch(node.value):
        node.tag, node.value = _INT, str(int(node.value))


def _nodes(node: yaml.Node | None, seen: set[int]) -> Iterator[yaml.Node]:
    if node is None or id(node) in seen:
        return
    seen.add(id(node))
    yield node
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        for child in item if isinstance(item, tuple) else [item]:
            yield from _nodes(child, seen)


def _warn_of_repeated_keys(path: Path, mapping: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines and name != "<<":
            message = f"{name!r} stands in lines {lines[name]} and {line}. Only the last counts."
            warnings.warn(f"{path}: {message}", stacklevel=1)
        lines[name] = line
