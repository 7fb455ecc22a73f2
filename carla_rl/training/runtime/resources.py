"""What this machine offers: cores, memory and GPUs. Loads torch only where there may be a GPU."""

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

CUDA_REMEDY = (
    "Install a CUDA build of torch that suits the driver (compare `nvidia-smi` with https://pytorch.org/get-started), "
    "and check CUDA_VISIBLE_DEVICES."
)


def _control_group(*names: str) -> list[int]:
    """The numbers in the first of these limits that is set on this process's container or cluster job."""
    root = Path("/sys/fs/cgroup")
    own = root
    with contextlib.suppress(OSError):
        own = root / Path("/proc/self/cgroup").read_text().split("\n")[-2].rpartition(":/")[2]
    for folder in (own, *own.parents[: len(own.parts) - len(root.parts)]):
        for name in names:
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit
                return [int(word) for word in (folder / name).read_text().split()]
    return []


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _control_group("cpu.max")
    return min(count, math.ceil(quota[0] / quota[1])) if quota else count


def memory() -> int:
    """Bytes that this run may use."""
    return min([psutil.virtual_memory().total, *_control_group("memory.max", "memory/memory.limit_in_bytes")])


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large array when it is freed, and faulting its pages in again for the next."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            trim_threshold = -1
            mmap_threshold = -3
            mallopt(mmap_threshold, 32 << 20)
            mallopt(trim_threshold, 512 << 20)


def end_with_parent() -> None:
    """Has the kernel end this process 10 s after the thread that started it, which leaves time to tidy up.

    No Python code can do this: the `carla` client holds the interpreter's lock while it waits for a frozen server.
    So the parent's death sends SIGUSR1, whose handler is C's `alarm`, which takes the signal's number as seconds.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        set_parent_death_signal = 1
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        libc.signal(signal.SIGUSR1, libc.alarm)
        libc.prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGUSR1))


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
    insisted = device != "auto" or bool(gpus)
    count = usable_gpus() if installed or insisted else 0
    wanted = [int(device[5:])] if ":" in device else sorted(set(gpus)) or list(range(count))
    if not count:
        found = f"torch cannot use this machine's {len(installed)} GPU(s). {CUDA_REMEDY}"
        if insisted:
            raise CarlaRLError(
                f"a GPU was asked for, but {found if installed else 'none was found. Use --device cpu.'}"
            )
        if installed:
            warn(f"WARNING: training on the CPU, because {found}")
        return ("cpu",) * learners
    if missing := [gpu for gpu in wanted if not 0 <= gpu < count]:
        raise CarlaRLError(f"there is no GPU {missing[0]}: torch sees {count}, numbered from 0. Choose one of those.")
    if learners > len(wanted):
        raise CarlaRLError(f"{learners} learners need a GPU each, and have {len(wanted)}. Lower --learners.")

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else [str(i) for i in range(count)]

    def load(ordinal: int) -> float:
        name = names[ordinal]
        return next((gpu.load for gpu in installed if str(gpu.index) == name or gpu.uuid.startswith(name)), 0.0)

    return tuple(f"cuda:{gpu}" for gpu in sorted(wanted, key=load)[:learners])
