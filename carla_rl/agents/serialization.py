"""Named arrays with JSON metadata, as safetensors bytes: opening them runs no code. Does not import torch."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from carla_rl.errors import CarlaRLError
from carla_rl.files import check_format

FORMATS = {"policy": 2, "learner": 1, "actor": 1}
"""The newest version of each kind. A policy needs 2 only for the user's code or for discrete actions."""

KEY = "carla_rl"  # the one metadata entry; it holds JSON

_HEADER_START = 8  # a safetensors file is the header's length in 8 bytes, the header in JSON, then the arrays


def encode(kind: str, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> bytes:
    """`kind` is a key of FORMATS. It is stored with its format version and a checksum of the arrays."""
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    version = FORMATS[kind]
    if kind == "policy" and "code" not in metadata and not metadata.get("layout", {}).get("discrete"):
        version = 1
    header = {**metadata, "kind": kind, "format": version, "checksum": _checksum(arrays)}
    return safetensors.numpy.save(arrays, {KEY: json.dumps(header)})


def decode(kind: str, data: bytes, source: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and metadata, or an error that says whether `source` is damaged or another kind of file."""
    wrong_kind = CarlaRLError(
        f"{source} is not a carla_rl {kind}. Give a run folder, or a file from its policies/ folder."
    )
    damaged = CarlaRLError(f"{source} is damaged or cut short. Copy it again, or use another {kind} of that run.")
    if data and not data.startswith(b"{", _HEADER_START):
        has_our_key = KEY.encode() in data[:4096]
        is_zeroed = not any(data[:16])
        raise damaged if has_our_key or is_zeroed else wrong_kind
    try:
        metadata = _read_metadata(data)
        if metadata.get("kind") != kind:
            raise wrong_kind
        check_format(metadata.get("format"), FORMATS[kind], source)
        arrays = safetensors.numpy.load(data)
    except (ValueError, TypeError, AttributeError, KeyError, safetensors.SafetensorError):
        raise damaged from None
    if metadata.pop("checksum", None) != _checksum(arrays):
        raise damaged
    return arrays, metadata


def _read_metadata(data: bytes) -> dict[str, Any]:
    """The safetensors library reads metadata only from a file on disk, not from bytes."""
    header_length = int.from_bytes(data[:_HEADER_START], "little")
    header = json.loads(data[_HEADER_START : _HEADER_START + header_length])
    entries = header.get("__metadata__") or {}
    return json.loads(entries.get(KEY, "{}"))


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum
