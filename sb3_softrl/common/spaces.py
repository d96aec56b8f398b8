"""Which spaces an algorithm can work in, with errors that say what to use instead."""

from gymnasium import spaces

from sb3_softrl.common.structures import leaves_of

_PLAIN = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ON_POLICY = "KLPPO, TRPO, SoftPG or REINFORCE"
_USERS = {
    spaces.Box: f"SoftAC, SoftQL, {_ON_POLICY}",
    spaces.Discrete: f"SoftDQN, {_ON_POLICY}",
    spaces.MultiDiscrete: f"SoftDQN, {_ON_POLICY}",
    spaces.MultiBinary: _ON_POLICY,
    spaces.Dict: _ON_POLICY,
    spaces.Tuple: _ON_POLICY,
}


def check_spaces(
    algorithm: str, observation_space: spaces.Space, action_space: spaces.Space, supported: tuple[type, ...]
) -> None:
    if not isinstance(action_space, supported):
        users = next((names for kind, names in _USERS.items() if isinstance(action_space, kind)), None)
        advice = f"use {users}" if users else "wrap the env so that its actions are Box, Discrete or MultiDiscrete"
        raise ValueError(f"{algorithm} does not support the action space {action_space}; {advice}")
    if not (leaves := leaves_of(action_space)):
        raise ValueError(f"The action space {action_space} is empty")
    for _, space in leaves:
        if not isinstance(space, _PLAIN):
            raise ValueError(f"The parts of an action must be Box, Discrete, MultiDiscrete or MultiBinary, got {space}")
        if isinstance(space, spaces.Box) and space.dtype.kind == "b":
            raise ValueError(f"A Box action space must hold numbers, got {space}; use MultiBinary for flags")
        if isinstance(space, spaces.Box) and not space.is_bounded():
            raise ValueError(f"A continuous action space must have a finite lower and upper bound, got {space}")
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and len(space.shape) != 1:
            raise ValueError(f"Multi-dimensional {space} action space is not supported; flatten it")
    check_observation_space(observation_space)


def check_observation_space(space: spaces.Space) -> None:
    parts = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
    for key, part in parts.items():
        if isinstance(part, _PLAIN) and not (isinstance(part, spaces.MultiDiscrete) and len(part.shape) != 1):
            continue
        if type(part).__module__.startswith("minigrid."):
            wrapper = "minigrid.wrappers.FlatObsWrapper"
        elif _flattens(part):
            wrapper = "gymnasium.wrappers.FlattenObservation"
        elif len(parts) > 1:
            wrapper = f"gymnasium.wrappers.FilterObservation, with filter_keys that leave out {key!r}"
        else:
            wrapper = "gymnasium.wrappers.TransformObservation, with a function that gives an array"
        where = "" if key is None else f" under the key {key!r}"
        raise ValueError(f"The observation space {part}{where} is not supported; wrap the env in {wrapper}")


def _flattens(space: spaces.Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:
        return False


def same_observations(one: spaces.Space, other: spaces.Space) -> bool:
    """A Box with no bounds, as the observations of a table have, says nothing against another Box of its shape."""
    boxes = [space for space in (one, other) if isinstance(space, spaces.Box)]
    unbounded = any(not (box.bounded_below.any() or box.bounded_above.any()) for box in boxes)
    return one == other or (len(boxes) == 2 and one.shape == other.shape and unbounded)
