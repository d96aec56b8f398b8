"""Which spaces an algorithm can work in, with errors that say what to use instead."""

import numpy as np
from gymnasium import spaces

_OBSERVATIONS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ON_POLICY = "KLPPO, TRPO, SoftPG or REINFORCE"
_USERS = {
    spaces.Box: f"SoftQL, {_ON_POLICY}",
    spaces.Discrete: f"SoftDQN, {_ON_POLICY}",
    spaces.MultiDiscrete: _ON_POLICY,
    spaces.MultiBinary: _ON_POLICY,
}


def check_spaces(
    algorithm: str, observation_space: spaces.Space, action_space: spaces.Space, supported: tuple[type, ...]
) -> None:
    if not isinstance(action_space, supported):
        users = next((names for kind, names in _USERS.items() if isinstance(action_space, kind)), None)
        advice = f"use {users}" if users else "wrap the env so that its actions are Box, Discrete or MultiDiscrete"
        raise ValueError(f"{algorithm} does not support the action space {action_space}; {advice}")
    if isinstance(action_space, spaces.Box) and not np.isfinite([action_space.low, action_space.high]).all():
        raise ValueError(f"A continuous action space must have a finite lower and upper bound, got {action_space}")
    if isinstance(action_space, spaces.Box) and action_space.dtype.kind != "f":
        raise ValueError(f"A Box action space must hold floats, got {action_space}; use MultiDiscrete for integers")
    if isinstance(action_space, spaces.MultiDiscrete | spaces.MultiBinary) and len(action_space.shape) != 1:
        raise ValueError(f"Multi-dimensional {action_space} action space is not supported; flatten it")
    for part in observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]:
        if not isinstance(part, _OBSERVATIONS) or (isinstance(part, spaces.MultiDiscrete) and len(part.shape) != 1):
            raise ValueError(
                f"{algorithm} does not support the observation space {observation_space}; "
                "wrap the env in gymnasium.wrappers.FlattenObservation"
            )
