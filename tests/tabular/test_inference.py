from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from sb3_softrl.envs import GridWorld, Lottery
from sb3_softrl.tabular import TabularMDP, infer, sample_trajectories, soft_value_iteration
from tests.tabular.problems import random_problem, random_rows, single_state

T, TAU = 4, 0.7
EXACT = {"rtol": 1e-9, "atol": 1e-12}


def priors(p):
    """Each form of the argument, with the (S, A) weights that it stands for."""
    ones = np.ones(p.prior.shape)
    return {
        "uniform": ("uniform", ones / 3),
        "counting": (None, ones),
        "vector": ([0.2, 0, 0.8], ones * [0.2, 0, 0.8]),
        "table": (p.prior, p.prior),
        "mask": (p.prior > 0, ones * (p.prior > 0)),
    }


@pytest.mark.parametrize("kind", ["uniform", "counting", "vector", "table", "mask"])
@pytest.mark.parametrize("seed", range(4))
def test_every_message_equals_enumeration(seed, kind):
    p = random_problem(seed, terminal=seed % 2 == 0)
    prior, weights = priors(p)[kind]
    post = infer(p.mdp, T, TAU, prior)

    states, actions, rewards, chances = p.all_paths(T, weights)
    joint = chances * np.exp(rewards.sum(axis=1) / TAU)
    assert_allclose(post.log_evidence, np.log(joint.sum()), **EXACT)
    for t in range(T):
        visits = np.bincount(states[:, t], joint, 4)
        assert_allclose(post.marginals[t], visits / joint.sum(), **EXACT)

        past, _, past_rewards, past_chances = p.all_paths(t, weights)
        forward = np.bincount(past[:, -1], past_chances * np.exp(past_rewards.sum(axis=1) / TAU), 4)
        assert_allclose(post.forward[t], forward / forward.sum(), **EXACT)

        for s in range(4):
            futures = [(a[0], w * np.exp(sum(r) / TAU)) for _, a, r, w in p.paths(s, T - t, weights)]
            assert_allclose(post.log_backward_v[t, s], np.log(sum(w for _, w in futures)), **EXACT)
            if p.terminal[s]:
                continue
            for a in np.flatnonzero(weights[s]):
                beta = sum(w for first, w in futures if first == a) / weights[s, a]
                assert_allclose(post.log_backward_q[t, s, a], np.log(beta), **EXACT)
            if visits[s] > 0:
                here = states[:, t] == s
                assert_allclose(post.policy[t, s], np.bincount(actions[here, t], joint[here], 3) / visits[s], **EXACT)


def assert_drawn_from(sample, states, actions, weights):
    seen = Counter(map(tuple, np.hstack([sample.states, sample.actions])))
    observed = np.array([seen[tuple(path)] for path in np.hstack([states, actions])])
    assert observed.sum() == len(sample.states), "an impossible trajectory was drawn"
    expected = weights / weights.sum() * observed.sum()
    bins = np.unique(np.where(expected < 5, -1, np.arange(len(expected))), return_inverse=True)[1]
    assert stats.chisquare(np.bincount(bins, observed), np.bincount(bins, expected)).pvalue > 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_posterior_samples_follow_the_enumerated_posterior(seed):
    p = random_problem(seed)
    states, actions, rewards, chances = p.all_paths(3, p.prior)
    sample = infer(p.mdp, 3, TAU, p.prior).sample(20_000, seed=0)
    assert_drawn_from(sample, states, actions, chances * np.exp(rewards.sum(axis=1) / TAU))


def test_policy_samples_follow_the_true_dynamics():
    p = random_problem(0)
    policy = random_rows(np.random.default_rng(1), 3, 4, 3)
    states, actions, _, chances = p.all_paths(3, policy)
    sample = sample_trajectories(p.mdp, policy, 20_000, seed=0)
    assert_drawn_from(sample, states, actions, chances)
    paid = p.rewards[sample.states[:, :-1], sample.actions, sample.states[:, 1:]]
    assert_array_equal(sample.rewards, np.where(sample.actions >= 0, paid, 0))


def test_episodes_stop_before_the_terminal_state():
    mdp = GridWorld(["S.G"]).mdp
    sample = sample_trajectories(mdp, np.tile([0, 0, 1, 0], (3, 1)), n=1, horizon=4)
    assert sample.states.tolist() == [[0, 1, 2, 2, 2]]
    assert sample.lengths.tolist() == [2]
    assert sample.episodes[0].tolist() == [[0, 2], [1, 2]]


def test_a_seed_fixes_the_sample():
    post = infer(random_problem(0).mdp, 5)
    assert_array_equal(post.sample(50, seed=1).states, post.sample(50, seed=1).states)
    assert (post.sample(50, seed=1).states != post.sample(50, seed=2).states).any()


def test_inference_plays_the_lottery_and_control_declines():
    mdp = Lottery(stake=10, sure=1).mdp
    assert infer(mdp, 1).policy[0, 0, 1] == pytest.approx(np.cosh(10) / (np.cosh(10) + np.e), rel=1e-12)
    assert soft_value_iteration(mdp).policy[0, 1] == pytest.approx(1 / (1 + np.e), rel=1e-12)


@pytest.mark.parametrize("kind", ["uniform", "counting", "table"])
def test_inference_and_control_agree_when_nothing_is_random(kind):
    p = random_problem(1, deterministic=True)
    prior, _ = priors(p)[kind]
    post, plan = infer(p.mdp, 6, TAU, prior), soft_value_iteration(p.mdp, 1, TAU, prior, horizon=6)
    assert_allclose(TAU * post.log_backward_q, plan.q, **EXACT)
    assert_allclose(post.policy, plan.policy, **EXACT)


def test_a_prior_is_a_reward_of_tau_log_prior():
    p = random_problem(2)
    prior = np.random.default_rng(0).dirichlet(np.ones(3), 4)
    shaped = infer(p.mdp.with_rewards(p.rewards + TAU * np.log(prior)[..., None]), T, TAU, prior=None)
    post = infer(p.mdp, T, TAU, prior)
    assert_allclose(shaped.policy, post.policy, **EXACT)
    assert_allclose(shaped.log_evidence, post.log_evidence, **EXACT)


def test_a_long_horizon_with_large_rewards_forbidden_actions_and_an_unreachable_state_stays_finite():
    p = random_problem(3, n_states=6)
    p.rewards = 100 * np.sign(p.rewards)
    p.transitions[:, :, 1] += p.transitions[:, :, 0]
    p.transitions[:, :, 0], p.initial = 0, np.eye(6)[1]
    post = infer(p.mdp, 1_000, prior=p.prior)
    for array in (post.log_backward_q, post.log_backward_v, post.forward, post.policy, post.marginals):
        assert np.isfinite(array).all()
    assert np.isfinite(post.log_evidence)
    assert_allclose(post.marginals.sum(axis=1), 1)
    assert (p.prior[:5] == 0).any()
    assert not post.policy[:, :5][:, p.prior[:5] == 0].any()
    assert not post.marginals[:, 0].any()
    assert (post.sample(5, seed=0).states != 0).all()


def test_a_path_that_looks_hopeless_half_way_keeps_its_posterior():
    # Two chains never meet. One loses 100 a step for 500 steps and wins it back; the other earns nothing.
    transitions = np.eye(1_002, k=1)
    transitions[1_000:] = np.eye(1_002)[1_000:]
    rewards = np.concatenate([np.full(500, -100), np.full(500, 100), [0, 0]])
    initial = np.zeros(1_002)
    initial[[0, 1_001]] = 0.25, 0.75
    post = infer(TabularMDP(transitions[:, None], rewards[:, None], initial), 1_000)
    assert post.forward[500, 500] == 0
    assert_allclose(np.diagonal(post.marginals), 0.25, rtol=1e-9)
    assert post.log_evidence == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"horizon": 0}, "horizon must be an integer of at least 1, got 0"),
        ({"horizon": 2.5}, "horizon must be an integer"),
        ({"temperature": 0}, "temperature must be a positive number"),
        ({"prior": "flat"}, "got 'flat'"),
        ({"prior": [1, 0, 0]}, r"prior must have shape \(2,\) or \(1, 2\)"),
        ({"prior": [0.5, 0.6]}, "prior must sum to 1, got 1.1 at state 0"),
        ({"prior": [np.nan, 1]}, "got nan at state 0, action 0"),
        ({"prior": [2, -1]}, "got -1.0 at state 0, action 1"),
        ({"prior": [False, False]}, "forbids every action at state 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        infer(single_state([1, 2]), **{"horizon": 2, **arguments})


def test_sampling_a_stationary_policy_needs_a_horizon():
    with pytest.raises(ValueError, match="give a horizon"):
        sample_trajectories(single_state([1, 2]), [[0.5, 0.5]], 3)
