"""examples/custom_loss.py and examples/custom_encoder.py, as their docstrings run them."""

import pytest
import support
from in_process import output_of
from support import TINY, settings

from carla_rl import export, train
from carla_rl.runs.metrics import read_rows

EXAMPLES = support.ROOT / "examples"


def test_the_variant_is_short():
    assert len((EXAMPLES / "custom_loss.py").read_text().splitlines()) < 30


@pytest.mark.slow
def test_they_train_together_and_export(tmp_path):
    code = settings(
        algo=EXAMPLES / "custom_loss.py:Cautious", agent__network__encoder=EXAMPLES / "custom_encoder.py:Encoder"
    )
    changes = settings(agent__caution=1, task__max_steps=20)
    output_of(train, *TINY, "--obs", "bev", "--steps", 500, "--serial", *code, *changes, "--out", tmp_path / "run")
    assert read_rows(tmp_path / "run" / "metrics.jsonl")[-1]["risk_penalty"] > 0
    output_of(export, tmp_path / "run", "--onnx", tmp_path / "policy.onnx", "--trust-code")
