"""Train and score a grid of algorithms, envs and seeds."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from sb3_softrl.experiments.config.environments import (
    check_env_arguments,
    factories,
    find_env,
    is_evaluated_deterministically,
)
from sb3_softrl.experiments.config.hyperparameters import class_defaults
from sb3_softrl.experiments.config.yaml_files import write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame, check_count, printable, require
from sb3_softrl.experiments.runs.folder import (
    LOCK,
    Run,
    claim_folder,
    exclusive,
    folder_name,
    make_folder,
    run_folders,
    settings_dir,
    write_settings,
)
from sb3_softrl.experiments.runs.options import PathLike, RunOptions
from sb3_softrl.experiments.runs.scores import DEFAULT_EPISODES, read_score
from sb3_softrl.experiments.runs.training import plan_run
from sb3_softrl.experiments.sweeps.jobs import LOG, Scoring
from sb3_softrl.experiments.sweeps.pools import run_locally, run_on_cluster
from sb3_softrl.experiments.termination import exit_on_termination
from sb3_softrl.plugins import get_algorithm

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """
    How one run of a sweep ended.

    :param run: The run.
    :param mean_return: Its final model's mean return, or None if it failed.
    :param error: Why it failed, or None. The details are in ``sweep.log`` in its folder.
    :param skipped: Whether it was already finished and scored.
    """

    run: Run
    mean_return: float | None
    error: str | None = None
    skipped: bool = False

    def __str__(self) -> str:
        name = f"{self.run.algo} on {self.run.env_id}, seed {self.run.seed}"
        if self.error is not None:
            return printable(f"{name}: FAILED: {self.error} (see {self.run.path / LOG})")
        return f"{name}: mean return {self.mean_return:.2f}" + (" (finished earlier)" if self.skipped else "")


def sweep(
    algos: str | Iterable[str],
    envs: str | Iterable[str],
    *,
    seeds: int = 5,
    first_seed: int = 0,
    log_folder: PathLike = "logs",
    n_timesteps: int | None = None,
    conf_file: PathLike | None = None,
    hyperparams: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    device: str = "cpu",
    episodes: int = DEFAULT_EPISODES,
    deterministic: bool | None = None,
    eval_freq: int = -1,
    eval_episodes: int = 5,
    save_freq: int = -1,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> list[Outcome]:
    """
    Train each algorithm on each env with each seed, in one single-threaded process per run.

    Finished runs in ``log_folder`` are kept and broken ones are resumed. A run that fails doesn't stop the others.
    The arguments that are not listed here are those of :func:`train`.

    :param algos: Registered names.
    :param envs: Gymnasium ids. A new process must find them, so name a module that registers one in ``gym_packages``.
    :param seeds: How many seeds to run.
    :param first_seed: The seeds count up from this one.
    :param episodes: How many episodes score each final model.
    :param deterministic: As in :func:`evaluate`.
    :param jobs: Runs at a time on this machine; by default one per core.
    :param scheduler: The address of a Dask scheduler, whose workers then do the runs.
    :return: One outcome per run, by algorithm, env and seed.
    :raises ExperimentError: Before any run starts, if a name or a config is wrong or differs from an earlier run's.
    :raises SystemExit: After SIGTERM or SIGHUP, once the runs under way have written a checkpoint.
    """
    shared = {**locals(), "seed": first_seed, "num_threads": 1}
    check_count("seeds", seeds, most=10_000)
    check_count("first_seed", first_seed, least=0, most=2**32 - seeds)
    check_count("episodes", episodes)
    if jobs is not None:
        check_count("jobs", jobs)
    if scheduler is not None:
        require("distributed", "cluster")
        if jobs is not None:
            raise ExperimentError("--jobs is for this machine; on a cluster, each thread of a worker takes one run")
    pairs = itertools.product(_names(algos), _names(envs))
    plans = [plan_run(RunOptions.pick({**shared, "algo": algo, "env": env}))[0] for algo, env in pairs]
    for plan in plans:
        with blame(plan.env_id):
            check_env_arguments(find_env(plan.env_id), plan.config.get("env_kwargs", {}))
            for key in ("env_wrapper", "vec_env_wrapper", "callback") if scheduler is None else ():
                factories(plan.config, key)  # on a cluster, only the workers need have them
    runs = _place(plans, range(first_seed, first_seed + seeds), Path(log_folder).expanduser())

    outcomes, todo = {}, {}
    for path, run in runs.items():
        most_likely = is_evaluated_deterministically(find_env(run.env_id)) if deterministic is None else deterministic
        scoring, score = Scoring(episodes, most_likely), None
        with suppress(ExperimentError):  # a damaged score is measured again
            score = read_score(run)
        if score and Scoring(score.episodes, score.deterministic) == scoring:
            outcomes[path] = Outcome(run, score.mean_return, skipped=True)
        else:
            todo[path] = scoring
    logger.info("Runs in %s: %d finished earlier, %d to do", log_folder, len(outcomes), len(todo))
    if todo:
        results = run_locally(todo, jobs) if scheduler is None else run_on_cluster(todo, scheduler)
        with exit_on_termination(), closing(results):
            for path, error in results:
                outcomes[path] = _outcome(runs[path], error)
                logger.info("[%d/%d] %s", len(outcomes), len(runs), outcomes[path])
    return [outcomes[path] for path in runs]


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def _outcome(run: Run, error: str | None) -> Outcome:
    if error is None and Run.open(run.path).config != run.config:
        error = "another sweep gave it another config before it started; choose another folder with -f"
    if error is None and (score := read_score(run)):
        return Outcome(run, score.mean_return)
    return Outcome(run, None, error or "the process ended without a score")


def _place(plans: list[Run], seeds: range, root: Path) -> dict[Path, Run]:
    """Give each plan and seed the folder of its earlier run, or else a new one."""
    with blame("-f"):
        make_folder(root)
    with filelock.FileLock(root / LOCK):  # another sweep may be filling the same folder
        grid = []
        for plan in plans:
            earlier = _earlier_runs(plan, root)
            for seed in seeds:
                if seed in earlier and _has_trained(earlier[seed]):
                    _check_same_config(earlier[seed], plan)
                grid.append((dataclasses.replace(plan, args={**plan.args, "seed": seed}), earlier.get(seed)))
        runs = [_folder_for(plan, old, root) for plan, old in grid]
    return {run.path: run for run in runs}


def _earlier_runs(plan: Run, root: Path) -> dict[int, Run]:
    """By seed. A run of rl_zoo3, or one that began with -i, can't stand for a seed of the grid."""
    runs = {}
    for path in run_folders((root / plan.algo).glob(f"{folder_name(plan.env_id)}_*")):
        try:
            run = Run.open(path)
            if run.env_id == plan.env_id and run.format_version is not None and not run.options.trained_agent:
                runs[run.seed] = run
        except ExperimentError as error:
            logger.warning("%s is passed over: %s", path, error)
    return runs


def _has_trained(run: Run) -> bool:
    return any(run.path.glob("*.zip"))


def _check_same_config(run: Run, plan: Run) -> None:
    settings = class_defaults(get_algorithm(run.algo).cls) | run.config  # an earlier release recorded fewer
    for key in sorted({*settings, *plan.config}):
        if (old := settings.get(key)) != (new := plan.config.get(key)):
            raise ExperimentError(
                f"{run.path} was trained with {key}={old!r}, and this sweep has {new!r}; "
                "choose another folder with -f, or delete those runs"
            )


def _folder_for(plan: Run, earlier: Run | None, root: Path) -> Run:
    if earlier and (earlier.finished or (earlier.config, earlier.options) == (plan.config, plan.options)):
        return earlier
    if earlier and _has_trained(earlier):  # the record of the command and the versions that began it stays
        args = earlier.args | {key: plan.args[key] for key in ("device", "save_freq")}
        write_mapping(settings_dir(earlier) / "args.yml", args)
        return dataclasses.replace(earlier, args=args)
    # A run that failed before it saved a model has nothing to lose, so it takes the corrected settings.
    folder = earlier.path if earlier else claim_folder(root / plan.algo, folder_name(plan.env_id))
    run = dataclasses.replace(plan, path=folder)
    with exclusive(folder):
        write_settings(run, get_algorithm(run.algo).package)
    return run
