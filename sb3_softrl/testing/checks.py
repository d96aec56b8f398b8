"""What every algorithm must get right, as checks that run in seconds."""

import io
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.base import SoftOnPolicyAlgorithm
from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.common.arguments import arguments_of, attribute_of
from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import soft_value_iteration
from sb3_softrl.testing.envs import VECTOR, Probe, Signals, WithInfo, small_mdp

_IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)
_SCALAR = spaces.Box(0, 1, (), np.float64)
_OBSERVATIONS = [
    ("MlpPolicy", _SCALAR),
    ("MlpPolicy", spaces.Discrete(3, start=5)),
    ("MlpPolicy", spaces.MultiDiscrete([2, 3], start=[-4, 7])),
    ("MlpPolicy", spaces.MultiBinary([2, 2])),
    ("CnnPolicy", _IMAGE),
    ("MultiInputPolicy", spaces.Dict({"a": VECTOR, "b": spaces.Discrete(2, start=-3), "c": _SCALAR, "d": _IMAGE})),
]
_DISCRETE = [spaces.Discrete(3, start=-7), spaces.MultiDiscrete([2, 3], np.int8, start=[5, -5]), spaces.MultiBinary(3)]
_BOXES = [spaces.Box(np.float32([-1, 10]), np.float32([0, 12])), spaces.Box(-1, 1, (2, 2), np.float16), _SCALAR]  # type: ignore[arg-type]

_QUICK_ROLLOUTS = {"n_steps": 16, "batch_size": 8, "n_epochs": 2}
_QUICK_REPLAY = {
    "learning_starts": 8,
    "batch_size": 8,
    "train_freq": 4,
    "gradient_steps": 2,
    "target_update_interval": 12,
}
_CONVERGING_ROLLOUTS = {"learning_rate": "lin_0.05", "n_steps": 32, "batch_size": 128, "n_epochs": 2}
_CONVERGING_REPLAY = {**_QUICK_REPLAY, "learning_rate": "lin_0.5", "gradient_steps": 1, "batch_size": 256}
_LEARNING_STEPS, _OPTIMUM_STEPS, _OPTIMUM_TOLERANCE = 800, 24_000, 0.05


@dataclass(frozen=True)
class _Subject:
    """The class under test, and the caller's arguments for it."""

    cls: Any
    arguments: Mapping[str, Any]

    @property
    def is_on_policy(self) -> bool:
        return issubclass(self.cls, SoftOnPolicyAlgorithm)

    def supported(self, candidates: list[Any]) -> list[Any]:
        return [space for space in candidates if isinstance(space, self.cls._action_spaces)]

    def informing(self, env: gym.Env) -> gym.Env:
        return WithInfo(env, self.cls.info_keys) if self.cls.info_keys else env

    def build(self, env: Any, policy: str = "MlpPolicy", defaults: dict[str, Any] | None = None, **fixed: Any) -> Any:
        """A tiny model that updates within 16 steps. Of the defaults, it gets those that its class takes."""
        # A large ε keeps Adam from magnifying the rounding errors of gradients that are nearly 0.
        common = {"learning_rate": 3e-3, "policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}}
        common |= {"buffer_size": 500, "seed": 0, "device": "cpu"}
        offered = common | (_QUICK_ROLLOUTS if self.is_on_policy else _QUICK_REPLAY) | (defaults or {})
        taken = {name: offered[name] for name in offered.keys() & arguments_of(self.cls)}
        env = self.informing(env) if isinstance(env, gym.Env) else env
        return self.cls(policy, env, **{**taken, **self.arguments, **fixed})


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _weights(model: Any) -> np.ndarray:
    return th.nn.utils.parameters_to_vector(model.policy.parameters()).detach().cpu().numpy()


def _trains(subject: _Subject, env: Probe, policy: str = "MlpPolicy", **defaults: Any) -> None:
    model, where = (
        subject.build(env, policy, defaults),
        f"observations {env.observation_space}, actions {env.action_space}",
    )
    before = _weights(model)
    try:
        after = _weights(model.learn(32))
        for deterministic in (False, True):
            observation = env.reset()[0]
            masks = {"action_masks": env.action_masks()} if hasattr(env, "action_masks") else {}
            env.step(model.predict(observation, deterministic=deterministic, **masks)[0])
    except Exception as error:
        raise AssertionError(f"with {where}: {error!r}") from error
    _require(np.isfinite(after).all() and (after != before).any(), f"with {where}, no weight was trained")


def _observations(subject: _Subject, actions: Any) -> None:
    for policy, space in _OBSERVATIONS:
        _trains(subject, Probe(actions, space), policy)


def _actions(candidates: list[Any], subject: _Subject, _: Any) -> None:
    for space in subject.supported(candidates):
        for temperature in (0.0, 0.1):
            _trains(subject, Probe(space), temperature=temperature)


def _masks(subject: _Subject, _: Any) -> None:
    for space in subject.supported(_DISCRETE):
        _trains(subject, Probe(space, masked=True), temperature=0.5, prior="uniform")


def _prior(subject: _Subject, actions: Any) -> None:
    if isinstance(actions, spaces.Discrete) and "prior" in arguments_of(subject.cls):
        subject.build(env := Probe(actions), prior=[0.5, 0, 0.5], defaults={"temperature": 0.5}).learn(48)
        _require(actions.start + 1 not in env.actions, "it took an action to which the prior gives no probability")


def _engines(subject: _Subject, actions: Any) -> None:
    make = partial(Probe, actions, masked=isinstance(actions, spaces.Discrete))
    fast = subject.build(make())
    if fast.engine_name == "numpy" and "engine" in arguments_of(subject.cls):
        before, reference = _weights(fast), _weights(subject.build(make(), engine="autograd").learn(16))
        gap = np.abs(_weights(fast.learn(16)) - reference).max() / np.abs(reference - before).max()
        _require(gap < 0.02, f"the engines' first updates differ by {gap:.0%} of their size")


def _reloaded(model: Any, **arguments: Any) -> Any:
    model.save(file := io.BytesIO())
    return type(model).load(file, device=model.device, **arguments)


def _saving(subject: _Subject, actions: Any) -> None:
    model = subject.build(env := Probe(actions)).learn(32)
    observation = env.observe()
    for safe in (False, True):
        loaded = _reloaded(model, safe=safe)
        _require(np.array_equal(_weights(loaded), _weights(model)), "the loaded weights differ")
        first, second = (one.predict(observation, deterministic=True)[0] for one in (model, loaded))
        _require(np.allclose(first, second, atol=1e-5), f"the model takes {first}, and the loaded one {second}")
        for name, value in subject.arguments.items():
            if isinstance(value, int | float | str) and name not in ("device", "train_freq"):
                found = getattr(loaded, attribute_of(name), None)
                _require(found == value, f"{name}={value!r} was loaded as {found!r}; keep it as self.{name}")


class _Updates(BaseCallback):
    """Notes the steps at which a run can be cut in two."""

    def _on_training_start(self) -> None:
        self.steps: list[int] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.steps.append(self.model.num_timesteps)


def _resuming(subject: _Subject, actions: Any) -> None:
    def normalized() -> VecNormalize:
        return VecNormalize(make_vec_env(lambda: subject.informing(Probe(actions)), 2), norm_reward=False)

    def bare() -> gym.Env:
        return subject.informing(Probe(actions, masked=isinstance(actions, spaces.Discrete)))

    cases: list[tuple[Callable[[], Any], str]] = [(bare, "auto"), (normalized, "autograd")]
    for make, engine in cases:
        build = partial(subject.build, defaults={"engine": engine, "temperature": 0.1})
        whole = build(make()).learn(96, updates := _Updates())
        first = build(env := make()).learn(updates.steps[len(updates.steps) // 2 - 1])
        set_random_seed(9)
        second = _reloaded(first, env=env, force_reset=False)
        if not subject.is_on_policy:
            first.save_replay_buffer(file := io.BytesIO())
            second.load_replay_buffer(io.BytesIO(file.getvalue()))
        second.learn(whole.num_timesteps - first.num_timesteps, reset_num_timesteps=False)
        _require(
            np.array_equal(_weights(second), _weights(whole)),
            "a run that was saved and loaded half-way ends with other weights. Is all of its state in attributes, are "
            "its rates constant, and does set-up leave loaded state alone?",
        )


def _guard(subject: _Subject, actions: Any) -> None:
    spoilt = subject.build(Probe(actions))
    for parameter in spoilt.policy.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient * np.nan)
    for model, what in [(subject.build(Probe(actions, nan_at=21)), "reward"), (spoilt, "gradient")]:
        before = _weights(model)
        try:
            model.learn(64)
        except FloatingPointError:
            sound = np.array_equal(_weights(model), before) if model is spoilt else np.isfinite(_weights(model)).all()
            _require(sound, f"a NaN {what} reached the weights")
        else:
            raise AssertionError(f"a NaN {what} did not stop the run")


def _learning(subject: _Subject, actions: Any) -> None:
    if subject.cls._reads_rewards:
        defaults = {"learning_rate": 0.02, "policy_kwargs": {"net_arch": [32]}}
        model = subject.build(env := Signals(actions), defaults=defaults).learn(_LEARNING_STEPS)
        chosen = model.predict(np.eye(4, dtype=np.float32), deterministic=True)[0]
        worst = min(env.reward(signal, action) for signal, action in enumerate(chosen))
        complaint = (
            f"after {_LEARNING_STEPS} steps on a one-step task, where the best action earns 1, it earns {worst:.2f}"
        )
        _require(worst > 0.6, f"{complaint} in one of four states. Is the sign of the loss right? A loss is minimised.")


def _optimum(subject: _Subject, _: Any) -> None:
    mdp = small_mdp()
    objective: dict[str, Any] = {"gamma": 0.9, "temperature": 0.7}
    defaults = {"policy_kwargs": {"net_arch": []}, "buffer_size": _OPTIMUM_STEPS}
    defaults |= _CONVERGING_ROLLOUTS if subject.is_on_policy else _CONVERGING_REPLAY
    model = subject.build(make_vec_env(lambda: subject.informing(TabularEnv(mdp)), 8), defaults=defaults, **objective)
    found = model.learn(_OPTIMUM_STEPS, log_interval=None).action_probabilities(np.arange(4))
    exact = soft_value_iteration(mdp, **objective, prior=subject.arguments.get("prior")).policy[:4]
    complaint = (
        f"it is over {_OPTIMUM_TOLERANCE} from the soft optimum:\n{found.round(3)}\nin place of\n{exact.round(3)}"
    )
    _require(np.abs(found - exact).max() <= _OPTIMUM_TOLERANCE, complaint)


_CHECKS: dict[str, Callable[[_Subject, Any], None]] = {
    "observations": _observations,
    "discrete_actions": partial(_actions, _DISCRETE),
    "box_actions": partial(_actions, _BOXES),
    "masks": _masks,
    "prior": _prior,
    "engines": _engines,
    "saving": _saving,
    "resuming": _resuming,
    "guard": _guard,
    "learning": _learning,
}


def check_algorithm(
    cls: type, /, *, optimum: bool | Mapping[str, Any] = False, skip: Collection[str] = (), **arguments: Any
) -> None:
    """Train tiny models of ``cls`` on tiny envs, and raise an ``AssertionError`` that names the first check it fails.

    :param cls: A subclass of one of the two bases.
    :param optimum: Also require the exact soft optimum of a small MDP with Discrete actions. A dict gives constructor
        arguments for that run alone, such as a learning rate.
    :param skip: Checks to leave out, of ``observations``, ``discrete_actions``, ``box_actions``, ``masks``, ``prior``,
        ``engines``, ``saving``, ``resuming``, ``guard`` and ``learning``.
    :param arguments: For the constructor. Give your own arguments values other than their defaults.
    """
    if not (isinstance(cls, type) and issubclass(cls, SoftAlgorithm)):
        raise TypeError(f"cls must be a subclass of SoftOnPolicyAlgorithm or SoftOffPolicyAlgorithm, got {cls!r}")
    if unknown := set(skip) - _CHECKS.keys():
        raise ValueError(f"skip must list checks from {', '.join(_CHECKS)}, got {skip!r} with {min(unknown)!r}")
    subject = _Subject(cls, arguments)
    actions = subject.supported([*([] if "discrete_actions" in skip else _DISCRETE), *_BOXES, *_DISCRETE])[0]
    checks = [(name, check, subject) for name, check in _CHECKS.items() if name not in skip]
    if optimum is not False:
        checks.append(("optimum", _optimum, _Subject(cls, {**arguments, **({} if optimum is True else optimum)})))
    for name, check, checked in checks:
        try:
            with preserved_globals(th.device("cpu")), warnings.catch_warnings():
                warnings.simplefilter("ignore", LearningWarning)  # They would be about the checks' own envs and τ.
                warnings.filterwarnings("error", r".*\.(train samples SB3's rollout buffer|loss is never called)")
                check(checked, actions)
        except Exception as error:
            reason = error if isinstance(error, AssertionError) else repr(error)
            raise AssertionError(f"{cls.__name__} fails the check {name!r}: {reason}") from error
