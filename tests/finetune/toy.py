"""A sequence model that is small enough to enumerate, and whose table can hold any distribution over its outputs."""

from itertools import product
from pathlib import Path

import numpy as np
import torch as th

from sb3_softrl.finetune import FineTuner

ROOT = Path(__file__).parents[2]
END, LENGTH = 2, 3
INPUTS = [0, 1]
AUTO = {"temperature": "auto", "learning_rate": "auto"}
# The 15 words of 0 to 3 letters. One that stops short ends in END.
WORDS = [(*word, END)[:LENGTH] for size in range(LENGTH + 1) for word in product(range(END), repeat=size)]
PREFIXES = {
    word: index for index, word in enumerate(w for size in range(LENGTH) for w in product(range(END), repeat=size))
}


class Words(th.nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        logits = np.random.default_rng(seed).normal(scale=0.5, size=(len(INPUTS), len(PREFIXES), END + 1))
        self.logits = th.nn.Parameter(th.tensor(logits))
        self.dropout = th.nn.Dropout(0.5)

    def sample(self, inputs):
        # A letter for every prefix, of which a word uses those on its path.
        tables = th.multinomial(self.dropout(self.logits)[inputs].softmax(-1).flatten(0, 1), 1).view(len(inputs), -1)
        words = []
        for table in tables.tolist():
            word = ()
            while word in PREFIXES:
                word += (table[PREFIXES[word]],)
            words.append(word)
        return words

    def log_prob(self, inputs, outputs):
        width = max(map(len, outputs))
        steps = [[(PREFIXES[w[:t]], w[t], 1) if t < len(w) else (0, 0, 0) for t in range(width)] for w in outputs]
        prefixes, letters, real = th.from_numpy(np.array(steps)).unbind(-1)
        return self.dropout(self.logits).log_softmax(-1)[th.as_tensor(inputs)[:, None], prefixes, letters] * real


class WholeWords(Words):
    """The same, with one log-probability per word."""

    def log_prob(self, inputs, outputs):
        return super().log_prob(inputs, outputs).sum(dim=1)


def score(inputs, words):
    return [word.count(x) - 0.4 * len(word) + 0.5 * (word[0] != x) for x, word in zip(inputs, words, strict=True)]


SCORES = np.array([score([x] * len(WORDS), WORDS) for x in INPUTS])


def table(logits):
    """The probability of each word for each input, (inputs, words), by the chain rule."""
    p = logits.softmax(-1)
    return th.stack([th.stack([p[:, PREFIXES[w[:t]], w[t]] for t in range(len(w))]).prod(0) for w in WORDS], dim=1)


def probabilities(model):
    return table(model.logits.detach()).numpy()


def optimum(prior, temperature):
    weights = prior * np.exp(SCORES / temperature)
    return weights / weights.sum(axis=1, keepdims=True)


def total_variation(p, q):
    return 0.5 * np.abs(p - q).sum(axis=1).max()


def kl(p, q):
    return (p * np.log(p / q)).sum(axis=1).mean()


def tuner(sampler=None, score=score, **settings):
    settings = {"temperature": 0.5, "learning_rate": 0.05, "batch_size": 4, "seed": 0} | settings
    return FineTuner(sampler or Words(), score, **settings)


def learn(tuner, steps, **options):
    return tuner.learn(INPUTS, steps, progress_bar=False, **options)


def logged(tuner, name):
    return np.array([log[f"train/{name}"] for log in tuner.history])
