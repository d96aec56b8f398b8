"""Draw learning curves."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.errors import ExperimentError, printable, require
from sb3_softrl.experiments.runs.folder import Run, make_folder
from sb3_softrl.experiments.runs.logs import Curve, read_curves
from sb3_softrl.experiments.runs.verdict import RANDOM, format_return, is_rising

_RETURN = "Return (line: training, dots: evaluation)"
_BETA, _TAU = "KL coefficient β", "Temperature τ"
# For each panel, the logger keys that may feed it, each with its sign. The later ones are SB3's.
_PANELS = {
    _RETURN: {"rollout/ep_rew_mean": 1},
    "Entropy (nats)": {"train/entropy": 1, "train/entropy_loss": -1},
    "KL per update (nats)": {"train/kl": 1, "train/approx_kl": 1, "train/kl_divergence_loss": 1},
    _BETA: {"train/kl_coef": 1},
    _TAU: {"train/temperature": 1, "train/ent_coef": 1},
}
_MAX_POINTS = 400
# The share of a run's steps whose returns may be left below the axis.
_START = 0.2


def new_figure(panels: int, columns: int) -> tuple[Any, list[Any]]:
    """Make a figure without pyplot, which would pick a window system and keep the figure alive."""
    require("matplotlib", "plot")
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(max(4.6 * columns, 6.4), 3.2 * rows + 0.6), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for panel in axes:
        panel.set_xlabel("environment steps")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ["-", "--", ":", "-."][index // 10 % 4]}


def save_figure(figure: Any, labels: list[str], path: Path) -> None:
    """Add a legend for the line styles, and write a PNG."""
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], **line_style(index)) for index in range(len(labels))]
    columns = max(1, int(figure.get_figwidth() * 11 // (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) // columns))
    legend = figure.legend(handles, ["run"] * len(labels), loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=printable(label), parse_math=False)  # set afterwards, since legend() reads "$" and a leading "_"
    make_folder(path.parent)
    with atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=120)


def leave_out_bad_start(panel: Any, floor: float = math.inf) -> None:
    """Cut the axis if the first returns, or ``floor``, lie so far below the rest that they would flatten it."""
    if not (lines := [line.get_xydata() for line in panel.get_lines()]):
        return
    late = np.concatenate([line[line[:, 0] >= _START * line[-1, 0], 1] for line in lines])
    lowest, top = min(floor, *(line[:, 1].min() for line in lines)), max(line[:, 1].max() for line in lines)
    span = max(top - late.min(), abs(top))
    if span and lowest < late.min() - 2 * span:
        panel.set_ylim(late.min() - 0.3 * span, top + 0.05 * span)


def _thinned(curve: Curve) -> Curve:
    """Average neighbouring points of a long curve."""
    steps, values = (np.array_split(column, min(len(column), _MAX_POINTS)) for column in curve)
    return np.array([part.mean() for part in steps]), np.array([part.mean() for part in values])


def _curve_for(title: str, curves: dict[str, Curve]) -> Curve | None:
    for key, sign in _PANELS[title].items():
        if key in curves and (title not in (_BETA, _TAU) or curves[key][1].any()):  # always 0 means switched off
            return _thinned((curves[key][0], sign * curves[key][1]))
    return None


def _labels(runs: list[Run]) -> list[str]:
    short = ["/".join(run.path.resolve().parts[-2:]) for run in runs]
    return short if len(set(short)) == len(short) else [str(run.path) for run in runs]


def plot(
    runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None
) -> Path:
    """
    Draw the return, and the entropy, KL, β, τ and costs where they were logged. A run need not be finished.

    :param runs: One run folder or several.
    :param output: The PNG file. By default ``curves.png``, in the folder of a single run or else in the current one.
    :return: The file that was written.
    """
    opened = [Run.open(path) for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise ExperimentError("there is no run to plot")
    path = Path(output).expanduser() if output else (opened[0].path if len(opened) == 1 else Path()) / "curves.png"
    if path.suffix.lower() != ".png":
        raise ExperimentError(f"the picture's name must end in .png, got {path.name!r}")
    logged = [read_curves(run.path) for run in opened]
    for run, curves in zip(opened, logged, strict=True):
        if not curves:
            raise ExperimentError(f"{run.path} has logged nothing yet")

    panels = {title: [_curve_for(title, curves) for curves in logged] for title in _PANELS}
    panels = {title: lines for title, lines in panels.items() if title == _RETURN or any(lines)}
    for key in dict.fromkeys(key for curves in logged for key in curves if key.startswith(("cost/", "multiplier/"))):
        panels[key] = [_thinned(curves[key]) if key in curves else None for curves in logged]
    figure, axes = new_figure(len(panels), columns=2 if len(panels) == 4 else 3)
    for panel, (title, lines) in zip(axes, panels.items(), strict=True):
        panel.set_title(title, loc="left", fontsize="medium")
        for index, line in enumerate(lines):
            if line:
                panel.plot(*line, marker="." if len(line[0]) == 1 else None, linewidth=1.3, **line_style(index))
        values = np.concatenate([[], *(line[1] for line in lines if line)])
        if title not in (_RETURN, "Entropy (nats)") and 0 < 30 * values.min() < values.max():
            panel.set_yscale("log")
        if panel is not axes[0]:
            panel.sharex(axes[0])
    for index, curves in enumerate(logged):
        if "eval/mean_reward" in curves:
            axes[0].plot(*curves["eval/mean_reward"], "o", markersize=3.5, color=line_style(index)["color"], zorder=3)
    at_random = [curves[RANDOM][1][-1] for curves in logged if RANDOM in curves]
    leave_out_bad_start(axes[0], min(at_random, default=math.inf))
    labels = _labels(opened)
    for index, (run, curves) in enumerate(zip(opened, logged, strict=True)):
        notes = {True: ["still rising"], False: ["no longer rising"], None: []}[is_rising(run.path)]
        if RANDOM in curves:
            axes[0].axhline(
                level := curves[RANDOM][1][-1], color=line_style(index)["color"], linewidth=0.8, dashes=(1, 3)
            )
            notes.append(f"dotted: random actions, {format_return(level)}")
        labels[index] += f" ({'; '.join(notes)})" if notes else ""
    save_figure(figure, labels, path)
    return path
