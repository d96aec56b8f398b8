import itertools
import warnings
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from sb3_softrl import Dataset, evaluate_offline
from sb3_softrl.estimators import EffectiveSampleSizeWarning, sequential
from sb3_softrl.tabular import soft_policy_evaluation
from tests.offline.problems import METHODS, logs_of
from tests.support import random_mdp, small

MDP = random_mdp(0, ending=0.15, scale=2)
RNG = np.random.default_rng(0)
LOGGER, TARGET = RNG.dirichlet([20] * 3, 5), RNG.dirichlet([4] * 3, 5)
LOGS = logs_of(MDP, LOGGER, 3000, 5, seed=0)


def truth(policy=TARGET, gamma=0.9, horizon=5):
    return soft_policy_evaluation(MDP, policy, gamma, 0, horizon=horizon).soft_return


def as_vectors(data):
    vectors = (100 + 40 * np.eye(5))[data.observations]
    return replace(data, observation_space=spaces.Box(0, 200, (5,)), observations=vectors, final_observations=None)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("vectors", [False, True])
def test_each_method_finds_the_exact_return(method, vectors):
    policy, data = ((lambda x: TARGET[x.argmax(axis=1)]), as_vectors(LOGS)) if vectors else (TARGET, LOGS)
    estimate = evaluate_offline(policy, data, 0.9, method)
    assert abs(estimate.mean - truth()) < 3 * estimate.standard_error < abs(truth() - truth(LOGGER))
    assert estimate.logged_return == pytest.approx(truth(LOGGER), abs=0.15)
    least, most = estimate.gain_confidence_interval
    assert abs(estimate.gain - (truth() - truth(LOGGER))) < 0.75 * (most - least) < abs(truth() - truth(LOGGER))


def test_equal_rewards_do_not_hide_a_policy_that_lasts_longer():
    def steadier(observations):
        right = 0.35 + 0.3 * (observations[:, 2] + observations[:, 3] > 0)
        return np.stack([1 - right, right], axis=1)

    logs = Dataset.collect([0.5, 0.5], "CartPole-v1", 100, seed=0)
    lengths = Dataset.collect(steadier, "CartPole-v1", 100, seed=1).episode_lengths
    played, estimate = np.mean((1 - 0.9**lengths) / 0.1), evaluate_offline(steadier, logs, 0.9, "fitted_q")
    assert estimate.mean == pytest.approx(played, abs=0.25) and played > estimate.logged_return + 0.6


def test_the_unbiased_estimators_average_to_the_return_over_all_episodes():
    p, rewards = MDP.transitions.toarray().reshape(5, 3, 5), MDP.rewards
    any_q = np.random.default_rng(1).normal(size=(2, 5, 3))
    episodes, chances = [], []
    for s, a in itertools.product(range(4), range(3)):
        start = MDP.initial[s] * LOGGER[s, a]
        episodes.append([(s, a)]), chances.append(start * p[s, a, 4])
        for s2, a2 in itertools.product(range(4), range(3)):
            episodes.append([(s, a), (s2, a2)]), chances.append(start * p[s, a, s2] * LOGGER[s2, a2])
    layout, (s, a) = sequential.Episodes(np.array(list(map(len, episodes))), 0.9), np.concatenate(episodes).T
    arguments = layout, layout.running_sums(np.log(TARGET / LOGGER)[s, a]), rewards[s, a]
    values = any_q[layout.times, s, a], (any_q * TARGET).sum(axis=2)[layout.times, s]
    for terms in (
        sequential.importance(*arguments),
        sequential.per_decision(*arguments),
        sequential.doubly_robust(*arguments, *values),
    ):
        assert terms @ chances == pytest.approx(truth(horizon=2))
    assert sequential.logger_returns(*arguments, *values) @ chances == pytest.approx(truth(LOGGER, horizon=2))


@pytest.mark.parametrize("name", ["weighted", "weighted_per_decision"])
def test_a_weighted_estimates_terms_are_its_derivatives_in_each_episodes_weight(name):
    lengths, rng = np.array([3, 1, 2, 3, 1]), np.random.default_rng(2)
    present = np.arange(3) < lengths[:, None]
    ratios, rewards = np.where(present, rng.uniform(0.2, 3, (5, 3)), 1), rng.normal(size=(5, 3)) * present
    ratios[3, 1] = 0
    weights = ratios.cumprod(axis=1)

    def estimate(counts):
        used = counts[:, None] * (weights if name == "weighted_per_decision" else weights[:, -1:])
        return (used * rewards / used.sum(axis=0)).sum(axis=0) @ 0.8 ** np.arange(3)

    layout = sequential.Episodes(lengths, 0.8)
    with np.errstate(divide="ignore"):  # Weights far beyond the range of floats change nothing.
        terms = getattr(sequential, name)(layout, layout.running_sums(np.log(ratios[present])) - 900, rewards[present])
    slopes = [(estimate(1 + 1e-6 * one) - estimate(1 - 1e-6 * one)) / 2e-6 for one in np.eye(5)]
    assert_allclose(terms, estimate(np.ones(5)) + 5 * np.array(slopes), atol=1e-7)


@pytest.mark.parametrize("method", ["per_decision", "fitted_q", "doubly_robust"])
def test_episodes_that_are_cut_off_at_different_times_count_as_far_as_they_go(method):
    short, long = (logs_of(MDP, LOGGER, 4000, horizon, seed=horizon) for horizon in (2, 6))
    names = "observations", "actions", "rewards", "probabilities", "episode_lengths", "terminated", "final_observations"
    both = replace(short, **{name: np.append(getattr(short, name), getattr(long, name)) for name in names})
    estimate = evaluate_offline(TARGET, both, 1.0, method)
    assert (
        abs(estimate.mean - (truth(gamma=1, horizon=2) + truth(gamma=1, horizon=6)) / 2) < 3 * estimate.standard_error
    )


def test_fitted_q_and_doubly_robust_take_box_actions():
    rng, n = np.random.default_rng(0), 3000
    both = {"observation_space": spaces.Box(-1, 1, (3,)), "action_space": spaces.Box(-2, 2, (2,))}
    states = rng.uniform(-1, 1, (n, 3)).astype(np.float32)
    empty = Dataset(**both, observations=states, actions=np.zeros((n, 2)), episode_lengths=[n], terminated=[True])
    logger, policy = (small("KLPPO", empty, policy_kwargs={"log_std_init": log_std}) for log_std in (0, -0.5))
    actions = logger.predict(states)[0]
    data = replace(
        empty,
        actions=actions,
        rewards=np.abs(actions).sum(axis=1),
        episode_lengths=[2] * (n // 2),
        terminated=[1] * (n // 2),
    )
    expected = 2 * np.abs(policy.predict(np.tile(states, (30, 1)))[0]).sum(axis=1).mean()
    assert evaluate_offline(policy, data, 1.0, "fitted_q").mean == pytest.approx(expected, rel=0.03)
    assert evaluate_offline(policy, data, 1.0, behavior=logger).mean == pytest.approx(expected, rel=0.03)


def test_a_model_its_mode_and_a_behavior_are_taken():
    model = small("KLPPO", LOGS)
    table = model.action_probabilities(np.arange(5))
    assert evaluate_offline(model, LOGS).mean == pytest.approx(evaluate_offline(table, LOGS).mean)
    mode = evaluate_offline(model, LOGS, method="fitted_q", deterministic=True)
    assert mode.mean == pytest.approx(evaluate_offline(np.eye(3)[table.argmax(axis=1)], LOGS, method="fitted_q").mean)
    unknown = replace(LOGS, probabilities=None)
    assert evaluate_offline(TARGET, unknown, behavior=LOGGER).mean == pytest.approx(evaluate_offline(TARGET, LOGS).mean)
    with pytest.raises(ValueError, match="behavior="):
        evaluate_offline(TARGET, unknown)
    with pytest.raises(ValueError, match="behavior is not the logger"):
        evaluate_offline(TARGET, unknown, behavior=[0.5, 0.5, 0])


def test_a_rule_for_one_observation_is_its_table():
    by_rule = evaluate_offline(lambda state: int(state) % 3, LOGS, method="fitted_q")
    assert by_rule == evaluate_offline(np.eye(3)[np.arange(5) % 3], LOGS, method="fitted_q")


def test_few_effective_episodes_warn():
    for method, other in [("weighted", "doubly_robust"), ("doubly_robust", "fitted_q")]:
        with pytest.warns(EffectiveSampleSizeWarning, match=f"of 100 episodes.*method='{other}'"):
            evaluate_offline([0.9, 0.05, 0.05], LOGS.select(slice(100)), method=method)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert evaluate_offline(LOGGER, LOGS.select(slice(40))).effective_sample_size == pytest.approx(40)


@pytest.mark.parametrize(("vectors", "leak"), [(False, 0.04), (True, 0.6)])
def test_actions_that_the_logger_never_takes_warn(vectors, leak):
    logger, policy = np.full((2, 5, 3), 1 / 3)
    logger[0], policy[0] = [0.5, 0.5, 0], [(1 - leak) / 2, (1 - leak) / 2, leak]
    data = logs_of(MDP, logger, 500, 5, seed=0)
    share = leak * (data.observations == 0).mean()
    with pytest.warns(RuntimeWarning, match=f"About {share:.1%} of the policy's actions"):
        evaluate_offline(*((lambda x: policy[x.argmax(axis=1)], as_vectors(data)) if vectors else (policy, data)))


def test_a_fit_that_the_rewards_contradict_has_a_wide_interval():
    """The second reward repeats the first action, which the observation does not show."""
    actions = np.random.default_rng(0).integers(2, size=(2000, 2))
    table = {"e": np.repeat(np.arange(2000), 2), "a": actions.ravel(), "s": [0, 1] * 2000, "p": [0.5] * 4000}
    table["r"] = (actions[:, :1] * [0, 1]).ravel()
    data = Dataset.from_table(table, observation="s", action="a", reward="r", episode="e", probability="p")
    low, high = evaluate_offline([0.1, 0.9], data, 1.0, "fitted_q").confidence_interval
    assert low < 0.5 < 0.9 < high < 1.1  # The fit says 0.5.
    assert evaluate_offline([0.1, 0.9], data, 1.0).mean == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("policy", "changes", "message"),
    [
        ([0.5, 0.5], {}, "policy must hold 3 probabilities"),
        (lambda x: [0.2, 0.8], {}, "function in policy must map one observation to an action"),
        (lambda x: 7, {}, "actions.0. is 7, but it lies outside"),
        (TARGET, {"rewards": None}, "no rewards"),
        (small("KLPPO"), {}, "policy has the observation_space Box"),
    ],
)
def test_bad_input_is_named(policy, changes, message):
    with pytest.raises(ValueError, match=message):
        evaluate_offline(policy, replace(LOGS, **changes))
