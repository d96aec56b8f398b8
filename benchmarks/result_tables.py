"""Print the tables of docs/results.md from results.csv: python -m benchmarks.result_tables."""

import numpy as np

from benchmarks.results import CLASSIC, MUJOCO, MUJOCO_ALGOS, PEER_ENVS, PEERS, SURROGATES, read_scores

NAMES = {
    "soft_dqn": "SoftDQN",
    "soft_ql": "SoftQL",
    "kl_ppo": "KLPPO",
    "kl_trpo": "TRPO",
    "soft_pg": "SoftPG",
    "reinforce": "REINFORCE",
    "dqn": "SB3's DQN",
    "ppo": "SB3's PPO",
    "trpo": "sb3-contrib's TRPO",
}
# Table 1 of Schulman et al. (2017).
PAPER = {
    "no_penalty": ("no penalty or clip", -0.39),
    "fixed": ("fixed β = 3", 0.72),
    "adaptive": ("adaptive β, target 0.01", 0.74),
    "clipped": ("clip 0.2", 0.82),
}


def number(value, digits=0):
    return f"{value:,.{digits}f}".replace("-", "−")


def table(header, rows, text_columns):
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    lines = [f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in [header, *rows]]
    return "\n".join([lines[0], rule, *lines[1:]])


def column(scores, algorithm, env, name):
    return np.array([float(row[name]) for row in scores if (row["algorithm"], row["env"]) == (algorithm, env)])


def steps(scores, algorithm, env):
    return f"{column(scores, algorithm, env, 'timesteps').min() / 1e4 // 1 * 10:,.0f}k"


def recorded(scores, algorithm, env):
    return column(scores, algorithm, env, "seed").size > 0


def returns_table(scores, grid, digits):
    rows = []
    for env, algorithms in grid.items():
        for index, algorithm in enumerate(name for name in algorithms if recorded(scores, name, env)):
            returns = column(scores, algorithm, env, "mean_return")
            mean, worst, best = (number(one, digits) for one in (returns.mean(), returns.min(), returns.max()))
            name = "" if index else env
            rows.append([name, NAMES[algorithm], steps(scores, algorithm, env), f"**{mean}**", worst, best])
    return table(["env", "algorithm", "steps", "mean", "worst seed", "best seed"], rows, text_columns=2)


def peers_table(scores):
    def cells(algorithm, env):
        returns, seconds = (column(scores, algorithm, env, name) for name in ("mean_return", "seconds"))
        return [number(returns.mean(), 1), steps(scores, algorithm, env), number(np.median(seconds))]

    rows = [
        ["" if index else env, f"{NAMES[ours]} / {NAMES[peer]}"]
        + [" / ".join(pair) for pair in zip(cells(ours, env), cells(peer, env), strict=True)]
        for env in PEER_ENVS
        if all(recorded(scores, name, env) for name in (*PEERS, *PEERS.values()))
        for index, (ours, peer) in enumerate(PEERS.items())
    ]
    return table(["env", "ours / peer", "return", "steps", "seconds"], rows, text_columns=2)


def surrogates_table(scores):
    """As in the paper, each env's returns are scaled so that random actions give 0 and the best run gives 1."""
    returns = np.array([[column(scores, name, env, "training_return") for env in MUJOCO] for name in SURROGATES])
    random = np.array([column(scores, "random", env, "training_return") for env in MUJOCO])
    scaled = (returns - random) / (returns.max(axis=(0, 2))[:, None] - random)  # (surrogates, envs, seeds)
    rows = []
    for name, own, own_scaled in zip(SURROGATES, returns, scaled, strict=True):
        label, published = PAPER[name]
        by_seed = own_scaled.mean(axis=0)
        spread = f"{number(by_seed.min(), 2)} to {number(by_seed.max(), 2)}"
        score = f"**{number(by_seed.mean(), 2)}**"
        rows.append([label, *map(number, own.mean(axis=1)), score, spread, number(published, 2)])
    return table(["surrogate", *MUJOCO, "score", "by seed", "the paper's score"], rows, text_columns=1)


def tables():
    scores = read_scores()
    makers = {
        "classic": lambda: returns_table(scores, CLASSIC, digits=1),
        "mujoco": lambda: returns_table(scores, dict.fromkeys(MUJOCO, MUJOCO_ALGOS), digits=0),
        "peers": lambda: peers_table(scores),
        "surrogates": lambda: surrogates_table(scores),
    }
    return [make() for part, make in makers.items() if any(row["part"] == part for row in scores)]


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
