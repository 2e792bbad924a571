"""The components of a page. They contain plain text and numbers; only the templates produce markup."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

MAX_POINTS = 300


@dataclass(frozen=True)
class Tile:
    """A key metric at the top of the page."""

    title: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Finding:
    """A conclusion at the top of the page, with its supporting data and a recommended action."""

    summary: str
    evidence: str
    advice: str
    section: str
    """The id of the section with the details."""
    weight: float
    """The descending sort key: the approximate score impact, or at least 1 if it invalidates the other findings."""

    def __str__(self) -> str:
        return f"{self.summary} {self.evidence} {self.advice}"


@dataclass(frozen=True)
class Block:
    title: str
    note: str = field(default="", kw_only=True)
    wide: bool = field(default=False, kw_only=True)
    """Whether the block spans the full page width."""


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    blocks: Sequence[Block]
    note: str = ""


@dataclass(frozen=True)
class Bar:
    """A table cell with a bar that fills `fraction` of its width."""

    fraction: float | None
    text: str


@dataclass(frozen=True)
class ErrorBar:
    """A table cell that plots `value` with its confidence interval. The value and both bounds are in [-1, 1]."""

    low: float
    value: float
    high: float


@dataclass(frozen=True)
class Sparkline:
    """A table cell with a small curve of values from 0 to 1."""

    values: NDArray[np.float64]

    @property
    def points(self) -> str:
        return format_svg_points(np.linspace(0, 100, len(self.values)), 100 - 100 * self.values, 0)


@dataclass(frozen=True)
class NotedText:
    """A table cell with a secondary line of text."""

    text: str
    note: str


@dataclass(frozen=True)
class Table(Block):
    """A table whose cells are right-aligned, except in the columns at the indices `text_columns`."""

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    text_columns: Sequence[int] = (0,)

    @property
    def columns(self) -> dict[int, str]:
        """The CSS class of each non-empty column, by index."""
        return {
            index: "text" if index in self.text_columns else type(cells[0]).__name__.lower()
            for index, cells in enumerate(zip(*self.rows, strict=True))
            if any(cell != "" for cell in cells)
        }


@dataclass(frozen=True)
class Matrix(Block):
    """A confusion matrix of labels (rows) and predictions. `fractions` of the row total set the cell shading."""

    rows: Sequence[str]
    columns: Sequence[str]
    fractions: list[list[float]]
    texts: list[list[str]]


@dataclass(frozen=True)
class Code(Block):
    text: str
    is_collapsed: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    x: ArrayLike
    y: ArrayLike


class Axis:
    """A linear axis from `low` to `high`, with about five ticks at round numbers."""

    def __init__(self, low: float, high: float, extend_to_tick: bool) -> None:
        high = high if high > low else low + 1
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5.001 >= high - low)
        self.low = math.floor(low / step) * step
        self.high = math.ceil(high / step - 1e-9) * step if extend_to_tick else high
        values = np.arange(self.low, self.high + step / 100, step)
        self.ticks = [(f"{round(value, 12):,g}", float(self.to_percent(value))) for value in values.tolist()]

    def to_percent(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return the position of `values` as a percentage of the axis length."""
        return np.round((np.asarray(values) - self.low) / (self.high - self.low) * 100, 2)


@dataclass(frozen=True)
class LineChart(Block):
    """A line chart whose axes include zero. With `unit_range`, both end at 1."""

    x_title: str
    series: Sequence[Series]
    unit_range: bool = False
    marker: float | None = None
    """The x value of a vertical marker line."""

    @cached_property
    def axes(self) -> list[Axis]:
        return [self._make_axis("x"), self._make_axis("y")]

    def _make_axis(self, axis: str) -> Axis:
        values = np.hstack([getattr(series, axis) for series in self.series])
        return Axis(values.min(initial=0), 1 if self.unit_range else values.max(initial=0), extend_to_tick=axis == "y")

    def format_points(self, series: Series) -> str:
        x, y = self.axes[0].to_percent(_reduce_points(series.x)), self.axes[1].to_percent(_reduce_points(series.y))
        return format_svg_points(x, 100 - y, 1)


def _reduce_points(values: ArrayLike) -> NDArray[np.float64]:
    """Average consecutive `values` down to at most `MAX_POINTS`, to bound the page size."""
    values = np.asarray(values, float)
    if len(values) <= MAX_POINTS:
        return values
    return np.array([chunk.mean() for chunk in np.array_split(values, MAX_POINTS)])


def format_svg_points(x: NDArray[Any], y: NDArray[Any], decimals: int) -> str:
    return " ".join(f"{left:.{decimals}f},{top:.{decimals}f}" for left, top in zip(x.tolist(), y.tolist(), strict=True))
