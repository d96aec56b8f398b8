import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.quiver import Quiver
from numpy.testing import assert_allclose, assert_array_equal

from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import infer, plot_messages, plot_values, soft_value_iteration

ENV = GridWorld(["S#G", "..."], step_reward=-1)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_arrows_trace_the_only_route_over_the_values():
    plan = soft_value_iteration(ENV.mdp, gamma=1, temperature=0)
    ax = plot_values(plan.v, plan.policy, ENV.shape, walls=ENV.walls, terminal=ENV.mdp.terminal)
    ax.figure.canvas.draw()
    assert ax.images[0].get_array().tolist() == [[-3, None, 0], [-2, -1, 0]]
    arrows = {
        (y, x): (np.sign(v), np.sign(u))
        for quiver in ax.findobj(Quiver)
        for x, y, u, v in zip(quiver.X, quiver.Y, quiver.U, quiver.V, strict=True)
        if u or v
    }
    assert arrows == {(0, 0): (1, 0), (1, 0): (0, 1), (1, 1): (0, 1), (1, 2): (-1, 0)}


def test_the_top_two_rows_multiply_to_the_third():
    post = infer(ENV.mdp, horizon=6)
    figure = plot_messages(post, ENV.shape, steps=[1, 4], walls=ENV.walls)
    forward, backward, marginals = np.reshape([ax.images[0].get_array().filled(0) for ax in figure.axes], (3, 2, 6))
    assert_array_equal(marginals, post.marginals[[1, 4]])
    assert_allclose(forward * backward / (forward * backward).sum(axis=1, keepdims=True), marginals)


def test_a_short_horizon_shows_each_step_once():
    assert [ax.get_title() for ax in plot_messages(infer(ENV.mdp, 2), ENV.shape).axes[:2]] == ["t = 0", "t = 1"]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="one entry per cell of a 2×2 grid"):
        plot_values(np.zeros(6), None, (2, 2))
    with pytest.raises(ValueError, match="a column per move"):
        plot_values(np.zeros(6), np.ones((6, 5)), (2, 3))
    with pytest.raises(ValueError, match="steps must be integers from 0 to 1"):
        plot_messages(infer(ENV.mdp, 2), ENV.shape, steps=[2])


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        plot_values(np.zeros(6), None, (2, 3))
    with pytest.raises(ImportError, match=r"\[plot\]"):
        plot_messages(infer(ENV.mdp, horizon=3), (2, 3))
