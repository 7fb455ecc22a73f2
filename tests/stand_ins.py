"""Stand-ins for `CarlaUE4.sh`, `docker` and `nvidia-smi`. The first two fork a lite server that is slow to start."""

import sys

LAUNCHER = """#!/bin/bash
echo "$@" >> "$(dirname "$0")/calls"
for argument; do case $argument in -carla-rpc-port=*) port=${argument#*=};; esac; done
if [ -e "$(dirname "$0")/crash-$port" ]; then echo "Signal 11 caught."; exit 139; fi
(sleep 1; exec PYTHON -m carla_rl.server --port "$port") &
wait
"""

DOCKER = """#!/bin/bash
here=$(dirname "$0")
echo "$@" >> "$here/calls"
id=${!#}
case $1 in
run)
    for argument; do case $argument in -carla-rpc-port=*) port=${argument#*=};; esac; done
    id=c0ffee$port$RANDOM$RANDOM
    setsid bash -c 'sleep 1; exec "$0" -m carla_rl.server --port "$1"' PYTHON "$port" \\
        > "$here/$id.log" 2>&1 < /dev/null &
    echo $! > "$here/$id"
    echo "$id";;
logs) exec tail -n +1 -f "$here/$id.log";;
inspect) [ -e "$here/$id" ] && grep -q '^State:.[^Z]' "/proc/$(cat "$here/$id")/status" && echo true;;
stats) echo "1.5GiB / 24GiB";;
rm) kill -KILL "$(cat "$here/$id")"; rm "$here/$id";;
esac
"""

NVIDIA_SMI = """#!/bin/bash
echo "0, GPU-aaa, 30000, 40000, 90, NVIDIA A100"
echo "1, GPU-bbb, 500, 40000, [N/A], NVIDIA A100"
echo "2, GPU-ccc, 9000, 40000, 10, NVIDIA A100"
"""


def install(folder, name, script):
    """Writes the script as an executable, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(script.replace("PYTHON", f'"{sys.executable}"'))
    (folder / name).chmod(0o755)
    return folder
