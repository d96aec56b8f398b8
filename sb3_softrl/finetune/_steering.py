"""The settings that a tuner chooses by itself."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from sb3_softrl.objectives import adapt_kl_coef, adapt_temperature_to_kl

#: τ as a share of the scores' spread.
TEMPERATURE_SHARE = 0.1
_FIRST_RATE, _MOST_RATE, _GROWTH = 1e-6, 1.0, 4.0
_KL_TARGET, _LONGEST = 0.01, 16
# A policy that has settled moves little at any rate, so the rate may only go this far above the one that first met
# the target. After the second number of steps, that ceiling falls as 1/√steps.
_HEADROOM, _EARLY_STEPS = 4.0, 100


@dataclass
class Steering:
    """All of it is saved."""

    rate: float = _FIRST_RATE
    found_rate: float | None = None
    # The scores' spread within groups, for each step that had any.
    spreads: list[float] = field(default_factory=list)
    temperature_share: float = TEMPERATURE_SHARE
    # For τ and β, where they started from a number: their present values.
    adapted: dict[str, float] = field(default_factory=dict)
    # What "auto" stands for in a run of format 1, which had fixed defaults.
    fixed: dict[str, float] = field(default_factory=dict)

    def completed(self, settings: dict[str, Any], spread: float) -> dict[str, Any]:
        """A step's settings as numbers, with the ``unit`` of its scores and the names of those that are ``auto``."""
        now = settings | {name: value for name, value in self.fixed.items() if settings[name] == "auto"}
        auto = {name for name, value in now.items() if value == "auto"}
        targets = {"temperature": now["target_prior_kl"], "kl_coef": now["kl_target"]}
        now |= {name: value for name, value in self.adapted.items() if targets[name] is not None and name not in auto}
        usual = median(self.spreads + [spread] * (spread > 0) or [0.0])  # One failed simulation must not set it.
        chosen = {"temperature": self.temperature_share * usual, "learning_rate": self.rate}
        return now | {name: chosen[name] for name in auto} | {"auto": auto, "unit": (auto and usual) or 1.0}

    def update(self, now: dict[str, Any], log: dict[str, float], last_kl: float, grip: float, step: int) -> None:
        """:param log: The step's figures. ``last_kl`` and ``grip`` are for :func:`adapt_temperature_to_kl`."""
        if log["score_spread"] > 0:
            self.spreads.append(log["score_spread"])
        if now["target_prior_kl"] is not None:
            errors = log["prior_kl"], last_kl, now["target_prior_kl"], grip
            if "temperature" in now["auto"]:
                self.temperature_share = adapt_temperature_to_kl(self.temperature_share, *errors)
            else:
                self.adapted["temperature"] = adapt_temperature_to_kl(now["temperature"], *errors)
        if "learning_rate" in now["auto"]:
            target = (now["kl_target"] or _KL_TARGET) * min(1, _LONGEST / max(log["length"], 1))
            self._steer_rate(math.sqrt(target / max(log["kl"], 1e-30)), log["score_spread"] > 0, step)
        elif now["kl_target"] is not None and now["n_epochs"] > 1:
            self.adapted["kl_coef"] = adapt_kl_coef(now["kl_coef"], log["kl"], now["kl_target"])

    def _steer_rate(self, wanted: float, had_signal: bool, step: int) -> None:
        """:param wanted: The factor that would have met the target, since a step's KL grows as the rate's square."""
        if not had_signal:
            wanted = min(wanted, 1.0)
        if self.found_rate is None:
            self.rate = min(self.rate * min(wanted, _GROWTH), _MOST_RATE)
            if wanted < 1 or (had_signal and wanted < 2):
                self.found_rate = self.rate
        else:  # One step's KL is noisy, so the rate follows it slowly, unless it is far too large.
            ceiling = _HEADROOM * self.found_rate * min(1, math.sqrt(_EARLY_STEPS / step))
            self.rate = min(self.rate * min(wanted, 2.0) ** (0.25 if wanted > 0.5 else 0.5), ceiling, _MOST_RATE)
