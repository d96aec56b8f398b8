"""What a plugin says about one algorithm."""

from __future__ import annotations

import os
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

__all__ = ["AlgorithmSpec", "PluginError"]


class PluginError(ValueError):
    """A name that no plugin registers, that more than one does, or whose class can't be imported."""


class AlgorithmSpec:
    """
    One entry of the registry.

    :param name: What follows ``--algo``, and the folder of its runs: lower-case letters, digits, ``_`` and ``-``.
    :param cls: A subclass of SB3's ``BaseAlgorithm``, or ``"module:Class"`` to put off importing it until it is used.
    :param config: A YAML file in the rl-zoo format, used when ``-conf`` is not given.
    :param search_space: A function from an Optuna trial to constructor arguments, for ``softrl tune``. The trial's
        ``user_attrs`` may hold ``reward_scale``, the size of the env's rewards, and ``fixed``, the keys of ``-params``.
    """

    def __init__(
        self,
        *,
        name: str,
        cls: type[BaseAlgorithm] | str,
        config: str | os.PathLike[str] | None = None,
        search_space: Callable[[Any], dict[str, Any]] | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
            raise ValueError(f"name must consist of lower-case letters, digits, '_' and '-', got {name!r}")
        if not isinstance(cls, type) and not (isinstance(cls, str) and re.fullmatch(r"[\w.]+:[\w.]+", cls)):
            raise TypeError(f"cls must be a class or a string like 'my_package.module:MyAlgo', got {cls!r}")
        self.name = name
        self.config = None if config is None else Path(config)
        self.search_space = search_space
        #: The distribution whose plugin gave this entry. The registry fills it in.
        self.package = ""
        self._cls = cls

    @property
    def class_path(self) -> str:
        """The class as ``"module:Class"``. Reading it imports nothing."""
        return self._cls if isinstance(self._cls, str) else f"{self._cls.__module__}:{self._cls.__qualname__}"

    @property
    def cls(self) -> type[BaseAlgorithm]:
        """The class, imported on first use."""
        try:
            return pkgutil.resolve_name(self._cls) if isinstance(self._cls, str) else self._cls
        except (ImportError, AttributeError) as error:
            message = f"{self.package} registers {self.name!r} as {self._cls}, which can't be imported: {error}"
            raise PluginError(message) from error

    def __repr__(self) -> str:
        return f"AlgorithmSpec(name={self.name!r}, cls={self.class_path!r})"
