"""Priors that depend on the state. At a huge temperature, SoftDQN's policy is its prior."""

import io

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from scipy.special import softmax
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl import load
from tests.data.test_masks import Doors
from tests.support import BOX, DISCRETE, Noise, observations, small, weights

TABLE = np.array([[0.5, 0.5, 0], [0.1, 0.2, 0.7], [0, 0, 1], [0.3, 0.3, 0.4]])
STATES = spaces.Discrete(4, start=-1)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_table_a_function_and_a_model_with_the_same_probabilities_train_alike(name):
    reference = small("SoftPG", Noise(STATES), policy_kwargs={"net_arch": []})
    reference.policy.action_net.weight.data[:] = th.tensor(np.where(TABLE > 0, np.log(TABLE + 1e-30), -1e30).T)
    table, function, model = (
        weights(small(name, Noise(STATES), temperature=0.5, prior=prior).learn(32))
        for prior in (TABLE.tolist(), lambda states: TABLE[states + 1], reference)
    )
    np.testing.assert_array_equal(function, table)
    np.testing.assert_allclose(table, model, atol=1e-4)
    assert not np.allclose(table, weights(small(name, Noise(STATES), temperature=0.5).learn(32)), atol=1e-3)


def test_a_table_loads_safely_and_is_renormalised_under_a_mask():
    small("SoftDQN", Noise(STATES), temperature=1e6, prior=TABLE).save(file := io.BytesIO())
    np.testing.assert_allclose(load(file, safe=True).action_probabilities(0, [1, 0, 1]), [1 / 8, 0, 7 / 8], atol=1e-5)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_function_sees_raw_observations_under_a_normaliser_and_is_saved(name):
    def rule(batch):
        assert batch.ndim == 2 and batch.min() > 499.9 and batch.max() < 900.1
        return th.tensor(softmax(batch / 100, axis=1))

    env = VecNormalize(make_vec_env(lambda: Noise(spaces.Box(500, 900, (3,))), 2), norm_reward=False)
    temperature = 1e6 if name == "SoftDQN" else 1.0
    model = small(name, env, temperature=temperature, prior=rule, learning_rate=0.0, autoscale=False).learn(64)
    if name == "SoftDQN":
        model.save(file := io.BytesIO())
        raw = observations(model)
        loaded = load(file, env, safe=False)
        np.testing.assert_allclose(loaded.action_probabilities(env.normalize_obs(raw)), rule(raw), atol=1e-4)
    assert model._n_updates > 0


@pytest.mark.parametrize(
    ("env", "prior", "message"),
    [
        (Noise(), TABLE, "needs Discrete observations.*pass a function"),
        (Noise(STATES), TABLE[:3], r"shape \(4, 3\), got \(3, 3\)"),
        (Noise(STATES), TABLE * [[1], [1], [2], [1]], r"sum to 1.*\[0.0, 0.0, 2.0\] in row 2"),
        (Noise(), lambda batch: [0.2, 0.3, 0.5], r"batch of 1 observations.*\(1, 3\), got \(3,\)"),
        (Noise(), lambda batch: batch * np.nan, "non-negative and sum to 1.*nan"),
        (Noise(action_space=BOX), np.abs, "With Box actions.*got a function"),
    ],
)
def test_a_bad_table_or_function_is_named(env, prior, message):
    with pytest.raises(ValueError, match=message):
        small("KLPPO", env, temperature=1.0, prior=prior).learn(16)


@pytest.mark.parametrize("cls", [sb3.A2C, sb3_contrib.TRPO, sb3_contrib.MaskablePPO, sb3.DQN])
def test_sb3s_models_are_priors(cls):
    peer = cls("MlpPolicy", Doors(), seed=0, device="cpu", **({"buffer_size": 9} if cls is sb3.DQN else {}))
    for parameter in peer.policy.parameters():
        parameter.data.normal_(0, 0.3)
    masks = np.array([[1, 1, 1, 1], [1, 0, 1, 0], [0, 1, 1, 1]], bool)
    states = th.tensor(masks, dtype=th.float32)
    with th.no_grad():
        if cls is sb3.DQN:
            greedy = np.eye(4)[np.where(masks, peer.q_net(states), -np.inf).argmax(axis=1)]
            expected = 0.95 * greedy + 0.05 * masks / masks.sum(axis=1, keepdims=True)
        else:
            expected = peer.policy.get_distribution(states).distribution.probs.numpy() * masks
    small("SoftDQN", Doors(), temperature=1e6, prior=peer, autoscale=False).learn(16).save(file := io.BytesIO())
    found = load(file).action_probabilities(states.numpy(), masks)
    np.testing.assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_maskable_ppo_is_a_prior_for_several_choices(space):
    peer = sb3_contrib.MaskablePPO("MlpPolicy", Doors(space), seed=0, device="cpu")
    peer.policy.action_net.bias.data.normal_()
    model = small("KLPPO", Doors(space), temperature=1.0, prior=peer, learning_rate=0.0).learn(16)
    rollout, buffer = model.last_rollout, model.rollout_buffer
    states, actions = th.tensor(rollout.observations[:, 0]), th.tensor(rollout.actions[:, 0])
    expected = peer.policy.evaluate_actions(states, actions, rollout.masks[:, 0])[1].detach()
    np.testing.assert_allclose((buffer.rewards - rollout.rewards + buffer.log_probs)[:, 0], expected, atol=1e-5)
