# Sourced by the other scripts. `ensure_venv [EXTRA]` installs the project into .venv unless it is up to date,
# and sets $python. PYTHON picks the interpreter of a new .venv; CARLA_RL_VENV names another folder.
# A torch that is already in .venv is never replaced.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${CARLA_RL_VENV:-$root/.venv}
python=$venv/bin/python

fail() {
    echo "error: $*" >&2
    exit 2
}

find_python() {
    # Versions that have a CARLA client come first.
    local candidate candidates=(python3.11 python3.12 python3.10 python3 python)
    [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    return 1
}

installed_torch() {
    "$python" -c 'import importlib.metadata as m; print(m.version("torch"))' 2>/dev/null
}

ensure_pip() {
    local base
    "$python" -m pip --version >/dev/null 2>&1 && return
    if installed_torch >/dev/null; then # as in a .venv made by uv; making it anew could change its Python
        "$python" -m ensurepip >&2 || fail "$venv has no pip. Install pip there, and run this command again."
        return
    fi
    base=$(find_python) || fail "Python 3.10 or newer was not found. Install it, or set PYTHON to its path."
    echo "Creating $venv with $("$base" --version)" >&2
    "$base" -m venv "$venv" || fail "could not create $venv. On Debian and Ubuntu: apt install python3-venv"
}

ensure_venv() {
    local extra=${1:-} wanted version choice torch remedy="Fix the cause above and run this command again."
    local stamp=$venv/.installed${extra:+-$extra}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    [ -x "$python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return

    ensure_pip
    echo "Installing carla_rl into $venv (once; this takes a few minutes)" >&2
    if version=$(installed_torch); then
        echo "Keeping its torch $version" >&2
        torch=("torch==$version") # with this pin, pip fails rather than replace it
        remedy="$remedy If that is torch $version, install a newer one yourself: see docs/gpus.md."
    else
        choice=$("$python" -I "$root/carla_rl/training/runtime/torch_builds.py") || fail "could not choose a torch."
        read -ra torch <<<"$choice"
        if [ "${#torch[@]}" -gt 1 ]; then # it comes from an index that lacks our other dependencies
            "$python" -m pip install --quiet "${torch[@]}" >&2 ||
                fail "pip could not install $choice. Install a torch into $venv yourself, and run this command again."
        fi
    fi
    "$python" -m pip install --quiet "${torch[0]}" --editable "$root${extra:+[$extra]}" >&2 ||
        fail "pip could not install carla_rl. $remedy"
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
