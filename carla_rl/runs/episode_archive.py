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
from carla_rl.roads.graph import ROUTE_POINT
from carla_rl.roads.routes import Route
from carla_rl.roads.town import FORMAT as TOWN_FORMAT
from carla_rl.roads.town import Town
from carla_rl.runs import tables
from carla_rl.runs.episode import OTHER, Episode
from carla_rl.runs.replay_archive import READ_ERRORS
from carla_rl.sim.scene import Scene

FORMAT = 1
ABOUT = "about.json"
ROWS = "rows.json"
PATH_TOLERANCE = 0.1  # of the path in a row's preview, m
PREVIEW_RANGE = 25.0  # of the road users in it, m

STORED_NAMES = {
    "frenet": "places",
    "previous_action": "earlier_action",
    "distance_gained": "gained",
    "safe_speed": "limit",
    "new_collision": "hit",
    "signal_violation": "ran",
    "blocked_steps": "standing",
    "target_distance": "allowed",
    "agent_id": "seat",
    "junction_centre": "middle",
}
"""What the format calls those arrays of an EnvState that it does not call by their own names. Its table "moments" has
a row for each step."""


def town_key(town: Town) -> str:
    return f"{town.digest}-{TOWN_FORMAT}"


def store(
    path: Path,
    about: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    episodes: Sequence[Episode] = (),
    heartbeat: Callable[[], None] = lambda: None,
) -> None:
    """`episodes` go with `rows` one by one, unless there are none. Towns are kept beside the file, once each."""
    towns = {town_key(episode.town): episode.town for episode in episodes}
    for key, town in towns.items():
        if not _town_file(path, key).exists():
            write_bytes(_town_file(path, key), town.as_bytes())
    if episodes:
        rows = [{**row, **_preview(episode)} for row, episode in zip(rows, episodes, strict=True)]
    about = {"format": FORMAT, **about, "towns": {key: town.name for key, town in towns.items()}}
    with atomic(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(ABOUT, json.dumps(about))
        file.writestr(ROWS, json.dumps(sorted(rows, key=lambda row: row["episode"])))
        for episode in episodes:
            heartbeat()
            file.writestr(_tables_member(episode.number), _encode(episode))
            for view in episode.other_views:
                file.writestr(_tables_member(episode.number, view.car), _encode(view))
            for name, images in episode.images.items():
                file.writestr(f"{episode.number}.{name}.jpegs", jpeg.join(images), zipfile.ZIP_STORED)


def simplified(points: np.ndarray, tolerance: float) -> list[float]:
    """x, y, x, y... of a line that stays that close to these points."""
    import cv2

    line = np.stack([points["x"], points["y"]], 1)
    kept = cv2.approxPolyDP((line - line[0]).astype(np.float32), tolerance, False)[:, 0] + line[0]
    return kept.round(2).ravel().tolist()


def _town_file(archive: Path, key: str) -> Path:
    return archive.parent / "towns" / f"{key}.npz"


def _tables_member(number: int, car: int | None = None) -> str:
    return f"{number}.tables" if car is None else f"{number}.car{car}.tables"


def _preview(episode: Episode) -> dict[str, Any]:
    """Enough to draw it on a map without opening it."""
    last = episode.at(len(episode.rewards) - 1).scene.bodies[0]
    near = last[np.hypot(last["x"] - last["x"][0], last["y"] - last["y"][0]) < PREVIEW_RANGE]
    bodies = np.stack([near[field] for field in ("x", "y", "yaw", "kind")], 1)
    return {
        "place": town_key(episode.town),
        "path": simplified(episode.states.scene.ego, PATH_TOLERANCE),
        "end": bodies.round(2).tolist(),
    }


def _arrays_by_stored_name(states: EnvState) -> dict[str, np.ndarray]:
    scene = states.scene
    columns = {STORED_NAMES.get(name, name): column for name, column in states.columns().items()}
    return {**columns, "ego": scene.ego, "collided": scene.collided, "lights": scene.lights}


def _encode(episode: Episode) -> bytes:
    """Only the episode's own route is kept, so indices count from its first point."""
    states = episode.states
    first = states.frenet["first"][0]
    frenet = states.frenet.copy()
    for field in ("first", "end", "index"):
        frenet[field] -= first
    steps = np.repeat(np.arange(len(frenet)), np.diff(episode.bounds))
    by_slot = np.argsort(episode.others["slot"], kind="stable")  # each one's own path is smooth, and so deflates well
    contents = {
        "moments": {**_arrays_by_stored_name(states), "places": frenet},
        "route": {"point": states.route_set.points[first : states.frenet["end"][0]]},
        "others": {"moment": steps[by_slot], "body": episode.others[by_slot]},
        "terms": episode.terms,
        "critic": episode.critic,
    }
    return tables.pack({name: tables.columns(arrays) for name, arrays in contents.items() if arrays})


def _decode(
    file: zipfile.ZipFile, row: Mapping[str, Any], task: TaskConfig, town: Town, car: int | None = None
) -> Episode:
    number = row["episode"]
    stored = tables.unpack(file.read(_tables_member(number, car)))

    points = np.zeros(len(stored["route"]["point.x"]), ROUTE_POINT)
    tables.fill({"point": points}, stored["route"])
    goals = stored["moments"]["places.goal"]
    route_set = RouteSet(task, [Route(points, goals[0])])
    states = EnvState.empty(route_set, Scene.empty(town, len(goals), 1))
    tables.fill(_arrays_by_stored_name(states), stored["moments"])

    steps = stored["others"]["moment"].round()
    others = np.zeros(len(steps), OTHER)
    tables.fill({"body": others}, stored["others"])

    images = {}
    for camera in task.cameras(evaluating=True):
        entry = f"{number}.{camera}.jpegs"
        if entry in file.NameToInfo:
            images[camera] = jpeg.split(file.read(entry))
    return Episode(
        number=number,
        town=town,
        simulator=row["simulator"],
        success=bool(row["success"]),
        states=states,
        others=others[np.argsort(steps, kind="stable")],
        bounds=np.searchsorted(np.sort(steps), np.arange(len(goals) + 1)),
        terms=stored["terms"],
        critic=stored.get("critic", {}),
        images=images,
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
                raise ValueError  # a key becomes part of a path

    @contextlib.contextmanager
    def _reading(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as file:
                yield file
        except (*READ_ERRORS, TypeError, IndexError):
            raise CarlaRLError(f"{self.path} is damaged, or its town in towns/ is. Copy the folder again.") from None

    @property
    def rows(self) -> dict[int, dict[str, Any]]:
        """Each episode's metrics and preview, by its number."""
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
        return _town_file(self.path, key)

    def town(self, key: str) -> Town:
        """Of any release: unlike the cache, it cannot be compiled again."""
        with self._reading(), np.load(self.town_file(key), allow_pickle=False) as stored:
            check_format(int(stored["format"]), TOWN_FORMAT, str(self.town_file(key)))
            arrays = [stored[field.name] for field in dataclasses.fields(Town)[2:]]
            return Town(self.about["towns"][key], str(stored["digest"]), *arrays)

    def episodes(self, numbers: Sequence[int]) -> list[Episode]:
        rows = [self.rows[number] for number in numbers]
        task = self.task
        with self._reading() as file:
            towns = {key: self.town(key) for key in {row["place"] for row in rows}}
            return [_decode(file, row, task, towns[row["place"]]) for row in rows]

    def other_view(self, number: int, car: int) -> Episode | None:
        """An episode of several learning cars, following another than its own. Release 0.1.0 stored none of these."""
        row = self.rows[number]
        task = self.task
        with self._reading() as file:
            if _tables_member(number, car) not in file.NameToInfo:
                return None
            return _decode(file, row, task, self.town(row["place"]), car)

    def worst_first(self) -> list[int]:
        return sorted(self.rows, key=lambda number: (bool(self.rows[number]["success"]), self.rows[number]["return"]))
