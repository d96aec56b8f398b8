"""How a model is set up and kept up to date: its arguments, its agent, the temperature and the prior.

A model is an SB3 class in front of an agent, an engine and a collector. Each owns its state, and none is handed the
model. A class extends ``_rules`` for its own arguments, ``_adapted`` for a value that it steers, and ``_parts`` for an
object that gives its own state to the file. ``load`` builds an empty model, fills in its attributes and then calls
``_setup_model``, which therefore must not reset adapted state.
"""

import copy
import inspect
import math
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule, get_device
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_softrl.agent.batches import Steps
from sb3_softrl.agent.extractors import with_fitting_extractor
from sb3_softrl.agent.masks import RecordFinalMask
from sb3_softrl.agent.networks import Network, declare
from sb3_softrl.agent.normalizer import NO_BOUND, Normalizer
from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.base.kept_normalizer import KeptNormalizer
from sb3_softrl.base.limits import Prices, check_limits
from sb3_softrl.base.prior_model import frozen_copy, prior_for
from sb3_softrl.base.symptoms import Exploration, Progress, Symptoms
from sb3_softrl.common import arguments as rules
from sb3_softrl.common.arguments import (
    Assignments,
    Rule,
    arguments_of,
    check_arguments,
    check_device,
    check_verbose,
    copy_kwargs,
    is_auto,
)
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.extras import missing
from sb3_softrl.common.info import means_of, numbers_in, record_all
from sb3_softrl.common.mismatches import Ranges, SpaceError, check_finite
from sb3_softrl.common.observations import Observations, map_arrays, network_space
from sb3_softrl.common.randomness import Randomness, preserved_globals
from sb3_softrl.common.schedules import Schedulable, ever_positive, is_schedule, parse_schedule, value_at
from sb3_softrl.common.spaces import check_spaces, same_observations
from sb3_softrl.data.collector import Collector, Record
from sb3_softrl.data.logged import SpacesOf, check_table, table_of
from sb3_softrl.data.sources import checked_statistics, name_of, naming_bad_rewards, seat
from sb3_softrl.data.vector_env import as_vec_env
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.engines.coverage import obstacle
from sb3_softrl.engines.interface import Engine, refuse_bad_step
from sb3_softrl.engines.selection import engine_for
from sb3_softrl.storage.blueprint import Blueprint

# A dataset gives a model its spaces, and no env.
EnvArgument = GymEnv | Dataset | str | None

# A schedule runs out with each call of `learn`, so a loop of short calls would learn next to nothing. The default rate
# decays over at least this many steps, and stops at this fraction of its start.
_SHORTEST_DECAY, _RATE_FLOOR = 100_000, 0.05
# Unless `log_std_init` is given, a Gaussian's σ starts at this share of the box's radius.
_FIRST_SPREAD = 0.6


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments among a constructor's ``locals()``."""
    return {name: value for name, value in arguments.items() if name not in ("self", "__class__")}


class SoftModel(BaseAlgorithm):
    """The front of an agent, an engine and a collector. It passes SB3's arguments on, and keeps the others."""

    info_keys: ClassVar[Sequence[str]] = ()
    """Numbers to keep from each step's info, for :meth:`rewards` and for ``batch.info``."""

    # Each class extends these four for its own arguments.
    _rules: ClassVar[dict[str, Rule]] = {
        "autoscale": rules.flag,
        "engine": rules.one_of("auto", "autograd", "numpy"),
        "gamma": rules.FRACTION,
        "learning_rate": rules.optional(rules.schedulable(rules.NON_NEGATIVE)),
        "limits": check_limits,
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
    # Where `target_entropy` starts to adapt τ from, in place of "auto".
    _first_temperature: ClassVar[float]
    # With autoscale, the size of a large return in the units of the layer that gives values.
    _value_span: ClassVar[float]
    # Whether the loss depends on the env's rewards.
    _reads_rewards: ClassVar[bool] = True
    # Whether `train` minimises `loss`.
    _calls_loss: ClassVar[bool] = True

    # A class that adapts τ takes this as an argument.
    target_entropy: float | None = None
    limits: dict[str, float] | None = None
    # `learn_offline` sets it: see `Prior.cutoff`.
    _prior_cutoff = 0.0
    # The columns and labels of the table that the model was built on or has learned from.
    _table: dict[str, Any] | None = None

    # Those envs, each a `SelfPlay`, in which it learns against itself.
    _games: Sequence[Any] = ()
    # Whether no user code has run since the policy was last looked at.
    _unwatched = False

    temperature: Schedulable
    engine: str
    autoscale: bool

    _agent: Any
    _engine: Engine
    _random: Randomness

    def __init__(self, *, env: EnvArgument, prior: PriorArgument = None, **arguments: Any) -> None:
        own, table, has_env = dict(vars(self)), table_of(env), not isinstance(env, Dataset)
        for name in sorted(own.keys() & arguments.keys() & self._rules.keys() - {"ent_coef", "vf_coef"}):
            if (value := own.pop(name)) is not arguments[name]:
                warnings.warn(
                    f"{type(self).__name__} sets self.{name}={value!r}, but {name} is an argument of its base, which "
                    f"keeps {arguments[name]!r} there. Give your own another name, or pass it on as {name}=.",
                    stacklevel=2,
                )
        if env is not None:
            env = as_vec_env(SpacesOf(env) if isinstance(env, Dataset) else env)
            if isinstance(env, gym.Env | VecEnv):
                check_spaces(type(self).__name__, env.observation_space, env.action_space, self._action_spaces)
                arguments["policy"] = self._policy_for(env.observation_space, arguments["policy"])
        auto = isinstance(arguments["device"], str) and arguments["device"] == "auto"
        arguments |= {name: copy_kwargs(name, value) for name, value in arguments.items() if name.endswith("_kwargs")}
        arguments |= {"verbose": check_verbose(arguments["verbose"]), "_init_setup_model": False}
        arguments["device"] = "cpu" if auto else check_device(arguments["device"])
        theirs = inspect.signature(super().__init__).parameters.keys() & arguments.keys()
        super().__init__(env=env, **{name: arguments.pop(name) for name in theirs})
        arguments.pop("_init_setup_model", None)
        vars(self).update(own | arguments)  # SB3 sets `vf_coef` and the like, which are a subclass's own here.
        if not has_env:
            self.env, self._table = None, table
        # Whether the model leaves the CPU if the fast engine does not cover its policy.
        self._auto_device = auto
        self.prior = prior
        self.raw_observations: bool | None = None
        self._adapted_temperature: float | None = None
        self._trained_with_masks = False
        self._kept_normalizer, self._symptoms = KeptNormalizer(), Symptoms()
        self._collector: Collector | None = None
        self._warned: set[str] = set()

    def _keep_own(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """From a constructor's ``locals()``: keep the arguments that its base does not take, and return the others."""
        taken, arguments = arguments_of(arguments["__class__"].__base__), given(arguments)
        vars(self).update({name: arguments.pop(name) for name in arguments.keys() - taken})
        return arguments

    def _policy_for(self, space: spaces.Space, policy: Any) -> Any:
        """``"MlpPolicy"`` serves for Dict observations too."""
        for_dicts = policy.replace("Mlp", "MultiInput") if isinstance(policy, str) else None
        return for_dicts if isinstance(space, spaces.Dict) and for_dicts in self.policy_aliases else policy

    # What a subclass may write, besides its loss.

    def networks(self) -> dict[str, Network]:
        """Further networks, by name. A loss reads one as ``now[name]``, and so trains it. They are saved too."""
        return {}

    def rewards(self, steps: Steps) -> np.ndarray:
        """The rewards to learn from, one for each step. Logs and evaluations keep the env's own."""
        return steps.rewards

    @property
    def multipliers(self) -> dict[str, float]:
        """For each of ``limits``, the reward that one unit of that cost now takes away."""
        return self._prices.of(self.limits or {})

    @property
    def _circles(self) -> bool:
        """Under a price, or in a game with secrets, the best policy is a mixture, and a learner circles round it."""
        return bool(self.limits) or self._bluffs

    @property
    def _bluffs(self) -> bool:
        return any(game.has_secrets for game in self._games)

    @property
    def _kept_info(self) -> Sequence[str]:
        return tuple(dict.fromkeys([*self.info_keys, *self.limits])) if self.limits else self.info_keys

    @property
    def _changes_rewards(self) -> bool:
        return bool(self.limits) or self._has_own("rewards")

    def _checked_rewards(self, steps: Steps) -> np.ndarray:
        if getattr(self._vec_normalize_env, "norm_reward", False):
            raise ValueError(
                f"{'A limit' if self.limits else type(self).__name__ + '.rewards'} works in the env's units, and "
                "VecNormalize changes the reward's as it goes. Pass it norm_reward=False: the model scales its values "
                "itself."
            )
        rewards = self._own_rewards(steps) if self._has_own("rewards") else steps.rewards
        return rewards - sum(price * steps.info[key] for key, price in self.multipliers.items() if price)

    def _own_rewards(self, steps: Steps) -> np.ndarray:
        rewards = self.rewards(steps._replace(actions=self._as_played(steps.actions), rewards=steps.rewards.copy()))
        if not isinstance(rewards, np.ndarray) or rewards.shape != steps.rewards.shape:
            found = f"the shape {rewards.shape}" if isinstance(rewards, np.ndarray) else f"a {type(rewards).__name__}"
            raise ValueError(f"rewards() must return a NumPy array of the shape {steps.rewards.shape}, got {found}")
        if not np.isfinite(rewards := rewards.astype(np.float32)).all():
            raise NonFiniteError(f"A reward from rewards() is {rewards[~np.isfinite(rewards)][0]}")
        return rewards

    def _as_played(self, actions: np.ndarray) -> np.ndarray:
        """From the actions that are kept to the env's."""
        return self._agent.to_env(actions)

    @property
    def prior(self) -> PriorArgument:
        """The prior as it was given; a model is a frozen copy. Assign to it to change the reference."""
        return vars(self)["prior"]

    @prior.setter
    def prior(self, prior: PriorArgument) -> None:
        device = "auto" if self._auto_device else self.device
        owned = frozen_copy(prior, device) if isinstance(prior, BaseAlgorithm) else copy.deepcopy(prior)
        if hasattr(self, "_agent"):
            self._give_prior(self._agent, owned, 0.0)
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
        owner = next((base for base in cls.__mro__ if method in vars(base)), SoftModel)
        return not owner.__module__.startswith(("sb3_softrl.", "stable_baselines3."))

    # Set-up. `load` runs it too, after filling in the saved attributes, so it resets no adapted state.

    def _setup_model(self) -> None:
        if not hasattr(self, "action_space"):
            raise ValueError("env must be an environment or the id of one, got None")
        check_arguments(self, self._rules)
        self._check_combinations()
        self._setup_lr_schedule()
        if isinstance(self.info_keys, str) or not all(isinstance(key, str) for key in self.info_keys):
            raise TypeError(f"info_keys must be a tuple of names, such as ('cost',), got {self.info_keys!r}")
        if not callable(self.networks):
            raise TypeError("networks must be a method that returns a dict of Network")
        saved = vars(self).pop("_saved_parts", {})
        self._prices = Prices(saved.get("prices"))
        # The numbers in the last info of each of the latest episodes.
        self._last_infos: deque[dict[str, float]] = deque(maxlen=self._stats_window_size)
        self._kept_normalizer.restore(saved.get("vec_normalize"))
        self._kept_normalizer.follow(self._vec_normalize_env)
        # A loaded model disturbs neither the process's generators nor, if its episodes go on, the env's.
        loaded = "random" in saved and saved["random"]["seed"] == self.seed
        goes_on = loaded and self._last_obs is not None
        with preserved_globals(self.device) if loaded else nullcontext():
            self.set_random_seed(None if goes_on else self.seed)
            self._build_policy_and_buffer()
        self._random = Randomness(self.seed, self.device)
        if loaded and self.seed is not None:
            self._random.restore(saved["random"])
        elif goes_on:  # Two loads of an unseeded model draw different numbers, except to go on with the same episodes.
            self._random.restore({**saved["random"], "predict": self._random.predict.bit_generator.state})
        self._blueprint = Blueprint(self.policy, self.policy_class, self.policy_kwargs)
        self._assignments, self._ranges = self._watch_arguments(), Ranges(self.observation_space)
        vars(self.policy)["_softrl_normalizer"] = normalizer = Normalizer(self.observation_space, new=True)
        if "normalizer" in saved:
            normalizer.restore(saved["normalizer"])
        self._rebuild()
        if self.autoscale and (radius := normalizer.fit_actions(self._agent.family)) is not None:
            log_std: Any = self.policy.log_std.detach()  # type: ignore[operator]
            radius = radius * (1 if "log_std_init" in self.policy_kwargs else _FIRST_SPREAD)
            log_std += log_std.new_tensor(np.log(radius) if log_std.shape[-1] == len(radius) else np.log(radius).mean())
        if not saved:
            normalizer.vouch(list(self.policy.parameters()))
        if self._refresh().name != self.engine == "numpy":
            raise ValueError(f"engine='numpy' cannot be used: {obstacle(self._agent)}. Use engine='auto'.")

    def _build_policy_and_buffer(self) -> None:
        try:
            self.policy = self._build_policy(self.policy_class, self.policy_kwargs)
            if self._auto_device and get_device("auto").type != "cpu" and obstacle(self._build_agent(self.policy)):
                self.device = get_device("auto")
            self.policy.to(self.device)
            self._build_buffer()
        except AssertionError as error:
            raise ValueError(str(error)) from error
        except (TypeError, AttributeError) as error:
            advice = ". For memory, use MlpLstmPolicy" if "keyword argument 'lstm_" in str(error) else ""
            raise TypeError(
                f"Cannot build the policy {getattr(self.policy_class, '__name__', self.policy_class)} with "
                f"policy_kwargs={self.policy_kwargs}, or its buffer, for {self.observation_space}: {error}" + advice
            ) from error

    def _parts(self) -> dict[str, Any]:
        """What declares a state of its own, which a file holds beside the attributes and the weights."""
        normalizers = {"vec_normalize": self._kept_normalizer, "normalizer": self._agent.normalizer}
        return {"random": self._random, "prices": self._prices, **normalizers}

    def _check_tensorboard(self) -> None:
        if self.tensorboard_log is not None and not self._custom_logger and find_spec("tensorboard") is None:
            raise ImportError(f"tensorboard_log {missing('tensorboard', 'tensorboard')}")

    def _check_combinations(self) -> None:
        """Refuse arguments that are valid alone but not together."""
        if self.limits and not self._reads_rewards:
            raise ValueError(f"{type(self).__name__} reads no rewards, so limits has none to put a price into")
        if self.target_entropy is not None and is_auto(self.temperature):
            self.temperature = self._adapted_temperature or self._first_temperature
        if self.target_entropy is not None and (is_schedule(self.temperature) or self.temperature == 0):
            raise ValueError(
                f"target_entropy={self.target_entropy} adapts the temperature from a positive number on, "
                f"got temperature={self.temperature!r}"
            )

    def _build_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        policy = self._make_policy(
            policy_class, with_fitting_extractor(policy_class, self.observation_space, policy_kwargs)
        )
        if networks := self.networks():
            agent = self._build_agent(policy)
            declare(policy, networks, agent.family.n_logits + agent.family.n_normals, taken=agent.networks)
        return policy

    def _make_policy(self, policy_class: Any, policy_kwargs: dict[str, Any]) -> Any:
        both = network_space(self.observation_space), network_space(self.action_space)
        return policy_class(*both, self.lr_schedule, **policy_kwargs)

    @abstractmethod
    def _build_buffer(self) -> None: ...

    @abstractmethod
    def _build_agent(self, policy: Any) -> Any: ...

    def _rebuild(self) -> None:
        """Make an agent and an engine for the policy as it is now."""
        agent = self._build_agent(self.policy)
        vars(self.policy)["_softrl_normalizer"], agent.vec_normalizer = agent.normalizer, self._kept_normalizer.current
        self._give_prior(agent, self.prior, self._prior_cutoff)
        with th.inference_mode(False):  # The weights move, and must stay ordinary tensors.
            if self.autoscale or agent.normalizer.edges:
                agent.connect()
            agent.engine = engine_for(agent, self.engine, self.autoscale)
        self._agent, self._engine = agent, agent.engine

    def _give_prior(self, agent: Any, argument: PriorArgument, cutoff: float) -> None:
        prior = prior_for(agent, "uniform" if argument is None and is_auto(self.temperature) else argument, cutoff)
        if self.target_entropy is not None:
            prior.check_target_entropy(self.target_entropy, self.action_space)
        agent.prior = prior

    def _setup_lr_schedule(self) -> None:
        rate = self.learning_rate
        if rate is None:
            rate = LinearSchedule(self._default_rate, _RATE_FLOOR * self._default_rate, 1 - _RATE_FLOOR)
        self.lr_schedule = FloatSchedule(parse_schedule(rate) if isinstance(rate, str) else rate)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generators, the global ones, the action space and the env."""
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "_random"):
            self._random.restore({**Randomness(seed, self.device).state(), "seed": self.seed})

    # Following what user code has done to the model.

    def _refresh(self, acting: bool = False) -> Engine:
        """Take up assigned arguments, and return an engine for the policy as it is now. Call it after user code.

        :param acting: The engine will take no gradient step before the next call.
        """
        if changed := self._assignments.changed(self):
            check_arguments(self, {name: rule for name, rule in self._rules.items() if name in changed})
            self._check_combinations()
            self._take_assignments(changed | self._assignments.changed(self))
            self._assignments = self._watch_arguments()
        if self._engine is None or not self._engine.serves(acting):
            self._rebuild()
            if self._engine.name != self.engine == "numpy":
                self._warn_once(f"Falling back from engine='numpy' to autograd: {obstacle(self._agent)}.")
        self._inform_agent()
        return self._engine

    def _inform_agent(self) -> None:
        """Give the agent the present values of the arguments that it acts by."""

    def get_agent(self) -> Any:
        """The module that the model acts by: its normaliser, its networks, their head and its prior."""
        self._refresh(acting=True)
        return self._agent

    def _undisturbed(self, passive: bool) -> bool:
        """Whether no user code can have run since ``learn`` or ``train`` last called :meth:`_refresh`."""
        return passive and self._random.is_installed and not any(map(self._has_own, ("train", "collect_rollouts")))

    def _engine_for_update(self) -> Engine:
        unwatched, self._unwatched = self._unwatched, False
        return self._engine if unwatched else self._refresh()

    def _watch_arguments(self) -> Assignments:
        return Assignments(self, [*self._rules, *self._built_into, *self._built_into.values(), "lr_schedule"])

    def _take_assignments(self, changed: set[str]) -> None:
        """Do for new values what ``load`` would. Most arguments are read whenever they are needed, and need nothing."""
        for name in changed & self._adapted.keys():
            setattr(self, self._adapted[name], None)
        if "learning_rate" in changed and "lr_schedule" not in changed:
            self._setup_lr_schedule()
        if "temperature" in changed and self.prior is None:
            self._give_prior(self._agent, None, 0.0)
        if "seed" in changed:
            self.set_random_seed(self.seed)
        if changed & {"engine", "autoscale", "policy", "target_entropy"}:
            self._engine = None  # type: ignore[assignment]
        for name, built in self._built_into.items():
            if name in changed and built not in changed:
                self._warn_once(f"Assigning {name} has no effect on model.{built}, which is built already.")

    @property
    def engine_name(self) -> str:
        """The engine in use: ``"numpy"`` or ``"autograd"``."""
        return self._refresh().name

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_collector": None, "_games": ()}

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
        check_table(self, env, "The model")
        n_envs = env.num_envs if isinstance(env, VecEnv) else 1
        if n_envs != self.n_envs:
            raise ValueError(
                f"env holds {n_envs} envs but the model has {self.n_envs}; "
                f"to change the number, use {type(self).__name__}.load(path, env)"
            )
        if same_observations(self.observation_space, env.observation_space):
            self.observation_space = env.observation_space
        super().set_env(env, force_reset)
        self._follow_normalizer()

    def _follow_normalizer(self) -> None:
        self._kept_normalizer.follow(self._vec_normalize_env)
        self._agent.vec_normalizer = self._kept_normalizer.current

    @property
    def has_normalizer(self) -> bool:
        """Whether the model was trained under ``VecNormalize``."""
        return self._kept_normalizer.current is not None

    def restore_normalizer(self, venv: GymEnv, training: bool = False) -> VecNormalize:
        """Wrap an env in a ``VecNormalize`` with the options and statistics that the model was trained with.

        :param venv: A VecEnv, or a single Gymnasium env.
        :param training: Go on updating the statistics, and normalise rewards as in training. For more learning.
        """
        vectorized = venv if isinstance(venv, VecEnv) else self._wrap_env(venv)
        return self._kept_normalizer.wrap(vectorized, training)

    # Schedules and the temperature.

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout usually overshoots the budget.
        left = 1 - num_timesteps / total_timesteps if total_timesteps else 1.0
        self._current_progress_remaining = left if left > 0 else 0.0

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
        """The τ in force: the adapted one with ``"auto"`` or ``target_entropy``, else the present ``temperature``."""
        if self.target_entropy is not None:
            return self._adapted_value("temperature", True)
        given = self.temperature  # This runs at every step, so a plain number takes a short cut.
        if is_auto(given):
            return self._adapted_temperature or 0.0
        return given if type(given) is float and 0 <= given < math.inf else self.scheduled_value("temperature", 0)

    @property
    def _default_decay(self) -> float:
        """What is left of a step size that falls by default."""
        return max(_RATE_FLOOR, 1 - self.num_timesteps / max(self._total_timesteps, _SHORTEST_DECAY))

    @property
    def _rate_share(self) -> float:
        """Of the default learning rate, for this env."""
        return 1.0

    def _update_learning_rate(self, optimizers: Any, whole: bool = False) -> None:
        """``whole`` lets the default rate run out with this call, however short it is."""
        progress = self._current_progress_remaining
        if self.learning_rate is None and not whole:
            progress = self._rate_share * self._default_decay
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
            with self._random.installed(), naming_bad_rewards():
                yield budget if math.isinf(budget) else math.ceil(budget), interval
            if self.limits and budget:
                self._prices.report_broken(self.limits, self.num_timesteps)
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
            self._unwatched = False

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._check_tensorboard()
        if self._has_own("train"):
            optimizer: Any = self.policy.optimizer
            if refuse_bad_step not in optimizer._optimizer_step_pre_hooks.values():
                optimizer.register_step_pre_hook(refuse_bad_step)
        self._kept_normalizer.begin_learning()
        self._follow_normalizer()
        self._begin_training()
        normalizer, resets = self._vec_normalize_env, reset_num_timesteps or self._last_obs is None
        self._games = seat(self, self.env, learns=True)
        if resets:
            self._prices.forget_running()
        with checked_statistics(normalizer if resets else None):
            total, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
        self._last_obs = map_arrays(np.array, self._last_obs)  # The env may overwrite its own array.
        check_finite("observation", self._last_obs)
        self._ranges.check("The env's observation", self._last_obs)
        self._update_current_progress_remaining(self.num_timesteps, total)
        self._collector = None
        if reset_num_timesteps:
            self._last_infos.clear()
        self._warn_once(*self._doubts())
        return total, callback

    def _begin_training(self) -> None:
        if self._refresh().name != "numpy":
            self._rebuild()  # What made it fall back may be gone by now.
        if self.autoscale:
            normalizer = self._agent.normalizer
            normalizer.begin(list(self.policy.parameters()))
            if normalizer.frame is normalizer.identity and not normalizer.gradient_sizes.any():
                self.policy.optimizer.state.clear()  # Its moments are in other units.
        self._refresh()

    def _doubts(self) -> Iterator[str]:
        """Warnings about settings that are allowed, but seldom meant."""
        normalizer, soft, space = self._vec_normalize_env, ever_positive(self.temperature), self.action_space
        if soft and not is_auto(self.temperature) and normalizer is not None and normalizer.norm_reward:
            yield (
                "temperature > 0 with VecNormalize(norm_reward=True): the temperature is in the units of the "
                "normalised reward, whose scale drifts. Pass norm_reward=False for a fixed objective."
            )
        if self.prior is not None and not soft:
            yield "At temperature=0 the prior only forbids its zeros; set a temperature to stay near it."
        if not self._calls_loss and self._has_own("loss") and not self._has_own("train"):
            yield f"{type(self).__name__}.loss is never called: its parent does not train by steps on one loss."
        squashed = isinstance(space, spaces.Box) and self.policy.squash_output
        if squashed and float(np.abs([space.low, space.high]).max()) > NO_BOUND:  # type: ignore[attr-defined]
            yield (
                f"This policy spreads its actions over the whole of {space}, so they will be enormous. Give the env "
                "the bounds that make sense for it."
            )

    def _collector_for(self, env: VecEnv, reads_finals: bool = False) -> Collector:
        if self._collector is None or self._collector.env is not env:
            self._collector = Collector(env, self._agent.parts, reads_finals)
            self._trained_with_masks = self._collector.asks_masks
        self._collector.on_info = partial(self._steer_prices, dict(self.limits)) if self.limits else None
        return self._collector

    def _steer_prices(self, limits: dict[str, float], record: Record, step: int) -> None:
        self._prices.observe(record, step, limits, self._total_timesteps, self._default_decay)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        self._last_infos.extend(numbers_in(info) for info in infos if "episode" in info)

    def dump_logs(self, *args: Any) -> None:
        """Write the logs."""
        numbers = {f"info/{key}": mean for key, mean in means_of(self._last_infos).items()}
        record_all(self.logger, numbers | self._prices.figures(self.limits or {}))
        super().dump_logs(*args)

    # Measuring the env's units, between two updates.

    def _measure_features(self, observations: Observations) -> None:
        if self.autoscale:
            self._agent.normalizer.measure_features(observations)
            self._agent.normalizer.fit_actions(self._agent.family)
            self._refresh(acting=True)

    def _measure_rewards(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        normalizer = self._agent.normalizer
        normalizer.measure_rewards(rewards, terminated)
        if self.autoscale:
            terms = self._agent.value_terms
            normalizer.fit_values(self.gamma, self._step_bonus, self._value_span, terms)  # type: ignore[attr-defined]
            self._refresh(acting=True)

    @property
    def _step_bonus(self) -> float:
        """About how much the entropy term adds to each reward."""
        return self.current_temperature

    def _check_symptoms(self, exploration: Exploration | None) -> None:
        if not self._reads_rewards:
            return
        rewards, returns = (
            self._agent.normalizer.rewards,
            [float(episode["r"]) for episode in self.ep_info_buffer or ()],
        )
        settings = self.current_temperature, self.prior is not None, hasattr(self, "exploration_final_eps")
        progress = Progress(self.num_timesteps, self._total_timesteps, returns, rewards, self._agent.family, *settings)
        self._symptoms.check_rewards(progress, self.gamma, self.autoscale)  # type: ignore[attr-defined]
        if exploration is not None:
            if is_auto(self.temperature):  # No τ is the user's to change.
                progress, exploration = progress._replace(temperature=0.0), exploration._replace(bonus=0.0)
            self._symptoms.check_exploration(progress, exploration)
