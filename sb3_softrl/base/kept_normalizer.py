"""Keeping a model together with the ``VecNormalize`` statistics that it was trained under."""

import gc
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations, arrays_of
from sb3_softrl.common.vec_normalize import (
    describe_normalizer,
    detached_normalizer,
    fits,
    observation_moments,
    restore_normalizer,
)


class KeptNormalizer:
    """The statistics of the model's env, or else those from its file or from the last of its envs that had any."""

    def __init__(self) -> None:
        self._live: VecNormalize | None = None
        self._kept: VecNormalize | None = None
        # Whether the program is known to normalise what it gives to `predict`.
        self._normalizes = False

    @property
    def current(self) -> VecNormalize | None:
        return self._kept if self._live is None else self._live

    @property
    def is_detached(self) -> bool:
        """Whether the networks expect normalised observations, which no env of the model's gives."""
        return self._kept is not None and self._kept.norm_obs and not (self._live is not None and self._live.norm_obs)

    def follow(self, live: VecNormalize | None) -> None:
        """Take note of the ``VecNormalize`` of the model's env. One that has seen nothing yet gets the statistics."""
        if live is not self._live and self._live is not None:
            self._kept, self._normalizes = detached_normalizer(describe_normalizer(self._live)), False  # type: ignore[arg-type]
        if live is not None and self._kept is not None and live.ret_rms.count < 1 <= self._kept.ret_rms.count:
            kept = detached_normalizer(describe_normalizer(self._kept))  # type: ignore[arg-type]
            if observation_moments(live).keys() == observation_moments(kept).keys() and fits(
                kept, live.observation_space
            ):
                live.obs_rms, live.ret_rms = kept.obs_rms, kept.ret_rms
        self._live = live

    def begin_learning(self) -> None:
        if self.is_detached:
            raise ValueError(
                "This model was trained on observations that VecNormalize had normalised, but its env gives raw ones. "
                "Call model.set_env(model.restore_normalizer(env, training=True)) first."
            )
        self._kept = None

    def state(self) -> dict[str, Any] | None:
        saved = describe_normalizer(self.current)
        for moments in [] if saved is None else [saved["returns"], *saved["observations"].values()]:
            if not np.isfinite([moments["mean"], moments["var"]]).all():
                raise NonFiniteError("VecNormalize's statistics are not finite, so the model was not saved")
        return saved

    def restore(self, state: dict[str, Any] | None) -> None:
        self._kept = None if state is None else detached_normalizer(state)

    def wrap(self, venv: VecEnv, training: bool) -> VecNormalize:
        if (saved := describe_normalizer(self.current)) is None:
            raise ValueError("This model was not trained under VecNormalize, so it has no statistics to restore")
        if unwrap_vec_normalize(venv) is not None:
            raise ValueError("venv is already wrapped in a VecNormalize; pass the env inside it")
        self._normalizes = True
        return restore_normalizer(venv, saved, training)

    def require_normalized(self, observations: Observations) -> None:
        """Raise unless it is known where the observations come from. Numbers alone cannot tell raw from normalised.

        It is known if the program has restored the statistics, or passes on what some ``VecNormalize`` has just given.
        """
        if self._normalizes or not self.is_detached:
            return
        running = (one for one in gc.get_objects() if issubclass(type(one), VecNormalize) and vars(one).get("venv"))
        self._normalizes = any(_has_given(one, observations) for one in running)
        if not self._normalizes:
            raise ValueError(
                "This model was trained under VecNormalize, and cannot tell whether these observations are raw. If "
                "they are, load it with raw_observations=True, and it normalises them. If they are normalised already, "
                "load it with raw_observations=False."
            )


def _has_given(normalizer: VecNormalize, observations: Observations) -> bool:
    """Whether the first observation is, or under a frame stack holds, the numbers of one of its latest."""
    latest = vars(normalizer).get("old_obs")
    if not normalizer.norm_obs or latest is None or isinstance(latest, dict) != isinstance(observations, dict):
        return False
    given, key = normalizer.normalize_obs(latest), next(iter(observation_moments(normalizer)), "")
    if key and key not in observations:
        return False
    asked, rows = (arrays_of(one[key] if key else one)[0] for one in (observations, given))
    return bool(np.isin(rows.reshape(len(rows), -1), asked[0]).all(axis=1).any())
