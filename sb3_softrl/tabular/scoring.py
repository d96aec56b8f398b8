"""How far a trained model is from the exact optimum."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax

from sb3_softrl.estimators.soft_maximum import soft_logits
from sb3_softrl.tabular._policies import (
    Model,
    PriorLike,
    as_log_prior,
    as_policy,
    divergence,
    safe_log,
    table_shape,
    tabulate,
)
from sb3_softrl.tabular.evaluation import occupancy
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.planning import Plan, soft_value_iteration


@dataclass(frozen=True, eq=False)
class Score:
    """The result of `score_model`. Every figure is exact: no episode is sampled."""

    soft_return: float
    """The model's ``E Σ γᵗ (r − τ·log(π/prior))``."""
    optimal_soft_return: float
    """The most that any policy gets."""
    kl: float
    """``KL(π‖π*)`` in nats per step, averaged over the model's own discounted visits. At τ = 0 it is infinite as soon
    as the model can make a mistake, so use ``regret`` there."""
    expected_return: float
    """The model's ``E Σ γᵗ r``, without the entropy."""
    gamma: float
    temperature: float
    kl_by_state: np.ndarray = field(repr=False)
    """(S,), or (T, S) with a horizon; 0 at terminal states. It shows the states that the model rarely visits."""
    policy: np.ndarray = field(repr=False)
    """The model's policy, (S, A); uniform at terminal states."""
    optimum: Plan = field(repr=False)
    """π* and its values."""

    @property
    def regret(self) -> float:
        """``optimal_soft_return − soft_return``. For τ > 0 it is τ times the discounted sum of the KL."""
        return self.optimal_soft_return - self.soft_return


def score_model(
    mdp: TabularMDP,
    model: Model,
    *,
    gamma: float | None = None,
    temperature: float | None = None,
    prior: PriorLike | Literal["model"] = "model",
    horizon: int | None = None,
    observations: Any = None,
    action_masks: ArrayLike | None = None,
) -> Score:
    """Compare a trained model with the exact optimum, by default of the objective that it was trained on.

    :param mdp: The problem.
    :param model: Any object with ``action_probabilities(observations)``. SoftDQN's ε is not part of its policy.
    :param gamma: The discount; by default ``model.gamma``.
    :param temperature: τ; by default ``model.current_temperature``.
    :param prior: As in `soft_value_iteration`; by default ``model.prior``, or ``None`` if it has none.
    :param horizon: The number of steps. Leave it out for a time limit that the learner bootstraps through.
    :param observations: What the model sees in each state, as one batch of S. By default it sees the state's number.
    :param action_masks: Booleans, (S, A). They bind the model and the optimum alike.
    """
    table_shape(mdp)
    if not isinstance(model, Model):
        raise TypeError(
            f"model must have action_probabilities(), got {type(model).__name__}: "
            "for a table of probabilities, use soft_policy_evaluation"
        )
    gamma = _setting(model, "gamma", "gamma") if gamma is None else gamma
    temperature = _setting(model, "current_temperature", "temperature") if temperature is None else temperature
    if isinstance(prior, str) and prior == "model":
        prior = getattr(model, "prior", None)
    if action_masks is None and getattr(model, "_trained_with_masks", False):
        raise ValueError("the model was trained with action masks: pass action_masks, one row per state")

    masks = None if action_masks is None else _as_masks(mdp, action_masks)
    policy, _ = as_policy(mdp, tabulate(mdp, model, observations, masks), None)
    if isinstance(prior, Model):
        prior = tabulate(mdp, prior, observations, masks)
    if masks is not None:
        prior = _masked(as_log_prior(mdp, prior), masks)
    log_prior = as_log_prior(mdp, prior)
    costs = divergence(mdp, policy, log_prior)

    optimum = soft_value_iteration(mdp, gamma, temperature, prior, horizon)
    visits = occupancy(mdp, policy, gamma, horizon, per_step=horizon is not None)
    expected_return = float((visits * mdp.rewards).sum())
    time_in_state = visits.sum(axis=-1)
    kl_by_state = _kl(mdp, policy, optimum, temperature, log_prior)
    seen = time_in_state > 0
    return Score(
        soft_return=expected_return - temperature * float((time_in_state * costs).sum()),
        optimal_soft_return=optimum.soft_return,
        kl=float(kl_by_state[seen] @ (time_in_state[seen] / time_in_state.sum())),
        expected_return=expected_return,
        gamma=gamma,
        temperature=temperature,
        kl_by_state=kl_by_state,
        policy=policy,
        optimum=optimum,
    )


def _setting(model: Model, attribute: str, argument: str) -> float:
    if not hasattr(model, attribute):
        raise ValueError(f"{type(model).__name__} has no {attribute}: pass {argument}=")
    return getattr(model, attribute)


def _as_masks(mdp: TabularMDP, action_masks: ArrayLike) -> np.ndarray:
    masks = np.asarray(action_masks, dtype=bool)
    if masks.shape != table_shape(mdp):
        raise ValueError(f"action_masks must have one row per state, shape {table_shape(mdp)}, got {masks.shape}")
    masks = masks | mdp.terminal[:, None]
    if len(stuck := np.flatnonzero(~masks.any(axis=1))):
        raise ValueError(f"action_masks allows nothing at state {stuck[0]}")
    return masks


def _masked(log_prior: np.ndarray | None, masks: np.ndarray) -> np.ndarray:
    """The learners' rule: a mask zeroes the prior, which is then renormalised unless it is the counting measure."""
    if log_prior is None:
        return masks
    weights = np.exp(log_prior) * masks
    if len(stuck := np.flatnonzero(~weights.any(axis=1))):
        raise ValueError(f"prior forbids every action that action_masks allows at state {stuck[0]}")
    return weights / weights.sum(axis=1, keepdims=True)


def _kl(
    mdp: TabularMDP, policy: np.ndarray, optimum: Plan, temperature: float, log_prior: np.ndarray | None
) -> np.ndarray:
    if temperature == 0:
        log_optimal = safe_log(optimum.policy)
    else:  # From the advantages, because π* itself rounds to 0 when τ is small.
        log_optimal = log_softmax(soft_logits(optimum.advantage, temperature, log_prior), axis=-1)
    taken = (policy > 0) & ~mdp.terminal[:, None]
    log_ratio = np.subtract(safe_log(policy), log_optimal, np.zeros(log_optimal.shape), where=taken)
    return np.maximum((policy * log_ratio).sum(axis=-1), 0)
