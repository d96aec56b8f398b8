"""What a loss sees of the networks as they are now. Each quantity is computed when it is first read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch as th

from sb3_softrl.agent.batches import Draws, SoftSteps
from sb3_softrl.agent.distributions import FORBIDDEN, HALF_LOG_2PI
from sb3_softrl.agent.gaussian_policy import params_from
from sb3_softrl.agent.networks import TARGET
from sb3_softrl.agent.priors import BoxDensity
from sb3_softrl.common.arrays import like
from sb3_softrl.common.observations import Observations

# An engine's `forward`: from names, observations and any actions to the networks' outputs, with gradients.
Forward = Callable[..., list[th.Tensor]]


class _Outputs:
    def __init__(self, agent: Any, forward: Forward, states: tuple[Observations, ...], actions: th.Tensor) -> None:
        self._agent, self._forward, self._states, self._actions = agent, forward, states, actions
        self._known: dict[str, th.Tensor] = {}

    def __getitem__(self, name: str) -> th.Tensor:
        """The outputs of one of the class's ``networks()`` for the batch's observations and actions, (n, outputs)."""
        if name not in self._known:
            self._known[name] = self.network(name)
        return self._known[name]

    def network(self, name: str, actions: th.Tensor | None = None, *, next: bool = False) -> th.Tensor:
        """The outputs of one of the class's ``networks()``, (n, outputs).

        :param name: A target network's outputs have no gradient.
        :param actions: For a network that takes one, in place of the batch's: each choice one-hot or as probabilities,
            then each Box dimension in [−1, 1]. The gradient flows on into them.
        :param next: Read the batch's next observations, which only a replayed batch has.
        """
        agent = self._agent
        require_declared(agent, name)
        if next and len(self._states) == 1:
            raise ValueError("next=True needs a replayed batch: an on-policy one has no next observations")
        if actions is not None and not agent.takes_action(name):
            raise ValueError(f"The network {name!r} takes no actions; declare it with takes_action=True")
        if actions is None and agent.takes_action(name):
            actions = self._encoded_actions()
        with th.set_grad_enabled(th.is_grad_enabled() and not name.endswith(TARGET)):
            return self._forward([name], self._states[next], actions)[0]

    def _encoded_actions(self) -> th.Tensor:
        return self._agent.family.encoded(self._actions)


def require_declared(agent: Any, name: str) -> None:
    if name not in agent.declared:
        raise ValueError(f"There is no network {name!r}: networks() declares {list(agent.declared) or 'none'}")


class PolicyOutputs(_Outputs):
    """The actor and the critic on a batch. Each attribute is (n,), has gradients, and respects masks and squashing."""

    values: th.Tensor
    """V(s)."""

    def __init__(self, agent: Any, forward: Forward, observations: Observations, batch: Any, critic: bool) -> None:
        super().__init__(agent, forward, (observations,), batch.actions)
        params, *values = forward(["actor", "critic"] if critic else ["actor"], observations, batch.actions)
        self._family, self._old_params = agent.family, batch.old_params
        self._params = agent.family.masked(params, batch.masks)
        if critic:
            self.values = values[0].view(-1)

    @property
    def logits(self) -> th.Tensor:
        """For discrete actions, (n, choices), in a mask's layout. A forbidden choice has −1e30."""
        if not self._family.parts:
            raise ValueError("now.logits needs discrete actions, but the action space is a Box")
        return self._params[:, : self._family.n_logits].clamp(min=FORBIDDEN)

    @cached_property
    def log_probs(self) -> th.Tensor:
        """log π(a|s) of the actions taken. A squashed action's density is on [−1, 1]ᵈ."""
        log_probs = self._family.log_prob(self._params, self._actions)
        return log_probs - self._family.squashing(self._actions) if self._family.squashed else log_probs

    @cached_property
    def entropy(self) -> th.Tensor:
        """The exact entropy of π(·|s)."""
        return self._family.entropy(self._params)

    @cached_property
    def kl(self) -> th.Tensor:
        """The exact KL(π_old‖π), where π_old collected the batch."""
        return self._family.kl(self._old_params, self._params)


class QOutputs(_Outputs):
    """The Q-network on a batch, with gradients. V and π respect the masks and the prior."""

    def __init__(
        self, agent: Any, forward: Forward, states: tuple[Observations, ...], masks: tuple[Any, ...], columns: th.Tensor
    ) -> None:
        starts = like(columns, [part.start for part in agent.layout.parts])
        super().__init__(agent, forward, states, columns.reshape(len(columns), -1) - starts)
        self._masks, self._columns, self._layout = masks, columns, agent.layout

    @cached_property
    def _log_prior(self) -> th.Tensor | None:
        return like(self._columns, self._agent.log_prior(self._states[0], self._masks[0]))

    @cached_property
    def q_values(self) -> th.Tensor:
        """Q(s, ·), (n, A), forbidden actions included. Where Q is a sum over components, these are its terms."""
        return self._forward(["q"], self._states[0])[0]

    @cached_property
    def q(self) -> th.Tensor:
        """Q(s, a) of the actions taken, (n,)."""
        return self._layout.taken(self.q_values, self._columns)

    @cached_property
    def values(self) -> th.Tensor:
        """``V(s) = τ·log Σₐ prior·exp(Q/τ)``, (n,)."""
        return self._layout.values(self.q_values, self._agent.temperature, self._log_prior)

    @cached_property
    def next_values(self) -> th.Tensor:
        """V(s'), (n,), from the same network. The target network's is in the batch's ``targets``."""
        log_prior = self._agent.log_prior(self._states[1], self._masks[1])
        return self._layout.values(self._forward(["q"], self._states[1])[0], self._agent.temperature, log_prior)

    @cached_property
    def log_probs(self) -> th.Tensor:
        """``log π(a|s) = log prior + (Q − V)/τ`` of the actions taken, (n,)."""
        if self._agent.temperature == 0:
            raise ValueError("now.log_probs needs temperature > 0: at 0 the policy is greedy, and has no gradient")
        log_ratio = (self.q - self.values) / self._agent.temperature
        if self._log_prior is None:
            return log_ratio
        return log_ratio + self._layout.taken(self._log_prior.expand_as(self.q_values), self._columns)


class ActorCriticOutputs(_Outputs):
    """SoftAC's networks on a batch. The actor draws a new action in each state, and gradients flow through it."""

    actions: th.Tensor
    """The new actions, (n, d), in [−1, 1]."""
    log_probs: th.Tensor
    """Their log π, (n,)."""
    log_ratios: th.Tensor
    """Their log(π/prior), (n,)."""

    def __init__(self, agent: Any, steps: SoftSteps, actions: th.Tensor, temperature: float) -> None:
        super().__init__(agent, agent.engine.forward, (steps.here.observations, steps.there.observations), actions)
        self._there, self._temperature, self._combine = (
            steps.there,
            temperature,
            th.amin if steps.lowest_critic else th.mean,
        )
        with th.set_grad_enabled(steps.trains_actor):
            self.actions, self.log_probs, self.log_ratios = self._draw(steps.here)

    def _encoded_actions(self) -> th.Tensor:
        return self._actions

    def _draw(self, draws: Draws) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        family, tensor = self._agent.family, self._agent.engine.tensor
        mean, log_std = family.split(params_from(self._forward(["actor"], draws.observations)[0]))
        u = mean + log_std.exp() * (noise := tensor(draws.noise))
        log_probs = -(0.5 * noise.square() + log_std + HALF_LOG_2PI).sum(dim=1)
        prior = BoxDensity._make(tensor(one.astype("f")) if type(one) is np.ndarray else one for one in draws.prior)
        return u.tanh(), log_probs - family.squashing(u), log_probs - prior.at(u)

    @cached_property
    def q(self) -> th.Tensor:
        """Each critic's Q(s, a) of the batch's actions, (n, critics)."""
        return th.cat(self._forward(self._agent.critics, self._states[0], self._actions), dim=1)

    @cached_property
    def values(self) -> th.Tensor:
        """``Q − τ·log(π/prior)`` of the new actions, (n,). It trains only the actor."""
        q = self._forward(self._agent.critics, self._states[0], self.actions, frozen=True)
        return self._combine(th.cat(q, dim=1), dim=1) - self._temperature * self.log_ratios

    @cached_property
    @th.no_grad()
    def next_values(self) -> th.Tensor:
        """The same in the next states, by the target critics, and with no gradient."""
        actions, _, log_ratios = self._draw(self._there)
        q = self._forward([name + TARGET for name in self._agent.critics], self._states[1], actions)
        return self._combine(th.cat(q, dim=1), dim=1) - self._temperature * log_ratios
