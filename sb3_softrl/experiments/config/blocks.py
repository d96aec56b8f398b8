"""Choose an env's block in a zoo config, and merge it with the class's defaults and the overrides."""

import logging
import re
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_softrl.experiments.config.environments import is_atari
from sb3_softrl.experiments.config.expressions import to_plain
from sb3_softrl.experiments.config.hyperparameters import check_block, check_zoo_value, class_defaults, keys_of
from sb3_softrl.experiments.config.yaml_files import read_document
from sb3_softrl.experiments.errors import ExperimentError, blame, closest
from sb3_softrl.plugins import AlgorithmSpec

logger = logging.getLogger(__name__)


def resolve_config(
    spec: AlgorithmSpec,
    env: gym.envs.registration.EnvSpec,
    conf_file: Path | None = None,
    hyperparams: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    n_timesteps: int | None = None,
    fit_budget: int | None = None,
) -> tuple[dict[str, Any], str]:
    """
    Merge the class's defaults, the env's block and the overrides, in that order.

    :param fit_budget: For a fit to a dataset, its default budget. The shipped blocks, which are for envs, are not used.
    :return: Plain data in the zoo's format, and where its block came from.
    """
    if conf_file is not None and conf_file.is_dir():
        conf_file = conf_file / f"{spec.name}.yml"
    path = conf_file or (None if fit_budget else spec.config)
    name, block = _choose_block(path, env, spec.cls) if path else (None, None)
    if block is None:
        if conf_file:
            raise ExperimentError(f"{path} has no block for {env.id} and no 'default' block; add one")
        if not fit_budget:
            logger.warning("%s has no config for %s: using the defaults of its class", spec.name, env.id)
        source, block = f"the defaults of {spec.name}", {}
    else:
        source = f"{path}, block {name}" if name else str(path)

    with blame(source):
        config = {
            **class_defaults(spec.cls),
            **({"n_timesteps": fit_budget} if fit_budget else {}),
            **check_block(block, spec.cls),
        }
    with blame("-params"):
        config.update(check_block(hyperparams or {}, spec.cls))
    if env_kwargs:
        config["env_kwargs"] = {**config.get("env_kwargs", {}), **to_plain(env_kwargs)}
    if n_timesteps is not None:
        config["n_timesteps"] = check_zoo_value("n_timesteps", n_timesteps)
    if hyperparams or env_kwargs:
        source += ", with overrides"
    return config, source


def _choose_block(
    path: Path, env: gym.envs.registration.EnvSpec, cls: type
) -> tuple[str | None, dict[str, Any] | None]:
    if path.suffix == ".py":
        raise ExperimentError(f"{path}: a config must be YAML; `softrl zoo train` runs Python configs")
    blocks, anchored = read_document(path)
    known = keys_of(cls).kinds
    if keys := [key for key in known if key in blocks]:  # one bare block, such as a run's config.yml
        if nested := [key for key in blocks if key in (env.id, "default")]:
            raise ExperimentError(f"{path}: the key {keys[0]!r} stands beside the block {nested[0]!r}; indent it")
        return None, blocks
    names = [str(key) for key in blocks]
    for name, value in zip(names, blocks.values(), strict=True):
        names_envs = name in (env.id, "default", "atari") or name != _unversioned(name)
        holds_keys = value in (None, {}) or (isinstance(value, dict) and value.keys() & known)
        if not (names_envs or holds_keys or name in anchored):
            hint = f", as {match!r}" if (match := closest(name, known, cutoff=0.8)) else ""
            raise ExperimentError(f"{path}: the key {name!r} is in no block; indent it{hint}")
    with_module = [name for name in names if name.endswith(f":{env.id}")]  # as `--env` may spell it
    for wanted in [env.id, *with_module, *(["atari"] if is_atari(env) else []), "default"]:
        if wanted in blocks:
            block = {} if blocks[wanted] is None else blocks[wanted]
            if not isinstance(block, dict):
                raise ExperimentError(f"{path}: the block {wanted} must hold 'key: value' lines, got {block!r}")
            if wanted == "default":
                versions = [name for name in names if _unversioned(name) == _unversioned(env.id)]
                note = f" (it has {', '.join(versions)})" if versions else ""
                logger.warning("%s has no block for %s%s: using 'default'", path, env.id, note)
            return wanted, block
        if slip := _misspelling_of(wanted, names):
            raise ExperimentError(f"{path}: the block {slip!r} is never used; did you mean {wanted!r}?")
    return None, None


def _unversioned(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def _misspelling_of(wanted: str, names: list[str]) -> str | None:
    """Find a block that resembles ``wanted`` and is neither another env nor another version of this one."""
    candidates = [
        name
        for name in names
        if name not in gym.registry
        and abs(len(name) - len(wanted)) <= 3
        and (_unversioned(name) != _unversioned(wanted) or name == _unversioned(name))
    ]
    return closest(wanted, candidates, cutoff=0.82)
