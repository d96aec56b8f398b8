"""Mistakes that would otherwise go unnoticed."""

import pytest
import torch as th

from sb3_softrl import LearningWarning
from sb3_softrl.finetune import FineTuner


class Guesser(th.nn.Module):
    def __init__(self, log_prob=lambda right: right):
        super().__init__()
        self.logits, self.alter = th.nn.Parameter(th.zeros(3, 10)), log_prob

    def sample(self, inputs):
        return th.distributions.Categorical(logits=self.logits[inputs]).sample()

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


def test_a_loss_in_place_of_a_log_probability_is_warned_of():
    with pytest.warns(LearningWarning, match="too far below 0"):
        tuned(lambda _, outputs: outputs, Guesser(th.neg), steps=30)


def test_the_samplers_fault_is_not_laid_on_its_copy():
    with pytest.raises(ValueError, match=r"sampler\.log_prob must return"):
        tuned(lambda _, outputs: outputs, Guesser(th.sum))
