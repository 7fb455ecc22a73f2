"""A worker in a new interpreter, which exchanges pickled messages with its parent."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from carla_rl.errors import RunError

CLOSING_SECONDS = 15.0  # for which a worker may tidy up its server before it is killed
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
_PROGRAM = "import sys; sys.path[:] = sys.argv[2:]; from {} import main; main(int(sys.argv[1]))"


class WorkerLostError(RunError):
    """Its process has ended without a word."""


def receive(connection: Any) -> Any:
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        return WorkerLostError(
            "a worker's process was killed or has crashed. If it printed no cause, check the memory."
        )


def send(connection: Any, answer: Any) -> None:
    try:
        connection.send_bytes(pickle.dumps(answer))  # `send` would try to share a policy's tensors, not copy them
    except ConnectionError:
        return  # the next `receive` tells that it is gone


class WorkerProcess:
    def __init__(self, module: str) -> None:
        """Runs that module's `main`, with the descriptor of its end of the connection."""
        own_end, child_end = socket.socketpair()
        self.connection = Connection(own_end.detach())
        with child_end:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM.format(module), str(child_end.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # what a plugin prints must not get into --json
                env={**os.environ, **_ONE_THREAD},
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # Ctrl-C reaches only its parent
            )

    def end(self, patience: float) -> None:
        """Call once the connection is closed, which tells the worker to stop."""
        try:
            self._child.wait(patience)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._child.kill()
            self._child.wait()
