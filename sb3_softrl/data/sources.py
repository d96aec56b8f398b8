"""The two ways to step a VecEnv. Each writes a step's results into rows that it is given, and returns the infos."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from numbers import Real
from traceback import walk_tb
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_softrl.agent.masks import layers_of
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.mismatches import check_finite, check_layout, check_whole
from sb3_softrl.common.observations import Observations, as_batch, map_arrays
from sb3_softrl.common.structures import is_nested, leaves_of
from sb3_softrl.common.vec_normalize import observation_moments
from sb3_softrl.data.vector_env import VectorEnvAdapter

Infos = Sequence[dict[str, Any]]

_IMMUTABLE = (int, float, str, np.number, np.bool_, type(None))
_LARGEST = float(np.finfo(np.float32).max)
_OURS = ("sb3_softrl.data.", "stable_baselines3.", "gymnasium.")
_NAME = "The env's observation"


def source_for(env: VecEnv) -> "DirectSource | WrappedSource":
    return DirectSource(env) if _is_plain_dummy(env) else WrappedSource(env)


def _is_plain_dummy(env: Any) -> bool:
    stock = type(env) is DummyVecEnv and not {"step", "step_wait"} & set(vars(env))
    return stock and not is_nested(env.observation_space)


class DirectSource:
    """Steps the envs of a ``DummyVecEnv``.

    That class makes deep copies that take longer than a small env's step. It also cuts the fractions off an observation
    in silence, and loses the final observation of an env that reuses its array.
    """

    def __init__(self, env: Any) -> None:
        self._dummy, self._envs, self._space = env, list(enumerate(env.envs)), env.observation_space
        self._keys = None if env.keys == [None] else env.keys
        self._size = None if self._keys else env.buf_obs[None][0].size
        self._whole = self._space.dtype.kind != "f" if self._keys is None else False
        self._sizes = {
            path[0]: (int(np.prod(one.shape)), one.dtype.kind != "f") for path, one in leaves_of(self._space) if path
        }
        #: The envs for which the next step is a reset and no transition.
        self.resetting = None
        #: Whether someone reads every step's infos, and whether they may keep or change them.
        self.detailed = self.lent = False
        #: Whether the last step may have ended an episode, told of one, or given a bad reward.
        self.eventful = False

    def step(self, actions: Any, observations: Observations, rewards: np.ndarray, ends: np.ndarray) -> Infos:
        infos, self.eventful = self._dummy.buf_infos, False
        for index, env in self._envs:
            observation, reward, terminated, truncated, info = env.step(actions[index])
            rewards[index] = reward
            if info and self.lent:
                info = {key: item if isinstance(item, _IMMUTABLE) else deepcopy(item) for key, item in info.items()}
            if terminated or truncated:
                ends[index] = self.eventful = True
                if observation is not None and (truncated or getattr(observation, "size", 0) == 1):
                    self._check(observation)
                final = observation.copy() if type(observation) is np.ndarray else deepcopy(observation)
                info = {**info, "TimeLimit.truncated": truncated and not terminated, "terminal_observation": final}
                observation, self._dummy.reset_infos[index] = env.reset()
            else:
                if "episode" in info or not abs(reward) < _LARGEST:
                    self.eventful = True
                if self.detailed:
                    info = {**info, "TimeLimit.truncated": False}
            infos[index] = info
            try:
                if self._keys:
                    for key, (size, whole) in self._sizes.items():
                        if getattr(part := observation[key], "size", 1) != size or (whole and _is_float(part)):
                            self._check(observation)
                        observations[key][index] = part
                else:
                    if getattr(observation, "size", 1) != self._size or (self._whole and _is_float(observation)):
                        self._check(observation)
                    observations[index] = observation
            except (LookupError, TypeError, ValueError):
                self._check(observation)
                raise
        return infos.copy() if self.detailed else infos

    def _check(self, observation: Any) -> None:
        check_layout(_NAME, self._space, observation)
        check_whole(_NAME, self._space, observation)


class _StandIn:
    """Takes the place of a ``DummyVecEnv`` under its wrappers, during one step."""

    def __init__(self, env: Any) -> None:
        self._dummy, self.source = env, DirectSource(env)
        self.source.detailed = True

    def step_wait(self) -> tuple[Any, ...]:
        dummy = self._dummy
        observations = map_arrays(np.empty_like, dummy.buf_obs.get(None, dummy.buf_obs))
        rewards, ends = np.empty(dummy.num_envs, np.float32), np.zeros(dummy.num_envs, bool)
        infos = self.source.step(dummy.actions, observations, rewards, ends)
        check_finite("observation", observations)  # before a wrapper takes it into its statistics
        if self.source.eventful:
            check_finite("reward", rewards)
            for index in ends.nonzero()[0].tolist():
                check_finite("final observation", as_batch(infos[index]["terminal_observation"]), index)
        return observations, rewards, ends, infos

    def step_async(self, actions: Any) -> None:
        self._dummy.actions = actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dummy, name)


def _is_float(value: Any) -> bool:
    return type(value) is not int and np.asarray(value).dtype.kind == "f"


class WrappedSource:
    """Steps any other VecEnv through its own ``step``."""

    eventful = True

    def __init__(self, env: VecEnv) -> None:
        *wrappers, inner = layers_of(env)
        self._env, self._normalizer = env, unwrap_vec_normalize(env)
        self._adapter = inner if isinstance(inner, VectorEnvAdapter) else None
        self._innermost = wrappers[-1] if wrappers else None
        self._direct = _StandIn(inner) if wrappers and _is_plain_dummy(inner) else None
        # Straight under VecNormalize, a bad number is found before it gets into the statistics.
        self._guarded = None if self._direct is not None and self._normalizer is self._innermost else self._normalizer
        self.detailed = self.lent = False

    @property
    def resetting(self) -> np.ndarray | None:
        return self._adapter.resetting if self._adapter is not None and self._adapter.resetting.any() else None

    def step(self, actions: Any, observations: Observations, rewards: np.ndarray, ends: np.ndarray) -> Infos:
        if self._env is self._adapter and not self.lent:
            results = self._adapter.step_lazily(actions)
        elif self._guarded is None:
            results = self._step_wrappers(actions)
        else:
            with checked_statistics(self._guarded):
                results = self._step_wrappers(actions)
                check_finite("reward", self._guarded.old_reward)
        given, rewards[:], ends[:], infos = results
        if self._direct is None:
            layer = self._env if self._normalizer is None else self._normalizer.venv
            check_whole(_NAME, layer.observation_space, given if self._normalizer is None else self._normalizer.old_obs)
        map_arrays(lambda row, part: row.__setitem__(..., part), observations, given)
        return infos

    def _step_wrappers(self, actions: Any) -> Any:
        if self._direct is None:
            return self._env.step(actions)
        wrapper: Any = self._innermost
        dummy, wrapper.venv, self._direct.source.lent = wrapper.venv, self._direct, self.lent
        try:
            return self._env.step(actions)
        finally:
            wrapper.venv = dummy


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


@contextmanager
def naming_bad_rewards() -> Iterator[None]:
    """A reward that is no number fails in a Monitor or in a source, with NumPy's words. A check would slow steps."""
    try:
        yield
    except (TypeError, ValueError) as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        reward = frame.f_locals.get("reward", 0.0) if frame.f_code.co_name in ("step", "step_wait") else 0.0
        if (
            isinstance(reward, Real)
            or getattr(reward, "ndim", 1) == 0
            or not frame.f_globals["__name__"].startswith(_OURS)
        ):
            raise
        raise ValueError(
            f"The env's reward must be one number, got {reward!r}. Return a weighted sum of several, or put the others "
            "into info and give them limits."
        ) from error


def seat(model: Any, env: Any, learns: bool = False) -> list[Any]:
    """Make the model its own opponent, wherever the env is a ``SelfPlay`` that has none. Returns those games."""
    if games := sys.modules.get("sb3_softrl.envs.self_play"):  # Importing that package brings most of SciPy.
        inner = layers_of(env)[-1]
        envs = getattr(inner.env.unwrapped if isinstance(inner, VectorEnvAdapter) else inner, "__dict__", {}).get(
            "envs"
        )
        singles = [one for one in envs if isinstance(one, gym.Env)] if isinstance(envs, list) else []
        return games.take_seats(model, singles, getattr(unwrap_vec_normalize(env), "norm_obs", False), learns)
    return []


def name_of(env: VecEnv) -> str:
    """The env's id, or else its class, for a message."""
    with suppress(Exception):  # Not every VecEnv can answer.
        if env.has_attr("spec") and (spec := env.get_attr("spec", 0)[0]):
            return spec.id
    inner = layers_of(env)[-1]
    if isinstance(inner, VectorEnvAdapter):
        return type(inner.env.unwrapped).__name__
    return type(inner.envs[0].unwrapped if isinstance(inner, DummyVecEnv) else inner).__name__
