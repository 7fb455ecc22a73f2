"""Several learning cars in each world of another simulator."""

from __future__ import annotations

import numpy as np

from carla_rl.sim import contact
from carla_rl.sim.scene import EpisodeWeather, Kind, Scene, Simulator


class MultiEgoSimulator:
    """Reports each of the `num_agents` cars of a world as the ego of a world of its own, in adjacent rows. Those rows are
    placed together, and the first always has a car."""

    def __init__(self, inner: Simulator, num_agents: int) -> None:
        self._inner = inner
        self._seats = num_agents
        self.name = inner.name
        self.town = inner.town
        worlds, slots = inner.scene.bodies.shape
        self.scene = Scene.empty(inner.town, worlds * num_agents, slots)
        self._views = np.array(
            [[*np.roll(range(num_agents), -seat), *range(num_agents, slots)] for seat in range(num_agents)]
        )

    def place(self, worlds: np.ndarray, starts: np.ndarray, lights: np.ndarray | None = None) -> np.ndarray:
        shared = worlds[:: self._seats] // self._seats
        starts = starts.reshape(-1, self._seats)
        placed = self._inner.place(shared, starts)
        self._report()
        complete = (self._inner.scene.bodies["kind"][shared, : self._seats] == starts["kind"]).all(1)
        return np.repeat(placed & complete, self._seats)

    def step(self, controls: np.ndarray, lights: np.ndarray | None = None) -> None:
        self._inner.step(controls.reshape(-1, self._seats, 3))
        self._report()

    def _report(self) -> None:
        """On the built-in simulator boxes overlap. A server's physics keeps them apart, and its sensors tell."""
        bodies = self._inner.scene.bodies
        self.scene.bodies[:] = bodies[:, self._views].reshape(self.scene.bodies.shape)
        hit = contact.first_overlap(self.scene.bodies, 0)
        kinds = self.scene.bodies["kind"]
        self.scene.collided[:] = np.where((hit >= 0) & (kinds[:, 0] != Kind.NONE), kinds[np.arange(len(hit)), hit], 0)
        if (ego_collisions := self._inner.scene.ego_collisions) is not None:
            np.copyto(self.scene.collided, ego_collisions, where=ego_collisions != Kind.NONE)

    def replace(self, world: int, slot: int, start: np.void) -> None:
        self._inner.replace(world // self._seats, self._views[world % self._seats, slot], start)

    def set_cars(self, worlds: np.ndarray, traits: np.ndarray) -> None:
        """They are all the plain Lincoln."""

    def set_weather(self, sky: EpisodeWeather) -> None:
        self._inner.set_weather(sky)

    def state(self) -> list[np.ndarray] | None:
        state = self._inner.state()
        scene = self._inner.scene
        return state and [*state, scene.bodies, scene.collided]

    def close(self) -> None:
        self._inner.close()
