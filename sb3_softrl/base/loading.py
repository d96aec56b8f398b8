"""From the contents of a file to a model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import gymnasium as gym
import torch as th
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_softrl.common.arguments import attribute_of
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.common.spaces import same_observations
from sb3_softrl.data.logged import check_table
from sb3_softrl.data.vector_env import as_vec_env
from sb3_softrl.storage import limits
from sb3_softrl.storage.archive import Archive
from sb3_softrl.storage.loading import Contents, read_model, read_prior
from sb3_softrl.storage.networks import restore_states, states_of


def load_model(
    cls: Any,
    archive: Archive,
    env: GymEnv | str | None,
    device: th.device | str,
    custom_objects: dict[str, Any],
    force_reset: bool,
    arguments: dict[str, Any],
) -> Any:
    """Make an empty model, fill in its attributes, have it set itself up, and give it the weights."""
    _check_class(cls, archive)
    changes = {attribute_of(name): value for name, value in arguments.items()}
    contents = read_model(archive, cls, custom_objects, {*changes, *([] if env is None else ["env"])})
    saved, chosen = contents.attributes, changes.keys() | custom_objects.keys()
    # `_setup_model` may make a subclass's networks anew, so all of them get their states after it.
    states = contents.networks | states_of({name: saved[name] for name in saved.keys() - {"env", "prior"}})
    states = {path: state for path, state in states.items() if path.partition(".")[0] not in chosen}
    saved |= {name: value for name, value in custom_objects.items() if name in saved}
    if missing := {"policy_class", "policy_kwargs", "observation_space", "action_space"} - {*saved, *changes}:
        raise ValueError(f"{archive.label} gives no {min(missing)}; supply it through custom_objects")
    env = saved.pop("env", None) if env is None else _adopt_env(cls, env, saved, force_reset)
    model = cls(policy=(changes | saved)["policy_class"], env=env, device=device, _init_setup_model=False)
    # These are assigned last, since they may stand for tensors.
    properties = {name for name in changes.keys() - saved.keys() if getattr(getattr(cls, name, None), "fset", None)}
    assigned = {name: changes.pop(name) for name in properties - vars(model).keys()}
    if unknown := changes.keys() - {*saved, *vars(model), *archive.manifest["pickled"], *archive.manifest["networks"]}:
        raise TypeError(f"{cls.__name__} has no argument {min(unknown)!r}")
    changed = {name for name, value in changes.items() if name in cls._adapted and value != saved.get(name)}
    for name in (changed | custom_objects.keys()) & cls._adapted.keys():
        saved.pop(cls._adapted[name], None)
    for name in changes.keys() & saved.keys() & set(cls._tied_to_weights):
        if changes[name] != saved[name]:
            raise ValueError(
                f"{name}={changes[name]} differs from the saved {saved[name]}, which the weights belong to"
            )
    vars(model).update(saved | changes, _saved_parts=contents.parts)
    check_table(model, env, archive.label)
    if archive.safe:
        limits.check_sizes(archive.label, {name: saved[name] for name in saved.keys() - chosen}, model._size_limits())

    prior = vars(model)["prior"]
    if isinstance(prior, dict):
        vars(model)["prior"] = read_prior(archive, prior, device)
    else:
        model.prior = prior
    # The user's own classes may build more than they save, and a fault may lie in them.
    guarded = archive.safe and contents.is_stock and not chosen & {"policy_class", "policy_kwargs"}
    guarded &= cls.__module__.startswith("sb3_softrl.")
    with _blaming(archive, guarded):
        with limits.networks_within(archive.label, [contents.params, contents.tensors]) if guarded else nullcontext():
            model._setup_model()
        _restore_networks(model, archive, states, saved)
        _load_weights(model, archive, contents)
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


def _adopt_env(cls: Any, env: GymEnv | str, saved: dict[str, Any], force_reset: bool) -> GymEnv:
    env = as_vec_env(env)
    bare = isinstance(env, gym.Env) and not is_wrapped(env, Monitor)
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
def _blaming(archive: Archive, guarded: bool) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ValueError(
            f"{archive.label} asks for more memory than there is ({error}); pass a lower buffer_size= or n_steps="
        ) from None
    except (RuntimeError, LookupError, ArithmeticError, AttributeError) as error:
        if not guarded:
            raise
        raise ValueError(f"{archive.label} describes a model that cannot be built: {error!r}") from error


def _restore_networks(model: Any, archive: Archive, states: dict[str, Any], saved: dict[str, Any]) -> None:
    try:
        absent = {path.partition(".")[0] for path in restore_states(vars(model), states)}
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"The weights in {archive.label} do not fit the networks of its class. {error}") from None
    if unread := absent - saved.keys():
        reason = f"it holds the weights of {min(unread)}, which {type(model).__name__} does not build as it is set up"
        raise limits.UnsafeError(archive.label, reason)
    # What the class makes only later comes back as it was read. An optimizer brings the networks that it holds.
    networks = saved.keys() & set(archive.manifest["networks"])
    vars(model).update({name: saved[name] for name in (absent | networks if absent & networks else absent)})


def _load_weights(model: Any, archive: Archive, contents: Contents) -> None:
    params, tensors = contents.params, contents.tensors
    state_dicts, tensor_names = model._get_torch_save_params()
    if params.keys() != set(state_dicts):
        raise ValueError(f"{archive.label} holds the weights {sorted(params)}, not {sorted(state_dicts)}")
    if any(key.startswith("networks.") for key in params.get("policy", ())) and not model.networks():
        name = archive.manifest["algorithm"]
        raise ValueError(f"{archive.label} holds networks that {type(model).__name__} lacks. Use {name}.load(path).")
    try:
        model.set_parameters(params, device=model.device)
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {archive.label} do not fit its policy_class and policy_kwargs. Build the policy as it "
            f"was, and call model.set_parameters(path). {error}"
        ) from None
    for name in tensor_names:
        if tensors.get(name) is not None:
            own = recursive_getattr(model, name)
            own.data = tensors[name].data.to(own.device)
    if model.use_sde:
        with preserved_globals(model.device), th.no_grad():
            model.policy.reset_noise()
