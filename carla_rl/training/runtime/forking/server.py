"""The fork server's process. It only imports and forks: with no thread and no GPU context, it is safe to fork."""

from __future__ import annotations

import ctypes
import fcntl
import gc
import os
import pickle
import signal
import socket
import sys
from typing import NoReturn

from carla_rl.training.runtime.forking.client import DESCRIPTORS_PER_MESSAGE, Handover
from carla_rl.training.runtime.resources import PR_SET_PDEATHSIG

MAX_MESSAGE_BYTES = 1 << 20


def main() -> None:
    """Its standard input is a socket. Each request on it brings another socket, on which the fork gets its handover."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    _import_workers()
    requests = socket.socket(fileno=sys.stdin.fileno())
    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, 64, 1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            pid = _fork_an_orphan()
            if pid == 0:
                requests.detach()
                _become_worker(connection)
        requests.send(str(pid).encode())


def _import_workers() -> None:
    gc.disable()
    import numpy as np

    from carla_rl.agents.spaces import Field
    from carla_rl.training import actor, evaluator, learner  # noqa: F401
    from carla_rl.training.runtime import worker  # noqa: F401

    Field("any", (1,), role="set").pack(np.zeros((1, 1)))  # numba sets itself up at the first call of any kernel
    gc.freeze()  # a collection would write to every object, and so copy the pages that the forks share
    gc.enable()


def _fork_an_orphan() -> int:
    """As `os.fork`, but the new process's parent is gone by the time that this one goes on."""
    reading, writing = os.pipe()
    parent = os.fork()
    if parent == 0:
        pid = os.fork()
        if pid:
            os.write(writing, str(pid).encode())
            os._exit(0)
    os.close(writing)
    if parent:
        os.waitpid(parent, 0)
        pid = int(os.read(reading, 64))
    os.close(reading)
    return pid


def _become_worker(connection: socket.socket) -> NoReturn:
    import numpy as np
    import torch

    from carla_rl.training.runtime import worker

    os.setsid()
    handover: Handover = pickle.loads(connection.recv(MAX_MESSAGE_BYTES))
    _receive_files(connection, handover.descriptors)
    os.environ.clear()
    os.environ.update(handover.environment)
    folders = [os.path.abspath(folder) for folder in os.environ["PYTHONPATH"].split(os.pathsep)]  # noqa: PTH100
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    # Or every actor's environment would draw the same numbers from them.
    np.random.seed()
    torch.default_generator.seed()
    worker.main(handover.arguments)


def _receive_files(connection: socket.socket, numbers: list[int]) -> None:
    """Gives each its number. They wait above all of those meanwhile, so that none overwrites another."""
    waiting: list[int] = []
    while len(waiting) < len(numbers):
        message, descriptors, _, _ = socket.recv_fds(connection, 64, DESCRIPTORS_PER_MESSAGE)
        if not message:
            raise EOFError("the supervisor is gone")
        for descriptor in descriptors:
            waiting.append(fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1))
            os.close(descriptor)
    connection.close()
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, sys.stdin.fileno())
    os.close(nothing)
    for descriptor, number in zip(waiting, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


if __name__ == "__main__":
    main()
