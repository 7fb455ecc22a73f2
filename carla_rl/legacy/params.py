"""The legacy `params` dictionaries. Every key is honoured, or named in a warning or an error."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.settings import Settings, setting
from carla_rl.sim.carla.address import PORTS_PER_SERVER, ServerAddress
from carla_rl.sim.scene import STEP

MANUTDMOON = ("Straight", "One_curve", "Curve", "Long", "Lane")
CJY1992 = ("random", "roundabout")
NO_WINDOW = "there is no window unless render_mode is 'human'"

P = TypeVar("P", bound="Params")


def is_gym_carla(params: Any) -> bool:
    if not isinstance(params, Mapping) or "task_mode" not in params:
        raise CarlaRLError("carla-v0 needs a dictionary with a task_mode, as in params={'task_mode': 'Straight'}.")
    mode = str(params["task_mode"])
    if mode.lower() not in map(str.lower, MANUTDMOON + CJY1992):
        raise CarlaRLError(unknown("task_mode", mode, MANUTDMOON + CJY1992))
    return mode.lower() in CJY1992


def warn_ignored(key: str, reason: str) -> None:
    warnings.warn(f"carla-v0: the key '{key}' has no effect: {reason}.", stacklevel=2)


class Params(Settings):
    """The keys that both originals have, and `host`."""

    IGNORED_KEYS: ClassVar[dict[str, str]]  # keys that are taken with a warning, and why

    task_mode: str
    dt: float = setting(STEP, "", gt=0)
    port: int | None = setting(None, "", ge=1, le=65536 - PORTS_PER_SERVER)
    host: str = "localhost"
    town: str | None = None
    ego_vehicle_filter: str = "vehicle.lincoln*"
    max_ego_spawn_times: int = setting(100, "", ge=1, le=10_000)
    max_time_episode: int = setting(1000, "", ge=1, le=100_000)
    desired_speed: float = setting(8.0, "", ge=1, le=40)
    number_of_vehicles: int = setting(0, "", ge=0, le=2000)
    number_of_walkers: int = setting(0, "", ge=0, le=5000)

    @classmethod
    def of(cls: type[P], params: Mapping[str, Any]) -> P:
        plain = {
            key: value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
            for key, value in params.items()
        }
        parsed = cls.parse(
            {key: value for key, value in plain.items() if key not in cls.IGNORED_KEYS}, "carla-v0's params"
        )
        if "host" in params and parsed.port is None:
            raise CarlaRLError("carla-v0's params have a host but no port. Add the server's port.")
        for key in params:
            if key in cls.IGNORED_KEYS:
                warn_ignored(key, cls.IGNORED_KEYS[key])
        return parsed

    @property
    def server(self) -> ServerAddress | None:
        return ServerAddress(self.host, self.port) if self.port else None

    def task_changes(self) -> dict[str, Any]:
        """Neither original ends an episode for standing still or for a red light, or asks for any distance."""
        return {
            "raw_steer": True,
            "target_speed": self.desired_speed,
            "max_steps": self.max_time_episode,
            "spawn": {
                "blueprint": self.ego_vehicle_filter,
                "max_tries": self.max_ego_spawn_times,
                "max_offset": 0,
                "max_heading": 0,
            },
            "traffic": {"vehicles": self.number_of_vehicles, "walkers": self.number_of_walkers, "placement": "town"},
            "endings": {"blocked_seconds": 1e9, "min_coverage": 0, "red_light": False, "must_arrive": False},
        }
