"""From a file to a model."""

import copy
import io
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces

import sb3_softrl
from sb3_softrl.common.arguments import attribute_of
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.spaces import same_observations
from sb3_softrl.common.vec_normalize import detached_normalizer
from sb3_softrl.storage import limits
from sb3_softrl.storage.archive import PRIOR, Archive

# These only feed the logs, so a safe load does without them when they hold something unusual.
_LOG_STATE = ("ep_info_buffer", "ep_success_buffer")


def stock_class(archive: Archive) -> Any:
    """The class of this package that saved a file; ``None`` if a subclass from elsewhere did."""
    name = archive.manifest["algorithm"]
    ours = archive.manifest["class"].startswith("sb3_softrl.") and name in sb3_softrl.__all__
    return cls if ours and hasattr(cls := getattr(sb3_softrl, name), "safe_classes") else None


def load_model(
    cls: Any,
    archive: Archive,
    env: GymEnv | str | None,
    device: th.device | str,
    custom_objects: dict[str, Any],
    force_reset: bool,
    safe: bool,
    arguments: dict[str, Any],
) -> Any:
    """Make an empty model, fill in its attributes, have it set itself up, and give it the weights."""
    _check_class(cls, archive)
    changes = {attribute_of(name): value for name, value in arguments.items()}
    saved = _read_attributes(cls, archive, custom_objects, changes.keys() - {"policy_kwargs"}, safe)
    saved.setdefault("autoscale", False)  # A file from before the argument existed trains on as it did.
    env = saved.pop("env", None) if env is None else _adopt_env(cls, env, saved, force_reset)
    model = cls(policy=saved["policy_class"], env=env, device=device, _init_setup_model=False)
    # These are assigned last, since they may stand for tensors.
    properties = {name for name in changes.keys() - saved.keys() if getattr(getattr(cls, name, None), "fset", None)}
    assigned = {name: changes.pop(name) for name in properties - vars(model).keys()}
    if unknown := changes.keys() - saved.keys() - vars(model).keys():
        raise TypeError(f"{cls.__name__} has no argument {min(unknown)!r}")
    changed = {name for name, value in changes.items() if name in cls._adapted and value != saved.get(name)}
    for name in (changed | custom_objects.keys()) & cls._adapted.keys():
        saved.pop(cls._adapted[name], None)
    for name in changes.keys() & saved.keys() & set(cls._tied_to_weights):
        if changes[name] != saved[name]:
            raise ValueError(
                f"{name}={changes[name]} differs from the saved {saved[name]}, which the weights belong to"
            )
    vars(model).update(saved | changes)
    if safe:
        unchosen = {name: saved[name] for name in saved.keys() - changes.keys() - custom_objects.keys()}
        limits.check_sizes(archive.label, unchosen, model._size_limits())

    prior = vars(model)["prior"]
    if isinstance(prior, dict):
        vars(model)["prior"] = _load_prior(archive, prior, model.device, safe)
    else:
        model.prior = prior
    params, tensors = archive.weights(model.device)
    with _blaming(archive, safe):
        with limits.networks_within(archive.label, [params, tensors]) if safe else nullcontext():
            model._setup_model()
        _load_weights(model, archive, params, tensors)
    for name, value in assigned.items():
        setattr(model, name, value)
    return model


def _check_class(cls: type, archive: Archive) -> None:
    name = archive.manifest["algorithm"]
    if name in (base.__name__ for base in cls.__mro__):
        return
    if cls.__name__ not in archive.manifest["bases"]:
        raise ValueError(
            f"{archive.label} holds a {name} model, not a {cls.__name__}. sb3_softrl.load(path) picks the class."
        )
    warnings.warn(f"{archive.label} holds a {name}, and is loaded as its parent {cls.__name__}.", stacklevel=4)


def _read_attributes(
    cls: Any, archive: Archive, custom_objects: dict[str, Any], changed: Collection[str], safe: bool
) -> dict[str, Any]:
    saved, pickled = archive.attributes(custom_objects), archive.manifest["pickled"]
    needed = [name for name in pickled if name not in (*custom_objects, *changed)]
    if safe:
        saved |= archive.with_classes([cls, *cls.policy_aliases.values(), *cls.safe_classes])
        needed = [name for name in needed if name not in (*saved, *_LOG_STATE)]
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


def _adopt_env(cls: Any, env: GymEnv | str, saved: dict[str, Any], force_reset: bool) -> GymEnv:
    env = maybe_make_env(env, 0)
    bare = isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv) and not is_wrapped(env, Monitor)
    venv = cls._wrap_env(env, saved.get("verbose", 0))
    if same_observations(saved["observation_space"], venv.observation_space):
        saved["observation_space"] = venv.observation_space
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


@contextmanager
def _blaming(archive: Archive, safe: bool) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ValueError(
            f"{archive.label} asks for more memory than there is ({error}); pass a lower buffer_size= or n_steps="
        ) from None
    except (RuntimeError, LookupError, ArithmeticError, AttributeError) as error:
        if not safe:  # The fault may then lie in the user's own classes.
            raise
        raise ValueError(f"{archive.label} describes a model that cannot be built: {error!r}") from error


def read_parameters(model: Any, source: Any, device: th.device | str) -> dict[str, Any]:
    """The state dicts in a file or a dict, less the state of an optimizer that is unlike the model's."""
    # An optimizer keeps the very tensors it is given, so two models would train each other's moments.
    params: Any = (
        copy.deepcopy(source) if isinstance(source, dict) else load_from_zip_file(source, False, device=device)[1]
    )
    for name in params.keys() & set(model._get_torch_save_params()[0]):
        own, groups = recursive_getattr(model, name), params[name].get("param_groups")
        if groups and isinstance(own, th.optim.Optimizer) and _kind(groups) != _kind(own.param_groups):
            model._warn_once(
                f"The source's optimizer is not {type(own).__name__} with the same parameter groups, so only its "
                "weights are taken."
            )
            params[name] = own.state_dict()
    return params


def _kind(groups: list[dict[str, Any]]) -> tuple[set[str], list[int]]:
    """The settings that tell one kind of optimizer from another in any version of PyTorch, and its groups' sizes."""
    return groups[0].keys() & {"alpha", "betas", "dampening", "lr_decay", "rho"}, [len(one["params"]) for one in groups]


def _load_weights(model: BaseAlgorithm, archive: Archive, params: dict[str, Any], tensors: dict[str, Any]) -> None:
    state_dicts, tensor_names = model._get_torch_save_params()
    if params.keys() != set(state_dicts):
        raise ValueError(f"{archive.label} holds the weights {sorted(params)}, not {sorted(state_dicts)}")
    try:
        model.set_parameters(params, device=model.device)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {archive.label} do not fit its policy_class and policy_kwargs. Build the policy as it "
            f"was, and call model.set_parameters(path). {error}"
        ) from None
    for name in tensor_names:
        if tensors.get(name) is not None:
            recursive_getattr(model, name).data = tensors[name].data
    if model.use_sde:
        with preserved_globals(model.device), th.no_grad():
            model.policy.reset_noise()  # type: ignore[operator]


def _load_prior(archive: Archive, note: dict[str, Any], device: th.device, safe: bool) -> BaseAlgorithm:
    content = archive.read(PRIOR)
    if content is None:
        raise ValueError(f"{archive.label} has lost its {PRIOR}")
    file = io.BytesIO(content)
    try:
        cls = note.get("class") or stock_class(Archive(file, safe))
        if cls is None or (safe and not hasattr(cls, "safe_classes")):
            raise ValueError("it is not one of this package's own classes")
        with preserved_globals(device):
            model = cls.load(file, device=device, **({"safe": True} if safe else {}))
    except ValueError as error:
        raise ValueError(f"{archive.label}: in prior: {error}") from error
    if note.get("normalizer") is not None:
        model._vec_normalize_env = detached_normalizer(note["normalizer"])
    return model
