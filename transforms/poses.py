"""Steps on the rotations and poses inside a feature."""

from collections.abc import Iterable, Mapping
from operator import index
from typing import Any, get_args

import torch

from ..episodes import ACTION, STATE
from ..episodes.errors import DatasetError, check_choice, listing, mismatch
from . import rotations
from .features import FeatureTransform, RelativeActions
from .rotations import WIDTHS, Rotation, from_quaternion, to_quaternion


class ConvertRotation(FeatureTransform):
    """Writes one rotation in another form, at the same place. The feature's width may change.

    Angles are radians, and `euler_xyz` turns about the fixed x, y and z. The 6D forms are the first
    two rows, or columns, of the matrix. The inverse makes a valid rotation of any prediction.

    Args:
        feature: The feature's name.
        columns: The rotation's columns, such as [3, 4, 5]; or their start and stop.
        source: The stored form.
        target: The form that the model gets.
    """

    def __init__(
        self, feature: str, columns: list[int], source: Rotation, target: Rotation
    ) -> None:
        check_choice("source", source, get_args(Rotation))
        check_choice("target", target, get_args(Rotation))
        given = [columns.start or 0, columns.stop] if isinstance(columns, slice) else columns
        given = _column_list("columns", given)
        places = list(range(*given)) if len(given) == 2 else given
        if (
            not places
            or places[0] < 0
            or places != list(range(places[0], places[0] + WIDTHS[source]))
        ):
            expected = f"{WIDTHS[source]} in a row for {source}"
            raise DatasetError(f"columns: expected {expected}, found {columns}.")
        self.feature, self.columns, self.source, self.target = feature, places, source, target

    @property
    def changes(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.feature

    def forward(self, values: torch.Tensor, current: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._converted(values, self.source, self.target)

    def inverse(self, values: torch.Tensor, current: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._converted(values, self.target, self.source)

    def _converted(self, values: torch.Tensor, source: str, target: str) -> torch.Tensor:
        start, width = self.columns[0], WIDTHS[source]
        rotation = to_quaternion(_columns(self, self.feature, values, start, width), source)
        return _replaced(values, start, width, from_quaternion(rotation, target))


class RelativePoses(FeatureTransform):
    """Gives each pose of a chunk in the frame of the state's pose at the anchor: inverse(T) T'.

    A pose is three columns of position, and then its rotation. Other columns stay as they are.
    After a `ConvertRotation` of the action, the state's two options have no default.

    Args:
        starts: The first column of each arm's pose in the action. Default: one arm, at 0.
        rotation: The form of the action's rotations, at this place in `transforms`.
        state_starts: The same in the state, as it is stored. Default: `starts`.
        state_rotation: The form that the state is stored in. Default: `rotation`.
    """

    changes = ACTION
    needs = (STATE,)

    def __init__(
        self,
        starts: list[int] | None = None,
        rotation: Rotation = "axis_angle",
        state_starts: list[int] | None = None,
        state_rotation: Rotation | None = None,
    ) -> None:
        self.starts, self.rotation = _column_list("starts", starts) or [0], rotation
        self.state_starts = _column_list("state_starts", state_starts) or None
        self.state_rotation = state_rotation
        for form in (rotation, state_rotation or rotation):
            check_choice("rotation", form, get_args(Rotation))
        taken = [start + place for start in self.starts for place in range(3 + WIDTHS[rotation])]
        in_state = self.state_starts or self.starts
        is_paired = len(self.starts) == len(in_state)
        if not is_paired or len(set(taken)) < len(taken) or min(self.starts + in_state) < 0:
            raise DatasetError(
                f"Expected separate poses, each with one in the state, found {self}."
            )

    def forward(self, values: torch.Tensor, current: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._moved(values, current[STATE], is_forward=True)

    def inverse(self, values: torch.Tensor, current: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._moved(values, current[STATE], is_forward=False)

    def _moved(self, values: torch.Tensor, state: torch.Tensor, is_forward: bool) -> torch.Tensor:
        state_rotation = self.state_rotation or self.rotation
        width, state_width = 3 + WIDTHS[self.rotation], 3 + WIDTHS[state_rotation]
        moved = values.to(torch.promote_types(values.dtype, _exact(state.dtype)), copy=True)
        for start, state_start in zip(self.starts, self.state_starts or self.starts, strict=True):
            anchor = _columns(self, STATE, state, state_start, state_width)
            pose = _columns(self, ACTION, values, start, width)
            turn = to_quaternion(anchor[3:], state_rotation)
            if is_forward:
                turn = rotations.inverted(turn)
                position = rotations.rotated(turn, pose[:3] - anchor[:3])
            else:
                position = rotations.rotated(turn, pose[:3]) + anchor[:3]
            rotation = rotations.composed(turn, to_quaternion(pose[3:], self.rotation))
            # A model should not have to guess which of two equal quaternions was recorded.
            if is_forward and self.rotation.startswith("quat"):
                rotation = rotations.upright(rotation)
            pose = torch.cat([position, from_quaternion(rotation, self.rotation)])
            moved[..., start : start + width] = pose.movedim(0, -1)
        return moved


def check_order(transforms: Iterable[object]) -> None:
    """A relative step gets the state as it is stored, whatever the steps before it have converted."""
    converted = set()
    for step in transforms:
        if isinstance(step, ConvertRotation):
            converted.add(step.feature)
        elif converted and isinstance(step, RelativeActions | RelativePoses):
            _check_after(converted, step)


def _check_after(converted: set[str], step: RelativeActions | RelativePoses) -> None:
    if STATE in converted:
        found, fix = "a ConvertRotation of it before this step", "Convert afterwards."
        raise mismatch(step, repr(STATE), "it as it is stored", found, fix)
    unset = [name for name, own in vars(step).items() if name.startswith("state_") and own is None]
    if unset and ACTION in converted:
        expected = "the state's stored layout, since a step before converts the action"
        fix = "Convert afterwards, unless that is what brings the action to the state's form."
        raise mismatch(step, listing(unset), expected, "none", fix)


def stored_rotations(transforms: Iterable[object]) -> dict[int, str]:
    """The first column and the form of each rotation in the stored action that these steps know of."""
    found: dict[int, str] = {}
    widened: list[tuple[int, int]] = []

    def note(start: int, form: str) -> None:
        for place, more in reversed(widened):
            start -= more * (start > place)
        found.setdefault(start, form)

    for transform in transforms:
        if isinstance(transform, RelativePoses):
            for start in transform.starts:
                note(start + 3, transform.rotation)
        elif isinstance(transform, ConvertRotation) and transform.feature == ACTION:
            note(start := transform.columns[0], transform.source)
            widened.append((start, WIDTHS[transform.target] - WIDTHS[transform.source]))
        elif getattr(transform, "changes", None) == ACTION and not isinstance(
            transform, RelativeActions
        ):
            break  # A user's step may have moved any column.
    return found


def _column_list(option: str, given: Any) -> list[int]:
    try:
        return [] if given is None else list(map(index, given))
    except TypeError:
        raise DatasetError(
            f"{option}: expected a list of column numbers, found {given!r}."
        ) from None


def _columns(
    transform: object, name: str, values: torch.Tensor, start: int, width: int
) -> torch.Tensor:
    """As (width, batch, steps, ...)."""
    if values.ndim < 3 or start + width > values.shape[-1]:
        found, fix = f"the shape {tuple(values.shape[2:])}", "Correct the columns or the form."
        raise mismatch(transform, repr(name), f"the columns {start}:{start + width}", found, fix)
    columns = values[..., start : start + width].movedim(-1, 0).contiguous()
    return columns.to(_exact(values.dtype))


def _exact(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _replaced(values: torch.Tensor, start: int, width: int, columns: torch.Tensor) -> torch.Tensor:
    values = values.to(torch.promote_types(values.dtype, columns.dtype))
    parts = values[..., :start], columns.movedim(0, -1), values[..., start + width :]
    return torch.cat(parts, -1)
