"""Draw the time that each system has lost as its run goes on, as an SVG image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from benchmarks.goodput.progress import Progress
from benchmarks.goodput.schedule import PERIOD, Fault

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 820, 420, 55, 590, 85, 370
_COLOURS = {"Trimtab": "#0072b2", "torchrun": "#d55e00", "torchft": "#009e73"}  # for any vision
_LINE, _GRID_LINES = 16, 8


@dataclass(frozen=True)
class _Axes:
    steps: range
    lost: range  # the grid's seconds

    def x(self, step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - self.steps[0]) / (len(self.steps) - 1), 1)

    def y(self, lost: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * lost / self.lost[-1], 1)


def draw(faults: Sequence[Fault], runs: Mapping[str, Progress]) -> str:
    """A run's name is its system's, and then perhaps a comma and its storage's."""
    steps = range(faults[0].steps, faults[-1].steps + PERIOD + 1)
    curves = {name: [run.lost(steps[0], step) for step in steps] for name, run in runs.items()}
    most = max(1, *map(max, curves.values()))
    grid = 10 * math.ceil(most / 10 / _GRID_LINES)
    axes = _Axes(steps, range(0, math.ceil(most) + grid, grid))
    parts, free = list(_frame(axes, faults)), float(_BOTTOM)
    for name, curve in sorted(curves.items(), key=lambda each: each[1][-1]):
        colour, dashes = _COLOURS[name.partition(",")[0]], "6 3" if "slow" in name else "none"
        points = " ".join(f"{axes.x(x)},{axes.y(y)}" for x, y in zip(steps, curve, strict=True))
        style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline {style} points="{points}"/>')
        height = min(axes.y(curve[-1]), free)  # labels that would collide move up
        parts.append(_text(_RIGHT + 10, height + 4, f"{curve[-1]:.1f} s {name}", "start", colour))
        free = height - _LINE
    box = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {box}>', *parts, "</svg>\n"])


def _frame(axes: _Axes, faults: Sequence[Fault]) -> Iterator[str]:
    title = "Seconds lost to the same faults, saving included"
    yield f"<title>{title}</title>"
    yield f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>'
    yield f'<text x="{_LEFT}" y="28" font-size="16" font-weight="bold">{title}</text>'
    yield _text(_LEFT, 48, "Lower is better. Devices and slowed storage are simulated.", "start")
    for lost in axes.lost:
        yield f'<path d="M{_LEFT} {axes.y(lost)}H{_RIGHT}" stroke="#e4e4e4"/>'
        yield _text(_LEFT - 8, axes.y(lost) + 4, f"{lost} s", "end")
    for step in axes.steps[::PERIOD]:
        yield _text(axes.x(step), _BOTTOM + 20, str(step))
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "steps taken")
    for fault in faults:
        x = axes.x(fault.steps + fault.moment)
        yield f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="#bbbbbb" stroke-dasharray="2 4"/>'
        yield _text(x, _TOP - 8, fault.kind)


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#444444") -> str:
    return f'<text x="{x}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'
