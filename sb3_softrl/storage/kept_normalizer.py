"""Keeping a model together with the statistics that its observations were normalised with."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations
from sb3_softrl.common.vec_normalize import (
    describe_normalizer,
    detached_normalizer,
    observation_moments,
    restore_normalizer,
)

_ADVICE = "Wrap the env with model.restore_normalizer(env)."


class KeptNormalizer:
    """The statistics from a model's file, or from the last of its envs that had any.

    In each method, ``live`` is the ``VecNormalize`` of the model's present env, if it has one.
    """

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._kept = None if saved is None else detached_normalizer(saved)
        self._restored = False

    def current(self, live: VecNormalize | None) -> VecNormalize | None:
        """What the model's observations are normalised with."""
        return self._kept if live is None else live

    def keep(self, live: VecNormalize | None) -> None:
        """Take a copy of the statistics, before their env is replaced."""
        if (saved := describe_normalizer(live)) is not None:
            self._kept = detached_normalizer(saved)

    def forget(self) -> None:
        self._kept = None

    def to_save(self, live: VecNormalize | None) -> dict[str, Any] | None:
        saved = describe_normalizer(self.current(live))
        for moments in [] if saved is None else [saved["returns"], *saved["observations"].values()]:
            if not np.isfinite([moments["mean"], moments["var"]]).all():
                raise NonFiniteError("VecNormalize's statistics are not finite, so the model was not saved")
        return saved

    def restore(self, live: VecNormalize | None, venv: VecEnv, training: bool) -> VecNormalize:
        saved = describe_normalizer(self.current(live))
        if saved is None:
            raise ValueError("This model was not trained under VecNormalize, so it has no statistics to restore")
        if unwrap_vec_normalize(venv) is not None:
            raise ValueError("venv is already wrapped in a VecNormalize; pass the env inside it")
        self._restored = True
        return restore_normalizer(venv, saved, training)

    def doubts_about_env(self, live: VecNormalize | None) -> Iterator[str]:
        """Warnings for an env that does not show the model observations as training did."""
        if self._kept is None or not self._kept.norm_obs:
            return
        if live is None or not live.norm_obs:
            yield f"This model was trained on normalised observations, but env gives raw ones. {_ADVICE}"
        elif live.ret_rms.count < 1 <= self._kept.ret_rms.count:
            yield f"env has a new VecNormalize, without the statistics of this model's training. {_ADVICE}"

    def doubts_about(self, live: VecNormalize | None, observations: Observations) -> Iterator[str]:
        """Warnings for observations that are raw, or may be."""
        statistics = self.current(live)
        if statistics is None or not statistics.norm_obs:
            return
        if live is None and not self._restored:
            yield (
                "This model was trained on normalised observations, and its statistics have not been restored. "
                f"Unless you normalise them yourself, its actions will be wrong. {_ADVICE}"
            )
        for key in observation_moments(statistics):
            if np.abs(observations[key] if key else observations).max() > statistics.clip_obs * 1.001:
                yield (
                    f"An observation exceeds clip_obs={statistics.clip_obs:g}, so it is raw, but this model was "
                    f"trained on normalised ones. {_ADVICE}"
                )
