import numpy as np
import pytest
import torch as th
from scipy.special import logsumexp
from torch import distributions as td

from sb3_softrl import objectives


def draw(*shape):
    return th.tensor(np.random.default_rng(sum(shape)).normal(size=shape))


def test_the_kls_are_torchs():
    old, new = draw(2, 5, 3)
    expected = td.kl_divergence(td.Categorical(logits=old), td.Categorical(logits=new))
    np.testing.assert_allclose(objectives.categorical_kl(old, new), expected)
    old_mean, old_log_std, mean, log_std = draw(4, 5, 3)
    expected = td.kl_divergence(td.Normal(old_mean, old_log_std.exp()), td.Normal(mean, log_std.exp())).sum(dim=1)
    np.testing.assert_allclose(objectives.gaussian_kl(old_mean, old_log_std, mean, log_std), expected)


def test_the_sampled_kl_has_the_exact_one_as_its_mean():
    old, new = draw(2, 4).log_softmax(dim=1)
    assert old.exp() @ objectives.sampled_kl(new, old) == pytest.approx(old.exp() @ (old - new))


def test_the_surrogate_is_pessimistic_and_stops_its_gradient_where_it_clips():
    log_probs = th.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    gains = objectives.surrogate(log_probs, th.zeros(5), th.tensor([2.0, -2, 2, -2, 2]), clip_range=0.2)
    np.testing.assert_allclose(gains.detach(), [2.4, -3, 1, -1.6, 2.2], rtol=1e-6)
    np.testing.assert_allclose(th.autograd.grad(gains.sum(), log_probs)[0], [0, -3, 1, 0, 2.2], rtol=1e-6)


def test_a_clipped_value_counts_as_near_the_old_one():
    values, returns = th.tensor([3.0, 1.2]), th.tensor([4.0, 0.0])
    np.testing.assert_allclose(objectives.value_errors(values, returns), [1, 1.44], rtol=1e-6)
    np.testing.assert_allclose(objectives.value_errors(values, returns, th.ones(2), 0.5), [6.25, 1.44], rtol=1e-6)


def test_standardized():
    np.testing.assert_allclose(objectives.standardized(th.tensor([1.0, 3.0, 5.0])), [-1, 0, 1])
    assert objectives.standardized(th.tensor([7.0])) == 7


def test_the_soft_value_has_the_policy_as_its_gradient():
    q, prior = draw(5, 3).requires_grad_(), np.array([0.25, 0, 0.75])
    values = objectives.soft_value(q, 0.5, th.tensor(prior).log())
    np.testing.assert_allclose(values.detach(), 0.5 * logsumexp(q.detach() / 0.5, b=prior, axis=1))
    policy = prior * np.exp((q - values[:, None]).detach().numpy() / 0.5)
    np.testing.assert_allclose(th.autograd.grad(values.sum(), q)[0], policy)
    assert th.equal(objectives.soft_value(q, 0, th.tensor(prior).log()), q[:, [0, 2]].amax(dim=1))


def test_the_two_rules():
    assert [objectives.adapt_kl_coef(3.0, kl, target=0.01) for kl in (0.016, 0.014, 0.007, 0.006)] == [6, 3, 3, 1.5]
    assert [objectives.adapt_temperature(2.0, x) for x in (-0.5, 7)] == pytest.approx(2 * np.exp([-0.5, 1]))


def test_the_temperature_follows_the_kl_and_its_trend_and_falls_slowly_without_grip():
    cases = [(2, 2, 0), (1, 1, 1), (0.5, 0.5, 1), (1, 0.8, 1), (0.5, 0.5, 0.1), (99, 99, 1)]
    steered = [objectives.adapt_temperature_to_kl(1.0, kl, last, 1.0, grip) for kl, last, grip in cases]
    assert np.log(steered) == pytest.approx([0.05, 0, -0.025, 0.1, -0.005, 0.1])
