import copy

import numpy as np
import pytest
from stable_baselines3 import A2C

from sb3_softrl import SoftPG
from tests.algorithms.test_kl_ppo import SPACES
from tests.support import BOX, Each, Noise, weights


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("use_rms_prop", [False, True])
def test_at_temperature_zero_it_makes_a2cs_update(space, use_rms_prop):
    shared = {"n_steps": 12, "learning_rate": 0.001, "ent_coef": 0.1, "use_rms_prop": use_rms_prop, "device": "cpu"}
    shared |= {"max_grad_norm": 0.5, "seed": 0}
    peer = A2C("MlpPolicy", Noise(action_space=space), **shared)
    ours = SoftPG("MlpPolicy", peer.env, temperature=0, autoscale=False, **shared).learn(0)
    ours.set_parameters(peer.get_parameters())
    before = weights(peer)

    def follow(_):
        ours.rollout_buffer = copy.deepcopy(peer.rollout_buffer)
        ours.train()

    peer.learn(36, Each(end=follow))
    assert np.abs(weights(peer) - before).max() > 1e-3
    np.testing.assert_allclose(weights(ours), weights(peer), atol=2e-5)


def test_the_default_temperature_gives_way_to_gsde():
    assert SoftPG("MlpPolicy", Noise(action_space=BOX), device="cpu").temperature == "auto"
    assert SoftPG("MlpPolicy", Noise(action_space=BOX), use_sde=True, device="cpu").current_temperature == 0


@pytest.mark.parametrize(
    ("arguments", "further"), [({"n_steps": 5}, 0), ({"n_steps": 50}, 2), ({"n_critic_updates": 1}, 1)]
)
def test_the_critic_takes_further_steps_after_a_long_rollout(arguments, further, engine):
    policy = SoftPG("MlpPolicy", Noise(), device="cpu", engine=engine, **arguments).learn(1).policy
    assert [policy.optimizer.state[head.bias]["step"] for head in (policy.action_net, policy.value_net)] == [
        1,
        1 + further,
    ]
