"""The review page's addresses, names and mean curves, in Chromium."""

import csv
import json
import re
import shutil
import urllib.parse

import pytest
import support
from playwright.sync_api import expect
from release_facts import STORED

from carla_rl.review.report import write_report
from carla_rl.runs.folder import RunPaths

pytestmark = pytest.mark.slow
EVALUATION = "step-000000200"
LEGEND = "span.bar > span:has(.dot)"


@pytest.fixture(autouse=True)
def sketches_only(page):
    """These tests need no video, and rendering one is slow."""
    page.route("**/api/film/**", lambda route: route.abort())


def route_of(page):
    return dict(urllib.parse.parse_qsl(page.evaluate("location.hash").partition("?")[2]))


def link(address, view, **route):
    return f"{address}#{view}?{urllib.parse.urlencode(route)}"


def chart(page, title):
    return page.locator(".charts .card", has=page.get_by_text(title, exact=True))


def exported_rows(page, title):
    with page.expect_download() as download:
        chart(page, title).get_by_text("CSV").click()
    with download.value.path().open() as file:
        return list(csv.DictReader(file))


def write_evals(run, *rows):
    lines = [json.dumps({"step": step, "seconds": seconds, "return_mean": value}) for step, seconds, value in rows]
    (run / "evals.jsonl").write_text("\n".join(lines))


def test_a_link_plays_the_same_episodes_after_a_restart_with_another_run(page, stored_dsac, review, tmp_path):
    stored_dsac("runs/m", current_form=True, seed=1)
    stored_dsac("runs/n", current_form=True, seed=2)
    page.goto(review(tmp_path / "runs") + "#player")
    expect(page.locator(".videos h2")).to_contain_text("m (seed 1)")
    assert route_of(page).keys() == {"run", "evaluation", "episode"}
    page.keyboard.press("n")
    expect(page.get_by_text("2 of 2")).to_be_visible()
    page.get_by_label("Compare with").select_option(index=2)
    titles = [re.compile(r"m \(seed 1\)"), re.compile(r"n \(seed 2\)")]
    expect(page.locator(".videos h2")).to_have_text(titles)
    route = route_of(page)

    stored_dsac("runs/a", current_form=True, seed=3)
    restarted = review(tmp_path / "runs")
    page.goto(link(restarted, "player", **route))
    expect(page.locator(".videos h2")).to_have_text(titles)
    expect(page.get_by_text(f"episode {route['episode']}")).to_be_visible()
    expect(page.locator("#notices")).to_be_empty()
    assert route_of(page) == route

    page.goto(link(restarted, "player", run=1, evaluation=EVALUATION, of=EVALUATION, episode=route["episode"]))
    expect(page.locator("#notices")).to_contain_text("position in the list")
    expect(page.locator(".videos h2")).to_have_text(titles[:1])
    assert route_of(page)["run"] == route["run"]


def test_what_a_link_names_and_is_not_there_says_so(page, stored_dsac, review):
    address = review(stored_dsac("only"))
    missing = [
        ("player", {"episode": 999}, "There is no episode 999 in Step 200"),
        ("player", {"run": "gone-01234567"}, 'The run "gone-01234567" is not here'),
        ("episodes", {"run": 1}, 'The run "1" is not here'),
        ("map", {"evaluation": "step-7"}, 'only has no evaluation "step-7"'),
        ("player", {"evaluation": "all", "of": "step-7", "episode": 0}, "There is no episode 0 in step-7"),
    ]
    for view, route, message in missing:
        page.goto(link(address, view, **route))
        expect(page.locator(".empty")).to_contain_text(message)
        page.get_by_text("Show what is here").click()
        expect(page.locator("main canvas").first).to_be_attached()
    noticed = [
        ({"versus": f"gone-01234567/{EVALUATION}"}, 'No comparison. The run "gone-01234567" is not here'),
        ({"ending": "collision"}, 'No episode here has the ending "collision"'),
    ]
    for route, message in noticed:
        page.goto(link(address, "player", **route))
        expect(page.locator("#notices")).to_contain_text(message)
        expect(page.locator(".videos h2")).to_have_count(1)


def test_runs_are_named_by_what_differs(page, stored_dsac, review):
    runs = [stored_dsac(f"follow-20260101-1200{size}", current_form=True, batch_size=size) for size in (16, 32)]
    page.goto(review(*runs))
    expect(page.locator(LEGEND)).to_have_text(["agent.batch_size=16", "agent.batch_size=32"])

    runs = [stored_dsac(f"{name}/seed{seed}", current_form=True, seed=seed) for name in "ab" for seed in (0, 1)]
    for run in runs[2:]:
        (run / "config.toml").write_text((run / "config.toml").read_text() + "minutes = 5\n")
    page.goto(review(*runs))
    expect(page.locator(LEGEND)).to_have_text([f"follow, dsac, minutes{text} (2 seeds)" for text in (" unset", "=5")])


def test_a_name_labels_a_run_and_groups_its_seeds(page, stored_dsac, review):
    def named(folder, name, **options):
        run = stored_dsac(folder, current_form=True, **options)
        record = json.loads((run / "run.json").read_text())
        (run / "run.json").write_text(json.dumps({**record, "name": name}))
        return run

    ours = [named(f"a{seed}", "Ours <b>", seed=seed, batch_size=16) for seed in (0, 1)]
    page.goto(review(*ours, named("b", "Twin", batch_size=16), named("c", "Base", batch_size=32)))
    expect(page.locator(LEGEND)).to_have_text(["Ours <b> (2 seeds)", "Twin", "Base"])
    expect(page.locator(".tables")).to_contain_text("Ours <b> (seed 1)")

    write_report(RunPaths(ours[0]))
    page.goto((ours[0] / "report.html").as_uri())
    expect(page.locator("#heading")).to_contain_text("Ours <b>")


def test_nine_runs_of_one_name_have_their_own_curves_colours_and_videos(page, stored_dsac, review):
    sizes = range(101, 110)
    address = review(*(stored_dsac(f"bs{size}/seed0", current_form=True, batch_size=size) for size in sizes))
    page.goto(address)
    labels = [f"bs{size}/seed0 (agent.batch_size={size})" for size in sizes]
    assert [row["curve"] for row in exported_rows(page, "Return")] == labels
    colours = page.eval_on_selector_all(f"{LEGEND} .dot", "all => all.map((dot) => dot.style.background)")
    assert len(set(colours)) == 9
    expect(page.locator(".tables a")).to_have_text([f"{label}: Step 200 (best), 100%" for label in labels])

    page.set_viewport_size({"width": 360, "height": 740})
    count_broken_words = """() => {
        const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        const range = new Range();
        let count = 0;
        while (texts.nextNode()) {
            for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
                range.setStart(texts.currentNode, word.index);
                range.setEnd(texts.currentNode, word.index + word[0].length);
                count += range.getClientRects().length > 1;
            }
        }
        return count;
    }"""
    assert page.evaluate(count_broken_words) == 0
    support.wait_for(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)

    page.goto(address + "#player")
    page.get_by_label("Compare with").select_option(index=2)
    expect(page.locator(".videos a")).to_have_count(2)
    names = page.eval_on_selector_all(".videos a", "all => all.map((link) => link.download)")
    for size, name in zip(sizes[:2], names, strict=True):
        assert re.fullmatch(rf"bs{size}-seed0-agent.batch_size={size}-{EVALUATION}-episode-\d-success-\w+.mp4", name)


def test_tests_of_one_policy_are_named_by_what_differs(page, review, tmp_path):
    for speed, seed in ((9, 0), (12, 0), (12, 4)):
        changes = support.settings(task__target_speed=speed, task__max_steps=10)
        support.scores("expert", "--episodes", 1, "--seed", seed, *changes, "--out", tmp_path / "out")
    page.goto(review(tmp_path / "out"))
    expect(page.locator(".tables a")).to_have_count(3)
    differences = [", ".join(text.split(", ")[2:-1]) for text in page.locator(".tables a").all_inner_texts()]
    assert sorted(differences) == [
        "seed=0, task.target_speed=12",
        "seed=0, task.target_speed=9",
        "seed=4, task.target_speed=12",
    ]


def test_a_comparison_of_episodes_of_the_first_release_says_if_it_cannot_follow_one_car(page, review, tmp_path):
    def follow_another_car(route):
        trace = route.fetch().json()
        route.fulfill(json={**trace, "car": trace["car"] % 4 + 1})

    runs = [shutil.copytree(STORED / "maddpg", tmp_path / name) for name in "ab"]
    page.route("**/api/episode/a-*/*/*", follow_another_car)
    page.goto(review(*runs) + "#player")
    page.get_by_label("Compare with").select_option(index=2)
    expect(page.locator("#notices")).to_contain_text("follow different cars. That evaluation did not store the view")
    expect(page.locator(".videos h2")).to_have_count(2)


def test_the_mean_is_of_the_seeds_that_reach_each_point(page, stored_dsac, review):
    runs = [stored_dsac(f"seed{seed}", current_form=True, seed=seed) for seed in range(3)]
    write_evals(runs[0], (9_000, 10, 0), (18_535, 30, 20))
    write_evals(runs[1], (9_010, 20, 4), (18_535, 40, 8))
    write_evals(runs[2], (9_020, 30, 3), (18_535, 90, 9))
    address = review(*runs)
    page.goto(link(address, "overview", axis="seconds"))
    mean = [row for row in exported_rows(page, "Return") if "3 seeds" in row["curve"]]
    assert [(int(row["seconds"]), int(row["runs"])) for row in mean] == [(10, 1), (20, 2), (30, 3), (40, 2), (90, 1)]
    assert [float(row["value"]) for row in mean] == pytest.approx([0, 7, 29 / 3, 6, 9])
    assert [bool(row["low"]) for row in mean] == [False, True, True, True, False]
    plot = chart(page, "Return").locator(".plot")
    traces = plot.evaluate("plot => plot.data")
    assert [trace["x"] for trace in traces if trace.get("fill")] == [[20, 30, 40]]
    assert [trace["y"] for trace in traces if trace["line"].get("dash")] == [[0, 7, None, 6, 9]]

    page.goto(link(address, "overview", axis="step"))
    expect(page.get_by_label("Against")).to_have_value("step")
    assert [row["runs"] for row in exported_rows(page, "Return") if "3 seeds" in row["curve"]] == ["3", "3"]
    plot.locator(".point").last.hover(force=True)
    expect(plot.locator(".hovertext")).to_contain_text("at 18,535")

    plot.evaluate("plot => Plotly.relayout(plot, { 'xaxis.range': [10000, 12000] })")
    page.get_by_role("link", name="Episodes").click()
    expect(page.locator(".gallery a")).to_have_count(2)
    page.go_back()
    assert plot.evaluate("plot => plot.layout.xaxis.range") == [10_000, 12_000]


def test_a_value_that_the_users_algorithm_logs_gets_a_chart(page, stored_dsac, review, tmp_path):
    stored_dsac("runs/m", current_form=True)
    metrics = tmp_path / "runs" / "m" / "metrics.jsonl"
    rows = [{**json.loads(line), "risk": 0.25} for line in metrics.read_text().splitlines()]
    metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    page.goto(review(tmp_path / "runs"))
    expect(page.get_by_text(re.compile("^Logged: "))).to_have_text(["Logged: risk"])
    assert "0.25" in exported_rows(page, "Logged: risk")[0].values()
