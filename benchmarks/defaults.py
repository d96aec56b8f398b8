"""How well each class learns with no arguments, beside SB3's: python -m benchmarks.defaults.

Finished runs are kept, and not repeated.
"""

import argparse
import json
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch as th
from stable_baselines3.common.monitor import Monitor

import sb3_softrl
from benchmarks.units import score

FIRST_SEED = 400  # The defaults and the configs were chosen on seeds below it.
KEPT = Path("logs/defaults.jsonl")
Q, ON_POLICY = ["SoftDQN", "DQN"], ["KLPPO", "TRPO", "PPO"]
CLASSES = ["SoftDQN", "DQN", "KLPPO", "TRPO", "SoftPG", "REINFORCE", "PPO", "SoftAC"]


class Task(NamedTuple):
    env: str
    classes: list
    steps: int = 100_000
    episodes: int = 50
    seeds: int = 5


TASKS = [
    Task("CartPole-v1", CLASSES[:-1]),
    Task("Acrobot-v1", CLASSES[:-1]),
    Task("LunarLander-v3", [*Q, *ON_POLICY]),
    Task("MountainCar-v0", Q),
    Task("FrozenLake-v1", Q, episodes=1000),
    Task("FrozenLake8x8-v1", Q, episodes=1000),
    Task("CliffWalking-v1", Q, episodes=1),
    Task("Taxi-v4", Q, episodes=500),
    Task("Corridor", ["SoftDQN", "KLPPO", "TRPO"], episodes=1),
    Task("Pendulum-v1", ON_POLICY),
    Task("Pendulum-v1", ["SoftPG", "REINFORCE"], 500_000),
    Task("Taxi-v4", ON_POLICY, 500_000, 500),
    Task("Hopper-v5", ON_POLICY[:2], 1_000_000, 10, 3),
    Task("Walker2d-v5", ["TRPO"], 1_000_000, 10, 3),
    Task("Pendulum-v1", ["SoftAC"], 10_000, seeds=3),
    Task("MountainCarContinuous-v0", ["SoftAC"], 50_000, 10, 3),
    Task("LunarLanderContinuous-v3", ["SoftAC"], seeds=3),
    *(Task(f"{name}-v5", ["SoftAC"], 100_000, 10, 3) for name in ("Hopper", "Walker2d", "HalfCheetah")),
]


class Corridor(gym.Env):
    """The only reward is 25 moves to the right, and an episode has 50."""

    observation_space, action_space = gym.spaces.Box(0, 25, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place, self.time = max(0, self.place + 2 * int(action) - 1), self.time + 1
        return np.float32([self.place]), float(self.place == 25), self.place == 25, self.time == 50, {}


def make(name):
    if name == "Corridor":
        return Corridor()
    return gym.make(name, max_episode_steps=200 if name.startswith("Cliff") else None)


def run(job):
    """The mean return of the final policy's mode, the seconds of training, and each episode's end and return."""
    name, env, steps, seed, episodes = job
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    cls = getattr(stable_baselines3 if name in ("DQN", "PPO") else sb3_softrl, name)
    model = cls("MlpPolicy", monitor := Monitor(make(env)), seed=seed, device="cpu")
    monitor.t_start = time.time()
    model.learn(steps)
    seconds, curve = time.time() - monitor.t_start, [monitor.episode_times, monitor.episode_returns]
    return score(make(env), lambda _, seen: model.predict(seen, deterministic=True)[0][()], episodes), seconds, curve


def figure(number):
    return f"{number:,.{0 if abs(number) >= 10 or not number else 2 if abs(number) >= 0.1 else 4}f}".replace("-", "−")


def cell(returns):
    """The mean and the worst seed."""
    return "" if not returns else figure(np.mean(returns)) + f" ({figure(min(returns))})" * (len(returns) > 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", nargs="+", default=CLASSES, choices=CLASSES)
    parser.add_argument("--env", nargs="+", help="run only these")
    parser.add_argument("--seeds", type=int, default=5, help="run at most this many")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=KEPT)
    options = parser.parse_args()
    jobs = [
        (name, task.env, task.steps, FIRST_SEED + seed, task.episodes)
        for seed in range(options.seeds)
        for task in TASKS
        for name in task.classes
        if seed < task.seeds and name in options.algo and task.env in (options.env or [task.env])
    ]
    options.keep.parent.mkdir(parents=True, exist_ok=True)
    with options.keep.open("a+") as file, ProcessPoolExecutor(options.jobs) as pool:
        file.seek(0)
        results = {tuple(job): result for job, result in map(json.loads, file)}
        jobs = [job for job in jobs if job not in results]
        for job, result in zip(jobs, pool.map(run, jobs), strict=True):
            results[job] = result
            print(json.dumps([job, result]), file=file, flush=True)

    def runs(name, task):
        return [result for job, result in results.items() if job[:3] == (name, task.env, task.steps)]

    print("| env | steps |", " | ".join(CLASSES), "|\n|---|" + "--:|" * (len(CLASSES) + 1))
    for task in TASKS:
        cells = (cell([earned for earned, *_ in runs(name, task)]) for name in CLASSES)
        print(f"| {task.env} | {task.steps // 1000:,}k |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
