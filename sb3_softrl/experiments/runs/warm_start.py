"""What a run takes from the model that ``-i`` names. Where that overrides the config, the config is corrected."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.experiments.config.expressions import to_plain
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.checkpoints import REPLAY_BUFFER, load_buffer
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.options import PathLike
from sb3_softrl.experiments.runs.restoring import (
    SavedModel,
    check_same_spaces,
    find_model,
    load_model,
    names_its_class,
    normalizer_of,
)
from sb3_softrl.experiments.runs.stock_models import has_network_of, stock_algorithm
from sb3_softrl.plugins import get_algorithm
from sb3_softrl.storage.archive import NETWORKS
from sb3_softrl.storage.networks import restore_states

logger = logging.getLogger(__name__)

Normalize = Callable[[VecEnv], VecNormalize]

_OPTIMIZER_KEYS = ("optimizer_class", "optimizer_kwargs")


@dataclass(frozen=True)
class WarmStart:
    """
    The model from which a new run starts.

    :param config: The new run's config, which the methods change to the values in effect.
    :param learner: The new run's class. A model of another class gives no optimizer and no replay buffer.
    """

    saved: SavedModel
    model: Any
    config: dict[str, Any]
    learner: Any
    safe: bool

    @classmethod
    def of(cls, run: Run, path: PathLike, safe: bool) -> "WarmStart":
        saved, learner = find_model(path), get_algorithm(run.algo).cls
        if not names_its_class(saved):
            stock = stock_algorithm(saved.path) if issubclass(learner, SoftAlgorithm) else None
            saved = replace(saved, algo=stock or run.algo)
        model = load_model(saved, "cpu", safe)
        if not (isinstance(model, learner) or has_network_of(model, learner)):
            raise ExperimentError(f"{saved.path} holds a {type(model).__name__}, and {run.algo} is {learner.__name__}")
        return cls(saved, model, run.config, learner, safe)

    @property
    def _is_same_algorithm(self) -> bool:
        return isinstance(self.model, self.learner)

    def normalizer(self, fresh: Normalize | None) -> Normalize | None:
        """Give the config's normaliser, ``fresh``, the model's statistics."""
        restore: Any = normalizer_of(self.saved, self.model, training=True, safe=self.safe)
        if (had := restore is not None) != (fresh is not None):
            raise ExperimentError(
                f"{self.saved.path} was trained {'with' if had else 'without'} a normaliser, unlike this config; "
                f"add -params normalize:{had}"
            )
        if fresh is None:
            return None

        def normalize(venv: VecEnv) -> VecNormalize:
            old, new = restore(venv), fresh(venv)
            self._check_same("norm_obs", old.norm_obs, new.norm_obs)
            if new.norm_obs:
                self._check_same("norm_obs_keys", sorted(old.norm_obs_keys or []), sorted(new.norm_obs_keys or []))
                new.obs_rms = old.obs_rms
            new.ret_rms = old.ret_rms
            return new

        return normalize

    def _check_same(self, option: str, old: object, new: object) -> None:
        if old != new:
            raise ExperimentError(
                f"{self.saved.path} was trained with {option}={old}, and this config has {new}, so its weights would "
                f"see other observations; set {option}={old} in normalize"
            )

    def policy_arguments(self, env: VecEnv, configured: dict[str, Any]) -> dict[str, Any]:
        """
        The weights fix the network. All else follows the config.

        :param configured: The config's ``policy_kwargs``.
        """
        with blame(self.saved.path, ValueError):
            check_same_spaces(env, self.model)
        if self.config.get("use_sde", False) != (had := self.model.use_sde):
            raise ExperimentError(f"{self.saved.path} was trained with use_sde={had}; add -params use_sde:{had}")
        policy, policy_kwargs = self.model.policy_class, self.model.policy_kwargs
        alias = next((name for name, target in self.model.policy_aliases.items() if target is policy), None)
        if self._is_same_algorithm:
            self._check_optimizer(policy_kwargs.get("optimizer_class"))
        else:
            policy = self.learner.policy_aliases.get(alias, policy)  # MaskablePPO has its own classes
            policy_kwargs = {key: value for key, value in policy_kwargs.items() if key not in _OPTIMIZER_KEYS}
            policy_kwargs |= {key: value for key, value in configured.items() if key in _OPTIMIZER_KEYS}
        if self.learner.policy_aliases.get(self.config["policy"]) is not policy:
            self._record("policy", alias or policy)
        self._record("policy_kwargs", policy_kwargs or None)
        return {"policy": policy, "policy_kwargs": policy_kwargs}

    def _check_optimizer(self, optimizer: type | None) -> None:
        if optimizer not in (None, th.optim.RMSprop):  # named in policy_kwargs, which wins over use_rms_prop
            return
        had = getattr(self.model, "use_rms_prop", optimizer is not None)  # SB3's A2C does not keep the argument
        if self.config.get("use_rms_prop", had) != had:
            raise ExperimentError(
                f"{self.saved.path} was trained with use_rms_prop={had}, and -i takes its optimizer too; "
                f"add -params use_rms_prop:{had}"
            )

    def _record(self, key: str, value: Any) -> None:
        try:
            plain = to_plain(value, key)
        except ExperimentError:  # a lambda, say, in a model that was saved from Python
            logger.warning("-i: %s is the saved model's, and config.yml can't hold it: %r", key, value)
            self.config.pop(key, None)
            return
        if self.config.get(key) != plain:
            if self.config.get(key) is not None:
                logger.warning("-i: %s is the saved %r, in place of the config's %r", key, plain, self.config[key])
            self.config[key] = plain

    def hand_over(self, model: Any) -> None:
        """Give ``model`` the weights, the optimizer's state and the replay buffer that was saved beside them."""
        path = self.saved.path
        if (squashed := getattr(self.model, "_squashed", False)) != getattr(model, "_squashed", False):
            raise ExperimentError(
                f"{path} was trained at temperature {'> 0' if squashed else '0'}, unlike this config. Box actions are "
                "squashed by tanh only above 0, so its weights would give other actions. To learn from it, drop -i "
                f"and pass -params prior:{path} with a temperature above 0"
            )
        with blame(f"the weights in {path} don't fit this config", RuntimeError, ValueError):
            if not self._is_same_algorithm:
                model.set_parameters(model.get_parameters() | {"policy": self.model.policy.state_dict()})
                return
            model.set_parameters(str(path), device=model.device)
            tensors: Any = load_from_zip_file(path, load_data=False, device="cpu")[2] or {}
            restore_states(vars(model), tensors.pop(NETWORKS, {}))
        for name, value in tensors.items():  # SAC's temperature
            if isinstance(value, th.Tensor) and isinstance(own := recursive_getattr(model, name), th.Tensor):
                own.data.copy_(value.data)
        if isinstance(model, OffPolicyAlgorithm) and path.with_name(REPLAY_BUFFER).exists():
            self._hand_over_buffer(model)

    def _hand_over_buffer(self, model: Any) -> None:
        path, built = self.saved.path.with_name(REPLAY_BUFFER), model.replay_buffer
        load_buffer(model, path, self.safe)
        loaded = model.replay_buffer
        if loaded.n_envs != built.n_envs:
            raise ExperimentError(f"{path} was filled by {loaded.n_envs} envs; add -params n_envs:{loaded.n_envs}")
        if type(loaded) is not type(built):
            raise ExperimentError(
                f"{path} is a {type(loaded).__name__}, and this config needs a {type(built).__name__}; "
                "to start without it, copy the zip to another folder"
            )
        if loaded.buffer_size != built.buffer_size:
            model.buffer_size = loaded.buffer_size * loaded.n_envs
            self._record("buffer_size", model.buffer_size)
        if loaded.optimize_memory_usage != built.optimize_memory_usage:
            model.optimize_memory_usage = loaded.optimize_memory_usage
            self._record("optimize_memory_usage", model.optimize_memory_usage)
        for name in vars(built).keys() & {"n_steps", "gamma"}:  # an n-step buffer reads these only when it samples
            setattr(loaded, name, getattr(built, name))
