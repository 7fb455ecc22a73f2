"""The machine's NVIDIA GPUs, as the driver reports them."""

from __future__ import annotations

import dataclasses
import subprocess

_FIELDS = ("index", "uuid", "memory.used", "memory.total", "utilization.gpu", "name")
_QUERY = ["nvidia-smi", f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]


@dataclasses.dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    load: float  # the share of memory in use plus the share of time it is busy


def installed_gpus() -> list[Gpu]:
    """Empty if `nvidia-smi` is missing or fails."""
    try:
        result = subprocess.run(_QUERY, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for line in result.stdout.splitlines():
        fields = line.split(", ", len(_FIELDS) - 1)  # the name may contain a comma
        if len(fields) != len(_FIELDS) or not fields[0].isdigit():
            continue
        index, uuid, memory_used, memory_total, utilization, name = fields
        memory_share = _number(memory_used) / max(_number(memory_total), 1)
        gpus.append(Gpu(int(index), uuid, name, load=memory_share + _number(utilization) / 100))
    return gpus


def _number(field: str) -> int:
    """0 for a field that reads `[N/A]`."""
    return int(field) if field.isdigit() else 0
