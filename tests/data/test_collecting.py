"""Stepping the envs directly against stepping their VecEnv, which a subclass that changes nothing brings back."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.support import BOX, Each, Noise, small, weights


class OwnVecEnv(DummyVecEnv):
    def __init__(self, envs):
        super().__init__([lambda env=env: env for env in envs])


def both(n_envs, **kwargs):
    def envs():
        return make_vec_env(lambda: Noise(length=5, **kwargs), n_envs, seed=0)

    models = [small("KLPPO", env, temperature=0.1) for env in (envs(), OwnVecEnv(envs().envs))]
    return models


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [(BOX, spaces.Discrete(3, start=2)), (spaces.Discrete(4), BOX), (spaces.Box(0, 1, (5, 8)), spaces.MultiBinary(2))],
)
def test_the_two_ways_train_alike(n_envs, truncates, observation_space, action_space):
    direct, general = both(n_envs, truncates=truncates, observation_space=observation_space, action_space=action_space)
    for model in (direct, general):
        model.learn(100)
    np.testing.assert_array_equal(weights(direct), weights(general))
    np.testing.assert_equal(tuple(direct.last_rollout), tuple(general.last_rollout))
    assert [info["r"] for info in direct.ep_info_buffer] == [info["r"] for info in general.ep_info_buffer]


def test_a_passive_callback_sees_the_same_steps_and_can_stop_either():
    found = []
    for model in both(2, truncates=True):
        found.append(steps := [])

        def note(callback, steps=steps):
            seen = callback.locals
            steps.append([seen[name] for name in ("new_obs", "rewards", "dones", "actions", "n_steps")])
            steps[-1] += [[info["TimeLimit.truncated"] for info in seen["infos"]], callback.num_timesteps]
            return len(steps) != 23

        callback = Each(note)
        callback.softrl_passive = True
        model.learn(200, callback)
        assert model.num_timesteps == 46 and model.rollout_buffer.pos == 6
        steps += [model.rollout_buffer.rewards.copy(), weights(model.learn(30, reset_num_timesteps=False))]
    np.testing.assert_equal(*found)
