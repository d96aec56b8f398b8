"""Time per step and peak memory at ten times the steps, envs and buffer size, and the time to start."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from timeit import timeit

from benchmarks.speed import ROWS, SB3_DQN, SB3_PPO, SB3_SAC
from benchmarks.worker import Worker, build

PEERS = {"KLPPO": SB3_PPO, "SoftDQN": SB3_DQN, "SoftAC": SB3_SAC}
PPO = ROWS["ppo"]._replace(steps=20_480)
DQN = ROWS["dqn"]._replace(steps=20_000)


def with_buffer(size, row=DQN, **changes):
    return row._replace(arguments=row.arguments | {"buffer_size": size}, **changes)


CASES = {
    "base": [PPO, with_buffer(20_000), with_buffer(5000, ROWS["sac"], steps=5000)],
    "10× steps": [PPO._replace(steps=204_800), with_buffer(20_000, steps=200_000)],
    "10× envs": [PPO._replace(extra={"n_envs": 10}), with_buffer(20_000, extra={"n_envs": 10})],
    "10× steps and buffer": [with_buffer(200_000, steps=200_000), with_buffer(50_000, ROWS["sac"], steps=50_000)],
}


def peak(row, side):
    with Worker() as worker:
        return worker.run(**row.job(side, 0)[1])["peak_mib"]


def microseconds(rows, rounds=15):
    """CPU time per step once each case's steps have been taken. The cases take turns, as the machine's speed drifts."""
    names = "cls", "env_id", "n_envs", "arguments", "seed"
    models = [build(*map(row.job("ours", 0)[1].get, names)).learn(row.steps) for row in rows]
    times = [[] for _ in rows]
    for _ in range(rounds):
        for model, own in zip(models, times, strict=True):
            before, start = model.num_timesteps, time.process_time()
            model.learn(2048, reset_num_timesteps=False)
            own.append(1e6 * (time.process_time() - start) / (model.num_timesteps - before))
    return [median(own) for own in times]


START = """
import sys, time, sb3_softrl
cls, start = sb3_softrl.KLPPO, time.perf_counter()
cls("MlpPolicy", "CartPole-v1", device="cpu", engine=sys.argv[1]).predict([0.0] * 4)
print(time.perf_counter() - start)
"""


def start_up():
    """The seconds that the fast engine adds to a process: in the first one, and then in later ones."""
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"NUMBA_CACHE_DIR": cache}, "capture_output": True, "check": True}
        times = [
            [
                float(subprocess.run([sys.executable, "-c", START, engine], **options).stdout)
                for engine in ("numpy", "autograd")
            ]
            for _ in range(6)
        ]
    first, *later = (fast - plain for fast, plain in times)
    return first, median(later)


def share_of_peak(rounds=15):
    """The GFLOPS of the wide SoftDQN's `learn`, and those of a large matrix product in NumPy or torch, in turns."""
    import numpy as np
    import torch as th

    job = ROWS["lander"].job("ours", 0)[1]
    model = build(*map(job.get, ("cls", "env_id", "n_envs", "arguments", "seed"))).learn(200)
    # For each env step: a batch through the target network, and forward and twice backward through the other.
    per_step = 4 * model.batch_size * 2 * sum(one.numel() for one in model.q_net.parameters() if one.ndim == 2)
    square = np.ones((1024, 1024), np.float32)
    calls = [
        lambda: model.learn(100, reset_num_timesteps=False),
        lambda: square @ square,
        lambda: th.from_numpy(square) @ th.from_numpy(square),
    ]
    ours, *products = np.min([[timeit(call, number=1) for call in calls] for _ in range(rounds)], axis=0)
    return 100 * per_step / ours / 1e9, 2 * 1024**3 / min(products) / 1e9


def main():
    print("The first process compiles for {:.0f} s, and a later one adds {:.2f} s.\n".format(*start_up()))
    print("| algorithm | case | µs per step | peak MiB | SB3's peak MiB | ratio |\n|---|---|--:|--:|--:|--:|")
    cases = sorted(((case, row) for case, rows in CASES.items() for row in rows), key=lambda pair: pair[1].ours)
    # A child inherits the peak of its parent, so these come before this process has loaded any library.
    # SB3's peak is taken from a short run, which can only lower it.
    peaks = [
        (peak(row, "ours"), peak(row._replace(steps=min(row.warm_up * 2, 4096)), PEERS[row.ours])) for _, row in cases
    ]
    for (case, row), spent, (ours, theirs) in zip(cases, microseconds([row for _, row in cases]), peaks, strict=True):
        print(f"| {row.ours} | {case} | {spent:.0f} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")
    print("\nSoftDQN at 256×256 runs at {:.0f} GFLOPS, and BLAS at {:.0f}.".format(*share_of_peak()))


if __name__ == "__main__":
    main()
