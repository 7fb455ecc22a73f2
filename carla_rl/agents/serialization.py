"""Named arrays with a description, as safetensors bytes: opening them runs no code. Loads without torch."""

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

FORMATS = {"policy": 1, "learner": 1, "actor": 1}
KEY = "carla_rl"  # the one metadata entry; it holds JSON


def encode(kind: str, arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> bytes:
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    header = {**notes, "kind": kind, "format": FORMATS[kind], "checksum": _checksum(arrays)}
    return safetensors.numpy.save(arrays, {KEY: json.dumps(header)})


def decode(kind: str, data: bytes, source: str) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and notes, or an error that says whether `source` is damaged or something else altogether."""
    foreign = CarlaRLError(
        f"{source} is not a carla_rl {kind}. Give a run folder, or a file from its policies/ folder."
    )
    damaged = CarlaRLError(f"{source} is damaged or cut short. Copy it again, or use another {kind} of that run.")
    if data and data[8:9] != b"{":
        raise damaged if KEY.encode() in data[:4096] or not any(data[:16]) else foreign
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        notes = json.loads((header.get("__metadata__") or {}).get(KEY, "{}"))
        if notes.get("kind") != kind:
            raise foreign
        check_format(notes.get("format"), FORMATS[kind], source)
        arrays = safetensors.numpy.load(data)
    except (ValueError, TypeError, AttributeError, KeyError, safetensors.SafetensorError):
        raise damaged from None
    if notes.pop("checksum", None) != _checksum(arrays):
        raise damaged
    return arrays, notes


def _checksum(arrays: Mapping[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum
