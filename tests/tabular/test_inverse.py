import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import fit_reward, inverse, sample_trajectories, soft_value_iteration
from tests.tabular.problems import random_problem, single_state


def log_likelihood(policy, episodes):
    return sum(
        np.log(policy[t, s, a] if policy.ndim == 3 else policy[s, a])
        for episode in episodes
        for t, (s, a) in enumerate(episode)
    )


def ragged_episodes(p, n):
    episodes = sample_trajectories(p.mdp, p.prior, n, horizon=5, seed=0).episodes
    return [episode[: i % 6] for i, episode in enumerate(episodes)]


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, None), (0.9, 5), (1, 7)])
def test_both_searches_find_the_same_weight_for_each_state(gamma, horizon, monkeypatch):
    p = random_problem(0)
    arguments = {"gamma": gamma, "temperature": 0.6, "prior": p.prior, "horizon": horizon, "tolerance": 1e-7}
    newton = fit_reward(p.mdp, ragged_episodes(p, 20), **arguments)
    monkeypatch.setattr(inverse, "_FEW_STATES", 0)
    assert_allclose(fit_reward(p.mdp, ragged_episodes(p, 20), **arguments).weights, newton.weights, atol=1e-3)
    policy = soft_value_iteration(p.mdp.with_rewards(newton.rewards), gamma, 0.6, p.prior, horizon).policy
    assert newton.log_likelihood == pytest.approx(log_likelihood(policy, ragged_episodes(p, 20)))


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.parametrize("shape", [(4, 2), (4, 3, 2)])
def test_the_fit_is_the_maximum_that_a_derivative_free_search_finds(shape, horizon):
    p = random_problem(1)
    mdp, episodes = p.mdp, ragged_episodes(p, 30)
    features = np.random.default_rng(0).normal(size=shape) * [1, 5]

    def policy(weights):
        rewards = features @ weights
        if rewards.ndim == 1:
            rewards = rewards[:, None] + 0.9 * p.transitions @ (rewards * p.terminal)
        return soft_value_iteration(mdp.with_rewards(rewards), 0.9, 0.5, horizon=horizon).policy

    best = optimize.minimize(lambda w: w @ w - log_likelihood(policy(w), episodes), [0.1, 0.1], method="Nelder-Mead").x
    fit = fit_reward(mdp, episodes, features, 0.9, temperature=0.5, horizon=horizon, l2=2)
    assert fit.converged
    assert_allclose(fit.weights, best, atol=5e-4)
    assert_allclose(fit.policy, policy(fit.weights), atol=1e-9)
    assert fit.log_likelihood == pytest.approx(log_likelihood(fit.policy, episodes))


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_bandit_gives_the_log_odds_whatever_the_size_of_the_feature(size):
    episodes = [[(0, 0), (0, 1)], [(0, 1)], [(0, 1)]]
    fit = fit_reward(single_state([0, 0]), iter(episodes), [[[0], [size]]], temperature=2, l2=0)
    assert fit.weights[0] * size == pytest.approx(2 * np.log(3), rel=1e-4)
    assert fit.log_likelihood == pytest.approx(np.log(1 / 4) + 3 * np.log(3 / 4))


@pytest.mark.parametrize("seed", range(3))
def test_the_demonstrators_policy_is_recovered_on_a_slippery_grid(seed):
    mdp = GridWorld(slip=0.2, step_reward=-2, rewards={"G": 5, "X": -10}).mdp
    expert = soft_value_iteration(mdp, 0.95).policy
    episodes = sample_trajectories(mdp, expert, 500, horizon=100, seed=seed).episodes
    fit = fit_reward(mdp.with_rewards(np.zeros((25, 4))), episodes, gamma=0.95)
    visited = np.unique(np.concatenate(episodes)[:, 0])
    assert fit.converged
    assert special.rel_entr(expert, fit.policy).sum(axis=1)[visited].mean() < 0.01
    assert special.rel_entr(expert, 0.25).sum(axis=1)[visited].mean() > 0.3


def test_informative_features_recover_the_weights_themselves():
    env = GridWorld(["X.S..G"], slip=0.2)
    features = np.stack([np.isin(env.cells, [".", "S"]), env.cells == "G"], axis=1)
    # The goal's 3 is paid a step after the move that enters it.
    truth = GridWorld(["X.S..G"], slip=0.2, step_reward=-1.5, rewards={"G": 0.9 * 3, "X": 0}).mdp
    episodes = sample_trajectories(truth, soft_value_iteration(truth, 0.9).policy, 5_000, horizon=50, seed=0).episodes
    assert_allclose(fit_reward(env.mdp, episodes, features, gamma=0.9).weights, [-1.5, 3], atol=0.15)


def test_episodes_cut_off_far_from_the_end_still_show_the_cost_of_a_step():
    mdp = GridWorld(["S.......G"], step_reward=-2).mdp
    episodes = sample_trajectories(mdp, soft_value_iteration(mdp).policy, 200, horizon=3, seed=0).episodes
    assert fit_reward(mdp, episodes, {"step": np.ones((9, 4))}).weights[0] == pytest.approx(-2, abs=0.1)


def test_shaping_cannot_be_identified():
    p = random_problem(0)
    potential = np.array([3.0, -1, 2, 0])
    shaped = p.mdp.with_rewards(p.rewards + 0.9 * potential - potential[:, None, None])
    assert_allclose(soft_value_iteration(shaped, 0.9).policy, soft_value_iteration(p.mdp, 0.9).policy, atol=1e-10)


def test_stopping_early_is_reported():
    p = random_problem(0)
    with pytest.warns(RuntimeWarning, match="stopped after 1 iterations"):
        assert not fit_reward(p.mdp, ragged_episodes(p, 20), max_iterations=1).converged


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"demonstrations": [[], []]}, "at least one"),
        ({"demonstrations": [(0, 1), (1, 2)]}, r"demonstration 0 must be a sequence of \(state, action\) pairs"),
        ({"demonstrations": [[(0, 0)], [(0, 0), (4, 1)]]}, "demonstration 1, step 1 has state 4, action 1.*0 to 3"),
        ({"demonstrations": [[(0, -1)]]}, "action -1"),
        ({"demonstrations": [[(0.5, 0)]]}, "state 0.5"),
        ({"demonstrations": [[(3, 0)]]}, "terminal"),
        ({"prior": [1, 0, 0]}, "step 1 has state 1, action 2: the prior forbids"),
        ({"horizon": 1}, "2 steps, more than the horizon of 1"),
        ({"features": np.ones(4)}, r"features must have shape \(4, k\) or \(4, 3, k\)"),
        ({"features": np.full((4, 3, 1), np.nan)}, "nan at state 0, action 0, feature 0"),
        ({"mdp": single_state([0, 0]), "gamma": 1}, "gamma=1 needs a horizon"),
        ({"types": 0}, "types must be"),
        ({"temperature": 0}, "temperature must be"),
        ({"l2": -1}, "l2 must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_reward(**{"mdp": random_problem(0).mdp, "demonstrations": [[(0, 0), (1, 2)]], **arguments})
