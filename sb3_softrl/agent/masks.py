"""Action masks in sb3-contrib's layout: one flag per choice, with the dimensions of an action side by side."""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

# The key under which an env reports the mask of the state at which a time limit cut its episode.
FINAL_MASK = "final_action_mask"
# The key under which a Dict observation holds its own mask, as in PettingZoo.
MASK = "action_mask"
# These play a model in their variable `env`, and know nothing of masks. `EvalCallback` calls the first.
_EVALUATIONS = {("stable_baselines3.common.evaluation", "evaluate_policy"), ("rl_zoo3.enjoy", "enjoy")}


def layers_of(env: VecEnv) -> list[Any]:
    """A VecEnv and what it wraps, from the outside in."""
    inner = getattr(env, "__dict__", {}).get("venv")
    return [env] if inner is None else [env, *layers_of(inner)]


def mask_source(env: VecEnv) -> Callable[[], Any] | None:
    """What gives one mask per env: a method of the VecEnv or of a wrapper around it, or else that of each env."""
    for inner in layers_of(env):
        if callable(getattr(type(inner), "action_masks", None)):
            return inner.action_masks
    try:
        if not env.has_attr("action_masks"):
            return None
        # Fetching a method from a subprocess would pickle its whole env.
        found = env.env_method if isinstance(inner, SubprocVecEnv) else env.get_attr("action_masks", 0)[0]
    except Exception:
        if type(inner) in (DummyVecEnv, SubprocVecEnv):
            raise
        return None  # SB3 never asks, so many VecEnvs can only reset and step, and each fails here in its own way.
    if isinstance(found, np.ndarray | list | tuple):
        raise TypeError(f"The env's action_masks must be a method that returns the mask, got {found!r}")
    if callable(found) and type(env) is DummyVecEnv:  # Looking a method up takes longer than most take to run.
        methods = env.get_attr("action_masks")
        return lambda: [method() for method in methods]
    return partial(env.env_method, "action_masks") if callable(found) else None


def masks_of_evaluation() -> Any:
    """For a ``predict`` that needs masks and got none: those of the env in which SB3 is evaluating it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("step", "reset"):  # The env asks for an opponent's move.
            break
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _EVALUATIONS:
            if source := mask_source(frame.f_locals["env"]):
                return source()
            break
    raise ValueError(
        "This model was trained with action masks, and without them it may take a forbidden action. Pass "
        "action_masks= to predict, or give the env a method action_masks(). If all are allowed, pass all as true."
    )


def read_masks(
    masks: Any, parts: Sequence[slice], n_rows: int, name: str = "action_masks", may_be_empty: bool = False
) -> np.ndarray:
    """Check masks for ``n_rows`` observations and return them as (n_rows, width) booleans. One mask serves all."""
    if not parts:
        raise ValueError(f"{name} needs discrete actions, but the action space is a Box")
    width = parts[-1].stop
    array = np.asarray(masks)
    if array.dtype != bool:
        if not ((array == 0) | (array == 1)).all():
            raise ValueError(f"{name} must hold booleans, or 0 and 1, got {masks!r}")
        array = array.astype(bool)
    if array.shape != (n_rows, width):
        square = (len(parts), width // len(parts)) if width % len(parts) == 0 else (width,)
        if array.shape not in ((width,), square, (1, width), (n_rows, *square), (n_rows, 1, width)):
            raise ValueError(f"{name} must have the shape ({width},) or ({n_rows}, {width}), got {array.shape}")
        array = np.broadcast_to(array.reshape(-1, width), (n_rows, width))
    if not may_be_empty:
        require_a_choice(array, parts, f"{name} allows no action")
    return array


def has_mask(space: Any) -> bool:
    return isinstance(space, gym.spaces.Dict) and MASK in space.spaces


def observed_masks(observations: Any, parts: Sequence[slice]) -> Any:
    """Those in a batch of arrays or tensors, if any. VecNormalize keeps a flag's sign, and frames stack last."""
    if not (parts and isinstance(observations, dict) and MASK in observations):
        return None
    flags, width = observations[MASK].reshape(observations[MASK].shape[0], -1), parts[-1].stop
    if flags.shape[1] % width:
        raise ValueError(f"observation[{MASK!r}] must have {width} flags, one for each choice, got {flags.shape[1]}")
    return flags[:, -width:] > 0


def with_observed(
    masks: np.ndarray | None, observations: Any, parts: Sequence[slice], idle: Any = None
) -> np.ndarray | None:
    """What both ``masks`` and the observations' own allow. ``idle`` marks the rows whose action is ignored."""
    if (observed := observed_masks(observations, parts)) is None:
        return masks
    if idle is not None:
        observed[idle] = True
    require_a_choice(
        both := observed if masks is None else observed & masks, parts, f"observation[{MASK!r}] allows no action"
    )
    return both


def require_a_choice(masks: np.ndarray, parts: Sequence[slice], complaint: str) -> None:
    possible = np.logical_or.reduceat(masks, [part.start for part in parts], axis=1)
    if not possible.all():
        dimension, row = np.argwhere(~possible.T)[0]
        where = f" in dimension {dimension}" if len(parts) > 1 else ""
        raise ValueError(f"{complaint}{where} for observation or env {row}")


class RecordFinalMask(gym.Wrapper):
    """Reports the mask at a time limit, which a VecEnv's automatic reset would otherwise hide."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, FINAL_MASK: np.array(self.env.get_wrapper_attr("action_masks")())}
        return observation, reward, terminated, truncated, info
