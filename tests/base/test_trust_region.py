"""What KLPPO and TRPO choose by default."""

import io

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

import sb3_softrl
from benchmarks.defaults import Corridor
from sb3_softrl.estimators.exploration import barrier_advantages, novelty_advantages
from tests.support import Noise, small, weights

both = pytest.mark.parametrize("name", ["KLPPO", "TRPO"])


@pytest.mark.parametrize(("length", "n_envs", "expected"), [(8, 1, 512), (256, 2, 1024), (10**5, 1, 4096)])
def test_a_rollout_settles_at_four_episodes_within_its_limits(length, n_envs, expected):
    env = make_vec_env(lambda: Noise(length=length), n_envs)
    model = small("KLPPO", env, n_steps=None, n_epochs=1, batch_size=512).learn(expected * 3 + 1)
    assert model.current_n_steps * n_envs == pytest.approx(expected, rel=0.2)


@both
def test_a_run_resumes_with_the_length_that_its_rollouts_had_reached(name):
    def start():
        return small(name, Noise(length=10**5), n_steps=None, batch_size=512).learn(1)

    whole, first = start().learn(1, reset_num_timesteps=False), start()
    first.save(file := io.BytesIO())
    second = sb3_softrl.load(file, first.env, force_reset=False).learn(1, reset_num_timesteps=False)
    assert second.num_timesteps == 512 + 1024
    np.testing.assert_array_equal(weights(second), weights(whole))


@pytest.mark.parametrize(
    ("n_steps", "target_kl", "bound"), [(512, "auto", 0.015), (4096, "auto", 0.064), (4096, 0.01, 0.01)]
)
def test_a_longer_rollout_is_trusted_further_unless_the_bound_is_given(n_steps, target_kl, bound):
    model = small("TRPO", n_steps=n_steps, target_kl=target_kl, batch_size=512).learn(1)
    assert 0.5 * bound < model.logger.name_to_value["train/kl"] < bound


def test_the_barriers_policy_gradient_is_that_of_the_kl_from_uniform():
    logits = th.tensor([0.3, -2.0, 1.0], dtype=th.float64, requires_grad=True)
    log_probs = logits.log_softmax(0)
    advantages = th.tensor(barrier_advantages(log_probs.detach().numpy(), np.array(3)))
    (found,) = th.autograd.grad((log_probs.exp() * advantages).sum(), logits, retain_graph=True)
    np.testing.assert_allclose(found, th.autograd.grad(log_probs.mean(), logits)[0])


@both
def test_by_default_the_advantages_gain_the_barrier(name):
    plain, barred = (
        small(name, learning_rate=0.0, **{"kl_target" if name == "KLPPO" else "target_kl": kl}) for kl in (0.01, "auto")
    )
    for model in (plain, barred):
        with th.no_grad():
            model.policy.action_net.bias.copy_(th.tensor([1.0, 0, -1]))
        model.learn(16)
    buffer = plain.rollout_buffer
    expected = buffer.advantages + 0.05 * buffer.advantages.std() * (np.exp(-buffer.log_probs) / 3 - 1)
    np.testing.assert_allclose(barred.rollout_buffer.advantages, expected, atol=1e-4)


def test_novelty_sums_the_moves_away_from_the_mean_within_an_episode():
    places, ends = np.array([0.0, 1, 3, -4]), np.array([False, False, True, True])
    features = np.stack([1e3 * places + 7, np.ones(4)], axis=1)[:, None]
    expected = np.array([1 + 0.5 * 2, 2, 0, 0]) / places.std()
    np.testing.assert_allclose(novelty_advantages(features, ends[:, None], 0.5)[:, 0], expected)


@both
def test_without_any_reward_the_policy_moves_towards_new_states(name):
    model = getattr(sb3_softrl, name)("MlpPolicy", Corridor(), seed=0).learn(6000)
    # Random moves reach about 5 on average.
    assert model.last_rollout.observations.mean() > 8


@pytest.mark.slow
@both
def test_a_reward_that_is_25_moves_away_is_found(name):
    model = getattr(sb3_softrl, name)("MlpPolicy", Corridor(), seed=0).learn()
    assert model.predict(np.arange(25.0)[:, None], deterministic=True)[0].all()
