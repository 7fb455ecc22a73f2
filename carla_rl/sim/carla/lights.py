"""Sets a server's traffic lights. Their own cycle is frozen, since it cannot be seeded, and ours takes its place."""

from __future__ import annotations

import carla
import numpy as np

from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.carla.reading.scene_reader import NO_LINE


class LightController:
    """Freezes the lights, and sets each to the state of its stop line, or of a line of its phase if it has none."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        lights = connection.reader.lights
        connection.frozen_lights = lights.actors
        connection.world.freeze_all_traffic_lights(True)
        self._light_indices = np.flatnonzero(lights.line_of_light != NO_LINE)
        self._lines = lights.line_of_light[self._light_indices]

    def set_states(self, stop_line_states: np.ndarray, force: bool = False) -> None:
        """Takes a Light for each stop line, and sends those that differ from the last tick's.

        These calls have no batch form; one that is lost is thus sent again at the next step. `force` sends them all,
        for when the states may have changed since the last tick.
        """
        lights = self._connection.reader.lights
        current_states = lights.states()
        target_states = stop_line_states[self._lines].tolist()
        for index, state in zip(self._light_indices.tolist(), target_states, strict=True):
            if force or current_states[index] != state:
                lights.actors[index].set_state(carla.TrafficLightState.values[state])
