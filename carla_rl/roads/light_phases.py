"""Which traffic lights are green together."""

from __future__ import annotations

import collections
import math
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.town import Signal, Town

NEAR = 40.0  # a light belongs to a junction that begins within this many metres
PARALLEL = math.radians(30)


def assign(town: Town, root: ET.Element) -> None:
    """Fills in each stop line's `group` and `phase`.

    A junction's controllers take turns in the file's order. Lights without a controller follow them, and those that
    face along one road share a phase.
    """
    stops = town.stop_lines
    controller_of = _controllers(root)
    listed = [
        (junction.get("id"), each.get("id")) for junction in root.findall("junction") for each in _in_order(junction)
    ]
    junction_of = {controller: junction for junction, controller in listed}
    order = {controller: rank for rank, (_, controller) in enumerate(listed)}

    groups: dict[object, list[np.void]] = collections.defaultdict(list)
    lights = stops[stops["kind"] == Signal.LIGHT]
    for line in lights[np.unique(lights["signal"], return_index=True)[1]]:
        controller = controller_of.get(line["signal"])
        junction = junction_of.get(controller) or _junction_ahead(town, line)
        alone = ("controller", controller) if controller else ("road", town.lanes["road"][line["lane"]])
        groups[junction or alone].append(line)

    for group, lines in enumerate(groups.values()):
        controllers = {controller_of[line["signal"]] for line in lines if line["signal"] in controller_of}
        turns = sorted(controllers, key=lambda name: (order.get(name, len(order)), name))
        axes = list[float]()
        for line in lines:
            if line["signal"] in controller_of:
                phase = turns.index(controller_of[line["signal"]])
            else:
                along = [abs(math.remainder(line["yaw"] - axis, math.pi)) < PARALLEL for axis in axes]
                axes += [] if any(along) else [line["yaw"]]
                phase = len(turns) + [*along, True].index(True)
            own = (stops["signal"] == line["signal"]) & (stops["kind"] == Signal.LIGHT)
            stops["group"][own] = group
            stops["phase"][own] = phase


def _controllers(root: ET.Element) -> dict[bytes, str]:
    """Each signal's controller. Some files name a signal in two; the one that names it more often is meant."""
    mentions = collections.Counter(
        (control.get("signalId", "").encode(), controller.get("id", ""))
        for controller in root.findall("controller")
        for control in controller.findall("control")
    )
    return {signal: controller for (signal, controller), _ in reversed(mentions.most_common())}


def _in_order(junction: ET.Element) -> list[ET.Element]:
    def sequence(controller: ET.Element) -> int:
        return int(text) if (text := controller.get("sequence", "")).isdecimal() else 0

    return sorted(junction.findall("controller"), key=sequence)


def _junction_ahead(town: Town, line: np.void) -> str | None:
    lane = int(line["lane"])
    distance = -float(line["s"])
    while town.lanes["junction"][lane] < 0:
        distance += max(town.lanes["length"][lane], 0.1)
        if distance > NEAR or not town.successors[lane]:
            return None
        lane = town.successors[lane][0]
    return str(town.lanes["junction"][lane])
