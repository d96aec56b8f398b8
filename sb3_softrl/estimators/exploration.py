"""Advantages that make a policy gradient explore."""

import numpy as np

from sb3_softrl.estimators.returns import discounted_sums


def novelty_advantages(features: np.ndarray, ends: np.ndarray, decay: float) -> np.ndarray:
    """How much further from the rollout's mean each step leads, measured in each feature's own deviation.

    For a one-hot state that distance is about ``1/√(the state's share of the steps)``.

    :param features: (T, N, F).
    :param ends: (T, N); True at an episode's last step.
    :param decay: The weight of each later step's gain, beside that of the step before it.
    """
    gaps = features - features.mean(axis=(0, 1), dtype=np.float64)
    variances = np.square(gaps).mean(axis=(0, 1))
    distances = np.sqrt((np.square(gaps) / np.where(variances, variances, 1)).sum(axis=2))
    gains = np.diff(distances, axis=0, append=distances[-1:]) * ~ends
    return discounted_sums(gains, decay * ~ends)


def barrier_advantages(log_probs: np.ndarray, n_allowed: np.ndarray) -> np.ndarray:
    """``uniform/π − 1`` of the actions taken, whose policy gradient is that of ``−KL(uniform‖π)``.

    An entropy bonus lets an action's probability fall exponentially with its cost. This log barrier (Agarwal et al.
    2021) lets it fall only in proportion, so an action that is bad in most states is still tried in the others.
    """
    return np.exp(-log_probs.astype(np.float64)) / n_allowed - 1
