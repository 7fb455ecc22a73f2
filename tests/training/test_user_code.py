"""A user's algorithm and encoder, from their own file, through training and all that opens a run."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import support
from in_process import output_of, scores
from support import TINY, settings

import carla_rl
from carla_rl import CarlaRLError, evaluate, export, load_policy, train
from carla_rl.agents import serialization
from carla_rl.agents.algorithms import ALGORITHMS, algorithm_class
from carla_rl.deploy.driver import Driver
from carla_rl.errors import DivergedError
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.metrics import read_rows
from carla_rl.settings import tomllib
from carla_rl.training.config.schema import Config
from carla_rl.training.summary import how_to_resume_after_fix
from carla_rl.user_code import UserCodeError, load_object, reference_to

MINE = """
import os
from pathlib import Path

import torch
from helpers import MARK
from torch import nn

from carla_rl.algorithms import DSAC, setting

Path(os.environ["RAN"]).touch()


class Cautious(DSAC):
    class Config(DSAC.Config):
        caution: float = setting(0.5, "How cautious", ge=0)
        fail_at: int = -1

    def actor_loss(self, features, action):
        q, sigma = self.estimate(features, action)
        self.log("penalty", self.settings.caution * sigma)
        return self.settings.caution * sigma - q

    def update(self, batch):
        if self.updates == self.settings.fail_at and self.distributed.rank == self.distributed.size - 1:
            raise KeyError("my mistake")
        info = super().update(batch)
        info.scalars.update(mark=MARK, nothing=float("nan"))
        return info


class Encoder(nn.Module):
    def __init__(self, space, fail_for=0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.features_dim = 8
        self.fail_for = fail_for

    def forward(self, observation):
        if observation.shape[0] == self.fail_for:
            raise KeyError("my mistake")
        return self.layers(observation)


class Plain: ...
"""
BOTH = ["--algo", "mine.py:Cautious", *settings(agent__network__encoder="mine.py:Encoder")]
SHORT = [*TINY, "--steps", "400", *settings(task__max_steps=10)]


def write_mine(folder, patch):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(MINE)
    (folder / "helpers.py").write_text("MARK = 1.0\n")
    patch.chdir(folder)
    patch.setenv("RAN", str(folder.parent / "ran"))
    return folder


@pytest.fixture
def mine(tmp_path, monkeypatch):
    return write_mine(tmp_path / "work", monkeypatch)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run whose files have since been deleted."""
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        write_mine(folder / "work", patch)
        output_of(train, *SHORT, *BOTH, *settings(agent__caution=2), "--serial", "--out", folder / "run")
    shutil.rmtree(folder / "work")
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy of it, in a process that has not loaded its code."""
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.chdir(tmp_path)
    for name in [name for name in sys.modules if name.startswith("carla_rl_user_")]:
        monkeypatch.delitem(sys.modules, name)
    return shutil.copytree(trained, tmp_path / "run")


def printed(*arguments):
    return tomllib.loads(output_of(train, *arguments, "--print-config"))


def last_metrics(run):
    """The latest value of each. The last row lacks the learner's if none has arrived since the row before."""
    return {key: value for row in read_rows(run / "metrics.jsonl") for key, value in row.items()}


def test_every_algorithm_is_offered_with_its_config():
    for name in ALGORITHMS:
        cls = algorithm_class(name)
        assert getattr(carla_rl.algorithms, cls.__name__) is cls
        assert getattr(carla_rl.algorithms, f"{cls.__name__}Config") is cls.Config is cls.CONFIG
    manual = (support.ROOT / "docs" / "custom-algorithms.md").read_text()
    assert all(f"`{name}" in manual for name in carla_rl.algorithms.__all__ if not name.endswith("Config"))


def test_its_settings_work_in_every_layer(mine, monkeypatch):
    agent = printed("--task", "Curve", "--obs", "vector", *BOTH, *settings(agent__fail_at=7))["agent"]
    assert (agent["caution"], agent["fail_at"], agent["n_step"]) == (0.5, 7, 3)  # the last is the task's default

    (mine / "only.toml").write_text("[agent]\ncaution = 3\n")
    assert printed(*TINY, "--config", "only.toml", "--algo", "mine:Cautious")["agent"]["caution"] == 3
    (mine / "beside.toml").write_text('algo = "mine.py:Cautious"\n[agent]\ncaution = 4\n')
    (mine.parent / "whole.toml").write_text(output_of(train, *TINY, *BOTH, "--print-config"))

    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", str(mine))
    assert printed(*TINY, "--algo", "~/mine.py:Cautious")["algo"] == f"{mine}/mine.py:Cautious"
    assert printed(*TINY, "--config", mine / "beside.toml", "--trust-code")["agent"]["caution"] == 4
    whole = ["--config", mine.parent / "whole.toml", "--trust-code"]
    assert printed(*whole) == tomllib.loads(whole[1].read_text())
    assert "caution" not in printed(*whole, "--algo", "sac")["agent"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algo", "mine.py:Cautios"], "Did you mean 'Cautious'"),
        (["--algo", "mine.py:Plain"], "is not an algorithm"),
        (["--algo", "mine.py"], "is not FILE.py:NAME"),
        (["--algo", "other.py:Cautious"], "cannot read .*other.py"),
        (["--algo", "no_such_module:Cautious"], "there is no module"),
        ([*BOTH, *settings(agent__cauton=1)], "Did you mean 'agent.caution'"),
        ([*BOTH, *settings(agent__caution=-1)], "agent.caution .* 0; got -1"),
        (settings(agent__network__encoder="Encoder"), "is not FILE.py:NAME"),
        (settings(agent__network__encoder_kwargs__width=1), "Set agent.network.encoder too"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(arguments, message, mine):
    with pytest.raises(CarlaRLError, match=message):
        train.main([*SHORT, *arguments, "--out", "run"])
    assert not (mine / "run").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = 1 / 0", r'(?s)importing bad.py failed\.\nTraceback[^\n]*\n  File "[^"]*bad.py", line 3.*ZeroDiv'),
        ("def build(self) pass", r"(?s)bad.py\", line 4.*SyntaxError"),
        ("def build(self): super().build(); {}[1]", r'(?s)building bad.py:Bad failed\.\n[^\n]*\n  File "[^"]*bad.py'),
        ("def build(self): super().build(); self.policy.actor = nn.Linear(1, 1)", "changes `self.policy`"),
        ("class Config: x: int = 1", r"must extend its parent's, as in `class Config\(DSAC.Config\)`"),
        ("class Config(DSAC.Config): x: int", "agent.x of bad.py:Bad has no default"),
        ("def update(self, batch): super().update(batch)", "returned NoneType"),
        ("def update(self, batch): return {'step': 1}", "logs 'step', a name that the run uses"),
        ("def update(self, batch): return {'x': 'text'}", "logs a str as 'x'"),
    ],
)
def test_errors_in_a_class_are_explained(body, message, mine):
    text = f"from torch import nn\nfrom carla_rl.algorithms import DSAC\nclass Bad(DSAC):\n    {body}\n"
    (mine / "bad.py").write_text(text)
    with pytest.raises(CarlaRLError, match=message) as caught:
        train.main([*SHORT, "--serial", "--algo", "bad.py:Bad"])
    assert str(support.ROOT / "carla_rl") not in str(caught.value)


def test_a_nan_is_traced_to_its_method_and_the_advice_resumes_with_the_fixed_file(mine):
    (mine / "mine.py").write_text(MINE.replace("sigma - q", "(-sigma).sqrt() - q"))
    with pytest.raises(DivergedError, match=r"from Cautious.actor_loss\. The likely cause is mine.py:Cau") as caught:
        train.main([*SHORT, *BOTH, "--serial", "--out", "my run"])
    arguments = shlex.split(str(caught.value).partition("python -m carla_rl.train")[2])
    assert arguments == ["--resume", "my run", *BOTH]
    (mine / "mine.py").write_text(MINE)
    assert "Finished" in output_of(train, *arguments)


def test_two_versions_of_a_file_coexist_under_private_names(mine):
    (mine / "json.py").write_text("import json\nimport helpers\ndef mark(): return json.dumps(helpers.MARK)\n")
    first = reference_to("json.py:mark")
    (mine / "helpers.py").write_text("MARK = 2\n")
    assert (load_object("json.py:mark")(), first.load()()) == ("2", "1.0")
    assert "helpers" not in sys.modules


def test_extra_values_are_logged_and_the_code_is_kept(trained):
    row = last_metrics(trained)
    assert row["mark"] == 1
    assert row["penalty"] > 0
    assert "nothing" not in row
    assert json.loads((trained / "run.json").read_text())["algo"] == "mine.py:Cautious"
    assert (trained / "code" / "algo" / "mine.py").read_text() == MINE
    _, notes = serialization.decode("policy", (trained / "policies" / "best.safetensors").read_bytes(), "")
    assert notes["format"] == 2


def test_nothing_stored_runs_without_trust(run):
    from carla_rl.review.report import refresh_report

    refused = [
        lambda: load_policy(run),
        lambda: Driver(run, False, "pass trust_code=True"),
        lambda: evaluate.main([str(run)]),
        lambda: evaluate.main([str(run), "--task", "Curve"]),
        lambda: export.main([str(run), "--onnx", "policy.onnx"]),
        lambda: train.main(["--resume", str(run)]),
        lambda: train.main(["--resume", str(run), "--algo", "dsac", "--print-config"]),
        lambda: train.main(["--config", str(run / "config.toml"), "--print-config"]),
        lambda: train.main(["--init-from", str(run), "--print-config"]),
        lambda: train.main(["--init-from", str(run), "--algo", "dsac", "--print-config"]),
    ]
    for attempt in refused:
        with pytest.raises(CarlaRLError, match=r"trust.code"):
            attempt()
    for attempt in (lambda: carla_rl.evaluate_policy(run), lambda: carla_rl.Trainer(resume=run)):
        with pytest.raises(CarlaRLError, match="pass trust_code=True"):
            attempt()
    with pytest.raises(CarlaRLError, match="names code"):
        Config.parse(tomllib.loads((run / "config.toml").read_text().replace("format = 2", "")))
    assert refresh_report(RunPaths(run)) == []
    assert not (run.parent / "ran").exists()

    observation, _ = gym.make("CarlaRL/Straight-v1", obs="vector").reset(seed=0)
    alone = shutil.move(run / "policies" / "best.safetensors", run.parent)
    shutil.rmtree(run)
    assert load_policy(alone, trust_code=True)(observation).shape == (2,)
    assert (run.parent / "ran").exists()
    assert scores(alone, "--trust-code", "--episodes", 1)["episodes"] == 1


def test_a_resume_goes_on_with_its_copy_unless_a_file_is_named(run, monkeypatch):
    output_of(train, "--resume", run, "--steps", 500, "--trust-code")
    assert last_metrics(run)["mark"] == 1
    assert tomllib.loads((run / "config.toml").read_text())["agent"]["caution"] == 2

    moved = write_mine(run.parent / "moved", monkeypatch)
    (moved / "helpers.py").write_text("MARK = 2.0\n")
    assert "goes on with other code" in output_of(train, "--resume", run, "--steps", 600, *BOTH)
    assert last_metrics(run)["mark"] == 2
    assert (run / "code" / "algo-1" / "helpers.py").read_text() == "MARK = 1.0\n"

    (moved / "helpers.py").write_text("MARK = 3.0\n")
    assert "goes on with its copy" in output_of(train, "--resume", run, "--steps", 700, "--trust-code")
    assert last_metrics(run)["mark"] == 2

    (moved / "mine.py").write_text(MINE.replace("8", "9"))
    with pytest.raises(UserCodeError, match="the checkpoint does not fit"):
        train.main(["--resume", str(run), "--steps", "800", *BOTH])
    assert (run / "code" / "encoder" / "mine.py").read_text() == MINE


def test_a_new_run_takes_the_code_of_its_initial_policy(run):
    output_of(train, *SHORT, "--serial", "--init-from", run, "--trust-code", "--out", "tuned")
    assert (run.parent / "tuned" / "code" / "encoder" / "mine.py").read_text() == MINE
    observation, _ = gym.make("CarlaRL/Straight-v1", obs="vector").reset(seed=0)
    actions = [load_policy(path, trust_code=True)(observation) for path in (run, "tuned")]
    assert np.array_equal(*actions)  # the critics are still warming up


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        ["--learners", "2", *settings(agent__fail_at=3)],
        settings(agent__network__encoder_kwargs__fail_for=8),  # an actor's batch
        settings(agent__network__encoder_kwargs__fail_for=2),  # the evaluator's
    ],
    ids=["learner", "actor", "evaluator"],
)
def test_an_error_in_a_worker_is_shown_once_and_not_retried(changes, mine):
    command = [sys.executable, "-m", "carla_rl.train", *TINY, "--steps", "1000", *BOTH, *changes, "--out", "run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=support.PATIENCE)
    output = done.stdout + done.stderr
    assert done.returncode == 1, output
    assert output.count("Traceback") == output.count("KeyError: 'my mistake'") == output.count('File "') == 1
    assert f'File "{mine}/mine.py"' in output
    record = json.loads((mine / "run" / "run.json").read_text())
    assert record["status"] == "failed"
    assert not any(record["restarts"].values())


SCRIPT = """
import torch
from helpers import MARK

import carla_rl


class Marked(carla_rl.algorithms.DSAC):
    class Config(carla_rl.algorithms.DSACConfig):
        scale: float = 1.0

    def update(self, batch):
        assert self.settings.scale
        statistics = self.policy.encoder.custom.module[1].running_mean
        mean = statistics.clone()
        self.distributed.average([mean])
        return {"mark": MARK * self.settings.scale, "apart": (mean - statistics).abs(), **super().update(batch).scalars}


class Encoder(torch.nn.Sequential):
    features_dim = 8

    def __init__(self, space):
        super().__init__(torch.nn.Linear(space.shape[0], 8), torch.nn.BatchNorm1d(8))


settings = {"agent.scale": 3, "agent.network.encoder": Encoder, "eval.episodes": 2, "eval.final_videos": 0}
options = {"steps": 400, "actors": 2, "learners": 2, "device": "cpu", "out": "run"}
run = carla_rl.Trainer(env="Pendulum-v1", algo=Marked, settings=settings, **options).train()
assert run.policy([1.0, 0.0, 0.0]).shape == (1,)
"""


@pytest.mark.slow
def test_classes_of_a_script_reach_several_actors_and_learners_and_outlast_it(mine, monkeypatch):
    (mine / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(mine.parent)
    subprocess.run([sys.executable, mine / "script.py"], check=True, timeout=support.PATIENCE)
    run = mine.parent / "run"
    assert (last_metrics(run)["mark"], last_metrics(run)["apart"]) == (3, 0)
    shutil.rmtree(mine)
    changes = ["--serial", "--learners", 1, *settings(agent__scale=4)]
    output_of(train, "--resume", run, "--steps", 500, "--trust-code", *changes)
    assert last_metrics(run)["mark"] == 4
    with pytest.raises(UserCodeError, match=r'script.py", line \d+, in update\n +assert self.settings.scale\n'):
        train.main(["--resume", str(run), "--steps", "600", "--trust-code", *settings(agent__scale=0)])


def test_a_class_of_a_script_is_resumed_from_python_after_a_fix(mine):
    class Local(carla_rl.algorithms.DSAC): ...

    encoder = {"agent.network.encoder": "mine.py:Encoder"}
    trainer = carla_rl.Trainer(task="Straight", obs="vector", algo=Local, settings=encoder)
    advice = how_to_resume_after_fix(trainer._job._resolved, RunPaths(Path("run")))
    assert advice.endswith(f"carla_rl.Trainer(resume='run', algo=Local, settings={encoder}).train()")
