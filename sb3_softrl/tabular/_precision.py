"""How well demonstrations pin down the weights of a reward."""

import warnings
from collections.abc import Sequence

import numpy as np

from sb3_softrl.tabular._likelihood import Information


class Precision:
    """
    :param units: The size of each weight at which its feature changes a log-probability by about 1.
    :param n_steps: The number of demonstrated steps.
    """

    def __init__(self, information: Information, units: np.ndarray, n_steps: float) -> None:
        self.information = information
        values, vectors = np.linalg.eigh(information.expected * np.outer(units, units))
        flat = values < max(1e-14 * n_steps, 1e-12 * values.max())
        #: The weights that can change, alone or together, with no effect on any demonstrated state's policy.
        self.unidentified = np.linalg.norm(vectors[:, flat], axis=1) > 1e-4
        self._basis = vectors[:, ~flat] * units[:, None]

    def covariance(self, information: np.ndarray) -> np.ndarray:
        return self._basis @ np.linalg.pinv(self._basis.T @ information @ self._basis, hermitian=True) @ self._basis.T

    def errors(self, information: np.ndarray) -> np.ndarray:
        variances = np.diag(self.covariance(information))
        return np.where(self.unidentified | (variances <= 0), np.inf, np.sqrt(np.abs(variances)))

    def warn(self, names: Sequence[str], weights: np.ndarray, l2: float) -> None:
        if self.unidentified.any():
            free = ", ".join(repr(names[index]) for index in np.flatnonzero(self.unidentified)[:10])
            warnings.warn(
                f"The weights of {free} are not identified: they can change with no effect on the demonstrated "
                "choices. Drop a feature that is constant, or a sum of others, or never at stake.",
                RuntimeWarning,
                stacklevel=3,
            )
        # One step of Newton's method, from this fit towards the one without the penalty.
        shifts = self.covariance(self.information.observed) @ (l2 * weights)
        in_errors = np.abs(shifts) / self.errors(self.information.observed)
        moved = (in_errors > 0.25) | ((in_errors > 0.1) & (np.abs(shifts) > 0.05 * np.abs(weights)))
        if moved.any():
            worst = int((in_errors * moved).argmax())
            warnings.warn(
                f"l2={l2:g} is moving the weights: that of {names[worst]!r} is {weights[worst]:.3g}, and without the "
                f"penalty it would be about {weights[worst] + shifts[worst]:.3g} or beyond, {in_errors[worst]:.2g} "
                "standard errors away. The penalty depends on the features' units. Pass l2=0, or rescale them.",
                RuntimeWarning,
                stacklevel=3,
            )
