"""``autoscale``: noticing that an env's units are beyond a network, and choosing the coordinates to train it in."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_softrl.agent.layers import features_of, input_layers, last_layer
from sb3_softrl.agent.product import family_of
from sb3_softrl.common.structures import has_box
from sb3_softrl.data.statistics import Statistics, Steps
from sb3_softrl.engines.coordinates import Coordinates, Units

# Over this many steps the units are still being measured, and a new network is redrawn in them as they change.
SETTLING_STEPS = 1000
# What a network follows unaided: features up to this size, which vary by this much, and by this share of their size.
_LARGE_FEATURE, _SMALL_SPREAD, _SMALL_SHARE = 20.0, 0.005, 0.005
_LARGE_REWARD, _SMALL_REWARD = 12.0, 0.01
# Learning often makes features and rewards grow, and the network with them, so later the limits are this much wider.
_LATER = 5.0
# An action bound beyond this stands for no bound.
_NO_BOUND = 1e5


@dataclass
class Scaling:
    """What a model knows of its env's units."""

    enabled: bool = False
    active: bool = False
    statistics: Statistics = field(default_factory=Statistics)
    unseen_steps: int = 0
    # Whether the weights are little more than their random start, and their checksum when they were last in our hands.
    settling: bool = True
    checksum: float | None = None
    # The coordinates.
    centres: Any = None
    scales: Any = None
    value_scale: float = 1.0
    value_shift: float = 0.0
    actions_scaled: bool = False
    # The scales that the first layers' weights were drawn or shrunk for.
    fitted_scales: Any = None
    norms: dict[str, list[float]] = field(default_factory=dict)
    # The layers that read features, once they have been looked for. It is not saved.
    inputs: dict[nn.Linear, np.ndarray] | None = None

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Scaling":
        return cls(**{**saved, "statistics": Statistics(**saved["statistics"])})


class Autoscaler:
    """Keeps a model's statistics, and gives its engine the coordinates that follow from them.

    The model holds only the state, and makes one of these when it needs one.
    """

    def __init__(self, model: Any, state: Scaling) -> None:
        self._model, self._state = model, state

    def start(self) -> None:
        """For a new policy. Its actions are the one thing whose units are known before any step."""
        model, self._state.enabled = self._model, self.enabled
        if self.enabled and self._action_layer() and _beyond_reach(box := family_of(model.action_space).box):
            self._state.active = self._state.actions_scaled = True
            _rewrite({}, self._layers())
            log_std = model.policy.log_std.detach()
            half_range = log_std.new_tensor(_action_units(box)[1]).log()
            log_std += half_range if log_std.shape[-1] == len(half_range) else half_range.mean()
        self.vouch()

    @property
    def enabled(self) -> bool:
        return self._model.autoscale and self._model.get_vec_normalize_env() is None

    @property
    def active(self) -> bool:
        return self._state.active and self.enabled

    @property
    def statistics(self) -> Statistics:
        return self._state.statistics

    def to_save(self) -> dict[str, Any]:
        return asdict(replace(self._state, checksum=self._state.checksum or self._checksum(), inputs=None))

    # Weights that a user has put in are never redrawn.

    def _checksum(self) -> float | None:
        parameters = self._model.policy.parameters() if self._state.settling else ()
        return sum(float(one.detach().cpu().double().abs().sum()) for one in parameters) or None

    def vouch(self) -> None:
        """Call before user code gets the model."""
        self._state.checksum = self._state.checksum or self._checksum()

    def _verify(self) -> None:
        state = self._state
        state.settling = math.isclose(self._checksum() or 0, state.checksum or 0, rel_tol=1e-12)
        state.checksum = None

    # Measuring.

    def count(self, n_steps: int) -> None:
        self._state.unseen_steps += n_steps

    @property
    def unseen_steps(self) -> int:
        return self._state.unseen_steps

    def is_due(self, interval: int) -> bool:
        """Whether to call :meth:`see` before this update. That is more often at the start."""
        if self._state.checksum is not None:
            self._verify()
        count = self.statistics.count
        return self._state.unseen_steps >= min(interval, count, abs(SETTLING_STEPS - count) or count)

    def see(self, steps: Steps, wait: bool) -> bool:
        """Take in more steps, and renew the coordinates. Returns whether that has changed what the networks compute.

        :param wait: Change nothing before ``SETTLING_STEPS``, because each change costs a rollout.
        """
        state, model = self._state, self._model
        if state.enabled != self.enabled:  # The steps so far were in other units, or their features went unmeasured.
            vars(state).update(vars(Scaling(self.enabled, settling=False, actions_scaled=state.actions_scaled)))
        early, state.unseen_steps = state.statistics.count < SETTLING_STEPS, 0
        features = features_of(
            model.observation_space if state.enabled else None, steps.observations, len(steps.rewards)
        )
        state.statistics.add(features, steps)
        redraw, state.settling = state.settling, state.settling and state.statistics.count < SETTLING_STEPS
        if wait and state.statistics.count < SETTLING_STEPS:
            return False
        if not (state.enabled and (state.active or self._out_of_range(early))):
            return False

        before, value_scale = self._layers() if state.active else {}, state.value_scale
        state.centres, state.scales = state.statistics.centres, self._feature_scales()
        shift, state.value_scale = self._value_units()
        if redraw or state.fitted_scales is None:
            state.value_shift, state.fitted_scales = shift, state.scales
        if redraw:
            _rewrite(before, self._layers())
        changed = redraw or self._shrink_outgrown()
        if changed or not state.active or not 0.1 < state.value_scale / value_scale < 10:
            model.policy.optimizer.state.clear()  # Its moments belong to other coordinates.
            state.norms = {}
        state.active = True
        model._refresh().coordinates = self.coordinates()
        return changed

    def _out_of_range(self, early: bool) -> bool:
        statistics, widening = self.statistics, 1 if early else _LATER
        size, spreads = np.abs(statistics.centres), statistics.spreads
        beyond = size + spreads > widening * _LARGE_FEATURE
        # Few steps say little about how far a feature varies, or about a reward that is mostly 0.
        sure = statistics.count >= SETTLING_STEPS
        if early and sure:
            beyond |= (spreads > 0) & (spreads < np.maximum(_SMALL_SPREAD, _SMALL_SHARE * size))
        typical = abs(statistics.reward_mean) + statistics.reward_deviation / 3
        tiny = 0 < statistics.largest_reward < _SMALL_REWARD and self._model.current_temperature < _SMALL_REWARD
        if typical > (widening if sure else _LATER) * _LARGE_REWARD or (sure and tiny):
            return True
        return bool(beyond.any()) and any(beyond[used[used >= 0]].any() for used in self._input_layers().values())

    def _feature_scales(self) -> np.ndarray:
        spreads = self.statistics.spreads
        return np.where(spreads > 0, spreads, np.maximum(np.abs(self.statistics.centres), 1))

    def _value_units(self) -> tuple[float, float]:
        """Where values start, and the unit in which they are likely to end within ``_value_span`` of that."""
        statistics, model = self.statistics, self._model
        horizon = statistics.horizon(model.gamma)
        mean, deviation = statistics.reward_mean, statistics.reward_deviation
        # Where episodes terminate, values run down to 0. Where none does, a constant in the reward only shifts them.
        # A constant cost must not be shifted away: values that start too high are what sends a policy to new states.
        shifted = statistics.has_signal and not statistics.has_terminated
        per_step = (min(abs(mean), deviation) if shifted else abs(mean)) + model.current_temperature
        single = statistics.reward_range if shifted else statistics.largest_reward
        size = max(per_step * horizon + deviation * math.sqrt(horizon), single)
        return mean * horizon * shifted, size / model._value_span or 1.0

    # The layers.

    def _input_layers(self) -> dict[nn.Linear, np.ndarray]:
        if self._state.inputs is None:
            statistics, model = self.statistics, self._model
            offsets = np.random.default_rng(0).uniform(0, 0.5, (4, len(statistics.centres)))
            rows = statistics.centres + offsets * np.maximum(self._feature_scales(), 1e-3 * np.abs(statistics.centres))
            self._state.inputs = input_layers(model.policy, model.observation_space, rows, model._run_networks)
        return self._state.inputs

    def _action_layer(self) -> list[nn.Linear]:
        """The layer that gives the mean action in the env's units. A squashed policy has none."""
        policy = self._model.policy
        unsquashed = hasattr(policy, "log_std") and hasattr(policy, "action_net") and not policy.squash_output
        return last_layer(policy.action_net) if unsquashed and has_box(self._model.action_space) else []

    def _value_layers(self) -> list[nn.Linear]:
        return [layer for network in self._model._value_networks() for layer in last_layer(network)]

    def _layers(self) -> dict[nn.Linear, Units]:
        state, terms = self._state, self._model._value_terms
        inputs = {} if state.scales is None else self._input_layers()
        outputs: dict[nn.Linear, Any] = dict.fromkeys(
            self._value_layers(), (state.value_shift / terms, state.value_scale / terms)
        )
        if state.actions_scaled:
            family = family_of(self._model.action_space)
            (middle, half), logits = _action_units(family.box), np.zeros(family.n_logits)
            outputs |= dict.fromkeys(self._action_layer(), (np.append(logits, middle), np.append(logits + 1, half)))
        layers = {}
        for layer in {**inputs, **outputs}:
            centre, scale = np.zeros(layer.in_features), np.ones(layer.in_features)
            if layer in inputs:  # An input that is no feature has the index −1.
                centre, scale = np.append(state.centres, 0)[inputs[layer]], np.append(state.scales, 1)[inputs[layer]]
            shift, gain = (np.full(layer.out_features, value) for value in outputs.get(layer, (0.0, 1.0)))
            layers[layer] = Units(centre, gain[:, None] / scale, gain, shift)
        return layers

    def _shrink_outgrown(self) -> bool:
        """Scale down weights that the units have left far too large for steps to bring back, and say if there were any.

        That is a value layer that is huge beside the rewards, or the weights of a feature that has begun to vary.
        """
        state, changed = self._state, False
        outgrown = np.append(state.scales > 10 * state.fitted_scales, False)
        state.fitted_scales = np.where(outgrown[:-1], state.scales, state.fitted_scales)
        for layer, units in self._layers().items():
            weight, bias = _standardized(layer, units)
            sizes = np.sqrt(np.square(weight).mean(axis=0))
            columns = outgrown[self._input_layers().get(layer, -1)] & (sizes > 3)
            if layer in self._value_layers() and (size := np.sqrt(np.square(weight).mean())) > 30:
                weight, bias = weight * (0.1 / size), bias * 0
            elif columns.any():
                weight[:, columns] *= 0.3 / sizes[columns]
            else:
                continue
            _write(layer, units, weight, bias)
            changed = True
        return changed

    def attach(self, engine: Any) -> Any:
        """Give coordinates to a new engine, whose policy may have other layers than the last one's."""
        self._state.inputs = None
        engine.coordinates = self.coordinates()
        return engine

    def coordinates(self) -> Coordinates | None:
        if not self.active:
            return None
        state, model = self._state, self._model
        trained = {one for group in model.policy.optimizer.param_groups for one in group["params"]}
        named = [(name, one) for name, one in model.policy.named_parameters() if one in trained]
        norms = {one: state.norms.setdefault(name, [0.0, 0.0]) for name, one in named}
        # The critic's loss is in units of the reward squared, and the actor's in those of its advantages.
        power = 2 if getattr(model, "normalize_advantage", False) else 1
        return Coordinates(self._layers(), norms, state.value_scale**-power)


def _action_units(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The middle of each range and half its width; 0 and 1 where it has no width or no bounds."""
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = (low < high) & (np.maximum(-low, high) < _NO_BOUND)
    return np.where(bounded, low / 2 + high / 2, 0), np.where(bounded, high / 2 - low / 2, 1)


def _beyond_reach(space: Any) -> bool:
    """Whether draws from a standard normal would be a poor start: nearly all clipped, or all in a speck of the box."""
    middle, half = _action_units(space)
    return bool(((half > _LARGE_FEATURE) | (half < 0.05) | (np.abs(middle) - half > 2)).any())


def _standardized(layer: nn.Linear, units: Units | None) -> tuple[np.ndarray, np.ndarray]:
    weight, bias = (one.detach().cpu().numpy().astype(np.float64) for one in (layer.weight, layer.bias))
    if units is not None:
        units.to_standard(weight, bias)
    return weight, bias


@th.no_grad()
def _write(layer: nn.Linear, units: Units, weight: np.ndarray, bias: np.ndarray) -> None:
    units.to_raw(weight, bias)
    layer.weight.copy_(layer.weight.new_tensor(weight))
    layer.bias.copy_(layer.bias.new_tensor(bias))


def _rewrite(old: dict[nn.Linear, Units], new: dict[nn.Linear, Units]) -> None:
    """Keep the standardised weights, and so change the raw ones."""
    for layer, units in new.items():
        _write(layer, units, *_standardized(layer, old.get(layer)))
