"""Calling a score, which may fail."""

import copy
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th

Score = Callable[[Any, Any], Any]


class ScoreError(RuntimeError):
    """The score raised an exception, or did not give one finite number for each output. No weight has changed."""

    inputs: Any
    """The batch of inputs that the score was given."""
    outputs: Any
    """Their outputs."""


def brief(value: Any) -> str:
    return textwrap.fill(repr(value), width=200, max_lines=1, placeholder=" …")


def call_score(score: Score, inputs: Any, outputs: Any) -> np.ndarray:
    """One finite float64 for each output, (n,)."""

    def failure(problem: str, row: int | None = None) -> ScoreError:
        if row is None:
            names = list(dict.fromkeys(map(brief, inputs)))
            where = f"the batch with the inputs {', '.join(names[:8])}{', …' if names[8:] else ''}"
        else:
            where = f"the output {brief(outputs[row])} of the input {brief(inputs[row])}"
        error = ScoreError(f"The score {problem} for {where}")
        error.inputs, error.outputs = inputs, outputs
        return error

    # What the score changes in place must not reach `log_prob`. The elements of a list of inputs stay the user's own.
    own = {id(one): one for one in inputs} if isinstance(inputs, list) else {}
    copies = copy.deepcopy((inputs, outputs), own)
    try:
        values = score(*copies)
    except Exception as error:
        raise failure(f"raised {brief(error)}") from error
    try:
        values = values.tolist() if isinstance(values, th.Tensor) else list(values)
        count = len(values)
    except TypeError:
        raise failure(f"must return {len(outputs)} numbers, one per output, but returned {brief(values)}") from None
    if count != len(outputs):
        raise failure(f"must return {len(outputs)} numbers, one per output, but returned {count}")

    scores = np.full(count, np.nan)
    for row, value in enumerate(values):
        try:
            scores[row] = float(None if isinstance(value, str) else value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise failure(f"must be a number, but is {brief(value)}", row) from None
        if not np.isfinite(scores[row]):
            raise failure(f"must be finite, but is {scores[row]}", row)
    return scores
