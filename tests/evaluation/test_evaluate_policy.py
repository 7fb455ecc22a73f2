"""`evaluate_policy`, and `evaluate` on Python code and ONNX files. test_sb3_policies.py has Stable-Baselines3's."""

import base64
import json
import os
import pickle
import threading
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import support
import torch
from in_process import output_of, scores

import carla_rl
from carla_rl import CarlaRLError, evaluate, evaluate_policy
from carla_rl.env.action_sets import GRID
from carla_rl.evaluation import envs
from carla_rl.evaluation.record import read_evaluation
from carla_rl.review.run_reader import RunReader
from carla_rl.roads import catalog
from carla_rl.roads.leaderboard.route_file import as_xml
from carla_rl.runs.policy_files import find_policy
from carla_rl.runs.seeds import SeedSet
from carla_rl.scenarios.generator import generate
from carla_rl.training.runtime import resources

SHORT = {"task": "Straight", "obs": "vector", "episodes": 3, "settings": {"task.max_steps": 20}}
SIZE = 70  # of the vector
RAMP = """
class Ramp:
    def __init__(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        print("step")
        return [self.steps / 20, 0.0]
"""


def straight_on(observation):
    return [0.5, 0.0]


def assert_same(result, expected, tolerance=1e-4):
    """But for rounding, which differs between libraries."""
    for key in ("task", "task_version", "episodes", "success_rate", "endings"):
        assert result[key] == expected[key], key
    for key in ("return_mean", "kilometres"):
        assert result.get(key, 0) == pytest.approx(expected.get(key, 0), rel=tolerance), key


def test_our_policy_scores_the_same_however_it_is_given(monkeypatch):
    policy = carla_rl.load_policy("Straight")

    class Model:
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            assert deterministic
            return policy(observation), None

    expected = scores("Straight", "--episodes", 2, "--seed", 4)
    assert expected["success_rate"] == 1
    for same in ("Straight", find_policy("Straight"), policy):
        assert evaluate_policy(same, episodes=2, seed=4) == expected
    monkeypatch.setattr(envs, "MAX_WORLDS", 1)  # a network rounds differently in a batch of another size
    one_by_one = evaluate_policy(policy, episodes=2, seed=4)
    assert_same(one_by_one, expected, tolerance=1e-3)
    for foreign in (lambda observation: policy(observation), Model()):
        assert evaluate_policy(foreign, task="Straight", episodes=2, seed=4) == one_by_one


class Ramp:
    def __init__(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return [self.steps / 20, 0.0]


class RampWithReset(Ramp):
    def reset(self):
        self.steps = 0


class RampInState:
    def predict(self, observation, state, episode_start, deterministic):
        assert episode_start.tolist() == [state is None]
        steps = (state or 0) + 1
        return np.array([steps / 20, 0.0]), steps


class RampForBatches:
    def predict(self, observations, state=None, episode_start=None, deterministic=False):
        steps = np.where(episode_start, 0, state) + 1 if state is not None else np.ones(len(observations))
        return np.stack([steps / 20, 0 * observations[:, 0]], axis=1), steps


def test_a_policy_with_a_memory_scores_as_in_a_loop_of_ones_own():
    env = gym.make("CarlaRL/Straight-v1", mode="test", obs="vector", max_steps=20)
    returns = []
    steps = 0
    for number in range(3):
        rewards = support.drive(env, Ramp(), SeedSet.TEST.first(0) + number)[1]
        returns.append(sum(rewards))
        steps += len(rewards)
    for policy in (Ramp, RampWithReset(), RampInState(), RampInState().predict, RampForBatches()):
        assert evaluate_policy(policy, **SHORT)["return_mean"] == pytest.approx(np.mean(returns), rel=1e-5)
    calls = []
    ramp = RampWithReset()

    def counting(observation):
        calls.append(observation)
        return ramp(observation)

    counting.reset = ramp.reset
    evaluate_policy(counting, **SHORT)
    assert len(calls) == steps


def test_each_car_of_a_world_has_its_own_memory_or_there_is_a_warning():
    options = {"task": "Crossing", "episodes": 1, "settings": {"task.max_steps": 10}}
    expected = evaluate_policy(RampInState(), **options)
    assert expected["warnings"] == []
    assert evaluate_policy(Ramp, **options) == evaluate_policy(RampWithReset(), **options) == expected
    assert evaluate_policy(straight_on, **options)["warnings"] == []
    assert "give a class" in evaluate_policy(Ramp(), **options)["warnings"][0]
    locked = RampWithReset()
    locked.lock = threading.Lock()
    with pytest.raises(CarlaRLError, match="cannot be copied"):
        evaluate_policy(locked, **options)


def test_it_prints_nothing_and_changes_nothing(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    torch.set_num_threads(2)
    before = dict(os.environ), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    try:
        evaluate_policy("Straight", episodes=1, settings={"task": {"max_steps": 2}})
        evaluate_policy(lambda observation: 0, env="CartPole-v1", episodes=1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert (dict(os.environ), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()) == before
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    evaluate_policy(straight_on, verbose=True, **SHORT)
    assert "3 episodes" in capfd.readouterr().out


def declaring(**spaces):
    return type("Declaring", (), {"__call__": lambda self, observation: 40, **spaces})()


def test_the_observation_and_the_actions_follow_declared_spaces():
    policy = declaring(observation_space=gym.spaces.Box(-10, 10, (SIZE,)), action_space=gym.spaces.Discrete(len(GRID)))
    result = evaluate_policy(policy, episodes=3, settings=SHORT["settings"])
    assert result == evaluate_policy(lambda observation: GRID[40], **SHORT)
    assert result == evaluate_policy(lambda observation: 40, actions="discrete", **SHORT)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda _: [0.1, 0.2, 0.3], {}, r"shape \(3,\). It must return one action of shape \(2,\)"),
        (lambda _: [[0.1, 0.2]], {}, r"shape \(1, 2\)"),
        (lambda _: [0.1, np.nan], {}, "NaN"),
        (lambda _: None, {}, "returned None"),
        (lambda _: (np.zeros(2), None), {}, "its first part alone"),
        (lambda _: 3, {}, "--actions discrete"),
        (lambda _: 63, {"actions": "discrete"}, r"the action 63. It must return one action in Discrete\(63\)"),
        (lambda _: 0.5, {"env": "CartPole-v1"}, "the action 0.5"),
        (lambda _: exit(3), {}, "SystemExit: 3"),
        (lambda observation: observation[0], {}, "KeyError: 0\nIt was given 'bev'.* --obs is bev"),
        (declaring(observation_space=gym.spaces.Box(-1, 1, (3,))), {}, rf"--obs vector: an array of shape \({SIZE},\)"),
        (declaring(action_space=gym.spaces.Discrete(63)), {"actions": "continuous"}, "Give --actions discrete"),
        (3, {}, "of type int"),
        ("Straight", {"obs": "vector"}, "trained with task.obs=bev"),
        ("Straight", {"vec_normalize": "statistics.pkl"}, "is for an SB3 model"),
        ("mine.py", {}, "as in mine.py:policy"),
        ("missing.onnx", {}, "no such file"),
        (straight_on, {"episode": 3}, "Did you mean 'episodes'"),
        (straight_on, {"help": True}, "unknown keyword"),
        (straight_on, {"episodes": 0}, "--episodes: must be a whole number"),
        (straight_on, {"trust_code": "no"}, "True or False"),
        (straight_on, {"settings": {"agent.batch_size": 1}}, r"only task\.\*"),
        (straight_on, {"settings": {"task": {"endings.max_offset": -1}}}, "max_offset must be"),
        (straight_on, {"out": "/dev/null/out"}, "cannot make the folder"),
    ],
)
def test_mistakes_are_named(policy, options, message):
    with pytest.raises(CarlaRLError, match=message):
        evaluate_policy(policy, **{"episodes": 1, **options})


def test_an_error_in_the_policy_shows_its_own_traceback_once():
    def divide(observation):
        return 1 / 0

    with pytest.raises(CarlaRLError) as caught:
        evaluate_policy(divide, **SHORT)
    message = str(caught.value)
    assert (message.count("Traceback"), message.count('File "'), message.count("return 1 / 0")) == (1, 1, 1)
    assert caught.value.__suppress_context__


def test_several_policies_are_named_recorded_and_reviewed(tmp_path):
    (tmp_path / "mine.py").write_text(RAMP)
    out = tmp_path / "out"
    flags = [f"{tmp_path}/mine.py:Ramp", "expert", "--episodes", 3, "--set", "task.max_steps=20", "--out", out]
    lines = output_of(evaluate, *flags, "--name", "My ramp", "--name", "Upper bound", "--json").splitlines()
    ramp = read_evaluation(out / "mine-Ramp")
    expert = read_evaluation(out / "expert")
    assert [ramp["scores"], expert["scores"]] == [json.loads(line) for line in lines]
    assert ramp["scores"] == evaluate_policy(Ramp, **SHORT)
    assert (ramp["name"], ramp["policy"]["kind"], ramp["task_version"]) == ("My ramp", "python", 1)
    assert ramp["towns"] == {"Grid": catalog.load("Grid").digest}
    assert ramp["test_set"] == expert["test_set"] == {"seed": 0, "episodes": 3, "routes": None, "repetitions": None}
    assert ramp["rules"] == expert["rules"]
    assert ramp["rules"]["task.max_steps"] == 20
    assert ramp["versions"]["carla_rl"] == carla_rl.__version__

    overview = RunReader(out / "mine-Ramp").overview()
    assert (overview["record"]["name"], overview["problems"], len(overview["evaluations"])) == ("My ramp", [], 1)
    table = output_of(evaluate, *flags).splitlines()[-3:]
    assert table[0].split()[:3] == ["task", "success", "return"]
    assert table[2].split()[:4] == ["expert", "Straight-v1", "100.0%", f"{expert['scores']['return_mean']:.1f}"]
    with pytest.raises(CarlaRLError, match="once for each policy"):
        output_of(evaluate, *flags, "--name", "Both")


def test_a_zip_is_not_unpickled_without_trust(tmp_path):
    marker = tmp_path / "unpickled"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    data = pickle.dumps(MakesFolder())
    (tmp_path / "statistics.pkl").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("data", json.dumps({"policy_class": {":serialized:": base64.b64encode(data).decode()}}))
    for source in (tmp_path / "model.zip", tmp_path / "model"):
        with pytest.raises(CarlaRLError, match="pass trust_code=True"):
            evaluate_policy(source)
    with pytest.raises(CarlaRLError, match="pass trust_code=True"):
        evaluate_policy(linear_onnx(tmp_path, [1], np.zeros((SIZE, 2))), vec_normalize=tmp_path / "statistics.pkl")
    assert not marker.exists()


def linear_onnx(folder, batch, weights, last="Identity"):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weights"], ["product"]), helper.make_node(last, ["product"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [*batch, weights.shape[0]])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [*batch, weights.shape[1]])],
        [onnx.numpy_helper.from_array(weights.astype(np.float32), "weights")],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "a.onnx")
    return folder / "a.onnx"


def random_weights(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape)


@pytest.mark.parametrize("batch", [[1], [2], ["batch"], []], ids=str)
def test_onnx_with_any_batch_axis(batch, tmp_path):
    weights = random_weights(SIZE, 2)
    result = evaluate_policy(linear_onnx(tmp_path, batch, weights), episodes=3, settings=SHORT["settings"])
    assert_same(result, evaluate_policy(lambda observation: observation @ weights, **SHORT))


def test_onnx_outputs_that_are_not_yet_actions(tmp_path):
    logits = random_weights(SIZE, len(GRID))
    result = evaluate_policy(linear_onnx(tmp_path, ["batch"], logits), **SHORT)
    assert_same(result, evaluate_policy(lambda observation: GRID[(observation @ logits).argmax()], **SHORT))

    weights = random_weights(3, 1)
    pendulum = {"env": "Pendulum-v1", "episodes": 1}
    result = evaluate_policy(linear_onnx(tmp_path, [1], weights, "Tanh"), **pendulum)
    assert_same(result, evaluate_policy(lambda observation: 2 * np.tanh(observation @ weights), **pendulum))
    assert "ends in tanh" in result["warnings"][0]

    with pytest.raises(CarlaRLError, match="NaN"):
        evaluate_policy(linear_onnx(tmp_path, [1], logits * np.nan), **SHORT)
    with pytest.raises(CarlaRLError, match=r"takes 'x' of shape \(3,\)(.|\n)*--env"):
        evaluate_policy(linear_onnx(tmp_path, [1], weights))


@pytest.mark.slow
def test_our_exports_know_their_task_and_history(tmp_path):
    from carla_rl import export, train

    history = support.settings(agent__observation__history=3, agent__observation__spacing="doubling")
    output_of(train, *support.TINY, "--task", "Curve", *history, "--serial", "--steps", 600, "--out", tmp_path / "run")
    # Town sees pixels. Once rounding has moved an edge by one of them, the two drives part a little.
    for source, tolerance in (("Town", 1e-2), (tmp_path / "run", 1e-5)):
        output_of(export, source, "--onnx", tmp_path / "policy.onnx")
        options = {"episodes": 3, "settings": {"task.max_steps": 50}}
        assert_same(evaluate_policy(tmp_path / "policy.onnx", **options), evaluate_policy(source, **options), tolerance)
    with pytest.raises(CarlaRLError, match=r"trained with task\.obs=vector"):
        evaluate_policy(tmp_path / "policy.onnx", obs="bev")


@pytest.fixture
def on_routes(tmp_path):
    specs = [generate(catalog.load("Grid"), number, ["HardBreakRoute"]).spec for number in range(3)]
    (tmp_path / "routes.xml").write_text(as_xml(specs))
    return {"routes": tmp_path / "routes.xml", "obs": "vector", "leaderboard": "off", "settings": SHORT["settings"]}


@pytest.mark.slow
def test_routes_with_a_closure_and_with_a_file(on_routes, tmp_path, monkeypatch, capfd):
    from carla_rl.evaluation.routes import suite

    monkeypatch.setattr(resources, "cores", lambda: 2)
    monkeypatch.setattr(suite, "METRES_FOR_A_WORKER", 1)
    locked = RampWithReset()
    locked.lock = threading.Lock()
    out = tmp_path / "out"
    other = evaluate_policy(lambda observation: locked.lock and [-1, 0], out=out, **on_routes)
    expected = evaluate_policy(locked, out=out, videos=1, **on_routes)
    assert expected["kilometres"] > other["kilometres"]  # the drives of the first were not taken for its own
    assert (expected["routes"], len(list(out.glob("*.mp4")))) == (3, 1)
    assert read_evaluation(out)["test_set"]["routes"]
    assert capfd.readouterr() == ("", "")

    (tmp_path / "mine.py").write_text(RAMP)
    assert evaluate_policy(f"{tmp_path}/mine.py:Ramp", verbose=True, out=out, **on_routes) == expected
    assert "with 2 workers" in capfd.readouterr().err
    assert (
        "include 3 earlier drives" in evaluate_policy(f"{tmp_path}/mine.py:Ramp", out=out, **on_routes)["warnings"][0]
    )


@pytest.mark.slow
def test_a_closure_drives_routes_on_a_server(on_routes, lite):
    result = evaluate_policy(lambda observation: [1, 0], servers=[lite().address], route_ids=[0], **on_routes)
    assert (result["simulator"], result["routes"]) == ("lite", 1)
    assert result["kilometres"] > 0
