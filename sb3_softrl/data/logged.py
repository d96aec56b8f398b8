"""A dataset in the place of an env, and of a replay buffer."""

import copy
import dataclasses
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.distributions import Gaussian
from sb3_softrl.agent.masks import has_mask, observed_masks
from sb3_softrl.agent.product import family_of
from sb3_softrl.common.observations import Observations, arrays_of, select_rows
from sb3_softrl.data.replay_masks import with_masks
from sb3_softrl.data.rollout_buffers import widen_actions
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.datasets.members import bounds_of, codes_of, is_member
from sb3_softrl.estimators.endings import usable_endings


class SpacesOf(gym.Env):
    """What SB3 needs of an env to set a model up."""

    def __init__(self, owner: Any) -> None:
        self.observation_space, self.action_space = owner.observation_space, owner.action_space

    def reset(self, **kwargs: Any) -> NoReturn:
        raise ValueError("A dataset cannot be played: give the model an env, with set_env()")


def _holds(space: Any, logged: Any) -> bool:
    """Whether ``space`` has the layout of ``logged``, and every discrete value that it has."""
    if type(space) is not type(logged):
        return False
    if isinstance(space, spaces.Dict):
        return space.keys() == logged.keys() and all(_holds(space[key], logged[key]) for key in space)
    if isinstance(space, spaces.Box):
        return logged.shape == space.shape or (
            is_image_space(space) and logged.shape == (*space.shape[1:], space.shape[0])
        )
    return space.shape == logged.shape and all(
        is_member(end, *bounds_of(space), True).all() for end in bounds_of(logged)
    )


def table_of(data: Any) -> dict[str, Any] | None:
    """What a model keeps of a table, to read others alike."""
    is_table = isinstance(data, Dataset) and data.columns
    return copy.deepcopy({"columns": data.columns, "labels": data.labels}) if is_table else None


def _require_listed(table: dict[str, Any], meeting: str) -> None:
    for column in table["columns"].get("sorted", ()):
        raise ValueError(
            f"{meeting}, whose codes for the labels of {column!r} are not known. Read the table with them in the env's "
            f"order, even if that is the sorted one: labels={ {column: table['labels'][column]} }."
        )


def check_table(model: Any, data: Any, name: str) -> None:
    """Equal spaces can hide columns in another order, and codes that stand for other labels."""
    ours, theirs = getattr(model, "_table", None), table_of(data)
    if theirs and not ours and isinstance(model, BaseAlgorithm):
        _require_listed(theirs, f"{name} was made for an env")
    if ours and isinstance(data, gym.Env | VecEnv):
        _require_listed(ours, f"{name} has learned from a table, and is now given an env")
    if not (ours and theirs):
        return
    for role in ("observation", "action"):
        old, new = (table["columns"][role] for table in (ours, theirs))
        if any(column in old and old.index(column) != at for at, column in enumerate(new)):
            raise ValueError(
                f"{name} has learned from the {role} columns {old}, in that order, but the dataset has {new}"
            )
        for first, second in zip(old, new, strict=False):
            if (known := ours["labels"].get(first)) != (found := theirs["labels"].get(second)):
                raise ValueError(
                    f"{name} knows the labels {known} in {first!r}, but the dataset has {found}. Read the table with "
                    "labels=model.labels."
                )


def check_fit(model: Any, data: Any, name: str = "the model") -> None:
    """A table's spaces come from the values in it, so they may be smaller than the model's. An env is checked alike."""
    check_table(model, data, name)
    for kind in ("observation_space", "action_space"):
        ours, theirs = getattr(model, kind), getattr(data, kind)
        if isinstance(data, Dataset):
            # With a label missing, those after it would have other codes.
            labelled = data.labels.keys() & data.columns.get(kind.removesuffix("_space"), ())
            exact = not isinstance(ours, spaces.Box) and (
                labelled or (kind == "action_space" and data.masks is not None)
            )
            other = f"the dataset has {theirs}. Read a table with the same {kind}=, and list all its labels in labels=."
        else:
            exact, other = kind == "action_space", f"the env has {theirs}"
        if not (ours == theirs if exact else _holds(ours, theirs)):
            raise ValueError(f"{name} has the {kind} {ours}, but {other}")
    if isinstance(data, Dataset) and isinstance(model.action_space, spaces.Box):
        inside = is_member(data.actions.reshape(len(data), -1), *bounds_of(model.action_space), False).all(axis=1)
        if not inside.all():
            raise ValueError(
                f"{name} has the action_space {model.action_space}, but step {inside.argmin()} of the dataset has the "
                f"action {data.actions[inside.argmin()]}"
            )


def require_dataset(name: str, data: Any) -> Dataset:
    """It comes back with the masks that its observations hold."""
    if not isinstance(data, Dataset):
        raise TypeError(f"{name} must be a Dataset, got a {type(data).__name__}; make one with Dataset.from_table")
    if data.masks is None and has_mask(data.observation_space):
        parts = family_of(data.action_space).parts
        masks, final_masks = (observed_masks(one, parts) for one in (data.observations, data.final_observations))
        return dataclasses.replace(data, masks=masks, final_masks=final_masks)
    return data


def in_layout_of(space: Any, observations: Observations) -> Observations:
    """A model sees pictures with their channels first."""
    if isinstance(space, spaces.Dict):
        return {key: in_layout_of(part, observations[key]) for key, part in space.items()}
    return observations if observations.shape[1:] == space.shape else observations.transpose(0, 3, 1, 2)


def _as_kept(space: Any, actions: np.ndarray) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return Gaussian(space, True).unit(actions.reshape(len(actions), -1))
    return codes_of(space, actions)


def as_buffer(data: Dataset, space: Any, action_space: Any, gamma: float) -> ReplayBuffer:
    """The steps that can be learned from. A cut-off episode's last step cannot, unless it is known what followed."""
    last, ended = np.cumsum(data.episode_lengths) - 1, data.terminated | (gamma == 0)
    dones, timeouts, kept = np.zeros((3, len(data)), bool)
    dones[last], timeouts[last], kept[:] = True, ~ended, True
    known = np.full(data.n_episodes, data.final_observations is not None)
    if data.masks is not None:
        known &= False if data.final_masks is None else data.final_masks.any(axis=1)
    lost = ~usable_endings(data, known | (gamma == 0))
    kept[last[lost]] = False
    before = last[lost & (data.episode_lengths > 1)] - 1
    dones[before] = timeouts[before] = True
    if not kept.any():
        raise ValueError(
            "No step of the dataset can be learned from: each episode is one step that was cut off. Name the columns "
            "episode=, terminated= or next_observation=."
        )

    rows = slice(None) if kept.all() else np.flatnonzero(kept)
    kind: Any = DictReplayBuffer if isinstance(space, spaces.Dict) else ReplayBuffer
    buffer = kind(int(kept.sum()), space, action_space, device="cpu")
    widen_actions(buffer)
    sources = {
        "observations": in_layout_of(space, data.observations),
        "next_observations": in_layout_of(space, data.next_observations),
        "actions": _as_kept(action_space, data.actions),
        "rewards": np.zeros(len(data)) if data.rewards is None else data.rewards,
        "dones": dones,
        "timeouts": timeouts,
    }
    for name, source in sources.items():
        for stored, array in zip(arrays_of(getattr(buffer, name)), arrays_of(select_rows(source, rows)), strict=True):
            stored[:] = array.reshape(stored.shape)
    if data.masks is not None:
        with_masks(buffer, family_of(action_space).parts, wanted=True)
        later = np.roll(data.masks, -1, axis=0)
        later[last] = False if data.final_masks is None else data.final_masks
        buffer.forbidden[:, 0] = ~np.stack([data.masks, later], axis=1)[rows]
    buffer.full = True
    return buffer
