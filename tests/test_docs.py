"""The manual's examples run, and what it names exists."""

import importlib
import re
import shlex
import subprocess

import gymnasium as gym
import pytest
import support

import carla_rl
from carla_rl.__main__ import COMMANDS
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.former_names import FORMER_NAMES
from carla_rl.training.config.schema import Config

README = support.ROOT / "README.md"
DOCS = support.ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
LINKED_PAGES = [*PAGES, *(support.ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "models/README.md"))]
RENAMED_KEYS_HEADING = "## Keys renamed since 0.1.0"


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("code", blocks("python"), ids=lambda code: str(len(code)))
def test_python_examples_run(code, scenario_registry):
    exec(code, {})


@pytest.fixture
def examples(tmp_path):
    """A folder with each code block whose first line is a file name, saved under that name."""
    for block in blocks("toml") + blocks("python"):
        name = re.match(r"# (\w+\.\w+)\n", block)
        if name:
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
    observations, _, infos = support.drive(env, TrafficBlindExpert(env), 3)
    assert observations[0].shape == (71,)
    assert {info["reward_terms"]["tailgating"] for info in infos} == {0, -0.5}


def test_the_example_task_is_driven(examples):
    for town in ("Ring", "Roundabout"):
        env = gym.make("CarlaRL/Straight-v0", task=examples / "bends.toml", town=town, mode="eval")
        infos = support.drive(env, carla_rl.Expert(env), 0)[2]
        assert infos[-1]["is_success"]
        assert max(info["target_speed"] for info in infos) == 10


def test_example_commands_parse():
    lines = [line.replace("python -m carla_rl.", "carla-rl ") for block in blocks("sh") for line in block.splitlines()]
    commands = [shlex.split(line.partition(" > ")[0], comments=True) for line in lines if line.startswith("carla-rl ")]
    parsed = [
        importlib.import_module(f"carla_rl.{COMMANDS[name][0]}")._parser().parse_args(arguments)
        for _, name, *arguments in commands
        if name in ("train", "evaluate", "export", "calibrate", "sweep", "compare", "collect", "dataset")
    ]
    assert len(parsed) > 10


@pytest.mark.parametrize("script", sorted(support.ROOT.glob("launch/*.sh")), ids=lambda script: script.name)
def test_launch_scripts_are_valid_shell(script):
    subprocess.run(["bash", "-n", script], check=True)


def anchors(page):
    """The fragments that GitHub makes from a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.+)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", LINKED_PAGES, ids=lambda page: str(page.relative_to(support.ROOT)))
def test_links_lead_to_existing_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_every_page():
    readme = README.read_text()
    for page in LINKED_PAGES:
        if page != README:
            assert f"]({page.relative_to(support.ROOT)})" in readme


def test_settings_in_the_manual_exist():
    keys = {key for key, _ in Config.describe()} | {"agent.caution", "env.options.gravity", "task.vehicle"}
    groups = "|".join({key.split(".")[0] for key in keys if "." in key})
    for page in PAGES:
        text = page.read_text().partition(RENAMED_KEYS_HEADING)[0]
        assert set(re.findall(rf"[` ]((?:{groups})\.[a-z_.]+[a-z])[`=]", text)) <= keys


def former_key(key):
    """The whole key as 0.1.0 spelled it. Its group may have been renamed too."""
    group, _, name = key.rpartition(".")
    name = FORMER_NAMES.get(key, name)
    return f"{former_key(group)}.{name}" if group else name


def test_the_manual_lists_every_former_key():
    section = (DOCS / "settings.md").read_text().partition(RENAMED_KEYS_HEADING)[2]
    listed = dict(re.findall(r"^\| `(\S+)` \| `(\S+)` \|$", section, re.M))
    assert listed == {former_key(key): key for key in FORMER_NAMES}


def test_the_manual_lists_every_public_name():
    manual = (DOCS / "environment.md").read_text()
    for name in carla_rl.__all__:
        assert getattr(carla_rl, name)
        assert f"| `{name}" in manual
