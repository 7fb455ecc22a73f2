"""Several learning cars: the task, its PettingZoo form, and MADDPG."""

import dataclasses
import warnings

import gymnasium as gym
import numpy as np
import pytest
import support
import torch
from in_process import InProcessRun
from pettingzoo.test import parallel_api_test, parallel_seed_test
from small_agents import agent, batch_for, learn, space_spec_of

import carla_rl
from carla_rl.agents.networks.inputs import Inputs
from carla_rl.agents.replay.buffer import NStepSampler, ReplayBuffer, Transitions
from carla_rl.agents.replay.samplers import JointSampler
from carla_rl.agents.spaces import Field
from carla_rl.env.config.files import read_task
from carla_rl.env.expert import TrafficBlindExpert
from carla_rl.runs.replay_archive import ReplayBufferStore

PAIR = dataclasses.replace(space_spec_of(Field("observation", (3,))), agents=2)


def play(env, driver, seed):
    """Each car's last info, and whether it terminated."""
    (observations, _) = env.reset(seed=seed)
    last = {}
    while env.agents:
        observations, _, terminated, _, infos = env.step(driver(observations))
        assert all(seen in env.observation_space(agent) for agent, seen in observations.items())
        last |= {agent: (info, terminated[agent]) for agent, info in infos.items()}
    return last


@pytest.mark.parametrize("obs", ["vector", "bev"])
def test_it_passes_pettingzoos_tests(obs):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "the reset options")  # PettingZoo's test passes a made-up one
        parallel_api_test(carla_rl.parallel_env(obs=obs, intersection={"min_cars": 4}), 300)
        warnings.filterwarnings("ignore", "No agents present but not all")  # an episode has two to four of them
        parallel_api_test(env := carla_rl.parallel_env(obs=obs), 300)
        parallel_seed_test(lambda: carla_rl.parallel_env(obs=obs))
    assert env.state() in env.state_space


def test_cars_that_take_turns_get_through_and_cars_that_ignore_one_another_collide():
    env = carla_rl.parallel_env(mode="eval")
    careful = [play(env, carla_rl.Expert(env), seed) for seed in range(12)]
    assert {len(cars) for cars in careful} == {2, 3, 4}
    assert all(info["is_success"] and not terminated for cars in careful for info, terminated in cars.values())
    heedless = [
        [(info["ending"], ended) for info, ended in play(env, TrafficBlindExpert(env), s).values()] for s in range(20)
    ]
    assert sum(cars.count(("collision", True)) >= 2 for cars in heedless) >= 16
    assert ("halted", False) in {car for cars in heedless for car in cars}


def test_an_episode_succeeds_only_if_every_car_does():
    def one_stands(env):
        expert = carla_rl.Expert(env)
        return lambda seen: np.where((env.core.state.agent_id == 3)[:, None], (-1, 0), expert(seen))

    assert support.expert_scores("Crossing", "Grid", 12)["endings"] == {"goal": 12}
    endings = (result := support.expert_scores("Crossing", "Grid", 12, driver=one_stands))["endings"]
    assert (endings.keys(), result["success_rate"]) == ({"goal", "blocked"}, endings["goal"] / 12)


def test_on_a_server_every_car_ends_as_on_the_built_in_simulator(lite):
    """The crashes include grazes: in seed 6 the boxes overlap by 10 cm. In 6, 8 and 12 the first car is no party."""
    server = lite()
    served, own = (carla_rl.parallel_env(town="Grid", **where) for where in ({"server": server.address}, {}))
    crashes = [(TrafficBlindExpert, seed) for seed in (1, 6, 8, 11, 12)]
    for driver, seed in ((carla_rl.Expert, 0), *crashes, (carla_rl.Expert, 2)):
        there, here = (
            {car: end[0]["ending"] for car, end in play(env, driver(env), seed).items()} for env in (served, own)
        )
        assert there == here
    served.close()
    support.assert_left_clean(server.port)


def test_misuse_is_explained():
    with pytest.raises(carla_rl.CarlaRLError, match="parallel_env"):
        gym.make("CarlaRL/Crossing-v0")
    with pytest.raises(carla_rl.CarlaRLError, match="one learning car"):
        carla_rl.parallel_env("Straight")
    (env := carla_rl.parallel_env()).reset(seed=0)
    for actions in ({"car_0": [0, 0]}, np.zeros((4, 2))):
        with pytest.raises(carla_rl.CarlaRLError, match="for each of car_0"):
            env.step(actions)


def test_replay_holds_only_cars_in_play_and_keeps_each_junctions_cars_together(tmp_path):
    values = {"task": read_task("Crossing"), "algo": "maddpg", "actors": 1, "device": "cpu", "collect": {"num_envs": 3}}
    run = InProcessRun(values)
    shared = run.shared
    actor = run.open_actor()
    expert = carla_rl.Expert(actor._env)
    actor._select_actions = lambda: (expert(), expert(), None)  # the action to take, the one to store, and no label
    for _ in range(400):
        actor.step()
    assert set(actor.metrics["success_rate"]) == {1}
    index = ReplayBufferStore(tmp_path).save(shared.replay, 1, True)
    ReplayBufferStore(tmp_path).load(resumed := ReplayBuffer(run.resolved.space_spec, 20_000, 1, 8), index, pytest.fail)
    for replay in (shared.replay, resumed):
        drawn = replay.sample(2000, np.random.default_rng(0), JointSampler(NStepSampler(n_step=3)))
        own = drawn.observation["observation"]
        others = drawn.others["observation"]["observation"]
        assert (own[:, -4:].sum(1) == 1).all()
        assert np.array_equal(own[:, -4:], drawn.next_observation["observation"][:, -4:])
        playing = others[:, :, -4:].any(2)
        assert ((others[:, :, -4:].argmax(2) - own[:, -4:].argmax(1)[:, None]) % 4 == [1, 2, 3])[playing].all()
        # Whoever is nearest to a car has that car at the same distance.
        gaps = np.hypot(*others[:, :, 34:66].reshape(2000, 3, 4, 8)[..., 2:4].transpose(3, 0, 1, 2)).reshape(2000, -1)
        assert (np.abs(gaps - np.hypot(own[:, 36], own[:, 37])[:, None]).min(1) < 1e-4).all()


def game(rng, count=256):
    """One step. Each agent has a cue, and is paid if its action is half its cue, less what the other's is off by."""
    cues, actions, agent_index = *rng.uniform(-1, 1, (2, 2, count)).astype("f4"), rng.integers(2, size=count)
    seen = [{"observation": np.stack([cues[i], agent_index == i, agent_index != i], 1).astype("f4")} for i in range(2)]
    theirs = {"observation": seen[1]["observation"][:, None]}
    sign = 1 - 2 * agent_index  # the two agents want opposite things
    reward = -np.abs(actions[0] - sign * cues[0] / 2) - actions[1]
    others = {"observation": theirs, "action": actions[1][:, None, None], "next_observation": theirs}
    return Transitions(seen[0], actions[0][:, None], reward, np.ones(count, bool), seen[0], np.ones(count), others)


@pytest.mark.parametrize("separate", [False, True])
def test_central_critics_learn_what_the_others_action_does_and_each_agent_its_own_policy(separate):
    made = agent("maddpg", PAIR, learning_rate=1e-2, network={"width": 32, "separate": separate})
    rng = np.random.default_rng(0)
    for update in range(500):
        learn(made, game(rng), update / 500)
    cues = torch.linspace(-0.9, 0.9, 19)
    for agent_index in range(2):
        seen = torch.stack([cues, torch.full((19,), 1.0 - agent_index), torch.full((19,), float(agent_index))], 1)
        assert (made.policy(Inputs((), seen))[:, 0] - (1 - 2 * agent_index) * cues / 2).abs().mean() < 0.07
    q, _ = made.estimate(torch.tensor([[0.0, 1, 0], [0.8, 0, 1]]), torch.tensor([[0.0], [-0.4]]))
    assert q.tolist() == pytest.approx([0.4, 0], abs=0.1)


def test_the_target_takes_the_others_target_actions_and_ignores_an_absent_agent():
    made = agent("maddpg", PAIR, gamma=0.9)
    rng = np.random.default_rng(0)
    with torch.no_grad():
        made.target_policy.actor.layers[-1].bias += 0.5
    drawn = game(rng, 8)._replace(terminated=np.zeros(8, bool))
    drawn.others["observation"]["observation"][:4, :, 1:] = 0
    own = torch.tensor(drawn.observation["observation"])
    other = torch.tensor(drawn.others["observation"]["observation"][:, 0])
    acting = (torch.arange(8) >= 4)[:, None]
    joined = torch.cat([own, other * acting, made.target_policy.actor(other) * acting], 1)
    expected = torch.tensor(drawn.reward) + 0.9 * made.target_critics(joined, made.target_policy.actor(own))[0, :, 0]
    batch = batch_for(made, drawn)
    assert torch.allclose(made.critic_loss(batch, *made.encode(batch)).target[0], expected.float(), atol=1e-6)
