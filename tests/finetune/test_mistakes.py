"""Mistakes that would otherwise go unnoticed."""

import pytest
import torch as th

from sb3_softrl import LearningWarning
from sb3_softrl.finetune import FineTuner


class Guesser(th.nn.Module):
    def __init__(self, log_prob=lambda right: right, distort=lambda logits: logits):
        super().__init__()
        self.logits, self.alter, self.distort = th.nn.Parameter(th.linspace(1, -1, 10).repeat(3, 1)), log_prob, distort

    def sample(self, inputs):
        return th.distributions.Categorical(logits=self.distort(self.logits[inputs])).sample()

    def log_prob(self, inputs, outputs):
        return self.alter(th.distributions.Categorical(logits=self.logits[inputs]).log_prob(outputs))


def tuned(score, sampler=None, steps=5):
    tuner = FineTuner(sampler or Guesser(), score, learning_rate=0.1, seed=0)
    return tuner.learn(th.arange(3), steps, progress_bar=False).sampler.logits


def test_a_score_may_change_what_it_is_given():
    def in_place(inputs, outputs):
        return outputs.floor_divide_(2).sub_(inputs.neg_())

    assert th.equal(tuned(in_place), tuned(lambda inputs, outputs: outputs // 2 + inputs))


def test_a_score_that_ignores_the_output_is_warned_of():
    with pytest.warns(LearningWarning, match="no two outputs of one input have differed"):
        tuned(lambda inputs, _: inputs, steps=20)


@pytest.mark.parametrize(
    "sampler",
    [
        Guesser(th.neg),
        Guesser(distort=lambda logits: logits.index_fill(1, th.arange(3, 10), -th.inf)),
        Guesser(distort=lambda logits: logits / 0.3),
        Guesser(distort=lambda logits: logits * 0),
    ],
    ids=["a loss", "top-3", "sharper", "flatter"],
)
def test_a_log_prob_that_is_not_that_of_the_draws_is_refused_before_a_weight_changes(sampler):
    with pytest.raises(ValueError, match="log_prob is not the log-probability of what"):
        tuned(lambda _, outputs: outputs, sampler)
    assert th.equal(sampler.logits, Guesser().logits)


def test_a_mismatch_that_arises_later_is_refused_too():
    tuner = FineTuner(Guesser(), lambda _, outputs: outputs, learning_rate=0.3, seed=0).learn(th.arange(3), 10)
    tuner.sampler.distort = th.neg
    with pytest.raises(ValueError, match="log_prob is not the log-probability of what"):
        tuner.learn(th.arange(3), 1)


def test_the_samplers_fault_is_not_laid_on_its_copy():
    with pytest.raises(ValueError, match=r"sampler\.log_prob must return"):
        tuned(lambda _, outputs: outputs, Guesser(th.sum))
