"""The settings that say which simulator a command drives on."""

from __future__ import annotations

from typing import Literal

from carla_rl.settings import Settings, setting
from carla_rl.sim.carla.address import Timeouts


class SimulatorChoice(Settings):
    sim: Literal["auto", "builtin", "carla"] = setting("auto", "The simulator; auto prefers servers that we started")
    servers: tuple[str, ...] = setting((), "Servers, each as HOST:PORT")
    timeouts: Timeouts = Timeouts()
