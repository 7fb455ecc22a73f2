"""Which traffic lights are green together."""

from __future__ import annotations

import collections
import itertools
import math
import xml.etree.ElementTree as ET

import numpy as np

from carla_rl.roads.map_warnings import MapWarnings
from carla_rl.roads.town import Signal, Town

JUNCTION_DISTANCE = 40.0  # a light belongs to a junction that begins within this many metres
MAX_PARALLEL_ANGLE = math.radians(30)
MAX_CONTROLLER_ANGLE = math.radians(45)  # approaches that differ by more cross, even if one controller has both


def assign(town: Town, root: ET.Element, stand_ins: dict[bytes, bytes], warnings: MapWarnings) -> None:
    """Fills in the `group` and `phase` of each light and each of its stop lines.

    A junction's controllers take turns in the file's order. Lights without a controller follow them, and those that
    face along one road share a phase. A light without a line changes with the one that `stand_ins` gives for it.
    """
    controller_of = _controller_of_signals(root)
    junction_of: dict[str | None, str | None] = {}
    file_order: dict[str | None, int] = {}
    for rank, (junction, controller) in enumerate(_junction_controllers(root)):
        junction_of[controller] = junction
        file_order[controller] = rank

    timing: dict[bytes, tuple[int, int]] = {}
    groups = _group_lights(town, controller_of, junction_of)
    for group, lights in enumerate(groups):
        by_controller: dict[str | None, list[np.void]] = collections.defaultdict(list)
        for light in lights:
            by_controller[controller_of.get(light["signal"])].append(light)
        first_phase = 0
        sequence = sorted(by_controller, key=lambda name: (name is None, file_order.get(name, len(file_order)), name))
        for controller in sequence:
            axes: list[float] = []
            max_angle = MAX_PARALLEL_ANGLE if controller is None else MAX_CONTROLLER_ANGLE
            for light in by_controller[controller]:
                timing[light["signal"]] = (group, first_phase + _find_or_add_axis(axes, light["yaw"], max_angle))
            first_phase += len(axes)
            if controller is not None and len(axes) > 1:
                warnings.add(
                    "Gave separate phases to crossing streets that share a controller", f"controller {controller}"
                )

    spare_groups = itertools.count(len(groups))
    for light in town.signals[town.signals["kind"] == Signal.LIGHT]["id"].tolist():
        if light not in timing:
            timing[light] = timing.get(stand_ins.get(light, light)) or (next(spare_groups), 0)
    for records, key in ((town.signals, "id"), (town.stop_lines, "signal")):
        for record in records:
            record["group"], record["phase"] = timing.get(record[key], (-1, -1))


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


def _find_or_add_axis(axes: list[float], yaw: float, max_angle: float) -> int:
    """The index of the first axis that is parallel to `yaw`, either way. If none is, `yaw` becomes a new one."""
    for index, axis in enumerate(axes):
        if abs(math.remainder(yaw - axis, math.pi)) < max_angle:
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
