"""CARLA's Traffic Manager, for those who want it to drive the other cars."""

from __future__ import annotations

import socket
import zlib
from collections.abc import Sequence

import carla
import numpy as np

from carla_rl.sim.carla.connection import Connection


class Manager:
    """It runs in this process, and listens on all interfaces. Its port is a free one, so that no two servers share a
    manager even if they have the same port on different machines."""

    def __init__(self, connection: Connection) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._connection = connection
            self._port = probe.getsockname()[1]
        connection.manager = connection.client.get_trafficmanager(self._port)
        connection.manager.set_synchronous_mode(True)

    def release(self, cars: Sequence[int]) -> None:
        self._connection.apply([], [carla.command.SetAutopilot(car, False, self._port) for car in cars if car])

    def seed(self, starts: np.ndarray) -> None:
        """The episode's starts stand for its seed. This also resets the server's lights."""
        self._connection.manager.set_random_device_seed(zlib.crc32(starts.tobytes()))

    def take(self, cars: Sequence[int]) -> None:
        self._connection.apply([], [carla.command.SetAutopilot(car, True, self._port) for car in cars if car])
