import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.optimize import brentq
from scipy.special import softmax
from scipy.stats import entropy

from sb3_softrl import SoftDQN, SoftPG
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import occupancy
from tests.support import Bandit, random_mdp, small


def scaled(env, scale):
    return gym.wrappers.TransformReward(env, lambda reward: scale * reward)


@pytest.mark.parametrize("cls", [SoftPG, SoftDQN])
def test_the_entropy_settles_at_the_target(cls):
    env, batch = Bandit(spaces.Discrete(3), lambda action: [0, 30, 100][action]), np.zeros(1)
    rate = (
        {"learning_rate": "lin_0.05", "n_steps": 32} if cls is SoftPG else {"learning_rate": 1.0, "learning_starts": 50}
    )
    model = cls("MlpPolicy", env, target_entropy=0.6, policy_kwargs={"net_arch": []}, seed=0, device="cpu", **rate)
    assert entropy(model.learn(12_000).action_probabilities(batch)) == pytest.approx(0.6, rel=0.1)
    exact = brentq(lambda temperature: entropy(softmax(np.array([0, 30, 100]) / temperature)) - 0.6, 1, 1000)
    assert model.current_temperature == pytest.approx(exact, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [SoftPG, SoftDQN])
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_with_default_settings_the_entropy_settles_at_any_reward_scale(cls, scale):
    mdp = random_mdp(3)
    model = cls("MlpPolicy", scaled(TabularEnv(mdp), scale), target_entropy=0.6, seed=0, device="cpu")
    policy = model.learn().action_probabilities(np.arange(5))
    visits = occupancy(mdp, policy, gamma=1.0).sum(axis=1)[:4]
    assert np.average(entropy(policy[:4], axis=1), weights=visits) == pytest.approx(0.6, rel=0.1)
    assert 0.02 < model.current_temperature / scale < 2


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.01, 100])
def test_a_box_policy_settles_at_a_negative_entropy(scale):
    env = scaled(Bandit(spaces.Box(-1, 1, (2,)), lambda action: -np.square(action - 0.3).sum()), scale)
    model = SoftPG("MlpPolicy", env, "lin_1e-2", n_steps=16, target_entropy=-1.0, seed=0, device="cpu").learn(30_000)
    actions = model.predict(np.zeros((20_000, 1)))[0]
    log_densities = model.action_distribution(np.zeros(1)).log_prob(model.policy.log_std.new_tensor(actions))
    assert -log_densities.mean().item() == pytest.approx(-1.0, rel=0.1)


@pytest.mark.parametrize("name", ["SoftPG", "SoftDQN"])
def test_out_of_reach_the_temperature_stops_at_its_bound_and_warns(name):
    env = Bandit(spaces.Discrete(3), lambda _: 0.0)
    model = small(name, env, temperature=1e-5, target_entropy=0.1, learning_rate=0.0)
    for parameter in model.policy.parameters():
        parameter.data[:] = 0  # The actions stay equally good, at any temperature.
    with pytest.warns(UserWarning, match="reached its bound"):
        assert model.learn(1600).current_temperature == 1e-6
    assert model.temperature == 1e-5
