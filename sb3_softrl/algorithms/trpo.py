"""Trust region policy optimisation (Schulman et al. 2015)."""

import math
from typing import Any

import numpy as np
import torch as th
from scipy.sparse.linalg import LinearOperator, cg
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.base import RolloutBatch
from sb3_softrl.base.diagnostics import Change, change_since
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.trust_region import TrustRegionAlgorithm
from sb3_softrl.common.arguments import NON_NEGATIVE, POSITIVE, flag, integer, is_auto, number, or_auto, schedulable
from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.objectives import surrogate

__all__ = ["TRPO"]

_IF_STALLED = (
    "Raise line_search_max_iter if train/step_fraction is 0; otherwise lower cg_damping, or keep autoscale=True."
)


class TRPO(TrustRegionAlgorithm):
    """Maximises ``E[ρ·A]`` subject to ``E[KL(π_old‖π)] ≤ target_kl``, which holds on the whole rollout.

    It takes the arguments of sb3-contrib's TRPO, and these:

    :param n_steps: By default a rollout holds about 4 episodes, and from 512 to 4,096 steps over all envs.
    :param target_kl: ``"auto"`` starts at KLPPO's, and falls to a twentieth over at least 100,000 steps. At τ = 0 it
        also makes the model explore as KLPPO does.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    _rules = TrustRegionAlgorithm._rules | {
        "cg_damping": NON_NEGATIVE,
        "cg_max_steps": integer(1),
        "line_search_max_iter": integer(1),
        "line_search_shrinking_factor": number("above 0 and below 1", lambda x: 0 < x < 1),
        "n_critic_updates": integer(0),
        "normalize_advantage": flag,
        "sub_sampling_factor": integer(1),
        "target_kl": or_auto(schedulable(POSITIVE)),
    }
    _calls_loss, _kl_argument = False, "target_kl"

    cg_max_steps: int
    cg_damping: float
    target_kl: Schedulable
    line_search_shrinking_factor: float
    line_search_max_iter: int
    n_critic_updates: int
    sub_sampling_factor: int

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvArgument,
        learning_rate: Schedulable = 1e-3,
        n_steps: int | None = None,
        batch_size: int = 64,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float = 0.93,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: Schedulable = "auto",
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        temperature: Schedulable = 0.0,
        prior: PriorArgument = None,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        # The base asks for a gradient norm, though TRPO clips nothing.
        super().__init__(**self._keep_own(locals()), n_epochs=None, max_grad_norm=1.0)

    def train(self) -> None:
        """Take one natural-gradient step within the trust region, then fit the critic."""
        batch = self._begin_update()
        if self.normalize_advantage:
            batch = batch.normalized()
        max_kl = self._kl_for(batch.size) * (self._default_decay if is_auto(self.target_kl) else 1)
        fraction, change = self._line_search(batch, self._natural_step(batch, max_kl), max_kl)
        value_losses = [loss for _ in range(self.n_critic_updates) for loss in self._fit_critic(batch, self.batch_size)]
        self._n_updates += 1
        self._check_step(change.kl, max_kl, _IF_STALLED)

        self.logger.record("train/is_line_search_success", float(fraction > 0))
        self.logger.record("train/step_fraction", fraction)
        objective = float(np.mean(np.exp(change.log_ratios) * batch.advantages))
        self._end_update(batch, [{"policy_loss": -objective, "value_loss": loss} for loss in value_losses], change)

    def _natural_step(self, batch: RolloutBatch, max_kl: float) -> np.ndarray | None:
        """``x·√(2δ / xᵀFx)`` with ``F·x = g``: the best step if the objective were linear and the KL quadratic."""
        family, actor = self._agent.family, self._engine.linearize("actor", batch.observations)
        params = th.tensor(actor.outputs, requires_grad=True)
        log_probs = family.log_prob(family.masked(params, batch.masks), th.tensor(batch.actions))
        surrogate(log_probs, th.tensor(batch.old_log_probs), th.tensor(batch.advantages)).mean().backward()
        gradient = actor.pull_back(params.grad.numpy())  # type: ignore[union-attr]
        length = float(np.linalg.norm(gradient.astype(np.float64)))
        require_finite("gradient", length)
        if length == 0:
            return None
        if self.sub_sampling_factor > 1:
            batch = batch.rows(self._random.train.permutation(batch.size)[:: self.sub_sampling_factor])
            actor = self._engine.linearize("actor", batch.observations)
        # F = Jᵀ·M·J, with J the network's Jacobian and M the distribution's Fisher matrix.
        metric = family.fisher(family.masked(actor.outputs, batch.masks))
        fisher = LinearOperator(
            (len(gradient),) * 2,
            lambda v: actor.pull_back(metric(actor.push_forward(v))) / batch.size + self.cg_damping * v,
            dtype=np.float32,
        )
        with np.errstate(all="ignore"):  # Without damping F can be singular; the step is then refused.
            direction, _ = cg(fisher, gradient / length, maxiter=self.cg_max_steps)
            curvature = float(direction @ fisher.matvec(direction))
        return direction * math.sqrt(2 * max_kl / curvature) if 0 < curvature < math.inf else None

    def _line_search(self, batch: RolloutBatch, step: np.ndarray | None, max_kl: float) -> tuple[float, Change]:
        """Shrink the step until it improves the objective within the bound. Returns the fraction taken, maybe 0."""
        start = self._engine.weights("actor")
        accepted = False
        try:
            for attempt in range(0 if step is None else self.line_search_max_iter):
                fraction = self.line_search_shrinking_factor**attempt
                self._engine.set_weights("actor", start + fraction * step)  # type: ignore[operator]
                with np.errstate(all="ignore"):
                    change = change_since(batch, self._engine)
                    accepted = change.kl <= max_kl and np.expm1(change.log_ratios) @ batch.advantages > 0
                if accepted:
                    return fraction, change
        finally:
            if not accepted:
                self._engine.set_weights("actor", start)
        return 0.0, Change(0.0, np.zeros(batch.size))
