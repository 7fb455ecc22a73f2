"""The command that starts each kind of server."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from carla_rl.errors import NO_CLIENT, CarlaRLError
from carla_rl.fleet.record import Entry, Kind
from carla_rl.sim.carla.versions import client_version

LAUNCHER = "CarlaUE4.sh"


def image() -> str:
    return os.environ.get("CARLA_RL_IMAGE") or f"carlasim/carla:{client_version() or '0.9.16'}"


def launcher() -> Path:
    root = Path(os.environ["CARLA_ROOT"]).expanduser().absolute()
    if not (root / LAUNCHER).is_file():
        raise CarlaRLError(
            f"CARLA_ROOT is {root}, which has no {LAUNCHER}. Point it at an unpacked CARLA 0.9.15 or 0.9.16, or use "
            "--lite or --docker."
        )
    if not os.access(root / LAUNCHER, os.X_OK):
        raise CarlaRLError(f"{root / LAUNCHER} is not executable. Run: chmod +x {root / LAUNCHER}")
    return root / LAUNCHER


def check_possible(kind: Kind) -> None:
    if kind == "lite" and importlib.util.find_spec("carla") is None:
        raise CarlaRLError(f"a server is of no use here: {NO_CLIENT}. The built-in simulator needs none.")
    if kind == "docker" and shutil.which("docker") is None:
        raise CarlaRLError("--docker needs the `docker` command, which was not found. Install Docker, or use --lite.")
    if kind == "unreal" and os.geteuid() == 0:
        raise CarlaRLError("Unreal refuses to run as root. Run this as an ordinary user, or use --docker or --lite.")


def recipe(kind: Kind, port: int, gpu: int | None, renders: bool, extra: Sequence[str]) -> Entry:
    """`extra` is appended to the server's own arguments."""
    if kind == "lite":
        command = [sys.executable, "-m", "carla_rl.server", "--port", str(port), *extra]
        towns = {name: os.environ.get(name, "") for name in ("CARLA_RL_MAPS", "CARLA_ROOT")}  # kept for restarts
        absolute = {
            name: os.pathsep.join(str(Path(part).expanduser().absolute()) for part in value.split(os.pathsep) if part)
            for name, value in towns.items()
        }
        return Entry(kind, port, command, absolute, renders=renders)
    arguments = [f"-carla-rpc-port={port}", "-RenderOffScreen" if renders else "-nullrhi", "-nosound", *extra]
    renders = "-nullrhi" not in map(str.lower, arguments)
    if kind == "unreal":
        adapter = [] if gpu is None else [f"-graphicsadapter={gpu}"]
        return Entry(kind, port, [str(launcher()), *arguments, *adapter], gpu=gpu, renders=renders)
    command = ["docker", "run", "--detach", "--net=host"]  # not --rm, which would take a crash's log with it
    if renders or gpu is not None:
        visible = f"--env=NVIDIA_VISIBLE_DEVICES={'all' if gpu is None else gpu}"
        command += ["--runtime=nvidia", visible, "--env=NVIDIA_DRIVER_CAPABILITIES=all"]
    return Entry(kind, port, [*command, image(), "bash", LAUNCHER, *arguments], gpu=gpu, renders=renders)
