"""A Leaderboard agent that drives as carla_rl's does, or erratically, and records each tick of the drive.

`--agent-config` is a session's `job.json`. It reads none of the evaluator's criteria.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
from pathlib import Path

import carla
import numpy as np
import py_trees
from erratic import ERRATIC, ErraticDriver
from srunner.scenariomanager.carla_data_provider import CarlaDataProvider

SCENARIO_IS_RUNNING = "ScenarioRouteNumber0"  # on the evaluator's blackboard, for a route's first scenario


def _our_agent() -> type:
    """Loaded from its file, as the evaluator loads an agent."""
    spec = importlib.util.spec_from_file_location("carla_rl_agent", os.environ["CARLA_RL_AGENT"])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, module.get_entry_point())


def get_entry_point() -> str:
    return "RecordingAgent"


class RecordingAgent(_our_agent()):
    _recorder = None
    _erratic = None

    def set_global_plan(self, gps_plan: list, world_plan: list) -> None:
        super().set_global_plan(gps_plan, world_plan)
        self._dense_route = np.array([_pose(transform) for transform, _ in world_plan])

    def setup(self, config: str) -> None:
        job = json.loads(Path(config).read_text())
        finished, _ = json.loads(Path(job["checkpoint"]).read_text())["_checkpoint"]["progress"]
        drive = job["drives"][finished]
        self._file = drive["recording"]
        self._recorder = Recorder()
        if drive["driver"] in ERRATIC:
            self.track = type(self.track).MAP
            self._erratic = ErraticDriver(drive["driver"], self._dense_route)
        else:
            super().setup(drive["driver"])

    def sensors(self) -> list:
        return [] if self._erratic else super().sensors()

    def run_step(self, input_data: dict, timestamp: float) -> carla.VehicleControl:
        if self._erratic:
            control = self._erratic.run_step(CarlaDataProvider.get_hero_actor())
        else:
            control = super().run_step(input_data, timestamp)
        self._recorder.add(timestamp, control)
        return control

    def destroy(self) -> None:
        if self._recorder:
            self._recorder.save(self._file, self._dense_route)
        if not self._erratic:
            super().destroy()


class Recorder:
    """`recording.py` describes what it saves."""

    def __init__(self) -> None:
        self._world = CarlaDataProvider.get_world()
        self._ego = CarlaDataProvider.get_hero_actor()
        self._lights = list(self._world.get_actors().filter("traffic.traffic_light*"))
        self._light_ids = [light.get_opendrive_id() for light in self._lights]
        self._known_ids = set()
        self._actors = {}
        self._ticks = []
        self._bodies = []
        self._light_states = []
        self._collisions = []
        blueprint = self._world.get_blueprint_library().find("sensor.other.collision")
        self._sensor = self._world.spawn_actor(blueprint, carla.Transform(), attach_to=self._ego)
        self._sensor.listen(self._on_collision)

    def _on_collision(self, event: carla.CollisionEvent) -> None:
        self._collisions.append((event.frame, event.other_actor.id, event.other_actor.type_id))

    def add(self, seconds: float, control: carla.VehicleControl) -> None:
        snapshot = self._world.get_snapshot()
        states = {state.id: state for state in snapshot}
        if states.keys() - self._known_ids:
            self._describe(list(states.keys() - self._known_ids))
        for actor_id in states.keys() & self._actors.keys():
            state = states[actor_id]
            velocity = state.get_velocity()
            self._bodies.append((len(self._ticks), actor_id, *_pose(state.get_transform()), velocity.x, velocity.y))
        self._light_states.append([int(light.state) for light in self._lights])
        is_running = bool(py_trees.blackboard.Blackboard().get(SCENARIO_IS_RUNNING))
        limit = self._ego.get_speed_limit() / 3.6
        self._ticks.append((snapshot.frame, seconds, limit, control.throttle, control.steer, control.brake, is_running))

    def _describe(self, actor_ids: list) -> None:
        self._known_ids.update(actor_ids)
        for actor in self._world.get_actors(actor_ids):
            if actor.type_id.startswith(("vehicle.", "walker.", "static.")):
                extent = actor.bounding_box.extent
                role = actor.attributes.get("role_name", "")
                self._actors[actor.id] = (actor.id, actor.type_id, role, extent.x, extent.y)

    def save(self, file: str, dense_route: np.ndarray) -> None:
        self._sensor.stop()  # the evaluator destroys it
        lists = {"actors": list(self._actors.values()), "collisions": self._collisions, "light_ids": self._light_ids}
        np.savez_compressed(
            file,
            about=json.dumps({"format": 1, "ego_id": self._ego.id, **lists}),
            ticks=np.reshape(self._ticks, (-1, 7)),
            bodies=np.reshape(self._bodies, (-1, 8)).astype(np.float32),
            lights=np.array(self._light_states, np.int8),
            route=dense_route,
        )


def _pose(transform: carla.Transform) -> tuple:
    location = transform.location
    return location.x, location.y, location.z, math.radians(transform.rotation.yaw)
