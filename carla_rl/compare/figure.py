"""A comparison as a figure for one column of a paper: learning curves on the left, final scores on the right."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import EngFormatter, MaxNLocator

from carla_rl.compare.groups import Group
from carla_rl.compare.renaming import FORMULA
from carla_rl.compare.results import TEST, Warn
from carla_rl.compare.scores import style_of
from carla_rl.compare.statistics import bootstrap_interval
from carla_rl.compare.tables import marked_name

WIDTH = 3.4  # inches, like the other sizes
ROW_HEIGHT = 1.3
LEGEND_LINE_HEIGHT = 0.14
MARGIN_HEIGHT = 0.55
LEGEND_CHARACTERS = 52  # that fit in the width
MAX_POINTS = 100  # of a curve
MARKERS_ON_A_CURVE = 6
DOT_OFFSETS = (0.2, 0.62)  # from a group's mean to its first and last run; groups are 1 apart

# Okabe and Ito's palette, less its yellow. Markers and dashes tell groups apart in grey too, and past the seventh.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^Dv<>Ph"
DASHES = ("--", ":", "-.")

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "axes.axisbelow": True,
    "text.parse_math": False,  # a name may hold a $
    "text.usetex": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.hashsalt": "carla_rl",
    "savefig.dpi": 300,
}
NO_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray  # (runs, steps)


def learning_curve(group: Group, score: str) -> Curve | None:
    """Runs are evaluated at slightly different steps, so each is interpolated, over the steps that all of them span."""
    runs = []
    for result in group.results:
        points = [(step, scores[score]) for step, scores in result.curve if math.isfinite(scores.get(score, math.nan))]
        if points:
            runs.append(np.array(sorted(points)).T)
    if not runs:
        return None
    first = max(steps[0] for steps, _ in runs)
    last = min(steps[-1] for steps, _ in runs)
    if first >= last:
        return Curve(np.array([np.mean([steps[-1] for steps, _ in runs])]), np.array([[own[-1]] for _, own in runs]))
    densest = max((steps for steps, _ in runs), key=len)
    grid = np.unique(np.clip(densest, first, last))
    if len(grid) > MAX_POINTS:
        grid = np.linspace(first, last, MAX_POINTS)
    return Curve(grid, np.array([np.interp(grid, steps, own) for steps, own in runs]))


def render(groups: Sequence[Group], scores: Sequence[str], file_format: str, warn: Warn) -> bytes:
    with matplotlib.rc_context(STYLE):
        data = io.BytesIO()
        draw(groups, scores, warn).savefig(data, format=file_format, metadata=NO_DATE[file_format])
    return data.getvalue()


def draw(groups: Sequence[Group], scores: Sequence[str], warn: Warn) -> Figure:
    """A row for each score. A group that was not trained here is a horizontal line."""
    splits = {group.split for group in groups}
    has_curves = any(result.curve for group in groups for result in group.results)
    labels = [_label(group, len(splits) > 1, has_curves) for group in groups]
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = min(max(LEGEND_CHARACTERS // (longest + 7), 1), len(groups))
    legend_lines = math.ceil(sum(len(label.splitlines()) for label in labels) / columns)
    height = ROW_HEIGHT * len(scores) + LEGEND_LINE_HEIGHT * legend_lines + MARGIN_HEIGHT
    figure = Figure(figsize=(WIDTH, height), layout="constrained")

    ratios = [1.0, min(0.15 + 0.13 * len(groups), 1.0)] if has_curves else [1.0]
    grid = figure.subplots(len(scores), len(ratios), sharex="col", squeeze=False, width_ratios=ratios)
    looks = _looks(groups, has_curves)
    for row, score in zip(grid, scores, strict=True):
        for place, (group, look) in enumerate(zip(groups, looks, strict=True)):
            if has_curves:
                _draw_curve(row[0], group, score, look)
            _draw_final(row[-1], place, group, score, look)
        row[0].set_ylabel(style_of(score).label)
        for axes in row:
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            if style_of(score).scale == 100:
                axes.set_ylim(-4, 104)
            axes.grid(axis="y")

    grid[0, -1].set_title("Test" if TEST in splits else "Final")
    grid[-1, -1].set(xticks=[], xlim=(-0.5, len(groups) - 0.2))
    if has_curves:
        grid[0, 0].set_title("Validation")
        grid[-1, 0].set_xlabel("Environment steps")
        grid[-1, 0].set_xlim(left=0)
        grid[-1, 0].xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        grid[-1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.align_ylabels()
    handles = [Line2D([], [], **look) for look in looks]
    legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, columnspacing=1.2)
    for group, text in zip(groups, legend.get_texts(), strict=True):
        text.set_parse_math(_has_drawable_math(group, warn))
    return figure


def _label(group: Group, is_mixed: bool, has_curves: bool) -> str:
    label = marked_name(group, is_mixed)
    if has_curves and not any(result.curve for result in group.results):
        label += " (flat line: its test score)"
    unbroken = FORMULA.sub(lambda formula: formula[0].replace(" ", "\0"), label)
    return textwrap.fill(unbroken, LEGEND_CHARACTERS - 2, break_on_hyphens=False).replace("\0", " ") or label


def _has_drawable_math(group: Group, warn: Warn) -> bool:
    if not group.formulas:
        return False
    try:
        MathTextParser("path").parse(group.name)
    except ValueError:
        warn(f"Matplotlib cannot draw the formula in {group.name}, so the figure shows it as it was typed.")
        return False
    return True


def _looks(groups: Sequence[Group], has_curves: bool) -> list[dict[str, Any]]:
    looks = []
    baselines = 0
    for index, group in enumerate(groups):
        dashes = "-" if has_curves else "none"
        if has_curves and not any(result.curve for result in group.results):
            dashes = DASHES[baselines % len(DASHES)]
            baselines += 1
        colour = COLOURS[index % len(COLOURS)]
        looks.append({"color": colour, "marker": MARKERS[index % len(MARKERS)], "linestyle": dashes})
    return looks


def _draw_curve(axes: Axes, group: Group, score: str, look: dict[str, Any]) -> None:
    scale = style_of(score).scale
    curve = learning_curve(group, score)
    if curve is None:
        if score in group.estimates:
            axes.axhline(scale * group.estimates[score].mean, color=look["color"], linestyle=look["linestyle"])
        return
    values = scale * curve.values
    axes.plot(curve.steps, values.mean(0), markevery=math.ceil(len(curve.steps) / MARKERS_ON_A_CURVE), **look)
    if len(values) > 1:
        low, high = np.array([bootstrap_interval(column) for column in values.T]).T
        if len(curve.steps) > 1:
            axes.fill_between(curve.steps, low, high, color=look["color"], alpha=0.18, linewidth=0)
        else:
            axes.vlines(curve.steps, low, high, color=look["color"])


def _draw_final(axes: Axes, place: int, group: Group, score: str, look: dict[str, Any]) -> None:
    """The mean with its interval, and beside it a dot for each run."""
    estimate = group.estimates.get(score)
    if estimate is None:
        return
    scale = style_of(score).scale
    colour = look["color"]
    if estimate.interval:
        values = scale * np.array(group.values(score))
        places = place + np.linspace(*DOT_OFFSETS, len(values))  # apart, so that equal scores all show
        axes.plot(places, values, ".", color=colour, markersize=3, markeredgewidth=0)
        ends = scale * np.array(estimate.interval)
        axes.vlines(place, *ends, color=colour, linewidth=0.7)
        axes.plot([place, place], ends, "_", color=colour, markersize=4.5, markeredgewidth=0.6)
    hollow: dict[str, Any] = {"fillstyle": "none", "markersize": 2.8, "markeredgewidth": 0.6}  # hides no interval
    axes.plot([place], [scale * estimate.mean], color=colour, marker=look["marker"], linestyle="none", **hollow)
