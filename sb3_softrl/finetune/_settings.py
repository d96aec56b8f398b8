"""The rules for a tuner's settings, and their values at a step."""

from typing import Any

from sb3_softrl.common.rules import (
    GRADIENT_NORM,
    NON_NEGATIVE,
    POSITIVE,
    integer,
    is_schedule,
    optional,
    or_auto,
    schedulable,
    value_at,
)

_RULES = {
    "temperature": or_auto(schedulable(NON_NEGATIVE)),
    "target_prior_kl": optional(schedulable(POSITIVE)),
    "learning_rate": or_auto(schedulable(NON_NEGATIVE, first=POSITIVE)),
    "group_size": integer(2),
    "batch_size": integer(1),
    "micro_batch_size": optional(integer(1)),
    "n_epochs": integer(1),
    "kl_coef": schedulable(NON_NEGATIVE),
    "kl_target": optional(schedulable(POSITIVE)),
    "clip_range": optional(schedulable(POSITIVE)),
    "max_grad_norm": GRADIENT_NORM,
}
# Each setting that is adapted, with the argument that turns that on.
_TARGETS = {"temperature": "target_prior_kl", "kl_coef": "kl_target"}


def check_settings(tuner: object) -> None:
    for name, rule in _RULES.items():
        setattr(tuner, name, rule(name, getattr(tuner, name)))
    for name, target in _TARGETS.items():
        value = getattr(tuner, name)
        if getattr(tuner, target) is not None and value != "auto" and (is_schedule(value) or value == 0):
            raise ValueError(f"{name}={value!r} cannot be adapted: give a positive number, or pass {target}=None")


def settings_at(tuner: object, progress_remaining: float) -> dict[str, Any]:
    check_settings(tuner)  # A callback may have assigned one.
    now = {name: getattr(tuner, name) for name in _RULES}
    for name, setting in now.items():
        if setting != "auto" and is_schedule(setting):
            now[name] = _RULES[name](f"the schedule of {name}", value_at(setting, progress_remaining))
    return now
