"""Three claims for soft RL, each against τ = 0: it escapes a local optimum, survives a change, and keeps two routes."""

import warnings

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.wrappers import TimeLimit

from sb3_softrl import KLPPO, LearningWarning
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import score_model, soft_policy_evaluation

SETTINGS = {"n_steps": 256, "learning_rate": 1e-3, "device": "cpu"}
HORIZON = 40


def history(model, timesteps, measure, points=20):
    """``measure(model)`` at the start, and then at even intervals."""
    rows = [measure(model)]

    def note(*_):
        if model.num_timesteps % (timesteps // points) == 0:
            rows.append(measure(model))
        return True

    model.learn(timesteps, note)
    return np.array(rows)


def draw(axis, steps, curves, label):
    """A thin line for each seed."""
    for colour, (name, rows) in enumerate(curves.items()):
        for seed, row in enumerate(rows):
            axis.plot(steps, row, f"C{colour}", alpha=0.4, label=None if seed else name)
    axis.set(xlabel="thousands of steps", ylabel=label)


class TwoHills(gym.Env):
    """One step. A hill of height 1 lies at the action 0, and one of height 2 at 0.7."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        near, far = np.exp(-(((action[0] - np.array([0, 0.7])) / 0.1) ** 2) / 2)
        return np.zeros(1, np.float32), float(near + 2 * far), True, False, {}


def local_optimum(seeds, timesteps=25_600):
    def measure(model):
        mode = model.predict(np.zeros(1), deterministic=True)[0]
        return TwoHills().step(mode)[1], model.policy.log_std.exp().item()

    figure, axes = plt.subplots(2, 2, figsize=(8, 4.6), sharex=True, sharey="row", layout="constrained")
    escapes = {}
    for (top, bottom), log_std in zip(axes.T, (-2, 0), strict=True):
        runs = {}
        for name, temperature in {"τ = 0": 0.0, "τ from 1 to 0": "lin_1"}.items():
            options = SETTINGS | {"temperature": temperature, "policy_kwargs": {"log_std_init": log_std}}
            runs[name] = np.array(
                [history(KLPPO("MlpPolicy", TwoHills(), seed=seed, **options), timesteps, measure) for seed in seeds]
            )
            escapes[log_std, name] = int((runs[name][:, -1, 0] > 1.5).sum())
            print(f"log_std_init={log_std}, {name}: {escapes[log_std, name]} of {len(seeds)} seeds reach the far hill")
        steps = np.linspace(0, timesteps / 1000, 21)
        draw(top, steps, {name: rows[..., 0] for name, rows in runs.items()}, "reward of the mode")
        draw(bottom, steps, {name: rows[..., 1] for name, rows in runs.items()}, "σ")
        top.set(title=f"σ starts at {np.exp(log_std):.2f}", xlabel=None)
        bottom.set_yscale("log")
    axes[0, 0].legend()
    figure.savefig("local_optimum.png")
    return escapes


def walker(layout, temperature, seed):
    env = TimeLimit(GridWorld(layout, step_reward=-0.05), HORIZON)
    return KLPPO(
        "MlpPolicy", env, temperature=temperature, prior="uniform" if temperature else None, seed=seed, **SETTINGS
    )


def robustness(seeds, timesteps=25_600):
    room = ["....G", ".....", ".....", ".....", "S...."]

    def blocked(cell):
        return [
            "".join("#" if (row, column) == cell else mark for column, mark in enumerate(line))
            for row, line in enumerate(room)
        ]

    floor = [cell for cell in np.ndindex(5, 5) if room[cell[0]][cell[1]] == "."]
    changes = {"none": [{"layout": room}], "the worst new wall": [{"layout": blocked(cell)} for cell in floor]}
    changes["slip of 0.3"] = [{"layout": room, "slip": 0.3}]
    worlds = {name: [GridWorld(step_reward=-0.05, **one).mdp for one in ones] for name, ones in changes.items()}
    returns = {}
    for temperature in (0.0, 0.02):
        policies = [
            score_model(worlds["none"][0], walker(room, temperature, seed).learn(timesteps)).policy for seed in seeds
        ]
        played = {"sampled": policies, "its mode": [np.eye(4)[policy.argmax(axis=1)] for policy in policies]}
        for how, tables in played.items():
            returns[f"τ = {temperature:g}, {how}"] = np.array(
                [
                    [
                        min(soft_policy_evaluation(mdp, table, 1, 0, horizon=HORIZON).soft_return for mdp in mdps)
                        for mdps in worlds.values()
                    ]
                    for table in tables
                ]
            )
    figure, axis = plt.subplots(figsize=(7, 3), layout="constrained")
    for index, (name, rows) in enumerate(returns.items()):
        print(f"{name}: mean returns {dict(zip(worlds, rows.mean(axis=0).round(2).tolist(), strict=True))}")
        axis.scatter(np.broadcast_to(np.arange(3) + 0.15 * (index - 1.5), rows.shape), rows, alpha=0.5, label=name)
    axis.set(xticks=range(3), xticklabels=list(worlds), xlabel="change after training", ylabel="return")
    axis.legend()
    figure.savefig("robustness.png")
    return {name: rows.mean(axis=0) for name, rows in returns.items()}


def two_routes(seeds, timesteps=51_200):
    ring = [".....", "S###G", "....."]
    # The same walk, but it ends half-way round, and only the upper route pays.
    halfway = GridWorld(["..G..", "S####", "..X.."], rewards={"X": 0}).mdp

    def rarer(model):
        policy = score_model(GridWorld(ring).mdp, model).policy
        upper = soft_policy_evaluation(halfway, policy, 1, 0, horizon=10 * HORIZON).soft_return
        return min(upper, 1 - upper)

    shares = {
        f"τ = {tau:g}": np.array([history(walker(ring, tau, seed), timesteps, rarer) for seed in seeds])
        for tau in (0.0, 0.02)
    }
    figure, axis = plt.subplots(figsize=(7, 3), layout="constrained")
    draw(axis, np.linspace(0, timesteps / 1000, 21), shares, "share of the rarer route")
    figure.legend(loc="outside right upper")
    figure.savefig("two_routes.png")
    for name, rows in shares.items():
        print(f"{name}: the rarer route's share ends at {np.sort(rows[:, -1]).round(3)}")
    return {name: rows[:, -1] for name, rows in shares.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore", LearningWarning)  # τ = 1 outweighs the reward at first, on purpose.
    for claim in (local_optimum, robustness, two_routes):
        claim(range(300, 310))
