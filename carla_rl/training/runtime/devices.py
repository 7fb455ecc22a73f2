"""Chooses each learner's device, and explains why a GPU cannot be used. Importing it loads no torch.

GPUs are numbered as torch numbers them: from 0, among those that CUDA_VISIBLE_DEVICES leaves.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal

from carla_rl.errors import CarlaRLError, unknown
from carla_rl.fleet import gpus as nvidia
from carla_rl.training.runtime import gpu_probe, torch_builds
from carla_rl.training.runtime.gpu_probe import Probe

DRIVER_DEVICE = Path("/dev/nvidiactl")  # a container may have this and no nvidia-smi
BUSY_REMEDY = "Wait for the programs that `nvidia-smi` shows there, or choose another GPU with --gpus."


@dataclasses.dataclass(frozen=True)
class Survey:
    """What torch makes of this machine's GPUs, before any kernel has run."""

    # `absent`: there is no GPU. `unavailable`: they are hidden, or there is no driver. `unusable`: torch is at fault.
    state: Literal["listed", "absent", "unavailable", "unusable"]
    problem: str = ""  # with its remedy
    count: int = 0
    visible: Sequence[nvidia.Gpu] = ()  # by ordinal; shorter than `count` where nvidia-smi cannot tell

    def load(self, ordinal: int) -> float:
        return self.visible[ordinal].load if ordinal < len(self.visible) else 0.0

    def explain(self, failures: Mapping[int, Probe]) -> str:
        """Why these GPUs ran no kernel, and the remedy."""
        by_error: dict[str, list[str]] = {}
        for ordinal, probe in sorted(failures.items()):
            name = self.visible[ordinal].name if ordinal < len(self.visible) else probe.name
            by_error.setdefault(probe.error, []).append(f"GPU {ordinal} ({name})" if name else f"GPU {ordinal}")
        sentences = [f"torch cannot run on {', '.join(names)}: {error}." for error, names in by_error.items()]
        if any(probe.busy for probe in failures.values()):
            sentences.append(BUSY_REMEDY)
        broken = [ordinal for ordinal, probe in failures.items() if not probe.busy]
        if broken:
            indices = [gpu.index for gpu in self.visible]
            failed = [index for ordinal, index in enumerate(indices) if ordinal in broken]
            release = max(probe.release for probe in failures.values())  # a crash leaves it empty
            sentences.append(torch_builds.remedy(release, indices, failed))
        return " ".join(sentences)


def survey(always_ask_torch: bool) -> Survey:
    """Asking torch takes seconds, so with no sign of an NVIDIA driver it is done only on request."""
    installed, driver_error = nvidia.query_driver()
    visible = nvidia.visible_gpus(installed)
    if installed and not visible and not nvidia.mig_is_selected():
        problem = f"{nvidia.visibility()} hides this machine's {len(installed)} GPU(s). Change or unset it to use them."
        return Survey("unavailable", problem)
    if not (installed or driver_error or DRIVER_DEVICE.exists() or always_ask_torch):
        return Survey("absent")
    probe = gpu_probe.list_gpus()
    if probe.num_gpus:
        return Survey("listed", count=probe.num_gpus, visible=visible)
    if installed:
        cause = probe.error or "it lists none"
        remedy = torch_builds.remedy(probe.release, [gpu.index for gpu in visible])
        return Survey("unusable", f"torch cannot use this machine's {len(installed)} GPU(s): {cause}. {remedy}")
    if driver_error:
        problem = f"`nvidia-smi` fails: {driver_error}. If this machine has an NVIDIA GPU, repair its driver."
        return Survey("unavailable", problem)
    return Survey("absent")


def choose_devices(device: str, gpus: Sequence[int], learners: int, warn: Callable[[str], None]) -> tuple[str, ...]:
    """`cpu` or `cuda:N` for each learner. Without a number, the least loaded of the GPUs on which kernels run."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise CarlaRLError(unknown("device", device, ("auto", "cpu", "cuda", "cuda:N")))
    if gpus and device not in ("auto", "cuda"):
        raise CarlaRLError(f"--gpus cannot go with --device {device}. Leave out one of them.")
    if device == "cpu":
        return ("cpu",) * learners
    gpu_required = device != "auto" or bool(gpus)
    machine = survey(always_ask_torch=gpu_required)
    usable: list[int] = []
    problem = machine.problem
    if machine.count:
        candidates = sorted(_candidates(device, gpus, machine.count, learners), key=machine.load)
        usable, failures = _first_usable(candidates, learners)
        problem = machine.explain(failures)

    if not usable:
        if gpu_required:
            raise CarlaRLError(f"a GPU was asked for, but {problem or 'none was found. Use --device cpu.'}")
        if problem:
            warn(f"WARNING: training on the CPU, because {problem}")
        return ("cpu",) * learners
    if len(usable) < learners:
        raise CarlaRLError(f"{learners} learners need a GPU each, and have {len(usable)}, because {problem}")
    if problem:
        warn(f"WARNING: training on GPU {', '.join(map(str, usable))}, because {problem}")
    return tuple(f"cuda:{ordinal}" for ordinal in usable)


def _candidates(device: str, gpus: Sequence[int], count: int, learners: int) -> list[int]:
    candidates = [int(device.removeprefix("cuda:"))] if ":" in device else sorted(set(gpus or range(count)))
    nvidia.check_ordinals(candidates, count)
    if learners > len(candidates):
        raise CarlaRLError(f"{learners} learners need a GPU each, and have {len(candidates)}. Lower --learners.")
    return candidates


def _first_usable(candidates: Sequence[int], wanted: int) -> tuple[list[int], dict[int, Probe]]:
    """Also returns the failures on the way. It tries no more than it must, since the others may be other people's."""
    usable: list[int] = []
    failures = {}
    while candidates and len(usable) < wanted:
        batch = candidates[: wanted - len(usable)]
        candidates = candidates[len(batch) :]
        for ordinal, probe in gpu_probe.try_gpus(batch).items():
            if probe.error:
                failures[ordinal] = probe
            else:
                usable.append(ordinal)
    return usable, failures
