"""The sensors that `PolicyAgent` attaches for a policy that needs them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from carla_rl.errors import CarlaRLError
from carla_rl.sim.carla import sensors
from carla_rl.sim.config import CameraConfig, LidarConfig, SensorConfig

DATA_WAIT = 10.0  # for the data of a tick, in real seconds
START_SECONDS = 5.0  # of simulated time, within which a new sensor must send data


class AttachedSensors:
    def __init__(self, vehicle: Any, configs: Mapping[str, SensorConfig]) -> None:
        world = vehicle.get_world()
        settings = world.get_settings()
        self._configs = configs
        self._has_lidar = any(isinstance(config, LidarConfig) for config in configs.values())
        self._tick = settings.fixed_delta_seconds or 0.0
        if self._has_lidar and not self._tick:
            raise CarlaRLError(
                "this policy needs a lidar that turns once in each tick, but the world's tick varies. Set "
                "fixed_delta_seconds before you make the agent."
            )
        blueprints = {name: self._blueprint(world, config) for name, config in configs.items()}
        self._buffers = {name: sensors.FrameBuffer() for name in configs}
        self._first_asked = math.inf
        self._has_started = False
        self._actors = []
        for name, config in configs.items():
            self._actors.append(world.spawn_actor(blueprints[name], sensors.mounting(config), attach_to=vehicle))
            self._actors[-1].listen(self._buffers[name].put)

    def _blueprint(self, world: Any, config: SensorConfig) -> Any:
        if isinstance(config, CameraConfig) and world.get_settings().no_rendering_mode:
            raise CarlaRLError(
                "this policy needs a camera, but the server draws no images. Turn off no_rendering_mode, or give a "
                "policy that observes bev or vector."
            )
        blueprint = sensors.sensor_blueprint(world, config, self._tick)
        if blueprint is None:
            raise CarlaRLError(
                f"this policy needs a {config.BLUEPRINT}, which the server lacks. Give one that observes bev or vector."
            )
        return blueprint

    def raw_data(self, snapshot: Any) -> dict[str, bytes] | None:
        """That tick's, by sensor. None at first, since a new sensor's data can be lost."""
        if not self._actors:
            raise CarlaRLError("the agent was destroyed. Make a new one.")
        self._check_tick(snapshot.timestamp.delta_seconds)
        seconds = snapshot.timestamp.elapsed_seconds
        self._first_asked = min(self._first_asked, seconds)
        found = {}
        for name, buffer in self._buffers.items():
            data = buffer.get(snapshot.frame, DATA_WAIT if self._has_started else sensors.FIRST_DATA_WAIT)
            if data is not None:
                found[name] = data
            elif self._has_started or seconds - self._first_asked > START_SECONDS:
                raise CarlaRLError(
                    f"the agent's {self._configs[name].BLUEPRINT} sent no data of frame {snapshot.frame}. Check that "
                    "the server renders, and that the world is in synchronous mode."
                )
            else:
                return None
        self._has_started = True
        return found

    def _check_tick(self, tick: float) -> None:
        if self._has_lidar and not math.isclose(tick, self._tick, rel_tol=1e-3):
            raise CarlaRLError(
                f"the world's tick is now {tick:g} s, but the agent's lidar turns once in {self._tick:g} s. Make a new "
                "agent after you change fixed_delta_seconds."
            )

    def destroy(self) -> None:
        while self._actors:
            actor = self._actors.pop()
            actor.stop()
            actor.destroy()
