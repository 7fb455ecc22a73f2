"""The lidar and the semantic and depth cameras of the built-in simulator, and the images made from them."""

import contextlib
import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import support
from scripted_scenes import CAR, LANE_Y, ego_behind

from carla_rl import CarlaRLError, Expert
from carla_rl.env.config.files import load_task
from carla_rl.env.obs.sensors.base import sensor_observations
from carla_rl.env.obs.sensors.semantic import CLASS_TAGS
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.video.frames import frames
from carla_rl.evaluation.video.observation import CLASS_COLOURS, HEIGHT_COLOURS
from carla_rl.roads import catalog
from carla_rl.runs.env_spec import TaskEnvSpec
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.sim.config import DepthConfig, LidarConfig, SemanticConfig
from carla_rl.sim.scene import CAR_EXTENTS
from carla_rl.sim.sensors import lidar
from carla_rl.sim.sensors.cameras import depth_images, semantic_images
from carla_rl.sim.sensors.poses import frame
from carla_rl.sim.sensors.tags import Tag
from carla_rl.sim.sensors.view import SeenBodies, view_of

SENSES = ["depth", "lidar", "semantic"]
GAP = 10.25 + CAR_EXTENTS[0]  # between two cars' centres, when the rear of the second is 10.25 m ahead of the first's


@pytest.fixture(scope="module")
def observe():
    """The image of one sense for an ego in Grid, with a car ahead of it."""
    core = gym.make_vec("CarlaRL/Straight-v1", 1, obs="vector", town="Grid").unwrapped.core

    def observe(sense, bodies=None, town=core.town, **settings):
        bodies = ego_behind(CAR, GAP) if bodies is None else bodies
        state = dataclasses.replace(core.state, scene=dataclasses.replace(core.state.scene, bodies=bodies[None]))
        (builder,) = sensor_observations(load_task("Straight", {"obs": sense, sense: settings}))
        return builder.images(town, state)[0]

    return observe


def test_the_histogram_has_a_car_where_it_stands_and_its_shadow(observe):
    ground, above = observe("lidar", ego_behind(CAR, GAP, y=LANE_Y - 4), dropoff=0)
    rows, columns = np.nonzero(above)
    # The top edge is 26 m ahead, and the left one 16 m off. The car spans 10.25 to 15.14 m, and 3.08 to 4.92 m left.
    assert (rows.max(), columns.min(), columns.max()) == (31, 22, 25)
    assert rows.min() >= 21
    assert (above[31, 22:26] == 255).all()
    assert not ground[22:29, 23:25].any()  # rays reach 0.65 m under its body
    assert ground[22:31, 31:33].any()
    assert not ground[45:59, 29:35].any()  # the lowest laser meets the road 4.33 m off
    assert set(np.unique(ground)) == {0, 85, 170, 255}


def test_the_histogram_leaves_out_the_ego_and_what_is_above_the_last_height(observe):
    assert not observe("lidar", ego_behind(CAR)[:1], z=1.6)[1].any()
    assert observe("lidar", ego_behind(CAR, GAP, z=2.0))[1].any()
    assert not observe("lidar", ego_behind(CAR, GAP, z=3.0))[1].any()


def test_a_kerb_has_carlas_height(observe):
    road, sidewalk = observe("lidar", ego_behind(CAR)[:1], heights=(0.15, 0.155))
    town = catalog.load("Grid")
    beside = town.points[(np.abs(town.points["x"] - 35) < 1) & (np.abs(town.points["y"] - 6) < 2)]
    kerb = 32 + 2 * (beside["y"][0] - beside["width"][0] / 2 - LANE_Y)
    assert np.flatnonzero(sidewalk[42, 32:])[0] + 32 == pytest.approx(kerb, abs=1)
    assert not road[42, int(kerb) + 1 :].any()


def test_depth_and_classes_of_a_car_ahead(observe):
    level = {"x": 2.75, "z": 0.5, "pitch": 0, "width": 64, "height": 32}  # its focal length is 32 pixels
    (depth,) = observe("depth", **level)
    assert (depth[15:17, 28:36] == round(255 * math.log(80 / 7.5) / math.log(80))).all()
    assert (depth[31, 32], depth[0, 0]) == (round(255 * math.log(80 / (0.5 * 32 / 15.5)) / math.log(80)), 0)
    road, vehicles, sky = observe("semantic", **level, classes="road,vehicles,sky")
    assert np.flatnonzero(vehicles[16]).tolist() == list(range(28, 36))  # 0.918 m to each side at 7.5 m
    assert (road[31, 32], sky[0, 0], sky[31, 32]) == (255, 255, 0)


@pytest.mark.parametrize(
    ("blueprint", "name"),
    [("walker.pedestrian.0001", "walkers"), ("static.prop.container", "props"), ("vehicle.bh.crossbike", "vehicles")],
)
def test_each_body_is_in_its_own_class_alone(observe, blueprint, name):
    planes = dict(zip(SemanticConfig().classes, observe("semantic", ego_behind(blueprint, 7)), strict=True))
    assert {each for each in ("vehicles", "walkers", "props") if planes[each].any()} == {name}
    assert planes["markings"].any()
    assert (planes["road"] >= planes["markings"]).all()


def test_every_tag_has_a_class_and_every_class_a_colour():
    assert {tag for tags in CLASS_TAGS.values() for tag in tags} == set(Tag) - {Tag.NONE}
    assert CLASS_COLOURS.keys() == CLASS_TAGS.keys()


def test_only_carlas_towns_have_terrain_and_it_hides_what_waits_underground(observe):
    bodies = ego_behind(CAR, 20, y=LANE_Y + 15, z=-2.0)
    with_terrain = dataclasses.replace(catalog.load("Grid"), name="Town01")
    terrain, vehicles = observe("semantic", bodies, classes="terrain,vehicles")
    assert (terrain.any(), vehicles.any()) == (False, True)
    terrain, vehicles = observe("semantic", bodies, with_terrain, classes="terrain,vehicles")
    assert (terrain.any(), vehicles.any()) == (True, False)
    assert not observe("lidar", bodies[:1])[0, :, 50:].any()
    assert observe("lidar", bodies[:1], with_terrain)[0, :, 50:].any()


def brute_force(view, directions):
    """The distance along each ray, by testing it against both triangles of every quad."""
    origin = view.poses[0, :3, 3]
    quads = np.concatenate([layer.corners[layer.items[slice(*layer.slices[0])]] for layer in view.layers]) - origin
    quads = quads[np.linalg.norm(quads, axis=2).min(1) < 45]
    a, b, c = np.concatenate([quads[:, [0, 1, 2]], quads[:, [0, 2, 3]]]).transpose(1, 0, 2)
    sides = np.stack([directions @ np.cross(*pair).T for pair in ((a, b), (b, c), (c, a))])
    normals = np.cross(b - a, c - a)
    with np.errstate(divide="ignore", invalid="ignore"):
        distances = (a * normals).sum(1) / (directions @ normals.T)
    is_inside = (sides > 0).all(0) | (sides < 0).all(0)
    return np.where(is_inside & (distances > 0), distances, np.inf).min(1)


@pytest.mark.parametrize("seed", range(4))
def test_both_ways_of_casting_agree_with_brute_force_from_any_pose(seed):
    rng = np.random.default_rng(seed)
    town = catalog.load("Grid")
    pose = frame((rng.uniform(100, 120), rng.uniform(-3, 3), rng.uniform(1, 5)), *rng.uniform(-1, 1, 3) * (0.6, 3, 0.6))
    bodies = np.concatenate([ego_behind(CAR, rng.uniform(65, 95), yaw=rng.uniform(-3, 3))[1:] for _ in range(5)])
    seen = SeenBodies(bodies[None])
    view = view_of(town, pose[None], seen)

    beams = lidar.Beams(lidar.elevations(12, 60, -80), lidar.azimuths(50, start=rng.uniform(0, 360), sweep=500), 30)
    azimuth, elevation = np.meshgrid(beams.azimuths, beams.elevations, indexing="ij")
    rays = np.dstack([np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)])
    expected = brute_force(view, rays.reshape(-1, 3) @ pose[:3, :3].T)
    assert (expected < 30).sum() > 100
    assert lidar.Scanner(beams).cast(view).distances.ravel().clip(max=30) == pytest.approx(expected.clip(max=30), 1e-4)

    up, right = np.meshgrid(np.arange(9.5, -10, -1) / 10, np.arange(-9.5, 10) / 10, indexing="ij")
    expected = brute_force(view, np.dstack([np.ones_like(up), right, up]).reshape(-1, 3) @ pose[:3, :3].T)
    depths = depth_images(town, pose[None], seen, (20, 20), 90).ravel()
    assert depths.clip(max=20) == pytest.approx(expected.clip(max=20), 1e-4)
    assert (semantic_images(town, pose[None], seen, (20, 20), 90).ravel()[depths < 20] != Tag.SKY).all()


def test_a_world_sees_the_same_in_any_batch_and_replay_loses_nothing():
    senses = ["camera", *SENSES]
    env = gym.make_vec("CarlaRL/Follow-v1", 35, obs=senses, lidar={"points": 9000, "noise": 0.02})
    observation, _ = env.reset(seed=0)
    alone, _ = gym.make("CarlaRL/Follow-v1", obs=senses, lidar={"points": 9000, "noise": 0.02}).reset(seed=34)
    assert all(np.array_equal(observation[name][34], alone[name]) for name in senses)

    fields = {field.name: field for field in TaskEnvSpec(env.unwrapped.core.task).space_spec().image_fields}
    assert [fields[name].packed_size for name in SENSES] == [48 * 96, 2 * 64 * 64 // 4, 6 * 48 * 96 // 8]
    for name in SENSES:
        step = 255 // (2 ** fields[name].bits[0] - 1)
        assert not (observation[name] % step).any()


def test_an_image_that_does_not_fill_whole_bytes_is_stored_too():
    task = load_task("Follow", {"obs": "lidar", "lidar": {"size": 17}})
    (field,) = TaskEnvSpec(task).space_spec().image_fields
    assert field.pack(np.full((1, 2, 17, 17), 85, np.uint8)).shape == (1, 2 * 17 * 17)


CAMERA_CHANGES = {"width": 20, "height": 20, "fov": 20, "x": 5, "z": 3, "pitch": 0}
CHANGES = {
    "semantic": (SemanticConfig, CAMERA_CHANGES | {"classes": "road"}),
    "depth": (DepthConfig, CAMERA_CHANGES | {"near": 2, "far": 20}),
    "lidar": (
        LidarConfig,
        {"size": 32, "range": 20, "behind": 2, "heights": "1,2", "x": 1, "z": 2, "channels": 8, "points": 9000}
        | {"upper_fov": 0, "lower_fov": -20, "dropoff": 0.1, "noise": 0.1},
    ),
}


@pytest.mark.parametrize("sense", SENSES)
def test_every_setting_changes_the_image(observe, sense):
    config, changes = CHANGES[sense]
    assert changes.keys() == config.model_fields.keys()
    usual = observe(sense)
    for key, value in changes.items():
        assert not np.array_equal(observe(sense, **{key: value}), usual), key


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("Follow", {"lidar": {"heights": (1, 1)}}, "heights must rise"),
        ("Follow", {"lidar": {"behind": 32}}, "leaves nothing ahead"),
        ("Follow", {"lidar": {"lower_fov": 20}}, "must not be above upper_fov"),
        ("Follow", {"depth": {"near": 90}}, "must be less than far"),
        ("Follow", {"semantic": {"classes": "road,road"}}, "names a class twice"),
        ("Follow", {"semantic": {"classes": "vehicle"}}, "Did you mean 'vehicles'"),
        ("Crossing", {"obs": "lidar"}, "no cameras and no lidar"),
    ],
)
def test_mistakes_are_named(task, changes, message):
    with pytest.raises(CarlaRLError, match=message):
        load_task(task, changes)


def drive_and_keep(task, server):
    """An episode, and what was observed in it."""
    seen = []

    def driver(env):
        expert = Expert(env)
        return lambda observation: seen.append(observation) or expert(observation)

    with contextlib.closing(EvalEnvs(task, server, 1)) as envs:
        (episode,) = envs.drive(driver, 0)
    return episode, seen


def test_a_video_shows_each_sense_as_the_policy_had_it():
    task = load_task("Follow", {"obs": SENSES, "max_steps": 3})
    episode, seen = drive_and_keep(task, None)
    redrawn = task.observation_builder(task).observer(episode.town)(episode.at(2))
    assert all(np.array_equal(redrawn[name], seen[2][name]) for name in SENSES)
    colours = {tuple(pixel) for pixel in next(frames(episode, ""))[112:368, 824:1080].reshape(-1, 3).tolist()}
    assert {HEIGHT_COLOURS[0], CLASS_COLOURS["road"], CLASS_COLOURS["vehicles"]} <= colours


@pytest.mark.slow
def test_a_stored_episode_has_the_servers_own_images(lite, tmp_path):
    arguments = "--task", "Follow", "--obs", ",".join(SENSES), "--servers", lite().address, "--episodes", 1
    changes = support.settings(task__max_steps=4, task__lidar__dropoff=0.9)
    support.command("evaluate", "expert", *arguments, *changes, "--leaderboard", "off", "--out", tmp_path / "out")
    (episode,) = EpisodeArchive(next(tmp_path.rglob("*.zip"))).episodes([0])
    observer = episode.task.observation_builder(episode.task).observer(episode.town)
    state = episode.at(2)
    assert sorted(state.scene.stored_views) == SENSES
    stored = observer(state)
    state.scene.stored_views = {}
    redrawn = observer(state)
    assert (stored["semantic"] != redrawn["semantic"]).mean() < 0.002
    assert (stored["lidar"] != redrawn["lidar"]).mean() > 0.02  # the server lost other rays
    assert stored["lidar"].mean() == pytest.approx(redrawn["lidar"].mean(), rel=0.1)
