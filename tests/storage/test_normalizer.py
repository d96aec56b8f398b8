import warnings

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl import load
from tests.support import ALL, Noise, env_for, small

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


def test_raw_observations_give_a_warning(tmp_path):
    model, _ = trained(tmp_path / "agent")
    with pytest.warns(UserWarning, match="have not been restored"):
        load(tmp_path / "agent").predict(np.zeros(3))
    with pytest.warns(UserWarning, match="env gives raw ones"):
        load(tmp_path / "agent", raw_env())
    with pytest.warns(UserWarning, match="new VecNormalize"):
        load(tmp_path / "agent", VecNormalize(raw_env()))
    with pytest.warns(UserWarning, match="exceeds clip_obs=7"):
        model.predict(raw_env().reset())
    with pytest.warns(UserWarning, match="env gives raw ones"):
        model.set_env(raw_env())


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
