"""Playing episodes into a dataset."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize
from tqdm import tqdm

from sb3_softrl.agent.masks import FINAL_MASK, RecordFinalMask, read_masks
from sb3_softrl.agent.product import family_of
from sb3_softrl.common.arguments import integer
from sb3_softrl.common.observations import Observations, map_arrays, select_rows
from sb3_softrl.common.spaces import check_observation_space
from sb3_softrl.common.structures import is_composite
from sb3_softrl.data.stepping import Stepper
from sb3_softrl.data.vector_env import as_vec_env
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.offline.players import Player
from sb3_softrl.offline.rules import by_rule, is_rule

Act = Callable[[Observations, Any, np.random.Generator], tuple[np.ndarray, np.ndarray | None]]

LONGEST_EPISODE = 1_000_000
_STEP_FIELDS = ("observations", "actions", "rewards", "probabilities", "masks")


def collect(
    policy: Any, env: Any, episodes: int, deterministic: bool, seed: int | None, progress: bool = False
) -> Dataset:
    episodes, rng = integer(1)("episodes", episodes), np.random.default_rng(seed)
    venv, normalizer = _raw(env)
    if is_composite(venv.action_space):
        raise ValueError(f"A Dataset cannot hold the actions of {venv.action_space}; flatten them in a wrapper")
    parts = family_of(venv.action_space).parts
    stepper = Stepper(venv, parts)
    if seed is not None:
        venv.seed(seed)
    observations = map_arrays(np.array, venv.reset())
    act = _actor(policy, venv, observations, deterministic, normalizer)
    # Each env plays its own share. Taking the first episodes to end would favour the short ones.
    wanted = [(episodes + index) // venv.num_envs for index in range(venv.num_envs)]
    running: list[list[tuple[Any, ...]]] = [[] for _ in wanted]
    finished: list[dict[str, Any]] = []
    with tqdm(total=episodes, unit="episode", disable=not progress) as bar:
        while any(wanted):
            masks = stepper.masks()
            actions, probabilities = act(observations, masks, rng)
            later, rewards, dones, infos = stepper.step(actions, passive=True)
            columns = observations, actions, rewards, probabilities, masks
            for index, steps in enumerate(running):
                if not wanted[index] or (stepper.idle is not None and stepper.idle[index]):
                    continue
                rows = slice(index, index + 1)
                steps.append(
                    tuple(None if one is None else map_arrays(np.array, select_rows(one, rows)) for one in columns)
                )
                if dones[index]:
                    finished.append(_episode(steps, infos[index], parts))
                    running[index], wanted[index] = [], wanted[index] - 1
                    bar.update()
                elif len(steps) >= LONGEST_EPISODE:
                    raise ValueError(
                        f"An episode has not ended in {LONGEST_EPISODE:,} steps; wrap the env in "
                        "gymnasium.wrappers.TimeLimit"
                    )
            observations = later
    fields = {name: _joined([episode[name] for episode in finished]) for name in finished[0]}
    return Dataset(observation_space=venv.observation_space, action_space=venv.action_space, **fields)


def _raw(env: Any) -> tuple[VecEnv, VecNormalize | None]:
    """A dataset is in the env's own units."""
    env = as_vec_env(maybe_make_env(env, 0))
    check_observation_space(env.observation_space)
    if isinstance(env, gym.Env):
        return DummyVecEnv([lambda: RecordFinalMask(env) if env.has_wrapper_attr("action_masks") else env]), None
    if isinstance(env, VecNormalize):
        return env.venv, env
    if unwrap_vec_normalize(env) is not None:
        raise ValueError("A dataset holds raw observations, so VecNormalize must be the env's outermost wrapper")
    return env, None


def _actor(policy: Any, env: VecEnv, first: Observations, deterministic: bool, normalizer: VecNormalize | None) -> Act:
    if not is_rule(policy, env.action_space, first):
        return Player("policy", policy, env, deterministic, normalizer).act

    return lambda observations, masks, rng: (by_rule(policy, env.action_space, observations), None)


def _joined(parts: Any) -> Any:
    return None if any(part is None for part in parts) else map_arrays(lambda *arrays: np.concatenate(arrays), *parts)


def _episode(steps: list[tuple[Any, ...]], info: dict[str, Any], parts: Any) -> dict[str, Any]:
    episode = dict(zip(_STEP_FIELDS, map(_joined, zip(*steps, strict=True)), strict=True))
    final, masks = info.get("terminal_observation"), episode["masks"]
    if masks is not None:  # Allowing nothing stands for a mask that is not known.
        known = FINAL_MASK in info
        masks = read_masks(info[FINAL_MASK], parts, 1, may_be_empty=True) if known else np.zeros_like(masks[:1])
    return episode | {
        "episode_lengths": np.array([len(steps)]),
        "terminated": np.array([not info.get("TimeLimit.truncated", False)]),
        "final_observations": None if final is None else map_arrays(lambda part: np.array(part)[None], final),
        "final_masks": masks,
    }
