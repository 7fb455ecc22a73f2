"""Choosing GPUs and explaining those that do not work, with stand-ins for the driver and for a CUDA build of torch."""

import os
import platform
import shlex
import sys

import pytest
import stand_ins
import support
import torch

from carla_rl import CarlaRLError, doctor
from carla_rl.training.runtime import devices, gpu_probe, torch_builds
from carla_rl.training.runtime.devices import choose_devices

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be..."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver."
FULL = "CUDA error: out of memory"
INSTALL_CU126 = (
    f"{shlex.quote(sys.executable)} -m pip install --force-reinstall torch==2.13.0+cu126 "
    "--index-url https://download.pytorch.org/whl/cu126"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up the driver, and a torch that only child processes see. Returns the log of the kernels."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(devices, "DRIVER_DEVICE", tmp_path / "nvidiactl")
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, "")  # so that it is restored
        monkeypatch.delenv(name)

    def set_up(*gpus, smi=stand_ins.NVIDIA_SMI, cuda="13.0", init_error=""):
        if smi:
            stand_ins.install(tmp_path, "nvidia-smi", smi)
        source = stand_ins.TORCH.format(version="2.13.0", cuda=cuda, gpus=gpus, init_error=init_error)
        (tmp_path / "torch.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return tmp_path / "kernels"

    return set_up


@pytest.fixture
def diagnose(monkeypatch, capsys):
    """The exit status and the report of `doctor` on the GPUs."""
    monkeypatch.setattr(doctor, "CHECKS", {"GPUs": doctor.CHECKS["GPUs"]})
    return lambda: (doctor.main([]), capsys.readouterr().out)


def test_the_least_loaded_gpus_are_chosen_and_no_others_are_touched(machine, monkeypatch):
    kernels = machine("ok", "ok", "ok")
    assert choose_devices("auto", (), 2, pytest.fail) == ("cuda:1", "cuda:2")
    tried, pids, orders = zip(*map(str.split, kernels.read_text().splitlines()), strict=True)
    assert set(tried) == {"cuda:1", "cuda:2"}
    assert str(os.getpid()) not in pids
    assert set(orders) == {os.environ["CUDA_DEVICE_ORDER"]} == {"PCI_BUS_ID"}
    assert choose_devices("auto", (0, 2), 1, pytest.fail) == ("cuda:2",)
    with pytest.raises(CarlaRLError, match="4 learners need a GPU each"):
        choose_devices("auto", (), 4, pytest.fail)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,GPU-bbb")
    assert choose_devices("cuda", (), 1, pytest.fail) == ("cuda:2",)
    with pytest.raises(CarlaRLError, match="no GPU 3: CUDA_VISIBLE_DEVICES='2,0,GPU-bbb' leaves 3"):
        choose_devices("cuda:3", (), 1, pytest.fail)


def test_a_gpu_that_torch_lists_but_has_no_kernels_for_is_found_out(machine, diagnose):
    machine(NO_KERNEL, smi=stand_ins.nvidia_smi(capabilities=["7.0"], name="Tesla V100"))
    problem = (
        "torch cannot run on GPU 0 (Tesla V100): CUDA error: no kernel image is available for execution on the device. "
        f"For driver 580 and compute capability 7.0, run: {INSTALL_CU126}"
    )
    warnings = []
    assert choose_devices("auto", (), 1, warnings.append) == ("cpu",)
    assert warnings == [f"WARNING: training on the CPU, because {problem}"]
    with pytest.raises(CarlaRLError) as refusal:
        choose_devices("cuda", (), 1, pytest.fail)
    assert str(refusal.value) == f"a GPU was asked for, but {problem}"
    status, report = diagnose()
    assert status == 1
    assert problem in report


def test_an_old_driver_gets_the_build_that_suits_it(machine, diagnose):
    machine(smi=stand_ins.nvidia_smi(driver="535.183.01"), init_error=OLD_DRIVER)
    warnings = []
    assert choose_devices("auto", (), 2, warnings.append) == ("cpu", "cpu")
    status, report = diagnose()
    assert status == 1
    assert "WARNING: training on the CPU" in warnings[0]
    for message in (warnings[0], report):
        assert "cannot use this machine's 3 GPU(s): The NVIDIA driver on your system is too old" in message
        assert INSTALL_CU126 in message


def test_a_usable_gpu_is_preferred_to_an_idle_one_that_is_not(machine, diagnose):
    machine("ok", NO_KERNEL, "crash", smi=stand_ins.nvidia_smi(capabilities=["8.6", "6.1", "8.6"]))
    warnings = []
    assert choose_devices("auto", (), 1, warnings.append) == ("cuda:0",)
    assert "training on GPU 0, because torch cannot run on GPU 1" in warnings[0]
    assert "GPU 2 (NVIDIA A100): torch ended with signal 9." in warnings[0]
    assert warnings[0].endswith(INSTALL_CU126)
    with pytest.raises(CarlaRLError, match="2 learners need a GPU each, and have 1, because torch cannot run on GPU 1"):
        choose_devices("auto", (), 2, pytest.fail)
    status, report = diagnose()
    assert status == 0
    assert [line.split()[0] for line in report.splitlines()] == ["ok", "note", "Ready"]


def test_no_build_is_advised_that_would_lose_the_working_gpu(machine):
    machine(NO_KERNEL, "ok", smi=stand_ins.nvidia_smi(capabilities=["6.1", "12.0"]))
    with pytest.raises(CarlaRLError, match=r"No one build of torch runs on all GPUs .* 6\.1, 12\.0\."):
        choose_devices("cuda:0", (), 1, pytest.fail)


def test_a_full_gpu_is_not_blamed_on_the_build(machine):
    machine("ok", FULL, "CUDNN_STATUS_NOT_INITIALIZED")
    with pytest.raises(CarlaRLError, match=r"out of memory\. Wait for .* --gpus\.$"):
        choose_devices("cuda:1", (), 1, pytest.fail)
    with pytest.raises(CarlaRLError, match="This is the right build for driver 580"):
        choose_devices("cuda:2", (), 1, pytest.fail)


def test_a_gpu_that_hangs_is_given_up(machine, monkeypatch):
    machine("hang")
    monkeypatch.setattr(gpu_probe, "TIMEOUT_SECONDS", 0.3)
    assert gpu_probe.try_gpus([0])[0].error == "CUDA did not answer within 0.3 s"


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_gpus_are_no_reason_to_install_anything(machine, diagnose, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    warnings = []
    assert choose_devices("auto", (), 1, warnings.append) == ("cpu",)
    status, report = diagnose()
    assert status == 0
    for message in (warnings[0], report):
        assert f"CUDA_VISIBLE_DEVICES='{visible}' hides this machine's 3 GPU(s)" in message
        assert "pip" not in message


def test_a_broken_driver_is_not_taken_for_a_machine_without_gpus(machine):
    machine(smi=stand_ins.BROKEN_NVIDIA_SMI, init_error="CUDA unknown error")
    warnings = []
    assert choose_devices("auto", (), 1, warnings.append) == ("cpu",)
    assert "`nvidia-smi` fails: Failed to initialize NVML: Driver/library version mismatch." in warnings[0]


def test_gpus_that_nvidia_smi_does_not_list_are_used(machine, monkeypatch):
    kernels = machine("ok", smi=None)
    assert choose_devices("auto", (), 1, pytest.fail) == ("cpu",)
    assert not kernels.exists()
    devices.DRIVER_DEVICE.touch()
    assert choose_devices("auto", (), 1, pytest.fail) == ("cuda:0",)
    machine("ok")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-eee")
    assert choose_devices("auto", (), 1, pytest.fail) == ("cuda:0",)


def test_the_probe_runs_a_convolution_and_a_matrix_product_both_ways():
    with torch.autograd.profiler.profile() as profile:
        gpu_probe.run_kernels("cpu")
    assert {"aten::convolution", "aten::convolution_backward", "aten::mm"} <= {
        op.name for op in profile.function_events
    }


@pytest.mark.slow
def test_train_refuses_before_it_makes_a_run_with_the_real_torch(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a torch that finds no GPU")
    stand_ins.install(tmp_path, "nvidia-smi", stand_ins.nvidia_smi(capabilities=["6.1"]))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    refusal = support.command("train", "--task", "Straight", "--device", "cuda", "--out", tmp_path / "run", status=2)
    assert INSTALL_CU126 in refusal.stderr
    assert not (tmp_path / "run").exists()
    assert INSTALL_CU126 in support.command("doctor", status=1).stdout


@pytest.mark.parametrize(
    ("driver", "capabilities", "advice"),
    [
        ("580.65.06", ["7.5"], "torch==2.13.0+cu130 --index-url https://download.pytorch.org/whl/cu130"),
        ("590.44", ["12.1"], "torch==2.13.0+cu130"),
        ("580.65.06", ["8.9", "6.1"], "torch==2.13.0+cu126"),
        ("580.65.06", ["6.1", "12.0", "12.0"], "torch==2.13.0+cu130"),
        ("575.57.08", ["9.0"], "torch==2.13.0+cu126"),
        ("570.133.07", ["12.0"], "torch==2.13.0+cu129"),
        ("515.65.01", ["8.0"], "torch==2.7.1+cu118"),
        ("470.256.02", ["7.0"], "For driver 470, run: "),
        ("440.33", ["7.0"], "Update the NVIDIA driver"),
        ("515.65.01", ["3.5"], "no build of torch for driver 515 and compute capability 3.5"),
    ],
)
def test_the_advice_fits_the_driver_and_the_gpus(machine, driver, capabilities, advice):
    machine(smi=stand_ins.nvidia_smi(driver, capabilities))
    assert advice in torch_builds.remedy("2.13.0+cpu")


def test_the_builds_agree_with_the_table_in_torch_itself():
    if not torch.__version__.startswith(torch_builds.ON_PYPI.version) or platform.machine() != "x86_64":
        pytest.skip("needs the pinned torch, on x86-64")
    for build in torch_builds.BUILDS:
        if build.version == torch_builds.ON_PYPI.version:
            compiled = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{build.variant[2:-1]}.{build.variant[-1]}"]["x86_64"]
            assert build.min_capability == min(compiled) / 10
            assert int(build.max_capability) == max(compiled) // 10


def test_the_manual_lists_every_build():
    manual = (support.ROOT / "docs" / "gpus.md").read_text()
    for build in torch_builds.BUILDS:
        assert f"| `{build.release}` | {build.min_driver} | {build.min_capability} to " in manual
