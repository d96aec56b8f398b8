"""Summarise the runs in a folder over their seeds."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.common.info import means_of
from sb3_softrl.experiments.config.hyperparameters import class_defaults
from sb3_softrl.experiments.errors import ExperimentError, check_count, describe, is_from_users_code, printable, require
from sb3_softrl.experiments.reports.aggregates import bootstrap_interval, interquartile_mean
from sb3_softrl.experiments.reports.plots import leave_out_bad_start, line_style, new_figure, save_figure
from sb3_softrl.experiments.reports.tables import csv_table, markdown_table, markdown_text
from sb3_softrl.experiments.runs.folder import Run, make_folder, run_folders
from sb3_softrl.experiments.runs.logs import Curve, read_curves
from sb3_softrl.experiments.runs.scores import RunScore, measure_score, read_score
from sb3_softrl.plugins import PluginError, get_algorithm

logger = logging.getLogger(__name__)

_CURVE_POINTS = 100
_UNFINISHED = "not finished"
_LEGEND = (
    "Each seed's score is its final model's mean return over {episodes} episodes, with {actions} actions. IQM is the "
    "interquartile mean of those scores, with a 95% bootstrap interval. Time is the median seconds of training."
)

_Scored = tuple[Run, RunScore]


@dataclass(frozen=True)
class _Group:
    """Runs that differ in their seed alone."""

    env: str
    label: str
    runs: list[_Scored]


def report(folder: str | os.PathLike[str], output: str | os.PathLike[str] | None = None, *, safe: bool = True) -> Path:
    """
    Write ``report.md``, ``report.csv``, ``scores.csv`` and ``report.png`` for the runs in ``folder``, at any depth.

    A finished run that no sweep has scored is evaluated first. One that is unfinished, damaged or can't be scored is
    named and left out.

    :param folder: The ``log_folder`` of a sweep, or a folder of several.
    :param output: The folder for the four files; by default ``folder``.
    :param safe: Run no code from the files, and import nothing on their word. ``False`` is for files that you trust.
    :return: The path of ``report.md``.
    """
    require("matplotlib", "plot")
    root = Path(folder).expanduser()
    scored, left_out = _score(run_folders(_walk(root)), safe)
    errors = [reason for _, reason in left_out if reason != _UNFINISHED]
    if not (scored or errors):
        raise ExperimentError(f"{root} holds no finished run" if root.exists() else f"{root} does not exist")
    groups = _group(scored, root, left_out)
    summaries = [_summarise(group) for group in groups]

    target = make_folder(Path(output).expanduser()) if output else root
    text = ""
    if groups:
        text += f"{markdown_table([_readable(row) for row in summaries], text_columns=2)}\n{_legend(groups)}\n\n"
        text += _info_table(groups)
    if _draw(groups, target / "report.png"):
        text += "![Training return: the IQM over seeds and its 95% interval](report.png)\n\n"
    if left_out:
        notes = (markdown_text(f"{path.relative_to(root).as_posix()}: {reason}") for path, reason in left_out)
        text += "Left out:\n\n" + "".join(f"- run {note}\n" for note in notes)
    per_seed = [
        {"env": group.env, "algorithm": group.label, "seed": run.seed, **vars(score), **_numbers([score])}
        for group in groups
        for run, score in group.runs
    ]
    per_seed = [{key: cell for key, cell in row.items() if key != "info"} for row in per_seed]
    files = {"scores.csv": csv_table(per_seed), "report.csv": csv_table(summaries), "report.md": text.rstrip() + "\n"}
    for name, content in files.items():
        with atomic_write(target / name) as file:
            file.write(content.encode(errors="replace"))
    if not scored:  # the files are written all the same: they list the runs, and replace those of an earlier report
        raise ExperimentError(f"no run in {root} could be scored: {errors[0]}")
    logger.info("The report is in %s", target / "report.md")
    return target / "report.md"


def _walk(root: Path) -> Iterator[Path]:
    """Every folder under ``root``, through links too, and each once."""
    seen = set()
    for folder, inside, _ in os.walk(root, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            inside.clear()
            continue
        seen.add(real)
        inside.sort(key=lambda name: (Path(folder, name).is_symlink(), name))  # a folder's own name beats a link's
        yield Path(folder)


def _score(paths: list[Path], safe: bool) -> tuple[list[_Scored], list[tuple[Path, str]]]:
    scored, left_out = [], []
    for path in paths:
        try:
            if not (run := Run.open(path)).finished:
                raise ExperimentError(_UNFINISHED)
            check_count("seed", run.seed, least=-1)
            if (score := read_score(run)) is None:
                logger.info("Evaluating %s, which has no score yet", path)
                score = measure_score(run, safe=safe)
            scored.append((run, score))
        except (Exception, SystemExit) as error:
            if not isinstance(error, ExperimentError) and is_from_users_code(error):
                logger.warning("%s can't be scored", path, exc_info=True)
            left_out.append((path, describe(error)))
    return scored, left_out


def _legend(groups: list[_Group]) -> str:
    scores = [score for group in groups for _, score in group.runs]
    episodes = sorted({score.episodes for score in scores})
    actions = sorted({"the most likely" if score.deterministic else "sampled" for score in scores})
    return _LEGEND.format(episodes=" or ".join(map(str, episodes)), actions=" or ".join(actions))


def _defaults(algo: str) -> dict[str, Any]:
    """A config that was written before an argument existed counts as having its default, as in a sweep."""
    try:
        return class_defaults(get_algorithm(algo).cls)
    except PluginError:  # scored runs can be reported where their plugin is not installed
        return {}


def _settings(run: Run, score: RunScore) -> dict[str, Any]:
    settings = {str(key): value for key, value in run.config.items()}
    settings |= {"deterministic": score.deterministic, "episodes": score.episodes}
    if run.format_version is None and run.args.get("n_timesteps", -1) != -1:  # rl_zoo3 leaves -n out of config.yml
        settings["n_timesteps"] = run.args["n_timesteps"]
    extras = {key: run.args.get(key) for key in ("env_kwargs", "trained_agent")}
    return {**{key: value for key, value in extras.items() if value}, **settings}


def _group(scored: list[_Scored], root: Path, left_out: list[tuple[Path, str]]) -> list[_Group]:
    """Name a group after its folder. Where one folder holds several configs, add the keys in which they differ."""
    folders: dict[tuple[str, str], list[_Scored]] = {}
    for run, score in scored:
        *parents, _ = run.path.relative_to(root).parts or [""]
        name = "/".join(parents if parents[-1:] == [run.algo] else [*parents, run.algo])
        folders.setdefault((run.env_id, name), []).append((run, score))

    groups = []
    for (env, name), members in sorted(folders.items()):
        defaults = _defaults(members[0][0].algo)
        settings = [defaults | _settings(*member) for member in members]
        keys = sorted(
            key for key in set().union(*settings) if any(s.get(key) != settings[0].get(key) for s in settings)
        )
        variants: dict[str, dict[int, _Scored]] = {}
        for (run, score), own in zip(members, settings, strict=True):
            differences = ", ".join(f"{key}={own.get(key)}" for key in keys)
            by_seed = variants.setdefault(f"{name} ({differences})" if keys else name, {})
            if run.seed in by_seed:  # the same run twice would only make the interval too narrow
                left_out.append((by_seed[run.seed][0].path, f"{run.path.name} repeats its seed"))
            by_seed[run.seed] = run, score
        groups += [_Group(env, label, [runs[seed] for seed in sorted(runs)]) for label, runs in variants.items()]
    return groups


def _summarise(group: _Group) -> dict[str, Any]:
    returns = np.array([score.mean_return for _, score in group.runs])
    interval = bootstrap_interval(returns)
    times = [score.wall_time for _, score in group.runs if score.wall_time is not None]
    return {
        "env": group.env,
        "algorithm": group.label,
        "seeds": len(returns),
        "timesteps": int(np.median([score.timesteps for _, score in group.runs])),
        "mean": float(returns.mean()),
        "iqm": float(interquartile_mean(returns)),
        "iqm_low": float(interval[0]) if interval else None,
        "iqm_high": float(interval[1]) if interval else None,
        "wall_time": float(np.median(times)) if times else None,
        **_numbers([score for _, score in group.runs]),
    }


def _numbers(scores: list[RunScore]) -> dict[str, float]:
    """The means of what the env's info held, by their column's name."""
    rows = (
        {f"info/{key}/{kind}": mean for key, own in score.info.items() for kind, mean in own.items()}
        for score in scores
    )
    return means_of([row for row in rows if row])  # A score of an earlier release has no numbers at all.


def _info_table(groups: list[_Group]) -> str:
    rows = []
    for group in groups:
        means = _numbers([score for _, score in group.runs])
        for key in dict.fromkeys(key for _, score in group.runs for key in score.info):
            cells = {
                name: means.get(f"info/{key}/{kind}")
                for name, kind in (("episode's sum", "sum"), ("last step", "last"))
            }
            shown = {name: "n/a" if mean is None else _number(mean) for name, mean in cells.items()}
            rows.append({"env": group.env, "algorithm": group.label, "info": key, **shown})
    return f"{markdown_table(rows, text_columns=3)}\n" if rows else ""


def _number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _readable(row: dict[str, Any]) -> dict[str, str]:
    return {
        "env": row["env"],
        "algorithm": row["algorithm"],
        "seeds": str(row["seeds"]),
        "steps": f"{row['timesteps']:,}",
        "mean": _number(row["mean"]),
        "IQM": _number(row["iqm"]),
        "95% CI": "n/a" if row["iqm_low"] is None else f"{_number(row['iqm_low'])} to {_number(row['iqm_high'])}",
        "time": "n/a" if row["wall_time"] is None else f"{row['wall_time']:,.1f}",
    }


def _training_return(run: Run) -> Curve | None:
    try:
        return read_curves(run.path).get("rollout/ep_rew_mean")
    except (ExperimentError, OSError) as error:
        logger.warning("%s. The run's score counts, but its curve is not drawn", error)
        return None


def _aligned_returns(group: _Group) -> tuple[np.ndarray, np.ndarray] | None:
    """The training returns as (seeds, points), over the steps that all the seeds have logged."""
    curves = [curve for run, _ in group.runs if (curve := _training_return(run))]
    if not curves:
        return None
    first, last = max(steps[0] for steps, _ in curves), min(steps[-1] for steps, _ in curves)
    grid = np.unique(np.linspace(first, max(first, last), _CURVE_POINTS))
    return grid, np.array([np.interp(grid, *curve) for curve in curves])


def _draw(groups: list[_Group], path: Path) -> bool:
    """One panel per env. Return False if no training episode has ended."""
    lines = [(group, aligned) for group in groups if (aligned := _aligned_returns(group))]
    if not lines:
        return False
    envs = list(dict.fromkeys(group.env for group, _ in lines))
    labels = sorted({group.label for group, _ in lines})
    figure, axes = new_figure(len(envs), columns=2 if len(envs) == 4 else 3)
    for panel, env in zip(axes, envs, strict=True):
        panel.set_title(printable(env), loc="left", fontsize="medium", parse_math=False)
        panel.set_ylabel("training return")
    for group, (steps, returns) in lines:
        panel, style = axes[envs.index(group.env)], line_style(labels.index(group.label))
        panel.plot(steps, interquartile_mean(returns), marker="." if len(steps) == 1 else None, linewidth=1.3, **style)
        if interval := bootstrap_interval(returns, resamples=2000):
            panel.fill_between(steps, *interval, color=style["color"], alpha=0.2, linewidth=0)
    for panel in axes:
        leave_out_bad_start(panel)
    save_figure(figure, labels, path)
    return True
