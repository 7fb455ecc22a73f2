"""The review page and report.html, in Chromium."""

import csv
import json
import re
import shutil
import xml.etree.ElementTree as ET
import zipfile

import av
import numpy as np
import psutil
import pytest
import support
from PIL import Image
from playwright.sync_api import expect
from support import TINY, settings

from carla_rl.review import report
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.metrics import read_rows

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)><!--<script>"
COLLISION_COLOUR = (0xF4, 0x3F, 0x3F)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    """Two runs that differ only in their seed. Their names and their task's hold markup."""
    folder = tmp_path_factory.mktemp("seeds")
    changes = settings(eval__every=1500, eval__episodes=12, eval__final_videos=1, task__name=f'"{MARKUP}</script>"')
    for seed in (0, 1):
        out = folder / f"{MARKUP}{seed}"
        support.command("train", *TINY, "--serial", "--steps", 4500, "--seed", seed, *changes, "--out", out)
    return sorted(folder.iterdir())


def video_times(page):
    return page.eval_on_selector_all("video", "all => all.map((video) => (video.seeking ? -1 : video.currentTime))")


def wait_for_frames(page, *frames):
    """Waits until each video shows its frame."""
    times = [(frame + 0.5) / 10 for frame in frames]
    support.wait_for(lambda: video_times(page) == pytest.approx(times, abs=0.03))


def check_playback(page, last):
    expect(page.locator("video")).to_be_visible()
    page.keyboard.press("End")
    wait_for_frames(page, last)
    page.keyboard.press("ArrowLeft")
    wait_for_frames(page, last - 1)
    page.keyboard.press("Home")
    wait_for_frames(page, 0)
    first = page.locator("video").screenshot()
    page.keyboard.press("[")
    page.keyboard.press(" ")
    support.wait_for(lambda: video_times(page)[0] > 0.3)
    expect(page.locator(".rate")).to_have_text("0.5×")
    chart = page.locator(".trace").first
    axis_left = 40
    axis_width = chart.bounding_box()["width"] - 52
    chart.click(position={"x": axis_left + axis_width * 5 / last, "y": 30})
    wait_for_frames(page, 5)
    assert page.locator("video").screenshot() != first


def test_from_a_curve_to_an_episode_that_check_playback(page, seeds, review):
    page.goto(review(seeds[0]))
    expect(page.locator("#heading")).to_contain_text(MARKUP)
    page.locator(".plot").nth(1).locator(".point").first.click(force=True)
    archive = EpisodeArchive(min(seeds[0].glob("episodes/*.zip")))
    order = archive.worst_first()
    expect(page.locator(".gallery a")).to_have_count(12)
    assert [int(re.search(r"#(\d+)", text)[1]) for text in page.locator(".gallery a").all_inner_texts()] == order
    page.locator(".gallery a").nth(1).click()
    (episode,) = archive.episodes(order[1:2])
    check_playback(page, len(episode.rewards) - 1)
    readouts = page.locator(".readouts").all_inner_texts()
    speed = float(re.search(r"speed (\S+)", readouts[0])[1])
    assert speed == pytest.approx(episode.states.frenet["speed"][5], abs=0.011)
    q, sigma = readouts[-1].split("±")
    assert float(q) == pytest.approx(episode.critic["q"][5], abs=0.011)
    assert float(sigma) == pytest.approx(episode.critic["sigma"][5], abs=0.011)
    expect(page.get_by_label("Play or pause")).to_have_text("Play")
    page.keyboard.press("F")
    wait_for_frames(page, len(episode.rewards) - 1)
    page.keyboard.press("n")
    expect(page.get_by_text(f"episode {order[2]}")).to_be_visible()
    page.keyboard.press("P")
    expect(page.get_by_text(f"episode {order[1]}")).to_be_visible()


def test_two_policies_play_in_sync(page, seeds, review):
    page.goto(review(seeds[0].parent) + "#player")
    dropdown = page.get_by_label("Compare with")
    expect(dropdown.locator("option")).to_have_count(2 + 2 + 3)
    for index, title in ((1, "Scripted expert"), (6, seeds[1].name)):
        dropdown.select_option(index=index)
        expect(page.locator(".videos h2").nth(1)).to_contain_text(title)
        expect(page.locator("video:visible")).to_have_count(2)
        for key in ("End", "Home", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        wait_for_frames(page, 2, 2)


def test_seeds_are_grouped_with_intervals_and_exported(page, seeds, review, tmp_path):
    page.goto(review(*seeds))
    for file_type in ("CSV", "SVG", "PNG"):
        with page.expect_download() as download:
            page.locator(".charts .card").nth(1).get_by_text(file_type).click()
        download.value.save_as(tmp_path / file_type)
    with (tmp_path / "CSV").open() as file:
        last = [row for row in csv.DictReader(file) if row["low"]][-1]
    curves = [[(row["step"], row["return_mean"]) for row in read_rows(run / "evals.jsonl")] for run in seeds]
    step = min(curve[-1][0] for curve in curves)  # the runs end a few steps apart
    returns = [np.interp(step, *np.transpose(curve)) for curve in curves]
    assert last["curve"] == f"{MARKUP}</script>, dsac (2 seeds)"
    assert float(last["value"]) == pytest.approx(np.mean(returns), abs=0.001)
    assert float(last["high"]) - float(last["value"]) == pytest.approx(12.706 * np.ptp(returns) / 2, abs=0.01)
    assert MARKUP in "".join(ET.parse(tmp_path / "SVG").getroot().itertext())
    assert Image.open(tmp_path / "PNG").size == (1920, 1260)


def test_runs_with_former_and_current_configs_are_grouped_and_named_by_real_differences(page, stored_dsac, review):
    runs = [
        stored_dsac("former"),
        stored_dsac("current", current_form=True, seed=1),
        stored_dsac("delayed-0", current_form=True, seed=0, policy_delay=3),
        stored_dsac("delayed-1", current_form=True, seed=1, policy_delay=3),
    ]
    legend = page.locator("span.bar > span:has(.dot)")
    page.goto(review(*runs[:2]))
    expect(legend).to_have_text(["follow, dsac (2 seeds)"])
    page.goto(review(*runs))
    expect(legend).to_have_text([f"follow, dsac, agent.policy_delay={delay} (2 seeds)" for delay in (2, 3)])


def test_the_report_works_from_disk_after_a_move(page, seeds, tmp_path):
    moved = shutil.copytree(seeds[0], tmp_path / "déplacé #1")
    page.goto((moved / "report.html").as_uri())
    expect(page.locator(".tiles")).to_contain_text(f"{MARKUP}</script>")
    page.get_by_role("link", name="Failure map").click()
    expect(page.locator(".map canvas")).to_have_attribute("data-drawn", "12")
    page.get_by_role("link", name="Player").click()
    best_step = json.loads((moved / "run.json").read_text())["best"]["step"]
    archive = EpisodeArchive(moved / "episodes" / f"step-{best_step:09d}.zip")
    worst = archive.rows[archive.worst_first()[0]]
    check_playback(page, round(worst["seconds"] * 10))
    with page.context.expect_page() as opened:
        page.get_by_text("Open video in a new tab").click()
    opened.value.wait_for_url(re.compile(r"videos/best-.*mp4"))
    opened.value.close()
    page.get_by_label("Compare with").select_option("expert")
    expect(page.locator(".videos h2").nth(1)).to_contain_text("Scripted expert")


def test_a_report_without_its_videos_says_so_and_marks_what_cannot_play(page, seeds, tmp_path, monkeypatch):
    run = shutil.copytree(seeds[0], tmp_path / "run")
    alone = shutil.copy(run / "report.html", tmp_path / "alone.html")
    page.goto(alone.as_uri() + "#player")
    expect(page.locator(".screen .tooltip")).to_contain_text(re.compile(r"videos/best-\S+ is missing"))
    expect(page.locator(".screen canvas")).to_be_visible()

    monkeypatch.setattr(report, "MAX_TRACE_BYTES", 0)
    report.write_report(RunPaths(run))
    page.goto((run / "report.html").as_uri() + "#episodes")
    expect(page.locator(".gallery .warn")).to_have_text(["not in this report"] * 11)
    page.locator(".gallery a:not(.unplayable)").click()
    support.wait_for(lambda: page.locator("video").evaluate("video => video.duration > 0"))
    shutil.rmtree(run / "videos")
    page.goto("about:blank")
    page.goto((run / "report.html").as_uri() + "#episodes")
    expect(page.locator(".gallery .unplayable")).to_have_count(12)


def test_a_run_on_lite_servers_plays_with_its_camera_images(page, lite, review, tmp_path):
    servers = ",".join(lite().address for _ in range(2))
    changes = settings(task__max_steps=25, task__chase="true", collect__warmup=50, collect__num_envs=1)
    changes += settings(eval__bias_episodes=0)
    arguments = "--obs", "camera", "--servers", servers, "--steps", 150, "--out", tmp_path / "run"
    support.command("train", *TINY, *changes, *arguments)
    archive = EpisodeArchive(max((tmp_path / "run").glob("episodes/*.zip")))
    (episode,) = archive.episodes([0])
    assert set(episode.images) == {"front", "chase"}

    page.goto(review(tmp_path / "run"))
    expect(page.locator(".tables .card").first).to_contain_text("lite")
    page.locator(".tables a").first.click()
    page.locator(".gallery a", has_text="#0").click()
    check_playback(page, len(episode.rewards) - 1)
    with page.expect_download() as download:
        page.get_by_text("Save video").click()
    with av.open(download.value.path()) as container:
        frame = next(container.decode(video=0)).to_ndarray(format="rgb24")
    chase = episode.at(0).scene.images["chase"][0]
    below_speedometer = np.s_[130 : len(chase), : chase.shape[1]]
    assert np.abs(frame[below_speedometer].astype(int) - chase[below_speedometer]).mean() < 4
    page.get_by_label("Compare with").select_option("expert")
    expect(page.locator("video:visible")).to_have_count(2)


def test_a_stop_sign_is_called_and_drawn_as_one(page, ran_stop_sign, review):
    page.goto(review(ran_stop_sign) + "#episodes")
    expect(page.locator(".gallery a")).to_contain_text("stop sign")
    expect(page.get_by_role("button", name="stop sign 1")).to_be_visible()
    count_sign_pixels = """canvas => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return new Uint32Array(data.buffer).filter((pixel) => pixel === 0xff5252f8).length;
    }"""
    support.wait_for(lambda: page.locator(".gallery canvas").evaluate(count_sign_pixels) > 20)
    page.locator(".gallery a").click()
    expect(page.locator(".videos .bar")).to_contain_text("stop sign")
    expect(page.locator("main")).not_to_contain_text("red light")


def test_a_folder_of_evaluate_shows_its_result_and_compares_the_same_car(page, crossing, review):
    scores = json.loads((crossing / "scores.json").read_text())
    address = review(crossing)
    page.goto(address)
    expect(page.locator("#heading")).to_contain_text("evaluated")
    shown = [
        "Crossing-v1 in Grid",
        f"{scores['success_rate'] + 1e-9:.0%}",
        f"{scores['return_mean']:.1f}",
        "8",
        "builtin",
    ]
    expect(page.locator(".tiles b")).to_have_text(shown)

    expert, heedless = map(EpisodeArchive, sorted(crossing.glob("episodes/*.zip")))
    pairs = zip(heedless.episodes(range(8)), expert.episodes(range(8)), strict=True)
    episode = next(ours for ours, theirs in pairs if ours.car != theirs.car)
    page.goto(f"{address}#player?episode={episode.number}")
    for index, title in ((1, "on the built-in simulator"), (2, "Test: Scripted expert")):
        page.get_by_label("Compare with").select_option(index=index)
        titles = [re.compile(f"{name}.*, car {episode.car}$") for name in ("Heedless", title)]
        expect(page.locator(".videos h2")).to_have_text(titles)
    expect(page.locator("#notices")).to_be_empty()


def test_the_distance_chart_names_the_goal(page, review, tmp_path):
    support.scores("expert", "--task", "Park", "--episodes", 1, "--out", tmp_path / "park")

    def rename_goal(route):
        trace = route.fetch().json()
        assert trace["goal_name"] == "bay"
        route.fulfill(json={**trace, "goal_name": "line"})

    page.route("**/api/episode/**", rename_goal)
    page.goto(review(tmp_path / "park") + "#player")
    expect(page.get_by_text("Distance to the line, m")).to_be_visible()


def test_it_follows_a_run_from_an_empty_folder(page, review, trainer, tmp_path):
    (tmp_path / "run").mkdir()
    page.goto(review(tmp_path / "run"))
    expect(page.locator("#heading")).to_contain_text("not started")
    run = trainer(*TINY, "--steps", "1e7", *settings(eval__every=3000))
    actor = page.locator("tr", has_text="actor 0")
    expect(actor).to_contain_text("running")
    psutil.Process(run.pid("actor")).kill()
    expect(actor.locator("td").nth(2)).to_have_text("1")
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".gallery a")).to_have_count(2)
    run.process.terminate()
    expect(page.locator("#heading")).to_contain_text("interrupted")


def test_ten_thousand_episodes_are_paged_filtered_and_mapped(page, run_copy, review):
    (path,) = run_copy.glob("episodes/*.zip")
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    first, second = json.loads(members["rows.json"])
    collision = {**first, "success": 0, "ending": "collision"}
    successes = [{**second, "episode": number, "success": 1} for number in range(1, 10_000)]
    members["rows.json"] = json.dumps([collision, *successes])
    with zipfile.ZipFile(path, "w") as file:
        for name, data in members.items():
            file.writestr(name, data)
    page.goto(review(run_copy) + "#episodes")
    expect(page.locator(".gallery a")).to_have_count(48)
    page.get_by_text("Show more (9,952 left)").click()
    expect(page.locator(".gallery a")).to_have_count(96)
    page.get_by_role("link", name="Failure map").click()
    expect(page.locator(".map canvas")).to_have_attribute("data-drawn", "10000")
    page.get_by_role("button", name="collision 1").click()
    canvas = page.locator(".map canvas")
    expect(canvas).to_have_attribute("data-drawn", "1")
    canvas.screenshot(path=run_copy / "map.png")
    pixels = np.array(Image.open(run_copy / "map.png"))[..., :3]
    y, x = np.argwhere((pixels == COLLISION_COLOUR).all(2)).mean(0)
    canvas.click(position={"x": x, "y": y})
    expect(page.get_by_text("episode 0")).to_be_visible()
    page.go_back()
    expect(canvas).to_have_attribute("data-drawn", "1")
    scale = "canvas => canvas.getContext('2d').camera.scale"
    first_scale = canvas.evaluate(scale)
    canvas.hover(position={"x": x, "y": y})
    page.mouse.wheel(0, -600)
    canvas.click(position={"x": x, "y": y}, button="right")
    assert page.evaluate("location.hash").startswith("#map")
    support.wait_for(lambda: canvas.evaluate(scale) > 3 * first_scale)
    zoomed = canvas.evaluate(scale)
    canvas.click(position={"x": x, "y": y})
    expect(page.get_by_text("episode 0")).to_be_visible()
    page.go_back()
    expect(canvas).to_have_attribute("data-drawn", "1")
    assert canvas.evaluate(scale) == zoomed
    page.get_by_role("button", name="all 10,000").click()
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".gallery a")).to_have_count(96)
