"""Env steps per second of `learn`, against each peer in turn, as a Markdown table. Run it on an idle machine."""

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from benchmarks.worker import ROOT, Worker

# Each side is given every hyper-parameter in which the libraries' defaults differ.
ROLLOUTS = {"n_steps": 2048, "gae_lambda": 0.95}
PPO = ROLLOUTS | {"clip_range": 0.2, "learning_rate": 3e-4, "policy_kwargs": {"net_arch": [64, 64]}}
TRPO = ROLLOUTS | {"batch_size": 128, "target_kl": 0.01}
A2C = {"n_steps": 5, "learning_rate": 7e-4, "gae_lambda": 1.0, "use_rms_prop": False, "normalize_advantage": False}
DQN = {
    "learning_rate": 1e-4,
    "learning_starts": 100,
    "batch_size": 32,
    "train_freq": 4,
    "gradient_steps": 1,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "exploration_final_eps": 0.05,
    "policy_kwargs": {"net_arch": [64, 64]},
}
WIDE_DQN = DQN | {"batch_size": 128, "gradient_steps": 4, "policy_kwargs": {"net_arch": [256, 256]}}
LSTM_PPO = PPO | {"n_steps": 1024, "batch_size": 128, "use_sde": True, "sde_sample_freq": 4}
LSTM_PPO["policy_kwargs"] = {"lstm_hidden_size": 64, "net_arch": [64]}
CNN_PPO = PPO | {"n_steps": 128, "batch_size": 32, "n_epochs": 4, "policy_kwargs": {}}
PRIORITIES = {"prioritized_replay": True, "batch_size": 64, "train_freq": 32, "gradient_steps": 16}
PRIORITIES["target_update_interval"] = 500
SAC = {
    "learning_rate": 1e-3,
    "learning_starts": 100,
    "batch_size": 100,
    "tau": 0.005,
    "gradient_steps": 1,
    "n_steps": 1,
}
SAC["policy_kwargs"] = {"net_arch": [64, 64]}
WIDE_SAC = SAC | {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}
# What only ours take, so that two commits do the same work whatever their defaults are.
OWN = {"KLPPO": {"kl_target": 0.01}, "SoftPG": {"temperature": 0.01}, "SoftDQN": {"temperature": 0.3}}
OWN |= {"SoftQL": {"temperature": 0.1}, "SoftAC": {"policy_delay": 1}}


class Row(NamedTuple):
    ours: str
    env_id: str
    arguments: dict
    warm_up: int
    steps: int
    peers: list  # A name with a colon is a class that runs as ours does.
    note: str = ""
    extra: dict = {}  # noqa: RUF012
    engine: str = "auto"

    def job(self, side, seed):
        """Which worker runs a side, and on what."""
        job = {"env_id": self.env_id, "arguments": self.arguments, "seed": seed, "n_envs": 1, **self.extra}
        job |= {"warm_up": self.warm_up, "steps": self.steps}
        if side == "uniform":
            return self._replace(arguments=self.arguments | {"prioritized_replay": False}).job("ours", seed)
        if side in ("ours", "commit"):
            cls = "softrl_awr.algorithm:AWR" if self.ours == "AWR" else f"sb3_softrl:{self.ours}"
            arguments = self.arguments | OWN.get(self.ours, {}) | {"engine": self.engine}
            if self.ours == "SoftAC":  # The peers have no LayerNorm.
                arguments["policy_kwargs"] = arguments["policy_kwargs"] | {"layer_norm": False}
            return side, job | {"cls": cls, "arguments": arguments}
        if ":" in side:
            return "sbx" if side.startswith("sbx") else "ours", job | {"cls": side}
        return "ours" if side == "bare" else side, job | {"what": side}


SB3_PPO, SB3_DQN, SB3_SAC = (f"stable_baselines3:{name}" for name in ("PPO", "DQN", "SAC"))
ROWS = {
    "ppo": Row("KLPPO", "CartPole-v1", PPO, 2048, 8192, [SB3_PPO, "sbx:PPO", "bare"]),
    "pendulum": Row("KLPPO", "Pendulum-v1, rescaled", PPO, 2048, 16_384, ["rltools", "bare"]),
    "native": Row(
        "KLPPO",
        "CartPole-v1",
        PPO | {"n_steps": 32},
        2048,
        32_768,
        ["rejax"],
        "64 native envs",
        {"n_envs": 64, "native": True},
    ),
    "hopper": Row("KLPPO", "Hopper-v5", PPO, 2048, 6144, ["bare", SB3_PPO]),
    "warehouse": Row("KLPPO", "Warehouse", PPO, 4096, 4096, ["sb3_contrib:MaskablePPO"], "Dict, masks"),
    "trpo": Row("TRPO", "CartPole-v1", TRPO, 2048, 8192, ["sb3_contrib:TRPO"]),
    "soft_pg": Row("SoftPG", "CartPole-v1", {"gae_lambda": 1.0}, 2048, 20_000, ["bare"], "128 steps a rollout"),
    "a2c": Row(
        "SoftPG",
        "CartPole-v1",
        A2C,
        400,
        20_000,
        ["stable_baselines3:A2C"],
        "A2C's defaults, 8 envs",
        {"n_envs": 8},
    ),
    "dqn": Row("SoftDQN", "CartPole-v1", DQN, 400, 10_000, [SB3_DQN, "sbx:DQN"]),
    "lander": Row("SoftDQN", "LunarLander-v3", WIDE_DQN, 200, 1000, [SB3_DQN, "sbx:DQN"], "256×256"),
    "sac": Row("SoftAC", "Pendulum-v1, rescaled", SAC, 200, 1000, ["rltools", SB3_SAC, "sbx:SAC"], "64×64"),
    "wide_sac": Row("SoftAC", "Hopper-v5", WIDE_SAC, 120, 150, [SB3_SAC, "sbx:SAC"], "256×256"),
    "soft_ql": Row("SoftQL", "Pendulum-v1", {}, 120, 200, [SB3_SAC], "each with its defaults"),
    "predict": Row("KLPPO", "CartPole-v1", {}, 200, 5000, [SB3_PPO], "`predict`", {"what": "predict"}),
    "callback": Row("KLPPO", "CartPole-v1", PPO, 2048, 8192, [SB3_PPO], "a callback", {"watched": True}),
    "normalize": Row("KLPPO", "CartPole-v1", PPO, 2048, 8192, [SB3_PPO], "`VecNormalize`", {"normalize": True}),
    "priorities": Row(
        "SoftDQN",
        "CartPole-v1",
        PRIORITIES,
        2000,
        10_000,
        ["uniform"],
        "a million prioritised rows",
        {"filled": True},
    ),
    "lstm": Row(
        "KLPPO",
        "Pendulum-v1",
        LSTM_PPO,
        1024,
        1024,
        ["sb3_contrib:RecurrentPPO"],
        "`MlpLstmPolicy`",
        {"policy": "MlpLstmPolicy"},
        "autograd",
    ),
    "awr": Row("AWR", "CartPole-v1", {}, 2048, 8192, [SB3_PPO], "a plugin's loss"),
    "autograd": Row("KLPPO", "CartPole-v1", PPO, 2048, 4096, [SB3_PPO], "autograd", engine="autograd"),
    "cnn": Row("KLPPO", "images", CNN_PPO, 128, 384, [SB3_PPO], "`CnnPolicy`", engine="autograd"),
}
NAMES = {
    "uniform": "itself, drawing uniformly",
    "bare": "the env alone",
    "rltools": "RLtools",
    "sbx": "SBX",
    "stable_baselines3": "SB3",
}


def check_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="tar")
    return folder


def measure(row, workers, repeats):
    """The sides take turns, so that a drift in the machine's speed falls on all of them."""
    peers = ["commit"] if "commit" in workers else [side for side in row.peers if row.job(side, 0)[0] in workers]
    rates = {side: [] for side in ["ours", *peers]}
    for seed in range(repeats):
        for side, found in rates.items():
            worker, job = row.job(side, seed)
            found.append(workers[worker].run(**job)["rate"])
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--against", metavar="COMMIT", help="time each row against this commit, in place of its peers")
    for peer in ("sbx", "rltools", "rejax"):
        parser.add_argument(f"--{peer}", metavar="PYTHON", help="the interpreter of an environment that has it")
    options = parser.parse_args()
    print("| class | work | ours | peer | its figure | ratio (range) |\n|---|---|--:|---|--:|--:|")
    with ExitStack() as stack:
        commands = {"ours": (sys.executable,)}
        if options.against:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            commands["commit"] = (sys.executable, check_out(options.against, folder))
        commands |= {peer: (python,) for peer in ("sbx", "rltools", "rejax") if (python := getattr(options, peer))}
        workers = {name: stack.enter_context(Worker(*command)) for name, command in commands.items()}
        for row in map(ROWS.get, options.rows):
            rates = measure(row, workers, options.repeats)
            ours = rates.pop("ours")
            lead = [row.ours, ", ".join(filter(None, [row.env_id, row.note])), figure(ours)]
            for side, theirs in rates.items():
                ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
                name = options.against or " ".join(NAMES.get(part, part) for part in side.split(":"))
                spread = f"**{median(ratios):.2f}×** ({min(ratios):.2f}–{max(ratios):.2f})"
                print(f"| {' | '.join([*lead, name, figure(theirs), spread])} |", flush=True)
                lead = ["", "", ""]


def figure(rates):
    return f"{median(rates):,.0f}"


if __name__ == "__main__":
    main()
