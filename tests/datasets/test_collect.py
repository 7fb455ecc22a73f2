"""`collect` stores what the environment gave, and the same data however the work was divided."""

import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
import support
from collecting import STRAIGHT, collect
from gymnasium.utils.env_checker import data_equivalence

import carla_rl
from carla_rl import CarlaRLError, Dataset
from carla_rl.collect import plan, workers
from carla_rl.runs.datasets.writer import DatasetWriter
from carla_rl.runs.seeds import SeedSet


def assert_replays(dataset, env, tolerance=0):
    """An environment that is given each episode's seed and actions shows the same steps."""
    for episode in dataset:
        observations = [env.reset(seed=episode.seed)[0]]
        for step, action in enumerate(episode.actions):
            observation, reward, terminated, truncated, info = env.step(action)
            observations.append(observation)
            assert episode.rewards[step] == np.float32(reward)
            assert episode.costs[step] == np.float32(info.get("cost", 0))
            is_cut = episode.ending == "cut" and step == len(episode) - 1
            assert (episode.terminations[step], episode.truncations[step]) == (terminated, truncated or is_cut)
        assert_same(episode.observations, observations, tolerance)
        if episode.ending != "cut":
            assert terminated or truncated
            assert episode.success == info.get("is_success")
            assert episode.ending == info.get("ending", "terminated" if terminated else "truncated")


def assert_same(stored, observations, tolerance):
    if isinstance(stored, dict):
        assert stored.keys() == observations[0].keys()
        for key in stored:
            assert_same(stored[key], [each[key] for each in observations], tolerance)
    else:
        np.testing.assert_allclose(stored, np.array(observations).astype(stored.dtype), rtol=0, atol=tolerance)


def joined(dataset, name):
    return np.concatenate([getattr(episode, name) for episode in dataset])


def test_episodes_are_those_of_the_training_environment(tmp_path):
    dataset = collect(tmp_path, "expert", "--task", "Curve", "--noise", 0.9, "--set", "task.max_steps=25", steps=310)
    episodes = list(dataset)
    assert dataset.steps == sum(map(len, episodes)) == 310
    assert {"off_route", "time_limit", "cut"} <= {episode.ending for episode in episodes}
    assert joined(dataset, "costs").any()
    assert_replays(dataset, gym.make("CarlaRL/Curve-v1", mode="train", max_steps=25))
    seeds = [episode.seed for episode in episodes]
    assert len(set(seeds)) == len(seeds)
    assert {seed >> 96 & 0xFFFFFFFF for seed in seeds} == {SeedSet.TRAINING}

    whole = [episode for episode in episodes if episode.ending != "cut"]
    summary = dataset.summary()
    assert summary["success_rate"] == np.mean([episode.success for episode in whole])
    assert summary["return_mean"] == pytest.approx(np.mean([episode.rewards.sum() for episode in whole]), rel=1e-5)
    assert summary["cost"] == np.mean([episode.costs.sum() for episode in whole])
    assert (summary["task"], summary["simulator"], summary["noise"]) == ("Curve-v1", "builtin", 0.9)


def test_labels_are_what_the_driver_wanted_in_the_states_that_noise_led_to(tmp_path):
    dataset = collect(tmp_path, "expert", *STRAIGHT, "--noise", 0.1, steps=200)
    env = gym.make("CarlaRL/Straight-v1", obs="vector")
    for episode in dataset:
        env.reset(seed=episode.seed)
        for action, label in zip(episode.actions, episode.labels, strict=True):
            np.testing.assert_array_equal(label, carla_rl.Expert(env)())
            env.step(action)
    assert (joined(dataset, "actions") - joined(dataset, "labels"))[:, 1].std() == pytest.approx(0.1, rel=0.15)


def test_epsilon_replaces_that_share_of_discrete_actions(tmp_path):
    dataset = collect(tmp_path, "expert", *STRAIGHT, "--actions", "discrete", "--epsilon", 0.25, steps=300)
    assert (joined(dataset, "actions") != joined(dataset, "labels")).mean() == pytest.approx(0.25, abs=0.08)
    assert_replays(dataset, gym.make("CarlaRL/Straight-v1", obs="vector", actions="discrete"))


def test_a_policy_sees_its_own_observations_while_others_are_recorded(tmp_path):
    policy = carla_rl.load_policy("Straight")
    assert policy.task["obs"] == "bev"
    dataset = collect(tmp_path, "Straight", "--obs", "vector", steps=60)
    assert_replays(dataset, gym.make("CarlaRL/Straight-v0", **policy.task | {"obs": "vector"}))
    env = gym.make("CarlaRL/Straight-v0", **policy.task)
    for episode in dataset:
        observation, _ = env.reset(seed=episode.seed)
        for action in episode.actions:
            np.testing.assert_allclose(action, policy(observation), atol=1e-5)
            observation = env.step(action)[0]


def test_a_function_sees_what_policy_obs_says(tmp_path):
    (tmp_path / "mine.py").write_text("def drive(observation):\n    print('noise')\n    return 0.5, observation[69]")
    function = f"{tmp_path}/mine.py:drive"
    dataset = collect(tmp_path / "data", function, "--obs", "bev", "--policy-obs", "vector", steps=20)
    assert next(iter(dataset)).observations.keys() == {"bev", "state"}
    assert (joined(dataset, "actions")[:, 0] == 0.5).all()


@pytest.mark.slow
def test_the_cars_of_a_world_stay_together(tmp_path):
    dataset = collect(tmp_path, "heedless", "--task", "Crossing", "--set", "task.max_steps=60", steps=2000)
    env = gym.make_vec("CarlaRL/Crossing-v1", dataset.space_spec.agents, max_steps=60)
    assert 2000 <= dataset.steps < 2000 + env.num_envs
    recordings = dataset.recordings(0)
    assert not all(recording.rows["linked"][1:].all() for recording in recordings)
    for rows, about in recordings:
        _, info = env.reset(seed=[about.seed] * env.num_envs)
        active = ~info["resting"]
        successes = []
        for row in range(1, len(rows["linked"])):
            observation, reward, terminated, truncated, info = env.step(rows["action"][row])
            np.testing.assert_array_equal(rows["linked"][row], active)
            np.testing.assert_array_equal(rows["obs.observation"][row], observation)
            np.testing.assert_array_equal(rows["reward"][row], reward.astype("f4") * active)
            np.testing.assert_array_equal(rows["terminated"][row], terminated & active)
            successes += [info["is_success"][car] for car in np.flatnonzero(active & (terminated | truncated))]
            active &= ~(terminated | truncated)
        assert not active.any()
        assert about.success == all(successes)
    assert sum(map(len, dataset)) == dataset.steps


@pytest.mark.slow
def test_every_sense_is_stored(tmp_path):
    senses = "bev,camera,depth,lidar,objects,semantic"
    dataset = collect(tmp_path, "expert", "--task", "Follow", "--obs", senses, "--set", "task.max_steps=4", steps=32)
    assert_replays(dataset, gym.make("CarlaRL/Follow-v1", obs=senses, max_steps=4), tolerance=1 / 4096)


def test_towns_take_turns(tmp_path):
    flags = ["--task", "Curve", "--obs", "vector", "--town", "Ring,Roundabout", "--set", "task.max_steps=10"]
    dataset = collect(tmp_path, "expert", *flags, steps=320)
    in_ring = sum(len(episode) for episode in dataset if episode.town == "Ring")
    assert dataset.summary()["towns"] == ["Ring", "Roundabout"]
    assert in_ring == 160


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {}),
        ("toys:Aim-v0", {"kind": "image"}),
        ("toys:Aim-v0", {"kind": "dict"}),
        ("cost_toys:Pick-v0", {}),
        ("cost_toys:Throttle-v0", {}),
    ],
)
def test_other_environments(name, options, tmp_path):
    flags = [f"--set=env.options.{key}={value}" for key, value in options.items()]
    dataset = collect(tmp_path, "random", "--env", name, *flags, steps=95)
    assert dataset.steps == 95
    assert dataset.index.has_costs == ("Throttle" in name)
    assert len(np.unique(joined(dataset, "actions"))) > 1
    assert_replays(dataset, gym.make(name, **options))


def stopped(out, monkeypatch, after_chunks, *arguments, steps):
    """Collects until that many chunks are stored, and then acts as on Ctrl-C."""
    add = DatasetWriter.add

    def add_then_stop(self, *chunk, **changes):
        add(self, *chunk, **changes)
        if len(self.index.chunks) == after_chunks:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(DatasetWriter, "add", add_then_stop)
        with pytest.raises(KeyboardInterrupt):
            collect(out, *arguments, steps=steps)
    return Dataset(out)


@pytest.mark.parametrize(
    "arguments",
    [
        ("random", *STRAIGHT, "--set", "task.max_steps=10"),
        ("expert", "--task", "Follow", "--noise", 0.5, "--set", "task.max_steps=15"),
        ("random", "--env", "CartPole-v1", "--epsilon", 0.5),
    ],
)
def test_a_resumed_collection_has_the_same_data(arguments, tmp_path, monkeypatch, capsys):
    whole = collect(tmp_path / "whole", *arguments, steps=240)
    part = stopped(tmp_path / "resumed", monkeypatch, 1, *arguments, steps=240)
    assert 0 < part.steps < 240
    assert not part.summary()["complete"]
    assert "Run the same command to go on" in capsys.readouterr().err
    assert collect(tmp_path / "resumed", *arguments, steps=240).digest == whole.digest
    assert collect(tmp_path / "other", *arguments, "--seed", 1, steps=240).digest != whole.digest


def test_more_steps_are_added_and_other_settings_refused(tmp_path):
    before = list(collect(tmp_path, "expert", *STRAIGHT, steps=50))
    grown = collect(tmp_path, "expert", *STRAIGHT, steps=120)
    assert (grown.steps, grown.index.complete) == (120, True)
    assert data_equivalence([vars(each) for each in before], [vars(each) for each in list(grown)[: len(before)]])
    assert len({episode.seed for episode in grown}) == grown.summary()["episodes"]
    assert collect(tmp_path, "expert", *STRAIGHT, steps=120).digest == grown.digest
    for arguments, message in [
        (["random"], "it has driver=expert, and this command has driver=random"),
        (["expert", "--noise", 0.1], "noise=0.0, and this command has noise=0.1"),
        (["expert", "--seed", 1], "seed=0"),
        (["expert", "--set", "task.target_speed=9"], "task.target_speed=9"),
        (["expert", "--steps", 119], "has 120 steps already"),
    ]:
        with pytest.raises(CarlaRLError, match=message):
            collect(tmp_path, *arguments, *STRAIGHT, steps=500)
    assert Dataset(tmp_path).digest == grown.digest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["expert", "--noise", "nan"], "must be a number from 0"),
        (["expert", "--epsilon", 2], "must be a number from 0 to 1"),
        (["expert", "--actions", "discrete", "--noise", 0.1], "Use --epsilon"),
        (["expert", "--policy-obs", "vector"], "Leave out --policy-obs"),
        (["expert", "--route-ids", "0"], "--route-ids needs --routes"),
        (["expert", "--env", "CartPole-v1"], "the expert drives only"),
        (["random", "--env", "CartPole-v1", "--obs", "vector"], "are for tasks"),
        (["random", "--env", "CartPole-v1", "--sim", "carla"], "--env goes with no"),
        (["random", "--env", "cost_toys:Throttle-v0", "--set", "env.options.costs=[nan]"], "'cost' is NaN"),
        (["Straight", "--set", "task.raw_steer=true"], "trained with task.raw_steer=False"),
        (["expert", "--set", "agent.batch_size=1"], "--set takes only"),
    ],
)
def test_bad_input(arguments, message, tmp_path):
    with pytest.raises(CarlaRLError, match=message):
        collect(tmp_path, *arguments)
    assert not (tmp_path / "dataset.json").exists()


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(CarlaRLError, match=r"holds 'thesis\.tex'"):
        collect(tmp_path, "expert")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.slow
def test_workers_give_the_same_data_through_a_kill_and_ctrl_c(tmp_path):
    arguments = ["expert", *STRAIGHT, "--noise", "0.3"]
    out = tmp_path / "shared"
    for stop, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        before = Dataset(out).steps if out.exists() else 0
        flags = ["--steps", "1e9", "--jobs", "2", "--out", str(out)]
        command = [sys.executable, "-m", "carla_rl.collect", *arguments, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                support.wait_for(
                    lambda before=before: (
                        process.poll() is not None or ((out / "dataset.json").exists() and Dataset(out).steps > before)
                    )
                )
                children = psutil.Process(process.pid).children()
                process.send_signal(stop)
                errors = process.communicate(timeout=support.PATIENCE)[1]
            finally:
                process.kill()
        assert (process.returncode, len(children)) == (status, 2), errors
        assert "Traceback" not in errors
        support.wait_for(lambda children=children: all(support.is_gone(child.pid) for child in children))
        assert before < sum(map(len, Dataset(out)))
    steps = max(Dataset(out).steps + 100, plan.MIN_BATCHES * plan.BATCH_STEPS)  # so its batches are as long as theirs
    assert collect(out, *arguments, steps=steps).digest == collect(tmp_path / "alone", *arguments, steps=steps).digest


@pytest.mark.slow
def test_a_function_drives_another_environment_in_workers(tmp_path):
    (tmp_path / "mine.py").write_text("def drive(observation):\n    return int(observation[2] > 0)")
    arguments = [f"{tmp_path}/mine.py:drive", "--env", "CartPole-v1"]
    assert collect(tmp_path / "two", *arguments, "--jobs", 2).digest == collect(tmp_path / "one", *arguments).digest


@pytest.mark.slow
def test_only_the_training_routes_of_a_file_are_driven(tmp_path):
    routes = tmp_path / "routes.xml"
    support.command("maps", "routes", "City", "--count", 24, "--out", routes)
    dataset = collect(tmp_path / "data", "full-throttle", "--routes", routes, "--obs", "vector", steps=1200)
    env = gym.make("CarlaRL/Drive-v1", routes_file=routes, obs="vector")
    split = env.unwrapped.core.route_set.split(env.unwrapped.core.town)
    driven = {episode.route for episode in dataset}
    assert split.is_apart
    assert len(driven) > 12
    assert driven <= set(split.routes["train"])
    assert_replays(dataset, env)


@pytest.mark.slow
def test_each_server_has_a_worker_and_the_others_take_over_from_a_lost_one(lite, tmp_path, monkeypatch, capsys):
    servers = [lite(), lite()]
    handle = workers.Workers._handle

    held_back = []

    def kill_the_first_server(self, connection, message):
        """The second worker begins only once the first has failed."""
        if self._servers[connection].port == servers[1].port and len(self._servers) == 2:
            held_back.append(connection)
            return
        if len(self._servers) == 2 and message is not None:
            servers[0].kill()
        handle(self, connection, message)
        if held_back and len(self._servers) == 1:
            handle(self, held_back.pop(), None)

    monkeypatch.setattr(workers.Workers, "_handle", kill_the_first_server)
    flags = ["--servers", ",".join(server.address for server in servers), "--jobs", 2, "--set", "timeouts.tick=3"]
    dataset = collect(tmp_path / "data", "expert", *STRAIGHT, *flags, steps=300)
    summary = dataset.summary()
    assert (summary["simulator"], summary["steps"], summary["success_rate"]) == ("lite", 300, 1)
    assert f"going on without the server {servers[0].address}" in capsys.readouterr().err
    support.assert_left_clean(servers[1].port)
