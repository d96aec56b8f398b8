"""Time and memory of the exact solvers on slippery grids, and their speed against a dense NumPy backup.

OMP_NUM_THREADS=1 python benchmarks/tabular_scale.py
"""

import resource
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import infer, occupancy, soft_value_iteration

HORIZON, GAMMA = 100, 0.99
SOLVERS = {
    "infer": lambda mdp: infer(mdp, HORIZON),
    "soft_value_iteration": lambda mdp: soft_value_iteration(mdp, GAMMA, horizon=HORIZON),
    "soft_value_iteration, occupancy": lambda mdp: occupancy(
        mdp, soft_value_iteration(mdp, GAMMA, horizon=HORIZON).policy, GAMMA
    ),
    "soft_value_iteration, no horizon": lambda mdp: soft_value_iteration(mdp, GAMMA),
}


def grid(rows, columns):
    layout = ["S" + "." * (columns - 1), *["." * columns] * (rows - 2), "." * (columns - 1) + "G"]
    return GridWorld(layout, slip=0.2, step_reward=-1).mdp


def measure(name, shape):
    """Run in a fresh process, so that the peak is this solver's."""
    mdp = grid(*shape)
    start = time.perf_counter()
    SOLVERS[name](mdp)
    seconds = time.perf_counter() - start
    # ru_maxrss is in bytes on macOS and in KiB on Linux.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{mdp.n_states:>7} states {mdp.transitions.nnz:>8} transitions {seconds:6.2f} s {peak / 1e9:5.2f} GB  {name}"
    )


def dense_backups(mdp, transitions):
    """Values only, with one BLAS call a step: less work than the solver, which also builds the policy."""
    v = np.zeros(mdp.n_states)
    for _ in range(HORIZON):
        q = mdp.rewards + GAMMA * (transitions @ v).reshape(mdp.rewards.shape)
        best = q.max(axis=1)
        v = np.where(mdp.terminal, 0, best + np.log(np.exp(q - best[:, None]).sum(axis=1)))
    return v


def compare_with_dense():
    mdp = grid(50, 50)
    transitions, solve = mdp.transitions.toarray(), SOLVERS["soft_value_iteration"]
    np.testing.assert_allclose(solve(mdp).v[0], dense_backups(mdp, transitions), rtol=1e-9)
    dense = np.median(timeit.repeat(lambda: dense_backups(mdp, transitions), number=1, repeat=5))
    ours = np.median(timeit.repeat(lambda: solve(mdp), number=1, repeat=5))
    print(f"{mdp.n_states} states: dense {dense * 1e3:.0f} ms, sparse {ours * 1e3:.1f} ms, {dense / ours:.0f}x")


if __name__ == "__main__":
    jobs = [(name, shape) for name in SOLVERS for shape in [(100, 100), (250, 400)]]
    for job in jobs:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, *job).result(), flush=True)
    compare_with_dense()
