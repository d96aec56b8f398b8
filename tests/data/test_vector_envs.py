import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

from sb3_softrl import KLPPO, SoftDQN
from sb3_softrl.base import SoftOffPolicyAlgorithm, SoftOnPolicyAlgorithm
from tests.support import ALL, BOX, Noise, env_for, small, weights


class Count(gym.Env):
    """Observes its step, earns 1 a step, and is cut off after 3. Odd steps forbid action 0, and the last allows one."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return np.array([self.t % 2 == 0, True, self.t < 3])

    def step(self, action):
        assert self.action_masks()[action]
        self.t += 1
        return np.float32([self.t]), 1.0, False, self.t == 3, {"t": self.t}


def resets_late(make=Count, n=2):
    """A wrapper hides that the envs could be reset singly."""
    return VectorWrapper(SyncVectorEnv([make] * n))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_in_every_mode_it_trains_as_on_sb3s_own_vec_env(name, mode):
    make = partial(env_for, name, observation_space=spaces.Dict(a=BOX, b=spaces.Discrete(3)), length=5, truncates=True)
    vector = SyncVectorEnv([make] * 2, autoreset_mode=mode)
    SyncVectorEnv([make], autoreset_mode=AutoresetMode.SAME_STEP)  # This overwrites the other's metadata.
    ours, peer = (small(name, env, "MultiInputPolicy").learn(64) for env in (vector, make_vec_env(make, 2)))
    np.testing.assert_array_equal(weights(ours), weights(peer))
    for key in "rl":
        np.testing.assert_allclose(*([one[key] for one in model.ep_info_buffer] for model in (ours, peer)), atol=1e-4)


@pytest.mark.parametrize("vectorize", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_masks_are_obeyed_and_those_at_a_time_limit_are_kept(vectorize):
    ours, peer = (small("SoftDQN", env).learn(64) for env in (vectorize([Count] * 2), make_vec_env(Count, 2)))
    ours.get_env().close()
    np.testing.assert_array_equal(ours.replay_buffer.forbidden[:32, :, 0], peer.replay_buffer.forbidden[:32, :, 0])
    assert ours.replay_buffer.forbidden[2, 0, 1].tolist() == [True, False, True]


def test_a_rollout_leaves_out_reset_steps_and_bootstraps_at_the_time_limit():
    class Watching(SoftOnPolicyAlgorithm):
        def loss(self, now, batch):
            self.batch = batch
            return now.values.mean()

    model = Watching("MlpPolicy", resets_late(), learning_rate=0, n_steps=11, batch_size=None, gamma=0.5, gae_lambda=1)
    steps = model.learn(22).batch.observations[:, 0]
    assert sorted(steps.tolist()) == [0] * 6 + [1] * 6 + [2] * 6
    final = model.policy.predict_values(th.tensor([[3.0]])).item()
    th.testing.assert_close(model.batch.returns, 2 * (1 - 0.5 ** (3 - steps)) + 0.5 ** (3 - steps) * final)
    assert {(one["r"], one["l"]) for one in model.ep_info_buffer} == {(3, 3)}


def test_a_replay_leaves_out_reset_steps_also_once_it_has_been_saved():
    seen = set()

    class Watching(SoftOffPolicyAlgorithm):
        def loss(self, now, batch):
            rows = th.stack([batch.observations[:, 0], batch.next_observations[:, 0], batch.rewards, batch.discounts])
            seen.update(map(tuple, rows.T.tolist()))
            return now.q.square()

    model, file = Watching("MlpPolicy", resets_late(), learning_starts=8, gamma=0.5, buffer_size=50), io.BytesIO()
    model.learn(128).save_replay_buffer(file)
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    model.train(4, 64)
    assert seen == {(0, 1, 1, 0.5), (1, 2, 1, 0.5), (2, 3, 1, 0.5)}


@pytest.mark.parametrize("name", ALL)
def test_every_class_learns_saves_and_loads_with_reset_steps(name):
    make, file = partial(env_for, name, length=3), io.BytesIO()
    model = small(name, resets_late(make)).learn(64)
    model.save(file)
    before = weights(model)
    model.set_env(resets_late(make))
    for one in (model, type(model).load(file, resets_late(make, 3))):
        assert not np.array_equal(weights(one.learn(64)), before)


def test_a_buffer_that_would_sample_reset_steps_is_refused():
    with pytest.raises(ValueError, match="SAME_STEP"):
        small("SoftDQN", resets_late(Noise), replay_buffer_class=type("Own", (ReplayBuffer,), {})).learn(64)


@pytest.mark.parametrize("source", ["gymnasium", pytest.param("envpool", marks=pytest.mark.slow)])
def test_a_natively_vectorised_cartpole_is_learned(source):
    if source == "envpool":
        env = pytest.importorskip("envpool").make_gymnasium("CartPole-v1", num_envs=16, seed=0)
    else:
        env = gym.make_vec("CartPole-v1", 16, vectorization_mode="vector_entry_point")
    model = KLPPO("MlpPolicy", env, 2e-3, n_steps=64, batch_size=256, kl_target=0.03, seed=0).learn(16_000)
    assert all(one["r"] == one["l"] for one in model.ep_info_buffer)
    assert np.mean([one["r"] for one in model.ep_info_buffer][-20:]) > 100
    buffer = SoftDQN("MlpPolicy", env, buffer_size=2000).learn(1000).replay_buffer
    assert buffer.dones.any() and (buffer.sample(5000).rewards == 1).all()  # A step that only resets pays 0.


@pytest.mark.parametrize("shared_memory", [True, False])
def test_no_step_that_only_resets_is_counted_in_subprocesses(shared_memory):
    env = AsyncVectorEnv([Count] * 2, shared_memory=shared_memory, context="fork")
    model = small("SoftDQN", env, train_freq=3).learn(6).learn(48)  # The first call stops at an episode's end.
    env.close()
    assert {one["l"] for one in model.ep_info_buffer} == {3}
    assert (model.replay_buffer.rewards[: model.replay_buffer.size()] == 1).all()


class ReusesItsArray(Count):
    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def reset(self, **kwargs):
        self.array[:], info = super().reset()
        return self.array, info

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


@pytest.mark.parametrize(
    "vectorize",
    [
        partial(SyncVectorEnv, autoreset_mode=AutoresetMode.SAME_STEP),
        DummyVecEnv,
        lambda makers: VecCheckNan(DummyVecEnv(makers)),
    ],
)
def test_a_final_observation_survives_an_env_that_reuses_its_array(vectorize):
    buffer = small("SoftDQN", vectorize([ReusesItsArray] * 2)).learn(24).replay_buffer
    np.testing.assert_array_equal(buffer.next_observations[:12], buffer.observations[:12] + 1)


@pytest.mark.parametrize("as_list", [False, True])
def test_logs_hold_the_returns_that_a_wrapper_recorded_below_a_scaling(as_list):
    env = vector_wrappers.RecordEpisodeStatistics(SyncVectorEnv([Count] * 2))
    env = vector_wrappers.TransformReward(env, lambda reward: reward / 100)
    model = small("KLPPO", vector_wrappers.DictInfoToList(env) if as_list else env).learn(32)
    assert {(one["r"], one["l"]) for one in model.ep_info_buffer} == {(3, 3)}


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_scalar_box_trains_as_it_does_in_a_vec_env(name):
    make = partial(Noise, spaces.Box(0, 1, ()), truncates=True)
    envs = SyncVectorEnv([make] * 2), make_vec_env(make, 2)
    np.testing.assert_array_equal(*(weights(small(name, env).learn(64)) for env in envs))


def test_an_id_is_made_without_rendering():
    assert small("KLPPO", "CartPole-v1").get_env().render_mode is None
