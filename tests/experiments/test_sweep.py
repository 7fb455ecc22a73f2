"""`sweep`: its variants, its shares of the machine, its record, and whole sweeps of tiny runs."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import in_process
import psutil
import pytest
import stand_ins
import support

from carla_rl import CarlaRLError
from carla_rl.agents import serialization
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.compare import __main__ as compare
from carla_rl.experiments.stored_run import StoredRun
from carla_rl.files import write_bytes
from carla_rl.runs.code_copy import write_copies
from carla_rl.runs.env_spec import env_spec_from
from carla_rl.sim.carla.address import ServerAddress
from carla_rl.sweep import __main__ as command
from carla_rl.sweep import axes, folder, scheduler, slots
from carla_rl.sweep.variants import VariantMaker
from carla_rl.training.runtime import cgroups, devices, resources
from carla_rl.user_code import Reference
from carla_rl.user_code.pickled_class import PickledClass

MINE = """
import os

import carla_rl
import torch

class Cautious(carla_rl.algorithms.DSAC):
    class Config(carla_rl.algorithms.DSAC.Config):
        caution: float = 0.0

class Broken(carla_rl.algorithms.DSAC):
    def update(self, *arguments):
        raise ValueError("my mistake")
        return super().update(*arguments)

class Enc(torch.nn.Flatten):
    def __init__(self, observation_space):
        super().__init__()
        self.features_dim = observation_space.shape[0]
"""
QUICK = [*support.TINY, "--serial", "--test-episodes", "2", "--set", "eval.bias_episodes=0"]


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(textwrap.dedent(MINE))


def variants_of(*arguments, say=print):
    flags = command._parser().parse_args([*support.TINY, "--seeds", "0,1", "--out", "out", *arguments])
    maker = VariantMaker(vars(flags))
    return maker.make_all(axes.combinations(flags.vary, 1), say), maker, flags


def plan(*arguments):
    """The folders of a command's runs, each of which is left as if it had begun."""
    variants, maker, flags = variants_of(*arguments)
    planned = folder.Plan(flags.out, maker, False, None)
    runs = planned.add(variants, flags.seeds, False)
    planned.record.write(flags.out)
    for run in runs:
        run.stored.path.mkdir(exist_ok=True)
        run.stored.config.touch()
    return [run.stored.path.name for run in runs]


def shares(*arguments, servers=0, jobs=None, runs=10, say=print):
    variants = variants_of(*arguments)[0]
    resolved = [slots.resolve(each.config.model_copy(update={"device": "cpu", "gpus": ()}), print) for each in variants]
    addresses = [ServerAddress("127.0.0.1", 2000 + 3 * index) for index in range(servers)]  # never contacted
    return slots.make_slots([each.config for each in variants], resolved, addresses, jobs, runs, say)


@pytest.fixture
def eight_cores(monkeypatch):
    """Of 64, by a container's limit."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 8.0)
    monkeypatch.setattr(resources, "memory", lambda: 64 * 10**9)


def test_values_are_split_outside_brackets_and_quotes():
    assert axes.split_values(""",a b, [1,[2,3]],{x=1,y=2},"p,q",it's,o'er""") == [
        *("", "a b", "[1,[2,3]]", "{x=1,y=2}", '"p,q"', "it's", "o'er")
    ]
    assert axes.parse_seeds("7,0-2") == [7, 0, 1, 2]


def test_flags_settings_and_lists_vary_in_every_combination():
    variants, *_ = variants_of("--vary", "town=Ring,[Ring,Grid]", "--vary", "agent.delay=,3", "--vary", "serial=true")
    found = [(each.config.task.towns, each.config.agent.policy_delay, each.config.serial) for each in variants]
    assert found == [(towns, delay, True) for towns in (("Ring",), ("Ring", "Grid")) for delay in (1, 3)]
    variants, *_ = variants_of("--vary", "task=Curve,Lane", "--vary", "task.view.channels=[road,route]")
    assert [(each.config.task.name, each.config.task.view.channels) for each in variants] == [
        (name, ("road", "route")) for name in ("Curve", "Lane")
    ]
    assert [each.config.agent.batch_size for each in variants_of("--vary", "agent.batch_size=,8")[0]] == [32, 8]


def test_a_key_goes_only_to_the_algorithms_that_have_it():
    said = []
    variants, *_ = variants_of("--vary=algo=dsac,ppo,mine.py:Cautious", "--vary=agent.caution=1,2", say=said.append)
    cautious = [f"algo=mine.py:Cautious, agent.caution={value}" for value in (1, 2)]
    assert [each.label for each in variants] == ["algo=dsac", "algo=ppo", *cautious]
    assert [each.config.collect.warmup for each in variants] == [300, None, 300, 300]
    assert variants[3].config.agent.caution == 2
    assert said[0] == "algo=dsac runs without agent.caution, which it does not have."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "0,0"], "repeats a seed"),
        (["--seeds", "3-1"], "such as 0,1,2"),
        (["--seeds", "0-99999999999"], "more than 10,000"),
        (["--seed", "1"], "from --seeds alone"),
        (["--resume", "out"], "same command again"),
        (["--vary", "algo"], "takes KEY=A,B"),
        (["--vary", "seed=1,2"], "Give --seeds"),
        (["--vary", "town=[Ring,Grid"], "']' is missing"),
        (["--vary", "algo=sac", "--vary", "algo=td3"], "given twice"),
        (["--vary", "algo=sac,SAC"], "have the same settings"),
        (["--vary", "algo=sac,sack"], "with algo=sack: .*Did you mean 'sac'"),
        (["--vary", "algo=sac,mine.py:Missing"], "with algo=mine.py:Missing"),
        (["--vary", "algo=sac,td3", "--set", "agent.gama=0.9"], "Did you mean 'agent.gamma'"),
        (["--vary", "agent.gamma=0.9,2"], "with agent.gamma=2: .*below 1"),
        (["--vary", "steps=2000,200"], "with steps=200: collect.warmup"),
        (["--vary", "town=Ring,Nowhere"], "with town=Nowhere"),
        (["--out", "."], "neither a sweep's folder nor empty"),
    ],
)
def test_bad_input_starts_nothing(arguments, message, tmp_path):
    with pytest.raises(CarlaRLError, match=message):
        command.main([*support.TINY, "--seeds", "0", "--out", "out", *arguments])
    assert not (tmp_path / "out").exists()


def test_seeds_and_variants_can_be_added_and_settings_cannot_change(tmp_path):
    assert plan("--steps=1000") == ["seed=0", "seed=1"]
    assert plan("--steps=1e3", "--actors=2", "--seeds=1,2", "--vary=algo=dsac,sac") == [
        *("seed=1", "algo=sac,seed=1", "seed=2", "algo=sac,seed=2")
    ]
    assert plan("--steps=1000", "--seeds=0", "--vary=algo=mine.py:Cautious") == ["algo=mine.py-Cautious,seed=0"]
    assert plan("--steps=1000", f"--vary=algo={tmp_path}/mine.py:Cautious")[0] == "algo=mine.py-Cautious,seed=0"
    record = (tmp_path / "out" / "sweep.json").read_text()
    for vary in ([], ["--vary=algo=sac"], ["--vary=algo=td3"]):
        with pytest.raises(CarlaRLError, match="steps was 1000, and is now 2000"):
            plan("--steps=2000", *vary)
    assert (tmp_path / "out" / "sweep.json").read_text() == record
    for text, message in ((record.replace('"format": 1', '"format": 2'), "Upgrade"), (record[:50], "damaged")):
        (tmp_path / "out" / "sweep.json").write_text(text)
        with pytest.raises(CarlaRLError, match=message):
            plan("--steps=1000")


def test_runs_share_the_cores_memory_and_servers(eight_cores, monkeypatch):
    assert [slot.cores for slot in shares()] == [2] * 4
    assert [slot.cores for slot in shares("--serial")] == [1] * 8
    assert [slot.cores for slot in shares("--actors=3")] == [4] * 2
    assert [slot.cores for slot in shares(runs=1)] == [8]
    said = []
    assert len(shares(jobs=20, say=said.append)) == 8
    assert said == ["--jobs 20 is lowered to 8, as the sweep has 8 cores."]
    ports = [[server.port for server in slot.servers] for slot in shares("--town=Ring,Grid", servers=5, jobs=4)]
    assert ports == [[2000, 2003], [2006, 2009]]
    monkeypatch.setattr(resources, "memory", lambda: 4 * 10**9)
    assert len(shares()) == 2
    monkeypatch.setenv(resources.CORES_VARIABLE, "3")
    assert resources.cores() == 3


@pytest.mark.slow
def test_runs_get_the_gpus_that_work(eight_cores, tmp_path, monkeypatch):
    stand_ins.install(tmp_path, "nvidia-smi", stand_ins.NVIDIA_SMI)
    gpus = ("ok", "ok", "CUDA error: out of memory")
    (tmp_path / "torch.py").write_text(stand_ins.TORCH.format(version="2.13.0", cuda="13.0", gpus=gpus, init_error=""))
    monkeypatch.setattr(devices, "DRIVER_DEVICE", tmp_path / "nvidiactl")
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    said = []
    assert [slot.gpus for slot in shares("--device=auto", say=said.append)] == [(1,), (0,)]
    assert "cannot run on GPU 2" in said[0]
    shared = shares("--device=cuda", "--gpus=0", jobs=2)
    assert [slot.gpus for slot in shared] == [(0,), (0,)]
    assert "--set=gpus=[0]" in shared[1].train_arguments(variants_of("--device=cuda")[0][0].config)


def test_a_lost_server_fails_one_run_and_is_given_up(tmp_path, monkeypatch):
    variants, maker, flags = variants_of()
    runs = folder.Plan(flags.out, maker, True, None).add(variants, [0, 1, 2, 3], False)
    lost, alive = (slots.Slot(1, servers=(ServerAddress("127.0.0.1", port),)) for port in (2000, 2003))
    monkeypatch.setattr(ServerAddress, "version", lambda server: None if server.port == 2000 else "0.9.16")
    used = []

    def fail(command, arguments, run, slot, lock):
        used.append(slot)
        raise OSError("it cannot start")

    monkeypatch.setattr(scheduler, "Job", fail)
    assert scheduler.Scheduler(runs, [lost, alive], 2, lock=0).run() == 0
    assert used == [lost, alive, alive, alive]
    assert [run.failure for run in runs] == ["it cannot start"] * 4


def test_code_that_a_folder_passes_off_as_the_commands_is_not_trusted():
    variants, maker, flags = variants_of("--set=agent.network.encoder=mine.py:Enc")
    (run,) = folder.Plan(flags.out, maker, False, None).add(variants, [0], False)
    config = run.variant.config
    named = run.variant.code["encoder"]
    disguised = Reference(named, PickledClass("", "3.11", named.code.files))
    write_bytes(run.stored.config, config.as_toml().encode())
    env_spec = env_spec_from(config.as_dict())
    notes = {**env_spec.notes(), **PolicySpec.of("dsac", env_spec.space_spec(), config.agent).as_notes()}
    for changes, is_trusted in (
        ({}, True),
        ({"code": {"encoder": disguised.as_stored()}}, False),
        ({"task": {"plugins": ["theirs"]}}, False),
    ):
        write_bytes(run.stored.best, serialization.encode("policy", {}, notes | changes))
        assert ("--trust-code" in run.evaluate_arguments(2)) == is_trusted

    write_copies(run.stored.path, {"encoder": named})
    run.check_trust()
    write_copies(run.stored.path, {"encoder": disguised})
    with pytest.raises(CarlaRLError, match="began with other code"):
        run.check_trust()


def groups_of(capsys, *arguments):
    capsys.readouterr()
    assert compare.main([*arguments, "--json"]) == 0
    output = capsys.readouterr()
    return {group["name"]: group for group in json.loads(output.out)}, output.err


@pytest.mark.slow
def test_a_sweep_outlives_a_failure_and_goes_on_once_the_code_is_corrected(tmp_path, capsys):
    arguments = [*QUICK, "--steps=400", "--seeds=5", "--vary=algo=mine.py:Broken,dsac", "--out=out"]
    arguments.append("--vary=agent.network.encoder=mine.py:Enc")
    assert command.main(arguments) == 1
    output = capsys.readouterr().out
    assert output.count("ValueError: my mistake") == 1
    assert "1 of 2 runs are done, and 1 failed" in output
    stock = StoredRun(tmp_path / "out" / "algo=dsac,agent.network.encoder=mine.py-Enc,seed=5")
    assert stock.read_config()["seed"] == 5
    written = [path.stat().st_mtime_ns for path in (stock.record, stock.test / "scores.json")]

    (tmp_path / "mine.py").write_text(MINE.replace('raise ValueError("my mistake")', ""))
    assert command.main(arguments) == 0
    assert [path.stat().st_mtime_ns for path in (stock.record, stock.test / "scores.json")] == written
    groups, errors = groups_of(capsys, "out")
    assert list(groups) == ["algo=mine.py:Broken", "algo=dsac"]
    assert "WARNING" not in errors
    own = in_process.scores(stock.path, "--episodes=2", "--trust-code")
    assert (groups["algo=dsac"]["split"], groups["algo=dsac"]["return_mean"]["mean"]) == ("test", own["return_mean"])

    mine = tmp_path / "out" / "algo=mine.py-Broken,agent.network.encoder=mine.py-Enc,seed=5"
    shutil.rmtree(mine / "test")
    (tmp_path / "mine.py").write_text(MINE + "# edited")
    with pytest.raises(CarlaRLError, match="began with other code"):
        command.main(arguments)
    groups, errors = groups_of(capsys, str(mine), "--test")
    assert groups["algo=mine.py:Broken"]["split"] == "validation"
    assert "--trust-code" in errors.partition("could not be tested")[2]
    group = groups_of(capsys, "out", "--test", "--trust-code")[0]["algo=mine.py:Broken"]
    assert (group["split"], group["episodes"]) == ("test", 2)


@pytest.fixture
def background(tmp_path):
    started = []

    def start(*arguments):
        line = [sys.executable, "-m", "carla_rl.sweep", *arguments]
        started.append(subprocess.Popen(line, stdout=subprocess.PIPE, text=True, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_signal_saves_the_runs_and_the_same_command_resumes_them(tmp_path, background):
    arguments = [*support.TINY, "--steps=1e7", "--seeds=0,1", "--jobs=1", "--out=out"]
    run = StoredRun(tmp_path / "out" / "seed=0")
    for number in (signal.SIGINT, signal.SIGKILL):
        before = run.read_record().get("updates", 0)
        sweep = background(*arguments)
        support.wait_for(lambda: run.read_record().get("updates", 0) > before or sweep.poll() is not None)  # noqa: B023
        with pytest.raises(CarlaRLError, match="another sweep is using out"):
            command.main(arguments)
        children = [child.pid for child in psutil.Process(sweep.pid).children(recursive=True)]
        os.killpg(sweep.pid, number)
        output = sweep.communicate(timeout=support.PATIENCE)[0]
        if number == signal.SIGINT:
            assert sweep.returncode == 130
            assert all(map(support.is_gone, children))
            assert "seed=0  stopped at step" in output
            assert "seed=1  not started" in output
        support.wait_for(lambda: all(map(support.is_gone, children)))  # noqa: B023
        assert run.read_record()["status"] == "interrupted"
    assert "Resuming seed=0" in output
    assert "starts again from step 0" not in run.log.read_text()


@pytest.mark.slow
def test_each_run_trains_and_is_tested_on_its_own_server(lite, tmp_path, capsys, eight_cores):
    addresses = [lite().address, lite().address]
    short = support.settings(task__max_steps=10, collect__warmup=50, eval__episodes=1)
    assert (
        command.main([*QUICK, *short, "--steps=100", "--seeds=0,1", "--servers", ",".join(addresses), "--out=out"]) == 0
    )
    runs = [StoredRun(tmp_path / "out" / f"seed={seed}") for seed in (0, 1)]
    assert [run.read_config()["servers"] for run in runs] == [[address] for address in addresses]
    (group,) = groups_of(capsys, "out")[0].values()
    assert (group["runs"], group["split"], group["simulator"]) == (2, "test", "lite")
