"""The steps of an on-policy rollout: one loop for every case, and a quicker one for the commonest."""

from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_softrl.common.observations import as_batch, map_arrays
from sb3_softrl.data import rollout_buffers
from sb3_softrl.data.stepping import Stepper, check_finite, ended, is_absent, is_passive
from sb3_softrl.engines.sequences import Sequences

_LARGEST = float(np.finfo(np.float32).max)


class Record(NamedTuple):
    """What SB3's buffer has no place for."""

    masks: list[np.ndarray]
    memories: list[np.ndarray]
    log_priors: list[Any]  # only where they cannot be computed afterwards
    terminations: list[tuple[int, int]]  # the step and the env
    idle: dict[int, np.ndarray]  # by step, the envs that were only reset


def collect_steps(
    self: Any,
    stepper: Stepper,
    rollout_buffer: Any,
    callback: BaseCallback,
    is_complete: Callable[[np.ndarray], bool] | None,
    record: Record,
) -> np.ndarray | None:
    """Fill the buffer, and return the env's own rewards, or ``None`` if the callback stops it.

    A callback reads the local variables, so they have SB3's names.
    """
    env, engine, n_rollout_steps = stepper.env, self._engine, rollout_buffer.buffer_size
    passive, absent, stock = is_passive(callback), is_absent(callback), rollout_buffers.is_stock(rollout_buffer)
    lean, recurrent = passive and stock, self._remembers
    # The statistics move, so only at its own step can an observation be turned back into what a prior sees.
    prior_per_step = self._prior.remembers or (self._prior.reads_observations and self._vec_normalize_env is not None)
    as_tensor = th.from_numpy if self.device.type == "cpu" else partial(th.as_tensor, device=self.device)
    all_rewards, unwritten = [], list[Any]()
    n_envs, masked = env.num_envs, stepper.masked or self.prior is not None
    n_steps, action_masks, finished = 0, None, False
    while not finished:
        if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
            self._reset_sde(n_envs)
        last_obs, last_starts = self._last_obs, self._last_episode_starts
        if masked or not passive:
            action_masks = self._prior.allowed(last_obs, stepper.masks(), n_envs)
        inputs = self._last_inputs() if recurrent else last_obs
        actions: Any = engine.act(inputs, action_masks, self._random.train) if lean or self.use_sde else None
        if not lean:
            actions, *estimates = engine.decide(inputs, action_masks, self._random.train, actions)
            obs_tensor = map_arrays(as_tensor, last_obs)
            values, log_probs = as_tensor(estimates[0][:, None]), as_tensor(estimates[1])
        if prior_per_step:
            record.log_priors.append(self._prior.log_density(engine.family, last_obs, action_masks, actions))
        clipped_actions = engine.family.to_env(actions)
        self.num_timesteps += n_envs
        new_obs, rewards, dones, infos = stepper.step(clipped_actions, passive)
        if recurrent:
            record.memories.append(inputs.memory)
            self._last_memory = inputs.after
        if stepper.idle is not None:  # That step was no part of the episode which follows.
            for memory in (self._last_memory, self._prior_memory):
                if memory is not None:
                    memory[stepper.idle] = 0

        if not absent:
            callback.update_locals(locals())
            if not callback.on_step():
                self._last_obs, self._last_episode_starts = new_obs, dones
                rollout_buffers.write_steps(rollout_buffer, unwritten)
                return None
            engine = engine if passive else self._refresh(acting=True)
        if stepper.reported:
            stepper.report(self._update_info_buffer, infos, dones)
        earned = rewards
        for idx in stepper.ended if passive else ended(dones):
            terminal_obs = infos[idx].get("terminal_observation")
            if not infos[idx].get("TimeLimit.truncated"):
                record.terminations.append((n_steps, idx))
            elif terminal_obs is not None and self._bootstraps:
                earned = earned.astype(np.result_type(earned, np.float32))  # a copy: the env's stay as they are
                final = as_batch(terminal_obs)
                earned[idx] += (
                    self.gamma * engine.values(Sequences(final, inputs.after[[idx]]) if recurrent else final)[0]
                )
        if lean:
            rollout_buffers.write_observations(rollout_buffer, last_obs)
            unwritten.append((actions, earned, last_starts))
        elif stock and "add" not in vars(rollout_buffer):
            rollout_buffers.add(rollout_buffer, last_obs, actions, earned, last_starts, *estimates)
        else:
            rollout_buffer.add(last_obs, actions, earned, last_starts, values, log_probs)
        all_rewards.append(rewards)
        if stepper.idle is not None:
            record.idle[n_steps] = stepper.idle
        if action_masks is not None:
            record.masks.append(action_masks)
        self._last_obs, self._last_episode_starts = new_obs, dones
        n_steps += 1
        finished = is_complete(dones) if is_complete else rollout_buffer.pos >= n_rollout_steps
    rollout_buffers.write_steps(rollout_buffer, unwritten)
    return np.concatenate(all_rewards).reshape(n_steps, n_envs)


def collect_directly(
    model: Any, stepper: Stepper, buffer: Any, callback: BaseCallback | None, terminations: list[tuple[int, int]]
) -> np.ndarray | None:
    """The same, bit for bit, for a plain stepper and a passive callback, without masks.

    Each number is written once, into an array of the whole rollout. A VecEnv's arrays cost as much as a small env.
    """
    dummy: Any = stepper.env
    engine, rng, envs, n_envs = model._engine, model._random.train, list(enumerate(dummy.envs)), dummy.num_envs
    act, to_env, n_steps = engine.actor(n_envs, rng), engine.family.to_env, buffer.buffer_size
    seen = np.empty((n_steps + 1, *dummy.buf_obs[None].shape), dummy.buf_obs[None].dtype)
    starts, rewards = np.zeros((n_steps + 1, n_envs), bool), np.zeros((n_steps, n_envs), np.float32)
    seen[0], starts[0] = model._last_obs, model._last_episode_starts
    now, infos, chosen, bootstraps = seen[0], dummy.buf_infos, list[np.ndarray](), {}
    few = now.size < 32 and not stepper.ranges
    try:
        for step in range(n_steps):
            actions = act(now)
            played, following, eventful = to_env(actions), seen[step + 1], False
            model.num_timesteps += n_envs
            for index, env in envs:
                observation, reward, terminated, truncated, infos[index] = env.step(played[index])
                rewards[step, index] = reward
                if terminated or truncated or "episode" in infos[index] or not abs(reward) < _LARGEST:
                    eventful, starts[step + 1, index] = True, terminated or truncated
                    observation = stepper.conclude(index, observation, terminated, truncated, infos[index])
                elif callback is not None:
                    infos[index] = {**infos[index], "TimeLimit.truncated": False}
                try:
                    following[index] = observation
                except (TypeError, ValueError):
                    stepper.check_layout(observation)
                    raise
            if eventful:
                stepper.ended = starts[step + 1].nonzero()[0].tolist()
                stepper.checked(following, rewards[step], starts[step + 1], infos)
            elif not (few and isfinite(sum(following.ravel().tolist()))):
                check_finite("observation", following)
                stepper.ranges.check("The env's observation", following)
            if callback is not None:
                results = {"new_obs": following, "rewards": rewards[step], "dones": starts[step + 1], "infos": [*infos]}
                callback.update_locals({"n_steps": step, "actions": actions, "clipped_actions": played, **results})
                model._last_obs, model._last_episode_starts = now, starts[step]
                if not callback.on_step():
                    now, starts[step] = following, starts[step + 1]  # The env has moved on.
                    return None
            if eventful:
                model._update_info_buffer(infos, starts[step + 1])
                for index in stepper.ended:
                    if not infos[index]["TimeLimit.truncated"]:
                        terminations.append((step, index))
                    elif model._bootstraps:
                        bootstraps[step, index] = engine.values(as_batch(infos[index]["terminal_observation"]))[0]
            chosen.append(actions)
            now = following
    finally:
        done = buffer.pos = len(chosen)
        model._last_obs, model._last_episode_starts, buffer.full = now.copy(), starts[done].copy(), done == n_steps
        for field, steps in ((buffer.observations, seen), (buffer.rewards, rewards), (buffer.episode_starts, starts)):
            field[:done] = steps[:done].reshape(field[:done].shape)
        if done:
            buffer.actions[:done] = np.concatenate(chosen).reshape(buffer.actions[:done].shape)
        for place, value in bootstraps.items():
            buffer.rewards[place] += model.gamma * value
    return rewards
