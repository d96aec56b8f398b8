"""A plain policy gradient settles for a small reward next door. SoftPG keeps exploring, and finds the large one."""

import matplotlib.pyplot as plt
import numpy as np
from gymnasium.wrappers import TimeLimit
from scipy.special import entr
from stable_baselines3.common.callbacks import BaseCallback

from sb3_softrl import SoftPG
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import score_model, soft_value_iteration

# Both ends of the corridor end the episode.
CORRIDOR = {"layout": ["XS.......G"], "rewards": {"X": 1, "G": 3}}
GAMMA, EVERY = 0.95, 320
LEARNERS = {
    "plain": {"temperature": 0},
    "SoftPG, τ = 0.1": {"temperature": "lin_0.1"},
    "τ = 0.1, uniform prior": {"temperature": "lin_0.1", "prior": "uniform"},
    "bonus of 0.1": {"temperature": 0, "ent_coef": "lin_0.1"},
    "bonus of 0.3": {"temperature": 0, "ent_coef": "lin_0.3"},
}


class Record(BaseCallback):
    """Notes the exact return, and the entropy of the first action."""

    def __init__(self, mdp):
        super().__init__()
        self.mdp, self.rows = mdp, []

    def _on_step(self):
        if self.n_calls == 1 or self.n_calls % EVERY == 0:
            score = score_model(self.mdp, self.model)
            self.rows.append((score.expected_return, self.mdp.initial @ entr(score.policy).sum(axis=1)))
        return True


def train(settings, timesteps, seed):
    env = GridWorld(**CORRIDOR)
    record = Record(env.mdp)
    SoftPG(
        "MlpPolicy",
        TimeLimit(env, 100),
        learning_rate=3e-3,
        n_steps=32,
        gamma=GAMMA,
        gae_lambda=1.0,
        max_grad_norm=0.5,
        n_critic_updates=0,
        policy_kwargs={"net_arch": [32]},
        seed=seed,
        **settings,
    ).learn(timesteps, record)
    return record.rows


def main(timesteps=19_200, seeds=10, picture="entropy_collapse.png"):
    best = soft_value_iteration(GridWorld(**CORRIDOR).mdp, GAMMA, temperature=0).soft_return
    print(f"the near exit is worth 1, and the far one {best:.3f}")
    figure, axes = plt.subplots(2, len(LEARNERS), figsize=(11, 4.2), sharex=True, sharey="row", layout="constrained")
    finals = {}
    for (top, bottom), (name, settings) in zip(axes.T, LEARNERS.items(), strict=True):
        returns, entropies = np.transpose([train(settings, timesteps, seed) for seed in range(seeds)])
        finals[name] = returns[-1]
        escaped = (returns[-1] > (1 + best) / 2).sum()
        print(f"{name:22} {escaped} of {seeds} seeds escape; returns {returns[-1].round(2)}")
        steps = np.arange(len(returns)) * EVERY / 1_000
        top.axhline(best, color="k", linestyle=":")
        top.plot(steps, returns, "C0", alpha=0.5)
        top.set_title(name)
        bottom.plot(steps, entropies, "C1", alpha=0.5)
        bottom.set_xlabel("thousands of steps")
    axes[0, 0].set(ylabel="discounted return", ylim=(0, None))
    axes[1, 0].set(ylabel="entropy at the start")
    figure.savefig(picture)
    return finals


if __name__ == "__main__":
    main()
