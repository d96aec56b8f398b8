"""Calling the scores, which may fail."""

import asyncio
import copy
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.common.rules import FINITE

Score = Callable[..., Any]
Scores = Score | Mapping[str, Score] | Sequence[Score]
_OF_TRL = frozenset(["completions", "completion_ids"])


class ScoreError(RuntimeError):
    """A score raised an exception, or did not give a finite number or None for each output. No weight has changed."""

    inputs: Any
    """The batch of inputs that the score was given."""
    outputs: Any
    """Their outputs."""


def brief(value: Any) -> str:
    return textwrap.fill(repr(value), width=200, max_lines=1, placeholder=" …")


def named_scores(score: Any, weights: Any) -> dict[str, tuple[Score, float]]:
    """Each function and its weight. A single function has the name ""."""
    functions = dict(score) if isinstance(score, Mapping) else {"": score}
    if isinstance(score, list | tuple):
        functions = {getattr(getattr(one, "func", one), "__name__", type(one).__name__): one for one in score}
        if len(functions) < len(score):
            raise ValueError("Two of the scores have the same name. Pass them as a dict, from names to functions.")
    if not functions or not all(map(callable, functions.values())):
        raise TypeError(f"score must be a function of (inputs, outputs), or a dict or list of them, got {brief(score)}")
    if isinstance(weights, list | tuple) and len(weights) == len(functions):
        weights = dict(zip(functions, weights, strict=True))
    if weights is not None and not (isinstance(weights, Mapping) and set(weights) <= set(functions)):
        raise ValueError(
            f"score_weights must be a list of {len(functions)} or a dict with keys among the scores' names "
            f"{[name for name in functions if name]}, got {brief(weights)}"
        )
    return {name: (one, FINITE("score_weights", (weights or {}).get(name, 1))) for name, one in functions.items()}


def evened(scores: np.ndarray, group_size: int) -> np.ndarray:
    """An output that was not judged gets the mean of its group's others, and so neither gains nor loses.

    :param scores: (n, scores), with NaN for ``None``.
    """
    groups = np.ma.masked_invalid(scores.reshape(-1, group_size, scores.shape[1]))
    return np.where(groups.mask, groups.mean(axis=1, keepdims=True).filled(0), groups.data).reshape(scores.shape)


def _call(score: Score, inputs: Any, outputs: Any, step: int, total: int) -> Any:
    """By position, unless its parameters show that it was written for TRL."""
    try:
        parameters = inspect.signature(score).parameters
    except ValueError:  # It is built in.
        return score(inputs, outputs)
    names, takes_any = list(parameters), any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    required = [name for name, one in parameters.items() if one.default is one.empty]
    plain = not takes_any and len(required) <= 2 and _OF_TRL.isdisjoint(names[:1])
    if plain or (_OF_TRL.isdisjoint(names) and len(names) > 1):
        return score(inputs, outputs)
    keywords = _keywords_for_trl(inputs, outputs, step, total)
    return score(**{name: value for name, value in keywords.items() if takes_any or name in names})


def _keywords_for_trl(inputs: Any, outputs: Any, step: int, total: int) -> dict[str, Any]:
    rows = [one if isinstance(one, Mapping) else {"prompt": one} for one in inputs]
    columns = {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
    prompts = columns.pop("prompt", rows)
    return columns | {
        "prompts": prompts,
        "completions": [
            [{"role": "assistant", "content": output}] if isinstance(prompt, list) else output
            for prompt, output in zip(prompts, outputs, strict=True)
        ],
        "completion_ids": [list(getattr(output, "tokens", ())) for output in outputs],
        "trainer_state": SimpleNamespace(global_step=step, max_steps=total),
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def call_score(name: str, score: Score, inputs: Any, outputs: Any, step: int, total: int) -> np.ndarray:
    """One float64 for each output, (n,), which is NaN where the score gave ``None``."""

    def failure(problem: str, row: int | None = None) -> ScoreError:
        if row is None:
            names = list(dict.fromkeys(map(brief, inputs)))
            where = f"the batch with the inputs {', '.join(names[:8])}{', …' if names[8:] else ''}"
        else:
            where = f"the output {brief(outputs[row])} of the input {brief(inputs[row])}"
        error = ScoreError(f"The score {f'{name!r} ' if name else ''}{problem} for {where}")
        error.inputs, error.outputs = inputs, outputs
        return error

    # What the score changes in place must not reach `log_prob`. The elements of a list of inputs stay the user's own.
    own = {id(one): one for one in inputs} if isinstance(inputs, list) else {}
    copies = copy.deepcopy((inputs, outputs), own)
    try:
        values = _call(score, *copies, step, total)
        if inspect.iscoroutine(values):
            with ThreadPoolExecutor(1) as thread:  # A notebook's own thread already runs a loop.
                values = thread.submit(asyncio.run, values).result()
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
        if value is None:
            continue
        try:
            scores[row] = float(None if isinstance(value, str) else value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise failure(f"must be a number, but is {brief(value)}", row) from None
        if not np.isfinite(scores[row]):
            raise failure(f"must be finite, but is {scores[row]}", row)
    return scores
