"""Runs a command as a user who has no name and no privileges, so that file modes bind even if the tests run as root."""

import shutil
import subprocess

import pytest
import support

UID = 54321
_AS_USER = ["unshare", f"--map-user={UID}", f"--map-group={UID}"]


def run(*command, status=0, **options):
    if not shutil.which("unshare") or subprocess.run([*_AS_USER, "true"]).returncode:
        pytest.skip("needs a user namespace, and `unshare` cannot make one here")
    done = subprocess.run(
        [*_AS_USER, *map(str, command)], capture_output=True, text=True, timeout=support.PATIENCE, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done
