"""Keep a pool busy with a study's trials."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import filelock

from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.folder import LOCK, Run, make_folder, write_settings
from sb3_softrl.experiments.runs.logs import evaluation_means
from sb3_softrl.experiments.sweeps.grid import outcome_of, with_settings
from sb3_softrl.experiments.sweeps.jobs import LOG, PRUNED, Scoring
from sb3_softrl.experiments.sweeps.pools import Pool
from sb3_softrl.experiments.tuning.study import EVALUATIONS, SearchSpace, Study, Trial
from sb3_softrl.plugins import get_algorithm

logger = logging.getLogger(__name__)

_FAILURES_AT_THE_START = 5


@dataclasses.dataclass(frozen=True)
class Search:
    """
    What makes a study's trials.

    :param plan: The untuned run.
    :param fixed: The keys that the user has set, with their values.
    :param env_kwargs: The env's arguments that the user has set.
    :param episode_steps: The most steps of an episode, as far as is known.
    """

    plan: Run
    space: SearchSpace
    fixed: dict[str, Any]
    env_kwargs: dict[str, Any] | None
    scoring: Scoring
    prune: bool
    episode_steps: float

    def suggest(self, study: Study) -> tuple[Trial, Run]:
        """The next trial and its plan."""
        trial, sampled = study.suggest(
            self.space, {"fixed": self.fixed, "config": self.plan.config, "episode_steps": self.episode_steps}
        )
        if not isinstance(sampled, dict):
            raise ExperimentError(f"the search space must return a dict of config keys, got {sampled!r}")
        settings = {key: value for key, value in sampled.items() if key not in self.fixed}
        if not trial.params or (sampled and not settings):
            raise ExperimentError(
                "there is nothing to search: the search space samples no key that -params leaves free"
            )
        for key, value in settings.items():  # a sampled net_arch must not drop the config's features extractor
            if isinstance(value, dict) and isinstance(self.plan.config.get(key), dict):
                settings[key] = self.plan.config[key] | value
        with blame("the search space"):
            plan = with_settings(self.plan, settings, self.env_kwargs)
        values = {key: plan.config[key] for key in settings}
        trial.settings = {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}
        return trial, plan


def run_trials(study: Study, search: Search, count: int, pool: Pool) -> None:
    """Go on until the untuned config and ``count`` others are tried. Those that were cut off or failed come first."""
    again, under_way = study.having("running", "failed"), {}
    for trial in again:
        trial.state, trial.error = "running", None
    while True:
        while len(pool.pending) < pool.slots() and (again or len(study.trials) <= count):
            trial = again.pop(0) if again else _add_trial(study, search)
            under_way[path := study.path(trial)] = trial
            wait_for_job(path)
            pool.submit(path, dataclasses.replace(search.scoring, bars=trial.bars if search.prune else []))
        if not pool.pending:
            break
        path, error = pool.wait()
        _record(study, under_way.pop(path), error, max(count + 1, len(study.trials)))
        failed = study.having("failed")
        if len(failed) >= _FAILURES_AT_THE_START and failed[0].number == 0 and not study.having("finished"):
            break
    if not study.having("finished"):
        first = study.having("failed")[0]
        raise ExperimentError(f"every trial so far has failed: {first.error} (see {study.path(first) / LOG})")


def wait_for_job(folder: Path) -> None:
    """The job of a study that was killed may still be writing its checkpoint."""
    with filelock.FileLock(folder / LOCK):
        pass


def _add_trial(study: Study, search: Search) -> Trial:
    """The run's folder is complete before the record names it."""
    trial, plan = search.suggest(study) if study.trials else (Trial(0), search.plan)
    trial.bars = study.bars()
    if (path := study.path(trial)).exists():
        shutil.rmtree(path)
    args = plan.args | {"eval_freq": -(-plan.config["n_timesteps"] // EVALUATIONS)}
    write_settings(dataclasses.replace(plan, path=make_folder(path), args=args), get_algorithm(plan.algo).package)
    study.trials.append(trial)
    study.save()
    return trial


def _record(study: Study, trial: Trial, error: str | None, total: int) -> None:
    path = study.path(trial)
    try:
        trial.curve = evaluation_means(path)
        outcome = outcome_of(Run.open(path), error)
        trial.mean_return, trial.excess, error = outcome.mean_return, outcome.excess, outcome.error
    except ExperimentError as damage:
        error = str(damage)
    if error is None:
        trial.state = "finished"
        best = study.ranking()[0]
        over = ", over its limits" if trial.excess else ""
        news = f"mean return {trial.mean_return:,.6g}{over} (best: {best.name}, {best.mean_return:,.6g})"
    elif error == PRUNED:
        trial.state, news = "pruned", f"pruned after {len(trial.curve) / EVALUATIONS:.0%} of its steps"
    else:
        trial.state, trial.error, news = "failed", error, f"FAILED: {error} (see {path / LOG})"
    study.save()
    logger.info("[%d/%d] %s: %s", len(study.trials) - len(study.having("running")), total, trial.name, news)
