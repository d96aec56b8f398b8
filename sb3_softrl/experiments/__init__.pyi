"""Train from a config, resume, evaluate, plot, sweep, tune, report and export: the command line as functions."""

from .errors import ExperimentError as ExperimentError
from .reports.plots import plot as plot
from .reports.summary import report as report
from .runs.datasets import collect as collect
from .runs.datasets import estimate as estimate
from .runs.evaluation import Evaluation as Evaluation
from .runs.evaluation import evaluate as evaluate
from .runs.exporting import export as export
from .runs.folder import Run as Run
from .runs.restoring import load_run as load_run
from .runs.supervision import TrainingInterrupted as TrainingInterrupted
from .runs.training import resume as resume
from .runs.training import train as train
from .sweeps.grid import Outcome as Outcome
from .sweeps.grid import sweep as sweep
from .tuning.search import Tuning as Tuning
from .tuning.search import tune as tune
