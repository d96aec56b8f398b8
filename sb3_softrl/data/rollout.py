"""What an on-policy collector hands to the update."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer

from sb3_softrl.common.observations import Observations, in_shape_of, map_arrays
from sb3_softrl.engines.interface import PolicyEngine, RolloutBatch
from sb3_softrl.engines.sequences import Sequences, order_of

_FIELDS = ("observations", "actions", "log_probs", "values", "advantages", "returns")
_SAMPLED = ("observations", "actions", "old_log_prob", "old_values", "advantages", "returns")


class Rollout(NamedTuple):
    """T steps of N envs, as NumPy arrays whose first two axes are (T, N)."""

    observations: Observations
    """As the env gave them."""
    actions: np.ndarray
    """As the policy drew them: counted from 0, and neither clipped nor squashed."""
    masks: np.ndarray | None
    """True where both the env and the prior allow an action; ``None`` if they allow all."""
    rewards: np.ndarray
    """As the env gave them. The rollout buffer's also hold ``−τ·log(π/prior)``, and the value at a time limit."""
    episode_starts: np.ndarray
    """1 where a step is the first of its episode."""
    episode_ends: np.ndarray
    """True where it is the last."""
    terminated: np.ndarray
    """True where it is the last, and not by a time limit."""
    idle: np.ndarray | None
    """True where a ``VectorEnv`` only reset an env, so that the step is not learned from; ``None`` if it never did."""
    old_params: np.ndarray
    """The distribution that each action was drawn from: its logits, or its mean followed by log σ."""
    memory: np.ndarray | None = None
    """What a recurrent policy held before each step."""


def flatten(arrays: Observations) -> Observations:
    """(T, N, ...) as (T·N, ...), without a copy."""
    return map_arrays(lambda array: array.reshape(-1, *array.shape[2:]), arrays)


def unflatten(arrays: Observations, n_envs: int) -> Observations:
    return map_arrays(lambda array: array.reshape(-1, n_envs, *array.shape[1:]), arrays)


def steps_of(
    rollout: Rollout | None, buffer: RolloutBuffer, engine: PolicyEngine, used: np.ndarray | None = None
) -> RolloutBatch:
    """One row per step, or per step that ``used``, (T, N), marks.

    What SB3's buffer has a field for is read from it, since a callback or a custom buffer may have changed that.
    ``rollout`` is ``None`` for a buffer that something else has filled.
    """
    masks, params = (None, None) if rollout is None else (rollout.masks, rollout.old_params)
    if rollout is not None and rollout.idle is not None:
        used = ~rollout.idle if used is None else used & ~rollout.idle
    fields: list[Any] = [getattr(buffer, name) for name in _FIELDS]
    order: Any = flatten
    memory = None if rollout is None else rollout.memory
    if engine.memory_shape and memory is None:
        raise ValueError("A recurrent policy can train only on the rollout that it has just collected")
    if _draws_its_own(buffer):
        if masks is not None or used is not None or memory is not None:
            raise ValueError(
                f"rollout_buffer_class={type(buffer).__name__} draws its samples in its own way, so they cannot be "
                "matched with action masks, a memory, a VectorEnv's reset steps, or the episodes of REINFORCE on "
                "several envs"
            )
        samples, params = next(buffer.get(None)), None
        fields = [map_arrays(lambda tensor: tensor.cpu().numpy(), getattr(samples, name)) for name in _SAMPLED]
    elif buffer.generator_ready:  # `get` has been called, and has flattened the arrays env by env.
        fields, order = [*fields[:2], *(field.reshape(-1) for field in fields[2:])], buffer.swap_and_flatten
    else:
        fields = [flatten(field) for field in fields]
    observations, actions = in_shape_of(buffer.observation_space, fields[0]), engine.family.from_buffer(fields[1])
    masks = None if masks is None else order(masks)
    if memory is not None:
        observations = Sequences(observations, order(memory), order(order_of(memory)).reshape(-1))
    params = engine.params(observations, masks) if params is None else order(params)
    batch = RolloutBatch(observations, actions, masks, params, *fields[2:])
    return batch if used is None else batch.rows(order(used).reshape(-1))


def _draws_its_own(buffer: RolloutBuffer) -> bool:
    kind, stock = type(buffer), DictRolloutBuffer if isinstance(buffer, DictRolloutBuffer) else RolloutBuffer
    return kind.get is not stock.get or kind._get_samples is not stock._get_samples
