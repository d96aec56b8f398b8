import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from benchmarks.people import ROUTE_WEIGHTS, roads, trips
from sb3_softrl.tabular import ConvergenceError, TabularMDP, fit_reward, occupancy, soft_value_iteration
from tests.tabular.problems import errors_by_differences

pytestmark = pytest.mark.filterwarnings("error")
MDP, NAMED, ALLOWED = roads(3, np.random.default_rng(0))
FEATURES, GOALS = np.stack(list(NAMED.values()), axis=2), np.repeat([0, 7, 20], [60, 40, 100])
TRIPS = trips(MDP, NAMED, ALLOWED, ROUTE_WEIGHTS / [1, 1, 1, 3], GOALS, np.random.default_rng(0))
STATES = np.arange(MDP.n_states)


@pytest.fixture(scope="module")
def fit():
    return fit_reward(MDP, TRIPS, NAMED, 1, goals=GOALS, prior=ALLOWED)


def towards(goal, weights, mdp=MDP, initial=MDP.initial):
    return TabularMDP(mdp.transitions, FEATURES @ weights, initial, mdp.terminal | (goal == STATES))


def policy_of(goal, weights, mdp=MDP, prior=ALLOWED, **settings):
    return soft_value_iteration(towards(goal, weights, mdp), **{"gamma": 1, "prior": prior} | settings).policy


def slipping():
    stay = sparse.kron(sparse.eye_array(MDP.n_states), np.ones((4, 1)))
    return TabularMDP(0.9 * MDP.transitions + 0.1 * stay, MDP.rewards, MDP.initial)


@pytest.mark.parametrize(
    ("mdp", "settings"),
    [
        (MDP, {"gamma": 1, "temperature": 0.5}),
        (TabularMDP(MDP.transitions, MDP.rewards, MDP.initial, STATES == 12), {"gamma": 1}),
        (slipping(), {"gamma": 1}),
        (MDP, {"gamma": 0.9}),
        (MDP, {"gamma": 1, "horizon": 12}),
    ],
    ids=["routes", "an exit", "slips", "a discount", "a horizon"],
)
def test_the_fit_is_that_of_one_mdp_for_each_goal(mdp, settings):
    kept = [i for i, trip in enumerate(TRIPS) if len(trip) <= 12 and not mdp.terminal[np.array(trip)[:, 0]].any()]
    episodes, goals = [np.array(TRIPS[i]) for i in kept], GOALS[kept]
    fit = fit_reward(mdp, episodes, FEATURES, goals=goals, prior=ALLOWED, **settings)

    def log_likelihoods(weights):
        policies = {goal: policy_of(goal, weights, mdp, **settings) for goal in fit.goals}
        timed = "horizon" in settings
        return np.array(
            [
                np.log(policies[goal][(*[np.arange(len(steps))] * timed, *steps.T)]).sum()
                for steps, goal in zip(episodes, goals, strict=True)
            ]
        )

    gradient, hessian, clustered = errors_by_differences(log_likelihoods, fit.weights)
    assert fit.converged and fit.log_likelihood == pytest.approx(log_likelihoods(fit.weights).sum())
    assert_allclose(gradient, 0, atol=1e-3)
    assert_allclose([fit.hessian_errors, fit.standard_errors], [hessian, clustered], rtol=1e-3)
    assert_allclose(fit.policy, [policy_of(goal, fit.weights, mdp, **settings) for goal in fit.goals], atol=1e-9)
    assert fit.score(episodes[:9], goals[:9]) == pytest.approx(log_likelihoods(fit.weights)[:9].sum())


def test_many_goals_recover_the_reward_in_any_units():
    rng = np.random.default_rng(0)
    mdp, features, allowed = roads(5, rng)
    goals = np.arange(300) % 60
    episodes = trips(mdp, features, allowed, ROUTE_WEIGHTS, goals, rng)
    fit = fit_reward(mdp, episodes, features | {"minutes": features["minutes"] * 6e4}, 1, goals=goals, prior=allowed)
    assert (np.abs(fit.weights * [6e4, 1, 1, 1] - ROUTE_WEIGHTS) < 3 * fit.standard_errors * [6e4, 1, 1, 1]).all()


def test_a_trip_too_long_for_its_exponential_still_gives_the_log_odds():
    """Two parallel roads join each junction to the next. The last state is a dead end, and so is never chosen."""
    n, rng = 400, np.random.default_rng(0)
    following = np.column_stack([np.minimum(np.arange(n + 2) + 1, n + 1)] * 2 + [np.full(n + 2, n + 1)])
    mdp = TabularMDP(np.eye(n + 2)[following], np.zeros((n + 2, 3)), np.eye(n + 2)[0])
    slow = rng.random(n) < 0.2
    fit = fit_reward(
        mdp, [np.column_stack([np.arange(n), slow])], np.tile([[5], [6], [0]], (n + 2, 1, 1)), 1, goals=[n]
    )
    assert fit.weights[0] == pytest.approx(np.log(slow.mean() / (1 - slow.mean())))
    assert_allclose(fit.policy[0, :n], np.tile([1 - slow.mean(), slow.mean(), 0], (n, 1)))


def test_a_terminal_state_is_enough_for_no_discount():
    """Staying has the probability exp(w), so w must be negative. It was chosen 9 times in 10."""
    mdp = TabularMDP([[[1, 0], [0, 1]]] * 2, np.zeros((2, 2)), [1, 0], [False, True])
    fit = fit_reward(mdp, [[(0, 0)] * n + [(0, 1)] for n in (4, 14)], {"step": np.ones(2)}, 1)
    assert fit.weights[0] == pytest.approx(np.log(0.9))


def test_the_goal_of_a_trip_so_far_follows_bayes_rule(fit):
    trip, expected = TRIPS[100][:2], np.zeros(MDP.n_states)
    for goal, count in zip(*np.unique(GOALS, return_counts=True), strict=True):
        policy = policy_of(goal, fit.weights)
        expected[goal] = count * np.prod([policy[state, action] * (state != goal) for state, action in trip])
    assert_allclose(fit.goal_probabilities(trip), expected / expected.sum(), atol=1e-12)
    assert_allclose(fit.goal_probabilities([])[[0, 7, 20]], [0.3, 0.2, 0.5])
    assert fit.goal_probabilities([(7, ALLOWED[7].argmax())])[7] == 0


def test_a_closed_road_moves_the_same_trips_elsewhere(fit):
    following, origins = MDP.transitions.indices.reshape(-1, 4), np.array([trip[0][0] for trip in TRIPS])
    still_open, expected = ALLOWED & (following != 12), 0
    for goal in fit.goals:
        initial = np.bincount(origins[goal == GOALS], minlength=MDP.n_states)
        world, policy = (
            towards(goal, fit.weights, initial=initial / initial.sum()),
            policy_of(goal, fit.weights, prior=still_open),
        )
        expected += occupancy(world, policy, 1) * initial.sum() / len(GOALS)
    assert_allclose(fit.what_if(prior=still_open).visits, expected, atol=1e-9)
    # At the maximum, the fitted trips have the demonstrated trips' features.
    minutes = sum(NAMED["minutes"][state, action] for trip in TRIPS for state, action in trip) / len(TRIPS)
    assert fit.what_if().total(NAMED["minutes"])[0] == pytest.approx(minutes)
    with pytest.raises(ValueError, match=r"no sure way from state \d+ to the goal 7"):
        fit.what_if(prior=ALLOWED & (following != 7))
    with pytest.raises(ConvergenceError, match="unbounded values"):
        fit.what_if(features={"minutes": -NAMED["minutes"]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"demonstrations": [TRIPS[0], TRIPS[1][:-1], *TRIPS[2:]]}, "demonstration 1 never reaches its goal, state 0"),
        ({"goals": [TRIPS[0][0][0], *GOALS[1:]]}, "demonstration 0, step 0 .* that state is its goal"),
        ({"goals": GOALS[1:]}, "one state for each of the 200 episodes"),
        ({"goals": GOALS + 4}, "goals must be states from 0 to 23, got 24 at episode 100"),
        ({"features": {"left turn": NAMED["left turn"]}}, "every loop must cost more than its entropy"),
    ],
)
def test_bad_trips_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_reward(
            MDP, **{"demonstrations": TRIPS, "features": NAMED, "goals": GOALS} | arguments, gamma=1, prior=ALLOWED
        )
