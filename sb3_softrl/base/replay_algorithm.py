"""The base of the Q-learning algorithms: the collector."""

import copy
import os
import pickle
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.base.algorithm import EngineT, SoftAlgorithm
from sb3_softrl.common.arguments import copy_kwargs, integer, optional
from sb3_softrl.common.atomic import open_for_saving
from sb3_softrl.experience import replay
from sb3_softrl.experience.stepping import ended, is_passive
from sb3_softrl.policies.masks import FINAL_MASK, read_masks
from sb3_softrl.storage.archive import PathOrFile, existing_file
from sb3_softrl.storage.replay_file import write_buffer

SelfT = TypeVar("SelfT", bound="SoftOffPolicyAlgorithm")


class SoftOffPolicyAlgorithm(SoftAlgorithm[EngineT], OffPolicyAlgorithm):
    """Collects steps into a replay buffer. A subclass supplies ``_sample_action`` and ``train``."""

    def __init__(self, *, replay_buffer_kwargs: dict[str, Any] | None, **kwargs: Any) -> None:
        buffer_kwargs = copy_kwargs("replay_buffer_kwargs", replay_buffer_kwargs)
        super().__init__(replay_buffer_kwargs=buffer_kwargs, support_multi_env=True, sde_support=False, **kwargs)
        # The masks of `_last_obs`, while steps are being collected.
        self._last_masks: np.ndarray | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_masks"]

    def _check_combinations(self) -> None:
        super()._check_combinations()
        freq = self.train_freq
        if isinstance(freq, tuple) and freq[1] in ("episode", TrainFrequencyUnit.EPISODE) and self.n_envs > 1:
            raise ValueError(f"train_freq={freq!r} needs a single env, got {self.n_envs}; give it in steps")
        if self.optimize_memory_usage and isinstance(self.observation_space, spaces.Dict):
            raise ValueError("optimize_memory_usage=True does not work with Dict observations")
        normalizer = self._vec_normalize_env
        if normalizer is not None and _shapes(normalizer.observation_space) != _shapes(self.observation_space):
            raise ValueError(
                "The replay buffer keeps observations as VecNormalize receives them, so no wrapper outside it may "
                "change their shape. Put VecNormalize outermost, after VecFrameStack or VecTransposeImage."
            )

    def learn(
        self: SelfT,
        total_timesteps: int = 100_000,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfT:
        """Train, and return the model.

        :param total_timesteps: Steps to take, over all envs.
        :param callback: SB3 callbacks.
        :param log_interval: Episodes between two logs, or ``None`` for no logs.
        :param tb_log_name: The run's name in TensorBoard; the class's name by default.
        :param reset_num_timesteps: ``False`` continues the count, and the episodes in progress.
        :param progress_bar: Show one.
        """
        log_interval = optional(integer(1))("log_interval", log_interval)
        name = tb_log_name or type(self).__name__
        return self._learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        # SB3 resets the action noise, even where the episodes go on.
        noise = None if reset_num_timesteps or self._last_obs is None else copy.deepcopy(self.action_noise)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if noise is not None and type(noise) is type(self.action_noise):
            vars(self.action_noise).update(vars(noise))
        return result

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Pickle the replay buffer. Whatever goes wrong meanwhile, a file already at ``path`` stays whole.

        :param path: A path, to which ``.pkl`` is added if it has no suffix, or an open binary file.
        """
        with open_for_saving(path, ".pkl") as file:
            write_buffer(self.replay_buffer, file)  # type: ignore[arg-type]

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True) -> None:
        """Replace the replay buffer with a saved one. If that fails, the present one stays. The file is a pickle.

        :param path: What ``save_replay_buffer`` was given.
        :param truncate_last_traj: With HER, take the episodes in progress as ended.
        """
        source: Any = existing_file(path, ".pkl") if isinstance(path, str | os.PathLike) else path
        present = self.replay_buffer
        try:
            super().load_replay_buffer(source, truncate_last_traj)
            for name in ("observation_space", "action_space", "n_envs"):
                if (found := getattr(self.replay_buffer, name)) != getattr(self, name):
                    raise ValueError(f"{source} has {name}={found}, but the model has {getattr(self, name)}")
        except BaseException as error:
            self.replay_buffer = present
            if isinstance(error, pickle.UnpicklingError | EOFError | AssertionError):
                raise ValueError(f"{source} is truncated, or is not a replay buffer for this model ({error})") from None
            raise

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step until it is time to train, with SB3's names in ``locals``."""
        stepper = self._stepper_for(env)
        passive = is_passive(callback)
        in_steps = train_freq.unit == TrainFrequencyUnit.STEP
        num_collected_steps = num_collected_episodes = 0
        continue_training = True
        callback.on_rollout_start()
        # `learn` and `train` check the engine, so in between only a callback can have changed the policy.
        if not (passive and self._random.is_installed):
            self._refresh_engine()
        action_masks = stepper.masks()
        while (num_collected_steps if in_steps else num_collected_episodes) < train_freq.frequency:
            self._last_masks = action_masks
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            self.num_timesteps += env.num_envs
            new_obs, rewards, dones, infos = stepper.step(actions, passive)
            num_collected_steps += 1
            next_masks = stepper.masks()

            callback.update_locals(locals())
            continue_training = callback.on_step()
            if not passive:
                self._refresh_engine()
            # The env has moved on whatever the callback says, so the step is kept.
            self._update_info_buffer(infos, dones)
            columns = self._action_columns(replay_buffer, buffer_actions, next_masks, dones, infos)
            self._store_transition(replay_buffer, columns, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            action_masks = next_masks
            for idx in ended(dones):
                num_collected_episodes += 1
                self._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [idx]} if env.num_envs > 1 else {}))
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
            if not continue_training:
                break
        else:
            callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, bool(continue_training))

    def _action_columns(
        self,
        buffer: ReplayBuffer,
        actions: np.ndarray,
        next_masks: np.ndarray | None,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> np.ndarray:
        """The actions, with the masks of the states before and after them if there are any."""
        if next_masks is None or self._last_masks is None:
            spare = buffer.action_dim - actions.size // len(actions)
            return np.pad(actions[:, None], ((0, 0), (0, spare))) if spare else actions
        replay.make_room_for_masks(buffer, next_masks.shape[1])
        # Where an episode has ended, `next_masks` belongs to the new one.
        next_masks = next_masks & ~dones[:, None]
        for index in dones.nonzero()[0].tolist():
            final = infos[index].get(FINAL_MASK)
            if final is not None and np.any(final):
                next_masks[index] = read_masks(final, self._mask_parts, 1, f"info[{FINAL_MASK!r}]")
        return replay.with_masks(actions, self._last_masks, next_masks)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if type(replay_buffer) is ReplayBuffer and self._vec_normalize_env is None and not self.optimize_memory_usage:
            replay.write_step(replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)


def _shapes(space: spaces.Space) -> Any:
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
