import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special

from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import ConvergenceError, TabularMDP, occupancy, soft_policy_evaluation, soft_value_iteration
from tests.tabular.problems import random_problem, random_rows, single_state


def dense_values(p, policy, gamma, temperature, prior):
    live = ~p.terminal
    rewards = np.einsum("sa,sat,sat->s", policy, p.transitions, p.rewards)
    rewards -= temperature * special.rel_entr(policy, prior).sum(axis=1)
    chain = np.einsum("sa,sat->st", policy, p.transitions) * live[:, None]
    return np.linalg.solve(np.eye(len(live)) - gamma * chain, np.where(live, rewards, 0))


@pytest.mark.parametrize("gamma", [0, 0.9, 0.999999])
def test_one_state_has_the_closed_form_value(gamma):
    plan = soft_value_iteration(single_state([1, 2]), gamma, temperature=0.5)
    assert_allclose(plan.v, 0.5 * np.log(np.exp(2) + np.exp(4)) / (1 - gamma), rtol=1e-9)
    assert_allclose(plan.policy[0], special.softmax([2, 4]), rtol=1e-8)
    assert_allclose(np.exp(plan.advantage / 0.5), plan.policy, rtol=1e-8)


@pytest.mark.parametrize("seed", range(3))
def test_the_plan_is_what_a_generic_optimiser_finds(seed):
    p = random_problem(seed)
    prior = np.random.default_rng(seed).dirichlet(np.full(3, 3), 4)

    def values(logits):
        return dense_values(p, special.softmax(logits.reshape(4, 3), axis=1), 0.9, 0.8, prior)

    best = optimize.minimize(lambda logits: -values(logits).sum(), np.zeros(12), tol=1e-9).x
    plan = soft_value_iteration(p.mdp, 0.9, 0.8, prior)
    assert_allclose(plan.v, values(best), atol=1e-7)
    assert_allclose(plan.policy[:3], special.softmax(best.reshape(4, 3), axis=1)[:3], atol=1e-4)
    assert plan.soft_return == pytest.approx(p.initial @ values(best))


@pytest.mark.parametrize("seed", range(3))
def test_zero_temperature_finds_the_best_allowed_deterministic_policy(seed):
    p = random_problem(seed)
    policies = itertools.product(*(np.flatnonzero(row) for row in p.prior))
    best = np.max([dense_values(p, np.eye(3)[list(choice)], 0.9, 0, 1) for choice in policies], axis=0)
    plan = soft_value_iteration(p.mdp, 0.9, 0, p.prior)
    assert_allclose(plan.v, best, atol=1e-10)
    assert_allclose(dense_values(p, plan.policy, 0.9, 0, 1), best, atol=1e-10)


def test_zero_temperature_splits_ties_that_rounding_would_break():
    plan = soft_value_iteration(single_state([0.1 + 0.2, 0.3, 0]), gamma=0, temperature=0, prior=[0.2, 0.6, 0.2])
    assert_allclose(plan.policy, [[0.25, 0.75, 0]])


def test_future_entropy_counts():
    # Action 0 leads to a state with two free actions, and action 1 to a state with one.
    transitions = np.eye(4)[[[1, 2], [3, 3], [3, 3], [3, 3]]]
    mdp = TabularMDP(transitions, [[0, 0], [0, 0], [0, -1e3], [0, 0]], [1, 0, 0, 0], [0, 0, 0, 1])
    assert_allclose(soft_value_iteration(mdp, gamma=1).policy[0], [2 / 3, 1 / 3])


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_a_long_horizon_approaches_no_horizon(temperature):
    p = random_problem(0)
    finite = soft_value_iteration(p.mdp, 0.9, temperature, p.prior, horizon=300)
    endless = soft_value_iteration(p.mdp, 0.9, temperature, p.prior)
    assert finite.advantage.shape == (300, 4, 3)
    assert_allclose(finite.q[0], endless.q, atol=1e-10)
    assert_allclose(finite.policy[0], endless.policy, atol=1e-10)
    assert_allclose(finite.q[-1], p.mdp.rewards)


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_a_problem_too_large_to_factor_matches_its_small_copies(gamma):
    p, copies = random_problem(0), 300
    small = p.mdp
    large = TabularMDP(
        sparse.block_diag([small.transitions] * copies),
        np.tile(small.rewards, (copies, 1)),
        np.tile(small.initial, copies) / copies,
        np.tile(small.terminal, copies),
    )
    policy = np.tile(p.prior, (copies, 1))
    assert_allclose(soft_value_iteration(large, gamma).v[-4:], soft_value_iteration(small, gamma).v, rtol=1e-9)
    assert_allclose(soft_policy_evaluation(large, policy, gamma).v[-4:], dense_values(p, p.prior, gamma, 1, 1), 1e-9)
    assert_allclose(occupancy(large, policy, gamma)[-4:] * copies, occupancy(small, p.prior, gamma), rtol=1e-9)


@pytest.mark.parametrize(
    ("mdp", "arguments", "message"),
    [
        (single_state([0, 0]), {}, r"gain about 0\.693"),
        (single_state([-1, -2]), {"temperature": 0}, "lose about 1 "),
        (GridWorld(["S."]).mdp, {}, r"gain about 1\.39"),
        (GridWorld(step_reward=-1).mdp, {}, "gain"),
        (GridWorld(["SG"], step_reward=-1).mdp, {"prior": [1, 0, 0, 0]}, "lose about 1 "),
    ],
)
def test_unbounded_values_are_recognised_long_before_the_iterations_run_out(mdp, arguments, message):
    with pytest.raises(ConvergenceError, match=f"state 0 is unbounded.*{message}"):
        soft_value_iteration(mdp, gamma=1, max_iterations=1_000, **arguments)


def test_values_that_move_for_a_long_time_but_settle_are_not_called_unbounded():
    # Waiting costs 1 a step and leaving 500, so the first 500 backups prefer to wait.
    costly_exit = TabularMDP(np.eye(2)[[[0, 1], [1, 1]]], [[-1, -500], [0, 0]], [1, 0], [0, 1])
    assert soft_value_iteration(costly_exit, gamma=1, temperature=0).soft_return == -500
    slow_leak = TabularMDP([[[0.99, 0.01]], [[0, 1]]], [[1], [0]], [1, 0], [0, 1])
    assert soft_value_iteration(slow_leak, gamma=1).soft_return == pytest.approx(100)


def test_values_that_cycle_are_reported():
    mdp = TabularMDP(np.eye(2)[[[1], [0]]], [[1], [-1]], [1, 0])
    with pytest.raises(ConvergenceError, match="state 0 still moved by -1 after 500 iterations"):
        soft_value_iteration(mdp, gamma=1, max_iterations=500)


def test_an_exit_too_rare_for_floating_point_is_reported():
    with pytest.raises(ConvergenceError, match="ends too rarely"):
        occupancy(GridWorld(["SG"]).mdp, [[1, 0, 1e-30, 0]] * 2, gamma=1)


def test_an_env_in_place_of_its_mdp_is_explained():
    with pytest.raises(TypeError, match=r"got GridWorld.*from_env"):
        soft_value_iteration(GridWorld())


def test_too_few_iterations_are_reported():
    with pytest.raises(ConvergenceError, match="raise max_iterations"):
        soft_value_iteration(GridWorld().mdp, max_iterations=2)


def test_a_value_that_no_policy_collects_is_reported():
    # Wait for free, or take 1 and then pay 2. Every finite horizon takes the 1 on its last step; the truth is 0.
    mdp = TabularMDP(np.eye(3)[[[0, 1], [2, 2], [2, 2]]], [[0, 1], [-2, -2], [0, 0]], [1, 0, 0], [0, 0, 1])
    with pytest.raises(ConvergenceError, match="never ends the episode from state 0"):
        soft_value_iteration(mdp, gamma=1, temperature=0)


@pytest.mark.parametrize("gamma", [0.9, 1])
@pytest.mark.parametrize("seed", range(3))
def test_evaluation_and_occupancy_equal_dense_linear_algebra(seed, gamma):
    p = random_problem(seed)
    policy = random_rows(np.random.default_rng(seed + 10), 4, 3)
    plan = soft_policy_evaluation(p.mdp, policy, gamma, 0.3, "uniform")
    values = dense_values(p, policy, gamma, 0.3, 1 / 3)
    assert_allclose(plan.v, values, atol=1e-10)
    assert_allclose(plan.q[:3], (p.transitions * (p.rewards + gamma * values)).sum(axis=-1)[:3], atol=1e-10)

    chain = np.einsum("sa,sat->st", policy, p.transitions)[:3, :3]
    states = np.append(p.initial[:3] @ np.linalg.inv(np.eye(3) - gamma * chain), 0)
    assert_allclose(occupancy(p.mdp, policy, gamma), states[:, None] * policy, atol=1e-10)


@pytest.mark.parametrize("stationary", [False, True])
def test_finite_evaluation_and_occupancy_equal_enumeration(stationary):
    p = random_problem(0)
    policies = random_rows(np.random.default_rng(1), 4, 4, 3)
    if stationary:
        policies[:] = policies[0]
    states, actions, rewards, chances = p.all_paths(4, policies)
    times = np.broadcast_to(np.arange(4), actions.shape)
    weights = chances[:, None] * 0.9**times * (actions >= 0)
    taken = np.where(actions >= 0, policies[times, states[:, :-1], actions], 1)
    visits = np.zeros((4, 4, 3))
    np.add.at(visits, (times, states[:, :-1], actions), weights)

    policy, horizon = (policies[0], 4) if stationary else (policies, None)
    plan = soft_policy_evaluation(p.mdp, policy, 0.9, 0.3, horizon=horizon)
    assert plan.soft_return == pytest.approx((weights * (rewards - 0.3 * np.log(taken))).sum(), rel=1e-12)
    assert_allclose(occupancy(p.mdp, policy, 0.9, horizon, per_step=True), visits, atol=1e-12)
    assert_allclose(occupancy(p.mdp, policy, 0.9, horizon), visits.sum(axis=0), atol=1e-12)


def test_an_endless_episode_is_an_error_only_where_a_sum_diverges():
    left, right = np.eye(4)[[0, 0, 0, 0]], np.eye(4)[[0, 0, 2, 0]]
    free, costly = GridWorld(["..SG"]).mdp, GridWorld(["..SG"], step_reward=-1).mdp
    assert_allclose(soft_policy_evaluation(free, right, gamma=1).v, [0, 0, 1, 0])
    assert_allclose(occupancy(costly, right, gamma=1).sum(axis=1), [0, 0, 1, 0])
    with pytest.raises(ConvergenceError, match=r"state 0.*total soft reward"):
        soft_policy_evaluation(costly, left, gamma=1)
    with pytest.raises(ConvergenceError, match=r"state 0.*number of visits"):
        occupancy(free, left, gamma=1)


@pytest.mark.parametrize(
    ("solver", "arguments", "message"),
    [
        (soft_value_iteration, {"gamma": 1.5}, "gamma must be between 0 and 1, got 1.5"),
        (soft_value_iteration, {"temperature": -1}, "temperature must be a finite number of at least 0, got -1"),
        (soft_value_iteration, {"temperature": np.nan}, "got nan"),
        (soft_value_iteration, {"horizon": 0}, "horizon must be an integer"),
        (occupancy, {"policy": [1]}, r"policy must hold probabilities, shape \(1, 2\)"),
        (occupancy, {"policy": [[[1, 0]], [[1, 1]]]}, "policy must sum to 1, got 2 at step 1, state 0"),
        (occupancy, {"policy": [[[1, 0]]], "horizon": 2}, "policy has 1 steps, but horizon is 2"),
        (occupancy, {"policy": [[1, 0]], "per_step": True}, "needs a horizon"),
        (soft_policy_evaluation, {"policy": [[0.5, 0.5]], "prior": [1, 0]}, "forbids at state 0, action 1"),
    ],
)
def test_bad_arguments_are_named(solver, arguments, message):
    with pytest.raises(ValueError, match=message):
        solver(single_state([1, 2]), **arguments)
