"""The command that starts each kind of server."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from carla_rl.errors import NO_CLIENT, CarlaRLError
from carla_rl.files import expand_path
from carla_rl.fleet.gpus import Gpu
from carla_rl.fleet.record import ServerEntry, ServerKind
from carla_rl.sim.carla.versions import client_version

LAUNCHER = "CarlaUE4.sh"
DEFAULT_VERSION = "0.9.16"


def docker_image() -> str:
    """CARLA_RL_IMAGE, or else the official image of the installed client's version."""
    return os.environ.get("CARLA_RL_IMAGE") or f"carlasim/carla:{client_version() or DEFAULT_VERSION}"


def unreal_launcher() -> Path:
    root = expand_path(os.environ["CARLA_ROOT"]).absolute()
    launcher = root / LAUNCHER
    if not launcher.is_file():
        raise CarlaRLError(
            f"CARLA_ROOT is {root}, which has no {LAUNCHER}. Point it at an unpacked CARLA 0.9.15 or 0.9.16, or use "
            "--lite or --docker."
        )
    if not os.access(launcher, os.X_OK):
        raise CarlaRLError(f"{launcher} is not executable. Run: chmod +x {launcher}")
    return launcher


def check_prerequisites(kind: ServerKind) -> None:
    """Raises an error if this kind of server cannot be used on this machine."""
    if kind == "lite" and importlib.util.find_spec("carla") is None:
        raise CarlaRLError(f"a server is of no use here: {NO_CLIENT}. The built-in simulator needs none.")
    if kind == "docker" and shutil.which("docker") is None:
        raise CarlaRLError("--docker needs the `docker` command, which was not found. Install Docker, or use --lite.")
    if kind == "unreal" and os.geteuid() == 0:
        raise CarlaRLError("Unreal refuses to run as root. Run this as an ordinary user, or use --docker or --lite.")


def plan_server(
    kind: ServerKind, port: int, gpu: Gpu | None, renders: bool, extra_arguments: Sequence[str]
) -> ServerEntry:
    """The entry of a server that has not been started yet. `extra_arguments` are appended to its own."""
    if kind == "lite":
        command = [sys.executable, "-m", "carla_rl.server", "--port", str(port), *extra_arguments]
        return ServerEntry(kind, port, command, _map_environment(), renders=renders)
    render_flag = "-RenderOffScreen" if renders else "-nullrhi"
    arguments = [f"-carla-rpc-port={port}", render_flag, "-nosound", *extra_arguments]
    renders = has_renderer(arguments)
    command = _unreal_command(arguments, gpu) if kind == "unreal" else _docker_command(arguments, gpu, renders)
    return ServerEntry(kind, port, command, gpu=gpu.index if gpu else None, renders=renders)


def has_renderer(arguments: Sequence[str]) -> bool:
    """Whether Unreal renders when it is given these arguments."""
    return "-nullrhi" not in map(str.lower, arguments)


def _map_environment() -> dict[str, str]:
    """The variables by which a lite server finds towns, with absolute paths, so that a restart finds the same ones."""
    environment = {}
    for name in ("CARLA_RL_MAPS", "CARLA_ROOT"):
        folders = os.environ.get(name, "").split(os.pathsep)
        absolute = [str(expand_path(folder).absolute()) for folder in folders if folder]
        environment[name] = os.pathsep.join(absolute)
    return environment


def _unreal_command(arguments: Sequence[str], gpu: Gpu | None) -> list[str]:
    command = [str(unreal_launcher()), *arguments]
    if gpu is not None:
        command.append(f"-graphicsadapter={gpu.index}")  # Vulkan knows nothing of CUDA_VISIBLE_DEVICES
    return command


def _docker_command(arguments: Sequence[str], gpu: Gpu | None, renders: bool) -> list[str]:
    command = ["docker", "run", "--detach", "--net=host"]  # not --rm, which would delete the log of a crash
    if renders or gpu is not None:
        # Inside a cluster job, nvidia-smi may number the GPUs differently from Docker's daemon.
        devices = "all" if gpu is None else gpu.uuid or gpu.index
        command += [
            "--runtime=nvidia",
            f"--env=NVIDIA_VISIBLE_DEVICES={devices}",
            "--env=NVIDIA_DRIVER_CAPABILITIES=all",
        ]
    return [*command, docker_image(), "bash", LAUNCHER, *arguments]
