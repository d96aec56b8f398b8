"""Before a study: see that its model can be built, and measure the size of its rewards."""

import dataclasses
import math
import warnings

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.distributions import FORBIDDEN
from sb3_softrl.agent.masks import mask_source
from sb3_softrl.agent.product import family_of
from sb3_softrl.experiments.config.environments import SETUP_ERRORS, close_env, find_env, insists_on_masks, make_env
from sb3_softrl.experiments.errors import ExperimentError, blame_setting
from sb3_softrl.experiments.runs.assembly import constructor_code, new_model
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.plugins import get_algorithm

_STEPS = 2000


def rehearse(plan: Run, safe: bool = True) -> float:
    """Return the size of the rewards that the learner would get, which is the unit of a temperature."""
    cls = get_algorithm(plan.algo).cls
    with blame_setting(f"{plan.algo} on {plan.env_id}", *SETUP_ERRORS, checks=constructor_code(cls)):
        env = make_env(find_env(plan.env_id), plan.config, seed=plan.seed, needs_masks=insists_on_masks(cls))
        try:
            with warnings.catch_warnings():  # they are about one env, and about values that the search replaces
                warnings.simplefilter("ignore")
                new_model(cls, dataclasses.replace(plan, args=plan.args | {"device": "cpu"}), env, None, safe)
            normalize = plan.config.get("normalize")
            if normalize is True or (normalize and normalize.get("norm_reward", True)):
                return 1.0
            return _reward_scale(*_play_at_random(env, min(_STEPS, plan.config["n_timesteps"]), plan.seed))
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
    space, masks, rng = env.action_space, mask_source(env), np.random.default_rng(seed)
    space.seed(seed)
    rewards, ends = np.zeros(steps), np.zeros(steps, bool)
    env.reset()
    for step in range(steps):
        action = space.sample() if masks is None else _allowed_action(space, np.ravel(masks()[0]), rng)
        _, reward, done, _ = env.step(action if masks else np.array([action]))
        rewards[step], ends[step] = reward[0], done[0]
    return rewards, ends


def _allowed_action(space: spaces.Space, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A batch of one. A Box part is drawn as a new policy would draw it."""
    family = family_of(space, squashed=True)
    if not family.parts:
        raise ExperimentError(f"action_masks needs discrete actions, and the action space is {space}")
    if len(mask) != family.n_logits:
        raise ExperimentError(f"action_masks must give {family.n_logits} flags, got {len(mask)}")
    if not all(mask[part].any() for part in family.parts):
        raise ExperimentError("action_masks allows no action")
    params = np.append(np.where(mask, 0, FORBIDDEN), np.zeros(2 * family.box.size if family.box else 0))
    return family.to_env(family.sample(params[None], rng))
