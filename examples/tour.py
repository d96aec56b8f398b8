"""Find a short tour of 15 towns, from nothing but the lengths of the tours that were tried."""

import matplotlib.pyplot as plt
import numpy as np
import torch

from sb3_softrl.finetune import FineTuner

TOWNS = np.random.default_rng(0).random((15, 2))


def length(tour):
    return np.linalg.norm(TOWNS[tour] - TOWNS[np.roll(tour, 1)], axis=1).sum()


class Driver(torch.nn.Module):
    """Starts in town 0, and picks each next town among the unvisited ones, by one logit for each road."""

    def __init__(self):
        super().__init__()
        self.roads = torch.nn.Parameter(torch.zeros(len(TOWNS), len(TOWNS)))

    def next_town(self, so_far):
        logits = (self.roads + self.roads.T)[so_far[:, -1]]
        return logits.scatter(1, so_far, -torch.inf).log_softmax(dim=1)

    def sample(self, inputs):
        tours = torch.zeros(len(inputs), 1, dtype=torch.long)
        while tours.shape[1] < len(TOWNS):
            tours = torch.cat([tours, self.next_town(tours).exp().multinomial(1)], dim=1)
        return tours

    def log_prob(self, inputs, tours):
        return torch.cat([self.next_town(tours[:, :t]).gather(1, tours[:, [t]]) for t in range(1, len(TOWNS))], dim=1)


def score(inputs, tours):
    return [-length(tour) for tour in tours.numpy()]


def main(steps=300, seed=0, picture="tour.png"):
    driver = Driver()
    # The untrained driver is the prior, and finds all tours equally likely. So a falling τ anneals.
    tuner = FineTuner(driver, score, temperature="lin_0.2", learning_rate=0.1, group_size=64, batch_size=1, seed=seed)
    lengths = [-log["train/score"] for log in tuner.learn([None], steps).history]
    torch.manual_seed(seed)
    tour = min(driver.sample([None] * 64).numpy(), key=length)
    print(f"mean length {lengths[0]:.2f} → {lengths[-1]:.2f}; the best of 64 more tours is {length(tour):.3f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3), layout="constrained")
    left.plot(lengths)
    left.set(xlabel="steps", ylabel="mean length")
    right.plot(*TOWNS[[*tour, 0]].T, "o-")
    right.set(aspect="equal", xticks=[], yticks=[])
    figure.savefig(picture)
    return tour


if __name__ == "__main__":
    main()
