"""Training with a cost, and with a limit on it."""

import itertools
import json

import numpy as np
import pytest
from in_process import InProcessRun, output_of, scores
from support import TINY, settings

from carla_rl import CarlaRLError, train
from carla_rl.env.config.external_env import ExternalEnvConfig
from carla_rl.env.config.files import read_task
from carla_rl.runs.metrics import read_rows
from carla_rl.runs.ranking import policy_rank
from carla_rl.training.ray.remote_actor import RemoteActor, RemoteProgress

THROTTLE = [
    *("--env", "cost_toys:Throttle-v0", "--serial", "--device", "cpu"),
    *settings(agent__network__width=32, agent__batch_size=32, agent__gamma=0.5, eval__episodes=1, eval__videos=0),
    *settings(eval__final_videos=0, eval__bias_episodes=0),
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--task Straight --algo td3", "agent.cost_limit has no effect on td3; it is for dsac, ppo"),
        ("--env Pendulum-v1", "Pendulum-v1 reports no cost"),
        ("--env cost_toys:Throttle-v0 --set env.options.costs=[1,-2]", "reports a cost of -2"),
        ("--env cost_toys:Throttle-v0 --set env.options.costs=[[1,2]]", "reports no cost"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(arguments, message, tmp_path):
    with pytest.raises(CarlaRLError, match=message):
        output_of(train, *arguments.split(), *settings(agent__cost_limit=1), "--out", tmp_path / "run")


def test_a_limit_in_a_file_is_not_dropped_for_another_algorithm(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text('task = "Straight"\nalgo = "dsac"\n[agent]\ncost_limit = 1\n')
    with pytest.raises(CarlaRLError, match="has no effect on sac"):
        output_of(train, "--config", path, "--algo", "sac", "--print-config")


def test_a_whole_number_from_one_environment_does_not_round_the_costs_of_the_others():
    envs = ExternalEnvConfig(id="cost_toys:Throttle-v0", options={"costs": [0, 0.5]}).make_vec(8)
    envs.reset(seed=0)
    costs = np.array([envs.step(envs.action_space.sample())[-1]["cost"] for _ in range(10)])
    assert costs[costs[:, 0] == 0].max() == 0.5


def test_the_curves_and_the_learner_get_each_episodes_cost():
    task = {**read_task("Straight"), "obs": "vector"}
    run = InProcessRun({"task": task, "actors": 1, "device": "cpu", "collect": {"num_envs": 4}})
    actor = run.open_actor()
    for _ in range(200):
        actor.step()
    costs = actor.metrics["cost"]
    assert len(costs) == len(actor.metrics["return"])
    assert set(costs) == {0, 1}
    assert run.shared.replay.latest_episode_costs(1000).tolist() == costs


def test_an_actor_on_a_cluster_sends_the_costs_of_episodes_that_span_its_calls():
    run = InProcessRun({"env": {"id": "cost_toys:Throttle-v0", "options": {"costs": [0.5]}}, "actors": 1})
    remote = RemoteActor(run.resolved.actor_config(0), run.resolved.config.faults, 0)
    remote.open(None, {})
    for _ in range(10):
        rows, metrics = remote.collect(1, None, RemoteProgress())
        run.shared.replay.shards[0].extend(rows)
    remote.close()
    assert run.shared.replay.latest_episode_costs(1).tolist() == metrics["cost"] == [5] * 32


def test_the_best_policy_keeps_to_the_limit_or_else_comes_closest():
    rows = [(0.5, 1.0, 90), (0.2, 0.9, 80), (0.0, 0.0, -5), (0.1, 0.7, 50), (0.0, 0.7, 60)]
    worst_first = [{"cost": cost, "success_rate": success, "return_mean": earned} for cost, success, earned in rows]
    limited = [each | {"cost_limit": 0.1} for each in worst_first]
    assert all(policy_rank(worse) < policy_rank(better) for worse, better in itertools.pairwise(limited))
    assert max(worst_first, key=policy_rank) == worst_first[0]


def test_a_restored_learner_and_actor_go_on_exactly():
    def run(restart_at):
        task = {**read_task("Straight"), "obs": "vector"}
        agent = {"cost_limit": 0.01, "n_step": 3, "batch_size": 8, "network": {"width": 8}}
        collect = {"num_envs": 4, "warmup": 200, "steps_per_update": 10}
        parts = InProcessRun({"task": task, "serial": True, "device": "cpu", "agent": agent, "collect": collect})
        learner = parts.make_learner()
        actor = parts.open_actor()
        for step in range(100):
            if step == restart_at:
                learner.snapshot()
                learner = parts.make_learner()
                actor.open(actor.save())
            actor.step()
            while parts.rate_limiter.update_is_due:
                learner.update(0.0)
        assert learner.algorithm.lagrange_multiplier > 0
        learner.snapshot()
        return parts.shared.snapshot.read()[1]

    assert run(restart_at=75) == run(restart_at=None)


@pytest.mark.slow
def test_a_resume_may_change_the_limit_but_not_add_one(tmp_path):
    arguments = [*TINY, "--serial", "--sim", "builtin", "--steps", 400, *settings(eval__bias_episodes=0)]
    output_of(train, *arguments, *settings(agent__cost_limit=0.01), "--out", tmp_path / "limited")
    output_of(train, "--resume", tmp_path / "limited", "--steps", 500, *settings(agent__cost_limit=5))
    assert json.loads((tmp_path / "limited/run.json").read_text())["best"]["cost_limit"] == 5
    output_of(train, *arguments, "--out", tmp_path / "free")
    with pytest.raises(CarlaRLError, match="cannot be added when a run is resumed"):
        output_of(train, "--resume", tmp_path / "free", "--steps", 500, *settings(agent__cost_limit=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "changes"),
    [
        ("dsac", settings(collect__steps_per_update=8, agent__learning_rate=3e-3)),
        ("ppo", settings(agent__ppo__rollout_steps=128, agent__ppo__epochs=2)),
    ],
)
def test_training_settles_at_the_limit(algo, changes, tmp_path):
    run = tmp_path / "run"
    limit = settings(agent__cost_limit=2.5, agent__multiplier__learning_rate=0.01, agent__multiplier__episodes=10)
    output_of(train, *THROTTLE, "--algo", algo, "--steps", 10_000, *changes, *limit, "--out", run)
    last = scores(run / "policies/last.safetensors", "--episodes", 1, "--trust-code")
    assert last["cost"] == pytest.approx(2.5, abs=1)  # without the limit it is 10
    assert last["return_mean"] == pytest.approx(5, abs=1.2)
    assert json.loads((run / "run.json").read_text())["best"]["cost"] <= 2.5
    assert {"cost", "cost_q", "lagrange_multiplier"} <= {key for row in read_rows(run / "metrics.jsonl") for key in row}
