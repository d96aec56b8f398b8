"""Many gradient steps in one call."""

from math import inf
from typing import NamedTuple

import numpy as np
from numpy import float32

from sb3_softrl.engines.fast.kernels.activations import ZERO
from sb3_softrl.engines.fast.kernels.compiling import array, kernel, record
from sb3_softrl.engines.fast.kernels.heads import HEADS
from sb3_softrl.engines.fast.kernels.losses import (
    DECISIONS,
    TARGETS,
    Decisions,
    Targets,
    add_squared_error,
    add_surrogate,
)
from sb3_softrl.engines.fast.kernels.machine import start_of
from sb3_softrl.engines.fast.kernels.mlp import MLP, Mlp
from sb3_softrl.engines.fast.kernels.optimizer import FLAGS, RULE, STATE, Rule, State, step
from sb3_softrl.engines.fast.kernels.products import fill


class Plan(NamedTuple):
    size: int  # the rows of a step
    divisor: int  # of the summed losses; 0 for the number of rows
    value_weight: float
    max_kl: float


@kernel(MLP, MLP, HEADS, DECISIONS, TARGETS, STATE, RULE, FLAGS, record(Plan, int, int, float, float), array(float, 2))
def descend(
    actor: Mlp,
    critic: Mlp,
    heads: np.ndarray,
    decisions: Decisions,
    targets: Targets,
    state: State,
    rule: Rule,
    tensors: np.ndarray,
    plan: Plan,
    figures: np.ndarray,
) -> int:
    """Step on each minibatch, and write its two losses and its gradient's norm into a row of ``figures``.

    Returns how many rows it wrote. It stops before a step that ``max_kl`` forbids, and after a row that is not finite.
    """
    for index in range(len(figures)):
        start, stop = index * plan.size, min((index + 1) * plan.size, len(decisions.actions))
        scale = 1 / (plan.divisor if plan.divisor else stop - start)
        fill(start_of(state.gradient), len(state.gradient), ZERO)
        gains, divergence = add_surrogate(actor, heads, decisions, start, stop, float32(scale))
        if divergence / (stop - start) > plan.max_kl:
            return index
        weight = float32(scale * plan.value_weight)
        errors = add_squared_error(critic, targets, start, stop, weight) if plan.value_weight else 0.0
        norm = step(state, rule, tensors) if abs(errors - gains) < inf else inf
        figures[index, 0], figures[index, 1], figures[index, 2] = -scale * gains, scale * errors, norm
        if not norm < inf:
            return index + 1
    return len(figures)
