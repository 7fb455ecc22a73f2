"""Goals: the task Park, and hindsight relabelling."""

import gymnasium as gym
import numpy as np
import pytest
import support
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from small_agents import space_spec_of
from support import settings

import carla_rl
from carla_rl import train
from carla_rl.agents.config import HindsightConfig
from carla_rl.agents.replay.buffer import NStepSampler, ReplayBuffer
from carla_rl.agents.replay.her import HERSampler
from carla_rl.agents.spaces import Field

GOALS = space_spec_of(*(Field(name, (1,)) for name in ("achieved_goal", "desired_goal")))


def test_it_follows_the_goal_convention_and_pays_only_for_parking():
    env = gym.make("CarlaRL/Park-v0").unwrapped
    check_env(env, skip_render_check=True)
    slowest = []
    for seed in range(8):
        seen, rewards, infos = support.drive(env, carla_rl.Expert(env), seed)
        achieved, desired = (np.stack([each[key] for each in seen[1:]]) for key in ("achieved_goal", "desired_goal"))
        assert env.compute_reward(achieved, desired, infos).tolist() == rewards == [0] * (len(rewards) - 1) + [1]
        assert env.compute_terminated(achieved, desired, infos).tolist() == [info["terminated"] for info in infos[1:]]
        assert (infos[-1]["ending"], infos[-1]["is_success"], infos[-1]["truncated"]) == ("goal", True, False)
        slowest.append(min(info["speed"] for info in infos))
    assert min(slowest) < -1


@pytest.mark.parametrize(
    ("change", "parked"),
    [
        *[((0.049, 0, 0, 0), 1), ((0.051, 0, 0, 0), 0), ((0, 0, 9.9, 0), 1), ((0, 0, 10.1, 0), 0)],
        *[((0, 0, 180, 0), 0), ((0, 0, 0, -0.049), 1), ((0, 0, 0, -0.051), 0)],
    ],
)
def test_parked_is_half_a_metre_ten_degrees_and_half_a_metre_a_second(change, parked):
    def goal(x, y, degrees, speed):
        return np.array([x, 0.8 + y, np.cos(np.radians(90 + degrees)), np.sin(np.radians(90 + degrees)), speed])

    assert gym.make("CarlaRL/Park-v0").unwrapped.compute_reward(goal(*change), goal(0, 0, 0, 0), {}) == parked


def test_a_lot_elsewhere_moves_the_car_and_looks_the_same_from_inside():
    here, there = (gym.make("CarlaRL/Park-v0", lot={"centre": at}).unwrapped for at in ((0, 0, 0), (5, 0, 180)))
    seen, moved = (env.reset(seed=0)[0] for env in (here, there))
    assert moved["desired_goal"] == pytest.approx(seen["desired_goal"], abs=1e-4)
    assert moved["achieved_goal"][:2] == pytest.approx(seen["achieved_goal"][:2], abs=1e-4)
    assert there.core.state.scene.ego["x"] == pytest.approx(5 - here.core.state.scene.ego["x"], abs=1e-3)


@pytest.mark.parametrize("served", [False, True])
def test_the_pedal_brakes_to_rest_and_then_reverses_until_the_lot_ends(served, request):
    env = gym.make("CarlaRL/Park-v0", server=request.getfixturevalue("lite")().address if served else None)
    pedals = iter([0.8] * 5 + [-0.8] * 200)
    _, rewards, infos = support.drive(env, lambda _: (next(pedals), 0), 0)
    speeds = [info["speed"] for info in infos]
    assert speeds[5] > 1.5
    assert 0 < speeds[6] < speeds[5]
    assert speeds[-1] < -2
    assert (infos[-1]["ending"], infos[-1]["terminated"], sum(rewards)) == ("off_route", True, 0)
    assert support.drive(env, carla_rl.Expert(env), 1)[2][-1]["is_success"]
    env.close()


@given(st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=8), st.integers(1, 4), st.booleans())
def test_a_new_goal_comes_from_the_same_episodes_future_with_its_reward_and_ending(episodes, n, terminates):
    """Episode e is at 100e + t after step t, and wants -1. Each step costs 0.25, and some end in a crash."""
    replay = ReplayBuffer(GOALS, 200, 1, 1)
    for number, (length, crashes) in enumerate(episodes):
        for step in range(length + 1):
            seen = {"achieved_goal": 100 * number + step, "desired_goal": -1}
            replay.shards[0].append(seen, 0, -0.25, crashes and step == length, step > 0)

    def judge(achieved, desired):
        return 1.0 * (achieved == desired)[:, 0], (achieved == desired)[:, 0] if terminates else None

    sampler = HERSampler(NStepSampler((0, 1), n, 0.5), HindsightConfig(relabel_fraction=0.7, horizon=6), judge)
    drawn = replay.sample(400, np.random.default_rng(0), sampler)
    goals = drawn.observation["desired_goal"]
    assert (goals == goals[:, :1]).all()
    assert np.array_equal(goals, drawn.next_observation["desired_goal"])
    assert (goals[:, 0] >= 0).mean() == pytest.approx(0.7, abs=0.08)
    for i, (at, goal) in enumerate(zip(drawn.observation["achieved_goal"][:, 0], goals[:, 0], strict=True)):
        length, crashes = episodes[int(at // 100)]
        left = length - at % 100
        away = goal - at
        assert goal == -1 or 1 <= away <= min(left, 6)
        met = 1 <= away <= n
        span = away if met and terminates else min(n, left)
        assert drawn.span[i] == span
        assert drawn.reward[i] == pytest.approx(-0.5 * (1 - 0.5**span) + (0.5 ** (away - 1) if met else 0))
        assert drawn.terminated[i] == ((met and terminates) or (crashes and span == left))


@pytest.mark.slow
def test_hindsight_solves_a_sparse_gymnasium_task_that_plain_replay_does_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT / "tests")
    rates = []
    for enabled in ("true", "false"):
        changes = settings(agent__hindsight__enabled=enabled, agent__gamma=0.9, agent__learning_rate=3e-3)
        changes += settings(eval__videos=0, eval__final_videos=0, eval__bias_episodes=0, collect__steps_per_update=3)
        out = tmp_path / enabled
        train.main(["--env", "toys:Reach-v0", "--serial", "--steps", "4000", "--out", str(out), *changes])
        rates.append(carla_rl.load_policy(out)._notes["validation"]["success_rate"])
    assert rates[0] >= max(0.8, rates[1] + 0.3)
    with pytest.raises(carla_rl.CarlaRLError, match="to have compute_reward"):
        train.main(
            ["--env", "toys:Reach-v0", *settings(agent__hindsight__enabled="true", env__options__judges="false")]
        )


def test_stable_baselines3_relabels_it():
    from stable_baselines3 import SAC, HerReplayBuffer

    env = gym.make("CarlaRL/Park-v0", max_steps=20)
    model = SAC(
        "MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=500, learning_starts=98, seed=0
    )
    assert model.learn(100).replay_buffer.sample(200).rewards.mean() > 0.1
