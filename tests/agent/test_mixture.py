import numpy as np
import pytest
import torch as th
from scipy import stats
from scipy.special import softmax

from sb3_softrl.agent.mixture import UNIFORM_SHARE, LogisticMixture, output_bounds
from sb3_softrl.engines.fast import proposals

LOGITS = np.array([0.5, -1.0, 0.0])
LOCATIONS = np.array([[-0.6, 1.0], [0.2, -0.3], [1.0, 0.0]])
SCALES = np.array([[0.05, 0.2], [2.0, 0.1], [0.1, 0.5]])
SHARES = (1 - UNIFORM_SHARE) * softmax(LOGITS)
LOGISTIC = stats.logistic(LOCATIONS, SCALES)
MASSES = LOGISTIC.cdf(1) - LOGISTIC.cdf(-1)


def mixture():
    return LogisticMixture(th.tensor(np.column_stack([LOGITS, LOCATIONS, np.log(SCALES)]))[None])


def test_the_density_is_scipys_logistic_truncated_and_mixed():
    actions = np.vstack([np.random.default_rng(0).uniform(-1, 1, (50, 2)), [[1, 1], [-1, 1]]])
    expected = (LOGISTIC.pdf(actions[:, None]) / MASSES).prod(axis=2) @ SHARES + UNIFORM_SHARE / 4
    np.testing.assert_allclose(mixture().log_prob(th.tensor(actions)[None])[0].exp(), expected, rtol=1e-6)


def test_samples_have_the_joint_distribution_of_that_density():
    rng = np.random.default_rng(0)
    samples = mixture().transform(th.tensor(rng.random((1, 100_000, 3))))[0].numpy()
    for corner in rng.uniform(-1, 1, (30, 2)):
        below = ((LOGISTIC.cdf(corner) - LOGISTIC.cdf(-1)) / MASSES).prod(axis=1)
        expected = below @ SHARES + UNIFORM_SHARE * np.prod((corner + 1) / 2)
        assert (samples <= corner).all(axis=1).mean() == pytest.approx(expected, abs=0.006)


def test_extreme_parameters_and_quantiles_stay_finite_and_in_the_box():
    low, high = map(th.tensor, output_bounds(2, 3))
    generator = th.Generator().manual_seed(0)
    params = th.where(th.rand(200, *low.shape, generator=generator) < 0.5, low, high).requires_grad_()
    points = th.tensor([0, 1e-9, 0.5, 1 - 1e-7, 1])[th.randint(5, (200, 30, 4), generator=generator)]
    actions = LogisticMixture(params).transform(points).detach()
    log_probs = LogisticMixture(params).log_prob(actions)
    log_probs.sum().backward()
    assert actions.abs().max() <= 1
    assert log_probs.isfinite().all() and params.grad.isfinite().all()
    assert log_probs.min() >= np.log(UNIFORM_SHARE / 8) - 1e-5


@pytest.mark.parametrize("size", [1, 3])
def test_the_kernels_draw_and_differentiate_as_the_formulas_do(size):
    rng, (low, high) = np.random.default_rng(0), output_bounds(4, size)
    params = rng.uniform(low - 0.5, high + 0.5, (9, *low.shape)).clip(low, high).astype(np.float32)
    points, weights = rng.random((9, 20, 1 + size), np.float32), rng.random((9, 20), np.float32)
    actions, log_probs = proposals.propose(params, points)
    np.testing.assert_allclose(actions, LogisticMixture(params).transform(points), atol=1e-4)
    np.testing.assert_allclose(log_probs, LogisticMixture(params).log_prob(actions), atol=1e-4)
    results = [np.append(*one.cross_entropy(params, actions, weights)[::-1]) for one in (proposals, LogisticMixture)]
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-3)
