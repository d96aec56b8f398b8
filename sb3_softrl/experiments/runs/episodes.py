"""Play evaluation episodes, during training and after it."""

import inspect
import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.masks import mask_source
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.experiments.config.environments import is_atari

logger = logging.getLogger(__name__)

MAX_EPISODE_STEPS = 20_000
#: Beyond this, the variance of returns overflows.
MAX_RETURN = 1e150


def with_time_limit(spec: EnvSpec, config: dict[str, Any]) -> dict[str, Any]:
    """Without a time limit, a deterministic policy that walks into a wall would be evaluated for ever."""
    if spec.max_episode_steps or is_atari(spec):
        return config
    return {**config, "env_kwargs": {"max_episode_steps": MAX_EPISODE_STEPS, **config.get("env_kwargs", {})}}


def play(
    model: Any, env: VecEnv, episodes: int, deterministic: bool, on_step: Callable[[], None] | None = None
) -> tuple[list[float], list[int]]:
    """Return each episode's raw return and length. The env's action masks go to any model that takes them."""
    masks = mask_source(env) if "action_masks" in inspect.signature(model.predict).parameters else None

    def predict(observations: Any, **options: Any) -> Any:
        return model.predict(observations, **options, **({} if masks is None else {"action_masks": np.stack(masks())}))

    player: Any = SimpleNamespace(predict=predict)
    results: Any = evaluate_policy(
        player,
        env,
        episodes,
        deterministic=deterministic,
        callback=None if on_step is None else lambda *_: on_step(),
        return_episode_rewards=True,
    )
    returns, lengths = results
    for number, value in enumerate(returns, start=1):
        if not abs(value) < MAX_RETURN:
            raise NonFiniteError(f"The return of evaluation episode {number} is {value}; check the env's rewards")
    if cut := lengths.count(MAX_EPISODE_STEPS):
        logger.warning(
            "%d of %d evaluation episodes were cut at %d steps; max_episode_steps in env_kwargs sets that limit",
            cut,
            episodes,
            MAX_EPISODE_STEPS,
        )
    return [float(value) for value in returns], [int(length) for length in lengths]
