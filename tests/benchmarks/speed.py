"""Env steps per second of `learn`, against SB3 and SBX, as a Markdown table. Run it on an idle machine."""

import argparse
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from tests.benchmarks.worker import Worker

# Each side is given every hyper-parameter in which the libraries' defaults differ.
PPO = {"clip_range": 0.2, "policy_kwargs": {"net_arch": [64, 64]}}
A2C = {"n_steps": 5, "learning_rate": 7e-4, "gae_lambda": 1.0, "use_rms_prop": False, "normalize_advantage": False}
DQN = {
    "learning_rate": 1e-4,
    "learning_starts": 100,
    "batch_size": 32,
    "train_freq": 4,
    "gradient_steps": 1,
    "target_update_interval": 10_000,
    "exploration_final_eps": 0.05,
    "policy_kwargs": {"net_arch": [64, 64]},
}
WIDE_DQN = DQN | {"batch_size": 128, "gradient_steps": 4, "policy_kwargs": {"net_arch": [256, 256]}}
CNN_PPO = {"clip_range": 0.2, "n_steps": 128, "batch_size": 32, "n_epochs": 4}


class Row(NamedTuple):
    ours: str
    peer: str
    env_id: str
    arguments: dict
    warm_up: int
    steps: int
    target: float
    n_envs: int = 1
    engine: str = "auto"

    @property
    def path(self):
        return "softrl_awr.algorithm:AWR" if self.ours == "AWR" else f"sb3_softrl:{self.ours}"

    def job(self, cls, seed, **extra):
        sizes = {"n_envs": self.n_envs, "warm_up": self.warm_up, "steps": self.steps}
        return {"cls": cls, "env_id": self.env_id, "arguments": self.arguments | extra, "seed": seed, **sizes}


ROWS = {
    "ppo": Row("KLPPO", "stable_baselines3:PPO", "CartPole-v1", PPO, 2048, 8192, 7),
    "hopper": Row("KLPPO", "stable_baselines3:PPO", "Hopper-v5", PPO, 2048, 6144, 3.5),
    "trpo": Row("TRPO", "sb3_contrib:TRPO", "CartPole-v1", {}, 2048, 8192, 5),
    "a2c": Row("SoftPG", "stable_baselines3:A2C", "CartPole-v1", A2C, 400, 30_000, 3.5, n_envs=8),
    "dqn": Row("SoftDQN", "stable_baselines3:DQN", "CartPole-v1", DQN, 400, 20_000, 6),
    "lander": Row("SoftDQN", "stable_baselines3:DQN", "LunarLander-v3", WIDE_DQN, 200, 2000, 2.2),
    "awr": Row("AWR", "stable_baselines3:PPO", "CartPole-v1", {}, 2048, 8192, 4),
    "autograd": Row("KLPPO", "stable_baselines3:PPO", "CartPole-v1", PPO, 2048, 6144, 1.3, engine="autograd"),
    "cnn": Row("KLPPO", "stable_baselines3:PPO", "images", CNN_PPO, 128, 384, 1.0, engine="autograd"),
}


def measure(row, worker, sbx, repeats):
    """The sides take turns, so that a drift in the machine's speed falls on all of them."""
    rates = {"ours": [], "peer": [], "sbx": [], "env": []}
    algorithm = row.peer.split(":")[1]
    for seed in range(repeats):
        rates["ours"].append(worker.run(**row.job(row.path, seed, engine=row.engine))["rate"])
        rates["peer"].append(worker.run(**row.job(row.peer, seed))["rate"])
        if sbx and algorithm in ("PPO", "DQN") and row.ours != "AWR" and row.engine == "auto":
            rates["sbx"].append(sbx.run(**row.job(f"sbx:{algorithm}", seed))["rate"])
        rates["env"].append(worker.run(env_id=row.env_id, steps=3000)["rate"])
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sbx", metavar="PYTHON", help="the interpreter of an environment that has sbx-rl")
    options = parser.parse_args()
    print("| ours / peer | env | ours | peer | ratio (range) | target | SBX | ours / SBX | env alone |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    with ExitStack() as stack:
        worker = stack.enter_context(Worker())
        sbx = options.sbx and stack.enter_context(Worker(options.sbx))
        for row in map(ROWS.get, options.rows):
            rates = measure(row, worker, sbx, options.repeats)
            ours, peer, env = (median(rates[side]) for side in ("ours", "peer", "env"))
            ratios = [a / b for a, b in zip(rates["ours"], rates["peer"], strict=True)]
            jax = f"{median(rates['sbx']):,.0f} | {ours / median(rates['sbx']):.1f}×" if rates["sbx"] else " | "
            name = f"{row.ours}{'' if row.engine == 'auto' else ' (autograd)'} / {row.peer.split(':')[1]}"
            spread = f"{ours / peer:.2f}× ({min(ratios):.1f}–{max(ratios):.1f})"
            cells = [name, row.env_id, f"{ours:,.0f}", f"{peer:,.0f}", spread, f"{row.target}×", jax, f"{env:,.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
