"""Real processes and the real client against lite servers, broken on purpose."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
import support
from support import TINY, settings

from carla_rl.fleet import record

pytestmark = pytest.mark.slow

ENDLESS = [*TINY, "--steps", "1e8", *settings(timeouts__tick=support.TICK_TIMEOUT, eval__every=750)]


@pytest.fixture
def ports(fleet):
    port = support.free_port(3)
    support.command("fleet", "start", 3, "--port", port)
    return [port, port + 3, port + 6]


def server_pid(port):
    return next(entry.pid for entry in record.read() if entry.port == port)


def recovers(run, parts, count):
    """Waits until each part's fault is counted, every worker is running, and training and evaluation go on."""
    run.until(lambda: all(run.record["restarts"][part] >= count for part in parts))
    for role, index in (("actor", 0), ("learner", 0), ("evaluator", 0)):
        run.pid(role, index)
    evaluations = run.output.count("Evaluation at")
    run.until(lambda: run.output.count("Evaluation at") > evaluations)
    run.makes_progress()


def test_workers_that_are_killed_abort_or_freeze_are_named_replaced_and_counted(ports, trainer):
    run = trainer(*ENDLESS, *settings(faults__heartbeat_timeout=support.HEARTBEAT_TIMEOUT))
    run.makes_progress()
    names = {
        "actor": f"Actor 0 (server 127.0.0.1:{ports[0]})",
        "learner": "The learner",
        "evaluator": f"The evaluator (server 127.0.0.1:{ports[2]})",
    }
    for count, (fault, words) in enumerate(
        [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGABRT, "killed by SIGABRT"), (signal.SIGSTOP, "silent for")],
        1,
    ):
        bystander = run.pid("actor", 1)
        victims = {role: run.pid(role) for role in names}
        for pid in victims.values():
            os.kill(pid, fault)
        recovers(run, names.keys(), count)
        for role, name in names.items():
            assert f"{name} failed: its process was {words}" in (run.out / "log.txt").read_text()
            assert support.is_gone(victims[role])
        assert run.pid("actor", 1) == bystander
    run.process.send_signal(signal.SIGINT)
    run.ends_with(130)
    assert run.record["restarts"] == {"actor": 3, "learner": 3, "evaluator": 3, "server": 0}

    for port in ports:  # the cars of the dead are gone too
        support.assert_left_clean(port)


def test_our_servers_are_restarted_when_killed_or_frozen(ports, trainer):
    run = trainer(*ENDLESS)
    run.makes_progress()
    others = run.pid("learner"), run.pid("actor", 1)
    for count, (port, fault) in enumerate(
        [(ports[0], signal.SIGKILL), (ports[0], signal.SIGSTOP), (ports[2], signal.SIGKILL)], 1
    ):
        victim = server_pid(port)
        os.kill(victim, fault)
        recovers(run, ["server"], count)
        assert f"(server 127.0.0.1:{port}) lost its server" in run.output
        assert support.is_gone(victim)
    assert (run.pid("learner"), run.pid("actor", 1)) == others
    run.process.send_signal(signal.SIGTERM)
    run.ends_with(143)
    assert run.record["restarts"] == {"actor": 0, "learner": 0, "evaluator": 0, "server": 3}
    pids = [entry.pid for entry in record.read()]
    support.command("fleet", "stop")
    assert all(map(support.is_gone, pids))


def test_an_external_server_is_waited_for_when_slow_to_start_or_restarted_on_its_port(lite, trainer):
    steady = lite()
    port = support.free_port()
    run = trainer(*ENDLESS, "--servers", f"127.0.0.1:{port},{steady.address}", *settings(timeouts__start=120))
    run.until(lambda: f"Waiting up to 120 s for the server 127.0.0.1:{port}" in run.output)
    server = lite(port=port)
    run.makes_progress()

    server.kill()
    run.until(lambda: "Waiting for the server." in run.output)
    run.until(lambda: run.record["parts"]["actor 0"]["state"] == "waiting for its server")
    run.makes_progress("steps")  # on the other server
    server = lite(port=port)
    run.until(lambda: f"127.0.0.1:{port} is back" in run.output)
    run.until(lambda: run.record["parts"]["actor 0"]["state"] == "running")

    run.makes_progress("steps")
    victim = run.pid("actor", 0)
    server.kill()
    server = lite("--town", "Ring", port=port)  # at once, while the old client still lives
    run.until(lambda: support.is_gone(victim) and "loaded OpenDriveMap" in server.log)
    run.makes_progress()


def test_a_server_that_stays_away_ends_the_run_with_a_checkpoint(lite, trainer):
    server = lite()
    run = trainer(*ENDLESS, "--servers", server.address, *settings(faults__wait=2))
    run.makes_progress()
    server.kill()
    output = run.ends_with(1)
    assert f"the server {server.address} did not come back within 2 s" in output
    assert "The last good checkpoint is kept" in output
    assert run.record["status"] == "failed"
    steps = run.record["steps"]
    resumed = support.command("train", "--resume", run.out, "--sim", "builtin", "--steps", steps + 500).stdout
    assert f"Resuming at step {steps:,}" in resumed


def test_a_worker_that_keeps_failing_ends_the_run_with_a_checkpoint(trainer):
    run = trainer(*ENDLESS, *settings(faults__retries=2))
    run.makes_progress()
    killed = set()

    def kill_every_learner():
        for child in psutil.Process(run.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "learner-0" and child.pid not in killed:
                    child.kill()
                    killed.add(child.pid)
        return run.process.poll() is not None

    support.wait_for(kill_every_learner)
    assert "giving up after 3 failure(s) in a row. The learner failed" in run.ends_with(1)
    assert len(killed) == 3
    assert list((run.out / "checkpoints").glob("*.zip"))


@pytest.mark.parametrize(
    ("setting", "reason"), [({"faults__recycle_steps": 500}, "has taken"), ({"faults__recycle_megabytes": 10}, "uses")]
)
def test_our_servers_are_recycled(setting, reason, fleet, trainer):
    port = support.free_port()
    support.command("fleet", "start", "--port", port)
    first = server_pid(port)
    run = trainer(*ENDLESS, *settings(**setting))
    run.until(lambda: run.record.get("recycles", 0) >= 2)
    assert f"Recycling the server 127.0.0.1:{port}, which {reason}" in run.output
    assert support.is_gone(first)
    assert set(run.record["restarts"].values()) == {0}


def test_children_stuck_on_a_frozen_server_exit_when_the_supervisor_is_killed(lite, trainer):
    server = lite()
    run = trainer(*ENDLESS, "--servers", server.address, *settings(timeouts__tick=10_000))
    run.makes_progress()
    children = run.children()
    server.process.send_signal(signal.SIGSTOP)
    run.makes_progress("seconds")
    run.process.kill()
    support.wait_for(lambda: all(map(support.is_gone, children)))


def test_a_child_that_never_lets_go_of_the_interpreter_exits_with_its_parent():
    child = "from carla_rl.training.runtime import resources; resources.end_with_parent()"
    child += "; print(flush=True); sum(range(10**15))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with psutil.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        (orphan,) = process.children()
        process.kill()
    try:
        support.wait_for(lambda: support.is_gone(orphan.pid))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            orphan.kill()


def test_an_evaluation_that_is_killed_is_repeated_and_success_clears_the_count(trainer):
    run = trainer(*ENDLESS, *settings(faults__retries=1, eval__videos=2, eval__every=100))
    for count in (1, 2, 3):
        victim = run.pid("evaluator")
        run.until(lambda victim=victim: list(run.out.glob(f"videos/.*.{victim}.partial")))
        os.kill(victim, signal.SIGKILL)
        recovers(run, ["evaluator"], count)
