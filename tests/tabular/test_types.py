import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from benchmarks.people import FEATURES, MDP, roads, trips
from sb3_softrl.tabular import fit_reward, occupancy, sample_trajectories, soft_value_iteration
from tests.tabular.problems import errors_by_differences, single_state

pytestmark = pytest.mark.filterwarnings("error")
TASTES, FEW = np.array([[1.0, -0.5], [-0.5, 0.5]]), FEATURES[..., :2]


def policy_of(weights):
    return soft_value_iteration(MDP.with_rewards(FEW @ weights), 0.9).policy


EPISODES = [
    episode
    for seed, n in enumerate([140, 60])
    for episode in sample_trajectories(MDP, policy_of(TASTES[seed]), n, 8, seed=seed).episodes
]


@pytest.fixture(scope="module")
def fit():
    return fit_reward(MDP, [*EPISODES, []], FEW, 0.9, types=2, starts=2)


def joint(parameters):
    states, actions = np.transpose(EPISODES)
    each = [np.log(policy_of(weights)[states, actions]).sum(axis=0) for weights in parameters[:4].reshape(2, 2)]
    return np.transpose(each) + np.log([parameters[4], 1 - parameters[4]])


def test_two_types_of_planner_have_the_mixtures_maximum_and_errors(fit):
    parameters = np.append(fit.weights, fit.shares[0])
    gradient, hessian, clustered = errors_by_differences(lambda x: logsumexp(joint(x), axis=1), parameters)
    assert_allclose(gradient, 0, atol=1e-3)
    assert_allclose(fit.hessian_errors.ravel(), hessian[:4], rtol=1e-3)
    assert_allclose(np.append(fit.standard_errors, fit.share_errors), clustered[[0, 1, 2, 3, 4, 4]], rtol=1e-3)
    assert (np.abs(parameters - np.append(TASTES, 0.7)) < 3 * clustered).all()
    assert_allclose(fit.memberships, [*softmax(joint(parameters), axis=1), fit.shares], atol=1e-9)
    assert fit.score(EPISODES[:5]) == pytest.approx(logsumexp(joint(parameters), axis=1)[:5].sum())
    assert f"BIC {5 * np.log(200) - 2 * logsumexp(joint(parameters), axis=1).sum():.1f}" in fit.summary()


def test_the_visits_are_those_of_the_types_in_their_shares(fit):
    each = [occupancy(MDP, policy_of(weights), 1, 4) for weights in fit.weights]
    scenario = fit.what_if(steps=4)
    assert_allclose(scenario.visits, np.tensordot(fit.shares, each, 1))
    assert_allclose(scenario.policy, [policy_of(weights) for weights in fit.weights])


def test_travellers_have_types_too():
    rng = np.random.default_rng(0)
    mdp, features, allowed = roads(4, rng)
    goals, tastes = np.tile([0, 47], 150), np.array([[-4, 0, -2, -3], [-1, -0.6, 0.5, -1]])
    parts = zip(tastes, np.split(goals, [200]), strict=True)
    episodes = [trip for weights, own in parts for trip in trips(mdp, features, allowed, weights, own, rng)]
    fit = fit_reward(mdp, episodes, features, 1, goals=goals, prior=allowed, types=2, starts=1)
    assert (np.abs(fit.weights - tastes) < 3 * fit.standard_errors).all()
    assert fit.policy.shape == (2, 2, 48, 4) and fit.goal_probabilities(episodes[1][:-1]).argmax() == 47


@pytest.mark.parametrize("length", [1, 10])
def test_more_types_than_the_data_can_tell_apart_are_named(length):
    episodes = np.random.default_rng(0).integers([1, 2], size=(100, length, 2))
    with pytest.warns(RuntimeWarning, match="types=2 is more than the data can tell apart: types=1"):
        fit = fit_reward(single_state([0, 0]), episodes, [[[0], [1]]], 0, types=2, starts=2)
    assert length > 1 or np.isinf(fit.standard_errors).all()
    assert "share of type 1" in fit.summary()
    with pytest.raises(ValueError, match=r"types=3 is more than .* 2 episodes"):
        fit_reward(single_state([0, 0]), episodes[:2], types=3)


def test_a_type_that_never_buys_has_no_finite_weight():
    episodes = [[(0, 0)] * 20] * 30 + [[(0, 0)] * n + [(0, 1)] * (20 - n) for n in range(6, 14)]
    with pytest.warns(RuntimeWarning, match="'buy' in type 0 have no finite value"):
        fit = fit_reward(single_state([0, 0]), episodes, {"buy": [[0, 1]]}, 0, types=2, starts=2)
    assert fit.weights[1, 0] == pytest.approx(np.log(10.5 / 9.5), abs=1e-4) and np.isfinite(fit.standard_errors[1, 0])
