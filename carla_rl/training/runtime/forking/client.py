"""The fork server, as the supervisor sees it. Importing it loads no torch, so the server can start meanwhile.

`multiprocessing` has a fork server too. Its processes import the caller's script, and are not the caller's children.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# From prctl.h.
PR_SET_CHILD_SUBREAPER = 36
PR_GET_CHILD_SUBREAPER = 37

DESCRIPTORS_PER_MESSAGE = 250  # the kernel allows 253
IMPORT_SECONDS = 120.0  # for the server's first answer
FORK_SECONDS = 10.0  # for any other

# Each process sets torch's threads itself. Left alone, every library would start a thread for each core in each one.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")


def child_environment() -> dict[str, str]:
    """With it, a child finds the modules that this process does, such as those beside the user's script."""
    folders = [entry or os.curdir for entry in sys.path if isinstance(entry, str) and os.pathsep not in entry]
    return {**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(folders)}


class Handover(NamedTuple):
    """What a fork needs to be as a new interpreter would. Its files follow in further messages."""

    arguments: list[str]
    environment: dict[str, str]
    descriptors: list[int]  # the number that each of those files gets


class ForkedChild:
    """The part of Popen's interface that the supervisor uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:  # until it is reaped, no other process can have its id
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _reap(self, options: int) -> int | None:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, options)
            except ChildProcessError:  # the program ignores SIGCHLD, or a signal handler came first
                self.returncode = self.returncode or 0
            else:
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode


class ForkServer:
    """Its forks become children of this process. It keeps nothing about them, so a run goes on if it is lost."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._was_started = False

    def start(self) -> None:
        """Returns at once, while the server imports. Does nothing the second time, or on other systems than Linux."""
        if self._was_started or sys.platform != "linux":
            return
        self._was_started = True
        self._requests, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.settimeout(IMPORT_SECONDS)
        with server_end:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "carla_rl.training.runtime.forking.server"],
                stdin=server_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a worker that is started without it reports the same error
                env=child_environment(),
                start_new_session=True,
            )

    def fork(self, arguments: Sequence[str], log: int, descriptors: Sequence[int]) -> ForkedChild | None:
        """A worker that has these descriptors under the same numbers, and prints to `log`. None without a server."""
        if self._process is None:
            return None
        child = None
        own_end, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        own_end.settimeout(FORK_SECONDS)
        try:
            with own_end:
                with child_end, _adopting_orphans():
                    socket.send_fds(self._requests, [b"fork"], [child_end.fileno()])
                    pid = int(self._requests.recv(64))
                self._requests.settimeout(FORK_SECONDS)
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # raises unless it is our child
                child = ForkedChild(pid)
                own_end.send(pickle.dumps(Handover(list(arguments), child_environment(), [1, 2, *descriptors])))
                files = [log, log, *descriptors]
                for first in range(0, len(files), DESCRIPTORS_PER_MESSAGE):
                    socket.send_fds(own_end, [b"files"], files[first : first + DESCRIPTORS_PER_MESSAGE])
        except (OSError, ValueError):  # the second is for a server that has closed its end
            if child is not None:
                child.kill()
                child.wait()
            self.close()
            return None
        return child

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None
            self._requests.close()


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """Within the block, a descendant whose parent exits becomes a child of this process."""
    prctl = ctypes.CDLL(None).prctl
    before = ctypes.c_int()
    prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(before))
    prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(before.value))
