"""The commits that a run records."""

import json
import subprocess

import pytest

from carla_rl.provenance import provenance
from carla_rl.provenance.commits import package_commit


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "paper"
    (folder / "code").mkdir(parents=True)
    (folder / "code" / "mine.py").write_text("a = 1\n")
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "All")
    return folder


def test_the_working_folders_commit_is_dirty_when_a_tracked_file_has_changed(repository, monkeypatch):
    head = git(repository, "rev-parse", "HEAD")
    monkeypatch.chdir(repository / "code")
    (repository / "results.csv").write_text("untracked")
    assert provenance()["commit"]["working_folder"] == {"hash": head, "dirty": False}
    (repository / "code" / "mine.py").write_text("a = 22\n")
    assert provenance()["commit"]["working_folder"] == {"hash": head, "dirty": True}


def test_there_is_none_without_a_repository_a_commit_or_git(repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert provenance()["commit"]["working_folder"] is None
    git(tmp_path, "init")
    assert provenance()["commit"]["working_folder"] is None
    monkeypatch.chdir(repository)
    monkeypatch.setenv("PATH", "")
    assert provenance()["commit"]["working_folder"] is None


def test_a_package_has_its_own_commit_and_not_that_of_a_repository_around_it(repository):
    assert package_commit(repository / "code") == {"hash": git(repository, "rev-parse", "HEAD"), "dirty": False}

    package = repository / "venv" / "site-packages" / "carla_rl"
    (package / "provenance").mkdir(parents=True)
    metadata = package.with_name("carla_rl-0.2.0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: carla-rl\nVersion: 0.2.0\n")
    assert package_commit(package) is None
    (metadata / "direct_url.json").write_text(json.dumps({"url": "file:///clone", "dir_info": {}}))
    assert package_commit(package) is None
    (metadata / "direct_url.json").write_text(json.dumps({"url": "file:///clone", "vcs_info": {"commit_id": "abc"}}))
    assert package_commit(package) == {"hash": "abc", "dirty": False}
    (package / "provenance" / "commit.json").write_text(json.dumps({"hash": "def", "dirty": True}))
    assert package_commit(package) == {"hash": "def", "dirty": True}
