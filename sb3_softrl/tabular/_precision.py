"""How well demonstrations pin down the parameters of a fit."""

import numpy as np
from scipy import stats

from sb3_softrl.tabular._population import Population
from sb3_softrl.tabular._search import Maximum, escapes, whiten


class Precision:
    """Three covariances of the p parameters. They leave out the directions that the data do not determine."""

    def __init__(self, population: Population, maximum: Maximum) -> None:
        curvature = population.curvature(maximum.point)
        self._scores, self._counts = curvature.scores, curvature.counts
        basis, flat = whiten(curvature.information, population.n_steps)
        #: The number of parameters that change the policies.
        self.rank = basis.shape[1]
        values, vectors = np.linalg.eigh(basis.T @ (curvature.negative_hessian + np.diag(population.penalty)) @ basis)
        basis, curved = basis @ vectors, values > 1e-6
        escaping = escapes(population, maximum, curvature)
        #: Columns that span the directions that are not determined.
        self.loose = np.hstack([escaping, flat, basis[:, ~curved]])
        self.loose /= np.abs(self.loose).max(axis=0, initial=0)

        sizes = np.sqrt(np.diag(curvature.information if maximum.reference is None else maximum.reference).clip(min=0))
        sizes[sizes <= 1e-9 * np.sqrt(population.n_steps)] = 1
        #: The parameters that have no finite best value, and all that are not determined.
        self.infinite, self.undetermined = (_moved(one * sizes[:, None]) for one in (escaping, self.loose))

        basis = basis[:, curved] / np.sqrt(values[curved])
        self.hessian = basis @ basis.T
        scores = self._scores @ basis
        products = (scores.T * self._counts.sum(axis=0)) @ scores
        self.outer_product = basis @ np.linalg.pinv(products, hermitian=True) @ basis.T

        influences = self._counts @ scores @ basis.T
        influences, n = influences - influences.mean(axis=0), len(influences)
        clustered = influences.T @ influences * n / max(n - 1, 1)
        #: The parameters in which the episodes show no spread, as when only one bears on them. They get the Hessian's.
        self.unclustered = (np.diag(clustered) <= 1e-6 * np.diag(self.hessian)) & ~self.undetermined
        self.clustered = clustered + self.hessian * np.outer(self.unclustered, self.unclustered)

    def errors(self, covariance: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Of the quantities whose gradients are the rows of ``slopes``."""
        variances = ((slopes @ covariance) * slopes).sum(axis=1).clip(min=0)
        return np.where((slopes != 0) @ self.undetermined, np.inf, np.sqrt(variances))

    def axes(self) -> np.ndarray:
        """Rows whose outer products add up to the clustered covariance."""
        sizes = np.sqrt(np.diag(self.clustered)).clip(min=1e-150)
        values, vectors = np.linalg.eigh(self.clustered / np.outer(sizes, sizes))
        return (vectors * np.sqrt(values.clip(min=0))).T[values > 1e-14] * sizes

    def reach(self, slope: np.ndarray) -> float:
        """How many clustered errors a 95% interval extends to each side, for the quantity with this gradient.

        The fit absorbs part of each episode's gradient, so the clustered variance is too small, and with few episodes
        it is noisy. Its mean and its degrees of freedom (Satterthwaite's) follow from each episode's part of the
        information. For G equal episodes this is Student's t with G − 1 degrees of freedom.
        """
        direction, n = self.outer_product @ slope, self._counts.shape[0]
        pulls = self._counts @ (self._scores * (self._scores @ direction)[:, None])
        # What is left of the episodes' gradients has the covariance diag(parts) − pulls·outer_product·pullsᵀ.
        parts, solved = pulls @ direction, pulls @ self.outer_product
        absorbed, shared = (solved * pulls).sum(axis=1), solved.T @ pulls
        mean, square = (parts - absorbed).sum(), parts @ (parts - 2 * absorbed) + (shared * shared.T).sum()
        if self.unclustered[slope != 0].all() or mean <= 1e-6 * parts.sum():
            return float(stats.norm.ppf(0.975))
        return float(stats.t.ppf(0.975, max(mean**2 / square, 1)) * np.sqrt(parts.sum() / mean * (n - 1) / n))


def _moved(directions: np.ndarray) -> np.ndarray:
    return (np.abs(directions) > 1e-4 * np.abs(directions).max(axis=0, initial=0)).any(axis=1)
