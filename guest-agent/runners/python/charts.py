"""Reads the data of a chart back from a matplotlib figure, so that a client can draw its own."""

from __future__ import annotations

import re
import sys

import numpy
from matplotlib.category import UnitData
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.dates import num2date
from matplotlib.patches import PathPatch, Wedge
from matplotlib.ticker import FixedLocator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Fields = dict[str, Any]

# More would not fit into the form, and finding that out by converting them takes long.
MAX_POINTS = 100_000
# As in `Time (s)` or `Time [s]`, but not `sin(x)`.
UNIT = r"(?:\s\(([^()]+)\)|\[([^\[\]]+)\])\s*$"
# A box's outline, without notches and with them.
OUTLINE_LENGTHS = 5, 11


def describe_figure(figure: Any) -> Fields:
    title = figure._suptitle.get_text() or None if figure._suptitle else None
    charts = [describe_axes(it) for it in figure.axes if is_chart(it)]
    if len(charts) == 1:
        return charts[0] | {"title": charts[0]["title"] or title}
    return {"type": "superchart" if charts else "unknown", "title": title, "elements": charts}


def is_chart(axes: Any) -> bool:
    is_shown = axes.get_visible() and (axes.axison or axes.has_data())
    return bool(is_shown) and not hasattr(axes, "_colorbar")


def describe_axes(axes: Any) -> Fields:
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    # Polar and three-dimensional charts have no kind.
    if axes.name == "rectilinear":
        if slices := read_slices(axes):
            return {"type": "pie", "title": title, "elements": slices}
        labels = {"title": title, **read_label("x", axes.xaxis), **read_label("y", axes.yaxis)}
        if bars := read_bars(axes):
            return {"type": "bar", **labels, "elements": bars}
        if boxes := read_boxes(axes, 0) or read_boxes(axes, 1):
            return {"type": "box_and_whisker", **labels, "elements": boxes}
        if series := read_series(axes):
            return series | labels
    return {"type": "unknown", "title": title, "elements": []}


def read_label(name: str, axis: Any) -> Fields:
    label = axis.get_label_text()
    unit = re.search(UNIT, label)
    return {f"{name}_label": label or None, f"{name}_unit": unit and (unit[1] or unit[2])}


def name_of(artist: Any, default: str) -> str:
    """matplotlib's own labels begin with an underscore."""
    label = str(artist.get_label() or "")
    return label if label and not label.startswith("_") else default


def read_slices(axes: Any) -> list[Fields]:
    wedges = [it for it in axes.patches if isinstance(it, Wedge)]
    # Some releases work out the shares in single precision.
    angles = [round(abs(float(it.theta2 - it.theta1)), 4) for it in wedges]
    return [
        {"label": name_of(wedge, ""), "angle": angle, "radius": float(wedge.r)}
        for wedge, angle in zip(wedges, angles, strict=True)
    ]


def read_bars(axes: Any) -> list[Fields]:
    bars = []
    for number, group in enumerate(it for it in axes.containers if isinstance(it, BarContainer)):
        is_upright = group.orientation != "horizontal"
        label_at = labeller(axes.xaxis if is_upright else axes.yaxis)
        name = name_of(group, f"Group {number}")
        for bar in group:
            width, height = bar.get_width(), bar.get_height()
            middle = bar.get_x() + width / 2 if is_upright else bar.get_y() + height / 2
            value = float(height if is_upright else width)
            if numpy.isfinite(value) and numpy.isfinite(middle):
                bars.append({"label": label_at(float(middle)), "group": name, "value": value})
    return bars


def read_boxes(axes: Any, across: int) -> list[Fields]:
    """A box plot leaves only lines behind. `across` is the coordinate that tells boxes apart."""
    lines = [it for it in axes.lines if len(it.get_xydata())]
    drawn = [it.get_xydata() for it in lines if it.get_linestyle() != "None"]
    marks = [it.get_xydata() for it in lines if it.get_linestyle() == "None" and is_flier(it)]
    outlines = [it for it in drawn if len(it) in OUTLINE_LENGTHS and (it[0] == it[-1]).all()]
    outlines += [it.get_path().vertices[:-1] for it in axes.patches if isinstance(it, PathPatch)]
    along, boxes = 1 - across, []
    for outline in outlines:
        # A box without data is drawn with no numbers.
        if not len(outline) or not numpy.isfinite(outline).all():
            continue
        middle = float(outline[:, across].min() + outline[:, across].max()) / 2
        here = [it for it in drawn if len(it) == 2 and is_near(it[:, across].mean(), middle)]
        whiskers = [it[:, along].tolist() for it in here if it[0, across] == it[1, across]]
        levels = [float(it[0, along]) for it in here if it[0, across] != it[1, across]]
        if len(whiskers) != 2 or not levels:
            return []
        (first_quartile, least), (third_quartile, most) = whiskers
        outliers = [it[:, along].tolist() for it in marks if is_near(it[0, across], middle)]
        boxes.append(
            {
                "label": middle,
                "min": least,
                "first_quartile": first_quartile,
                # The two caps come before it, if they are drawn, and the mean after it.
                "median": levels[2 if len(levels) > 2 else 0],
                "third_quartile": third_quartile,
                "max": most,
                "outliers": [it for each in outliers for it in each if not least <= it <= most],
            }
        )
    label_at = labeller(axes.yaxis if across else axes.xaxis) if boxes else str
    return [box | {"label": label_at(box["label"])} for box in boxes]


def is_flier(line: Any) -> bool:
    """The mean's mark may be beyond the whiskers too."""
    return bool(line.get_marker() != sys.modules["matplotlib"].rcParams["boxplot.meanprops.marker"])


def is_near(one: float, other: float) -> bool:
    return abs(one - other) <= 1e-9 * max(1, abs(other))


def read_series(axes: Any) -> Fields | None:
    # `axhline` and its like are in other coordinates.
    lines = [(it, it.get_xydata()) for it in axes.lines if it.get_transform() is axes.transData]
    clouds = [(it, it.get_offsets()) for it in axes.collections if isinstance(it, PathCollection)]
    lines, clouds = ([it for it in each if len(it[1])] for each in (lines, clouds))
    # No kind has both.
    if bool(lines) == bool(clouds):
        return None
    if sum(len(points) for _, points in lines or clouds) > MAX_POINTS:
        raise ValueError("the chart is too large")
    chart: Fields = {"type": "line" if lines else "scatter"}
    converters = []
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        chart[f"{name}_scale"], convert = read_scale(axis)
        chart[f"{name}_ticks"] = [convert(float(it)) for it in axis.get_majorticklocs()]
        chart[f"{name}_tick_labels"] = [it.get_text() for it in axis.get_majorticklabels()]
        converters.append(convert)
    to_x, to_y = converters
    chart["elements"] = [
        {
            "label": name_of(artist, f"{'Line' if lines else 'Group'} {number}"),
            "points": [[to_x(x), to_y(y)] for x, y in finite_points(points)],
        }
        for number, (artist, points) in enumerate(lines or clouds)
    ]
    return chart


def finite_points(points: Any) -> Any:
    filled = numpy.ma.filled(numpy.ma.asarray(points, float), numpy.nan)
    return filled[numpy.isfinite(filled).all(axis=1)].tolist()


def read_scale(axis: Any) -> tuple[str, Callable[[float], float | str]]:
    """Returns the scale's name, and what turns a coordinate back into the program's value."""
    units = axis.get_units()
    if isinstance(units, UnitData):
        names = {number: str(name) for name, number in units._mapping.items()}
        return "categorical", lambda it: names.get(it, it)
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    kind = type(converter).__name__
    # pandas counts regular times in periods.
    if (step := getattr(axis.axes, "freq", None)) and kind == "PeriodConverter":
        period = sys.modules["pandas"].Period
        return "datetime", lambda it: period(ordinal=round(it), freq=step).start_time.isoformat()
    if "Date" in kind:
        if units:
            return "datetime", lambda it: num2date(it, units).isoformat()
        return "datetime", lambda it: num2date(it, "UTC").replace(tzinfo=None).isoformat()
    return axis.get_scale(), float


def labeller(axis: Any) -> Callable[[float], str]:
    """Returns what names the bar or box at a coordinate."""
    scale, convert = read_scale(axis)
    if scale == "categorical" or isinstance(axis.get_major_locator(), FixedLocator):
        places = numpy.asarray(axis.get_majorticklocs(), float)
        names = axis.get_major_formatter().format_ticks(places)
        # Those of a group stand around their tick.
        reach = numpy.diff(numpy.sort(places)).min() / 2 if len(places) > 1 else numpy.inf
    else:
        places, names, reach = [], [], 0

    def label_at(place: float) -> str:
        if len(places):
            nearest = numpy.abs(places - place).argmin()
            if abs(places[nearest] - place) <= min(reach, 0.5) and names[nearest]:
                return str(names[nearest])
        value = convert(round(place) if scale == "categorical" else place)
        return value if isinstance(value, str) else f"{value:.12g}"

    return label_at
