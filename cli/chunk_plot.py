"""A chunk of actions as a small chart. OpenCV draws it, so that `preview` needs no extra."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

HEIGHT = 160
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 378, 8, HEIGHT - 34
_PAPER, _PADDING, _GRID, _INK = 250, 215, 190, (60, 60, 60)
_LINE, _LEGEND_ROWS, _MOST_NAMED, _MOST_LETTERS = 15, 10, 39, 28
_FONT, _SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.4


def chunk_plot(
    actions: np.ndarray, is_pad: np.ndarray, names: Sequence[str], what: str
) -> np.ndarray:
    """A curve for each name, of (steps, width), over grey where the steps are padding."""
    plot = np.full((HEIGHT, _RIGHT + 8, 3), _PAPER, np.uint8)
    actions = actions[:, : len(names)]
    reach = max(1.0, float(np.abs(actions).max()))
    edges = np.linspace(_LEFT, _RIGHT, len(actions) + 1).round().astype(int)
    places = (edges[:-1] + edges[1:]) // 2
    for step in np.flatnonzero(is_pad):
        plot[_TOP:_BOTTOM, edges[step] : edges[step + 1]] = _PADDING
    for value in (-reach, 0, reach):
        plot[height := int(_heights(value, reach)), _LEFT - 3 : _RIGHT] = _GRID
        _write(plot, f"{value:.3g}", _LEFT - 5, height + 4, align=1)
    plot[_BOTTOM, _LEFT:_RIGHT] = plot[_TOP:_BOTTOM, _LEFT] = _INK
    for step in range(0, len(actions), -(-len(actions) // 8)):
        plot[_BOTTOM : _BOTTOM + 4, places[step]] = _INK
        _write(plot, str(step), places[step], _BOTTOM + _LINE, align=0.5)
    _write(plot, "step in the chunk", (_LEFT + _RIGHT) // 2, HEIGHT - 4, align=0.5)
    upright = np.full((_LINE + 2, HEIGHT, 3), _PAPER, np.uint8)
    _write(upright, what, HEIGHT - (_TOP + _BOTTOM) // 2, _LINE - 2, align=0.5)
    plot[:, : len(upright)] = np.rot90(upright)
    for number, column in enumerate(actions.T):
        points = np.stack([places, _heights(column, reach)], 1).astype(np.int32)
        cv2.polylines(plot, [points], False, _colour(number), 1, cv2.LINE_AA)
        cv2.circle(plot, points[0].tolist(), 2, _colour(number), -1, cv2.LINE_AA)
    entries = [(name, _colour(number)) for number, name in enumerate(names)]
    if len(entries) > _MOST_NAMED:
        entries[_MOST_NAMED - 1 :] = [(f"and {len(names) - _MOST_NAMED + 1} more", (_PAPER,) * 3)]
    entries += [("padding", (_PADDING,) * 3)] * bool(is_pad.any())
    starts = range(0, len(entries), _LEGEND_ROWS)
    return np.hstack([plot, *(_legend(entries[start:][:_LEGEND_ROWS]) for start in starts)])


def _heights(values: np.ndarray | float, reach: float) -> np.ndarray:
    return np.round((_TOP + _BOTTOM) / 2 - 0.46 * (_BOTTOM - _TOP) * values / reach)


def _colour(number: int) -> tuple[int, ...]:
    """The golden angle keeps neighbours' hues apart, however many there are."""
    shade = colorsys.hsv_to_rgb((0.6 + 0.382 * number) % 1, 0.85, 0.8 - 0.2 * (number // 5 % 2))
    return tuple(round(255 * part) for part in shade)


def _legend(entries: Sequence[tuple[str, tuple[int, ...]]]) -> np.ndarray:
    texts = [n if len(n) <= _MOST_LETTERS else f"...{n[3 - _MOST_LETTERS :]}" for n, _ in entries]
    legend = np.full((HEIGHT, 26 + max(map(_width, [*texts, "padding"])), 3), _PAPER, np.uint8)
    for row, (text, (_, colour)) in enumerate(zip(texts, entries, strict=True)):
        baseline = _LINE * (row + 1) + 1
        legend[baseline - 7 : baseline - 1, 2:14] = colour
        _write(legend, text, 18, baseline)
    return legend


def _width(text: str) -> int:
    return cv2.getTextSize(text, _FONT, _SCALE, 1)[0][0]


def _write(picture: np.ndarray, text: str, x: int, baseline: int, align: float = 0) -> None:
    """`align` is the share of the text that lies left of `x`."""
    start = int(x - align * _width(text)), baseline
    cv2.putText(picture, text, start, _FONT, _SCALE, _INK, 1, cv2.LINE_AA)
