"""Dict and Tuple spaces, nested to any depth, as lists of their parts."""

from collections.abc import Collection, Iterator
from typing import Any

from gymnasium import spaces

Path = tuple[Any, ...]


def is_composite(space: Any) -> bool:
    return isinstance(space, spaces.Dict | spaces.Tuple)


def leaves_of(space: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """The plain spaces within a space, in its order, each with the keys and indices that lead to it."""
    if not is_composite(space):
        return [(path, space)]
    items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [leaf for key, part in items for leaf in leaves_of(part, (*path, key))]


def nest(space: Any, leaves: Iterator[Any]) -> Any:
    """Dicts and tuples like the space's, around these values."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, leaves) for key, part in space.items()}
    return tuple(nest(part, leaves) for part in space) if isinstance(space, spaces.Tuple) else next(leaves)


def leaf_at(value: Any, path: Path) -> Any:
    return leaf_at(value[path[0]], path[1:]) if path else value


def key_of(path: Path) -> str:
    return "/".join(map(str, path))


def has_box(space: Any) -> bool:
    return any(isinstance(leaf, spaces.Box) for _, leaf in leaves_of(space))


def is_nested(space: Any) -> bool:
    """Whether SB3's policies need it as :func:`unnested_space`."""
    return isinstance(space, spaces.Tuple) or (is_composite(space) and any(map(is_composite, space.values())))


def unnested_space(space: Any) -> spaces.Dict:
    """One Dict, with keys like ``"arm/0"``."""
    parts = [(key_of(path), leaf) for path, leaf in leaves_of(space)]
    if len(dict(parts)) < len(parts):
        raise ValueError(f"Two parts of {space} have the same key once the levels are joined by '/'; rename one")
    return spaces.Dict(parts)


def unnested(observation: Any, keys: Collection[str], path: Path = ()) -> dict[str, Any]:
    """An observation, or a batch, under the ``keys`` of such a Dict. One that has them already stays as it is."""
    if (path and key_of(path) in keys) or not isinstance(observation, dict | tuple | list):
        return {key_of(path): observation}
    items = observation.items() if isinstance(observation, dict) else enumerate(observation)
    return {key: leaf for step, part in items for key, leaf in unnested(part, keys, (*path, step)).items()}
