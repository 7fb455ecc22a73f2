"""Stand-ins for `CarlaUE4.sh`, `docker`, `nvidia-smi` and a CUDA build of torch.

The first two fork a lite server that is slow to start.
"""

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

# It stands in for torch in child processes only. GPUS lists what happens to a kernel on each GPU.
TORCH = """
import os, pathlib, sys, time, unittest.mock

torch = sys.modules["torch"] = unittest.mock.MagicMock(__version__={version!r})
torch.version.cuda = {cuda!r}
GPUS = {gpus!r}
INIT_ERROR = {init_error!r}


def ones(*shape, device, **options):
    with pathlib.Path(__file__).with_name("kernels").open("a") as log:
        print(device, os.getpid(), os.environ["CUDA_DEVICE_ORDER"], file=log)
    outcome = GPUS[int(device.removeprefix("cuda:"))]
    if outcome == "crash":
        os.kill(os.getpid(), 9)
    if outcome == "hang":
        time.sleep(600)
    if outcome != "ok":
        raise RuntimeError(outcome)


print("a library's greeting, with no end of line", end="")
torch.ones = ones
torch.cuda.init.side_effect = RuntimeError(INIT_ERROR) if INIT_ERROR else None
torch.cuda.device_count.return_value = len(GPUS)
torch.cuda.get_device_name.return_value = "Some GPU"
"""


def nvidia_smi(driver="580.65.06", capabilities=("8.0", "8.0", "8.0"), name="NVIDIA A100"):
    """A machine with up to three GPUs, of which 1 is the least loaded and 0 the most."""
    loads = ("30000, 40000, 90", "500, 40000, [N/A]", "9000, 40000, 10")
    gpus = range(len(capabilities))
    usage = "\n".join(f"{i}, GPU-{'abc'[i] * 3}, {loads[i]}, {name}" for i in gpus)
    drivers = "\n".join(f"{i}, {driver}" for i in gpus)
    listed = "\n".join(f"{i}, {capabilities[i]}" for i in gpus)
    refusal = "echo 'Field \"compute_cap\" is not a valid field to query.'; exit 2"
    answer = f"echo '{listed}'" if int(driver.partition(".")[0]) >= 510 else refusal
    return f"""#!/bin/bash
case $1 in
--query-gpu=index,driver_version) echo '{drivers}';;
--query-gpu=index,compute_cap) {answer};;
--query-gpu=index,uuid,memory.used,memory.total,utilization.gpu,name) echo '{usage}';;
*) exit 2;;
esac
"""


NVIDIA_SMI = nvidia_smi()
BROKEN_NVIDIA_SMI = """#!/bin/bash
echo "Failed to initialize NVML: Driver/library version mismatch"
echo "NVML library version: 580.65"
exit 18
"""


def install(folder, name, script):
    """Writes the script as an executable, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(script.replace("PYTHON", f'"{sys.executable}"'))
    (folder / name).chmod(0o755)
    return folder
