"""Which build of torch suits this machine's NVIDIA driver and GPUs.

launch/_venv.sh runs this file as a script before anything is installed, so it imports only the standard library. It
prints pip's arguments for that build.
"""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
from collections.abc import Collection
from typing import NamedTuple

INDEX = "https://download.pytorch.org/whl"


class Build(NamedTuple):
    version: str
    variant: str
    min_driver: int
    min_capability: float
    max_capability: float  # a kernel also runs on the later GPUs of its major version

    @property
    def release(self) -> str:
        return f"{self.version}+{self.variant}"

    @property
    def pip_arguments(self) -> list[str]:
        return [f"torch=={self.release}", "--index-url", f"{INDEX}/{self.variant}"]

    def has_kernels_for(self, capability: float | None) -> bool:
        return capability is None or self.min_capability <= capability <= self.max_capability


# In order of preference. The capabilities are those of PYTORCH_RELEASES_CODE_CC in torch/cuda/__init__.py, and the
# drivers are NVIDIA's minimum for each major version of CUDA.
ON_PYPI = Build("2.13.0", "cu130", min_driver=580, min_capability=7.5, max_capability=12.9)
BUILDS = (
    ON_PYPI,
    Build("2.13.0", "cu126", min_driver=525, min_capability=5.0, max_capability=9.9),
    Build("2.13.0", "cu129", min_driver=525, min_capability=7.5, max_capability=12.9),
    Build("2.7.1", "cu118", min_driver=450, min_capability=5.0, max_capability=9.9),  # the last for CUDA 11
)


class Hardware(NamedTuple):
    driver: int  # its major version
    capabilities: dict[int, float | None]  # by GPU index; an old driver does not report them

    def __str__(self) -> str:
        known = sorted({capability for capability in self.capabilities.values() if capability is not None})
        if not known:
            return f"driver {self.driver}"
        return f"driver {self.driver} and compute capability {', '.join(map(str, known))}"

    def best_build(self) -> Build | None:
        """The one that runs on the most GPUs, or None if none runs on any."""

        def gpus_served(build: Build) -> int:
            if self.driver < build.min_driver:
                return 0
            return sum(map(build.has_kernels_for, self.capabilities.values()))

        best = max(BUILDS, key=gpus_served)
        return best if gpus_served(best) else None


def _query(field: str) -> dict[int, float]:
    """A number from nvidia-smi for each GPU that reports it, by index."""
    command = ["nvidia-smi", f"--query-gpu=index,{field}", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    return {int(index): float(value) for index, value in re.findall(r"^(\d+), (\d+\.\d+)", output, re.M)}


def read_hardware(indices: Collection[int] = ()) -> Hardware | None:
    """Of the GPUs with these indices in nvidia-smi, or of all. None if there is none."""
    drivers = _query("driver_version")
    if not drivers:
        return None
    capabilities = _query("compute_cap")
    return Hardware(int(min(drivers.values())), {index: capabilities.get(index) for index in indices or drivers})


def remedy(installed_release: str, visible: Collection[int] = (), failed: Collection[int] = ()) -> str:
    """What to do when torch, such as `2.13.0+cu130`, cannot use the visible GPUs, or the failed ones among them.

    Both are indices in nvidia-smi. A command comes last, so that it is easy to copy.
    """
    hardware = read_hardware(visible)
    if hardware is None:
        return "Check that `nvidia-smi` works, and choose a build of torch at https://pytorch.org/get-started"
    build = hardware.best_build()
    if build is None:
        if hardware.driver < min(build.min_driver for build in BUILDS):
            return f"No supported torch runs on {hardware}. Update the NVIDIA driver."
        return f"We know of no build of torch for {hardware}. Look for one at https://pytorch.org/get-started"
    if failed and not any(build.has_kernels_for(hardware.capabilities[index]) for index in failed):
        return (
            f"No one build of torch runs on all GPUs with {hardware}. For one that suits a GPU that failed, name "
            "only that GPU in CUDA_VISIBLE_DEVICES and run `carla-rl doctor`."
        )
    command = shlex.join([sys.executable, "-m", "pip", "install", "--force-reinstall", *build.pip_arguments])
    if build.release == installed_release:
        return (
            f"This is the right build for {hardware}, so check the GPU with `nvidia-smi`, and LD_LIBRARY_PATH for "
            f"other CUDA libraries. To repair the installation, run: {command}"
        )
    return f"For {hardware}, run: {command}"


def main() -> None:
    hardware = read_hardware()
    build = hardware.best_build() if hardware else None
    if build is None or build == ON_PYPI:
        print(f"torch=={ON_PYPI.version}")  # from pip's own index, which may be a mirror
    else:
        print(f"Choosing torch {build.release} for {hardware}", file=sys.stderr)
        print(*build.pip_arguments)


if __name__ == "__main__":
    main()
