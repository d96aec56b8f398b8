"""What a subclass's `loss` is given, and what becomes of what it returns."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.special import logsumexp
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_softrl
from sb3_softrl import KLPPO
from sb3_softrl.base import SoftOffPolicyAlgorithm, SoftOnPolicyAlgorithm
from tests.base.test_kit import AWR, SamplesTheBuffer
from tests.data.test_masks import Corner, Doors
from tests.support import _SMALL, BOX, Each, Noise, log_rows, small, weights

SMALL = {"policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-2}}, "seed": 0, "device": "cpu"}


def on_policy(loss, env=None, **arguments):
    cls = type("Mine", (SoftOnPolicyAlgorithm,), {"loss": loss})
    return cls("MlpPolicy", env or Noise(), **{**SMALL, "n_steps": 16, "learning_rate": 0.05, **arguments})


def off_policy(loss, env=None, **arguments):
    cls = type("Mine", (SoftOffPolicyAlgorithm,), {"loss": loss})
    return cls("MlpPolicy", env or Noise(), **{**SMALL, **_SMALL["SoftDQN"], "learning_rate": 0.05, **arguments})


@pytest.mark.parametrize("kind", ["plain", "masked", "Box", "squashed", "MultiDiscrete"])
def test_now_describes_the_policy_that_predict_uses(kind, engine):
    env = Noise(action_space=BOX) if kind in ("Box", "squashed") else Noise() if kind == "plain" else Doors()
    env, seen = Doors(spaces.MultiDiscrete([2, 3])) if kind == "MultiDiscrete" else env, []

    def loss(model, now, batch):
        states = batch.observations.numpy()
        present, old = (
            one.action_distribution(states, states if isinstance(env, Doors) else None) for one in (model, first)
        )
        seen.append(present)
        actions = batch.actions.tanh() if kind == "squashed" else batch.actions
        np.testing.assert_allclose(now.log_probs.detach(), present.log_prob(actions), atol=2e-3)
        np.testing.assert_allclose(
            now.values.detach(), model.policy.predict_values(batch.observations)[:, 0].detach(), atol=1e-5
        )
        if kind != "squashed":
            np.testing.assert_allclose(now.entropy.detach(), present.entropy(), atol=1e-5)
        if len(seen) == 1:
            np.testing.assert_allclose(now.log_probs.detach(), batch.old_log_probs, atol=1e-5)
        np.testing.assert_allclose(now.kl.detach(), th.distributions.kl_divergence(old, present), atol=1e-5)
        return -(now.log_probs * batch.advantages)

    arguments = {"temperature": 0.1 * (kind != "Box"), "engine": engine.replace("numpy", "auto")}
    first, model = (on_policy(loss, env, n_epochs=3, batch_size=None, **arguments) for _ in range(2))
    model.set_parameters({**model.get_parameters(), "policy": dict(first.policy.state_dict())})  # They are not redrawn.
    model.learn(16)
    assert len(seen) == 3 and model.logger.name_to_value["train/kl"] > 1e-4


LOSSES = {
    "every output": lambda _, now, batch: now.kl - now.entropy - now.log_probs.exp() + now.values.square(),
    "the actor alone": lambda _, now, batch: -(batch.advantages * now.log_probs).mean(),
    "the critic alone": lambda _, now, batch: (now.values - batch.returns).abs().sum(),
    "a penalty on weights": lambda model, now, batch: (
        now.entropy.mean() + sum(p.square().sum() for p in model.policy.parameters())
    ),
    "a pass of its own": lambda model, now, batch: (
        now.log_probs + model.policy.predict_values(-batch.observations)[:, 0]
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("make_env", [Doors, lambda: Noise(action_space=BOX)], ids=["masked", "squashed"])
def test_the_numpy_engine_takes_autograds_steps_on_any_loss(loss, make_env):
    arguments = {"n_epochs": 2, "batch_size": 8, "temperature": 0.1}
    fast, reference = (
        on_policy(LOSSES[loss], make_env(), engine=engine, **arguments) for engine in ("numpy", "autograd")
    )
    before = weights(fast)
    np.testing.assert_allclose(weights(fast.learn(16)), weights(reference.learn(16)), atol=1e-5)
    assert fast.engine_name == "numpy" and np.abs(weights(fast) - before).max() > 0.01


@pytest.mark.parametrize("name", ["REINFORCE", "SoftPG", "KLPPO", "SoftDQN"])
def test_super_loss_is_the_classs_own(name, engine):
    class Same(getattr(sb3_softrl, name)):
        def loss(self, now, batch):
            self.calls = getattr(self, "calls", 0) + 1
            return super().loss(now, batch)

    extra = {"n_steps": 2, "munchausen": 0.5} if name == "SoftDQN" else {"normalize_advantage": True, "ent_coef": 0.1}
    arguments = {**SMALL, **_SMALL[name], "learning_rate": 0.01, "temperature": 0.2, "engine": engine, **extra}
    ours, same = (cls("MlpPolicy", Doors(), **arguments).learn(48) for cls in (Same.__base__, Same))
    np.testing.assert_allclose(weights(same), weights(ours), atol=1e-5)
    assert same.calls > 1


def test_a_q_loss_sees_soft_values_under_the_masks_and_the_prior(engine):
    prior, seen = np.array([0.1, 0.2, 0.3, 0.4]), []

    def value(q, masks):
        return 0.5 * logsumexp(q / 0.5, b=prior * masks / (masks @ prior)[:, None], axis=1)

    def loss(model, now, batch):
        here, there, taken = batch.observations.numpy(), batch.next_observations.numpy(), (np.arange(8), batch.actions)
        goes_on = batch.discounts.numpy() > 0
        np.testing.assert_allclose(now.q.detach(), model.q_values(here)[taken], atol=1e-5)
        np.testing.assert_allclose(now.values.detach(), value(model.q_values(here), here), atol=1e-5)
        np.testing.assert_allclose(
            now.next_values.detach()[goes_on], value(model.q_values(there), there)[goes_on], atol=1e-5
        )
        np.testing.assert_allclose(
            now.log_probs.detach().exp(), model.action_probabilities(here, here)[taken], atol=1e-5
        )
        later = value(model.q_net_target(batch.next_observations).detach().numpy(), there)
        np.testing.assert_allclose(batch.targets, batch.rewards.numpy() + 0.9 * goes_on * later, atol=1e-5)
        seen.extend(goes_on)
        return (now.q - batch.discounts * now.next_values).square() - now.log_probs

    off_policy(loss, Doors(), temperature=0.5, prior=prior, gamma=0.9, engine=engine).learn(32)
    assert set(seen) == {False, True}


def test_the_numpy_engine_pulls_back_through_both_states():
    def loss(_, now, batch):
        return (now.q - batch.discounts * now.next_values).square().mean() + now.q_values.mean() - now.log_probs.mean()

    fast, reference = (off_policy(loss, Doors(), engine=engine).learn(32) for engine in ("numpy", "autograd"))
    np.testing.assert_allclose(weights(fast), weights(reference), atol=1e-5)


def test_a_q_loss_never_sees_a_step_whose_final_mask_is_unknown(engine):
    model = off_policy(lambda *_: pytest.fail("it was called"), DummyVecEnv([Corner]), engine=engine)
    assert model.learn(32)._n_updates > 0


@pytest.mark.parametrize("build", [on_policy, off_policy])
@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda _, now, batch: (now.values - 1e9).sqrt().mean(), FloatingPointError, "The loss is nan at step"),
        (lambda _, now, batch: (0 * now.values).sqrt().mean(), FloatingPointError, "The gradient is nan at step"),
        (
            lambda _, now, batch: now.values[:, None] - now.values,
            ValueError,
            r"one for each of \d+ rows, got the shape",
        ),
        (lambda _, now, batch: now.values.mean().item(), ValueError, "loss must return a tensor"),
        (lambda _, now, batch: now.values.detach(), ValueError, "loss has no gradient"),
    ],
)
def test_a_bad_loss_is_named_and_changes_no_weight(build, loss, error, message, engine):
    model = build(loss, engine=engine)
    before = weights(model)
    with pytest.raises(error, match=message):
        model.learn(32)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("base", [SoftOnPolicyAlgorithm, SoftOffPolicyAlgorithm])
def test_a_class_without_a_loss_is_refused(base):
    with pytest.raises(TypeError, match=r"Mine must define loss\(self, now, batch\)"):
        type("Mine", (base,), {"los": None})("MlpPolicy", Noise())


def test_a_train_that_steps_the_optimizer_itself_is_guarded_and_keeps_the_numpy_engine():
    model = SamplesTheBuffer("MlpPolicy", Noise(), n_steps=16, **SMALL).learn(16)
    before = weights(model)
    with pytest.raises(FloatingPointError, match="The gradient is nan at step"):
        model.learn(16, Each(end=lambda _: model.rollout_buffer.advantages.fill(np.nan)))
    np.testing.assert_array_equal(weights(model), before)
    assert model.engine_name == "numpy"


def test_an_own_argument_may_be_a_schedule_and_the_loss_is_logged():
    seen = []

    def loss(model, now, batch):
        seen.append(model.scheduled_value("weight"))
        return seen[-1] + 0 * now.values

    model = on_policy(loss, n_epochs=1)
    model.weight, rows = "lin_-2", log_rows(model)
    model.learn(64)
    assert seen == [-1.5, -1, -0.5, 0] and [row["train/loss"] for row in rows[1:]] == seen[:3]
    assert {"train/kl", "train/entropy", "train/temperature", "train/learning_rate"} <= rows[-1].keys()


def test_own_arguments_may_have_the_names_of_another_classs():
    class Mine(KLPPO):
        def __init__(self, policy, env, *, tau=5.0, baseline=2, **kwargs):
            super().__init__(policy, env, **kwargs)
            self.tau, self.baseline = tau, baseline

    Mine("MlpPolicy", Noise(), tau=7.0).save(file := io.BytesIO())
    assert (Mine.load(file).tau, Mine.load(file).baseline) == (7.0, 2)


class Deep(ActorCriticPolicy):
    pass


class Bent(th.nn.Tanh):
    pass


def test_a_subclass_with_classes_of_its_own_loads_without_pickle(monkeypatch):
    class Mine(AWR):
        policy_aliases = AWR.policy_aliases | {"DeepPolicy": Deep}

    arguments = {"n_steps": 16, "temperature": 0.1, "policy_kwargs": {"activation_fn": Bent}}
    model = Mine("DeepPolicy", Noise(), prior=Mine("DeepPolicy", Noise()), **arguments).learn(16)
    model.save(file := io.BytesIO())
    monkeypatch.setattr("cloudpickle.loads", lambda *_: pytest.fail("something was unpickled"))
    loaded = Mine.load(file, safe=True)
    assert (type(loaded.policy), type(loaded.prior), loaded.policy.activation_fn) == (Deep, Mine, Bent)
    np.testing.assert_array_equal(weights(loaded), weights(model))


@pytest.mark.parametrize("watched", [False, True])
def test_the_rollout_is_time_major_and_keeps_the_envs_rewards(watched, engine):
    given = []

    def env():
        return gym.wrappers.TransformReward(Doors(length=5, truncates=True), lambda r: given.append(r) or r)

    model = small("KLPPO", DummyVecEnv([env, env]), temperature=0.5, learning_rate=0.0, engine=engine)
    handed = []
    rollout = model.learn(32, Each(lambda one: handed.append(one.locals["rewards"])) if watched else None).last_rollout
    for rewards in [rollout.rewards, *[handed] * watched]:
        np.testing.assert_array_equal(rewards, np.float32(given).reshape(16, 2))
    np.testing.assert_array_equal(rollout.masks, rollout.observations)
    np.testing.assert_array_equal(rollout.actions.T, model.env.get_attr("actions"))
    np.testing.assert_array_equal(rollout.episode_starts.T, [np.arange(16) % 5 == 0] * 2)
    np.testing.assert_array_equal(rollout.episode_ends.T, [np.arange(16) % 5 == 4] * 2)
    states = rollout.observations[:, 1]
    found = th.tensor(rollout.old_params[:, 1]).softmax(dim=1)
    np.testing.assert_allclose(found, model.action_probabilities(states, states), atol=1e-6)


@pytest.mark.slow
def test_awr_learns_cartpole():
    model = AWR("MlpPolicy", "CartPole-v1", n_steps=1024, beta=0.5, seed=0, device="cpu").learn(20_000)
    env = make_vec_env("CartPole-v1", 10, seed=0)
    assert evaluate_policy(model, env)[0] >= 475 and model.engine_name == "numpy"


def test_an_own_argument_under_a_name_of_the_bases_is_reported_and_leaves_that_alone():
    class Expectile(SoftOffPolicyAlgorithm):
        def __init__(self, policy, env, *, tau=0.7, **kwargs):
            self.tau = tau
            super().__init__(policy, env, **kwargs)

        def loss(self, now, batch):
            return now.q

    with pytest.warns(UserWarning, match="sets self.tau=0.7, but tau is an argument of its base"):
        assert Expectile("MlpPolicy", "CartPole-v1", buffer_size=10).tau == 1.0
