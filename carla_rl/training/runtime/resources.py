"""What this machine offers: cores, memory and GPUs. Importing it loads no torch."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import sys

import psutil

from carla_rl.training.runtime import cgroups
from carla_rl.training.runtime.devices import choose_devices

__all__ = ["choose_devices", "cores", "end_with_parent", "keep_freed_memory", "memory", "name_process"]

# From malloc.h and prctl.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15

CORES_VARIABLE = "CARLA_RL_CORES"  # by which a sweep gives each run its share


def cores() -> int:
    """CPU cores that this run may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = os.environ.get(CORES_VARIABLE, "")
    if share.isdecimal():
        count = min(count, max(int(share), 1))
    limit = cgroups.cpu_limit()
    return count if limit is None else min(count, math.ceil(limit))


def memory() -> int:
    """Bytes that this run may use."""
    total = psutil.virtual_memory().total
    limit = cgroups.memory_limit()
    return total if limit is None else min(total, limit)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping each large array when it is freed, and faulting its pages in again for the next."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(M_MMAP_THRESHOLD, 32 << 20)
            mallopt(M_TRIM_THRESHOLD, 512 << 20)


def name_process(name: str) -> None:
    """For `top` and `ps`. All forks of one process have the same command line."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode())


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
