"""All that is known of the files of earlier releases. Every other module sees only the present layout."""

from typing import Any

import numpy as np

from sb3_softrl.agent.normalizer import Normalizer

# The paths in old pickles, manifests and configs. The first entry that a path starts with applies.
_MOVED = {
    "sb3_softrl.core.mixture_policy": "sb3_softrl.agent.mixture_policy",
    "sb3_softrl.core.on_policy": "sb3_softrl.base",
    "sb3_softrl.core.off_policy": "sb3_softrl.base",
    "sb3_softrl.policies": "sb3_softrl.agent",
}
# Format 1 kept the state of a model's parts among its attributes.
_PARTS = {"_random_state": "random", "_saved_normalizer": "vec_normalize", "_saved_units": "units"}


def present_path(path: str) -> str:
    """Where the module or class at ``path`` is today."""
    return next((new + path.removeprefix(old) for old, new in _MOVED.items() if path.startswith(old)), path)


def upgrade_manifest(manifest: dict[str, Any]) -> None:
    """Give a model's manifest the present layout. Its ``format_version`` goes on naming the one it was written in."""
    if manifest["format_version"] < 2:
        state = manifest["state"]
        parts = {part: state.pop(attribute, None) for attribute, part in _PARTS.items()}
        manifest["parts"] = {name: part for name, part in parts.items() if part is not None}
        manifest["functions"], manifest["networks"] = {}, []
        for name, value in manifest.pop("with_classes", {}).items():
            state[name] = value
            del manifest["pickled"][name]
        if "SoftDQN" in (manifest["algorithm"], *manifest["bases"]):  # Its networks had SB3's default size.
            state["_default_network"] = {}
        if "autoscale" not in state:  # A model from before the argument existed trains on as it did.
            manifest["arguments"].setdefault("autoscale", False)


def upgrade_parts(parts: dict[str, Any], space: Any) -> None:
    """Format 1 kept one table of moments: the features, if it measured them, and then three columns for the reward.

    Its weights are in the env's units, so they load as SB3's do, and the normaliser converts them later.
    """
    if (units := parts.pop("units", None)) is None or not (old := units["statistics"])["count"]:
        return
    state = parts["normalizer"] = (fresh := Normalizer(space, new=False)).state()
    for name, columns in {"features": slice(-3), "rewards": slice(-3, None)}.items():
        if name == "rewards" or 0 < len(old["mean"]) - 3 == len(fresh.frame.centre):
            state[name] = {key: value if key == "count" else value[columns] for key, value in old.items()}


def upgrade_buffer(buffer: Any) -> None:
    """Give a replay buffer that was pickled the present layout."""
    if not hasattr(buffer, "handle_timeout_termination"):  # SB3 before 2.1
        buffer.handle_timeout_termination, buffer.timeouts = False, np.zeros_like(buffer.dones)
    if buffer.action_space.shape == () and buffer.action_dim > 1:
        _take_masks_from_actions(buffer)
    if hasattr(buffer, "has_idle_steps") and not buffer.optimize_memory_usage:
        _replace_idle_steps(buffer)


def _take_masks_from_actions(buffer: Any) -> None:
    """The first release kept what the masks forbid in further columns, after a Discrete action."""
    used, rows = buffer.actions[: buffer.size()], (buffer.buffer_size, buffer.n_envs)
    buffer.forbidden = np.zeros((*rows, 2, buffer.action_space.n), bool)
    buffer.forbidden[: len(used)] = used[..., 1:].reshape(buffer.forbidden[: len(used)].shape)
    buffer.actions, buffer.action_dim = np.zeros((*rows, 1), np.int64), 1
    buffer.actions[: len(used)] = used[..., :1]


def _replace_idle_steps(buffer: Any) -> None:
    """A step in which a vector env only reset was stored, as a timeout that ends no episode. It is no transition."""
    del buffer.has_idle_steps
    idle = (buffer.timeouts > buffer.dones)[: buffer.size()]
    steps, envs = np.nonzero(~idle)
    drawn = np.random.default_rng(0).integers(len(steps), size=idle.sum())
    for value in vars(buffer).values():
        for array in value.values() if isinstance(value, dict) else [value]:
            if isinstance(array, np.ndarray) and array.shape[:2] == buffer.dones.shape:
                array[np.nonzero(idle)] = array[steps[drawn], envs[drawn]]
