"""What report.html embeds, and how a stop sign is reported."""

import json
import re
import shutil

import numpy as np
import pytest

from carla_rl.env.config.files import load_task
from carla_rl.env.expert import Expert
from carla_rl.evaluation import metrics
from carla_rl.evaluation.envs import EvalEnvs
from carla_rl.evaluation.video import frames
from carla_rl.rendering import scene
from carla_rl.rendering.town import Camera
from carla_rl.review import report, views
from carla_rl.runs.episode_archive import EpisodeArchive, store
from carla_rl.runs.folder import RunPaths
from carla_rl.sim.scene import Light

FAILURES = range(20)  # of the 24 episodes of each evaluation


def embedded(run):
    report.write_report(RunPaths(run))
    html = (run / "report.html").read_text()
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', html)[1])


@pytest.fixture
def three_evaluations(tmp_path):
    task = load_task("Straight", {"max_steps": 20, "obs": "vector"})
    episodes = EvalEnvs(task, None, 24).drive(Expert, 0)
    rows = [{**metrics.row(each), "success": int(each.number not in FAILURES)} for each in episodes]
    about = {"task": task.as_stored(), "first_seed": "0", "caption": "a", "scores": metrics.summarise(episodes)}
    for step in range(3):
        store(tmp_path / "episodes" / f"step-{step}.zip", {**about, "step": step}, rows, episodes)
        (tmp_path / f"step-{step}-episode-023-success.mp4").touch()
    return tmp_path


def test_a_report_holds_every_failure_that_fits_before_any_success(three_evaluations, monkeypatch):
    def traces():
        responses = embedded(three_evaluations).items()
        return {path: trace for path, trace in responses if path.startswith(("episode/", "expert/"))}

    failures = {f"episode/0/step-{step}/{number}" for step in range(3) for number in FAILURES}
    everything = traces()
    assert failures | {"episode/0/step-0/23"} <= everything.keys()

    sizes = {path: len(views.as_json(trace)) for path, trace in everything.items()}
    budget = sum(sizes[path] for path in failures) * 2 // 3
    monkeypatch.setattr(report, "MAX_TRACE_BYTES", budget)
    kept = traces()
    episodes = {path for path in kept if path.startswith("episode/")}
    assert episodes < failures
    assert {path.split("/")[2] for path in episodes} == {"step-0", "step-1", "step-2"}
    assert budget - max(sizes.values()) < sum(sizes[path] for path in kept) <= budget


def test_a_report_can_compare_the_same_one_of_several_cars(crossing, tmp_path):
    responses = embedded(shutil.copytree(crossing, tmp_path / "out"))
    expert, heedless = (f"episode/0/{evaluation['name']}" for evaluation in responses["runs"][0]["evaluations"])
    cars = {number: responses[f"{heedless}/{number}"]["car"] for number in range(8)}
    differing = [number for number, car in cars.items() if responses[f"{expert}/{number}"]["car"] != car]
    assert differing
    for number in differing:
        assert responses[f"{expert}/{number}/{cars[number]}"]["car"] == cars[number]


def test_a_stop_sign_is_named_and_drawn_in_videos_while_the_scores_keep_their_ending(ran_stop_sign, monkeypatch):
    assert json.loads((ran_stop_sign / "scores.json").read_text())["endings"] == {"red_light": 1}
    (video,) = ran_stop_sign.glob("*.mp4")
    assert video.name.endswith("-episode-000-failure-stop_sign.mp4")

    (episode,) = EpisodeArchive(next(ran_stop_sign.glob("episodes/*.zip"))).episodes([0])
    texts = []
    monkeypatch.setattr(frames, "draw_text", lambda image, x, y, text, *_, **__: texts.append(text) or x)
    list(frames.frames(episode, "a"))
    assert "Failure: ran a stop sign" in texts

    (line,) = episode.town.stop_lines
    camera = Camera.fit(episode.town, 4000, margin=100)
    image = np.zeros((camera.height, camera.width, 3), np.uint8)
    scene.draw_signals(image, camera, episode.town, np.array([Light.RED]), level=0)
    for right, colour in ((0, scene.GOAL), (line["width"] / 2, scene.LIGHTS[Light.RED])):
        x, y = camera.pixels(np.array([line["x"], line["y"] + right])).astype(int)
        assert tuple(image[y, x]) == colour
