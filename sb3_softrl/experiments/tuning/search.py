"""Search for a config, and check the best few on fresh seeds."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_softrl.experiments.config.expressions import import_name
from sb3_softrl.experiments.config.yaml_files import write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame, check_count, printable, require
from sb3_softrl.experiments.reports.tables import markdown_table
from sb3_softrl.experiments.runs.folder import Run, exclusive, folder_name, make_folder
from sb3_softrl.experiments.runs.options import PathLike, RunOptions
from sb3_softrl.experiments.runs.scores import DEFAULT_EPISODES
from sb3_softrl.experiments.runs.training import plan_run
from sb3_softrl.experiments.runs.trust import trusted_by
from sb3_softrl.experiments.sweeps.grid import Outcome, check_plan, finish, fixed_keys, scoring_of
from sb3_softrl.experiments.sweeps.placement import check_same, place
from sb3_softrl.experiments.sweeps.pools import check_pool, open_pool
from sb3_softrl.experiments.tuning.rehearsal import rehearse
from sb3_softrl.experiments.tuning.study import SearchSpace, Study
from sb3_softrl.experiments.tuning.trials import Search, run_trials, wait_for_job
from sb3_softrl.plugins import get_algorithm

if TYPE_CHECKING:
    import optuna

logger = logging.getLogger(__name__)

# Far from the trials' seed, which also seeds their envs with its successors, and from the seeds of a later sweep.
_FRESH_SEEDS = 1_000_000


@dataclass(frozen=True)
class Tuning:
    """
    What a study found. Printed, it is the table of its finalists.

    :param conf_file: The winner's config, for ``-conf``.
    :param finalists: Each finalist's runs on the fresh seeds, under its trial's number, the winner first. Number 0 is
        the untuned config.
    :param study: The trials, for Optuna's plots and importances.
    """

    conf_file: Path
    finalists: dict[int, list[Outcome]]
    study: "optuna.Study"

    def __str__(self) -> str:
        rows = [_row(number, outcomes) for number, outcomes in self.finalists.items()]
        number, (winner, *_) = next(iter(self.finalists.items()))
        untuned = self.finalists[0][0].run.config
        changes = [
            printable(f"  {key}: {_short(value)} (was {_short(untuned.get(key, 'not set'))})")
            for key, value in sorted(winner.run.config.items())
            if value != untuned.get(key)
        ]
        verdict = f"Trial {number} is the best on fresh seeds:" if number else "No trial beat the untuned config."
        return "\n".join([markdown_table(rows, text_columns=1), verdict, *changes])


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _returns(outcomes: list[Outcome]) -> list[float]:
    return [outcome.mean_return for outcome in outcomes if outcome.mean_return is not None]


def _excess(outcomes: list[Outcome]) -> float:
    """The median, since one seed's cost is noisy."""
    return float(np.median([outcome.excess for outcome in outcomes]))


def _row(number: int, outcomes: list[Outcome]) -> dict[str, str]:
    returns = _returns(outcomes)
    error = np.std(returns, ddof=1) / math.sqrt(len(returns)) if len(returns) > 1 else None
    return {
        "config": (f"trial {number}" if number else "untuned") + ", over its limits" * (_excess(outcomes) > 0),
        "seeds": str(len(returns)) + (f" of {len(outcomes)}" if len(returns) < len(outcomes) else ""),
        "mean": f"{np.mean(returns):,.6g}" if returns else "n/a",
        "standard error": "n/a" if error is None else f"{float(f'{error:.2g}'):,g}",
        "worst": f"{min(returns):,.6g}" if returns else "n/a",
    }


def tune(
    algo: str,
    env: str,
    *,
    trials: int = 50,
    finalists: int = 3,
    seeds: int = 5,
    seed: int = 0,
    search_space: Callable[[Any], dict[str, Any]] | str | None = None,
    prune: bool = True,
    log_folder: PathLike = "studies",
    n_timesteps: int | None = None,
    conf_file: PathLike | None = None,
    hyperparams: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    device: str = "cpu",
    episodes: int = DEFAULT_EPISODES,
    deterministic: bool | None = None,
    eval_episodes: int = 10,
    jobs: int | None = None,
    scheduler: str | None = None,
    safe: bool = True,
) -> Tuning:
    """
    Search for a config with Optuna, in the folder ``log_folder/algo/env``. The same call goes on with a stopped study.

    Each trial is a run, as in :func:`sweep`, which explains the arguments that are not listed here.

    :param algo: A registered name.
    :param env: A Gymnasium id.
    :param trials: How many configs to try, besides the untuned one.
    :param finalists: How many of the best trials are trained again, beside the untuned config.
    :param seeds: On how many fresh seeds.
    :param seed: The seed of the search, and of every trial's run.
    :param search_space: A function from an Optuna trial to keys of the config, or its dotted name, in place of the
        algorithm's.
    :param prune: Stop a trial that lags behind the median of those that have finished.
    :param hyperparams: Keys that replace the config's, and are not searched.
    :param eval_episodes: Episodes in each of the evaluations that may prune a trial.
    :raises ExperimentError: Before any run starts, if an option or the config is wrong or differs from the study's.
        Later, if the first trials all fail.
    :raises SystemExit: After SIGTERM or SIGHUP, once the runs under way have written a checkpoint.
    """
    options = {**locals(), "num_threads": 1}
    require("optuna", "tune")
    for name, most in {"trials": 10_000, "finalists": 10_000, "seeds": 10_000, "episodes": 10**9}.items():
        check_count(name, options[name], most=most)
    check_count("seed", seed, least=0, most=2**31)
    check_pool(jobs, scheduler)
    space = _search_space(algo, search_space)
    plan, _ = plan_run(RunOptions.pick(options))
    check_plan(plan, here=True)
    fixed = {key: plan.config[key] for key in fixed_keys(hyperparams, n_timesteps)}
    trusted = trusted_by(plan)
    scoring, (reward_scale, episode_steps) = (
        scoring_of(plan, episodes, deterministic, trusted, safe),
        rehearse(plan, safe),
    )
    prune = prune and not plan.config.get("limits")  # A trial that keeps them earns less on the way.
    search = Search(plan, space, fixed, env_kwargs, scoring, prune, episode_steps)
    setup = {
        "seed": seed,
        "episodes": episodes,
        "deterministic": search.scoring.deterministic,
        "fixed keys": sorted(fixed.keys() - {"n_timesteps"}),
    }

    folder = Path(log_folder).expanduser() / algo / folder_name(plan.env_id)
    study = Study(folder, setup, reward_scale)
    search.suggest(study)  # a mistake in the search space shows before there is a folder
    with blame("-f"):
        make_folder(folder)
    with exclusive(folder):
        if any(folder.glob("trials/*/*.zip")):  # else there is nothing to lose
            study = _reopen(folder, setup, plan)
        done = len(study.having("finished", "pruned"))
        logger.info("Study in %s: %d trials done earlier; rewards are of size %g", folder, done, study.reward_scale)
        with open_pool(jobs, scheduler) as pool:
            run_trials(study, search, trials, pool)

        numbers = [0, *[trial.number for trial in study.ranking() if trial.number][:finalists]]
        runs = _place_finalists(study, numbers, plan, range(seed + _FRESH_SEEDS, seed + _FRESH_SEEDS + seeds))
        logger.info("Training the untuned config and %d finalists on %d fresh seeds", len(numbers) - 1, seeds)
        every_run = [run for number in numbers for run in runs[number]]
        labels = [{"trial": number} for number in numbers for _ in runs[number]]
        outcomes = finish(every_run, labels, episodes, deterministic, jobs, scheduler, trusted, safe)
        return _conclude(study, {n: [one for one in outcomes if one.variant["trial"] == n] for n in numbers})


def _search_space(algo: str, given: SearchSpace | str | None) -> SearchSpace:
    with blame("--search-space"):
        space = import_name(given) if isinstance(given, str) else given or get_algorithm(algo).search_space
    if space is None:
        raise ExperimentError(
            f"{algo} has no search space; write a function from an Optuna trial to config keys, and name it in "
            "--search-space or in the plugin's AlgorithmSpec"
        )
    if not callable(space):
        raise ExperimentError(f"search_space must be a function of an Optuna trial, or its name, got {space!r}")
    return space


def _reopen(folder: Path, setup: dict[str, Any], plan: Run) -> Study:
    """Trials can be compared only if they began from the same config and were scored alike."""
    study = Study.open(folder)
    began = Run.open(study.path(study.trials[0])).config | study.setup
    check_same(plan.algo, began, plan.config | setup, f"the study in {folder} began", "this command")
    return study


def _place_finalists(study: Study, numbers: list[int], plan: Run, seeds: range) -> dict[int, list[Run]]:
    runs = {}
    for number in numbers:
        tried = Run.open(study.path(trial := study.trials[number]))
        again = dataclasses.replace(
            tried, args=tried.args | {"eval_freq": -1, "device": plan.args["device"], "env": plan.env_id}
        )
        runs[number] = place([again], seeds, study.folder / "finalists" / trial.name.replace(" ", "_"))
        for run in runs[number]:
            wait_for_job(run.path)
    return runs


def _conclude(study: Study, finalists: dict[int, list[Outcome]]) -> Tuning:
    """The winner has the fewest failed seeds, then the least excess, then the highest mean, or is the untuned."""

    def merit(number: int) -> tuple[int, float, float]:
        returns = _returns(finalists[number])
        return len(returns), -_excess(finalists[number]), sum(returns)

    ranked = {number: finalists[number] for number in sorted(finalists, key=merit, reverse=True)}
    winner = next(iter(ranked.values()))
    if not _returns(winner):
        raise ExperimentError(f"every run on a fresh seed has failed, such as {winner[0]}")
    write_mapping(path := study.folder / "best.yml", {winner[0].run.env_id: winner[0].run.config})
    return Tuning(path, ranked, study.to_optuna())
