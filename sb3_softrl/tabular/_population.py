"""The likelihood of episodes that each have one hidden type, with weights of its own."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import block_diag
from scipy.special import log_softmax, logsumexp

from sb3_softrl.tabular._chooser import Chooser
from sb3_softrl.tabular._likelihood import Choices, Likelihood


class Point(NamedTuple):
    parameters: np.ndarray
    """Each type's weights, then the log-odds of each later type against the first, (p,)."""
    log_likelihood: float
    value: float
    """The log-likelihood less the penalty."""
    memberships: np.ndarray
    """(G, types)."""


class Curvature(NamedTuple):
    """The derivatives at a point. Only the gradient includes the penalty."""

    gradient: np.ndarray
    negative_hessian: np.ndarray
    """(p, p)."""
    information: np.ndarray
    """As in `Derivatives`, if the types were known."""
    scores: np.ndarray
    """The gradients of the terms that the model takes as independent: choices, or with several types, episodes."""
    counts: sparse.csr_array
    """How often each episode has each of those terms."""


class Population:
    """``Σ_episodes log Σ_types share·Π π_type(a|s) − Σ penalty·w²/2``.

    :param penalty: For each weight of a type, (k,).
    """

    def __init__(self, chooser: Chooser, choices: Choices, types: int, penalty: np.ndarray) -> None:
        self.chooser, self.choices, self.types = chooser, choices, types
        self.penalty = np.append(np.tile(penalty, types), np.zeros(types - 1))
        self.n_steps = choices.counts.sum()
        # Each type's planning starts from its own last values.
        self.likelihoods = [Likelihood(replace(chooser), choices) for _ in range(types)]

    def split(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights, (types, k), and the logarithms of the shares."""
        weights, odds = np.split(parameters, [len(parameters) - self.types + 1])
        return weights.reshape(self.types, -1), log_softmax(np.append(0, odds))

    def at(self, parameters: np.ndarray) -> Point:
        weights, log_shares = self.split(parameters)
        log_probs = [one.log_probs(own) for one, own in zip(self.likelihoods, weights, strict=True)]
        joint = self.choices.counts @ np.column_stack(log_probs) + log_shares
        each = logsumexp(joint, axis=1, keepdims=True)
        total = float(each.sum())
        return Point(parameters, total, total - self.penalty @ parameters**2 / 2, np.exp(joint - each))

    def curvature(self, point: Point) -> Curvature:
        """The negative Hessian is that with known types, less the variance of the gradient over them."""
        (weights, log_shares), counts, pull = self.split(point.parameters), self.choices.counts, self.penalty
        own = [
            one.derivatives(weights[index], point.memberships[:, index] @ counts)
            for index, one in enumerate(self.likelihoods)
        ]
        if self.types == 1:
            scores, negative_hessian, information = own[0]
            return Curvature(
                counts.sum(axis=0) @ scores - pull * point.parameters, negative_hessian, information, scores, counts
            )

        (n, k), shares = (counts.shape[0], weights.shape[1]), np.exp(log_shares[1:])
        of_shares = n * (np.diag(shares) - np.outer(shares, shares))
        negative_hessian, scores = (
            block_diag(*(one.negative_hessian for one in own), of_shares),
            np.zeros((n, len(pull))),
        )
        for index, (one, members) in enumerate(zip(own, point.memberships.T, strict=True)):
            known = np.zeros_like(scores)
            known[:, index * k : (index + 1) * k] = counts @ one.scores
            known[:, weights.size :] = np.eye(self.types)[index, 1:] - shares
            negative_hessian -= (known.T * members) @ known
            scores += members[:, None] * known
        information = block_diag(*(one.information for one in own), of_shares)
        gradient = scores.sum(axis=0) - pull * point.parameters
        return Curvature(
            gradient, negative_hessian + scores.T @ scores, information, scores, sparse.eye_array(n, format="csr")
        )
