"""The README's picture: python -m benchmarks.curves, after an idle machine has run

python -m benchmarks.defaults --env LunarLander-v3 --jobs 1
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.defaults import KEPT

ENV, WINDOW = "LunarLander-v3", 20
LINES = {"SoftDQN": ("C0", "-"), "DQN": ("C0", ":"), "KLPPO": ("C1", "-"), "PPO": ("C1", ":")}

if __name__ == "__main__":
    runs = [json.loads(line) for line in KEPT.read_text().splitlines()]
    figure, ax = plt.subplots(figsize=(7, 3), layout="constrained")
    for name, (color, style) in LINES.items():
        curves = [curve for job, (_, _, curve) in runs if job[:2] == [name, ENV]]
        for index, (ends, returns) in enumerate(curves):
            means = np.convolve(returns, np.full(WINDOW, 1 / WINDOW), "valid")
            label = None if index else name if style == "-" else f"SB3's {name}"
            ax.plot(ends[WINDOW - 1 :], means, color=color, linestyle=style, linewidth=1.2, label=label)
    ax.set(xlabel="seconds of training on one core", ylabel=f"mean return of {WINDOW} episodes")
    ax.set_title(f"{ENV}: default arguments, 100,000 steps, a line for each seed", fontsize=10)
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs/images/curves.png", dpi=110)
