"""What all the algorithms share: arguments, randomness, the temperature, the prior and the engine."""

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.base.prior_model import Reference, frozen_copy
from sb3_softrl.common.arguments import RULES, Rule, check_arguments, check_device, check_verbose, copy_kwargs, integer
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations, map_arrays, zero_based
from sb3_softrl.common.randomness import Randomness, preserved_globals
from sb3_softrl.common.schedules import Schedulable, ever_positive, is_schedule, parse_schedule, value_at
from sb3_softrl.common.spaces import check_spaces
from sb3_softrl.engines.fast.coverage import obstacle
from sb3_softrl.engines.interface import Engine
from sb3_softrl.experience.stepping import Stepper, check_finite, checked_statistics, name_of
from sb3_softrl.policies.distributions import Family, discrete_family
from sb3_softrl.policies.masks import RecordFinalMask
from sb3_softrl.policies.priors import ModelPrior, Prior, PriorArgument, fixed_prior
from sb3_softrl.storage.saving import SavedAlgorithm

EngineT = TypeVar("EngineT", bound=Engine)
SelfT = TypeVar("SelfT", bound="SoftAlgorithm")

# Adam moves a weight by about the learning rate per step, so a network cannot follow targets far above this.
_LARGE_RETURN = 1e4
# A schedule runs out with each call of `learn`, so a loop of short calls would learn next to nothing. The default rate
# decays over at least this many steps, and stops at this fraction of its start.
_SHORTEST_DECAY, _RATE_FLOOR = 100_000, 0.05


class SoftAlgorithm(SavedAlgorithm, Generic[EngineT]):
    """Comes before one of SB3's two bases in a class's list of parents, and passes its other arguments on to it."""

    _action_spaces: ClassVar[tuple[type, ...]]
    _rules: ClassVar[Mapping[str, Rule]] = RULES
    # Where the rate starts with `learning_rate=None`.
    _default_rate: ClassVar[float] = 1e-3

    _engine: EngineT
    _prior: Prior
    _random: Randomness

    def __init__(
        self,
        *,
        env: GymEnv | str | None,
        policy_kwargs: dict[str, Any] | None,
        verbose: int,
        temperature: Schedulable,
        prior: PriorArgument,
        engine: str,
        target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        verbose, kwargs["device"] = check_verbose(verbose), check_device(kwargs["device"])
        if env is not None:
            env = maybe_make_env(env, verbose)
            if isinstance(env, gym.Env | VecEnv):
                check_spaces(type(self).__name__, env.observation_space, env.action_space, self._action_spaces)
        super().__init__(env=env, policy_kwargs=copy_kwargs("policy_kwargs", policy_kwargs), verbose=verbose, **kwargs)
        self.temperature = temperature
        self.target_entropy = target_entropy
        self.engine = engine
        self.prior = prior
        self._adapted_temperature: float | None = None
        self._trained_with_masks = False
        # The generators' state on its way into or out of a file; `_random` holds the live ones.
        self._random_state: dict[str, Any] | None = None
        self._stepper: Stepper | None = None

    @property
    def prior(self) -> PriorArgument:
        """The prior as it was given; a model is a frozen copy. Assign to it to change the reference."""
        return vars(self)["prior"]

    @prior.setter
    def prior(self, prior: PriorArgument) -> None:
        owned = self._own(prior)
        if hasattr(self, "_prior"):
            self._prior = self._build_prior(owned)
        vars(self)["prior"] = owned

    def _own(self, prior: PriorArgument) -> PriorArgument:
        return frozen_copy(prior, self.device) if isinstance(prior, BaseAlgorithm) else copy.deepcopy(prior)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks"):
            env = RecordFinalMask(env)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    # Set-up. `load` runs it too, after filling in the saved attributes, so it resets no adapted state.

    def _setup_model(self) -> None:
        if not hasattr(self, "action_space"):
            raise ValueError("env must be an environment or the id of one, got None")
        check_arguments(self, self._rules)
        self._check_combinations()
        self._prior = self._build_prior(self.prior)
        saved, self._random_state = self._random_state, None
        if saved is None or saved["seed"] != self.seed:
            self._build_networks()
            self._random = Randomness(self.seed, self.device)
        else:
            self._restore_networks(saved)
        self._engine = self._build_engine()
        if self.engine == "numpy" and self._engine.name != "numpy":
            raise ValueError(f"engine='numpy' cannot be used: {obstacle(self.policy)}. Use engine='auto'.")

    def _restore_networks(self, random_state: dict[str, Any]) -> None:
        """Build a loaded model without disturbing the process's generators, or the env's if the run goes on."""
        seed = self.seed
        try:
            if self._last_obs is not None:
                self.seed = None
            with preserved_globals(self.device):
                self._build_networks()
        finally:
            self.seed = seed
        self._random = Randomness(seed, self.device)
        if seed is not None:
            self._random.restore(random_state)
        # Two loads of an unseeded model draw different numbers, except to go on with the same episodes.
        elif self._last_obs is not None:
            self._random.restore({**random_state, "predict": self._random.predict.bit_generator.state})

    def _build_networks(self) -> None:
        """Have SB3 build the policy and the buffer. The policy gets spaces that count from 0."""
        policy_class = self.policy_class

        def build(observation_space: spaces.Space, action_space: spaces.Space, *args: Any, **kwargs: Any) -> Any:
            return policy_class(zero_based(observation_space), zero_based(action_space), *args, **kwargs)

        self.policy_class = build  # type: ignore[assignment]
        try:
            super()._setup_model()  # type: ignore[safe-super]
        except AssertionError as error:
            raise ValueError(str(error)) from error
        except (TypeError, AttributeError) as error:
            raise TypeError(
                f"Cannot build the policy {getattr(policy_class, '__name__', policy_class)} with "
                f"policy_kwargs={self.policy_kwargs}, or its buffer, for {self.observation_space}: {error}"
            ) from error
        finally:
            self.policy_class = policy_class

    def _check_combinations(self) -> None:
        """Refuse arguments that are valid alone but not together."""
        if self.target_entropy is not None and (is_schedule(self.temperature) or self.temperature == 0):
            raise ValueError(
                f"target_entropy={self.target_entropy} adapts the temperature from a positive number on, "
                f"got temperature={self.temperature!r}"
            )

    def _setup_lr_schedule(self) -> None:
        rate = self.learning_rate
        if rate is None:
            rate = LinearSchedule(self._default_rate, _RATE_FLOOR * self._default_rate, 1 - _RATE_FLOOR)
        self.lr_schedule = FloatSchedule(parse_schedule(rate) if isinstance(rate, str) else rate)

    @property
    def _mask_parts(self) -> Sequence[slice]:
        return () if isinstance(self.action_space, spaces.Box) else discrete_family(self.action_space).parts

    def _build_prior(self, argument: PriorArgument) -> Prior:
        prior: Prior
        if isinstance(argument, BaseAlgorithm):
            prior = ModelPrior(self._mask_parts, Reference(argument, self))
        else:
            prior = fixed_prior(argument, self._mask_parts)
        if self.target_entropy is not None:
            highest = prior.max_entropy(self.action_space)
            if self.target_entropy > highest + 1e-6 or (self._mask_parts and self.target_entropy <= 0):
                raise ValueError(
                    f"target_entropy must be {'above 0 and ' if self._mask_parts else ''}at most {highest:.4f} nats, "
                    f"the largest possible entropy, got {self.target_entropy}"
                )
        return prior

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generators, the global ones, the action space and the env."""
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "_random"):
            self._random.restore({**Randomness(seed, self.device).state(), "seed": self.seed})

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train on ``env`` from now on. It must have the same spaces and number of envs."""
        n_envs = env.num_envs if isinstance(env, VecEnv) else 1
        if n_envs != self.n_envs:
            raise ValueError(
                f"env holds {n_envs} envs but the model has {self.n_envs}; "
                f"to change the number, use {type(self).__name__}.load(path, env)"
            )
        super().set_env(env, force_reset)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_engine", "_prior", "_random", "_stepper"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_stepper": None}

    # The engine.

    @abstractmethod
    def _build_engine(self) -> EngineT: ...

    def _refresh_engine(self) -> EngineT:
        """The engine, rebuilt if the policy was changed behind its back. Call it wherever user code may have run."""
        if self._engine is None or not self._engine.serves(self.policy):
            with th.inference_mode(False):  # The weights move, and must stay ordinary tensors.
                self._engine = self._build_engine()
            if self.engine == "numpy" and self._engine.name != "numpy":
                self._warn_once(f"Falling back from engine='numpy' to autograd: {obstacle(self.policy)}.")
        return self._engine

    @property
    def engine_name(self) -> str:
        """The engine in use: ``"numpy"`` or ``"autograd"``."""
        return self._refresh_engine().name

    @abstractmethod
    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        """π(·|s) for a batch, with the masks and the prior's support applied."""

    def _read_observation(self, observation: Any) -> tuple[Observations, bool]:
        """What a caller passed as a batch of observations, and whether it was one."""
        shape = self.observation_space.shape
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError(
                "The observation is a tuple, which comes of mixing Gym API and VecEnv API: a Gymnasium env's reset() "
                "returns (observation, info), where a VecEnv's returns the observation alone."
            )
        if isinstance(observation, np.ndarray) and shape in (observation.shape, observation.shape[1:]):
            batched = observation.shape != shape
            observations = observation if batched else observation[None]
        else:
            tensors, batched = self.policy.obs_to_tensor(observation)
            observations = map_arrays(lambda tensor: tensor.cpu().numpy(), tensors)
        check_finite("observation", observations)
        self._check_normalized(observations)
        return observations, batched

    # Schedules and the temperature.

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout usually overshoots the budget.
        self._current_progress_remaining = max(0.0, 1 - num_timesteps / total_timesteps) if total_timesteps else 1.0

    def _now(self, name: str) -> float:
        """The present value of a schedulable argument."""
        value = value_at(getattr(self, name), self._current_progress_remaining)
        if not 0 <= value < np.inf and not (name == "ent_coef" and np.isfinite(value)):
            raise ValueError(
                f"{name} must be finite and at least 0, but is {value} with "
                f"progress_remaining={self._current_progress_remaining:g}"
            )
        return value

    def _update_learning_rate(self, optimizers: Any) -> None:
        progress = self._current_progress_remaining
        if self.learning_rate is None:
            progress = max(0.0, 1 - self.num_timesteps / max(self._total_timesteps, _SHORTEST_DECAY))
        rate = self.lr_schedule(progress)
        if not 0 <= rate < np.inf:
            raise ValueError(f"learning_rate must be finite and at least 0, but its schedule gave {rate}")
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups:
                group["lr"] = rate

    @property
    def current_temperature(self) -> float:
        """The τ in force: the adapted one with ``target_entropy``, else ``temperature`` at this point of the run."""
        if self.target_entropy is None or self._adapted_temperature is None:
            return self._now("temperature")
        return self._adapted_temperature

    # Training.

    def _learn(self: SelfT, total_timesteps: int, *args: Any) -> SelfT:
        """SB3's ``learn``, on the model's own generators."""
        if self.env is None:
            raise ValueError("The model has no env to learn on: pass env= to load(), or call set_env()")
        total_timesteps = integer(0)("total_timesteps", total_timesteps)
        try:
            with self._random.installed():
                return super().learn(total_timesteps, *args)  # type: ignore[safe-super]
        except NonFiniteError as error:
            self._last_obs = None  # The env has moved on, so learning again starts with a reset.
            raise NonFiniteError(
                f"{error} at step {self.num_timesteps} of {name_of(self.env)}. "
                "Training stopped before this reached the weights."
            ) from None

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        resets = reset_num_timesteps or self._last_obs is None
        with checked_statistics(self._vec_normalize_env if resets else None):
            total, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
        self._update_current_progress_remaining(self.num_timesteps, total)
        self._stepper = None
        self._forget_unused_normalizer()
        # What made the engine fall back may be gone by now.
        if self._engine is not None and self._engine.name != "numpy":
            self._engine = self._build_engine()
        self._refresh_engine()
        self._last_obs = map_arrays(np.array, self._last_obs)  # The env may overwrite its own array.
        check_finite("observation", self._last_obs)
        normalizer = self._vec_normalize_env
        if normalizer is not None and normalizer.norm_reward and ever_positive(self.temperature):
            self._warn_once(
                "temperature > 0 with VecNormalize(norm_reward=True): the temperature is in the units of the "
                "normalised reward, whose scale drifts. Pass norm_reward=False for a fixed objective."
            )
        if self.prior is not None and not ever_positive(self.temperature):
            self._warn_once("At temperature=0 the prior only forbids its zeros; set a temperature to stay near it.")
        return total, callback

    def _stepper_for(self, env: VecEnv) -> Stepper:
        if self._stepper is None or self._stepper.env is not env:
            self._stepper = Stepper(env, self._mask_parts)
            self._trained_with_masks = self._stepper.masked
        return self._stepper

    def _check_scale(self, targets: np.ndarray) -> None:
        if np.vdot(targets, targets) > targets.size * _LARGE_RETURN**2:
            self._warn_once(
                f"Returns exceed {_LARGE_RETURN:g}. A network cannot fit values this large, and their gradient takes "
                "up all of max_grad_norm, so little may be learned. Scale the rewards down, or use VecNormalize."
            )
