"""From what a policy gives to an action for the env: ``Family.mode`` and ``Family.to_env`` in PyTorch."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_softrl.agent.distributions import Family, Gaussian, discrete_family
from sb3_softrl.agent.product import Leaf, Product
from sb3_softrl.agent.q_actions import Combinations


def _torch_dtype(space: Any) -> th.dtype:
    return th.from_numpy(np.zeros(0, space.dtype)).dtype


class BestChoice(nn.Module):
    """From logits to the likeliest discrete action."""

    start: th.Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.parts = [(part.start, part.stop) for part in discrete_family(space).parts]
        self.single, self.dtype = isinstance(space, spaces.Discrete), _torch_dtype(space)
        self.register_buffer("start", th.tensor(np.array(getattr(space, "start", 0), np.int64)))

    def forward(self, logits: th.Tensor) -> th.Tensor:
        choices = [logits[:, first:last].argmax(dim=1) for first, last in self.parts]
        return ((choices[0] if self.single else th.stack(choices, dim=1)) + self.start).to(self.dtype)


class BestCombination(nn.Module):
    actions: th.Tensor

    def __init__(self, family: Combinations) -> None:
        super().__init__()
        self.register_buffer("actions", th.tensor(family.actions))

    def forward(self, logits: th.Tensor) -> th.Tensor:
        return self.actions[logits.argmax(dim=1)]


class IntoBox(nn.Module):
    """Clips flat actions to the box. If the family is squashed, they come from [−1, 1]ᵈ and are stretched first."""

    low: th.Tensor
    high: th.Tensor
    centre: th.Tensor
    radius: th.Tensor

    def __init__(self, family: Gaussian) -> None:
        super().__init__()
        self.squashed, self.shape, self.dtype = family.squashed, family.space.shape, _torch_dtype(family.space)
        for name in ("low", "high", "centre", "radius"):
            self.register_buffer(name, th.tensor(getattr(family, name)))

    def forward(self, actions: th.Tensor) -> th.Tensor:
        actions = actions.to(self.low.dtype)
        if self.squashed:
            actions = self.centre + self.radius * actions
        return actions.maximum(self.low).minimum(self.high).to(self.dtype).reshape(-1, *self.shape)


class IntoEnv(nn.Module):
    """From a policy's logits, followed by its flat Box action, to each plain part of the env's action."""

    def __init__(self, family: Family, space: Any) -> None:
        super().__init__()
        leaves = leaves_in(family, space)
        self.spans = [(leaf.params[0], leaf.params[0] + (leaf.family.n_logits or leaf.family.size)) for leaf in leaves]
        self.parts = nn.ModuleList(map(_module_for, leaves))

    def forward(self, outputs: th.Tensor) -> list[th.Tensor]:
        return [part(outputs[:, first:last]) for part, (first, last) in zip(self.parts, self.spans, strict=True)]


def leaves_in(family: Family, space: Any) -> list[Leaf]:
    if isinstance(family, Product):
        return family.leaves
    return [Leaf((), space, family, list(range(2 * family.box.size if family.box else family.n_logits)), slice(None))]


def _module_for(leaf: Leaf) -> nn.Module:
    if isinstance(leaf.family, Combinations):
        return BestCombination(leaf.family)
    return IntoBox(leaf.family) if leaf.family.box else BestChoice(leaf.space)
