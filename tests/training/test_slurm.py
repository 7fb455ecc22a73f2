"""launch/slurm.sh, under a real Slurm."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import isolation
import pytest
import slurm_cluster
import support
from support import TINY, settings

from carla_rl import CarlaRLError
from carla_rl.training.ray import slurm


def test_the_cpus_of_unequal_nodes_are_read():
    assert slurm.cpus_per_node("32(x2),16,8(x3)") == [32, 32, 16, 8, 8, 8]


def test_other_nodes_are_never_given_a_loopback_address():
    with pytest.raises(CarlaRLError, match="no IPv4 route"):
        slurm.ip_towards(["127.0.0.1"])


@pytest.mark.parametrize(
    ("variables", "flags", "message"),
    [
        ({"SLURM_JOB_ID": ""}, [], "submit this script with sbatch"),
        ({"SLURM_SUBMIT_DIR": "/"}, [], "set CARLA_RL_CHECKOUT"),
        ({}, ["--servers-per-node=many"], "takes a number; got 'many'"),
        ({}, ["--task", "Long", "--out"], "--out needs a value"),
    ],
)
def test_the_script_refuses_bad_input(variables, flags, message):
    environment = {**os.environ, "SLURM_JOB_ID": "1", "SLURM_SUBMIT_DIR": str(support.ROOT), **variables}
    done = subprocess.run([support.ROOT / "launch/slurm.sh", *flags], env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr


def read_record(run):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((run / "run.json").read_text())
    return {"steps": 0, "updates": 0}


@pytest.mark.slow
def test_a_job_survives_requeues_and_a_failed_node(request, tmp_path, monkeypatch):
    pytest.importorskip("carla")
    if os.geteuid() or not all(map(shutil.which, slurm_cluster.PROGRAMS)):
        pytest.skip("needs root, and: apt install slurmctld slurmd slurm-client munge iproute2")
    if not isolation.is_inside():
        return isolation.run_inside(request, privileged=True)

    # The script finds the active environment, and so installs nothing.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("CARLA_RL_VENV", raising=False)
    cluster = slurm_cluster.SlurmCluster(tmp_path, num_nodes=2)
    run = tmp_path / "a run"
    config = tmp_path / "config.toml"  # `train` refuses --config beside --resume
    config.write_text("steps = 1000000\n")
    changes = settings(collect__warmup=50, eval__episodes=1, eval__every=10**6)
    flags = [*TINY, "--config", config, "--out", run, *changes]
    job = cluster.submit(["--nodes=2"], ["--servers-per-node", 2, *flags])

    job.until(lambda: read_record(run)["updates"])
    assert "The Ray cluster at 10.0.0.1:6379 has 2 node(s) and 4 CPUs." in job.output
    assert "on 10.0.0.2:2000, 10.0.0.2:2003, 127.0.0.1:2000; evaluator on 127.0.0.1:2003" in job.output
    servers = [each for each in job.processes() if "carla_rl.server" in each.info["cmdline"]]
    assert [len(server.cpu_affinity()) for server in servers] == [slurm_cluster.CPUS] * 4
    for server in servers:
        assert server.environ()["RAY_AUTH_MODE"] == "token"
        home = Path(f"/proc/{server.pid}/root{server.environ()['CARLA_RL_HOME']}")
        assert [entry["renders"] for entry in json.loads((home / "servers.json").read_text())["servers"]] == [False] * 2
    cluster.command("scontrol", "requeue", job.number)
    job.until_requeued()
    first_stop = read_record(run)["steps"]
    job.start_now()

    job.until(lambda: read_record(run)["steps"] > first_stop)
    cluster.command("scancel", "--batch", "--signal=USR1", job.number)  # as before the time limit
    job.until_requeued()
    second_stop = read_record(run)["steps"]
    budget = second_stop + 100  # set only now, so that a fast machine cannot finish before the faults
    stored = run / "config.toml"
    stored.write_text(stored.read_text().replace("\nsteps = 1000000\n", f"\nsteps = {budget}\n"))
    job.start_now()

    job.until(lambda: job.output.count("Resuming at step") == 2)
    cluster.command("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    job.until(lambda: job.field("JobState") == "COMPLETED")

    assert job.field("Restarts") == "2"
    stops = [f"{first_stop:,}", f"{second_stop:,}"]
    assert re.findall(r"Stopped at step ([\d,]+) and saved", job.output) == stops
    assert re.findall(r"Resuming at step ([\d,]+)", job.output) == stops
    record = read_record(run)
    assert (record["status"], record["simulator"]) == ("finished", "lite")
    assert record["steps"] >= budget
    assert "Traceback" not in job.output
    # The failed node's step got SIGKILL, so it had no chance to stop its servers.
    support.wait_for(lambda: all(each.info["environ"].get("SLURMD_NODENAME") == "node2" for each in job.processes()))
