"""Stepping a VecEnv for a collector: masks, checks for bad numbers, and no work that nobody will look at."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common import callbacks
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_softrl.agent.masks import layers_of, mask_source, read_masks
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.mismatches import Ranges, check_layout
from sb3_softrl.common.observations import Observations, as_batch, map_arrays
from sb3_softrl.common.structures import is_nested
from sb3_softrl.common.vec_normalize import observation_moments
from sb3_softrl.data.vector_env import LazyInfos, VectorEnvAdapter

Step = tuple[Observations, np.ndarray, np.ndarray, list[dict[str, Any]]]

_IMMUTABLE = (int, float, str, np.number, np.bool_, type(None))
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
    if len(dones) > 16:
        return dones.nonzero()[0].tolist()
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


def _snapshot(observation: Any) -> Any:
    return observation.copy() if type(observation) is np.ndarray else deepcopy(observation)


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
        known = "stable_baselines3.", VectorEnvAdapter.__module__
        self._foreign = any(not type(layer).__module__.startswith(known) for layer in layers_of(env))
        stock = type(inner) is DummyVecEnv and not {"step", "step_wait"} & set(vars(inner))
        stock = stock and not is_nested(inner.observation_space)
        self._dummy: Any = inner if stock else None
        self._buffer = inner.buf_obs.get(None) if stock else None
        self.ranges = Ranges(env.observation_space)
        #: Whether a network will see the observation at which an episode terminates.
        self.reads_finals = False
        # So few numbers that Python adds them up sooner than NumPy.
        self._few = None if self._buffer is None or self._buffer.size > 64 or self.ranges else self._buffer.reshape(-1)
        # Straight under VecNormalize, a bad number is found before it gets into the statistics.
        direct = self._normalizer is not None and self._normalizer.venv is self._dummy
        self._guarded = None if direct else self._normalizer
        #: Whether it is a bare ``DummyVecEnv`` whose observations are small arrays.
        self.is_plain = env is self._dummy and self._buffer is not None and self._buffer[0].size <= 512
        #: Whether the last step's infos may tell of an episode.
        self.reported = True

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
        if self.env is self._dummy:
            return self._step_dummy(actions, passive)
        if self._adapter is not None:
            self.idle = self._adapter.resetting if self._adapter.resetting.any() else None
        if self.env is self._adapter and passive:
            observations, rewards, dones, infos = self._adapter.step_lazily(actions)
        elif self._guarded is None:
            observations, rewards, dones, infos = self._step_wrappers(actions, passive)
        else:
            with checked_statistics(self._guarded):
                observations, rewards, dones, infos = self._step_wrappers(actions, passive)
                check_finite("reward", self._guarded.old_reward)
        if self._foreign:  # It may give lists, flags that are numbers, or arrays that it overwrites at its next step.
            observations, rewards, dones = map_arrays(np.array, observations), np.array(rewards), np.array(dones, bool)
        self.ended, self.reported = ended(dones), True
        return self.checked(observations, rewards, dones, infos)

    def checked(
        self, observations: Observations, rewards: np.ndarray, dones: np.ndarray, infos: Any, outermost: bool = True
    ) -> Step:
        check_finite("reward", rewards)
        check_finite("observation", observations)
        # Under a wrapper, the inner env's observations come here too, and they have another space.
        ranges = self.ranges if outermost and self.ranges else None
        if ranges:
            ranges.check("The env's observation", observations)
        for index in self.ended:
            if (final := infos[index].get("terminal_observation")) is not None:
                check_finite("final observation", as_batch(final), index)
                if ranges and (self.reads_finals or infos[index].get("TimeLimit.truncated")):
                    ranges.check("The env's final observation", as_batch(final))
        return observations, rewards, dones, infos

    def _step_wrappers(self, actions: np.ndarray, passive: bool) -> Step:
        if (dummy := self._dummy) is None:
            return self.env.step(actions)
        try:
            dummy.step_wait = lambda: self._step_dummy(dummy.actions, passive)
            return self.env.step(actions)
        finally:
            vars(dummy).pop("step_wait", None)

    def _step_dummy(self, actions: np.ndarray, passive: bool) -> Step:
        """What a ``DummyVecEnv`` does, without its deep copies, which take longer than a small env's step."""
        env, self.ended, self.reported = self._dummy, (), not passive
        observations, rewards, dones, infos = self._buffer, env.buf_rews, env.buf_dones, env.buf_infos
        for index, one in enumerate(env.envs):
            observation, rewards[index], terminated, truncated, info = one.step(actions[index])
            if info:
                self.reported = self.reported or "episode" in info
                if not passive:  # A callback may keep it, or change it.
                    info = {key: item if isinstance(item, _IMMUTABLE) else deepcopy(item) for key, item in info.items()}
            dones[index] = done = terminated or truncated
            if done:
                self.ended, self.reported = [*self.ended, index], True
                observation = self.conclude(index, observation, terminated, truncated, info)
            else:
                infos[index] = {**info, "TimeLimit.truncated": False}
            try:
                if observations is None:
                    env._save_obs(index, observation)
                else:
                    observations[index] = observation
            except (LookupError, TypeError, ValueError):
                self.check_layout(observation)
                raise
        observations = map_arrays(np.ndarray.copy, env.buf_obs) if observations is None else observations.copy()
        step = observations, rewards.copy(), dones.copy(), infos.copy()
        if self._few is None or self.ended or not math.isfinite(sum(self._few.tolist(), sum(rewards.tolist()))):
            return self.checked(*step, outermost=self.env is env)
        return step

    def check_layout(self, observation: Any) -> None:
        check_layout("The env's observation", self._dummy.observation_space, observation)

    def conclude(self, index: int, observation: Any, terminated: bool, truncated: bool, info: dict[str, Any]) -> Any:
        """Write a ``DummyVecEnv``'s info for one env's step, and reset it if need be. Returns what it observes next."""
        env = self._dummy
        env.buf_infos[index] = info = {**info, "TimeLimit.truncated": truncated and not terminated}
        if terminated or truncated:
            if self._buffer is not None and getattr(observation, "size", 0) == 1:  # NumPy would spread it out.
                self.check_layout(observation)
            info["terminal_observation"] = _snapshot(observation)
            observation, env.reset_infos[index] = env.envs[index].reset()
        return observation

    def report(self, update_info_buffer: Callable[[Any, np.ndarray], None], infos: Any, dones: np.ndarray) -> None:
        """Call SB3's method that keeps the episodes' returns. Lazy infos tell of none but those that have ended."""
        if not isinstance(infos, LazyInfos):
            update_info_buffer(infos, dones)
        elif self.ended:
            update_info_buffer([infos[index] for index in self.ended], dones[dones])


def name_of(env: VecEnv) -> str:
    """The env's id, or else its class, for a message."""
    with suppress(Exception):  # Not every VecEnv can answer.
        if env.has_attr("spec") and (spec := env.get_attr("spec", 0)[0]):
            return spec.id
    inner = layers_of(env)[-1]
    if isinstance(inner, VectorEnvAdapter):
        return type(inner.env.unwrapped).__name__
    return type(inner.envs[0].unwrapped if isinstance(inner, DummyVecEnv) else inner).__name__
