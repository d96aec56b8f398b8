from copy import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.real_envs import Stock, Warehouse
from sb3_softrl import Dataset, evaluate_offline
from sb3_softrl.experiments.runs.episodes import play_at_random
from tests.support import Bandit, Noise, small

pytestmark = pytest.mark.filterwarnings("ignore:This model was trained on normalised")


class MaskedBandit(Bandit):
    def action_masks(self):
        return np.array([True, False, True, True])


def exploring(env):
    model = small("SoftDQN", env, temperature=0.02)
    model.exploration_rate = 0.3
    return model


def sb3_dqn(env):
    model = DQN("MlpPolicy", env, buffer_size=1, seed=0)
    model.exploration_rate = 0.4
    return model


@pytest.mark.parametrize(
    ("build", "env_class"),
    [
        (exploring, Bandit),
        (exploring, MaskedBandit),
        (sb3_dqn, Bandit),
        (lambda env: small("KLPPO", env, prior=[0.5, 0.5, 0, 0]), Bandit),
        (lambda env: PPO("MlpPolicy", env, seed=0, device="cpu"), Bandit),
        (lambda env: MaskablePPO("MlpPolicy", env, seed=0, device="cpu"), MaskedBandit),
    ],
)
def test_recorded_probabilities_are_the_frequencies_of_predict(build, env_class):
    env = env_class(spaces.Discrete(4), float)
    model, masks = build(env), {"action_masks": env.action_masks()} if env_class is MaskedBandit else {}
    if isinstance(model, DQN):  # It explores for a whole batch at once.
        played = [model.predict(np.zeros(1))[0] for _ in range(3000)]
    else:
        played = model.predict(np.zeros((3000, 1), np.float32), **{k: np.tile(v, (3000, 1)) for k, v in masks.items()})[
            0
        ]
    frequencies = np.bincount(played, minlength=4) / 3000
    data = Dataset.collect(model, env, 600, seed=0)
    assert_allclose(data.probabilities, frequencies[data.actions], atol=0.03)
    assert_allclose(np.bincount(data.actions, minlength=4) / 600, frequencies, atol=0.06)


@pytest.mark.parametrize(("logger_tau", "policy_tau"), [(0, 0), (0.1, 0.1), (0, 0.1)])
def test_box_weights_hold_for_clipped_and_squashed_actions(logger_tau, policy_tau):
    env = Bandit(spaces.Box(-1, 0.5, (1,)), lambda action: action[0] ** 2)
    logger = small("KLPPO", env, temperature=logger_tau, policy_kwargs={"log_std_init": 0})
    policy = small("KLPPO", env, temperature=policy_tau, policy_kwargs={"log_std_init": -0.7})
    data = Dataset.collect(logger, make_vec_env(lambda: copy(env), 20), 4000, seed=0)
    estimate = evaluate_offline(policy, data, method="importance")
    truth = np.square(policy.predict(np.zeros((100_000, 1), np.float32))[0]).mean()
    assert abs(estimate.mean - truth) < 3 * estimate.standard_error < 0.03
    assert abs(estimate.logged_return - truth) > 0.06


def test_the_steps_are_those_that_the_env_played():
    data, env = Dataset.collect(np.full(9, 1 / 9), Stock(), 2, seed=3), Stock()
    observation, _ = env.reset(seed=3)
    for step in range(56):
        assert_array_equal(data.observations[step], observation)
        assert_array_equal(data.masks[step], env.action_masks())
        assert data.probabilities[step] == pytest.approx(1 / env.action_masks().sum())
        observation, reward, *_ = env.step(data.actions[step])
        assert data.rewards[step] == reward
    assert_array_equal(data.final_observations[0], observation)
    assert_array_equal(data.final_masks[0], env.action_masks())
    assert data.episode_lengths.tolist() == [56, 56] and not data.terminated.any()


def test_a_function_gives_an_action_or_probabilities():
    by_action = Dataset.collect(lambda x: int(x[2] + x[3] > 0), "CartPole-v1", 1, seed=0)
    by_table = Dataset.collect(lambda x: np.eye(2)[(x[:, 2] + x[:, 3] > 0) * 1], "CartPole-v1", 1, seed=0)
    assert_array_equal(by_action.actions, by_table.actions)
    assert by_action.probabilities is None and (by_table.probabilities == 1).all()
    with pytest.raises(ValueError, match="one observation to an action"):
        Dataset.collect(lambda x: [0.5, 0.5], "CartPole-v1", 1)


def test_a_normalised_model_is_logged_in_raw_units():
    env = VecNormalize(make_vec_env(Warehouse, 2, seed=0), norm_obs_keys=["stock"])
    model = small("KLPPO", env, "MultiInputPolicy").learn(64)
    data = Dataset.collect(model, env, 3, seed=0)
    assert data.n_episodes == 3 and data.observations["stock"].max() > 100 and data.rewards.min() < -1000
    distribution = model.action_distribution(env.normalize_obs(data.observations), data.masks)
    assert_allclose(data.probabilities, distribution.log_prob(th.tensor(data.actions)).exp(), rtol=1e-4)


def test_a_vector_envs_reset_steps_are_left_out():
    data = Dataset.collect([0.2, 0.3, 0.5], gym.vector.SyncVectorEnv([lambda: Noise(length=3)] * 2), 5, seed=0)
    assert data.episode_lengths.tolist() == [3] * 5 and (data.rewards != 0).all()


def test_a_policy_without_a_density_is_logged_without_one():
    model = small("SoftQL")
    data = Dataset.collect(model, model.get_env(), 2, seed=0)
    assert data.probabilities is None and data.actions.shape == (16, 2)
    with pytest.raises(TypeError, match="none for a SoftQL"):
        evaluate_offline(model, data, method="fitted_q")


@pytest.mark.parametrize("box", [False, True])
def test_a_seed_does_not_tie_random_actions_to_the_envs_noise(box):
    class Guess(gym.Env):
        """Pays 1 if the action is on the same side as a hidden draw."""

        observation_space, action_space = spaces.Discrete(1), spaces.Box(0, 1, (1,)) if box else spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return 0, {}

        def step(self, action):
            side = self.np_random.random() > 0.5 if box else self.np_random.random(2).argmax()
            return 0, float(side == (np.sum(action) > 0.5)), True, False, {}

    env = make_vec_env(Guess, seed=0)
    assert np.mean(play_at_random(env, 200, seed=0).returns) == pytest.approx(0.5, abs=0.12)
    if not box:
        assert Dataset.collect([0.5, 0.5], Guess(), 200, seed=0).rewards.mean() == pytest.approx(0.5, abs=0.12)
