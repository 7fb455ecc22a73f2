"""Models of Stable-Baselines3 score as they do in its own wrappers, or the cause is named."""

import random
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import support
import torch

from carla_rl import CarlaRLError, evaluate_policy
from carla_rl.evaluation.record import read_evaluation
from carla_rl.runs.env_spec import env_spec_from
from carla_rl.runs.seeds import SeedSet

pytestmark = pytest.mark.slow

EPISODES = 2
STEPS = 15
TASK = {"task": "Straight", "episodes": EPISODES, "settings": {"task.max_steps": STEPS}, "trust_code": True}
PENDULUM = {"env": "Pendulum-v1", "episodes": EPISODES, "trust_code": True}
ON_POLICY = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
OFF_POLICY = {"buffer_size": 100, "learning_starts": 20, "batch_size": 4}


@pytest.fixture(scope="module")
def sb3():
    return pytest.importorskip("stable_baselines3")


@pytest.fixture(scope="module")
def vec(sb3):
    return sb3.common.vec_env


def driving(**settings):
    return lambda: gym.make("CarlaRL/Straight-v1", mode="test", max_steps=STEPS, **{"obs": "vector", **settings})


def trained(algorithm, env, policy="MlpPolicy", **options):
    """With large weights, so that its actions depend on what it sees."""
    model = algorithm(policy, env, seed=0, device="cpu", **options).learn(24)
    if hasattr(model.policy, "action_net"):
        model.policy.action_net.weight.data *= 30
    return model


def in_sb3s_loop(model, env=None):
    """The mean return in the model's own wrappers, on our test seeds."""
    venv = model.get_env()
    first_seed = env_spec_from({"env": {"id": env}}).seed(SeedSet.TEST, 0) if env else SeedSet.TEST.first(0)
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    total = 0.0
    for number in range(EPISODES):
        venv.seed(first_seed + number)
        observation = venv.reset()
        state = None
        done = [False]
        while not done[0]:
            action, state = model.predict(observation, state, deterministic=True)
            observation, reward, done, _ = venv.step(action)
            total += float(reward[0])
    return pytest.approx(total / EPISODES, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("PPO", {"obs": "bev"}, {"policy": "MultiInputPolicy", **ON_POLICY}),
        ("PPO", {}, {"use_sde": True, "policy_kwargs": {"activation_fn": torch.nn.ELU}, **ON_POLICY}),
        ("A2C", {"actions": "discrete"}, {}),
        ("SAC", {}, OFF_POLICY),
        ("TD3", {}, OFF_POLICY),
        ("DDPG", {}, OFF_POLICY),
        ("DQN", {"actions": "discrete"}, OFF_POLICY),
        ("RecurrentPPO", {}, {"policy": "MlpLstmPolicy", **ON_POLICY}),
        ("TQC", {}, OFF_POLICY),
    ],
)
def test_each_algorithm_as_a_zip_and_in_memory(sb3, name, settings, options, tmp_path):
    algorithm = getattr(sb3, name, None) or getattr(pytest.importorskip("sb3_contrib"), name)
    model = trained(algorithm, driving(**settings)(), **options)
    model.save(tmp_path / "model")
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    result = evaluate_policy(tmp_path / "model.zip", **TASK)
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before
    assert (result["return_mean"], result["warnings"]) == (in_sb3s_loop(model), [])
    assert evaluate_policy(model, episodes=EPISODES) == evaluate_policy(model.policy, **TASK) == result


def test_her_on_parking_needs_no_environment_to_load(sb3, tmp_path):
    env = gym.make("CarlaRL/Park-v1", mode="test", max_steps=STEPS)
    model = trained(sb3.SAC, env, "MultiInputPolicy", replay_buffer_class=sb3.HerReplayBuffer, **OFF_POLICY)
    model.save(tmp_path / "her")
    result = evaluate_policy(tmp_path / "her.zip", **{**TASK, "task": None})
    assert (result["task"], result["return_mean"]) == ("Park", in_sb3s_loop(model))


@pytest.mark.parametrize(("name", "options"), [("PPO", ON_POLICY), ("SAC", OFF_POLICY)])
def test_vec_normalize_is_applied_or_asked_for(sb3, vec, name, options, tmp_path):
    env = vec.VecNormalize(vec.DummyVecEnv([driving()]), norm_reward=False)
    model = trained(getattr(sb3, name), env, **options)
    model.save(tmp_path / "model")
    env.save(tmp_path / "other.pkl")
    expected = in_sb3s_loop(model)
    assert evaluate_policy(model, **TASK)["return_mean"] == expected

    for without in (tmp_path / "model.zip", type(model).load(tmp_path / "model")):
        with pytest.raises(CarlaRLError, match=r"trained with VecNormalize.*--vec-normalize"):
            evaluate_policy(without, **TASK)
        for statistics in (tmp_path / "other.pkl", env):
            assert evaluate_policy(without, vec_normalize=statistics, **TASK)["return_mean"] == expected
        assert evaluate_policy(without, vec_normalize="none", **TASK)["return_mean"] != expected

    env.save(tmp_path / "vecnormalize.pkl")
    assert evaluate_policy(tmp_path / "model.zip", out=tmp_path / "out", **TASK)["return_mean"] == expected
    assert read_evaluation(tmp_path / "out")["policy"]["vec_normalize"] == str(tmp_path / "vecnormalize.pkl")


def test_normalised_rewards_alone_need_no_statistics(sb3, vec, tmp_path):
    model = trained(sb3.PPO, vec.VecNormalize(vec.DummyVecEnv([driving()]), norm_obs=False), **ON_POLICY)
    model.save(tmp_path / "model")
    assert evaluate_policy(tmp_path / "model.zip", **TASK) == evaluate_policy(model, **TASK)


@pytest.mark.parametrize("order", ["stack", "normalise, stack", "stack, normalise", "gymnasium", "images"])
def test_stacked_frames(sb3, vec, order, tmp_path):
    make = driving(obs="bev") if order == "images" else driving()
    env = vec.DummyVecEnv([(lambda: gym.wrappers.FrameStackObservation(make(), 3)) if order == "gymnasium" else make])
    for step in order.replace("images", "stack").split(", "):
        if step == "stack":
            env = vec.VecFrameStack(env, 3)
        elif step == "normalise":
            env = vec.VecNormalize(env, norm_reward=False)
    model = trained(sb3.PPO, env, "MultiInputPolicy" if order == "images" else "MlpPolicy", **ON_POLICY)
    model.save(tmp_path / "ppo_24_steps")
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().save(tmp_path / "ppo_vecnormalize_24_steps.pkl")
    result = evaluate_policy(tmp_path / "ppo_24_steps.zip", **TASK)
    assert result["return_mean"] == in_sb3s_loop(model)
    assert "the last 3" in result["warnings"][0]


class Pictures(gym.Env):
    """Channels last. It pays the action, so any change to what the policy sees shows in the return."""

    observation_space = gym.spaces.Box(0, 255, (36, 40, 3), np.uint8)
    action_space = gym.spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step([0])[0], {}

    def step(self, action):
        return self.np_random.integers(0, 256, (36, 40, 3), np.uint8), float(action[0]), False, False, {}


@pytest.mark.parametrize("frames", [1, 2])
def test_images_with_their_channels_last(sb3, vec, frames, tmp_path, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Pictures-v0", gym.envs.registration.EnvSpec("Pictures-v0", Pictures, max_episode_steps=5)
    )
    env = vec.VecFrameStack(vec.DummyVecEnv([lambda: gym.make("Pictures-v0")]), frames)
    model = trained(sb3.PPO, env, "CnnPolicy", **ON_POLICY)
    model.save(tmp_path / "model")
    result = evaluate_policy(tmp_path / "model.zip", env="Pictures-v0", episodes=EPISODES, trust_code=True)
    assert result["return_mean"] == in_sb3s_loop(model, "Pictures-v0")


def test_what_a_wrapper_changed_is_named(sb3, vec):
    bounds = np.float32([-1]), np.float32([1])
    rescaled = trained(sb3.PPO, gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), *bounds), **ON_POLICY)
    with pytest.raises(CarlaRLError, match="If a wrapper changed them"):
        evaluate_policy(rescaled, **PENDULUM)
    with pytest.raises(CarlaRLError, match="--env for another environment"):
        evaluate_policy(rescaled)
    normalised = trained(sb3.PPO, gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")), **ON_POLICY)
    assert "If a wrapper scaled them" in evaluate_policy(normalised, **PENDULUM)["warnings"][0]


class Exported(torch.nn.Module):
    """PPO's policy also returns its values and log-probabilities."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation):
        return self.network(observation, deterministic=True)


@pytest.mark.parametrize(("name", "env"), [("PPO", None), ("SAC", "Pendulum-v1"), ("PPO", "CartPole-v1")])
def test_sb3s_export_to_onnx(sb3, name, env, tmp_path):
    pytest.importorskip("onnxruntime")
    options = ON_POLICY if name == "PPO" else OFF_POLICY
    model = trained(getattr(sb3, name), gym.make(env) if env else driving()(), **options)
    network = Exported(model.policy if name == "PPO" else model.policy.actor).eval()
    example = torch.zeros(1, *model.observation_space.shape)
    torch.onnx.export(network, (example,), tmp_path / "model.onnx", input_names=["input"], dynamo=False)
    result = evaluate_policy(tmp_path / "model.onnx", **({**PENDULUM, "env": env} if env else TASK))
    assert result["return_mean"] == in_sb3s_loop(model, env)


def test_the_example(sb3, tmp_path):
    script = support.ROOT / "examples" / "sb3_baseline.py"
    done = subprocess.run([sys.executable, script, "64", "2"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    record = read_evaluation(tmp_path / "runs" / "sb3-ppo")
    assert (record["name"], record["task"], record["scores"]["episodes"]) == ("SB3 PPO", "Straight", 2)
    assert list((tmp_path / "runs" / "sb3-ppo").glob("*.mp4"))
    assert evaluate_policy(tmp_path / "sb3_ppo.zip", episodes=2, trust_code=True) == record["scores"]
