import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from benchmarks.people import FEATURES, MDP, POLICY
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import TabularMDP, fit_reward, occupancy, sample_trajectories, soft_value_iteration
from tests.tabular.problems import single_state

pytestmark = pytest.mark.filterwarnings("error")
SHOPPERS = [[(0, 0)] * (10 - n) + [(0, 1)] * n for n in (1, 2, 2, 3, 5)]


def test_a_doubled_price_doubles_the_log_odds_and_their_interval():
    fit = fit_reward(single_state([0, 0]), SHOPPERS, {"price": [[0, 3]]}, 0)
    scenario = fit.what_if(features={"price": [[0, 6]]})
    expected = expit(6 * np.ravel([fit.weights, *fit.intervals]))
    assert_allclose(np.array([scenario.policy, *scenario.policy_interval])[:, 0, 1], expected, rtol=1e-6)
    assert scenario.visits[0, 1] == pytest.approx(expected[0])
    assert_allclose(scenario.total([0, 1])[1:], np.array(scenario.visits_interval)[:, 0, 1])
    assert_allclose(scenario.total([1, 1]), 1)


def test_a_change_in_a_long_run_total_has_the_delta_methods_interval():
    fit = fit_reward(MDP, sample_trajectories(MDP, POLICY, 2000, 5, seed=0).episodes, FEATURES, 0.9)
    other = TabularMDP(MDP.transitions[::-1], MDP.rewards, MDP.initial)

    def demand(mdp, weights):
        policy = soft_value_iteration(mdp.with_rewards(FEATURES @ weights), 0.9).policy
        chain = np.einsum("sa,sat->st", policy, mdp.transitions.toarray().reshape(10, 3, 10))
        return np.linalg.matrix_power(chain, 1024)[0] @ policy[:, 0]

    def change(weights):
        return demand(other, weights) - demand(MDP, weights)

    slope = np.array([change(fit.weights + step) - change(fit.weights - step) for step in 1e-4 * np.eye(3)]) / 2e-4
    value, low, high = fit.what_if(other).total([1, 0, 0], baseline=fit.what_if())
    assert value == pytest.approx(change(fit.weights))
    assert_allclose([value - low, high - value], 1.96 * np.sqrt(slope @ fit.covariance @ slope), rtol=0.01)


@pytest.mark.parametrize("horizon", [None, 6])
def test_visits_are_counted_until_the_episode_ends(horizon):
    mdp, windy = (GridWorld(["S..", "..G"], slip=slip, step_reward=-2).mdp for slip in (0.1, 0.4))
    episodes = sample_trajectories(mdp, soft_value_iteration(mdp, 0.9).policy, 30, 6, seed=0).episodes
    fit = fit_reward(mdp, episodes, {"step": np.ones((6, 4))}, 0.9, horizon=horizon)
    policy = soft_value_iteration(windy.with_rewards(fit.rewards), 0.9, horizon=horizon).policy
    assert_allclose(fit.what_if(windy).visits, occupancy(windy, policy, 1), atol=1e-9)


def test_what_depends_on_weights_that_are_not_identified_can_be_anything():
    with pytest.warns(RuntimeWarning, match="not identified"):
        fit = fit_reward(single_state([0, 0]), SHOPPERS, {"price": [[0, 3]], "brand": [[0, 1]]}, 0)
    assert np.ptp(fit.what_if().policy_interval, axis=0).max() < 0.5
    scenario = fit.what_if(features={"price": [[0, 6]]})
    assert np.array(scenario.policy_interval)[:, 0, 1].tolist() == [0, 1] and scenario.total([0, 1])[1:] == (0, np.inf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": {"cost": [[0, 1]]}}, "no feature 'cost'; it has 'price'"),
        ({"features": np.ones((1, 2, 2))}, "the fit's 1 features, got 2"),
        ({"mdp": MDP}, "must have the states and actions"),
        ({"steps": 0}, "steps must be"),
    ],
)
def test_bad_scenarios_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_reward(single_state([0, 0]), SHOPPERS, {"price": [[0, 3]]}, 0).what_if(**arguments)


def test_closing_a_road_keeps_the_spare_actions_forbidden():
    mdp = TabularMDP(np.eye(3)[[[1, 2], [2, 2], [0, 0]]], np.zeros((3, 2)), [1, 0, 0])
    trips, exists = [[(0, 1)]] * 30 + [[(0, 0), (1, 0)]] * 10, np.array([[1, 1], [1, 0], [1, 0]], bool)
    fit = fit_reward(mdp, trips, {"minutes": np.ones((3, 2))}, gamma=1, prior=exists, goals=[2] * 40)
    assert_allclose(fit.what_if(closed=[[0, 1], [0, 0], [0, 0]]).visits, [[1, 0], [1, 0], [0, 0]], atol=1e-9)
    with pytest.raises(ValueError, match="over steps=None, and this over 12"):
        fit.what_if(steps=12).total([0, 1], baseline=fit.what_if())
