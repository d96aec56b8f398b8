"""Learning with default arguments in other units, as Markdown tables. Finished runs are kept, and not repeated.

`real` is the envs of `real_envs.py`. `scaled` is three classic ones, with features, rewards and actions rescaled.
"""

import argparse
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_softrl
from benchmarks.real_envs import ENVS

ON_POLICY = ["KLPPO", "TRPO", "SoftPG", "REINFORCE"]
CLASSIC = {"CartPole-v1": "SoftDQN", "Acrobot-v1": "SoftDQN", "Pendulum-v1": "SoftAC"}
# A run has 100,000 steps, except for these. SoftAC's steps take many times as long, and SoftDQN settles late.
STEPS = {"SoftAC": 10_000, "SoftDQN": 100_000, "CartPole-v1": 40_000, "Acrobot-v1": 60_000}


class Rescaled(gym.ObservationWrapper, gym.RewardWrapper):
    """Features times 1e-3 to 1e4, each moved by up to 50 times its factor, and the reward times ``reward_scale``."""

    def __init__(self, env, reward_scale):
        super().__init__(env)
        (size,) = env.observation_space.shape
        rng = np.random.default_rng(0)
        self.factors = rng.permutation(np.logspace(-3, 4, size))
        self.offsets = self.factors * rng.uniform(-50, 50, size)
        self.observation_space, self.reward_scale = spaces.Box(-np.inf, np.inf, (size,)), reward_scale

    def observation(self, observation):
        return (observation * self.factors + self.offsets).astype(np.float32)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.observation(observation), float(reward) * self.reward_scale, *rest


def make(name, reward_scale=1):
    env = ENVS[name]() if name in ENVS else gym.make(name)
    if reward_scale != 1 and isinstance(env.action_space, spaces.Box):  # Actions get the other extreme, and an offset.
        env = gym.wrappers.RescaleAction(env, np.float32(3 / reward_scale), np.float32(5 / reward_scale))
    return env if reward_scale == 1 else Rescaled(env, reward_scale)


def masks_of(env):
    return env.action_masks() if hasattr(env, "action_masks") else None


def random_action(env):
    masks, space = masks_of(env), env.action_space
    if masks is None:
        return space.sample()
    masks = masks.astype(np.int8)
    return space.sample(masks if space.shape == () else tuple(np.split(masks, np.cumsum(space.nvec)[:-1])))


def score(env, act, episodes):
    """The mean return of ``act(env, observation)``. Every agent meets the same episodes."""
    total = 0.0
    env.action_space.seed(0)
    for episode in range(episodes):
        (observation, _), done = env.reset(seed=10_000 + episode), False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(env, observation))
            total, done = total + reward, terminated or truncated
    return total / episodes


def run(name, agent, variant, seed):
    """``variant`` is "raw", "normalized" for VecNormalize, or the factor of the reward in :class:`Rescaled`."""
    warnings.simplefilter("ignore")
    scale, episodes = 1 if isinstance(variant, str) else variant, 100 if name in ENVS else 10
    test = make(name, scale)
    if agent in ("random", "rule"):
        return score(test, lambda env, _: env.rule() if agent == "rule" else random_action(env), 100)
    env = make_vec_env(lambda: make(name, scale), seed=seed)
    if variant == "normalized":
        env = VecNormalize(env, norm_obs_keys=["stock"] if name == "Warehouse" else None)
    cls = (MaskablePPO if hasattr(test, "action_masks") else PPO) if agent == "PPO" else getattr(sb3_softrl, agent)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model = cls(policy, env, seed=seed, device="cpu").learn(STEPS.get(agent, STEPS.get(name, 100_000)))

    def act(one, observation):
        masks = {} if masks_of(one) is None else {"action_masks": masks_of(one)}
        observation = env.normalize_obs(observation) if variant == "normalized" else observation
        return model.predict(observation, deterministic=True, **masks)[0]

    return score(test, act, episodes) / scale


def run_job(job):
    return run(*job)


def real_cells(name):
    space = ENVS[name].action_space
    off_policy = {spaces.Discrete: ["SoftDQN"], spaces.Box: ["SoftAC"]}.get(type(space), [])
    raw = [(agent, "raw") for agent in ["random", "rule", *ON_POLICY, *off_policy, "PPO"]]
    return [*raw, ("KLPPO", "normalized")]


def scaled_cells(name):
    return [("random", "raw"), *product([*ON_POLICY, CLASSIC[name]], ["raw", 1e-4, 1e4])]


def print_real(means, names):
    print("| |", " | ".join(names), "|\n|---|" + "--:|" * len(names))
    for agent, variant in dict.fromkeys(cell for name in names for cell in real_cells(name)):
        cells = [means.get((name, agent, variant)) for name in names]
        label = agent if variant == "raw" else f"{agent}, {variant}"
        if cells == [None] * len(cells):
            continue
        print(f"| {label} |", " | ".join("" if x is None else f"{x:,.{0 if abs(x) > 10 else 4}f}" for x in cells), "|")


def print_scaled(means, names):
    print(
        "| env | class | random | as it is | rescaled, reward × 1e-4 | rescaled, reward × 1e4 |\n|---|---|" + "--:|" * 4
    )
    for name in names:
        floor = means[name, "random", "raw"]
        for agent in dict.fromkeys(agent for one, agent, _ in means if one == name and agent != "random"):
            plain, *others = (means[name, agent, variant] for variant in ("raw", 1e-4, 1e4))
            gains = plain - floor > 0.1 * abs(floor)  # A share of next to nothing means nothing.
            kept = [f"{x:,.0f}" + (f" ({(x - floor) / (plain - floor):.0%})" if gains else "") for x in others]
            print(f"| {name} | {agent} | {floor:,.0f} | {plain:,.0f} |", " | ".join(kept), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["real", "scaled"])
    parser.add_argument("--envs", nargs="+", choices=[*ENVS, *CLASSIC])
    parser.add_argument("--agents", nargs="+", help="only these, besides random actions and the rule")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("logs/units.jsonl"))
    options = parser.parse_args()
    names, cells_of, show = (
        (ENVS, real_cells, print_real) if options.table == "real" else (CLASSIC, scaled_cells, print_scaled)
    )
    names = options.envs or list(names)
    cells = [(name, *cell) for name in names for cell in cells_of(name)]
    cells = [cell for cell in cells if cell[1] in ("random", "rule", *(options.agents or [cell[1]]))]
    seeds = {cell: [0] if cell[1] in ("random", "rule") else options.seeds for cell in cells}
    options.keep.parent.mkdir(parents=True, exist_ok=True)
    with options.keep.open("a+") as file, ProcessPoolExecutor(options.jobs) as pool:
        file.seek(0)
        scores = {tuple(row[:-1]): row[-1] for row in map(json.loads, file)}
        jobs = [(*cell, seed) for cell in cells for seed in seeds[cell] if (*cell, seed) not in scores]
        jobs.sort(key=lambda job: job[-1])
        for job, result in zip(jobs, pool.map(run_job, jobs), strict=True):  # An error cancels the jobs after it.
            scores[job] = result
            print(json.dumps([*job, scores[job]]), file=file, flush=True)
    show({cell: np.mean([scores[(*cell, seed)] for seed in seeds[cell]]) for cell in cells}, names)


if __name__ == "__main__":
    main()
