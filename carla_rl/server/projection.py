"""From a town's frame to latitude and longitude, for GNSS. CARLA's releases differ even in which way is north."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

from carla_rl.server.wire import ProtocolVersion

EARTH_RADIUS = 6378137.0  # m
DEFAULT_ORIGIN = (42.0, 2.0)  # CARLA's latitude and longitude for a map that lacks either


class Projection:
    """0.9.15 uses Mercator's about the map's origin, as the Leaderboard's GPS plan does. Later releases use the one
    that the map names, which is left to the installed client."""

    def __init__(self, opendrive: str, protocol: ProtocolVersion) -> None:
        header = re.search(r"<header\b[^>]*(?<!/)>.*?</header>", opendrive, re.DOTALL)
        self._header = header[0] if header else ""
        self._is_mercator = protocol.has_plain_mercator

    @functools.cached_property
    def _origin(self) -> tuple[float, float]:
        latitude = re.search(r"\+lat_0=([-+]?[\d.]+(?:[eE][-+]?\d+)?)", self._header)
        longitude = re.search(r"\+lon_0=([-+]?[\d.]+(?:[eE][-+]?\d+)?)", self._header)
        return (float(latitude[1]), float(longitude[1])) if latitude and longitude else DEFAULT_ORIGIN

    @functools.cached_property
    def _map(self) -> Any:
        """It has no roads, which in a large town would take a gigabyte."""
        import carla

        return carla.Map("lite", f"<OpenDRIVE>{self._header}</OpenDRIVE>")

    def geolocation(self, x: float, y: float, z: float) -> tuple[float, float, float]:
        """Latitude and longitude in degrees, and altitude."""
        if not self._is_mercator:
            import carla

            place = self._map.transform_to_geolocation(carla.Location(x, y, z))
            return place.latitude, place.longitude, place.altitude
        origin_latitude, origin_longitude = map(math.radians, self._origin)
        radius = EARTH_RADIUS * math.cos(origin_latitude)
        northing = math.asinh(math.tan(origin_latitude)) - y / radius
        latitude = math.asin(math.tanh(northing))
        return math.degrees(latitude), math.degrees(origin_longitude + x / radius), z
