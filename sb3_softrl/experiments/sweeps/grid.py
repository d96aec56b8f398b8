"""Train and score a grid of algorithms, envs, settings and seeds."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_softrl.common.info import excess_over
from sb3_softrl.experiments.config.environments import (
    check_env_arguments,
    factories,
    find_env,
    is_evaluated_deterministically,
)
from sb3_softrl.experiments.config.expressions import to_objects
from sb3_softrl.experiments.config.hyperparameters import check_block
from sb3_softrl.experiments.errors import ExperimentError, blame, check_count, printable
from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.options import PathLike, RunOptions
from sb3_softrl.experiments.runs.scores import DEFAULT_EPISODES, read_score
from sb3_softrl.experiments.runs.training import plan_run
from sb3_softrl.experiments.runs.trust import trusted_by
from sb3_softrl.experiments.runs.verdict import format_return
from sb3_softrl.experiments.sweeps.jobs import LOG, Scoring, learning_warnings
from sb3_softrl.experiments.sweeps.placement import place
from sb3_softrl.experiments.sweeps.pools import check_pool, open_pool
from sb3_softrl.plugins import get_algorithm

logger = logging.getLogger(__name__)

_MAX_VARIANTS = 1000


@dataclass(frozen=True)
class Outcome:
    """
    How one run of a sweep ended.

    :param run: The run.
    :param mean_return: Its final model's mean return, or None if it failed.
    :param error: Why it failed, or None. The details are in ``sweep.log`` in its folder.
    :param skipped: Whether it was already finished and scored.
    :param variant: Its value of each key of the ``grid``.
    :param excess: How far it breaks its limits, in shares of them. It is 0 if it keeps them.
    """

    run: Run
    mean_return: float | None
    error: str | None = None
    skipped: bool = False
    variant: dict[str, Any] = field(default_factory=dict)
    excess: float = 0.0

    def __str__(self) -> str:
        settings = "".join(f", {key}={value}" for key, value in self.variant.items())
        name = printable(f"{self.run.algo} on {self.run.env_id}{settings}, seed {self.run.seed}")
        if self.error is not None:
            return printable(f"{name}: FAILED: {self.error} (see {self.run.path / LOG})")
        score = f"mean return {format_return(self.mean_return or 0)}{' (finished earlier)' if self.skipped else ''}"
        notes = [f"  warning: {printable(message)}" for message in learning_warnings(self.run.path)]
        return "\n".join([f"{name}: {score}{', over its limits' * (self.excess > 0)}", *notes])


def sweep(
    algos: str | Iterable[str],
    envs: str | Iterable[str],
    *,
    grid: Mapping[str, Iterable[Any]] | None = None,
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
    safe: bool = True,
) -> list[Outcome]:
    """
    Train each algorithm on each env with each seed, in one single-threaded process per run.

    Finished runs in ``log_folder`` are kept and broken ones are resumed. A run that fails doesn't stop the others.
    The arguments that are not listed here are those of :func:`train`.

    :param algos: Registered names.
    :param envs: Gymnasium ids. A new process must find them, so name a module that registers one in ``gym_packages``.
    :param grid: Keys of the config, each with the values to compare. Every combination is run.
    :param seeds: How many seeds to run.
    :param first_seed: The seeds count up from this one.
    :param episodes: How many episodes score each final model.
    :param deterministic: As in :func:`evaluate`.
    :param jobs: Runs at a time on this machine; by default one per core.
    :param scheduler: The address of a Dask scheduler, whose workers then do the runs.
    :param safe: Run no code from the files of earlier runs, or from the one in ``prior``.
    :return: One outcome per run, by algorithm, env, combination and seed.
    :raises ExperimentError: Before any run starts, if a name or a config is wrong or differs from an earlier run's.
    :raises SystemExit: After SIGTERM or SIGHUP, once the runs under way have written a checkpoint.
    """
    shared = {**locals(), "seed": first_seed, "num_threads": 1}
    check_count("seeds", seeds, most=10_000)
    check_count("first_seed", first_seed, least=0, most=2**32 - seeds)
    check_count("episodes", episodes)
    check_pool(jobs, scheduler)
    variants = _variants(grid or {}, fixed_keys(hyperparams, n_timesteps))
    plans = []
    for algo, env in itertools.product(_names(algos), _names(envs)):
        plan, _ = plan_run(RunOptions.pick({**shared, "algo": algo, "env": env}))
        plans += _vary(plan, variants, env_kwargs)
    for plan in plans:
        check_plan(plan, here=scheduler is None)
    runs = place(plans, range(first_seed, first_seed + seeds), Path(log_folder).expanduser(), list(grid or {}))
    labels = [{key: plan.config.get(key) for key in grid or {}} for plan in plans for _ in range(seeds)]
    trusted = sorted({module for plan in plans for module in trusted_by(plan)})
    return finish(runs, labels, episodes, deterministic, jobs, scheduler, trusted, safe)


def _names(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def fixed_keys(hyperparams: dict[str, Any] | None, n_timesteps: int | None) -> list[str]:
    """The keys of the config that ``-params`` and ``-n`` set."""
    return [*(hyperparams or {}), *([] if n_timesteps in (None, -1) else ["n_timesteps"])]


def _variants(grid: Mapping[str, Iterable[Any]], fixed: list[str]) -> list[dict[str, Any]]:
    """Every combination of the grid's values."""
    columns = {}
    for key, values in grid.items():
        if key in fixed:
            raise ExperimentError(f"--grid varies {key}, and -params or -n fixes it; keep one of the two")
        columns[key] = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else []
        if not columns[key]:
            raise ExperimentError(f"--grid: {key} needs a list of values, got {values!r}")
    if (count := math.prod(map(len, columns.values()))) > _MAX_VARIANTS:
        raise ExperimentError(f"--grid has {count:,} combinations, above the limit of {_MAX_VARIANTS:,}")
    return [dict(zip(columns, values, strict=True)) for values in itertools.product(*columns.values())]


def _vary(plan: Run, variants: list[dict[str, Any]], env_kwargs: dict[str, Any] | None) -> list[Run]:
    plans: list[Run] = []
    for variant in variants:
        with blame(plan.algo), blame("--grid"):
            varied = with_settings(plan, variant, env_kwargs)
            if any(varied.config == other.config for other in plans):
                raise ExperimentError(f"{variant} comes twice")
        plans.append(varied)
    return plans


def with_settings(plan: Run, settings: dict[str, Any], env_kwargs: dict[str, Any] | None = None) -> Run:
    """The plan that ``settings`` in ``-params`` would have given. ``env_kwargs`` still has the last word."""
    if not settings:
        return plan
    checked = check_block(settings, get_algorithm(plan.algo).cls)
    config = plan.config | checked
    if env_kwargs:
        config["env_kwargs"] = config["env_kwargs"] | {key: plan.config["env_kwargs"][key] for key in env_kwargs}
    args = {
        "hyperparams": (plan.args["hyperparams"] or {}) | checked,
        "n_timesteps": config["n_timesteps"],
        "env_kwargs": config.get("env_kwargs") or None,
    }
    return dataclasses.replace(plan, config=config, args=plan.args | args)


def check_plan(plan: Run, here: bool) -> None:
    """:param here: Whether this machine does the run. On a cluster, only the workers need have its wrappers."""
    with blame(plan.env_id):
        check_env_arguments(find_env(plan.env_id), plan.config.get("env_kwargs", {}))
        for key in ("env_wrapper", "vec_env_wrapper", "callback") if here else ():
            factories(plan.config, key)
        with blame("prior"):
            to_objects(plan.config.get("prior") if here else None)


def scoring_of(run: Run, episodes: int, deterministic: bool | None, trusted: Sequence[str], safe: bool) -> Scoring:
    most_likely = (
        is_evaluated_deterministically(find_env(run.env_id), run.config.get("limits"))
        if deterministic is None
        else deterministic
    )
    return Scoring(episodes, most_likely, trusted=trusted, safe=safe)


def finish(
    runs: list[Run],
    variants: list[dict[str, Any]],
    episodes: int,
    deterministic: bool | None,
    jobs: int | None,
    scheduler: str | None,
    trusted: Sequence[str],
    safe: bool,
) -> list[Outcome]:
    """Train and score those of ``runs`` that need it. ``variants`` has each run's label."""
    variant_of = {run.path: variant for run, variant in zip(runs, variants, strict=True)}
    outcomes, todo = {}, {}
    for run in runs:
        scoring, score = scoring_of(run, episodes, deterministic, trusted, safe), None
        with suppress(ExperimentError):  # a damaged score is measured again
            score = read_score(run)
        if score and (score.episodes, score.deterministic) == (scoring.episodes, scoring.deterministic):
            excess = excess_over(run.config.get("limits"), score.info)
            outcomes[run.path] = Outcome(run, score.mean_return, None, True, variant_of[run.path], excess)
        else:
            todo[run.path] = run, scoring
    logger.info("Runs: %d finished earlier, %d to do", len(outcomes), len(todo))
    if todo:
        with open_pool(jobs, scheduler) as pool:
            for path, (_, scoring) in todo.items():
                pool.submit(path, scoring)
            while pool.pending:
                path, error = pool.wait()
                run = todo[path][0]
                outcomes[path] = dataclasses.replace(outcome_of(run, error), variant=variant_of[path])
                logger.info("[%d/%d] %s", len(outcomes), len(runs), outcomes[path])
    return [outcomes[run.path] for run in runs]


def outcome_of(run: Run, error: str | None) -> Outcome:
    """:param error: What the run's job gave."""
    if error is None and Run.open(run.path).config != run.config:
        error = "another sweep gave it another config before it started; choose another folder with -f"
    if error is None and (score := read_score(run)):
        return Outcome(run, score.mean_return, excess=excess_over(run.config.get("limits"), score.info))
    return Outcome(run, None, error or "the process ended without a score")
