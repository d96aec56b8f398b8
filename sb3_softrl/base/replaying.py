"""The loop of every off-policy algorithm: it fills a replay buffer from an env, and draws steps from it."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.masks import has_mask, mask_source
from sb3_softrl.agent.product import family_of
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.base.callbacks import is_absent, is_passive
from sb3_softrl.base.fitting import Fit, fitting
from sb3_softrl.base.offline_learning import require_known_endings, value_bounds
from sb3_softrl.base.symptoms import Exploration
from sb3_softrl.common.arguments import FRACTION, flag, integer, train_frequency
from sb3_softrl.common.observations import arrays_of, map_arrays
from sb3_softrl.common.vec_normalize import unnormalized
from sb3_softrl.data import replay
from sb3_softrl.data.collector import Record
from sb3_softrl.data.logged import as_buffer, check_fit, require_dataset
from sb3_softrl.data.replay_masks import with_masks
from sb3_softrl.data.rollout_buffers import widen_actions
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.storage.archive import PathOrFile
from sb3_softrl.storage.replay_file import read_buffer, write_buffer

SelfT = TypeVar("SelfT", bound="ReplayingAlgorithm")

# A record of steps holds about this many numbers of observations.
_KEPT = 4096
#: The values of ``replay_buffer_class`` that keep consecutive steps.
STOCK_BUFFERS = None, ReplayBuffer, DictReplayBuffer


class ReplayingAlgorithm(SoftAlgorithm, OffPolicyAlgorithm):
    _rules = SoftAlgorithm._rules | {
        "batch_size": integer(1),
        "buffer_size": integer(1),
        "gradient_steps": integer(-1),
        "learning_starts": integer(0),
        "optimize_memory_usage": flag,
        "target_update_interval": integer(1),
        "tau": FRACTION,
        "train_freq": train_frequency,
    }
    _built_into = SoftAlgorithm._built_into | dict.fromkeys(
        ["buffer_size", "optimize_memory_usage", "replay_buffer_class", "replay_buffer_kwargs"], "replay_buffer"
    )
    _value_span = 100.0

    replay_buffer: Any
    train_freq: Any
    target_update_interval: int
    # Whether steps of an env time the target network. Otherwise the gradient steps of `train` do.
    _collecting = False
    # The steps that `collect_rollouts` is taking, while nobody can have changed anything between two of its calls.
    _collection: Iterator[RolloutReturn] | None = None
    # Those in the buffer that `num_timesteps` does not count.
    _earlier_steps = 0
    # Whether `learn_offline` is running, and the range to which it holds the values in the targets.
    _offline = False
    _value_bounds: tuple[float, float] | None = None
    # The masks of `_last_obs`, while steps are being collected.
    _last_masks: np.ndarray | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments, support_multi_env=True, sde_support=False)

    def _excluded_save_params(self) -> list[str]:
        passing = ["_collecting", "_collection", "_earlier_steps", "_last_masks", "_offline", "_value_bounds"]
        return [*super()._excluded_save_params(), *passing]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_collection": None}

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name.endswith("LstmPolicy") and policy_name not in self.policy_aliases:
            raise ValueError(
                f"{type(self).__name__} replays single steps, so it has no {policy_name}. Use KLPPO, TRPO, SoftPG or "
                "REINFORCE, or stack frames with VecFrameStack."
            )
        return super()._get_policy_from_name(policy_name)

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
        if (self.n_steps or 1) > 1 and self.replay_buffer_class not in STOCK_BUFFERS:
            raise ValueError(
                f"n_steps={self.n_steps} reads consecutive steps from SB3's plain buffers, so it cannot be used with "
                f"replay_buffer_class={self.replay_buffer_class}"
            )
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
        masked = (
            self._trained_with_masks
            or has_mask(self.observation_space)
            or (self.env is not None and mask_source(self.env) is not None)
        )
        self.replay_buffer = with_masks(self.replay_buffer, family_of(self.action_space).parts, wanted=masked)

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
        tb_log_name = tb_log_name or type(self).__name__
        with self._learning(total_timesteps, log_interval) as (total_timesteps, log_interval):
            try:
                self._collecting = True
                total_timesteps, callback = self._setup_learn(
                    total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
                )
                callback.on_training_start(locals(), globals())
                while self.num_timesteps < total_timesteps and self._collect_and_train(callback, log_interval):
                    pass
                callback.on_training_end()
            finally:
                self._collecting, self._collection = False, None
        return self

    def _collect_and_train(self, callback: BaseCallback, log_interval: int | None) -> bool:
        """As in SB3, except that the warm-up goes by the steps in the buffer, which a load may have emptied."""
        env: Any = self.env
        warm_up = self.learning_starts - self._earlier_steps
        rollout = self.collect_rollouts(
            env,
            callback=callback,
            train_freq=self.train_freq,
            replay_buffer=self.replay_buffer,
            action_noise=self.action_noise,
            learning_starts=warm_up,
            log_interval=log_interval,
        )
        n_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
        enough = self.replay_buffer.full or self.replay_buffer.size() * self.n_envs > self.learning_starts
        if rollout.continue_training and self.num_timesteps > warm_up and enough and n_steps > 0:
            self.train(batch_size=self.batch_size, gradient_steps=n_steps)
        return rollout.continue_training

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
        self._earlier_steps = max(self.replay_buffer.size() * self.n_envs - self.num_timesteps, 0)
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
        if self._collection is None or (result := next(self._collection, None)) is None:
            collection = self._collect(
                env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
            )
            result = next(collection)
            self._collection = collection if self._unwatched else None
        return result

    def _collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        buffer: Any,
        action_noise: ActionNoise | None,
        learning_starts: int,
        log_interval: int | None,
    ) -> Iterator[RolloutReturn]:
        """Pauses whenever it is time to train. Setting up costs as much as several steps, so it serves many updates."""
        collector = self._collector_for(env, reads_finals=True)
        passive, absent, self._collecting = is_passive(callback), is_absent(callback), True
        callback.on_rollout_start()
        if not (unwatched := self._undisturbed(passive)):
            self._refresh()
        if collector.masked and not hasattr(buffer, "forbidden"):
            self._prepare_for_masks()
            with_masks(buffer, self._agent.parts, wanted=True)
        if self._kept_info:
            replay.keep_info(buffer, self._kept_info)
        n_envs, in_steps = env.num_envs, train_freq.unit is TrainFrequencyUnit.STEP
        numbers = train_freq.frequency * sum(map(np.size, arrays_of(self._last_obs)))
        capacity = train_freq.frequency * (max(1, _KEPT // numbers) if absent else 1)
        record, first, n_episodes, going_on = Record(self._last_obs, capacity, self._kept_info), 0, 0, True
        plain = replay.plain_class(buffer) is ReplayBuffer and not (
            buffer.optimize_memory_usage or self._vec_normalize_env
        )
        quick, further = (
            plain and not self._has_own("_store_transition"),
            self._kept_info or hasattr(buffer, "forbidden"),
        )

        def act(_: Any, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            self._last_masks = masks
            played, kept = self._sample_action(learning_starts, action_noise, n_envs)
            self.num_timesteps += n_envs
            return kept, played

        if not absent:
            fixed = {"env": env, "replay_buffer": buffer, "train_freq": train_freq, "action_noise": action_noise}
            callback.update_locals(
                fixed | {"learning_starts": learning_starts, "log_interval": log_interval, "continue_training": True}
            )
        for step in collector.run(record, act, detailed=not (absent and quick), lent=not passive):
            new_obs, rewards, dones, infos = collector.results
            if not absent:
                news = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
                news["actions"], news["buffer_actions"] = collector.played, record.actions[step]
                news["num_collected_steps"], news["num_collected_episodes"] = step + 1, n_episodes
                news["action_masks"] = self._last_masks
                callback.update_locals(news)
                going_on = callback.on_step()
                if not passive:
                    self._refresh(acting=True)
            # The env has moved on whatever the callback says, so the step is kept.
            if collector.eventful:
                collector.report(self._update_info_buffer)
            position = buffer.pos
            if quick and passive and not collector.ended:
                replay.write_step(buffer, self._last_obs, new_obs, record.actions[step], rewards)
                self._last_original_obs, self._last_obs = self._last_obs, new_obs
            else:
                self._store_transition(buffer, record.actions[step], new_obs, rewards, dones, infos)  # type: ignore[arg-type]
            if further:
                replay.write_further(buffer, position, record, step)
            if step in record.idle:
                replay.replace_idle(buffer, position, record.idle[step], self._random.train)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for index in collector.ended:
                n_episodes += 1
                self._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if n_envs > 1 else {}))
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
            if going_on and (step + 1 - first if in_steps else n_episodes) < train_freq.frequency:
                continue
            self._agent.normalizer.unseen_steps += (n_steps := (step + 1 - first) * n_envs)
            if going_on and not absent:
                callback.on_rollout_end()
            self._unwatched = unwatched and going_on
            yield RolloutReturn(n_steps, n_episodes, bool(going_on))
            if step + 1 >= capacity or not absent:
                return
            first, n_episodes = step + 1, 0

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """The buffer keeps observations and rewards as the env gave them."""
        normalizer = self._vec_normalize_env
        raw, earned = (new_obs, reward) if normalizer is None else (normalizer.old_obs, normalizer.old_reward)
        before, following = self._last_obs if normalizer is None else self._last_original_obs, map_arrays(np.array, raw)
        for index in dones.nonzero()[0].tolist():
            if (final := infos[index].get("terminal_observation")) is not None:
                map_arrays(partial(_put, index), following, unnormalized(normalizer, final))
        replay_buffer.add(before, following, buffer_action, earned, dones, infos)  # type: ignore[arg-type]
        self._last_obs, self._last_original_obs = new_obs, before if normalizer is None else map_arrays(np.array, raw)

    # Learning without an env.

    def learn_offline(
        self: SelfT,
        dataset: Dataset,
        gradient_steps: int = 20_000,
        *,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool | None = None,
    ) -> SelfT:
        """Train on a dataset alone, and return the model.

        With no ``prior``, SoftDQN and SoftAC first imitate the logger for one. With discrete actions, a model in
        ``prior`` from then on forbids those that are too rare in the dataset to be judged.

        :param dataset: Steps with rewards. The model's own replay buffer is left as it is.
        :param gradient_steps: How many to take. Each counts as a timestep, for schedules and callbacks.
        :param callback: SB3 callbacks.
        :param reset_num_timesteps: ``False`` continues the count.
        :param progress_bar: Show one. By default a terminal does.
        """
        data = require_dataset("dataset", dataset)
        if self.limits:
            raise ValueError("limits need an env, whose episodes tell what the policy costs: learn_offline takes none")
        if self._reads_rewards and data.rewards is None:
            raise ValueError("The dataset has no rewards: name their column with reward=, or use imitate")
        if getattr(self._agent.vec_normalizer, "norm_reward", False) and self._reads_rewards:
            raise ValueError("learn_offline takes rewards in their own units: pass VecNormalize norm_reward=False")
        rewards = data.rewards if self._reads_rewards else np.zeros(len(data))
        if self._reads_rewards and self.gamma:
            require_known_endings(data)
        check_fit(self, data)
        self._prepare_offline(data, progress_bar)
        with fitting(self, data, rewards, gradient_steps, callback, reset_num_timesteps, progress_bar) as fit:
            if self._reads_rewards and not self._has_own("rewards") and self.prior is not None:
                self._value_bounds = value_bounds(data, self.gamma)
            logged = as_buffer(data, self.observation_space, self.action_space, self.gamma)
            own, self.replay_buffer, self._collecting = (self.replay_buffer, self._collecting), logged, False
            try:
                self._offline = True
                self._fit_offline(fit, data)
            finally:
                (self.replay_buffer, self._collecting), self._offline, self._value_bounds = own, False, None
        return self

    def _prepare_offline(self, data: Dataset, progress_bar: bool | None) -> None:
        """Settle what a fit takes from its dataset."""

    def _fit_offline(self, fit: Fit, data: Dataset) -> None:
        """Take the gradient steps, while the dataset is the replay buffer."""
        raise NotImplementedError

    # Drawing steps for an update.

    def _begin_update(self, whole: bool = False) -> ReplayBuffer:
        """Measure the newest steps, and set the learning rate. ``whole`` is for a fit, which measures its dataset."""
        self._engine_for_update()
        if (buffer := self.replay_buffer) is None or buffer.size() == 0:
            raise ValueError("The replay buffer is empty: call learn() or load_replay_buffer() before train()")
        if not hasattr(self, "_logger"):
            self._logger = Logger(None, [])
        if self._kept_info:
            replay.keep_info(buffer, self._kept_info)
        if not whole and (normalizer := self._agent.normalizer).is_due:
            if not self._random.is_installed:
                self._begin_training()
            # A buffer that was filled in another way is measured whole.
            rows = replay.newest_rows(buffer, normalizer.unseen_steps if normalizer.rewards.count else math.inf)
            steps = self._read(rows, gamma=1.0)
            self._measure_features(steps.observations)
            self._measure_rewards(steps.rewards, steps.discounts == 0)
            self._check_symptoms(self._exploration())
        self._update_learning_rate(self.policy.optimizer, whole)
        return buffer

    def _read(self, rows: np.ndarray, n_steps: int = 1, gamma: float | None = None) -> replay.Transitions:
        rewards_of = self._checked_rewards if self._changes_rewards else None
        gamma = self.gamma if gamma is None else gamma
        return replay.read(self.replay_buffer, rows, n_steps, gamma, self._agent.vec_normalizer, rewards_of)

    def _exploration(self) -> Exploration | None:
        """Of the policy in its latest steps, if it has taken any."""
        return None


def _put(index: int, batch: np.ndarray, observation: Any) -> None:
    """Undoing a normalisation leaves an integer slightly off."""
    batch[index] = (
        observation if batch.dtype.kind == "f" or np.asarray(observation).dtype.kind != "f" else np.rint(observation)
    )


def _shapes(space: spaces.Space) -> Any:
    return {key: part.shape for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
