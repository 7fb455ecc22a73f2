"""`~` works in every path: in flags, files, Python arguments and environment variables."""

import importlib
import re
import shutil
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest

import carla_rl
from carla_rl import CarlaRLError, cli, evaluate, files, maps, train
from carla_rl.__main__ import COMMANDS
from carla_rl.env.config.files import load_task
from carla_rl.env.config.task import TaskConfig
from carla_rl.env.plugins import observations
from carla_rl.roads import catalog
from carla_rl.runs.policy_files import shipped_policies
from carla_rl.settings import tomllib

NOBODY = "~nobody_here/x.toml"
NO_SUCH_USER = "there is no user 'nobody_here'"
PATH_METAVAR = re.compile(r"\b(FILE|DIR|PATH|RUN|POLICY)\b")

# A valid line for each command that takes a path. A flag's last value is the one that counts.
VALID_ARGUMENTS = {
    "maps routes": ["Grid", "--out", "routes.xml"],
    "train": ["--task", "Straight"],
    "evaluate": ["expert"],
    "collect": ["expert", "--steps", "10", "--out", "data"],
    "dataset show": ["data"],
    "dataset export": ["data", "--minari", "data-v0"],
    "dataset import": ["data", "--out", "imported"],
    "sweep": ["--task", "Straight", "--seeds", "0", "--out", "sweep"],
    "compare": ["."],
    "review": [],
    "export": ["Straight", "--onnx", "policy.onnx"],
    "maps get": [],
    "maps show": ["Lot"],
    "server": [],
    "calibrate": ["--server", "127.0.0.1:1", "--out", "car.toml"],
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A home with one file of each kind. Nothing may be left in the working folder, least of all a folder `~`."""
    home = tmp_path / "home"
    work = tmp_path / "work"
    home.mkdir()
    work.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(work)
    shutil.copy(catalog.find("Ring"), home / "my,ring.xodr")
    shutil.copy(catalog.find("Ring"), home / "mine.xodr")
    shutil.copy(shipped_policies()["Straight"], home / "policy.safetensors")
    (home / "car.toml").write_text("throttle = 2")
    (home / "plugin.py").write_text("")
    (home / "task.toml").write_text('towns = ["~/mine.xodr"]\nvehicle = "~/car.toml"\nplugins = ["~/plugin.py"]')
    yield home
    assert not list(work.iterdir())


def refusal(capsys, command, arguments):
    module = importlib.import_module(f"carla_rl.{COMMANDS[command][0]}")
    with pytest.raises(SystemExit) as ended:
        cli.run(module.main, arguments)
    assert ended.value.code == 2
    return capsys.readouterr().err


def parser_of(command):
    """The parser that the command's `main` builds."""

    class FoundError(Exception):
        pass

    def stop(parser, arguments):
        raise FoundError(parser)

    with mock.patch.object(cli.Parser, "parse_args", stop), pytest.raises(FoundError) as found:
        importlib.import_module(f"carla_rl.{COMMANDS[command][0]}").main([])
    return found.value.args[0]


def path_arguments(command, parser):
    """The command or subcommand, and the flag or else the metavar, of each argument that takes a path."""
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from path_arguments(f"{command} {name}", subparser)
        elif action.type in (Path, cli.path) or PATH_METAVAR.search(action.metavar or ""):
            yield command, action.option_strings[0] if action.option_strings else action.metavar


PATH_ARGUMENTS = [found for command in COMMANDS for found in path_arguments(command, parser_of(command))]


def test_the_walk_finds_flags_positionals_and_subcommands():
    assert {("train", "--resume"), ("review", "RUN"), ("maps show", "--png")} <= set(PATH_ARGUMENTS)


@pytest.mark.parametrize(("command", "argument"), PATH_ARGUMENTS)
def test_every_path_argument_of_every_command_names_an_unknown_user(command, argument, capsys):
    valid = VALID_ARGUMENTS[command]
    arguments = [*valid, f"{argument}={NOBODY}"] if argument.startswith("--") else [NOBODY, *valid[1:]]
    name, *subcommand = command.split()
    assert NO_SUCH_USER in refusal(capsys, name, [*subcommand, *arguments])


@pytest.mark.parametrize(
    "key", ["task.towns", "task.vehicle", "task.plugins", "task.drive.routes_file", "init_from", "dataset", "teacher"]
)
def test_every_path_setting_names_an_unknown_user(key, home, capsys):
    (home / "config.toml").write_text(f'{key} = "{NOBODY}"')
    for given in (["--set", f"{key}={NOBODY}"], ["--config", "~/config.toml"]):
        assert NO_SUCH_USER in refusal(capsys, "train", ["--task", "Straight", *given])


@pytest.mark.parametrize("variable", ["CARLA_RL_HOME", "CARLA_RL_MAPS", "CARLA_ROOT"])
def test_every_path_variable_names_an_unknown_user(variable, monkeypatch, capsys):
    monkeypatch.setenv(variable, "~nobody_here")
    assert f"{variable}=~nobody_here: {NO_SUCH_USER}" in refusal(capsys, "maps", ["list"])


def test_outputs_go_to_the_home(home):
    maps.main(["show", "Lot", "--png=~/lot.png"])
    evaluate.main(["~/policy.safetensors", "--episodes=1", "--town=~/my,ring.xodr", "--out=~/out", "--csv=~/table.csv"])
    assert (home / "lot.png").is_file()
    assert (home / "table.csv").read_text() == (home / "out" / "episodes.csv").read_text()


def test_files_name_files_in_the_home(home, capsys):
    (home / "config.toml").write_text('task = "~/task.toml"\ninit_from = "~/policy.safetensors"')
    train.main(["--config=~/config.toml", "--trust-code", "--print-config"])
    config = tomllib.loads(capsys.readouterr().out)
    task = config["task"]
    assert config["init_from"] == str(home / "policy.safetensors")
    assert (task["towns"], task["plugins"]) == ([str(home / "mine.xodr")], [str(home / "plugin.py")])
    assert task["vehicle"]["throttle"] == 2


def test_a_config_file_names_a_vehicle_beside_it(home, capsys):
    (home / "config.toml").write_text('[task]\nvehicle = "car.toml"')
    train.main(["--task=Straight", "--config=~/config.toml", "--print-config"])
    assert tomllib.loads(capsys.readouterr().out)["task"]["vehicle"]["throttle"] == 2


@pytest.mark.parametrize("kind", [str, Path])
def test_python_arguments(kind):
    changes = {"towns": [kind("~/mine.xodr")], "vehicle": kind("~/car.toml"), "plugins": kind("~/plugin.py")}
    from_file = load_task(kind("~/task.toml"))
    changed = load_task("Straight", changes)
    assert (changed.towns, changed.vehicle, changed.plugins) == (from_file.towns, from_file.vehicle, from_file.plugins)
    assert observations(TaskConfig.parse(changes)) == []
    gym.make("CarlaRL/Straight-v0", town=kind("~/mine.xodr")).close()
    assert carla_rl.load_policy(kind("~/policy.safetensors")).steps > 0
    with pytest.raises(CarlaRLError, match=NO_SUCH_USER):
        carla_rl.load_policy(kind(NOBODY))
    for keyword in ("task", "town", "towns", "vehicle", "plugins"):
        with pytest.raises(CarlaRLError, match=NO_SUCH_USER):
            gym.make("CarlaRL/Straight-v0", **{keyword: kind(NOBODY)})


def test_environment_variables(home, monkeypatch):
    monkeypatch.setenv("CARLA_RL_MAPS", "/absent:~")
    monkeypatch.setenv("CARLA_RL_HOME", "~/cache")
    assert (catalog.find("mine"), files.home()) == (home / "mine.xodr", home / "cache")


def test_a_name_that_only_begins_with_a_tilde_can_be_given_with_its_folder(home):
    assert files.expand_path(files.expand_path("./~draft.toml")) == Path.cwd() / "~draft.toml"
    (home / "car.toml").rename(home / "~car.toml")
    (home / "task.toml").write_text('vehicle = "./~car.toml"')
    assert load_task(home / "task.toml").vehicle.throttle == 2
