"""A bare name means a task's newest version, and a stored run or policy means the version that made it."""

import shutil

import gymnasium as gym
import in_process
import pytest
import support

import carla_rl
from carla_rl import CarlaRLError, evaluate, train
from carla_rl.env.config.files import load_task
from carla_rl.env.registration import shipped_tasks, shipped_versions
from carla_rl.runs.folder import RunFolder
from carla_rl.settings import read_toml
from carla_rl.training.config.overrides import new_config, resumed_config

STORED = support.ROOT / "tests" / "stored" / "0.1.0"

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")


def flags(*arguments):
    return vars(train._parser().parse_args(list(map(str, arguments))))


def config_of(*arguments):
    return new_config(flags(*arguments), [])


RELEASED_TASKS = [name for name in shipped_tasks() if name != "Drive"]


def test_a_task_that_0_1_0_did_not_have_starts_at_version_1():
    assert [name for name in shipped_versions() if name.startswith("Drive")] == ["Drive-v1"]
    assert load_task("Drive").version == 1
    assert load_task("Town-v0", load_task("Drive").as_stored()) == load_task("Drive")


@pytest.mark.parametrize("name", RELEASED_TASKS)
def test_every_task_has_two_versions_and_its_bare_name_is_the_newest(name):
    for version in (0, 1):
        task = load_task(gym.spec(f"CarlaRL/{name}-v{version}").kwargs["task"])
        assert (task.name, task.version, task.split_routes) == (name, version, version == 1)
    assert load_task(name) == load_task(f"{name}-v1")


def test_names_take_any_case_and_the_namespace():
    assert load_task("carlarl/TOWN-V0") == load_task("Town-v0") != load_task("town")


def test_an_unknown_version_names_those_that_exist():
    with pytest.raises(CarlaRLError, match=r"no task Town-v2\. Its versions are Town-v0 and Town-v1"):
        load_task("Town-v2")


def test_gymnasium_points_from_the_old_id_to_the_new():
    with pytest.warns(DeprecationWarning, match="out of date.*v1"):
        assert gym.make("CarlaRL/Straight-v0").kind.task.version == 0


@pytest.mark.parametrize("made_for", [0, 1])
@pytest.mark.parametrize("asked_for", [0, 1])
@pytest.mark.parametrize("name", RELEASED_TASKS)
def test_a_stored_task_takes_nothing_from_the_task_that_it_is_given_to(name, made_for, asked_for):
    task = load_task(f"{name}-v{made_for}")
    assert load_task(f"{name}-v{asked_for}", task.as_stored()) == task


def test_a_policys_task_makes_its_own_version_under_any_id():
    stored = carla_rl.load_policy(STORED / "dsac").task
    assert gym.make("CarlaRL/Navigate-v1", **stored).kind.task == load_task("Straight-v0", stored)
    stored = carla_rl.load_policy(STORED / "maddpg").task
    assert carla_rl.parallel_env(**stored).core.task.version == 0
    assert carla_rl.parallel_env().core.task.version == 1
    assert carla_rl.parallel_env("Crossing-v0").core.task.version == 0


def test_a_task_file_of_0_1_0_keeps_the_old_rules():
    task = load_task(STORED / "follow.toml")
    assert (task.version, task.split_routes, task.spawn.winnable, task.reward.pays_standing) == (0, False, False, True)
    assert task.endings == load_task("Follow-v0").endings


def test_a_weight_that_the_new_reward_lacks_says_how_to_get_it_back():
    with pytest.raises(CarlaRLError, match=r"set reward\.preset to 'tracking'"):
        load_task("Navigate", {"reward": {"lane": 1.0}})
    assert load_task("Navigate", {"reward": {"lane": 1.0, "preset": "tracking"}}).reward.lane == 1


def test_evaluate_takes_the_policys_version_unless_a_task_is_named():
    policy = STORED / "dsac" / "policies" / "best.safetensors"
    assert in_process.scores(policy, "--episodes", 1)["task_version"] == 0
    assert in_process.scores(policy, "--episodes", 1, "--task", "Straight")["task_version"] == 1
    printed = in_process.output_of(evaluate, "expert", "--task", "Straight-v0", "--episodes", 1)
    assert "Straight-v0 in Grid on the built-in simulator, 1 episode:" in printed


@pytest.mark.parametrize(
    ("arguments", "version"),
    [
        (["--task", "Straight"], 1),
        (["--task", "Straight-v0"], 0),
        (["--env", "CarlaRL/Straight-v0"], 0),
        (["--config", STORED / "dsac" / "config.toml"], 0),
        (["--init-from", STORED / "dsac"], 0),
        (["--init-from", STORED / "dsac", "--task", "Straight"], 1),
    ],
)
def test_a_new_run_learns_the_version_that_it_names(arguments, version):
    task = config_of(*arguments).task
    assert (task.version, task.split_routes, task.endings.judges_pace) == (version, version == 1, version == 1)


def test_fine_tuning_takes_the_hyperparameters_of_the_policys_version():
    version = carla_rl.load_policy("Navigate").task.get("version", 0)
    tables = [read_toml(shipped_versions()[f"Navigate-v{each}"], "task file")["agent"] for each in (0, 1)]
    scales = [table.get("reward_scale", 1) for table in tables]
    assert scales[0] != scales[1]
    assert config_of("--init-from", "Navigate").agent.reward_scale == scales[version]


@pytest.mark.parametrize("name", ["Town-v0", "Town-v1"])
def test_a_printed_config_keeps_its_version(name, tmp_path):
    (tmp_path / "my.toml").write_text(config_of("--task", name).as_toml())
    assert config_of("--config", tmp_path / "my.toml").task == load_task(name)


def test_a_run_resumes_as_its_own_version(tmp_path):
    shutil.copy(STORED / "maddpg" / "config.toml", tmp_path)
    folder = RunFolder(tmp_path)
    task = resumed_config(folder, flags(), []).task
    assert task.version == 0
    for name in (task.name, f"{task.name}-v0"):
        assert resumed_config(folder, flags("--task", name), []).task == task
    with pytest.raises(CarlaRLError, match=f"learns {task.name}-v0, not {task.name}-v1"):
        resumed_config(folder, flags("--task", f"{task.name}-v1"), [])
