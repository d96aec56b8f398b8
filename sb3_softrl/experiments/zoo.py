"""
Run rl_zoo3's own commands with the registered algorithms added.

Importing rl_zoo3 replaces gymnasium's ``TimeLimit`` for the whole process, so only :func:`run_zoo` imports it.
"""

import argparse
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from sb3_softrl.experiments.errors import require
from sb3_softrl.plugins import AlgorithmSpec, PluginError, get_algorithm, list_algorithms

logger = logging.getLogger(__name__)


def _register(wanted: str | None) -> dict[str, AlgorithmSpec]:
    """Add each algorithm whose name the zoo does not have, and return those."""
    from optuna.trial import FixedTrial
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
    from rl_zoo3.utils import ALGOS

    def add_search_space(name: str, space: Callable[[Any], dict[str, Any]]) -> None:
        HYPERPARAMS_SAMPLER.setdefault(name, lambda trial, *_: space(trial))
        HYPERPARAMS_CONVERTER.setdefault(name, lambda sampled_params: space(FixedTrial(sampled_params)))

    added = {}
    for name in sorted({spec.name for spec in list_algorithms()} - set(ALGOS)):
        try:
            spec = get_algorithm(name)
            ALGOS[name] = spec.cls
        except PluginError as error:
            if name == wanted:
                raise
            logger.warning("%s is left out: %s", name, error)
            continue
        if spec.search_space:
            add_search_space(name, spec.search_space)
        added[name] = spec
    return added


def run_zoo(command: str, arguments: Sequence[str]) -> None:
    """Run the zoo's ``train`` or ``enjoy`` with its own command-line ``arguments``."""
    for module in ("rl_zoo3", "requests", "pandas"):
        require(module, "zoo")
    import_module("sb3_softrl.envs")
    peek = argparse.ArgumentParser(prog=f"softrl zoo {command}", add_help=False)
    peek.add_argument("--algo")
    peek.add_argument("-optimize", "--optimize-hyperparameters", action="store_true")
    known, _ = peek.parse_known_args(arguments)
    spec = _register(known.algo).get(known.algo)

    # These go first, so that the user's own -f or -conf wins.
    defaults = []
    if command == "enjoy":
        defaults = ["-f", "logs"]  # with its own default, enjoy downloads any model that is missing
    elif spec:
        if known.optimize_hyperparameters and spec.search_space is None:
            raise PluginError(f"{spec.name} has no search_space in its AlgorithmSpec, so -optimize can't tune it")
        defaults = ["-conf", str(spec.config)] if spec.config else []
    previous, sys.argv = sys.argv, [f"softrl zoo {command}", *defaults, *arguments]
    try:
        with warnings.catch_warnings():
            if command == "enjoy":  # it restores the normaliser from its own file, out of the model's sight
                warnings.filterwarnings("ignore", "This model was trained on normalised observations")
            getattr(import_module(f"rl_zoo3.{command}"), command)()
    finally:
        sys.argv = previous
