import pickle

import numpy as np
import pytest
from stable_baselines3 import PPO
from torch import nn

from sb3_softrl import KLPPO
from sb3_softrl.experiments import ExperimentError, Run, load_run
from tests.experiments.toys import SPY, quick, weights


@pytest.mark.parametrize("algo", ["kl_ppo", "ppo"])
def test_the_normaliser_has_the_models_statistics_and_the_configs_options(algo, tmp_path):
    first = quick(tmp_path, algo, params={"normalize": True})
    params = {"normalize": {"norm_reward": False, "clip_obs": 2}, "gamma": 0.5}
    second = quick(tmp_path, algo, params=params, trained_agent=first.path, eval_freq=32)
    used = pickle.loads((second.path / "Pay-v0/vecnormalize.pkl").read_bytes())
    assert (used.norm_reward, used.clip_obs, used.gamma) == (False, 2, 0.5)
    assert (round(used.obs_rms.count), round(used.ret_rms.count)) == (2 * 65, 2 * 64)
    with pytest.raises(ExperimentError, match="set norm_obs=True in normalize"):
        quick(tmp_path, algo, params={"normalize": {"norm_obs": False}}, trained_agent=first.path)


@pytest.mark.parametrize("algo", ["soft_dqn", "dqn"])
def test_the_config_records_the_inherited_network_and_buffer_size(algo, tmp_path, caplog):
    params = {"buffer_size": 100, "n_envs": 2, "policy_kwargs": {"net_arch": [5], "activation_fn": nn.Tanh}}
    first = quick(tmp_path, algo, params=params, save_replay_buffer=True)
    params = {"buffer_size": 5000, "n_envs": 2, "policy_kwargs": {"net_arch": [3]}}
    second = quick(tmp_path, algo, params=params, trained_agent=first.path)
    assert Run.open(second.path) == second
    assert second.config["policy_kwargs"] == {"net_arch": [5], "activation_fn": "torch.nn.modules.activation.Tanh"}
    assert second.config["buffer_size"] == load_run(second.path)[0].buffer_size == 100
    assert "buffer_size is the saved 100, in place of the config's 5000" in caplog.text
    again = quick(tmp_path, algo, conf_file=second.path / "Pay-v0/config.yml")
    assert weights(again.path).shape == weights(first.path).shape


def test_an_inherited_buffer_samples_as_the_config_says(tmp_path):
    first = quick(tmp_path, "dqn", params={"n_steps": 2}, save_replay_buffer=True)
    second = quick(
        tmp_path, "dqn", params={"n_steps": 3, "gamma": 0.5}, trained_agent=first.path, save_replay_buffer=True
    )
    buffer = pickle.loads((second.path / "replay_buffer.pkl").read_bytes())
    assert (buffer.n_steps, buffer.gamma, buffer.size()) == (3, 0.5, 128)
    with pytest.raises(ExperimentError, match="is a NStepReplayBuffer, and this config needs a ReplayBuffer"):
        quick(tmp_path, "dqn", trained_agent=first.path)


def test_policy_kwargs_that_yaml_cannot_hold_are_left_out(tmp_path, caplog):
    KLPPO("MlpPolicy", "Pay-v0", policy_kwargs={"activation_fn": lambda: nn.ELU()}, seed=0).save(tmp_path / "mine")
    with pytest.raises(ExperimentError, match=r"activation_fn'\] is the function.*--no-safe"):
        quick(tmp_path, trained_agent=tmp_path / "mine")
    assert "policy_kwargs" not in Run.open(quick(tmp_path, trained_agent=tmp_path / "mine", safe=False).path).config
    assert "config.yml can't hold it" in caplog.text


@pytest.mark.parametrize("algo", ["soft_pg", "a2c"])
@pytest.mark.parametrize("had", [False, True])
def test_another_optimizer_is_refused(algo, had, tmp_path):
    first = quick(tmp_path, algo, params={"use_rms_prop": had})
    with pytest.raises(ExperimentError, match=f"add -params use_rms_prop:{had}"):
        quick(tmp_path, algo, params={"use_rms_prop": not had}, trained_agent=first.path)
    assert quick(tmp_path, algo, params={"use_rms_prop": had}, trained_agent=first.path).finished


@pytest.mark.parametrize(("old", "new"), [(0, 0.1), (0.1, 0)])
def test_box_weights_are_refused_across_temperature_zero(old, new, tmp_path):
    first = quick(tmp_path, env="Pendulum-v1", params={"temperature": old})
    with pytest.raises(ExperimentError, match="-params prior:"):
        quick(tmp_path, env="Pendulum-v1", params={"temperature": new}, trained_agent=first.path)
    assert quick(tmp_path, env="Pendulum-v1", params={"temperature": 2 * old}, trained_agent=first.path).finished
    discrete = quick(tmp_path, params={"temperature": old})
    assert quick(tmp_path, params={"temperature": new}, trained_agent=discrete.path).finished


def test_a_zip_of_plain_sb3_starts_a_run_of_its_algorithm(tmp_path, notes):
    model = PPO("MlpPolicy", "Pay-v0", seed=1)
    model.save(tmp_path / "plain")
    quick(tmp_path, "ppo", params={"callback": SPY}, trained_agent=tmp_path / "plain")
    assert np.array_equal(notes[0]["weights"], model.policy.parameters_to_vector())
