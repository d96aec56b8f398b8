"""Our classes and the examples pass `check_algorithm`, and each kind of faulty class fails it."""

import runpy
import warnings
from pathlib import Path

import pytest
import torch as th
from stable_baselines3 import PPO

import sb3_softrl
from sb3_softrl import KLPPO, TRPO
from sb3_softrl.base import SoftOffPolicyAlgorithm
from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.testing import check_algorithm
from sb3_softrl.testing.checks import _CHECKS
from tests.support import ALL

EXAMPLES = Path(__file__).parents[2] / "examples"
AWR = runpy.run_path(EXAMPLES / "awr_plugin/softrl_awr/algorithm.py")["AWR"]
ConservativeQ = runpy.run_path(EXAMPLES / "conservative_q.py")["ConservativeQ"]

_OPTIMUM = {
    "REINFORCE": {"learning_rate": "lin_0.1", "n_steps": 16},
    "SoftPG": {"learning_rate": "lin_0.1", "n_steps": 16},
    "KLPPO": {"kl_target": None},
    "TRPO": {"learning_rate": 0.05, "n_critic_updates": 2, "target_kl": lambda progress: 0.02 * progress**3 + 1e-6},
    "SoftDQN": True,
    "SoftQL": False,
    "SoftAC": False,
}


@pytest.mark.parametrize("name", ALL)
def test_our_classes_pass(name):
    quicker = {"TRPO": {"n_critic_updates": 2, "cg_max_steps": 5}, "SoftQL": {"n_particles": 4}}.get(name, {})
    check_algorithm(getattr(sb3_softrl, name), optimum=_OPTIMUM[name], gamma=0.9, **quicker)


def test_a_loss_with_its_sign_flipped_fails():
    for cls in (AWR, ConservativeQ):
        flipped = type("Flipped", (cls,), {"loss": lambda self, *args, cls=cls: -cls.loss(self, *args)})
        with pytest.raises(AssertionError, match="fails the check 'learning'"):
            check_algorithm(flipped, skip=_CHECKS.keys() - {"learning"})


def test_the_examples_pass():
    check_algorithm(AWR, beta=2.0, vf_coef=0.25)
    check_algorithm(ConservativeQ, alpha=0.5, optimum={"alpha": 0.0})


def test_symptoms_of_the_checks_own_envs_are_not_reported(recwarn):
    class Doubtful(KLPPO):
        def train(self):
            warnings.warn("a symptom", LearningWarning, stacklevel=1)
            warnings.warn("the author's own", UserWarning, stacklevel=1)
            super().train()

    check_algorithm(Doubtful, skip=_CHECKS.keys() - {"discrete_actions"})
    assert {str(one.message) for one in recwarn} == {"the author's own"}


class SamplesTheBuffer(KLPPO):
    def train(self):
        batch = next(self.rollout_buffer.get())
        actions = batch.actions.flatten() if self.action_space.shape == () else batch.actions
        self.policy.optimizer.zero_grad()
        (-(batch.advantages * self.policy.evaluate_actions(batch.observations, actions)[1]).mean()).backward()
        self.policy.optimizer.step()


class FlatActionsOnly(AWR):
    def loss(self, now, batch):
        return super().loss(now, batch) + (batch.actions * now.values).sum()


class VectorsOnly(AWR):
    def loss(self, now, batch):
        return super().loss(now, batch) * batch.observations[:, 1].mean()


class Forgetful(AWR):
    def __init__(self, policy, env, *, beta=1.0, **kwargs):
        super().__init__(policy, env, **kwargs)


class CountsOutsideTheModel(AWR):
    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "count"]

    def loss(self, now, batch):
        self.count = getattr(self, "count", 0) + 1
        return super().loss(now, batch) - self.count * now.entropy.mean()


class StepsByHand(AWR):
    def train(self):
        self.policy.zero_grad()
        self.policy.action_net.bias.sum().backward()
        self.policy.action_net.bias.data -= self.policy.action_net.bias.grad


class AsksForItsEngine(AWR):
    def loss(self, now, batch):
        return super().loss(now, batch) * (1 if self.engine == "autograd" else -1)


class IgnoresThePrior(AWR):
    def __init__(self, policy, env, *, prior=None, **kwargs):
        super().__init__(policy, env, **kwargs)


class WithoutFutureEntropy(SoftOffPolicyAlgorithm):
    def loss(self, now, batch):
        with th.no_grad():
            later = self.q_net_target(batch.next_observations).amax(dim=1)
        return (now.q - batch.rewards - batch.discounts * later).square()


class IdleLoss(TRPO):
    def loss(self, now, batch):
        return now.entropy


@pytest.mark.parametrize(
    ("cls", "check", "message"),
    [
        (SamplesTheBuffer, "masks", "wrong log-probabilities"),
        (SamplesTheBuffer, "box_actions", "wrong log-probabilities"),
        (FlatActionsOnly, "discrete_actions", "MultiDiscrete"),
        (VectorsOnly, "observations", "IndexError"),
        (IdleLoss, "observations", "loss is never called"),
        (Forgetful, "saving", "beta=2.0 was loaded as 1.0"),
        (CountsOutsideTheModel, "resuming", "other weights"),
        (StepsByHand, "guard", "NaN gradient did not stop the run"),
        (AsksForItsEngine, "engines", "differ by"),
        (IgnoresThePrior, "prior", "no probability"),
        (WithoutFutureEntropy, "optimum", "soft optimum"),
    ],
)
def test_a_faulty_class_fails_the_check_for_its_fault(cls, check, message):
    others = _CHECKS.keys() - {check, "discrete_actions"}
    with pytest.raises(AssertionError, match=f"(?s){cls.__name__} fails the check '{check}'.*{message}"):
        check_algorithm(cls, optimum=check == "optimum", skip=others, **({"beta": 2.0} if cls is Forgetful else {}))


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(TypeError, match="must be a subclass of SoftOnPolicyAlgorithm"):
        check_algorithm(PPO)
    with pytest.raises(ValueError, match="'mask'"):
        check_algorithm(AWR, skip=["mask"])
