"""`fit_reward` on simulated people: how often its intervals cover the truth, and what a large road network costs."""

import argparse
import resource
import time
import warnings
from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from sb3_softrl.tabular import TabularMDP, fit_reward, occupancy, sample_trajectories, soft_value_iteration

ROUTE_WEIGHTS = np.array([-2.0, -0.6, -0.5, -3.0])


def roads(side, rng):
    """A square grid of two-way streets. A state is a link, and an action is the heading of the next one."""
    headings = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    heads = np.argwhere(np.ones((side, side)))[:, None] + headings
    exists = ((heads >= 0) & (heads < side)).all(axis=2)
    numbers, n = np.cumsum(exists).reshape(exists.shape) - 1, exists.sum()
    junctions = heads[exists] @ [side, 1]
    allowed = exists[junctions]
    following = np.where(allowed, numbers[junctions], np.arange(n)[:, None])
    turns = (np.arange(4) - np.nonzero(exists)[1][:, None]) % 4
    minutes = rng.uniform(0.3, 1.5, n)[following]
    features = {"minutes": minutes, "link": np.ones((n, 4)), "left turn": turns == 3, "U-turn": turns == 2}
    moves = sparse.csr_array((np.ones(4 * n), (np.arange(4 * n), following.ravel())), (4 * n, n))
    return TabularMDP(moves, np.zeros((n, 4)), np.full(n, 1 / n)), features, allowed


def trips(mdp, features, allowed, weights, goals, rng):
    """From random origins. Each goal's values come from a linear system of its own, and not from the package."""
    n, following = mdp.n_states, mdp.transitions.indices.reshape(allowed.shape)
    factors, episodes = np.exp(np.stack(list(features.values()), axis=2) @ weights) * allowed, {}
    for goal in np.unique(goals):
        others = np.arange(n) != goal
        moves = sparse.csc_array(((factors * others[:, None]).ravel(), (np.arange(n).repeat(4), following.ravel())))
        z = spsolve(sparse.eye_array(n, format="csc") - moves, 1.0 - others, "MMD_AT_PLUS_A")
        chances = np.cumsum(factors * z[following], axis=1)
        for index in np.flatnonzero(goals == goal):
            state, episodes[index] = rng.choice(np.flatnonzero(others)), []
            while state != goal:
                action = chances[state].searchsorted(rng.random() * chances[state, -1])
                episodes[index].append((state, action))
                state = following[state, action]
    return [episodes[index] for index in range(len(goals))]


def routes(seed):
    rng = np.random.default_rng(seed)
    mdp, features, allowed = roads(51, rng)
    goals = rng.choice(mdp.n_states, 500, replace=False).repeat(4)
    episodes, start = trips(mdp, features, allowed, ROUTE_WEIGHTS, goals, rng), time.process_time()
    fit = fit_reward(mdp, episodes, features, gamma=1, goals=goals, prior=allowed)
    print(f"{mdp.n_states:,} links; the true weights are {ROUTE_WEIGHTS}\n{fit.summary()}")
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{fit.n_iterations} iterations, {time.process_time() - start:.0f} s of CPU, {memory:.2f} GB at the peak")


# Each case draws a fit, and gives the true value of its first weight.


def shoppers(n, rng, unequal=False):
    """Tastes differ, and are symmetric about 0."""
    lengths = rng.geometric(1 / 30, n) if unequal else np.full(n, 30)
    chances = 1 / (1 + np.exp(-rng.normal(0, 1.5, n)))
    episodes = [np.outer(rng.random(length) < chance, [0, 1]) for length, chance in zip(lengths, chances, strict=True)]
    return fit_reward(TabularMDP(np.ones((1, 2, 1)), [[0, 0]], [1]), episodes, {"brand": [[0, 1]]}, gamma=0), 0


def planning_problem():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(10, 3, 3))
    mdp = TabularMDP(rng.dirichlet(np.full(10, 0.3), (10, 3)), features @ [0.7, -0.5, 0.3], np.full(10, 0.1))
    return mdp, features, soft_value_iteration(mdp, 0.9).policy


MDP, FEATURES, POLICY = planning_problem()
CHANGED = FEATURES + np.diag([1, 0, 0])


def planners(n, rng):
    """All have the same three weights."""
    episodes = sample_trajectories(MDP, POLICY, n, 30 if n > 1 else 300, seed=rng).episodes
    return fit_reward(MDP, episodes, FEATURES, 0.9), 0.7


def coverage(repeats, seed):
    changed = MDP.with_rewards(CHANGED @ [0.7, -0.5, 0.3])
    demand = occupancy(changed, soft_value_iteration(changed, 0.9).policy, 1, 5)[:, 0].sum()
    cases = {
        "people differ": shoppers,
        "people differ, and so do their episodes' lengths": partial(shoppers, unequal=True),
        "people are alike, and plan ahead": planners,
    }
    print("| episodes | 1 | 10 | 40 | 400 |\n|---|--:|--:|--:|--:|")
    for name, case in cases.items():
        rows = {}
        for n in (1, 10, 40, 400)[case is not planners :]:
            rng, hits = np.random.default_rng([seed, n]), {}
            for _ in range(repeats):
                fit, truth = case(n, rng)
                hits.setdefault(name, []).append(fit.intervals[0][0] <= truth <= fit.intervals[1][0])
                naive = abs(fit.weights[0] - truth) <= 1.96 * fit.hessian_errors[0]
                hits.setdefault("the same, by 1.96 `hessian_errors`", []).append(naive)
                if case is planners:
                    _, low, high = fit.what_if(features=CHANGED, steps=5).total([1, 0, 0])
                    hits.setdefault("the same, for a total of `what_if`", []).append(low <= demand <= high)
            for row, covered in hits.items():
                rows.setdefault(row, []).append(f"{100 * np.mean(covered):.1f}")
        for row, cells in rows.items():
            print(f"| {row} |", " | ".join([""] * (4 - len(cells)) + cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["coverage", "routes"])
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    routes(options.seed) if options.table == "routes" else coverage(options.repeats, options.seed)
