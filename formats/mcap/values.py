"""The numbers and texts in a message, each under the dotted path of its field."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .schemas import Members, members_of

_BOOKKEEPING = {"header", "timestamp", "stamp", "frame_id", "child_frame_id", "layout"}
_BOOKKEEPING |= {"time_from_start", "structure_needs_at_least_one_member"}
_JOINT_LISTS = ("name", "names", "joint_names", "joint_name", "joints", "motor_names")
# An arm of six or seven joints has as many as its pose has numbers.
_CARTESIAN = re.compile(
    r"(?!.*joint).*(pose(?!d)|wrench|twist|quat|tcp|cartesian|(\b|_)eef?(\b|_))", re.I
)


class Value(NamedTuple):
    """`names` are a vector's columns: its joints if `of_joints`, or else the fields that it joins."""

    array: np.ndarray
    names: tuple[str, ...] = ()
    of_joints: bool = False


def has_joint_list(members: Members) -> bool:
    """Also if it is empty in this message."""
    return any(_is_list(members.get(field)) for field in _JOINT_LISTS)


def has_empty_list(members: Members) -> bool:
    own = (member for name, member in members.items() if name not in _BOOKKEEPING)
    return any(not len(m) if _is_list(m) else has_empty_list(members_of(m)) for m in own)


def joints_of(members: Members) -> tuple[str, ...]:
    for names in (members.get(field, ()) for field in _JOINT_LISTS):
        if _is_list(names) and len(names) and isinstance(names[0], str):
            return tuple(names)
    return ()


def values_of(members: Members, path: str = "", joints: tuple[str, ...] = ()) -> dict[str, Value]:
    """A message that holds nothing but single numbers, such as a pose, is a vector as well."""
    joints, found = joints_of(members) or joints, {}
    parts: list[tuple[str, Value | None]] = []
    for name, member in members.items():
        if name in _BOOKKEEPING:
            continue
        own = f"{path}.{name}"
        if isinstance(member, str):
            found[own] = Value(np.array(member, object))
        elif isinstance(member, int | float):
            found[own] = Value(np.array(member))
        elif not _is_list(member):
            found |= values_of(members_of(member), own, joints)
        elif len(member) and isinstance(member[0], int | float | np.generic):
            is_named = len(member) == len(joints) == len(set(joints)) and not _CARTESIAN.match(name)
            found[own] = Value(np.array(member), joints * is_named, is_named)
        elif len(member) and name == "joints":
            found |= _by_joint(list(map(members_of, member)), own)
        elif len(member) and name == "points" and joints:
            # In other lists, such as those of /tf, the first item differs from message to message.
            found |= values_of(members_of(member[0]), f"{own}.0", joints)
        parts.append((name, found.get(own)))
    singles = [(name, value) for name, value in parts if value and _is_of_single_numbers(value)]
    names = [f"{name}.{inner}".rstrip(".") for name, v in singles for inner in v.names or [""]]
    if len(singles) == len(parts) and len(names) > 1:
        joined = np.hstack([value.array for _, value in singles]).astype(np.float64)
        return {path: Value(joined, tuple(names))} | found
    return found


def _by_joint(items: list[Members], path: str) -> dict[str, Value]:
    """Foxglove's `JointStates` has an item for each joint, with its name and its numbers."""
    joints: tuple[Any, ...] = tuple(item.get("name") for item in items)
    if not all(isinstance(name, str) for name in joints) or len(set(joints)) < len(joints):
        return {}
    return {
        f"{path}.{field}": Value(np.array([item[field] for item in items]), joints, True)
        for field in items[0]
        if all(isinstance(item.get(field), float) for item in items)
    }


def _is_of_single_numbers(value: Value) -> bool:
    is_vector_of_fields = bool(value.names) and not value.of_joints
    return is_vector_of_fields or (value.array.ndim == 0 and value.array.dtype != object)


def _is_list(member: Any) -> bool:
    return isinstance(member, Sequence | np.ndarray) and not isinstance(member, str | bytes)
