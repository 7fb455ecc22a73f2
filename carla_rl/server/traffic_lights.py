"""The traffic lights of a lite server: an actor for each of the town's, cycling until a client freezes them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

import numpy as np

from carla_rl.jit import inner
from carla_rl.roads.town import Signal, Town
from carla_rl.server import wire
from carla_rl.server.actor import CarlaActor
from carla_rl.sim.scene import BodyKind, Light
from carla_rl.sim.traffic.lights import ALL_RED_SECONDS, YELLOW_SECONDS

GREEN_SECONDS = 10.0
TRIGGER_NEAR = 2.0  # m; a car is at a light when its centre is between these two distances before the stop line
TRIGGER_FAR = 9.0
MIN_HEADING_COSINE = 0.7  # and it heads within about 45 degrees of the lane
UNKNOWN_STATE = Light.OFF + 1  # the last value of `carla.TrafficLightState`


class SignalInterval(enum.IntEnum):
    """The parts of a signal phase, in order. Each is also a column of a snapshot's `times`."""

    GREEN = 0
    YELLOW = 1
    RED = 2


_DEFAULT_DURATIONS = (GREEN_SECONDS, YELLOW_SECONDS, ALL_RED_SECONDS)  # by SignalInterval
_STATES = (Light.GREEN, Light.YELLOW, Light.RED)  # by SignalInterval
_ELAPSED_COLUMN = 3  # of `times`


class TrafficLights:
    """In each group, one phase after another runs through its intervals while the others show red.

    A state that a client sets lasts until the group's next interval.
    """

    def __init__(self, town: Town, actor_ids: Iterator[int]) -> None:
        self._has_light = town.stop_lines["kind"] == Signal.LIGHT
        self._lines = town.stop_lines[self._has_light]
        self._frozen = False

        # For each light. One may govern several stop lines, and it stands at the first.
        signal_ids, first, self._light_of_line = np.unique(
            self._lines["signal"], return_index=True, return_inverse=True
        )
        first_lines = self._lines[first]
        self._group = first_lines["group"]
        self._phase = first_lines["phase"]
        actors = [_light_actor(next(actor_ids), line) for line in first_lines]
        self.actors = {actor.id: actor for actor in actors}
        self._indices = {actor.id: index for index, actor in enumerate(actors)}

        # For each group.
        num_groups = self._group.max(initial=-1) + 1
        self._interval_count = np.zeros(num_groups, int)  # since its cycle was reset
        self._elapsed = np.zeros(num_groups)  # seconds of its current interval
        self._duration = np.zeros(num_groups)

        self.snapshots = np.zeros(len(actors), wire.ACTOR_SNAPSHOT)
        self.snapshots["id"] = list(self.actors)
        self.snapshots["active"] = 1
        self.snapshots["signal_id"] = signal_ids
        self.snapshots["times"][:, :_ELAPSED_COLUMN] = _DEFAULT_DURATIONS
        self.snapshots["pole_index"] = self._phase
        self.snapshots["kinematics"][:, :6] = np.reshape([actor.transform for actor in actors], (-1, 6))
        self.reset()

    def index_of(self, actor_id: int) -> int:
        """Raises RpcError unless the actor is a traffic light."""
        if actor_id not in self._indices:
            raise wire.RpcError(f"Actor is not a traffic light. Actor Id: {actor_id}")
        return self._indices[actor_id]

    def group_members(self, actor_id: int) -> list[int]:
        """The actor ids of the lights in this light's group."""
        group = self._group[self.index_of(actor_id)]
        return self.snapshots["id"][self._group == group].tolist()

    def reset(self) -> None:
        """Restarts the cycle of every group."""
        for group in np.unique(self._group):
            self._start_interval(group, 0)

    def reset_group(self, actor_id: int) -> None:
        """Restarts the cycle of this light's group."""
        self._start_interval(self._group[self.index_of(actor_id)], 0)

    def freeze(self, frozen: bool) -> None:
        self._frozen = frozen
        self.snapshots["frozen"] = frozen

    def set_state(self, actor_id: int, state: int) -> None:
        if not 0 <= state <= UNKNOWN_STATE:
            raise wire.RpcError(f"{state} is not the state of a traffic light")
        self.snapshots["state"][self.index_of(actor_id)] = state

    def set_duration(self, actor_id: int, interval: SignalInterval, seconds: float) -> None:
        """Applies to all the lights of this light's phase."""
        index = self.index_of(actor_id)
        group = self._group[index]
        in_phase = (self._group == group) & (self._phase == self._phase[index])
        self.snapshots["times"][in_phase, interval] = seconds
        self._update_duration(group)

    def _current(self, group: int) -> tuple[np.ndarray, int]:
        """A mask of the lights in the group's current phase, and their SignalInterval."""
        members = self._group == group
        phase_count, interval = divmod(int(self._interval_count[group]), len(SignalInterval))
        num_phases = max(self._phase[members].max() + 1, 2)  # a lone phase alternates with an empty one
        return members & (self._phase == phase_count % num_phases), interval

    def _update_duration(self, group: int) -> None:
        active, interval = self._current(group)
        if active.any():
            self._duration[group] = self.snapshots["times"][active, interval][0]
        else:
            self._duration[group] = _DEFAULT_DURATIONS[interval]

    def _start_interval(self, group: int, interval_count: int) -> None:
        self._interval_count[group] = interval_count
        self._elapsed[group] = 0.0
        self._update_duration(group)
        active, interval = self._current(group)
        self.snapshots["state"][self._group == group] = Light.RED
        self.snapshots["state"][active] = _STATES[interval]

    def tick(self, dt: float) -> None:
        if self._frozen or not self.actors:
            return
        self._elapsed += dt
        (finished_groups,) = (self._elapsed >= self._duration - 1e-6).nonzero()
        for group in finished_groups.tolist():
            if group in self._group:  # a group number may have no lights
                self._start_interval(group, self._interval_count[group] + 1)
        self.snapshots["times"][:, _ELAPSED_COLUMN] = self._elapsed[self._group]

    def states_by_stop_line(self) -> np.ndarray:
        """A Light for each of the town's stop lines; OFF for those without a light."""
        states = np.full(len(self._has_light), Light.OFF, np.int8)
        states[self._has_light] = np.minimum(self.snapshots["state"][self._light_of_line], Light.OFF)
        return states

    def annotate_vehicles(self, snapshots: np.ndarray, boxes: np.ndarray) -> None:
        """Writes into each vehicle's snapshot the light that it is at. Both arrays are by slot."""
        lines = np.empty(len(boxes), int)
        if _find_triggered_lines(boxes, self._lines, int(BodyKind.VEHICLE), lines):
            at_light = lines >= 0
            lights = self.snapshots[self._light_of_line[lines[at_light]]]
            snapshots["at_traffic_light"][at_light] = True
            snapshots["traffic_light_id"][at_light] = lights["id"]
            snapshots["traffic_light_state"][at_light] = lights["state"]


def _light_actor(actor_id: int, line: np.void) -> CarlaActor:
    """A light that stands on this stop line, with its trigger volume on the lane before it."""
    location = [float(line[axis]) for axis in "xyz"]
    rotation = [0.0, math.remainder(math.degrees(line["yaw"]), 360), 0.0]
    centre = [-(TRIGGER_NEAR + TRIGGER_FAR) / 2, 0.0, 1.0]
    extents = [(TRIGGER_FAR - TRIGGER_NEAR) / 2, float(line["width"]) / 2, 1.0]
    description = [0, "traffic.traffic_light", []]
    return CarlaActor(actor_id, description, transform=[location, rotation], trigger_volume=[centre, extents])


@inner
def _find_triggered_lines(boxes: np.ndarray, lines: np.ndarray, vehicle_kind: int, out: np.ndarray) -> bool:
    """Fills `out` with the line whose trigger volume each vehicle is in, or -1. Returns whether there is any."""
    any_found = False
    for slot, body in enumerate(boxes):
        out[slot] = -1
        if body.kind != vehicle_kind:
            continue
        for index in range(len(lines)):
            line = lines[index]
            dx = line.x - body.x
            dy = line.y - body.y
            is_near = abs(dx) + abs(dy) < 2 * TRIGGER_FAR
            if is_near and math.cos(body.yaw - line.yaw) > MIN_HEADING_COSINE:
                cos = math.cos(line.yaw)
                sin = math.sin(line.yaw)
                longitudinal = dx * cos + dy * sin
                lateral = dy * cos - dx * sin
                if TRIGGER_NEAR < longitudinal < TRIGGER_FAR and abs(lateral) < line.width / 2:
                    out[slot] = index
                    any_found = True
    return any_found
