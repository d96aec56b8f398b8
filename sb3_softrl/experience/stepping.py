"""Stepping a VecEnv for a collector: masks, checks for bad numbers, and no work that nobody will look at."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations, as_batch, map_arrays
from sb3_softrl.experience.vector_env import VectorEnvAdapter
from sb3_softrl.policies.masks import layers_of, mask_source, read_masks
from sb3_softrl.storage.normalizer import observation_moments

Step = tuple[Observations, np.ndarray, np.ndarray, list[dict[str, Any]]]

_PASSIVE = {
    f"{callbacks.__name__}.{name}"
    for name in (
        "CallbackList",
        "CheckpointCallback",
        "EvalCallback",
        "EveryNTimesteps",
        "ProgressBarCallback",
        "StopTrainingOnMaxEpisodes",
        "StopTrainingOnNoModelImprovement",
        "StopTrainingOnRewardThreshold",
    )
} | {"sb3_contrib.common.maskable.callbacks.MaskableEvalCallback"}


def is_passive(callback: Any) -> bool:
    """Whether a callback is known to leave the model alone and to read no per-step tensors from ``locals``.

    That holds for SB3's stock callbacks, and for any that sets ``softrl_passive = True``.
    """
    kind = type(callback)
    if kind is callbacks.ConvertCallback:
        return is_absent(callback)
    if not getattr(callback, "softrl_passive", f"{kind.__module__}.{kind.__name__}" in _PASSIVE):
        return False
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return all(is_passive(child) for child in [*children, *getattr(callback, "callbacks", ())] if child is not None)


def is_absent(callback: Any) -> bool:
    """Whether this is what SB3 makes of ``callback=None``, which need not be told of each step."""
    return type(callback) is callbacks.ConvertCallback and callback.callback is None


def ended(dones: np.ndarray) -> Sequence[int]:
    """The envs whose episode has just ended. On most steps there are none."""
    flags = dones.tolist()
    return [index for index, done in enumerate(flags) if done] if any(flags) else ()


def check_finite(quantity: str, batch: Observations, first_env: int = 0) -> None:
    """Raise if a batch, with one row per env, holds a NaN or an infinity."""
    if isinstance(batch, dict):
        for key, array in batch.items():
            check_finite(f"{quantity} {key!r}", array, first_env)
    # A sum is the quickest test, in Python for a few numbers. It can overflow, so the exact one has the last word.
    elif batch.dtype.kind == "f" and not math.isfinite(
        sum(batch.ravel().tolist()) if batch.size < 32 else np.vdot(batch, batch)
    ):
        bad = np.argwhere(~np.isfinite(batch))
        if len(bad):
            raise NonFiniteError(f"The {quantity} from env {first_env + bad[0][0]} is {batch[tuple(bad[0])]}")


@contextmanager
def checked_statistics(normalizer: VecNormalize | None) -> Iterator[None]:
    """Around a step or a reset. VecNormalize clips an infinity and takes a NaN into its statistics, so its input is
    checked, and a bad one is undone."""
    moments = [] if normalizer is None else [normalizer.ret_rms, *observation_moments(normalizer).values()]
    before = [vars(one).copy() for one in moments]  # An update makes new arrays, so the old ones need no copy.
    try:
        yield
        if normalizer is not None:
            check_finite("observation", normalizer.old_obs)
    except NonFiniteError:
        for one, state in zip(moments, before, strict=True):
            vars(one).update(state)
        raise


class Stepper:
    """Steps one VecEnv.

    :param parts: The layout of a mask; empty where actions cannot be masked.
    """

    def __init__(self, env: VecEnv, parts: Sequence[slice]) -> None:
        self.env = env
        self._ask_masks = mask_source(env)
        self.masked = self._ask_masks is not None
        self.parts = parts
        #: The envs whose episode the last step ended.
        self.ended: Sequence[int] = ()
        #: The envs for which the last step was a reset and no transition, if there were any.
        self.idle: np.ndarray | None = None
        self._adapter = inner if isinstance(inner := layers_of(env)[-1], VectorEnvAdapter) else None
        self._normalizer = unwrap_vec_normalize(env)
        self._foreign = any(not type(layer).__module__.startswith("stable_baselines3.") for layer in layers_of(env))
        self._plain = type(env) is DummyVecEnv and env.keys == [None] and not {"step", "step_wait"} & set(vars(env))

    def masks(self) -> np.ndarray | None:
        """The masks of the envs' current states."""
        if self._ask_masks is None:
            return None
        masks = self._ask_masks()
        if len(masks) > 1 and len({np.shape(mask) for mask in masks}) > 1:
            raise ValueError(f"The envs' action_masks() differ in shape: {[np.shape(mask) for mask in masks]}")
        return read_masks(masks, self.parts, self.env.num_envs, "The env's action_masks()")

    def step(self, actions: np.ndarray, passive: bool) -> Step:
        """Step, and stop the run at the first number that is not finite."""
        if self._adapter is not None:
            self.idle = self._adapter.resetting if self._adapter.resetting.any() else None
        if self._normalizer is not None:
            with checked_statistics(self._normalizer):
                observations, rewards, dones, infos = self.env.step(actions)
                check_finite("reward", self._normalizer.old_reward)
        elif passive and self._plain:
            observations, rewards, dones, infos = self._step_plain(actions)
        else:
            observations, rewards, dones, infos = self.env.step(actions)
        if self._foreign:  # It may give lists, flags that are numbers, or arrays that it overwrites at its next step.
            observations, rewards, dones = map_arrays(np.array, observations), np.array(rewards), np.array(dones, bool)
        check_finite("reward", rewards)
        check_finite("observation", observations)
        self.ended = ended(dones)
        for index in self.ended:
            final = infos[index].get("terminal_observation")
            if final is not None:
                check_finite("final observation", as_batch(final), index)
        return observations, rewards, dones, infos

    def _step_plain(self, actions: np.ndarray) -> Step:
        """What a ``DummyVecEnv`` does, without its deep copies, which take longer than a small env's step."""
        env: Any = self.env
        observations, rewards, dones, infos = env.buf_obs[None], env.buf_rews, env.buf_dones, env.buf_infos
        for index, one in enumerate(env.envs):
            observation, rewards[index], terminated, truncated, info = one.step(actions[index])
            infos[index] = info = {**info, "TimeLimit.truncated": truncated and not terminated}
            dones[index] = done = terminated or truncated
            if done:
                info["terminal_observation"] = np.array(observation)
                observation, env.reset_infos[index] = one.reset()
            observations[index] = observation
        return observations.copy(), rewards.copy(), dones.copy(), infos.copy()


def name_of(env: VecEnv) -> str:
    """The env's id, or else its class, for a message."""
    with suppress(Exception):  # Not every VecEnv can answer.
        if env.has_attr("spec") and (spec := env.get_attr("spec", 0)[0]):
            return spec.id
    inner = layers_of(env)[-1]
    if isinstance(inner, VectorEnvAdapter):
        return type(inner.env.unwrapped).__name__
    return type(inner.envs[0].unwrapped if isinstance(inner, DummyVecEnv) else inner).__name__
