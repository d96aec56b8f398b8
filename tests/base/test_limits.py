import io

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import limits
from sb3_softrl import Dataset, InverseSoftQ, LearningWarning, load
from tests.support import ALL, Each, Noise, env_for, log_rows, small, weights

pytestmark = pytest.mark.filterwarnings("ignore:The policy breaks the limit")


class Costly(gym.Wrapper):
    """Each of an episode's 8 steps costs at least `unit`."""

    def __init__(self, env, unit=1.0):
        super().__init__(env)
        self.unit = unit

    def step(self, action):
        *results, _ = self.env.step(action)
        return *results, {"wear": self.unit * (1 + float(np.sum(action) > 1)), "a,b": np.float32(3), "name": "x"}


def limited(name, limit=4.0, unit=1.0, scale=1.0, **kwargs):
    return small(name, Costly(env_for(name, scale=scale), unit), limits={"wear": limit * unit}, **kwargs)


def test_a_short_run_ends_at_the_limit_and_near_the_linear_programs_return():
    earned, cost = limits.run("KLPPO", seed=1, steps=30_000)
    assert earned > 0.9 and cost == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", limits.CLASSES)
def test_with_its_default_budget_each_class_reaches_both(name):
    assert limits.run(name, seed=2) == pytest.approx((1, 1), abs=0.05)


@pytest.mark.parametrize("name", ALL)
def test_a_broken_limit_has_a_price_that_is_logged_saved_and_reported(name):
    rows = log_rows(model := limited(name))
    with pytest.warns(LearningWarning, match=r"limit of 4 on 'wear': its last 5 episodes averaged \d"):
        model.learn(64, log_interval=1)
    assert rows[-1]["multiplier/wear"] == model.multipliers["wear"] > 0
    assert 8 <= rows[-1]["cost/wear"] <= 16 and rows[-1]["info/a_b"] == 3
    model.save(file := io.BytesIO())
    assert (loaded := load(file)).multipliers == model.multipliers and loaded.limits == {"wear": 4}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["SoftDQN", "SoftAC"])
def test_a_limit_that_is_never_reached_changes_nothing(name):
    model = limited(name, limit=99).learn(48)
    assert model.multipliers == {"wear": 0}
    assert_allclose(weights(model), weights(small(name).learn(48)))


def test_the_price_is_taken_from_the_rewards_of_a_rollout_and_of_replayed_steps():
    model = limited("REINFORCE", gamma=0.0).learn(64)
    rollout, price = model.last_rollout, model.multipliers["wear"]
    assert_allclose(model.rollout_buffer.rewards, rollout.rewards - price * (1 + (rollout.actions > 1)), atol=1e-5)
    model = limited("SoftDQN").learn(64)
    buffer, price = model.replay_buffer, model.multipliers["wear"]
    expected = buffer.rewards[:9, 0] - price * (1 + (buffer.actions[:9, 0, 0] > 1))
    assert_allclose(model._read(np.arange(9)).rewards, expected, atol=1e-5)


def test_the_price_follows_the_units():
    plain, scaled = limited("KLPPO").learn(64), limited("KLPPO", unit=2.0**-10, scale=2.0**10).learn(64)
    assert scaled.multipliers["wear"] == pytest.approx(2**20 * plain.multipliers["wear"], rel=1e-3)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_saved_model_goes_on_with_the_cost_of_its_unfinished_episode(name):
    whole, half = (small(name, Costly(Noise(length=7)), limits={"wear": 4}).learn(32) for _ in range(2))
    half.save(file := io.BytesIO())
    loaded = load(file, env=half.env, force_reset=False)
    loaded.replay_buffer = getattr(half, "replay_buffer", None)
    for model in (whole, loaded):
        model.learn(32, reset_num_timesteps=False)
    assert loaded.multipliers == whole.multipliers


def test_each_env_has_its_own_episodes_and_a_reset_step_costs_nothing():
    makers = [lambda n=n: Costly(Noise(action_space=gym.spaces.Discrete(2), length=n), unit=12 / n) for n in (3, 4)]
    env = gym.wrappers.vector.TransformReward(gym.vector.SyncVectorEnv(makers), lambda rewards: rewards)
    rows = log_rows(model := small("KLPPO", env, limits={"wear": 1}))
    model.learn(64)
    assert rows[-1]["cost/wear"] == 12


def test_a_limit_can_be_assigned_while_it_learns():
    model = small("KLPPO", Costly(Noise()))
    model.learn(64, Each(start=lambda callback: setattr(model, "limits", {"wear": 1})))
    assert model.multipliers["wear"] > 0


def test_episodes_that_never_end_are_reported():
    with pytest.warns(LearningWarning, match="No episode has ended"):
        small("KLPPO", Costly(Noise(length=999)), limits={"wear": 1}).learn(16)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"waer": 1}, r"info\['waer'\] is needed .* has only \['wear'"),
        ({"name": 1}, "must be one number"),
        ({"wear": float("nan")}, r"limits\['wear'\] must be"),
        (2.0, "limits must be a dict"),
    ],
)
def test_a_bad_limit_is_named(name, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small(name, Costly(Noise()), limits=given).learn(16)


def test_where_a_price_would_have_no_meaning_limits_are_refused():
    data = Dataset.collect(lambda _: 0, Noise(), 2, seed=0)
    with pytest.raises(ValueError, match="limits need an env"):
        limited("SoftDQN").learn_offline(data)
    with pytest.raises(ValueError, match="reads no rewards"):
        InverseSoftQ("MlpPolicy", Noise(), data, limits={"wear": 1})
    with pytest.raises(ValueError, match="norm_reward=False"):
        small("KLPPO", VecNormalize(make_vec_env(lambda: Costly(Noise()))), limits={"wear": 1}).learn(16)
