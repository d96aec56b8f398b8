"""The ``softrl`` command. Nothing here imports torch until a command needs it."""

import argparse
import json
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any

from sb3_softrl import __version__, experiments
from sb3_softrl.common.errors import LearningWarning, NonFiniteError
from sb3_softrl.experiments.config.expressions import parse_option, parse_options
from sb3_softrl.experiments.errors import ExperimentError, is_from_users_code, one_line, printable
from sb3_softrl.plugins import PluginError, get_algorithm, list_algorithms

__all__ = ["main"]

_logger = logging.getLogger("sb3_softrl")


class _KeyValues(argparse.Action):
    """Collect ``key:value`` words into a dict."""

    parse: Callable[[str], Any] = staticmethod(parse_option)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        pairs = getattr(namespace, self.dest, {})
        for word in values:
            key, colon, text = word.partition(":")
            if not (colon and text and key.isidentifier()):
                raise argparse.ArgumentError(self, f"expected key:value with no space between, got {word!r}")
            if key in pairs:
                raise argparse.ArgumentError(self, f"duplicate key {key!r}")
            try:
                pairs[key] = self.parse(text)
            except ExperimentError as error:
                raise argparse.ArgumentError(self, f"{key}: {error}") from error
        setattr(namespace, self.dest, pairs)


class _KeyLists(_KeyValues):
    """Collect ``key:a,b,c`` words into a dict of lists."""

    parse = staticmethod(parse_options)


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(record.message)


def _print_path(path: object) -> None:
    """A script that reads the path needs it as it is."""
    print(printable(path) if sys.stdout.isatty() else path)


def _whole_number(text: str) -> int:
    """Read ``100000``, ``100_000`` or ``1e5``."""
    try:
        if (value := float(text)).is_integer():
            return int(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")


@contextmanager
def _repeating_learning_warnings() -> Iterator[None]:
    """They come in the middle of a run, and have scrolled away by its end."""
    given, show = [], warnings.showwarning

    def note(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, LearningWarning):
            given.append(one_line(message))
        show(message, category, *where, **more)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = note
            yield
    finally:
        for message in dict.fromkeys(given):
            _logger.warning("warning during this run: %s", message)


@_repeating_learning_warnings()
def _train(**options: Any) -> int:
    options.setdefault("progress", True)
    try:
        if "resume" in options:
            if fixed := sorted(
                set(options) - {"resume", "n_timesteps", "device", "num_threads", "progress", "gym_packages", "safe"}
            ):
                flag = "--" + fixed[0].replace("_", "-")
                raise ExperimentError(f"--resume keeps the run's settings, so it takes no {flag}; -i starts a new run")
            run = experiments.resume(options.pop("resume"), **options)
        elif "algo" in options and options.keys() & {"env", "data"}:
            run = experiments.train(**options)
        else:
            raise ExperimentError("train needs --algo and --env or --data, or else --resume")
    except KeyboardInterrupt as stop:
        if not isinstance(stop, experiments.TrainingInterrupted):
            raise
        from sb3_softrl.experiments.runs.trust import resume_command

        _logger.info("Training %s. To go on: %s", stop, resume_command(stop.run))
        return 128 + stop.signal_number
    from sb3_softrl.experiments.runs.verdict import verdict

    for line in verdict(run).splitlines():
        _logger.info("%s", line)
    _print_path(run.path)
    return 0


def _evaluate(as_json: bool = False, **options: Any) -> int:
    if "data" in options:
        return _estimate(as_json, **options)
    if stray := sorted(options.keys() & {"columns", "gamma", "method"}):
        raise ExperimentError(f"--{stray[0]} is for an estimate from --data")
    with redirect_stdout(sys.stderr):  # what an env prints must not end up in the JSON
        result = experiments.evaluate(**options)
    print(json.dumps(result.to_dict()) if as_json else result)
    return 0


def _estimate(as_json: bool, **options: Any) -> int:
    if stray := sorted(options.keys() & {"env", "env_kwargs", "episodes", "gym_packages", "video"}):
        raise ExperimentError(f"--data plays no episodes, so it takes no --{stray[0].replace('_', '-')}")
    result = experiments.estimate(**options)
    actions = "deterministic" if options.get("deterministic") else "sampled"
    fields = json.loads(json.dumps(asdict(result)), parse_constant=lambda name: None)  # JSON has no infinity.
    print(json.dumps(fields) if as_json else f"With {actions} actions, the {result}")
    return 0


def _collect(**options: Any) -> int:
    with redirect_stdout(sys.stderr):
        path = experiments.collect(progress=sys.stderr.isatty(), **options)
    _print_path(path)
    return 0


def _export(**options: Any) -> int:
    _print_path(experiments.export(**options))
    return 0


def _plot(**options: Any) -> int:
    _print_path(experiments.plot(**options))
    return 0


def _sweep(**options: Any) -> int:
    outcomes = experiments.sweep(**options)
    failures = sum(outcome.error is not None for outcome in outcomes)
    print(*outcomes, f"{len(outcomes) - failures} of {len(outcomes)} runs finished, {failures} failed", sep="\n")
    return 1 if failures else 0


def _tune(**options: Any) -> int:
    with redirect_stdout(sys.stderr):
        result = experiments.tune(**options)
    print(result)
    _print_path(result.conf_file)
    return 0


def _report(**options: Any) -> int:
    with redirect_stdout(sys.stderr):
        path = experiments.report(**options)
    print(path.read_text(encoding="utf-8"), end="")
    return 0


def _list(algos: Sequence[str] = ()) -> int:
    from sb3_softrl.experiments.listing import algorithm_table

    print(algorithm_table([get_algorithm(name) for name in algos] or list_algorithms(), every_env=bool(algos)))
    return 0


def _zoo(command: str, arguments: list[str]) -> int:
    from sb3_softrl.experiments.zoo import run_zoo

    run_zoo(command, arguments)
    return 0


def _add_env_options(add: Callable[..., Any], device: str = "auto") -> None:
    add("--env-kwargs", nargs="+", action=_KeyValues, metavar="KEY:VALUE", help="arguments for the env")
    add("--gym-packages", nargs="+", action="extend", metavar="MODULE", help="import these first, and trust them")
    add("--device", help=f"the PyTorch device (default: {device})")


def _add_config_options(add: Callable[..., Any], folder: str, device: str) -> None:
    add("-f", "--log-folder", metavar="DIR", help=f"the root of the run folders (default: {folder})")
    add("-n", "--n-timesteps", type=_whole_number, metavar="N", help="a run's budget (default: the config's)")
    add("-conf", "--conf-file", metavar="PATH", help="a YAML file in the zoo's format, or a folder of <algo>.yml")
    add("-params", "--hyperparams", nargs="+", action=_KeyValues, metavar="KEY:VALUE", help="override the config")
    _add_env_options(add, device)


def _add_run_options(add: Callable[..., Any], device: str, eval_freq: int) -> None:
    """What ``train`` and ``sweep`` share, with the defaults in which they differ."""
    _add_config_options(add, "logs", device)
    add("--eval-freq", type=_whole_number, metavar="N", help=f"steps between evaluations, or -1 (default: {eval_freq})")
    add("--eval-episodes", type=int, metavar="N", help="episodes per evaluation in training (default: 5)")
    add("--save-freq", type=_whole_number, metavar="N", help="steps between checkpoints (default: every 10 minutes)")


def _add_pool_options(add: Callable[..., Any]) -> None:
    add("--episodes", type=int, metavar="N", help="episodes that score each final model (default: 100)")
    add("--stochastic", dest="deterministic", action="store_false", help="sample the actions in those episodes")
    add("-j", "--jobs", type=int, metavar="N", help="runs at a time on this machine (default: one per core)")
    add("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask scheduler")


def _add_data_options(add: Callable[..., Any], purpose: str) -> None:
    add("--data", metavar="FILE", help=f"{purpose} a CSV, Parquet or .npz file")
    add("--columns", nargs="+", action=_KeyValues, metavar="KEY:VALUE", help="a table's columns, as in action:order")


def _add_collect_options(add: Callable[..., Any]) -> None:
    add("path", metavar="RUN_OR_ZIP", help="a run folder, ours or rl_zoo3's, or a model file")
    add("-o", "--output", required=True, metavar="FILE", help="a .npz file")
    add("--episodes", type=_whole_number, metavar="N", help="default: 100")
    add("--best", action="store_true", help="take the run's best model, not its final one")
    add("--deterministic", action="store_true", help="take the most likely action (default: sample)")
    add("--seed", type=int, help="default: 0")
    add("--algo", help="a name from `softrl list`; needed for a model that SB3's own save() wrote")
    add("--env", help="an env id; needed for a model that no run saved")
    _add_env_options(add)


def _add_train_options(add: Callable[..., Any]) -> None:
    add("--algo", help="a name from `softrl list`")
    add("--env", help="a Gymnasium id")
    _add_data_options(add, "imitate, or learn offline from,")
    add("--resume", metavar="RUN", help="train an unfinished run to its budget, or a finished one for -n more steps")
    _add_run_options(add, device="auto", eval_freq=25000)
    add("-i", "--trained-agent", metavar="ZIP", help="start a new run from this model's weights")
    add("-tb", "--tensorboard-log", metavar="DIR", help="also log to TensorBoard")
    add("--seed", type=int, help="default: drawn at random and recorded")
    add("--vec-env", choices=["dummy", "subproc"], help="subproc gives each env a process (default: dummy)")
    add("--num-threads", type=int, metavar="N", help="threads for PyTorch and BLAS (default: their own choice)")
    add("--n-eval-envs", type=int, metavar="N", help="envs that share an evaluation's episodes (default: 1)")
    add("--eval-env-kwargs", nargs="+", action=_KeyValues, metavar="KEY:VALUE", help="their own --env-kwargs")
    add("--log-interval", type=int, metavar="N", help="rollouts (off-policy: episodes) between logs, -2 for none")
    add("-uuid", "--uuid", action="store_true", help="end the folder's name with a UUID")
    add("--save-replay-buffer", action="store_true", help="keep the replay buffer after training")
    add("--verbose", type=int, choices=[0, 1], help="1 prints SB3's tables (default: 0)")
    add("-P", "--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: on)")


def _add_evaluate_options(add: Callable[..., Any]) -> None:
    add("path", metavar="RUN_OR_ZIP", help="a run folder, ours or rl_zoo3's, or a model file")
    add("--best", action="store_true", help="take the run's best model, not its final one")
    add("--episodes", type=int, metavar="N", help="default: 10")
    add("--stochastic", dest="deterministic", action="store_false", help="sample the actions")
    add("--deterministic", action="store_true", help="take the most likely action, also in Atari or under limits")
    add("--seed", type=int, help="default: 0")
    add("--json", dest="as_json", action="store_true", help="print the result as JSON")
    add("--video", metavar="FILE", help="film the episodes into a .mp4, .webm or .gif")
    add("--algo", help="a name from `softrl list`; needed for a model that SB3's own save() wrote")
    add("--env", help="an env id; needed for a model that no run saved")
    _add_env_options(add)
    add("--num-threads", type=int, metavar="N", help="threads for PyTorch and BLAS")
    _add_data_options(add, "play nothing, and estimate the return from")
    add("--method", help="with --data: one of evaluate_offline's (default: doubly_robust)")
    add("--gamma", type=float, help="with --data: the discount (default: the model's)")


def _add_sweep_options(add: Callable[..., Any]) -> None:
    several = {"nargs": "+", "action": "extend", "required": True}
    add("--algo", dest="algos", metavar="ALGO", help="names from `softrl list`", **several)
    add("--env", dest="envs", metavar="ENV", help="Gymnasium ids", **several)
    add("--grid", nargs="+", action=_KeyLists, metavar="KEY:A,B", help="config values to compare, in every combination")
    add("--seeds", type=int, metavar="N", help="how many seeds for each pair (default: 5)")
    add("--first-seed", type=int, metavar="N", help="the seeds count up from this one (default: 0)")
    _add_run_options(add, device="cpu", eval_freq=-1)
    _add_pool_options(add)


def _add_tune_options(add: Callable[..., Any]) -> None:
    add("--algo", required=True, help="a name from `softrl list`")
    add("--env", required=True, help="a Gymnasium id")
    add("--trials", type=int, metavar="N", help="how many configs to try (default: 50)")
    add("--finalists", type=int, metavar="N", help="how many of the best are trained again (default: 3)")
    add("--seeds", type=int, metavar="N", help="fresh seeds for each finalist (default: 5)")
    add("--seed", type=int, help="the seed of the search and of the trials (default: 0)")
    add("--search-space", metavar="MODULE.FUNCTION", help="from an Optuna trial to config keys (default: the algo's)")
    add("--no-prune", dest="prune", action="store_false", help="train every trial to its end")
    _add_config_options(add, "studies", device="cpu")
    add("--eval-episodes", type=int, metavar="N", help="episodes per evaluation that may prune a trial (default: 10)")
    _add_pool_options(add)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="softrl", description="Train and evaluate agents from rl-zoo configs.")
    parser.add_argument("--version", action="version", version=f"sb3_softrl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: Callable[..., int], summary: str) -> Callable[..., Any]:
        # An option that is not given is left out, so the defaults live in the Python functions alone.
        sub = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        sub.set_defaults(handler=handler)
        if name not in ("plot", "list", "zoo"):
            trust = "--no-safe lets the files run code; pass it only for files that you trust (default: --safe)"
            sub.add_argument("--safe", action=argparse.BooleanOptionalAction, help=trust)
        return sub.add_argument

    _add_train_options(command("train", _train, "train an algorithm, or resume a run"))
    _add_evaluate_options(command("evaluate", _evaluate, "measure a model's mean return"))
    _add_collect_options(command("collect", _collect, "write a model's episodes as a dataset"))
    add = command("export", _export, "write a model as a file that runs without this package")
    add("path", metavar="RUN_OR_ZIP", help="a run folder or a model file")
    add("-o", "--output", required=True, metavar="FILE", help="a .onnx or .pt2 file")
    add("--best", action="store_true", help="take the run's best model, not its final one")
    add = command("plot", _plot, "draw learning curves")
    add("runs", nargs="+", metavar="RUN", help="run folders")
    add("-o", "--output", metavar="PNG", help="default: curves.png, in the folder of a single run or else here")
    _add_sweep_options(command("sweep", _sweep, "train and score a grid of algorithms, envs and seeds"))
    _add_tune_options(command("tune", _tune, "search for a better config with Optuna"))
    add = command("report", _report, "summarise the runs in a folder as a table, CSV files and curves")
    add("folder", metavar="DIR", help="a folder with runs in it, at any depth")
    add("-o", "--output", metavar="DIR", help="where to write the files (default: the same folder)")
    add = command("list", _list, "list the algorithms, where each comes from, and its tuned envs")
    add("algos", nargs="*", metavar="ALGO", help="only these, each with all its envs")
    add = command("zoo", _zoo, "run rl_zoo3's train or enjoy with these algorithms added")
    add("command", choices=["train", "enjoy"])
    add("arguments", nargs=argparse.REMAINDER, default=[], help="rl_zoo3's own options; --help lists them")
    return parser


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    _logger.warning("warning: %s", one_line(re.sub(r"\x1b\[[\d;]*m", "", str(message))))  # Gymnasium colours its own


@contextmanager
def _plain_messages() -> Iterator[None]:
    """Print notices and warnings on stderr, without the source lines that Python adds."""
    handler, level = logging.StreamHandler(), _logger.level
    handler.setFormatter(_PrintableFormatter())
    _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(level)


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``softrl`` with ``argv`` and return its exit status."""
    options = vars(_parser().parse_args(argv))
    # As under `python -m`, the user may name a module in the current folder. A run's files alone may not.
    only_opens = options.keys() & {"path", "resume", "folder", "runs"} and not options.keys() & {"gym_packages", "env"}
    if not (only_opens and options.get("safe", True)) and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with _plain_messages():
        try:
            return options.pop("handler")(**options)
        except (ExperimentError, PluginError, OSError, FloatingPointError) as error:
            if not isinstance(error, ExperimentError | PluginError | NonFiniteError) and is_from_users_code(error):
                raise
            print(f"softrl: error: {printable(error)}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("softrl: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT
