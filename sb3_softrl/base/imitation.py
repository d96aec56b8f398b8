"""Behaviour cloning: maximum likelihood of the logged actions, stopped by the likelihood of held-out ones."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_softrl.agent.actor_critic import ActorCriticAgent
from sb3_softrl.agent.batches import RolloutBatch
from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.sequences import Sequences
from sb3_softrl.base.fitting import Fit, inputs_of
from sb3_softrl.common.observations import select_rows
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import codes_of
from sb3_softrl.objectives.policy_gradient import Surrogate

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 20_000
# A round is an epoch, within these numbers of steps. The held-out likelihood is measured after each.
_SHORTEST_ROUND, _LONGEST_ROUND = 25, 250
# After this many rounds without this gain, in nats a step, the rate is cut. The fit ends in place of one cut too many.
_PATIENCE, _GAIN, _CUT, _CUTS = 5, 1e-4, 0.3, 2
_PIECE = 4096
# A recurrent policy reads a longer episode in stretches of this many steps, each from a blank memory.
_LONGEST_SEQUENCE = 1000


def imitate(
    present_agent: Callable[[], ActorCriticAgent],
    data: Dataset,
    fit: Fit,
    batch_size: int,
    learning_rate: float,
    max_grad_norm: float,
    rng: np.random.Generator,
) -> float:
    """Leaves the weights with the best held-out likelihood, and an optimizer with no memory of the fit.

    :param present_agent: Gives the agent, which a callback may have changed.
    :return: That likelihood.
    """
    agent = present_agent()
    policy, remembers = agent.policy, agent.memory_shape is not None
    starts, sizes = _units(data, remembers)
    training, held_out = _split(data, starts, remembers)
    round_size = min(max(int(sizes[training].sum()) // batch_size, _SHORTEST_ROUND), _LONGEST_ROUND)
    count = max(round(batch_size / sizes[training].mean()), 1)
    # The number of steps in some sequences depends on their actions, so dividing by it would be a bias.
    divisor = round(min(count, len(training)) * sizes[training].mean())
    held_out = [
        _rows(starts[piece], sizes[piece])
        for piece in np.array_split(held_out, min(-(-sizes[held_out].sum() // _PIECE), len(held_out)))
    ]
    best, kept = _log_likelihood(agent, data, held_out), copy.deepcopy(policy.state_dict())
    mark, waited, cuts = best, 0, 0
    policy.optimizer.state.clear()
    try:
        while cuts <= _CUTS and (n_steps := fit.claim(round_size)):
            agent = present_agent()
            for group in policy.optimizer.param_groups:
                group["lr"] = learning_rate * _CUT**cuts
            for _ in range(n_steps):
                if len(training) <= count:
                    units = training
                elif remembers:
                    units = rng.choice(training, count, replace=False)
                else:
                    units = training[rng.integers(len(training), size=count)]
                batch = _batch(agent, data, _rows(starts[units], sizes[units]), rng)
                agent.engine.descend(Surrogate(divisor=divisor, max_grad_norm=max_grad_norm), batch)
            if (score := _log_likelihood(agent, data, held_out)) > best:
                best, kept = score, copy.deepcopy(policy.state_dict())
            mark, waited = (score, 0) if score > mark + _GAIN else (mark, waited + 1)
            if waited == _PATIENCE:
                waited, cuts = 0, cuts + 1
                policy.load_state_dict(kept)
            fit.log("train/held_out_log_likelihood", score, n_steps)
    finally:
        policy.load_state_dict(kept)
        policy.optimizer.state.clear()
        agent.normalizer.gradient_sizes[:] = 0
    return best


def _units(data: Dataset, sequences: bool) -> tuple[np.ndarray, np.ndarray]:
    """The first row and the length of each thing that is drawn whole: a step, or a sequence."""
    if not sequences:
        return np.arange(len(data)), np.ones(len(data), np.int64)
    starts = np.flatnonzero(_times(data, np.arange(len(data))) % _LONGEST_SEQUENCE == 0)
    return starts, np.diff(starts, append=len(data))


def _times(data: Dataset, rows: np.ndarray) -> np.ndarray:
    firsts = np.cumsum(data.episode_lengths) - data.episode_lengths
    return rows - firsts[firsts.searchsorted(rows, side="right") - 1]


def _rows(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


def _split(data: Dataset, starts: np.ndarray, sequences: bool) -> tuple[np.ndarray, Any]:
    """Whole episodes are held out if there are enough of them. It is the same split each time, also on resuming."""
    if len(starts) < 2:
        raise ValueError(f"imitate holds some {'episodes' if sequences else 'steps'} out, so it needs at least 2")
    by_episode = data.n_episodes >= 2 / _HELD_OUT_SHARE and not sequences
    groups, rng = data.episode_lengths if by_episode else np.ones(len(starts), np.int64), np.random.default_rng(0)
    share = min(_HELD_OUT_SHARE, max(_MOST_HELD_OUT / len(data), 10 / len(groups)))
    held = np.repeat(rng.permutation(len(groups)) < math.ceil(share * len(groups)), groups)
    return np.flatnonzero(~held), rng.permutation(np.flatnonzero(held))[:_MOST_HELD_OUT]


def _outputs(agent: ActorCriticAgent, data: Dataset, rows: np.ndarray) -> tuple[Any, Any, np.ndarray]:
    inputs = inputs_of(agent, select_rows(data.observations, rows))
    allowed = agent.allowed(inputs, None if data.masks is None else data.masks[rows])
    allowed = None if allowed is None else np.broadcast_to(allowed, (len(rows), allowed.shape[1]))
    if agent.memory_shape:
        blank = np.broadcast_to(np.float32(0), (len(rows), *agent.memory_shape))
        inputs = Sequences(inputs, blank, np.cumsum(1 + (_times(data, rows) % _LONGEST_SEQUENCE == 0)))
    return inputs, allowed, agent.family.masked(agent.outputs("actor", inputs), allowed)


def _choices(
    agent: ActorCriticAgent, data: Dataset, rows: np.ndarray, params: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The logged discrete actions as the policy counts them, and their log-probabilities."""
    family = agent.family
    actions = family.from_buffer(codes_of(agent.action_space, data.actions[rows]))
    log_probs = family.log_prob(params, actions)
    if log_probs.min() < FORBIDDEN / 2:
        step = rows[log_probs.argmin()]
        raise ValueError(f"The model's prior forbids the action {data.actions[step]} of step {step} in the dataset")
    return actions, log_probs


def _log_likelihood(agent: ActorCriticAgent, data: Dataset, pieces: list[np.ndarray]) -> float:
    total, family = 0.0, agent.family
    for piece in pieces:
        params = _outputs(agent, data, piece)[2]
        if family.box:
            total += family.box.played_log_prob(params, data.actions[piece]).sum()
        else:
            total += _choices(agent, data, piece, params)[1].sum(dtype=np.float64)
    return float(total) / sum(map(len, pieces))


def _batch(agent: ActorCriticAgent, data: Dataset, rows: np.ndarray, rng: np.random.Generator) -> RolloutBatch:
    """At ``π = π_old`` and an advantage of 1, the policy gradient is the gradient of the log-likelihood."""
    family, (observations, allowed, params) = agent.family, _outputs(agent, data, rows)
    if family.box:
        actions = family.box.draws_behind(params, data.actions[rows], rng)
        log_probs = family.log_prob(params, actions)
    else:
        actions, log_probs = _choices(agent, data, rows, params)
    ones = np.ones(len(rows), np.float32)
    return RolloutBatch(observations, actions, allowed, params, log_probs, ones, ones, ones)
