"""Episodes with scenarios in videos and on the review page."""

import av
import numpy as np
import pytest
from in_process import scores
from playwright.sync_api import expect

from carla_rl.env import termination
from carla_rl.env.tasks.drive.task import REASONS
from carla_rl.evaluation.video import frames
from carla_rl.rendering.widgets import BAD
from carla_rl.review import report, views
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import as_xml
from carla_rl.runs.episode_archive import EpisodeArchive
from carla_rl.runs.folder import RunPaths
from carla_rl.runs.route_log import CONTACT
from carla_rl.scenarios.generator import generate
from carla_rl.scenarios.runtime.criteria import Offence

TYPES = ["PriorityAtJunction", "DynamicObjectCrossing", "DynamicObjectCrossing"]


def evaluate_in(folder, *flags):
    return scores("heedless", "--routes", folder / "routes.xml", "--set", "task.drive.background=false", *flags)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Read it only."""
    folder = tmp_path_factory.mktemp("scenarios")
    specs = [generate(catalog.load("City"), number, [name]).spec for number, name in enumerate(TYPES)]
    (folder / "routes.xml").write_text(as_xml(specs))
    evaluate_in(folder, "--out", folder / "out")
    return folder / "out"


@pytest.fixture(scope="module")
def archive(out):
    return EpisodeArchive(next(out.glob("episodes/*.zip")))


def test_every_ending_and_infraction_has_a_caption():
    assert {*termination.NAMES[1:], *REASONS.values()} <= frames.ENDING_CAPTIONS.keys()
    kinds = {CONTACT, *(offence.name.lower() for offence in Offence)}
    assert kinds <= frames.ENDING_CAPTIONS.keys() | frames.INFRACTION_CAPTIONS.keys()
    script = (report.PAGE_FOLDER / "timeline.js").read_text()
    assert all(f"  {kind}: " in script for kind in kinds)


def test_a_failure_is_shown_where_it_happened_though_the_car_drove_on(archive):
    (episode,) = archive.episodes(archive.worst_first()[:1])
    fault = next(event for event in episode.route_log.events if event.is_infraction)
    assert (episode.ending, episode.failure_reason) == ("goal", "collision")
    ego = episode.states.scene.ego[fault.step]
    assert archive.rows[episode.number]["end"][0][:2] == pytest.approx([ego["x"], ego["y"]], abs=0.01)
    assert (fault.step, fault.kind) in [(event["step"], event["kind"]) for event in views.trace(episode)["events"]]

    dashboard = frames._Dashboard(episode, "caption")
    corner = np.s_[-140:, frames.SCENE - 250 : frames.SCENE]
    is_named = [(dashboard.draw(step)[corner] == BAD).all(2).any() for step in (fault.step - 1, fault.step)]
    assert is_named == [False, True]


@pytest.mark.slow
def test_a_video_is_named_after_its_scenario_and_its_fault(out, tmp_path):
    evaluate_in(out.parent, "--route-ids", "0-1", "--videos", 1, "--out", tmp_path)
    (path,) = tmp_path.glob("*.mp4")
    assert path.name.endswith("-episode-001-DynamicObjectCrossing-failure-collision.mp4")
    (episode,) = EpisodeArchive(next(tmp_path.glob("episodes/*.zip"))).episodes([1])
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == len(episode.rewards) - 1 + frames.HOLD


@pytest.mark.slow
def test_the_expert_is_given_the_same_route_and_seed(archive):
    (episode,) = views.expert_episodes(archive, [2])
    stored = archive.route_log(2)
    assert (episode.route_log.id, episode.route_log.seed) == (stored.id, stored.seed)


@pytest.mark.slow
def test_the_page_lists_the_types_worst_first_and_marks_the_events(out, archive, page):
    report.write_report(RunPaths(out))
    page.goto(RunPaths(out).report.as_uri())
    page.get_by_role("link", name="Scenarios").click()
    table = page.locator(".scenarios table").first
    expect(table.locator("td:nth-child(1)")).to_have_text(["DynamicObjectCrossing", "PriorityAtJunction"])
    expect(table.locator("td:nth-child(2)")).to_have_text(["2", "1"])
    expect(table.locator("td:nth-child(3)")).to_have_text(["0%", "100%"])

    table.get_by_role("link", name="DynamicObjectCrossing").click()
    expect(page.locator(".gallery a")).to_have_count(2)
    expect(page.locator(".gallery a").first).to_contain_text("collision")
    page.go_back()
    page.get_by_role("link", name="Play the worst").click()
    events = [event for event in archive.route_log(archive.worst_first()[0]).events if event.kind != "scenario_end"]
    marks = page.locator(".marks button")
    expect(marks).to_have_count(len(events))
    expect(marks.first).to_have_attribute("title", f"{events[0].step / 10:.1f} s: DynamicObjectCrossing")
    marks.last.click()
    expect(page.locator(".time")).to_contain_text(f"{events[-1].step / 10:.1f} /")


@pytest.mark.slow
def test_a_task_without_scenarios_has_no_such_tab(crossing, page, review):
    page.goto(review(crossing))
    expect(page.locator("#tabs a")).to_have_text(["Overview", "Episodes", "Failure map", "Player"])
