"""Entropy-regularised policy gradient."""

import math
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.base import RolloutBatch, SoftOnPolicyAlgorithm
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.on_policy import with_rms_prop
from sb3_softrl.common.arguments import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    flag,
    integer,
    is_auto,
    optional,
    or_auto,
    schedulable,
)
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.objectives import adapt_temperature
from sb3_softrl.objectives.policy_gradient import Surrogate

__all__ = ["SoftPG"]

SelfT = TypeVar("SelfT", bound="SoftPG")

# With long rollouts, one step each would leave the critic far behind the policy.
_STEPS_PER_CRITIC_UPDATE = 25
# The policy follows τ with a lag, so τ is steered by the entropy's error and by that error's change, which damps it.
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN, _SMOOTHING = 0.06, 6.0, 0.2
# Below this fraction of the advantages' spread τ has little effect, and would only take long to come back.
_NEGLIGIBLE = 1e-2
# log σ is one weight, so it moves more slowly than a network's logits do.
_BOX_GAIN = 3.0
# With temperature="auto", τ is this share of the advantages' spread.
_SPREAD_SHARE = 0.01


class SoftPG(SoftOnPolicyAlgorithm):
    """An actor-critic on ``r − τ·log(π/prior)``: future entropy is in the return and in the critic.

    It takes the arguments of SB3's A2C, and these. The default ``temperature`` is ``"auto"``, or 0 with ``use_sde``.

    :param learning_rate: By default it falls in a line from 3e-3 to a twentieth of that, over at least 100,000 steps.
    :param target_entropy: Adapt τ, from ``temperature`` on, so that the policy has this entropy, in nats.
    :param n_critic_updates: Further steps for the critic alone after each update; by default one per 25 ``n_steps``.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
        ``"auto"`` is for return alone: τ follows the advantages' scale, and a missing prior is the uniform one.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    _default_rate, _first_temperature = 3e-3, 0.01
    _rules = SoftOnPolicyAlgorithm._rules | {
        "ent_coef": schedulable(FINITE),
        "normalize_advantage": flag,
        "rms_prop_eps": POSITIVE,
        "use_rms_prop": flag,
        "vf_coef": NON_NEGATIVE,
        "n_critic_updates": optional(integer(0)),
        "temperature": or_auto(SoftOnPolicyAlgorithm._rules["temperature"]),
    }
    _built_into = SoftOnPolicyAlgorithm._built_into | dict.fromkeys(["use_rms_prop", "rms_prop_eps"], "policy")
    _tied_to_weights = ("policy_kwargs", "use_rms_prop")

    n_critic_updates: int | None
    _entropy_error: float | None = None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvArgument,
        learning_rate: Schedulable | None = None,
        n_steps: int = 128,
        gamma: float = 0.99,
        gae_lambda: float = 0.9,
        ent_coef: Schedulable = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 3.0,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = False,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        temperature: Schedulable | None = None,
        target_entropy: float | None = None,
        n_critic_updates: int | None = None,
        prior: PriorArgument = None,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if use_sde else "auto"
        if use_rms_prop:
            policy_kwargs = with_rms_prop(policy_kwargs, rms_prop_eps)
        super().__init__(**self._keep_own(locals()), batch_size=None, n_epochs=None)

    def _objective(self) -> Surrogate:
        """The policy has not moved since it collected the rollout, so ρ = 1 and ``∇(ρ·A) = A·∇log π``."""
        entropy_weight = self.scheduled_value("ent_coef")
        return Surrogate(entropy_weight=entropy_weight, value_weight=self.vf_coef, max_grad_norm=self.max_grad_norm)

    def train(self) -> None:
        """Take one gradient step on the collected rollout, then adapt τ."""
        batch = self._begin_update()
        loss = self._descend(self._objective(), batch)
        further = self.n_steps // _STEPS_PER_CRITIC_UPDATE if self.n_critic_updates is None else self.n_critic_updates
        for _ in range(further if self.vf_coef else 0):
            self._fit_critic(batch)
        self._n_updates += 1
        if self.target_entropy is not None:
            self._adapt_temperature(batch, self.target_entropy)
        elif is_auto(self.temperature):
            self._adapted_temperature = _SPREAD_SHARE * float(batch.advantages.std())
        self._end_update(batch, [loss] if loss else [])

    def _adapt_temperature(self, batch: RolloutBatch, target: float) -> None:
        entropy = float(self._agent.family.entropy(batch.old_params).mean())
        # A collapsing policy gives an ever larger error, as the log of a discrete entropy or as a Gaussian's log σ.
        if not self._agent.family.box:
            gap = math.log(target / max(entropy, 1e-9))
        else:
            gap = _BOX_GAIN * (target - entropy) / batch.actions.shape[1]
        gap = min(max(gap, -1.0), 2.0)
        before = gap if self._entropy_error is None else self._entropy_error
        self._entropy_error = error = before + _SMOOTHING * (gap - before)
        change = _INTEGRAL_GAIN * error + _PROPORTIONAL_GAIN * (error - before)
        floor = _NEGLIGIBLE * float(batch.advantages.std()) / self.current_temperature
        change = max(change, math.log(floor)) if floor else change
        self._adapted_temperature = adapt_temperature(self.current_temperature, change)

    def learn(
        self: SelfT,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfT:
        """Train, and return the model. Rollouts are short, so by default only every hundredth is logged."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
