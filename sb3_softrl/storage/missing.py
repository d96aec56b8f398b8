"""What a loaded model has in place of a function, such as a lambda for a schedule, that was not read from its file."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NoReturn


def values_of(schedule: Callable[[float], float], progress: float) -> list[tuple[float, float]]:
    """What a model asks of a schedule before it learns: its value now, and at each percent of a run."""
    values = []
    for point in (progress, *(percent / 100 for percent in range(101))):
        with suppress(Exception):  # It may have no value at the end of a run, say.
            values.append((float(point), float(schedule(point))))
    return values


class MissingFunction:
    """Gives the values that the file holds, and otherwise asks for the function."""

    def __init__(self, name: str, values: Iterable[tuple[float, float]] = ()) -> None:
        self.name, self._values = name, dict(values)

    def __call__(self, *args: Any, **kwargs: Any) -> float:
        if len(args) == 1 and isinstance(args[0], float | int) and args[0] in self._values:
            return self._values[args[0]]
        self.ask()

    def ask(self) -> NoReturn:
        raise ValueError(
            f"{self.name} was a function, and load runs no code from a file. Pass it again, as in "
            f"load(path, {self.name}=...), or pass safe=False if you trust the file."
        )

    def __repr__(self) -> str:
        return f"<the function in {self.name}, which was not loaded>"
