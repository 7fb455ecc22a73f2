"""`carla_rl.Trainer`, in this process. test_trainer_hosts.py has the other places that it is called from."""

import contextlib
import json
import os
import pickle
import random
import signal
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from in_process import output_of
from support import ROOT

import carla_rl
from carla_rl import CarlaRLError, Trainer, train
from carla_rl.agents import serialization
from carla_rl.runs.folder import RunFolder
from carla_rl.scenarios.registry import scenario_types
from carla_rl.settings import tomllib
from carla_rl.training import registrations
from carla_rl.training.config import overrides
from carla_rl.training.config.keywords import as_flags

SMALL = {
    "agent": {"batch_size": 32, "network.width": 32},
    "collect": {"warmup": 200, "num_envs": 8, "steps_per_update": 32},
    "eval": {"every": 300, "episodes": 1, "videos": 0, "final_videos": 0, "bias_episodes": 0},
    "task.max_steps": 20,
}
TINY = {"task": "Straight", "obs": "vector", "device": "cpu", "steps": 1000, "serial": True, "settings": SMALL}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """It takes longer than these runs."""
    monkeypatch.setattr("carla_rl.training.job.refresh_report", lambda paths: [])


def record(path):
    return json.loads((path / "run.json").read_text())


def process_state():
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": threading.enumerate(),
        "children": psutil.Process().children(),
        "files": sorted(path.name for path in Path("/proc/self/fd").glob("*")),
        "environment": dict(os.environ),
        "torch": (torch.get_num_threads(), torch.backends.cudnn.deterministic, torch.get_rng_state().tolist()),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
    }


def test_keywords_give_the_settings_that_flags_do(tmp_path):
    from_python = Trainer(
        task=ROOT / "envs" / "Curve.toml",
        town=["Grid", "Ring"],
        algo=carla_rl.algorithms.SAC,
        steps=np.int64(20_000),
        minutes=None,
        seed=3,
        device=torch.device("cpu"),
        name="wide, 2",
        out=tmp_path / "run",
        set="agent.gamma=0.9",
        settings={"agent.batch_size": 64, "agent": {"network.width": np.int32(48), "tau": np.float64(0.5)}},
    )
    printed = output_of(
        train,
        *("--task", "Curve", "--town", "Grid,Ring", "--algo", "sac", "--steps", "2e4", "--seed", 3),
        *("--device", "cpu", "--name", "wide, 2", "--set", "agent.gamma=0.9", "--set", "agent.batch_size=64"),
        *("--set", "agent.network.width=48", "--set", "agent.tau=0.5", "--print-config"),
    )
    assert {"format": 2, **from_python.settings} == tomllib.loads(printed)
    assert pickle.loads(pickle.dumps(from_python)).settings == from_python.settings  # as a process pool would
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("ids", "text"), [(0, "0"), ([0, 3], "0,3"), (range(2), "0,1"), ("0,3-5", "0,3-5")])
def test_route_ids_may_be_numbers(ids, text):
    flags, _ = as_flags({"route_ids": ids}, None)
    assert flags["route_ids"] == text


def test_a_scenario_type_of_the_caller_is_packed_for_the_workers(scenario_registry):
    config = overrides.new_config(*as_flags({"task": "Drive"}, None))
    assert registrations.pack(config) == b""
    carla_rl.register_scenario("Puddle")(lambda scenario, depth=0.1: depth)
    packed = registrations.pack(config)
    del scenario_types()["Puddle"]
    registrations.register_all(packed)
    assert scenario_types()["Puddle"].function(None) == 0.1

    lock = threading.Lock()
    carla_rl.register_scenario("Puddle")(lambda scenario: lock)
    with pytest.raises(CarlaRLError, match="Puddle cannot be sent"):
        registrations.pack(config)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"stpes": 5}, "unknown keyword 'stpes'. Did you mean 'steps'"),
        ({"towns": ["Grid"]}, "Did you mean 'town'"),
        ({"total_timesteps": 5}, "Did you mean 'steps'"),
        ({"batch_size": 5}, 'settings={"agent.batch_size"'),
        ({"callbacks": []}, "given to `train`"),
        ({"settings": {"agent.batchsize": 5}}, "Did you mean 'agent.batch_size'"),
        ({"settings": ["agent.batch_size=5"]}, "settings takes a dict"),
        ({"steps": -1}, "steps must be at least 100"),
        ({"steps": True}, "steps: cannot be true"),
        ({"env": "Pendulum-v1"}, "Leave out one"),
        ({"task": None, "env": object()}, "env takes a Gymnasium id"),
        ({"task": None}, "say what to learn"),
        ({"resume": True}, "resume takes a run"),
        ({"resume": "/nowhere", "out": None}, "is not a run"),
        ({"config": {"steps": 5}}, "give a dict as settings="),
        ({"trust_code": "no"}, "takes True or False"),
        ({"name": "two\nlines"}, "one line"),
        ({"logger": "wanbd"}, "Did you mean 'wandb'"),
        ({"town": 3.5}, "towns"),
        ({"obs": 3}, "obs"),
        ({"algo": 3}, "algo"),
        ({"init_from": 3}, "policy"),
        ({"out": "/dev/null/run"}, "Not a directory"),
    ],
)
def test_bad_input_is_an_error_with_the_fix(keywords, message, tmp_path):
    with pytest.raises(CarlaRLError) as refusal:
        Trainer(**{**TINY, "out": tmp_path / "run", **keywords}).train()
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_callback_that_is_no_function_is_refused(tmp_path):
    with pytest.raises(CarlaRLError, match="a callback is a function"):
        Trainer(**TINY, out=tmp_path / "run").train(callbacks=[3])
    assert not (tmp_path / "run").exists()


def test_a_run_that_callbacks_stop_in_every_way_equals_an_uninterrupted_one(tmp_path, capsys):
    whole = Trainer(**TINY, out=tmp_path / "whole", verbose=False).train(lambda evaluation: 1)  # 1 is not True
    assert capsys.readouterr() == ("", "")
    assert len(whole.evaluations) == 4

    out = tmp_path / "stopped"
    seen = []
    trainer = Trainer(**TINY, out=out, name="mine")
    run = trainer.train(callbacks=[lambda evaluation: evaluation.clear() or np.True_, seen.append])
    assert (run.path, run.finished, record(out)["status"], record(out)["name"]) == (out, True, "finished", "mine")
    assert len(seen) == 1
    assert run.evaluations == seen
    assert run.policy.steps == seen[0]["step"]
    assert "as a callback asked" in capsys.readouterr().out

    with pytest.raises(ZeroDivisionError):
        trainer.train(callbacks=[seen.append, lambda evaluation: 1 / 0])
    assert record(out)["status"] == "interrupted"
    assert "ZeroDivisionError" in record(out)["message"]

    def press_ctrl_c(evaluation):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("Ctrl-C did not reach the callback")

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        Trainer(resume=run).train(callbacks=[seen.append, press_ctrl_c])
    signal.signal(signal.SIGINT, previous)

    run = Trainer(resume=out).train(callbacks=[seen.append])
    assert run.evaluations == seen
    assert [{**each, "seconds": 0} for each in seen] == [{**each, "seconds": 0} for each in whole.evaluations]
    assert (out / "policies/last.safetensors").read_bytes() == (whole.path / "policies/last.safetensors").read_bytes()
    starts = record(out)["starts"]
    assert [start["step"] // 300 for start in starts] == [0, 1, 2, 3]
    assert {start["versions"]["torch"].partition("+")[0] for start in starts} == {torch.__version__.partition("+")[0]}

    renamed = Trainer(resume=out, name="theirs").train(callbacks=[pytest.fail])
    assert renamed.evaluations == seen
    assert Trainer(resume=out).settings["name"] == record(out)["name"] == "theirs"
    assert record(out)["starts"] == starts


def test_a_resumed_runs_policy_runs_no_code_that_only_its_file_names(tmp_path):
    run = Trainer(**TINY, out=tmp_path / "run").train(lambda evaluation: True)
    best = run.path / "policies" / "best.safetensors"
    arrays, notes = serialization.decode("policy", best.read_bytes(), "best")
    notes["network"]["encoder"] = "theirs.py:Encoder"
    code = {"root": "/", "entry": "theirs.py", "files": {"theirs.py": "raise ValueError('it ran')"}}
    best.write_bytes(serialization.encode("policy", arrays, {**notes, "code": {"encoder": code}}))
    policy = Trainer(resume=run, steps=300).train(pytest.fail).policy  # it has finished, so the file stays
    assert policy.steps == notes["steps"]


def test_a_signal_reaches_the_programs_handler_once_the_run_is_saved(tmp_path):
    out = tmp_path / "run"
    statuses = []
    previous = signal.signal(signal.SIGTERM, lambda *_: statuses.append(record(out)["status"]))
    try:
        run = Trainer(**TINY, out=out).train(lambda evaluation: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (statuses, run.finished, len(run.evaluations)) == (["interrupted"], False, 1)


def test_the_process_is_left_as_it_was_but_for_what_callbacks_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Trainer(**TINY, out="first").train(lambda evaluation: True)  # imports, and opens the libraries' files
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    torch.set_num_threads(2)
    try:
        before = process_state()
        trainer = Trainer(resume="first")
        RunFolder.reopen(tmp_path / "first").close()  # it is not locked
        Trainer(env="Pendulum-v1", device="cpu")
        assert process_state() == before

        def fail(evaluation):
            assert torch.get_num_threads() == 2
            raise LookupError

        with pytest.raises(LookupError) as kept:
            trainer.train(fail)
        assert process_state() == before, kept  # although the exception is kept, as a notebook keeps it

        draws = []
        random.seed(0)
        trainer.train(lambda evaluation: draws.append(random.random()) or os.chdir("/") or True)
        assert [*draws, random.random()] == [generator.random() for generator in [random.Random(0)] * 2]
    finally:
        torch.set_num_threads(1)


def test_it_trains_in_another_thread_without_an_output(tmp_path):
    threads = []
    with open(os.devnull, "w") as closed:  # noqa: PTH123
        pass

    def work():
        Trainer(**TINY, out=tmp_path / "run").train(
            lambda evaluation: threads.append(threading.current_thread()) or True
        )

    thread = threading.Thread(target=work)
    with contextlib.redirect_stdout(closed):
        thread.start()
        thread.join()
    assert threads == [thread]
    assert record(tmp_path / "run")["status"] == "finished"
