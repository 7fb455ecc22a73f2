#!/usr/bin/env bash
# Sets up .venv if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/_venv.sh"
ensure_venv dev
cd "$root"
# Where PYTHONDONTWRITEBYTECODE is set, as in many containers, each process of each test would compile the package.
"$python" -m compileall -qq carla_rl || true # pytest reports a syntax error better
exec "$python" -m pytest "$@"
