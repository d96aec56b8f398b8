"""Learning from logs, as Markdown tables. The logs and the finished runs are kept, and not repeated.

`offline` improves on a logger without an env. `inverse` learns from a few demonstrations.
"""

import argparse
import json
import subprocess
import warnings
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.units import make, masks_of, random_action, score
from sb3_softrl import KLPPO, Dataset, InverseSoftQ, SoftDQN, load
from sb3_softrl.envs import LearnedReward

EPISODES = 20
# The env, the logged episodes, and τ.
OFFLINE = {"Stock": (300, 10.0), "LunarLander-v3": (100, 0.1)}
GRADIENT_STEPS, BATCH_SIZE = 50_000, 256
HALF_TRAINED = 150_000
# The env, the number of demonstrations, and the demonstrator's steps of training. The lander has Gymnasium's own rule.
INVERSE = {"CartPole-v1": (3, 100_000), "Acrobot-v1": (3, 200_000), "LunarLander-v3": (10, None)}
INVERSE_STEPS, FRESH_STEPS = 20_000, 50_000


@cache
def agent(folder, name, steps):
    if not (path := folder / f"{name}_{steps}.zip").exists():
        env = VecNormalize(make_vec_env(name, 16, seed=0), gamma=0.995)
        settings = {"n_steps": 256, "batch_size": 256, "n_epochs": 6, "gamma": 0.995, "gae_lambda": 0.97}
        KLPPO("MlpPolicy", env, learning_rate="lin_1e-3", seed=0, device="cpu", **settings).learn(steps).save(path)
    return load(path)


@cache
def logs(folder, name):
    """All seeds learn from the same logs."""
    if not (path := folder / f"{name}.npz").exists():
        env = make(name)
        # The rule, but 3 times in 10 any order.
        noisy_rule = lambda _: [0.7 * (np.arange(9) == env.rule()) + 0.3 / 9]  # noqa: E731
        logger = noisy_rule if name == "Stock" else agent(folder, name, HALF_TRAINED)
        Dataset.collect(logger, env, OFFLINE[name][0], seed=0).save(path)
    return Dataset.load(path)


@cache
def demonstrations(folder, name, seed):
    count, steps = INVERSE[name]
    env = make(name)
    demonstrator = agent(folder, name, steps) if steps else partial(heuristic, env)
    return Dataset.collect(demonstrator, env, count, deterministic=True, seed=seed)


def scored(name, model):
    return score(
        make(name), lambda env, x: model.predict(x, deterministic=True, action_masks=masks_of(env))[0], EPISODES
    )


def by_peer(python, method, name, data, seed, folder):
    """The peer is sent observations through a pipe, so that it plays the same episodes of the same env."""
    path, script = folder / "for_peer.npz", Path(__file__).with_name("logs_peers.py")
    ends = np.zeros((2, len(data)), bool)
    ends[(~data.terminated).astype(int), np.cumsum(data.episode_lengths) - 1] = True
    arrays = {key: getattr(data, key) for key in ("observations", "next_observations", "actions", "rewards")}
    np.savez(path, **arrays, terminals=ends[0], timeouts=ends[1], n_actions=data.action_space.n)
    command = [python, script, method, path, name, str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder) as peer:

        def act(env, observation):
            print(json.dumps(observation.tolist()), file=peer.stdin, flush=True)
            action, masks = int(peer.stdout.readline()), masks_of(env)
            return action if masks is None else min(action, masks.sum() - 1)  # The largest order that fits.

        return score(make(name), act, EPISODES)


def offline(options, name, seed):
    data = partial(logs, options.folder, name)
    habit = cache(lambda: KLPPO("MlpPolicy", data(), seed=seed, device="cpu").imitate(data()))

    def improved():
        model = SoftDQN(
            "MlpPolicy",
            data(),
            prior=habit(),
            temperature=OFFLINE[name][1],
            batch_size=BATCH_SIZE,
            seed=seed,
            device="cpu",
        )
        return scored(name, model.learn_offline(data(), GRADIENT_STEPS))

    rows = {"the logs": lambda: data().returns().mean(), "imitate": lambda: scored(name, habit())}
    rows["SoftDQN.learn_offline"] = improved
    for method in ("BC", "CQL") if options.d3rlpy else ():
        rows[f"d3rlpy's {method}"] = lambda m=method: by_peer(
            options.d3rlpy, f"d3rlpy {m}", name, data(), seed, options.folder
        )
    return rows


def inverse(options, name, seed):
    data = partial(demonstrations, options.folder, name, seed)
    common = {"seed": seed, "device": "cpu"}
    model = cache(lambda: InverseSoftQ("MlpPolicy", name, data(), **common).learn(INVERSE_STEPS))

    def fresh(cls):
        env = LearnedReward(gym.make(name), model())
        return scored(name, cls("MlpPolicy", env, temperature=model().temperature, **common).learn(FRESH_STEPS))

    rows = {
        "random": lambda: score(make(name), lambda env, _: random_action(env), EPISODES),
        "the demonstrations": lambda: data().returns().mean(),
        "imitate": lambda: scored(name, KLPPO("MlpPolicy", data(), **common).imitate(data())),
        "InverseSoftQ.learn": lambda: scored(name, model()),
        "InverseSoftQ.learn_offline": lambda: scored(
            name, InverseSoftQ("MlpPolicy", data(), **common).learn_offline(data(), 5000)
        ),
        "a new KLPPO on the learned reward": partial(fresh, KLPPO),
        "a new SoftDQN on the learned reward": partial(fresh, SoftDQN),
    }
    for method in ("BC", "SQIL") if options.imitation else ():
        rows[f"imitation's {method}"] = lambda m=method: by_peer(
            options.imitation, f"imitation {m}", name, data(), seed, options.folder
        )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["offline", "inverse"])
    parser.add_argument("--envs", nargs="+")
    parser.add_argument("--rows", nargs="+", help="only those whose name holds one of these words")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 105))
    parser.add_argument("--folder", type=lambda text: Path(text).resolve(), default="logs/from_logs")
    for peer in ("d3rlpy", "imitation"):
        parser.add_argument(f"--{peer}", type=lambda text: Path(text).absolute(), help="the Python that has it")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows_of, names = (offline, OFFLINE) if options.table == "offline" else (inverse, INVERSE)
    names, cells = options.envs or list(names), {}
    options.folder.mkdir(parents=True, exist_ok=True)
    with (options.folder / f"{options.table}.jsonl").open("a+") as file:
        file.seek(0)
        scores = {tuple(row[:-1]): row[-1] for row in map(json.loads, file)}
        for seed, name in ((seed, name) for seed in options.seeds for name in names):
            for row, run in rows_of(options, name, seed).items():
                if options.rows and not any(word in row for word in options.rows):
                    continue
                if (key := (row, name, seed)) not in scores:
                    scores[key] = float(run())
                    print(json.dumps([*key, scores[key]]), file=file, flush=True)
                cells.setdefault(row, {}).setdefault(name, []).append(scores[key])
    print("| |", " | ".join(names), "|\n|---|" + "--:|" * len(names))
    for row, by_env in cells.items():
        print(
            f"| {row} |",
            " | ".join(f"{np.mean(x):,.0f} ({min(x):,.0f})".replace("-", "−") for x in by_env.values()),
            "|",
        )


if __name__ == "__main__":
    main()
