"""Writing and sampling SB3's replay buffers, with masks and with runs of consecutive steps."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.agent.batches import Steps
from sb3_softrl.common.observations import Observations, arrays_of, in_shape_of, map_arrays, select_rows
from sb3_softrl.data.collector import Record

# From steps to the rewards that are learned from.
RewardsOf = Callable[[Steps], np.ndarray] | None
# At most about this many numbers of observations are gathered to measure their units.
_MEASURED = 2**24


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
    info: dict[str, np.ndarray]  # B


def plain_class(buffer: ReplayBuffer) -> type:
    """Its class, or the stock one that it only adds masks to."""
    return getattr(type(buffer), "plain", type(buffer))


def is_stock(buffer: ReplayBuffer) -> bool:
    return plain_class(buffer) in (ReplayBuffer, DictReplayBuffer)


def write_step(buffer: Any, observations: Any, following: Any, actions: np.ndarray, rewards: np.ndarray) -> None:
    """``add`` for a plain ``ReplayBuffer`` and a step that ends no episode, without SB3's copies."""
    position = buffer.pos
    if observations.ndim < buffer.observations.ndim - 1:
        observations, following = observations[:, None], following[:, None]
    buffer.observations[position], buffer.next_observations[position] = observations, following
    if len(actions) == actions.ndim == 1:  # Single numbers are written several times sooner.
        buffer.actions[position, 0, 0], buffer.rewards[position, 0] = actions[0], rewards[0]
        buffer.dones[position, 0] = buffer.timeouts[position, 0] = 0.0
    else:
        buffer.actions[position], buffer.rewards[position] = actions.reshape(buffer.n_envs, -1), rewards
        buffer.dones[position] = buffer.timeouts[position] = 0
    buffer.pos = (position + 1) % buffer.buffer_size
    buffer.full = buffer.full or buffer.pos == 0


def write_further(buffer: Any, position: int, record: Record, step: int) -> None:
    """Give a step that was just added at ``position`` its masks and the numbers of its info."""
    if buffer.pos == position and buffer.buffer_size > 1:  # The buffer has turned the step down.
        return
    kept = (record.masks or record.info) and not is_stock(buffer)
    if kept and not np.array_equal(buffer.actions[position].ravel(), record.actions[step].ravel()):
        raise ValueError(
            f"{type(buffer).__name__}.add does not store a step at `pos`, so it cannot be given its masks or its info"
        )
    for key, values in record.info.items():
        buffer.info_values[key][position] = values[step]
    if record.masks:
        row = buffer.forbidden[position]
        row[:, 0], row[:, 1] = ~record.masks[step], ~record.masks[step + 1]
        for env in record.ends[step].nonzero()[0].tolist():  # There, the next masks belong to the new episode.
            row[env, 1] = ~record.finals[step, env].mask
    elif hasattr(buffer, "forbidden"):
        buffer.forbidden[position] = False


def replace_idle(buffer: Any, position: int, envs: np.ndarray, rng: np.random.Generator) -> None:
    """Each env has a place in each row. Where a step only reset its env, a copy of any earlier step takes it."""
    if not is_stock(buffer):
        raise ValueError(
            f"{plain_class(buffer).__name__} would sample the steps in which this VectorEnv only resets. Use the stock "
            "buffer, or a vector env with autoreset_mode=AutoresetMode.SAME_STEP."
        )
    if buffer.optimize_memory_usage:  # The place holds the final observation. A time limit is not learned from.
        buffer.timeouts[position, envs] = 1
        return
    size, count = buffer.size(), envs.sum()
    sources = (position - 1 - rng.integers(max(size - 1, 1), size=count)) % size, rng.integers(len(envs), size=count)
    for name in (
        "observations",
        "next_observations",
        "actions",
        "rewards",
        "dones",
        "timeouts",
        "forbidden",
        "info_values",
    ):
        for array in arrays_of(getattr(buffer, name, {})):
            array[position, envs] = array[sources]


def keep_info(buffer: Any, keys: Any) -> None:
    """Give a buffer a place for these numbers of each step's info."""
    if missing := [key for key in keys if key not in getattr(buffer, "info_values", ())]:
        if buffer.size():
            raise ValueError(f"info[{missing[0]!r}] is needed, but the steps in the replay buffer or dataset lack it")
        buffer.info_values = {key: np.zeros((buffer.buffer_size, buffer.n_envs), np.float32) for key in keys}


def draw_rows(buffer: ReplayBuffer, size: int, rng: np.random.Generator) -> np.ndarray:
    """Rows count through the buffer step by step and, within a step, env by env."""
    n_envs = buffer.n_envs
    if not (buffer.optimize_memory_usage and buffer.full):
        return (rng.random(size) * (buffer.size() * n_envs)).astype(np.int64)
    # The newest next observation has overwritten the oldest step's observation.
    rows = (rng.random(size) * (buffer.buffer_size - 1) * n_envs).astype(np.int64)
    return (rows + (buffer.pos + 1) * n_envs) % (buffer.buffer_size * n_envs)


def newest_rows(buffer: ReplayBuffer, n_steps: float) -> np.ndarray:
    """Those of the last ``n_steps`` steps, or an evenly spaced sample if they are very many."""
    stored, width = buffer.size() * buffer.n_envs, sum(int(np.prod(shape)) for shape in arrays_of(buffer.obs_shape))
    count = int(min(max(n_steps, 1), stored))
    taken = min(count, 10_000, max(_MEASURED // width, 256))
    return (buffer.pos * buffer.n_envs - 1 - np.linspace(0, count - 1, taken).astype(np.int64)) % stored


def read(
    buffer: ReplayBuffer,
    first: np.ndarray,
    n_steps: int,
    gamma: float,
    normalizer: VecNormalize | None,
    rewards_of: RewardsOf = None,
) -> Transitions:
    """The runs of ``n_steps`` steps from the rows ``first`` on. A custom buffer draws as many single steps itself."""
    size, n_envs, rows = len(first), buffer.n_envs, first
    if not is_stock(buffer):
        return _sample_custom(buffer, size, gamma, normalizer, rewards_of)
    if n_steps > 1:
        rows = (first + n_envs * np.arange(n_steps)[:, None]).reshape(-1) % (buffer.size() * n_envs)
    observations, rewards = _take(buffer.observations, rows), buffer.rewards.take(rows)
    dones, timeouts = buffer.dones.take(rows), buffer.timeouts.take(rows)
    if buffer.optimize_memory_usage:
        # The observation after a reset has overwritten the final one, so a time limit has no state to bootstrap from.
        following = _take(buffer.observations, (rows + n_envs) % (buffer.buffer_size * n_envs))
        usable = timeouts == 0
    else:
        following, usable = _take(buffer.next_observations, rows), None
    follows = None
    if n_steps > 1:
        # A reset between two calls of `learn` leaves no mark in `dones`, so the observations must agree too.
        follows = (dones[:-size] == 0) & (rows[size:] // n_envs != buffer.pos % buffer.size())
        for after, before in zip(arrays_of(observations), arrays_of(following), strict=True):
            follows &= (after[size:] == before[:-size]).reshape(len(follows), -1).all(axis=1)
    if normalizer is not None:
        observations, following = map(normalizer.normalize_obs, (observations, following))
        rewards = normalizer.normalize_reward(rewards)
    goes_on = dones <= timeouts
    fields = observations, _take(buffer.actions, rows), rewards, following, goes_on, goes_on * np.float32(gamma)
    return _assemble(buffer, rows, *fields, rewards_of, usable, follows)


def summed(runs: Transitions) -> Transitions:
    """Each run as one step, with the discounted sum of its rewards. It stops where the next step does not follow."""
    if runs.follows is None:
        return runs
    size = len(runs.rewards) - len(runs.follows)
    last, rewards, discounts = np.arange(size), runs.rewards[:size], runs.discounts[:size]
    for step, follows in enumerate(np.logical_and.accumulate(runs.follows.reshape(-1, size)), 1):
        rows = slice(step * size, (step + 1) * size)
        rewards, last = rewards + follows * discounts * runs.rewards[rows], last + size * follows
        discounts = np.where(follows, discounts * runs.discounts[rows], discounts)
    fields = {"actions": runs.actions[:size], "next_observations": select_rows(runs.next_observations, last)}
    return runs._replace(rewards=rewards, discounts=discounts, follows=None, **fields)


def interleaved(even: Transitions, odd: Transitions) -> Transitions:
    """The single steps of two samples in turn. The first may be longer by one."""
    sizes = len(even.rewards), len(odd.rewards)
    order = np.argsort(np.concatenate([np.arange(size) for size in sizes]), kind="stable")

    def mixed(name: str) -> Any:
        both = [getattr(sample, name) for sample in (even, odd)]
        if (given := next((one for one in both if one is not None), None)) is None or name == "indices":
            return None
        if name == "info":
            return {}
        # Missing masks allow everything, and missing weights are 1.
        both = [
            np.ones((n, *given.shape[1:]), given.dtype) if one is None else one
            for n, one in zip(sizes, both, strict=True)
        ]
        return map_arrays(lambda *arrays: np.concatenate(arrays)[order], *both)

    return Transitions._make(map(mixed, Transitions._fields))


def _sample_custom(
    buffer: ReplayBuffer, size: int, gamma: float, normalizer: VecNormalize | None, rewards_of: RewardsOf
) -> Transitions:
    # SB3's samples don't say which rows they are. To find their other fields, the buffer gets row numbers for actions.
    stored, numbered = buffer.actions, hasattr(buffer, "forbidden") or hasattr(buffer, "info_values")
    try:
        buffer.actions = _row_numbers(buffer.buffer_size, buffer.n_envs) if numbered else stored
        data = buffer.sample(size, env=normalizer)
    finally:
        buffer.actions = stored
    discounts = (1 - data.dones) * (gamma if data.discounts is None else data.discounts)
    observations, following, actions, rewards, dones, discounts = (
        map_arrays(lambda tensor: tensor.cpu().numpy(), field)
        for field in (data.observations, data.next_observations, data.actions, data.rewards, data.dones, discounts)
    )
    rows: Any = actions.ravel().astype(np.int64) if numbered else None
    fields = observations, _take(stored, rows) if numbered else actions, rewards.ravel(), following, dones.ravel() == 0
    return _assemble(buffer, rows, *fields, discounts.ravel(), rewards_of)


@lru_cache(maxsize=1)
def _row_numbers(n_steps: int, n_envs: int) -> np.ndarray:
    return np.arange(n_steps * n_envs).reshape(n_steps, n_envs, 1)


def _take(arrays: Observations, rows: np.ndarray) -> Observations:
    if isinstance(arrays, dict):
        return {key: _take(array, rows) for key, array in arrays.items()}
    return arrays.take(rows) if arrays.ndim == 2 else arrays.reshape(-1, *arrays.shape[2:]).take(rows, axis=0)


def _assemble(
    buffer: Any,
    rows: Any,
    observations: Observations,
    actions: np.ndarray,
    rewards: np.ndarray,
    following: Observations,
    goes_on: np.ndarray,
    discounts: np.ndarray,
    rewards_of: RewardsOf,
    usable: np.ndarray | None = None,
    follows: np.ndarray | None = None,
) -> Transitions:
    size, space = len(rewards) - (0 if follows is None else len(follows)), buffer.action_space
    actions = actions[:, 0] if isinstance(space, spaces.Discrete) else actions
    actions = actions.astype(np.float32 if isinstance(space, spaces.Box) else np.int64, copy=False)
    info = _take(buffer.info_values, rows) if hasattr(buffer, "info_values") else {}
    if rewards_of is not None:
        here, there = (in_shape_of(buffer.observation_space, one) for one in (observations, following))
        rewards = rewards_of(Steps(here, actions, rewards, there, ~goes_on, info))
    masks = next_masks = None
    if hasattr(buffer, "forbidden"):
        allowed = ~_take(buffer.forbidden, rows)
        masks, next_masks = allowed[:size, 0], allowed[:, 1]
        known = next_masks.any(axis=1)
        next_masks[~known] = True
        known |= discounts == 0
        usable = known if usable is None else usable & known
    if follows is not None:
        observations, info, rows = (select_rows(one, slice(size)) for one in (observations, info, rows))
        follows = follows if usable is None else follows & usable[size:]
    weights = None if usable is None else usable[:size].astype(np.float32)
    return Transitions(
        observations, masks, actions, rewards, discounts, following, next_masks, follows, weights, rows, info
    )
