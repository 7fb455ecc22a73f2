"""Episodes, pictures and review data in a town that is much larger than a route."""

import dataclasses
import io

import numpy as np
import pytest
from release_facts import STORED

import carla_rl
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.evaluation import metrics
from carla_rl.evaluation.rollouts import drive
from carla_rl.evaluation.video import frames
from carla_rl.rendering import town as pictures
from carla_rl.review import town_views, views
from carla_rl.roads import catalog, town_file
from carla_rl.roads.town import CROSSWALK, LANE_LAYOUT, SIGN_LINE, LaneType, Signal, Surface
from carla_rl.runs import episode as episodes
from carla_rl.runs.episode_archive import EpisodeArchive, store, town_key
from carla_rl.sim import contact
from carla_rl.sim.scene import BODY, Light
from carla_rl.sim.traffic.lights import ALL_RED_SECONDS, YELLOW_SECONDS, LightCycle

COPIES = 3
SPACING = 3000.0


@pytest.fixture(scope="module")
def town():
    """Copies of Village, far apart."""
    village = catalog.load("Village")
    parts = {name: [] for name in ("lanes", "points", "links", "markings", "stop_lines")}
    for copy in range(COPIES):
        own = {name: getattr(village, name).copy() for name in parts}
        for name, field in (("points", "x"), ("markings", "x0"), ("markings", "x1"), ("stop_lines", "x")):
            own[name][field] += copy * SPACING
        for field in ("first", "end"):
            own["lanes"][field] += copy * len(village.points)
        own["links"] += copy * len(village.lanes)
        own["stop_lines"]["lane"] += copy * len(village.lanes)
        own["lanes"]["junction"][own["lanes"]["junction"] >= 0] += copy * 10_000
        for name, array in own.items():
            parts[name].append(array)
    return type(village)("Villages", "0" * 16, **{name: np.concatenate(arrays) for name, arrays in parts.items()})


def drive_one(town):
    env = DrivingVectorEnv(1, task="Town", town=town, mode="eval", max_steps=60)
    return drive(env, carla_rl.Expert(env), 0, [0], lambda: None)[0]


@pytest.fixture(scope="module")
def archive(town, tmp_path_factory):
    episode = drive_one(town)
    path = tmp_path_factory.mktemp("run") / "a.zip"
    store(path, {"task": episode.task.as_dict()}, [metrics.row(episode)], [episode])
    return EpisodeArchive(path)


def test_an_episode_keeps_the_lights_near_its_route_and_loses_none_that_show(town, archive, monkeypatch):
    (stored,) = archive.episodes([0])
    assert 0 < len(stored.light_lines) <= len(town.stop_lines) / COPIES
    monkeypatch.setattr(episodes, "MAX_LINES_KEPT_WHOLE", len(town.stop_lines))
    whole = drive_one(town)
    for step in range(len(whole.rewards)):
        ego = whole.states.scene.ego[step]
        is_near = np.hypot(town.stop_lines["x"] - ego["x"], town.stop_lines["y"] - ego["y"]) < 130
        expected = whole.states.scene.lights[step, is_near]
        assert (expected != Light.OFF).any()
        assert np.array_equal(stored.at(step).scene.lights[0, is_near], expected)


def test_the_inset_map_shows_the_route_at_a_useful_size(archive):
    (episode,) = archive.episodes([0])
    inset = next(frames.frames(episode, "a"))[-20 - frames.MAP_SIDE : -20, 20 : 20 + frames.MAP_SIDE]
    rows, columns = np.nonzero((inset == frames.ROUTE).all(2))
    assert max(np.ptp(rows), np.ptp(columns)) > frames.MAP_SIDE / 3


def test_the_review_page_gets_details_only_where_cars_drove(town, archive, monkeypatch):
    (episode,) = archive.episodes([0])
    whole = town_views.town_view([archive], town_key(town))
    assert not whole["is_partial"]
    assert views.trace(episode)["surroundings"] is None

    monkeypatch.setattr(town_views, "MAX_WHOLE_POINTS", 0)
    partial = town_views.town_view([archive], town_key(town))
    assert partial["is_partial"]
    assert len(partial["markings"]) < len(whole["markings"]) / COPIES
    assert sum(kind == Surface.DRIVING for kind, _, _ in partial["lanes"]) == len(town.driving_lanes)
    end = episode.states.scene.ego[-1]
    beside = [each for each in whole["markings"] if np.hypot(each[0] - end["x"], each[1] - end["y"]) < 40]
    assert beside
    assert all(each in partial["markings"] for each in beside)

    trace = views.trace(episode)
    lines = [int(stop[5]) for stop in trace["surroundings"]["stops"]]
    assert lines
    assert trace["surroundings"]["stops"] == [whole["stops"][line] for line in lines]
    assert set(lines) <= {line for _, line, _ in trace["lights"]}


@pytest.mark.parametrize("large_bytes", [0, town_file.LARGE_BYTES])
def test_the_towns_and_lights_that_a_release_stored_open_whole(large_bytes, monkeypatch):
    monkeypatch.setattr(town_file, "LARGE_BYTES", large_bytes)
    archives = [EpisodeArchive(path) for path in sorted(STORED.glob("*/episodes/*.zip"))]
    places = [(archive, key) for archive in archives for key in archive.about["towns"]]
    assert places
    for archive, key in places:
        data = archive.town_file(key).read_bytes()
        town = town_file.from_bytes(data, "old", "old")
        with np.load(io.BytesIO(data)) as stored:
            for name in set(stored) - {"format"}:
                assert np.array_equal(getattr(town, name), stored[name])
        (episode,) = archive.episodes([min(archive.rows)])
        assert episode.light_lines.tolist() == list(range(len(episode.town.stop_lines)))


def test_lights_that_are_set_only_when_due_follow_the_cycle(town):
    rng = np.random.default_rng(0)
    green = 4.0
    cycle = LightCycle(town, 2, green)
    lines = town.stop_lines
    is_light = lines["group"] >= 0
    phase_seconds = green + YELLOW_SECONDS + ALL_RED_SECONDS
    period = phase_seconds * np.array([max(2, lines["phase"][lines["group"] == g].max() + 1) for g in lines["group"]])
    clock = np.zeros(2)
    for step in range(1000):
        clock += 0.1
        if step % 300 == 299:  # a reset, or a checkpoint from earlier or later; the other world's offsets stay 0
            cycle.offsets[1] = rng.random(cycle.offsets.shape[1])
            clock[:] = rng.uniform(0, 60, 2).round(1)
        since = (clock[:, None] + cycle.offsets[:, lines["group"]] * period - lines["phase"] * phase_seconds) % period
        expected = np.select([since < green, since < green + YELLOW_SECONDS], [Light.GREEN, Light.YELLOW], Light.RED)
        assert np.array_equal(cycle.states(clock), np.where(is_light, expected, Light.OFF))


def test_bodies_that_follow_the_ground_are_where_a_search_puts_them():
    village = catalog.load("Village")
    points = village.points.copy()
    points["z"] = 3 * np.sin(points["x"] / 30) + 0.05 * points["y"] + 0.1 * (village.lane_of_point % 3)
    town = dataclasses.replace(village, points=points)
    rng = np.random.default_rng(0)
    bodies = np.zeros(300, BODY)
    bodies[["x", "y", "z", "yaw"]] = rng.choice(points, len(bodies))[["x", "y", "z", "yaw"]]
    speeds = rng.uniform(0, 1, len(bodies))
    follower = contact.GroundFollower(town, len(bodies))
    for _ in range(60):
        bodies["x"] += speeds * np.cos(bodies["yaw"])
        bodies["y"] += speeds * np.sin(bodies["yaw"])
        found = contact.ground_under(town, bodies)
        expected = np.where(np.isnan(found), np.stack([bodies["z"], bodies["slope"]], 1), found)
        follower.follow(bodies)
        assert np.array_equal(np.stack([bodies["z"], bodies["slope"]], 1), expected)
    assert 0.1 < np.isnan(found).mean() < 0.9  # some have left the road


def test_pictures_show_crosswalks_yield_lines_and_lane_types_only_as_details():
    plain = catalog.load("Ring")
    paved = np.flatnonzero(plain.lanes["surface"] != Surface.DRIVING)[0]
    point = plain.centre_line(paved)[3]
    camera = pictures.Camera(point["x"], point["y"], 20, 200, 200)
    layout = np.zeros(len(plain.lanes), LANE_LAYOUT)
    layout["type"][paved] = LaneType.BIKING
    crosswalks = np.zeros(1, CROSSWALK)
    crosswalks["corners"] = np.add([(-1, -3), (1, -3), (1, 3), (-1, 3)], (point["x"], point["y"]))
    sign_lines = np.zeros(1, SIGN_LINE)
    sign_lines[list(point.dtype.names)] = point
    sign_lines["kind"] = Signal.YIELD_SIGN

    def area(image, colour):
        return (image == colour).all(2).sum() / camera.scale**2

    before = pictures.draw_town(plain, camera)
    for change, colour, least_area in (
        ({"layout": layout}, pictures.LANE_TINTS[LaneType.BIKING], 3),
        ({"crosswalks": crosswalks}, pictures.STOP_PAINT, 5),
        ({"sign_lines": sign_lines}, pictures.WHITE_PAINT, 0.1),
    ):
        town = dataclasses.replace(plain, **change)
        assert area(pictures.draw_town(town, camera, details=True), colour) > area(before, colour) + least_area
        assert np.array_equal(pictures.draw_town(town, camera), before)
