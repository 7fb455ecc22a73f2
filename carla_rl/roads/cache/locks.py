"""Lets one process at a time make a file of the cache."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from carla_rl import files

POLL_SECONDS = 0.05
QUIET_SECONDS = 3.0  # a job that ends within this time is not mentioned


@contextlib.contextmanager
def sole_writer(path: Path, job: str) -> Iterator[None]:
    """Waits for any other process that makes `path`. The system frees the lock of one that is killed.

    `job` is for the message, as in "compiling Town12". Raises an OSError if the folder cannot be written.
    """
    lock_path = path.with_name(f".{path.name}.lock")
    deadline = time.monotonic() + QUIET_SECONDS
    held = files.lock(lock_path)
    while held is None and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        held = files.lock(lock_path)
    if held is None:
        print(f"Waiting for another process, which is {job}.", file=sys.stderr)
        held = files.lock(lock_path, wait=True)
    assert held is not None
    with held:
        files.remove_partials(path)
        yield


@functools.cache  # says it once
def note_no_cache(folder: Path, reason: str | None) -> None:
    print(
        f"note: cannot write to {folder}: {reason}. Maps are compiled anew each time. To cache them, set "
        "CARLA_RL_HOME to a folder that you can write to.",
        file=sys.stderr,
    )
