"""InverseSoftQ against `imitate` from a few demonstrations of a rule, as a Markdown table."""

import argparse
import warnings
from functools import partial

from gymnasium.envs.box2d.lunar_lander import heuristic

from benchmarks.defaults import FIRST_SEED, cell
from benchmarks.logs import scored
from benchmarks.units import make
from sb3_softrl import KLPPO, Dataset, InverseSoftQ

RULES = {"Acrobot-v1": lambda _, seen: 2 * int(seen[5] > seen[4]), "LunarLander-v3": heuristic}
COUNTS = {"Acrobot-v1": 3, "LunarLander-v3": 10}


def returns(name, seed):
    env, common = make(name), {"seed": seed, "device": "cpu"}
    data = Dataset.collect(partial(RULES[name], env), env, COUNTS[name], seed=seed)
    models = (
        KLPPO("MlpPolicy", data, **common).imitate(data),
        InverseSoftQ("MlpPolicy", name, data, **common).learn(20_000),
    )
    return [data.returns().mean(), *(scored(name, model) for model in models)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(FIRST_SEED, FIRST_SEED + 3))
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore")
    print("| | demonstrations | their return | imitate | InverseSoftQ.learn |\n|---|--:|--:|--:|--:|")
    for name in RULES:
        columns = zip(*(returns(name, seed) for seed in seeds), strict=True)
        print(f"| {name} | {COUNTS[name]} |", " | ".join(cell(list(one)) for one in columns), "|", flush=True)
