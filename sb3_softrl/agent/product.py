"""Dict and Tuple actions: a product of independent distributions, so log-probabilities, entropies and KLs add up."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_softrl.agent.distributions import Categoricals, Family, Gaussian, discrete_family
from sb3_softrl.common.arrays import Array, astype, library
from sb3_softrl.common.structures import Path, is_composite, leaves_of, nest


class Leaf(NamedTuple):
    """One plain part of an action, and where it lies in a row of params and in a flat action."""

    path: Path
    space: Any
    family: Any
    params: list[int]
    values: slice


class Product(Family):
    """The params are all the logits, then all the means, then every log σ. An action is the choices, then the rest."""

    def __init__(self, space: Any, squashed: bool) -> None:
        own = [(path, leaf, family_of(leaf, squashed)) for path, leaf in leaves_of(space)]
        sizes = [part.stop - part.start for *_, family in own for part in family.parts]
        boxes = [family.box for *_, family in own if family.box]
        self.space, self.choices = space, Categoricals(spaces.MultiDiscrete(sizes)) if sizes else None
        self.parts = self.choices.parts if self.choices else ()
        if boxes:
            low, high = (np.concatenate([getattr(box, end) for box in boxes]) for end in ("low", "high"))
            self.box, self.squashed = Gaussian(spaces.Box(low, high, dtype=low.dtype), squashed), squashed
        #: Each side with its columns of the params, and of an action.
        self.sides: list[tuple[Any, slice, slice]] = []
        if self.choices:
            self.sides.append((self.choices, slice(self.n_logits), slice(len(sizes))))
        if self.box:
            self.sides.append((self.box, slice(self.n_logits, None), slice(len(sizes), None)))
        self.leaves = list(self._placed(own))

    def _placed(self, own: list[tuple[Path, Any, Family]]) -> Iterator[Leaf]:
        logit, choice, mean, value = 0, 0, self.n_logits, len(self.parts)
        for path, space, family in own:
            if family.box:
                means = np.arange(mean, mean := mean + family.box.size)
                columns, values = (
                    [*means.tolist(), *(means + self.n_normals).tolist()],
                    slice(value, value := value + len(means)),
                )
            else:
                columns = list(range(logit, logit := logit + family.n_logits))
                values = slice(choice, choice := choice + len(family.parts))
            yield Leaf(path, space, family, columns, values)

    @property
    def flat_space(self) -> spaces.Box:
        """What a buffer holds."""
        return spaces.Box(-np.inf, np.inf, (len(self.parts) + self.n_normals,))

    def sample(self, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.concatenate([side.sample(params[:, own], rng) for side, own, _ in self.sides], 1, dtype=np.float32)

    def mode(self, params: Array) -> Array:
        modes = [self.from_buffer(side.mode(params[:, own])) for side, own, _ in self.sides]
        return library(params).concatenate(modes, axis=1)

    def log_prob(self, params: Array, actions: Array) -> Array:
        return sum(side.log_prob(params[:, own], actions[:, values]) for side, own, values in self.sides)

    def entropy(self, params: Array) -> Array:
        return sum(side.entropy(params[:, own]) for side, own, _ in self.sides)

    def kl(self, old: Array, new: Array) -> Array:
        return sum(side.kl(old[:, own], new[:, own]) for side, own, _ in self.sides)

    def leaves_to_env(self, actions: Array) -> list[Array]:
        """A batch for each plain part of the action."""
        return [leaf.family.to_env(leaf.family.from_buffer(actions[:, leaf.values])) for leaf in self.leaves]

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """An array of objects: a dict or a tuple for each env, which is how a VecEnv takes them."""
        batches, result = self.leaves_to_env(actions), np.empty(len(actions), object)
        for row in range(len(actions)):
            result[row] = nest(self.space, (batch[row] for batch in batches))
        return result

    def from_buffer(self, actions: Array) -> Array:
        return astype(actions, np.float32)

    def fisher(self, params: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        blocks = [(side.fisher(params[:, own]), own) for side, own, _ in self.sides]
        return lambda tangent: np.concatenate([block(tangent[:, own]) for block, own in blocks], axis=1)


def family_of(space: Any, squashed: bool = False) -> Family:
    if is_composite(space):
        return Product(space, squashed)
    return Gaussian(space, squashed) if isinstance(space, spaces.Box) else discrete_family(space)
