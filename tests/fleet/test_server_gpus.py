"""Which GPUs servers are started on."""

import re

import pytest
import stand_ins

from carla_rl import CarlaRLError
from carla_rl.fleet.__main__ import main

UUIDS = ["GPU-aaa", "GPU-bbb", "GPU-ccc"]


@pytest.fixture
def planned(tmp_path, monkeypatch, capsys):
    """On a machine with three GPUs, the GPU in the command of each of three servers."""
    stand_ins.install(tmp_path, "nvidia-smi", stand_ins.NVIDIA_SMI)
    stand_ins.install(tmp_path, "CarlaUE4.sh", stand_ins.LAUNCHER)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CARLA_ROOT", str(tmp_path))

    def plan(visible, *arguments):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        main(["start", "3", "--dry-run", *arguments])
        return re.findall(r"(?:-graphicsadapter|NVIDIA_VISIBLE_DEVICES)=(\S+)", capsys.readouterr().out)

    return plan


@pytest.mark.parametrize(
    ("visible", "flags", "indices"),
    [
        ("2", [], [2, 2, 2]),
        ("2, 1", [], [2, 1, 2]),
        ("GPU-ccc,GPU-a", [], [2, 0, 2]),
        ("1,-1,2", [], [1, 1, 1]),
        ("1,7,2", [], [1, 1, 1]),
        ("2,1", ["--gpus", "0"], [2, 2, 2]),
        ("GPU-bbb,GPU-ccc", ["--gpus", "1,0"], [2, 1, 2]),
    ],
)
def test_servers_stay_on_the_visible_gpus_and_count_them_from_zero(planned, visible, flags, indices):
    assert planned(visible, *flags) == [str(index) for index in indices]
    assert planned(visible, "--docker", *flags) == [UUIDS[index] for index in indices]


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles", "3", "1,1", "GPU-", "GPU-ddd", "MIG-eee"])
@pytest.mark.parametrize("kind", [[], ["--docker"]])
def test_with_no_gpu_visible_only_servers_without_a_renderer_start(planned, visible, kind):
    with pytest.raises(CarlaRLError, match=f"CUDA_VISIBLE_DEVICES='{visible}' .* to render.* --no-render"):
        planned(visible, *kind)
    assert planned(visible, *kind, "--no-render") == []
    assert planned(visible, *kind, "--", "-NullRHI") == []
    assert planned(visible, "--lite") == []


def test_a_gpu_beyond_the_visible_ones_is_refused(planned):
    with pytest.raises(CarlaRLError, match=r"no GPU 2: CUDA_VISIBLE_DEVICES='1,2' leaves 2, .* Choose from 0, 1\."):
        planned("1,2", "--gpus", "1,2")
    with pytest.raises(CarlaRLError, match=r"no GPU 0: .* Leave out --gpus"):
        planned("", "--gpus", "0", "--no-render")


def test_without_nvidia_smi_numbers_are_taken_on_trust(planned, tmp_path):
    (tmp_path / "nvidia-smi").unlink()
    assert planned("5,4") == ["5", "4", "5"]
    assert planned("5,4", "--docker", "--gpus", "1") == ["4", "4", "4"]
    with pytest.raises(CarlaRLError, match="`nvidia-smi` lists none"):
        planned("GPU-aaa")


def test_lite_servers_say_that_they_use_no_gpu(capsys):
    main(["start", "--lite", "--gpus", "0", "--dry-run"])
    assert "--gpus has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [[], ["--lite"]])
def test_an_unknown_home_folder_is_a_message(kind, monkeypatch):
    monkeypatch.setenv("CARLA_ROOT", "~nobody_here/CARLA")
    with pytest.raises(CarlaRLError, match="no user 'nobody_here'"):
        main(["start", "--dry-run", "--no-render", *kind])
