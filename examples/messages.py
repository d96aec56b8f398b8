"""Forward and backward messages on a grid, and a lottery on which inference and control disagree."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from sb3_softrl.envs import GridWorld, Lottery
from sb3_softrl.tabular import infer, plot_messages, soft_value_iteration

LAYOUT = [
    "........G",
    ".........",
    ".........",
    "...###...",
    "...###...",
    "...###...",
    ".........",
    ".........",
    "S........",
]


def main(folder="."):
    env = GridWorld(LAYOUT, rewards={"G": 30})
    posterior = infer(env.mdp, horizon=24)
    arrived = (posterior.sample(1_000, seed=0).rewards.sum(axis=1) > 0).mean()
    print(f"{arrived:.1%} of posterior trajectories reach the goal; log evidence {posterior.log_evidence:.2f}")
    figure = plot_messages(posterior, env.shape, steps=[2, 6, 10, 14, 20], walls=env.walls)
    figure.savefig(Path(folder, "messages.png"))

    stakes = np.linspace(0, 10, 41)
    lotteries = [Lottery(stake, sure=1).mdp for stake in stakes]
    plays = {
        "infer": [infer(mdp, horizon=1).policy[0, 0, 1] for mdp in lotteries],
        "soft_value_iteration": [soft_value_iteration(mdp).policy[0, 1] for mdp in lotteries],
    }
    figure, ax = plt.subplots(figsize=(6, 3), layout="constrained")
    for name, chances in plays.items():
        print(f"{name} plays for a stake of 10 with probability {chances[-1]:.4f}")
        ax.plot(stakes, chances, label=name)
    ax.set(xlabel="stake", ylabel="probability of playing", ylim=(0, 1.05))
    ax.legend()
    figure.savefig(Path(folder, "lottery.png"))
    return arrived, plays


if __name__ == "__main__":
    main()
