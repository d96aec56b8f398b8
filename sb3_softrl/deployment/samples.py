"""Made-up inputs for an agent, on which it is traced and checked."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.agent import Agent
from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.masks import MASK, observed_masks
from sb3_softrl.agent.q_actions import Combinations
from sb3_softrl.common.observations import Observations
from sb3_softrl.common.vec_normalize import observation_moments

ROWS = 128
# Bounds beyond this say nothing about where observations lie.
_LARGE_BOUND = 1e6


def sample_observations(agent: Agent) -> Observations:
    """The same raw batch at each call."""
    rng, space, normalizer = np.random.default_rng(0), agent.observation_space, agent.vec_normalizer
    moments = {} if normalizer is None else observation_moments(normalizer)
    if isinstance(space, spaces.Dict):
        batch = {key: _sample(part, moments.get(key), rng) for key, part in space.items()}
        if agent.parts and MASK in batch:  # Each row allows a choice of every part.
            flags = rng.random((ROWS, batch[MASK][0].size)) > 0.5
            for part in agent.parts:
                flags[np.arange(ROWS), rng.integers(part.start, part.stop, ROWS) - agent.parts[-1].stop] = True
            batch[MASK] = flags.reshape(batch[MASK].shape).astype(batch[MASK].dtype)
        return batch
    return _sample(space, moments.get(""), rng)


def sample_masks(agent: Agent, observations: Observations) -> np.ndarray:
    """Random masks that each leave an action which the prior allows."""
    rng, family = np.random.default_rng(1), agent.family
    params = agent.params(observations, observed_masks(observations, agent.parts))
    draws = np.where(params > FORBIDDEN / 2, rng.random(params.shape), -1)
    kept = np.stack([part.start + draws[:, part].argmax(axis=1) for part in family.parts], axis=1)
    masks = rng.random((ROWS, agent.parts[-1].stop)) > 0.5
    np.put_along_axis(masks, family.mask_columns[kept[:, 0]] if isinstance(family, Combinations) else kept, True, 1)
    return masks


def sample_state(agent: Agent) -> tuple[np.ndarray, ...]:
    """A recurrent policy's hidden and cell states; nothing for any other."""
    if not agent.memory_shape:
        return ()
    _, layers, size = agent.memory_shape
    return tuple(np.random.default_rng(2).uniform(-1, 1, (2, layers, ROWS, size)).astype(np.float32))


def _sample(space: Any, moments: Any, rng: np.random.Generator) -> np.ndarray:
    """A batch from where observations are likely to lie. ``space.sample`` would advance the space's generator."""
    shape = (ROWS, *space.shape)
    if not isinstance(space, spaces.Box):
        sizes = 2 if isinstance(space, spaces.MultiBinary) else space.nvec if space.shape else space.n
        return (getattr(space, "start", 0) + rng.integers(sizes, size=shape)).astype(space.dtype)
    if space.dtype == np.uint8:  # Images are large, and so drawn without a detour through floats.
        return rng.integers(space.low, space.high, shape, np.uint8, endpoint=True)
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    # Each row has its own size, from a tenth to beyond where a normaliser clips.
    noise = rng.standard_normal(shape) * np.geomspace(0.1, 10, ROWS).reshape(-1, *[1] * len(space.shape))
    if moments is None:
        bounded = (low > -_LARGE_BOUND) & (high < _LARGE_BOUND)
        uniform = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        batch = np.where(bounded, uniform, np.clip(0, low, high) + noise)
    else:
        batch = moments.mean + np.sqrt(moments.var) * noise
    return (batch if space.dtype.kind == "f" else batch.round()).clip(low, high).astype(space.dtype)
