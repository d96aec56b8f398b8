"""Random network distillation (Burda et al. 2019): a bonus for states that a predictor has seldom seen.

It uses three of a plugin's seams, `networks`, `rewards` and `network_outputs`, and runs on the fast engine.
"""

import numpy as np

from sb3_softrl import KLPPO
from sb3_softrl.base import Network


class RND(KLPPO):
    def __init__(self, policy, env, *, curiosity=1.0, **kwargs):
        self.curiosity = curiosity
        super().__init__(policy, env, **kwargs)

    def networks(self):
        return {"random": Network(outputs=16), "predictor": Network(outputs=16, layer_norm=True)}

    def rewards(self, steps):
        wanted, found = (self.network_outputs(name, steps.next_observations) for name in ("random", "predictor"))
        surprise = np.square(wanted - found).mean(axis=1)
        return steps.rewards + self.curiosity * (surprise - surprise.mean()) / (surprise.std() + 1e-8)

    def loss(self, now, batch):
        # No gradient reaches the random network, so it stays as it was drawn.
        return super().loss(now, batch) + (now["predictor"] - now["random"].detach()).square().mean()


def goals_reached(cls, seed, steps=100_000):
    """Of the last 100 episodes of MountainCar, whose goal random actions hardly ever reach."""
    model = cls("MlpPolicy", "MountainCar-v0", seed=seed).learn(steps)
    return sum(episode["l"] < 200 for episode in model.ep_info_buffer)


if __name__ == "__main__":
    for cls in (KLPPO, RND):
        print(f"{cls.__name__} reaches the goal in", [goals_reached(cls, seed) for seed in range(3)], "of 100 episodes")
