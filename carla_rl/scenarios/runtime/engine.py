"""Holds the scenarios, the background traffic and the criteria of a batch of worlds, and advances them together."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from carla_rl.roads.cache import tables
from carla_rl.roads.graph import SPACING
from carla_rl.roads.town import LEVEL_GAP, Town
from carla_rl.scenarios.runtime import actors, background, criteria, cues, parked
from carla_rl.sim import contact, vehicle
from carla_rl.sim.models import MODELS
from carla_rl.sim.scene import STEP, BodyKind, Light, Scene, ScriptedBodies
from carla_rl.sim.traffic import car_following, paths, rules
from carla_rl.sim.traffic.cars import CAR, LOOKAHEAD_POINT, MAX_PATH_LINKS
from carla_rl.sim.traffic.lights import LightCycle, StopSigns
from carla_rl.sim.traffic.model import EGO_DRIVER
from carla_rl.sim.traffic.network import ENTRY_S, network_of

# The scripted slots, which follow the ego's.
BACKGROUND_SLOTS = 36
PARKED_SLOTS = 8
SCENARIO_SLOTS = 52
SCRIPTED_SLOTS = BACKGROUND_SLOTS + PARKED_SLOTS + SCENARIO_SLOTS
FIRST_PARKED_SLOT = 1 + BACKGROUND_SLOTS
FIRST_SCENARIO_SLOT = FIRST_PARKED_SLOT + PARKED_SLOTS
END_SLOT = 1 + SCRIPTED_SLOTS

LOOKAHEAD_POINTS = 48  # enough to stop from the background's top speed
ENTRY_DRAWS = 64  # a longer route uses them again
MIN_PUSHED_SPEED = 4.0  # of a background car that is hit from behind, so that it comes free before it has braked, m/s
PUSHING_ALIGNMENT = 0.8  # the cosine of the angle between the two cars
_MAX_RNG_STATE = 2**31 - 1  # exclusive

MODEL_TABLE = np.array([(model.half_length, model.half_width, model.kind) for model in MODELS], actors.MODEL)
CAR_MODELS = np.flatnonzero(MODEL_TABLE["kind"] == BodyKind.VEHICLE)
BICYCLE_MODELS = np.flatnonzero(MODEL_TABLE["kind"] == BodyKind.BICYCLE)

_TABLE_TYPES = {
    "scenarios": cues.SCENARIO,
    "cues": cues.CUE,
    "sources": actors.SOURCE,
    "paths": actors.PATH_POINT,
    "effects": cues.EFFECT,
    "signals": criteria.SIGNAL,
    "speed_signs": criteria.SPEED_SIGN,
    "entries": background.ENTRY,
    "parked": parked.PARKED,
}


class Engine:
    """Every body but the ego is scripted: `scripted` says where they are, and a simulator only shows them.

    The methods that take a `frenet` also take the `points` and `corridor` that it indexes.
    """

    def __init__(
        self, town: Town, scene: Scene, max_scenarios: int, has_background: bool, green_seconds: float, by_signs: bool
    ) -> None:
        """`by_signs`: the background aims at the limit of the last sign that the ego has passed."""
        worlds, slots = scene.bodies.shape
        network = network_of(town)
        self._scene = scene
        self._has_background = has_background
        self._by_signs = by_signs
        self._all_worlds = np.arange(worlds)
        self.tables = {name: np.zeros((worlds, 1), dtype) for name, dtype in _TABLE_TYPES.items()}
        self.statuses = np.zeros(worlds, cues.STATUS)
        self.criteria = np.zeros(worlds, criteria.CRITERIA)
        self.phases = np.zeros((worlds, max_scenarios), np.int8)
        self._cue_states = np.zeros((worlds, max_scenarios, cues.MAX_CUES), cues.CUE_STATE)
        self._source_states = np.zeros((worlds, max_scenarios, actors.MAX_SOURCES), actors.SOURCE_STATE)
        self._closed_links = np.zeros((worlds, cues.MAX_CLOSED_LINKS), np.int32)

        self._bodies = np.zeros_like(scene.bodies)
        self.models = np.zeros((worlds, slots), np.int16)
        self._serials = np.zeros((worlds, slots), np.int32)
        self.actors = np.zeros((worlds, slots), actors.ACTOR)
        self.scripted = ScriptedBodies(*(array[:, 1:END_SLOT] for array in (self._bodies, self.models, self._serials)))
        self.hit_slots = np.full(worlds, -1)  # of what each ego last touched; -1 for scenery
        self._hit_serials = np.zeros(worlds, np.int64)

        self.cars = np.zeros((worlds, FIRST_PARKED_SLOT), CAR)
        self._paths = np.zeros((*self.cars.shape, MAX_PATH_LINKS), np.int32)
        self._lookahead = np.zeros((*self.cars.shape, LOOKAHEAD_POINTS), LOOKAHEAD_POINT)
        self._members = np.zeros(self.cars.shape, background.MEMBER)
        self._entry_draws = np.zeros((worlds, ENTRY_DRAWS))
        self._crossing = np.zeros((worlds, slots), bool)
        self._heeded = np.zeros_like(scene.bodies)
        self._network = network
        self._path_tables = paths.PathTables(network.links, network.waypoints, network.successors, np.array([-1]))
        self._rule_tables = rules.RuleTables(network.links, network.conflicts, network.stop_lines, ENTRY_S)
        lanes = network.link_of_lane, network.lane_offsets, town.lanes, town.layout
        self._roads = (network.links, network.waypoints, network.predecessors, *lanes, MODEL_TABLE, CAR_MODELS, SPACING)

        self._light_cycle = LightCycle(town, worlds, green_seconds)
        self._stop_signs = StopSigns(network.signs) if (network.signs >= 0).any() else None
        self.lights = scene.lights.copy()  # as they are to be after the next step
        self._ground_grid = contact.ground_of(town)
        self._ground = (self._ground_grid.items, town.points, lane_of_point(town), town.lanes, town.layout)

    def live_arrays(self) -> list[np.ndarray]:
        """Those that, with the worlds' tables, decide all that follows."""
        scripts = [self.statuses, self.criteria, self.phases, self._cue_states, self._source_states, self._closed_links]
        slots = [self._bodies, self.models, self._serials, self.actors, self._hit_serials]
        traffic = [self.cars, self._paths, self._members, self._entry_draws, self._light_cycle.offsets, self.lights]
        return [*scripts, *slots, *traffic]

    def load(self, world: int, own_tables: Mapping[str, np.ndarray]) -> None:
        """Gives a world a route's tables."""
        for name, own in own_tables.items():
            table = self.tables[name]
            if len(own) > table.shape[1]:
                self.tables[name] = np.zeros((len(table), 2 * len(own)), table.dtype)
                self.tables[name][:, : table.shape[1]] = table
            copy_rows(self.tables[name][world], own)
        self.statuses["num_scenarios"][world] = len(own_tables["scenarios"])

    # A reset

    def clear(self, world: int, rng: np.random.Generator) -> None:
        """Forgets a world's last episode. Call it before `load`."""
        for array in (self.statuses, self.phases, self._source_states, self.cars, self._bodies):
            array[world : world + 1].view(np.uint8)[...] = 0
        self._cue_states[world].view(float).reshape(-1, 2)[:] = np.inf, np.nan
        self.statuses["rng_state"][world] = rng.integers(1, _MAX_RNG_STATE)
        self._entry_draws[world] = rng.random(ENTRY_DRAWS)
        self._light_cycle.offsets[world] = rng.random(self._light_cycle.offsets.shape[1])
        ego = self.cars[world, 0]
        for name, value in {**EGO_DRIVER, "itinerary_index": -1, "obeyed_sign": -1, "yellow_line": -1}.items():
            ego[name] = value
        ego["rng_state"] = 1

    def populate(
        self, worlds: np.ndarray, egos: np.ndarray, frenet: np.ndarray, points: np.ndarray, corridor: np.ndarray
    ) -> None:
        """Sets up the first scene of these worlds, around the BODY of each one's ego."""
        self._bodies[worlds, 0] = egos
        criteria.begin(self.criteria, worlds)
        for world in worlds[frenet["s"][worlds] > 0].tolist():
            self._skip_to(world, frenet["s"][world])
        self._run_cues(worlds, frenet, 0.0)
        self._move(worlds, frenet, points, corridor, 0.0)

    def _skip_to(self, world: int, s: float) -> None:
        """For an ego that starts that far along its route."""
        count = self.statuses["num_scenarios"][world]
        self.phases[world, :count][self.tables["scenarios"]["trigger"][world, :count] < s] = cues.Phase.ENDED
        self.criteria["furthest"][world] = s
        self.criteria["next_signal"][world] = (self.tables["signals"]["s"][world] > s).argmax()

    # A step

    def advance(self, controls: np.ndarray, frenet: np.ndarray, points: np.ndarray, corridor: np.ndarray) -> None:
        """Before the ticks: moves everybody but the egos on by a step, and adds any noise to the egos' `controls`."""
        self._move(self._all_worlds, frenet, points, corridor, STEP)
        actors.add_noise(self.statuses, controls)

    def update(
        self, frenet: np.ndarray, points: np.ndarray, corridor: np.ndarray, reset_worlds: np.ndarray | None = None
    ) -> None:
        """Reads the scene: of every world after a step, or of these worlds after their reset.

        It also writes the stop signs into the scene as the ego sees them: red until it has stopped there, then green.
        """
        scene = self._scene
        worlds = self._all_worlds if reset_worlds is None else reset_worlds
        seconds = STEP if reset_worlds is None else 0.0
        self._bodies[:, 0] = scene.bodies[:, 0]
        if scene.bodies.shape[1] > END_SLOT:
            self._bodies[:, END_SLOT:] = scene.bodies[:, END_SLOT:]
        self._run_cues(worlds, frenet, seconds)
        self._look_ahead(worlds, frenet, points, corridor, seconds)
        if reset_worlds is None:
            self._note_contacts()
            self._judge(frenet, points, corridor)
        if self._stop_signs:
            stopped_at = self.criteria["stopped_at"]
            signs = self.tables["signals"]["sign"][self._all_worlds, stopped_at]
            has_obeyed = (stopped_at >= 0) & (self.criteria["next_signal"] <= stopped_at + 1)
            self.cars["obeyed_sign"][:, 0] = np.where(has_obeyed, signs, -1)
            self._stop_signs.show(scene.lights, worlds, self.cars)

    def to_red_light(self, frenet: np.ndarray) -> np.ndarray:
        """Metres from each ego to its next stop line, or infinity unless that is red or yellow."""
        signals = self.tables["signals"][self._all_worlds, self.criteria["next_signal"]]
        if not self._scene.lights.size:
            return signals["s"]
        must_stop = self._scene.lights[self._all_worlds, signals["line"]] <= Light.YELLOW
        return np.where(must_stop, signals["s"] - frenet["s"], np.inf)

    def _run_cues(self, worlds: np.ndarray, frenet: np.ndarray, seconds: float) -> None:
        clock = self.statuses["clock"] + STEP
        clock[worlds] += seconds
        self.lights[worlds] = self._light_cycle.states(clock)[worlds]
        scripts = self.tables["scenarios"], self.tables["cues"], self.tables["effects"]
        timelines = self.phases, self._cue_states, self._source_states, self._closed_links, self.lights
        cues.update(worlds, self.statuses, self._bodies, frenet, scripts, timelines, seconds)

    def _move(
        self, worlds: np.ndarray, frenet: np.ndarray, points: np.ndarray, corridor: np.ndarray, seconds: float
    ) -> None:
        own = self.tables
        slots = self._bodies, self.models, self._serials, self.actors
        scripts = own["scenarios"], own["sources"], own["paths"], self.phases, self._cue_states, self._source_states
        catalogue = MODEL_TABLE, CAR_MODELS, BICYCLE_MODELS, FIRST_SCENARIO_SLOT, END_SLOT
        actors.advance(worlds, self.statuses, frenet, scripts, slots, catalogue, seconds)
        parked.show(worlds, frenet, own["parked"], slots, MODEL_TABLE, FIRST_PARKED_SLOT, FIRST_SCENARIO_SLOT)
        if self._has_background:
            cars = (
                *slots,
                self.cars,
                self._paths,
                self._members,
                self._closed_links,
                own["entries"],
                self._entry_draws,
            )
            routes = points, corridor, self.criteria, self._by_signs
            background.advance(worlds, self.statuses, frenet, routes, self._roads, cars, seconds)

    def _look_ahead(
        self, worlds: np.ndarray, frenet: np.ndarray, points: np.ndarray, corridor: np.ndarray, seconds: float
    ) -> None:
        """Sets the `limit` of the background's cars, and of the ego as if it were one of them."""
        bodies = self._bodies
        cars = self.cars
        lookahead = self._lookahead
        background.follow_ego(worlds, frenet, points, corridor, self._roads, cars, self._paths)
        paths.track(worlds, bodies, cars, self._paths, lookahead, self._path_tables, 0.0, vehicle.REAR_AXLE)
        background.mark_crossers(worlds, bodies, self._crossing, FIRST_SCENARIO_SLOT)
        heeded = self._heeded
        background.leave_out_cones(worlds, bodies, heeded)
        waypoints = self._network.waypoints
        walker = int(BodyKind.WALKER)
        car_following.limit_speeds(worlds, heeded, cars, lookahead, self._crossing, waypoints, walker, LEVEL_GAP)
        rules.obey(worlds, bodies, self._scene.lights, cars, self._paths, self._rule_tables, True, seconds)

    def _note_contacts(self) -> None:
        for world in self._scene.collided.nonzero()[0].tolist():
            slot = contact.first_overlap(self._bodies[world : world + 1], 0)[0]
            if slot < 0:
                slot = self._scene.sensed_slot
            self.hit_slots[world] = slot
            self._hit_serials[world] = -1 if slot < 0 else slot + len(self._bodies[0]) * int(self._serials[world, slot])
            if 0 < slot < FIRST_PARKED_SLOT and _is_behind(self._bodies[world, 0], self._bodies[world, slot]):
                member = self._members[world, slot]
                shared_speed = (member["speed"] + self.criteria["speed"][world]) / 2  # of two equal masses
                member["speed"] = max(member["speed"], shared_speed, MIN_PUSHED_SPEED)
            elif slot > 0:
                actor = self.actors[world, slot]
                actor["touched"] = min(actor["touched"], self.statuses["clock"][world])

    def _judge(self, frenet: np.ndarray, points: np.ndarray, corridor: np.ndarray) -> None:
        scene = self._scene
        nearby = self._ground_grid.near(scene.ego["x"].copy(), scene.ego["y"].copy())
        seen = self._bodies, scene.lights, scene.collided, self._hit_serials, nearby, BACKGROUND_SLOTS
        routes = points, corridor, self.tables["signals"], self.tables["speed_signs"]
        criteria.update(self.criteria, self.statuses, frenet, seen, self._ground, routes, STEP)


def _is_behind(ego: np.void, car: np.void) -> bool:
    """Whether the ego pushes the car along its way."""
    ahead = (car["x"] - ego["x"]) * math.cos(car["yaw"]) + (car["y"] - ego["y"]) * math.sin(car["yaw"])
    return ahead > car["half_length"] and math.cos(car["yaw"] - ego["yaw"]) > PUSHING_ALIGNMENT


def copy_rows(target: np.ndarray, rows: np.ndarray) -> None:
    """Into the start of `target`. As bytes, since numpy copies records field by field."""
    target[: len(rows)].view(np.uint8)[:] = rows.view(np.uint8)


@tables.shared()
def lane_of_point(town: Town) -> np.ndarray:
    """`town.lane_of_point`, shared between processes."""
    return town.lane_of_point.astype(np.int32)
