"""The benchmark's tables. Each function prints one, and returns whether its target is met."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterable, Sequence

from common import table_header, table_row

from carla_rl.roads.leaderboard.route_file import town_name
from judging.drives import COMPARED, Drive
from judging.recording import Recording
from judging.routes import LARGE_TOWN
from judging.verdicts import KINDS, VERSIONS, Verdict

FALLBACK = "not available. Using instead"
MESSAGES = {
    "Skipped": "Skipping scenario",
    "Ignored": "Ignoring scenario",
    "Blueprint fallbacks": FALLBACK,
}
"""What the evaluator prints when it goes on without something."""

SAME_DRIVE_POINTS = 2.0
SAME_DRIVE_SHARE = 0.95
SAME_TYPE_POINTS = 10.0


def _grouped(drives: Iterable[Drive]) -> dict[str, list[Drive]]:
    by_type = collections.defaultdict(list)
    for drive in drives:
        by_type[drive.type].append(drive)
    return dict(sorted(by_type.items()))


def _share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / total:.1%})" if total else "-"


def types_run(drives: Sequence[Drive]) -> bool:
    print("\n## Types that the evaluator sets up and runs\n")
    print(table_header("Type", "Towns", "Drives", "Judged", "Triggered", "Most actors", *MESSAGES))
    has_run = []
    for name, own in _grouped(drives).items():
        logs = "".join(each.printed() for each in own)
        counts = [logs.count(message) for message in MESSAGES.values()]
        recordings = [Recording.load(each.official_file(".npz")) for each in own if each.is_judged]
        triggered = [each for each in recordings if each.has_triggered]
        actors = max((len(set(each.scenario_bodies()["id"].tolist())) for each in triggered), default=0)
        towns = ", ".join(sorted({town_name(each.spec) for each in own}))
        print(table_row([f"`{name}`", towns, len(own), len(recordings), len(triggered), actors, *counts]))
        has_run.append(bool(triggered) and len(recordings) == len(own) and FALLBACK not in logs)
    print(f"\nTypes that ran, with every drive judged and no blueprint fallback: {sum(has_run)} of {len(has_run)}")
    for route, reason in {each.route: each.why_left_out() for each in drives if each.why_left_out()}.items():
        print(f"- The evaluator left out the scenario of {route}: {reason}")
    for each in drives:
        if not each.is_judged:
            print(f"- {each}: {each.official()['status'] if each.official() else 'not driven'}")
    return all(has_run)


def same_drives(verdicts: dict[Drive, tuple[Verdict, Verdict]]) -> bool:
    """Each drive has our verdict and theirs."""
    print("\n## Both judges on the same drives\n")
    versions = [version for version in VERSIONS if all(version in theirs.scores for _, theirs in verdicts.values())]
    near = [f"Within {SAME_DRIVE_POINTS:g} points, {version}" for version in versions]
    print(table_header("Driver", "Same infractions", *near))
    groups = collections.defaultdict(list)
    for drive, pair in verdicts.items():
        groups[f"`{drive.driver}`" if drive.driver in COMPARED else "Erratic"].append(pair)
    for label, pairs in {**groups, "All": list(verdicts.values())}.items():
        same = sum(ours.infractions == theirs.infractions for ours, theirs in pairs)
        close = [sum(_is_close(*pair, version) for pair in pairs) for version in versions]
        print(table_row([label, *(_share(count, len(pairs)) for count in (same, *close))]))
    _print_kinds(list(verdicts.values()))
    _print_differences(verdicts, versions)
    return bool(verdicts) and min(close) >= SAME_DRIVE_SHARE * len(verdicts)


def _is_close(ours: Verdict, theirs: Verdict, version: str) -> bool:
    return abs(ours.scores[version] - theirs.scores[version]) <= SAME_DRIVE_POINTS


def _print_kinds(pairs: list[tuple[Verdict, Verdict]]) -> None:
    print("\n" + table_header("Infraction", "Ours", "Theirs", "Both"))
    for kind in KINDS:
        counts = [(ours.infractions[kind], theirs.infractions[kind]) for ours, theirs in pairs]
        totals = (sum(ours for ours, _ in counts), sum(theirs for _, theirs in counts), sum(map(min, counts)))
        print(table_row([f"`{kind}`", *totals]))


def _print_differences(verdicts: dict[Drive, tuple[Verdict, Verdict]], versions: list[str]) -> None:
    print("\n" + table_header("Drive that differs", "Our score", "Theirs", "Only we count", "Only they count"))
    for drive, (ours, theirs) in verdicts.items():
        if ours.infractions != theirs.infractions or not all(_is_close(ours, theirs, each) for each in versions):
            scores = [" / ".join(f"{side.scores[each]:.1f}" for each in versions) for side in (ours, theirs)]
            extras = (ours.infractions - theirs.infractions, theirs.infractions - ours.infractions)
            print(table_row([drive, *scores, *(", ".join(extra.elements()) for extra in extras)]))


def scores_by_type(drives: Sequence[Drive]) -> bool:
    print("\n## Our scenarios and theirs: mean driving score\n")
    compared = [each for each in drives if each.is_judged and each.builtin() and not each.why_left_out()]
    drivers = [driver for driver in COMPARED if any(each.driver == driver for each in compared)]
    print(table_header("Type", *(f"`{driver}`: {side}" for driver in drivers for side in ("ours", "theirs"))))
    gaps = collections.defaultdict(list)
    for name, own in _grouped(compared).items():
        cells = []
        for driver in drivers:
            means = _mean_scores([each for each in own if each.driver == driver])
            cells += [f"{mean:.0f}" for mean in means] or ["-", "-"]
            if means:
                gaps[driver].append(abs(means[0] - means[1]))
        print(table_row([f"`{name}`", *cells]))
    overall = [_mean_scores([each for each in compared if each.driver == driver]) for driver in drivers]
    print(table_row(["All", *(f"{mean:.1f}" for means in overall for mean in means)]) + "\n")
    for driver, own_gaps in gaps.items():
        close = sum(gap <= SAME_TYPE_POINTS for gap in own_gaps)
        print(f"Types within {SAME_TYPE_POINTS:g} points, `{driver}`: {close} of {len(own_gaps)}")
    return all(abs(ours - theirs) <= SAME_TYPE_POINTS for ours, theirs in overall)


def _mean_scores(drives: list[Drive]) -> list[float]:
    """Ours and theirs, or nothing without drives."""
    ours = [record["scores"]["score_composed"] for each in drives for record in each.builtin()]
    theirs = [each.official()["scores"]["score_composed"] for each in drives]
    return [statistics.fmean(ours), statistics.fmean(theirs)] if drives else []


def times(drives: Sequence[Drive]) -> None:
    print("\n## Seconds for a route of the expert's, set-up included\n")
    print(table_header("Driven by", "Routes", "Median wall time", "Median simulated time"))
    own = [each for each in drives if each.driver == "expert"]
    judged = [(each.official(), town_name(each.spec) == LARGE_TOWN) for each in own if each.is_judged]
    groups = {
        "The evaluator, in small towns": [record for record, is_large in judged if not is_large],
        f"The evaluator, in {LARGE_TOWN}": [record for record, is_large in judged if is_large],
        "`carla-rl evaluate`, in all": [record for each in own for record in each.builtin()],
    }
    for label, records in groups.items():
        if records:
            wall = statistics.median(record["wall_seconds"] for record in records)
            simulated = statistics.median(record["meta"]["duration_game"] for record in records)
            print(table_row([label, len(records), f"{wall:.2f}", f"{simulated:.0f}"]))
