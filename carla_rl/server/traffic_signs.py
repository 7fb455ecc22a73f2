"""The stop, yield and speed signs of a lite server, painted stops included, and what they tell vehicles."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from carla_rl.roads.town import Signal, Town
from carla_rl.server import triggers
from carla_rl.server.actor import CarlaActor
from carla_rl.server.physics.bodies import Bodies
from carla_rl.sim.scene import Light

KMH_PER_METRE_A_SECOND = 3.6
NAMED_LIMITS = (30, 40, 50, 60, 90, 100, 120, 130)  # km/h; CARLA's CarlaEpisode.cpp has a type id for only these

# These are from CARLA's sign components. A sign acts in a square that ends at its line.
SIDE_IN_LANE_WIDTHS = {Signal.STOP_SIGN: 0.9, Signal.YIELD_SIGN: 0.9, Signal.SPEED_SIGN: 0.7}
STOP_SECONDS = 2.0


class TrafficSigns:
    """An actor for each sign. They never change, so their snapshots are packed once."""

    def __init__(self, town: Town, actor_ids: Iterator[int]) -> None:
        self.actors: dict[int, CarlaActor] = {}
        self.packed_snapshots = b""
        self._triggers: dict[Signal, triggers.Triggers] = {}
        for kind, side in SIDE_IN_LANE_WIDTHS.items():
            lines = _lines_of(town, kind)
            boxes = triggers.boxes_before(town, lines, 0.0, side * lines["width"], side * lines["width"])
            self._triggers[kind] = triggers.Triggers(boxes)
            signs = town.signals[town.signals["kind"] == kind]
            actors = []
            for sign in signs:
                governed = triggers.governed_boxes(sign, boxes, lines["signal"])
                actors.append(triggers.signal_actor(next(actor_ids), _type_id(sign), sign, governed))
            self.actors |= {actor.id: actor for actor in actors}
            self.packed_snapshots += triggers.signal_snapshots(actors, signs).tobytes()
        self._limits_kmh = _lines_of(town, Signal.SPEED_SIGN)["limit"] * KMH_PER_METRE_A_SECOND

    def update_speed_limits(self, bodies: Bodies) -> None:
        """A vehicle keeps the limit of the last sign that it touched, also through a teleport."""
        lines = self._triggers[Signal.SPEED_SIGN].lines_of(bodies.boxes)
        if lines is not None:
            at_sign = lines != triggers.NO_LINE
            bodies.states["speed_limit"][at_sign] = self._limits_kmh[lines[at_sign]]

    def annotate_vehicles(self, snapshots: np.ndarray, bodies: Bodies, dt: float) -> None:
        """A vehicle that arrives at a stop sign reports red for a time, though it is at no light.

        That is how the Traffic Manager learns of the sign. `snapshots` is by slot.
        """
        seconds = bodies.states["seconds_at_stop"]
        lines = self._triggers[Signal.STOP_SIGN].lines_of(bodies.boxes)
        if lines is None:
            seconds[:] = 0.0
            return
        at_sign = lines != triggers.NO_LINE
        snapshots["traffic_light_state"][at_sign & (seconds < STOP_SECONDS)] = Light.RED
        seconds[:] = np.where(at_sign, seconds + dt, 0.0)


def _lines_of(town: Town, kind: Signal) -> np.ndarray:
    lines = town.stop_lines if kind == Signal.STOP_SIGN else town.sign_lines
    return lines[lines["kind"] == kind]


def _type_id(sign: np.void) -> str:
    if sign["kind"] == Signal.STOP_SIGN:
        return "traffic.stop"
    if sign["kind"] == Signal.YIELD_SIGN:
        return "traffic.yield"
    limit = round(float(sign["limit"]) * KMH_PER_METRE_A_SECOND)
    return f"traffic.speed_limit.{limit}" if limit in NAMED_LIMITS else "traffic.unknown"
