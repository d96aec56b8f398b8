"""The tuner against the answers that enumeration gives."""

from itertools import product

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose

from sb3_softrl.estimators import score_function_loss
from tests.finetune import toy
from tests.finetune.toy import WholeWords, Words, learn, logged, optimum, probabilities, total_variation

START = probabilities(Words())


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (Words, {}),
        (Words, {"n_epochs": 4}),
        (Words, {"n_epochs": 4, "clip_range": 0.2, "kl_coef": 0, "kl_target": None}),
        (WholeWords, {"n_epochs": 2}),
    ],
    ids=["fresh", "reused", "clipped", "one log_prob per word"],
)
def test_it_ends_at_the_prior_times_the_exponentiated_score(model, settings):
    tuner = learn(toy.tuner(model(), learning_rate="lin_0.08", **settings), 120)
    assert total_variation(START, optimum(START, 0.5)) > 0.4
    assert total_variation(probabilities(tuner.sampler), optimum(START, 0.5)) < 0.02


def test_a_given_prior_takes_the_place_of_the_start():
    prior = Words(seed=1)
    best = optimum(probabilities(prior), 1.0)
    tuner = learn(toy.tuner(prior=prior, temperature=1.0, learning_rate="lin_0.1"), 120)
    assert total_variation(probabilities(tuner.sampler), best) < 0.02 < total_variation(optimum(START, 1.0), best) / 5
    assert th.equal(prior.logits, Words(seed=1).logits)


def test_without_a_temperature_it_ends_at_the_best_score():
    tuner = learn(toy.tuner(temperature=0, learning_rate=0.2), 100)
    assert_allclose((probabilities(tuner.sampler) * toy.SCORES).sum(axis=1), toy.SCORES.max(axis=1), atol=0.03)


def gradients(tuner):
    """The list that gets the gradient of each of the tuner's Adam steps."""
    found = []
    tuner._learner.optimizer.register_step_pre_hook(lambda *_: found.append(tuner.sampler.logits.grad.clone()))
    return found


def test_the_expected_gradient_is_that_of_the_objective():
    """The mean over every group of two words that could be drawn."""
    sampler, prior, expected = Words(), Words(seed=1), 0
    tuner = toy.tuner(sampler, prior=prior, group_size=2, batch_size=1, max_grad_norm=np.inf)
    tuner._check_log_prob = lambda _: None  # The draws are chosen.
    found, start = gradients(tuner), sampler.logits.detach().clone()
    for i, j in product(range(len(toy.WORDS)), repeat=2):
        sampler.logits.data.copy_(start)
        sampler.sample = lambda _, pair=(toy.WORDS[i], toy.WORDS[j]): list(pair)
        tuner.learn([0], 1, progress_bar=False)
        expected = expected + START[0, i] * START[0, j] * found[-1]

    p = toy.table(start.requires_grad_())[0]
    objective = p @ (th.tensor(toy.SCORES[0]) - 0.5 * (p / toy.table(prior.logits.detach())[0]).log())
    assert_allclose(expected, -th.autograd.grad(objective, start)[0], atol=1e-12)


def recording(seen):
    def score(inputs, words):
        seen.append((inputs, words))
        return toy.score(inputs, words)

    return score


def test_a_first_step_is_that_of_score_function_loss_and_is_clipped():
    seen, reference = [], Words().eval()
    tuner = toy.tuner(score=recording(seen), max_grad_norm=0.01)
    found = gradients(tuner)
    learn(tuner, 1)
    score_function_loss(
        reference.log_prob(*seen[0]).sum(1).view(4, 8), np.reshape(toy.score(*seen[0]), (4, 8))
    ).backward()
    assert_allclose(found[0], 0.01 * reference.logits.grad / reference.logits.grad.norm(), rtol=1e-4, atol=1e-12)


def test_the_logs_are_those_of_the_batch():
    seen, prior = [], Words(seed=1)
    tuner = learn(toy.tuner(score=recording(seen), prior=prior, n_epochs=2, batch_size=2), 1)
    ((inputs, words),) = seen
    cells = inputs, [toy.WORDS.index(word) for word in words]
    weights = probabilities(tuner.sampler)[cells] / START[cells]
    old, new = Words().logits.detach().softmax(-1), tuner.sampler.logits.detach().softmax(-1)
    tokens = [(x, toy.PREFIXES[w[:t]], w[t]) for x, w in zip(inputs, words, strict=True) for t in range(len(w))]
    ratios = np.array([new[token] / old[token] for token in tokens])
    groups = toy.SCORES[cells].reshape(2, 8)
    assert tuner.history[0] == pytest.approx(
        {
            "train/score": toy.SCORES[cells].mean(),
            "train/prior_kl": np.log(START / probabilities(prior))[cells].mean(),
            "train/length": len(tokens) / 16,
            "train/score_spread": (8 / 7 * (groups - groups.mean(axis=1, keepdims=True))).std(),
            "train/kl": (ratios - 1 - np.log(ratios)).mean(),
            "train/effective_sample_size": weights.sum() ** 2 / (weights**2).sum(),
            "train/temperature": 0.5,
            "train/kl_coef": 1,
            "train/learning_rate": 0.05,
        }
    )


@pytest.mark.parametrize("start", [0.05, 5.0])
def test_the_temperature_finds_a_target_kl_from_either_side(start):
    tuner = learn(toy.tuner(temperature=start, target_prior_kl=0.3), 300)
    assert logged(tuner, "prior_kl")[-100:].mean() == pytest.approx(0.3, rel=0.1)
    temperature = np.exp(np.log(logged(tuner, "temperature")[-100:]).mean())
    assert toy.kl(optimum(START, temperature), START) == pytest.approx(0.3, rel=0.25)


def test_the_temperature_does_not_run_away_while_a_slow_learner_catches_up():
    tuner = learn(toy.tuner(temperature=0.05, target_prior_kl=1.0, learning_rate=0.003), 120)
    assert logged(tuner, "prior_kl")[-20:].mean() < 0.2
    assert logged(tuner, "temperature").min() > 0.025


def test_reused_samples_are_ahead_at_equal_calls_to_the_score():
    for seed in range(3):
        fresh, reused = (learn(toy.tuner(n_epochs=n, learning_rate=0.02, seed=seed), 15) for n in (1, 4))
        gaps = [toy.kl(probabilities(tuner.sampler), optimum(START, 0.5)) for tuner in (fresh, reused)]
        assert gaps[1] < gaps[0] / 2


@pytest.mark.parametrize("brake", [{"kl_coef": 30}, {"clip_range": 0.02}])
def test_the_kl_penalty_and_the_clip_each_shorten_a_step(brake):
    free = {"n_epochs": 30, "learning_rate": 0.01, "temperature": 0, "kl_coef": 0, "kl_target": None}
    kls = [logged(learn(toy.tuner(**settings), 1), "kl")[0] for settings in (free, free | brake)]
    assert kls[1] < kls[0] / 4


def test_the_kl_coef_is_steered_to_the_kl_target():
    tuner = learn(toy.tuner(n_epochs=20, learning_rate=0.003, kl_target=1e-4, kl_coef=0.1), 16)
    kls = logged(tuner, "kl")
    assert kls[0] > 1e-3
    assert kls[-6:].mean() == pytest.approx(1e-4, rel=0.6)


def test_the_units_of_the_score_do_not_matter():
    def run(unit):
        score = lambda *batch: unit * (np.array(toy.score(*batch)) + 1000)  # noqa: E731
        return learn(toy.tuner(score=score, temperature=0.5 * unit, n_epochs=3, max_grad_norm=np.inf), 5).sampler.logits

    assert_allclose(run(1).detach(), run(1e4).detach(), atol=1e-3)


@pytest.mark.parametrize("size", [1, 5, 32])
def test_micro_batches_bound_each_call_and_leave_the_step_as_it_is(size):
    class Counting(Words):
        def log_prob(self, inputs, outputs):
            assert len(inputs) <= size
            return super().log_prob(inputs, outputs)

    whole = learn(toy.tuner(n_epochs=2), 3)
    split = learn(toy.tuner(Counting(), n_epochs=2, micro_batch_size=size), 3)
    assert_allclose(split.sampler.logits.detach(), whole.sampler.logits.detach(), atol=1e-8)
    assert split.history[-1] == pytest.approx(whole.history[-1])


@pytest.mark.parametrize("size", [None, 20])
def test_a_step_needs_one_pass_of_each_model_and_a_quarter_to_measure_it(size):
    rows = []

    class Counting(Words):
        def log_prob(self, inputs, outputs):
            rows.append(len(inputs))
            return super().log_prob(inputs, outputs)

    tuner = learn(toy.tuner(Counting(), batch_size=16, micro_batch_size=size), 1)
    rows.clear()
    learn(tuner, 1)
    assert sum(rows) == 2.25 * 128


def test_a_quarter_of_a_large_batch_gives_the_kl_of_the_step():
    tuner = learn(toy.tuner(batch_size=500), 1)
    exact = toy.kl(START, probabilities(tuner.sampler)) / (START @ list(map(len, toy.WORDS))).mean()
    assert logged(tuner, "kl")[0] == pytest.approx(exact, rel=0.1)


def test_a_token_that_the_model_is_sure_of_is_not_taken_for_padding():
    model = Words()
    tuner = toy.tuner(model)
    with th.no_grad():
        model.logits[..., 0] = 100
    assert tuner.evaluate(toy.INPUTS)["length"] == logged(learn(tuner, 1), "length")[0] == toy.LENGTH
