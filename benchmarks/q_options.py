"""SoftDQN's defaults with each of its options, as a Markdown table: python -m benchmarks.q_options."""

import warnings

import numpy as np

from benchmarks.units import make, score
from sb3_softrl import SoftDQN

# On Acrobot a run either finds the goal or doesn't, so it takes more seeds to tell the options apart.
SEEDS = {"LunarLander-v3": range(300, 305), "Acrobot-v1": range(300, 320)}
EPISODES = 50
OPTIONS = {
    "none": {},
    "`double_q`": {"double_q": True},
    "`dueling`": {"policy_kwargs": {"dueling": True}},
    "`prioritized_replay`": {"prioritized_replay": True},
}
OPTIONS["all three"] = {name: value for option in OPTIONS.values() for name, value in option.items()}


def cell(env, options):
    models = (SoftDQN("MlpPolicy", make(env), seed=seed, device="cpu", **options).learn() for seed in SEEDS[env])
    returns = [
        score(make(env), lambda _, x, m=model: m.predict(x, deterministic=True)[0], EPISODES) for model in models
    ]
    error = np.std(returns, ddof=1) / np.sqrt(len(returns))
    return f"{np.mean(returns):.0f} ± {error:.0f} ({min(returns):.0f})".replace("-", "−")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| option |", " | ".join(SEEDS), "|\n|---|" + "--:|" * len(SEEDS))
    for name, options in OPTIONS.items():
        print(f"| {name} |", " | ".join(cell(env, options) for env in SEEDS), "|", flush=True)
