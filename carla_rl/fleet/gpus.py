"""The machine's NVIDIA GPUs, as the driver reports them, and those that CUDA_VISIBLE_DEVICES leaves to us.

A GPU's index is its number in nvidia-smi. Its ordinal is its place among the visible ones, which `--gpus` counts.
"""

from __future__ import annotations

import dataclasses
import os
import re
import subprocess
from collections.abc import Iterable, Sequence

from carla_rl.errors import CarlaRLError

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_FIELDS = ("index", "uuid", "memory.used", "memory.total", "utilization.gpu", "name")
_QUERY = ["nvidia-smi", f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
_TIMEOUT_SECONDS = 20


@dataclasses.dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str = ""
    name: str = ""
    load: float = 0.0  # the share of memory in use plus the share of time it is busy


def query_driver() -> tuple[list[Gpu], str]:
    """The installed GPUs, and the complaint of an `nvidia-smi` that exists and lists none."""
    try:
        result = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except OSError:
        return [], ""
    except subprocess.TimeoutExpired:
        return [], f"it did not answer within {_TIMEOUT_SECONDS} s"
    gpus = []
    for line in result.stdout.splitlines():  # whatever the status, since one failed GPU leaves the others usable
        fields = line.split(", ", len(_FIELDS) - 1)  # the name may contain a comma
        if len(fields) != len(_FIELDS) or not fields[0].isdigit():
            continue
        index, uuid, memory_used, memory_total, utilization, name = fields
        memory_share = _number(memory_used) / max(_number(memory_total), 1)
        gpus.append(Gpu(int(index), uuid, name, load=memory_share + _number(utilization) / 100))
    if gpus or not result.returncode:
        return gpus, ""
    first_line = (result.stdout + result.stderr).strip().partition("\n")[0]
    return [], first_line.rstrip(".") or f"status {result.returncode}"


def _number(field: str) -> int:
    """0 for a field that reads `[N/A]`."""
    return int(field) if field.isdigit() else 0


def is_restricted() -> bool:
    return VISIBLE_VARIABLE in os.environ


def visibility() -> str:
    """The variable and its value, for messages."""
    return f"{VISIBLE_VARIABLE}='{os.environ.get(VISIBLE_VARIABLE, '')}'"


def mig_is_selected() -> bool:
    """Whether the variable names a slice of a GPU. CUDA can use one, but `visible_gpus` does not list it."""
    return os.environ.get(VISIBLE_VARIABLE, "").startswith("MIG-")


def visible_gpus(installed: Sequence[Gpu]) -> list[Gpu]:
    """By ordinal. As in CUDA, the list ends before an entry that names no GPU, such as -1, and a repeat empties it."""
    if not is_restricted():
        return list(installed)
    visible: list[Gpu] = []
    for entry in os.environ[VISIBLE_VARIABLE].split(","):
        matches = [gpu for gpu in installed if _names(entry.strip(), gpu)]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    return visible


def _names(entry: str, gpu: Gpu) -> bool:
    """An entry starts with an index, or is the start of a UUID."""
    index = re.match(r"\+?\d+", entry)
    if index:
        return int(index[0]) == gpu.index
    return entry.startswith("GPU-") and gpu.uuid.startswith(entry)


def check_ordinals(ordinals: Iterable[int], count: int) -> None:
    for ordinal in ordinals:
        if not 0 <= ordinal < count:
            source = f"{visibility()} leaves" if is_restricted() else "this machine has"
            remedy = f"Choose from {', '.join(map(str, range(count)))}." if count else "Leave out --gpus."
            raise CarlaRLError(f"there is no GPU {ordinal}: {source} {count}, numbered from 0. {remedy}")
