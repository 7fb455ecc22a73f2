"""The painted lines between lanes."""

from __future__ import annotations

import math
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.compiler.network import NEGLIGIBLE_LENGTH, Lane
from carla_rl.roads.compiler.sampling import SAMPLE_SPACING, simplify
from carla_rl.roads.town import MARKING

DASH_LENGTH = 3.0  # and that of the gap after a dash, m


def lane_markings(lane: Lane) -> list[np.ndarray]:
    """The MARKINGs on a lane's outer border; for the innermost lane, also those on the road's centre line."""
    section = lane.section.element
    outer_side = 1 if lane.id < 0 else -1
    markings = _border_markings(lane, lane.element, outer_side)
    if lane.id == -1 or (lane.id == 1 and section.find("right/lane") is None):
        for centre in section.findall("center/lane"):
            markings += _border_markings(lane, centre, -outer_side)
    return markings


def _border_markings(lane: Lane, owner: ET.Element, side: int) -> list[np.ndarray]:
    """The road marks of `owner`, laid along the right (`side` 1) or left (-1) border of the lane."""
    samples = lane.samples
    first_s = float(samples["s"][0])
    last_s = float(samples["s"][-1])
    marks = owner.findall("roadMark")
    bounds = [min(max(lane.section.start + float(mark.get("sOffset", 0)), first_s), last_s) for mark in marks]
    bounds.append(last_s)
    spans = []
    for i, mark in enumerate(marks):
        types = mark.get("type", "none").split()
        is_yellow = mark.get("color") == "yellow"
        is_double = len(types) == 2 and "botts" not in types
        for start, end in _painted_spans(types, bounds[i], bounds[i + 1]):
            if end - start >= NEGLIGIBLE_LENGTH:
                spans.append((start, end, is_yellow, is_double))
    if not spans:
        return []

    # The points of all the spans, one after another.
    starts, ends, yellow, double = map(np.array, zip(*spans, strict=True))
    steps = np.ceil((ends - starts) / SAMPLE_SPACING).astype(int)
    span = np.repeat(np.arange(len(spans)), steps + 1)
    lasts = (steps + 1).cumsum() - 1
    step = np.arange(len(span)) - (lasts - steps)[span]
    s = step * ((ends - starts) / steps)[span] + starts[span]
    s[lasts] = ends
    right = side * samples["width"] / 2
    border = (
        samples["x"] - right * np.sin(samples["yaw"]),
        samples["y"] + right * np.cos(samples["yaw"]),
        samples["z"],
    )
    line = np.stack([np.interp(s, samples["s"], values) for values in border], 1)
    keep = (step == 0) | (step == steps[span])
    simplify(line, keep)

    line = line[keep]
    span = span[keep]
    first = np.flatnonzero(span[:-1] == span[1:])
    markings = np.zeros(len(first), MARKING)
    markings["x0"], markings["y0"], z0 = line[first].T
    markings["x1"], markings["y1"], z1 = line[first + 1].T
    markings["z"] = (z0 + z1) / 2
    markings["yellow"] = yellow[span[first]]
    markings["double"] = double[span[first]]
    return [markings]


def _painted_spans(types: list[str], start: float, end: float) -> list[tuple[float, float]]:
    """The ranges of s that have paint, for a road mark of these types."""
    if "solid" in types:
        return [(start, end)]
    if "broken" in types or "botts" in types:
        period = 2 * DASH_LENGTH
        dash_starts = [period * count for count in range(math.floor(start / period), math.ceil(end / period))]
        return [(max(dash, start), min(dash + DASH_LENGTH, end)) for dash in dash_starts]
    return []
