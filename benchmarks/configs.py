"""The score of each tuned config in zoo_configs/, as a Markdown table: python -m benchmarks.configs.

Finished runs are kept, and stopped ones are resumed.
"""

import argparse
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from benchmarks.defaults import FIRST_SEED, figure
from sb3_softrl.experiments import sweep
from sb3_softrl.plugins import get_algorithm

ALGOS = ["soft_dqn", "soft_ac", "soft_ql", "kl_ppo", "kl_trpo", "soft_pg", "reinforce"]


def blocks():
    """Each env, algorithm and tuned block. Atari's take days, and `defaults.py` scores those with only a budget."""
    for algo in ALGOS:
        for env, block in YAML(typ="safe").load(get_algorithm(algo).config).items():
            if env != "atari" and block.keys() > {"policy", "n_timesteps"}:
                yield env, algo, block


def row(env, algo, block, **options):
    seeds, episodes = (3, 10) if env.endswith("-v5") else (3, 100) if "NoVel" in env else (5, 100)
    outcomes = sweep(algo, env, seeds=seeds, first_seed=FIRST_SEED, episodes=episodes, **options)
    if failed := [one for one in outcomes if one.error]:
        raise SystemExit(str(failed[0]))
    returns = [one.mean_return for one in outcomes]
    names = [env, get_algorithm(algo).cls.__name__, f"{block['n_timesteps'] // 1000:,.0f}k"]
    return f"| {' | '.join([*names, *(figure(one(returns)) for one in (np.mean, min, max))])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", nargs="+", default=ALGOS, choices=ALGOS)
    parser.add_argument("--env", nargs="+", help="run only these")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("logs/configs"))
    options = parser.parse_args()
    print("| env | class | steps | mean | worst | best |\n|---|---|--:|--:|--:|--:|")
    for env, algo, block in sorted(blocks(), key=lambda one: one[0]):
        if algo in options.algo and env in (options.env or [env]):
            print(row(env, algo, block, log_folder=options.keep, jobs=options.jobs), flush=True)


if __name__ == "__main__":
    main()
