"""A VecNormalize's options and statistics as JSON data and back, and its formula for arrays and tensors."""

from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_softrl.common.arrays import astype, like
from sb3_softrl.common.observations import Observations

_OPTIONS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


def observation_moments(normalizer: VecNormalize) -> dict[str, RunningMeanStd]:
    """The statistics of each key of a Dict observation; any other observation has the one key ``""``."""
    if not normalizer.norm_obs:
        return {}
    return normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {"": normalizer.obs_rms}


def normalized(normalizer: VecNormalize | None, observations: Observations, undo: bool = False) -> Observations:
    """Raw observations as the normaliser, if there is one, would pass them on. It works in float64 too."""
    if normalizer is None:
        return observations
    parts = dict(observations) if isinstance(observations, dict) else {"": observations}
    for key, moments in observation_moments(normalizer).items():
        part, limit = astype(parts[key], np.float64), float(normalizer.clip_obs)
        mean, deviation = (
            like(part, np.array(one)) for one in (moments.mean, np.sqrt(moments.var + normalizer.epsilon))
        )
        parts[key] = (
            part * deviation + mean if undo else astype((part - mean) / deviation, np.float32).clip(-limit, limit)
        )
    return parts.get("", parts)


def unnormalized(normalizer: VecNormalize | None, observations: Observations) -> Observations:
    return normalized(normalizer, observations, undo=True)


def fits(normalizer: VecNormalize | None, space: Any) -> bool:
    """Whether the statistics, if any, have the shape of the observations in ``space``."""
    moments = {} if normalizer is None else observation_moments(normalizer)
    return all(one.mean.shape == (space[key] if key else space).shape for key, one in moments.items())


def describe_normalizer(normalizer: VecNormalize | None) -> dict[str, Any] | None:
    """The normaliser's options and statistics as JSON data."""
    if normalizer is None:
        return None
    return {
        "options": {name: np.asarray(getattr(normalizer, name)).tolist() for name in _OPTIONS},
        "observations": {key: _describe(moments) for key, moments in observation_moments(normalizer).items()},
        "returns": _describe(normalizer.ret_rms),
    }


def restore_normalizer(venv: VecEnv, saved: dict[str, Any], training: bool) -> VecNormalize:
    """Undo :func:`describe_normalizer`. Outside training the statistics are frozen and rewards stay raw."""
    normalizer = VecNormalize(venv, training=training, **saved["options"])
    normalizer.norm_reward &= training
    shapes = {key: moments.mean.shape for key, moments in observation_moments(normalizer).items()}
    expected = {key: np.shape(moments["mean"]) for key, moments in saved["observations"].items()}
    if shapes != expected:
        raise ValueError(
            f"The saved normaliser is for observations of shape {expected.get('', expected)}, "
            f"but the env's have {shapes.get('', shapes)}"
        )
    vars(normalizer).update(_statistics(saved))
    return normalizer


def detached_normalizer(saved: dict[str, Any]) -> VecNormalize:
    """A frozen normaliser that wraps no env, in the state in which unpickling leaves one."""
    normalizer = VecNormalize.__new__(VecNormalize)
    vars(normalizer).update(
        saved["options"], **_statistics(saved), training=False, venv=None, class_attributes={}, returns=None
    )
    return normalizer


def _describe(moments: RunningMeanStd) -> dict[str, Any]:
    return {"mean": moments.mean.tolist(), "var": moments.var.tolist(), "count": float(moments.count)}


def _rebuild(saved: dict[str, Any]) -> RunningMeanStd:
    moments = RunningMeanStd(saved["count"])
    moments.mean, moments.var = np.array(saved["mean"], np.float64), np.array(saved["var"], np.float64)
    return moments


def _statistics(saved: dict[str, Any]) -> dict[str, Any]:
    observations = {key: _rebuild(moments) for key, moments in saved["observations"].items()}
    return {"obs_rms": observations.get("", observations), "ret_rms": _rebuild(saved["returns"])}
