"""Rotations in the forms that robots use, by way of unit quaternions (x, y, z, w).

A rotation's numbers lie along the first axis, since torch is slow along a short last one. Nothing
branches on a value or multiplies matrices, so it can be exported, and autocast leaves it alone.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

Rotation = Literal[
    "quat_xyzw", "quat_wxyz", "euler_xyz", "axis_angle", "rot6d_rows", "rot6d_columns"
]

WIDTHS = {"quat_xyzw": 4, "quat_wxyz": 4, "euler_xyz": 3, "axis_angle": 3}
WIDTHS |= {"rot6d_rows": 6, "rot6d_columns": 6}
_TINY = 1e-12


def to_quaternion(values: Tensor, form: str) -> Tensor:
    """Any finite numbers give a rotation. A quaternion keeps its sign, and all else gets w >= 0."""
    if form.startswith("quat"):
        return _unit(values if form == "quat_xyzw" else values.roll(-1, 0), 3)
    if form == "euler_xyz":
        (cx, cy, cz), (sx, sy, sz) = (values / 2).cos().unbind(), (values / 2).sin().unbind()
        x, y = sx * cy * cz - cx * sy * sz, cx * sy * cz + sx * cy * sz
        return upright(
            torch.stack([x, y, cx * cy * sz - sx * sy * cz, cx * cy * cz + sx * sy * sz])
        )
    if form == "axis_angle":
        half = (angle := _length(values)) / 2
        w = half.cos()
        return torch.cat([values * (half.sin() / angle * _signs(w)), w.abs()])
    from_rows = _of_rows(values[:3], values[3:])
    return from_rows if form == "rot6d_rows" else inverted(from_rows)


def from_quaternion(quaternion: Tensor, form: str) -> Tensor:
    if form.startswith("quat"):
        return quaternion if form == "quat_xyzw" else quaternion.roll(1, 0)
    if form == "axis_angle":
        axis, w = quaternion.split([3, 1])
        sine = _length(axis)
        return axis * (2 * _signs(w) * torch.atan2(sine, w.abs()) / sine)
    x, y, z, w = (inverted(quaternion) if form == "rot6d_columns" else quaternion).unbind()
    if form == "euler_xyz":
        return _euler(x, y, z, w)
    xy, zw, rest = x * y, z * w, 0.5 - z * z
    return 2 * torch.stack(
        [rest - y * y, xy - zw, x * z + y * w, xy + zw, rest - x * x, y * z - x * w]
    )


def averaged(values: Tensor, weights: Tensor, form: str) -> Tensor:
    """Of (width, rotations) that are near each other, wherever their numbers jump."""
    quaternions = to_quaternion(values, form)
    signs = _signs(_dot(quaternions, quaternions[:, -1:]))
    return from_quaternion(_unit((quaternions * signs * weights).sum(1), 3), form)


def upright(quaternion: Tensor) -> Tensor:
    return quaternion * _signs(quaternion[3:])


def inverted(quaternion: Tensor) -> Tensor:
    return torch.cat([-quaternion[:3], quaternion[3:]])


def composed(outer: Tensor, inner: Tensor) -> Tensor:
    """`inner` first, and then `outer`."""
    x, y, z, w = outer.unbind()
    return _applied([[w, z, -y, -x], [-z, w, x, -y], [y, -x, w, -z], [x, y, z, w]], inner)


def rotated(quaternion: Tensor, vector: Tensor) -> Tensor:
    first, second = from_quaternion(quaternion, "rot6d_columns").split(3)
    return _applied([own.unbind() for own in (first, second, _cross(first, second))], vector)


def _applied(columns: Sequence[Sequence[Tensor]], vector: Tensor) -> Tensor:
    """A matrix times a vector. One matrix serves a whole chunk, so it is the small one."""
    first, *others = (torch.stack(list(column)) for column in columns)
    total = first * vector[0]
    for column, number in zip(others, vector[1:].unbind(), strict=True):
        total = total.addcmul_(column, number)
    return total


def _euler(x: Tensor, y: Tensor, z: Tensor, w: Tensor) -> Tensor:
    """From half the sum and half the difference of roll and yaw. At gimbal lock one of them is free."""
    a, b, c, d = w - y, x + z, w + y, z - x
    pitch = 2 * torch.atan2((c * c + d * d).sqrt(), (a * a + b * b).sqrt()) - math.pi / 2
    half_sum, half_difference = torch.atan2(b, a), torch.atan2(d, c)
    angles = torch.stack([half_sum - half_difference, pitch, half_sum + half_difference])
    return angles - 2 * math.pi * (angles / (2 * math.pi)).round()


def _of_rows(first: Tensor, second: Tensor) -> Tensor:
    top = _unit(first, 0)
    # If the second row says nothing, any direction across the first will do.
    is_upright = top[2:].abs() > 0.5
    spare = torch.where(is_upright, _cross(top, _axis(top, 1)), _cross(top, _axis(top, 2)))
    across = _cross(top, second)
    is_empty = _length(across) <= (1e-4 * _length(second)).clamp(min=2 * _TINY)
    middle = _unit(_cross(torch.where(is_empty, -_cross(top, spare), across), top), 1)
    (a, b, c), (d, e, f), (g, h, i) = (row.unbind() for row in (top, middle, _cross(top, middle)))
    # Each row is a multiple of the quaternion, and the longest is the most exact.
    products = [
        (1 + a - e - i, b + d, c + g, h - f),
        (b + d, 1 - a + e - i, f + h, c - g),
        (c + g, f + h, 1 - a - e + i, d - b),
        (h - f, c - g, d - b, 1 + a + e + i),
    ]
    best, most = torch.stack(products[0]), products[0][0]
    for place, row in enumerate(products[1:], 1):
        best = torch.where(row[place] > most, torch.stack(row), best)
        most = torch.maximum(most, row[place])
    return upright(_unit(best, 3))


def _unit(values: Tensor, spare_axis: int) -> Tensor:
    length = _length(values)
    return torch.where(length <= 2 * _TINY, _axis(values, spare_axis), values / length)


def _axis(like: Tensor, place: int) -> Tensor:
    is_chosen = torch.arange(like.shape[0], device=like.device) == place
    return is_chosen.to(like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def _signs(values: Tensor) -> Tensor:
    """Zero counts as positive."""
    return (values.sign() + 0.5).sign()


def _length(values: Tensor) -> Tensor:
    """Never under `_TINY`, since the root has no gradient at 0."""
    return _dot(values, values).clamp(min=_TINY**2).sqrt()


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(0, keepdim=True)


def _cross(first: Tensor, second: Tensor) -> Tensor:
    (a, b, c), (x, y, z) = first.unbind(), second.unbind()
    return torch.stack([b * z - c * y, c * x - a * z, a * y - b * x])
