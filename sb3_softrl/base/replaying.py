"""The half of an off-policy algorithm that keeps a replay buffer, and fills it from an env."""

import copy
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.masks import mask_source
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.data import replay
from sb3_softrl.data.replay_masks import keep_masks, plain_class, write_masks
from sb3_softrl.data.rollout_buffers import widen_actions
from sb3_softrl.data.stepping import ended, is_absent, is_passive
from sb3_softrl.engines.interface import QEngine
from sb3_softrl.storage.archive import PathOrFile
from sb3_softrl.storage.replay_file import read_buffer, write_buffer

SelfT = TypeVar("SelfT", bound="ReplayingAlgorithm")


class ReplayingAlgorithm(SoftAlgorithm[QEngine], OffPolicyAlgorithm):
    replay_buffer: Any
    train_freq: Any
    # Whether steps of an env time the target network. Otherwise the gradient steps of `train` do.
    _collecting = False
    # Whether no user code has run since the policy was last looked at in full.
    _unwatched = False
    # The masks of `_last_obs`, while steps are being collected.
    _last_masks: np.ndarray | None = None

    def _size_limits(self) -> dict[str, int]:
        # The other buffers touch no memory until they are filled.
        return {
            **super()._size_limits(),
            "buffer_size": 10**7 if self.replay_buffer_class is HerReplayBuffer else 10**8,
        }

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            pair = self.train_freq.frequency, "episode"
            raise ValueError(f"train_freq={pair} needs a single env, got {self.n_envs}; give it in steps")
        if self.optimize_memory_usage and isinstance(self.observation_space, spaces.Dict):
            raise ValueError("optimize_memory_usage=True does not work with Dict observations")
        normalizer = self._vec_normalize_env
        if normalizer is not None and _shapes(normalizer.observation_space) != _shapes(self.observation_space):
            raise ValueError(
                "The replay buffer keeps observations as VecNormalize receives them, so no wrapper outside it may "
                "change their shape. Put VecNormalize outermost, after VecFrameStack or VecTransposeImage."
            )

    def _build_buffer(self) -> None:
        stock = DictReplayBuffer if isinstance(self.observation_space, spaces.Dict) else ReplayBuffer
        self.replay_buffer_class = kind = self.replay_buffer_class or stock
        if self.replay_buffer is None:
            kwargs = {**self.replay_buffer_kwargs, "optimize_memory_usage": self.optimize_memory_usage}
            if issubclass(kind, HerReplayBuffer):
                if self.env is None:
                    raise ValueError("You must pass an environment when using `HerReplayBuffer`")
                kwargs["env"] = self.env
            # SB3 refuses to mark time limits in a compact buffer, which loses their final observations.
            # Here they are marked, and left out of the loss.
            compact = self.optimize_memory_usage and kind is ReplayBuffer
            kwargs |= {"handle_timeout_termination": False} if compact else {}
            both: Any = self.observation_space, self.action_space
            self.replay_buffer = buffer = kind(
                self.buffer_size, *both, device=self.device, n_envs=self.n_envs, **kwargs
            )  # type: ignore[misc]
            if compact:
                buffer.handle_timeout_termination = self.replay_buffer_kwargs.get("handle_timeout_termination", True)
            widen_actions(buffer)
        self._prepare_for_masks()

    def _prepare_for_masks(self) -> None:
        masked = self._trained_with_masks or (self.env is not None and mask_source(self.env) is not None)
        keep_masks(self.replay_buffer, self._mask_parts, wanted=masked)

    def _take_assignments(self, changed: set[str]) -> None:
        super()._take_assignments(changed)
        if "replay_buffer" in changed and self.replay_buffer is not None:
            self._prepare_for_masks()

    def save_replay_buffer(self, path: PathOrFile) -> None:
        """Save the replay buffer. Whatever goes wrong meanwhile, a file already at ``path`` stays whole.

        :param path: A path, to which ``.pkl`` is added if it has no suffix, or an open binary file.
        """
        write_buffer(self.replay_buffer, path)

    def load_replay_buffer(self, path: PathOrFile, truncate_last_traj: bool = True, *, safe: bool = True) -> None:
        """Replace the replay buffer with a saved one. If that fails, the present one stays.

        :param path: What ``save_replay_buffer`` was given.
        :param truncate_last_traj: With HER, take the episodes in progress as ended.
        :param safe: Run and import nothing on the file's word. ``False`` is for your own files.
        """
        self.replay_buffer = read_buffer(path, self, truncate_last_traj, safe)
        self._prepare_for_masks()

    # Collecting.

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
        with self._learning(total_timesteps, log_interval) as (budget, interval):
            name = tb_log_name or type(self).__name__
            try:
                self._collecting = True
                return super().learn(budget, callback, interval, name, reset_num_timesteps, progress_bar)
            finally:
                self._collecting = self._unwatched = False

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
        stepper, self._collecting = self._stepper_for(env), True
        passive, absent = is_passive(callback), is_absent(callback)
        stepper.reads_finals = True
        in_steps = train_freq.unit == TrainFrequencyUnit.STEP
        num_collected_steps = num_collected_episodes = 0
        continue_training = True
        callback.on_rollout_start()
        if not (unwatched := self._undisturbed(passive)):
            self._refresh()
        action_masks = stepper.masks()
        holds_masks = keep_masks(replay_buffer, stepper.parts, wanted=stepper.masked)
        while (num_collected_steps if in_steps else num_collected_episodes) < train_freq.frequency:
            self._last_masks = action_masks
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            self.num_timesteps += env.num_envs
            new_obs, rewards, dones, infos = stepper.step(actions, passive)
            num_collected_steps += 1
            next_masks = stepper.masks() if stepper.masked else None

            if not absent:
                callback.update_locals(locals())
                continue_training = callback.on_step()
            if not passive:
                self._refresh(acting=True)
            # The env has moved on whatever the callback says, so the step is kept.
            if stepper.reported:
                stepper.report(self._update_info_buffer, infos, dones)
            position = replay_buffer.pos
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            if holds_masks:
                write_masks(replay_buffer, position, buffer_actions, (action_masks, next_masks), dones, infos)
            if stepper.idle is not None:
                replay.mark_idle(replay_buffer, position, stepper.idle)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            action_masks = next_masks
            for idx in stepper.ended if passive else ended(dones):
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
            self._unwatched = unwatched  # No user code runs before `train`, so a quick look at the policy will do.
        self._autoscaler.count(num_collected_steps * env.num_envs)
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, bool(continue_training))

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if (
            plain_class(replay_buffer) is ReplayBuffer
            and self._vec_normalize_env is None
            and not self.optimize_memory_usage
        ):
            replay.write_step(replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)


def _shapes(space: spaces.Space) -> Any:
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
