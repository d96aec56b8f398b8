"""
A study's record, and the choice of its next trial.

``study.json`` is replaced whole after every change, so a kill leaves a record that is true. Optuna's study is rebuilt
from it, and needs no database that the workers would have to reach.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.errors import blame, blame_setting
from sb3_softrl.experiments.reports.tables import csv_table
from sb3_softrl.experiments.runs.folder import FORMAT_VERSION, check_version, read_json, write_json
from sb3_softrl.plugins.search_spaces import PREFIX

if TYPE_CHECKING:
    import optuna

RECORD = "study.json"
#: Evaluations in a trial, of which the last is at its end.
EVALUATIONS = 5

_TRIALS_BEFORE_PRUNING = 5
# TPE draws this many trials at random. In a built-in space, they change so many keys of the best config instead.
_LOCAL_TRIALS, _CHANGED_KEYS = 10, 2

SearchSpace = Callable[[Any], dict[str, Any]]


@dataclass
class Trial:
    """
    One config that is tried. Number 0 is the untuned one.

    :param params: What Optuna sampled, and ``distributions`` from where, as its JSON.
    :param settings: The keys that the search space made of that, as text.
    :param bars: As in :class:`Scoring`.
    :param state: ``running``, ``finished``, ``pruned`` or ``failed``.
    :param curve: The mean return of each evaluation in training.
    :param excess: As in :class:`Outcome`.
    """

    number: int
    params: dict[str, Any] = field(default_factory=dict)
    distributions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    bars: list[float | None] = field(default_factory=list)
    state: str = "running"
    curve: list[float] = field(default_factory=list)
    mean_return: float | None = None
    error: str | None = None
    excess: float = 0.0

    @property
    def name(self) -> str:
        return f"trial {self.number}" if self.number else "untuned"


@dataclass
class Study:
    """
    :param setup: What a command must repeat to go on with the study.
    :param reward_scale: The size of the env's rewards.
    """

    folder: Path
    setup: dict[str, Any]
    reward_scale: float
    trials: list[Trial] = field(default_factory=list)

    @classmethod
    def open(cls, folder: Path) -> "Study":
        record = read_json(folder / RECORD)
        check_version(record, folder)
        with blame(f"{folder / RECORD} is damaged", KeyError, TypeError):
            return cls(folder, record["setup"], record["reward_scale"], [Trial(**one) for one in record["trials"]])

    def save(self) -> None:
        trials = [dataclasses.asdict(trial) for trial in self.trials]
        record = {"setup": self.setup, "reward_scale": self.reward_scale, "trials": trials}
        write_json(self.folder / RECORD, {"format_version": FORMAT_VERSION, **record})
        keys = dict.fromkeys(key for trial in self.trials for key in trial.settings)
        rows = [
            {"trial": one.number, "state": one.state, "mean_return": one.mean_return}
            | {key: one.settings.get(key) for key in keys}
            | {"error": one.error}
            for one in self.trials
        ]
        with atomic_write(self.folder / "trials.csv") as file:
            file.write(csv_table(rows).encode(errors="replace"))

    def path(self, trial: Trial) -> Path:
        """The trial's run folder."""
        return self.folder / "trials" / str(trial.number)

    def having(self, *states: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.state in states]

    def ranking(self) -> list[Trial]:
        """The finished trials, best first. Keeping the limits counts before the return."""
        return sorted(self.having("finished"), key=lambda trial: (trial.excess, -(trial.mean_return or 0.0)))

    def bars(self) -> list[float | None]:
        """The median rule: the finished trials' median at each evaluation, but for the first and the last."""
        curves = [trial.curve for trial in self.having("finished") if len(trial.curve) >= EVALUATIONS]
        if len(curves) < _TRIALS_BEFORE_PRUNING:
            return []
        return [None, *(float(np.median([curve[index] for curve in curves])) for index in range(1, EVALUATIONS - 1))]

    def to_optuna(self) -> "optuna.Study":
        """The trials with their numbers. The sampler's seed depends on their count, so a resumed study repeats none."""
        import optuna
        from optuna.trial import TrialState

        seed = int(np.random.SeedSequence([self.setup["seed"], len(self.trials)]).generate_state(1)[0])
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
        finally:
            optuna.logging.set_verbosity(verbosity)
        # The sampler ignores what has failed, and ranks last what was pruned without a value. So it learns to avoid
        # the settings that fail, and is not misled by the untuned config, which has no parameters.
        states = {"running": TrialState.RUNNING, "finished": TrialState.COMPLETE}
        for trial in self.trials:
            state = states.get(trial.state, TrialState.PRUNED) if trial.number else TrialState.FAIL
            state = TrialState.PRUNED if trial.number and trial.excess else state
            distributions = {k: optuna.distributions.json_to_distribution(v) for k, v in trial.distributions.items()}
            frozen = optuna.trial.create_trial(
                state=state,
                value=trial.mean_return if state == TrialState.COMPLETE else None,
                params=trial.params,
                distributions=distributions,
                intermediate_values={}
                if trial.state == "failed" or trial.excess
                else dict(enumerate(trial.curve, start=1)),
            )
            study.add_trial(frozen)
        return study

    def suggest(self, space: SearchSpace, hints: dict[str, Any]) -> tuple[Trial, Any]:
        """The next trial, which is not yet in the study, and what ``space`` returned for it, given these hints."""
        from optuna.distributions import distribution_to_json

        def ask(params: dict[str, Any]) -> tuple["optuna.Trial", Any]:
            study = self.to_optuna()
            study.enqueue_trial(params, {"reward_scale": self.reward_scale, **hints})
            with blame_setting("the search space", ValueError, TypeError):
                return (asked := study.ask()), space(asked)

        asked, settings = ask({})
        if asked.params and all(name.startswith(PREFIX) for name in asked.params):
            tried = [dict.fromkeys(asked.params, 0) | trial.params for trial in self.trials or [Trial(0)]]
            if len(self.trials) <= _LOCAL_TRIALS or asked.params in tried:
                asked, settings = ask(self._neighbour(asked.distributions, tried))
        distributions = {name: distribution_to_json(one) for name, one in asked.distributions.items()}
        return Trial(len(self.trials), asked.params, distributions), settings

    def _neighbour(self, ranges: dict[str, Any], tried: list[dict[str, int]]) -> dict[str, int]:
        """The best trial's parameters, a few of them moved by a step; or further, if all those have been tried."""
        rng = np.random.default_rng([self.setup["seed"], len(self.trials)])
        best = params = tried[next((trial.number for trial in self.ranking()), 0)]
        for attempt in range(100):
            params = {name: (best if attempt < 20 else params)[name] for name in ranges}
            for name in rng.permutation(list(ranges))[:_CHANGED_KEYS].tolist():
                steps = [params[name] - 1, params[name] + 1]
                params[name] = int(rng.choice([one for one in steps if ranges[name].low <= one <= ranges[name].high]))
            if params not in tried:
                break
        return params
