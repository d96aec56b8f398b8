"""A run as its user meets it: inputs, schedules, logs, evaluation, and what happens when something fails."""

import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch as th
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.finetune import FineTuner, ScoreError
from tests.finetune import toy
from tests.finetune.toy import Words, learn, logged


@pytest.mark.parametrize("kind", [list, tuple, np.array, th.tensor])
def test_the_score_is_called_once_a_step_and_each_lap_has_every_input(kind):
    class Deaf(Words):
        def sample(self, inputs):
            return super().sample([0] * len(inputs))

        def log_prob(self, inputs, outputs):
            return super().log_prob([0] * len(inputs), outputs)

    batches = []

    def score(inputs, words):
        batches.append(inputs)
        return th.tensor([len(word) for word in words])

    toy.tuner(Deaf(), score, group_size=2, n_epochs=2, micro_batch_size=3).learn(kind(range(10)), 5, progress_bar=False)
    assert [type(batch) for batch in batches] == [list if kind is tuple else type(kind([0]))] * 5
    groups = np.concatenate(batches).reshape(2, 10, 2)
    assert (groups[..., 0] == groups[..., 1]).all()
    assert sorted(groups[0, :, 0]) == sorted(groups[1, :, 0]) == list(range(10))
    assert (groups[0] != groups[1]).any()


def test_a_data_set_is_read_as_it_is_needed():
    class Lazy(th.utils.data.Dataset):
        reads = 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.reads += 1
            return index % 2

    tuner, data = learn(toy.tuner(), 1), Lazy()
    tuner.learn(data, 3, progress_bar=False)
    assert data.reads == 3 * tuner.batch_size


def test_a_series_is_read_by_position():
    series = pd.Series(toy.INPUTS, index=[7, 0])
    assert toy.tuner().learn(series, 2, progress_bar=False).history == learn(toy.tuner(), 2).history


def test_schedules_follow_the_run():
    tuner = learn(toy.tuner(temperature="lin_0.8", learning_rate=lambda left: 0.1 * (left > 0.6)), 4)
    assert_allclose(logged(tuner, "temperature"), [0.8, 0.6, 0.4, 0.2])
    assert list(logged(tuner, "kl") > 0) == [True, True, False, False]


def test_a_seed_decides_the_run_and_the_global_generators_are_left_alone():
    def noisy(inputs, words):
        return np.array(toy.score(inputs, words)) + np.random.rand(len(words)) + random.random()

    histories = []
    for outer, seed in enumerate([0, 0, 1]):
        th.manual_seed(outer), np.random.seed(outer), random.seed(outer)
        histories.append(learn(toy.tuner(score=noisy, seed=seed), 2).history)
        assert th.equal(th.get_rng_state(), th.Generator().manual_seed(outer).get_state())
        assert np.random.rand() == np.random.RandomState(outer).rand()
    assert histories[0] == histories[1] != histories[2]
    assert learn(toy.tuner(seed=None), 1).history != learn(toy.tuner(seed=None), 1).history


def test_dropout_is_off_only_during_a_step():
    class Recurrent(Words):
        def __init__(self):
            super().__init__()
            self.gru = th.nn.GRU(1, 4, num_layers=2, dropout=0.5)

        def log_prob(self, inputs, outputs):
            first, second = (self.gru(th.ones(len(inputs), 1, 1))[0][:, 0, :1] for _ in range(2))
            return super().log_prob(inputs, outputs) + (first - second)

    sampler = Recurrent()
    assert learn(toy.tuner(sampler), 1).history[0]["train/prior_kl"] == pytest.approx(0, abs=1e-6)
    assert sampler.training and sampler.dropout.training and sampler.gru.dropout == 0.5


def test_evaluation_estimates_the_exact_figures_and_changes_nothing():
    tuner = learn(toy.tuner(), 7, eval_inputs=[1] * 5, eval_freq=3)
    assert [step for step, log in enumerate(tuner.history, 1) if "eval/score" in log] == [3, 6, 7]
    assert tuner.history[-1]["eval/score"] == tuner.evaluate([1] * 5)["score"]
    assert th.equal(tuner.sampler.logits, learn(toy.tuner(), 7).sampler.logits)

    p, start = toy.probabilities(tuner.sampler)[1], toy.probabilities(Words())[1]
    exact = {"score": p @ toy.SCORES[1], "prior_kl": p @ np.log(p / start), "length": p @ list(map(len, toy.WORDS))}
    assert tuner.evaluate([1] * 402) == pytest.approx(exact, abs=0.05)


def test_a_callback_stops_the_run_with_false_only():
    assert learn(toy.tuner(), 9, callback=lambda tuner: np.less(tuner.num_steps, 3)).num_steps == 3
    assert learn(toy.tuner(), 4, callback=lambda tuner: None).num_steps == 4


def test_the_bar_and_tensorboard_show_the_run(tmp_path, capsys, monkeypatch):
    toy.tuner().learn(toy.INPUTS, 3)
    assert not capsys.readouterr().err, "a file gets no bar"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    tuner = toy.tuner().learn(toy.INPUTS, 3, eval_inputs=[0], tensorboard_log=tmp_path)
    bar = capsys.readouterr().err
    assert "3/3" in bar and f"score={tuner.history[-1]['train/score']:.3g}" in bar
    events = EventAccumulator(str(tmp_path)).Reload()
    for name, value in tuner.history[-1].items():
        assert (events.Scalars(name)[-1].step, events.Scalars(name)[-1].value) == (3, pytest.approx(value))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (lambda xs: [0.0] * 31, "must return 32 numbers, one per output, but returned 31 .* the inputs [01], [01]$"),
        (lambda xs: 1.5, "must return 32 numbers, one per output, but returned 1.5"),
        (lambda xs: None, "but returned None"),
        (lambda xs: [np.nan if x else 0 for x in xs], r"finite, but is nan for the output \(.*\) of the input 1$"),
        (lambda xs: th.tensor(xs).log(), "finite, but is -inf for the output .* of the input 0$"),
        (lambda xs: [x or "1" for x in xs], "a number, but is '1' for the output .* of the input 0$"),
        (lambda xs: np.zeros((32, 2)), "a number, but is array"),
        (lambda xs: 1 / 0, "raised ZeroDivisionError.* the inputs [01], [01]$"),
    ],
)
def test_a_failing_score_names_the_input_and_the_run_can_go_on(broken, message):
    tuner = learn(toy.tuner(), 2)
    tuner.score = lambda inputs, _: broken(inputs)
    with pytest.raises(ScoreError, match=message) as caught:
        learn(tuner, 2)
    assert len(caught.value.inputs) == len(caught.value.outputs) == 32
    tuner.score = toy.score
    assert th.equal(learn(tuner, 2).sampler.logits, learn(toy.tuner(), 4).sampler.logits)


@pytest.mark.parametrize(
    ("method", "spoil", "error", "message"),
    [
        ("sample", lambda self, words: words[1:], ValueError, "each of 32 inputs, got a list of 31"),
        ("sample", lambda self, words: None, ValueError, "got a NoneType"),
        ("log_prob", lambda self, x: x.T, ValueError, r"sampler.log_prob must .* \(32, T\), got \(3, 32\)"),
        ("log_prob", lambda self, x: x.tolist(), ValueError, "got a list"),
        ("log_prob", lambda self, x: x.detach(), ValueError, "has no gradient"),
        ("log_prob", lambda self, x: x - th.inf, NonFiniteError, "is -inf for the output .* of the input"),
        ("log_prob", lambda self, x: x + (0 * self.logits).sum().sqrt(), NonFiniteError, "gradient's norm is nan"),
    ],
)
def test_a_faulty_sampler_is_named_and_its_weights_stay(method, spoil, error, message):
    faulty = type("Faulty", (Words,), {method: lambda self, *args: spoil(self, getattr(Words, method)(self, *args))})()
    with pytest.raises(error, match=message):
        learn(toy.tuner(faulty, prior=Words()), 1)
    assert th.equal(faulty.logits, Words().logits)


def test_a_prior_that_forbids_a_sample_is_named():
    prior = Words()
    prior.logits.data[..., 0] = -th.inf
    with pytest.raises(NonFiniteError, match=r"prior\.log_prob is"):
        learn(toy.tuner(prior=prior), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: toy.tuner(th.nn.Linear(1, 1)), "sampler must be a torch.nn.Module with sample and log_prob"),
        (lambda: toy.tuner(Words().requires_grad_(False)), "nothing to tune"),
        (lambda: toy.tuner(Words().bfloat16()), r"bfloat16.*\.float\(\)"),
        (lambda: toy.tuner(score=[1]), "score must be a function"),
        (lambda: toy.tuner(prior="uniform"), "prior must be a torch.nn.Module with log_prob"),
        (lambda: toy.tuner(same := Words(), prior=same), "prior shares weights"),
        (lambda: toy.tuner(group_size=1), "group_size must be an integer of at least 2, got 1"),
        (lambda: toy.tuner(temperature=-1), "temperature must be"),
        (lambda: toy.tuner(temperature="cos_1"), "like 'lin_0.1'"),
        (lambda: toy.tuner(temperature=0, target_prior_kl=1), "temperature=0.0 cannot be adapted"),
        (lambda: toy.tuner(kl_coef="lin_1"), "pass kl_target=None"),
        (lambda: toy.tuner(seed=-1), "seed must be"),
        (lambda: learn(toy.tuner(learning_rate=lambda left: left - 0.6), 2), "the schedule of learning_rate must be"),
        (lambda: toy.tuner().learn("a prompt", 1), "inputs must be a list, .* got a str"),
        (lambda: toy.tuner().learn(iter([0]), 1), "inputs must be a list"),
        (lambda: toy.tuner().learn([], 1), r"inputs is empty.*\[None\]"),
        (lambda: learn(toy.tuner(), 1, eval_inputs={"x": [0]}), "eval_inputs must be a list"),
        (lambda: learn(toy.tuner(), 1.5), "steps must be"),
        (lambda: learn(toy.tuner(), 1, callback=[print]), "callback must be a function"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_sampler_of_real_numbers_ends_at_the_closed_form():
    class Gaussian(th.nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.log_std = th.nn.Parameter(th.zeros(2)), th.nn.Parameter(th.zeros(2))

        def sample(self, inputs):
            return th.distributions.Normal(self.mean, self.log_std.exp()).rsample((len(inputs),))

        def log_prob(self, inputs, outputs):
            return th.distributions.Normal(self.mean, self.log_std.exp()).log_prob(outputs)

    # N(0, 1)·exp(−(x − 2)²/2) is N(1, ½).
    model = Gaussian()
    tuner = FineTuner(model, lambda _, x: -(x - 2).square().sum(1) / 2, temperature=1, learning_rate="lin_0.1", seed=0)
    tuner.learn([None], 120, progress_bar=False)
    assert_allclose([model.mean.detach(), model.log_std.detach().exp() ** 2], [[1, 1], [0.5, 0.5]], atol=0.01)


def test_it_needs_no_extra_and_a_missing_one_is_named(tmp_path):
    script = """
import sys
for name in "transformers accelerate peft safetensors tensorboard stable_baselines3".split():
    sys.modules[name] = None
from sb3_softrl.finetune import LanguageModel
from tests.finetune.toy import learn, tuner
learn(tuner(), 1).save(sys.argv[1])
print(tuner().load(sys.argv[1]).num_steps)
for call in (
    lambda: LanguageModel(None, None), lambda: tuner(accelerator=1), lambda: learn(tuner(), 1, tensorboard_log="logs")
):
    try:
        call()
    except ImportError as error:
        print(str(error).split()[-1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True, cwd=toy.ROOT)
    assert output.split() == ["1", "'.[lm]'", "'.[lm]'", "'.[tensorboard]'"]
