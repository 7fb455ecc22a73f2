"""Sets a server's traffic lights. Their own cycle is frozen, since it cannot be seeded, and ours takes its place."""

from __future__ import annotations

import carla
import numpy as np

from carla_rl.sim.carla.connection import Connection
from carla_rl.sim.carla.scene_reader import NO_LIGHT


class LightController:
    """Freezes the lights, and sets each to the state of its first stop line. A line that has no light is skipped."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        lights = connection.reader.lights
        connection.frozen_lights = lights.actors
        connection.world.freeze_all_traffic_lights(True)
        self._light_indices, self._first_lines = np.unique(lights.light_of_line, return_index=True)

    def set_states(self, stop_line_states: np.ndarray, force: bool = False) -> None:
        """Takes a Light for each stop line, and sends those that differ from the last tick's.

        These calls have no batch form; one that is lost is thus sent again at the next step. `force` sends them all,
        for when the states may have changed since the last tick.
        """
        lights = self._connection.reader.lights
        current_states = lights.states()
        target_states = stop_line_states[self._first_lines].tolist()
        for index, state in zip(self._light_indices.tolist(), target_states, strict=True):
            if index != NO_LIGHT and (force or current_states[index] != state):
                lights.actors[index].set_state(carla.TrafficLightState.values[state])
