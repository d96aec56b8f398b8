"""Put together a run's envs, model, logger and callbacks."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from stable_baselines3.common.utils import check_for_correct_spaces, set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from tqdm import tqdm

from sb3_softrl.algorithms.kl_ppo import imitation_of
from sb3_softrl.common.vec_normalize import restore_normalizer
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.experiments.config.environments import (
    SETUP_ERRORS,
    close_env,
    factories,
    find_env,
    insists_on_masks,
    is_evaluated_deterministically,
    make_env,
    warn_of_lost_statistics,
)
from sb3_softrl.experiments.config.hyperparameters import ENV_KEYS, model_arguments, prior_path
from sb3_softrl.experiments.config.keywords import Keywords, constructors
from sb3_softrl.experiments.config.sizes import memory_advice
from sb3_softrl.experiments.config.yaml_files import write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame, blame_setting, is_from_users_code
from sb3_softrl.experiments.runs.checkpoints import has_own_buffer, resume_buffer, sizes_at_the_end
from sb3_softrl.experiments.runs.episodes import with_time_limit
from sb3_softrl.experiments.runs.folder import Run, claim_folder, folder_name, read_json, settings_dir, write_json
from sb3_softrl.experiments.runs.hardware import check_device
from sb3_softrl.experiments.runs.logged import dataset_of, method_of, takes_demonstrations, trainer
from sb3_softrl.experiments.runs.logs import ProgressWriter, rewind_logs
from sb3_softrl.experiments.runs.model_files import CHECKPOINT, read_state
from sb3_softrl.experiments.runs.prior_files import load_prior
from sb3_softrl.experiments.runs.supervision import Referee, Supervisor
from sb3_softrl.experiments.runs.warm_start import WarmStart
from sb3_softrl.plugins import get_algorithm
from sb3_softrl.plugins.registry import plugin_callbacks
from sb3_softrl.storage.archive import DAMAGE
from sb3_softrl.storage.stock_file import load_any

logger = logging.getLogger(__name__)


def env_origin(run: Run, source: str) -> str:
    """What an error in setting up the env is about. The config comes into it only if it says anything of the env."""
    has_env_keys = any(run.config.get(key) for key in (*ENV_KEYS, "monitor_kwargs"))
    return f"{source}: {run.env_id}" if source and has_env_keys else run.env_id


def assemble(
    run: Run,
    source: str,
    progress: bool,
    resources: ExitStack,
    referee: Referee | None,
    safe: bool,
    functions: dict[str, Any],
) -> tuple[BaseAlgorithm, Callable[..., Any], Supervisor, list[BaseCallback]]:
    """
    Build what ``run`` needs to learn, from its checkpoint if it has one. The second result trains, as ``learn``.

    :param source: The user's config file, for error messages; empty for a shipped one.
    :param resources: Takes over everything that must be closed.
    :param functions: Arguments to use in place of those in the checkpoint.
    """
    cls: Any = get_algorithm(run.algo).cls
    options = run.options
    spec = find_env(run.env_id, options.gym_packages) if options.has_env else None
    check_device(options.device)
    checkpoint = run.path / CHECKPOINT
    state = (read_state(checkpoint) if checkpoint.exists() else None) or {}
    step = state.get("timesteps", 0)
    rewind_logs(run.path, state.get("log_sizes", sizes_at_the_end(run) if state else {}), step)
    # With the original seed, a resumed run would replay its first episodes.
    seed = int(np.random.SeedSequence([run.seed, step]).generate_state(1)[0]) if step else run.seed
    set_random_seed(seed)

    start = WarmStart.of(run, options.trained_agent, safe) if options.trained_agent and not state else None
    normalize = _fresh_normalizer(run.config, training=True)
    if state.get("normalizer"):
        normalize = functools.partial(restore_normalizer, saved=state["normalizer"], training=True)
    elif start:
        normalize = start.normalizer(normalize)

    env, eval_env = (None, None) if spec is None else _environments(run, spec, source, seed, normalize, resources)
    data = dataset_of(run, env) if options.data else None
    with blame_setting(source or f"{run.algo} on {run.env_id}", *SETUP_ERRORS, checks=constructor_code(cls)):
        callbacks = [build() for build in factories(run.config, "callback")]
        if not all(isinstance(callback, BaseCallback) for callback in callbacks):
            raise ExperimentError("callback must list subclasses of SB3's BaseCallback")
        if state:
            model = _resumed_model(cls, run, env, seed, safe, functions)
        else:
            model = new_model(cls, run, env or data, start, safe, data)

    callbacks += plugin_callbacks(run)
    model.set_logger(_logger(run))
    resources.callback(model.logger.close)
    budget = run.config["n_timesteps"]
    verb = f"Resuming at step {step:,}:" if step else "Training"
    method = method_of(cls, options)
    on = run.env_id if method == "learn" else options.data
    steps = f"{'at most ' * (method == 'imitate')}{budget:,} {'gradient ' * (method != 'learn')}steps"
    logger.info("%s %s on %s for %s, seed %d, in %s", verb, run.algo, on, steps, run.seed, run.path)
    bar = tqdm(
        total=budget,
        initial=min(step, budget),
        unit="step",
        unit_scale=True,
        disable=not progress,
        miniters=0,
        mininterval=0.1 if sys.stderr.isatty() else 30.0,  # a log file needs no ten lines a second
    )
    resources.callback(bar.close)
    referee = referee or Referee(spec is None or is_evaluated_deterministically(spec, run.config.get("limits")))
    learn = model.learn if data is None or method == "learn" else trainer(model, method, data)
    return model, learn, Supervisor(run, eval_env, referee, bar, state.get("wall_time", 0.0)), callbacks


def _environments(
    run: Run, spec: Any, source: str, seed: int, normalize: Any, resources: ExitStack
) -> tuple[VecEnv, VecEnv | None]:
    """For training, and for the evaluations."""
    cls: Any = get_algorithm(run.algo).cls
    options, masked = run.options, insists_on_masks(cls)
    with blame_setting(env_origin(run, source), *SETUP_ERRORS):
        warn_of_lost_statistics(run.config)
        # In the zoo, ARS's n_envs counts worker processes. Its own env is a single one.
        n_envs = 1 if "async_eval" in inspect.signature(cls.learn).parameters else run.config["n_envs"]
        env = make_env(
            spec,
            run.config,
            seed=seed,
            n_envs=n_envs,
            vec_env=options.vec_env,
            monitor_dir=run.path,
            normalize=normalize,
            needs_masks=masked,
        )
        resources.callback(close_env, env)
    eval_env = None
    if options.eval_freq > 0:
        with blame_setting("--eval-env-kwargs" if options.eval_env_kwargs else env_origin(run, source), *SETUP_ERRORS):
            config = with_time_limit(
                spec, run.config | ({"env_kwargs": options.eval_env_kwargs} if options.eval_env_kwargs else {})
            )
            frozen = _fresh_normalizer(run.config, training=False)
            eval_env = make_env(
                spec, config, seed=seed + n_envs, n_envs=options.n_eval_envs, normalize=frozen, needs_masks=masked
            )
            resources.callback(close_env, eval_env)
            if options.eval_env_kwargs:
                check_for_correct_spaces(eval_env, env.observation_space, env.action_space)
    return env, eval_env


def constructor_code(cls: type) -> list[CodeType]:
    """A plugin's constructor is not the user's code: it passes the config on, and checks it."""
    return [inspect.unwrap(init).__code__ for init in constructors(cls)]


def _fresh_normalizer(config: dict[str, Any], training: bool) -> Any:
    if not config.get("normalize"):
        return None
    options = {"gamma": config["gamma"]} if "gamma" in config else {}
    options |= config["normalize"] if isinstance(config["normalize"], dict) else {}
    options |= {} if training else {"training": False, "norm_reward": False}
    return functools.partial(VecNormalize, **options)


def new_model(
    cls: Any, run: Run, env: Any, start: WarmStart | None, safe: bool, data: Dataset | None = None
) -> BaseAlgorithm:
    arguments = model_arguments(run.config, cls, env.action_space)
    if path := prior_path(run.config):
        arguments["prior"] = load_prior(path, env, run.options.device, safe)
    if data is not None and takes_demonstrations(cls):
        arguments["demonstrations"] = data if run.options.has_env else None
    elif (
        data is not None
        and "prior" not in run.config
        and "prior" in Keywords.of(cls).kinds
        and hasattr(cls, "learn_offline")
    ):
        logger.info("Imitating the logger, for the prior")
        with blame("imitating the logger", ValueError):
            arguments["prior"] = imitation_of(data, env, run.seed, run.options.device, progress_bar=None)
    if start:
        arguments |= start.policy_arguments(env, arguments.get("policy_kwargs") or {})
    arguments["policy"] = _policy_for(env.observation_space, arguments["policy"], cls)
    try:
        model = cls(env=env, seed=run.seed, device=run.options.device, **arguments)
    except MemoryError as error:
        raise ExperimentError(f"out of memory ({error}); {memory_advice(run.config)}") from error
    except RuntimeError as error:  # PyTorch's, for a layer that is too large or does not fit its input
        if is_from_users_code(error, constructor_code(cls)):
            raise
        raise ExperimentError(f"can't build the policy; check policy and policy_kwargs: {error}") from error
    if start:
        start.hand_over(model)
        write_mapping(settings_dir(run) / "config.yml", run.config)
    return model


def _policy_for(space: spaces.Space, policy: str | type, cls: Any) -> str | type:
    """A ``default`` block cannot know the env's observations, so its ``MlpPolicy`` must serve for a Dict too."""
    if policy in ("MlpPolicy", "MlpLstmPolicy") and isinstance(space, spaces.Dict):
        for_dicts = str(policy).replace("Mlp", "MultiInput")
        return for_dicts if for_dicts in cls.policy_aliases else policy
    if isinstance(policy, str) and policy.startswith("MultiInput") and not isinstance(space, spaces.Dict):
        raise ExperimentError(
            f"policy {policy} is for Dict observations, and this env's are {type(space).__name__}; "
            f"use {policy.replace('MultiInput', 'Mlp')}"
        )
    return policy


def _resumed_model(
    cls: Any, run: Run, env: VecEnv | None, seed: int, safe: bool, functions: dict[str, Any]
) -> BaseAlgorithm:
    with blame_setting(run.path / CHECKPOINT, *DAMAGE):
        model = load_any(cls, run.path / CHECKPOINT, safe, env=env, device=run.options.device, **functions)
    if has_own_buffer(model, run):
        resume_buffer(model, run, safe)
    model.set_random_seed(seed)
    return model


def _logger(run: Run) -> Logger:
    writers: list[KVWriter] = []
    if run.options.verbose > 0:
        writers.append(HumanOutputFormat(sys.stdout))
    if run.options.tensorboard_log:
        record = read_json(settings_dir(run) / "run.json")
        if "tensorboard_dir" not in record:
            parent = Path(run.options.tensorboard_log) / folder_name(run.env_id)
            record["tensorboard_dir"] = str(claim_folder(parent, run.algo))
            write_json(settings_dir(run) / "run.json", record)
        writers.append(TensorBoardOutputFormat(record["tensorboard_dir"]))
    return Logger(str(run.path), [ProgressWriter(run.path), *writers])
