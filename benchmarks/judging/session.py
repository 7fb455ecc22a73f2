"""Runs a command beside a lite server. Start it in a new network namespace, whose loopback it brings up.

python session.py TOWN CLIENT_VERSION SERVER_LOG COMMAND...
"""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from pathlib import Path

PORT = 2000
START_SECONDS = 600.0  # a large town may have to be compiled


def _is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def main(town: str, client_version: str, server_log: str, *command: str) -> int | str:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        return "the Traffic Manager listens on every interface, so run this under `unshare -rn`."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    flags = ["--town", town, "--client-version", client_version, "--port", str(PORT)]
    with Path(server_log).open("w") as log:
        server = subprocess.Popen([sys.executable, "-m", "carla_rl.server", *flags], stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not _is_listening():
            if server.poll() is not None or time.monotonic() > deadline:
                return f"the lite server did not start:\n{Path(server_log).read_text()}"
            time.sleep(0.1)
        return subprocess.run(command).returncode
    finally:
        server.kill()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
