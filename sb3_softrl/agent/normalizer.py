"""The normaliser: it measures the env's units, so that the networks learn in standard ones."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_softrl.agent.distributions import Family
from sb3_softrl.agent.edges import Edge, Frame, find_readers
from sb3_softrl.agent.statistics import Moments, RewardMoments
from sb3_softrl.common.arrays import astype, library, like
from sb3_softrl.common.observations import Observations, network_space

#: A bound beyond this stands for none.
NO_BOUND = 1e18
# Fewer steps say little about the units, so until then new weights keep their standardised values as the units change.
_SETTLING_STEPS = 1000
# Between two measurements a feature may leave its range. It then counts as at most this many spreads from its mean.
_LIMIT = 50.0
# If a feature's spread grows by more at once, it has only begun to vary, and its weights are not scaled up to match.
_GROWTH = 3.0
_INTERVAL, _PROBES = 8192, 8


class Normalizer:
    """Standardises the features of Box observations, scales values, and maps an actor's outputs from [−1, 1].

    It changes only when it is told to measure, which is never during an update. The weights at its edges are then
    converted, so that the networks compute what they did. Only new weights are left as they are.
    """

    def __init__(self, space: Any, new: bool) -> None:
        self._parts: dict[Any, Any] = dict(space.items()) if isinstance(space, spaces.Dict) else {None: space}
        boxes = {key: one for key, one in self._parts.items() if type(one) is spaces.Box and not is_image_space(one)}
        ends = list(accumulate((box.low.size for box in boxes.values()), initial=0))
        #: Where each part of an observation that has units stands among the features.
        self.spans = {key: slice(*pair) for key, pair in zip(boxes, pairwise(ends), strict=True)}
        self.frame = self.identity = Frame.identity(ends[-1])
        self.edges: dict[nn.Module, Edge] = {}
        #: Whether the weights are still little more than their random start.
        self.new = new
        #: Whether the policy is being given features that are standardised already.
        self.bypassed = False
        self.features, self.rewards, self.unseen_steps = Moments(), RewardMoments(), 0
        #: For each parameter, a running sum of its gradients' squared norms, and that sum's weight. Engines keep it.
        self.gradient_sizes = np.zeros((0, 2))
        self._checksum: float | None = None
        self._units: tuple[Any, Any] = None, None  # A frame, and its features' units as one array.
        self._followers: Collection[nn.Module] = ()

    def state(self) -> dict[str, Any]:
        """What the policy's ``state_dict`` does not hold."""
        moments = {"features": asdict(self.features), "rewards": asdict(self.rewards)}
        others = {"unseen_steps": self.unseen_steps, "gradient_sizes": self.gradient_sizes, "checksum": self._checksum}
        return moments | others

    def restore(self, state: dict[str, Any]) -> None:
        self.features, self.rewards = Moments(**state["features"]), RewardMoments(**state["rewards"])
        self.unseen_steps, self._checksum = state["unseen_steps"], state["checksum"]
        self.gradient_sizes = np.array(state["gradient_sizes"], np.float64).reshape(-1, 2)

    # The edges.

    def connect(
        self,
        policy: nn.Module,
        run: Callable[[Observations], list[th.Tensor]],
        givers: dict[nn.Module, str],
        followers: Collection[nn.Module],
    ) -> None:
        """Find the policy's edges, which a user may have changed since the last time.

        :param run: From a batch of tensors to the outputs of every network.
        :param givers: The layers that give a ``"value"`` or an ``"action"``.
        :param followers: The layers of target networks.
        """
        readers, self._followers = {}, followers
        try:
            if self.spans:
                rows = th.tensor(self._probes(), dtype=th.float32, device=next(policy.parameters()).device)
                with self.bypassing():
                    readers = find_readers(policy, rows, self.spans.values(), lambda one: run(self._batch_of(one)))
        except Exception:  # The policy refuses made-up rows, or is spoilt. Its real steps will tell which.
            readers = {layer: edge.features for layer, edge in self.edges.items() if edge.features is not None}
        found = {layer: (readers.get(layer), givers.get(layer)) for layer in {**readers, **givers}}
        if found.keys() == self.edges.keys() and all(
            np.array_equal(found[layer][0], edge.features) and found[layer][1] == edge.gives  # type: ignore[arg-type]
            for layer, edge in self.edges.items()
        ):
            return
        if not self.frame.equals(self.identity):
            self.move(self.identity, convert=True)
            self.new = False
        for hook in (hook for edge in self.edges.values() for hook in edge.hooks):
            hook.remove()
        self.edges = {layer: Edge(self, layer, *roles) for layer, roles in found.items()}

    def _probes(self) -> np.ndarray:
        """Rows from all over the space, in which an extractor that clips or rescales a feature shows itself."""
        boxes = [self._parts[key] for key in self.spans]
        low, high = (np.concatenate([getattr(box, end).ravel() for box in boxes]) for end in ("low", "high"))
        low, high = np.nan_to_num(low.astype(float), neginf=-1e4), np.nan_to_num(high.astype(float), posinf=1e4)
        draws = np.random.default_rng(0).random((_PROBES, len(low)))
        draws[2:] = (low + draws[2:] * (high - low).clip(max=1e6)).clip(-NO_BOUND, NO_BOUND)
        return draws

    def _batch_of(self, rows: th.Tensor) -> Observations:
        batch = {}
        for key, part in self._parts.items():
            shape = len(rows), *network_space(part).shape  # type: ignore[misc]
            batch[key] = rows[:, self.spans[key]].reshape(shape) if key in self.spans else rows.new_zeros(shape)
        return batch.get(None, batch)

    @contextmanager
    def bypassing(self) -> Iterator[None]:
        """Around a call of the policy on what :meth:`standardized` gave, which is more precise than the hooks are."""
        before, self.bypassed = self.bypassed, True
        try:
            yield
        finally:
            self.bypassed = before

    def standardized(self, observations: Observations) -> Observations:
        """Computed in float64, since a mean may be far larger than the spread, as that of a timestamp is."""
        if (frame := self.frame) is self.identity or not self.reads_features:
            return observations
        if self._units[0] is not frame:
            self._units = frame, np.array([frame.centre, frame.gain, -frame.limit, frame.limit])
        parts = dict(observations) if isinstance(observations, dict) else {None: observations}
        for key, span in self.spans.items():
            part, xp = parts[key], library(parts[key])
            units = like(part, self._units[1][:, span].reshape(4, *part.shape[1:]))
            parts[key] = astype(xp.minimum(xp.maximum((part - units[0]) * units[1], units[2]), units[3]), np.float32)
        return parts.get(None, parts)

    @property
    def reads_features(self) -> bool:
        return any(edge.features is not None for edge in self.edges.values())

    @th.no_grad()
    def move(self, frame: Frame, convert: bool | None = None, virtual: Frame | None = None) -> None:
        """Work in another frame from now on.

        :param convert: Whether to convert the weights. By default that is done unless they are new.
        :param virtual: The frame that the weights are taken to be in.
        """
        if not self.new if convert is None else convert:
            changed = [not np.array_equal(*both) for both in zip(frame, self.frame, strict=True)]
            roles = {"value": any(changed[3:5]), "action": any(changed[5:]), None: False}
            for edge in self.edges.values():
                if roles[edge.gives] or (edge.features is not None and any(changed[:2])):
                    own = edge.parameters
                    for parameter, value in zip(own, edge.converted(own, virtual or self.frame, frame), strict=True):
                        parameter.copy_(value)
        self.frame = frame

    def _is_free(self, edge: Edge) -> bool:
        """A frozen layer keeps its units, and so its very weights."""
        return edge.layer in self._followers or all(one.requires_grad for one in edge.parameters)

    def _free_features(self) -> np.ndarray:
        read, frozen = np.zeros((2, len(self.frame.centre) + 1), bool)
        for edge in self.edges.values():
            if edge.features is not None:
                (read if self._is_free(edge) else frozen)[edge.features] = True
        return (read & ~frozen)[:-1]

    def _can_scale(self, role: str) -> bool:
        edges = [edge for edge in self.edges.values() if edge.gives == role]
        return bool(edges) and all(map(self._is_free, edges))

    # Measuring.

    def fit_actions(self, family: Family) -> np.ndarray | None:
        """Spread the actor's means over the box. Returns each dimension's scale, unless that is done or needless."""
        if np.ndim(self.frame.action_scale) or not (family.box and self._can_scale("action")):
            return None
        centre, radius = family.box.centre.astype(np.float64), family.box.radius.astype(np.float64)
        bounded, logits = (radius > 0) & (np.abs(centre) + radius < NO_BOUND), np.zeros(family.n_logits)
        shift, scale = np.where(bounded, centre, 0), np.where(bounded, radius, 1)
        self.move(self.frame._replace(action_shift=np.append(logits, shift), action_scale=np.append(logits + 1, scale)))
        return scale

    def vouch(self, parameters: Sequence[th.Tensor]) -> None:
        """Note the random start, by which :meth:`begin` can tell whether a user has put in other weights."""
        self._checksum = _checksum(parameters)

    def begin(self, parameters: Sequence[th.Tensor]) -> None:
        """Before the first step. Until they are measured, new weights see no feature and give values of 0."""
        if self._checksum is not None and self.new:
            self.new = math.isclose(self._checksum, _checksum(parameters), rel_tol=1e-9)
        self._checksum = None
        if self.new and not self.features.count + self.rewards.count:
            scale = 0.0 if self._can_scale("value") else self.frame.value_scale
            self.move(self.frame._replace(gain=np.where(self._free_features(), 0, self.frame.gain), value_scale=scale))

    @property
    def is_due(self) -> bool:
        """Whether to measure before this update. That is more often at the start, and at once for plain weights."""
        if self.frame is self.identity and self.edges:
            return True
        count = self.rewards.count
        return self.unseen_steps >= (min(count, _INTERVAL) if count >= _SETTLING_STEPS else count // 8)

    def measure_features(self, observations: Observations) -> None:
        if not (free := self._free_features()).any():
            return
        parts = observations if isinstance(observations, dict) else {None: observations}
        old = self.frame
        self.features.add(np.concatenate([parts[key].reshape(len(parts[key]), -1) for key in self.spans], axis=1))
        varies = free & ((spreads := self.features.spreads) > 0)
        gain = np.where(varies, 1 / np.where(varies, spreads, 1), old.gain)
        centre, limit = np.where(free, self.features.mean, old.centre), np.where(varies, _LIMIT, old.limit)
        virtual = old._replace(gain=np.where(old.limit < np.inf, np.minimum(old.gain, _GROWTH * gain), old.gain))
        self.move(old._replace(centre=centre, gain=gain, limit=limit), virtual=virtual)

    def measure_rewards(self, rewards: np.ndarray, terminated: np.ndarray) -> None:
        self.rewards.add_steps(rewards, terminated)
        self.unseen_steps = 0

    def fit_values(self, gamma: float, temperature: float, span: float, terms: int) -> None:
        """After the measuring. A large return becomes ``span`` units of a value, which is a sum of ``terms``."""
        level, size = self.rewards.returns(gamma, temperature)
        if size and self._can_scale("value"):
            self.move(self.frame._replace(value_shift=level / terms, value_scale=size / span / terms))
        self.new &= self.rewards.count < _SETTLING_STEPS


def _checksum(parameters: Sequence[th.Tensor]) -> float:
    return sum(float(one.detach().cpu().double().abs().sum()) for one in parameters)
