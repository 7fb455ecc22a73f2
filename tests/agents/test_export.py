"""Exporting policies as ONNX."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import support
import torch
from gymnasium import spaces

import carla_rl
from carla_rl import CarlaRLError, export
from carla_rl.agents.config import AgentConfig
from carla_rl.agents.networks.actors import PolicyNetwork
from carla_rl.agents.policy.onnx_export import to_onnx
from carla_rl.agents.policy.policy import Policy
from carla_rl.agents.policy.spec import PolicySpec
from carla_rl.agents.spaces import SpaceSpec
from carla_rl.env.config.files import load_task
from carla_rl.runs.env_spec import TaskEnvSpec


def untrained_policy(space_spec, algo="dsac", **observation_config):
    torch.manual_seed(0)
    policy_spec = PolicySpec.of(algo, space_spec, AgentConfig.parse({"observation": observation_config}))
    return Policy(PolicyNetwork(policy_spec).requires_grad_(False), policy_spec, {"steps": 0})


def test_a_run_is_exported_and_other_files_are_left_alone(finished_run, tmp_path):
    assert support.command("export", finished_run, "--onnx", tmp_path / "a b.onnx").stderr == ""
    policy = carla_rl.load_policy(finished_run)
    session = onnxruntime.InferenceSession(tmp_path / "a b.onnx")
    observations = np.array(support.drive(gym.make("CarlaRL/Straight-v0", obs="vector"), policy, 0)[0])
    assert np.abs(session.run(["action"], {"observation": observations})[0] - policy(observations)).max() < 1e-4
    with pytest.raises(CarlaRLError, match=r"is no \.onnx file"):
        export.main([str(finished_run), "--onnx", str(finished_run / "run.json")])


def test_the_model_takes_raw_images():
    policy = untrained_policy(TaskEnvSpec(load_task("Town")).space_spec())
    envs = gym.make_vec("CarlaRL/Town-v0", 9)
    session = onnxruntime.InferenceSession(to_onnx(policy))
    observations = envs.reset(seed=0)[0]
    assert policy(observations).std(0).min() > 1e-3
    for rows in (np.s_[:1], np.s_[:]):
        batch = {key: value[rows] for key, value in observations.items()}
        assert np.abs(session.run(None, batch)[0] - policy(batch)).max() < 1e-4


@pytest.mark.parametrize("with_numbers", [True, False])
def test_the_model_includes_history_normalization_and_action_bounds(with_numbers):
    numbers = {"n": spaces.Box(-9, 9, (2, 2))} if with_numbers else {}
    space = spaces.Dict({"picture": spaces.Box(0, 255, (20, 24, 3), np.uint8), **numbers}, seed=0)
    space_spec = SpaceSpec.of(space, spaces.Box(np.float32([0, -3]), np.float32([5, -1])), {})
    policy = untrained_policy(space_spec, "td3", history=3, spacing="doubling", normalise=True)
    policy._network.encoder.normaliser.moments += torch.tensor([[1.0], [20.0]])
    session = onnxruntime.InferenceSession(to_onnx(policy))
    observations = [space.sample() for _ in range(6)]
    back = json.loads(session.get_modelmeta().custom_metadata_map["carla_rl"])["steps_back"]
    inputs = {key: np.stack([observations[-1 - steps][key] for steps in back])[None] for key in space}
    assert np.abs(session.run(None, inputs)[0] - [policy(each) for each in observations][-1]).max() < 1e-4
