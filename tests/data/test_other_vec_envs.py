"""A VecEnv from elsewhere needs no more than it needs for SB3."""

import numpy as np
import pettingzoo
import pytest
import supersuit
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor

from tests.support import ALL, Noise, env_for, small, weights


class Pair(pettingzoo.ParallelEnv):
    """Two agents, each in an env of its own."""

    def __init__(self, name):
        self.metadata, self.render_mode = {"name": "pair"}, None
        self.envs = {agent: env_for(name) for agent in "xy"}
        self.possible_agents = list(self.envs)

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def each(self, results):
        return tuple(dict(zip(self.envs, column, strict=True)) for column in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        return self.each(env.reset(seed=index) for index, env in enumerate(self.envs.values()))

    def step(self, actions):
        results = self.each(env.step(actions[agent]) for agent, env in self.envs.items())
        self.agents = [] if results[2]["x"] else self.agents
        return results


@pytest.mark.parametrize("name", ALL)
def test_pettingzoo_trains_through_supersuit(name):
    env = supersuit.pettingzoo_env_to_vec_env_v1(Pair(name))
    env = VecMonitor(supersuit.concat_vec_envs_v1(env, 2, num_cpus=0, base_class="stable_baselines3"))
    np.random.seed(0)
    model = small(name, env, seed=None)  # SuperSuit's VecEnv can't be seeded, by SB3's classes either
    before = weights(model)
    assert not np.array_equal(weights(model.learn(64)), before)
    assert [episode["l"] for episode in model.ep_info_buffer] == [8] * 8


class Bare(VecEnv):
    """It only resets and steps. It gives a list, flags that are numbers, and the same array at each step."""

    def __init__(self, inner, answer):
        self.inner, self.answer = inner, answer
        self.num_envs, self.observation_space, self.action_space = 2, inner.observation_space, inner.action_space
        self.seed, self.step_async = inner.seed, inner.step_async

    def reset(self):
        self.shared = self.inner.reset()
        return self.shared

    def step_wait(self):
        self.shared[:], rewards, dones, infos = self.inner.step_wait()
        return self.shared, rewards.tolist(), dones.astype(np.uint8), tuple(infos)

    def get_attr(self, *_):
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    close = step_async = set_attr = env_method = env_is_wrapped = None


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("answer", [NotImplementedError(), KeyError("spec"), None, [], [False, False]], ids=repr)
def test_a_vec_env_that_only_resets_and_steps_trains_like_sb3s_own(name, answer):
    def envs():
        return make_vec_env(lambda: env_for(name, length=5, truncates=True), 2)

    found, expected = (weights(small(name, env).learn(48)) for env in (Bare(envs(), answer), envs()))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_such_an_env_is_named_when_it_gives_a_nan():
    env = Bare(make_vec_env(lambda: Noise(scale=np.nan), 2), NotImplementedError())
    with pytest.raises(FloatingPointError, match="reward from env 0 is nan at step 2 of Bare"):
        small("KLPPO", env).learn(16)


def test_a_fault_in_the_masks_of_a_stock_vec_env_is_not_taken_for_their_absence():
    class Faulty(Noise):
        @property
        def action_masks(self):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        small("KLPPO", DummyVecEnv([Faulty])).learn(16)
