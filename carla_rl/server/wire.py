"""CARLA's wire formats. RPCs are MessagePack; stream messages are packed little-endian structs."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

MAX_REQUEST_BYTES = 128 << 20  # enough for the OpenDRIVE of Town13, the largest of CARLA's
EPISODE_STREAM = 1  # the id of the stream that carries a world snapshot at each tick
COLLISION_SENSOR = 0  # the sensor type of a collision event
MAP_CHANGED = 1  # a flag of a snapshot
BOOL, INT, FLOAT, STRING, COLOUR = range(5)  # attribute types, as 0.9.15 numbers them

Transform = list[list[float]]
"""[[x, y, z], [pitch, yaw, roll]], in metres and degrees."""

ZERO_VECTOR = [0.0, 0.0, 0.0]
IDENTITY: Transform = [ZERO_VECTOR, ZERO_VECTOR]

_REQUEST = 0  # MessagePack-RPC's message types
_RESPONSE = 1
_ARRAY_OF_FOUR = 0x94  # the MessagePack byte with which every request begins
_LENGTH_PREFIX_BYTES = 4
_SENSOR_HEADER = struct.Struct("<IQQd6f")  # message length, sensor type, frame, elapsed seconds, transform
_SNAPSHOT_HEADER = struct.Struct("<Qdf4i")  # episode id, platform time, delta seconds, map origin, flags
_ACTOR_HEADER = struct.Struct("<IB6f")  # how an ACTOR_SNAPSHOT begins: id, active, transform

_ACTOR_SNAPSHOT_FIELDS = {  # name: (type, byte offset)
    "id": ("<u4", 0),
    "active": ("u1", 4),
    # Location, rotation, velocity, angular velocity (degrees a second) and acceleration.
    "kinematics": (("<f4", 15), 5),
    # A C union, which all the fields below overlay.
    "type_dependent": (("u1", 54), 65),
    # For a vehicle:
    "throttle": ("<f4", 65),
    "steer": ("<f4", 69),
    "brake": ("<f4", 73),
    "hand_brake": ("?", 77),
    "reverse": ("?", 78),
    "manual_gear_shift": ("?", 79),
    "gear": ("<i4", 80),
    "speed_limit": ("<f4", 84),
    "traffic_light_state": ("u1", 88),
    "at_traffic_light": ("?", 89),
    "traffic_light_id": ("<u4", 90),
    # For a walker:
    "walker_control": (("<f4", 4), 65),  # direction and speed
    # For a traffic light; a sign has only the first:
    "signal_id": ("S32", 65),
    "times": (("<f4", 4), 97),  # green, yellow, red and elapsed seconds
    "pole_index": ("<u4", 113),
    "frozen": ("?", 117),
    "state": ("u1", 118),
}
ACTOR_SNAPSHOT = np.dtype(_ACTOR_SNAPSHOT_FIELDS)  # type: ignore[call-overload]
"""One actor in a world snapshot."""


class ProtocolError(Exception):
    """The peer does not speak the protocol; its connection is closed."""


class RpcError(Exception):
    """An RPC failed; the client raises a RuntimeError with this text."""


@dataclasses.dataclass(frozen=True)
class ProtocolVersion:
    """What differs between client releases. A client does not say which it is, so a server is started for one."""

    version: str
    snapshot_sensor_type: int  # in the header of the episode stream's messages
    attribute_type_offset: int  # added to BOOL, INT and the rest
    has_plain_mercator: bool  # whether GNSS ignores the projection that a map names


PROTOCOLS = {
    "0.9.15": ProtocolVersion("0.9.15", snapshot_sensor_type=16, attribute_type_offset=0, has_plain_mercator=True),
    "0.9.16": ProtocolVersion("0.9.16", snapshot_sensor_type=17, attribute_type_offset=1, has_plain_mercator=False),
}
LATEST_PROTOCOL = PROTOCOLS["0.9.16"]


class Request(NamedTuple):
    id: int
    method: str
    arguments: list[Any]
    blocking: bool = True  # whether the client waits for the response


class RequestDecoder:
    """Splits the bytes of one connection into requests."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(max_buffer_size=MAX_REQUEST_BYTES, max_array_len=20_000, max_map_len=0)
        self._bytes_fed = 0
        self._bytes_decoded = 0

    def feed(self, data: bytes) -> Iterator[Request]:
        """Yields each request that `data` completes."""
        data_offset = self._bytes_fed
        self._bytes_fed += len(data)
        try:
            self._unpacker.feed(data)
            while self._bytes_decoded < self._bytes_fed:
                start = self._bytes_decoded - data_offset  # negative if the request began in earlier data
                if start >= 0 and data[start] != _ARRAY_OF_FOUR:
                    raise ProtocolError("it is not a request")
                message = self._unpacker.unpack()
                self._bytes_decoded = self._unpacker.tell()
                yield _parse_request(message)
        except msgpack.OutOfData:
            if self._bytes_fed - self._bytes_decoded > MAX_REQUEST_BYTES:
                raise ProtocolError("it is too large") from None
        except msgpack.BufferFull:
            raise ProtocolError("it is too large") from None
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            raise ProtocolError(f"it is not valid MessagePack ({error})") from None


def _parse_request(message: Any) -> Request:
    match message:
        case [message_type, int(request_id), str(method), [[bool(asynchronous)], *arguments]]:
            if message_type == _REQUEST:
                return Request(request_id, method, arguments, not asynchronous)
    raise ProtocolError("it is not a request")


def reply(request_id: int, result: Any) -> bytes:
    return bytes(msgpack.packb([_RESPONSE, request_id, None, result]))


def transport_error(request_id: int, text: str) -> bytes:
    """An error of MessagePack-RPC itself. CARLA's own errors travel inside a `reply`."""
    return bytes(msgpack.packb([_RESPONSE, request_id, text, None]))


def success(value: Any) -> list[Any]:
    """CARLA's `Response<T>`, holding a value."""
    return [[1, value]]


def failure(error: Exception) -> list[Any]:
    """CARLA's `Response<T>`, holding an error."""
    return [[0, [str(error)]]]


def void_response(error: Exception | None = None) -> list[Any]:
    """CARLA's `Response<void>`, which is an optional error."""
    return [[False]] if error is None else [[True, [str(error)]]]


def stream_token(stream_id: int, port: int) -> bytes:
    """Tells the client to fetch a stream over TCP from the host it already uses."""
    tcp = 1
    no_address = 0
    return struct.pack("<IHBB16x", stream_id, port, tcp, no_address)


def sensor_message(sensor_type: int, frame: int, elapsed_seconds: float, transform: Transform, payload: bytes) -> bytes:
    location, rotation = transform
    length = _SENSOR_HEADER.size - _LENGTH_PREFIX_BYTES + len(payload)
    return _SENSOR_HEADER.pack(length, sensor_type, frame, elapsed_seconds, *location, *rotation) + payload


def world_snapshot(
    episode_id: int, platform_time: float, delta_seconds: float, flags: int, actor_snapshots: Sequence[bytes]
) -> bytes:
    """The payload of a message on the episode stream."""
    map_origin = (0, 0, 0)
    header = _SNAPSHOT_HEADER.pack(episode_id, platform_time, delta_seconds, *map_origin, flags)
    return header + b"".join(actor_snapshots)


def static_actor_snapshot(actor_id: int, transform: Transform) -> bytes:
    """An ACTOR_SNAPSHOT that has a transform and nothing else."""
    location, rotation = transform
    return _ACTOR_HEADER.pack(actor_id, True, *location, *rotation).ljust(ACTOR_SNAPSHOT.itemsize, b"\0")


def pack_active(snapshots: np.ndarray) -> bytes:
    """The bytes of the active ones in an array of ACTOR_SNAPSHOT."""
    return snapshots.view(f"V{ACTOR_SNAPSHOT.itemsize}")[snapshots["active"] > 0].tobytes()
