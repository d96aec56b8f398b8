"""Priors and policies, as the tables that the solvers work on."""

from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from sb3_softrl.common.rules import integer
from sb3_softrl.tabular._checks import as_floats, locate, normalized
from sb3_softrl.tabular.mdp import TabularMDP


@runtime_checkable
class Model(Protocol):
    """Anything that gives the probabilities of Discrete actions for a batch of observations, as the learners do."""

    def action_probabilities(self, observation: Any, action_masks: Any = None) -> np.ndarray: ...


PriorLike: TypeAlias = Literal["uniform"] | ArrayLike | Model | None


def table_shape(mdp: TabularMDP) -> tuple[int, int]:
    if not isinstance(mdp, TabularMDP):
        raise TypeError(f"mdp must be a TabularMDP, got {type(mdp).__name__}: for an env, use TabularMDP.from_env(env)")
    return mdp.n_states, mdp.n_actions


def tabulate(mdp: TabularMDP, model: Model, observations: Any = None, masks: np.ndarray | None = None) -> np.ndarray:
    """The model's policy, (S, A). ``observations`` is a batch with one per state, and by default the states."""
    shape = table_shape(mdp)
    if observations is None:
        space = getattr(model, "observation_space", spaces.Discrete(mdp.n_states))
        if not isinstance(space, spaces.Discrete) or space.n != mdp.n_states:
            raise ValueError(
                f"the model observes {space}, not the {mdp.n_states} states themselves: give score_model the "
                "observations, one per state, or use the table model.action_probabilities(observations)"
            )
        observations = space.start + np.arange(mdp.n_states)
    keywords = {} if masks is None else {"action_masks": masks}
    table = as_floats("action_probabilities", model.action_probabilities(observations, **keywords))
    if table.shape != shape:
        raise ValueError(f"the MDP has (states, actions) = {shape}, but action_probabilities gave shape {table.shape}")
    return table


def as_log_prior(mdp: TabularMDP, prior: PriorLike) -> np.ndarray | None:
    """(S, A), with ``-inf`` at forbidden actions; ``None`` stays the counting measure.

    It is column-major, like the action values that it is combined with, which speeds up reductions over actions.
    """
    shape = table_shape(mdp)
    if prior is None:
        return None
    if isinstance(prior, Model):
        prior = tabulate(mdp, prior)
    if isinstance(prior, str):
        if prior != "uniform":
            raise ValueError(f'prior must be None, "uniform", an array or a trained model, got {prior!r}')
        return np.full(shape, -np.log(mdp.n_actions), order="F")

    table = as_floats("prior", prior)
    if table.shape not in (shape, shape[1:]):
        raise ValueError(f"prior must have shape {shape[1:]} or {shape}, got {table.shape}")
    table = np.where(mdp.terminal[:, None], 1 / mdp.n_actions, table)
    if np.asarray(prior).dtype != bool:
        table = normalized("prior", table, ("state", "action"))
    elif len(stuck := np.flatnonzero(~table.any(axis=1))):
        raise ValueError(f"prior forbids every action at state {stuck[0]}")
    return np.asfortranarray(safe_log(table))


def as_policy(mdp: TabularMDP, policy: ArrayLike | Model, horizon: int | None) -> tuple[np.ndarray, int | None]:
    """The policy and its horizon. It is (S, A) if there is no horizon, and otherwise (T, S, A)."""
    shape = table_shape(mdp)
    table = tabulate(mdp, policy) if isinstance(policy, Model) else as_floats("policy", policy)
    if table.shape[-2:] != shape or table.ndim > 3 or not table.size:
        raise ValueError(f"policy must hold probabilities, shape {shape} or (horizon, *{shape}), got {table.shape}")
    table[..., mdp.terminal, :] = 1 / mdp.n_actions
    table = normalized("policy", table, ("step", "state", "action")[-table.ndim :])
    if horizon is None:
        return table, len(table) if table.ndim == 3 else None
    horizon = integer(1)("horizon", horizon)
    if table.ndim == 3 and len(table) != horizon:
        raise ValueError(f"policy has {len(table)} steps, but horizon is {horizon}")
    return np.broadcast_to(table, (horizon, *shape)), horizon


def divergence(mdp: TabularMDP, policy: np.ndarray, log_prior: np.ndarray | None) -> np.ndarray:
    """``E_π log(π/prior)`` of an (S, A) policy, as (S,). It is 0 at terminal states."""
    taken = (policy > 0) & ~mdp.terminal[:, None]
    if log_prior is not None and len(bad := np.argwhere(taken & (log_prior == -np.inf))):
        raise ValueError(f"policy takes an action that the prior forbids{locate(('state', 'action'), bad[0])}")
    log_ratio = np.subtract(
        safe_log(policy), 0 if log_prior is None else log_prior, np.zeros(policy.shape), where=taken
    )
    return (policy * log_ratio).sum(axis=1)


def safe_log(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities)
