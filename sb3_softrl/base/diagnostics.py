"""What is logged of an on-policy update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from stable_baselines3.common.utils import explained_variance

from sb3_softrl.agent.batches import RolloutBatch
from sb3_softrl.agent.distributions import Family
from sb3_softrl.engines.interface import Engine, Losses
from sb3_softrl.estimators.importance import effective_sample_size


class Change(NamedTuple):
    """The present policy against the one that collected a batch."""

    kl: float  # the mean KL(old‖new)
    log_ratios: np.ndarray  # log ρ of each step


def change_since(batch: RolloutBatch, engine: Engine) -> Change:
    family = engine.agent.family
    params = family.masked(engine.outputs("actor", batch.observations), batch.masks)
    old, params = batch.old_params.astype(np.float64), params.astype(np.float64)
    log_ratios = family.log_prob(params, batch.actions) - family.log_prob(old, batch.actions)
    return Change(float(family.kl(old, params).mean()), log_ratios)


def diagnose(batch: RolloutBatch, family: Family, losses: Sequence[Losses], change: Change) -> dict[str, float]:
    effective = float(effective_sample_size(np.exp(change.log_ratios - change.log_ratios.max())))
    if family.squashed:  # Estimated from the actions, which is cheaper than the quadrature.
        entropies = family.squashing(batch.actions) - family.log_prob(batch.old_params, batch.actions)
    else:
        entropies = family.entropy(batch.old_params)
    figures = {
        "kl": change.kl,
        "entropy": float(entropies.mean()),
        "effective_sample_size": effective,
        "effective_sample_fraction": effective / batch.size,
        "explained_variance": explained_variance(batch.old_values, batch.returns),
        **{name: sum(step[name] for step in losses) / len(losses) for name in (losses[0] if losses else ())},
    }
    if family.box:
        figures["std"] = float(np.exp(batch.old_params[:, -family.box.size :]).mean())
    return figures
