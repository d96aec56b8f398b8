"""Read and write YAML files, within limits and without building objects."""

import io
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import Scanner

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.config.expressions import Name
from sb3_softrl.experiments.errors import ExperimentError, blame

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 100_000

_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep, or an alias stands inside its own anchor"
_PYTHON = "tag:yaml.org,2002:python/"
# Text copied from a web page often has these. To YAML they are letters, so they would undo the indentation.
_NBSP = "\N{NO-BREAK SPACE}"
_NBSP_ADVICE = "the file has no-break spaces (U+00A0); replace them with plain ones"


class _Resolver(VersionedResolver):
    """
    YAML 1.2, but with ``yes``, ``no``, ``on`` and ``off`` as booleans, as rl_zoo3 has them. A key stays a name.

    The whole of YAML 1.1 would also make booleans of ``y`` and ``n``, 90 of ``1:30`` and 8 of ``010``.
    """

    def descend_resolver(self, current_node: Any, current_index: Any) -> None:
        self._at_key = isinstance(current_node, MappingNode) and current_index is None

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0] and value.lower() in ("yes", "no", "on", "off"):
            value = "name" if self._at_key else "true"  # only the type is decided here
        return super().resolve(kind, value, implicit)


class _Scanner(Scanner):
    """YAML forbids tabs only as indentation. ruamel.yaml refuses them between tokens and before comments too."""

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            width = 1
            while self.reader.peek(width) in " \t":
                width += 1
            if self.allow_simple_key and self.reader.peek(width) not in "#\r\n\0":
                return
            self.reader.forward(width)
            super().scan_to_next_token()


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


def _walk(node: Node, depth: int = 1) -> Iterator[Node]:
    """Every node, once for each alias that leads to it."""
    yield node
    if isinstance(node, ScalarNode):
        return
    if depth > MAX_DEPTH:
        raise ExperimentError(f"line {_line(node)}: {_TOO_DEEP}")
    for child in chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value:
        yield from _walk(child, depth + 1)


def _line(node: Node) -> int:
    return node.start_mark.line + 1


def _check_structure(root: Node) -> None:
    """Enforce the limits before anything is built. ruamel.yaml also overlooks a duplicate key beside a ``<<`` merge."""
    for count, node in enumerate(_walk(root), start=1):
        if count > MAX_VALUES:
            raise ExperimentError(f"more than {MAX_VALUES:,} values once aliases are expanded")
        lines: dict[str, int] = {}
        for key in _keys(node):
            if _NBSP in key.value:
                raise ExperimentError(f"line {_line(key)}: {_NBSP_ADVICE}")
            if key.value in lines:
                where = f"on lines {lines[key.value]} and {_line(key)}"
                raise ExperimentError(f"duplicate key {key.value!r} {where}; keep one of them")
            lines[key.value] = _line(key)


def _keys(node: Node) -> dict[Node, Node]:
    """The plain keys of a mapping, with their values."""
    pairs = node.value if isinstance(node, MappingNode) else []
    return {key: value for key, value in pairs if isinstance(key, ScalarNode)}


def _defines_anchor(key: Node, value: Node) -> bool:
    """An alias leads to a node that stands above the key."""
    return any(node.anchor and node.start_mark.index > key.start_mark.index for node in _walk(value))


def parse_mapping(content: bytes) -> tuple[dict[Any, Any], set[str]]:
    """Parse a file whose top level is a mapping. Also return the keys whose values define an anchor."""
    if len(content) > MAX_BYTES:
        raise ExperimentError(f"larger than the limit of {MAX_BYTES // 1024} KiB")
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Resolver, yaml.Constructor = _Scanner, _Resolver, _Constructor
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ReusedAnchorWarning)
            root = yaml.compose(content)
        if root is None:
            raise ExperimentError("the file is empty")
        _check_structure(root)
        anchored = {key.value for key, value in _keys(root).items() if _defines_anchor(key, value)}
        data = yaml.constructor.construct_document(root)
    except RecursionError:
        raise ExperimentError(_TOO_DEEP) from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = f"line {mark.line + 1}: not valid YAML: {error.problem or error.context}"
        raise ExperimentError(f"{problem}; {_NBSP_ADVICE}" if _NBSP.encode() in content else problem) from error
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        raise ExperimentError(str(error)) from error
    if not isinstance(data, dict):
        raise ExperimentError("the file is empty" if data is None else "expected lines of the form 'key: value'")
    return data, anchored


def read_document(path: Path) -> tuple[dict[Any, Any], set[str]]:
    with blame(path):
        try:
            with path.open("rb") as file:
                return parse_mapping(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise ExperimentError(error.strerror) from error


def read_mapping(path: Path) -> dict[Any, Any]:
    return read_document(path)[0]


def write_mapping(path: Path, data: dict[str, Any]) -> None:
    """Write ``data`` atomically. The file declares YAML 1.1, so that rl_zoo3's parser and ours read the same values."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.version = (1, 1)
    yaml.default_flow_style = False
    text = io.StringIO()
    yaml.dump(data, text)
    with atomic_write(path) as file:
        file.write(text.getvalue().encode())
