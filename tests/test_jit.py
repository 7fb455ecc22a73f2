"""The cache of compiled kernels survives an upgrade."""

import subprocess
import sys

import support

MODULE = """
from typing import NamedTuple
from carla_rl.jit import kernel

class NAME(NamedTuple):
    value: int

@kernel
def double(pair):
    return 2 * pair.value

print(double(NAME(21)), sum(double.stats.cache_hits.values()))
"""


def test_a_kernel_is_cached_and_is_compiled_again_once_its_named_tuple_is_renamed(tmp_path):
    def run():
        command = [sys.executable, "-B", "-c", "import module"]
        done = subprocess.run(command, cwd=tmp_path, env=support.WITH_HELPERS, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    (tmp_path / "module.py").write_text(MODULE.replace("NAME", "Before"))
    assert run() == ["42", "0"]
    assert run() == ["42", "1"]
    (tmp_path / "module.py").write_text(MODULE.replace("NAME", "After"))
    assert run() == ["42", "0"]
