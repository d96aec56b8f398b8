import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_softrl import KLPPO, load
from sb3_softrl.agent.distributions import Categorical
from tests.support import BOX, Each, Noise, small, weights

SPACES = [spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("extra", [{}, {"ent_coef": 0.1, "clip_range_vf": 0.01, "normalize_advantage": False}])
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
def test_set_up_as_ppo_it_makes_ppos_update(space, extra, engine, monkeypatch):
    shared = {"n_steps": 32, "batch_size": 12, "n_epochs": 4, "learning_rate": 0.01, "clip_range": 0.2, **extra}
    shared |= {"seed": 0, "device": "cpu"}
    peer = PPO("MlpPolicy", Noise(action_space=space), **shared)
    ours = KLPPO("MlpPolicy", peer.env, kl_coef=0, kl_target=None, engine=engine, autoscale=False, **shared)
    ours.set_parameters(peer.get_parameters())
    ours.learn(0)
    orders = copy.deepcopy(ours._random.train)
    monkeypatch.setattr(np.random, "permutation", orders.permutation)
    before = weights(peer)
    peer.learn(32, Each(end=lambda _: setattr(ours, "rollout_buffer", copy.deepcopy(peer.rollout_buffer))))
    ours.train()
    assert peer.logger.name_to_value["train/clip_fraction"] > 0.05
    np.testing.assert_allclose(weights(ours) - before, weights(peer) - before, atol=5e-5)


@pytest.mark.parametrize("truncates", [False, True])
def test_the_rollout_holds_what_sb3_would_compute(truncates, engine):
    model, raw = small("KLPPO", Noise(length=5, truncates=truncates), gamma=0.9, kl_target=0.01, engine=engine), []
    model.learn(1008)  # Until the units have settled, measuring them changes what the networks compute.

    def step(callback):
        final = callback.locals["infos"][0].get("terminal_observation")
        later = model.policy.predict_values(th.tensor(final[None])).item() if truncates and final is not None else 0
        raw.append(callback.locals["rewards"][0] + 0.9 * later)

    def end(callback):
        buffer = model.rollout_buffer
        states, actions = th.tensor(buffer.observations[:, 0]), th.tensor(buffer.actions[:, 0, 0])
        expected = copy.deepcopy(buffer)
        with th.no_grad():
            values, log_probs, _ = model.policy.evaluate_actions(states, actions)
            last = model.policy.predict_values(th.tensor(callback.locals["new_obs"]))
        expected.rewards[:, 0], expected.values[:] = raw, values.numpy()
        expected.compute_returns_and_advantage(last, callback.locals["dones"])
        np.testing.assert_allclose(buffer.log_probs[:, 0], log_probs, atol=1e-5)
        np.testing.assert_allclose(buffer.advantages, expected.advantages, atol=1e-5)
        np.testing.assert_allclose(buffer.returns, expected.returns, atol=1e-5)

    model.learn(16, Each(step, end=end))
    assert len(raw) == 16


def test_the_kl_of_the_worked_example():
    assert Categorical(2).kl(np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]]))[0] == pytest.approx(0.5108, abs=1e-4)


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_beta_follows_the_exact_kl(space, engine, monkeypatch):
    monkeypatch.setattr("sb3_softrl.algorithms.kl_ppo._OVERSHOOT", np.inf)  # β goes by the KL before any shortening.
    model = small("KLPPO", Noise(action_space=space), kl_target=0.002, engine=engine.replace("numpy", "auto"))
    seen, factors = {}, set()

    def end(_):
        seen["states"] = model.rollout_buffer.observations[:, 0].copy()
        seen["old"] = model.action_distribution(seen["states"])

    for update in range(16):
        beta, model.kl_target = model.current_kl_coef, 0.002 * 4.0 ** (update % 3 - 1)
        model.learn(16, Each(end=end), reset_num_timesteps=False)
        kl = th.distributions.kl_divergence(seen["old"], model.action_distribution(seen["states"])).mean().item()
        factor = 2 if kl > 1.5 * model.kl_target else 0.5 if kl < model.kl_target / 1.5 else 1
        factors.add(factor)
        assert model.logger.name_to_value["train/kl"] == pytest.approx(kl, rel=0.01, abs=1e-6)
        assert model.current_kl_coef == factor * beta
    assert {0.5, 2} <= factors and model.kl_coef == 1


@pytest.mark.parametrize(("target", "bound"), [(1e-30, 1e4), (1e3, 1e-4)])
def test_beta_stays_within_bounds_and_is_saved(target, bound, engine, tmp_path):
    model = small("KLPPO", kl_target=target, engine=engine).learn(16 * 20)
    model.save(tmp_path / "agent")
    assert model.current_kl_coef == load(tmp_path / "agent").current_kl_coef == bound


def test_a_larger_fixed_beta_gives_a_smaller_step(engine):
    def kl(beta):
        model = small("KLPPO", Noise(action_space=BOX), n_epochs=30, kl_coef=beta, kl_target=None, engine=engine)
        assert model.learn(16).current_kl_coef == beta
        return model.logger.name_to_value["train/kl"]

    assert kl(30.0) < kl(1.0) / 5 and kl(1.0) < kl(0.0)


def test_a_fixed_beta_may_be_a_schedule():
    model, seen = small("KLPPO", kl_coef="lin_2", kl_target=None), []
    model.learn(64, Each(start=lambda _: seen.append(model.current_kl_coef)))
    assert seen == [2, 1.5, 1, 0.5]


def test_target_kl_stops_the_epochs_early(engine):
    assert small("KLPPO", n_epochs=10, target_kl=1e-9, engine=engine).learn(16)._n_updates == 1
    assert small("KLPPO", n_epochs=10, target_kl=10.0, engine=engine).learn(16)._n_updates == 10


def test_the_critic_trains_alone_under_a_frozen_actor():
    model = small("KLPPO", autoscale=False)
    for module in (model.policy.mlp_extractor.policy_net, model.policy.action_net):
        module.requires_grad_(False)
    actor, critic = (layer.weight.detach().clone() for layer in (model.policy.action_net, model.policy.value_net))
    model.learn(32)
    assert th.equal(model.policy.action_net.weight, actor) and not th.equal(model.policy.value_net.weight, critic)
