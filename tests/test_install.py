"""The package as users install it, run away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import support

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own."""
    copy = tmp_path_factory.mktemp("source") / "carla-rl"
    for name in ("carla_rl", "envs", "models"):
        shutil.copytree(support.ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(support.ROOT / name, copy)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "All"],
    ):
        run("git", *step, cwd=copy, check=True)
    return copy


def environment(folder, source, without=()):
    """A new environment with `source` installed. It borrows this one's other packages, rather than download them."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "carla_rl" not in entry.name and not entry.name.startswith(without) and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    run(folder / "bin" / "python", "-m", "pip", "install", "--no-deps", source, check=True)
    return folder / "bin"


def trains(binaries, folder, repository):
    short = ["--steps", 1200, *support.settings(eval__episodes=1, eval__final_videos=1)]
    done = run(binaries / "python", "-m", "carla_rl.train", "--task", "Straight", *short, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert list(folder.glob("runs/Straight-*/videos/best-*.mp4"))
    head = run("git", "rev-parse", "HEAD", cwd=repository).stdout.strip()
    record = json.loads(next(folder.glob("runs/*/run.json")).read_text())
    assert record["commit"]["carla_rl"] == {"hash": head, "dirty": False}
    assert (
        str(binaries.parent)
        in run(binaries / "python", "-c", "import carla_rl; print(carla_rl.__file__)", cwd=folder).stdout
    )


def test_the_wheel_trains_without_the_carla_client(repository, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, repository, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as file:
        assert {name.split("/")[0].split("-")[0] for name in file.namelist()} == {"carla_rl"}
    binaries = environment(tmp_path / "env", wheel, without=("carla",))
    assert (
        "No module named 'carla'"
        in run(binaries / "python", "-c", "import sys\ntry: import carla\nexcept ImportError as e: print(e)").stdout
    )
    trains(binaries, tmp_path, repository)
    assert len(next(tmp_path.glob("runs/*/report.html")).read_bytes()) > 1e6

    (tmp_path / "new.xodr").write_text("<OpenDRIVE/>")
    for arguments in (
        ["maps", "show", "new.xodr"],
        ["evaluate", "expert", "--servers", "127.0.0.1:1"],
        ["fleet", "start"],
    ):
        refusal = run(binaries / "carla-rl", *arguments, cwd=tmp_path)
        assert (refusal.returncode, "pip install carla" in refusal.stderr) == (2, True)


def test_a_git_url_trains(repository, tmp_path):
    trains(environment(tmp_path / "env", f"git+file://{repository}"), tmp_path, repository)
