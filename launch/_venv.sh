# Sourced by the other scripts. `ensure_venv [EXTRA]` installs the project into .venv unless it is up to date,
# and sets $python. PYTHON picks the interpreter of a new .venv; CARLA_RL_VENV names another folder.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${CARLA_RL_VENV:-$root/.venv}
python=$venv/bin/python

fail() {
    echo "error: $*" >&2
    exit 2
}

find_python() {
    # Versions that have a CARLA client come first.
    for candidate in ${PYTHON:-python3.11 python3.12 python3.10 python3 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

ensure_venv() {
    local extra=${1:-} base wanted
    local stamp=$venv/.installed${extra:+-$extra}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    [ -x "$python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return

    if ! "$python" -m pip --version >/dev/null 2>&1; then
        base=$(find_python) || fail "Python 3.10 or newer was not found. Install it, or set PYTHON to its path."
        echo "Creating $venv with $("$base" --version)" >&2
        "$base" -m venv "$venv" || fail "could not create $venv. On Debian and Ubuntu: apt install python3-venv"
    fi
    echo "Installing carla_rl into $venv (once; this takes a few minutes)" >&2
    "$python" -m pip install --quiet torch==2.13.0 --editable "$root${extra:+[$extra]}" >&2 ||
        fail "pip could not install carla_rl. Fix the cause above and run this command again."
    echo "$wanted" | tee "$venv/.installed" >"$stamp"
}

# Sets $python to the active environment's if carla_rl is installed there, since a lite server must match the
# client that will train on it. Otherwise falls back to .venv.
find_installed() {
    if [ -z "${CARLA_RL_VENV:-}" ] &&
        python -I -c 'import importlib.metadata as m; m.version("carla-rl")' 2>/dev/null; then
        python=python
    else
        ensure_venv
    fi
}
