"""Check that this machine and its servers are ready for training. Each problem comes with its remedy.

The exit status is 1 if there is a problem. A note marks something that limits you but stops nothing.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from carla_rl import cli
from carla_rl.errors import NO_CLIENT, STOP_SERVERS, CarlaRLError

MIN_GIGABYTES = 3
FIRST_PORT = 2000  # CARLA's default

Finding = tuple[Literal["ok", "note", "PROBLEM"], str]


def _python(flags: argparse.Namespace) -> Iterator[Finding]:
    from carla_rl import __version__

    yield "ok", f"{platform.python_version()} on {sys.platform} {platform.machine()}, with carla_rl {__version__}"


def _torch(flags: argparse.Namespace) -> Iterator[Finding]:
    import torch

    from carla_rl.training.runtime import resources

    yield "ok", f"{torch.__version__} with {resources.cores()} cores"


def _gpus(flags: argparse.Namespace) -> Iterator[Finding]:
    import torch

    from carla_rl.training.runtime import devices, gpu_probe

    machine = devices.survey(always_ask_torch=bool(torch.version.cuda or torch.version.hip))
    if machine.state == "absent":
        yield "ok", "none; the learner will use the CPU"
    elif machine.state == "unavailable":
        yield "note", f"the learner will use the CPU, because {machine.problem}"
    elif machine.state == "unusable":
        yield "PROBLEM", machine.problem
    probes = gpu_probe.try_gpus(range(machine.count))
    failures = {ordinal: probe for ordinal, probe in probes.items() if probe.error}
    for ordinal, probe in probes.items():
        if ordinal not in failures:
            yield "ok", f"GPU {ordinal} ({probe.name}) runs kernels"
    if failures:
        yield "PROBLEM" if len(failures) == machine.count else "note", machine.explain(failures)


def _shared_memory(flags: argparse.Namespace) -> Iterator[Finding]:
    from carla_rl.agents.replay.buffer import expected_bytes
    from carla_rl.agents.shared_memory import SharedMemory
    from carla_rl.env.config.task import TaskConfig
    from carla_rl.runs.env_spec import TaskEnvSpec
    from carla_rl.training.config.resolve import default_replay_size
    from carla_rl.training.runtime import resources

    bytes_per_transition = expected_bytes(TaskEnvSpec(TaskConfig()).space_spec())
    size = default_replay_size(bytes_per_transition)
    replay_bytes = size * bytes_per_transition
    SharedMemory(replay_bytes).bytes[-1] = 1  # raises if it cannot be allocated
    gigabytes = resources.memory() / 1e9
    if gigabytes < MIN_GIGABYTES:
        remedy = f"Allow {MIN_GIGABYTES} GB or more, or use --serial."
        yield "PROBLEM", f"{gigabytes:.1f} GB is too little for three processes. {remedy}"
    else:
        replay = f"the default replay buffer of {size:,} transitions takes {replay_bytes / 1e9:.1f} GB"
        yield "ok", f"{gigabytes:.1f} GB; {replay}"


def _home(flags: argparse.Namespace) -> Iterator[Finding]:
    from carla_rl.files import home

    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=home()):
        yield "ok", f"{home()} is writable"


def _client(flags: argparse.Namespace) -> Iterator[Finding]:
    from carla_rl.sim.carla.versions import PYTHONS, client_version

    if importlib.util.find_spec("carla") is None:
        yield "note", f"servers and new maps cannot be used: {NO_CLIENT}."
        return
    attempt = subprocess.run([sys.executable, "-c", "import carla"], capture_output=True, text=True)
    if attempt.returncode:
        cause = attempt.stderr.strip().rpartition("\n")[2] or f"status {attempt.returncode}"
        yield "PROBLEM", f"`import carla` fails ({cause}). Run: pip install --force-reinstall carla"
        return
    version = client_version()
    if version in PYTHONS:
        yield "ok", f"carla {version}"
    else:
        yield "note", f"carla {version or 'of unknown version'} is untested. Run: pip install carla=={max(PYTHONS)}"


def _servers(flags: argparse.Namespace) -> Iterator[Finding]:
    from carla_rl.fleet import record
    from carla_rl.sim.carla.versions import check_version

    servers = flags.servers or [entry.server for entry in record.read()]
    if not servers:
        yield "ok", "none were started; training will use the built-in simulator"
    for server in servers:
        version = server.version()
        if version is None:
            entry = record.find(server)
            remedy = "Check the address, or start a server there."
            if entry is not None:
                remedy = f"See {entry.log}, then run {STOP_SERVERS} and start the servers again."
            yield "PROBLEM", f"{server} does not answer. {remedy}"
            continue
        try:
            check_version(server, version)
        except CarlaRLError as error:
            yield "PROBLEM", str(error)
        else:
            yield "ok", f"{server} answers as {version}"


def _ports(flags: argparse.Namespace) -> Iterator[Finding]:
    from carla_rl.fleet import control, record
    from carla_rl.sim.carla.address import PORTS_PER_SERVER, ServerAddress

    ours = {entry.port for entry in record.read()}
    given = {server.port for server in flags.servers if server.machine == "127.0.0.1"}
    for port in range(FIRST_PORT, FIRST_PORT + 3 * PORTS_PER_SERVER, PORTS_PER_SERVER):
        if port in ours or port in given:
            continue
        taken = control.first_port_in_use(port)
        if taken:
            hint = f"If that is a CARLA server, train with --servers {ServerAddress('localhost', port)}; otherwise"
            yield "note", f"{taken} is in use by another program. {hint} give start_servers.sh another --port."
            return
    yield "ok", "nothing is in the way of servers on 2000, 2003 and 2006"


def _video(flags: argparse.Namespace) -> Iterator[Finding]:
    import av
    import numpy as np

    from carla_rl.rendering.video import encode

    with tempfile.TemporaryDirectory() as folder:
        encode(Path(folder, "test.mp4"), [np.zeros((64, 64, 3), np.uint8)] * 2)
        with av.open(f"{folder}/test.mp4") as container:
            frames = len(list(container.decode(video=0)))
    if frames != 2:
        raise ValueError(f"{frames} of 2 frames came back")
    yield "ok", f"H.264 is written and read back, with av {av.__version__}"


CHECKS: dict[str, tuple[Callable[[argparse.Namespace], Iterator[Finding]], str]] = {  # with the remedy if it raises
    "Python": (_python, "Install carla_rl again."),
    "torch": (_torch, "Run: pip install --force-reinstall torch"),
    "GPUs": (_gpus, "Check that `nvidia-smi` works."),
    "shared memory": (_shared_memory, "Lift `ulimit -v` and `ulimit -f`, or lower collect.replay_size."),
    "cache": (_home, "Set CARLA_RL_HOME to a folder that you can write to."),
    "CARLA client": (_client, "Run: pip install --force-reinstall carla"),
    "servers": (_servers, ""),
    "ports": (_ports, ""),
    "video encoder": (_video, "Run: pip install --force-reinstall --only-binary :all: av opencv-python-headless"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    from carla_rl.sim.carla.address import ServerAddress, check_ports_disjoint

    parser = cli.Parser("carla-rl doctor", __doc__)
    parser.add_argument("--servers", metavar="HOST:PORT,...", default="", help="default: those from start_servers.sh")
    flags = parser.parse_args(arguments)
    flags.servers = [ServerAddress.parse(address) for address in flags.servers.split(",") if address.strip()]
    check_ports_disjoint(flags.servers)
    problems = 0
    for name, (check, remedy) in CHECKS.items():
        try:
            findings = list(check(flags))
        except Exception as error:  # finding what is broken is the point
            findings = [("PROBLEM", f"{str(error).rstrip('.')}. {remedy}")]
        for verdict, message in findings:
            print(f"{verdict:8}{name + ':':15}{message}", flush=True)
            if verdict == "PROBLEM":
                problems += 1
    print(f"{problems} problem(s) found." if problems else "Ready to train.")
    return cli.FAILED if problems else 0


if __name__ == "__main__":
    cli.run(main)
