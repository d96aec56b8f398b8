"""Optional dependencies."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, from the {extra} extra. In the sb3_softrl checkout, run: pip install '.[{extra}]'"
        ) from error
