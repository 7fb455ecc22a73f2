"""The traffic of a batch of worlds: where everybody starts, and what each does next."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.sim import vehicle
from carla_rl.sim.scene import BODY, POSE, START, STEP, Kind, Light, Scene, bodies_at
from carla_rl.sim.traffic import car_following, leader, paths, rules, sidewalks, spawning, walkers
from carla_rl.sim.traffic.cars import AHEAD, CAR, PATH_LINKS
from carla_rl.sim.traffic.lights import Cycle
from carla_rl.sim.traffic.network import AFTER, ENTRY, network_of
from carla_rl.sim.traffic.settings import TrafficConfig

# The ranges that characters are drawn from. `desired` is a share of the setting `speed`.
CHARACTERS = {
    "desired": (0.8, 1.15),
    "headway": (0.9, 1.6),
    "standoff": (1.5, 3.0),
    "acceleration": (1.5, 2.8),
    "braking": (2.8, 3.6),
}
EGO_CHARACTER = {"headway": 0.9, "standoff": 2.5, "acceleration": 3.0, "braking": 3.5}
WALKING = (1.0, 1.8)  # m/s
RESPONSE = 0.2  # seconds in which a car closes a speed error
RETURN_DISTANCE = 50.0  # a car that has left at a dead end comes back no closer to the ego


class TrafficModel:
    """Slot 0 is the ego, which is tracked like any car but not driven: its `limit` is what hazards allow it. Then come
    the leader if there is one, the other cars and the walkers.

    `itineraries` lists the links of every route, each followed by -1.
    """

    def __init__(
        self, settings: TrafficConfig, town: Town, worlds: int, ego_speed: float, itineraries: np.ndarray
    ) -> None:
        self.settings = settings
        self._ego_speed = ego_speed
        self._itineraries = itineraries
        self.actor_counts = settings.actor_counts
        self._network = network_of(town)
        self._nodes = sidewalks.pavements_of(town) if self.actor_counts.walkers else np.zeros(0, sidewalks.NODE)
        self._cycle = Cycle(town, worlds, settings.green_seconds)
        self._spots = np.flatnonzero(self._network.poses["spot"])
        self._wanderers = np.arange(1 + settings.leader, self.actor_counts.cars)
        self._everywhere = np.arange(worlds)

        fastest = max(ego_speed, settings.speed * CHARACTERS["desired"][1])
        horizon = fastest**2 / (2 * CHARACTERS["braking"][0]) + 2 * fastest + 30
        self.cars = np.zeros((worlds, self.actor_counts.cars), CAR)
        self._paths = np.zeros((*self.cars.shape, PATH_LINKS), np.int32)
        self._ahead = np.zeros((*self.cars.shape, math.ceil(horizon / paths.STRIDE)), AHEAD)
        self._walkers = np.zeros((worlds, self.actor_counts.walkers), walkers.WALKER)
        self._crossing = np.zeros((worlds, self.actor_counts.slots), bool)
        self._scripts = np.zeros((worlds, 2 * leader.ROUNDS), leader.ACT)
        self._clock = np.zeros(worlds)

    def state(self) -> list[np.ndarray]:
        """The live arrays that decide all that follows."""
        return [self.cars, self._paths, self._walkers, self._crossing, self._scripts, self._clock, self._cycle.offsets]

    def lights(self, later: float = 0.0) -> np.ndarray | None:
        """What the lights should show, `later` seconds from now."""
        return self._cycle.states(self._clock + later) if self.settings.signals else None

    def populate(
        self, worlds: np.ndarray, generators: Sequence[np.random.Generator], routed: np.ndarray, scripts: np.ndarray
    ) -> np.ndarray:
        """Draws new episodes, and returns every slot's START. `routed` has those of the ego and the leader, and
        `scripts` the place of each in the itineraries. Nobody starts faster than it could stop from."""
        starts = np.zeros((len(worlds), self.actor_counts.size), START)
        starts[:, : routed.shape[1]] = routed
        for row, world in enumerate(worlds.tolist()):
            self._draw_world(world, generators[world], starts[row], scripts[row])
        bodies = np.zeros((len(self.cars), self.actor_counts.size), BODY)
        count = self.actor_counts.cars
        bodies[worlds] = bodies_at(starts)
        bodies["vx"] = bodies["vy"] = 0
        lights = self.lights()
        unlit = np.full((len(bodies), len(self._network.signs)), Light.OFF, np.int8)
        self._look(worlds, bodies, unlit if lights is None else lights, 0.0)
        cars = self.cars[worlds]
        cars["bend_limit"][:, 0] = np.inf  # the ego's start already suits its own bends
        speeds = np.minimum(starts["speed"][:, :count], np.minimum(cars["limit"], cars["bend_limit"]))
        starts["speed"][:, :count] = speeds
        self.cars["halted_at"][worlds] = self.cars["stopping_for"][worlds] = -1
        self.cars["claimed"][worlds] = 0
        self.cars["active"][worlds, count - self.actor_counts.managed :] = False
        return starts

    def _draw_world(self, world: int, generator: np.random.Generator, starts: np.ndarray, scripts: np.ndarray) -> None:
        network = self._network
        cars = self.cars[world]
        self._clock[world] = 0.0
        self._crossing[world] = False
        self._cycle.offsets[world] = generator.random(self._cycle.offsets.shape[1])
        cars[:] = 0
        for name, (low, high) in CHARACTERS.items():
            cars[name] = generator.uniform(low, high, len(cars))
        cars["desired"] *= self.settings.speed
        for name, value in {**EGO_CHARACTER, "desired": self._ego_speed}.items():
            cars[name][0] = value
        cars["luck"] = generator.integers(1, 2**31 - 1, len(cars))
        cars["active"] = True
        cars["script"] = cars["halted_at"] = cars["stopping_for"] = -1

        for slot, script in enumerate(scripts.tolist()):
            link = self._itineraries[script]
            (x, y, z, yaw, *_) = starts[slot].item()
            self._paths[world, slot, 0] = link
            cars["links"][slot] = 1
            cars["script"][slot] = script + 1
            cars["s"][slot] = spawning.nearest_s(network.links, network.poses, link, x, y, z, yaw)
        if self.settings.leader:
            self._scripts[world] = leader.draw_script(generator, cars["desired"][1])
        targets = self._rivals(scripts[0]) if self.settings.placement == "crossing" else np.zeros(0, int)
        starts[self._wanderers] = self._scatter(world, self._wanderers, bodies_at(starts), self._spots, targets, 0.0)
        starts["speed"][1 : len(cars)] = cars["desired"][1:] * generator.uniform(0.5, 1.0, len(cars) - 1)
        self._draw_walkers(self._walkers[world], generator, starts[len(cars) :])

    def _rivals(self, script: int) -> np.ndarray:
        """The links that cross the rest of a route: those with the right of way, if there are any."""
        links = self._network.links
        rest = self._itineraries[script:]
        own = links[rest[: np.argmax(rest < 0)]]
        pairs = [
            (other, links["rank"][other] > link["rank"])
            for link in own
            for other in self._network.conflicts["other"][link["conflict_first"] : link["conflict_end"]]
        ]
        return np.array([other for other, prior in pairs if prior] or [other for other, _ in pairs], int)

    def _scatter(
        self, world: int, slots: np.ndarray, bodies: np.ndarray, spots: np.ndarray, targets: np.ndarray, away: float
    ) -> np.ndarray:
        network = self._network
        starts = np.zeros(len(slots), START)
        found = spawning.scatter(
            slots, bodies, self.cars[world], self._paths[world], network.links, network.poses, network.preceding,
            spots, targets, self.settings.reach, away,
        )  # fmt: skip
        poses = network.poses[found]
        for field in POSE:
            starts[field] = poses[field]
        starts["yaw"] = np.arctan2(poses["sin"], poses["cos"])
        starts["kind"] = np.where(found >= 0, Kind.VEHICLE, 0)
        return starts

    def _draw_walkers(self, crowd: np.ndarray, generator: np.random.Generator, starts: np.ndarray) -> None:
        count = min(len(crowd), len(self._nodes))
        if count:
            crowd[:] = 0
            crowd["node"][:count] = crowd["came"][:count] = generator.choice(len(self._nodes), count, replace=False)
            crowd["pace"], crowd["side"] = (
                generator.uniform(*WALKING, len(crowd)),
                generator.uniform(0.4, 1, len(crowd)),
            )
            crowd["luck"] = generator.integers(1, 2**31 - 1, len(crowd))
            for field in "xyz":
                starts[field][:count] = self._nodes[field][crowd["node"][:count]]
            starts["kind"][:count] = Kind.WALKER

    def look(self, scene: Scene, worlds: np.ndarray | None = None) -> None:
        """Takes in the scene: of every world after a step, or of these `worlds` after their reset.

        It also writes the stop signs into the scene as the ego sees them: red until it has halted there, then green.
        """
        seconds, worlds = (STEP, self._everywhere) if worlds is None else (0.0, worlds)
        self._clock[worlds] += seconds
        self._look(worlds, scene.bodies, scene.lights, seconds)
        signs = self._network.signs
        if self.settings.signals and (signs >= 0).any():
            obeyed = signs == self.cars["halted_at"][:, :1]
            np.copyto(scene.lights, np.where(obeyed, Light.GREEN, Light.RED), "unsafe", signs >= 0)

    def _look(self, worlds: np.ndarray, bodies: np.ndarray, lights: np.ndarray, seconds: float) -> None:
        network = self._network
        cars = self.cars
        paths.follow(
            worlds, bodies, cars, self._paths, self._ahead, network.links, network.poses, network.following,
            self._itineraries, vehicle.STEERING_PREVIEW, vehicle.REAR_AXLE,
        )  # fmt: skip
        car_following.scan(worlds, bodies, cars, self._ahead, self._crossing, network.poses, int(Kind.WALKER), LEVEL_GAP)
        rules.obey(
            worlds, bodies, lights, cars, self._paths, network.links, network.conflicts, network.lines,
            self.settings.signals, ENTRY, seconds,
        )  # fmt: skip

    def controls(self, scene: Scene) -> np.ndarray:
        """(worlds, slots, 3), as a simulator takes them. The ego's are left to the caller."""
        controls = np.zeros((len(self.cars), self.actor_counts.size, 3))
        cars = self.cars[:, 1:]
        if cars.size:
            speed = np.maximum(cars["speed"], 0.0)
            wanted = np.minimum(np.minimum(cars["desired"], cars["bend_limit"]), cars["limit"])
            acceleration = np.minimum((wanted - speed) / RESPONSE, cars["acceleration"])
            if self.settings.leader:
                acts = leader.present_acts(self._scripts, self._clock)
                scripted = np.maximum((acts["speed"] - speed[:, 0]) / RESPONSE, -acts["braking"])
                acceleration[:, 0] = np.minimum(acceleration[:, 0], scripted)
                wanted[:, 0] = np.minimum(wanted[:, 0], acts["speed"])
            pedal = vehicle.pedal_to_follow(
                acceleration, speed, wanted, scene.bodies["slope"][:, 1 : self.actor_counts.cars]
            )
            steer = vehicle.steer_to_follow(
                cars["bend_soon"], cars["bend_behind"], cars["lateral"], cars["heading"], speed
            )
            driven = controls[:, 1 : self.actor_counts.cars]
            driven[..., 0] = np.maximum(pedal, 0)
            driven[..., 1] = steer.clip(-1, 1)
            driven[..., 2] = np.maximum(-pedal, 0)
        if self._walkers.size:
            chance = sidewalks.STRIDE / self.settings.crossing_every
            walkers.walk(
                scene.bodies, self._walkers, self.actor_counts.cars, self._nodes, chance, STEP, controls, self._crossing,
                int(Kind.VEHICLE),
            )  # fmt: skip
        return controls

    def turnover(self, scene: Scene) -> list[tuple[int, int, np.void]]:
        """The world, slot and new START of each car that is finished or comes back. The leader only leaves."""
        changes: list[tuple[int, int, np.void]] = []
        if not self.cars["finished"][:, 1:].any():
            return changes
        links = self._network.links
        poses = self._network.poses[self._spots]
        sources = self._spots[
            (links["previous_end"] == links["previous_first"])[poses["link"]] & (poses["s"] < 4 * AFTER)
        ]
        for world in np.flatnonzero(self.cars["finished"][:, 1:].any(1)).tolist():
            cars = self.cars[world]
            bodies = scene.bodies[world]
            slots = 1 + np.flatnonzero(cars["finished"][1:] & cars["active"][1:])
            starts = np.zeros(len(slots), START)
            back = slots > self.settings.leader
            spots = sources if len(sources) else self._spots
            starts[back] = self._scatter(world, slots[back], bodies, spots, np.zeros(0, int), RETURN_DISTANCE)
            for slot, start in zip(slots.tolist(), starts, strict=True):
                if start["kind"] or bodies["kind"][slot]:
                    changes.append((world, slot, start))
                cars["finished"][slot] = not start["kind"]
                cars["claimed"][slot] = 0
        return changes
