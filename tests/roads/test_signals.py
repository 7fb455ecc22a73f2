"""Lights, signs, painted stops and speed limits, and the lanes that they govern."""

import json
import math

import numpy as np
import pytest
from compiled import case, compiled, lane_index, named_lanes, town_of, warned
from xodr import SOLID, lane, road, section, write

from carla_rl import maps
from carla_rl.rendering.town import STOP_PAINT
from carla_rl.review.town_summary import draw_map
from carla_rl.roads.town import Signal

FOUR_LANES = section(lane(2), lane(1), lane(-1), lane(-2))
KMH = 1 / 3.6
MPH = 0.44704


def signal(kind, s, number=1, orientation="+", lanes=None, extra="", tag="signal"):
    validity = f'<validity fromLane="{lanes[0]}" toLane="{lanes[1]}"/>' if lanes else ""
    return f'<{tag} id="{number}" type="{kind}" s="{s}" t="-8" orientation="{orientation}" {extra}>{validity}</{tag}>'


def reference(s, number=1):
    return signal("", s, number, lanes=(-1, -1), tag="signalReference")


def objects(*things):
    """Each is a name, s, t and heading."""
    parts = [f'<object id="1" name="{name}" s="{s}" t="{t}" hdg="{heading}"/>' for name, s, t, heading in things]
    return f"<objects>{''.join(parts)}</objects>"


def fork(*signals, records=""):
    """Road 1 forks into road 2, straight on to road 3, and road 4, left to road 5. Each has its text of signals."""
    parts = case("control_fork").split("<signals></signals>")
    texts = [*signals, *[""] * (5 - len(signals))]
    joined = "".join(f"{part}<signals>{text}</signals>" for part, text in zip(parts, texts, strict=False))
    return compiled((joined + parts[-1]).replace("</signals>", "</signals>" + records, 1))


def lines_of(town, lines):
    """The road, lane and x of each."""
    return sorted((*name, round(x)) for name, x in zip(named_lanes(town, lines["lane"]), lines["x"], strict=True))


@pytest.mark.parametrize(("orientation", "lanes"), [("+", [-2, -1]), ("-", [1, 2]), ("none", [-2, -1, 1, 2])])
def test_a_sign_governs_each_lane_that_it_faces_once(orientation, lanes):
    found = town_of(road(lanes=FOUR_LANES, signals=signal(206, 100, orientation=orientation)))
    assert lines_of(found, found.stop_lines) == [(1, number, 100) for number in lanes]
    (sign,) = found.signals
    assert (sign["x"], sign["y"]) == pytest.approx((100, 8), abs=0.01)


def test_references_at_several_depths_of_a_junction_are_one_line_at_its_entrance():
    found = fork(signal(206, 195, lanes=(0, 0)), reference(7.7), "", reference(18.8))
    assert lines_of(found, found.stop_lines) == [(1, -1, 0)]


def test_a_sign_that_is_also_referred_to_from_the_junction_gives_one_line():
    found = fork(signal(206, 195), reference(0), "", reference(3))
    assert lines_of(found, found.stop_lines) == [(1, -1, -5)]


def test_a_light_for_one_way_through_a_junction_leaves_the_other_free():
    found = fork(signal(1000001, 195, lanes=(0, 0)), reference(3))
    assert lines_of(found, found.stop_lines) == [(2, -1, 0)]


def test_several_heads_over_a_lane_give_one_line_and_change_together():
    heads = [signal(1000011, 99, 1), signal(1000001, 100, 2), signal(1000002, 98, 3, lanes=(-1, -1))]
    found = town_of(road(signals="".join(heads)))
    assert found.stop_lines["signal"].tolist() == [b"2"]
    assert found.signals[["group", "phase"]].tolist() == [(0, 0)] * 3
    assert warned(found, "Kept one line", "signal 1", "signal 3")


def test_a_light_for_walkers_that_names_no_lane_stops_no_car():
    found = town_of(road(signals=signal(1000002, 100)))
    assert len(found.stop_lines) == 0
    assert warned(found, "no driving lane", "signal 1")


def test_stop_signs_a_block_apart_both_count():
    found = town_of(road(signals=signal(206, 100, 1) + signal(206, 130, 2)))
    assert lines_of(found, found.stop_lines) == [(1, -1, 100), (1, -1, 130)]


def test_a_painted_stop_governs_the_lane_under_it():
    paint = objects(("Stencil_STOP", 100, -5.25, 0), ("Stencil_STOP (2)", 20, 1.75, math.pi))
    found = town_of(road(lanes=FOUR_LANES, records=paint))
    assert lines_of(found, found.stop_lines) == [(1, -2, 100), (1, 1, 20)]
    assert set(found.stop_lines["kind"]) == {Signal.STOP_SIGN}
    assert len(set(found.stop_lines["signal"])) == 2  # although the file gives both the same id


def test_a_painted_stop_listed_under_another_road_is_found():
    beside = road(2, y=30, lanes=section(lane(-1)), records=objects(("Stencil_STOP", 50, -28.25, math.pi)))
    found = town_of(road(1), beside)
    assert lines_of(found, found.stop_lines) == [(1, 1, 50)]


def test_paint_before_a_stop_sign_is_the_same_stop():
    found = town_of(road(signals=signal(206, 100), records=objects(("Stencil_STOP", 95, -1.75, 0))))
    assert lines_of(found, found.stop_lines) == [(1, -1, 100)]
    assert found.signals["is_painted"].tolist() == [False, True]


def test_a_yield_sign_has_a_line_but_stops_nobody():
    found = town_of(road(signals=signal(205, 100)))
    assert len(found.stop_lines) == 0
    assert lines_of(found, found.sign_lines) == [(1, -1, 100)]
    assert found.sign_lines["kind"].tolist() == [Signal.YIELD_SIGN]


@pytest.mark.parametrize("name", ["Speed_40", "speed_40 (3)", "Speed_STATIC_40", "SppedLimit40Assembly"])
def test_carlas_speed_signs_are_in_km_per_hour_for_their_own_side(name):
    found = town_of(road(lanes=FOUR_LANES, records=objects((name, 100, 8, 3.1))))
    assert lines_of(found, found.sign_lines) == [(1, 1, 100), (1, 2, 100)]
    backward = lane_index(found, 1, 2)
    assert math.isnan(found.speed_limit(backward, 199))
    assert found.speed_limit(backward, 201) == pytest.approx(40 * KMH)
    assert math.isnan(found.speed_limit(lane_index(found, 1, -1), 201))


def test_a_sign_overrides_the_roads_record_until_the_next_sign():
    first = signal(274, 50, 1, extra='value="20" unit="mph"')
    second = signal(274, 10, 2, extra='value="70" unit="km/h"')
    found = fork(first, "", second, records='<type s="0" type="town"><speed max="15"/></type>')
    places = [(1, 40), (1, 60), (2, 1), (3, 5), (3, 15), (5, 100)]
    limits = [found.speed_limit(lane_index(found, number, -1), s) for number, s in places]
    assert limits == pytest.approx([15, 20 * MPH, 20 * MPH, 20 * MPH, 70 * KMH, 20 * MPH])


def test_a_side_road_does_not_lower_the_limit_of_the_road_that_it_joins():
    parts = case("control_merge").split("<signals></signals>")
    signs = [signal(274, 0, 1, extra='value="90"'), "", "", signal(274, 190, 2, extra='value="30"'), "", ""]
    found = compiled("".join(f"{part}<signals>{sign}</signals>" for part, sign in zip(parts, signs, strict=True))[:-19])
    assert found.speed_limit(lane_index(found, 5, -1), 1) == pytest.approx(30 * KMH)
    assert found.speed_limit(lane_index(found, 3, -1), 1) == pytest.approx(90 * KMH)


def test_records_of_roads_and_lanes_in_both_directions():
    own = '<speed sOffset="250" max="10" unit="km/h"/>'
    records = '<type s="0"><speed max="25" unit="mph"/></type><type s="100"><speed max="no limit"/></type>'
    found = town_of(road(lanes=section(lane(1), lane(-1, records=SOLID + own)), records=records))
    forward = [found.speed_limit(lane_index(found, 1, -1), s) for s in (0, 150, 260)]
    backward = [found.speed_limit(lane_index(found, 1, 1), s) for s in (0, 190, 210)]
    assert forward == pytest.approx([25 * MPH, math.nan, 10 * KMH], nan_ok=True)
    assert backward == pytest.approx([math.nan, math.nan, 25 * MPH], nan_ok=True)


def test_everything_moves_with_a_far_away_map():
    crosswalk = '<object type="crosswalk" s="9" t="0" length="3" width="7"/></objects>'
    records = objects(("Speed_30", 10, -5, 0)).replace("</objects>", crosswalk)
    found = town_of(road(x=455_000, y=5_297_000, signals=signal(206, 20), records=records))
    for places in (found.signals, found.sign_lines, found.stop_lines):
        assert np.hypot(places["x"] - 455_000, places["y"] + 5_297_000).max() < 25
    assert found.crosswalks["corners"].mean((0, 1)) == pytest.approx([455_009, -5_297_000], abs=0.01)


def test_maps_show_counts_signals_and_lists_what_it_skipped(tmp_path, capsys):
    pytest.importorskip("carla")
    signs = [signal(1000001, 20, 1), signal(206, 60, 2), signal(276, 70, 3), signal(274, 80, 4), signal(206, "x", 5)]
    records = objects(("Stencil_STOP", 200, 1.75, 3.1), ("Speed_60", 9, -5, 0), ("Speed_bump", 5, 0, 0))
    lanes = section(lane(1), lane(-1), lane(-2, kind="tram"))
    path = write(tmp_path, road(lanes=lanes, signals="".join(signs), records=records), road(2, lanes=""))
    maps.main(["show", str(path), "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert [facts[key] for key in ("lights", "stop_signs", "painted_stops", "speed_limits")] == [1, 2, 1, [60]]
    places = ["road 2", "object 1", "road 1", "type 276", "signal 4", "signal 5"]
    assert [warning.rpartition(": ")[2] for warning in facts["warnings"]] == [f"{place}." for place in places]
    maps.main(["show", str(path)])
    printed = capsys.readouterr().out
    assert "0 junctions, 1 traffic light, 0 crosswalks" in printed
    assert "2 stop signs (1 of them painted), 0 yield signs, 1 speed sign\n  speed limits: 60 km/h" in printed
    listed = printed.partition("warnings:")[2].split()
    assert " ".join(listed) == " ".join(f"- {warning}" for warning in facts["warnings"])


def test_the_picture_of_maps_show_has_the_crosswalks():
    crosswalk = '<objects><object type="crosswalk" s="9" t="0" length="3" width="7"/></objects>'
    pictures = [draw_map(town_of(road(length=30, records=records))) for records in ("", crosswalk)]
    assert [(picture == STOP_PAINT).all(2).sum() > 1000 for picture in pictures] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lights", "signs", "painted"), [("Town01", 36, 0, 0), ("Town03", 38, 0, 22), ("Town10HD", 17, 3, 3)]
)
def test_carlas_towns_have_their_lights_and_stops(name, lights, signs, painted, real_map):
    found = compiled(real_map(name).read_text())
    signals = found.signals
    is_stop = signals["kind"] == Signal.STOP_SIGN
    assert ((signals["kind"] == Signal.LIGHT).sum(), is_stop.sum()) == (lights, signs + painted)
    assert signals["is_painted"].sum() == painted
    assert len(set(found.stop_lines["signal"])) == lights + (signs or painted)  # Town10HD's paint is by its signs
    assert len(set(found.stop_lines[["lane", "kind"]].tolist())) == len(found.stop_lines)
