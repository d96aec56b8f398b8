"""Saving and loading a model."""

import copy
import inspect
import io
import warnings
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info

import sb3_softrl
from sb3_softrl.common.atomic import open_for_saving
from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.randomness import Randomness, preserved_globals
from sb3_softrl.storage.archive import PRIOR, Archive, PathOrFile, pack
from sb3_softrl.storage.kept_normalizer import NormalizedAlgorithm
from sb3_softrl.storage.normalizer import describe_normalizer, detached_normalizer

SelfT = TypeVar("SelfT", bound="SavedAlgorithm")

# These only feed the logs, so a safe load does without them when they hold something unusual.
_LOG_STATE = ("ep_info_buffer", "ep_success_buffer")
# The attributes that hold an argument under another name.
_ATTRIBUTES = {"policy": "policy_class", "stats_window_size": "_stats_window_size"}


def stock_class(archive: Archive) -> Any:
    """The class of this package that saved a file; ``None`` if a subclass from elsewhere did."""
    name = archive.manifest["algorithm"]
    ours = archive.manifest["class"].startswith("sb3_softrl.") and name in sb3_softrl.__all__
    return cls if ours and isinstance(cls := getattr(sb3_softrl, name), type) else None


class SavedAlgorithm(NormalizedAlgorithm):
    """Saves atomically, with a manifest, and loads from that manifest whatever it holds in full."""

    # Arguments from which a value is adapted, and the attribute of that value. A new argument starts it afresh.
    _adapted: ClassVar[dict[str, str]] = {"temperature": "_adapted_temperature", "kl_coef": "_adapted_kl_coef"}

    _random: Randomness

    @abstractmethod
    def _own(self, prior: Any) -> Any:
        """A copy of the ``prior`` argument that the caller cannot change."""

    def save(
        self,
        path: PathOrFile,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """Save the model. Whatever goes wrong meanwhile, a file already at ``path`` stays whole.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to keep that are left out by default, such as ``"env"``.
        """
        for name, weights in self.policy.named_parameters():
            if not weights.isfinite().all():
                raise NonFiniteError(f"The weights {name} are not finite, so the model was not saved")
        state_dicts, tensor_names = self._get_torch_save_params()
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        left_out |= {name.split(".")[0] for name in (*state_dicts, *tensor_names)}
        attributes = {name: value for name, value in vars(self).items() if name not in left_out}
        attributes |= {"_random_state": self._random.state(), "_saved_normalizer": self._normalizer_to_save()}
        prior = self._pack_prior(attributes) if isinstance(attributes.get("prior"), BaseAlgorithm) else None
        arguments = {_ATTRIBUTES.get(name, name) for name in self._argument_names()}
        tensors = {name: recursive_getattr(self, name) for name in tensor_names}
        content = pack(type(self), attributes, arguments, self.get_parameters(), tensors, prior)
        with open_for_saving(path, ".zip") as file:
            file.write(content)

    def _pack_prior(self, attributes: dict[str, Any]) -> bytes:
        """A model in ``prior`` is saved as a file of its own, and leaves a note in its place."""
        model, file = attributes["prior"], io.BytesIO()
        model.save(file)
        native = isinstance(model, SavedAlgorithm)
        attributes["prior"] = {
            "class": None if native and type(model).__module__.startswith("sb3_softrl.") else type(model),
            "normalizer": None if native else describe_normalizer(model.get_vec_normalize_env()),
        }
        return file.getvalue()

    @classmethod
    def _argument_names(cls) -> set[str]:
        subclasses = (base for base in cls.__mro__ if issubclass(base, SavedAlgorithm) and "__init__" in vars(base))
        return {name for base in subclasses for name in inspect.signature(base).parameters} - {"env", "kwargs"}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "lr_schedule"]

    @classmethod
    def load(
        cls: type[SelfT],
        path: PathOrFile,
        env: GymEnv | str | None = None,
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
        :param safe: Unpickle nothing and import nothing that the file names, or refuse the file.
        :param kwargs: New values for the constructor's arguments.
        """
        archive = Archive(path)
        cls._check_class(archive)
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
            print("== SAVED MODEL SYSTEM INFO ==", (archive.read("system_info.txt") or b"").decode(), sep="\n")
        changes = {_ATTRIBUTES.get(name, name): value for name, value in kwargs.items()}
        saved = cls._read_attributes(archive, custom_objects or {}, changes.keys() - {"policy_kwargs"}, safe)
        if changes.get("policy_kwargs", saved["policy_kwargs"]) != saved["policy_kwargs"]:
            raise ValueError(
                f"policy_kwargs={changes['policy_kwargs']} differs from the saved {saved['policy_kwargs']}, "
                "which the weights belong to"
            )

        env = saved.pop("env", None) if env is None else cls._adopt_env(env, saved, force_reset)
        model = cls(policy=saved["policy_class"], env=env, device=device, _init_setup_model=False)
        if unknown := changes.keys() - saved.keys() - vars(model).keys():
            raise TypeError(f"{cls.__name__} has no argument {min(unknown)!r}")
        if changes.get("use_rms_prop", saved.get("use_rms_prop")) != saved.get("use_rms_prop"):
            raise ValueError(f"use_rms_prop={changes['use_rms_prop']} differs from the saved optimizer's")
        for name, adapted in cls._adapted.items():
            if name in (custom_objects or ()) or (name in changes and changes[name] != saved.get(name)):
                saved.pop(adapted, None)
        vars(model).update({**saved, **changes})
        prior = vars(model)["prior"]
        if isinstance(prior, dict):
            vars(model)["prior"] = _load_prior(archive, prior, model.device, safe)
        else:
            vars(model)["prior"] = model._own(prior)
        model._setup_model()
        model._load_weights(archive)
        model._check_env_normalizer()
        return model

    @classmethod
    def _check_class(cls, archive: Archive) -> None:
        name = archive.manifest["algorithm"]
        if name in (base.__name__ for base in cls.__mro__):
            return
        if cls.__name__ not in archive.manifest["bases"]:
            raise ValueError(
                f"{archive.label} holds a {name} model, not a {cls.__name__}. sb3_softrl.load(path) picks the class."
            )
        warnings.warn(f"{archive.label} holds a {name}, and is loaded as its parent {cls.__name__}.", stacklevel=3)

    @classmethod
    def _read_attributes(
        cls, archive: Archive, custom_objects: dict[str, Any], changed: Iterable[str], safe: bool
    ) -> dict[str, Any]:
        saved, pickled = archive.attributes(custom_objects), archive.manifest["pickled"]
        needed = [name for name in pickled if name not in (*custom_objects, *changed, *(_LOG_STATE if safe else ()))]
        if safe:
            # An env's id would be imported, and an attribute with the name of a method would be called.
            reasons = [pickled[name] for name in needed]
            reasons += [f"it sets {name}" for name in saved if name == "env" or callable(getattr(cls, name, None))]
            if reasons:
                raise ValueError(
                    f"{archive.label} cannot be loaded with safe=True: {'; '.join(map(str, reasons))}. "
                    "Supply a value of your own through custom_objects or, if you trust the file, use safe=False."
                )
            saved["tensorboard_log"] = None
        saved |= archive.unpickle(needed)
        saved |= {name: value for name, value in custom_objects.items() if name in saved or name in pickled}
        if missing := {"policy_class", "policy_kwargs", "observation_space", "action_space"} - saved.keys():
            raise ValueError(f"{archive.label} gives no {min(missing)}; supply it through custom_objects")
        return saved

    @classmethod
    def _adopt_env(cls, env: GymEnv | str, saved: dict[str, Any], force_reset: bool) -> GymEnv:
        env = maybe_make_env(env, 0)
        bare = isinstance(env, gym.Env) and not is_wrapped(env, Monitor)
        venv: Any = cls._wrap_env(env, saved.get("verbose", 0))
        check_for_correct_spaces(venv, saved["observation_space"], saved["action_space"])
        if force_reset:
            saved["_last_obs"] = None
        elif saved.get("_last_obs") is not None:
            if venv.num_envs != saved["n_envs"]:
                raise ValueError(
                    f"force_reset=False goes on with the episodes of {saved['n_envs']} envs, got {venv.num_envs}"
                )
            if bare:  # The Monitor that was just added has not seen the episode begin.
                unwrap_wrapper(venv.unwrapped.envs[0], Monitor).needs_reset = False  # type: ignore[union-attr]
        saved["n_envs"] = venv.num_envs
        saved.pop("env", None)
        return venv

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a saved model, or from what ``get_parameters`` returned."""
        if isinstance(load_path_or_dict, dict):
            # An optimizer keeps the very tensors it is given, so two models would train each other's moments.
            params = copy.deepcopy(load_path_or_dict)
        else:
            _, params, _ = load_from_zip_file(load_path_or_dict, load_data=False, device=device)
        for name in params.keys() & set(self._get_torch_save_params()[0]):
            own, groups = recursive_getattr(self, name), params[name].get("param_groups")
            if groups and isinstance(own, th.optim.Optimizer) and _kind(groups) != _kind(own.param_groups):
                self._warn_once(f"The source's optimizer is not {type(own).__name__}, so only its weights are taken.")
                params[name] = own.state_dict()
        super().set_parameters(params, exact_match, device)

    def _load_weights(self, archive: Archive) -> None:
        params, tensors = archive.weights(self.device)
        state_dicts, tensor_names = self._get_torch_save_params()
        if params.keys() != set(state_dicts):
            raise ValueError(f"{archive.label} holds the weights {sorted(params)}, not {sorted(state_dicts)}")
        self.set_parameters(params, device=self.device)
        for name in tensor_names:
            if tensors.get(name) is not None:
                recursive_getattr(self, name).data = tensors[name].data
        if self.use_sde:
            with preserved_globals(self.device), th.no_grad():
                self.policy.reset_noise()  # type: ignore[operator]


def _kind(param_groups: list[dict[str, Any]]) -> set[str]:
    """The settings that tell one kind of optimizer from another, in any version of PyTorch."""
    return param_groups[0].keys() & {"alpha", "betas", "dampening", "lr_decay", "rho"}


def _load_prior(archive: Archive, note: dict[str, Any], device: th.device, safe: bool) -> BaseAlgorithm:
    content = archive.read(PRIOR)
    if content is None:
        raise ValueError(f"{archive.label} has lost its {PRIOR}")
    file = io.BytesIO(content)
    cls = stock_class(Archive(file)) if safe or note["class"] is None else note["class"]
    if cls is None:
        raise ValueError(f"{archive.label}: prior is not one of this package's own classes")
    try:
        with preserved_globals(device):
            model = cls.load(file, device=device, **({"safe": True} if safe else {}))
    except ValueError as error:
        raise ValueError(f"{archive.label}: in prior: {error}") from error
    if note["normalizer"] is not None:
        model._vec_normalize_env = detached_normalizer(note["normalizer"])
    return model
