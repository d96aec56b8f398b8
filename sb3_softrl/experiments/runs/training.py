"""Start a run from a config, and resume one from its folder."""

import dataclasses
import errno
import logging
import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_softrl.experiments.config.blocks import resolve_config
from sb3_softrl.experiments.config.environments import find_env, import_packages
from sb3_softrl.experiments.config.expressions import to_plain
from sb3_softrl.experiments.config.hyperparameters import check_block
from sb3_softrl.experiments.errors import ExperimentError, blame, check_count, require
from sb3_softrl.experiments.runs.assembly import assemble, env_origin
from sb3_softrl.experiments.runs.checkpoints import refill_buffer, reopen
from sb3_softrl.experiments.runs.failures import explain
from sb3_softrl.experiments.runs.folder import Run, claim_folder, exclusive, folder_name, settings_dir, write_settings
from sb3_softrl.experiments.runs.hardware import limited_threads
from sb3_softrl.experiments.runs.logged import check_config, default_budget, method_of
from sb3_softrl.experiments.runs.options import PathLike, RunOptions
from sb3_softrl.experiments.runs.restoring import find_model
from sb3_softrl.experiments.runs.supervision import Dismissed, Referee
from sb3_softrl.experiments.runs.trust import check_names, resume_command, trusted_functions
from sb3_softrl.plugins import get_algorithm

logger = logging.getLogger(__name__)

_LOG_ROWS = 500


def _absolute(path: PathLike | None) -> str:
    return str(Path(path).expanduser().resolve()) if path else ""


def _stand_in(name: str) -> Any:
    """What picks a config's block, for a dataset of this name."""
    return SimpleNamespace(id=name, entry_point=None)


def plan_run(options: RunOptions, columns: dict[str, Any] | None = None) -> tuple[Run, str]:
    """Return a run that has no folder yet, and where in the user's file its config came from, if there is one."""
    spec = get_algorithm(options.algo)
    if options.algo == "trpo":
        logger.warning("trpo is sb3-contrib's TRPO, as in the zoo; sb3_softrl's is kl_trpo")
    module, _, env_id = options.env.rpartition(":")
    gym_packages = [*options.gym_packages, *([module] if module else [])]
    env_spec = find_env(env_id, gym_packages) if options.has_env else _stand_in(env_id)
    if options.tensorboard_log:
        require("tensorboard", "tensorboard")

    conf_path = Path(options.conf_file).expanduser() if options.conf_file else None
    n_timesteps = None if options.n_timesteps == -1 else options.n_timesteps
    method = method_of(spec.cls, options)
    budgets = n_timesteps, None if method == "learn" else default_budget(spec.cls, method)
    config, source = resolve_config(spec, env_spec, conf_path, options.hyperparams, options.env_kwargs, *budgets)
    if columns:
        config["columns"] = config.get("columns", {}) | to_plain(columns)
    check_config(config, spec.cls, options)
    resolved = dataclasses.replace(
        options,
        env=env_id,
        n_timesteps=config["n_timesteps"],
        conf_file=_absolute(conf_path) or None,
        hyperparams=options.hyperparams or None,
        env_kwargs=config.get("env_kwargs") or None,
        gym_packages=gym_packages,
        trained_agent=_absolute(find_model(options.trained_agent).path) if options.trained_agent else "",
        tensorboard_log=_absolute(options.tensorboard_log),
        seed=secrets.randbelow(2**31) if options.seed in (None, -1) else options.seed,
        device=str(options.device),
        data=_absolute(options.data) or None,
    )
    return Run(Path(), config, to_plain(vars(resolved))), source if conf_path else ""


def train(
    algo: str,
    env: str | None = None,
    *,
    data: PathLike | None = None,
    columns: dict[str, Any] | None = None,
    n_timesteps: int | None = None,
    log_folder: PathLike = "logs",
    conf_file: PathLike | None = None,
    hyperparams: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trained_agent: PathLike | None = None,
    tensorboard_log: PathLike | None = None,
    seed: int | None = None,
    device: str = "auto",
    vec_env: str = "dummy",
    num_threads: int = -1,
    eval_freq: int = 25_000,
    eval_episodes: int = 5,
    n_eval_envs: int = 1,
    eval_env_kwargs: dict[str, Any] | None = None,
    save_freq: int = -1,
    save_replay_buffer: bool = False,
    log_interval: int = -1,
    uuid: bool = False,
    verbose: int = 0,
    progress: bool = False,
    safe: bool = True,
) -> Run:
    """
    Train a registered algorithm in a new folder, ``log_folder/algo/env_N``.

    Whatever stops it, the last sound model is left in a checkpoint. An error from the env or a callback is passed on.

    :param algo: A name from ``list_algorithms()``.
    :param env: A Gymnasium id.
    :param data: A CSV, Parquet or ``.npz`` file to imitate, or to learn from offline. An env then only evaluates, and a
        step is a gradient step. With an env, ``inverse_soft_q`` learns in it.
    :param columns: Arguments of ``Dataset.from_table``, over the config's ``columns``.
    :param n_timesteps: The budget, in place of the config's.
    :param log_folder: The root of the run folders.
    :param conf_file: A YAML file in the zoo's format, or a folder with ``<algo>.yml``, in place of the shipped one.
    :param hyperparams: Keys that replace the config's.
    :param env_kwargs: Arguments for the env, over the config's.
    :param gym_packages: Modules to import first, because they register envs.
    :param trained_agent: A zip or run folder whose weights, normaliser and saved replay buffer are the starting point.
    :param tensorboard_log: A folder for TensorBoard's logs.
    :param seed: Drawn at random, and recorded, if None.
    :param device: The PyTorch device.
    :param vec_env: ``"dummy"``, or ``"subproc"`` for one process per env.
    :param num_threads: Threads for PyTorch and BLAS; -1 leaves them alone.
    :param eval_freq: Steps between evaluations, which choose ``best_model.zip``; -1 for none.
    :param eval_episodes: Episodes per evaluation.
    :param n_eval_envs: Envs that share those episodes.
    :param eval_env_kwargs: Arguments for those envs, in place of all the training env's.
    :param save_freq: Steps between checkpoints. With -1 there is still one every ten minutes.
    :param save_replay_buffer: Keep the replay buffer after training. A checkpoint has it anyway.
    :param log_interval: Rollouts between two logs, or episodes if off-policy; -1 for the default, -2 for no logs.
    :param uuid: End the folder's name with a UUID.
    :param verbose: 1 prints SB3's tables.
    :param progress: Show a progress bar.
    :param safe: Run no code from the files in ``trained_agent`` and ``prior``.
    :raises ExperimentError: Before training, if the config or an option is wrong. No run folder is left.
    :raises TrainingInterrupted: After Ctrl-C, SIGTERM or SIGHUP, once a checkpoint is written.
    :raises FloatingPointError: After a NaN or an infinity, once a model that is still sound is in a checkpoint.
    """
    if not (has_env := env is not None):
        if data is None:
            raise ExperimentError("train needs an env, or data")
        env = re.sub(r"[^\w-]", "_", Path(data).stem)
    if data is None and columns:
        raise ExperimentError("--columns describes the table in --data, and there is none")
    planned, source = plan_run(RunOptions.pick(locals()), columns)
    with blame("-f"):
        folder = claim_folder(Path(log_folder).expanduser() / algo, folder_name(planned.env_id), unique=uuid)
    run = dataclasses.replace(planned, path=folder)
    with ExitStack() as unless_training_starts:
        unless_training_starts.callback(shutil.rmtree, folder)
        with exclusive(folder):
            write_settings(run, get_algorithm(algo).package)
            _learn(run, source, progress, safe, {}, on_started=unless_training_starts.pop_all)
    return run


def resume(
    path: PathLike,
    *,
    n_timesteps: int | None = None,
    device: str | None = None,
    num_threads: int | None = None,
    progress: bool = False,
    gym_packages: Sequence[str] = (),
    safe: bool = True,
) -> Run:
    """
    Train an unfinished run to its budget, from its checkpoint or else from its first step; or a finished one longer.

    :param path: The run folder.
    :param n_timesteps: Steps to add to a finished run. Its schedules go on as if that had been its budget all along.
    :param device: The PyTorch device, in place of the run's.
    :param num_threads: The number of threads, in place of the run's.
    :param progress: Show a progress bar.
    :param gym_packages: Modules of your own that the run names, and may import.
    :param safe: Run no code from the files, and import nothing on their word. ``False`` is for files that you trust.
    """
    here = {key: value for key, value in [("device", device), ("num_threads", num_threads)] if value is not None}
    if n_timesteps is not None:
        check_count("n_timesteps", n_timesteps)
    return continue_run(Run.open(path), here, safe, gym_packages, progress, more_steps=n_timesteps or 0)


def continue_run(
    run: Run,
    here: dict[str, Any],
    safe: bool,
    trusted: Sequence[str],
    progress: bool = False,
    referee: Referee | None = None,
    more_steps: int = 0,
) -> Run:
    """
    :param here: Options in place of the run's, for this part of it.
    :param trusted: The modules that the user has named. They are imported.
    """
    import_packages(trusted)
    if run.format_version is None:
        raise ExperimentError(f"rl_zoo3 wrote {run.path} and kept no state to resume from; start from its zip with -i")
    with exclusive(run.path):
        if run.finished and not more_steps:
            logger.info("%s is already finished; -n trains it for more steps", run.path)
            return run
        if more_steps and not run.finished:
            raise ExperimentError(f"-n adds steps to a finished run; first finish this one: {resume_command(run)}")
        for partial in run.path.glob(".*.partial"):  # what a kill left half written
            partial.unlink(missing_ok=True)
        source = str(settings_dir(run) / "config.yml")
        cls = get_algorithm(run.algo).cls
        with blame(source):
            config = check_block(run.config, cls)
            if safe:
                packages = [*run.options.gym_packages, *run.env_id.split(":")[:-1]]
                check_names(config | {"eval_env_kwargs": run.options.eval_env_kwargs}, packages, trusted)
        run = reopen(run, more_steps) if more_steps else run
        config["n_timesteps"] = run.config["n_timesteps"] if more_steps else config["n_timesteps"]
        resumed = dataclasses.replace(run, config=config, args={**run.args, **here})
        _learn(resumed, source, progress, safe, trusted_functions(config, trusted), referee=referee)
    return run


def _learn(
    run: Run,
    source: str,
    progress: bool,
    safe: bool,
    functions: dict[str, Any],
    on_started: Callable[[], object] = lambda: None,
    referee: Referee | None = None,
) -> None:
    # The signals are listened to for longest, because closing an env may hang too.
    with limited_threads(run.options.num_threads), ExitStack() as signals, ExitStack() as resources:
        model, learn, supervisor, callbacks = assemble(run, source, progress, resources, referee, safe, functions)
        refill_buffer(model, run)
        # SB3 adds the steps already taken to this budget, so schedules go on where they stopped.
        remaining = max(0, run.config["n_timesteps"] - model.num_timesteps)
        options = {"reset_num_timesteps": model.num_timesteps == 0, **_log_interval(model, run)}
        signals.enter_context(supervisor.stop.listening())
        try:
            learn(remaining, callback=[*callbacks, supervisor], **options)
            supervisor.finish()
        except Dismissed:
            raise
        except BaseException as error:
            if supervisor.started or supervisor.stop.number:
                on_started()
            kept = supervisor.rescue()
            # With SIGHUP, something printed to the terminal that has just closed.
            if supervisor.stop.number and isinstance(error, OSError) and error.errno == errno.EIO:
                raise supervisor.interruption() from error
            explain(error, run, kept, before_start=None if supervisor.started else env_origin(run, source))
            raise
        on_started()


def _log_interval(model: BaseAlgorithm, run: Run) -> dict[str, Any]:
    if (asked := run.options.log_interval) != -1:
        return {"log_interval": asked if asked > 0 else None}
    if not isinstance(model, OnPolicyAlgorithm):
        return {}
    # With rollouts of a few steps, logging each one would take longer than learning from it.
    rollout = getattr(model, "current_n_steps", model.n_steps) * model.n_envs
    return {"log_interval": max(1, run.config["n_timesteps"] // (rollout * _LOG_ROWS))}
