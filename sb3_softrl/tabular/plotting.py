"""Pictures of grid worlds, whose state is ``row·columns + column``. They need the ``plot`` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from sb3_softrl.common.extras import import_extra
from sb3_softrl.tabular._checks import as_floats
from sb3_softrl.tabular.inference import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

# Left, down, right and up, as (row, column) steps: the order of GridWorld and FrozenLake.
MOVES = ((0, -1), (1, 0), (0, 1), (-1, 0))


def plot_values(
    values: ArrayLike,
    policy: ArrayLike | None,
    shape: tuple[int, int],
    *,
    moves: Sequence[tuple[int, int]] = MOVES,
    walls: ArrayLike | None = None,
    terminal: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Colour each cell by its value, and draw an arrow per action whose length is its probability.

    :param values: One number per state, (S,).
    :param policy: (S, A), or ``None`` for no arrows.
    :param shape: (rows, columns).
    :param moves: The (row, column) step of each action. The default is left, down, right, up.
    :param walls: Booleans, (S,): cells to draw in grey.
    :param terminal: Booleans, (S,): cells to mark with a ring in place of arrows.
    :param ax: Where to draw; by default a new figure.
    """
    plt = import_extra("matplotlib.pyplot", "plot")
    grid = _as_grid("values", values, shape)
    blocked, ended = _as_mask("walls", walls, shape), _as_mask("terminal", terminal, shape)
    if policy is not None:
        policy = as_floats("policy", policy)
        if policy.shape != (grid.size, len(moves)):
            raise ValueError(f"policy must have shape {(grid.size, len(moves))}, a column per move, got {policy.shape}")
    if ax is None:
        ax = plt.subplots(layout="constrained")[1]

    ax.figure.colorbar(_show(ax, grid, blocked), ax=ax, shrink=0.8)
    rows, columns = np.nonzero(ended & ~blocked)
    ax.scatter(columns, rows, s=90, facecolors="none", edgecolors="tab:red", linewidths=2)
    if policy is not None:
        rows, columns = np.nonzero(~ended & ~blocked)
        for (down, right), probabilities in zip(moves, policy[rows * shape[1] + columns].T, strict=True):
            ax.quiver(
                columns,
                rows,
                0.48 * right * probabilities,
                0.48 * down * probabilities,
                angles="xy",
                scale_units="xy",
                scale=1,
                units="xy",
                width=0.05,
                headlength=3,
                headaxislength=3,
                minlength=0,
                color="white",
                edgecolor="black",
                linewidth=0.4,
            )
    return ax


def plot_messages(
    posterior: Posterior, shape: tuple[int, int], *, steps: Sequence[int] | None = None, walls: ArrayLike | None = None
) -> "Figure":
    """Draw forward × backward ∝ marginals, a column per step. Each panel has its own colour scale, from 0.

    :param posterior: The result of `infer`.
    :param shape: (rows, columns).
    :param steps: The steps to show; by default up to five, evenly spaced.
    :param walls: Booleans, (S,): cells to draw in grey.
    """
    plt = import_extra("matplotlib.pyplot", "plot")
    horizon = len(posterior.marginals)
    if steps is None:
        steps = np.unique(np.linspace(0, horizon - 1, 5).round().astype(int)).tolist()
    if not len(steps) or any(t not in range(horizon) for t in steps):
        raise ValueError(f"steps must be integers from 0 to {horizon - 1}, got {steps}")
    _as_grid("the posterior", posterior.marginals[0], shape)
    blocked = _as_mask("walls", walls, shape)

    size = (1.6 * len(steps) + 0.4, 4.8 * min(shape[0] / shape[1], 2) + 0.5)
    figure, axes = plt.subplots(3, len(steps), figsize=size, squeeze=False, layout="constrained")
    for column, t in zip(axes.T, steps, strict=True):
        backward = softmax(np.where(blocked.ravel(), -np.inf, posterior.log_backward_v[t]))
        for ax, message in zip(
            column, (np.exp(posterior.log_forward[t]), backward, posterior.marginals[t]), strict=True
        ):
            _show(ax, message.reshape(shape), blocked).set_clim(0, None)
        column[0].set_title(f"t = {t}")
    for ax, label in zip(axes[:, 0], ("forward α", "× backward β", "∝ marginal"), strict=True):
        ax.set_ylabel(label)
    return figure


def _show(ax: "Axes", grid: np.ndarray, blocked: np.ndarray) -> "AxesImage":
    ax.set(xticks=[], yticks=[], facecolor="0.6")
    return ax.imshow(np.ma.masked_array(grid, blocked), cmap="viridis")


def _as_grid(name: str, values: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    array = as_floats(name, values)
    if array.shape not in (tuple(shape), (shape[0] * shape[1],)):
        raise ValueError(
            f"{name} must have one entry per cell of a {shape[0]}×{shape[1]} grid, got shape {array.shape}"
        )
    return array.reshape(shape)


def _as_mask(name: str, flags: ArrayLike | None, shape: tuple[int, int]) -> np.ndarray:
    return np.zeros(shape, dtype=bool) if flags is None else _as_grid(name, flags, shape) != 0
