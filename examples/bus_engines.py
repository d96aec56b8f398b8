"""Rust's (1987) model of when a superintendent replaces a bus engine, fitted to his decisions.

Usage: python bus_engines.py FILE, where FILE has the columns bus, mileage_bin and replaced, in order of time.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium import spaces
from matplotlib.figure import Figure
from scipy import stats

from sb3_softrl import Dataset
from sb3_softrl.tabular import TabularMDP, fit_reward

BINS, MILES = 90, 5000
KEEP, REPLACE = 0, 1


def read(path):
    columns = {"observation": "mileage_bin", "action": "replaced", "episode": "bus"}
    return Dataset.from_table(path, **columns, observation_space=spaces.Discrete(BINS))


def engine_model(growth):
    """A month adds 0, 1, 2, ... bins with these probabilities, to the old engine's mileage or to a new one's."""
    transitions = np.zeros((BINS, 2, BINS))
    for step, chance in enumerate(growth):
        transitions[np.arange(BINS), KEEP, np.minimum(np.arange(BINS) + step, BINS - 1)] += chance
        transitions[:, REPLACE, step] += chance
    return TabularMDP(transitions, np.zeros((BINS, 2)), initial=np.arange(BINS) == 0)


def estimate(data):
    """As in the paper, each bus's first month gives only the mileage that the second starts from."""
    later = np.ones(len(data), bool)
    later[np.cumsum(data.episode_lengths) - data.episode_lengths] = False
    bins, replaced = data.observations, data.actions
    # The paper's counts come out if the month of a replacement adds one bin.
    growth = np.bincount(np.where(replaced == KEEP, np.roll(bins, -1) - bins, 1)[np.roll(later, -1)])
    decisions = replace(
        data, observations=bins[later], actions=replaced[later], episode_lengths=data.episode_lengths - 1
    )
    costs = {"replacement": np.tile([0, -1], (BINS, 1)), "maintenance": np.outer(np.arange(BINS), [-0.001, 0])}
    return decisions, fit_reward(engine_model(growth / growth.sum()), decisions, costs, 0.9999)


def draw(decisions, fit, width=8):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, groups = figure.subplots(), decisions.observations // width
    months, replacements = np.bincount(groups), np.bincount(groups, decisions.actions).astype(int)
    rates, miles = replacements / months, np.bincount(groups, decisions.observations + 0.5) / months * MILES / 1000
    low, high = np.transpose([stats.binomtest(k, n).proportion_ci() for k, n in zip(replacements, months, strict=True)])
    shown = np.arange(decisions.observations.max() + 1)
    axes.plot((shown + 0.5) * MILES / 1000, 100 * fit.policy[shown, REPLACE], label="fitted")
    spread = 100 * np.array([rates - low, high - rates])
    axes.errorbar(
        miles, 100 * rates, spread, fmt="o", color="black", linewidth=0.8, label="observed, with 95% intervals"
    )
    axes.set(
        xlabel="thousands of miles since the last replacement", ylabel="engines replaced, % a month", ylim=(-0.5, 16)
    )
    axes.legend(frameon=False, loc="upper left")
    return figure


def demand(fit, factor):
    """Engines per bus and year in the long run, with a 95% interval, if a replacement cost so many times as much."""
    return fit.what_if(features={"replacement": np.tile([0, -factor], (BINS, 1))}).total([0, 12])


def draw_demand(fit):
    """At higher costs, engines would be kept beyond the last bin."""
    figure, factors = Figure(figsize=(6, 3.6), layout="constrained"), np.linspace(0.3, 1.6, 27)
    axes, (engines, low, high) = figure.subplots(), np.transpose([demand(fit, factor) for factor in factors])
    axes.plot(factors, engines, label="fitted")
    axes.fill_between(factors, low, high, alpha=0.25, linewidth=0, label="95% interval")
    axes.set(xlabel="cost of a replacement, as a multiple of the real one", ylabel="engines per bus and year")
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    decisions, fit = estimate(read(sys.argv[1]))
    print(fit.summary())
    print("standard errors from the outer product:", fit.outer_product_errors.round(3))
    print("standard errors from the Hessian:", fit.hessian_errors.round(3))
    print("engines per bus and year: {:.3f}, from {:.3f} to {:.3f}".format(*demand(fit, 1)))
    images = Path(__file__).parents[1] / "docs" / "images"
    draw(decisions, fit).savefig(images / "bus_engines.png", dpi=110)
    draw_demand(fit).savefig(images / "bus_demand.png", dpi=110)
