"""Which traffic lights are green together."""

from __future__ import annotations

import collections
import math
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.town import Signal, Town

JUNCTION_DISTANCE = 40.0  # a light belongs to a junction that begins within this many metres
MAX_PARALLEL_ANGLE = math.radians(30)


def assign(town: Town, root: ET.Element) -> None:
    """Fills in each stop line's `group` and `phase`.

    A junction's controllers take turns in the file's order. Lights without a controller follow them, and those that
    face along one road share a phase.
    """
    controller_of = _controller_of_signals(root)
    junction_of: dict[str | None, str | None] = {}
    file_order: dict[str | None, int] = {}
    for rank, (junction, controller) in enumerate(_junction_controllers(root)):
        junction_of[controller] = junction
        file_order[controller] = rank

    stop_lines = town.stop_lines
    is_light = stop_lines["kind"] == Signal.LIGHT
    for group, lights in enumerate(_group_lights(town, controller_of, junction_of)):
        controllers = {controller_of[light["signal"]] for light in lights if light["signal"] in controller_of}
        sequence = sorted(controllers, key=lambda name: (file_order.get(name, len(file_order)), name))
        axes: list[float] = []
        for light in lights:
            if light["signal"] in controller_of:
                phase = sequence.index(controller_of[light["signal"]])
            else:
                phase = len(sequence) + _find_or_add_axis(axes, light["yaw"])
            its_lines = is_light & (stop_lines["signal"] == light["signal"])
            stop_lines["group"][its_lines] = group
            stop_lines["phase"][its_lines] = phase


def _group_lights(
    town: Town, controller_of: dict[bytes, str], junction_of: dict[str | None, str | None]
) -> list[list[np.void]]:
    """One stop line for each light, grouped by junction, or else by controller, or else by road."""
    lines = town.stop_lines[town.stop_lines["kind"] == Signal.LIGHT]
    _, first_of_signal = np.unique(lines["signal"], return_index=True)
    groups: dict[tuple[str, object], list[np.void]] = collections.defaultdict(list)
    for line in lines[first_of_signal]:
        controller = controller_of.get(line["signal"])
        junction = junction_of.get(controller) or _junction_ahead(town, line)
        if junction:
            groups["junction", junction].append(line)
        elif controller:
            groups["controller", controller].append(line)
        else:
            groups["road", town.lanes["road"][line["lane"]]].append(line)
    return list(groups.values())


def _find_or_add_axis(axes: list[float], yaw: float) -> int:
    """The index of the first axis that is parallel to `yaw`, either way. If none is, `yaw` becomes a new one."""
    for index, axis in enumerate(axes):
        if abs(math.remainder(yaw - axis, math.pi)) < MAX_PARALLEL_ANGLE:
            return index
    axes.append(yaw)
    return len(axes) - 1


def _controller_of_signals(root: ET.Element) -> dict[bytes, str]:
    """Each signal's controller. Some files name a signal in two; the one that names it more often is meant."""
    mentions: collections.Counter[tuple[bytes, str]] = collections.Counter()
    for element in root.findall("controller"):
        for control in element.findall("control"):
            mentions[control.get("signalId", "").encode(), element.get("id", "")] += 1
    controller_of: dict[bytes, str] = {}
    for (signal, controller), _ in mentions.most_common():
        controller_of.setdefault(signal, controller)
    return controller_of


def _junction_controllers(root: ET.Element) -> list[tuple[str | None, str | None]]:
    """The ids of each junction and each of its controllers, in the order of their `sequence`."""

    def sequence(controller: ET.Element) -> int:
        text = controller.get("sequence", "")
        return int(text) if text.isdecimal() else 0

    pairs = []
    for junction in root.findall("junction"):
        for controller in sorted(junction.findall("controller"), key=sequence):
            pairs.append((junction.get("id"), controller.get("id")))
    return pairs


def _junction_ahead(town: Town, stop_line: np.void) -> str | None:
    """The id of the junction that begins soon after a stop line, if one does."""
    lane = int(stop_line["lane"])
    distance = -float(stop_line["s"])
    while town.lanes["junction"][lane] < 0:
        distance += max(town.lanes["length"][lane], 0.1)
        if distance > JUNCTION_DISTANCE or not town.successors[lane]:
            return None
        lane = town.successors[lane][0]
    return str(town.lanes["junction"][lane])
