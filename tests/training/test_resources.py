"""What the machine offers: GPUs, and the doctor's report."""

import os

import pytest
import stand_ins
import support

from carla_rl import CarlaRLError
from carla_rl.training.runtime import resources


def test_the_least_loaded_gpu_is_chosen_and_unusable_ones_are_announced(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PATH", f"{stand_ins.install(tmp_path, 'nvidia-smi', stand_ins.NVIDIA_SMI)}:{os.environ['PATH']}"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    warnings = []
    assert "cannot use this machine's 3 GPU(s). Install" in support.command("doctor", status=1).stdout
    monkeypatch.setattr(resources, "usable_gpus", lambda: 0)
    assert resources.choose_devices("auto", (), 2, warnings.append) == ("cpu", "cpu")
    assert "WARNING: training on the CPU" in warnings[0]

    monkeypatch.setattr(resources, "usable_gpus", lambda: 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert resources.choose_devices("auto", (), 2, pytest.fail) == ("cuda:1", "cuda:2")
    assert resources.choose_devices("auto", (0, 2), 1, pytest.fail) == ("cuda:2",)
    with pytest.raises(CarlaRLError, match="4 learners need a GPU each"):
        resources.choose_devices("auto", (), 4, pytest.fail)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,GPU-bbb")
    assert resources.choose_devices("cuda", (), 1, pytest.fail) == ("cuda:2",)


def test_doctor_reports_on_every_part(lite):
    server = lite()
    output = support.command("doctor", "--servers", server.address).stdout
    for part in (
        "Python:",
        "torch:",
        "shared memory:",
        "CARLA client:",
        f"{server.address} answers as",
        "ports:",
        "H.264",
    ):
        assert part in output
