"""A program written against a release keeps working: what `surface.json` lists can be added to, but not changed."""

import dataclasses
import json
import pkgutil

import pytest

from tests.released.surface import RECORD, describe, flags

RELEASED = json.loads(RECORD.read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """The ways in which a call that fits the parameters `old` could fail, or mean something else, under `new`."""
    now = {name: (index, kind, default) for index, (name, kind, *default) in enumerate(new)}
    found = []
    for index, (name, kind, *default) in enumerate(old):
        if name not in now:
            found.append(f"{name} is gone")
        elif kind in POSITIONAL and now[name][:2] != (index, kind):
            found.append(f"{name} has moved")
        elif default and now[name][2] != default:
            found.append(f"{name} has another default")
    added = now.keys() - {name for name, *_ in old}
    return found + [f"{name} is new and required" for name in added if not now[name][2] and "VAR" not in now[name][1]]


def test_every_released_name_takes_its_released_calls():
    faults = []
    for path, old in RELEASED.items():
        if ":" not in path:
            continue
        owner, _, member = path.rpartition(".") if "." in path.partition(":")[2] else (None, None, None)
        if (
            owner
            and dataclasses.is_dataclass(cls := pkgutil.resolve_name(owner))
            and member in cls.__dataclass_fields__
        ):
            continue
        value = pkgutil.resolve_name(path)
        if not owner:
            module, name = path.split(":")
            assert name in pkgutil.resolve_name(module).__all__
        faults += [f"{path}: {fault}" for fault in ([] if old is None else breaks(old, describe(value)))]
    assert faults == []


def test_every_released_flag_keeps_its_meaning():
    now = flags()
    for flag, (destination, words, choices, _) in ((k, v) for k, v in RELEASED.items() if ":" not in k):
        assert now[flag][:2] == [destination, words], flag
        assert now[flag][2] is None or set(choices) <= set(now[flag][2]), flag
    needed = {flag for flag, (*_, required) in now.items() if required and f"{flag.split()[0]} -h" in RELEASED}
    assert all(RELEASED.get(flag, [False])[-1] for flag in needed)


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: None, None),
        (lambda a, b=1: None, "c is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, b=2, *, c=2: None, "b has another default"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(changed, fault):
    assert breaks(describe(lambda a, b=1, *, c=2: None), describe(changed)) == ([fault] if fault else [])
