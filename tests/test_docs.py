"""The manual's examples run, and what it names exists."""

import ast
import importlib
import re
import shlex
import subprocess

import gymnasium as gym
import pytest
import support

import carla_rl
from carla_rl.env.expert import Heedless
from carla_rl.training.config.schema import Config

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
LAYERS = ["roads", "sim", "server", "fleet", "env", "legacy", "agents", "runs", "review", "training"]


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples_run(code):
    exec(code, {})


@pytest.fixture
def examples(tmp_path):
    """The blocks whose first line names a file."""
    for block in blocks("toml") + blocks("python"):
        if name := re.match(r"# (\w+\.\w+)\n", block):
            (tmp_path / name[1]).write_text(block)
    return tmp_path


@pytest.mark.slow
def test_the_example_plugin_reaches_the_actors_and_needs_trust_afterwards(examples):
    run = examples / "run"
    task = examples / "careful.toml"
    support.command("train", *support.TINY, "--task", task, "--steps", 1000, "--out", run)
    assert "--trust-code" in support.command("evaluate", run, status=2).stderr
    assert support.scores(run, "--episodes", 2, "--trust-code") == support.scores(run, "--episodes", 2, "--task", task)
    assert support.scores(run, "--episodes", 1, "--task", "Curve", "--trust-code")["task"] == "Curve"
    env = gym.make("CarlaRL/Follow-v0", plugins=examples / "gap.py", **carla_rl.load_policy(run).task)
    seen, _, infos = support.drive(env, Heedless(env), 3)
    assert seen[0].shape == (71,)
    assert {info["reward_terms"]["tailgating"] for info in infos} == {0, -0.5}


def test_the_example_task_is_driven(examples):
    for town in ("Ring", "Roundabout"):
        env = gym.make("CarlaRL/Straight-v0", task=examples / "bends.toml", town=town, mode="eval")
        infos = support.drive(env, carla_rl.Expert(env), 0)[2]
        assert (infos[-1]["is_success"], max(info["target_speed"] for info in infos)) == (True, 10)


def test_example_commands_parse():
    lines = [line.replace("python -m carla_rl.", "carla-rl ") for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line.partition(" > ")[0], comments=True) for line in lines if line.startswith("carla-rl ")]
    parsed = [
        importlib.import_module(f"carla_rl.{name}")._parser().parse_args(arguments)
        for _, name, *arguments in commands
        if name in ("train", "evaluate", "export", "calibrate")
    ]
    assert len(parsed) > 10


def test_the_slurm_script_is_valid_shell():
    (script,) = blocks("bash")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_links_settings_and_public_names_are_real():
    keys = {key for key, _ in Config.describe()} | {"env.options.gravity", "task.vehicle"}
    groups = "|".join({key.split(".")[0] for key in keys if "." in key})
    for page in PAGES:
        text = page.read_text()
        for target in re.findall(r"\]\(([\w/.-]+)[#)]", text):
            assert (page.parent / target).exists(), target
        assert set(re.findall(rf"[` ]((?:{groups})\.[a-z_.]+[a-z])[`=]", text)) <= keys
    manual = (support.ROOT / "docs" / "environment.md").read_text()
    for name in carla_rl.__all__:
        assert getattr(carla_rl, name)
        assert f"| `{name}" in manual


def test_imports_point_one_way():
    for rank, layer in enumerate(LAYERS):
        for path in (support.ROOT / "carla_rl" / layer).rglob("*.py"):
            modules = [
                node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {module.split(".")[1] for module in modules if module.startswith("carla_rl.")} & set(LAYERS)
            assert used <= set(LAYERS[: rank + 1]), path
            assert layer != "agents" or used <= {"agents"}, path
