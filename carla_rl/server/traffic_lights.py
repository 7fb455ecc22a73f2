"""The traffic lights of a lite server: an actor for each of the town's, cycling until a client freezes them."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator

import numpy as np

from carla_rl.jit import inner
from carla_rl.roads.town import Signal, Town
from carla_rl.server import wire
from carla_rl.server.actor import Actor
from carla_rl.sim.scene import Kind, Light
from carla_rl.sim.traffic.lights import ALL_RED_SECONDS, YELLOW_SECONDS

SECONDS = (10.0, YELLOW_SECONDS, ALL_RED_SECONDS)  # of each Stage
TRIGGER = (2.0, 9.0)  # a car is at a light when its centre is between these distances before the stop line


class Stage(enum.IntEnum):
    GREEN = 0
    YELLOW = 1
    RED = 2


class Lights:
    """The phases of a group take turns to go through the stages. A state that is set lasts until the next stage."""

    def __init__(self, town: Town, ids: Iterator[int]) -> None:
        self._lit = town.stop_lines["kind"] == Signal.LIGHT
        self._lines = town.stop_lines[self._lit]
        self._frozen = False
        signals, first, self._light_of_line = np.unique(self._lines["signal"], return_index=True, return_inverse=True)
        lines = self._lines[first]
        self._group = lines["group"]
        self._phase = lines["phase"]
        self._turns, self._elapsed, self._lasts = np.zeros((3, self._group.max(initial=-1) + 1))  # of each group
        self.actors = {}
        for line in lines:
            pose = [[float(line[axis]) for axis in "xyz"], [0.0, math.remainder(math.degrees(line["yaw"]), 360), 0.0]]
            box = [[-sum(TRIGGER) / 2, 0.0, 1.0], [(TRIGGER[1] - TRIGGER[0]) / 2, float(line["width"]) / 2, 1.0]]
            actor = Actor(next(ids), [0, "traffic.traffic_light", []], pose=pose, trigger=box)
            self.actors[actor.id] = actor
        self._numbers = {actor: number for number, actor in enumerate(self.actors)}
        self.records = records = np.zeros(len(signals), wire.ACTOR)
        records["id"] = list(self.actors)
        records["active"] = 1
        records["signal"] = signals
        records["times"][:, :3] = SECONDS
        records["pole"] = self._phase
        records["motion"][:, :6] = np.reshape([actor.pose for actor in self.actors.values()], (-1, 6))
        self.reset()

    def number(self, actor: int) -> int:
        if actor not in self._numbers:
            raise wire.Refusal(f"Actor is not a traffic light. Actor Id: {actor}")
        return self._numbers[actor]

    def group_of(self, actor: int) -> list[int]:
        return self.records["id"][self._group == self._group[self.number(actor)]].tolist()

    def reset(self, actor: int | None = None) -> None:
        """Starts the cycle again: of this light's group, or of all."""
        for group in np.unique(self._group) if actor is None else [self._group[self.number(actor)]]:
            self._enter(group, 0)

    def freeze(self, frozen: bool) -> None:
        self._frozen = self.records["frozen"] = frozen

    def set_state(self, actor: int, state: int) -> None:
        if not 0 <= state <= Light.OFF + 1:
            raise wire.Refusal(f"{state} is not the state of a traffic light")
        self.records["state"][self.number(actor)] = state

    def set_time(self, actor: int, stage: Stage, seconds: float) -> None:
        """For all the lights of its phase."""
        group = self._group[self.number(actor)]
        phase = self._phase[self.number(actor)]
        self.records["times"][(self._group == group) & (self._phase == phase), stage] = seconds
        self._active(group)

    def _active(self, group: int) -> tuple[np.ndarray, int]:
        """The lights whose turn it is, and their Stage, whose length it notes."""
        members = self._group == group
        (turn, stage) = divmod(int(self._turns[group]), len(Stage))
        active = members & (self._phase == turn % max(self._phase[members].max() + 1, 2))
        self._lasts[group] = self.records["times"][active, stage][0] if active.any() else SECONDS[stage]
        return active, stage

    def _enter(self, group: int, turn: int) -> None:
        self._turns[group] = turn
        self._elapsed[group] = 0.0
        active, stage = self._active(group)
        self.records["state"][self._group == group] = Light.RED
        self.records["state"][active] = (Light.GREEN, Light.YELLOW, Light.RED)[stage]

    def tick(self, seconds: float) -> None:
        if self.actors and not self._frozen:
            self._elapsed += seconds
            for group in (self._elapsed >= self._lasts - 1e-6).nonzero()[0].tolist():
                if group in self._group:
                    self._enter(group, self._turns[group] + 1)
            self.records["times"][:, 3] = self._elapsed[self._group]

    def by_stop_line(self) -> np.ndarray:
        states = np.full(len(self._lit), Light.OFF, np.int8)
        states[self._lit] = np.minimum(self.records["state"][self._light_of_line], Light.OFF)
        return states

    def mark_cars(self, records: np.ndarray, bodies: np.ndarray) -> None:
        """Tells each car which light it is at."""
        lines = np.empty(len(bodies), int)
        if _lines_ahead(bodies, self._lines, int(Kind.VEHICLE), lines):
            at = lines >= 0
            lights = self.records[self._light_of_line[lines[at]]]
            records["at_light"][at] = True
            records["light"][at] = lights["id"]
            records["light_state"][at] = lights["state"]


@inner
def _lines_ahead(bodies: np.ndarray, lines: np.ndarray, vehicle: int, found: np.ndarray) -> bool:
    """Fills `found` with the line that each car is about to reach, or -1. Returns whether there is any."""
    any_found = False
    for slot, car in enumerate(bodies):
        found[slot] = -1
        for number in range(len(lines) if car.kind == vehicle else 0):
            line = lines[number]
            dx = line.x - car.x
            dy = line.y - car.y
            if abs(dx) + abs(dy) < 2 * TRIGGER[1] and math.cos(car.yaw - line.yaw) > 0.7:
                cos = math.cos(line.yaw)
                sin = math.sin(line.yaw)
                if TRIGGER[0] < dx * cos + dy * sin < TRIGGER[1] and abs(dy * cos - dx * sin) < line.width / 2:
                    found[slot] = number
                    any_found = True
    return any_found
