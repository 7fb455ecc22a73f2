"""An algorithm in one file, with a setting of its own: DDPG whose actor is pulled towards one action."""

from carla_rl.agents.algorithms.ddpg import DDPG, DDPGConfig
from carla_rl.settings import setting


class AnchoredConfig(DDPGConfig):
    anchor: float = setting(0.0, "The action that the actor is pulled towards", ge=-1, le=1)


class Anchored(DDPG):
    CONFIG = AnchoredConfig

    def update_actor(self, features):
        loss = (self.policy.actor(features) - self.settings.anchor).square().mean()
        self.optimizer_step(self.actor_optimizer, loss)
        return {"anchor_loss": loss.detach()}
