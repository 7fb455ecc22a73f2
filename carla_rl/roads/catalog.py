"""Finds towns by name or path, and compiles each OpenDRIVE text once."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from carla_rl.errors import NO_CLIENT, CarlaRLError, unknown
from carla_rl.files import expand_path, home, preferred_home, read_text, shipped, write_bytes
from carla_rl.roads import compiler, opendrive
from carla_rl.roads.town import FORMAT, Town

COMPILE_TIMEOUT_SECONDS = 1800
GENERATED_MAP_NAME = "OpenDriveMap"  # what a CARLA server calls any map that it was given as text


def shipped_folder() -> Path:
    """Where the towns that ship with the package are."""
    return shipped("envs") / "towns"


def pulled_folder() -> Path:
    """Where `maps pull` keeps the towns that it fetches from servers."""
    return home() / "pulled"


def _search_path() -> list[Path]:
    """The folders that hold towns: the shipped ones first, then CARLA_RL_MAPS, CARLA_ROOT and pulled ones."""
    folders = [shipped_folder()]
    maps_folders = os.environ.get("CARLA_RL_MAPS", "").split(os.pathsep)
    folders += [expand_path(folder, "CARLA_RL_MAPS") for folder in maps_folders if folder]
    root = os.environ.get("CARLA_ROOT")
    if root:
        for content in ("Carla*/Content", "Unreal/Carla*/Content"):
            for maps in ("*/Maps/OpenDrive", "*/Maps/*/OpenDrive"):
                folders += sorted(expand_path(root, "CARLA_ROOT").glob(f"{content}/{maps}"))
    folders.append(pulled_folder())
    preferred = preferred_home()
    if preferred != home() and os.access(preferred, os.R_OK | os.X_OK):  # a read-only home
        folders.append(preferred / pulled_folder().name)
    return folders


def known_towns() -> dict[str, Path]:
    """The file of every town that has a name. Names ignore case, and the first on the search path wins."""
    towns: dict[str, Path] = {}
    for folder in _search_path():
        for path in sorted(folder.glob("*.[xX][oO][dD][rR]")):
            towns.setdefault(path.stem.lower(), path)
    return {path.stem: path for path in towns.values()}


def is_path(town: str) -> bool:
    return os.sep in town or "." in town


def find(town: str) -> Path:
    """The OpenDRIVE file that a name or path stands for."""
    towns = known_towns()
    for name, path in towns.items():
        if name.lower() == town.lower():
            return path
    if is_path(town) or Path(town).is_file():
        return expand_path(town)
    raise CarlaRLError(
        f"{unknown('town', town, towns)} For another, give the path of its .xodr file, set CARLA_RL_MAPS to its "
        "folder, or fetch it from a server with `carla-rl maps pull`."
    )


def read(path: Path) -> str:
    """The text of an OpenDRIVE file."""
    if path.is_file() and path.stat().st_size > opendrive.MAX_BYTES:
        raise CarlaRLError(f"the map {path} is over the limit of {opendrive.MAX_BYTES // 10**6} MB. Cut out a part.")
    return read_text(path, "map")


def load(town: str | os.PathLike[str]) -> Town:
    """The town that a name or path stands for."""
    path = find(os.fspath(town))
    return from_text(read(path), path.stem, str(path))


def cache_path(text: str) -> Path:
    """Where the compiled town of an OpenDRIVE text is cached."""
    return home() / "towns" / f"{opendrive.digest(text)}.v{FORMAT}.npz"


@functools.lru_cache(maxsize=8)
def from_text(text: str, name: str, source: str) -> Town:
    """The town of an OpenDRIVE text: shipped, cached, or compiled now. `source` names the text in errors."""
    digest = opendrive.digest(text)
    for path in sorted(shipped_folder().glob("*.npz")):
        town = Town.load(path, path.stem)
        if town is not None and town.digest == digest:
            return town if name == GENERATED_MAP_NAME else dataclasses.replace(town, name=name)
    cached = cache_path(text)
    town = Town.load(cached, name)
    if town is None:
        town = _compile(text, name, source)
        try:
            write_bytes(cached, town.as_bytes())
        except OSError as error:
            _note_no_cache(cached.parent, error.strerror)
    return town


def _compile(text: str, name: str, source: str) -> Town:
    with tempfile.TemporaryDirectory(prefix="carla_rl-") as folder:
        path = Path(folder, "town.npz")
        compile_to(path, text, source)
        town = Town.load(path, name)
    assert town is not None
    return town


@functools.cache  # says it once
def _note_no_cache(folder: Path, reason: str | None) -> None:
    print(
        f"note: cannot write to {folder}: {reason}. Maps are compiled anew each time. To cache them, set "
        "CARLA_RL_HOME to a folder that you can write to.",
        file=sys.stderr,
    )


def compile_to(path: Path, text: str, source: str) -> None:
    """Compiles in a child process, which a faulty map may crash."""
    if importlib.util.find_spec("carla") is None:
        raise CarlaRLError(f"cannot read the map {source}: {NO_CLIENT}. Our own towns work without it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-c", f"from {compiler.__name__} import main; main()", str(path)]
    try:
        child = subprocess.run(command, input=text.encode(), capture_output=True, timeout=COMPILE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        reason = f"CARLA's reader did not finish it in {COMPILE_TIMEOUT_SECONDS} s"
    else:
        if child.returncode == 0:
            return
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = last_line if child.returncode > 0 else f"CARLA's reader crashed on it (signal {-child.returncode})"
    raise CarlaRLError(f"cannot use the map {source}: {reason}. Fix the file or export it again.")
