"""Maximum causal entropy inverse RL: the reward whose soft-optimal policy makes the demonstrations most likely."""

import warnings
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from sb3_softrl.common.rules import FRACTION, NON_NEGATIVE, POSITIVE, integer
from sb3_softrl.tabular._chooser import Chooser
from sb3_softrl.tabular._counting import is_dataset
from sb3_softrl.tabular._demonstrations import Demonstrations, allowed_by, check_table, read_steps, with_masks
from sb3_softrl.tabular._features import Features
from sb3_softrl.tabular._likelihood import Choices
from sb3_softrl.tabular._policies import PriorLike, as_log_prior
from sb3_softrl.tabular._population import Population
from sb3_softrl.tabular._search import best_of_starts, first_point, newton, quasi_newton
from sb3_softrl.tabular.mdp import TabularMDP
from sb3_softrl.tabular.reward_fit import MOST_ENTRIES, Problem, RewardFit

# Over this many states, a weight for each is found faster without the Hessian.
_FEW_STATES = 200
# The errors of a single episode are clustered by this many stretches of it.
_STRETCHES = 20


def fit_reward(
    mdp: TabularMDP,
    demonstrations: Demonstrations,
    features: ArrayLike | Mapping[str, ArrayLike] | None = None,
    gamma: float = 0.99,
    *,
    goals: ArrayLike | None = None,
    types: int = 1,
    starts: int = 20,
    temperature: float = 1.0,
    prior: PriorLike = None,
    horizon: int | None = None,
    l2: float | None = None,
    tolerance: float = 1e-5,
    max_iterations: int = 2_000,
) -> RewardFit:
    """Maximise ``Σ log π_w(a|s)``, where ``π_w`` is soft-optimal for the reward ``features·w``.

    The likelihood is that of each action in its state, so an episode with no goal may be cut off anywhere. It warns if
    the search stops early, a demonstrated move is impossible, weights of your features are not identified or have no
    finite value, or the data cannot tell so many types apart.

    :param mdp: The dynamics. Its rewards are not used.
    :param demonstrations: A ``Dataset``, whose masks apply, or episodes, each a sequence of (state, action) pairs. The
        errors take episodes as independent, so give each person one.
    :param features: (S, k), (S, A, k), or a dict from names to (S,) or (S, A); by default one indicator per state.
        With state features, a state pays when it is visited, and a terminal state's payment is added, times γ, to the
        step that enters it. A last state that is terminal may be left out.
    :param gamma: The demonstrator's discount. 1 needs goals, terminal states or a horizon.
    :param goals: For each episode, the state after its last action. It is terminal for that episode, and pays nothing.
    :param types: The number of hidden types, each with its own weights. An episode has one type throughout.
    :param starts: With several types the likelihood has local maxima, so the best of this many searches is kept.
    :param temperature: The demonstrator's τ > 0. Only ``w/τ`` can be identified, so it sets the reward's unit.
    :param prior: The demonstrator's prior, as in `soft_value_iteration`.
    :param horizon: The number of steps that the demonstrator planned for, counted from the start of each episode.
    :param l2: Subtract the penalty ``l2·|w|²/2``. By default it is 0 for your features, and 0.01/τ² for the indicators.
    :param tolerance: The indicators of over 200 states are fitted by L-BFGS, until no entry of the gradient per step
        exceeds this. All else is fitted by Newton's method, to full precision.
    :param max_iterations: The most iterations of one search.
    """
    FRACTION("gamma", gamma)
    POSITIVE("temperature", temperature)
    POSITIVE("tolerance", tolerance)
    l2 = (0.01 / temperature**2 if features is None else 0.0) if l2 is None else NON_NEGATIVE("l2", l2)
    types, starts = integer(1)("types", types), integer(1)("starts", starts)
    max_iterations = integer(1)("max_iterations", max_iterations)
    horizon = None if horizon is None else integer(1)("horizon", horizon)
    unmasked, masks = as_log_prior(mdp, prior), allowed_by(mdp, demonstrations, None)
    if gamma == 1 and horizon is None and goals is None and not mdp.terminal.any():
        raise ValueError("gamma=1 needs a horizon, goals or a terminal state: an endless episode has no finite value")

    labels = demonstrations.labels if is_dataset(demonstrations) else {}
    check_table(mdp, demonstrations, mdp._labels if features is None else {})
    log_prior = with_masks(unmasked, masks)
    steps = read_steps(mdp, demonstrations, log_prior, horizon, goals)
    if types > (n_episodes := int((steps.times == 0).sum())):
        raise ValueError(f"types={types} is more than the data can tell apart: they have {n_episodes} episodes")
    stretches = steps.times * _STRETCHES // len(steps.times) if n_episodes == 1 else None
    choices, own = Choices(steps, horizon is not None, stretches), Features.read(mdp, features)
    design, sizes = own.design(mdp, gamma), np.ones(len(own.names))
    if features is not None:
        sizes = np.abs(design if log_prior is None else design[log_prior.ravel() > -np.inf]).max(axis=0)
        sizes[sizes == 0] = 1
        design /= sizes
    chooser = Chooser(mdp, gamma, horizon, log_prior, design)
    problem = Problem(steps, own, sizes, temperature, l2, unmasked, masks, labels)
    penalty = l2 * (temperature / sizes) ** 2

    single = Population(chooser, choices, 1, penalty)
    if features is None and mdp.n_states > _FEW_STATES and types == 1 and not chooser.undiscounted:
        pooled = quasi_newton(single, tolerance, max_iterations)
    elif features is None and np.prod(design.shape) > MOST_ENTRIES:
        raise ValueError(
            f"a weight for each of {mdp.n_states:,} states is too many for types or gamma=1: pass features"
        )
    else:
        pooled = newton(single, first_point(single, steps), max_iterations)
    fits = [RewardFit(problem, single, pooled)]
    for number in range(max(types - 1, 2), types + 1):
        population = Population(chooser, choices, number, penalty)
        fits.append(RewardFit(problem, population, best_of_starts(population, single, pooled, starts, max_iterations)))
    if doubt := fits[-1]._doubt(fits[:-1]):
        warnings.warn(doubt, RuntimeWarning, stacklevel=2)
    return fits[-1]
