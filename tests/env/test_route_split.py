"""Training, validation and test drive different routes, and `evaluate` says when they do not."""

import itertools

import gymnasium as gym
import in_process
import pytest
import support

from carla_rl import evaluate
from carla_rl.env.config.files import load_task
from carla_rl.env.registration import shipped_tasks
from carla_rl.env.route_set import route_set_for
from carla_rl.env.route_split import SPLITS, split_groups, split_routes, stretches_of
from carla_rl.roads import catalog, routes
from carla_rl.runs.folder import RunPaths
from carla_rl.training.evaluator import Evaluator

OLD_POLICY = support.ROOT / "tests" / "stored" / "0.1.0" / "dsac" / "policies" / "best.safetensors"  # trained in Ring


def road(first, last, side=True):
    return {(number, side) for number in range(first, last + 1)}


def as_lists(split):
    return {name: numbers.tolist() for name, numbers in split.routes.items()}


def routes_drawn(env):
    env.reset(seed=0)
    return set(env.core.route_set.route_of(env.core.state.frenet).tolist())


def routes_of_mode(task, mode):
    traffic = {"traffic": {"vehicles": 0, "walkers": 0}} if task in ("Junction", "Roundabout", "Town") else {}
    return routes_drawn(gym.make_vec(f"CarlaRL/{task}-v1", 200, mode=mode, **traffic))


def test_routes_that_share_no_road_are_all_used():
    split = split_routes([road(10 * route, 10 * route + 9) for route in range(20)])
    counts = {"train": 13, "validation": 3, "test": 4}
    assert split.as_dict() == {**counts, "apart": True, "shared_road": 0, "generated": False}
    assert sorted(itertools.chain(*as_lists(split).values())) == list(range(20))


def test_routes_that_overlap_a_held_out_one_are_not_trained_on():
    stretches = [road(5 * route, 5 * route + 9) for route in range(40)]  # each shares half with the next
    split = split_routes(stretches)
    assert split.is_apart
    roads = [set().union(*(stretches[route] for route in split.routes[name])) for name in SPLITS]
    assert not any(one & other for one, other in itertools.combinations(roads, 2))


def test_the_two_sides_of_a_road_stay_together_where_there_is_enough():
    split = split_routes([road(10 * pair, 10 * pair + 9, side) for pair in range(10) for side in (True, False)])
    pairs = [set(split.routes[name] // 2) for name in SPLITS]
    assert not any(one & other for one, other in itertools.combinations(pairs, 2))


@pytest.mark.parametrize("stretches", [[road(0, 9), road(10, 19)], [road(0, 9 + extra) for extra in range(10)]])
def test_routes_that_are_too_few_or_too_alike_are_shared(stretches):
    split = split_routes(stretches)
    assert not split.is_apart
    assert as_lists(split) == {name: list(range(len(stretches))) for name in SPLITS}


def test_no_group_is_divided():
    assert sorted(as_lists(split_groups([[7, 1], [2, 8], [3, 9]])).values()) == [[1, 7], [2, 8], [3, 9]]
    assert as_lists(split_groups([[7, 1], [2, 8]])) == {name: [1, 2, 7, 8] for name in SPLITS}


def test_opposite_lanes_are_two_sides_of_the_same_road():
    town = catalog.load("Grid")
    east = stretches_of(routes.between(town, (30, 2, 0), (90, 2, 0)).points[:100], town)
    west = stretches_of(routes.between(town, (90, -2, 180), (30, -2, 180)).points[:100], town)
    assert {place for place, _ in east} & {place for place, _ in west}
    assert not east & west


def test_the_split_is_the_same_every_time():
    """Pinned, since a policy's test routes must stay out of its training in every later release."""
    town = catalog.load("Grid")
    split = route_set_for.__wrapped__(load_task("Straight-v1"), town).split(town)
    assert as_lists(split) == {"train": [5, 6, 7, 8, 9, 11, 12, 13], "validation": [0, 1], "test": [2, 3, 4]}


@pytest.mark.parametrize("task", [name for name in shipped_tasks() if name not in ("Crossing", "Drive")])
def test_the_modes_draw_different_routes(task):
    drawn = [routes_of_mode(task, mode) for mode in SPLITS]
    assert not any(one & other for one, other in itertools.combinations(drawn, 2))


def test_eval_is_the_former_name_of_test():
    assert routes_of_mode("Curve", "eval") == routes_of_mode("Curve", "test")


def test_crossing_shares_only_the_junctions_that_four_cars_need():
    """Grid has too few of those to hold any out."""
    drawn = []
    for mode in SPLITS:
        env = gym.make_vec("CarlaRL/Crossing-v1", 400, mode=mode)
        env.reset(seed=0)
        state = env.core.state
        cars = (state.agent_id > 0).reshape(-1, 4).sum(1)
        assert set(cars) == {2, 3, 4}
        drawn.append(set(map(tuple, state.junction_centre)))
        four_arms = set(map(tuple, state.junction_centre[::4][cars == 4]))
    for one, other in itertools.combinations(drawn, 2):
        assert one & other == four_arms
    assert not env.core.route_set.split(env.core.town).is_apart


def test_a_run_trains_and_validates_on_their_own_routes(tmp_path):
    run = in_process.InProcessRun(
        {"task": load_task("Curve", {"obs": "vector"}).as_dict(), "sim": "builtin", "device": "cpu", "steps": 1000}
    )
    assert routes_drawn(run.resolved.env_spec.open(0, None, 100)) <= routes_of_mode("Curve", "train")
    evaluator = Evaluator(run.resolved.evaluator_config(), run.shared, RunPaths(tmp_path), lambda **_: None)
    assert routes_drawn(evaluator._suite.vector_env()) <= routes_of_mode("Curve", "validation")


ONE_ROUTE = 'task.listed_routes=[{town = "Grid", start = [30, 2, 0], goal = [200, 2, 0]}]'


@pytest.mark.parametrize(
    ("arguments", "apart", "notice"),
    [
        (["expert"], True, "3 for testing, apart from the 8 for training; they share 0% of their road"),
        (["expert", "--set", ONE_ROUTE], False, "not apart from training: the town has too few"),
        (["expert", "--task", "Straight-v0"], False, "not apart from training: the task holds none out"),
        ([OLD_POLICY, "--task", "Straight", "--town", "Ring"], False, "not apart from the policy's training"),
        ([OLD_POLICY, "--task", "Straight", "--town", "Grid"], True, "for testing, apart from"),
        (["expert", "--task", "Drive"], True, "City: generated from other seeds than those for training"),
    ],
    ids=["apart", "too few", "version 0", "policy of version 0", "in another town", "generated"],
)
def test_evaluate_says_whether_the_routes_are_apart(arguments, apart, notice):
    assert notice in in_process.output_of(evaluate, *arguments, "--episodes", 1)
    assert in_process.scores(*arguments, "--episodes", 1)["routes_apart"] == apart
