"""The automatic rate and temperature, and several scores."""

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose

from sb3_softrl import LearningWarning
from tests.finetune import toy
from tests.finetune.toy import AUTO, Words, learn, logged, probabilities


class Geared(Words):
    """A weight moves the logits ``gear`` times as far, so the right rate is ``gear`` times smaller."""

    def __init__(self, gear):
        super().__init__()
        self.logits.data /= gear
        self.dropout.register_forward_hook(lambda _, __, logits: gear * logits)


@pytest.mark.parametrize("gear", [1, 1000])
def test_the_rate_finds_the_kl_target_from_below(gear):
    tuner = learn(toy.tuner(Geared(gear), kl_target=1e-4, **AUTO), 30)
    assert logged(tuner, "learning_rate")[0] == 1e-6 and logged(tuner, "kl").max() < 3e-4
    assert logged(tuner, "kl")[-15:].mean() == pytest.approx(1e-4, rel=0.3)


def test_the_defaults_end_near_the_optimum_of_the_temperature_that_they_chose():
    tuner = learn(toy.tuner(**AUTO), 100)
    spreads, temperature = logged(tuner, "score_spread"), logged(tuner, "temperature")[-1]
    assert temperature == pytest.approx(0.1 * np.median(spreads[spreads > 0]))
    best = toy.optimum(probabilities(Words()), temperature)
    assert toy.total_variation(probabilities(tuner.sampler), best) < 0.1


@pytest.mark.parametrize("settings", [{}, {"target_prior_kl": 0.1, "n_epochs": 2}])
def test_the_defaults_do_the_same_in_any_unit(settings):
    def run(unit):
        score = lambda *batch: unit * (np.array(toy.score(*batch)) + 1000)  # noqa: E731
        return learn(toy.tuner(score=score, **AUTO, **settings), 15).sampler.logits.detach()

    assert (run(1) - Words().logits).abs().max() > 0.2
    assert_allclose(run(1e-9), run(1e9), atol=1e-5)


def test_the_rate_waits_for_a_score_that_differs():
    tuner = learn(toy.tuner(score=lambda inputs, _: [0.1] * len(inputs), **AUTO), 15)
    assert set(logged(tuner, "learning_rate")) == {1e-6} and th.equal(tuner.sampler.logits, Words().logits)


def test_one_wild_score_does_not_set_the_temperature():
    tuner = learn(toy.tuner(**AUTO), 10)
    tuner.score = lambda *batch: [-1e9, *toy.score(*batch)[1:]]
    assert logged(learn(tuner, 1), "temperature")[-1] == pytest.approx(logged(tuner, "temperature")[-2], rel=0.1)


@pytest.mark.parametrize(
    "score",
    [
        lambda prompts, completions: toy.score(prompts, completions),
        lambda x, y, **_: toy.score(x, y),
        lambda completions, prompts: toy.score(prompts, completions),
        lambda prompts, completions, trainer_state: toy.score(prompts, completions),
        lambda completion_ids, **others: toy.score(others["prompts"], others["completions"]),
        lambda **others: toy.score(others["prompts"], others["completions"]),
    ],
)
def test_a_score_gets_what_its_parameters_name(score):
    assert learn(toy.tuner(score=score), 1).history == learn(toy.tuner(), 1).history


def test_a_score_that_never_judges_is_warned_of():
    with pytest.warns(LearningWarning, match="the score 'idle' has given only None"):
        learn(toy.tuner(score={"busy": toy.score, "idle": lambda inputs, _: [None] * len(inputs)}), 20)


def length(_, words):
    return [len(word) for word in words]


@pytest.mark.parametrize(
    ("scores", "weights"), [({"score": toy.score, "length": length}, {"length": -2}), ([toy.score, length], [1, -2])]
)
def test_several_scores_are_weighted_and_logged(scores, weights):
    several = learn(toy.tuner(score=scores, score_weights=weights), 3)
    summed = learn(toy.tuner(score=lambda *batch: np.array(toy.score(*batch)) - 2 * np.array(length(*batch))), 3)
    assert_allclose(several.sampler.logits.detach(), summed.sampler.logits.detach())
    assert_allclose(logged(several, "score"), logged(summed, "score"))
    assert_allclose(logged(several, "score/length"), logged(summed, "length"))
    assert set(several.evaluate([0])) == {"score", "prior_kl", "length", "score/score", "score/length"}


@pytest.mark.parametrize("offset", [-100, 100])
def test_an_output_that_cannot_be_judged_neither_gains_nor_loses(offset):
    def partial(inputs, words):
        return [None if x == 1 or word[0] == 0 else offset for x, word in zip(inputs, words, strict=True)]

    both = learn(toy.tuner(score=[toy.score, partial]), 3)
    assert_allclose(both.sampler.logits.detach(), learn(toy.tuner(), 3).sampler.logits.detach(), atol=1e-6)
    assert set(logged(both, "score/partial")) == {offset}
    assert np.isnan(both.evaluate([1])["score/partial"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"score": [length, length]}, "the same name"),
        ({"score": [length], "score_weights": {"lenght": 1}}, r"among the scores' names \['length'\]"),
        ({"score": [length], "score_weights": [1, 2]}, "a list of 1"),
        ({"score": [length], "score_weights": [np.nan]}, "a finite number"),
    ],
)
def test_bad_scores_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        toy.tuner(**settings)
