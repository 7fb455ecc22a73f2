#!/usr/bin/env bash
# A Slurm job that trains on a Ray cluster of its nodes, and resumes when it is requeued. From the repository's root:
#
#   sbatch --nodes=4 --gpus-per-node=4 --time=24:00:00 launch/slurm.sh --task Long --steps 5e6
#
#   --servers-per-node N   default: 8. With 0, the built-in simulator is used
#   --render               start the servers with a renderer, which cameras need
#
# Other flags go to `train`. See docs/scaling.md.
#SBATCH --job-name=carla_rl --ntasks-per-node=1 --exclusive --mem=0
#SBATCH --no-kill --requeue --signal=B:USR1@120 --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its own path leads nowhere.
checkout=${CARLA_RL_CHECKOUT:-${SLURM_SUBMIT_DIR:-.}}
if [ -z "${SLURM_JOB_ID:-}" ] || [ ! -f "$checkout/launch/_venv.sh" ]; then
    echo "error: submit this script with sbatch from carla_rl's repository, or set CARLA_RL_CHECKOUT to that." >&2
    exit 2
fi
source "$checkout/launch/_venv.sh"

servers_per_node=8
server_flags=(--no-render)
run=runs/job-$SLURM_JOB_ID
resume=false
train_flags=()
first_flags=() # those that `train` refuses beside --resume

parse_flags() {
    while [ $# -gt 0 ]; do
        case $1 in
        --servers-per-node=* | --out=* | --resume=* | --config=* | --init-from=*)
            set -- "${1%%=*}" "${1#*=}" "${@:2}"
            continue
            ;;
        --servers-per-node | --out | --resume | --config | --init-from)
            [ -n "${2:-}" ] || fail "$1 needs a value."
            case $1 in
            --servers-per-node) servers_per_node=$2 ;;
            --out) run=$2 ;;
            --resume) run=$2 && resume=true ;;
            *) first_flags+=("$1" "$2") ;;
            esac
            shift
            ;;
        --render) server_flags=() ;;
        *) train_flags+=("$1") ;;
        esac
        shift
    done
    [[ $servers_per_node =~ ^[0-9]+$ ]] || fail "--servers-per-node takes a number; got '$servers_per_node'."
    run=${run/#\~\//$HOME/}
    if [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] && [ -f "$run/config.toml" ]; then
        $resume || train_flags+=(--trust-code) # the job made this run itself, with any plugins that it names
        resume=true
        first_flags=()
    fi
}

# Gives this node its own record of servers, since the user's home is usually shared.
prepare_node() {
    export RAY_TMPDIR=${TMPDIR:-/tmp}/carla_rl-$SLURM_JOB_ID
    export CARLA_RL_HOME=$RAY_TMPDIR/$SLURMD_NODENAME
    mkdir -p -m 700 "$RAY_TMPDIR"
    [ -O "$RAY_TMPDIR" ] || fail "$RAY_TMPDIR belongs to another user. Set TMPDIR to a folder of your own."
    mkdir -p "$CARLA_RL_HOME"
    trap leave_node EXIT
}

# Servers are detached, so a Slurm that tracks jobs without cgroups would leave them running.
leave_node() {
    trap '' TERM USR1
    kill -TERM $(jobs -p) 2>/dev/null || true
    stop_servers
    wait
}

stop_servers() {
    [ ! -f "$CARLA_RL_HOME/servers.json" ] || "$python" -m carla_rl.fleet stop
}

start_servers() {
    stop_servers # those of an attempt that was killed
    [ "$servers_per_node" -gt 0 ] || return 0
    "$python" -m carla_rl.fleet start "$servers_per_node" "${server_flags[@]}" &
    wait $! # unlike a command in the foreground, this lets a trap run at once
}

# Ray would count the machine's CPUs, not the job's. Its actors use no GPU.
start_ray() {
    local log=$CARLA_RL_HOME/ray.log
    : >"$log"
    "$python" -u -m ray.scripts.scripts start --block --disable-usage-stats \
        --node-name="$SLURMD_NODENAME" --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus=0 "$@" &>>"$log" &
    ray=$!
    until grep -q "Ray runtime started" "$log"; do
        kill -0 $ray 2>/dev/null || fail "Ray did not start on $SLURMD_NODENAME. The end of $log: $(tail -n 3 "$log")"
        sleep 0.5
    done
}

run_worker_node() {
    set -euo pipefail
    trap 'exit 0' TERM
    prepare_node
    start_servers
    start_ray --address="$head"
    wait $ray
}

# A step for each node, so that the failure of one ends no other. Slurm 22.05 does not pass the job's CPUs on to srun.
start_worker_node() {
    local node=$1 cpus=$2
    local program
    program="$(declare -p python head servers_per_node server_flags && declare -f); run_worker_node"
    srun --nodes=1 --ntasks=1 --nodelist="$node" --cpus-per-task="$cpus" --export=ALL bash -c "$program" &
    steps+=("$node=$!")
}

on_time_limit() {
    [ -n "$trainer" ] || fail "the time limit is near, and training has not begun. Raise sbatch's --time."
    out_of_time=true
    on_termination
}

# Pre-emption and `scontrol requeue`, after which Slurm starts the job again; or scancel.
on_termination() {
    [ -n "$trainer" ] || exit 143
    kill -TERM "$trainer" 2>/dev/null || true
}

parse_flags "$@"
# Each node gets a home of its own below, which lacks the towns of `maps pull` and `maps get`.
towns_home=${CARLA_RL_HOME:-$HOME/.cache/carla_rl}
export CARLA_RL_MAPS=${CARLA_RL_MAPS:+$CARLA_RL_MAPS:}$towns_home/pulled:$towns_home/carla_towns
find_installed
python=$("$python" -c 'import sys; print(sys.executable)')
trainer=
out_of_time=false
trap on_time_limit USR1
trap on_termination TERM

layout=$("$python" -m carla_rl.training.ray.slurm layout)
head_ip=$(head -n 1 <<<"$layout")
head=$head_ip:6379
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # or Ray lingers after SIGTERM until Slurm kills it
export RAY_raylet_start_wait_time_s=300 # Python starts slowly on a busy node, or from a network file system
export RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

prepare_node
start_ray --head --node-ip-address="$head_ip" --port=6379 --include-dashboard=false
steps=()
while read -r node cpus; do
    start_worker_node "$node" "$cpus" </dev/null
done < <(tail -n +2 <<<"$layout")
start_servers
"$python" -m carla_rl.training.ray.slurm wait "$head" "${steps[@]}" &
wait $!

if $resume; then
    place=(--resume "$run" --sim auto) # `--sim auto` finds this allocation's servers
else
    place=(--out "$run")
fi
"$python" -u -m carla_rl.train "${place[@]}" "${first_flags[@]}" "${train_flags[@]}" --ray "$head" &
trainer=$!
while kill -0 $trainer 2>/dev/null; do
    wait $trainer || true # a trap interrupts it
done
trap '' TERM USR1
status=0
wait $trainer || status=$?
if $out_of_time && [ $status = 143 ]; then
    echo "The time limit is near. Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
