"""Whether a run has learned: its return beside that of random actions, and whether it was still rising."""

from pathlib import Path

import numpy as np
from scipy import stats

from sb3_softrl.experiments.runs.folder import Run
from sb3_softrl.experiments.runs.logs import read_curves, read_episodes
from sb3_softrl.experiments.runs.trust import resume_command

#: The logger's key for the mean return of random actions.
RANDOM = "eval/random_reward"
# The last two stretches of this share of the steps are compared. A rise counts from this share of the whole gain on.
_STRETCH, _LEAST_RISE, _FEWEST_EPISODES = 0.15, 0.03, 3
# A rise of this share is no plateau, even if noise could explain it.
_LARGE_RISE = 0.2


def format_return(value: float) -> str:
    """With two decimals, or more where the env's units are small."""
    return f"{value:.3g}" if 0 < abs(value) < 0.1 else f"{value:.2f}"


def is_rising(folder: Path) -> bool | None:
    """Whether the last training episodes earned clearly more than those before. ``None`` if they are too few."""
    steps, returns = read_episodes(folder)
    ages = (steps.max(initial=1) - steps) / steps.max(initial=1) // _STRETCH
    last, before = returns[ages == 0], returns[ages == 1]
    if min(len(last), len(before)) < _FEWEST_EPISODES:
        return None
    # The first episodes may be so bad that any later gain would look small beside their distance.
    rise, gain = last.mean() - before.mean(), last.mean() - np.median(returns[ages >= ages.max() - 1])
    noise = np.hypot(stats.sem(last), stats.sem(before))
    if rise > max(2 * noise, _LEAST_RISE * min(abs(gain), abs(last.mean()))):
        return True
    return None if rise > _LARGE_RISE * max(abs(gain), abs(last.mean())) else False


def trend(rising: bool | None) -> str:
    words = {True: "was still rising", False: "was no longer rising", None: "has too few episodes to show a trend"}
    return f"The training return {words[rising]}."


def verdict(run: Run) -> str:
    """For the end of ``softrl train``. It is empty for a run that has played no episode."""
    curves = read_curves(run.path)

    def latest(names: dict[str, str]) -> list[str]:
        return [f"{format_return(curves[key][1][-1])} {name}" for key, name in names.items() if key in curves]

    names = {"rollout/ep_rew_mean": "in training", "eval/mean_reward": "in the last evaluation", RANDOM: "at random"}
    scores = latest(names)
    lines = [f"Mean return: {', '.join(scores)}."] if scores else []
    for key, limit in (run.config.get("limits") or {}).items():
        names = {f"cost/{key}": "in training", f"eval/{key}_sum": "in the last evaluation"}
        costs = latest(names | {f"eval/random_{key}": "at random"})
        lines.append(f"Mean {key!r}: {', '.join(costs)}; limit {limit:g}.")
    if "rollout/ep_rew_mean" in curves:
        lines.append(trend(rising := is_rising(run.path)))
        if rising is not False:
            lines.append(f"To train it longer: {resume_command(run)} -n {run.config['n_timesteps']}")
    return "\n".join(lines)
