"""Limits on the sizes in a config. They lie far above real use, and spare a slip the wait for memory to run out."""

import math
from collections.abc import Iterator
from typing import Any

from sb3_softrl.experiments.config.keywords import to_number
from sb3_softrl.experiments.errors import ExperimentError

MAX_ENVS = 10_000

_LIMITS = {"n_envs": MAX_ENVS, "n_particles": 10**5, "n_steps": 10**9, "buffer_size": 10**10}
_MAX_REPLAY_BATCH = 10**7  # an on-policy batch is never larger than its rollout
_MAX_FRAMES = 10_000
_STACK_KEYS = ("frame_stack", "n_stack", "stack_size")

_SAFE_FRAMES = 256
_SAFE_WRAPPERS = 32
_SAFE_LIMITS = {"screen_size": 256, "frame_skip": 1000, "noop_max": 1000}
_SAFE_ENV_ARGUMENT = 10**6


def _numbers(value: Any, key: object = None) -> Iterator[tuple[Any, float]]:
    """Each number in ``value``, however it is spelled, with the key above it."""
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _numbers(item, name)
    elif isinstance(number := to_number(value), int | float):
        yield key, number


def _check(name: str, value: Any, limit: float) -> None:
    if isinstance(value, int | float) and value > limit:
        raise ExperimentError(f"{name} is {value:,}, above the limit of {limit:,}; lower {name}")


def _check_frames(config: dict[str, Any], limit: int) -> None:
    """Stacks of stacks multiply."""
    stacking = {key: config.get(key) for key in ("env_wrapper", "vec_env_wrapper", "frame_stack")}
    stacks = [(key, size) for key, size in _numbers(stacking) if key in _STACK_KEYS and size > 1]
    frames = math.prod(int(min(size, 2**63)) for _, size in stacks[:100])
    _check(" × ".join(dict.fromkeys(key for key, _ in stacks)), frames, limit)


def check_sizes(config: dict[str, Any], replays: bool) -> None:
    """:param replays: Whether the algorithm draws its batches from a replay buffer."""
    for key, limit in (_LIMITS | {"batch_size": _MAX_REPLAY_BATCH} if replays else _LIMITS).items():
        _check(key, config.get(key), limit)
    _check("stats_window_size", config.get("stats_window_size"), _LIMITS["n_steps"])
    _check_frames(config, _MAX_FRAMES)


def check_untrusted_sizes(config: dict[str, Any]) -> None:
    """Refuse what would take long to build, in the env keys of a config that came with a stranger's model."""
    wrappers = [*config.get("env_wrapper", []), *config.get("vec_env_wrapper", [])]
    _check("the number of wrappers", len(wrappers), _SAFE_WRAPPERS)
    _check_frames(config, _SAFE_FRAMES)
    for key, number in _numbers(wrappers):
        _check(key, number, _SAFE_LIMITS.get(key, math.inf))
    for key, number in _numbers(config.get("env_kwargs")):  # any of them may be a size
        if _SAFE_ENV_ARGUMENT < number < math.inf:
            raise ExperimentError(f"env_kwargs has {key}={number:,}; if you trust it, pass it in --env-kwargs")


def memory_advice(config: dict[str, Any]) -> str:
    """The sizes to look at when memory has run out, largest first."""
    sizes = [(key, config[key]) for key in (*_LIMITS, "batch_size", "frame_stack") if type(config.get(key)) is int]
    named = [f"{key} ({size:,})" for key, size in sorted(sizes, key=lambda pair: -pair[1]) if size > 1]
    return f"lower {', '.join(named)} or the sizes in policy_kwargs" if named else "lower the sizes in policy_kwargs"
