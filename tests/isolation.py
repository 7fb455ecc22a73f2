"""Runs a test where there is only loopback, for parts that listen on every interface."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

import pytest
import support

INSIDE = "CARLA_RL_TEST_ISOLATED"
UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def is_inside():
    if not os.environ.get(INSIDE):
        return False
    assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []
    with socket.socket() as handle:
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH14x", b"lo", 1))  # brings loopback up
    return True


def run_inside(request, timeout=900, privileged=False):
    """Unless `privileged`, the test is root in name only: it cannot lower its niceness or change its groups."""
    unshare = UNSHARE if privileged else [*UNSHARE, "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a network namespace, and `unshare` cannot make one here")
    command = [*unshare, sys.executable, "-m", "pytest", "-m", "slow", "--tb=short", request.node.nodeid]
    done = subprocess.run(
        command, env={**os.environ, INSIDE: "1"}, cwd=support.ROOT, capture_output=True, text=True, timeout=timeout
    )
    assert "1 passed" in done.stdout, done.stdout + done.stderr
