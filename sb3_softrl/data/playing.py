"""Playing episodes into a dataset."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize
from tqdm import tqdm

from sb3_softrl.agent.masks import RecordFinalMask
from sb3_softrl.agent.product import family_of
from sb3_softrl.common.arguments import integer
from sb3_softrl.common.observations import Observations, as_batch, map_arrays
from sb3_softrl.common.spaces import check_observation_space
from sb3_softrl.common.structures import is_composite
from sb3_softrl.data.collector import Collector, Record
from sb3_softrl.data.players import Player
from sb3_softrl.data.rules import by_rule, is_rule
from sb3_softrl.data.vector_env import as_vec_env
from sb3_softrl.datasets.dataset import Dataset

Act = Callable[[Observations, Any, np.random.Generator], tuple[np.ndarray, np.ndarray | None]]

LONGEST_EPISODE = 1_000_000


def collect(
    policy: Any, env: Any, episodes: int, deterministic: bool, seed: int | None, progress: bool = False
) -> Dataset:
    # The env draws from default_rng(seed). The same draws would tie the actions to its noise.
    episodes, rng = integer(1)("episodes", episodes), np.random.default_rng(seed).spawn(1)[0]
    venv, normalizer = _raw(env)
    if is_composite(venv.action_space):
        raise ValueError(f"A Dataset cannot hold the actions of {venv.action_space}; flatten them in a wrapper")
    collector = Collector(venv, family_of(venv.action_space).parts)
    if seed is not None:
        venv.seed(seed)
    record = Record(first := map_arrays(np.array, venv.reset()), 256)
    choose, probabilities = _actor(policy, venv, first, deterministic, normalizer), []

    def act(observations: Observations, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        actions, chances = choose(observations, masks, rng)
        probabilities.append(chances)
        return actions, actions

    # Each env plays its own share. Taking the first episodes to end would favour the short ones.
    wanted = [(episodes + index) // venv.num_envs for index in range(venv.num_envs)]
    starts, spans = np.zeros(venv.num_envs, np.int64), []
    with tqdm(total=episodes, unit="episode", disable=not progress) as bar:
        for step in collector.run(record, act):
            starts[record.idle.get(step, [])] = step + 1
            for env in collector.ended:
                if wanted[env]:
                    spans.append((starts[env], step, env))
                    wanted[env] -= 1
                    bar.update()
                starts[env] = step + 1
            if not any(wanted):
                break
            if step + 1 - starts.min() >= LONGEST_EPISODE:
                raise ValueError(
                    f"An episode has not ended in {LONGEST_EPISODE:,} steps; wrap the env in Gymnasium's TimeLimit"
                )
    return _as_dataset(record, None if probabilities[0] is None else np.array(probabilities), spans, venv)


def _as_dataset(record: Record, probabilities: Any, spans: list[tuple[int, int, int]], env: VecEnv) -> Dataset:
    """``spans`` are each episode's first step, last step and env."""
    lengths = np.array([last + 1 - first for first, last, _ in spans])
    rows = (
        np.concatenate([np.arange(first, last + 1) for first, last, _ in spans]),
        np.repeat([one[2] for one in spans], lengths),
    )
    finals, masks = (
        [record.finals[last, index] for _, last, index in spans],
        np.array(record.masks) if record.masks else None,
    )
    ends = [as_batch(final.observation) for final in finals if final.observation is not None]
    return Dataset(
        observation_space=env.observation_space,
        action_space=env.action_space,
        observations=map_arrays(lambda part: part[rows], record.observations),
        actions=np.array(record.actions)[rows],
        rewards=record.rewards[rows],
        probabilities=None if probabilities is None else probabilities[rows],
        masks=None if masks is None else masks[rows],
        episode_lengths=lengths,
        terminated=np.array([final.terminated for final in finals]),
        final_observations=map_arrays(lambda *parts: np.concatenate(parts), *ends)
        if len(ends) == len(finals)
        else None,
        final_masks=None if masks is None else np.array([final.mask for final in finals]),
    )


def _raw(env: Any) -> tuple[VecEnv, VecNormalize | None]:
    """A dataset is in the env's own units."""
    env = as_vec_env(env)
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
