import runpy
from pathlib import Path

import numpy as np

from sb3_softrl.tabular import sample_trajectories, soft_value_iteration

SCRIPT = runpy.run_path(Path(__file__).parents[2] / "examples/bus_engines.py")


def test_the_example_recovers_the_costs_of_a_simulated_superintendent(tmp_path):
    mdp, costs = SCRIPT["engine_model"]([0.39, 0.6, 0.01]), np.array([10.0, 2.3])
    rewards = np.stack([-0.001 * costs[1] * np.arange(90), np.full(90, -costs[0])], axis=1)
    buses = sample_trajectories(mdp, soft_value_iteration(mdp.with_rewards(rewards), 0.9999).policy, 200, 150, seed=0)
    rows = np.column_stack([np.repeat(np.arange(200), 150), np.concatenate(buses.episodes)])
    np.savetxt(tmp_path / "buses.csv", rows, "%d", ",", header="bus,mileage_bin,replaced", comments="")
    decisions, fit = SCRIPT["estimate"](SCRIPT["read"](tmp_path / "buses.csv"))
    assert len(decisions) == 200 * 149
    assert (np.abs(fit.weights - costs) < 3 * fit.standard_errors).all() and (fit.standard_errors < costs / 8).all()
    line = SCRIPT["draw"](decisions, fit).axes[0].lines[0]
    assert line.get_ydata()[40] == 100 * fit.policy[40, 1]
    # After its first 100 months, a fleet replaces engines at about the long-run rate.
    engines, low, high = SCRIPT["demand"](fit, 1)
    assert low < engines < high and abs(engines - 12 * buses.actions[:, 100:].mean()) < 0.02
