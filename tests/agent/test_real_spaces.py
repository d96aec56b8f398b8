"""Whole-numbered Box actions, images of any size and type, and rewards that are no number."""

import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_softrl import KLPPO, Dataset, load
from sb3_softrl.agent.distributions import Gaussian
from tests.support import ALL, Bandit, Noise, env_for, observations, small

ORDERS = spaces.Box(np.array([0, -2, 5]), np.array([100, 1, 5]), dtype=np.int64)


@pytest.mark.parametrize("name", [name for name in ALL if name != "SoftDQN"])
def test_whole_numbered_actions_train_and_stay_in_their_space(name):
    model = small(name, env := Noise(action_space=ORDERS)).learn(48)
    assert all(action.dtype == np.int64 for action in env.actions) and len({one[0] for one in env.actions}) > 9
    actions = model.predict(batch := observations(model), deterministic=True)[0]
    assert all(map(ORDERS.contains, actions))
    assert name == "SoftQL" or np.abs(model.as_module()(batch).numpy() - actions).max() == 0


def test_they_are_learned_as_ordered_quantities():
    env = Bandit(spaces.Box(0, 1000, (1,), np.int32), lambda order: -abs(int(order[0]) - 200))
    assert KLPPO("MlpPolicy", env, seed=0).learn(4000).predict([0], deterministic=True)[0] == pytest.approx(200, abs=40)


@pytest.mark.parametrize("squashed", [False, True])
def test_a_whole_number_has_the_probability_with_which_it_is_drawn(squashed):
    family, rng = Gaussian(spaces.Box(-1, 2, (1,), np.int8), squashed), np.random.default_rng(0)
    params, values = np.tile([0.3, -0.2], (40_000, 1)), np.arange(-1, 3)[:, None]
    played = family.to_env(family.sample(params, rng))
    assert_allclose(np.exp(family.played_log_prob(params[:4], values)), (played == values.T).mean(axis=0), atol=0.01)
    draws = family.draws_behind(params, played, rng)
    assert (family.to_env(draws) == played).mean() > 0.9999
    assert (draws.mean(), draws.std()) == pytest.approx((0.3, np.exp(-0.2)), abs=0.02)


def test_a_log_of_whole_numbers_is_imitated_and_holds_no_fraction():
    env = Bandit(spaces.Box(0, 9, (1,), np.int64), lambda _: 0)
    data = Dataset.collect(lambda _: [7], env, 50, seed=0)
    assert KLPPO("MlpPolicy", data, seed=0).imitate(data, 300).predict([0], deterministic=True)[0] == 7
    with pytest.raises(ValueError, match="lies outside"):
        Dataset.collect(lambda _: [6.5], env, 1)


VIEW = spaces.Box(0, 255, (7, 7, 3), np.uint8)
IMAGES = [VIEW, spaces.Box(0, 1, (40, 38, 3)), spaces.Box(-5, 5, (2, 6, 7)), spaces.Box(0, 1, (5, 9))]


@pytest.mark.parametrize(
    ("name", "space"),
    [*(("KLPPO", one) for one in IMAGES), ("SoftDQN", VIEW), ("SoftAC", VIEW), ("SoftDQN", spaces.Dict(view=VIEW))],
)
def test_any_image_trains_and_loads(name, space):
    policy = "MlpPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy"
    model = small(name, env_for(name, observation_space=space), policy).learn(16)
    model.save(file := io.BytesIO())
    batch = observations(model)
    assert_allclose(*(one.predict(batch, deterministic=True)[0] for one in (model, load(file))))
    channels = next(layer.in_channels for layer in model.policy.modules() if hasattr(layer, "in_channels"))
    assert channels == {(2, 6, 7): 2, (5, 9): 1}.get(space.shape, 3)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
@pytest.mark.parametrize("wrap", [lambda make: make(), make_vec_env, lambda make: DummyVecEnv([make])])
@pytest.mark.parametrize("reward", [np.array([1.0, -1.0]), (1.0, -1.0), {"profit": 1.0}])
def test_a_reward_that_is_no_number_is_named(name, wrap, reward):
    with pytest.raises(ValueError, match="reward must be one number"):
        small(name, wrap(lambda: gym.wrappers.TransformReward(Noise(), lambda _: reward))).learn(16)
