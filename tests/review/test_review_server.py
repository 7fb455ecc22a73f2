"""The review server, over HTTP."""

import http.client
import io
import json
import os
import shutil
import socket
import urllib.parse

import av
import pytest
import support

from carla_rl.evaluation.video.frames import HOLD
from carla_rl.review.run_reader import RunReader


def request(base_url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(base_url).netloc, timeout=support.PATIENCE)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read()


def get_json(base_url, path, method="GET"):
    status, body = request(base_url, f"/api/{path}", method)
    assert status == 200, body
    return json.loads(body)


def test_any_episode_of_a_moved_run_becomes_a_video_that_is_served_in_ranges(run_copy, review):
    before = sorted(run_copy.rglob("*"))
    base_url = review(run_copy)
    (run,) = get_json(base_url, "runs")
    (evaluation,) = run["evaluations"]
    for kind in ("episode", "expert"):
        trace = get_json(base_url, f"{kind}/0/{evaluation['name']}/1")
        url = "/" + get_json(base_url, f"film/{kind}/0/{evaluation['name']}/1", "POST")
        data = request(base_url, url)[1]
        with av.open(io.BytesIO(data)) as container:
            assert container.streams.video[0].frames == len(trace["series"]["x"]) - 1 + HOLD
        assert request(base_url, url, Range="bytes=100-199") == (206, data[100:200])
    assert trace["success"] == 1
    assert sorted(run_copy.rglob("*")) == before


def test_it_answers_only_this_machine_and_serves_only_the_runs(run_copy, review, tmp_path):
    (tmp_path / "private.mp4").write_bytes(b"private")
    (run_copy / "videos").mkdir(exist_ok=True)
    (run_copy / "videos" / "own.mp4").write_bytes(b"own")
    (run_copy / "videos" / "link.mp4").symlink_to(tmp_path / "private.mp4")
    base_url = review(run_copy)
    assert base_url.startswith("http://127.0.0.1:")
    assert request(base_url, "/videos/0/videos/own.mp4", Host="localhost:9") == (200, b"own")
    for host in ("example.org", "127.0.0.1.example.org"):
        assert request(base_url, "/api/runs", Host=host)[0] == 400
    outside = urllib.parse.quote(str(tmp_path / "private.mp4"))
    for path in ("videos/link.mp4", "../private.mp4", "%2e%2e%2fprivate.mp4", outside, "config.toml", "%00.mp4"):
        assert request(base_url, f"/videos/0/{path}")[0] == 404, path
    for path in ("/films/..%2fprivate.mp4", "/api/gallery/1/x", "/api/gallery/0/x", "/api/town/0/x"):
        assert request(base_url, path)[0] == 404, path
    assert request(base_url, "/api/film/episode/0/x/0", "POST", Sec_Fetch_Site="cross-site")[0] == 403


def test_a_run_may_be_empty_half_written_or_gone(run_copy, tmp_path):
    (tmp_path / "empty").mkdir()
    empty = RunReader(tmp_path / "empty").overview()
    assert empty["evaluations"] == []
    assert empty["problems"] == []
    reader = RunReader(run_copy)
    (archive,) = run_copy.glob("episodes/*.zip")
    intact = reader.overview()
    archive.with_stem("cut").write_bytes(archive.read_bytes()[:900])
    with (run_copy / "evals.jsonl").open("a") as file:
        file.write('{"step": 5000, "return_mean": NaN}\n{"step": 6000, "ret')
    record = run_copy / "run.json"
    record.write_text(record.read_text().replace('"finished"', '"running"'))
    os.utime(record, (0, 0))
    damaged = reader.overview()
    assert damaged["evaluations"] == intact["evaluations"]
    assert damaged["record"]["status"] == "silent"
    assert damaged["evals"]["return_mean"] == [*intact["evals"]["return_mean"], None]
    assert [problem.split()[0] for problem in damaged["problems"]] == ["episodes/cut.zip"]
    record.write_text("{")
    shutil.rmtree(run_copy / "episodes" / "towns")
    assert len(reader.overview()["problems"]) == 3
    shutil.rmtree(run_copy)
    assert "moved or deleted" in reader.overview()["problems"][0]


def test_runs_that_start_later_are_added_and_a_new_video_changes_its_evaluations_stamp(finished_run, review, tmp_path):
    runs = tmp_path / "runs"
    runs.mkdir()
    base_url = review(runs)
    assert [run["name"] for run in get_json(base_url, "runs")] == ["runs"]
    for names in (["b"], ["b", "a"]):
        shutil.copytree(finished_run, runs / names[-1], ignore=shutil.ignore_patterns("test-*"))
        assert [run["name"] for run in get_json(base_url, "runs")] == names
    (before,) = get_json(base_url, "runs")[0]["evaluations"]
    (runs / "b" / "videos").mkdir(exist_ok=True)
    (runs / "b" / "videos" / f"{before['name']}-episode-001-success.mp4").touch()
    assert get_json(base_url, "runs")[0]["evaluations"][0]["stamp"] != before["stamp"]
    assert get_json(base_url, f"gallery/0/{before['name']}")[1]["video"].endswith("success.mp4")


def test_a_runs_id_does_not_depend_on_the_others(stored_dsac, review):
    first = stored_dsac("bs64/seed0")
    (alone,) = get_json(review(first), "runs")
    base_url = review(stored_dsac("bs128/seed0"), first)
    other, same = get_json(base_url, "runs")
    assert alone["id"] == same["id"] != other["id"]
    assert [run["short_path"] for run in (alone, other, same)] == ["seed0", "bs128/seed0", "bs64/seed0"]
    shutil.rmtree(first.parent.with_name("bs128"))
    for path in ("gallery/{}/step-000000200", "episode/{}/step-000000200/0"):
        assert get_json(base_url, path.format(same["id"])) == get_json(base_url, path.format(1))
        assert request(base_url, "/api/" + path.format(other["id"]))[0] == 404


def test_a_folder_of_evaluate_has_its_latest_result_even_without_episodes(crossing, tmp_path):
    out = shutil.copytree(crossing, tmp_path / "out")
    scores = json.loads((out / "scores.json").read_text())
    next(out.glob("episodes/expert-*.zip")).touch()  # as copying may
    overview = RunReader(out).overview()
    assert overview["record"] == {"status": "evaluated", "task": "Crossing", "name": ""}
    assert overview["result"]["caption"] == "Heedless of traffic"
    shutil.rmtree(out / "episodes")
    assert RunReader(out).overview()["result"]["return_mean"] == scores["return_mean"]


def test_a_comparison_can_follow_the_same_one_of_several_cars(crossing, review):
    base_url = review(crossing)
    expert, heedless = (evaluation["name"] for evaluation in get_json(base_url, "runs")[0]["evaluations"])
    num_changed = 0
    for number in range(8):
        ours = get_json(base_url, f"episode/0/{heedless}/{number}")
        theirs = get_json(base_url, f"episode/0/{expert}/{number}")
        num_changed += ours["car"] != theirs["car"]
        for path in (f"expert/0/{heedless}/{number}", f"episode/0/{expert}/{number}/{ours['car']}"):
            view = get_json(base_url, path)
            assert view["car"] == ours["car"]
            assert [view["series"][axis][0] for axis in "xy"] == pytest.approx(
                [ours["series"][axis][0] for axis in "xy"], abs=0.01
            )
            assert view["success"] == theirs["success"]
            assert view["return"] == pytest.approx(theirs["return"], abs=0.05)
    assert num_changed > 0
    status, message = request(base_url, f"/api/episode/0/{expert}/0/9")
    assert status == 404
    assert b"car 9" in message


def test_former_setting_keys_are_given_their_current_names(stored_dsac):
    former = RunReader(stored_dsac("former")).overview()["settings"]
    current = RunReader(stored_dsac("current", current_form=True)).overview()["settings"]
    assert former["agent.policy_delay"] == 2
    assert former["collect.num_envs"] == 2
    assert {key: former[key] for key in current} == current
    only_former = former.keys() - current.keys()
    assert "agent.ppo.clip_range" in only_former
    assert all(key.startswith("agent.") for key in only_former)


def test_a_long_run_gives_curves_of_bounded_length(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(f'{{"step": {i}, "q": {2 * i}}}\n' for i in range(20_000)))
    curves = RunReader(tmp_path).overview()["training"]
    assert len(curves["q"]) == 400
    assert curves["q"] == pytest.approx([2 * step for step in curves["step"]])


def test_bad_input_is_named(run_copy, tmp_path):
    assert "is not a folder" in support.command("review", tmp_path / "absent", status=2).stderr
    assert "is no run" in support.command("review", run_copy / "policies", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "another --port" in support.command("review", run_copy, "--port", port, status=2).stderr
