"""Read and write YAML files, within limits and without building objects."""

import io
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.representer import SafeRepresenter

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.config.expressions import Name
from sb3_softrl.experiments.errors import ExperimentError, blame

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000

_PYTHON = "tag:yaml.org,2002:python/"
# Text copied from a web page often has these. To YAML they are letters, so they would undo the indentation.
_NBSP = "\N{NO-BREAK SPACE}"
_NBSP_ADVICE = "the file has no-break spaces (U+00A0); replace them with plain ones"


class _Constructor(SafeConstructor):
    """Also reads the three Python tags that rl_zoo3 writes into a run folder, as plain data."""


_Constructor.add_constructor(f"{_PYTHON}tuple", lambda self, node: tuple(self.construct_sequence(node, deep=True)))
_Constructor.add_multi_constructor(f"{_PYTHON}name:", lambda self, name, node: Name(name))
_Constructor.add_constructor(
    f"{_PYTHON}object/apply:collections.OrderedDict", lambda self, node: dict(*self.construct_sequence(node, deep=True))
)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Representer.add_representer(tuple, lambda self, data: self.represent_sequence(f"{_PYTHON}tuple", data))
_Representer.add_representer(Name, lambda self, data: self.represent_scalar(f"{_PYTHON}name:{data}", ""))


@dataclass
class _Node:
    """A value's extent once its aliases are expanded."""

    anchor: str | None = None
    is_mapping: bool = False
    size: int = 1
    height: int = 0
    children: int = 0
    key_lines: dict[str, int] = field(default_factory=dict)


def _check_structure(stream: Iterable[Any]) -> None:
    """Enforce the limits before anything is built. ruamel.yaml also overlooks a duplicate key beside a ``<<`` merge."""
    stack = [_Node()]
    anchors: dict[str, _Node] = {}
    for event in stream:
        line = event.start_mark.line + 1
        if isinstance(event, events.CollectionStartEvent):
            stack.append(_Node(event.anchor, isinstance(event, events.MappingStartEvent)))
            anchors.pop(event.anchor, None)
            if len(stack) - 1 > MAX_DEPTH:
                raise ExperimentError(f"line {line}: nested more than {MAX_DEPTH} levels deep")
            continue
        if isinstance(event, events.CollectionEndEvent):
            node = stack.pop()
            node.height += 1
        elif isinstance(event, events.AliasEvent):
            if event.anchor not in anchors:
                raise ExperimentError(f"line {line}: *{event.anchor} needs a finished &{event.anchor} above it")
            node = anchors[event.anchor]
        elif isinstance(event, events.ScalarEvent):
            node = _Node(event.anchor)
            _check_key(stack[-1], event.value, line)
        else:
            continue
        if node.anchor:
            anchors[node.anchor] = node
        parent = stack[-1]
        parent.children += 1
        parent.size += node.size
        parent.height = max(parent.height, node.height)
        if len(stack) - 1 + node.height > MAX_DEPTH:
            raise ExperimentError(f"line {line}: nested more than {MAX_DEPTH} levels deep")
        if parent.size > MAX_VALUES:
            raise ExperimentError(f"line {line}: more than {MAX_VALUES:,} values once aliases are expanded")


def _check_key(parent: _Node, text: str, line: int) -> None:
    if not parent.is_mapping or parent.children % 2:
        return
    if _NBSP in text:
        raise ExperimentError(f"line {line}: {_NBSP_ADVICE}")
    if text in parent.key_lines:
        raise ExperimentError(f"duplicate key {text!r} on lines {parent.key_lines[text]} and {line}; keep one of them")
    parent.key_lines[text] = line


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.Representer = _Representer
    return yaml


def read_mapping(path: Path | zipfile.Path) -> dict[Any, Any]:
    """Read a YAML 1.2 file whose top level is a mapping."""
    with blame(path, YAMLError, ValueError, TypeError):
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ExperimentError(error.strerror) from error
        if len(content) > MAX_BYTES:
            raise ExperimentError(f"larger than the limit of {MAX_BYTES // 1024} KiB")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ReusedAnchorWarning)
                _check_structure(_yaml().parse(content))
                data = _yaml().load(content)
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = f"line {mark.line + 1}: not valid YAML: {error.problem or error.context}"
            raise ExperimentError(f"{problem}; {_NBSP_ADVICE}" if _NBSP.encode() in content else problem) from error
        if not isinstance(data, dict):
            raise ExperimentError("the file is empty" if data is None else "expected lines of the form 'key: value'")
    return data


def write_mapping(path: Path, data: dict[str, Any]) -> None:
    """Write ``data`` atomically. The file declares YAML 1.1, so that rl_zoo3's parser and ours read the same values."""
    yaml = _yaml()
    yaml.version = (1, 1)
    yaml.default_flow_style = False
    text = io.StringIO()
    yaml.dump(data, text)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())
