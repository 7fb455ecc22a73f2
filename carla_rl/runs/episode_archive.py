"""The stored episodes of an evaluation. They hold all that a video needs, and opening them runs no stored code."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from carla_rl.env.config.task import TaskConfig
from carla_rl.env.route_set import RouteSet
from carla_rl.env.state import EnvState
from carla_rl.errors import CarlaRLError
from carla_rl.files import atomic, check_format, write_bytes
from carla_rl.rendering import jpeg
from carla_rl.roads import town as towns
from carla_rl.roads.graph import ROUTE_POINT
from carla_rl.roads.routes import Route
from carla_rl.roads.town import Town
from carla_rl.runs import tables
from carla_rl.runs.episode import OTHER, Episode
from carla_rl.runs.replay_archive import DAMAGE
from carla_rl.sim.scene import Scene

FORMAT = 1
ABOUT = "about.json"
ROWS = "rows.json"
STORED_NAMES = {"frenet": "places", "agent_id": "seat", "junction_centre": "middle"}
"""What the format calls those arrays of an EnvState that it does not call by their own names."""
PATH_TOLERANCE, NEARBY = 0.1, 25.0  # of a row's sketch of its episode, m
_DAMAGE = (*DAMAGE, TypeError, IndexError)


def town_key(town: Town) -> str:
    return f"{town.digest}-{towns.FORMAT}"


def store(
    path: Path,
    about: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    episodes: Sequence[Episode] = (),
    heartbeat: Callable[[], None] = lambda: None,
) -> None:
    """`episodes` go with `rows` one by one, unless there are none. Towns are kept beside the file, once each."""
    places = {town_key(episode.town): episode.town for episode in episodes}
    for key, town in places.items():
        if not (beside := path.parent / "towns" / f"{key}.npz").exists():
            write_bytes(beside, town.as_bytes())
    rows = [{**row, **_sketch(each)} for row, each in zip(rows, episodes, strict=True)] if episodes else rows
    about = {"format": FORMAT, **about, "towns": {key: town.name for key, town in places.items()}}
    with atomic(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(ABOUT, json.dumps(about))
        file.writestr(ROWS, json.dumps(sorted(rows, key=lambda row: row["episode"])))
        for episode in episodes:
            heartbeat()
            file.writestr(f"{episode.number}.tables", _encode(episode))
            for name, images in episode.images.items():
                file.writestr(f"{episode.number}.{name}.jpegs", jpeg.join(images), zipfile.ZIP_STORED)


def simplified(points: np.ndarray, tolerance: float) -> list[float]:
    """x, y, x, y... of a line that stays that close to these points."""
    import cv2

    line = np.stack([points["x"], points["y"]], 1)
    kept = cv2.approxPolyDP((line - line[0]).astype(np.float32), tolerance, False)[:, 0] + line[0]
    return kept.round(2).ravel().tolist()


def _sketch(episode: Episode) -> dict[str, Any]:
    """Enough to draw it on a map without opening it."""
    ego = episode.states.scene.ego
    last = episode.at(len(episode.rewards) - 1).scene.bodies[0]
    near = last[np.hypot(last["x"] - last["x"][0], last["y"] - last["y"][0]) < NEARBY]
    bodies = np.stack([near[field] for field in ("x", "y", "yaw", "kind")], 1)
    return {"place": town_key(episode.town), "path": simplified(ego, PATH_TOLERANCE), "end": bodies.round(2).tolist()}


def _parts(states: EnvState) -> dict[str, np.ndarray]:
    scene = states.scene
    columns = {STORED_NAMES.get(name, name): column for name, column in states.columns().items()}
    return {**columns, "ego": scene.ego, "collided": scene.collided, "lights": scene.lights}


def _encode(episode: Episode) -> bytes:
    states = episode.states
    first = episode.states.frenet["first"][0]
    places = states.frenet.copy()
    for field in ("first", "end", "index"):
        places[field] -= first
    when = np.repeat(np.arange(len(places)), np.diff(episode.bounds))
    order = np.argsort(episode.others["slot"], kind="stable")  # each one's own path is smooth
    contents = {
        "moments": {**_parts(states), "places": places},
        "route": {"point": states.route_set.points[first : states.frenet["end"][0]]},
        "others": {"moment": when[order], "body": episode.others[order]},
        "terms": episode.terms,
        "critic": episode.critic,
    }
    return tables.pack({name: tables.columns(arrays) for name, arrays in contents.items() if arrays})


def _decode(file: zipfile.ZipFile, row: Mapping[str, Any], task: TaskConfig, town: Town) -> Episode:
    stored = tables.unpack(file.read(f"{row['episode']}.tables"))
    names = file.NameToInfo
    entries = {camera: f"{row['episode']}.{camera}.jpegs" for camera in task.cameras(evaluating=True)}
    points = np.zeros(len(stored["route"]["point.x"]), ROUTE_POINT)
    tables.fill({"point": points}, stored["route"])
    goals = stored["moments"]["places.goal"]
    states = EnvState.empty(RouteSet(task, [Route(points, goals[0])]), Scene.empty(town, len(goals), 1))
    tables.fill(_parts(states), stored["moments"])
    when = stored["others"]["moment"].round()
    others = np.zeros(len(when), OTHER)
    tables.fill({"body": others}, stored["others"])
    bounds = np.searchsorted(np.sort(when), np.arange(len(goals) + 1))
    return Episode(
        *(row["episode"], town, row["simulator"], bool(row["success"]), states),
        *(others[np.argsort(when, kind="stable")], bounds, stored["terms"], stored.get("critic", {})),
        images={camera: jpeg.split(file.read(entry)) for camera, entry in entries.items() if entry in names},
    )


class EpisodeArchive:
    """One evaluation's file. Any method raises a CarlaRLError if it is damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.stem
        self._rows: dict[int, dict[str, Any]] | None = None
        with self._reading() as file:
            self.about: dict[str, Any] = json.loads(file.read(ABOUT))
            check_format(self.about["format"], FORMAT, str(path))
            if not all(re.fullmatch(r"[\w-]+", key) for key in self.about["towns"]):
                raise ValueError

    @contextlib.contextmanager
    def _reading(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as file:
                yield file
        except _DAMAGE:
            raise CarlaRLError(f"{self.path} is damaged, or its town in towns/ is. Copy the folder again.") from None

    @property
    def rows(self) -> dict[int, dict[str, Any]]:
        if self._rows is None:
            with self._reading() as file:
                self._rows = {row["episode"]: row for row in json.loads(file.read(ROWS))}
        return self._rows

    @property
    def task(self) -> TaskConfig:
        """Without what needs a user's code."""
        task = TaskConfig.parse(self.about["task"], str(self.path))
        reward = task.reward.model_copy(update={"extra": ()})
        return task.model_copy(update={"plugins": (), "extra_observations": (), "reward": reward})

    def town_file(self, key: str) -> Path:
        return self.path.parent / "towns" / f"{key}.npz"

    def town(self, key: str) -> Town:
        """Of any release: unlike the cache, it cannot be compiled again."""
        with self._reading(), np.load(self.town_file(key), allow_pickle=False) as stored:
            check_format(int(stored["format"]), towns.FORMAT, str(self.town_file(key)))
            names = [field.name for field in dataclasses.fields(Town)[2:]]
            return Town(self.about["towns"][key], str(stored["digest"]), *(stored[name] for name in names))

    def episodes(self, numbers: Sequence[int]) -> list[Episode]:
        rows = [self.rows[number] for number in numbers]
        task = self.task
        with self._reading() as file:
            places = {key: self.town(key) for key in {row["place"] for row in rows}}
            return [_decode(file, row, task, places[row["place"]]) for row in rows]

    def worst_first(self) -> list[int]:
        return sorted(self.rows, key=lambda number: (bool(self.rows[number]["success"]), self.rows[number]["return"]))
