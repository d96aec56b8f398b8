import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from tests.support import BOX, IMAGE, Each, Noise, rollout_states, small

SIX = spaces.Box(-1, 1, (6,))


class Trunk(BaseFeaturesExtractor):
    """Shared by actor and critic, with statistics of its own and a name that suggests the critic."""

    def __init__(self, space):
        super().__init__(space, 6)
        self.value_layers = th.nn.Sequential(th.nn.Linear(3, 6), th.nn.BatchNorm1d(6), th.nn.Dropout(0.3))

    def forward(self, observations):
        return self.value_layers(observations)


CASES = {
    "six-dimensional Box": (BOX, SIX, {"engine": "autograd"}),
    "six-dimensional Box, NumPy": (BOX, SIX, {"engine": "numpy"}),
    "squashed, NumPy": (BOX, SIX, {"engine": "numpy", "temperature": 0.1, "sub_sampling_factor": 4}),
    "Discrete, NumPy": (BOX, spaces.Discrete(3), {"engine": "numpy", "cg_damping": 0.0}),
    "MultiDiscrete": (BOX, spaces.MultiDiscrete([2, 3, 4]), {}),
    "gSDE": (BOX, SIX, {"use_sde": True}),
    "shared CNN": (
        IMAGE,
        SIX,
        {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}},
    ),
    "shared batch norm": (BOX, SIX, {"policy_kwargs": {"features_extractor_class": Trunk}}),
    "Dict with sub-sampling": (
        spaces.Dict({"a": BOX, "b": spaces.Discrete(4)}),
        SIX,
        {"policy": "MultiInputPolicy", "sub_sampling_factor": 8},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_true_kl_is_within_the_bound_after_every_update(case):
    observation_space, action_space, arguments = CASES[case]
    model = small("TRPO", Noise(observation_space, action_space), n_steps=32, target_kl=0.02, **arguments)
    seen, kls = {}, []

    def distribution():
        """From SB3's own policy, summed over the dimensions of an action below."""
        model.policy.set_training_mode(False)
        with th.no_grad():
            inner = model.policy.get_distribution(model.policy.obs_to_tensor(seen["states"])[0]).distribution
        return inner if isinstance(inner, list) else [inner]

    def end(_):
        seen["states"] = rollout_states(model)
        seen["old"] = distribution()

    for _ in range(4):
        model.learn(32, Each(end=end), reset_num_timesteps=False)
        kls.append(
            sum(map(lambda *pair: th.distributions.kl_divergence(*pair).sum().item(), seen["old"], distribution())) / 32
        )
    assert 0.004 < max(kls) <= 0.02 * (1 + 1e-4)


def actor(model):
    policy = model.policy
    parts = [policy.log_std, *policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()]
    return th.nn.utils.parameters_to_vector(parts).detach().clone()


def test_zero_advantages_leave_the_actor_unchanged_and_the_critic_learns(engine):
    model = small("TRPO", Noise(action_space=SIX), engine=engine)
    before, critic = actor(model), model.policy.value_net.bias.item()
    model.learn(32, Each(end=lambda _: model.rollout_buffer.advantages.fill(0)))
    assert th.equal(actor(model), before) and model.policy.value_net.bias.item() != critic


def test_a_refused_step_restores_the_actor_exactly(engine):
    model = small("TRPO", Noise(action_space=SIX), engine=engine, target_kl=1e4, line_search_max_iter=2)
    before = actor(model)
    model.learn(16)
    assert model.logger.name_to_value["train/is_line_search_success"] == 0
    assert th.equal(actor(model), before)


def test_the_step_is_the_natural_gradient_scaled_to_the_bound(engine):
    """For a Gaussian bandit F is diagonal: 1/σ² for the mean and 2 for log σ."""
    env = Noise(spaces.Box(0, 0, (1,)), spaces.Box(-9, 9, (2,)))
    policy_kwargs = {"net_arch": [], "log_std_init": -1.0}
    settings = {"cg_damping": 0, "target_kl": 1e-4, "autoscale": False}
    model = small("TRPO", env, engine=engine, policy_kwargs=policy_kwargs, **settings).learn(16)
    z, advantages = model.rollout_buffer.actions[:, 0] * np.e, model.rollout_buffer.advantages
    gradient = ((advantages - advantages.mean()) * np.hstack([z * np.e, z**2 - 1])).mean(axis=0)
    direction = gradient / [np.e**2, np.e**2, 2, 2]
    expected = direction * np.sqrt(2e-4 / (direction @ gradient)) * model.logger.name_to_value["train/step_fraction"]
    taken = th.cat([model.policy.action_net.bias, model.policy.log_std + 1]).detach()
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(taken, expected, atol=1e-6)
