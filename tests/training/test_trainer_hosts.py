"""`carla_rl.Trainer` with its worker processes, from a script, a daemonic process and a notebook."""

import json
import os
import subprocess
import sys

import pytest
import support

pytestmark = pytest.mark.slow

PRELUDE = """
import json, multiprocessing, os, random, signal, threading
import numpy as np, psutil, torch
import carla_rl

SETTINGS = {
    "agent": {"batch_size": 32, "network.width": 32},
    "collect": {"warmup": 200, "num_envs": 4, "steps_per_update": 8},
    "eval": {"every": 300, "episodes": 1, "videos": 0, "final_videos": 0, "bias_episodes": 0},
}

def state():
    process = psutil.Process()
    files = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": threading.enumerate(),
        "children": process.children(recursive=True),
        "memory": [file for file in files if "memfd" in file],
        "place": (os.getcwd(), process.nice(), process.cpu_affinity()),
        "environment": dict(os.environ),
        "torch": (torch.get_num_threads(), torch.get_rng_state().tolist()),
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
    }

def assert_unchanged(before):
    for key, value in state().items():
        assert value == before[key], key
"""

UNGUARDED_SCRIPT = """
print("started")

@carla_rl.register_reward
def bonus(step):
    return np.full(len(step.speed), 100.0)

before = state()
settings = {**SETTINGS, "task.max_steps": 10, "task.reward.extra": [{"term": "bonus", "weight": 1}]}
trainer = carla_rl.Trainer(task="Straight", obs="vector", device="cpu", steps=10**8, out="run", settings=settings)
seen = []
run = trainer.train([seen.append, lambda evaluation: len(seen) == 2])
assert run.evaluations == seen and len(seen) == 2, seen
assert seen[0]["return_mean"] > 90
assert json.loads((run.path / "run.json").read_text())["status"] == "finished"
assert_unchanged(before)

try:
    trainer.train([seen.append, lambda evaluation: threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()])
except KeyboardInterrupt:
    record = json.loads((run.path / "run.json").read_text())
    assert record["status"] == "interrupted" and len(record["starts"]) == 2
    assert carla_rl.load_policy(run.path / "policies/last.safetensors").steps >= seen[2]["step"]
    assert psutil.Process().children() == []
    print("interrupted")
"""

IN_A_THREAD_OF_A_DAEMON = """
import gymnasium
from gymnasium.envs.classic_control import PendulumEnv

class Calm(PendulumEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 2.0, *rest

def fail(evaluation):
    raise LookupError(evaluation["return_mean"])

def train():
    before = state()
    trainer = carla_rl.Trainer(env="Calm-v0", device="cpu", steps=10**8, out="run", settings=SETTINGS, verbose=False)
    try:
        trainer.train(fail)
    except LookupError as error:
        assert_unchanged(before)
        print(error, flush=True)

def work():
    gymnasium.register("Calm-v0", "__main__:Calm", max_episode_steps=7)
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()

process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
process.start()
process.join()
"""


def python(folder, *arguments, **options):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=support.PATIENCE, **options)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def test_a_script_without_a_guard_is_stopped_resumed_and_interrupted(tmp_path):
    as_at_a_terminal = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    (tmp_path / "script.py").write_text(PRELUDE + as_at_a_terminal + UNGUARDED_SCRIPT)
    output = python(tmp_path, "script.py")
    assert output.endswith("interrupted\n")
    assert (output + (tmp_path / "run" / "log.txt").read_text()).count("started") == 1


def test_a_thread_of_a_daemonic_process_trains_on_an_environment_from_standard_input(tmp_path):
    assert python(tmp_path, "-", input=PRELUDE + IN_A_THREAD_OF_A_DAEMON) == "14.0\n"
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "interrupted"
    assert list((tmp_path / "run" / "checkpoints").glob("*.zip"))


def test_the_example_notebook_runs_in_a_kernel(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    manager = pytest.importorskip("jupyter_client.manager")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(support.ROOT / "examples" / "train.ipynb", as_version=4)
    (sizes,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    sizes.source = "STEPS = 400\nEPISODES = 1"
    client = nbclient.NotebookClient(notebook, timeout=support.PATIENCE, resources={"metadata": {"path": tmp_path}})
    client.km = manager.AsyncKernelManager(transport="ipc", ip=os.fspath(tmp_path / "kernel"))
    client.execute(cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [output for output in outputs if output.get("name") == "stderr"] == []
    printed = "".join(output.get("text", "") for output in outputs)
    assert "\x1b" not in printed
    shown = [line.rpartition("\r")[2] for line in printed.split("\n")]
    assert "steps/s" in printed
    assert [line for line in shown if "steps/s" in line] == []  # each progress line was overwritten
    assert sum(line.startswith("Finished") for line in shown) == 2
    assert any("<video" in output.get("data", {}).get("text/html", "") for output in outputs)
    (run,) = tmp_path.glob("runs/Straight-*")
    assert json.loads((run / "run.json").read_text())["steps"] >= 800
