"""Before a study: see that its model can be built, and measure the size of its rewards."""

import dataclasses
import math
import warnings

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.data.sources import seat
from sb3_softrl.experiments.config.environments import SETUP_ERRORS, close_env, find_env, insists_on_masks, make_env
from sb3_softrl.experiments.errors import ExperimentError, blame_setting
from sb3_softrl.experiments.runs.assembly import constructor_code, new_model
from sb3_softrl.experiments.runs.episodes import RandomPlayer
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.plugins import get_algorithm

_STEPS = 2000


def rehearse(plan: Run, safe: bool = True) -> tuple[float, float]:
    """Return the size of the rewards that the learner would get, and the most steps that an episode seems to have."""
    cls = get_algorithm(plan.algo).cls
    with blame_setting(f"{plan.algo} on {plan.env_id}", *SETUP_ERRORS, checks=constructor_code(cls)):
        env = make_env(find_env(plan.env_id), plan.config, seed=plan.seed, needs_masks=insists_on_masks(cls))
        try:
            with warnings.catch_warnings():  # they are about one env, and about values that the search replaces
                warnings.simplefilter("ignore")
                seat(
                    new_model(cls, dataclasses.replace(plan, args=plan.args | {"device": "cpu"}), env, None, safe), env
                )
            rewards, ends = _play_at_random(env, min(_STEPS, plan.config["n_timesteps"]), plan.seed)
            lengths, normalize = np.diff(np.flatnonzero(ends), prepend=-1), plan.config.get("normalize")
            scaled = normalize is True or (normalize and normalize.get("norm_reward", True))
            fixed = len(lengths) > 2 and np.ptp(lengths) == 0  # Otherwise a better policy may last longer.
            limit = (
                plan.config.get("env_kwargs", {}).get("max_episode_steps") or find_env(plan.env_id).max_episode_steps
            )
            return 1.0 if scaled else _reward_scale(rewards, ends), int(lengths[0]) if fixed else limit or math.inf
        finally:
            close_env(env)


def _reward_scale(rewards: np.ndarray, ends: np.ndarray) -> float:
    """The standard deviation. If episodes differ in length, or the reward is constant, its offset counts too."""
    if not np.isfinite(rewards).all():
        raise ExperimentError(f"a random action got the reward {rewards[~np.isfinite(rewards)][0]}")
    lengths = np.diff(np.flatnonzero(ends), prepend=-1)
    offset_counts = len(set(lengths)) > 1 or np.ptp(rewards) == 0
    scale = math.sqrt(np.mean(rewards**2)) if offset_counts else rewards.std()
    return float(f"{scale:.2g}") or 1.0


def _play_at_random(env: VecEnv, steps: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each step's reward, and whether it ended an episode."""
    player, observations = RandomPlayer(env, seed), env.reset()
    rewards, ends = np.zeros(steps), np.zeros(steps, bool)
    for step in range(steps):
        observations, reward, done, _ = env.step(player.predict(observations)[0])
        rewards[step], ends[step] = reward[0], done[0]
    return rewards, ends
