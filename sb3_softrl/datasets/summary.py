"""What printing a dataset shows."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_softrl.datasets.members import choices_of, codes_of

_MOST_LISTED = 12


def summarize(data: Any) -> str:
    lengths, ended = data.episode_lengths, int(data.terminated.sum())
    lines = {
        "episodes": f"{_spread(lengths)} steps; {ended:,} terminated, {len(lengths) - ended:,} cut off",
        **({} if data.times is None or lengths.max() == 1 else {"time": _gaps(data)}),
        "observations": _space(data.observation_space),
        **{f"  {name}": text for name, text in _features(data)},
        "actions": _space(data.action_space),
        **{f"  {name} ": text for name, text in _actions(data)},
        "rewards": "none" if data.rewards is None else _spread(data.rewards),
        **({} if data.rewards is None else {"returns": _spread(data.returns())}),
        "probabilities": "none" if data.probabilities is None else _spread(data.probabilities),
        "masks": "none" if data.masks is None else f"{data.masks.mean():.0%} of the choices are allowed",
    }
    width = max(map(len, lines))
    return "\n".join([repr(data), *(f"  {name:<{width}}  {text}" for name, text in lines.items())])


def _space(space: spaces.Space) -> str:
    return f"Box of shape {space.shape}" if isinstance(space, spaces.Box) else str(space)


def shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _spread(values: np.ndarray) -> str:
    low, high = values.min(), values.max()
    mean = values.mean(dtype=np.float64)
    return f"always {shown(low)}" if low == high else f"{shown(low)} to {shown(high)}, mean {shown(mean)}"


def _gaps(data: Any) -> str:
    rows = np.delete(np.arange(len(data)), np.cumsum(data.episode_lengths) - 1)
    gaps = data.times[rows + 1] - data.times[rows]
    usual, start = np.sort(gaps)[(len(gaps) - 1) // 2], data.times[rows[gaps.argmax()]]
    when = np.datetime_as_string(start, "auto") if start.dtype.kind == "M" else f"{start:.15g}"
    return f"the usual gap is {_gap(usual)}; the largest is {_gap(gaps.max())}, after {when}"


def _gap(gap: Any) -> str:
    if gap.dtype.kind != "m":
        return shown(gap)
    return str(timedelta(seconds=gap / np.timedelta64(1, "s"))).removesuffix(", 0:00:00")


def _listing(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED:,} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def _features(data: Any) -> Iterator[tuple[str, str]]:
    at = 0
    for name in data.columns.get("observation", ()):
        labels = data.labels.get(name)
        flat = data.observations.reshape(len(data), -1)
        yield repr(name)[1:-1], _spread(flat[:, at]) if labels is None else _listing([repr(label) for label in labels])
        at += len(labels) if labels and isinstance(data.observation_space, spaces.Box) else 1


def _actions(data: Any) -> Iterator[tuple[str, str]]:
    space, flat = data.action_space, data.actions.reshape(len(data), -1)
    names = data.columns.get("action") or [f"[{index}]" if space.shape else "shares" for index in range(flat.shape[1])]
    for index, name in enumerate(names[:_MOST_LISTED]):
        if isinstance(space, spaces.Box):
            yield repr(name)[1:-1], _spread(flat[:, index])
            continue
        codes = codes_of(space, data.actions)[:, index]
        counts, start = np.bincount(codes, minlength=choices_of(space)[index]), int(flat[0, index] - codes[0])
        labels = data.labels.get(name) or range(start, start + len(counts))
        shares = _listing([f"{labels[code]!r} {counts[code] / len(data):.1%}" for code in np.flatnonzero(counts)])
        missing = _listing([repr(labels[code]) for code in np.flatnonzero(counts == 0)])
        yield repr(name)[1:-1], shares + (f"; never logged: {missing}" if missing else "")
