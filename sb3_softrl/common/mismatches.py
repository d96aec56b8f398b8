"""Saying how an observation differs from its space."""

import math
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations
from sb3_softrl.common.structures import leaves_of


class SpaceError(ValueError):
    """An observation does not fit its space."""


def check_layout(name: str, space: Any, observation: Any) -> None:
    """Raise unless one observation has the space's keys, and as many numbers under each."""
    if isinstance(space, spaces.Dict):
        check_keys(name, space, observation)
        for key, part in space.items():
            check_layout(f"{name}, under {key!r},", part, observation[key])
    elif observation is None or np.size(observation) != np.prod(space.shape):
        found = "is None" if observation is None else f"has the shape {np.shape(observation)}"
        raise SpaceError(f"{name} {found}, but its space has the shape {space.shape}")


def check_finite(quantity: str, batch: Observations, first_env: int = 0) -> None:
    """Raise if a batch, with one row per env, holds a NaN or an infinity."""
    if isinstance(batch, dict):
        for key, array in batch.items():
            check_finite(f"{quantity} {key!r}", array, first_env)
    elif batch.dtype.kind == "O":
        numbers = [cell if cell is None or isinstance(cell, Real) else 0 for cell in batch.flat]
        check_finite(quantity, np.array(numbers, float).reshape(batch.shape), first_env)
    # A sum is the quickest test, in Python for a few numbers. It can overflow, so the exact one has the last word.
    elif batch.dtype.kind == "f" and not math.isfinite(
        sum(batch.ravel().tolist()) if batch.size < 32 else np.vdot(batch, batch)
    ):
        bad = np.argwhere(~np.isfinite(batch))
        if len(bad):
            raise NonFiniteError(f"The {quantity} from env {first_env + bad[0][0]} is {batch[tuple(bad[0])]}")


def check_whole(name: str, space: Any, observation: Any) -> None:
    """Raise if the space holds integers where one observation, or a batch, has a fraction that would be cut off."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            check_whole(f"{name}, under {key!r},", part, observation[key])
    elif space.dtype.kind != "f" and (values := np.asarray(observation)).dtype.kind == "f" and (values % 1 != 0).any():
        raise SpaceError(
            f"{name} is {values[values % 1 != 0][0]}, which lies outside its space, {space}, whose dtype holds only "
            "integers. Round it, or declare a Box of float32"
        )


def check_keys(name: str, space: Any, observation: Any) -> None:
    if not (isinstance(observation, dict) and space.keys() <= observation.keys()):
        found = f"the keys {list(observation)}" if isinstance(observation, dict) else f"a {type(observation).__name__}"
        raise SpaceError(f"{name} must be a dict with the keys {list(space)}, got {found}")


class Ranges:
    """The values that the Discrete and MultiDiscrete parts of an observation may take."""

    def __init__(self, space: Any) -> None:
        self.parts = [
            (
                path,
                leaf,
                np.ravel(leaf.start),
                np.ravel(leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)),
            )
            for path, leaf in leaves_of(space)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]

    def __bool__(self) -> bool:
        return bool(self.parts)

    def check(self, name: str, batch: Any) -> None:
        for path, leaf, low, stop in self.parts:
            values = batch[path[0]] if path else batch
            if values.size == 1 and low[0] <= (one := values.item()) < stop[0] and one % 1 == 0:
                continue
            rows = values.reshape(-1, len(low))
            inside = (rows >= low) & (rows < stop)
            if rows.dtype.kind in "fO":
                inside &= rows % 1 == 0
            if not inside.all():
                where, value = f", under {path[0]!r}," if path else "", values[inside.all(axis=1).argmin()]
                raise SpaceError(f"{name}{where} is {value}, which lies outside its space, {leaf}")
