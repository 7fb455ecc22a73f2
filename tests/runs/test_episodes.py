"""Stored episodes give back what was driven."""

import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import carla_rl
from carla_rl.env.config.files import load_task
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.evaluation import metrics
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.video.frames import frames
from carla_rl.review import views
from carla_rl.runs import tables
from carla_rl.runs.episode_archive import EpisodeArchive, store
from carla_rl.runs.seeds import SeedSet


@given(arrays(float, st.tuples(st.integers(0, 20), st.integers(1, 4)), elements=st.floats(-1e7, 1e7) | st.just(np.inf)))
def test_tables_keep_numbers_to_their_resolution(values):
    back = np.zeros_like(values)
    tables.fill({"a": back}, tables.unpack(tables.pack({"t": tables.columns({"a": values})}))["t"])
    assert np.allclose(back, values, rtol=0, atol=0.51e-4)


def test_a_stored_episode_is_small_and_gives_the_same_video_and_figures(tmp_path):
    task = load_task("Town", {"max_steps": 120, "traffic": {"density": "dense"}})
    seed = SeedSet.VALIDATION.first(0)
    driven = EvalEnvs(task, None, 4).drive(TrafficBlindExpert, seed)
    about = {"task": task.as_dict(), "first_seed": str(seed)}
    store(tmp_path / "a.zip", about, list(map(metrics.row, driven)), driven)
    archive = EpisodeArchive(tmp_path / "a.zip")
    stored = archive.episodes(range(4))
    assert (tmp_path / "a.zip").stat().st_size < 300 * sum(len(each.rewards) for each in driven)
    for ours, theirs in zip(stored, driven, strict=True):
        assert metrics.row(ours) == pytest.approx(metrics.row(theirs), abs=0.01)
        assert np.array_equal(ours.states.scene.lights, theirs.states.scene.lights)
        assert np.array_equal(ours.others["slot"], theirs.others["slot"])
    assert len(stored[0].others) > 100
    for ours, theirs in zip(frames(stored[0], "a"), frames(driven[0], "a"), strict=True):
        assert (np.abs(ours.astype(np.int16) - theirs) > 40).mean() < 1e-3

    (expert,) = views.expert_episodes(archive, [2])
    assert np.allclose(expert.others["x"][:5], stored[2].others["x"][:5], atol=1e-3)  # among the same traffic
    assert expert.ending == "time_limit"


def test_every_view_of_a_shared_episode_has_its_result_and_a_video():
    episodes = EvalEnvs(load_task("Crossing"), None, 8).drive(TrafficBlindExpert, 0)
    views_of_failures = []
    for episode in episodes:
        cars = [view.car for view in (episode, *episode.other_views)]
        assert len(set(cars)) == len(cars) > 1
        for view in episode.other_views:
            assert view.success == episode.success
            assert view.rewards.sum() == pytest.approx(episode.rewards.sum())
        if not episode.success:
            views_of_failures += episode.other_views
    assert {view.ending for view in views_of_failures} == {"collision", "halted"}
    halted = next(view for view in views_of_failures if view.ending == "halted")
    assert sum(1 for _ in frames(halted, "a")) > len(halted.rewards)


def test_training_stores_every_validation_episode_with_the_critics_opinion(finished_run):
    (archive,) = map(EpisodeArchive, finished_run.glob("episodes/step-*.zip"))
    episodes = archive.episodes(archive.worst_first())
    assert np.mean([each.rewards.sum() for each in episodes]) == pytest.approx(
        archive.about["scores"]["return_mean"], abs=0.01
    )
    assert archive.about["step"] == carla_rl.load_policy(finished_run).steps
    for episode in episodes:
        assert np.ptp(episode.critic["q"]) > 0
        assert episode.critic["sigma"].min() > 0
        assert len(episode.critic["q"]) == len(episode.rewards)


def test_evaluate_keeps_each_result_beside_the_others(run_copy):
    for change in ("task.target_speed=15", "task.target_speed=9", "task.target_speed=9"):
        support.scores(run_copy, "--episodes", 3, "--set", change)
    archives = [EpisodeArchive(path) for path in run_copy.glob("episodes/test-*.zip")]
    assert sorted((each.task.target_speed, len(each.rows)) for each in archives) == [(9, 3), (15, 3)]
