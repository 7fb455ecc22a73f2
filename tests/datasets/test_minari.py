"""Export to Minari and import from it, judged by the library itself."""

import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from collecting import STRAIGHT, collect
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import data_equivalence
from in_process import output_of

import carla_rl
from carla_rl import CarlaRLError, Dataset
from carla_rl.dataset import __main__ as dataset_command
from carla_rl.env.config.files import load_task
from carla_rl.runs.datasets.fit import check_fits
from carla_rl.runs.env_spec import TaskEnvSpec, env_spec_from

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore:.* is set to None", "ignore:env_spec is None")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    return tmp_path / "store"


def imported(source, out):
    output_of(dataset_command, "import", source, "--out", out)
    return Dataset(out)


def episode_of(env, seed, steps=1000, driver=None):
    """As Minari's own collector would hold it."""
    env.action_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    columns = {"observations": [observation], "actions": [], "rewards": [], "terminations": [], "truncations": []}
    for _ in range(steps):
        action = driver(observation) if driver else env.action_space.sample()
        observation, reward, terminated, truncated, _ = env.step(action)
        for column, value in zip(columns.values(), (observation, action, reward, terminated, truncated), strict=True):
            column.append(value)
        if terminated or truncated:
            break
    if isinstance(observation, dict):
        columns["observations"] = {key: [each[key] for each in columns["observations"]] for key in observation}
    return minari.data_collector.EpisodeBuffer(seed=seed, **columns)


@pytest.mark.parametrize(
    "arguments",
    [
        ("expert", "--task", "Curve", "--noise", 0.8),
        ("expert", *STRAIGHT, "--actions", "discrete"),
        ("expert", "--task", "Follow", "--obs", "objects"),
        ("random", "--env", "toys:Aim-v0", "--set", "env.options.kind=dict"),
    ],
)
def test_minari_reads_an_export_and_it_comes_back_unchanged(arguments, tmp_path):
    ours = collect(tmp_path / "data", *arguments, steps=60)
    output_of(dataset_command, "export", ours.path, "--minari", "mine/test-v0", "--trust-code")
    theirs = minari.load_dataset("mine/test-v0")
    assert (theirs.total_steps, theirs.total_episodes) == (60, ours.summary()["episodes"])
    env = theirs.recover_environment()
    assert (env.observation_space, env.action_space) == (theirs.observation_space, theirs.action_space)
    for own, episode in zip(ours, theirs, strict=True):
        env.reset(seed=own.seed)
        assert [np.float32(env.step(action)[1]) for action in episode.actions] == episode.rewards.tolist()
        for name in ("terminations", "truncations"):
            np.testing.assert_array_equal(getattr(episode, name), getattr(own, name))
        assert first_of(episode.observations) in theirs.observation_space
    back = imported("mine/test-v0", tmp_path / "back")
    assert data_equivalence([vars(each) for each in back], [vars(each) for each in ours])
    assert (back.index.layout, back.index.environment) == (ours.index.layout, ours.index.environment)


def first_of(observations):
    if isinstance(observations, dict):
        return {key: first_of(value) for key, value in observations.items()}
    return observations[0]


def test_each_car_is_an_episode_of_its_own(tmp_path):
    ours = collect(tmp_path / "data", "expert", "--task", "Crossing", "--obs", "vector", steps=20)
    output_of(dataset_command, "export", ours.path, "--minari", "cars-v0")
    theirs = minari.load_dataset("cars-v0")
    assert [len(episode) for episode in theirs] == [len(episode) for episode in ours]
    assert theirs.total_episodes > ours.summary()["episodes"]


def test_anothers_data_set_is_imported_with_its_environment(tmp_path, store):
    env = gym.make("Pendulum-v1", g=5.0, max_episode_steps=30)
    buffers = [episode_of(env, 0), episode_of(env, 1, steps=7)]
    minari.create_dataset_from_buffers("pendulum/random-v0", buffers, env=env, author="Somebody")
    dataset = imported(store / "pendulum" / "random-v0", tmp_path / "data")
    assert [(len(each), each.ending, each.seed) for each in dataset] == [(30, "truncated", 0), (7, "cut", 1)]
    for episode, buffer in zip(dataset, buffers, strict=True):
        np.testing.assert_array_equal(episode.observations, buffer.observations)
        np.testing.assert_allclose(episode.actions, buffer.actions, atol=1e-6)
        np.testing.assert_allclose(episode.rewards, buffer.rewards, rtol=1e-6)
        assert episode.truncations.nonzero()[0].tolist() == [len(episode) - 1]
    assert dataset.summary()["minari"]["author"] == ["Somebody"]
    values = {"env": {"id": "Pendulum-v1", "options": {"g": 5.0}, "max_steps": 30}}
    assert check_fits(dataset, env_spec_from(values)) == []
    with pytest.raises(CarlaRLError, match="holds a data set already"):
        imported("pendulum/random-v0", tmp_path / "data")


def test_one_that_minari_recorded_in_our_task_fits_that_task(tmp_path):
    env = gym.make("CarlaRL/Curve-v1", view={"size": 32})
    minari.create_dataset_from_buffers("curve-v0", [episode_of(env, 0)], env=env)
    dataset = imported("curve-v0", tmp_path / "data")
    assert check_fits(dataset, TaskEnvSpec(load_task("Curve", {"view": {"size": 32}}))) == []


@pytest.mark.slow
def test_an_import_is_trained_on(tmp_path):
    env = gym.make("CartPole-v1")
    buffers = [episode_of(env, seed, driver=lambda state: int(state[2] + 0.5 * state[3] > 0)) for seed in range(8)]
    minari.create_dataset_from_buffers("cartpole/balancing-v0", buffers, env=env)
    dataset = imported("cartpole/balancing-v0", tmp_path / "data")
    settings = {"eval.videos": 0, "eval.final_videos": 0, "eval.episodes": 2, "eval.every": 500}
    trainer = carla_rl.Trainer(
        algo="bc", dataset=dataset, steps=500, serial=True, out=tmp_path / "run", settings=settings
    )
    run = trainer.train()
    assert carla_rl.evaluate_policy(run.policy, episodes=5)["return_mean"] > 200  # random actions get 22


def test_endings_inside_an_episode_split_it_and_stray_actions_are_clipped(tmp_path, capsys):
    space = gym.spaces.Box(-1, 1, (1,))
    buffer = minari.data_collector.EpisodeBuffer(
        observations=np.arange(5, dtype="f4")[:, None],
        actions=np.float32([[0.5], [3], [0], [-1]]),
        rewards=[1.0, 2.0, 3.0, 4.0],
        terminations=[False, True, False, False],
        truncations=[False, False, False, True],
        infos={"cost": [0, 5, 6, 7, 8]},
    )
    minari.create_dataset_from_buffers("odd-v0", [buffer], observation_space=space, action_space=space)
    first, second = dataset = imported("odd-v0", tmp_path / "data")
    assert (first.observations.ravel().tolist(), second.observations.ravel().tolist()) == ([0, 1, 2], [2, 3, 4])
    assert (first.actions.ravel().tolist(), first.costs.tolist(), first.ending) == ([0.5, 1], [5, 6], "terminated")
    assert (second.rewards.tolist(), second.terminations.any(), second.ending) == ([3, 4], False, "truncated")
    assert "1 actions were outside" in capsys.readouterr().err
    output_of(dataset_command, "export", dataset.path, "--minari", "again-v0")
    assert minari.load_dataset("again-v0").action_space == space


def test_the_module_that_it_names_is_not_imported(tmp_path, store, monkeypatch):
    (tmp_path / "strangers_envs.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    env = gym.make("CartPole-v1")
    minari.create_dataset_from_buffers("strange-v0", [episode_of(env, 0)], env=env)
    path = store / "strange-v0" / "data" / "metadata.json"
    metadata = json.loads(path.read_text()) | {"env_spec": EnvSpec("Strange-v0", "strangers_envs:Env").to_json()}
    path.write_text(json.dumps(metadata))
    dataset = imported("strange-v0", tmp_path / "data")
    assert dataset.env_name == "strangers_envs:Strange-v0"
    with pytest.raises(CarlaRLError, match="add --trust-code"):
        output_of(dataset_command, "export", dataset.path, "--minari", "again-v0")
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(CarlaRLError, match="add --trust-code"):
        imported("strange-v0", tmp_path / "other")
    assert "strangers_envs" not in sys.modules


def test_bad_input(tmp_path, store):
    ours = collect(tmp_path / "data", "random", "--env", "CartPole-v1", steps=50)
    output_of(dataset_command, "export", ours.path, "--minari", "taken-v0")
    with pytest.raises(CarlaRLError, match="carla-rl dataset import"):
        Dataset(store / "taken-v0")
    (store / "taken-v0" / "data" / "main_data.hdf5").write_text("half a download")
    chunk = ours.path / "chunks" / "000001.npz"
    chunk.write_bytes(bytes(chunk.stat().st_size))
    for arguments, message in [
        (["export", ours.path, "--minari", "taken-v0"], "minari delete taken-v0"),
        (["export", ours.path, "--minari", "no version"], "not a Minari id"),
        (["export", ours.path, "--minari", "unversioned"], "not a Minari id"),
        (["export", ours.path, "--minari", "damaged-v0"], "is damaged"),
        (["import", "absent-v0", "--out", tmp_path / "out"], "minari download absent-v0"),
        (["import", ours.path, "--out", tmp_path / "out"], "not a Minari data set"),
        (["import", "taken-v0", "--out", tmp_path / "out"], "Download or copy it again"),
    ]:
        with pytest.raises(CarlaRLError, match=message):
            output_of(dataset_command, *arguments)
    assert [path.name for path in store.iterdir()] == ["taken-v0"]
