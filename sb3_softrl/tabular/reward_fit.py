"""A fitted reward, and the questions that it answers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import expit, logit, logsumexp, softmax

from sb3_softrl.common.rules import integer
from sb3_softrl.tabular._chooser import Chooser, as_probabilities
from sb3_softrl.tabular._demonstrations import (
    NO_GOAL,
    Demonstrations,
    Steps,
    allowed_by,
    check_table,
    read_steps,
    with_masks,
)
from sb3_softrl.tabular._features import Features
from sb3_softrl.tabular._likelihood import Choices
from sb3_softrl.tabular._policies import PriorLike, as_log_prior, table_shape
from sb3_softrl.tabular._population import Population
from sb3_softrl.tabular._precision import Precision
from sb3_softrl.tabular._search import Maximum
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.scenarios import Scenario, play, predict

# The Hessian takes several arrays of states·actions·features.
MOST_ENTRIES = 10**8


@dataclass(frozen=True, eq=False)
class Problem:
    """What `fit_reward` was given."""

    steps: Steps
    features: Features
    sizes: np.ndarray
    """The search divides each feature by its size, and the reward by τ."""
    temperature: float
    l2: float
    log_prior: np.ndarray | None
    masks: np.ndarray | None
    labels: dict[str, list[str]]


class RewardFit:
    """The result of `fit_reward`.

    With several types, the weights, their errors and intervals, the rewards and the policy gain a first axis of types,
    in order of falling share. An error is ``inf`` for a weight that the data do not determine.
    """

    names: tuple[str, ...]
    """Of the features, (k,)."""
    weights: np.ndarray
    """One per feature, (k,)."""
    rewards: np.ndarray
    """(S, A), ready for ``mdp.with_rewards``."""
    shares: np.ndarray
    """Of the types among the episodes, (types,)."""
    memberships: np.ndarray
    """The probability of each type, given an episode's choices, (episodes, types)."""
    goals: np.ndarray | None
    """The distinct goals, in rising order."""
    log_likelihood: float
    """Of the demonstrated actions, in nats, without the penalty."""
    n_iterations: int

    def __init__(self, problem: Problem, population: Population, maximum: Maximum) -> None:
        self._problem, self._population, self._maximum = problem, population, maximum
        self._chooser, choices = population.chooser, population.choices
        self._scaled, log_shares = population.split(maximum.point.parameters)
        self.names, self.shares = problem.features.names, np.exp(log_shares)
        self.weights = self._by_type(self._scaled * problem.temperature / problem.sizes)
        rewards = problem.temperature * (self._chooser.design @ self._scaled.T).T
        self.rewards = self._by_type(rewards.reshape(-1, *self._chooser.mdp.rewards.shape))
        self.memberships = np.tile(self.shares, (problem.steps.n_episodes, 1))
        if population.types > 1:
            self.memberships[choices.groups] = maximum.point.memberships
        self.goals = None if choices.goals[0] == NO_GOAL else choices.goals
        self.log_likelihood, self.n_iterations = maximum.point.log_likelihood, maximum.n_iterations

    def __repr__(self) -> str:
        return f"RewardFit(weights={self.weights!r}, log_likelihood={self.log_likelihood:.3f})"

    def _by_type(self, array: np.ndarray) -> np.ndarray:
        return array if len(self.shares) > 1 else array[0]

    def _by_goal(self, array: np.ndarray) -> np.ndarray:
        return self._by_type(array[:, 0] if self.goals is None else array)

    @property
    def converged(self) -> bool:
        """Whether the search ended at a maximum with finite weights."""
        return self._maximum.converged and not self._separated

    @property
    def _separated(self) -> bool:
        return self._maximum.reference is not None and bool(self._precision.infinite.any())

    @cached_property
    def _log_policy(self) -> np.ndarray:
        goals = self._population.choices.goals
        return np.array([[one.log_policy for one in self._chooser.solve(own, goals)] for own in self._scaled])

    @cached_property
    def policy(self) -> np.ndarray:
        """The soft-optimal policy: (S, A), or (T, S, A) with a horizon. With goals, there is one for each of them."""
        return self._by_goal(as_probabilities(self._log_policy))

    # Precision.

    @cached_property
    def _precision(self) -> Precision:
        if sparse.issparse(design := self._chooser.design) and np.prod(design.shape) > MOST_ENTRIES:
            raise ValueError(f"standard errors need states·actions·features to be at most {MOST_ENTRIES:,}")
        return Precision(self._population, self._maximum)

    @property
    def _of_weights(self) -> np.ndarray:
        """The weights' gradients in the parameters."""
        units = np.tile(self._problem.temperature / self._problem.sizes, len(self.shares))
        return units[:, None] * np.eye(len(units), len(self._population.penalty))

    @property
    def _of_shares(self) -> np.ndarray:
        slopes = (np.diag(self.shares) - np.outer(self.shares, self.shares))[:, 1:]
        return np.hstack([np.zeros((len(slopes), self.weights.size)), slopes])

    def _errors(self, covariance: np.ndarray) -> np.ndarray:
        return self._precision.errors(covariance, self._of_weights).reshape(self.weights.shape)

    @property
    def standard_errors(self) -> np.ndarray:
        """Clustered by episode, so that they hold when people differ. The dynamics are taken as known."""
        return self._errors(self._precision.clustered)

    @property
    def hessian_errors(self) -> np.ndarray:
        """The standard errors from the log-likelihood's Hessian, which hold if the model is exactly right."""
        return self._errors(self._precision.hessian)

    @property
    def outer_product_errors(self) -> np.ndarray:
        """Those from the outer product of the steps' gradients (BHHH), or with several types, of the episodes'."""
        return self._errors(self._precision.outer_product)

    @property
    def share_errors(self) -> np.ndarray:
        """The standard errors of the shares, (types,)."""
        return self._precision.errors(self._precision.clustered, self._of_shares)

    @property
    def covariance(self) -> np.ndarray:
        """Of ``weights.ravel()``, clustered by episode."""
        covariance = self._of_weights @ self._precision.clustered @ self._of_weights.T
        np.fill_diagonal(covariance, self.standard_errors.ravel() ** 2)
        return covariance

    @cached_property
    def _reaches(self) -> np.ndarray:
        return np.reshape([self._precision.reach(slope) for slope in self._of_weights], self.weights.shape)

    @property
    def intervals(self) -> tuple[np.ndarray, np.ndarray]:
        """The low and the high ends of the weights' 95% intervals. They allow for few or unequal episodes."""
        margins = self._reaches * self.standard_errors
        return self.weights - margins, self.weights + margins

    @property
    def bic(self) -> float:
        """``−2·log_likelihood + parameters·log(episodes)``. Of two fits to the same data, the lower is the better."""
        return float(self._precision.rank * np.log(len(self._population.choices.groups)) - 2 * self.log_likelihood)

    def summary(self) -> str:
        """A table of the weights, with their standard errors, z-scores and 95% intervals."""
        precision, problem, n_groups = self._precision, self._problem, len(self._population.choices.groups)
        shape = self._scaled.shape
        figures = np.stack([self.weights, self.standard_errors, *self.intervals], axis=-1).reshape(*shape, 4)
        infinite = precision.infinite[: self.weights.size].reshape(shape)
        rows = [["feature", "weight", "std. error", "z", "95% interval"]]
        for index, (share, error) in enumerate(zip(self.shares, self.share_errors, strict=True)):
            if len(self.shares) > 1:
                margin = precision.reach(self._of_shares[index]) * error / max(share * (1 - share), 1e-300)
                ends = expit(logit(np.clip(share, 1e-15, 1 - 1e-15)) + np.array([-margin, margin]))
                rows.append(_row(f"share of type {index}", [share, error, *ends], False))
                rows[-1][3] = ""
            for name, *rest in zip(self.names, figures[index], infinite[index], strict=True):
                rows.append(_row("  " * (len(self.shares) > 1) + repr(name)[1:-1], *rest))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        settings = f"gamma={self._chooser.gamma:g}, temperature={problem.temperature:g}, l2={problem.l2:g}"
        ending = f"log-likelihood {self.log_likelihood:.3f} over {self._population.n_steps:,.0f} steps; {settings}"
        groups = "episodes" if np.ptp(problem.steps.episodes) else "stretches of one episode"
        errors = f"clustered by {n_groups:,} {groups}"
        if names := self._named(precision.unclustered):
            errors += f", but from the Hessian for {names}, where they show no spread"
        return "\n".join(
            [*lines, ending + "; not converged" * (not self.converged), f"BIC {self.bic:.1f}; errors {errors}"]
        )

    def _doubt(self, simpler: "list[RewardFit]") -> str | None:
        """What the user must know before trusting the weights, given the fits with fewer types."""
        if simpler and (rival := min(simpler, key=lambda fit: fit.bic)).bic <= self.bic + 1e-6:
            return (
                f"types={len(self.shares)} is more than the data can tell apart: types={len(rival.shares)} explains "
                f"them as well, with a BIC of {rival.bic:.1f} against {self.bic:.1f}. Use fewer types."
            )
        if self._separated:
            return (
                f"The weights of {self._named(self._precision.infinite)} have no finite value, because of perfect "
                "separation: they predict some choices without error, so larger ones always fit better. Drop or merge "
                "those features, or get more data. The other weights are still valid."
            )
        if not self._maximum.converged:
            return f"fit_reward stopped after {self.n_iterations} iterations, short of a maximum of the likelihood."
        if self._problem.features.tables is not None and (names := self._named(self._precision.undetermined)):
            return (
                f"The weights of {names} are not identified: they can change with no effect on the demonstrated "
                "choices. Drop a feature that is constant, or a sum of others, or never at stake"
                + (", or use fewer types." if simpler else ".")
            )
        return None

    def _named(self, flags: np.ndarray) -> str:
        places = np.argwhere(flags[: self.weights.size].reshape(self._scaled.shape))[:10]
        return ", ".join(repr(self.names[k]) + f" in type {kind}" * (len(self.shares) > 1) for kind, k in places)

    # Prediction.

    def score(self, demonstrations: Demonstrations, goals: ArrayLike | None = None) -> float:
        """The log-likelihood of other demonstrations, such as held-out ones, in nats.

        :param demonstrations: As in `fit_reward`. A dataset's masks apply in the states that it visits.
        :param goals: Theirs, if the fit had goals.
        """
        if (goals is None) != (self.goals is None):
            raise ValueError("score needs goals= if the fit had goals, and only then")
        check_table(self._chooser.mdp, demonstrations, self._problem.labels)
        masks = allowed_by(self._chooser.mdp, demonstrations, self._problem.masks)
        chooser = replace(self._chooser, log_prior=with_masks(self._problem.log_prior, masks))
        steps = read_steps(chooser.mdp, demonstrations, chooser.log_prior, chooser.horizon, goals)
        choices = Choices(steps, chooser.horizon is not None)
        others = Population(chooser, choices, len(self.shares), np.zeros(len(self.names)))
        return others.at(self._maximum.point.parameters).log_likelihood

    def goal_probabilities(self, trip: ArrayLike) -> np.ndarray:
        """The probability that each state is the goal of an unfinished episode, (S,).

        Before the first step, a goal is as likely as it was common in the demonstrations.

        :param trip: The (state, action) pairs so far.
        """
        if self.goals is None:
            raise ValueError("goal_probabilities needs a fit with goals=")
        chooser, known = self._chooser, self._problem.steps
        evidence = np.log(np.outer(self.shares, np.bincount(known.goals[known.times == 0])[self.goals]).clip(1e-300))
        if np.size(trip):
            steps = read_steps(chooser.mdp, [trip], chooser.log_prior, chooser.horizon)
            tables = self._log_policy.reshape(*evidence.shape, -1, *chooser.mdp.rewards.shape)
            times = steps.times * (chooser.horizon is not None)
            evidence = evidence + tables[:, :, times, steps.states, steps.actions].sum(axis=-1)
        if evidence.max() == -np.inf:
            raise ValueError("this trip has passed, or can no longer reach, every goal of the demonstrations")
        probabilities = np.zeros(chooser.mdp.n_states)
        probabilities[self.goals] = softmax(logsumexp(evidence, axis=0))
        return probabilities

    def what_if(
        self,
        mdp: TabularMDP | None = None,
        features: Any = None,
        *,
        closed: ArrayLike | None = None,
        prior: PriorLike = None,
        steps: int | None = None,
    ) -> Scenario:
        """The policy and the visits if the demonstrators planned anew, with the same weights, in a changed world.

        Episodes start from ``mdp.initial``; with goals, they are the demonstrated trips. Visits are not discounted.

        :param mdp: Other dynamics, with the same states and actions.
        :param features: Other values of the features. A dict need name only those that change.
        :param closed: (S, A), true for the actions to forbid, besides those that the prior forbids.
        :param prior: A prior in place of the fit's.
        :param steps: Count the visits over this many steps. By default they are counted until the episode ends; if it
            has no goal, horizon or terminal state, they are shares of the steps in the long run.
        """
        problem, old = self._problem, self._chooser
        mdp = old.mdp if mdp is None else mdp
        if table_shape(mdp) != old.mdp.rewards.shape:
            raise ValueError(f"mdp must have the states and actions of the fitted {old.mdp}, got {mdp}")
        steps = None if steps is None else integer(1)("steps", steps)
        changed = problem.features if features is None else problem.features.changed(mdp, features)
        log_prior = old.log_prior if prior is None else with_masks(as_log_prior(mdp, prior), problem.masks)
        if closed is not None:
            if np.shape(closed) != table_shape(mdp):
                raise ValueError(f"closed must have the shape {table_shape(mdp)}, got {np.shape(closed)}")
            log_prior = with_masks(log_prior, np.logical_not(closed))
        chooser = Chooser(mdp, old.gamma, old.horizon, log_prior, changed.design(mdp, old.gamma))
        starts = {NO_GOAL: mdp.initial}
        if self.goals is not None:
            origins, goals = (one[problem.steps.times == 0] for one in (problem.steps.states, problem.steps.goals))
            starts = {
                goal: np.bincount(origins[goals == goal], minlength=mdp.n_states) / len(goals) for goal in self.goals
            }

        def outcome(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            weights, log_shares = self._population.split(parameters)
            odds, visits = play(chooser, weights / problem.sizes, np.exp(log_shares), starts, steps)
            return self._by_goal(odds), visits

        precision, known = self._precision, np.isfinite(self.standard_errors)
        reach = np.median(self._reaches[known] if known.any() else self._reaches)
        return predict(outcome, self._maximum.point.parameters, reach * precision.axes(), precision.loose.T, steps)


def _row(name: str, figures: Any, infinite: bool) -> list[str]:
    value, error, low, high = figures
    if error == np.inf:
        return [name, f"{value:.5g}", "", "", "no finite value" if infinite else "not identified"]
    return [name, f"{value:.5g}", f"{error:.4g}", f"{value / error:.2f}", f"{low:.4g} to {high:.4g}"]
