"""A simulator wrapper for several learning cars (agents) in each world."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from carla_rl.sim import contact
from carla_rl.sim.scene import HIT_AS, BodyKind, EpisodeWeather, Scene, ScriptedBodies, Simulator


class MultiEgoSimulator:
    """Reports each of the `num_agents` cars of a wrapped world as the ego of a world of its own.

    The agents of one wrapped world take adjacent rows. Those rows are placed together, and the first always has a car.
    """

    def __init__(self, wrapped: Simulator, num_agents: int) -> None:
        self._wrapped = wrapped
        self._num_agents = num_agents
        self.name = wrapped.name
        self.town = wrapped.town
        num_worlds, num_slots = wrapped.scene.bodies.shape
        self.scene = Scene.empty(wrapped.town, num_worlds * num_agents, num_slots)
        # (agents, slots): the wrapped slot behind each slot of an agent's own scene. Its own car comes first.
        self._wrapped_slots = np.tile(np.arange(num_slots), (num_agents, 1))
        for agent in range(num_agents):
            self._wrapped_slots[agent, :num_agents] = np.roll(np.arange(num_agents), -agent)

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        num_agents = self._num_agents
        wrapped_worlds = worlds[::num_agents] // num_agents
        starts = starts.reshape(-1, num_agents)
        first_placed = self._wrapped.place(wrapped_worlds, starts)
        self._update_scene()
        placed_kinds = self._wrapped.scene.bodies["kind"][wrapped_worlds, :num_agents]
        all_placed = (placed_kinds == starts["kind"]).all(1)
        return np.repeat(first_placed & all_placed, num_agents)

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        self._wrapped.step(controls.reshape(-1, self._num_agents, 3))
        self._update_scene()

    def _update_scene(self) -> None:
        """Copies the wrapped scene into each agent's row, and finds each agent's collision."""
        scene = self.scene
        wrapped_scene = self._wrapped.scene
        scene.bodies[:] = wrapped_scene.bodies[:, self._wrapped_slots].reshape(scene.bodies.shape)

        # On the built-in simulator, the boxes of cars that collide overlap.
        hit_slots = contact.first_overlap(scene.bodies, 0)
        kinds = scene.bodies["kind"]
        has_collided = (hit_slots >= 0) & (kinds[:, 0] != BodyKind.NONE)
        hit_kinds = kinds[np.arange(len(hit_slots)), hit_slots]
        scene.collided[:] = np.where(has_collided, HIT_AS[hit_kinds], 0)

        # A server's physics keeps them apart, and its collision sensors report the contact.
        sensed = wrapped_scene.ego_collisions
        if sensed is not None:
            np.copyto(scene.collided, sensed, where=sensed != BodyKind.NONE)

    def replace(self, world: int, slot: int, start: np.void) -> None:
        wrapped_world, agent = divmod(world, self._num_agents)
        self._wrapped.replace(wrapped_world, self._wrapped_slots[agent, slot], start)

    def set_scripted(self, scripted: ScriptedBodies) -> None:
        """The agents of a wrapped world share the bodies in the first of their rows."""
        self._wrapped.set_scripted(ScriptedBodies(*(array[:: self._num_agents] for array in scripted)))

    def set_vehicle_parameters(self, worlds: np.ndarray, parameters: np.ndarray) -> None:
        """Does nothing: every agent drives the default Lincoln."""

    def set_weather(self, weather: EpisodeWeather) -> None:
        self._wrapped.set_weather(weather)

    def set_weather_parameters(self, values: Mapping[str, float]) -> None:
        """Does nothing: only a route file gives these, and its routes have one ego."""

    def state(self) -> list[np.ndarray] | None:
        wrapped_state = self._wrapped.state()
        if wrapped_state is None:
            return None
        return [*wrapped_state, self._wrapped.scene.bodies, self._wrapped.scene.collided]

    def close(self) -> None:
        self._wrapped.close()
