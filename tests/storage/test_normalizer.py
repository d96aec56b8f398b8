import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_softrl import load
from tests.support import ALL, Noise, env_for, small, weights

FAR = spaces.Box(50, 60, (3,))


def raw_env(name="KLPPO"):
    return make_vec_env(lambda: env_for(name, observation_space=FAR), seed=0)


def trained(path, name="KLPPO"):
    env = VecNormalize(raw_env(name), norm_reward=name == "KLPPO", clip_obs=7.0)
    model = small(name, env).learn(32)
    model.save(path)
    return model, env


@pytest.mark.parametrize("name", ALL)
@pytest.mark.filterwarnings("error")
def test_the_statistics_come_back_from_the_same_file(name, tmp_path):
    _, env = trained(tmp_path / "agent", name)
    loaded = load(tmp_path / "agent", device="cpu", safe=True)
    restored = loaded.restore_normalizer(raw_env(name))
    assert loaded.has_normalizer and (restored.training, restored.norm_reward, restored.clip_obs) == (False, False, 7)
    observation = restored.reset()
    np.testing.assert_array_equal(observation, env.normalize_obs(restored.get_original_obs()))
    loaded.predict(observation)


@pytest.mark.filterwarnings("error")
def test_learning_goes_on_with_the_statistics(tmp_path):
    _, env = trained(tmp_path / "agent")
    load(tmp_path / "agent").save(tmp_path / "saved again without an env")
    loaded = load(tmp_path / "saved again without an env", device="cpu")
    restored = loaded.restore_normalizer(raw_env(), training=True)
    assert restored.norm_reward and restored.ret_rms.var == env.ret_rms.var
    loaded.set_env(restored)
    loaded.learn(16)
    assert restored.ret_rms.count == pytest.approx(env.ret_rms.count + 16)


def test_some_keys_of_a_dict_are_normalised(tmp_path):
    def make():
        return make_vec_env(lambda: Noise(spaces.Dict({"far": FAR, "cell": spaces.Discrete(3)})))

    env = VecNormalize(make(), norm_obs_keys=["far"])
    small("KLPPO", env, "MultiInputPolicy").learn(16).save(tmp_path / "agent")
    restored = load(tmp_path / "agent").restore_normalizer(make())
    np.testing.assert_array_equal(restored.obs_rms["far"].mean, env.obs_rms["far"].mean)
    assert restored.norm_obs_keys == ["far"]


def test_predict_asks_which_observations_it_gets_and_is_right_with_either_answer(tmp_path):
    model, env = trained(tmp_path / "agent")
    raw = np.random.default_rng(0).uniform(50, 60, (20, 3))
    expected = model.action_probabilities(env.normalize_obs(raw))
    for loaded in (load(tmp_path / "agent"), load(tmp_path / "agent", raw_env())):
        for observations in (raw, env.normalize_obs(raw)):
            with pytest.raises(ValueError, match=r"VecNormalize.*raw_observations=True.*raw_observations=False"):
                loaded.predict(observations)
    np.testing.assert_allclose(load(tmp_path / "agent", raw_observations=True).action_probabilities(raw), expected)
    told = load(tmp_path / "agent", raw_observations=False)
    np.testing.assert_allclose(told.action_probabilities(env.normalize_obs(raw)), expected)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.filterwarnings("error")
def test_sb3s_recipe_of_a_normaliser_from_its_own_file_needs_no_answer(frames, tmp_path):
    def stacked(env):
        return VecFrameStack(env, frames) if frames > 1 else env

    model = small("KLPPO", stacked(env := VecNormalize(raw_env()))).learn(32)
    model.save(tmp_path / "agent")
    env.save(tmp_path / "statistics")
    restored = stacked(VecNormalize.load(tmp_path / "statistics", raw_env()))
    observation = restored.reset()
    found = load(tmp_path / "agent").action_probabilities(observation)
    np.testing.assert_allclose(found, model.action_probabilities(observation))


def test_learning_needs_the_statistics_and_a_new_normaliser_gets_them(tmp_path):
    model, env = trained(tmp_path / "agent")
    fresh = load(tmp_path / "agent", VecNormalize(raw_env())).get_vec_normalize_env()
    np.testing.assert_array_equal(fresh.obs_rms.mean, env.obs_rms.mean)
    model.set_env(raw_env())
    for one in (model, load(tmp_path / "agent", raw_env())):
        with pytest.raises(ValueError, match="restore_normalizer"):
            one.learn(16)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_integer_observations_are_learned_from_as_they_were_normalised(name):
    def trained_on(dtype):
        whole = lambda: gym.wrappers.TransformObservation(  # noqa: E731
            Noise(FAR, truncates=True), lambda one: one.round().astype(dtype), spaces.Box(50, 60, (3,), dtype)
        )
        return weights(small(name, VecNormalize(make_vec_env(whole), norm_reward=False)).learn(48))

    np.testing.assert_allclose(trained_on(np.int64), trained_on(np.float32), atol=2e-3)


def test_a_final_discrete_observation_is_kept_under_normalised_rewards():
    env = VecNormalize(make_vec_env("FrozenLake-v1", 2, seed=0), norm_obs=False)
    buffer = small("SoftDQN", env, temperature=0.0).learn(128).replay_buffer
    assert set(buffer.next_observations[buffer.dones == 1].ravel()) <= {5, 7, 11, 12, 15} and buffer.dones.any()


def test_normalised_rewards_alone_give_no_warning(tmp_path):
    small("KLPPO", VecNormalize(raw_env(), norm_obs=False)).learn(16).save(tmp_path / "agent")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(tmp_path / "agent", raw_env(), "cpu").predict(raw_env().reset())
    assert not caught


def test_restoring_explains_what_does_not_fit(tmp_path):
    model, env = trained(tmp_path / "agent")
    with pytest.raises(ValueError, match="not trained under VecNormalize"):
        small("KLPPO").restore_normalizer(raw_env())
    with pytest.raises(ValueError, match="already wrapped"):
        model.restore_normalizer(env)
    with pytest.raises(ValueError, match=r"shape \(3,\), but the env's have \(2,\)"):
        model.restore_normalizer(Noise(spaces.Box(0, 1, (2,))))


def test_a_temperature_on_normalised_rewards_warns():
    with pytest.warns(UserWarning, match="norm_reward=True"):
        small("SoftPG", VecNormalize(raw_env()), temperature=0.1).learn(16)
