"""SoftQL and SAC, with the same objective and settings, on a problem with four equally good solutions."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.utils import LinearSchedule

from sb3_softrl import SoftQL
from sb3_softrl.envs import FourGoals

TEMPERATURE = 0.2
COLOURS = ["tab:blue", "tab:orange", "tab:green", "tab:red", "tab:gray"]
NO_GOAL = 4


def train(algorithm, seed, steps=7_000):
    temperature = {"ent_coef" if algorithm is SAC else "temperature": TEMPERATURE}
    model = algorithm(
        "MlpPolicy",
        FourGoals(),
        learning_rate=LinearSchedule(1e-2, 0, 1),
        learning_starts=steps * 2 // 7,
        batch_size=128,
        tau=0.05,
        gamma=0.9,
        train_freq=4,
        policy_kwargs={"net_arch": [64, 64], "n_critics": 1},
        seed=seed,
        device="cpu",
        **temperature,
    )
    return model.learn(steps)


def play(model, episodes):
    """Sample episodes side by side. Returns each one's positions, and the goal that it reached."""
    envs = [FourGoals() for _ in range(episodes)]
    paths = [[env.reset()[0]] for env in envs]
    goals = np.full(episodes, -1)
    while len(running := np.flatnonzero(goals < 0)):
        actions, _ = model.predict(np.array([paths[index][-1] for index in running]))
        for index, action in zip(running, actions, strict=True):
            position, _, terminated, truncated, info = envs[index].step(action)
            paths[index].append(position)
            if terminated or truncated:
                goals[index] = info.get("goal", NO_GOAL)
    return paths, goals


def draw(axes, model, paths, goals, shares):
    top, bottom = axes
    for path, goal in zip(paths[:100], goals, strict=False):
        top.plot(*np.transpose(path), color=COLOURS[goal], alpha=0.4, linewidth=0.8)
    for centre, share, colour in zip(FourGoals.goals, shares, COLOURS, strict=False):
        top.add_patch(plt.Circle(centre, FourGoals.radius, facecolor="white", edgecolor=colour, zorder=3))
        top.text(*centre, f"{share:.0%}", ha="center", va="center", zorder=4)
    top.set(title=f"{type(model).__name__}: episodes", xlim=(-1.3, 1.3), ylim=(-1.3, 1.3), aspect="equal")
    actions, _ = model.predict(np.zeros((20 * len(paths), 2), np.float32))
    bottom.hist2d(*actions.T, bins=20, range=[(-1, 1), (-1, 1)], density=True, cmap="Greys", vmin=0, vmax=1)
    ticks = [-1, 0, 1]
    bottom.set(title="density of the first action", aspect="equal", xticks=ticks, yticks=ticks)


def main(folder=".", seeds=range(5), steps=7_000, episodes=1_000):
    """Print each goal's share of the episodes for every seed, and draw the first seed."""
    figure, axes = plt.subplots(2, 2, figsize=(7, 6.4), layout="constrained")
    results = {}
    for column, algorithm in enumerate([SoftQL, SAC]):
        for seed in seeds:
            model = train(algorithm, seed, steps)
            paths, goals = play(model, episodes)
            shares = results[algorithm.__name__, seed] = np.bincount(goals, minlength=NO_GOAL + 1) / episodes
            length = np.mean([len(path) - 1 for path in paths])
            print(f"{algorithm.__name__} seed {seed}: east, north, west, south, none {shares}; {length:.1f} steps")
            if seed == seeds[0]:
                draw(axes[:, column], model, paths, goals, shares)
    figure.colorbar(axes[1, 0].collections[0], ax=axes[1], extend="max", shrink=0.8)
    figure.savefig(Path(folder, "four_goals.png"))
    return results


if __name__ == "__main__":
    main(*sys.argv[1:2])
