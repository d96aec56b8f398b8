"""Writing and sampling SB3's replay buffers, with masks and with runs of consecutive steps."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.agent.layers import MOST_FEATURES
from sb3_softrl.common.observations import Observations, arrays_of, map_arrays, select_rows
from sb3_softrl.data.replay_masks import plain_class
from sb3_softrl.data.statistics import Steps
from sb3_softrl.data.stepping import ended


class Transitions(NamedTuple):
    """B runs of n consecutive steps. Arrays marked nB hold step 0 of every run, then step 1, and so on."""

    observations: Observations  # B: where each run starts
    masks: np.ndarray | None  # B
    actions: np.ndarray  # nB
    rewards: np.ndarray  # nB
    discounts: np.ndarray  # nB: γ, or 0 at a termination
    next_observations: Observations  # nB
    next_masks: np.ndarray | None  # nB
    follows: np.ndarray | None  # (n − 1)B: whether a step continues the one before it, and can be used
    weights: np.ndarray | None  # B: each run's weight in the loss, 0 if it cannot be used; None if all are 1
    indices: np.ndarray | None  # B: where each run starts, as step·n_envs + env; None if the buffer doesn't tell


class ReplayBatch(NamedTuple):
    """Replayed steps as tensors, one per row."""

    observations: Any
    """As the env gave them."""
    actions: Any
    """Each one's column in ``now.q_values``: (n,), or (n, components) where Q is a sum over components."""
    rewards: Any
    """As the env gave them."""
    discounts: Any
    """γ, or 0 where the episode has terminated."""
    next_observations: Any
    """The final observation where the episode has ended."""
    targets: Any
    """``r + discount·V(s')``, with the soft value of the target network."""


def is_stock(buffer: ReplayBuffer) -> bool:
    return plain_class(buffer) in (ReplayBuffer, DictReplayBuffer)


def write_step(
    buffer: ReplayBuffer,
    observations: np.ndarray,
    next_observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    dones: np.ndarray,
    infos: list[dict],
) -> None:
    """``add`` for a plain ``ReplayBuffer``, straight from a VecEnv's results and without SB3's copies."""
    position = buffer.pos
    if observations.ndim < buffer.observations.ndim - 1:
        observations, next_observations = observations[:, None], next_observations[:, None]
    buffer.observations[position] = observations
    buffer.next_observations[position] = next_observations
    if len(actions) == actions.ndim == 1 and not dones[0]:  # Single numbers are written several times sooner.
        buffer.actions[position, 0, 0], buffer.rewards[position, 0] = actions[0], rewards[0]
        buffer.dones[position, 0] = buffer.timeouts[position, 0] = 0.0
    else:
        buffer.actions[position], buffer.rewards[position] = actions.reshape(buffer.n_envs, -1), rewards
        buffer.dones[position], buffer.timeouts[position] = dones, 0
        for index in ended(dones):
            if (final := infos[index].get("terminal_observation")) is not None:
                buffer.next_observations[position, index] = final
            cut = infos[index].get("TimeLimit.truncated", False)
            buffer.timeouts[position, index] = buffer.handle_timeout_termination and cut
    buffer.pos = (position + 1) % buffer.buffer_size
    buffer.full = buffer.full or buffer.pos == 0


def mark_idle(buffer: Any, position: int, envs: np.ndarray) -> None:
    """Keep steps that only reset their env out of the loss. The mark is a timeout that is not the end of an episode."""
    if not is_stock(buffer):
        raise ValueError(
            f"{plain_class(buffer).__name__} would sample the steps in which this VectorEnv only resets. Use the stock "
            "buffer, or a vector env with autoreset_mode=AutoresetMode.SAME_STEP."
        )
    buffer.timeouts[position, envs], buffer.has_idle_steps = 1, True


def has_arrays(buffer: Any) -> bool:
    """Whether a buffer keeps its steps where SB3's do. A custom one need not."""
    fields = (getattr(buffer, name, None) for name in ("observations", "rewards", "dones", "timeouts"))
    return all(isinstance(array, np.ndarray) for field in fields for array in arrays_of(field))


def newest(buffer: ReplayBuffer, n_steps: float, normalizer: VecNormalize | None) -> Steps:
    """The last ``n_steps`` steps, or an evenly spaced sample if they are very many."""
    stored = buffer.size() * buffer.n_envs
    count = int(min(max(n_steps, 1), stored))
    rows = (buffer.pos * buffer.n_envs - 1 - np.linspace(0, count - 1, min(count, 10_000)).astype(np.int64)) % stored
    real = _take(buffer.timeouts, rows) <= _take(buffer.dones, rows)
    rows = rows[real] if real.any() else rows
    rewards, terminated = _take(buffer.rewards, rows), _take(buffer.dones, rows) > _take(buffer.timeouts, rows)
    # Pictures are not measured, and would be costly to gather.
    observations = map_arrays(
        lambda part: None if part[0, 0].size > MOST_FEATURES else _take(part, rows), buffer.observations
    )
    return Steps(observations, rewards if normalizer is None else normalizer.normalize_reward(rewards), terminated)


def sample(
    buffer: ReplayBuffer,
    size: int,
    n_steps: int,
    gamma: float,
    normalizer: VecNormalize | None,
    rng: np.random.Generator | None,
    first: Any = None,
) -> Transitions:
    """Draw ``size`` runs of ``n_steps`` steps. A custom buffer draws its own, of one step.

    Without ``rng``, they are the ones that SB3's ``sample`` would draw, from NumPy's global generator. ``first``
    are rows to start from, in place of any draw.
    """
    if not is_stock(buffer):
        return _sample_custom(buffer, size, gamma, normalizer)

    # Rows count through the buffer step by step and, within a step, env by env.
    n_envs, capacity = buffer.n_envs, buffer.buffer_size * buffer.n_envs
    stored = buffer.size() * n_envs
    # With optimize_memory_usage, the newest next observation has overwritten the oldest step's observation.
    skipped = n_envs if buffer.optimize_memory_usage and buffer.full else 0
    if first is not None:
        rows = first
    elif rng is None:
        rows = first = np.random.randint((stored - skipped) // n_envs, size=size) * n_envs + np.random.randint(
            n_envs, size=size
        )
    else:
        rows = first = (rng.random(size) * (stored - skipped)).astype(np.int64)
    if skipped:
        rows = first = (first + buffer.pos * n_envs + skipped) % capacity
    if n_steps > 1:
        rows = (first + n_envs * np.arange(n_steps)[:, None]).reshape(-1) % stored

    observations, rewards = _take(buffer.observations, rows), _take(buffer.rewards, rows)
    dones, timeouts = _take(buffer.dones, rows), _take(buffer.timeouts, rows)
    if buffer.optimize_memory_usage:
        # The observation after a reset has overwritten the final one, so a time limit has no state to bootstrap from.
        next_observations, usable = _take(buffer.observations, (rows + n_envs) % capacity), timeouts == 0
    else:
        next_observations, usable = _take(buffer.next_observations, rows), None
        if hasattr(buffer, "has_idle_steps"):
            usable = timeouts <= dones
    follows = None
    if n_steps > 1:
        # A reset between two calls of `learn` leaves no mark in `dones`, so the observations must agree too.
        follows = (dones[:-size] == 0) & (rows[size:] // n_envs != buffer.pos % buffer.size())
        for after, before in zip(arrays_of(observations), arrays_of(next_observations), strict=True):
            follows &= (after[size:] == before[:-size]).reshape(len(follows), -1).all(axis=1)
        observations = select_rows(observations, slice(size))
    if normalizer is not None:
        observations, next_observations = map(normalizer.normalize_obs, (observations, next_observations))
        rewards = normalizer.normalize_reward(rewards)
    discounts = (dones <= timeouts) * np.float32(gamma)
    return _assemble(buffer, rows, observations, rewards, discounts, next_observations, usable, follows)


def interleaved(even: Transitions, odd: Transitions) -> Transitions:
    """The single steps of two samples in turn. The first may be longer by one."""
    sizes = len(even.rewards), len(odd.rewards)
    order = np.argsort(np.concatenate([np.arange(size) for size in sizes]), kind="stable")

    def mixed(name: str) -> Any:
        both = [getattr(sample, name) for sample in (even, odd)]
        if (given := next((one for one in both if one is not None), None)) is None or name == "indices":
            return None
        # Missing masks allow everything, and missing weights are 1.
        both = [
            np.ones((n, *given.shape[1:]), given.dtype) if one is None else one
            for n, one in zip(sizes, both, strict=True)
        ]
        return map_arrays(lambda *arrays: np.concatenate(arrays)[order], *both)

    return Transitions._make(map(mixed, Transitions._fields))


def _sample_custom(buffer: ReplayBuffer, size: int, gamma: float, normalizer: VecNormalize | None) -> Transitions:
    # SB3's samples don't say which rows they are. To find their masks, the buffer gets row numbers for actions.
    stored, masked = buffer.actions, hasattr(buffer, "forbidden")
    try:
        buffer.actions = _row_numbers(buffer.buffer_size, buffer.n_envs) if masked else stored
        data = buffer.sample(size, env=normalizer)
    finally:
        buffer.actions = stored
    discounts = (1 - data.dones) * (gamma if data.discounts is None else data.discounts)
    observations, next_observations, actions, rewards, discounts = (
        map_arrays(lambda tensor: tensor.cpu().numpy(), field)
        for field in (data.observations, data.next_observations, data.actions, data.rewards, discounts)
    )
    fields = observations, rewards.ravel(), discounts.ravel(), next_observations
    if masked:
        return _assemble(buffer, actions.ravel().astype(np.int64), *fields)
    return Transitions(observations, None, _as_actions(buffer, actions), *fields[1:], None, None, None, None)


@lru_cache(maxsize=1)
def _row_numbers(n_steps: int, n_envs: int) -> np.ndarray:
    return np.arange(n_steps * n_envs).reshape(n_steps, n_envs, 1)


def _take(arrays: Observations, rows: np.ndarray) -> Observations:
    if isinstance(arrays, dict):
        return {key: _take(array, rows) for key, array in arrays.items()}
    return arrays.take(rows) if arrays.ndim == 2 else arrays.reshape(-1, *arrays.shape[2:]).take(rows, axis=0)


def _as_actions(buffer: ReplayBuffer, columns: np.ndarray) -> np.ndarray:
    if isinstance(buffer.action_space, spaces.Discrete):
        return columns[:, 0].astype(np.int64, copy=False)
    return columns.astype(np.float32 if isinstance(buffer.action_space, spaces.Box) else np.int64, copy=False)


def _assemble(
    buffer: Any,
    rows: np.ndarray,
    observations: Observations,
    rewards: np.ndarray,
    discounts: np.ndarray,
    next_observations: Observations,
    usable: np.ndarray | None = None,
    follows: np.ndarray | None = None,
) -> Transitions:
    size = len(rows) - (0 if follows is None else len(follows))
    masks = next_masks = None
    if hasattr(buffer, "forbidden"):
        allowed = ~_take(buffer.forbidden, rows)
        masks, next_masks = allowed[:size, 0], allowed[:, 1]
        known = next_masks.any(axis=1)
        next_masks[~known] = True
        known |= discounts == 0
        usable = known if usable is None else usable & known
    if usable is not None and follows is not None:
        follows = follows & usable[size:]
    weights = None if usable is None else usable[:size].astype(np.float32)
    actions = _as_actions(buffer, _take(buffer.actions, rows))
    return Transitions(
        observations, masks, actions, rewards, discounts, next_observations, next_masks, follows, weights, rows[:size]
    )
