"""`compare`: its statistics, its groups, its warnings and its outputs."""

import csv
import hashlib
import itertools
import json
import math
import shutil
import statistics
import subprocess

import numpy as np
import pytest
from made_up_runs import STORED, make_evaluation, make_run

from carla_rl import CarlaRLError
from carla_rl.compare import __main__ as command
from carla_rl.compare import figure, latex
from carla_rl.compare.groups import estimate, make_groups
from carla_rl.compare.renaming import rename
from carla_rl.compare.results import read_results
from carla_rl.compare.statistics import Estimate
from carla_rl.runs.code_copy import write_copies
from carla_rl.user_code import reference_to


@pytest.fixture
def compare(capsys):
    """The groups of --json by name, and the warnings."""

    def run(*arguments):
        assert command.main([*map(str, arguments), "--json"]) == 0
        output = capsys.readouterr()
        warnings = [line for line in output.err.splitlines() if line.startswith("WARNING")]
        return {group["name"]: group for group in json.loads(output.out)}, "\n".join(warnings)

    return run


@pytest.fixture
def study(tmp_path):
    """Two algorithms with three seeds each, and a baseline."""
    for seed, value in enumerate((1.0, 2.0, 6.0)):
        curve = [(100 + 8 * seed, 0.0), (200, 50.0), (300, value + 10)]
        make_run(tmp_path / "runs" / f"a{seed}", seed, curve, test=value, actors=seed + 1)
        make_run(tmp_path / "runs" / f"b{seed}", seed, curve, test=-value, algo="sac")
    make_evaluation(tmp_path / "runs" / "ppo", 0.5, name="SB3_PPO & co")
    return tmp_path / "runs"


def middle_half(values):
    cut = len(values) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def test_the_statistics_match_an_enumeration_of_every_resample():
    values = [0.1, 0.9, 0.35, 0.4, 5.0, 0.62]
    found = Estimate.of(values)
    assert found.mean == pytest.approx(7.37 / 6)
    assert found.iqm == pytest.approx((0.35 + 0.4 + 0.62 + 0.9) / 4)
    for statistic, interval in ((statistics.fmean, found.interval), (middle_half, found.iqm_interval)):
        exact = np.array([statistic(resample) for resample in itertools.product(values, repeat=6)])
        for bound, share in zip(interval, (0.025, 0.975), strict=True):  # four standard errors of 10,000 draws
            assert np.quantile(exact, share - 0.0063) - 1e-9 <= bound <= np.quantile(exact, share + 0.0063) + 1e-9
    assert Estimate.of(values[::-1]) == found


def test_one_run_has_no_interval_and_equal_runs_have_a_point():
    assert Estimate.of([3.0]) == Estimate(3.0, 3.0, None, None, 1)
    assert Estimate.of([1.0] * 4) == Estimate(1.0, 1.0, (1.0, 1.0), (1.0, 1.0), 4)


def test_seeds_are_grouped_and_scored_on_test_episodes(study, compare):
    groups, warnings = compare(study)
    assert (list(groups), warnings) == (["algo=dsac", "algo=sac", "SB3_PPO & co"], "")
    dsac = groups["algo=dsac"]
    assert (dsac["runs"], dsac["split"], dsac["seeds"]) == (3, "test", [0, 1, 2])
    # Each extreme is 1 of the 27 resamples, which is more than 2.5%.
    assert (dsac["return_mean"]["mean"], dsac["return_mean"]["interval"]) == (3.0, [1.0, 6.0])
    assert groups["SB3_PPO & co"]["return_mean"]["interval"] is None


def test_without_test_scores_it_takes_the_last_validation_and_never_the_best(study, compare):
    (study / "a1" / "policies" / "best.safetensors").write_text("trained further")
    groups, warnings = compare(*study.glob("[ab]?"))
    assert {(group["split"], group["return_mean"]["mean"]) for group in groups.values()} == {("validation", 13.0)}
    assert "a1. Add --test" in warnings
    groups, warnings = compare(study)
    assert [group["split"] for group in groups.values()] == ["validation", "test", "test"]
    assert "mixes test episodes with the validation episodes of algo=dsac" in warnings


def test_runs_of_the_first_release(compare, capsys):
    groups, warnings = compare(STORED)
    assert list(groups) == ["task=follow-v0, algo=dsac", "task=Crossing-v0, algo=maddpg", "task=Park-v0, algo=ppo"]
    assert groups["task=follow-v0, algo=dsac"]["return_mean"]["mean"] == -3.2902783240077937
    assert "differ in task:" in warnings
    command.main([str(STORED / "dsac")])
    assert "2 validation episodes of follow-v0 in Ring on the built-in simulator" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "names"),
    [
        ({"device": "cuda", "collect": {"replay_size": 9999}, "task": {"split_routes": False}}, ["algo=dsac"]),
        ({"agent": {"gamma": 0.5, "tau": 0.1}}, ["agent.gamma=0.95, agent.tau=0.04", "agent.gamma=0.5, agent.tau=0.1"]),
        ({"steps": 400, "collect": {"warmup": 7}}, ["steps=200", "steps=400"]),
        ({"algo": "gone.py:Mine", "agent": {"caution": 1}}, ["algo=dsac", "algo=gone.py:Mine"]),
        ({"task": {"towns": ["/maps/A.xodr", "Grid"]}}, ["task.towns=Ring", "task.towns=[A.xodr,Grid]"]),
        ({"minutes": 5}, ["minutes=default", "minutes=5"]),
        ({"name": "Ours"}, ["algo=dsac", "Ours"]),
    ],
)
def test_groups_are_named_by_what_differs(changes, names, tmp_path, compare):
    groups, _ = compare(make_run(tmp_path / "a", 0), make_run(tmp_path / "b", 1, **changes))
    assert list(groups) == names


@pytest.mark.parametrize(
    ("scores", "record", "warning"),
    [
        ({"task_version": 1}, {}, "differ in task version: v0 (algo=dsac), v1 (other)"),
        ({"simulator": "lite"}, {}, "differ in simulator"),
        ({"episodes": 7}, {}, "test sets differ in their episodes: 2 (algo=dsac), 7 (other)"),
        ({"town": "Grid"}, {}, "test sets differ in their towns"),
        ({"leaderboard": "2.1"}, {}, "Leaderboard rules"),
        ({}, {"test_set": {"seed": 4}}, "test sets differ in their seed"),
        ({}, {"test_set": {"routes": "abc"}}, "test sets differ in their routes"),
        ({}, {"towns": {"Ring": "edited"}}, "test sets differ in their maps"),
        ({}, {"rules": {"task.traffic.density": "dense"}}, "task.traffic.density (empty, dense)"),
    ],
)
def test_other_conditions_get_a_warning(scores, record, warning, tmp_path, compare):
    _, warnings = compare(make_run(tmp_path / "a", 0, test=1), make_evaluation(tmp_path / "other", 1, scores, **record))
    assert warning in warnings
    assert warnings.count("WARNING") == 1


def test_nothing_is_left_out_in_silence(study, compare):
    make_run(study / "failed", 3, status="failed")
    make_run(study / "new", 4, curve=(), status="running")
    make_run(study / "only", 0, status="interrupted", algo="td3")
    make_run(study / "repeat", 0, test=math.nan, algo="sac")
    (make_run(study / "torn", 5) / "config.toml").write_text("[")
    groups, warnings = compare(study, study / "a0")
    assert groups["algo=dsac"]["left_out"] == [str(study / "failed"), str(study / "new")]
    assert (groups["algo=dsac"]["split"], groups["algo=dsac"]["return_mean"]["mean"]) == ("test", 3.0)
    assert not groups["algo=td3"]["finished"]
    for text in ("failed at step 200", "has no evaluation", "no finished run", "repeats seed 0", "torn is left out"):
        assert text in warnings
    assert "some of the 4 runs of algo=sac have a value for return_mean (3)" in warnings
    assert "a0 is given twice" in warnings


def test_a_name_that_hides_a_difference_gets_a_warning(tmp_path, compare):
    runs = make_run(tmp_path / "a", 0, name="X"), make_run(tmp_path / "b", 1, name="X", agent={"gamma": 0.5})
    assert "agent.gamma (0.95, 0.5)" in compare(*runs)[1]


def test_runs_with_other_code_of_the_same_name(tmp_path, compare):
    for name, seed, text in (("a", 0, "old"), ("b", 1, "new"), ("c", 0, "new")):
        (tmp_path / "mine.py").write_text(f"raise SystemExit('{text} code must not run')")
        run = make_run(tmp_path / name, seed, algo="mine.py:Mine")
        write_copies(run, {"algo": reference_to(f"{tmp_path}/mine.py:Mine")})
    assert "different versions of your code" in compare(tmp_path / "a", tmp_path / "b")[1]
    groups, warnings = compare(tmp_path)
    assert ([group["seeds"] for group in groups.values()], warnings) == ([[0], [1, 0]], "")


def policy_of(run, file="best.safetensors"):
    return {"run": str(run), "digest": hashlib.sha256((run / "policies" / file).read_bytes()).hexdigest()}


def test_an_evaluation_takes_nothing_from_a_run_that_has_another_policy(tmp_path, compare):
    run = make_run(tmp_path / "run", 7, name="Ours")
    evaluation = make_evaluation(tmp_path / "old", 1.0, policy=policy_of(run))
    (run / "policies" / "best.safetensors").rename(run / "policies" / "best-at-200.safetensors")
    (run / "policies" / "best.safetensors").write_text("another")
    assert compare(evaluation)[0]["Ours"]["seeds"] == [7]
    assert not read_results([evaluation], pytest.fail)[0].is_best
    (run / "policies" / "best-at-200.safetensors").unlink()
    groups, warnings = compare(evaluation)
    assert (list(groups), groups["old"]["seeds"]) == (["old"], [None])
    assert "no longer holds the policy" in warnings


def test_a_part_of_a_name_is_renamed_in_every_group(tmp_path, compare):
    for index, (algo, gamma) in enumerate(itertools.product(("dsac", "sac"), (0.5, 0.9))):
        make_run(tmp_path / str(index), 0, algo=algo, agent={"gamma": gamma})
    renamings = ["algo=dsac=DSAC", "0.5=short", "algo=sac, agent.gamma=0.5=Ours"]
    groups, _ = compare(tmp_path, *(f"--rename={each}" for each in renamings))
    assert list(groups) == ["DSAC, short", "DSAC, agent.gamma=0.9", "Ours", "algo=sac, agent.gamma=0.9"]


def test_the_footer_lists_confounds_but_no_setting_of_a_variants_own(tmp_path, capsys):
    make_run(tmp_path / "a", 0)
    make_run(tmp_path / "b", 0, algo="gone.py:Mine", agent={"caution": 1, "gamma": 0.5})
    command.main([str(tmp_path), "--rename=dsac=DSAC", "--rename=gone.py:Mine=Mine"])
    assert "not in the names: agent.gamma. " in capsys.readouterr().out


def test_the_caption_tells_of_the_method_and_advice_goes_to_standard_error(study, tmp_path, capsys):
    make_evaluation(study / "short", 0.5, name="$5 or $6", policy={"steps": 150})
    make_evaluation(study / "alike", 0.5, policy={"steps": 208})
    arguments = [str(study), "--latex", str(tmp_path / "my t.tex"), r"--rename=sac=SAC $\alpha_0$"]
    command.main(arguments)
    table = (tmp_path / "my t.tex").read_text()
    assert r"best checkpoint on validation, except for alike; SB3\_PPO \& co and \$5 or \$6." in table
    assert r"about 200 steps, but 150 for \$5 or \$6." in table
    assert r"\label{tab:my-t}" in table
    assert r"\method{SAC $\alpha_0$}" in table
    assert ("equal the interquartile means" in table, "IQM" in table, "narrow" in table) == (True, False, False)
    warnings = capsys.readouterr().err
    assert "too narrow" in warnings
    assert "differ in their training steps: about 200 (algo=dsac; " in warnings
    make_run(study / "a3", 3, test=100.0)
    command.main(arguments)
    iqm_panel = (tmp_path / "my t.tex").read_text().partition(r"\emph{IQM}")[2]
    assert r"\score{$4.0$}" in iqm_panel


def test_further_tests_of_runs_are_grouped_as_their_runs_are(study, tmp_path, compare):
    for run in study.glob("[ab]?"):
        make_evaluation(tmp_path / "grid" / run.name, 9.0, {"town": "Grid"}, policy=policy_of(run))
    groups, warnings = compare(tmp_path / "grid")
    assert ({name: group["runs"] for name, group in groups.items()}, warnings) == ({"algo=dsac": 3, "algo=sac": 3}, "")
    assert [group["runs"] for group in compare(study, tmp_path / "grid")[0].values()] == [3, 3, 1, 3, 3]


def test_text_csv_and_latex_hold_the_same_numbers(study, tmp_path, capsys):
    command.main([str(study), "--csv", str(tmp_path / "new" / "t.csv"), "--rename", "algo=sac=[SAC] n=3"])
    text = " ".join(capsys.readouterr().out.split())
    assert "Return | | | | | algo=dsac | 3 | 3.00 | [1.00, 6.00] | 3.00 | [1.00, 6.00] [SAC] n=3 | 3 | -3.00" in text
    with (tmp_path / "new" / "t.csv").open() as file:
        rows = [(row["name"], row["return_mean_mean"], row["return_mean_low"]) for row in csv.DictReader(file)]
    assert rows == [("algo=dsac", "3.0", "1.0"), ("[SAC] n=3", "-3.0", "-6.0"), ("SB3_PPO & co", "0.5", "")]
    command.main([str(study), "--latex", str(tmp_path / "t.tex"), "--scores", "return_mean"])
    table = (tmp_path / "t.tex").read_text()
    assert r"\method{algo=dsac} & 3 & \score{$3.00$}{[$1.00$, $6.00$]} \\" in table
    assert r"\method{SB3\_PPO \& co} & 1 & \score{$0.50$}{} \\" in table
    assert latex.escape("λ=1 é 車 50%") == r"$\lambda$=1 \'{e} {[}U+8ECA] 50\%"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_the_table_compiles_and_fits_a_column_whatever_the_names(study, tmp_path):
    name = '[*] \\x{ ~^_#$%&<>|" αλΩ üçő 車, and a second line'
    make_run(study / "a3", 3, test=-123456.0)
    make_evaluation(study / "long", 1.0, name="agent.network.encoder=idea.py:AnEncoderWithAVeryLongName")
    renamings = [f"--rename=algo=sac={name}", r"--rename=dsac=DSAC $\lambda_0$"]
    scores = "--scores=success_rate,return_mean,route_completion"
    command.main([str(study), "--latex", str(tmp_path / "table.tex"), scores, *renamings])
    paper = r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"")
    assert (done.returncode, b"Overfull" in done.stdout) == (0, False), done.stdout


def test_the_figure_has_curves_over_shared_steps_and_a_line_for_the_baseline(study):
    groups = make_groups(read_results(sorted(study.iterdir()), pytest.fail), pytest.fail)
    estimate(groups, ["return_mean"], pytest.fail)
    rename(groups, [r"dsac=$\lambda$", r"sac=$\bad$"])
    warnings = []
    drawn = figure.draw(groups, ["return_mean"], warnings.append)
    labels = drawn.legends[0].get_texts()
    assert ([label.get_parse_math() for label in labels], len(warnings)) == ([True, False, False], 1)
    assert labels[2].get_text() == "SB3_PPO & co (flat line: its test score)"
    curves, finals = drawn.axes
    assert finals.get_ylim()[1] < 10 < curves.get_ylim()[1]
    assert len(set(finals.lines[0].get_xdata())) == 3
    dsac, _, baseline = curves.lines
    assert list(dsac.get_xdata()) == [116, 200, 300]
    assert list(dsac.get_ydata()) == pytest.approx([(50 * 16 / 100 + 50 * 8 / 92) / 3, 50, 13])
    assert list(baseline.get_ydata()) == [0.5, 0.5]
    assert finals.collections[0].get_segments()[0].tolist() == [[0, 1], [0, 6]]


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "start"), [("pdf", b"%PDF"), ("PNG", b"\x89PNG"), ("svg", b"<?xml")])
def test_figure_files_are_repeatable(suffix, start, study, tmp_path):
    paths = [tmp_path / f"{name}.{suffix}" for name in "ab"]
    for path in paths:
        command.main([str(study), "--plot", str(path), "--rename", r"algo=sac=_$\bad$"])
    assert paths[0].read_bytes().startswith(start)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert b"/Type3" not in paths[0].read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing is not a folder"),
        (["runs/a0/policies"], "holds no run"),
        (["--plot", "figure.jpg"], "ends in .pdf"),
        (["--csv", "runs"], "cannot write runs"),
        (["--json", "--csv", "t.csv"], "not allowed with"),
        (["--scores", "success"], "Did you mean 'success_rate'"),
        (["--rename", "td3=TD3"], "OLD is one of: algo=dsac; algo=sac"),
        (["--rename", "algo=sac=algo=dsac"], "the same name"),
    ],
)
def test_bad_input(arguments, message, study, monkeypatch):
    monkeypatch.chdir(study.parent)
    with pytest.raises(CarlaRLError, match=message):
        command.main(["runs", *arguments])
