"""Behaviour cloning: maximum likelihood of the logged actions, stopped by the likelihood of held-out ones."""

import copy
import math
from typing import Any

import numpy as np

from sb3_softrl.base.fitting import Fit, inputs_of
from sb3_softrl.common.observations import select_rows
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of
from sb3_softrl.engines.interface import RolloutBatch
from sb3_softrl.objectives.policy_gradient import Surrogate
from sb3_softrl.policies.distributions import FORBIDDEN, Gaussian
from sb3_softrl.policies.played import box_draws, box_log_likelihood

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 20_000
# A round is an epoch, within these numbers of steps. The held-out likelihood is measured after each.
_SHORTEST_ROUND, _LONGEST_ROUND = 25, 250
# After this many rounds without this gain, in nats a step, the rate is cut. The fit ends in place of one cut too many.
_PATIENCE, _GAIN, _CUT, _CUTS = 5, 1e-4, 0.3, 2
_PIECE = 4096


def imitate(model: Any, data: Dataset, fit: Fit, batch_size: int, learning_rate: float) -> None:
    """Leaves the weights with the best held-out likelihood, and an optimizer with no memory of the fit."""
    training, held_out = _split(data)
    policy, rng = model.policy, model._random.train
    round_size = min(max(len(training) // batch_size, _SHORTEST_ROUND), _LONGEST_ROUND)
    best, kept = _log_likelihood(model, data, held_out), copy.deepcopy(policy.state_dict())
    mark, waited, cuts = best, 0, 0
    policy.optimizer.state.clear()
    try:
        while cuts <= _CUTS and (n_steps := fit.claim(round_size)):
            engine = model._refresh()
            for group in policy.optimizer.param_groups:
                group["lr"] = learning_rate * _CUT**cuts
            for _ in range(n_steps):
                rows = (
                    training if len(training) <= batch_size else training[rng.integers(len(training), size=batch_size)]
                )
                engine.descend(Surrogate(max_grad_norm=model.max_grad_norm), _batch(model, data, rows, rng))
            model._n_updates += n_steps
            if (score := _log_likelihood(model, data, held_out)) > best:
                best, kept = score, copy.deepcopy(policy.state_dict())
            mark, waited = (score, 0) if score > mark + _GAIN else (mark, waited + 1)
            if waited == _PATIENCE:
                waited, cuts = 0, cuts + 1
                policy.load_state_dict(kept)
            model.logger.record("train/held_out_log_likelihood", score)
            fit.log("train/held_out_log_likelihood")
    finally:
        policy.load_state_dict(kept)
        policy.optimizer.state.clear()
        model._scaling.norms, model._engine = {}, None
        model._refresh()
        model.held_out_log_likelihood = best


def _split(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Whole episodes are held out if there are enough of them. It is the same split each time, also on resuming."""
    if len(data) < 2:
        raise ValueError("imitate holds some steps out, so it needs at least 2")
    sizes = data.episode_lengths if data.n_episodes >= 2 / _HELD_OUT_SHARE else np.ones(len(data), np.int64)
    rng = np.random.default_rng(0)
    share = min(_HELD_OUT_SHARE, max(_MOST_HELD_OUT / len(data), 10 / len(sizes)))
    held = np.repeat(rng.permutation(len(sizes)) < math.ceil(share * len(sizes)), sizes)
    return np.flatnonzero(~held), rng.permutation(np.flatnonzero(held))[:_MOST_HELD_OUT]


def _outputs(model: Any, data: Dataset, rows: np.ndarray) -> tuple[Any, Any, np.ndarray]:
    observations = inputs_of(model, select_rows(data.observations, rows))
    allowed = model._prior.allowed(observations, None if data.masks is None else data.masks[rows], len(rows))
    return observations, allowed, model._engine.params(observations, allowed)


def _choices(model: Any, data: Dataset, rows: np.ndarray, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logged discrete actions as the policy counts them, and their log-probabilities."""
    family = model._engine.family
    actions = family.from_buffer(codes_of(model.action_space, data.actions[rows]))
    log_probs = family.log_prob(params, actions)
    if log_probs.min() < FORBIDDEN / 2:
        step = rows[log_probs.argmin()]
        raise ValueError(f"The model's prior forbids the action {data.actions[step]} of step {step} in the dataset")
    return actions, log_probs


def _log_likelihood(model: Any, data: Dataset, rows: np.ndarray) -> float:
    total, family = 0.0, model._refresh().family
    for piece in np.array_split(rows, -(-len(rows) // _PIECE)):
        params = _outputs(model, data, piece)[2]
        if isinstance(family, Gaussian):
            total += box_log_likelihood(family, params, data.actions[piece]).sum()
        else:
            total += _choices(model, data, piece, params)[1].sum(dtype=np.float64)
    return float(total) / len(rows)


def _batch(model: Any, data: Dataset, rows: np.ndarray, rng: np.random.Generator) -> RolloutBatch:
    """At ``π = π_old`` and an advantage of 1, the policy gradient is the gradient of the log-likelihood."""
    family, (observations, allowed, params) = model._engine.family, _outputs(model, data, rows)
    if isinstance(family, Gaussian):
        actions = box_draws(family, params, data.actions[rows], rng)
        log_probs = family.log_prob(params, actions)
    else:
        actions, log_probs = _choices(model, data, rows, params)
    ones = np.ones(len(rows), np.float32)
    return RolloutBatch(observations, actions, allowed, params, log_probs, ones, ones, ones)
