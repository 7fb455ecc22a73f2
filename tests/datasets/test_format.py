"""The data set format: what survives a kill, what is refused, and whether a data set fits a run."""

import hashlib
import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import support
from collecting import STRAIGHT, collect
from in_process import output_of

from carla_rl import CarlaRLError, Dataset
from carla_rl.agents.replay.buffer import Shard
from carla_rl.dataset import __main__ as dataset_command
from carla_rl.env.config.files import load_task
from carla_rl.runs.datasets.chunks import encode_chunk
from carla_rl.runs.datasets.fit import check_fits
from carla_rl.runs.datasets.writer import DatasetWriter
from carla_rl.runs.env_spec import TaskEnvSpec, env_spec_from


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return collect(tmp_path_factory.mktemp("data") / "première", "expert", *STRAIGHT, "--epsilon", 0.6, steps=160)


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


def edit_index(folder, change):
    stored = json.loads((folder / "dataset.json").read_text())
    change(stored)
    (folder / "dataset.json").write_text(json.dumps(stored))


def test_replay_takes_its_rows_and_gives_its_transitions(original):
    shard = Shard(original.space_spec, original.rows + 1, 1)
    for rows in original.chunks():
        shard.extend(rows)
    assert shard.size == 160
    steps = {}
    for episode in original:
        for step in range(len(episode)):
            following = episode.observations[step + 1].tobytes()
            outcome = episode.actions[step].tolist(), episode.rewards[step], episode.terminations[step], following
            steps[episode.observations[step].tobytes()] = outcome
    batch = shard.sample(2000, np.random.default_rng(0))
    assert batch.terminated.any()
    for i, observation in enumerate(batch.observation["observation"]):
        following = batch.next_observation["observation"][i].tobytes()
        assert steps[observation.tobytes()] == (
            batch.action[i].tolist(),
            batch.reward[i],
            batch.terminated[i],
            following,
        )
    assert shard.latest_episode_costs(1000).tolist() == [episode.costs.sum() for episode in original]


def test_only_the_chunks_that_are_reached_are_read(folder):
    last = max(folder.glob("chunks/*"))
    last.write_bytes(bytes(last.stat().st_size))
    episodes = iter(Dataset(folder))
    assert len(next(episodes))
    with pytest.raises(CarlaRLError, match=f"{last.name} is damaged: its checksum"):
        list(episodes)
    with pytest.raises(CarlaRLError, match="is damaged"):
        output_of(dataset_command, "show", folder)


def test_a_kill_at_any_write_leaves_a_data_set_that_is_read_and_finished(original, tmp_path, monkeypatch):
    chunks = [encode_chunk(original.recordings(number)) for number in range(2)]
    header = original.index.model_copy(update={"chunks": (), "complete": False})
    steps_seen = set()
    fsync = os.fsync

    def keep_a_copy(descriptor):
        shutil.copytree(tmp_path / "written", tmp_path / "killed" / str(len(list(tmp_path.glob("killed/*")))))
        fsync(descriptor)

    with monkeypatch.context() as patch, DatasetWriter(tmp_path / "written", header) as writer:
        patch.setattr(os, "fsync", keep_a_copy)
        for chunk in chunks:
            writer.add(chunk)
    for killed in tmp_path.glob("killed/*"):
        assert list(killed.rglob("*.partial"))
        if (killed / "dataset.json").exists():
            steps_seen.add(sum(map(len, Dataset(killed))))
        assert collect(killed, "expert", *STRAIGHT, "--epsilon", 0.6, steps=160).digest == original.digest
        assert not list(killed.rglob("*.partial"))
    assert steps_seen == {0, chunks[0].entry.steps}


def test_a_folder_has_one_writer(original, folder):
    with DatasetWriter(folder, original.index), pytest.raises(CarlaRLError, match="another process is writing"):
        collect(folder, "expert", *STRAIGHT)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "there is no data set"),
        (lambda folder: (folder / "dataset.json").unlink(), "has no dataset.json"),
        (lambda folder: (folder / "dataset.json").write_text("{"), "it is not JSON"),
        (lambda folder: (folder / "dataset.json").write_text('{"images": []}'), "not written by carla_rl"),
        (lambda folder: edit_index(folder, lambda stored: stored.update(format=2)), "Upgrade carla_rl"),
        (lambda folder: edit_index(folder, lambda stored: stored["layout"].pop("low")), "damaged: layout"),
        (lambda folder: edit_index(folder, lambda stored: stored["chunks"][0].pop("rows")), "chunks.0.rows"),
        (lambda folder: edit_index(folder, lambda stored: stored["chunks"][0].update(steps=1)), "its steps are not"),
        (lambda folder: edit_index(folder, lambda stored: stored["layout"].update(agents=2)), "should be float32"),
        (lambda folder: (folder / "chunks/000001.npz").unlink(), "000001.npz is missing"),
        (lambda folder: os.truncate(folder / "chunks/000001.npz", 100), "it has 100 bytes"),
    ],
)
def test_damage_is_named(damage, message, folder):
    damage(folder)
    with pytest.raises(CarlaRLError, match=message):
        list(Dataset(folder))


def test_pickled_arrays_are_refused(folder):
    path = folder / "chunks/000000.npz"
    buffer = io.BytesIO()
    with np.load(path) as arrays:
        np.savez(buffer, **{**arrays, "reward": arrays["reward"].astype(object)})
    path.write_bytes(buffer.getvalue())
    entry = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    edit_index(folder, lambda stored: stored["chunks"][0].update(entry))
    with pytest.raises(CarlaRLError, match="is damaged: Object arrays cannot be loaded"):
        list(Dataset(folder))


def test_its_plugins_are_not_imported(folder, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("raise SystemExit('imported')")
    edit_index(folder, lambda stored: stored["environment"]["task"].update(plugins=[str(plugin)]))
    assert "160 steps" in output_of(dataset_command, "show", folder)
    assert check_fits(Dataset(folder), straight()) == []


def straight(task="Straight", **changes):
    return TaskEnvSpec(load_task(task, {"obs": "vector", **changes}))


@pytest.mark.parametrize(
    ("make_env_spec", "message"),
    [
        (lambda: straight(obs="bev"), "it has task.obs=vector, and the run has task.obs=bev."),
        (lambda: straight(actions="discrete"), "it has task.actions=continuous, and the run has task.actions=discrete"),
        (lambda: straight(raw_steer=True), "task.raw_steer=false, and the run has task.raw_steer=true"),
        (lambda: straight(ticks=4), "task.ticks=2, and the run has task.ticks=4"),
        (lambda: straight(reward={"preset": "completion"}), "task.reward.preset=completion"),
        (
            lambda: straight("Drive", reward={**straight().task.reward.as_dict(), "metres": None}),
            r"it observes an array of shape \(70,\)",
        ),
        (lambda: env_spec_from({"env": {"id": "Pendulum-v1"}}), "recorded in Straight-v1"),
    ],
)
def test_a_misfit_is_refused_with_the_difference(make_env_spec, message, original):
    with pytest.raises(CarlaRLError, match=message):
        check_fits(original, make_env_spec())


def test_other_differences_are_warnings(original, folder):
    assert check_fits(original, straight()) == []
    assert check_fits(original, straight(reward={"preset": "completion"}), uses_rewards=False) == []
    [warning] = check_fits(original, straight(towns="Ring"))
    assert 'the run has task.towns=["Ring"]' in warning
    edit_index(folder, lambda stored: stored.update(complete=False))
    assert "unfinished" in check_fits(Dataset(folder), straight())[0]


def test_the_manuals_example_reads_one(original, tmp_path, monkeypatch):
    code = re.search(r"```py\n(.*?)```", (support.ROOT / "docs" / "datasets.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    collect(tmp_path / "data" / "curve", "expert", "--task", "Curve", steps=50)
    exec(code, {})
