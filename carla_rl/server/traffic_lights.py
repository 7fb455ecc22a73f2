"""The traffic lights of a lite server: an actor for each of the town's, cycling until a client freezes them."""

from __future__ import annotations

import enum
from collections.abc import Iterator

import numpy as np

from carla_rl.roads.town import Signal, Town
from carla_rl.server import triggers, wire
from carla_rl.sim.scene import Light
from carla_rl.sim.traffic.lights import ALL_RED_SECONDS, YELLOW_SECONDS

GREEN_SECONDS = 10.0
TRIGGER_NEAR = 2.0  # m; a car is at a light when its centre is between these two distances before the stop line
TRIGGER_FAR = 9.0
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
        self._frozen = False
        lines = town.stop_lines[self._has_light]
        boxes = triggers.boxes_before(town, lines, TRIGGER_NEAR, TRIGGER_FAR - TRIGGER_NEAR, lines["width"])
        self._triggers = triggers.Triggers(boxes, by_centre=True)

        # For each light. One may govern several stop lines, or have none of its own.
        lights = np.sort(town.signals[town.signals["kind"] == Signal.LIGHT], order="id")
        self._light_of_line = np.searchsorted(lights["id"], lines["signal"])
        group_numbers, self._group = np.unique(lights["group"], return_inverse=True)
        self._phase = lights["phase"]
        actors = []
        for light in lights:
            in_phase = (lines["group"] == light["group"]) & (lines["phase"] == light["phase"])
            governed = triggers.governed_boxes(light, boxes[in_phase], lines["signal"][in_phase])
            actors.append(triggers.signal_actor(next(actor_ids), "traffic.traffic_light", light, governed))
        self.actors = {actor.id: actor for actor in actors}
        self._indices = {actor.id: index for index, actor in enumerate(actors)}

        # For each group.
        num_groups = len(group_numbers)
        self._members = [np.flatnonzero(self._group == group) for group in range(num_groups)]
        self._phases = [self._lights_by_phase(members) for members in self._members]
        self._interval_count = np.zeros(num_groups, int)  # since its cycle was reset
        self._elapsed = np.zeros(num_groups)  # seconds of its current interval
        self._duration = np.zeros(num_groups)

        self.snapshots = triggers.signal_snapshots(actors, lights)
        self.snapshots["times"][:, :_ELAPSED_COLUMN] = _DEFAULT_DURATIONS
        self.snapshots["pole_index"] = self._phase
        self.reset()

    def _lights_by_phase(self, members: np.ndarray) -> list[np.ndarray]:
        num_phases = max(self._phase[members].max() + 1, 2)  # a lone phase alternates with an empty one
        return [members[self._phase[members] == phase] for phase in range(num_phases)]

    def index_of(self, actor_id: int) -> int:
        """Raises RpcError unless the actor is a traffic light."""
        if actor_id not in self._indices:
            raise wire.RpcError(f"Actor is not a traffic light. Actor Id: {actor_id}")
        return self._indices[actor_id]

    def group_members(self, actor_id: int) -> list[int]:
        """The actor ids of the lights in this light's group."""
        group = self._group[self.index_of(actor_id)]
        return self.snapshots["id"][self._members[group]].tolist()

    def reset(self) -> None:
        """Restarts the cycle of every group."""
        for group in range(len(self._members)):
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
        self.snapshots["times"][self._phases[group][self._phase[index]], interval] = seconds
        self._update_duration(group)

    def _current(self, group: int) -> tuple[np.ndarray, int]:
        """The indices of the lights in the group's current phase, and their SignalInterval."""
        phases = self._phases[group]
        phase_count, interval = divmod(int(self._interval_count[group]), len(SignalInterval))
        return phases[phase_count % len(phases)], interval

    def _update_duration(self, group: int) -> None:
        active, interval = self._current(group)
        if len(active):
            self._duration[group] = self.snapshots["times"][active[0], interval]
        else:
            self._duration[group] = _DEFAULT_DURATIONS[interval]

    def _start_interval(self, group: int, interval_count: int) -> None:
        self._interval_count[group] = interval_count
        self._elapsed[group] = 0.0
        self._update_duration(group)
        active, interval = self._current(group)
        self.snapshots["state"][self._members[group]] = Light.RED
        self.snapshots["state"][active] = _STATES[interval]

    def tick(self, dt: float) -> None:
        if self._frozen or not self.actors:
            return
        self._elapsed += dt
        (finished_groups,) = (self._elapsed >= self._duration - 1e-6).nonzero()
        for group in finished_groups.tolist():
            self._start_interval(group, self._interval_count[group] + 1)
        self.snapshots["times"][:, _ELAPSED_COLUMN] = self._elapsed[self._group]

    def states_by_stop_line(self) -> np.ndarray:
        """A Light for each of the town's stop lines; OFF for those without a light."""
        states = np.full(len(self._has_light), Light.OFF, np.int8)
        states[self._has_light] = np.minimum(self.snapshots["state"][self._light_of_line], Light.OFF)
        return states

    def annotate_vehicles(self, snapshots: np.ndarray, boxes: np.ndarray) -> None:
        """Writes into each vehicle's snapshot the light that it is at. Both arrays are by slot."""
        lines = self._triggers.lines_of(boxes)
        if lines is not None:
            at_light = lines != triggers.NO_LINE
            lights = self.snapshots[self._light_of_line[lines[at_light]]]
            snapshots["at_traffic_light"][at_light] = True
            snapshots["traffic_light_id"][at_light] = lights["id"]
            snapshots["traffic_light_state"][at_light] = lights["state"]
