"""The one loop from any kind of env into declared fields. Resets, final observations and masks are settled here."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.masks import FINAL_MASK, has_mask, mask_source, observed_masks, read_masks, with_observed
from sb3_softrl.common.errors import InfoError
from sb3_softrl.common.mismatches import Ranges, check_finite
from sb3_softrl.common.observations import Observations, as_batch, count_rows, map_arrays
from sb3_softrl.data.sources import Infos, source_for

# From the envs' observations and masks to the actions to keep, and the same as the envs take them.
Act = Callable[[Observations, Any], tuple[np.ndarray, Any]]


class Final(NamedTuple):
    """How an episode ended."""

    terminated: bool
    observation: Any  # None if the env does not tell
    mask: Any  # It allows nothing if it is not known, and is None if the env has no masks.


class Record:
    """Consecutive steps of N envs. An array's first two axes are (steps, N), and it grows when it is full."""

    def __init__(self, first: Observations, capacity: int, info_keys: Sequence[str] = ()) -> None:
        shape = capacity, count_rows(first)
        #: Before each step, and after the last. After an episode's end it is the next episode's first.
        self.observations = map_arrays(_starting_with(capacity), first)
        self.rewards, self.ends = np.zeros(shape, np.float32), np.zeros(shape, bool)
        self.info = {key: np.zeros(shape, np.float32) for key in info_keys}
        self.actions: list[np.ndarray] = []
        self.n_steps = 0
        #: Like the observations, if the env has any.
        self.masks: list[np.ndarray] = []
        #: By step and env.
        self.finals: dict[tuple[int, int], Final] = {}
        #: By step, the envs that it only reset. It is no transition of theirs.
        self.idle: dict[int, np.ndarray] = {}

    def rows(self) -> Iterator[tuple[Observations, np.ndarray, np.ndarray]]:
        """For each step in turn, the places for the observations after it, its rewards and its ends."""
        while True:
            start, stop, stored = self.n_steps, len(self.rewards), self.observations
            seen = stored[start + 1 :] if type(stored) is np.ndarray else map(self.seen, range(start + 1, stop + 1))
            yield from zip(seen, self.rewards[start:], self.ends[start:], strict=False)
            for name in ("observations", "rewards", "ends", "info"):
                doubled = map_arrays(lambda one: np.concatenate([one, np.zeros_like(one)]), getattr(self, name))
                setattr(self, name, doubled)

    def seen(self, step: int) -> Observations:
        """The observations before a step."""
        stored = self.observations
        return stored[step] if type(stored) is np.ndarray else {key: part[step] for key, part in stored.items()}

    def next_observations(self) -> Observations:
        """After each step, with the final observation where an episode has ended."""
        following = map_arrays(lambda part: part[1 : self.n_steps + 1].copy(), self.observations)
        for place, final in self.finals.items():
            if final.observation is not None:
                map_arrays(lambda part, one, at=place: part.__setitem__(at, one), following, final.observation)
        return following

    def real_rows(self) -> np.ndarray:
        """Those that are transitions, as step·N + env."""
        real = np.ones((self.n_steps, self.rewards.shape[1]), bool)
        for step, envs in self.idle.items():
            real[step] = ~envs
        return np.flatnonzero(real)


def _starting_with(capacity: int) -> Callable[[np.ndarray], np.ndarray]:
    def allocate(first: np.ndarray) -> np.ndarray:
        rows = np.empty((capacity + 1, *first.shape), first.dtype)
        rows[0] = first
        return rows

    return allocate


class Collector:
    """Steps one VecEnv, and stops at the first number that is not finite or not in its space.

    :param parts: The layout of a mask; empty where actions cannot be masked.
    :param reads_finals: Whether a network will see the observation at which an episode terminates.
    """

    def __init__(self, env: VecEnv, parts: Sequence[slice], reads_finals: bool = False) -> None:
        self.env, self._parts, self._reads_finals = env, parts, reads_finals
        self._source, self._ask_masks, self._ranges = source_for(env), mask_source(env), Ranges(env.observation_space)
        #: Whether the env has masks outside its observations, and whether it has any.
        self.asks_masks = self._ask_masks is not None
        self.masked = self.asks_masks or (bool(parts) and has_mask(env.observation_space))
        #: Is told of each step whose info has been kept.
        self.on_info: Callable[[Record, int], None] | None = None
        # Of the last step: what the envs were given and gave, and the envs whose episode it ended.
        self.played: Any = None
        self.results: tuple[Observations, np.ndarray, np.ndarray, Infos]
        self.ended: Sequence[int] = ()
        #: Whether that step's infos may tell of an episode.
        self.eventful = False

    def run(self, record: Record, act: Act, detailed: bool = False, lent: bool = False) -> Iterator[int]:
        """Take steps for as long as the caller asks, and yield the index of each once it is in the record.

        :param detailed: Someone reads the infos of every step, and not only of those that end an episode.
        :param lent: They may keep or change what is in them.
        """
        source, now, masks = self._source, record.seen(0), self._masks(record, record.seen(0))
        source.detailed, source.lent = detailed or lent, lent
        # So few numbers that Python adds them up sooner than NumPy.
        few = type(now) is np.ndarray and now.size < 32 and not self._ranges
        step_envs, keeps_info, isfinite = source.step, bool(record.info), math.isfinite
        for step, (following, rewards, ends) in enumerate(record.rows()):
            actions, self.played = act(now, masks)
            record.actions.append(actions)
            if (idle := source.resetting) is not None:
                record.idle[step] = idle
            infos = step_envs(self.played, now := following, rewards, ends)
            self.results = now, rewards, ends, infos
            if eventful := source.eventful:
                check_finite("reward", rewards)
            if not (few and isfinite(sum(now.ravel().tolist()))):
                check_finite("observation", now)
                self._ranges.check("The env's observation", now)
            self.eventful, self.ended = eventful, ends.nonzero()[0].tolist() if eventful else ()
            for env in self.ended:
                record.finals[step, env] = self._final(env, infos[env])
            if keeps_info:
                self._keep_info(record, step, infos)
                if self.on_info:
                    self.on_info(record, step)
            if masks is not None:
                masks = self._masks(record, now)
            record.n_steps = step + 1
            yield step

    def _masks(self, record: Record, observations: Observations) -> np.ndarray | None:
        if not self.masked:
            return None
        masks: Any = None
        if self._ask_masks is not None:
            masks = self._ask_masks()
            if len(masks) > 1 and len({np.shape(mask) for mask in masks}) > 1:
                raise ValueError(f"The envs' action_masks() differ in shape: {[np.shape(mask) for mask in masks]}")
            masks = read_masks(masks, self._parts, self.env.num_envs, "The env's action_masks()")
        record.masks.append(with_observed(masks, observations, self._parts, self._source.resetting))  # type: ignore[arg-type]
        return record.masks[-1]

    def _final(self, env: int, info: dict[str, Any]) -> Final:
        observation, cut, mask = info.get("terminal_observation"), bool(info.get("TimeLimit.truncated")), None
        if observation is not None:
            check_finite("final observation", as_batch(observation), env)
            if cut or self._reads_finals:
                self._ranges.check("The env's final observation", as_batch(observation))
        if self.masked:
            mask = info.get(FINAL_MASK) if self.asks_masks else np.full(self._parts[-1].stop, observation is not None)
            mask = np.zeros(self._parts[-1].stop, bool) if mask is None else mask
            mask = read_masks(mask, self._parts, 1, f"info[{FINAL_MASK!r}]", may_be_empty=True)[0]
            if (
                isinstance(observation, dict)
                and (own := observed_masks(as_batch(observation), self._parts)) is not None
            ):
                mask = mask & own[0]
        return Final(not cut, observation, mask)

    def _keep_info(self, record: Record, step: int, infos: Infos) -> None:
        moved = range(len(infos)) if step not in record.idle else np.flatnonzero(~record.idle[step]).tolist()
        for key, values in record.info.items():
            for env in moved:
                if key not in infos[env]:
                    raise InfoError(
                        f"info[{key!r}] is needed at every step, for limits or info_keys, but the info of env {env} "
                        f"has only {[name for name in infos[env] if name != 'TimeLimit.truncated']}. Report 0 where "
                        "there is nothing to count."
                    )
                if np.size(value := infos[env][key]) != 1 or np.asarray(value).dtype.kind not in "biuf":
                    raise InfoError(f"info[{key!r}] must be one number, for limits or info_keys, got {value!r}")
                values[step, env] = np.asarray(value).item()
            check_finite(f"info[{key!r}]", values[step])

    def report(self, update_info_buffer: Callable[[Any, np.ndarray], None]) -> None:
        """Call SB3's method that keeps the episodes' returns. A vector env tells only of those that have ended."""
        *_, ends, infos = self.results
        if isinstance(infos, list | tuple):
            update_info_buffer(infos, ends)
        elif self.ended:
            update_info_buffer([infos[env] for env in self.ended], ends[ends])
