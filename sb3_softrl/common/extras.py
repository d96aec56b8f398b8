"""Optional dependencies."""

from importlib import import_module
from typing import Any


def missing(module: str, extra: str) -> str:
    """The part of an error message that follows the name of what can't be done."""
    return f"needs {module}, from the {extra} extra. In the sb3_softrl checkout, run: pip install '.[{extra}]'"


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f"This {missing(module, extra)}") from error
