"""From the columns of a table to observations, actions and episodes."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_softrl.common.extras import import_extra
from sb3_softrl.datasets.members import bounds_of, choices_of, is_member, is_permitted
from sb3_softrl.datasets.spelling import in_natural_order, spelled

if TYPE_CHECKING:
    from sb3_softrl.datasets.tables import Table

Names = str | Sequence[str] | None
# A network gives each integer code an input or an output of its own.
MOST_CODES = 100_000
# One of the two may have been logged in single precision.
_are_close = partial(np.isclose, rtol=1e-6, atol=1e-6)


class Column(NamedTuple):
    """Numbers, or else each row's position in ``labels``."""

    values: np.ndarray
    labels: list[str] | None = None


def _open(source: Any, names: Collection[str], decimal: str | None, every_row: bool = False) -> Table:
    import_extra("pyarrow", "data")
    from sb3_softrl.datasets.tables import Table

    return Table(source, names, decimal, every_row)


def _listed(argument: str, names: Names) -> list[str]:
    listed = [] if names is None else [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence | np.ndarray) and not hasattr(listed, "tolist"):
        raise TypeError(f"{argument} must be the name of a column, or a list of names, got {names!r}")
    return [str(name).strip() for name in listed]


def read_table(
    source: Any,
    roles: Mapping[str, Names],
    labels: Mapping[str, Sequence[Any]] | None,
    observation_space: spaces.Space | None,
    action_space: spaces.Space | None,
    decimal: str | None,
    time_format: str | None,
) -> dict[str, Any]:
    """The arguments of ``Dataset``. ``roles`` maps each of ``from_table``'s arguments to the columns that it names."""
    names = {role: _listed(role, columns) for role, columns in roles.items()}
    known = {str(name).strip(): [spelled(one).strip() for one in listed] for name, listed in (labels or {}).items()}
    _check_arguments(names, known)
    table = _open(source, dict.fromkeys(name for listed in names.values() for name in listed), decimal)
    seen = [*names["observation"], *names["next_observation"]]
    columns = {name: Column(*table.choices(name, known.get(name))) for name in [*seen, *names["action"]]}
    for pair in zip(names["observation"], names["next_observation"], strict=False):
        columns |= _with_shared_labels(table, {name: columns[name] for name in pair})

    actions, action_space = _values(table, columns, names["action"], action_space, "action_space")
    if seen:
        if observation_space is None:
            single = isinstance(roles["observation"], str)
            observation_space = _observation_space(table, names["observation"], [columns[one] for one in seen], single)
        observations, _ = _values(table, columns, names["observation"], observation_space, "observation_space")
    else:
        observations, observation_space = np.zeros(len(actions), np.int64), spaces.Discrete(1)
    steps = {"observations": observations, "actions": actions}
    for name in names["reward"]:
        steps["rewards"] = table.numbers(name)
    for name in names["probability"]:
        values = steps["probabilities"] = table.numbers(name)
        if isinstance(action_space, spaces.Box):
            table.require(name, values > 0, "the density of a logged action must be above 0")
        else:
            table.require(name, (values > 0) & (values <= 1), "the probability of a logged action must be in (0, 1]")
    if names["masks"]:
        steps["masks"] = _masks(table, columns, names, action_space, actions)

    ids = table.ids(names["episode"]) if names["episode"] else np.arange(len(actions))
    for name in names["time"]:
        steps["times"] = table.times(name, time_format)
    order, lengths = _order(ids, steps.get("times")), np.bincount(ids)
    last = np.cumsum(lengths) - 1 if isinstance(order, slice) else order[np.cumsum(lengths) - 1]
    episodes = {"episode_lengths": lengths, "terminated": _terminated(table, names, last)}
    for name in names["time"]:
        is_new = _against_next(np.not_equal, steps["times"], steps["times"], order, last)
        table.require(name, is_new, "another row of its episode has the same time")
    for name, later in zip(names["observation"], names["next_observation"], strict=False):
        rule = (
            f"the next row of its episode has another {name!r}. If the rows are out of order, pass time=. If rows are "
            "missing, leave out episode=, so that each row is a step of its own."
        )
        table.require(later, _against_next(_are_close, columns[later].values, columns[name].values, order, last), rule)
    if names["next_observation"]:
        final, _ = _values(table, columns, names["next_observation"], observation_space, "observation_space")
        episodes["final_observations"] = final[last]
    table.close()
    found = [name for name in [*names["observation"], *names["action"]] if columns[name].labels and name not in known]
    return {
        "observation_space": observation_space,
        "action_space": action_space,
        **{key: values[order] for key, values in steps.items()},
        **episodes,
        "labels": {name: column.labels for name, column in columns.items() if column.labels is not None},
        "columns": {role: names[role] for role in ("observation", "action")} | ({"sorted": found} if found else {}),
    }


def encode(
    source: Any, roles: Mapping[str, list[str]], labels: Mapping[str, list[str]], space: Any, decimal: str | None
) -> np.ndarray:
    if not (names := roles.get("observation")):
        raise ValueError("There is nothing to encode: the observations did not come from the columns of a table")
    table = _open(source, names, decimal, every_row=True)
    columns = {
        name: Column(*table.choices(name, labels[name])) if name in labels else Column(table.numbers(name))
        for name in names
    }
    return _values(table, columns, names, space, "observation_space")[0]


def _check_arguments(names: dict[str, list[str]], labels: dict[str, list[str]]) -> None:
    if not names["action"]:
        raise ValueError("action must name a column")
    for role in ("reward", "probability", "terminated", "time"):
        if len(names[role]) > 1:
            raise ValueError(f"{role} must name one column, got {names[role]}")
    if names["next_observation"] and len(names["next_observation"]) != len(names["observation"]):
        raise ValueError(f"next_observation must name one column for each of {names['observation']}")
    if shared := set(names["action"]) & set(names["observation"]):
        raise ValueError(f"{min(shared)!r} is the action, so it cannot be part of the observation that came before it")
    labelled = {*names["observation"], *names["next_observation"], *names["action"]}
    for name, listed in labels.items():
        if name not in labelled:
            raise ValueError(f"labels has the key {name!r}, which is not a column of the observation or the action")
        if len(set(listed)) != len(listed) or not listed:
            raise ValueError(f"labels must list each label of {name!r} once, got {listed}")
    for name, later in zip(names["observation"], names["next_observation"], strict=False):
        if name in labels:
            labels[later] = labels[name]


def _with_shared_labels(table: Table, pair: dict[str, Column]) -> dict[str, Column]:
    lists = [column.labels for column in pair.values()]
    if lists[0] == lists[-1]:
        return pair
    if None in lists:
        raise ValueError(f"{table.name}: of {list(pair)} one holds numbers and one labels; list both kinds in labels=")
    labels = in_natural_order({label for listed in lists for label in listed or ()})
    codes = {name: np.array([labels.index(label) for label in one.labels or ()]) for name, one in pair.items()}
    return {name: Column(codes[name][one.values], labels) for name, one in pair.items()}


def _is_discrete(column: Column) -> bool:
    return column.labels is not None or bool((column.values == column.values.round()).all())


def _codes(table: Table, name: str, columns: list[Column]) -> tuple[int, int]:
    """How many codes there are, and the first. Integers keep their values, so they count from 0 or from below it."""
    if columns[0].labels is not None:
        return len(columns[0].labels), 0
    start = min(0, *(int(column.values.min()) for column in columns))
    count = max(int(column.values.max()) for column in columns) + 1 - start
    if count > MOST_CODES:
        raise ValueError(
            f"{table.name}: the integers of {name!r} span {count:,} codes, and the limit is {MOST_CODES:,}. If they "
            "are names, list them in labels=. If they are amounts, pass a Box as the space."
        )
    return count, start


def _observation_space(table: Table, names: list[str], columns: list[Column], single: bool) -> spaces.Space:
    if single and all(map(_is_discrete, columns)):
        count, start = _codes(table, names[0], columns)
        return spaces.Discrete(count, start=start)
    width = sum(1 if column.labels is None else len(column.labels) for column in columns[: len(names)])
    return spaces.Box(-np.inf, np.inf, (width,))


def _action_space(table: Table, names: list[str], columns: list[Column]) -> spaces.Space:
    if all(map(_is_discrete, columns)):
        counts, starts = zip(
            *(_codes(table, name, [one]) for name, one in zip(names, columns, strict=True)), strict=True
        )
        one = len(names) == 1
        return (
            spaces.Discrete(counts[0], start=starts[0])
            if one
            else spaces.MultiDiscrete(list(counts), start=list(starts))
        )
    if any(column.labels is not None for column in columns):
        raise ValueError(
            f"{table.name}: the action's columns {names} mix labels with amounts, which no space here holds"
        )
    low, high = (np.array([pick(column.values) for column in columns], np.float32) for pick in (np.min, np.max))
    return spaces.Box(low, high)


def _values(
    table: Table, columns: dict[str, Column], names: list[str], space: Any, argument: str
) -> tuple[np.ndarray, spaces.Space]:
    """The named columns as elements of ``space``. Only that of an action may be missing, and is then chosen here."""
    chosen = [columns[name] for name in names]
    space = _action_space(table, names, chosen) if space is None else space
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ValueError(f"{argument} must be a Box, Discrete, MultiDiscrete or MultiBinary, got {space!r}")
    (low, high), is_box = bounds_of(space), isinstance(space, spaces.Box)
    widths = [len(column.labels) if is_box and column.labels is not None else 1 for column in chosen]
    if sum(widths) != len(low):
        hot = ", with one for each label" if sum(widths) > len(widths) else ""
        raise ValueError(f"{table.name}: {names} make {sum(widths)} numbers{hot}, but {argument} is {space}")
    array = np.zeros((len(chosen[0].values), len(low)), space.dtype)
    for name, (values, labels), at in zip(names, chosen, np.cumsum([0, *widths]), strict=False):
        if is_box and labels is not None:
            array[np.arange(len(array)), at + values] = 1
            continue
        values = values if labels is None else values + low[at]
        if argument == "action_space" or not is_box:  # Envs, too, let observations stray from their box.
            table.require(
                name, is_member(values, low[at], high[at], not is_box), f"it lies outside {argument}, {space}"
            )
        array[:, at] = values
    return array.reshape(-1, *space.shape or ()), space


def _masks(
    table: Table, columns: dict[str, Column], names: dict[str, list[str]], space: spaces.Space, actions: np.ndarray
) -> np.ndarray:
    if len(names["masks"]) != (width := int(choices_of(space).sum())):
        raise ValueError(
            f"masks must name one column for each of the {width} choices of {space}, got {names['masks']}. "
            "If the actions have another range, pass action_space=."
        )
    masks = np.stack([table.flags(name) for name in names["masks"]], axis=1)
    labels = columns[names["action"][0]].labels
    order = f"; they must be in the order of the labels, {labels}" if labels else ""
    table.require(names["action"][0], is_permitted(space, actions, masks), f"that row's masks forbid its action{order}")
    return masks


def _order(ids: np.ndarray, times: np.ndarray | None) -> Any:
    """The rows by episode, and then by time. A slice copies nothing where they are in that order already."""
    is_later = (steps := np.diff(ids)) == 0
    if times is not None:
        is_later &= times[1:] >= times[:-1]
    return slice(None) if (is_later | (steps > 0)).all() else np.lexsort([ids] if times is None else [times, ids])


def _against_next(test: Any, own: np.ndarray, others: np.ndarray, order: Any, last: np.ndarray) -> np.ndarray:
    """``test`` of each row's own value and the next row's other one. The last row of an episode passes."""
    passed = np.empty(len(own), bool)
    passed[order] = test(own[order], np.roll(others[order], -1))
    passed[last] = True
    return passed


def _terminated(table: Table, names: dict[str, list[str]], last: np.ndarray) -> np.ndarray:
    is_whole = not (names["episode"] or names["next_observation"])
    if not names["terminated"]:
        return np.full(len(last), is_whole)
    flags = table.flags(name := names["terminated"][0])
    rule = "later rows have the same episode; give each episode a name of its own, or order its rows with time="
    in_order = ~flags
    in_order[last] = True
    table.require(name, in_order, rule)
    if is_whole and not flags.all():
        warnings.warn(
            f"Without episode=, each row is an episode of one step, although {name!r} says that some go on. Add a "
            "column that names each row's episode.",
            stacklevel=4,
        )
    return flags[last]
