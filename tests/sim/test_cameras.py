"""Cameras and weather, from the software renderer to the video."""

import contextlib
import math

import av
import gymnasium as gym
import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from scripted_scenes import ego_starts

from carla_rl import CarlaRLError, Expert, load_policy
from carla_rl.env.config.files import load_task
from carla_rl.evaluation import rollouts
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import DEFAULT_WEATHER
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sim.config import PRESETS
from carla_rl.sim.perspective import renderer_for
from carla_rl.sim.scene import START, BodyKind, bodies_at
from carla_rl.sim.sensors.poses import frame

carla = pytest.importorskip("carla")


@given(st.floats(-180, 180), st.floats(-89, 20), st.floats(-180, 180), st.floats(40, 120), st.floats(-0.2, 0.2))
def test_a_walker_appears_where_carlas_own_projection_puts_it(yaw, pitch, roll, fov, lateral):
    camera = carla.Transform(carla.Location(100, 0, 30), carla.Rotation(pitch, yaw, roll))
    middle = camera.transform(carla.Location(15, 15 * lateral, 1))
    walker = bodies_at(np.array([(middle.x, middle.y, middle.z - 0.93, 0, 0, 0, BodyKind.WALKER)], START))
    pose = frame((100, 0, 30), *np.radians([pitch, yaw, roll]))
    renderer = renderer_for(catalog.load("Ring"))
    assert pose == pytest.approx(np.array(camera.get_matrix()), abs=1e-5)
    no_lights = np.zeros(0, np.int8)
    shown = renderer.draw(pose, (320, 240), fov, walker, no_lights)
    empty = renderer.draw(pose, (320, 240), fov, walker[:0], no_lights)
    focal = 160 / math.tan(math.radians(fov) / 2)
    found = np.argwhere((shown != empty).any(2)).mean(0) + 0.5
    assert found == pytest.approx((120 - focal / 15, 160 + focal * lateral), abs=2.5)


@pytest.mark.parametrize("key", ["width", "height", "fov", "x", "z", "pitch"])
def test_the_mounting_is_a_setting(key):
    def first_image(camera):
        observation, _ = gym.make("CarlaRL/Straight-v0", obs="camera", camera=camera).reset(seed=0)
        return observation["camera"]

    usual = first_image({})
    changed = first_image({key: 20})
    assert usual.shape == (3, 48, 96)
    assert not np.array_equal(usual, changed)


def test_each_image_from_a_server_is_that_of_its_own_tick(lite):
    options = {"obs": "camera", "town": "Grid", "mode": "eval", "traffic": {"vehicles": 30, "signals": True}}
    with gym.make("CarlaRL/Straight-v0", server=lite().address, **options) as env:
        core = env.unwrapped.core
        expert = Expert(env)
        for seed in range(2):
            observation, _ = env.reset(seed=seed)
            for _ in range(40):
                earlier = observation
                observation = env.step(expert() + np.array([0, 0.1], np.float32))[0]
                scene = core.state.scene
                drawn = renderer_for(core.simulator.town).draw_from_ego(
                    core.task.camera, scene.bodies[0], scene.lights[0]
                )
                expected = drawn.transpose(2, 0, 1).astype(float)
                error = np.abs(observation["camera"] - expected).mean()
                stale_error = np.abs(earlier["camera"] - expected).mean()
                assert error < min(0.05, stale_error)


def test_weather_is_drawn_by_the_seed_shows_in_the_image_and_is_restored(lite):
    server = lite("--town", "Ring")
    world = server.client().get_world()
    world.set_weather(carla.WeatherParameters.WetSunset)
    noon = str(carla.WeatherParameters.ClearNoon)
    seen = []
    weather = {"presets": "clearnoon,HardRainNight", "jitter": 0.3}
    with gym.make("CarlaRL/Straight-v0", server=server.address, town="Ring", obs="camera", weather=weather) as env:
        for seed in (*range(12), 0):
            observation, _ = env.reset(seed=seed)
            seen.append((observation["camera"].mean(), world.get_weather()))
    assert seen[0][1] == seen[-1][1]
    assert len({each.sun_altitude_angle for _, each in seen if not each.precipitation}) > 1
    assert {(each.precipitation > 0, brightness < 60) for brightness, each in seen} == {(True, True), (False, False)}
    assert world.get_weather() == carla.WeatherParameters.WetSunset
    assert str(carla.WeatherParameters.ClearNoon) == noon


def test_weather_parameters_are_set_at_once_last_through_a_reset_and_are_restored(lite):
    server = lite("--town", "Ring")
    world = server.client().get_world()
    world.set_weather(carla.WeatherParameters.WetSunset)
    night = DEFAULT_WEATHER | {"sun_altitude_angle": -60.0, "fog_density": 5.0}
    with gym.make("CarlaRL/Straight-v0", server=server.address, town="Ring", obs="camera") as env:
        simulator = env.unwrapped.core.simulator
        by_day = env.reset(seed=0)[0]["camera"]
        simulator.set_weather_parameters(night)
        assert {name: getattr(world.get_weather(), name) for name in night} == pytest.approx(night)
        assert env.step(np.zeros(2))[0]["camera"].mean() < by_day.mean() / 2
        assert simulator.place(np.arange(1), ego_starts()).all()
        assert world.get_weather().sun_altitude_angle == -60
        with pytest.raises(CarlaRLError, match="Did you mean 'fog_density'"):
            simulator.set_weather_parameters({"fog_densty": 1.0})
    assert world.get_weather() == carla.WeatherParameters.WetSunset


def test_weather_names_are_carlas_and_need_a_server():
    assert set(PRESETS) == {name for name in dir(carla.WeatherParameters) if name[0].isupper()} - {"Default"}
    assert load_task("Straight", {"weather": {"presets": "all"}}).weather.presets == PRESETS
    with pytest.raises(CarlaRLError, match="Did you mean 'ClearNoon'"):
        load_task("Straight", {"weather": {"presets": "ClearNon"}})
    with pytest.raises(CarlaRLError, match="has no weather"):
        gym.make("CarlaRL/Straight-v0", obs="camera", weather={"jitter": 1})


def test_only_the_worst_episodes_keep_their_images(lite, monkeypatch):
    monkeypatch.setattr(rollouts, "MAX_EPISODES_WITH_IMAGES", 2)
    task = load_task("Straight", {"obs": "camera", "max_steps": 5})
    with contextlib.closing(EvalEnvs(task, ServerAddress.parse(lite().address), 5)) as envs:
        episodes = sorted(envs.drive(Expert, 0), key=lambda each: each.rank)
    assert [len(each.images.get("front", ())) for each in episodes] == [6, 6, 0, 0, 0]


@pytest.mark.slow
def test_a_run_on_a_servers_camera_records_its_own_images_with_the_chase_camera(lite, tmp_path):
    changes = support.settings(task__chase="true", task__weather__presets="ClearNight", eval__final_videos=1)
    run = ["--obs", "camera", "--serial", "--servers", lite().address, "--steps", 400, "--out", tmp_path / "run"]
    support.command("train", *support.TINY, *changes, *run)
    with av.open(str(next(tmp_path.glob("run/videos/*.mp4")))) as container:
        image = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert 10 < image[:360, 300:800].mean() < 60  # a redrawn one would be in daylight
    (stored,) = EpisodeArchive(next(tmp_path.glob("run/episodes/*.zip"))).episodes([0])
    assert {name: each.shape for name, each in stored.at(0).scene.images.items()} == {
        "front": (1, 48, 96, 3),
        "chase": (1, 360, 800, 3),
    }
    policy = load_policy(tmp_path / "run")
    assert policy(gym.make("CarlaRL/Straight-v0", obs="camera").reset(seed=0)[0]).shape == (2,)


def test_a_camera_is_refused_on_a_server_without_a_renderer(fleet, tmp_path):
    port = support.free_port()
    support.command("fleet", "start", "--lite", "--no-render", "--port", port)
    refusal = support.command("train", "--task", "Straight", "--obs", "camera", "--out", tmp_path / "run", status=2)
    assert "was started with --no-render" in refusal.stderr
    assert not (tmp_path / "run").exists()
    with pytest.raises(CarlaRLError, match="--no-render"):
        gym.make("CarlaRL/Straight-v0", server=f"localhost:{port}", mode="eval", chase=True)
    gym.make("CarlaRL/Straight-v0", server=f"localhost:{port}").close()
