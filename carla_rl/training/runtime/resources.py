"""What this machine offers: cores, memory and GPUs. Importing it loads no torch."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.fleet.gpus import installed_gpus

# From malloc.h and prctl.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
PR_SET_PDEATHSIG = 1

CUDA_REMEDY = (
    "Install a CUDA build of torch that suits the driver (compare `nvidia-smi` with https://pytorch.org/get-started), "
    "and check CUDA_VISIBLE_DEVICES."
)


def _cgroup_limit(*names: str) -> list[int]:
    """The numbers in the first of these limits that is set on this process's container or cluster job."""
    root = Path("/sys/fs/cgroup")
    own = root
    with contextlib.suppress(OSError):
        last_entry = Path("/proc/self/cgroup").read_text().split("\n")[-2]
        own = root / last_entry.rpartition(":/")[2]
    depth = len(own.parts) - len(root.parts)
    for folder in (own, *own.parents[:depth]):
        for name in names:
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit
                return [int(word) for word in (folder / name).read_text().split()]
    return []


def cores() -> int:
    """CPU cores that this run may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = _cgroup_limit("cpu.max")
    if not limit:
        return count
    quota, period = limit
    return min(count, math.ceil(quota / period))


def memory() -> int:
    """Bytes that this run may use."""
    return min([psutil.virtual_memory().total, *_cgroup_limit("memory.max", "memory/memory.limit_in_bytes")])


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large array when it is freed, and faulting its pages in again for the next."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_MMAP_THRESHOLD, 32 << 20)
            mallopt(M_TRIM_THRESHOLD, 512 << 20)


def end_with_parent() -> None:
    """Has the kernel end this process 10 s after the thread that started it, which leaves time to tidy up.

    No Python code can do this: the `carla` client holds the interpreter's lock while it waits for a frozen server.
    So the parent's death sends SIGUSR1, whose handler is C's `alarm`, which takes the signal's number as seconds.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        libc.signal(signal.SIGUSR1, libc.alarm)
        libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGUSR1))


def usable_gpus() -> int:
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number them as nvidia-smi does
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def choose_devices(device: str, gpus: Sequence[int], learners: int, warn: Callable[[str], None]) -> tuple[str, ...]:
    """`cpu` or `cuda:N` for each learner. Without a number, the least loaded of the GPUs that torch can see."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise CarlaRLError(unknown("device", device, ("auto", "cpu", "cuda", "cuda:N")))
    if gpus and device not in ("auto", "cuda"):
        raise CarlaRLError(f"--gpus cannot go with --device {device}. Leave out one of them.")
    if device == "cpu":
        return ("cpu",) * learners
    installed = installed_gpus()
    gpu_required = device != "auto" or bool(gpus)
    count = usable_gpus() if installed or gpu_required else 0
    if not count:
        problem = "none was found. Use --device cpu."
        if installed:
            problem = f"torch cannot use this machine's {len(installed)} GPU(s). {CUDA_REMEDY}"
        if gpu_required:
            raise CarlaRLError(f"a GPU was asked for, but {problem}")
        if installed:
            warn(f"WARNING: training on the CPU, because {problem}")
        return ("cpu",) * learners

    if ":" in device:
        candidates = [int(device.removeprefix("cuda:"))]
    elif gpus:
        candidates = sorted(set(gpus))
    else:
        candidates = list(range(count))
    for gpu in candidates:
        if not 0 <= gpu < count:
            raise CarlaRLError(f"there is no GPU {gpu}: torch sees {count}, numbered from 0. Choose one of those.")
    if learners > len(candidates):
        raise CarlaRLError(f"{learners} learners need a GPU each, and have {len(candidates)}. Lower --learners.")

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(i) for i in range(count)]

    def load(ordinal: int) -> float:
        name = names[ordinal]
        return next((gpu.load for gpu in installed if str(gpu.index) == name or gpu.uuid.startswith(name)), 0.0)

    return tuple(f"cuda:{gpu}" for gpu in sorted(candidates, key=load)[:learners])
