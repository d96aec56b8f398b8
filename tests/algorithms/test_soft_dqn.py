import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor

from sb3_softrl import SoftDQN
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import soft_value_iteration
from tests.support import Noise, random_mdp, slow_on_autograd, small

MDP, STATES = random_mdp(0), np.arange(4)


def fitted(env=None, steps=24_000, **arguments):
    """Trained on uniformly random actions, which are far from its own policy."""
    settings = {"learning_rate": "lin_0.05", "gamma": 0.9, "temperature": 0.5, "exploration_final_eps": 1.0}
    settings |= {"train_freq": 10, "gradient_steps": 1, "batch_size": 512, "target_update_interval": 400}
    settings |= {"buffer_size": 30_000, "policy_kwargs": {"net_arch": []}, "seed": 0, "device": "cpu"}
    envs = make_vec_env(env or (lambda: TabularEnv(MDP)), 4)
    return SoftDQN("MlpPolicy", envs, **{**settings, **arguments}).learn(steps)


@pytest.mark.parametrize("n_steps", [1, 3])
@slow_on_autograd
def test_q_converges_to_the_exact_soft_optimum(n_steps, engine):
    plan = soft_value_iteration(MDP, gamma=0.9, temperature=0.5)
    model = fitted(n_steps=n_steps, engine=engine)
    np.testing.assert_allclose(model.q_values(STATES), plan.q[:4], atol=0.1)
    np.testing.assert_allclose(model.soft_value(STATES), plan.v[:4], atol=0.1)
    np.testing.assert_allclose(model.action_probabilities(STATES), plan.policy[:4], atol=0.03)


@pytest.mark.parametrize(
    "arguments",
    [{"n_steps": 3}, {"n_steps": 2, "optimize_memory_usage": True, "buffer_size": 16_000}, {"temperature": 0.0}],
    ids=str,
)
def test_a_time_limit_is_not_a_termination(arguments):
    plan = soft_value_iteration(MDP, gamma=0.9, temperature=arguments.get("temperature", 0.5))
    # A compact buffer cannot use the steps that a time limit cuts, so that limit is longer.
    limit = 50 if "optimize_memory_usage" in arguments else 2
    model = fitted(lambda: gym.wrappers.TimeLimit(TabularEnv(MDP), limit), **arguments)
    np.testing.assert_allclose(model.q_values(STATES), plan.q[:4], atol=0.1)


@pytest.mark.parametrize("prior", [pytest.param(None, marks=pytest.mark.slow), [0.2, 0.3, 0.5]], ids=str)
@pytest.mark.parametrize("n_steps", [1, 2])
def test_munchausen_learns_the_soft_optimum_at_the_same_temperature(prior, n_steps):
    scaled = random_mdp(0, scale=0.1)
    plan = soft_value_iteration(scaled, gamma=0.9, temperature=0.05, prior=prior)
    assert plan.advantage[:4].min() / (1 - 0.6) > -1  # so the clip is inactive
    arguments = {"temperature": 0.05, "learning_rate": "lin_0.2", "prior": prior, "n_steps": n_steps}
    model = fitted(lambda: TabularEnv(scaled), munchausen=0.6, **arguments)
    np.testing.assert_allclose(model.action_probabilities(STATES), plan.policy[:4], atol=0.03)
    values = model.soft_value(STATES)[:, None]
    np.testing.assert_allclose(
        model.get_agent().outputs("q", STATES) - values, plan.advantage[:4] / (1 - 0.6), atol=0.03
    )
    np.testing.assert_allclose(model.q_values(STATES) - values, plan.advantage[:4], atol=0.012)


def with_q(values, **arguments):
    model = small("SoftDQN", Noise(action_space=gym.spaces.Discrete(len(values))), learning_rate=0.0, **arguments)
    head = model.q_net.q_net[-1]
    head.weight.data[:], head.bias.data[:] = 0, th.tensor(values)
    return model


def test_the_worked_example(engine):
    assert with_q([1.0, 2.0], temperature=0.5, engine=engine).soft_value(np.zeros(3)) == pytest.approx(2.0635, abs=1e-4)
    uniform = with_q([1.0, 2.0], temperature=0.5, prior="uniform", engine=engine)
    assert uniform.soft_value(np.zeros(3)) == pytest.approx(2.0635 - 0.5 * np.log(2), abs=1e-4)
    assert with_q([1.0, 2.0], temperature=0, prior=[1, 0], engine=engine).soft_value(np.zeros(3)) == 1


@pytest.mark.parametrize("epsilon", [0.0, 0.5])
def test_it_explores_by_sampling_its_policy(epsilon):
    prior = np.array([0.7, 0.2, 0.1])
    arguments = {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon, "gradient_steps": 0}
    model = with_q([0.0, 0.5, 0.6], temperature=0.5, prior=prior, **arguments).learn(4000)
    policy = prior * np.exp([0, 1, 1.2]) / (prior @ np.exp([0, 1, 1.2]))
    for actions in (model.env.get_attr("actions")[0], model.predict(np.zeros((4000, 3)))[0]):
        np.testing.assert_allclose(np.bincount(actions) / 4000, (1 - epsilon) * policy + epsilon / 3, atol=0.025)
    assert model.predict(np.zeros(3), deterministic=True)[0] == 0  # the mode of π, not of Q


@pytest.mark.slow
def test_hindsight_replay_solves_bit_flipping():
    def env():
        return Monitor(BitFlippingEnv(n_bits=4, continuous=False, max_steps=4))

    arguments = {"learning_starts": 100, "train_freq": 8, "gradient_steps": 1, "target_update_interval": 80}
    arguments |= {"temperature": 0.1, "learning_rate": 0.01, "buffer_size": 4000, "seed": 0, "device": "cpu"}
    model = SoftDQN("MultiInputPolicy", env(), replay_buffer_class=HerReplayBuffer, **arguments).learn(2500)
    assert np.mean(model.ep_success_buffer) > 0.8
