"""The limits on memory and CPU time that a container or a cluster job puts on this process, under cgroup v1 or v2.

A group is bound by its ancestors' limits as well as its own. Slurm, for one, limits the job and puts the process two
groups further down. Under v1 each controller has a hierarchy of its own, and a hybrid system mounts v2 beside those.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")  # where /proc and the mount points are found
UNIFIED = ""  # v2's list of controllers in /proc/self/cgroup


def memory_limit() -> int | None:
    """In bytes. Under v1, no limit reads as a huge one."""
    limits = []
    for folder in _folders(UNIFIED):
        limits += _numbers(folder / "memory.max")
        limits += _numbers(folder / "memory.high")  # above this, the kernel all but stops the process
    for folder in _folders("memory"):
        limits += _numbers(folder / "memory.limit_in_bytes")
        # This one includes the ancestors that a container cannot see.
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", _read(folder / "memory.stat"), re.M))
    return min(limits, default=None)


def cpu_limit() -> float | None:
    """In cores."""
    settings = [_numbers(folder / "cpu.max") for folder in _folders(UNIFIED)]
    for folder in _folders("cpu"):
        settings.append(_numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us"))
    quotas_and_periods = [numbers for numbers in settings if len(numbers) == 2]
    return min((quota / period for quota, period in quotas_and_periods), default=None)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Leaves out `max` and `-1`, which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _folders(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its visible ancestors, in the controller's hierarchy."""
    group = _own_group(controller)
    if group is None:
        return
    for mounted_group, mount_point in _mounts(controller):
        below = _locate(group, mounted_group, mount_point)
        if below is not None:
            yield from (mount_point / folder for folder in (below, *below.parents))


def _own_group(controller: str) -> PurePosixPath | None:
    for controllers, group in re.findall(r"^\d+:([^:]*):(/.*)$", _read(ROOT / "proc/self/cgroup"), re.M):
        if controller in controllers.split(","):
            return PurePosixPath(group)
    return None


def _mounts(controller: str) -> Iterator[tuple[PurePosixPath, Path]]:
    """For each mount of the controller's hierarchy, the group at its top and its mount point."""
    pattern = r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S* (\S+)$"
    for group, mount_point, kind, options in re.findall(pattern, _read(ROOT / "proc/self/mountinfo"), re.M):
        controllers = [UNIFIED] if kind == "cgroup2" else options.split(",")
        if controller in controllers:
            yield PurePosixPath(_unescape(group)), ROOT / _unescape(mount_point)


def _unescape(field: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _locate(group: PurePosixPath, mounted_group: PurePosixPath, mount_point: Path) -> PurePosixPath | None:
    """The group's path below the mount point, or None if the mount does not show it."""
    if group.is_relative_to(mounted_group):
        below = group.relative_to(mounted_group)
        return None if ".." in below.parts else below
    # A mount from outside our cgroup namespace reads `/../..`, which tells only how deep the namespace's root lies.
    levels = mounted_group.parts[1:]
    if set(levels) == {".."}:
        for namespace_root in mount_point.glob("/".join("*" for _ in levels)):
            folder = namespace_root / group.relative_to("/")
            if os.getpid() in _numbers(folder / "cgroup.procs"):
                return PurePosixPath(folder.relative_to(mount_point))
    return None
