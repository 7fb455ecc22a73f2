"""The stored episodes of an evaluation. They hold all that a video needs, and opening them runs no stored code."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import re
import zipfile
import zlib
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
from carla_rl.roads import town_file
from carla_rl.roads.graph import ROUTE_POINT
from carla_rl.roads.routes import CORRIDOR, Route
from carla_rl.roads.town import Town
from carla_rl.runs import ranking, tables
from carla_rl.runs.episode import OTHER, RGB_CAMERAS, Episode
from carla_rl.runs.replay_archive import READ_ERRORS
from carla_rl.runs.route_log import RouteLog
from carla_rl.sim.looks import sketch_rows
from carla_rl.sim.scene import Scene

FORMAT = 1
ABOUT = "about.json"
ROWS = "rows.json"
LIGHTS = "lights."  # with the index of a stop line, the name of a column
PATH_TOLERANCE = 0.1  # of the path in a row's preview, m
PREVIEW_RANGE = 25.0  # of the road users in it, m
OPTIONAL_LANES = ("left_lane", "right_lane")  # of a CORRIDOR; a table has infinity for their NaN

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
    return f"{town.digest}-{town_file.FORMAT}"


def store(
    path: Path,
    about: Mapping[str, Any],
    rows: Sequence[Mapping[str, Any]],
    episodes: Sequence[Episode] = (),
    heartbeat: Callable[[], None] = lambda: None,
) -> None:
    """`episodes` go with `rows` one by one, unless there are none. Towns are kept beside the file, once each."""
    for town in {town_key(episode.town): episode.town for episode in episodes}.values():
        store_town(path.parent, town)
    if episodes:
        rows = [{**row, **preview(episode)} for row, episode in zip(rows, episodes, strict=True)]
    with _writing(path, about, rows) as file:
        for episode in episodes:
            heartbeat()
            _write_episode(file, episode)


def as_part(episode: Episode) -> bytes:
    """One episode's members of an archive, as a zip file for `store_parts`."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        _write_episode(file, episode)
    return data.getvalue()


def store_parts(path: Path, about: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], parts: Sequence[Path]) -> None:
    """Like `store`, with one episode in memory at a time. The rows have their `preview`, and the towns are stored."""
    with _writing(path, about, rows) as file:
        for part_path in parts:
            try:
                with zipfile.ZipFile(part_path) as part:
                    for member in part.infolist():
                        file.writestr(member.filename, part.read(member), member.compress_type)
            except (zipfile.BadZipFile, zlib.error):
                raise CarlaRLError(f"{part_path} is damaged. Delete {part_path.stem}.json beside it.") from None


def store_town(folder: Path, town: Town) -> None:
    """For the archives in that folder, unless it is there."""
    path = _town_file(folder, town_key(town))
    if not path.exists():
        write_bytes(path, town_file.as_bytes(town))


@contextlib.contextmanager
def _writing(path: Path, about: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> Iterator[zipfile.ZipFile]:
    towns = {row["place"]: row["town"] for row in rows if "place" in row}
    with atomic(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(ABOUT, json.dumps({"format": FORMAT, **about, "towns": towns}))
        file.writestr(ROWS, json.dumps(sorted(rows, key=lambda row: row["episode"])))
        yield file


def _write_episode(file: zipfile.ZipFile, episode: Episode) -> None:
    file.writestr(_tables_member(episode.number), _encode(episode))
    for view in episode.other_views:
        file.writestr(_tables_member(episode.number, view.car), _encode(view))
    for name, images in episode.images.items():
        file.writestr(_images_member(episode.number, name), jpeg.join(images), zipfile.ZIP_STORED)
    if episode.route_log:
        file.writestr(_log_member(episode.number), json.dumps(episode.route_log.as_stored()))


def simplified(points: np.ndarray, tolerance: float) -> list[float]:
    """x, y, x, y... of a line that stays that close to these points."""
    import cv2

    line = np.stack([points["x"], points["y"]], 1)
    kept = cv2.approxPolyDP((line - line[0]).astype(np.float32), tolerance, False)[:, 0] + line[0]
    return kept.round(2).ravel().tolist()


def _town_file(folder: Path, key: str) -> Path:
    return folder / "towns" / f"{key}.npz"


def _images_member(number: int, sensor: str) -> str:
    return f"{number}.{sensor}.{'jpegs' if sensor in RGB_CAMERAS else 'pngs'}"


def _log_member(number: int) -> str:
    return f"{number}.route.json"


def _tables_member(number: int, car: int | None = None) -> str:
    return f"{number}.tables" if car is None else f"{number}.car{car}.tables"


def preview(episode: Episode) -> dict[str, Any]:
    """Enough to draw it on a map without opening it. A failure's `end` is at its first infraction, if it drove on."""
    events = episode.route_log.events if episode.route_log else ()
    end = next((event.step for event in events if event.is_infraction), len(episode.rewards) - 1)
    last = episode.at(end).scene.bodies[0]
    near = last[np.hypot(last["x"] - last["x"][0], last["y"] - last["y"][0]) < PREVIEW_RANGE]
    bodies = sketch_rows(near, with_models=episode.task.kind.actor_counts().scripted > 0)
    outcomes = {"outcomes": episode.outcomes} if episode.route_log else {}
    return {
        **outcomes,
        "place": town_key(episode.town),
        "path": simplified(episode.states.scene.ego, PATH_TOLERANCE),
        "end": bodies.round(2).tolist(),
    }


def _arrays_by_stored_name(states: EnvState) -> dict[str, np.ndarray]:
    scene = states.scene
    columns = {STORED_NAMES.get(name, name): column for name, column in states.columns().items()}
    return {**columns, "ego": scene.ego, "collided": scene.collided}


def _light_columns(lines: np.ndarray, lights: np.ndarray) -> tables.Table:
    return {f"{LIGHTS}{line}": column for line, column in zip(lines.tolist(), lights.T, strict=True)}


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
        "moments": {**_arrays_by_stored_name(states), **_light_columns(*episode.kept_lights()), "places": frenet},
        "route": _route_arrays(states.route_set, slice(first, states.frenet["end"][0])),
        "others": {"moment": steps[by_slot], "body": episode.others[by_slot]},
        "terms": episode.terms,
        "critic": episode.critic,
    }
    return tables.pack({name: tables.columns(arrays) for name, arrays in contents.items() if arrays})


def _route_arrays(route_set: RouteSet, rows: slice) -> dict[str, np.ndarray]:
    if route_set.corridor is None:
        return {"point": route_set.points[rows]}
    corridor = route_set.corridor[rows].copy()
    for lane in OPTIONAL_LANES:
        corridor[lane][np.isnan(corridor[lane])] = np.inf
    return {"point": route_set.points[rows], "corridor": corridor}


def _decode_route(table: tables.Table, length: float) -> Route:
    points = np.zeros(len(table["point.x"]), ROUTE_POINT)
    corridor = np.zeros(len(points), CORRIDOR)
    tables.fill({"point": points, "corridor": corridor}, table)
    for lane in OPTIONAL_LANES:
        corridor[lane][np.isinf(corridor[lane])] = np.nan
    return Route(points, length, corridor if "corridor.limit" in table else None)


def _decode_log(file: zipfile.ZipFile, number: int) -> RouteLog | None:
    member = _log_member(number)
    return RouteLog.from_stored(json.loads(file.read(member))) if member in file.NameToInfo else None


def _decode(
    file: zipfile.ZipFile, row: Mapping[str, Any], task: TaskConfig, town: Town, car: int | None = None
) -> Episode:
    number = row["episode"]
    stored = tables.unpack(file.read(_tables_member(number, car)))

    goals = stored["moments"]["places.goal"]
    route_set = RouteSet(task, [_decode_route(stored["route"], goals[0])])
    lines = np.array([int(name.removeprefix(LIGHTS)) for name in stored["moments"] if name.startswith(LIGHTS)], int)
    if not np.isin(lines, np.arange(len(town.stop_lines))).all():
        raise ValueError
    scene = Scene.empty(town, len(goals), 1)
    scene.lights = scene.lights[:, lines]
    states = EnvState.empty(route_set, scene)
    tables.fill({**_arrays_by_stored_name(states), **_light_columns(lines, scene.lights)}, stored["moments"])

    steps = stored["others"]["moment"].round()
    others = np.zeros(len(steps), OTHER)
    tables.fill({"body": others}, stored["others"])

    images = {}
    for sensor in task.sensors(evaluating=True):
        entry = _images_member(number, sensor)
        if entry in file.NameToInfo:
            images[sensor] = jpeg.split(file.read(entry))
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
        light_lines=lines,
        stored_reason=row.get("failure_reason") if car is None else None,
        route_log=_decode_log(file, number),
    )


@functools.lru_cache(maxsize=4)
def _stored_town(path: Path, name: str, version: tuple[int, int]) -> Town:
    """`version` changes with the file."""
    return town_file.from_bytes(path.read_bytes(), name, str(path))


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
        return _town_file(self.path.parent, key)

    def town(self, key: str) -> Town:
        """Of any release: unlike the cache, it cannot be compiled again."""
        with self._reading():
            status = self.town_file(key).stat()
            return _stored_town(self.town_file(key), self.about["towns"][key], (status.st_mtime_ns, status.st_size))

    def episodes(self, numbers: Sequence[int]) -> list[Episode]:
        rows = [self.rows[number] for number in numbers]
        task = self.task
        with self._reading() as file:
            towns = {key: self.town(key) for key in {row["place"] for row in rows}}
            return [_decode(file, row, task, towns[row["place"]]) for row in rows]

    def route_log(self, number: int) -> RouteLog | None:
        """Without reading the episode's steps. None for a task without scenarios."""
        with self._reading() as file:
            return _decode_log(file, number)

    def other_view(self, number: int, car: int) -> Episode | None:
        """An episode of several learning cars, following another than its own. Release 0.1.0 stored none of these."""
        row = self.rows[number]
        task = self.task
        with self._reading() as file:
            if _tables_member(number, car) not in file.NameToInfo:
                return None
            return _decode(file, row, task, self.town(row["place"]), car)

    def worst_first(self) -> list[int]:
        return ranking.worst_first(self.rows.values())
