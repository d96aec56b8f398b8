"""The agent: one module from raw observations and masks to the distribution of actions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.networks import TARGET, Stack, flattened
from sb3_softrl.agent.normalizer import Normalizer
from sb3_softrl.agent.priors import Prior
from sb3_softrl.agent.product import family_of
from sb3_softrl.agent.sequences import Sequences, observations_in
from sb3_softrl.common.arrays import Array, is_numpy
from sb3_softrl.common.observations import Observations, arrays_of, for_network, in_shape_of, network_space
from sb3_softrl.common.vec_normalize import normalized, unnormalized


class Agent(nn.Module, ABC):
    """A normaliser, named networks, a head and a prior. Training, ``predict``, datasets and exports all act by it.

    Tensors go through PyTorch. Arrays go through ``engine``, and then through the same formulas. Except in
    :meth:`forward`, observations are as a model gets them from its env: after ``VecNormalize``, if there is one.
    """

    #: The network from whose outputs the head makes the distribution.
    acting: str
    #: For a recurrent policy, that of one row of ``Sequences.memory``.
    memory_shape: Any = None
    #: A value is the sum of this many outputs.
    value_terms = 1

    def __init__(self, policy: Any, observation_space: Any, action_space: Any, family: Family) -> None:
        super().__init__()
        self.policy, self.family = policy, family
        self.observation_space, self.action_space = observation_space, action_space
        #: The layout of a mask.
        self.parts = family_of(action_space).parts
        self.prior = Prior(self.parts)
        # The policy holds it, so that a copy of the policy is whole.
        self.normalizer: Normalizer = vars(policy).get("_softrl_normalizer") or Normalizer(observation_space, False)
        self.vec_normalizer: VecNormalize | None = None
        self.engine: Any = None
        self.declared: dict[str, Any] = dict(policy._modules.get("networks") or {})
        self._shifted = network_space(observation_space) is not observation_space

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "engine": None}

    # The networks.

    @abstractmethod
    def _modules_by_name(self) -> dict[str, nn.Module]:
        """The policy's own networks, each with the module that gives its outputs."""

    @abstractmethod
    def _run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None) -> list[th.Tensor]: ...

    def _stacks(self) -> dict[str, Stack] | str:
        return f"the policy is a {type(self.policy).__name__}, not the stock MlpPolicy or MultiInputPolicy"

    def _givers(self) -> dict[nn.Module, str]:
        """The layers whose outputs are in the env's units: each a ``"value"`` or an ``"action"``."""
        return {}

    @property
    def networks(self) -> dict[str, nn.Module]:
        return self._modules_by_name() | self.declared

    def followed(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each network that has a target network, with it."""
        networks = self.networks
        return [(one, networks[name + TARGET]) for name, one in networks.items() if name + TARGET in networks]

    def stacks(self) -> dict[str, Stack] | str:
        """Each network as a stack of layers, or the reason why they are more than that."""
        own = self._stacks()
        declared = {name: Stack(one.layers, one.n_actions) for name, one in self.declared.items()}
        return own if isinstance(own, str) else own | declared

    def inputs(self, observations: Observations) -> Observations:
        """What :meth:`run` takes, once it is made of tensors."""
        counted = for_network(self.observation_space, observations) if self._shifted else observations
        return self.normalizer.standardized(counted)

    def run(self, names: Sequence[str], inputs: Any, actions: th.Tensor | None = None) -> list[th.Tensor]:
        """The outputs of these networks, each (n, outputs). What they share is computed once."""
        own = [name for name in names if name not in self.declared]
        with self.normalizer.bypassing():
            results = dict(zip(own, self._run(own, inputs, actions) if own else (), strict=True))
            if len(own) < len(names):
                features = flattened(observations_in(inputs), self.policy.observation_space)
                results |= {name: self.declared[name](features, actions) for name in names if name not in own}
        return [results[name] for name in names]

    def outputs(self, name: str, observations: Observations) -> Array:
        if type(observations) is np.ndarray or is_numpy(arrays_of(observations_in(observations))[0]):
            return self.engine.outputs(name, observations)
        if type(observations) is not Sequences:
            return self.run([name], self.inputs(observations))[0]
        observations.observations = self.inputs(observations.observations)
        return self.run([name], observations)[0]

    def connect(self) -> None:
        """Put the normaliser to work on the policy as it is now."""
        followers = {layer for _, target in self.followed() for layer in target.modules()}
        self.normalizer.connect(self.policy, self._run_all, self._givers(), followers)

    def _run_all(self, inputs: Any) -> list[th.Tensor]:
        first: Any = arrays_of(observations_in(inputs))[0]
        actions = first.new_zeros(len(first), self.family.n_logits + self.family.n_normals, dtype=th.float32)
        return [self.run([name], inputs, actions if self.takes_action(name) else None)[0] for name in self.networks]

    def takes_action(self, name: str) -> bool:
        return name in self.declared and self.declared[name].n_actions > 0

    # Acting.

    def forward(self, observations: Observations, masks: Array | None = None) -> Array:
        """The params of π(·|s) for a batch of raw observations."""
        if type(observations) is not Sequences:
            return self.params(normalized(self.vec_normalizer, observations), masks)
        observations.observations = normalized(self.vec_normalizer, observations.observations)
        return self.params(observations, masks)

    def for_prior(self, observations: Observations) -> Observations:
        """As the env gave them, if the prior reads them."""
        if not self.prior.reads_observations:
            return None
        return unnormalized(self.vec_normalizer, in_shape_of(self.observation_space, observations_in(observations)))

    @abstractmethod
    def params(self, observations: Observations, masks: Array | None) -> Array:
        """Those of ``family``, with the masks and the prior applied."""

    def played(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        """The params of what :meth:`sample` draws, which may add exploration to π."""
        return self.params(observations, masks)

    def mode(self, observations: Observations, masks: Array | None) -> Array:
        """The deterministic actions, for ``to_env``."""
        return self.family.mode(self.params(observations, masks))

    def sample(self, observations: Observations, masks: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
        """Random actions, for ``to_env``."""
        return self.family.sample(self.params(observations, masks), rng)

    def to_env(self, actions: Array) -> Array:
        return self.family.to_env(actions)
