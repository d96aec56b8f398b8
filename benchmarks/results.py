"""Run the sweeps behind docs/results.md and rewrite their rows of results.csv: python -m benchmarks.results."""

import argparse
import csv
import logging
from pathlib import Path

import gymnasium as gym
import numpy as np

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments import sweep
from sb3_softrl.experiments.reports.tables import csv_table
from sb3_softrl.experiments.runs.logs import read_curves
from sb3_softrl.experiments.runs.scores import read_score

SCORES = Path(__file__).with_suffix(".csv")
KEY = ("part", "algorithm", "env", "seed")
FIRST_SEED = 300  # the configs were tuned on seeds below 100
# These were tuned again after they had been scored, so they are scored on other seeds.
SECOND_SEED = 310
RETUNED = {
    "LunarLander-v3": ["soft_dqn", "kl_ppo"],
    "HalfCheetah-v5": ["kl_trpo"],
}

ALL_FIVE = ["soft_dqn", "kl_ppo", "kl_trpo", "soft_pg", "reinforce"]
CLASSIC = {
    "CartPole-v1": ALL_FIVE,
    "Acrobot-v1": ALL_FIVE,
    "MountainCar-v0": ["soft_dqn", "kl_ppo", "kl_trpo"],
    "LunarLander-v3": ALL_FIVE,
    "Pendulum-v1": ["soft_ql", "kl_ppo", "kl_trpo", "soft_pg"],
}
MUJOCO = ["Hopper-v5", "Walker2d-v5", "HalfCheetah-v5"]
MUJOCO_ALGOS = ["kl_ppo", "kl_trpo", "reinforce"]
PEERS = {"soft_dqn": "dqn", "kl_ppo": "ppo", "kl_trpo": "trpo"}
PEER_ENVS = ["CartPole-v1", "Acrobot-v1", "LunarLander-v3"]
SURROGATES = {
    "no_penalty": {"kl_coef": 0, "kl_target": None},
    "fixed": {"kl_coef": 3, "kl_target": None},
    "adaptive": {"kl_coef": 1, "kl_target": 0.01},
    "clipped": {"kl_coef": 0, "kl_target": None, "clip_range": 0.2},
}


def row(part, algorithm, env, seed, **figures):
    columns = ["timesteps", "episodes", "mean_return", "training_return", "seconds"]
    named = dict(zip(KEY, (part, algorithm, env, seed), strict=True))
    return named | {column: round(figures[column], 2) if column in figures else "" for column in columns}


def measure(part, algos, envs, label=None, first_seed=FIRST_SEED, **options):
    """One row per run. A run that stopped on a NaN has only the step and the training return that it had reached."""
    for outcome in sweep(algos, envs, first_seed=first_seed, **options):
        run = outcome.run
        if outcome.error and label != "no_penalty":
            raise SystemExit(str(outcome))
        steps, returns = read_curves(run.path)["rollout/ep_rew_mean"]
        figures = {"timesteps": int(steps[-1]), "training_return": float(returns[-1])}
        if score := read_score(run):
            figures |= {**vars(score), "seconds": score.wall_time}
        yield row(part, label or run.algo, run.env_id, run.seed, **figures)


def random_return(env_id, episodes=100):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id), buffer_length=episodes)
    env.reset(seed=FIRST_SEED)
    env.action_space.seed(FIRST_SEED)
    while env.episode_count < episodes:
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    return float(np.mean(env.return_queue))


def tuned(part, algos, env, **options):
    retuned = [algo for algo in algos if algo in RETUNED.get(env, ())]
    for first_seed, group in (FIRST_SEED, [algo for algo in algos if algo not in retuned]), (SECOND_SEED, retuned):
        if group:
            yield from measure(part, group, env, first_seed=first_seed, **options)


def classic(folder, jobs):
    for env, algos in CLASSIC.items():
        yield from tuned("classic", algos, env, seeds=5, log_folder=folder / "tuned", jobs=jobs)


def mujoco(folder, jobs):
    for env in MUJOCO:
        yield from tuned("mujoco", MUJOCO_ALGOS, env, seeds=3, episodes=10, log_folder=folder / "tuned", jobs=jobs)


def peers(folder, jobs):
    for env in PEER_ENVS:
        yield from measure("peers", PEERS.values(), env, seeds=3, log_folder=folder / "tuned", jobs=jobs)


def surrogates(folder, jobs):
    options = {"seeds": 3, "episodes": 10, "jobs": jobs, "conf_file": Path(__file__).with_name("ppo_paper.yml")}
    for name, arguments in SURROGATES.items():
        place = folder / "surrogates" / name
        yield from measure("surrogates", "kl_ppo", MUJOCO, name, hyperparams=arguments, log_folder=place, **options)
    for env in MUJOCO:
        yield row("surrogates", "random", env, FIRST_SEED, training_return=random_return(env))


PARTS = {part.__name__: part for part in (classic, mujoco, peers, surrogates)}


def read_scores():
    return list(csv.DictReader(SCORES.read_text(encoding="utf-8").splitlines())) if SCORES.exists() else []


def record(new):
    """Add a row to the CSV, in place of any earlier one of the same run."""
    rows = {tuple(str(one[key]) for key in KEY): one for one in [*read_scores(), new]}
    for one in rows.values():  # csv_table would mark a negative number as text if it stayed a string
        one.update({key: float(one[key]) for key in ("mean_return", "training_return") if one[key] != ""})
    with atomic_write(SCORES) as file:
        file.write(csv_table([rows[key] for key in sorted(rows)]).encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("-f", dest="folder", type=Path, default=Path("logs/results"), help="where the runs are kept")
    parser.add_argument("-j", dest="jobs", type=int, help="runs at a time; one per core by default")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    for part in options.part:
        for new in PARTS[part](options.folder, options.jobs):
            record(new)


if __name__ == "__main__":
    main()
