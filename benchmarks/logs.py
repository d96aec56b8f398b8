"""Improving on a logger without an env, as a Markdown table. The logs and the finished runs are kept."""

import argparse
import json
import subprocess
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import safe_mean
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.defaults import FIRST_SEED, cell
from benchmarks.units import make, masks_of, score
from sb3_softrl import KLPPO, Dataset, SoftAC, SoftDQN, load

EPISODES = 20
LOGGER_STEPS = 300_000


@cache
def agent(folder, name, steps, enough):
    """It stops early once its last 32 episodes have earned ``enough``, which takes longer on some processors."""
    if not (path := folder / f"{name}_{steps}_{enough}.zip").exists():
        env = VecNormalize(make_vec_env(name, 16, seed=0), gamma=0.995)
        settings = {"n_steps": 256, "batch_size": 256, "n_epochs": 6, "gamma": 0.995, "gae_lambda": 0.97}
        model = KLPPO("MlpPolicy", env, learning_rate="lin_1e-3", stats_window_size=32, seed=0, **settings)
        model.learn(steps, lambda *_: not safe_mean([one["r"] for one in model.ep_info_buffer]) > enough).save(path)
    return load(path)


class Offers(gym.Env):
    """One choice among four offers. The noise in the reward is larger than the gaps between them."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (6,)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tastes = self.np_random.normal(size=6).astype(np.float32)
        return self.tastes, {}

    def step(self, action):
        return self.tastes, 0.5 * float(self.tastes[action]) + self.np_random.normal(), True, False, {}


class Log(NamedTuple):
    env: Callable
    rule: Callable | float  # from the env and an observation to an action; or the return that an agent is trained to
    random_share: float  # With Box actions, the deviation of the noise, as a share of the bound.
    episodes: int
    scored_episodes: int = EPISODES


LANDER, LAKE = partial(make, "LunarLander-v3"), [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
OFFLINE = {
    "Stock": Log(partial(make, "Stock"), lambda env, _: env.rule(), 0.3, 300),
    "LunarLander, half-trained": Log(LANDER, 30, 0, 100, 50),
    "LunarLander, trained": Log(LANDER, 200, 0, 100, 50),
    "LunarLander, expert": Log(LANDER, heuristic, 0.05, 30, 50),
    "FrozenLake, random": Log(partial(make, "FrozenLake-v1"), lambda _, state: LAKE[state], 1, 3000, 500),
    "MountainCar": Log(partial(make, "MountainCar-v0"), lambda _, seen: 2 * (seen[1] > 0), 0.3, 100),
    "CartPole, rescaled": Log(partial(make, "CartPole-v1", 1e-4), lambda env, _: env.unwrapped.state[2] > 0, 0.3, 300),
    "Offers, good rule": Log(Offers, lambda _, seen: seen[:4].argmax(), 0.2, 2000, 5000),
    "Offers, poor rule": Log(Offers, lambda _, seen: seen[:2].argmax(), 0.5, 20_000, 5000),
    "Hopper, half-trained": Log(partial(make, "Hopper-v5"), 1000, 0, 200, 10),
    "Battery": Log(partial(make, "Battery"), lambda env, _: env.rule(), 0.4, 300, 100),
}


@cache
def logs(folder, name):
    """All seeds learn from the same logs."""
    if not (path := folder / f"{name}.npz").exists():
        log = OFFLINE[name]
        env, share, rng = log.env(), log.random_share, np.random.default_rng(0)

        def noisy_rule(batch):
            if isinstance(space := env.action_space, gym.spaces.Box):
                return (log.rule(env, batch) + share * space.high * rng.normal()).clip(space.low, space.high)
            n = space.n
            return [(1 - share) * (np.arange(n) == log.rule(env, batch[0])) + share / n]

        logger = noisy_rule if callable(log.rule) else agent(folder, env.spec.id, LOGGER_STEPS, log.rule)
        Dataset.collect(logger, env, log.episodes, seed=0).save(path)
    return Dataset.load(path)


def played(name, act):
    if name in OFFLINE:
        return score(OFFLINE[name].env(), act, OFFLINE[name].scored_episodes)
    return score(make(name), act, EPISODES)


def scored(name, model):
    return played(name, lambda env, x: model.predict(x, deterministic=True, action_masks=masks_of(env))[0][()])


def by_peer(python, method, name, data, seed, folder, seconds=0):
    """The peer is sent observations through a pipe, so that it plays the same episodes of the same env."""
    path, script = folder / "for_peer.npz", Path(__file__).with_name("logs_peers.py")
    ends = np.zeros((2, len(data)), bool)
    ends[(~data.terminated).astype(int), np.cumsum(data.episode_lengths) - 1] = True
    arrays = {key: getattr(data, key) for key in ("observations", "actions", "rewards")}
    is_box = isinstance(space := data.action_space, gym.spaces.Box)
    sizes = {"bounds": [space.low, space.high], "seconds": seconds} if is_box else {"n_actions": space.n}
    np.savez(path, **arrays, terminals=ends[0], timeouts=ends[1], **sizes)
    command = [python, script, method, path, str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder) as peer:

        def act(env, observation):
            print(json.dumps(observation.tolist()), file=peer.stdin, flush=True)
            action, masks = np.array(json.loads(peer.stdout.readline()), space.dtype)[()], masks_of(env)
            return action if masks is None else min(action, masks.sum() - 1)  # The largest order that fits.

        return played(name, act)


def offline(options, name, seed):
    data, is_box = partial(logs, options.folder, name), isinstance(OFFLINE[name].env().action_space, gym.spaces.Box)

    @cache
    def fitted():
        """The model, and its CPU seconds with those of imitating. With Box actions, a peer gets as many."""
        model, start = (
            (SoftAC if is_box else SoftDQN)("MlpPolicy", data(), seed=seed, device="cpu"),
            time.process_time(),
        )
        return model.learn_offline(data()), time.process_time() - start

    rows = {
        "the logs": lambda: data().returns().mean(),
        "imitate": lambda: scored(name, fitted()[0].prior),
        "learn_offline": lambda: scored(name, fitted()[0]),
    }
    for method in () if not options.d3rlpy else ("IQL", "TD3+BC") if is_box else ("BC", "CQL"):
        rows[f"d3rlpy's {method}"] = lambda m=method: by_peer(
            options.d3rlpy, m, name, data(), seed, options.folder, fitted()[1]
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+")
    parser.add_argument("--rows", nargs="+", help="only those whose name holds one of these words")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(FIRST_SEED, FIRST_SEED + 3))
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), default="logs/from_logs")
    parser.add_argument("--d3rlpy", type=lambda text: Path(text).absolute(), help="the Python that has it")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names, cells = options.envs or list(OFFLINE), {}
    options.folder.mkdir(parents=True, exist_ok=True)
    with (options.folder / "offline.jsonl").open("a+") as file:
        file.seek(0)
        scores = {tuple(row[:-1]): row[-1] for row in map(json.loads, file)}
        for seed, name in ((seed, name) for seed in options.seeds for name in names):
            for row, run in offline(options, name, seed).items():
                if options.rows and not any(word in row for word in options.rows):
                    continue
                if (key := (row, name, seed)) not in scores:
                    scores[key] = float(run())
                    print(json.dumps([*key, scores[key]]), file=file, flush=True)
                if row != "the logs" or seed == options.seeds[0]:
                    cells.setdefault(row, {}).setdefault(name, []).append(scores[key])
    print("| |", " | ".join(cells), "|\n|---|" + "--:|" * len(cells))
    for name in names:
        print(f"| {name} |", " | ".join(cell(by_env.get(name, [])) for by_env in cells.values()), "|")


if __name__ == "__main__":
    main()
