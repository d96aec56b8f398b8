"""An observation that does not fit its space is named where it arises."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.support import BOX, Noise, small

KEYED = spaces.Dict(x=BOX, mode=spaces.MultiDiscrete([2, 3], start=[1, 1]))


class Faulty(Noise):
    def __init__(self, space, at, observation):
        super().__init__(space)
        self.at, self.observation = at, observation

    def observe(self):
        return self.observation if self.t == self.at else super().observe()


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
@pytest.mark.parametrize(
    ("space", "at", "observation", "message"),
    [
        (BOX, 3, np.zeros(4), r"has the shape \(4,\), but its space has the shape \(3,\).* step 3"),
        (BOX, 8, np.zeros(1), r"has the shape \(1,\)"),
        (spaces.Discrete(4), 3, 4, r"is 4, which lies outside its space, Discrete\(4\).* step 3"),
        (BOX, 3, np.zeros(1), r"has the shape \(1,\)"),
        (spaces.Discrete(4), 3, 1.5, "is 1.5, which lies outside"),
        (spaces.Box(0, 9, (2,), np.int32), 3, np.array([1, 0.5]), "is 0.5, .* only integers"),
        (spaces.Discrete(4), 0, -1, "is -1, which lies outside"),
        (KEYED, 3, {"x": np.zeros(3)}, r"a dict with the keys \['.*'\], got the keys \['x'\]"),
        (KEYED, 3, None, "got a NoneType"),
        (KEYED, 3, {"x": np.zeros(3), "mode": [0, 1]}, r"under 'mode', is \[0 1\]"),
    ],
)
def test_it_stops_the_run_and_learning_goes_on_once_the_env_is_mended(name, space, at, observation, message):
    model = small(name, env := Faulty(space, at, observation), "MultiInputPolicy" if space is KEYED else "MlpPolicy")
    with pytest.raises(ValueError, match=message):
        model.learn(40)
    env.at = None
    assert model.learn(40, reset_num_timesteps=False)._n_updates


def test_a_terminal_observation_must_fit_only_where_a_network_reads_it():
    assert small("KLPPO", Faulty(spaces.Discrete(4), 8, 4)).learn(40)._n_updates
    with pytest.raises(ValueError, match="final observation is 4"):
        small("SoftDQN", Faulty(spaces.Discrete(4), 8, 4)).learn(40)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(3), "must be a dict with the keys"),
        ({"x": np.zeros(3)}, r"got the keys \['x'\]"),
        ({"x": np.zeros((2, 3)), "mode": np.ones((3, 2))}, r"different sizes: \[2, 3\]"),
        ({"x": np.zeros(3), "mode": [1, 4]}, "lies outside its space"),
        ({"x": np.zeros(3), "mode": [1, 1.5]}, "lies outside its space"),
    ],
)
def test_predict_says_what_is_wrong_with_a_dict(observation, message):
    with pytest.raises(ValueError, match=message):
        small("KLPPO", Noise(KEYED), "MultiInputPolicy").predict(observation)


def test_predict_takes_a_discrete_observation_as_a_float_only_if_it_is_whole():
    model = small("SoftDQN", Noise(spaces.Discrete(4)))
    np.testing.assert_array_equal(model.q_values(np.array([1.0, 2.0])), model.q_values(np.array([1, 2])))
    for observation in (1.5, np.array([1.0, 1.5])):
        with pytest.raises(ValueError, match=r"is 1\.5, which lies outside"):
            model.predict(observation)
