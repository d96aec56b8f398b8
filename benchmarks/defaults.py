"""How well each algorithm learns with no arguments: python -m benchmarks.defaults [--env ID] [--seeds N]."""

import argparse

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

import sb3_softrl
from sb3_softrl.envs import InfoActionMask

NAMES = ["REINFORCE", "SoftPG", "KLPPO", "TRPO", "SoftDQN"]


def score(name, env_id, seed, episodes=20, **arguments):
    """The mean return of the final policy's mode, on episodes that training did not see."""
    masked = env_id.startswith("Taxi")

    def make():
        return InfoActionMask(gym.make(env_id)) if masked else gym.make(env_id)

    model = getattr(sb3_softrl, name)("MlpPolicy", make(), seed=seed, device="cpu", **arguments).learn()
    return evaluate_policy(model, make_vec_env(make, 10, seed=10_000 + 10 * seed), episodes, use_masking=masked)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", nargs="+", default=NAMES, choices=NAMES)
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100, help="the defaults were tuned on seeds below 100")
    parser.add_argument("--episodes", type=int, default=20)
    options = parser.parse_args()
    th.set_num_threads(1)
    threshold = gym.spec(options.env).reward_threshold
    for name in options.algo:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        scores = np.array([score(name, options.env, seed, options.episodes) for seed in seeds])
        solved = f"{(scores >= threshold).sum()} of {len(scores)} reach {threshold:g}"
        print(
            f"{name:10} mean {scores.mean():7.1f}  worst {scores.min():7.1f}  {solved}  {scores.round(1)}", flush=True
        )


if __name__ == "__main__":
    main()
