"""The error that experiments raise for a mistake in their input, and how to tell one from a bug in the user's code."""

import difflib
import math
import re
import sys
import traceback
import unicodedata
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import CodeType

from sb3_softrl.common.extras import missing

# What these raise is about the values that they were given. Code from anywhere else is the user's.
_LIBRARIES = {
    *("sb3_softrl", "stable_baselines3", "sb3_contrib", "rl_zoo3", "gymnasium", "torch", "numpy", "scipy"),
    *("cloudpickle", "filelock", "tqdm", "tensorboard", "matplotlib", "PIL", "moviepy", "optuna"),
    *sys.stdlib_module_names,
}


class ExperimentError(ValueError):
    """A config, an option or a run folder can't be used. The message says why, and needs no traceback."""


def closest(word: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that ``word`` most resembles, ignoring letter case."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(str(word).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Return the end of an error message: the likely meaning of ``word``, or else all the choices."""
    choices = sorted(choices)
    match = closest(word, choices)
    return f"did you mean {match!r}?" if match else f"choose from {', '.join(choices)}"


def printable(text: object) -> str:
    """Spell out the characters that a terminal, a table or a picture would obey or refuse, as in ``\\r``."""

    def is_text(char: str) -> bool:  # some scripts need the two joiners
        return char.isprintable() or unicodedata.category(char) == "Zs" or char in "\u200c\u200d"

    return "".join(char if is_text(char) else ascii(char)[1:-1] for char in str(text))


def one_line(error: object) -> str:
    """The message of an exception or a warning, without its line breaks."""
    return re.sub(r"\s*\n\s*", " ", str(error).strip()) or type(error).__name__


def describe(error: BaseException) -> str:
    """Why something failed, for a list of failures."""
    plain = isinstance(error, ExperimentError | KeyboardInterrupt)
    return one_line(error) if plain else f"{type(error).__name__}: {one_line(error)}"


def is_from_users_code(error: BaseException, ignored: Container[CodeType] = ()) -> bool:
    """Whether ``error`` passed through an env, a wrapper, a callback or a network that is not a library's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code not in ignored]
    packages = [frame.f_globals.get("__name__", "builtins").partition(".")[0] for frame in frames]
    if packages[-1:] == ["gymnasium"] and error.__context__ and is_from_users_code(error.__context__):
        return True  # gym.make replaces the TypeError of an env's constructor
    return not _LIBRARIES.issuperset(packages)


@contextmanager
def blame(where: object, *also: type[Exception]) -> Iterator[None]:
    """Put ``where`` in front of an :class:`ExperimentError`, and turn the errors in ``also`` into one."""
    caught: tuple[type[Exception], ...] = (ExperimentError, *also)
    try:
        yield
    except caught as error:
        raise ExperimentError(f"{where}: {one_line(error)}") from error


@contextmanager
def blame_setting(where: object, *also: type[Exception], checks: Container[CodeType] = ()) -> Iterator[None]:
    """
    :func:`blame`, around code that may be the user's. An error from there keeps its type and its traceback.

    :param checks: Functions whose ``ValueError`` is about their arguments, whoever wrote them.
    """
    caught: tuple[type[Exception], ...] = (ExperimentError, *also)
    try:
        yield
    except caught as error:
        ignored = checks if isinstance(error, ValueError) else ()
        if not isinstance(error, ExperimentError) and is_from_users_code(error, ignored):
            raise
        raise ExperimentError(f"{where}: {one_line(error)}") from error


def require(module: str, extra: str) -> None:
    """Stop early if an optional dependency is missing, without importing it."""
    if find_spec(module) is None:
        raise ExperimentError(f"this {missing(module, extra)}")


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ExperimentError(f"{name} must be a whole number {bounds}, got {value!r}")
