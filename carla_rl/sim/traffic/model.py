"""The traffic of a batch of worlds: where every road user spawns, and what each does next."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.sim import vehicle
from carla_rl.sim.scene import BODY, POSE, START, STEP, BodyKind, Light, Scene, bodies_at
from carla_rl.sim.traffic import car_following, gaps, leader, paths, rules, spawning
from carla_rl.sim.traffic.cars import CAR, LOOKAHEAD_POINT, MAX_PATH_LINKS
from carla_rl.sim.traffic.checkpoint_layout import STORED_CAR, STORED_WALKER
from carla_rl.sim.traffic.config import TrafficConfig
from carla_rl.sim.traffic.lights import LightCycle, StopSigns
from carla_rl.sim.traffic.network import ENTRY_S, network_of
from carla_rl.sim.traffic.surroundings import Surroundings
from carla_rl.sim.traffic.walking import sidewalks, walkers

# The ranges that drivers' profiles are drawn from. `desired_speed` is a multiple of the setting `speed`.
DRIVER_RANGES = {
    "desired_speed": (0.8, 1.15),
    "time_headway": (0.9, 1.6),
    "min_gap": (1.5, 3.0),
    "acceleration": (1.5, 2.8),
    "deceleration": (2.8, 3.6),
}
EGO_DRIVER = {"time_headway": 0.9, "min_gap": 2.5, "acceleration": 3.0, "deceleration": 3.5}
SPAWN_SPEED_FRACTION = (0.5, 1.0)  # of a car's desired speed
WALKING_SPEED = (1.0, 1.8)  # m/s
WALKER_OFFSET_FRACTION = (0.4, 1.0)

RESPONSE_SECONDS = 0.2  # in which a car closes a speed error
LOOKAHEAD_SECONDS = 2.0  # cars look ahead by their braking distance, the distance driven in this time,
LOOKAHEAD_MARGIN = 30.0  # and this many metres
MIN_RESPAWN_DISTANCE = 50.0  # from the ego, m

_MAX_RNG_STATE = 2**31 - 1  # exclusive
_NO_LINKS = np.zeros(0, int)


class TrafficModel:
    """Drives the background cars, the walkers and the lights of every world.

    Slot 0 is the ego, which is tracked like any car but not driven: its `limit` is the speed that hazards allow it.
    Then come the leader if there is one, the other cars and the walkers.

    `itineraries` lists the links of every route, each route followed by -1. `routes` has the points of each, which only
    `placement = "route"` needs.
    """

    def __init__(
        self,
        config: TrafficConfig,
        town: Town,
        num_worlds: int,
        ego_speed: float,
        itineraries: np.ndarray,
        routes: Sequence[np.ndarray] = (),
    ) -> None:
        self.config = config
        self.actor_counts = config.actor_counts
        self._ego_speed = ego_speed
        self._itineraries = itineraries
        self._links_crossing: dict[int, np.ndarray] = {}  # by index into the itineraries
        self._all_worlds = np.arange(num_worlds)
        self._background_slots = np.arange(1 + config.leader, self.actor_counts.cars)

        network = network_of(town)
        self._network = network
        self._path_network = paths.PathTables(network.links, network.waypoints, network.successors, itineraries)
        self._rule_network = rules.RuleTables(network.links, network.conflicts, network.stop_lines, ENTRY_S)
        self._spawn_network = spawning.SpawnTables(network.links, network.waypoints, network.predecessors)
        self._respawn_area = spawning.SpawnArea(network.respawn_points, _NO_LINKS, config.reach, MIN_RESPAWN_DISTANCE)
        self._stop_signs = StopSigns(network.signs) if config.signals and (network.signs >= 0).any() else None
        self._nodes = sidewalks.sidewalk_nodes(town) if self.actor_counts.walkers else np.zeros(0, sidewalks.NODE)
        self._walk_parameters = walkers.WalkParameters(
            first_slot=self.actor_counts.cars,
            crossing_probability=sidewalks.NODE_SPACING / config.crossing_every,
            dt=STEP,
            vehicle_kind=int(BodyKind.VEHICLE),
        )

        num_cars = self.actor_counts.cars
        self.cars = np.zeros((num_worlds, num_cars), CAR)
        self._paths = np.zeros((num_worlds, num_cars, MAX_PATH_LINKS), np.int32)
        self._lookahead = np.zeros((num_worlds, num_cars, self._num_lookahead_points()), LOOKAHEAD_POINT)
        self._walkers = np.zeros((num_worlds, self.actor_counts.walkers), walkers.WALKER)
        self._crossing = np.zeros((num_worlds, self.actor_counts.slots), bool)
        self._leader_profiles = np.zeros((num_worlds, 2 * leader.CYCLES), leader.SEGMENT)
        self._light_cycle = LightCycle(town, num_worlds, config.green_seconds)
        self._clock = np.zeros(num_worlds)
        self._routes = np.zeros(num_worlds, int)  # the number of each ego's
        self.accepted_gaps = np.full(num_worlds, np.inf)  # of each ego in the last step: see `gaps.measure`
        self._surroundings = None
        if config.placement == "route":
            self._surroundings = Surroundings(town, self._nodes, config.reach, routes)

    def _num_lookahead_points(self) -> int:
        top_speed = max(self._ego_speed, self.config.speed * DRIVER_RANGES["desired_speed"][1])
        braking_distance = top_speed**2 / (2 * DRIVER_RANGES["deceleration"][0])
        horizon = braking_distance + LOOKAHEAD_SECONDS * top_speed + LOOKAHEAD_MARGIN
        return math.ceil(horizon / paths.LOOKAHEAD_SPACING)

    def state(self) -> list[np.ndarray]:
        """Writable views of the arrays that decide all that follows, in the order and dtypes of a checkpoint."""
        arrays = [
            self.cars.view(STORED_CAR),
            self._paths,
            self._walkers.view(STORED_WALKER),
            self._crossing,
            self._leader_profiles,
            self._clock,
            self._light_cycle.offsets,
        ]
        if self._surroundings:
            arrays.append(self._routes)
        return arrays

    def lights(self, later: float = 0.0) -> np.ndarray | None:
        """Every stop line's Light, (worlds, lines), `later` seconds from now. None if signals are off."""
        return self._light_cycle.states(self._clock + later) if self.config.signals else None

    def follow_routes(self, worlds: np.ndarray, routes: np.ndarray) -> None:
        """Says which of the routes the egos of these worlds will drive after their next reset."""
        self._routes[worlds] = routes

    def reset(
        self,
        worlds: np.ndarray,
        generators: Sequence[np.random.Generator],
        route_starts: np.ndarray,
        itinerary_indices: np.ndarray,
        winnable: bool = False,
    ) -> np.ndarray:
        """Draws new episodes for these worlds, and returns every slot's START: (len(worlds), slots).

        `route_starts` has the STARTs of the ego and the leader, and `itinerary_indices` where each is in the
        itineraries. Unless `winnable`, a car may start too fast to stop for a stop sign or a junction just ahead.
        """
        starts = np.zeros((len(worlds), self.actor_counts.size), START)
        starts[:, : route_starts.shape[1]] = route_starts
        self._clock[worlds] = 0.0
        self._crossing[worlds] = False
        for world in worlds.tolist():
            self._light_cycle.offsets[world] = generators[world].random(self._light_cycle.offsets.shape[1])
        self.cars[worlds] = self._draw_drivers([generators[world] for world in worlds.tolist()])
        route_bodies = bodies_at(starts)
        for row, world in enumerate(worlds.tolist()):
            self._reset_world(world, generators[world], starts[row], route_bodies[row], itinerary_indices[row])
        self._cap_start_speeds(worlds, starts, winnable)
        first_managed = self.actor_counts.cars - self.actor_counts.managed
        self.cars["active"][worlds, first_managed:] = False
        return starts

    def _cap_start_speeds(self, worlds: np.ndarray, starts: np.ndarray, winnable: bool) -> None:
        """Lets no car start faster than it could stop from, by a trial update with every body at rest."""
        bodies = np.zeros((len(self.cars), self.actor_counts.size), BODY)
        trial_starts = starts.copy()
        trial_starts["speed"] = 2 * rules.STANDSTILL_SPEED if winnable else 0.0  # at rest, a car has obeyed its sign
        bodies[worlds] = bodies_at(trial_starts)
        lights = self.lights()
        if lights is None:
            lights = np.full((len(bodies), len(self._network.signs)), Light.OFF, np.int8)
        self._update_cars(worlds, bodies, lights, 0.0)

        cars = self.cars[worlds]  # a copy
        cars["curve_speed"][:, 0] = np.inf  # the ego's start already suits its own curves
        speeds = starts["speed"][:, : self.actor_counts.cars]
        speeds[:] = np.minimum(speeds, np.minimum(cars["limit"], cars["curve_speed"]))
        if winnable:  # the ego may lose the reservation that it got while the others stood
            room = gaps.distances_to_zones(worlds, self.cars, self._paths, self._network.links) - rules.ZONE_GAP
            reaction = EGO_DRIVER["deceleration"] * rules.STOP_LAG  # m/s
            safe_speed = np.sqrt(reaction**2 + 2 * EGO_DRIVER["deceleration"] * np.maximum(room, 0)) - reaction
            speeds[:, 0] = np.minimum(speeds[:, 0], safe_speed)

        # Forget what the cars decided in the trial.
        self.cars["obeyed_sign"][worlds] = -1
        self.cars["yellow_line"][worlds] = -1
        self.cars["reserved_links"][worlds] = 0

    def _reset_world(
        self,
        world: int,
        rng: np.random.Generator,
        starts: np.ndarray,
        route_bodies: np.ndarray,
        itinerary_indices: np.ndarray,
    ) -> None:
        """Places one world's road users around `route_bodies`, the ego and the leader, and fills in its `starts`."""
        cars = self.cars[world]
        num_cars = len(cars)
        for slot, itinerary_index in enumerate(itinerary_indices.tolist()):
            self._put_on_itinerary(world, slot, itinerary_index, starts[slot])
        if self.config.leader:
            self._leader_profiles[world] = leader.draw_profile(rng, cars["desired_speed"][1])

        targets = self._crossing_links(itinerary_indices[0]) if self.config.placement == "crossing" else _NO_LINKS
        slots = self._background_slots
        spawn_points = self._network.spawn_points
        nodes = None
        if self._surroundings:
            corridor = self._surroundings.corridor(self._routes[world])
            slots = slots[: corridor.room]
            spawn_points = corridor.spawn_points
            nodes = corridor.nodes
        area = spawning.SpawnArea(spawn_points, targets, self.config.reach, min_ego_distance=0.0)
        starts[slots] = self._spawn(world, slots, route_bodies, area)
        starts["speed"][1:num_cars] = cars["desired_speed"][1:] * rng.uniform(*SPAWN_SPEED_FRACTION, num_cars - 1)
        self._draw_walkers(self._walkers[world], rng, starts[num_cars:], nodes)

    def _draw_drivers(self, generators: Sequence[np.random.Generator]) -> np.ndarray:
        """The CARs of a world for each generator."""
        num_cars = self.actor_counts.cars
        cars = np.zeros((len(generators), num_cars), CAR)
        draws = np.empty((len(generators), len(DRIVER_RANGES), num_cars))
        for row, rng in enumerate(generators):
            rng.random(out=draws[row])
            cars["rng_state"][row] = rng.integers(1, _MAX_RNG_STATE, num_cars)
        for position, (name, (low, high)) in enumerate(DRIVER_RANGES.items()):
            cars[name] = low + (high - low) * draws[:, position]
        cars["desired_speed"] *= self.config.speed
        cars["desired_speed"][:, 0] = self._ego_speed
        for name, value in EGO_DRIVER.items():
            cars[name][:, 0] = value
        cars["active"] = True
        cars["itinerary_index"] = -1
        cars["obeyed_sign"] = -1
        cars["yellow_line"] = -1
        return cars

    def _put_on_itinerary(self, world: int, slot: int, itinerary_index: int, start: np.void) -> None:
        network = self._network
        link = self._itineraries[itinerary_index]
        self._paths[world, slot, 0] = link
        car = self.cars[world, slot]
        car["link_count"] = 1
        car["itinerary_index"] = itinerary_index + 1
        car["s"] = spawning.nearest_s(
            network.links, network.waypoints, link, start["x"], start["y"], start["z"], start["yaw"]
        )

    def _crossing_links(self, itinerary_index: int) -> np.ndarray:
        """The links that cross the rest of a route: those with the right of way, if there are any."""
        if itinerary_index not in self._links_crossing:
            self._links_crossing[itinerary_index] = self._find_crossing_links(itinerary_index)
        return self._links_crossing[itinerary_index]

    def _find_crossing_links(self, itinerary_index: int) -> np.ndarray:
        links = self._network.links
        rest = self._itineraries[itinerary_index:]
        route_end = np.argmax(rest < 0)
        crossing = []
        with_right_of_way = []
        for link in links[rest[:route_end]]:
            for other in self._network.conflicts["other_link"][link["conflict_first"] : link["conflict_end"]]:
                crossing.append(other)
                if links["priority"][other] > link["priority"]:
                    with_right_of_way.append(other)
        return np.array(with_right_of_way if with_right_of_way else crossing, int)

    def _spawn(self, world: int, slots: np.ndarray, bodies: np.ndarray, area: spawning.SpawnArea) -> np.ndarray:
        """A START for each of these cars, clear of `bodies`. Its kind is NONE where no spawn point was free."""
        chosen = spawning.spawn(slots, bodies, self.cars[world], self._paths[world], self._spawn_network, area)
        waypoints = self._network.waypoints[chosen]
        starts = np.zeros(len(slots), START)
        for field in POSE:
            starts[field] = waypoints[field]
        starts["yaw"] = np.arctan2(waypoints["sin"], waypoints["cos"])
        starts["kind"] = np.where(chosen >= 0, BodyKind.VEHICLE, 0)
        return starts

    def _draw_walkers(
        self, states: np.ndarray, rng: np.random.Generator, starts: np.ndarray, allowed: np.ndarray | None
    ) -> None:
        """Puts each walker on a node of its own, for as long as there are nodes: of the `allowed` ones, or of all."""
        available = len(self._nodes if allowed is None else allowed)
        count = min(len(states), available)
        if count == 0:
            return
        nodes = rng.choice(available, count, replace=False)
        if allowed is not None:
            nodes = allowed[nodes]
        states[:] = 0
        states["previous_node"][:count] = nodes
        states["target_node"][:count] = nodes
        states["walking_speed"] = rng.uniform(*WALKING_SPEED, len(states))
        states["offset_fraction"] = rng.uniform(*WALKER_OFFSET_FRACTION, len(states))
        states["rng_state"] = rng.integers(1, _MAX_RNG_STATE, len(states))
        for axis in "xyz":
            starts[axis][:count] = self._nodes[axis][nodes]
        starts["kind"][:count] = BodyKind.WALKER

    def update(self, scene: Scene, worlds: np.ndarray | None = None) -> None:
        """Updates the model from the scene: of every world after a step, or of these `worlds` after their reset.

        It also writes the stop signs into the scene as the ego sees them: red until it has stopped there, then green.
        """
        dt = 0.0
        if worlds is None:
            worlds = self._all_worlds
            dt = STEP
        self._clock[worlds] += dt
        self._update_cars(worlds, scene.bodies, scene.lights, dt)
        if self._stop_signs:
            self._stop_signs.show(scene.lights, worlds, self.cars)

    def _update_cars(self, worlds: np.ndarray, bodies: np.ndarray, lights: np.ndarray, dt: float) -> None:
        cars = self.cars
        lookahead = self._lookahead
        network = self._network
        waypoints = network.waypoints
        preview = vehicle.STEERING_PREVIEW
        walker_kind = int(BodyKind.WALKER)
        paths.track(worlds, bodies, cars, self._paths, lookahead, self._path_network, preview, vehicle.REAR_AXLE)
        gaps.measure(worlds, bodies, cars, self._paths, network.links, network.conflicts, self.accepted_gaps)
        car_following.limit_speeds(worlds, bodies, cars, lookahead, self._crossing, waypoints, walker_kind, LEVEL_GAP)
        rules.obey(worlds, bodies, lights, cars, self._paths, self._rule_network, self.config.signals, dt)

    def controls(self, scene: Scene) -> np.ndarray:
        """(worlds, slots, 3), as a simulator takes them. The ego's are left to the caller."""
        controls = np.zeros((len(self.cars), self.actor_counts.size, 3))
        num_cars = self.actor_counts.cars
        if num_cars > 1:
            self._drive(scene.bodies["slope"][:, 1:num_cars], controls[:, 1:num_cars])
        if self._walkers.size:
            walkers.walk(scene.bodies, self._walkers, self._nodes, controls, self._crossing, self._walk_parameters)
        return controls

    def _drive(self, slope: np.ndarray, controls: np.ndarray) -> None:
        """Writes the throttle, steer and brake of every car but the ego."""
        cars = self.cars[:, 1:]
        speed = np.maximum(cars["speed"], 0.0)
        target_speed = np.minimum(np.minimum(cars["desired_speed"], cars["curve_speed"]), cars["limit"])
        acceleration = np.minimum((target_speed - speed) / RESPONSE_SECONDS, cars["acceleration"])
        if self.config.leader:
            segments = leader.current_segments(self._leader_profiles, self._clock)
            scripted = np.maximum((segments["speed"] - speed[:, 0]) / RESPONSE_SECONDS, -segments["braking"])
            acceleration[:, 0] = np.minimum(acceleration[:, 0], scripted)
            target_speed[:, 0] = np.minimum(target_speed[:, 0], segments["speed"])
        pedal = vehicle.pedal_to_follow(acceleration, speed, target_speed, slope)
        steer = vehicle.steer_to_follow(
            cars["preview_curvature"], cars["rear_curvature"], cars["lateral_error"], cars["heading_error"], speed
        )
        controls[..., 0] = np.maximum(pedal, 0)
        controls[..., 1] = steer.clip(-1, 1)
        controls[..., 2] = np.maximum(-pedal, 0)

    def respawn(self, scene: Scene) -> list[tuple[int, int, np.void]]:
        """Respawns the cars that have finished. Returns the world, slot and new START of each that changes.

        A car that finds no free spawn point is removed, and tries again at the next step. The leader is only removed.
        """
        changes: list[tuple[int, int, np.void]] = []
        if self._surroundings:
            self._finish_strays(self._surroundings, scene)
        finished = self.cars["finished"][:, 1:]
        if not finished.any():
            return changes
        for world in np.flatnonzero(finished.any(1)).tolist():
            cars = self.cars[world]
            bodies = scene.bodies[world]
            slots = 1 + np.flatnonzero(finished[world] & cars["active"][1:])
            starts = np.zeros(len(slots), START)
            respawns = slots > self.config.leader
            area = self._respawn_area
            if self._surroundings:
                area = area._replace(spawn_points=self._surroundings.corridor(self._routes[world]).spawn_points)
            starts[respawns] = self._spawn(world, slots[respawns], bodies, area)
            for slot, start in zip(slots.tolist(), starts, strict=True):
                if start["kind"] or bodies["kind"][slot]:
                    changes.append((world, slot, start))
                cars["finished"][slot] = not start["kind"]
                cars["reserved_links"][slot] = 0
        return changes

    def _finish_strays(self, surroundings: Surroundings, scene: Scene) -> None:
        """Marks the cars that have left the route's corridor. Each world is checked once a second."""
        slots = self._background_slots
        is_due = np.rint(self._clock / STEP) % round(1 / STEP) == 0
        for world in np.flatnonzero(is_due).tolist():
            strays = surroundings.strays(self._routes[world], scene.bodies[world, slots])
            self.cars["finished"][world, slots[strays]] = True
