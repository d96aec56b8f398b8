"""Spaces at the edges of what Gymnasium allows."""

import inspect

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats

from sb3_softrl.testing.envs import Probe
from tests.support import ALL, DISCRETE, Noise, env_for, small, weights


@pytest.mark.parametrize("name", ["SoftPG", "SoftQL"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("low", [-1, 0.5])
@pytest.mark.filterwarnings("ignore:This policy spreads", "error::RuntimeWarning")
def test_bounds_near_the_largest_float_only_rescale_the_actions(name, dtype, low):
    def actions(high):
        model = small(name, env := Probe(spaces.Box(low * high, high, (1,), dtype)), learning_rate=0.0).learn(8)
        if name == "SoftPG":
            assert model.action_distribution(np.zeros(3)).log_prob(th.tensor(env.actions[0])).isfinite()
        return np.float64(env.actions[:5]) / high  # The reward, and so the episode's end, depend on the scale

    np.testing.assert_allclose(actions(float(np.finfo(dtype).max)), actions(1.0), atol=1e-3)


def test_bounds_that_stand_for_none_warn_only_where_actions_are_spread_over_them():
    space = spaces.Box(-3e38, 3e38, (1,))
    with pytest.warns(UserWarning, match="they will be enormous"):
        small("KLPPO", Probe(space), temperature=0.1).learn(16)
    small("KLPPO", env := Probe(space)).learn(16)
    assert 0 < np.abs(env.actions).max() < 10


@pytest.mark.parametrize(("low", "high"), [([-2], [2]), ([1000, 0.1], [1000.7, 0.3]), ([-1, 2], [1, 2])])
def test_a_squashed_policy_gives_its_own_actions_a_finite_log_probability(low, high):
    space, states = spaces.Box(np.float32(low), np.float32(high)), np.zeros((5000, 3))
    model = small("KLPPO", Noise(action_space=space), temperature=0.1, policy_kwargs={"log_std_init": 2.0})
    actions, distribution = model.predict(states)[0], model.action_distribution(states)
    assert actions[:, 0].max() == pytest.approx(space.high[0], rel=1e-7)
    assert distribution.log_prob(th.tensor(actions)).isfinite().all()
    assert distribution.log_prob(distribution.sample()).isfinite().all()
    assert (distribution.log_prob(th.tensor(space.high + 0.01)) == -np.inf).all()


def test_inside_the_box_the_squashed_density_is_the_exact_one():
    model = small("KLPPO", Noise(action_space=spaces.Box(1, 5, (1,))), temperature=0.1)
    unit = np.linspace(-0.99, 0.99, 9)
    found = model.action_distribution(np.zeros(3)).log_prob(th.tensor(3 + 2 * unit[:, None]))
    np.testing.assert_allclose(found, stats.norm.logpdf(np.arctanh(unit)) - np.log(2 * (1 - unit**2)), atol=1e-5)


@pytest.mark.skipif("dtype" not in inspect.signature(spaces.Discrete).parameters, reason="Gymnasium before 1.2.2")
@pytest.mark.parametrize("name", DISCRETE)
def test_a_narrow_dtype_only_narrows_what_the_env_sees(name, engine):
    def trained(dtype):
        space = spaces.Discrete(120, start=-100, dtype=dtype)
        extra = {"target_entropy": 1.0} if name == "SoftDQN" else {}
        model = small(name, Probe(space, space), engine=engine, **extra).learn(32)
        assert model.predict(0)[0].dtype == dtype
        return weights(model)

    np.testing.assert_array_equal(trained(np.int8), trained(np.int64))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("choice", ["auto", "autograd"])
def test_a_scalar_box_trains_like_a_vector_of_one(name, choice):
    actions = env_for(name).action_space
    scalar, vector = (
        small(name, Probe(actions, spaces.Box(-1, 1, shape)), engine=choice).learn(32) for shape in [(), (1,)]
    )
    np.testing.assert_array_equal(weights(scalar), weights(vector))
    for one, same in [(0.5, [0.5]), (np.float32(0.5), [0.5]), ([0.5, 0.2], [[0.5], [0.2]]), (np.ones(1), [[1.0]])]:
        found, expected = scalar.predict(one, deterministic=True)[0], vector.predict(same, deterministic=True)[0]
        np.testing.assert_array_equal(found, expected, strict=True)


def test_narrow_choices_may_add_up_to_more_than_their_dtype_holds():
    def trained(dtype):
        space = spaces.MultiDiscrete([100, 100], dtype)
        return weights(small("KLPPO", Probe(space, space)).learn(16))

    np.testing.assert_array_equal(trained(np.int8), trained(np.int64))
