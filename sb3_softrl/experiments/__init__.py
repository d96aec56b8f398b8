"""Train from a config, resume, evaluate, plot, sweep, tune, report and export: the command line as functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_softrl.experiments.errors import ExperimentError
    from sb3_softrl.experiments.reports.plots import plot
    from sb3_softrl.experiments.reports.summary import report
    from sb3_softrl.experiments.runs.datasets import collect, estimate
    from sb3_softrl.experiments.runs.evaluation import Evaluation, evaluate
    from sb3_softrl.experiments.runs.exporting import export
    from sb3_softrl.experiments.runs.folder import Run
    from sb3_softrl.experiments.runs.restoring import load_run
    from sb3_softrl.experiments.runs.supervision import TrainingInterrupted
    from sb3_softrl.experiments.runs.training import resume, train
    from sb3_softrl.experiments.sweeps.grid import Outcome, sweep
    from sb3_softrl.experiments.tuning.search import Tuning, tune

__all__ = [
    "Evaluation",
    "ExperimentError",
    "Outcome",
    "Run",
    "TrainingInterrupted",
    "Tuning",
    "collect",
    "estimate",
    "evaluate",
    "export",
    "load_run",
    "plot",
    "report",
    "resume",
    "sweep",
    "train",
    "tune",
]

# As in the top-level package, a name is imported on first use, which keeps `softrl --help` free of torch.
_MODULES = {
    "Evaluation": "runs.evaluation",
    "ExperimentError": "errors",
    "Outcome": "sweeps.grid",
    "Run": "runs.folder",
    "TrainingInterrupted": "runs.supervision",
    "Tuning": "tuning.search",
    "collect": "runs.datasets",
    "estimate": "runs.datasets",
    "evaluate": "runs.evaluation",
    "export": "runs.exporting",
    "load_run": "runs.restoring",
    "plot": "reports.plots",
    "report": "reports.summary",
    "resume": "runs.training",
    "sweep": "sweeps.grid",
    "train": "runs.training",
    "tune": "tuning.search",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
