"""
Optuna search spaces. Each function takes a trial and returns constructor arguments.

They search near the untuned config: the parameter ``doublings_of_<key>`` multiplies that key's value by a power of two,
and at 0 leaves it alone. ``softrl tune`` tells them what they need through the trial's ``user_attrs``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

PREFIX = "doublings_of_"
_REACH = 2
# For these, what doubles is the horizon 1/(1 − x).
_HORIZONS = ("gamma", "gae_lambda")


def _near(trial: BaseTrial, **defaults: Any) -> dict[str, Any]:
    """``defaults`` stand for the values that the config leaves to the class. One of 0 or "auto" is not searched."""
    config, fixed, settings = trial.user_attrs.get("config", {}), trial.user_attrs.get("fixed", {}), {}
    for key, default in {"gamma": 0.99, **defaults}.items():
        start = default if config.get(key) is None else config[key]
        falls = isinstance(start, str) and start.startswith("lin_")
        start = float(start[4:]) if falls else start
        if key in fixed or type(start) not in (int, float) or start <= 0 or (key in _HORIZONS and start >= 1):
            continue
        # Looking far beyond an episode's end changes nothing.
        ample = key == "gamma" and 1 / (1 - start) >= 2 * trial.user_attrs.get("episode_steps", float("inf"))
        if not (doublings := trial.suggest_int(PREFIX + key, -_REACH - ample, 0 if ample else _REACH)):
            continue
        if key in _HORIZONS:
            settings[key] = max(round(1 - (1 - start) / 2**doublings, 6), 0.0)
        elif type(default) is int:
            settings[key] = max(round(start * 2**doublings), 2 if key in ("batch_size", "n_particles") else 1)
        else:
            settings[key] = f"lin_{start * 2**doublings:g}" if falls else start * 2.0**doublings
    return settings


def _rollout(trial: BaseTrial) -> int:
    """For each env, its share of a typical rollout of the classes that choose their own."""
    return max(1024 // trial.user_attrs.get("config", {}).get("n_envs", 1), 8)


def reinforce(trial: BaseTrial) -> dict[str, Any]:
    return _near(trial, learning_rate="lin_5e-3", n_steps=400, ent_coef=0.0)


def soft_pg(trial: BaseTrial) -> dict[str, Any]:
    return _near(trial, learning_rate="lin_3e-3", n_steps=128, gae_lambda=0.9, temperature="auto")


def kl_ppo(trial: BaseTrial) -> dict[str, Any]:
    return _near(
        trial,
        learning_rate="lin_2e-3",
        n_steps=_rollout(trial),
        batch_size=64,
        n_epochs=10,
        gae_lambda=0.95,
        kl_target="auto",
    )


def ppo(trial: BaseTrial) -> dict[str, Any]:
    return _near(
        trial,
        learning_rate=3e-4,
        n_steps=2048,
        batch_size=64,
        n_epochs=10,
        gae_lambda=0.95,
        clip_range=0.2,
        ent_coef=0.0,
    )


def kl_trpo(trial: BaseTrial) -> dict[str, Any]:
    return _near(
        trial,
        learning_rate=1e-3,
        n_steps=_rollout(trial),
        gae_lambda=0.93,
        target_kl="auto",
        n_critic_updates=10,
        cg_damping=0.1,
    )


def soft_dqn(trial: BaseTrial) -> dict[str, Any]:
    return _near(
        trial,
        learning_rate="lin_2e-3",
        batch_size=128,
        gradient_steps=4,
        target_update_interval=128,
        n_steps=8,
        temperature="auto",
    )


def soft_ac(trial: BaseTrial) -> dict[str, Any]:
    return _near(trial, learning_rate="lin_1e-3", batch_size=64, gradient_steps=4, tau=0.01, temperature="auto")


def soft_ql(trial: BaseTrial) -> dict[str, Any]:
    return _near(trial, learning_rate=1e-3, batch_size=64, tau=0.005, n_particles=16, temperature="auto")
