"""What a loss sees of the networks as they are now. Each quantity is computed when it is first read."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch as th

from sb3_softrl.agent import torch_distributions
from sb3_softrl.agent.distributions import Family
from sb3_softrl.objectives import soft_value

# Gives a batch's Q-values and its log prior, each (n, A).
QSource = Callable[[], tuple[th.Tensor, th.Tensor | None]]


class PolicyOutputs:
    """The actor and the critic on a batch. Each attribute is (n,), has gradients, and respects masks and squashing."""

    values: th.Tensor
    """V(s)."""

    def __init__(
        self, family: Family, params: th.Tensor, values: th.Tensor, actions: th.Tensor, old_params: th.Tensor
    ) -> None:
        self._family, self._params, self._actions, self._old_params = family, params, actions, old_params
        self.values = values

    @cached_property
    def log_probs(self) -> th.Tensor:
        """log π(a|s) of the actions taken. A squashed action's density is on [−1, 1]ᵈ."""
        log_probs = torch_distributions.log_prob(self._family, self._params, self._actions)
        if not self._family.squashed:
            return log_probs
        return log_probs - torch_distributions.log_tanh_slope(self._actions[:, len(self._family.parts) :]).sum(dim=1)

    @cached_property
    def entropy(self) -> th.Tensor:
        """The exact entropy of π(·|s)."""
        return torch_distributions.entropy(self._family, self._params)

    @cached_property
    def kl(self) -> th.Tensor:
        """The exact KL(π_old‖π), where π_old collected the batch."""
        return torch_distributions.kl(self._family, self._old_params, self._params)


class QOutputs:
    """The Q-network on a batch, with gradients. V and π respect the masks and the prior."""

    def __init__(
        self,
        here: QSource,
        there: QSource,
        actions: th.Tensor,
        temperature: float,
        parts: Sequence[slice] = (slice(None),),
    ) -> None:
        self._here, self._there, self._temperature, self._parts = here, there, temperature, parts
        self._actions = actions.reshape(len(actions), -1)

    def _soft_value(self, q: th.Tensor, log_prior: th.Tensor | None) -> th.Tensor:
        terms = [
            soft_value(q[:, part], self._temperature, None if log_prior is None else log_prior[:, part])
            for part in self._parts
        ]
        return sum(terms[1:], terms[0])

    @cached_property
    def _present(self) -> tuple[th.Tensor, th.Tensor | None]:
        return self._here()

    @property
    def q_values(self) -> th.Tensor:
        """Q(s, ·), (n, A), forbidden actions included. Where Q is a sum over components, these are its terms."""
        return self._present[0]

    @cached_property
    def q(self) -> th.Tensor:
        """Q(s, a) of the actions taken, (n,)."""
        return self.q_values.gather(1, self._actions).sum(dim=1)

    @cached_property
    def values(self) -> th.Tensor:
        """``V(s) = τ·log Σₐ prior·exp(Q/τ)``, (n,)."""
        return self._soft_value(*self._present)

    @cached_property
    def next_values(self) -> th.Tensor:
        """V(s'), (n,), from the same network. The target network's is in the batch's ``targets``."""
        return self._soft_value(*self._there())

    @cached_property
    def log_probs(self) -> th.Tensor:
        """``log π(a|s) = log prior + (Q − V)/τ`` of the actions taken, (n,)."""
        if self._temperature == 0:
            raise ValueError("now.log_probs needs temperature > 0: at 0 the policy is greedy, and has no gradient")
        log_ratio, log_prior = (self.q - self.values) / self._temperature, self._present[1]
        if log_prior is None:
            return log_ratio
        return log_ratio + log_prior.expand_as(self.q_values).gather(1, self._actions).sum(dim=1)
