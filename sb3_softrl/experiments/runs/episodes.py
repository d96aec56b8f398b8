"""Play evaluation episodes, during training and after it."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from gymnasium.envs.registration import EnvSpec
from sb3_contrib.common.maskable import evaluation as masked
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common import evaluation as unmasked
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.experiments.config.environments import is_atari

logger = logging.getLogger(__name__)

MAX_EPISODE_STEPS = 20_000


def with_time_limit(spec: EnvSpec, config: dict[str, Any]) -> dict[str, Any]:
    """Without a time limit, a deterministic policy that walks into a wall would be evaluated for ever."""
    if spec.max_episode_steps or is_atari(spec):
        return config
    return {**config, "env_kwargs": {"max_episode_steps": MAX_EPISODE_STEPS, **config.get("env_kwargs", {})}}


def play(
    model: Any, env: VecEnv, episodes: int, deterministic: bool, on_step: Callable[[], object] | None = None
) -> tuple[list[float], list[int]]:
    """Return each episode's raw return and length. The env's action masks go to any model that takes them."""
    use_masks = "action_masks" in inspect.signature(model.predict).parameters and is_masking_supported(env)
    evaluate_policy: Any = (masked if use_masks else unmasked).evaluate_policy
    returns, lengths = evaluate_policy(
        model,
        env,
        episodes,
        deterministic=deterministic,
        callback=None if on_step is None else lambda *_: on_step(),
        return_episode_rewards=True,
    )
    if cut := lengths.count(MAX_EPISODE_STEPS):
        logger.warning(
            "%d of %d evaluation episodes were cut at %d steps; max_episode_steps in env_kwargs sets that limit",
            cut,
            episodes,
            MAX_EPISODE_STEPS,
        )
    return [float(value) for value in returns], [int(length) for length in lengths]
