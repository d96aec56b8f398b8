"""Learning under a limit with default arguments, beside the linear program's answer: python -m benchmarks.limits."""

import argparse
import warnings

import gymnasium as gym
import numpy as np
from scipy.optimize import linprog

import sb3_softrl

CLASSES = ["KLPPO", "TRPO", "SoftPG", "REINFORCE", "SoftDQN"]
HORIZON = 20
# Of the reward and of the cost.
UNITS = [(1, 1), (1e4, 1e-3), (1e-3, 1e4)]


class Risky(gym.Env):
    """A random MDP of 20 steps, in which better-paid actions have more accidents."""

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(3)

    def __init__(self, seed=0, pay=1.0, cost=1.0):
        rng, self._cost = np.random.default_rng(seed), cost
        self.moves, self.risks = rng.dirichlet(np.ones(5), (5, 3)), np.sort(rng.random((5, 3)))
        self.rewards, self.costs = pay * self.risks * rng.uniform(0.5, 1.5, (5, 3)), cost * self.risks
        self._thresholds = self.moves.cumsum(axis=2)
        #: Half-way between the safest policy's cost and the greediest one's.
        self.limit = float(((self.solve(-self.costs) + self.solve(self.rewards)) * self.costs).sum() / 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.time = 0
        return 0, {}

    def step(self, action):
        pair, (move, luck) = (self.state, action), self.np_random.random(2)
        self.state, self.time = min(int(self._thresholds[pair].searchsorted(move)), 4), self.time + 1
        info = {"accidents": self._cost * (luck < self.risks[pair])}
        return self.state, self.rewards[pair], False, self.time == HORIZON, info

    def solve(self, gains, limit=None):
        """The expected visits of each state and action that gain the most. This policy may depend on the time."""
        leaving, arriving = np.repeat(np.eye(5), 3, axis=1), self.moves.reshape(15, 5).T
        flow = np.kron(np.eye(HORIZON), leaving) - np.kron(np.eye(HORIZON, k=-1), arriving)
        bound = {} if limit is None else {"A_ub": np.tile(self.costs.ravel() / limit, (1, HORIZON)), "b_ub": [1]}
        weights = np.tile(-gains.ravel() / np.abs(gains).max(), HORIZON)
        return linprog(weights, A_eq=flow, b_eq=np.eye(5 * HORIZON)[0], **bound).x.reshape(-1, 5, 3).sum(axis=0)

    def shares(self, policy):
        """A policy's exact return over the linear program's, and its exact cost over the limit."""
        chain = np.einsum("sa,sat->st", policy, self.moves)
        states = sum(np.linalg.matrix_power(chain, time)[0] for time in range(HORIZON))
        visits, best = states[:, None] * policy, self.solve(self.rewards, self.limit)
        return (visits * self.rewards).sum() / (best * self.rewards).sum(), (visits * self.costs).sum() / self.limit


def run(name, seed, steps=100_000):
    """Each seed has its own MDP and units."""
    env = Risky(seed, *UNITS[seed % len(UNITS)])
    model = getattr(sb3_softrl, name)("MlpPolicy", env, limits={"accidents": env.limit}, seed=seed).learn(steps)
    policy, random_share = model.action_probabilities(np.arange(5)), getattr(model, "exploration_rate", 0)
    return env.shares((1 - random_share) * policy + random_share / 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algo", nargs="+", default=CLASSES, choices=CLASSES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(200, 203))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| class | return over the optimum | cost over the limit |\n|---|--:|--:|")
    for name in options.algo:
        columns = np.array([run(name, seed) for seed in options.seeds]).T
        cells = (f"{one.mean():.3f} ({one.min():.3f}–{one.max():.3f})" for one in columns)
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
