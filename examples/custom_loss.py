"""A DSAC variant whose actor avoids actions with an uncertain return.

carla-rl train --task Curve --algo examples/custom_loss.py:Cautious --set agent.caution=1
"""

from carla_rl.algorithms import DSAC, setting


class Cautious(DSAC):
    class Config(DSAC.Config):
        caution: float = setting(0.5, "Standard deviations of the return that the actor takes off Q", ge=0)

    def actor_loss(self, features, action):
        q, sigma = self.estimate(features, action)
        penalty = self.settings.caution * sigma
        self.log("risk_penalty", penalty)
        return penalty - q
