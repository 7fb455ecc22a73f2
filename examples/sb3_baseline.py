"""A baseline from Stable-Baselines3, scored on our test episodes: python sb3_baseline.py [STEPS [EPISODES]]

Afterwards, `carla-rl review runs` and `carla-rl compare runs` show it beside your own runs. To score it again:
carla-rl evaluate sb3_ppo.zip --task Straight --trust-code
"""

import sys

import gymnasium as gym
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import carla_rl

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
episodes = int(sys.argv[2]) if len(sys.argv) > 2 else 100

torch.set_num_threads(1)  # more only slow down a network this small
env = make_vec_env(lambda: gym.make("CarlaRL/Straight-v1", obs="vector"), n_envs=4, seed=0)
model = PPO("MlpPolicy", env, n_steps=256, policy_kwargs={"log_std_init": -1}, seed=0, device="cpu").learn(steps)
model.save("sb3_ppo.zip")

scores = carla_rl.evaluate_policy(
    model, task="Straight", episodes=episodes, videos=1, out="runs/sb3-ppo", name="SB3 PPO"
)
print(f"{scores['success_rate']:.0%} success, return {scores['return_mean']:.1f}")
