"""A server's traffic lights. Their own cycle is frozen, since it cannot be seeded, and ours takes its place."""

from __future__ import annotations

import carla
import numpy as np

from carla_rl.roads.town import Signal, Town
from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.scene import Light


class Lights:
    """A stop line whose light the server lacks stays off."""

    def __init__(self, connection: Connection, town: Town) -> None:
        self._connection = connection
        stops = town.stop_lines
        connection.lights = list(connection.world.get_actors().filter("traffic.traffic_light*"))
        connection.world.freeze_all_traffic_lights(True)
        numbers = {light.get_opendrive_id().encode(): number for number, light in enumerate(connection.lights)}
        self._light_of_line = np.array(
            [numbers.get(line["signal"], -1) if line["kind"] == Signal.LIGHT else -1 for line in stops], int
        )
        self._used, self._first_lines = np.unique(self._light_of_line, return_index=True)

    def _states(self) -> np.ndarray:
        """Of every light in the last tick, and then OFF. CARLA's `unknown` counts as off."""
        return np.array([*(min(int(light.state), Light.OFF) for light in self._connection.lights), Light.OFF], np.int8)

    def show(self, wanted: np.ndarray, afresh: bool = False) -> None:
        """Takes a Light for each stop line. These calls have no batch form; one that is lost is made again.
        `afresh` is for when the states may have changed since the last tick."""
        states = self._states()
        for number, state in zip(self._used.tolist(), wanted[self._first_lines].tolist(), strict=True):
            if number >= 0 and (afresh or states[number] != state):
                self._connection.lights[number].set_state(carla.TrafficLightState.values[state])

    def read(self) -> np.ndarray:
        return self._states()[self._light_of_line]
