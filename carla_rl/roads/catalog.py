"""Finds towns by name or path."""

from __future__ import annotations

import filecmp
import functools
import os
import sys
from pathlib import Path

from carla_rl import carla_towns
from carla_rl.errors import CarlaRLError, unknown
from carla_rl.files import expand_path, home, preferred_home, read_text
from carla_rl.roads import opendrive
from carla_rl.roads.town import Town
from carla_rl.roads.town_cache import from_file, shipped_folder


def pulled_folder() -> Path:
    """Where `maps pull` keeps the towns that it fetches from servers."""
    return home() / "pulled"


def fetched_folder() -> Path:
    """Where `maps get` keeps CARLA's towns."""
    return home() / "carla_towns"


def _in_each_home(folder: Path) -> list[Path]:
    """A folder of the home, and the same in the read-only home that a temporary one may stand in for."""
    preferred = preferred_home()
    if preferred != home() and os.access(preferred, os.R_OK | os.X_OK):
        return [folder, preferred / folder.name]
    return [folder]


def _search_path() -> list[Path]:
    """The folders that hold towns: the shipped ones, CARLA_RL_MAPS, CARLA_ROOT, then pulled and fetched ones."""
    folders = [shipped_folder()]
    maps_folders = os.environ.get("CARLA_RL_MAPS", "").split(os.pathsep)
    folders += [expand_path(folder, "CARLA_RL_MAPS") for folder in maps_folders if folder]
    root = os.environ.get("CARLA_ROOT")
    if root:
        for content in ("Carla*/Content", "Unreal/Carla*/Content"):
            for maps in ("*/Maps/OpenDrive", "*/Maps/*/OpenDrive"):
                folders += sorted(expand_path(root, "CARLA_ROOT").glob(f"{content}/{maps}"))
    return folders + _in_each_home(pulled_folder()) + _in_each_home(fetched_folder())


def known_towns() -> dict[str, Path]:
    """The file of every town that has a name. Names ignore case, and the first on the search path wins."""
    towns: dict[str, Path] = {}
    for folder in _search_path():
        for path in sorted(folder.glob("*.[xX][oO][dD][rR]")):
            towns.setdefault(path.stem.lower(), path)
    return {path.stem: path for path in towns.values()}


def is_path(town: str) -> bool:
    return os.sep in town or "." in town


def fetched_file(name: str) -> Path | None:
    """The file that `maps get` wrote for a name, if there is one."""
    town = carla_towns.official_name(name)
    paths = [folder / f"{town}.xodr" for folder in _in_each_home(fetched_folder())] if town else []
    return next((path for path in paths if os.path.isfile(path)), None)  # noqa: PTH113 (Path raises if it may not look)


def is_damaged(path: Path) -> bool:
    """Whether `maps get` wrote this file, and its size has changed since. `maps get` itself compares hashes."""
    town = carla_towns.official_name(path.stem)
    return town is not None and path == fetched_file(town) and path.stat().st_size != carla_towns.TOWNS[town].size


def hidden_note(path: Path) -> str | None:
    """A sentence for the user, if this file of `known_towns` hides a fetched town that differs from it."""
    fetched = fetched_file(path.stem)
    if fetched is None or fetched == path or not path.is_file() or filecmp.cmp(path, fetched, shallow=False):
        return None
    return (
        f"{fetched.stem} means {path}, which differs from CARLA's town and hides it. To use CARLA's, give {fetched} as "
        "the town, or take the other file off the search path."
    )


@functools.cache  # says it once
def _say(note: str) -> None:
    print(f"note: {note}", file=sys.stderr)


def find(town: str) -> Path:
    """The OpenDRIVE file that a name or path stands for."""
    towns = known_towns()
    for name, path in towns.items():
        if name.lower() == town.lower():
            if is_damaged(path):
                raise CarlaRLError(f"the map {path} is damaged. Get it again with `{carla_towns.command(name)}`.")
            if note := hidden_note(path):
                _say(note)
            return path
    if is_path(town) or Path(town).is_file():
        return expand_path(town)
    if official := carla_towns.official_name(town):
        raise CarlaRLError(
            f"unknown town '{town}'. It is one of CARLA's, and is not on this machine yet. Get it with "
            f"`{carla_towns.command(official)}`."
        )
    raise CarlaRLError(
        f"{unknown('town', town, [*carla_towns.TOWNS, *towns])} CARLA's towns need `carla-rl maps get` first. For "
        "another, give the path of its .xodr file, set CARLA_RL_MAPS to its folder, or fetch it from a server with "
        "`carla-rl maps pull`."
    )


def read(path: Path) -> str:
    """The text of an OpenDRIVE file."""
    if path.is_file() and path.stat().st_size > opendrive.MAX_BYTES:
        raise CarlaRLError(f"the map {path} is over the limit of {opendrive.MAX_BYTES // 10**6} MB. Cut out a part.")
    return read_text(path, "map")


def load(town: str | os.PathLike[str]) -> Town:
    """The town that a name or path stands for."""
    path = find(os.fspath(town))
    return from_file(path, read)
