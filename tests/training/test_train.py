"""The train command from start to finish."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import in_process
import numpy as np
import psutil
import pytest
import support
from support import TINY, settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import carla_rl
from carla_rl.runs.metrics import read_rows

BIAS = ("q_predicted", "q_realised", "q_bias", "q_sigma", "q_scatter")


@pytest.mark.slow
def test_a_short_run_learns_to_drive_from_the_view(tmp_path):
    out = tmp_path / "run"
    tuning = settings(eval__every=15_000, eval__episodes=20, eval__final_videos=1)
    output = support.command("train", "--task", "straight", "--steps", 24_000, "--serial", *tuning, "--out", out).stdout
    trained, random = (in_process.scores(driver, "--episodes", 50) for driver in (out, "random"))
    assert trained["success_rate"] >= 0.9 > 0.1 > random["success_rate"]
    assert trained["lateral_error"] < 0.25
    assert re.search(r"20 validation episodes in Grid on the built-in simulator:\n  \d+% success.*\n  Videos: ", output)
    assert re.search(r"steps/s, \d+ updates/s", output)
    assert "\x1b" not in output
    assert [path.name[:5] for path in sorted((out / "videos").iterdir())] == ["best-", "step-"]

    policy = carla_rl.load_policy(out)
    env = gym.make("CarlaRL/Straight-v0", mode="eval")
    blind = [support.drive(env, lambda obs: policy({**obs, "bev": 0 * obs["bev"]}), seed)[2][-1] for seed in range(30)]
    assert np.mean([info["is_success"] for info in blind]) < 0.3


def test_processes_share_towns_hold_the_ratio_and_fill_the_run_folder(trainer):
    run = trainer(*TINY, "--town", "Grid,ring", "--steps", "8e3", *settings(eval__every=3000, eval__episodes=5))
    run.ends_with(0)
    record = run.record
    out = run.out
    assert (record["format"], record["status"], record["simulator"]) == (1, "finished", "builtin")
    assert 8000 <= record["steps"] < 8008
    assert record["updates"] == (8000 - 300) // 8
    assert set(record["restarts"].values()) == {0}
    assert record["towns"].keys() == {"Grid", "Ring"}
    assert record["versions"].keys() >= {"python", "carla_rl", "torch"}
    for row in read_rows(out / "metrics.jsonl"):
        assert -20 <= max(row["step"] - 300, 0) / 8 - row["updates"] < 75

    evaluations = read_rows(out / "evals.jsonl")
    assert len(evaluations) >= 2
    assert evaluations[-1]["step"] == record["steps"]
    assert evaluations[-1].keys() == {"step", "seconds", *BIAS} | in_process.scores("expert", "--episodes", 1).keys()
    assert [scores["episodes"] for scores in evaluations[-1]["by_town"].values()] == [3, 2]
    best = max(evaluations, key=lambda row: (row["success_rate"], row["return_mean"]))
    assert carla_rl.load_policy(out).steps == best["step"] == record["best"]["step"]
    assert carla_rl.load_policy(out / "policies" / "last.safetensors").steps == record["steps"]

    curves = EventAccumulator(str(out / "tensorboard")).Reload()
    assert set(curves.Tags()["scalars"]) >= {"train/q", "train/alpha", "train/return", "eval/success_rate"}
    assert [event.step for event in curves.Scalars("eval/return_mean")] == [row["step"] for row in evaluations]
    assert "Finished" in (out / "log.txt").read_text()


def test_a_serial_run_repeats_bit_for_bit_from_its_config_and_differs_by_seed(finished_run, tmp_path):
    def weights(*arguments):
        out = tmp_path / str(len(arguments))
        support.command("train", "--config", finished_run / "config.toml", *arguments, "--out", out)
        return (out / "policies" / "last.safetensors").read_bytes()

    assert weights() == (finished_run / "policies" / "last.safetensors").read_bytes() != weights("--seed", 1)


@pytest.mark.parametrize(("servers", "placement"), [(3, "2 actors on .*; evaluator on"), (1, "evaluator takes turns")])
@pytest.mark.slow
def test_train_uses_the_servers_that_were_started(servers, placement, fleet, trainer):
    port = support.free_port(servers)
    support.command("fleet", "start", servers, "--port", port)
    run = trainer(*TINY, "--steps", 2000, *settings(eval__every=800))
    assert re.search(placement, run.ends_with(0))
    assert run.record["simulator"] == "lite"
    assert set(run.record["restarts"].values()) == {0}
    assert [row["simulator"] for row in read_rows(run.out / "evals.jsonl")][-2:] == ["lite", "lite"]

    for i in range(servers):
        support.assert_left_clean(port + 3 * i)


def test_ctrl_c_saves_and_leaves_no_process_or_shared_memory(trainer):
    in_shared_memory = set(Path("/dev/shm").glob("*"))
    run = trainer(*TINY, "--steps", "1e7", "--actors", 2)
    run.makes_progress()
    children = run.children()
    assert len(children) == 5  # with the fork server
    os.killpg(run.process.pid, signal.SIGINT)
    assert f"and saved. Continue with: python -m carla_rl.train --resume {run.out}" in run.ends_with(130)
    assert not any(map(psutil.pid_exists, children))
    assert set(Path("/dev/shm").glob("*")) <= in_shared_memory
    assert run.record["status"] == "interrupted"
    assert carla_rl.load_policy(run.out).steps > 300


@pytest.mark.slow
def test_a_terminal_gets_a_live_display_and_minutes_end_the_run(tmp_path):
    parent_end, child_end = pty.openpty()
    arguments = [sys.executable, "-m", "carla_rl.train", *TINY, "--serial", "--minutes", "0.15"]
    with subprocess.Popen(arguments, stdout=child_end, cwd=tmp_path, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(child_end)
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 (how a terminal says that it has closed)
            shown = b""
            while True:
                shown += os.read(parent_end, 4096)
    os.close(parent_end)
    assert process.returncode == 0
    assert re.search(rb"\r\x1b\[2K.*steps/s", shown)
    (out,) = (tmp_path / "runs").glob("Straight-*")
    assert json.loads((out / "run.json").read_text())["seconds"] >= 9
