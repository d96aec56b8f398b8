"""Teach a GRU to drop repeated letters ("abbca" → "abca"), from nothing but the edit distance of its guesses."""

from itertools import groupby, product

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

from sb3_softrl.finetune import FineTuner

LETTERS, LENGTH, END = 3, 5, 3
WORDS = torch.tensor(list(product(range(LETTERS), repeat=LENGTH)))


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        previous, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(previous[j] + (x != y), previous[j + 1] + 1, row[j] + 1))
    return row[-1]


def score(words, guesses):
    pairs = zip(words.tolist(), guesses.tolist(), strict=True)
    return [-edit_distance([x for x in guess if x != END], [x for x, _ in groupby(word)]) for word, guess in pairs]


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(LETTERS + 1, 16), nn.Linear(48, LETTERS + 1)
        self.encoder, self.decoder = nn.GRU(16, 48, batch_first=True), nn.GRUCell(16, 48)

    def spell(self, words, guesses=None):
        """Each letter of the guesses, drawn if none are given, with its log-probability. END pads a guess."""
        state = self.encoder(self.embedding(words.flip(1)))[1][0]
        letter, ended = torch.full((len(words),), END), torch.zeros(len(words), dtype=torch.bool)
        for t in range(LENGTH):
            state = self.decoder(self.embedding(letter), state)
            distribution = torch.distributions.Categorical(logits=self.head(state))
            letter = distribution.sample().masked_fill(ended, END) if guesses is None else guesses[:, t]
            yield letter, distribution.log_prob(letter).masked_fill(ended, 0)
            ended = letter == END

    def sample(self, words):
        return torch.stack([letter for letter, _ in self.spell(words)], dim=1)

    def log_prob(self, words, guesses):
        return torch.stack([log_prob for _, log_prob in self.spell(words, guesses)], dim=1)


def train(n_epochs, steps, seed):
    torch.manual_seed(seed)
    tuner = FineTuner(Speller(), score, temperature=0, learning_rate=3e-3, batch_size=32, n_epochs=n_epochs, seed=seed)
    return [-log["train/score"] for log in tuner.learn(WORDS, steps).history]


def main(steps=200, seeds=3, picture="edit_distance.png"):
    curves = {n_epochs: np.array([train(n_epochs, steps, seed) for seed in range(seeds)]) for n_epochs in (1, 4)}
    figure, ax = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for color, (n_epochs, runs) in zip(("C1", "C0"), curves.items(), strict=True):
        print(f"n_epochs={n_epochs}: first batch {runs[:, 0].round(2)}, last 20 {runs[:, -20:].mean(axis=1).round(2)}")
        ax.plot(runs.T, color=color, linewidth=0.7)[0].set_label(f"n_epochs={n_epochs}")
    ax.set(xlabel="calls to the score", ylabel="mean edit distance", ylim=(0, None))
    ax.legend()
    figure.savefig(picture)
    return curves


if __name__ == "__main__":
    main()
