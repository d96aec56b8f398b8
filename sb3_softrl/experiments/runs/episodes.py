"""Play evaluation episodes, during training and after it."""

import copy
import inspect
import logging
from collections import Counter
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.masks import mask_source, read_masks, with_observed
from sb3_softrl.agent.product import family_of
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.info import means_of, numbers_in
from sb3_softrl.data.sources import seat
from sb3_softrl.experiments.config.environments import is_atari
from sb3_softrl.experiments.errors import blame, describe

logger = logging.getLogger(__name__)

MAX_EPISODE_STEPS = 20_000
#: Beyond this, the variance of returns overflows.
MAX_RETURN = 1e150


def with_time_limit(spec: EnvSpec, config: dict[str, Any]) -> dict[str, Any]:
    """Without a time limit, a deterministic policy that walks into a wall would be evaluated for ever."""
    if spec.max_episode_steps or is_atari(spec):
        return config
    return {**config, "env_kwargs": {"max_episode_steps": MAX_EPISODE_STEPS, **config.get("env_kwargs", {})}}


class Episodes(NamedTuple):
    """Raw returns and lengths. ``info`` has the mean, for each number in it, of an episode's ``sum`` and ``last``.

    A step that lacks the key counts as 0.
    """

    returns: list[float]
    lengths: list[int]
    info: dict[str, dict[str, float]]


class RandomPlayer:
    """Takes any of the allowed actions. A Box part is uniform, or beside a mask as a new policy would draw it."""

    def __init__(self, env: VecEnv, seed: int) -> None:
        self._space, self._n_envs, self._ask_masks = copy.deepcopy(env.action_space), env.num_envs, mask_source(env)
        # The env draws from default_rng(seed). The same draws would tie the actions to its noise.
        self._family, self._rng = family_of(self._space, squashed=True), np.random.default_rng(seed).spawn(1)[0]
        self._space.seed(int(self._rng.integers(2**31)))

    def predict(self, observations: Any, **_: Any) -> tuple[np.ndarray, None]:
        family = self._family
        with blame("action_masks", ValueError):
            masks = self._ask_masks and read_masks(self._ask_masks(), family.parts, self._n_envs)
            masks = with_observed(masks, observations, family.parts)
        if masks is None and isinstance(self._space, spaces.Box):
            return np.array([self._space.sample() for _ in range(self._n_envs)]), None
        params = family.masked(np.zeros((self._n_envs, family.n_logits + 2 * family.n_normals)), masks)
        return family.to_env(family.sample(params, self._rng)), None


def play(
    model: Any, env: VecEnv, episodes: int, deterministic: bool, on_step: Callable[[], None] | None = None
) -> Episodes:
    """The env's action masks go to any model that takes them."""
    masks = mask_source(env) if "action_masks" in inspect.signature(model.predict).parameters else None
    running, sums, lasts = [Counter[str]() for _ in range(env.num_envs)], [], []
    if not isinstance(model, RandomPlayer):
        seat(model, env)

    def predict(observations: Any, **options: Any) -> Any:
        return model.predict(observations, **options, **({} if masks is None else {"action_masks": np.stack(masks())}))

    def watch(seen: dict[str, Any], _: Any) -> None:
        running[index := seen["i"]].update(numbers := numbers_in(seen["info"]))
        if seen["done"] and ("episode" in seen["info"] or not seen["is_monitor_wrapped"]):
            sums.append(running[index])
            lasts.append(numbers)
            running[index] = Counter()
        if on_step:
            on_step()

    player: Any = SimpleNamespace(predict=predict)
    results: Any = evaluate_policy(
        player, env, episodes, deterministic=deterministic, callback=watch, return_episode_rewards=True
    )
    returns, lengths = results
    for number, value in enumerate(returns, start=1):
        if not abs(value) < MAX_RETURN:
            raise NonFiniteError(f"The return of evaluation episode {number} is {value}; check the env's rewards")
    if (cut := lengths.count(MAX_EPISODE_STEPS)) and not isinstance(model, RandomPlayer):
        logger.warning(
            "%d of %d evaluation episodes were cut at %d steps; max_episode_steps in env_kwargs sets that limit",
            cut,
            episodes,
            MAX_EPISODE_STEPS,
        )
    at_end = means_of(lasts)
    info = {key: {"sum": mean, "last": at_end.get(key, 0.0)} for key, mean in sorted(means_of(sums).items())}
    return Episodes([float(value) for value in returns], [int(length) for length in lengths], info)


def play_at_random(env: VecEnv, episodes: int, seed: int, on_step: Callable[[], None] | None = None) -> Episodes | None:
    """``None`` if the env does not stand random actions, which must not cost the user a model or its score."""
    try:
        return play(RandomPlayer(env, seed), env, episodes, False, on_step)
    except Exception as error:
        logger.warning("Random actions have no score: %s", describe(error))
        return None
