import itertools
import re
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from sb3_softrl import KLPPO, TRPO, LearningWarning, SoftDQN, SoftPG, SoftQL
from sb3_softrl.agent.product import family_of
from sb3_softrl.base.symptoms import pinned_share
from tests.support import Bandit, Noise

QUICK = {"train_freq": 256, "gradient_steps": 2, "learning_starts": 100}


def heard(model, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(steps)
    return [str(one.message) for one in caught if one.category is LearningWarning]


@pytest.mark.parametrize(("cls", "kwargs"), [(KLPPO, {"n_epochs": 1}), (SoftDQN, {**QUICK, "learning_rate": 0})])
def test_an_entropy_bonus_above_the_reward_is_reported_once_with_its_size(cls, kwargs):
    env = Bandit(spaces.Discrete(4), lambda action: 0.1 * action)
    [message] = heard(cls("MlpPolicy", env, temperature=2.0, seed=0, **kwargs), 4500)
    assert "outweighs the reward" in message and "prior='uniform'" in message
    assert float(re.search(r"it is (\S+) a step", message)[1]) == pytest.approx(2 * np.log(4), rel=0.02)


def test_a_temperature_far_above_the_reward_is_reported_under_a_prior():
    env = Bandit(spaces.Discrete(4), lambda action: 1e-3 * action)
    [message] = heard(SoftPG("MlpPolicy", env, temperature=0.1, prior="uniform", seed=0), 2500)
    assert "temperature=0.1" in message and "0.003 at most" in message


@pytest.mark.slow
def test_soft_qls_entropy_term_is_reported():
    env = Bandit(spaces.Box(-1, 1, (1,)), lambda action: 0.1 * action[0])
    [message] = heard(SoftQL("MlpPolicy", env, temperature=0.5, seed=0, **QUICK), 4500)
    assert "outweighs the reward" in message and "prior" not in message


@pytest.mark.parametrize(("cls", "kwargs"), [(SoftPG, {}), (SoftDQN, QUICK)])
def test_rewards_that_never_differ_are_reported(cls, kwargs):
    [message] = heard(cls("MlpPolicy", Noise(scale=0.0), seed=0, **kwargs), 6000)
    assert re.search(r"No reward has differed from another in \d{4} steps: each was 0", message)


@pytest.mark.parametrize("truncates", [True, False])
def test_a_constant_reward_is_a_signal_only_if_episodes_terminate(truncates):
    env = gym.wrappers.TransformReward(Noise(truncates=truncates), lambda _: -1.0)
    messages = heard(SoftPG("MlpPolicy", env, n_steps=2048, n_critic_updates=0, seed=0), 10_000)
    assert ["each was -1, and no episode has terminated" in one for one in messages] == [True] * truncates


def test_a_policy_that_has_stopped_moving_is_reported():
    small = {"n_steps": 64, "seed": 0}
    [message] = heard(KLPPO("MlpPolicy", Noise(), learning_rate=1e-7, **small), 640)
    assert "stopped moving" in message and "learning_rate" in message
    [message] = heard(TRPO("MlpPolicy", Noise(), cg_damping=1e4, **small), 640)
    assert "target of 0.01" in message and "cg_damping" in message


def test_an_early_collapse_is_reported_unless_the_policy_earns_the_most_there_is():
    settings = {"learning_rate": 0.3, "temperature": 0, "seed": 0}
    [message] = heard(SoftPG("MlpPolicy", "CartPole-v1", **settings), 3000)
    assert "entropy has collapsed from 0.693" in message and "temperature" in message
    solved = SoftPG("MlpPolicy", Bandit(spaces.Discrete(2), float), **settings)
    assert not heard(solved, 3000) and solved.action_probabilities(np.zeros(1))[1] > 0.9999


def test_a_mean_is_pinned_beyond_three_deviations_from_either_bound():
    space = spaces.Tuple([spaces.Discrete(2), spaces.Box(np.float32([0, -1]), np.float32([4, np.inf]))])
    means = [[5.6, -2.6], [5.4, -2.4], [-1.6, 1e9], [2, 0]]  # 3σ is 1.5
    params = np.hstack([np.full((4, 2), 50.0), means, np.full((4, 2), np.log(0.5))])
    assert pinned_share(family_of(space), params) == 3 / 8
    assert pinned_share(family_of(space, squashed=True), params) is None


@pytest.mark.parametrize(
    ("starts_outside", "later_reward", "reported"), [(False, -1, True), (False, 1, False), (True, -1, False)]
)
def test_means_that_leave_the_bounds_are_reported_if_the_return_falls(starts_outside, later_reward, reported):
    env = Bandit(spaces.Box(-1, 1, (1,)), lambda action: action[0])
    model = SoftPG("MlpPolicy", env, temperature=0, learning_rate=0, n_steps=512, seed=0)
    model.policy.action_net.bias.data.fill_(9.0 * starts_outside)
    assert not heard(model, 512)
    model.policy.action_net.bias.data.fill_(9.0)
    assert not heard(model, 512)
    env.reward = lambda action: later_reward * action[0]
    expected = r"100% of its means lie over 3σ outside.* fallen from 1 to -1\."
    assert [bool(re.search(expected, message)) for message in heard(model, 512)] == [True] * reported


@pytest.mark.parametrize(("spread", "reported"), [(4, True), (6, False)])
def test_a_fall_within_two_standard_errors_is_not_blamed_on_the_bounds(spread, reported):
    env = Bandit(spaces.Box(-1, 1, (1,)), lambda action: 1)
    model = SoftPG("MlpPolicy", env, temperature=0, learning_rate=0, n_steps=512, seed=0)
    assert not heard(model, 512)
    model.policy.action_net.bias.data.fill_(9.0)
    rewards = itertools.cycle([-1 - spread, -1 + spread])  # 1 below the middle, with a standard error of spread/10
    env.reward = lambda action: next(rewards)
    assert ["action bounds" in message for message in heard(model, 512)] == [True] * reported


@pytest.mark.slow
@pytest.mark.parametrize("cls", [KLPPO, TRPO, SoftPG, SoftDQN])
def test_a_sound_run_says_nothing(cls):
    assert not heard(cls("MlpPolicy", "CartPole-v1", seed=0), 50_000)
