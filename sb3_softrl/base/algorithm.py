"""What the two bases share: arguments, set-up, the temperature, the prior, queries and files."""

import copy
import math
import os
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any, ClassVar, Generic, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule, get_system_info
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_softrl.base.autoscale import Autoscaler, Scaling
from sb3_softrl.base.prior_model import PriorFunction, PriorModel, frozen_copy
from sb3_softrl.base.symptoms import Exploration, Symptoms
from sb3_softrl.common import arguments as rules
from sb3_softrl.common.arguments import Assignments, Rule, check_arguments, check_device, check_verbose, copy_kwargs
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.mismatches import Ranges, SpaceError, check_keys
from sb3_softrl.common.observations import (
    Observations,
    arrays_of,
    count_rows,
    in_shape_of,
    map_arrays,
    network_space,
    with_scalars_as_vectors,
)
from sb3_softrl.common.randomness import Randomness, preserved_globals
from sb3_softrl.common.schedules import Schedulable, ever_positive, is_schedule, parse_schedule, value_at
from sb3_softrl.common.spaces import check_spaces, same_observations
from sb3_softrl.common.structures import unnested
from sb3_softrl.datasets.columns import encode
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.fast.coverage import obstacle
from sb3_softrl.engines.interface import Engine
from sb3_softrl.engines.sequences import Sequences, as_state, from_state
from sb3_softrl.engines.updates import refuse_bad_step
from sb3_softrl.experience.logged import SpacesOf, table_of
from sb3_softrl.experience.statistics import Steps
from sb3_softrl.experience.stepping import Stepper, check_finite, checked_statistics, name_of
from sb3_softrl.experience.vector_env import as_vec_env
from sb3_softrl.policies.action_distribution import as_distribution
from sb3_softrl.policies.distributions import Categorical, Family, log_softmax
from sb3_softrl.policies.masks import RecordFinalMask, read_masks
from sb3_softrl.policies.priors import FunctionPrior, ModelPrior, Prior, PriorArgument, fixed_prior
from sb3_softrl.policies.product import family_of
from sb3_softrl.policies.q_actions import MOST_COMBINATIONS
from sb3_softrl.storage.archive import Archive, PathOrFile
from sb3_softrl.storage.blueprint import Blueprint
from sb3_softrl.storage.kept_normalizer import KeptNormalizer
from sb3_softrl.storage.loading import load_model, read_parameters
from sb3_softrl.storage.saving import save_model

EngineT = TypeVar("EngineT", bound=Engine)
SelfT = TypeVar("SelfT", bound="SoftAlgorithm")
# A dataset gives a model its spaces, and no env.
EnvArgument = GymEnv | Dataset | str | None

# Action bounds beyond this stand for no bound at all.
_LARGE_BOUND = 1e18
_MOST_STATELESS_CALLS = 100
# A schedule runs out with each call of `learn`, so a loop of short calls would learn next to nothing. The default rate
# decays over at least this many steps, and stops at this fraction of its start.
_SHORTEST_DECAY, _RATE_FLOOR = 100_000, 0.05


class SoftAlgorithm(BaseAlgorithm, Generic[EngineT]):
    """Comes before one of SB3's two bases in a class's list of parents, and passes its other arguments on to it."""

    safe_classes: ClassVar[Sequence[type]] = ()
    """Classes that ``load(safe=True)`` may build for this algorithm, besides the stock ones and ``policy_aliases``."""

    # Each class extends these four for its own arguments.
    _rules: ClassVar[dict[str, Rule]] = {
        "autoscale": rules.flag,
        "engine": rules.one_of("auto", "autograd", "numpy"),
        "gamma": rules.FRACTION,
        "learning_rate": rules.optional(rules.schedulable(rules.NON_NEGATIVE)),
        "policy_kwargs": rules.policy_arguments,
        "seed": rules.optional(rules.number("an integer from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, whole=True)),
        "stats_window_size": rules.integer(1),
        "target_entropy": rules.optional(rules.FINITE),
        "temperature": rules.schedulable(rules.NON_NEGATIVE),
    }
    # Arguments from which a value is adapted, and the attribute of that value. A new argument starts it afresh.
    _adapted: ClassVar[dict[str, str]] = {"temperature": "_adapted_temperature"}
    # Arguments that are read only once, and the attribute that is then built from them.
    _built_into: ClassVar[dict[str, str]] = dict.fromkeys(["policy_class", "policy_kwargs", "use_sde"], "policy")
    # Arguments that `load` cannot change.
    _tied_to_weights: ClassVar[tuple[str, ...]] = ("policy_kwargs",)

    _action_spaces: ClassVar[tuple[type, ...]]
    # Where the rate starts with `learning_rate=None`.
    _default_rate: ClassVar[float] = 1e-3
    # With autoscale, the size of a large return in the units of the layer that gives values.
    _value_span: ClassVar[float]
    # A value is the sum of this many outputs.
    _value_terms: Any = 1
    # Whether `train` minimises `loss`.
    _calls_loss: ClassVar[bool] = True

    # A class that adapts τ takes this as an argument.
    target_entropy: float | None = None
    # Whether the policy is recurrent.
    _remembers = False
    _stateless_calls = 0
    # `learn_offline` sets it: see `Prior.cutoff`.
    _prior_cutoff = 0.0
    # The columns and labels of the table that the model was built on or has learned from.
    _table: dict[str, Any] | None = None

    temperature: Schedulable
    engine: str
    autoscale: bool

    _engine: EngineT
    _prior: Prior
    _random: Randomness

    def __init__(
        self,
        *,
        env: EnvArgument,
        policy_kwargs: dict[str, Any] | None,
        verbose: int,
        temperature: Schedulable,
        prior: PriorArgument,
        engine: str,
        autoscale: bool,
        settings: dict[str, Any],
        **kwargs: Any,
    ) -> None:
        """``settings`` are further arguments to keep as attributes, and ``kwargs`` are for SB3's class."""
        verbose, kwargs["device"] = check_verbose(verbose), check_device(kwargs["device"])
        has_env = not isinstance(env, Dataset)
        table = table_of(env)
        if env is not None:
            env = as_vec_env(maybe_make_env(SpacesOf(env) if isinstance(env, Dataset) else env, verbose))
            if isinstance(env, gym.Env | VecEnv):
                check_spaces(type(self).__name__, env.observation_space, env.action_space, self._action_spaces)
        settings |= {"temperature": temperature, "engine": engine, "autoscale": autoscale}
        own, given = dict(vars(self)), kwargs | settings
        for name in sorted(own.keys() & given.keys() & self._rules.keys() - {"ent_coef", "vf_coef"}):
            if (value := own.pop(name)) is not given[name]:
                warnings.warn(
                    f"{type(self).__name__} sets self.{name}={value!r}, but {name} is an argument of its base, which "
                    f"keeps {given[name]!r} there. Give your own another name, or pass it on as {name}=.",
                    stacklevel=2,
                )
        super().__init__(env=env, policy_kwargs=copy_kwargs("policy_kwargs", policy_kwargs), verbose=verbose, **kwargs)
        vars(self).update(own | settings)  # SB3 sets `vf_coef` and the like, which are a subclass's own here.
        if not has_env:
            self.env, self._table = None, table
        self.prior = prior
        self._adapted_temperature: float | None = None
        self._trained_with_masks = False
        self._normalizer = KeptNormalizer()
        self._stepper: Stepper | None = None
        self._warned: set[str] = set()
        self._symptoms = Symptoms()

    @property
    def prior(self) -> PriorArgument:
        """The prior as it was given; a model is a frozen copy. Assign to it to change the reference."""
        return vars(self)["prior"]

    @prior.setter
    def prior(self, prior: PriorArgument) -> None:
        owned = frozen_copy(prior, self.device) if isinstance(prior, BaseAlgorithm) else copy.deepcopy(prior)
        if hasattr(self, "_prior"):
            self._prior = self._build_prior(owned)
            self._prior.cutoff = 0.0
        for name in ("_prior_cutoff", "_prior_memory"):
            vars(self).pop(name, None)
        vars(self)["prior"] = owned

    def _warn_once(self, *messages: str) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, stacklevel=3)

    @classmethod
    @cache
    def _has_own(cls, method: str) -> bool:
        """Whether a class from outside this package supplies the method."""
        return not next(base for base in cls.__mro__ if method in vars(base)).__module__.startswith("sb3_softrl.")

    # Set-up. `load` runs it too, after filling in the saved attributes, so it resets no adapted state.

    def _setup_model(self) -> None:
        if not hasattr(self, "action_space"):
            raise ValueError("env must be an environment or the id of one, got None")
        check_arguments(self, self._rules)
        self._check_combinations()
        self._setup_lr_schedule()
        if "_saved_normalizer" in vars(self):
            self._normalizer = KeptNormalizer(vars(self).pop("_saved_normalizer"))
        random_state = vars(self).pop("_random_state", None)
        # A loaded model disturbs neither the process's generators nor, if its episodes go on, the env's.
        loaded = random_state is not None and random_state["seed"] == self.seed
        goes_on = loaded and self._last_obs is not None
        with preserved_globals(self.device) if loaded else nullcontext():
            self.set_random_seed(None if goes_on else self.seed)
            try:
                self.policy = self._build_policy(self.policy_class, self.policy_kwargs).to(self.device)
                self._build_buffer()
            except AssertionError as error:
                raise ValueError(str(error)) from error
            except (TypeError, AttributeError) as error:
                advice = ". For memory, use MlpLstmPolicy" if "keyword argument 'lstm_" in str(error) else ""
                raise TypeError(
                    f"Cannot build the policy {getattr(self.policy_class, '__name__', self.policy_class)} with "
                    f"policy_kwargs={self.policy_kwargs}, or its buffer, for {self.observation_space}: {error}" + advice
                ) from error
        self._random = Randomness(self.seed, self.device)
        if loaded and self.seed is not None:
            self._random.restore(random_state)
        elif goes_on:  # Two loads of an unseeded model draw different numbers, except to go on with the same episodes.
            self._random.restore({**random_state, "predict": self._random.predict.bit_generator.state})
        self._prior = self._build_prior(self.prior)
        self._blueprint = Blueprint(self.policy, self.policy_class, self.policy_kwargs)
        self._assignments = self._watch_arguments()
        units = vars(self).pop("_saved_units", None)
        self._scaling = Scaling() if units is None else Scaling.from_saved(units)
        if units is None:
            self._autoscaler.start()
        self._engine = self._autoscaler.attach(self._build_engine())
        if self.engine == "numpy" and self._engine.name != "numpy":
            raise ValueError(f"engine='numpy' cannot be used: {obstacle(self.policy)}. Use engine='auto'.")
        self._warn_once(*self._normalizer.doubts_about_env(self._vec_normalize_env) if self.env else ())

    def _check_combinations(self) -> None:
        """Refuse arguments that are valid alone but not together."""
        if self.target_entropy is not None and (is_schedule(self.temperature) or self.temperature == 0):
            raise ValueError(
                f"target_entropy={self.target_entropy} adapts the temperature from a positive number on, "
                f"got temperature={self.temperature!r}"
            )

    def _build_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        both = network_space(self.observation_space), network_space(self.action_space)
        return policy_class(*both, self.lr_schedule, **policy_kwargs)

    @abstractmethod
    def _build_buffer(self) -> None: ...

    @abstractmethod
    def _build_engine(self) -> EngineT: ...

    @abstractmethod
    def _run_networks(self, observations: Any) -> Any:
        """Pass tensors through each network that is trained."""

    @abstractmethod
    def _value_networks(self) -> Sequence[th.nn.Module]:
        """The trained networks whose outputs are returns."""

    def _setup_lr_schedule(self) -> None:
        rate = self.learning_rate
        if rate is None:
            rate = LinearSchedule(self._default_rate, _RATE_FLOOR * self._default_rate, 1 - _RATE_FLOOR)
        self.lr_schedule = FloatSchedule(parse_schedule(rate) if isinstance(rate, str) else rate)

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self.observation_space)

    @cached_property
    def _mask_parts(self) -> Sequence[slice]:
        return family_of(self.action_space).parts

    def _prior_parts(self, model: Any) -> Sequence[slice]:
        """The layout of the probabilities that a model gives as this one's prior."""
        same = model.action_space == self.action_space
        if same and hasattr(model, "_layout") and model._layout.joint and len(self._mask_parts) > 1:
            raise ValueError(
                f"prior is a {type(model).__name__}, which ties the components of a MultiDiscrete action together, and "
                f"{type(self).__name__} draws them independently. Let a KLPPO imitate it, and pass that as prior."
            )
        return self._mask_parts

    def _build_prior(self, argument: PriorArgument) -> Prior:
        prior: Prior
        if isinstance(argument, BaseAlgorithm):
            prior = ModelPrior(self._prior_parts(argument), PriorModel(argument, self))
            prior.cutoff = self._prior_cutoff
        elif callable(argument):
            prior = FunctionPrior(self._mask_parts, PriorFunction(argument, self))
        else:
            prior = fixed_prior(argument, self._mask_parts, self.observation_space)
        if self.target_entropy is not None:
            prior.check_target_entropy(self.target_entropy, self.action_space)
        return prior

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generators, the global ones, the action space and the env."""
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "_random"):
            self._random.restore({**Randomness(seed, self.device).state(), "seed": self.seed})

    # Following what user code has done to the model.

    def _refresh(self, acting: bool = False) -> EngineT:
        """Take up assigned arguments, and return an engine for the policy as it is now. Call it after user code.

        :param acting: The engine will take no gradient step before the next call.
        """
        if changed := self._assignments.changed(self):
            check_arguments(self, {name: rule for name, rule in self._rules.items() if name in changed})
            self._check_combinations()
            self._take_assignments(changed)
            self._assignments = self._watch_arguments()
        if self._engine is None or not self._engine.serves(self.policy, acting):
            with th.inference_mode(False):  # The weights move, and must stay ordinary tensors.
                self._engine = self._autoscaler.attach(self._build_engine())
            if self.engine == "numpy" and self._engine.name != "numpy":
                self._warn_once(f"Falling back from engine='numpy' to autograd: {obstacle(self.policy)}.")
        return self._engine

    def _undisturbed(self, passive: bool) -> bool:
        """Whether no user code can have run since ``learn`` or ``train`` last called :meth:`_refresh`."""
        return passive and self._random.is_installed and not any(map(self._has_own, ("train", "collect_rollouts")))

    def _watch_arguments(self) -> Assignments:
        return Assignments(self, [*self._rules, *self._built_into, *self._built_into.values(), "lr_schedule"])

    def _take_assignments(self, changed: set[str]) -> None:
        """Do for new values what ``load`` would. Most arguments are read whenever they are needed, and need nothing."""
        for name in changed & self._adapted.keys():
            setattr(self, self._adapted[name], None)
        if "learning_rate" in changed and "lr_schedule" not in changed:
            self._setup_lr_schedule()
        if "target_entropy" in changed:
            self._prior = self._build_prior(self.prior)
        if "seed" in changed:
            self.set_random_seed(self.seed)
        if changed & {"engine", "autoscale"}:
            self._engine = None  # type: ignore[assignment]
        for name, built in self._built_into.items():
            if name in changed and built not in changed:
                self._warn_once(f"Assigning {name} has no effect on model.{built}, which is built already.")

    @property
    def engine_name(self) -> str:
        """The engine in use: ``"numpy"`` or ``"autograd"``."""
        return self._refresh().name

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_stepper": None}

    # The env and its normaliser.

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = as_vec_env(env)
        if isinstance(env, gym.Env) and env.has_wrapper_attr("action_masks"):
            env = RecordFinalMask(env)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train on ``env`` from now on. It must have the same spaces and number of envs."""
        if isinstance(env, Dataset):
            raise TypeError("env must be an environment; pass a Dataset to imitate() or learn_offline()")
        env = as_vec_env(env)
        n_envs = env.num_envs if isinstance(env, VecEnv) else 1
        if n_envs != self.n_envs:
            raise ValueError(
                f"env holds {n_envs} envs but the model has {self.n_envs}; "
                f"to change the number, use {type(self).__name__}.load(path, env)"
            )
        self._normalizer.keep(self._vec_normalize_env)
        if same_observations(self.observation_space, env.observation_space):
            self.observation_space = env.observation_space
        super().set_env(env, force_reset)
        self._warn_once(*self._normalizer.doubts_about_env(self._vec_normalize_env))

    @property
    def has_normalizer(self) -> bool:
        """Whether the model was trained under ``VecNormalize``."""
        return self._normalizer.current(self._vec_normalize_env) is not None

    def restore_normalizer(self, venv: GymEnv, training: bool = False) -> VecNormalize:
        """Wrap an env in a ``VecNormalize`` with the options and statistics that the model was trained with.

        :param venv: A VecEnv, or a single Gymnasium env.
        :param training: Go on updating the statistics, and normalise rewards as in training. For more learning.
        """
        vectorized = venv if isinstance(venv, VecEnv) else self._wrap_env(venv)
        return self._normalizer.restore(self._vec_normalize_env, vectorized, training)

    # Schedules and the temperature.

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout usually overshoots the budget.
        self._current_progress_remaining = max(0.0, 1 - num_timesteps / total_timesteps) if total_timesteps else 1.0

    def scheduled_value(self, name: str, least: float = -math.inf) -> float:
        """The present value of an argument that may be a number, a schedule or like ``"lin_0.1"``.

        :param name: The attribute that holds it.
        :param least: A lower value is an error.
        """
        value = value_at(getattr(self, name), self._current_progress_remaining)
        if not (math.isfinite(value) and value >= least):
            raise ValueError(
                f"{name} must be finite{f' and at least {least:g}' if least > -math.inf else ''}, but is {value} with "
                f"progress_remaining={self._current_progress_remaining:g}"
            )
        return value

    def _adapted_value(self, name: str, adapting: bool) -> float:
        adapted = getattr(self, self._adapted[name]) if adapting else None
        if adapted is None or getattr(self, name) != self._assignments.seen[name]:
            return self.scheduled_value(name, 0)
        return adapted

    @property
    def current_temperature(self) -> float:
        """The τ in force: the adapted one with ``target_entropy``, else ``temperature`` at this point of the run."""
        if self.target_entropy is not None:
            return self._adapted_value("temperature", True)
        given = self.temperature  # This runs at every step, so a plain number takes a short cut.
        return given if type(given) is float and 0 <= given < math.inf else self.scheduled_value("temperature", 0)

    def _update_learning_rate(self, optimizers: Any, whole: bool = False) -> None:
        """``whole`` lets the default rate run out with this call, however short it is."""
        progress = self._current_progress_remaining
        if self.learning_rate is None and not whole:
            progress = max(0.0, 1 - self.num_timesteps / max(self._total_timesteps, _SHORTEST_DECAY))
        rate = self.lr_schedule(progress)
        if not 0 <= rate < np.inf:
            raise ValueError(f"learning_rate must be finite and at least 0, but its schedule gave {rate}")
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            for group in optimizer.param_groups:
                group["lr"] = rate

    # Training.

    @contextmanager
    def _learning(self, total_timesteps: float, log_interval: int | None) -> Iterator[tuple[Any, Any]]:
        """Around the loop of ``learn``, which runs on the model's own generators. Yields the two checked arguments."""
        if self.env is None:
            raise ValueError(
                "The model has no env to learn on: pass env= to load(), or call set_env(). To learn from a dataset, "
                f"call {'imitate' if hasattr(self, 'imitate') else 'learn_offline'}(dataset)."
            )
        budget = rules.number("a number of at least 0", lambda x: x >= 0)("total_timesteps", total_timesteps)
        interval = rules.optional(rules.integer(1))("log_interval", log_interval)
        try:
            with self._random.installed():
                yield budget if math.isinf(budget) else math.ceil(budget), interval
        except SpaceError as error:
            self._last_obs = None
            raise SpaceError(f"{error}. That was at step {self.num_timesteps} of {name_of(self.env)}.") from None
        except NonFiniteError as error:
            self._last_obs = None  # The env has moved on, so learning again starts with a reset.
            raise NonFiniteError(
                f"{error} at step {self.num_timesteps} of {name_of(self.env)}. "
                "Training stopped before this reached the weights."
            ) from None
        finally:
            self._autoscaler.vouch()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self._has_own("train"):
            optimizer: Any = self.policy.optimizer
            if refuse_bad_step not in optimizer._optimizer_step_pre_hooks.values():
                optimizer.register_step_pre_hook(refuse_bad_step)
        if self._engine is not None and self._engine.name != "numpy":
            self._engine = self._autoscaler.attach(self._build_engine())  # What made it fall back may be gone by now.
        self._refresh().coordinates = self._autoscaler.coordinates()
        normalizer = self._vec_normalize_env
        with checked_statistics(normalizer if reset_num_timesteps or self._last_obs is None else None):
            total, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
        self._last_obs = map_arrays(np.array, self._last_obs)  # The env may overwrite its own array.
        check_finite("observation", self._last_obs)
        self._ranges.check("The env's observation", self._last_obs)
        self._update_current_progress_remaining(self.num_timesteps, total)
        self._stepper = None
        if normalizer is None:  # Learning without it leaves a model that the old statistics no longer fit.
            self._normalizer.forget()
        self._warn_once(*self._doubts())
        return total, callback

    def _doubts(self) -> Iterator[str]:
        """Warnings about settings that are allowed, but seldom meant."""
        normalizer, soft, space = self._vec_normalize_env, ever_positive(self.temperature), self.action_space
        if soft and normalizer is not None and normalizer.norm_reward:
            yield (
                "temperature > 0 with VecNormalize(norm_reward=True): the temperature is in the units of the "
                "normalised reward, whose scale drifts. Pass norm_reward=False for a fixed objective."
            )
        if self.prior is not None and not soft:
            yield "At temperature=0 the prior only forbids its zeros; set a temperature to stay near it."
        if not self._calls_loss and self._has_own("loss") and not self._has_own("train"):
            yield f"{type(self).__name__}.loss is never called: its parent does not train by steps on one loss."
        squashed = isinstance(space, spaces.Box) and self.policy.squash_output
        if squashed and float(np.abs([space.low, space.high]).max()) > _LARGE_BOUND:  # type: ignore[attr-defined]
            yield (
                f"This policy spreads its actions over the whole of {space}, so they will be enormous. Give the env "
                "the bounds that make sense for it."
            )

    def _stepper_for(self, env: VecEnv) -> Stepper:
        if self._stepper is None or self._stepper.env is not env:
            self._stepper = Stepper(env, self._mask_parts)
            self._trained_with_masks = self._stepper.masked
        return self._stepper

    @property
    def _autoscaler(self) -> Autoscaler:
        return Autoscaler(self, self._scaling)

    def _see(self, steps: Steps, wait: bool = False) -> bool:
        """Measure some of the newest steps. Returns whether autoscale has changed what the networks compute."""
        scaler, exploration = self._autoscaler, self._exploration()
        changed = scaler.see(steps, wait)
        self._symptoms.check_rewards(self, scaler.statistics, scaled=scaler.enabled)
        if exploration is not None:
            self._symptoms.check_exploration(self, scaler.statistics, exploration)
        return changed

    def _after_rescaling(self) -> None:
        """Autoscale has changed what the networks compute."""

    @abstractmethod
    def _exploration(self) -> Exploration | None:
        """Of the policy in its latest steps, if it has taken any."""

    # Queries.

    @abstractmethod
    def _action_params(self, observations: Observations, masks: np.ndarray | None) -> tuple[Family, np.ndarray]:
        """π(·|s) for a batch, with the masks and the prior's support applied."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose an action for an observation, or for each of a batch.

        :param observation: As the env gives it.
        :param state: For a recurrent policy, what the last call returned. ``None`` starts an episode.
        :param episode_start: For a recurrent policy, True where the state is to be forgotten.
        :param deterministic: Take the policy's mode instead of a sample.
        :param action_masks: True where an action is allowed, as in sb3-contrib.
        :return: The action, and the next state. A batch of Dict or Tuple actions is an array with one for each env.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        if masks is None and self._trained_with_masks:
            self._warn_once(
                "This model was trained with action masks, but predict() got none and may pick a forbidden action. "
                "Pass action_masks=, or use sb3-contrib's maskable evaluate_policy and MaskableEvalCallback."
            )
        if self._remembers:
            self._stateless_calls = self._stateless_calls + 1 if state is None and episode_start is None else 0
            if self._stateless_calls == _MOST_STATELESS_CALLS:
                self._warn_once(
                    f"predict() has had no state {_MOST_STATELESS_CALLS} times in a row, so this recurrent policy "
                    "remembers nothing. Pass it back: action, state = model.predict(observation, state)."
                )
            actions = self._choose(steps := self._recall(observations, state, episode_start), masks, deterministic)
            state = as_state(steps.after)
        else:
            actions = self._choose(observations, masks, deterministic)
        return (actions if batched else actions[0] if actions.dtype.hasobject else actions.squeeze(axis=0)), state

    def _recall(self, observations: Observations, state: Any, episode_start: Any = None) -> Any:
        if not self._remembers:
            return observations
        shape = self._refresh(acting=True).memory_shape  # type: ignore[attr-defined]
        return Sequences(observations, from_state(state, episode_start, count_rows(observations), *shape[1:]))

    def action_distribution(
        self, observation: Any, action_masks: Any = None, *, state: Any = None
    ) -> th.distributions.Distribution:
        """π(·|observation), whose event is one whole action. Discrete choices count from 0, whatever the ``start``.

        It leaves out SoftDQN's ε and the clipping of Box actions. ``Dataset.collect`` and ``evaluate_offline`` use the
        probability of what is really played. ``state`` is as in ``predict``.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        family, params = self._action_params(self._recall(observations, state), masks)
        return as_distribution(
            family, self.action_space, th.tensor(params if batched else params[0], device=self.device)
        )

    def action_probabilities(self, observation: Any, action_masks: Any = None, *, state: Any = None) -> np.ndarray:
        """π(·|observation) for Discrete actions: (n_actions,), or (n, n_actions) for a batch.

        Where SoftDQN lists a MultiDiscrete action's combinations, these are theirs, in C order. It leaves out SoftDQN's
        ε. ``Dataset.collect`` records the probability of what is really played.
        """
        observations, masks, batched = self._read_query(observation, action_masks)
        family, params = self._action_params(self._recall(observations, state), masks)
        if not isinstance(family, Categorical):
            raise ValueError(
                f"action_probabilities needs Discrete actions, or a SoftDQN with at most {MOST_COMBINATIONS:,} "
                f"combinations, got {self.action_space}; use action_distribution"
            )
        probabilities = np.exp(log_softmax(params.astype(np.float64)))
        return probabilities if batched else probabilities[0]

    @property
    def labels(self) -> dict[str, list[str]]:
        """Those of the table that the model has learned from: for each column of labels, the label of each code."""
        return copy.deepcopy((self._table or {}).get("labels", {}))

    def encode(self, table: Any) -> np.ndarray:
        """New rows of the table that the model has learned from, as a batch of observations for ``predict``.

        :param table: As for ``Dataset.encode``.
        """
        return encode(table, (self._table or {}).get("columns", {}), self.labels, self.observation_space)

    def _choose(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        """Actions for the env, drawn without touching the generators that training uses."""
        family, params = self._action_params(observations, masks)
        return family.to_env(family.mode(params) if deterministic else family.sample(params, self._random.predict))

    def _read_query(self, observation: Any, action_masks: Any = None) -> tuple[Observations, np.ndarray | None, bool]:
        """What a caller passed as a batch of observations, its masks, and whether it was a batch."""
        space = self.observation_space
        if type(space) is spaces.Dict and isinstance(observation, dict | tuple):
            parts = unnested(observation, space.spaces)
            observation = parts if isinstance(observation, dict) or parts.keys() == space.keys() else observation
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError(
                "The observation is a tuple, which comes of mixing Gym API and VecEnv API: a Gymnasium env's reset() "
                "returns (observation, info), where a VecEnv's returns the observation alone."
            )
        if type(space) is spaces.Dict:
            check_keys("observation", space, observation)
            observation = {key: observation[key] for key in space}
        if isinstance(observation, np.ndarray) and space.shape in (observation.shape, observation.shape[1:]):
            batched = observation.shape != space.shape
            observations = observation if batched else observation[None]
        else:
            tensors, batched = self.policy.obs_to_tensor(with_scalars_as_vectors(space, observation))
            observations = in_shape_of(space, map_arrays(lambda tensor: tensor.cpu().numpy(), tensors))
            if len(counts := {len(part) for part in arrays_of(observations)}) > 1:
                raise ValueError(f"The parts of observation are batches of different sizes: {sorted(counts)}")
        check_finite("observation", observations)
        if self._ranges:
            self._ranges.check("observation", observations)
        if self._normalizer.current(self._vec_normalize_env) is not None:
            self._warn_once(*self._normalizer.doubts_about(self._vec_normalize_env, observations))
        if action_masks is None:
            return observations, None, batched
        return observations, read_masks(action_masks, self._mask_parts, count_rows(observations)), batched

    # Deployment. Its modules are imported on first use, since most runs need none of them.

    def as_module(self) -> th.nn.Module:
        """A frozen copy of the whole agent: from raw observations, and masks, to ``predict(deterministic=True)``."""
        from sb3_softrl.deployment.agent import build_agent

        self._refresh()
        return build_agent(self)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write :meth:`as_module` as a file that runs without this package.

        :param path: It ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``.
        """
        from sb3_softrl.deployment.files import export_model

        self._refresh()
        export_model(self, path)

    # Files.

    def _excluded_save_params(self) -> list[str]:
        parts = ["_assignments", "_blueprint", "_engine", "_normalizer", "_prior", "_random", "_stepper", "_warned"]
        return [
            *super()._excluded_save_params(),
            "lr_schedule",
            "_mask_parts",
            "_ranges",
            "_remembers",
            "_stateless_calls",
            "_scaling",
            "_symptoms",
            *parts,
        ]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _size_limits(self) -> dict[str, int]:
        """The largest values that a file may give these arguments under ``safe=True``."""
        return {"n_envs": 10**5, "n_steps": 10**7, "batch_size": 10**7}

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model. Whatever goes wrong meanwhile, a file already at ``path`` stays whole.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to keep that are left out by default, such as ``"env"``.
        """
        # Whatever is wrong, the weights are written: they may be all that there is of a long run.
        try:
            if self._assignments.changed(self):
                self._refresh()
        except (ValueError, TypeError) as error:
            warnings.warn(f"load will refuse this file unless it is given a better value: {error}", stacklevel=2)
        state = {"_random_state": self._random.state(), "_saved_units": self._autoscaler.to_save()}
        state["_saved_normalizer"] = self._normalizer.to_save(self._vec_normalize_env)  # type: ignore[assignment]
        with preserved_globals(self.device):
            recipe = self._blueprint.recipe_for(self.policy, self._build_policy, self._rules)
        if recipe is None:
            warnings.warn(
                "model.policy is no longer what its class and arguments build, so load cannot restore it. To open this "
                "file, change a new model's policy in the same way, and call its set_parameters(path).",
                stacklevel=2,
            )
        state |= dict(zip(["policy_class", "policy_kwargs"], recipe or (), strict=False))  # type: ignore[arg-type]
        save_model(self, path, exclude or (), include or (), state)

    @classmethod
    def load(
        cls: type[SelfT],
        path: PathOrFile,
        env: EnvArgument = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        safe: bool = False,
        **kwargs: Any,
    ) -> SelfT:
        """Make a new model from a file.

        :param path: What ``save`` was given.
        :param env: An env to go on learning in. Predicting needs none.
        :param device: Where the model will run.
        :param custom_objects: Values to use in place of the saved attributes of these names, which are not read.
        :param print_system_info: Print the library versions of this process and of the file.
        :param force_reset: ``False`` goes on with the episodes in progress; ``env`` must then be the same object.
        :param safe: Unpickle nothing, import nothing that the file names and build nothing huge, or refuse the file.
        :param kwargs: New values for the constructor's arguments.
        """
        archive = Archive(path, safe)
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
            print("== SAVED MODEL SYSTEM INFO ==", (archive.read("system_info.txt") or b"").decode(), sep="\n")
        env = None if isinstance(env, Dataset) else env
        return load_model(cls, archive, env, device, custom_objects or {}, force_reset, safe, kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a saved model, or from what ``get_parameters`` returned."""
        super().set_parameters(read_parameters(self, load_path_or_dict, device), exact_match, device)
