"""The class methods of ``LogisticMixture``, in kernels."""

import numpy as np

from sb3_softrl.engines.fast.columns import plain
from sb3_softrl.engines.fast.kernels import compiling, mixture  # noqa: F401


def _room(params: np.ndarray, n_actions: int) -> tuple[np.ndarray, np.ndarray]:
    _, count, width = params.shape
    return np.empty((4, count, width // 2), np.float32), np.empty((count + 1, n_actions))


def propose(params: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    shape = len(params), points.shape[1], params.shape[2] // 2
    actions, log_probs = np.empty(shape, np.float32), np.empty(shape[:2])
    compiling.load().propose(plain(params, 3), plain(points, 3), actions, log_probs, *_room(params, shape[1]))
    return actions, log_probs


def cross_entropy(params: np.ndarray, actions: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    arrays, slopes = (plain(params, 3), plain(actions, 3), plain(weights, 2)), np.empty(params.shape, np.float32)
    return compiling.load().mixture_slopes(*arrays, slopes, *_room(params, weights.shape[1])), slopes
