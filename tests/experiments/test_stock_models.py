"""SB3's and sb3-contrib's models, as `-i` and as `prior`, and MaskablePPO's own runs."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN, TRPO, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_softrl.experiments import ExperimentError, Run, evaluate, load_run
from tests.experiments.toys import SMALL, SPY, quick, weights

NETWORK = {"net_arch": [5], "activation_fn": th.nn.ELU}
OBSERVATION = np.array([0.5, -2, 0.1, 3], np.float32)


@pytest.fixture
def saved(tmp_path):
    def saved(cls, env="CartPole-v1", policy="MlpPolicy", **arguments):
        model = cls(policy, env, seed=1, policy_kwargs=dict(NETWORK), **arguments)
        with th.no_grad():
            for parameter in model.policy.parameters():
                parameter.normal_()
        model.save(tmp_path / "stock.zip")
        return model, tmp_path / "stock.zip"

    return saved


@pytest.mark.parametrize(
    ("cls", "algo"), [(PPO, "kl_ppo"), (A2C, "kl_ppo"), (TRPO, "soft_pg"), (MaskablePPO, "kl_trpo"), (DQN, "soft_dqn")]
)
def test_a_stock_zip_gives_our_class_its_network(cls, algo, saved, tmp_path, notes):
    model, path = saved(cls)
    params = {"callback": SPY, **({"n_steps": 32, "batch_size": 32} if algo == "kl_trpo" else {})}
    run = quick(tmp_path, algo, "CartPole-v1", params, trained_agent=path)
    assert np.array_equal(notes[0]["weights"], model.policy.parameters_to_vector())
    assert not np.array_equal(weights(run.path), notes[0]["weights"])
    recorded = Run.open(run.path).config
    assert recorded["policy"] == "MlpPolicy"
    assert recorded["policy_kwargs"] == {"net_arch": [5], "activation_fn": "torch.nn.modules.activation.ELU"}


def test_a_stock_run_gives_its_normaliser_and_the_optimizer_is_the_configs(tmp_path, notes):
    first = quick(tmp_path, "a2c", params={"normalize": True}, n_timesteps=10)
    params = {"normalize": True, "callback": SPY, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    second = quick(tmp_path, params=params, trained_agent=first.path)
    assert notes[0]["seen"] == 11 + 1, "each run's first reset counts"
    assert type(load_run(second.path)[0].policy.optimizer) is th.optim.SGD


@pytest.mark.parametrize("cls", [PPO, A2C, TRPO, MaskablePPO, DQN])
def test_a_stock_zip_is_a_prior(cls, saved, tmp_path):
    model, path = saved(cls)
    if cls is DQN:
        expected = np.full(2, 0.05 / 2) + 0.95 * np.eye(2)[model.predict(OBSERVATION, deterministic=True)[0]]
    else:
        expected = model.policy.get_distribution(th.tensor(OBSERVATION[None])).distribution.probs.detach().numpy()[0]
    ours = load_run(quick(tmp_path, "soft_dqn", "CartPole-v1", {"prior": path, "temperature": 1e4}).path)[0]
    assert type(ours.prior) is cls
    assert ours.action_probabilities(OBSERVATION) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("cls", "arguments", "algo", "message"),
    [
        (DQN, {}, "kl_ppo", "holds a DQN, and kl_ppo is KLPPO"),
        (QRDQN, {}, "soft_dqn", "holds a QRDQN, and soft_dqn is SoftDQN"),
        (RecurrentPPO, {"policy": "MlpLstmPolicy"}, "kl_ppo", "holds a RecurrentPPO"),
        (PPO, {"env": "Pendulum-v1", "use_sde": True}, "kl_ppo", "add -params use_sde:True"),
        (SAC, {"env": "Pendulum-v1", "buffer_size": 1}, "soft_ql", "not saved by soft_ql"),
    ],
)
def test_a_network_that_does_not_fit_is_refused(cls, arguments, algo, message, saved, tmp_path):
    with pytest.raises(ExperimentError, match=message):
        quick(tmp_path, algo, arguments.get("env", "CartPole-v1"), trained_agent=saved(cls, **arguments)[1])


def test_another_stock_class_is_no_prior(saved, tmp_path):
    with pytest.raises(ExperimentError, match="holds none of SB3's PPO"):
        quick(tmp_path, env="Pendulum-v1", params={"prior": saved(SAC, "Pendulum-v1", buffer_size=1)[1]})


def test_a_zip_whose_normaliser_is_lost_is_refused(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pay-v0")]))
    A2C("MlpPolicy", env, seed=0).learn(5).save(tmp_path / "stock")
    with pytest.raises(ExperimentError, match="whose statistics are not in the zip"):
        quick(tmp_path, params={"prior": tmp_path / "stock", "temperature": 1})


@pytest.mark.parametrize("env", ["OwnMasks-v0", "StrictTaxi-v0"])
def test_maskable_ppo_gets_its_masks_everywhere(env, tmp_path):
    """Both envs raise on a forbidden action. Taxi has its masks in `info`."""
    run = quick(tmp_path, "maskable_ppo", env, SMALL, eval_freq=32, eval_episodes=2)
    assert np.load(run.path / "evaluations.npz")["timesteps"].tolist() == [32, 64]
    assert len(evaluate(run.path, episodes=3, deterministic=False).returns) == 3


def test_maskable_ppo_is_refused_on_an_env_without_masks(tmp_path):
    with pytest.raises(ExperimentError, match="this env gives none"):
        quick(tmp_path, "maskable_ppo")
