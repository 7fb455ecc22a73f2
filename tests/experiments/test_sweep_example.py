"""examples/sweep.sh, with one short seed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import support


@pytest.mark.slow
def test_the_example_makes_its_table_and_figure(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    short = ["--seeds=0", "--steps=400", *support.settings(eval__episodes=2)]
    line = [support.ROOT / "examples" / "sweep.sh", *short]
    done = subprocess.run(line, cwd=tmp_path, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stdout + done.stderr
    table = (tmp_path / "table.tex").read_text()
    assert "Scores are from 100 test episodes of Straight-v1" in table
    assert all(rf"\method{{{name}}} & 1 & " in table for name in ("DSAC", "Cautious", "Expert"))
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
