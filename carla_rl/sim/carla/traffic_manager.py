"""CARLA's Traffic Manager, as an alternative driver of the other cars."""

from __future__ import annotations

import socket
import zlib
from collections.abc import Sequence

import carla
import numpy as np

from carla_rl.sim.carla.connection import Connection


class TrafficManager:
    """Starts a synchronous Traffic Manager, which runs in this process and listens on all interfaces.

    It takes a free port, so that no two servers share one even if they have the same port on different machines.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        connection.traffic_manager = connection.client.get_trafficmanager(self._port)
        connection.traffic_manager.set_synchronous_mode(True)

    def set_autopilot(self, car_ids: Sequence[int], enabled: bool) -> None:
        """Hands these cars to the Traffic Manager, or takes them back. An id of 0 is an empty slot."""
        commands = [carla.command.SetAutopilot(car_id, enabled, self._port) for car_id in car_ids if car_id]
        self._connection.apply_batch(optional=commands)

    def seed(self, starts: np.ndarray) -> None:
        """Seeds it with a hash of the episode's STARTs. This also resets the server's lights."""
        self._connection.traffic_manager.set_random_device_seed(zlib.crc32(starts.tobytes()))
