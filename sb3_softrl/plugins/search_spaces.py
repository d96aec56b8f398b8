"""
Optuna search spaces. Each function takes a trial and returns constructor arguments.

``softrl tune`` tells them two things through the trial's ``user_attrs``: ``fixed``, the keys that the user has set,
which are not sampled, and ``reward_scale``, the unit of a temperature.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optuna.trial import BaseTrial


def _unless_fixed(trial: BaseTrial, key: str, sample: Callable[[], Any]) -> dict[str, Any]:
    fixed = trial.user_attrs.get("fixed", {})
    return {key: fixed[key] if key in fixed else sample()}


def _real(trial: BaseTrial, key: str, low: float, high: float, log: bool = True) -> dict[str, Any]:
    return _unless_fixed(trial, key, lambda: trial.suggest_float(key, low, high, log=log))


def _whole(trial: BaseTrial, key: str, low: int, high: int, log: bool = False) -> dict[str, Any]:
    return _unless_fixed(trial, key, lambda: trial.suggest_int(key, low, high, log=log))


def _below_one(trial: BaseTrial, key: str, low: float, high: float) -> dict[str, Any]:
    return _unless_fixed(trial, key, lambda: 1 - trial.suggest_float(f"one_minus_{key}", low, high, log=True))


def _power_of_two(trial: BaseTrial, key: str, low: int, high: int, most: int = 2**62) -> dict[str, Any]:
    return _unless_fixed(trial, key, lambda: min(most, 2 ** trial.suggest_int(f"log2_{key}", low, high)))


def _per_reward(trial: BaseTrial, key: str, low: float, high: float) -> dict[str, Any]:
    scale = trial.user_attrs.get("reward_scale", 1.0)
    return _real(trial, key, low * scale, high * scale)


def _common(trial: BaseTrial) -> dict[str, Any]:
    return _below_one(trial, "gamma", 1e-4, 0.1) | _real(trial, "learning_rate", 3e-5, 1e-2)


def _gae(trial: BaseTrial) -> dict[str, Any]:
    return _below_one(trial, "gae_lambda", 1e-3, 0.2)


def _minibatches(trial: BaseTrial, shortest_rollout: int, smallest_batch: int) -> dict[str, Any]:
    rollout = _power_of_two(trial, "n_steps", shortest_rollout, 11)
    return rollout | _power_of_two(trial, "batch_size", smallest_batch, 9, most=rollout["n_steps"])


def _replay(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_unless_fixed(trial, "policy_kwargs", lambda: {"net_arch": [2 ** trial.suggest_int("log2_width", 6, 8)] * 2}),
        **_per_reward(trial, "temperature", 1e-3, 1.0),
        **_power_of_two(trial, "batch_size", 5, 8),
    }


def reinforce(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_common(trial),
        **_power_of_two(trial, "n_steps", 6, 11),
        **_per_reward(trial, "ent_coef", 1e-6, 0.05),
    }


def soft_pg(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_common(trial),
        **_gae(trial),
        **_power_of_two(trial, "n_steps", 2, 8),
        **_per_reward(trial, "temperature", 1e-4, 0.3),
        **_real(trial, "vf_coef", 0.1, 1.0, log=False),
    }


def kl_ppo(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_common(trial),
        **_gae(trial),
        **_minibatches(trial, 5, 5),
        **_whole(trial, "n_epochs", 3, 20),
        **_real(trial, "kl_target", 1e-3, 0.1),
    }


def ppo(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_common(trial),
        **_gae(trial),
        **_minibatches(trial, 5, 5),
        **_whole(trial, "n_epochs", 3, 20),
        **_real(trial, "clip_range", 0.1, 0.4, log=False),
        **_real(trial, "ent_coef", 1e-6, 0.05),
    }


def kl_trpo(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_common(trial),
        **_gae(trial),
        **_minibatches(trial, 7, 6),
        **_real(trial, "target_kl", 1e-3, 0.1),
        **_whole(trial, "n_critic_updates", 5, 30),
        **_real(trial, "cg_damping", 0.01, 0.3),
    }


def soft_dqn(trial: BaseTrial) -> dict[str, Any]:
    (train_freq,) = _power_of_two(trial, "train_freq", 0, 8).values()

    def gradient_steps() -> int:
        steps, unit = train_freq if isinstance(train_freq, tuple | list) else (train_freq, "step")
        if unit != "step":
            return -1  # as many as the episodes had steps
        return max(1, steps // 2 ** trial.suggest_int("log2_steps_per_update", 0, 3))

    return {
        **_common(trial),
        **_replay(trial),
        "train_freq": train_freq,
        **_unless_fixed(trial, "gradient_steps", gradient_steps),
        **_whole(trial, "target_update_interval", 10, 5000, log=True),
        **_whole(trial, "n_steps", 1, 5),
    }


def soft_ac(trial: BaseTrial) -> dict[str, Any]:
    return {**_common(trial), **_replay(trial), **_real(trial, "tau", 1e-3, 0.05), **_whole(trial, "n_steps", 1, 5)}


def soft_ql(trial: BaseTrial) -> dict[str, Any]:
    return {
        **_common(trial),
        **_replay(trial),
        **_real(trial, "tau", 1e-3, 0.05),
        **_power_of_two(trial, "n_particles", 3, 5),
    }
