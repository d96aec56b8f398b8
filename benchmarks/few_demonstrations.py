"""InverseSoftQ against `imitate` from one and from three demonstrations of a rule, as a Markdown table."""

import argparse
import warnings
from functools import partial

from gymnasium.envs.box2d.lunar_lander import heuristic

from benchmarks.defaults import cell
from benchmarks.logs import INVERSE_STEPS, scored
from benchmarks.units import make
from sb3_softrl import KLPPO, Dataset, InverseSoftQ

RULES = {"Acrobot-v1": lambda _, seen: 2 * int(seen[5] > seen[4]), "LunarLander-v3": heuristic}


def returns(name, count, seed):
    env, common = make(name), {"seed": seed, "device": "cpu"}
    data = Dataset.collect(partial(RULES[name], env), env, count, seed=seed)
    models = (
        KLPPO("MlpPolicy", data, **common).imitate(data),
        InverseSoftQ("MlpPolicy", name, data, **common).learn(INVERSE_STEPS),
    )
    return [data.returns().mean(), *(scored(name, model) for model in models)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(100, 103))
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore")
    print("| | demonstrations | their return | imitate | InverseSoftQ.learn |\n|---|--:|--:|--:|--:|")
    for name in RULES:
        for count in (1, 3):
            columns = zip(*(returns(name, count, seed) for seed in seeds), strict=True)
            print(f"| {name} | {count} |", " | ".join(cell(list(one)) for one in columns), "|", flush=True)
