import itertools
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.people import shoppers
from sb3_softrl import Dataset
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import TabularMDP, fit_reward, infer, sample_trajectories, soft_value_iteration
from tests.offline.problems import logs_of
from tests.support import random_mdp
from tests.tabular.problems import single_state

MDP, BANDIT = random_mdp(3), single_state([0, 0])
FEATURES = np.random.default_rng(0).normal(size=(5, 3, 2))
POLICY = soft_value_iteration(MDP.with_rewards(FEATURES @ [1.0, -0.5]), 0.9).policy
LOGS = logs_of(MDP, POLICY, 300, 6, seed=0)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("horizon", [None, 6])
def test_standard_errors_are_those_of_finite_differences(horizon):
    fit = fit_reward(MDP, LOGS, FEATURES, 0.9, temperature=0.5, horizon=horizon)
    times = np.concatenate([np.arange(length) for length in LOGS.episode_lengths])

    def log_probs(change):
        rewards = FEATURES @ (fit.weights + change)
        policy = soft_value_iteration(MDP.with_rewards(rewards), 0.9, 0.5, horizon=horizon).policy
        return np.log(policy[(*[times][: bool(horizon)], LOGS.observations, LOGS.actions)])

    steps = 1e-3 * np.eye(2)
    hessian = [
        [(log_probs(a + b) - log_probs(a - b) - log_probs(b - a) + log_probs(-a - b)).sum() / 4e-6 for a in steps]
        for b in steps
    ]
    scores = np.array([(log_probs(step) - log_probs(-step)) / 2e-3 for step in steps])
    inverse = np.linalg.inv(np.negative(hessian))
    influences = inverse @ np.add.reduceat(scores, np.flatnonzero(times == 0), axis=1)
    assert_allclose(fit.covariance, influences @ influences.T * 300 / 299, rtol=1e-4)
    assert_allclose(fit.standard_errors**2, np.diag(fit.covariance))
    assert_allclose(fit.hessian_errors, np.sqrt(np.diag(inverse)), rtol=1e-4)
    assert_allclose(fit.outer_product_errors, np.sqrt(np.diag(np.linalg.inv(scores @ scores.T))), rtol=1e-4)
    assert fit.score(LOGS.select(slice(10))) == pytest.approx(log_probs(0)[: LOGS.episode_lengths[:10].sum()].sum())


def test_named_features_of_both_shapes_are_summarised():
    of_state = np.array([1.0, 0, 2, 0, 0])
    fit = fit_reward(MDP, LOGS, {"taste": FEATURES[..., 0], "place": of_state}, 0.9)
    plain = fit_reward(MDP, LOGS, np.stack([FEATURES[..., 0], np.tile(of_state[:, None], 3)], axis=2), 0.9)
    assert_allclose(fit.weights, plain.weights)
    assert fit.summary().splitlines()[2].split()[:3] == [
        "place",
        f"{fit.weights[1]:.5g}",
        f"{fit.standard_errors[1]:.4g}",
    ]


def test_weights_that_are_not_identified_are_named():
    features = {"a": FEATURES[..., 0], "b": FEATURES[..., 1], "twice b": 2 * FEATURES[..., 1]}
    with pytest.warns(RuntimeWarning, match="weights of 'b', 'twice b' are not identified"):
        fit = fit_reward(MDP, LOGS, features, 0.9)
    assert_allclose(
        fit.standard_errors, [fit_reward(MDP, LOGS, FEATURES, 0.9).standard_errors[0], np.inf, np.inf], rtol=1e-3
    )


@pytest.mark.parametrize("gamma", [0, 0.9, 0.99999])
def test_the_fit_is_the_same_in_any_units(gamma):
    plain, scaled = (fit_reward(MDP, LOGS, FEATURES * units, gamma) for units in ([1, 1], [1e-7, 1e9]))
    assert plain.converged and scaled.converged
    assert_allclose(np.multiply([scaled.weights, *scaled.intervals], [1e-7, 1e9]), [plain.weights, *plain.intervals])


def test_equal_episodes_give_students_interval():
    bought = np.array([1, 2, 2, 3, 7])
    fit = fit_reward(BANDIT, [[(0, 0)] * (10 - n) + [(0, 1)] * n for n in bought], [[[1e6], [1e6 + 1]]], 0)
    error = stats.sem(bought / 10) / (0.3 * 0.7)
    assert_allclose([fit.weights[0], fit.standard_errors[0]], [np.log(3 / 7), error])
    halves = fit_reward(BANDIT, [[(0, 0)] * (10 - n) + [(0, 1)] * n for n in bought + 2], [[[0], [1]]], 0)
    assert_allclose(np.ravel(halves.intervals), stats.t.interval(0.95, 4, 0, stats.sem(bought / 10) * 4))


def test_one_episode_is_clustered_by_its_stretches_and_copies_fall_back_on_the_hessian():
    steps = np.random.default_rng(0).integers([1, 2], size=(200, 2))
    whole, cut, copies = (
        fit_reward(BANDIT, one, [[[0], [1]]], 0) for one in ([steps], np.split(steps, 20), [steps] * 2)
    )
    assert_allclose(whole.intervals, cut.intervals)
    assert "20 stretches of one episode" in whole.summary() and "from the Hessian" in copies.summary()
    assert copies.standard_errors[0] == pytest.approx((400 * steps[:, 1].var()) ** -0.5)


@pytest.mark.slow
@pytest.mark.parametrize("n", [10, 40])
def test_the_intervals_cover_the_truth_when_people_differ(n):
    rng = np.random.default_rng([100, n])
    low, high = np.transpose([np.ravel(shoppers(n, rng, unequal=True)[0].intervals) for _ in range(1000)])
    assert 0.93 <= np.mean((low < 0) & (high > 0)) <= 0.97


@pytest.mark.parametrize("gamma", [0, 0.9])
def test_separation_is_named_and_leaves_the_other_weights_alone(gamma):
    """The demonstrators never took action 1 in state 0, so only forbidding it explains them best."""
    allowed = np.arange(15).reshape(5, 3) != 1
    data = logs_of(MDP, allowed / allowed.sum(axis=1, keepdims=True), 50, 6, seed=0)
    with pytest.warns(RuntimeWarning, match="weights of 'never' have no finite value, because of perfect separation"):
        fit = fit_reward(MDP, data, {"taste": FEATURES[..., 0], "never": ~allowed}, gamma)
    limit = fit_reward(MDP, data, FEATURES[..., :1], gamma, prior=allowed)
    assert not fit.converged and "no finite value" in fit.summary()
    assert_allclose([fit.weights[0], *fit.standard_errors], [*limit.weights, *limit.standard_errors, np.inf], rtol=1e-6)


def test_an_outlier_is_not_taken_for_separation():
    mdp = TabularMDP(np.full((2, 2, 2), 0.5), np.zeros((2, 2)), [1, 0])
    fit = fit_reward(mdp, [[(0, 1)], [(0, 1)], [(0, 0)], [(1, 1)]], [[[0], [1]], [[0], [1e5]]], 0)
    assert fit.converged and fit.weights[0] == pytest.approx(np.log(2))


def test_held_out_steps_are_scored_with_their_own_masks():
    allowed = np.arange(15).reshape(5, 3) != 1
    fit, test = (
        fit_reward(MDP, LOGS, FEATURES, 0.9),
        logs_of(MDP, allowed / allowed.sum(1, keepdims=True), 20, 6, seed=0),
    )
    policy = soft_value_iteration(MDP.with_rewards(fit.rewards), 0.9, prior=allowed).policy
    expected = np.log(policy[test.observations, test.actions]).sum()
    assert fit.score(replace(test, masks=allowed[test.observations])) == pytest.approx(expected)


def test_impossible_moves_warn():
    mdp = GridWorld(["S..", "..G"]).mdp
    with pytest.warns(RuntimeWarning, match="1 of 3 .* demonstration 1, step 1, action 0 leads from state 1 to 2"):
        fit_reward(mdp, [[(0, 2), (1, 2)], [(0, 2), (1, 0), (2, 1)]], gamma=0.9)


def test_a_datasets_masks_are_the_priors_zeros():
    allowed = np.ones((5, 3), bool)
    allowed[0, 1] = False
    data = logs_of(MDP, allowed / allowed.sum(axis=1, keepdims=True), 50, 6, seed=0)
    masked = fit_reward(MDP, replace(data, masks=allowed[data.observations]), FEATURES, 0.9)
    assert_allclose(masked.policy, fit_reward(MDP, data, FEATURES, 0.9, prior=allowed).policy)


def test_counted_dynamics_follow_the_stated_rules():
    table = {
        "e": [1, 1, 1, 2, 2],
        "s": [0, 0, 1, 0, 1],
        "a": [0, 0, 1, 0, 0],
        "r": [1, 2, -5, 6, 7],
        "end": [0, 0, 1, 0, 0],
    }
    data = Dataset.from_table(table, observation="s", action="a", reward="r", episode="e", terminated="end")
    with pytest.warns(RuntimeWarning, match="2 of the 4 actions in visited states"):
        mdp = TabularMDP.from_dataset(data)
    assert_allclose(mdp.transitions.toarray()[:4], [[1 / 3, 2 / 3, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])
    assert (mdp.rewards[:2].tolist(), mdp.initial.tolist(), mdp.terminal.tolist()) == (
        [[3, -5], [7, -5]],
        [1, 0, 0],
        [0, 0, 1],
    )
    with pytest.warns(RuntimeWarning, match="shows no dynamics"):
        TabularMDP.from_dataset(Dataset.from_table({"s": [0, 0], "a": [0, 1]}, observation="s", action="a"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert fit_reward(mdp, data, {"state 1": [0, 1]}).rewards.shape == (3, 2)


@pytest.mark.parametrize("as_a_table", [False, True])
def test_counted_dynamics_tend_to_the_true_ones(as_a_table):
    data = logs_of(MDP, np.full((5, 3), 1 / 3), 40_000, 2, seed=0)
    if as_a_table:  # Half of the episodes reach the time limit, and nothing says what followed.
        data = replace(data, final_observations=None, observation_space=spaces.Discrete(4))
    mdp = TabularMDP.from_dataset(data)
    assert_allclose(mdp.transitions.toarray(), MDP.transitions.toarray(), atol=0.03)
    assert_allclose(mdp.rewards, MDP.rewards, atol=1e-9)


def test_a_trajectorys_probability_is_its_share_of_all_of_them():
    prior, p = np.array([0.2, 0.3, 0.5]), MDP.transitions.toarray().reshape(5, 3, 5)
    posterior, factors, weights = infer(MDP, 2, 0.7, prior), prior * np.exp(MDP.rewards / 0.7), {}
    for s, a, s2 in itertools.product(range(4), range(3), range(5)):
        start = MDP.initial[s] * factors[s, a] * p[s, a, s2]
        ends = {(s2, a2, s3): factors[s2, a2] * p[s2, a2, s3] for a2 in range(3) for s3 in range(5)}
        weights |= {(s, a, *end): start * weight for end, weight in ({(4,): 1} if s2 == 4 else ends).items()}

    def expected(prefix):
        return np.log(
            sum(w for path, w in weights.items() if path[: len(prefix)] == tuple(prefix)) / sum(weights.values())
        )

    sample = sample_trajectories(MDP, POLICY, 30, 2, seed=0)
    paths = [[*steps.ravel(), states[len(steps)]] for steps, states in zip(sample.episodes, sample.states, strict=True)]
    assert_allclose(posterior.log_prob(sample), [expected(path) for path in paths])
    for steps in ([(1, 2)], [(1, 2), (3, 0)]):
        assert posterior.log_prob(steps) == pytest.approx(expected(np.ravel(steps)))
    assert posterior.log_prob([(1, 2), (4, 0)]) == -np.inf


def test_words_need_their_order_unless_nothing_depends_on_it():
    table = {"level": ["low", "high"] * 4, "buys": [1, 0, 1, 0, 1, 1, 0, 0], "person": [0] * 4 + [1] * 4}
    read = partial(Dataset.from_table, table, action="buys", episode="person")
    mdp, price = TabularMDP(np.full((2, 2, 2), 0.5), np.zeros((2, 2)), [1, 0]), {"price": [[0, -1], [0, 1]]}
    fit = fit_reward(mdp, read(observation="level", labels={"level": ["low", "high"]}), price, gamma=0)
    assert fit.weights[0] == pytest.approx(-np.log(3))
    unlisted = read(observation="level")
    for call in (partial(fit_reward, mdp, features=price, gamma=0), fit.score):
        with pytest.raises(ValueError, match="labels of 'level' may not be in the order"):
            call(unlisted)
    assert fit_reward(TabularMDP.from_dataset(unlisted), unlisted).converged
    with pytest.raises(ValueError, match="pass from_table observation="):
        fit_reward(mdp, read(), price, gamma=0)
