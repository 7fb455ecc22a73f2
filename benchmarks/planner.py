"""Compares our dense routes with those of CARLA's GlobalRoutePlanner, on the same keypoints.

    python benchmarks/planner.py ROUTES... --agents CARLA/PythonAPI/carla/agents [--sample N] [--towns A,B]

It needs CARLA's towns (`carla-rl maps get`) and networkx, but no server. Exits with 1 if too few routes agree.
"""

from __future__ import annotations

import argparse
import collections
import copy
import itertools
import os
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import table_header, table_row
from scipy.spatial import KDTree

from carla_rl.errors import CarlaRLError
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.planner import RoadOption, dense_route, plan
from carla_rl.roads.leaderboard.route_file import RouteSpec, read_routes, town_name
from carla_rl.roads.leaderboard.smooth import route_along
from carla_rl.roads.town import Town

TOLERANCE = 2.0  # between a point of either route and the nearest of the other, m
CHANGE_REACH = 6.0  # points this near to a lane change are not compared, m
END_REACH = 3.0  # nor those this near to the goal: CARLA's route stops up to 2 m short of it
TARGET = 0.95
CHANGES = (RoadOption.CHANGELANELEFT, RoadOption.CHANGELANERIGHT)
TURNS = (RoadOption.LEFT, RoadOption.RIGHT, RoadOption.STRAIGHT)


class Comparison(NamedTuple):
    """Of one route."""

    spec: RouteSpec
    agrees: bool
    near_points: np.ndarray  # for each of CARLA's points, whether one of ours is within TOLERANCE
    same_turns: np.ndarray


def official_planner(town: str) -> Any:
    import carla
    from agents.navigation.global_route_planner import GlobalRoutePlanner

    try:
        return GlobalRoutePlanner(carla.Map(town, catalog.read(catalog.find(town))), 1.0)
    except IndexError:
        raise CarlaRLError(
            f"this GlobalRoutePlanner fails at the dead ends of {town}. Use a newer one, or choose other --towns."
        ) from None


def official_route(planner: Any, keypoints: np.ndarray) -> np.ndarray | None:
    """Rows of x, y, z and the option, leg after leg as the Leaderboard joins them. None if there is no route."""
    import carla
    import networkx

    planner = copy.copy(planner)  # it remembers its last turn, and the Leaderboard makes a new one for each route
    rows = []
    locations = [carla.Location(*keypoint) for keypoint in keypoints.tolist()]
    for start, goal in itertools.pairwise(locations):
        try:
            leg = planner.trace_route(start, goal)
        except networkx.NetworkXNoPath:
            return None
        for waypoint, option in leg:
            location = waypoint.transform.location
            rows.append((location.x, location.y, location.z, option.value))
    return np.array(rows)


def our_route(town: Town, keypoints: np.ndarray) -> np.ndarray | None:
    try:
        route = dense_route(town, keypoints)
    except CarlaRLError:
        return None
    return np.stack([route["x"], route["y"], route["z"], route["option"]], 1)


def strays(route: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The points of a route that the other does not pass."""
    far = route[KDTree(other[:, :3]).query(route[:, :3])[0] > TOLERANCE]
    far = far[np.linalg.norm(far[:, :3] - other[-1, :3], axis=1) > END_REACH]
    both = np.concatenate([route, other])
    changes = both[np.isin(both[:, 3], CHANGES)]
    return far[KDTree(changes[:, :3]).query(far[:, :3])[0] > CHANGE_REACH] if len(changes) else far


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return not len(strays(ours, theirs)) and not len(strays(theirs, ours))


def same_turns(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each of their points that is marked as a way through a junction, whether one of ours nearby is too."""
    turns = theirs[np.isin(theirs[:, 3], TURNS)]
    nearby = KDTree(ours[:, :3]).query_ball_point(turns[:, :3], TOLERANCE)
    return np.array([turn[3] in ours[rows, 3] for turn, rows in zip(turns, nearby, strict=True)], bool)


def compare(town: Town, planner: Any, spec: RouteSpec) -> Comparison:
    """A route that either planner cannot find counts as different."""
    ours = our_route(town, spec.keypoints)
    theirs = official_route(planner, spec.keypoints)
    if ours is None or theirs is None:
        none_near = np.zeros(0 if theirs is None else len(theirs), bool)
        return Comparison(spec, False, none_near, np.zeros(0, bool))
    near_points = KDTree(ours[:, :3]).query(theirs[:, :3])[0] <= TOLERANCE
    return Comparison(spec, agree(ours, theirs), near_points, same_turns(ours, theirs[near_points]))


def milliseconds(town: Town, specs: list[RouteSpec]) -> str:
    """The median CPU time from keypoints to a smooth route with its corridor."""
    times = []
    for spec in specs[:1] + specs:  # the first call loads the kernels
        started_at = time.process_time()
        route_along(town, plan(town, spec.keypoints))
        times.append(time.process_time() - started_at)
    return f"{1000 * np.median(times[1:]):.1f}" if times else "-"


def shares(comparisons: list[Comparison]) -> list[str]:
    """Of the routes that agree, of the points that are near, and of the turns that are the same."""
    columns = [
        np.array([each.agrees for each in comparisons]),
        np.concatenate([each.near_points for each in comparisons]),
        np.concatenate([each.same_turns for each in comparisons]),
    ]
    return [f"{column.mean():.1%}" if len(column) else "-" for column in columns]


def sample(arguments: argparse.Namespace) -> dict[str, list[RouteSpec]]:
    """The routes to compare, by town."""
    by_town = collections.defaultdict(list)
    for path in arguments.routes:
        for spec in read_routes(path):
            by_town[town_name(spec)].append(spec)
    sampled = {}
    for name in arguments.towns.split(",") if arguments.towns else sorted(by_town):
        if name not in by_town:
            raise CarlaRLError(f"no route is in {name}. Choose from {', '.join(sorted(by_town))}.")
        count = min(arguments.sample, len(by_town[name]))
        sampled[name] = random.Random(arguments.seed).sample(by_town[name], count)
    return sampled


def report(by_town: dict[str, list[RouteSpec]]) -> float:
    """Prints the table and the routes that differ. Returns the share that agree."""
    print(table_header("Town", "Routes", "Routes that agree", "Points within 2 m", "Same turn", "ms a route"))
    comparisons = []
    for name, specs in by_town.items():
        town = catalog.load(name)
        planner = official_planner(name)
        in_town = [compare(town, planner, spec) for spec in specs]
        speed = milliseconds(town, [each.spec for each in in_town if each.agrees])
        print(table_row([name, len(specs), *shares(in_town), speed]), flush=True)
        comparisons += in_town
    print(table_row(["All", len(comparisons), *shares(comparisons), ""]))
    differing = [each.spec for each in comparisons if not each.agrees]
    for spec in differing:
        print(f"differs: route {spec.id} of {spec.source}, in {spec.town}")
    return 1 - len(differing) / len(comparisons)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("routes", nargs="+", type=Path, help="route files, or folders of them")
    parser.add_argument(
        "--agents", default=os.environ.get("CARLA_AGENTS", ""), help="CARLA's `agents` package; or set CARLA_AGENTS"
    )
    parser.add_argument("--sample", type=int, default=150, help="the most routes to compare in one town")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--towns", help="only these, separated by commas")
    arguments = parser.parse_args()
    parent = Path(arguments.agents).resolve().parent
    if not (parent / "agents" / "navigation" / "global_route_planner.py").is_file():
        parser.error("set --agents or CARLA_AGENTS to CARLA's folder PythonAPI/carla/agents")
    if arguments.sample < 1:
        parser.error("--sample must be 1 or more")
    sys.path.append(str(parent))  # last, since ScenarioRunner's copy has a mock of `carla` beside it
    try:
        return int(report(sample(arguments)) < TARGET)
    except CarlaRLError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
