"""`PolicyAgent`: a policy or the expert, with the methods of CARLA's `BasicAgent`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from carla_rl.deploy.driver import Driver
from carla_rl.deploy.pilot import BRAKE, ROUNDING, Control, Pilot
from carla_rl.errors import CarlaRLError
from carla_rl.roads import town_cache
from carla_rl.sim.carla.reading.world_reader import WorldReader
from carla_rl.sim.scene import STEP

if TYPE_CHECKING:
    from carla_rl.agents.policy.policy import Policy
    from carla_rl.deploy.sensors import AttachedSensors
    from carla_rl.sim.carla.reading.world_reader import Reading


class PolicyAgent:
    """Drives a `carla.Vehicle` in a script that owns the world and the tick, which may be up to 0.1 s.

    `policy` is "expert", a shipped policy's name, a run folder, a policy file or a loaded `Policy`. One whose
    observations come from a plugin needs `trust_code`. The agent only reads the world, apart from the sensors that it
    attaches for a policy that needs them.
    """

    def __init__(
        self, vehicle: Any, policy: str | os.PathLike[str] | Policy = "expert", *, trust_code: bool = False
    ) -> None:
        if not str(getattr(vehicle, "type_id", "")).startswith("vehicle."):
            raise CarlaRLError(f"cannot drive {vehicle}. Give a carla.Vehicle, as world.spawn_actor returns it.")
        driver = Driver(policy, trust_code, "pass trust_code=True")
        self._vehicle_id = vehicle.id
        self._world = vehicle.get_world()
        self._episode_id = self._world.get_snapshot().id
        self._check_tick()
        carla_map = self._world.get_map()
        name = carla_map.name.rpartition("/")[2]
        town = town_cache.from_text(carla_map.to_opendrive(), name, f"{name} of the server")
        self._reader = WorldReader(self._world)
        self._pilot = Pilot(driver, town, vehicle.id)
        self._has_goal = False
        self._sensors: AttachedSensors | None = None
        if driver.sensors:
            from carla_rl.deploy import sensors

            self._sensors = sensors.AttachedSensors(vehicle, driver.sensors)

    def set_destination(self, end_location: Any) -> None:
        """Plans a route from the vehicle to the lane that is nearest to a `carla.Location`."""
        self._check_tick()
        self._pilot.set_destination(np.array(_position_of(end_location)), self._read())
        self._has_goal = True

    def set_global_plan(self, plan: Iterable[Any]) -> None:
        """Follows what `GlobalRoutePlanner.trace_route` returns, or any waypoints, transforms or locations."""
        if not isinstance(plan, Iterable):
            raise CarlaRLError(f"a plan is a list of places, not {plan}. For one place, call set_destination.")
        keypoints = np.array([_position_of(item) for item in plan])
        if not len(keypoints):
            raise CarlaRLError("the plan is empty. Give at least one waypoint, transform or location.")
        self._check_tick()
        self._pilot.set_plan(keypoints, self._read())
        self._has_goal = True

    def run_step(self) -> Any:
        """The `carla.VehicleControl` to apply before the next tick. Once the agent is done, it brakes."""
        import carla

        if not self._has_goal:
            raise CarlaRLError("the agent has nowhere to go. Call set_destination or set_global_plan first.")
        snapshot = self._snapshot()
        control = self._pilot.held_control(snapshot.timestamp.elapsed_seconds) or self._decide(snapshot)
        return carla.VehicleControl(*control)

    def done(self) -> bool:
        """Whether the vehicle has reached the end of its route."""
        return self._has_goal and self._pilot.is_done

    def destroy(self) -> None:
        """Removes the agent's sensors, if it has any. The vehicle stays."""
        if self._sensors is not None:
            self._sensors.destroy()

    def _decide(self, snapshot: Any) -> Control:
        reading = self._reader.read(snapshot, self._vehicle_id)
        if self._sensors is None or snapshot.find(self._vehicle_id) is None:
            return self._pilot.decide(reading)
        raw_data = self._sensors.raw_data(snapshot)
        return BRAKE if raw_data is None else self._pilot.decide(reading, raw_data)

    def _read(self) -> Reading:
        return self._reader.read(self._snapshot(), self._vehicle_id)

    def _snapshot(self) -> Any:
        snapshot = self._world.get_snapshot()
        if snapshot.id != self._episode_id:
            raise CarlaRLError("the server has loaded a new world. Make a new agent for a vehicle in it.")
        return snapshot

    def _check_tick(self) -> None:
        tick = self._world.get_settings().fixed_delta_seconds
        if tick and tick > STEP + ROUNDING:
            raise CarlaRLError(
                f"the world's tick is {tick:g} s, but the agent decides every {STEP:g} s. "
                f"Set fixed_delta_seconds to {STEP:g} or less."
            )


def _position_of(place: Any) -> tuple[float, float, float]:
    """Of a location, a transform, a waypoint, or a pair of one of those and a road option."""
    found: Any = place[0] if isinstance(place, (tuple, list)) and len(place) == 2 else place
    if hasattr(found, "lane_id"):  # a waypoint
        found = found.transform
    found = getattr(found, "location", found)
    try:
        return float(found.x), float(found.y), float(found.z)
    except AttributeError:
        raise CarlaRLError(f"{place!r} is no place. Give a carla.Location, Transform or Waypoint.") from None
