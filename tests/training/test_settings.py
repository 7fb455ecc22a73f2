"""How the settings of a run are layered, read and checked."""

import os

import pytest
import support
import tomli_w
from support import settings

from carla_rl import CarlaRLError, train
from carla_rl.env.config.files import load_task
from carla_rl.settings import tomllib
from carla_rl.training.config.schema import Config
from carla_rl.training.runtime import resources


@pytest.fixture
def resolved(capsys):
    def resolve(*arguments):
        train.main([*map(str, arguments), "--print-config"])
        return tomllib.loads(capsys.readouterr().out)

    return resolve


def test_every_setting_has_a_help_line_and_the_printed_config_reads_back(resolved, tmp_path, capsys):
    train.main(["--task", "Long", "--minutes", "2", "--print-config"])
    text = capsys.readouterr().out
    (tmp_path / "config.toml").write_text(text)
    for name in ("Park", "Crossing", "Drive"):  # they have tables that other tasks lack
        train.main(["--task", name, "--print-config"])
    for algo in ("td4", "ppo"):  # they have settings that other algorithms lack
        train.main(["--task", "Straight", "--algo", algo, "--print-config"])
    train.main(["--task", "Straight", "--algo", "dagger", "--teacher", "expert", "--print-config"])
    printed = text + capsys.readouterr().out + Config.parse({"algo": "iql", "dataset": "data"}).as_toml()
    for key, field in Config.describe():
        assert key.startswith("env.") or f"# {field.description}" in printed, key
        assert field.description, key
    assert text.isascii()  # so that it can be redirected to a file in any locale
    assert resolved("--config", tmp_path / "config.toml") == tomllib.loads(text)


def test_numbers_and_names_are_read_as_people_write_them(resolved):
    config = resolved(
        *("--task", "cUrVe", "--algo", "DSAC", "--town", "ring, GRID", "--steps", "1e6", "--seed", "1_000"),
        *settings(agent__learning_rate="3e-4", collect__replay_size="100_000", eval__every="2.5e4", agent__gamma=".9"),
        *settings(task__view__channels="road,route", checkpoint__replay="False"),
    )
    assert config["task"]["name"] == "Curve"
    assert config["task"]["towns"] == ["ring", "GRID"]
    assert config["actors"] >= 2
    assert config["steps"] == 10**6
    assert config["seed"] == 1000
    assert config["collect"]["replay_size"] == 10**5
    assert config["eval"]["every"] == 25_000
    assert config["agent"]["learning_rate"] == 3e-4
    assert config["agent"]["gamma"] == 0.9
    assert config["checkpoint"]["replay"] is False
    assert config["task"]["view"]["channels"] == ["road", "route"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_are_layered_under_flags_however_they_were_saved(encoding, resolved, tmp_path):
    folder = tmp_path / "mes tâches"
    folder.mkdir()
    (folder / "la ville.xodr").touch()
    (folder / "Côte.toml").write_bytes(
        '# côte\r\ntowns = ["la ville.xodr"]\r\ntarget_speed\u00a0= 8\r\nmax_steps = 2e2\r\n'.encode(encoding)
    )
    (folder / "config.toml").write_bytes(
        'task = "Côte.toml"\r\nseed = 4\r\nsteps = 1e5\r\n[agent]\r\ntau = 0.5\r\n'.encode(encoding)
    )
    config = resolved("--config", folder / "config.toml", "--seed", 5, *settings(task__target_speed=9))
    task = config["task"]
    assert task["name"] == "Côte"
    assert task["towns"] == [str(folder / "la ville.xodr")]
    assert task["target_speed"] == 9
    assert task["max_steps"] == 200
    assert (config["seed"], config["steps"], config["agent"]["tau"]) == (5, 100_000, 0.5)


def test_a_task_file_brings_its_own_training_defaults(resolved, tmp_path):
    task = tmp_path / "hard.toml"
    task.write_text("budget_multiplier = 2.5\n[agent]\ngamma = 0.9\ntau = 0.3\ntemperature = 2\n")
    (tmp_path / "config.toml").write_text('task = "hard.toml"\n[agent]\ntau = 0.5\n')
    config = resolved("--config", tmp_path / "config.toml")
    assert (config["steps"], config["eval"]["every"]) == (300_000, 25_000)
    assert [config["agent"][key] for key in ("gamma", "tau", "temperature")] == [0.9, 0.5, 2]
    agent = resolved("--task", task, "--algo", "td3", *settings(agent__gamma=0.5))["agent"]
    assert [agent[key] for key in ("gamma", "tau")] == [0.5, 0.3]
    assert "temperature" not in agent
    task.write_text("[agent]\ngama = 0.9\n")
    with pytest.raises(CarlaRLError, match=r"hard\.toml.*Did you mean 'agent\.gamma'"):
        resolved("--task", task)


def test_a_change_of_algorithm_drops_only_what_the_new_one_lacks(resolved, tmp_path):
    def stored(*arguments):
        (tmp_path / "config.toml").write_text(tomli_w.dumps(resolved(*arguments)))
        return "--config", tmp_path / "config.toml"

    assert resolved("--env", "Pendulum-v1", "--algo", "ppo")["agent"]["gamma"] == 0.99
    assert resolved(*stored("--task", "Junction", "--seed", 3), "--algo", "ppo")["seed"] == 3
    assert resolved(*stored("--task", "Straight", "--algo", "ppo"), "--actors", 5)["actors"] == 5
    assert resolved(*stored("--task", "Straight", "--algo", "ppo"), "--algo", "dsac")["collect"]["replay_size"] > 1e5
    assert resolved("--init-from", "Straight", "--algo", "ppo")["agent"]["critic_warmup_updates"] == 48
    assert resolved("--init-from", "Straight")["agent"]["actor_ramp_updates"] == 0
    (tmp_path / "lot.toml").write_text("[task.lot]\nbays = 6\n")
    assert resolved("--task", "Park", "--config", tmp_path / "lot.toml")["task"]["lot"]["bays"] == 6


def test_a_key_of_another_algorithm_is_dropped_at_its_default_and_otherwise_refused(resolved):
    ppo = ("--task", "Straight", "--algo", "ppo")
    assert "tau" not in resolved(*ppo, *settings(agent__tau=0.04, agent__priority__alpha=0.6))["agent"]
    with pytest.raises(CarlaRLError, match=r"agent\.td_bound has no effect on ppo; it is for dsac-v1, td4\."):
        resolved(*ppo, *settings(agent__td_bound=5))
    with pytest.raises(CarlaRLError, match=r"agent\.priority\.alpha must be at least 0 and at most 1"):
        resolved(*ppo, *settings(agent__priority__alpha=5))


def test_a_stored_choice_of_gpus_gives_way_to_a_device(resolved, tmp_path):
    (tmp_path / "config.toml").write_text('task = "Straight"\ngpus = [4, 5]\n')
    assert resolved("--config", tmp_path / "config.toml", "--device", "cpu")["gpus"] == []


def test_a_task_table_without_a_name_changes_the_task_given(resolved, tmp_path):
    (tmp_path / "slow.toml").write_text("[task]\ntarget_speed = 6\n")
    task = resolved("--config", tmp_path / "slow.toml", "--task", "Lane")["task"]
    assert (task["target_speed"], task["towns"], task["carla_town"]) == (6, ["Ring"], "Town05")
    assert resolved("--task", "Lane", *settings(task__towns="Grid"))["task"]["carla_town"] == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "Striaght"], "Did you mean 'Straight'"),
        (["--task", "absent.toml"], "cannot read the task file absent.toml"),
        (["--town", "Rnig"], "Did you mean 'Ring'"),
        (["--town", "Roundabout"], "no road for the task Straight"),
        (["--algo", "dsca"], "Did you mean 'dsac'"),
        (["--obs", "vectr"], "Did you mean 'vector'"),
        (["--device", "gpu"], "unknown device 'gpu'"),
        (["--step", "5"], "Did you mean --steps"),
        (["--steps", "-5"], "steps must be at least 100"),
        (["--steps", "1000.5"], "steps should be a valid integer"),
        (["--minutes", "soon"], "minutes should be a valid number"),
        (["--set", "agent.gamma"], "KEY=VALUE"),
        (settings(agent__gama=1), "Did you mean 'agent.gamma'"),
        (settings(batch_size=1), "Did you mean 'agent.batch_size'"),
        (settings(agent__gamma=1.5), "agent.gamma must be at least 0 and below 1; got 1.5"),
        (settings(agent__tau="nan"), "agent.tau"),
        (settings(agent__batch_size="true"), "agent.batch_size: cannot be true"),
        (settings(agent=3), "agent is a group of settings"),
        (settings(task=3), "task is a group of settings"),
        (settings(task__view__channels="raod"), "Did you mean 'road'"),
        (settings(task__view__size=50), "task.view.size should be a multiple of 8"),
        (settings(task__view__behind=40), "make it less than range"),
        (settings(task__routes__min_length=900), "above max_length"),
        (settings(collect__warmup="1e6"), "would use up all 40,000 steps"),
        (settings(collect__replay_size="1e10"), "GB of memory. Set collect.replay_size to"),
        (["--servers", "localhost:2000,127.0.0.1:2000"], "listed twice"),
        (["--servers", "localhost:2000,localhost:2002"], "overlap"),
        (["--servers", "localhost:99999"], "Write HOST:PORT"),
        (["--servers", "localhost:2000", "--actors", "2"], "2 actors need 2 servers"),
        (["--servers", "localhost:2000", "--sim", "builtin"], "cannot go with"),
        (["--sim", "carla"], "needs servers"),
        (["--town", "Grid,Ring", "--actors", "1"], "2 towns need as many actors"),
        (settings(collect__num_envs=60_000), "8 steps of each of the 60,000 worlds"),
        (["--town", ","], "towns"),
        (["--device", "cuda:1", "--gpus", "0"], "cannot go with"),
        (["--learners", "3"], "must be a multiple of --learners"),
        (["--learners", "2", "--serial"], "--serial is one process"),
        (["--algo", "maddpg"], "needs several learning cars"),
        (settings(agent__network__separate="true"), "is for maddpg"),
        (settings(agent__hindsight__enabled="true"), "needs an observation with `achieved_goal`"),
        (settings(agent__ppo__clip=0.1), "agent.ppo has no effect on dsac"),
        (["--algo", "ppo", *settings(agent__n_step=2)], "agent.n_step has no effect on ppo"),
        (["--algo", "ppo", *settings(collect__warmup=9)], "collect.warmup has no effect on ppo"),
        (["--algo", "ppo", "--steps", "1000"], "at most --steps"),
        (
            ["--algo", "ppo", *settings(agent__ppo__rollout_steps="1e9"), "--steps", "1e10"],
            "Lower agent.ppo.rollout_steps",
        ),
        (["--obs", "goal"], "go only together"),
        (["--task", "Park", "--obs", "bev"], "go only together"),
        (["--task", "Park", "--town", "Ring"], "no paved ground"),
        (["--task", "Park", *settings(task__lot__centre="[0, 0, 90]")], "no paved ground"),
        (["--task", "Park", *settings(task__lot__aisle=20)], "no paved ground"),
        (["--task", "Crossing", "--town", "Ring"], "no junction for the task Crossing"),
        (["--task", "Crossing", *settings(task__traffic__vehicles=3)], "cannot have its own 'traffic'"),
        (["--gpus", "99"], "GPU"),
        (["--device", "cuda:99"], "GPU"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setattr("carla_rl.training.job.TrainingJob._run_loop", lambda *_: pytest.fail("the run started"))
    with pytest.raises(CarlaRLError) as refusal:
        train.main(["--task", "Straight", "--out", str(tmp_path / "run"), *arguments])
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "sets nothing"),
        ("target_speed: 5", r"not valid TOML.*line 1.*\n +target_speed: 5"),
        ("format = 3\nmax_steps = 5", "format version 3"),
        ('town = "Ring"', "Did you mean 'towns'"),
        ('[[listed]]\ntown = "Ring"\nstart = [1, 2, 3]', "'listed_routes.goal' is missing"),
    ],
)
def test_a_bad_task_file_is_named_with_its_fault(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(CarlaRLError, match=f"mine.toml.*{message}"):
        load_task(tmp_path / "mine.toml")


def test_bad_input_exits_with_status_2_and_one_line():
    assert support.command("train", status=2).stderr.count("\n") == 1
    assert "only task.*" in support.command("evaluate", "expert", "--set", "task=Curve", status=2).stderr
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    named = support.command("evaluate", "expert", "--episodes", 1, "--set", "task.name=Côte", env=ascii_only)
    assert named.stdout.startswith("C\\xf4te-v1 in Grid")
    assert "Did you mean 'train'" in support.command("__main__", "trian", status=2).stderr
    assert "Not a directory" in support.command("train", *support.TINY, "--out", "/dev/null/run", status=2).stderr


def test_defaults_follow_the_machine(resolved, monkeypatch):
    for cores, memory, actors, replay in ((2, 2e9, 1, 163_500), (64, 500e9, 4, 300_000)):
        monkeypatch.setattr(resources, "cores", lambda cores=cores: cores)
        monkeypatch.setattr(resources, "memory", lambda memory=memory: int(memory))
        config = resolved("--task", "Straight")
        assert (config["actors"], config["collect"]["replay_size"]) == (actors, pytest.approx(replay, abs=1000))
