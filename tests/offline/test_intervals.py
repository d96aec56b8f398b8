"""The intervals hold the exact answer: narrowly where the logs allow it, and widely elsewhere."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

from benchmarks import estimates
from benchmarks.estimates import FEATURES, TABLES, repeat
from sb3_softrl import Dataset, evaluate_offline
from sb3_softrl.estimators import EffectiveSampleSizeWarning
from sb3_softrl.estimators.sequential import Episodes
from sb3_softrl.offline.matching import APART, play_in_logs
from tests.offline.problems import METHODS

PROBLEMS = TABLES | FEATURES


def one_step(states, actions, rewards, probabilities, n_actions):
    return Dataset(
        observation_space=spaces.Discrete(states.max() + 1),
        action_space=spaces.Discrete(n_actions),
        observations=states,
        actions=actions,
        rewards=rewards,
        probabilities=probabilities,
        episode_lengths=np.ones(len(states), int),
        terminated=np.ones(len(states), bool),
    )


@pytest.mark.parametrize(
    ("name", "method", "widest"),
    [
        ("small change", "doubly_robust", 0.2),
        ("rewards near 1,000", "fitted_q", 0.4),
        ("counted logger", "weighted", 0.6),
        ("misjudged logger", "weighted", 20),
        ("far policy", "fitted_q", 1.2),
        ("far policy", "weighted_per_decision", np.inf),
        ("100 steps", "per_decision", np.inf),
        ("narrow logger", "doubly_robust", 12),
        ("one step, 20 actions", "doubly_robust", 2),
        ("8 episodes", "fitted_q", 20),
    ],
)
def test_the_intervals_hold_the_exact_return_and_gain(name, method, widest):
    _, covers, gain_covers, _, width = repeat(PROBLEMS[name](), [method], [0])[method]
    assert covers and gain_covers and width < widest


def test_a_fit_that_misses_the_best_of_many_actions_says_so_without_probabilities():
    problem = estimates.without_probabilities(estimates.offers(300, 20))
    error, covers, gain_covers, _, width = repeat(problem, ["fitted_q"], [0])["fitted_q"]
    assert error < -1 and covers and gain_covers and width < problem.value - problem.logged_value


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (TABLES["50 actions"](), r"they lack about \d+% of the policy's actions"),
        (FEATURES["drift out of the logs"](), "only a handful of steps"),
    ],
)
def test_a_policy_that_leaves_the_logs_has_no_bounds(problem, reason):
    with pytest.warns(EffectiveSampleSizeWarning, match=reason):
        estimate = evaluate_offline(problem.policy, replace(problem.logs(0), probabilities=None), 1.0, "fitted_q")
    assert estimate.confidence_interval == estimate.gain_confidence_interval == (-np.inf, np.inf)
    assert estimate.standard_error == np.inf


def test_overruling_a_fixed_rule_is_noticed_without_probabilities():
    """The rule takes action 0 where x < 0. There action 1 could earn anything, though each logged reward is near 1."""
    x, rewards = np.random.default_rng(0).uniform([-1, 0.99], [1, 1.01], (400, 2)).T
    data = Dataset.from_table({"x": x, "a": (x > 0) * 1, "r": rewards}, observation=["x"], action="a", reward="r")
    with pytest.warns(EffectiveSampleSizeWarning, match=r"lack about [45]\d%"):
        assert evaluate_offline([0, 1], data, method="fitted_q").confidence_interval[1] == np.inf


def test_logs_with_one_reward_cannot_rule_out_another():
    data = estimates.walk(30, 10, 0.5).logs(0)
    with pytest.warns(EffectiveSampleSizeWarning, match="each of their rewards is -1"):
        estimate = evaluate_offline([0.1, 0.9], replace(data, rewards=np.full(300, -1.0)), method="per_decision")
    assert estimate.confidence_interval[1] == np.inf


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("hidden", [0, 1])
def test_an_action_that_is_never_logged_may_earn_the_least_or_the_most(method, hidden):
    actions = np.arange(4000) % 2
    with pytest.warns(RuntimeWarning, match="About 10.0% of the policy's actions"):
        estimate = evaluate_offline(
            [0.45, 0.45, 0.1], one_step(0 * actions, actions, actions, np.full(4000, 0.5), 3), method=method
        )
    low, high = estimate.confidence_interval
    assert 0.35 < low < 0.45 + 0.1 * hidden < high < 0.65


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
def test_the_logger_has_no_gain_over_itself_though_many_of_its_actions_are_not_logged(method):
    rng = np.random.default_rng(0)
    logger, states = rng.dirichlet(np.ones(20), 100), rng.integers(100, size=1000)
    actions = (rng.random((1000, 1)) > logger[states].cumsum(axis=1)[:, :-1]).sum(axis=1)
    data = one_step(states, actions, rng.normal(1, 1, 1000), logger[states, actions], 20)
    estimate = evaluate_offline(logger, data, method=method)
    least, most = estimate.gain_confidence_interval
    assert least < 0 < most < (0.2 if method == "fitted_q" else 1e-9)
    assert estimate.standard_error < 2 * stats.sem(data.rewards)


def test_the_gains_interval_is_that_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=20_000)
    rewards = rng.uniform(-1, 1, 20_000) + actions
    data = one_step(0 * actions, actions, rewards, np.full(20_000, 0.5), 2)
    estimate = evaluate_offline([0.4, 0.6], data, method="importance")
    least, most = stats.ttest_rel(np.where(actions, 1.2, 0.8) * rewards, rewards).confidence_interval()
    assert estimate.gain_confidence_interval == pytest.approx((least, most), abs=0.01 * (most - least))
    assert f"the gain is {estimate.gain:.4g} (95% CI 0.09" in str(estimate)


def test_the_rewards_unit_and_origin_change_nothing_else():
    problem = estimates.offers(60, 2)
    data = problem.logs(0)
    plain, odd = (
        evaluate_offline(problem.policy, replace(data, rewards=rewards, probabilities=None), 1.0, "fitted_q")
        for rewards in (data.rewards, 1e-6 * (data.rewards + 1000))
    )
    assert 1e6 * np.array(odd.confidence_interval) - 5000 == pytest.approx(plain.confidence_interval, abs=1e-3)


def test_playing_in_the_logs_visits_each_state_as_the_policy_does():
    """An episode goes on while it takes action 1. The policy always does, and the logger did so half of the time."""
    lengths = np.array([1, 1, 1, 1, 2, 2, 3, 3])
    episodes = Episodes(lengths, 0.5)
    actions = np.ones(lengths.sum())
    actions[episodes.last[:-1]] = 0
    logged, wanted = (APART * np.column_stack([episodes.times, one]) for one in (actions, np.ones_like(actions)))
    visits, weights = play_in_logs(logged, [wanted], episodes, np.ones(8, bool))
    assert episodes.by_time(visits) == pytest.approx([1, 0.5, 0.25])
    assert episodes.by_time(weights * actions) == pytest.approx([1, 0.5, 0.25])


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_over_100_repeats_the_intervals_cover(name):
    for errors, covers, gain_covers, *_ in repeat(TABLES[name](), METHODS, range(2000, 2100)).values():
        # An interval with a coverage of 93% falls below this once in 1,000 tries.
        assert min(covers.sum(), gain_covers.sum()) >= stats.binom.ppf(0.001, len(errors), 0.93)


@pytest.mark.slow
def test_over_200_repeats_the_unbiased_estimates_are_so_and_doubly_robust_is_the_best():
    results = repeat(TABLES["grid"](), ["importance", "per_decision", "doubly_robust"], range(1000, 1200))
    for errors, *_ in results.values():
        assert abs(errors.mean()) < 3 * stats.sem(errors)
    assert np.linalg.norm(results["doubly_robust"][0]) < np.linalg.norm(results["importance"][0]) / 4
