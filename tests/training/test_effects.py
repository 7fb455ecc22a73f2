"""No setting is ignored."""

import hashlib

import numpy as np
import pytest
from in_process import InProcessRun

from carla_rl.agents import serialization
from carla_rl.agents.config import KickstartConfig, algorithms_with
from carla_rl.env.config.files import load_task
from carla_rl.env.gym_env import DrivingVectorEnv
from carla_rl.settings import merge, parse_assignment
from carla_rl.sim.config import DepthConfig, LidarConfig, SemanticConfig
from carla_rl.training.config.schema import Config

# Each setting of the task and the agent, with another value. The rest are changed by the tests of what they control.
CHANGES = {
    "task.towns": "Ring",
    "task.obs": "vector",
    "task.target_speed": 9,
    "task.bend_acceleration": 2,
    "task.listed_routes": '[{town="Grid", start=[30,2,0], goal=[300,2,0]}]',
    "task.max_steps": 5,
    "task.routes.shape": "any",
    "task.routes.min_length": 80,
    "task.routes.max_length": 90,
    "task.routes.junctions": "ahead",
    "task.spawn.max_offset": 0.1,
    "task.spawn.max_heading": 1,
    "task.view.size": 32,
    "task.view.range": 40,
    "task.view.behind": 2,
    "task.view.channels": "route",
    "task.reward.speed": 2,
    "task.reward.lane": 2,
    "task.reward.heading": 2,
    "task.reward.smoothness": 2,
    "task.reward.failure": 2,
    "task.endings.max_offset": 2,
    "task.endings.blocked_seconds": 0.2,
    "task.endings.min_coverage": 1,
    "task.ticks": 4,
    "task.raw_steer": "true",
    "task.vehicle.throttle": 0.8,
    "task.vehicle.brake": 0.8,
    "task.vehicle.drag": 0.8,
    "task.vehicle.steering": 0.8,
    "task.vehicle.steering_lag": 0.3,
    "task.randomise.lag": 0.5,
    "task.randomise.gains": 0.2,
    "task.randomise.drag": 0.2,
    "agent.critic_warmup_updates": 9,
    "agent.actor_ramp_updates": 9,
    "task.randomise.shift_gap": 0.5,
    "agent.network.masked_channels": 2,
    "agent.batch_size": 9,
    "agent.learning_rate": 0.1,
    "agent.final_lr_fraction": 1,
    "agent.gamma": 0.5,
    "agent.caps.weight": 9,
    "agent.tau": 0.5,
    "agent.policy_delay": 1,
    "agent.temperature": 1,
    "agent.temperature_learning_rate": 0.5,
    "agent.target_entropy": 0.69,
    "agent.network.filters": 3,
    "agent.network.features": 3,
    "agent.network.width": 3,
    "agent.network.depth": 1,
    "agent.reward_scale": 3,
    "agent.n_step": 3,
    "agent.auto_temperature": "false",
    "agent.td_bound": 0.01,
    "agent.adaptive_bound": "true",
    "agent.target_policy_noise": 1,
    "agent.target_noise_clip": 0.01,
    "agent.precision": "bf16",
    "agent.observation.history": 2,
    "agent.observation.spacing": "doubling",
    "agent.observation.normalise": "true",
    "agent.exploration.kind": "gaussian",
    "agent.exploration.std": 1,
    "agent.exploration.final_fraction": 0,
    "agent.exploration.theta": 1,
    "agent.priority.enabled": "false",
    "agent.priority.alpha": 1,
    "agent.priority.beta": 1,
    "seed": 1,
    "steps": 190,
    "actors": 2,
    "collect.num_envs": 3,
    "collect.warmup": 60,
    "collect.steps_per_update": 9,
    "collect.max_updates_per_step": 0.2,
}
IN_TOWN = {
    "spawn.within": 0,
    "reward.preset": "completion",
    "traffic.density": "regular",
    "traffic.vehicles": 40,
    "traffic.walkers": 9,
    "traffic.placement": "town",
    "traffic.reach": 20,
    "traffic.leader": "true",
    "traffic.speed": 3,
    "traffic.crossing_every": 2,
    "traffic.signals": "false",
    "traffic.green_seconds": 2,
    "view.signals": "route",
    "endings.seconds_per_metre": 0,
    "endings.spare_seconds": 9,
    "endings.must_arrive": "false",
}
CHANGES |= {f"task.{key}": value for key, value in IN_TOWN.items()}
ON_THEIR_OWN_BASE = {
    "ppo": {
        f"agent.ppo.{key}": value
        for key, value in {
            "rollout_steps": 64,
            "epochs": 1,
            "clip_range": 0.001,
            "gae_lambda": 0,
            "entropy_coef": 1,
            "value_coef": 9,
            "max_grad_norm": 0.01,
            "critic_learning_rate": 0.5,
        }.items()
    },
    "maddpg": {"agent.network.separate": "true"},
    "hindsight": {
        "agent.hindsight.enabled": "false",
        "agent.hindsight.relabel_fraction": 0.1,
        "agent.hindsight.horizon": 2,
        "agent.observation.goal_frame": "true",
    },
    "lot": {
        f"task.lot.{key}": value
        for key, value in {
            "bays": 4,
            "bay_width": 2.5,
            "bay_depth": 5.5,
            "aisle": 9,
            "backwards": 0,
            "max_distance": 1,
            "max_heading": 5,
            "max_speed": 0.01,
        }.items()
    },
    "intersection": {f"task.intersection.{key}": 3 for key in ("min_cars", "max_cars", "spread")}
    | {"task.intersection.distance": 25},
}
CHANGES |= {key: value for changes in ON_THEIR_OWN_BASE.values() for key, value in changes.items()}
TESTED_ELSEWHERE = {
    "agent.action_std",
    "agent.beta.initial",
    "agent.beta.until",
    "agent.expectile",
    "agent.hide_last_action",
    "agent.inverse_temperature",
    *(f"agent.kickstart.{key}" for key in KickstartConfig.model_fields),
    "agent.max_weight",
    "agent.smoothness",
    "agent.caps.ramp",
    "agent.capture",
    "agent.compile",
    "agent.ppo.overlap",
    "agent.network.encoder",
    "agent.network.encoder_kwargs",
    "agent.cost_limit",
    "agent.multiplier.episodes",
    "agent.multiplier.initial",
    "agent.multiplier.learning_rate",
    "agent.multiplier.maximum",
    "task.actions",
    "task.budget_multiplier",
    "task.camera.fov",
    "task.camera.height",
    "task.camera.pitch",
    "task.camera.width",
    "task.camera.x",
    "task.camera.z",
    "task.carla_town",
    "task.chase",
    "task.drive.background",
    "task.drive.count",
    "task.drive.leaderboard",
    "task.drive.parked",
    "task.drive.replay_failures",
    "task.drive.route_ids",
    "task.drive.routes_file",
    "task.drive.types",
    "task.endings.collision",
    "task.endings.max_excess",
    "task.endings.max_shortfall",
    "task.endings.max_speeding",
    "task.endings.min_gap",
    "task.endings.red_light",
    "task.extra_observations",
    "task.lot.centre",
    "task.name",
    "task.objects.count",
    "task.objects.range",
    "task.plugins",
    "task.reward.extra",
    "task.reward.infraction",
    "task.reward.metres",
    "task.reward.pays_standing",
    "task.routes.min_turn",
    "task.spawn.blueprint",
    "task.spawn.max_tries",
    "task.spawn.winnable",
    "task.split_routes",
    "task.traffic.driver",
    "task.vehicle.gearing",
    "task.vehicle.shift_gap",
    "task.version",
    "task.weather.jitter",
    "task.weather.presets",
    *(f"task.depth.{key}" for key in DepthConfig.model_fields),
    *(f"task.lidar.{key}" for key in LidarConfig.model_fields),
    *(f"task.semantic.{key}" for key in SemanticConfig.model_fields),
}


def fingerprint(change):
    """A digest of a short rollout for a task setting, or else the actor's weights after a short training run."""
    task = {} if "name" in change.get("task", {}) else load_task("Curve", {"max_steps": 25}).as_dict()
    small = {"steps": 200, "actors": 1, "device": "cpu", "collect": {"num_envs": 4}, "agent": {"batch_size": 8}}
    small["agent"].update(
        priority={"enabled": change.get("algo") != "ppo"}, observation={"history": 3}, reward_scale=10
    )
    config = Config.parse(merge(small, {"task": task}, change))
    digest = hashlib.sha256()
    if "task" in change and "algo" not in change:
        mode = "eval" if config.task.name == "Junction" else "train"
        envs = DrivingVectorEnv(20, task=config.task, mode=mode)
        rng = np.random.default_rng(0)
        envs.reset(seed=0)
        lowest = (0.3 if config.task.kind.has_reverse_gear else -1, -0.3)  # in a lot, a wavering pedal gets nowhere
        for _ in range(30):
            observation, reward, *_, info = envs.step(rng.uniform(lowest, (1, 0.3), (20, 2)))
            if isinstance(observation, dict):
                observation = observation.get("bev", observation.get("desired_goal"))
            digest.update(b"".join(array.tobytes() for array in (observation, reward, info.get("is_success", reward))))
        return digest.digest()
    run = InProcessRun(config.as_dict())
    learner = run.make_learner()
    actor = run.open_actor()
    while not run.rate_limiter.finished:
        actor.step()
        while run.rate_limiter.update_is_due:
            learner.update(run.rate_limiter.progress)
    learner.snapshot()
    _, snapshot = run.shared.snapshot.read()
    arrays, _ = serialization.decode("learner", snapshot, "")
    return arrays[min(name for name in arrays if name.startswith("networks.policy.actor"))].tobytes()


def base_for(key):
    """The name of the base config on which this setting has an effect."""
    for name, changes in ON_THEIR_OWN_BASE.items():
        if key in changes:
            return name
    group, *rest = key.split(".")
    if group == "task":
        return "town" if key.removeprefix("task.") in IN_TOWN else "task"
    if group == "agent" and "dsac" not in algorithms_with(rest[0]):
        return "td4"
    return "dsac"


@pytest.mark.slow
def test_every_setting_of_the_task_and_the_agent_has_an_effect():
    keys = {key for key, _ in Config.describe() if key.startswith(("task.", "agent."))}
    assert keys - CHANGES.keys() == TESTED_ELSEWHERE
    bases = {"task": {"task": {}}, "dsac": {}, "td4": {"algo": "td4", "agent": {"exploration": {"kind": "ou"}}}}
    town = {
        "traffic": {"density": "dense", "signals": True},
        "endings": {"seconds_per_metre": 0.01, "spare_seconds": 1},
    }
    bases["town"] = {"task": load_task("Junction", town).as_dict()}
    bases["ppo"] = {"algo": "ppo", "agent": {"ppo": {"rollout_steps": 32}}}
    bases["intersection"] = {"task": load_task("Crossing").as_dict()}
    bases["maddpg"] = {"algo": "maddpg", **bases["intersection"]}
    lenient = {"aisle": 6, "max_distance": 5, "max_heading": 90, "max_speed": 5, "bays": 2}  # so that chance parks
    bases["lot"] = {"task": load_task("Park", {"lot": lenient}).as_dict()}
    exact = load_task("Park", {"lot": {"max_distance": 0.001}}).as_dict()  # so that chance moves far enough
    bases["hindsight"] = {"algo": "sac", "task": exact, "agent": {"hindsight": {"enabled": True}}}
    unchanged = {name: fingerprint(base) for name, base in bases.items()}
    assert unchanged == {name: fingerprint(base) for name, base in bases.items()}
    for key, value in CHANGES.items():
        base = base_for(key)
        assert fingerprint(merge(bases[base], parse_assignment(f"{key}={value}"))) != unchanged[base], key
