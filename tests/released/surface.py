"""The public names, parameters and flags as data. At a release: python -m tests.released.surface"""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

from sb3_softrl import cli

RECORD = Path(__file__).with_name("surface.json")
PACKAGES = [
    "",
    ".base",
    ".cli",
    ".envs",
    ".estimators",
    ".experiments",
    ".finetune",
    ".objectives",
    ".plugins",
    ".tabular",
    ".testing",
]


def parameters(function):
    """Each parameter as [name, kind], with its default as text if it has one."""
    return [
        [one.name, one.kind.name, *([] if one.default is one.empty else [repr(one.default)])]
        for one in inspect.signature(function).parameters.values()
    ]


def own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sb3_softrl")]
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted({name for name in [*fields, *(name for base in ours for name in vars(base))] if name[0] != "_"})


def describe(value):
    """The parameters of what can be called, and None for anything else."""
    plain_error = isinstance(value, type) and issubclass(value, BaseException) and "__init__" not in vars(value)
    routine = inspect.isroutine(value) and callable(value)  # To inspect, a cached property is a routine too.
    return parameters(value) if routine or (isinstance(value, type) and not plain_error) else None


def names():
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"sb3_softrl{package}")
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}:{name}"] = describe(value)
            for member in own_members(value) if isinstance(value, type) else ():
                attribute = getattr(value, member, None)
                found[f"{module.__name__}:{name}.{member}"] = (
                    describe(attribute) if inspect.isroutine(attribute) else None
                )
    return found


def flags():
    """For each command's flag or operand: where its value goes, how many words it takes, its choices, its need."""
    commands = cli._parser()._subparsers._group_actions[0].choices
    return {
        f"{name} {flag}": [action.dest, action.nargs, action.choices and list(action.choices), action.required]
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (names() | flags()).items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
