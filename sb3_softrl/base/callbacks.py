"""What a callback may do to a model, and what it finds in ``locals``."""

from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common import callbacks

_PASSIVE = {
    f"{callbacks.__name__}.{name}"
    for name in (
        "CallbackList",
        "CheckpointCallback",
        "EvalCallback",
        "EveryNTimesteps",
        "ProgressBarCallback",
        "StopTrainingOnMaxEpisodes",
        "StopTrainingOnNoModelImprovement",
        "StopTrainingOnRewardThreshold",
    )
} | {"sb3_contrib.common.maskable.callbacks.MaskableEvalCallback"}


def is_passive(callback: Any) -> bool:
    """Whether a callback is known to leave the model, the buffer and the infos alone.

    That holds for SB3's stock callbacks, and for any that sets ``softrl_passive = True``.
    """
    kind = type(callback)
    if kind is callbacks.ConvertCallback:
        return is_absent(callback)
    if not getattr(callback, "softrl_passive", f"{kind.__module__}.{kind.__name__}" in _PASSIVE):
        return False
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return all(is_passive(child) for child in [*children, *getattr(callback, "callbacks", ())] if child is not None)


def is_absent(callback: Any) -> bool:
    """Whether this is what SB3 makes of ``callback=None``, which need not be told of each step."""
    return type(callback) is callbacks.ConvertCallback and callback.callback is None


def relays_locals(callback: Any) -> bool:
    """Whether ``update_locals`` does more than write into the callback's own ``locals``."""
    stock, kind = callbacks.BaseCallback, type(callback)
    return (kind.update_locals, kind.update_child_locals) != (stock.update_locals, stock.update_child_locals)


class Locals(dict[str, Any]):
    """SB3's ``locals``. The entries in ``lazy`` cost as much as a step of a small env, and are computed when read."""

    lazy: dict[str, Callable[[], Any]] = {}  # noqa: RUF012

    def stored(self) -> dict[str, Any]:
        return dict(super().items())

    def __missing__(self, key: str) -> Any:
        return self.lazy[key]()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.lazy

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return (dict.fromkeys(super().keys()) | self.lazy).keys()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()
