"""A task file's [defaults] tables, and the choices that suit a run to its machine."""

import dataclasses

import numpy as np
import pytest
import torch
from in_process import InProcessRun
from small_agents import FLAT, agent, needs_gpu

from carla_rl import CarlaRLError, Trainer
from carla_rl.agents.policy import inference_device
from carla_rl.env.config.files import read_task, task_file
from carla_rl.roads import catalog
from carla_rl.training.runtime import resources

TABLES = """
[defaults.off_policy]
steps = 7000
collect.steps_per_update = 5.0
agent.batch_size = 16

[defaults.on_policy]
agent.ppo.rollout_steps = 4096
"""


@pytest.fixture
def task(tmp_path):
    path = tmp_path / "Mine.toml"
    path.write_text(task_file("Lane").read_text() + TABLES)
    return path


def chosen(task, **flags):
    values = Trainer(task=task, **flags).settings
    return values.get("steps"), values["agent"]["batch_size"]


def test_they_lie_under_what_the_user_gives_and_hold_for_their_family(task):
    assert chosen(task) == (7000, 16)
    assert chosen(task, algo="td3") == (7000, 16)
    assert chosen(task, steps=900, settings={"agent.batch_size": 8}) == (900, 8)
    assert chosen(task, minutes=1) == (None, 16)
    assert chosen(task, algo="ppo") == chosen("Lane", algo="ppo")
    assert chosen(task, algo="dagger", teacher="expert") == chosen("Lane", algo="dagger", teacher="expert")


def test_servers_keep_their_own_defaults(task):
    assert chosen(task, servers="127.0.0.1:2000") == chosen("Lane", servers="127.0.0.1:2000")


def test_a_run_that_is_shorter_than_the_rollout_goes_without(task):
    def rollout(steps):
        return Trainer(task=task, algo="ppo", steps=steps).settings["agent"]["ppo"]["rollout_steps"]

    assert (rollout(5000), rollout(3000)) == (4096, 2048)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("on_policy", "onpolicy", "Did you mean 'on_policy'"),
        ("steps = 7000", "seed = 1", "cannot set `seed`"),
        ("ppo.rollout_steps", "ppo.rolout", "agent.ppo.rolout"),
        ("batch_size = 16", "batch_size = 0", "agent.batch_size"),
        ("[defaults.off_policy]", "[defaults]", "belongs in"),
        ("[defaults.off_policy]", "[defaults]\nalgo = 'pppo'\n[defaults.off_policy]", "Did you mean 'ppo'"),
        ("[defaults.off_policy]", "[defaults.task]\nmax_steps = 5\n[defaults.off_policy]", "what evaluation ignores"),
        ("[defaults.on_policy]", "[defaults.on_policy]\nteacher = 'mine.py:Driver'", "the only teacher"),
    ],
)
def test_a_mistake_in_either_table_names_the_file(task, old, new, message):
    task.write_text(task.read_text().replace(old, new))
    with pytest.raises(CarlaRLError, match=message) as error:
        Trainer(task=task)
    assert "Mine.toml" in str(error.value)


def recipe_of(**flags):
    values = Trainer(task="Drive", **flags).settings
    task = values["task"]
    return values["algo"], values.get("teacher", ""), list(task["towns"]), task["drive"]["replay_failures"]


@pytest.fixture
def with_town07(monkeypatch):
    """Only its name is looked at."""
    city = catalog.known_towns()["City"]
    monkeypatch.setattr(catalog, "known_towns", lambda: {"City": city, "Town07": city})


def test_drives_recipe_names_its_algorithm_teacher_and_towns_and_warns_of_those_missing(with_town07, capsys):
    assert recipe_of() == ("ppo", "expert", ["City", "Town07"], 0.5)
    assert "maps get Town01 Town03 Town10HD Town12`" in capsys.readouterr().err
    assert recipe_of(algo="sac") == ("sac", "", ["City", "Town07"], 0.5)
    assert recipe_of(algo="dagger", teacher="heedless") == ("dagger", "heedless", ["City", "Town07"], 0.5)
    assert recipe_of(settings={"teacher": ""})[:2] == ("ppo", "")
    assert recipe_of(servers="127.0.0.1:2000") == ("dsac", "", ["City"], 0)


@pytest.mark.parametrize("flags", [{"town": "City"}, {"actors": 1}, {"settings": {"task.drive.types": ["Accident"]}}])
def test_its_towns_give_way_to_what_the_user_chose(flags, with_town07, capsys):
    assert recipe_of(**flags)[2] == ["City"]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("cores", "worlds", "actors"), [(2, 128, 1), (16, 128, 4), (16, 512, 8), (128, 4096, 64)])
def test_ppos_actors_grow_with_the_cores_and_the_worlds(monkeypatch, cores, worlds, actors):
    monkeypatch.setattr(resources, "cores", lambda: cores)
    trainer = Trainer(task="Lane", obs="vector", algo="ppo", device="cpu", settings={"collect.num_envs": worlds})
    assert trainer.settings["actors"] == actors


def vector_run(learner_device, **collect):
    task = {**read_task("Straight"), "obs": "vector"}
    return InProcessRun({"task": task, "actors": 1, "device": learner_device, "collect": {"warmup": 1, **collect}})


@pytest.mark.parametrize(
    ("collect", "devices"),
    [
        ({"num_envs": 64, "device": "auto"}, ("cpu", "cuda:1")),
        ({"num_envs": 8, "device": "auto"}, ("cpu",)),
        ({"num_envs": 64}, ("cpu",)),
    ],
)
def test_only_an_actor_with_many_worlds_tries_the_learners_gpu(collect, devices):
    resolved = vector_run("cpu", **collect).resolved
    assert resolved.actor_config(0).devices == ("cpu",)
    assert dataclasses.replace(resolved, devices=("cuda:1",)).actor_config(0).devices == devices


def test_actors_on_a_gpu_need_one():
    with pytest.raises(CarlaRLError, match="a learner on a GPU"):
        vector_run("cpu", device="cuda")


def test_the_faster_device_is_chosen_and_one_that_fails_is_not(monkeypatch, capsys):
    def choose():
        observations = {"observation": np.zeros((4, 1), np.float32)}
        network = agent().policy
        monkeypatch.setattr(network, "to", lambda device: network)
        return inference_device.move_to_fastest(network, FLAT, observations, ["cpu", "meta"]).type

    assert choose() == "cpu"  # nothing can be read from the meta device
    assert "cannot run on meta" in capsys.readouterr().out
    monkeypatch.setattr(inference_device, "_seconds_per_call", lambda *given: 1 + (given[-1].type == "cpu"))
    assert choose() == "meta"


@needs_gpu
def test_an_actor_on_a_gpu_takes_the_same_actions():
    actions = []
    for device in ("cpu", "cuda"):
        run = vector_run("cuda", device=device)
        run.make_learner()
        actor = run.open_actor()
        for _ in range(3):
            actor.step()
        assert actor._device.type == device
        actions.append(run.shared.replay.shards[0].data["action"][:4].copy())
    torch.testing.assert_close(*actions, atol=1e-3, rtol=0)


def test_only_evaluations_that_are_far_enough_apart_have_videos(tmp_path, monkeypatch):
    filmed = []
    monkeypatch.setattr("carla_rl.evaluation.video.driving.record", lambda _, count, stem, *rest: filmed.append(stem))
    changes = {"eval.every": 500, "eval.video_every": 900, "eval.episodes": 1, "eval.final_videos": 0}
    flags = {"obs": "vector", "serial": True, "verbose": False, "out": tmp_path / "run"}
    run = Trainer(task="Straight", steps=2900, settings={**changes, "collect.warmup": 100}, **flags).train()
    steps = [row["step"] for row in run.evaluations[:-1]]
    assert len(steps) == 5
    assert [int(stem.name.removeprefix("step-")) for stem in filmed] == steps[::2]
