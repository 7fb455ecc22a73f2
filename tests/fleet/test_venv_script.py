"""What launch/_venv.sh asks pip to install. Its Python is a stand-in that installs nothing."""

import os
import shutil
import subprocess

import pytest
import stand_ins
import support

# It answers for pip, and passes the rest to the real Python, which sees only the packages in `site`.
FAKE_INTERPRETER = """#!/bin/bash
here=$(dirname "$0")
case "$*" in
"-m pip --version") [ ! -e "$here/no-pip" ];;
-m*) echo "${*:2}" >> "$here/calls"; [ ! -e "$here/offline" ];;
*) cd "$here/site" && exec PYTHON -E -S "$@";;
esac
"""
BUILDS = "carla_rl/training/runtime/torch_builds.py"


class Checkout:
    def __init__(self, root):
        self.root = root
        for name in ("launch/_venv.sh", "pyproject.toml", BUILDS):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(support.ROOT / name, root / name)
        self.bin = stand_ins.install(root / ".venv" / "bin", "python", FAKE_INTERPRETER)
        (self.bin / "site").mkdir()
        self.set_driver("#!/bin/bash\nexit 127\n")

    def set_driver(self, script):
        stand_ins.install(self.bin, "nvidia-smi", script)

    def add_torch(self, version):
        metadata = self.bin / "site" / f"torch-{version}.dist-info" / "METADATA"
        metadata.parent.mkdir()
        metadata.write_text(f"Name: torch\nVersion: {version}\n")

    def ensure(self, status=0):
        """The modules that the script ran, with their arguments."""
        (self.bin / "calls").write_text("")
        done = subprocess.run(
            ["bash", "-c", "set -euo pipefail; source launch/_venv.sh; ensure_venv dev"],
            cwd=self.root,
            env={"PATH": f"{self.bin}:{os.defpath}", "PYTHON": str(self.bin / "python")},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == (status, ""), done.stderr
        self.messages = done.stderr
        return (self.bin / "calls").read_text().replace(str(self.root), "ROOT").splitlines()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "a checkout")


def with_project(requirement):
    return f"pip install --quiet {requirement} --editable ROOT[dev]"


@pytest.mark.parametrize(
    "smi", [None, stand_ins.BROKEN_NVIDIA_SMI, stand_ins.NVIDIA_SMI], ids=["none", "broken", "new"]
)
def test_the_pinned_torch_comes_from_the_default_index_once(checkout, smi):
    if smi:
        checkout.set_driver(smi)
    assert checkout.ensure() == [with_project("torch==2.13.0")]
    assert checkout.ensure() == []


def test_an_older_gpu_gets_its_build_first_and_keeps_it(checkout):
    checkout.set_driver(stand_ins.nvidia_smi(capabilities=["7.0"]))
    assert checkout.ensure() == [
        "pip install --quiet torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126",
        with_project("torch==2.13.0+cu126"),
    ]
    assert "Choosing torch 2.13.0+cu126 for driver 580 and compute capability 7.0" in checkout.messages


def test_the_users_torch_survives_a_change_of_pyproject(checkout):
    checkout.ensure()
    checkout.add_torch("2.6.0+cu118")
    with (checkout.root / "pyproject.toml").open("a") as file:
        file.write("# changed\n")
    assert checkout.ensure() == [with_project("torch==2.6.0+cu118")]


def test_an_environment_with_torch_and_no_pip_is_not_made_anew(checkout):
    (checkout.bin / "no-pip").touch()
    assert checkout.ensure() == ["venv ROOT/.venv", with_project("torch==2.13.0")]
    (checkout.root / ".venv" / ".installed-dev").unlink()
    checkout.add_torch("2.9.1")
    assert checkout.ensure() == ["ensurepip", with_project("torch==2.9.1")]


def test_a_failed_install_names_the_way_out_and_is_tried_again(checkout):
    (checkout.bin / "offline").touch()
    checkout.set_driver(stand_ins.nvidia_smi(driver="535.183.01"))
    assert len(checkout.ensure(status=2)) == 1
    assert "Install a torch into" in checkout.messages
    checkout.add_torch("2.1.0")
    assert checkout.ensure(status=2) == [with_project("torch==2.1.0")]
    assert "If that is torch 2.1.0, install a newer one" in checkout.messages


def test_the_conda_file_does_not_name_torch():
    """Conda passes its pip list to `pip install -U`, which would replace a torch that is named there."""
    lines = (support.ROOT / "environment.yml").read_text().splitlines()
    assert not [line for line in lines if "torch" in line.partition("#")[0]]
