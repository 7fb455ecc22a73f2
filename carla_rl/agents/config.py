"""The settings of networks and of learning. Loads without torch."""

from __future__ import annotations

from typing import Literal

from carla_rl.agents.names import DETERMINISTIC, OFF_POLICY, SOFT
from carla_rl.settings import Settings, setting

USED_ONLY_BY = {
    **dict.fromkeys(("temperature", "temperature_learning_rate", "target_entropy", "auto_temperature"), SOFT),
    **dict.fromkeys(("td_bound", "adaptive_bound"), ("dsac-v1", "td4")),
    **dict.fromkeys(("target_policy_noise", "target_noise_clip"), ("td3", "td4")),
    **dict.fromkeys(("tau", "policy_delay", "n_step", "priority"), OFF_POLICY),
    "hindsight": tuple(name for name in OFF_POLICY if name != "maddpg"),
    "exploration": DETERMINISTIC,
    "ppo": ("ppo",),
}


class NetworkConfig(Settings):
    KEY = "agent.network"

    filters: int = setting(16, "Filters of the first convolution; the next two have twice as many", ge=1, le=256)
    features: int = setting(64, "Numbers that an image is reduced to", ge=1, le=2048)
    width: int = setting(128, "Units in each hidden layer of the actor and critics", ge=1, le=2048)
    depth: int = setting(2, "Hidden layers of the actor and critics", ge=1, le=8)
    masked_channels: tuple[int, ...] = setting((), "Channels of an image that the networks ignore, numbered from 0")
    separate: bool = setting(False, "maddpg: an actor and a critic for each agent, rather than one for all")


class ObservationConfig(Settings):
    history: int = setting(1, "How many observations the policy sees at once", ge=1, le=16)
    spacing: Literal["even", "doubling"] = setting("even", "They are 0, 1, 2, 3... or 0, 1, 3, 7... steps back")
    normalise: bool = setting(False, "Scale numbers by their running mean and deviation, kept with the policy")
    goal_frame: bool = setting(False, "For goals that begin x, y, cos, sin: also show each as seen from the other")

    @property
    def steps_back(self) -> tuple[int, ...]:
        return tuple(i if self.spacing == "even" else 2**i - 1 for i in range(self.history))


class ExplorationConfig(Settings):
    """Noise on the actions of deterministic methods, in half-ranges of the action."""

    kind: Literal["gaussian", "ou"] = setting("gaussian", "Independent noise, or Ornstein-Uhlenbeck")
    std: float = setting(0.1, "The noise's deviation, at the start", ge=0, le=2)
    final_fraction: float = setting(1.0, "Share of that left at the end, after a linear decay", ge=0, le=1)
    theta: float = setting(0.15, "How far Ornstein-Uhlenbeck noise returns to zero in a step", gt=0, le=1)


class PriorityConfig(Settings):
    enabled: bool = setting(False, "Draw transitions by their TD error rather than uniformly")
    alpha: float = setting(0.6, "How strongly the error counts", ge=0, le=1)
    beta: float = setting(0.4, "Exponent of the importance weights at the start; it rises to 1", ge=0, le=1)


class HindsightConfig(Settings):
    enabled: bool = setting(False, "Learn also from goals that were reached in place of those that were set")
    relabel_fraction: float = setting(0.8, "Share of each batch that is given such a goal", gt=0, le=1)
    horizon: int = setting(100, "The goal is one reached within this many later steps of the episode", ge=1, le=1000)


class PPOConfig(Settings):
    rollout_steps: int = setting(2048, "Steps that all actors together gather under one version of the weights", ge=2)
    epochs: int = setting(3, "Passes over each rollout", ge=1, le=100)
    clip_range: float = setting(0.2, "How far the ratio of probabilities may stray from 1", gt=0, le=1)
    gae_lambda: float = setting(0.9, "Advantages go from one step's TD error at 0 to the whole return at 1", ge=0, le=1)
    entropy_coef: float = setting(0.005, "Weight of the policy's entropy in the loss", ge=0, le=10)
    value_coef: float = setting(0.5, "Weight of the value's squared error, in deviations of the return", gt=0, le=100)
    max_grad_norm: float = setting(1.0, "The gradient is scaled down to this norm", gt=0)


class AgentConfig(Settings):
    KEY = "agent"

    batch_size: int = setting(128, "Transitions in each update, over all learners", ge=1, le=65_536)
    learning_rate: float = setting(1e-3, "Adam's rate for the networks, at the start", gt=0, le=1)
    final_lr_fraction: float = setting(0.02, "Share of each rate left after cosine annealing; 1 for none", ge=0, le=1)
    gamma: float = setting(0.95, "Discount for each decision", ge=0, lt=1)
    tau: float = setting(0.04, "How far target networks move at each of their updates", gt=0, le=1)
    policy_delay: int = setting(2, "Critic updates for each update of the actor, temperature and targets", ge=1, le=100)
    critic_warmup_updates: int = setting(0, "Updates at the start in which only the critics learn", ge=0)
    reward_scale: float = setting(1.0, "Multiplies rewards for learning; returns are reported unscaled", gt=0)
    n_step: int = setting(1, "Rewards summed before bootstrapping", ge=1, le=50)
    temperature: float = setting(0.1, "The entropy weight alpha, at the start", gt=0, le=100)
    auto_temperature: bool = setting(True, "Steer alpha towards the target entropy, rather than keep it fixed")
    temperature_learning_rate: float = setting(3e-3, "Adam's rate for log alpha, at the start", gt=0, le=1)
    target_entropy: float = setting(-1.0, "Entropy to steer towards, for each action dimension", ge=-10, le=0.69)
    td_bound: float = setting(20.0, "dsac-v1, td4: clips the error that sigma learns from", gt=0)
    adaptive_bound: bool = setting(False, "dsac-v1, td4: first clip the target to three sigmas around Q")
    target_policy_noise: float = setting(0.2, "td3, td4: deviation of the noise on the target's action", ge=0, le=2)
    target_noise_clip: float = setting(0.5, "td3, td4: the bound on that noise", ge=0, le=2)
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", "Of the convolutions; auto is bf16 on GPUs with it")
    compile: bool = setting(False, "Run the networks through torch.compile; it needs a C++ compiler")
    network: NetworkConfig = NetworkConfig()
    observation: ObservationConfig = ObservationConfig()
    exploration: ExplorationConfig = ExplorationConfig()
    priority: PriorityConfig = PriorityConfig()
    hindsight: HindsightConfig = HindsightConfig()
    ppo: PPOConfig = PPOConfig()
