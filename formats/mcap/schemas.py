"""Decoders for ROS and protobuf messages, built from the schemas that a file carries."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ...episodes.errors import DatasetError, import_extra
from .container import Schema

MOST_SCHEMA_BYTES = 2**20
MOST_FIXED_ITEMS = 1024
_TYPE_NAME = re.compile(r"[A-Za-z]\w*(/[A-Za-z]\w*)+", re.ASCII)
_FIELD_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_NEXT_IDL = re.compile(r"^={80}\nIDL: .*\n", re.M)
_LANGUAGES = {"cdr": ("ros2msg", "ros2idl"), "ros1": ("ros1msg",), "protobuf": ("protobuf",)}

Members = dict[str, Any]


@lru_cache(256)
def decoder_for(schema: Schema) -> Callable[[bytes], Members]:
    """Both this and the decoder raise ValueError about bad input."""
    if schema.language not in _LANGUAGES.get(schema.encoding, ()):
        raise ValueError(f"messages in {schema.encoding!r} with a schema in {schema.language!r}")
    if len(schema.text) > MOST_SCHEMA_BYTES:
        raise ValueError(f"a schema of more than {MOST_SCHEMA_BYTES:,} bytes")
    build = _protobuf if schema.encoding == "protobuf" else _ros
    decode = _guarded("a schema", build, schema)
    return partial(_guarded, "a message", lambda content: members_of(decode(content)))


def members_of(message: Any) -> Members:
    """A message's own fields by name, less those that protobuf leaves unset. Empty for all else."""
    if hasattr(message, "__msgtype__"):
        return {name: member for name, member in vars(message).items() if name != "__msgtype__"}
    fields = message.DESCRIPTOR.fields if hasattr(message, "DESCRIPTOR") else ()
    names = (f.name for f in fields if not f.has_presence or message.HasField(f.name))
    return {name: getattr(message, name) for name in names}


def _guarded(what: str, parse: Callable[[Any], Any], given: Any) -> Any:
    try:
        return parse(given)
    except (DatasetError, MemoryError):
        raise
    except Exception as error:  # The parsers raise a dozen kinds, some with the whole input.
        raise ValueError(f"{what} that does not parse ({str(error)[:200]!r})") from error


def _protobuf(schema: Schema) -> Callable[[bytes], Any]:
    record = import_extra("mcap.records", "mcap").Schema(
        id=1, name=schema.name, encoding=schema.language, data=schema.text
    )
    factory = import_extra("mcap_protobuf.decoder", "mcap").DecoderFactory()
    return factory.decoder_for(schema.encoding, record)


def _ros(schema: Schema) -> Callable[[bytes], Any]:
    typesys = import_extra("rosbags.typesys", "mcap")
    name, text = _matched(_TYPE_NAME, schema.name), schema.text.decode().replace("\r\n", "\n")
    name = name if name.count("/") > 1 else name.replace("/", "/msg/")
    if schema.language == "ros2idl":
        parts = map(typesys.get_types_from_idl, filter(str.strip, _NEXT_IDL.split(text)))
        types = {own: definition for part in parts for own, definition in part.items()}
    else:
        types = typesys.get_types_from_msg(text, name)
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    store.register(harmless(types))
    store.get_msgdef(name)
    deserialize = store.deserialize_cdr if schema.encoding == "cdr" else store.deserialize_ros1
    return partial(deserialize, typename=name)


def harmless(types: dict[str, Any]) -> dict[str, Any]:
    """Parsed definitions that hold only plain names and whole numbers, and no constants.

    rosbags pastes them into Python source, and runs that.
    """
    for name, (_, fields) in types.items():
        _matched(_TYPE_NAME, name)
        for field, description in fields:
            _matched(_FIELD_NAME, field)
            _check_type(*description)
    return {name: ([], fields) for name, (_, fields) in types.items()}


def _check_type(node: Any, detail: Any) -> None:
    if node.name == "NAME":
        _matched(_TYPE_NAME, detail)
        return
    inner, size = detail
    if type(size) is not int or size < 0:
        raise ValueError(f"{size!r} is no size")
    if node.name == "BASE":
        _matched(_FIELD_NAME, inner)
        return
    _check_type(*inner)
    # Each item of these gets its own lines of source.
    is_unrolled = node.name == "ARRAY" and (inner[0].name == "NAME" or "string" in inner[1][0])
    if is_unrolled and size > MOST_FIXED_ITEMS:
        raise ValueError(f"a fixed array of {size:,} is over the limit of {MOST_FIXED_ITEMS:,}")


def _matched(pattern: re.Pattern[str], name: str) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(f"{name!r} is no plain name")
    return name
