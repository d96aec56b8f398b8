"""Keeping a model together with the statistics that its observations were normalised with."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.common.observations import Observations
from sb3_softrl.storage import normalizer

_ADVICE = "Wrap the env with model.restore_normalizer(env)."


class NormalizedAlgorithm(BaseAlgorithm):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # The statistics from the file, or from the last env that had any.
        self._saved_normalizer: dict[str, Any] | None = None
        self._detached_normalizer: VecNormalize | None = None
        self._normalizer_restored = False
        self._warned: set[str] = set()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_detached_normalizer", "_normalizer_restored", "_warned"]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    @property
    def has_normalizer(self) -> bool:
        """Whether the model was trained under ``VecNormalize``."""
        return self._normalizer() is not None

    def restore_normalizer(self, venv: GymEnv, training: bool = False) -> VecNormalize:
        """Wrap an env in a ``VecNormalize`` with the options and statistics that the model was trained with.

        :param venv: A VecEnv, or a single Gymnasium env.
        :param training: Go on updating the statistics, and normalise rewards as in training. For more learning.
        """
        saved = normalizer.describe_normalizer(self._normalizer())
        if saved is None:
            raise ValueError("This model was not trained under VecNormalize, so it has no statistics to restore")
        vectorized = venv if isinstance(venv, VecEnv) else self._wrap_env(venv)
        if unwrap_vec_normalize(vectorized) is not None:
            raise ValueError("venv is already wrapped in a VecNormalize; pass the env inside it")
        self._normalizer_restored = True
        return normalizer.restore_normalizer(vectorized, saved, training)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        self._saved_normalizer = normalizer.describe_normalizer(self._normalizer())
        self._detached_normalizer = None
        super().set_env(env, force_reset)
        self._check_env_normalizer()

    def _normalizer(self) -> VecNormalize | None:
        """The statistics that this model's observations are normalised with."""
        if self._vec_normalize_env is not None or self._saved_normalizer is None:
            return self._vec_normalize_env
        if self._detached_normalizer is None:
            self._detached_normalizer = normalizer.detached_normalizer(self._saved_normalizer)
        return self._detached_normalizer

    def _normalizer_to_save(self) -> dict[str, Any] | None:
        saved = normalizer.describe_normalizer(self._normalizer())
        for moments in [] if saved is None else [saved["returns"], *saved["observations"].values()]:
            if not np.isfinite([moments["mean"], moments["var"]]).all():
                raise NonFiniteError("VecNormalize's statistics are not finite, so the model was not saved")
        return saved

    def _check_env_normalizer(self) -> None:
        """Warn if the model has been given an env that does not show it observations as training did."""
        saved, live = self._saved_normalizer, self._vec_normalize_env
        if self.env is None or saved is None or not saved["observations"]:
            return
        if live is None or not live.norm_obs:
            self._warn_once(f"This model was trained on normalised observations, but env gives raw ones. {_ADVICE}")
        elif live.ret_rms.count < 1 <= saved["returns"]["count"]:
            self._warn_once(f"env has a new VecNormalize, without the statistics of this model's training. {_ADVICE}")

    def _check_normalized(self, observations: Observations) -> None:
        """Warn if the model is asked about observations that are raw, or may be."""
        statistics = self._normalizer()
        if statistics is None or not statistics.norm_obs:
            return
        if self._vec_normalize_env is None and not self._normalizer_restored:
            self._warn_once(
                "This model was trained on normalised observations, and its statistics have not been restored. "
                f"Unless you normalise them yourself, its actions will be wrong. {_ADVICE}"
            )
        for key in normalizer.observation_moments(statistics):
            if np.abs(observations[key] if key else observations).max() > statistics.clip_obs * 1.001:
                self._warn_once(
                    f"An observation exceeds clip_obs={statistics.clip_obs:g}, so it is raw, but this model was "
                    f"trained on normalised ones. {_ADVICE}"
                )

    def _forget_unused_normalizer(self) -> None:
        """Learning on an env with no VecNormalize leaves a model that the old statistics no longer fit."""
        if self._vec_normalize_env is None:
            self._saved_normalizer = self._detached_normalizer = None
