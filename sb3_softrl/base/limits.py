"""Limits on an episode's costs. Each is a price in the reward, steered by PI control (Stooke et al. 2020)."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from sb3_softrl.agent.statistics import Moments
from sb3_softrl.common.arguments import FINITE
from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.common.info import TOLERANCE
from sb3_softrl.data.collector import Record

# A price is `_KNEE·(exp(u) − 1)` in units of the returns' spread over the cost's. So it can be 0, and finds any size.
_KNEE, _HIGHEST = 0.1, 9.0
# u is the integral of the relative excess over the budget, times the first, plus the present excess times the second.
_INTEGRAL_GAIN, _DAMPING = 40.0, 8.0
# The present cost is a mean over this share of the budget. A budget counts as lying between the two numbers.
_WINDOW, _SHORTEST_BUDGET, _LONGEST_BUDGET = 0.01, 10_000, 2_000_000
# A limit is broken if so many last episodes pass it by the tolerance, and by more than their noise explains.
_EPISODES = 200


def check_limits(name: str, limits: Any) -> dict[str, float] | None:
    if limits is None:
        return None
    if not (isinstance(limits, Mapping) and all(isinstance(key, str) for key in limits)):
        raise TypeError(f"{name} must be a dict from keys of info to numbers, as in {{'cost': 2.0}}, got {limits!r}")
    return {key: float(FINITE(f"{name}[{key!r}]", limit)) for key, limit in limits.items()}


@dataclass
class Account:
    """What is known of one cost."""

    #: The return, the cost and the length of each env's episode so far, (3, envs).
    running: Any = None
    #: The costs of the latest episodes.
    episodes: list[float] = field(default_factory=list)
    #: Of all episodes' returns and costs.
    moments: Moments = field(default_factory=Moments)
    #: Moving means over the episodes.
    cost: float = 0.0
    length: float = 0.0
    integral: float = 0.0
    price: float = 0.0

    def close_episode(
        self, earned: float, cost: float, length: float, limit: float, budget: float, pace: float
    ) -> None:
        """An episode's weight must not depend on its own length or cost, or the limit would hold another mean."""
        self.moments.add(np.array([[earned, cost]]))
        self.episodes = [*self.episodes[1 - _EPISODES :], cost]
        returns, costs = np.sqrt(self.moments.variance) + 0.1 * np.abs(self.moments.mean)
        unit = max(abs(limit), abs(self.cost), 0.1 * costs) or 1.0
        self.integral += _INTEGRAL_GAIN * math.sqrt(pace) * self.length / budget * (cost - limit) / unit
        self.integral = min(max(self.integral, 0.0), _HIGHEST)
        share = max(min(self.length / (_WINDOW * budget), 0.25), 1 / self.moments.count)
        self.cost, self.length = self.cost + share * (cost - self.cost), self.length + share * (length - self.length)
        excess = max((self.cost - limit) / max(unit, abs(self.cost)), -1.0)
        self.price = float(
            _KNEE * returns / (costs or 1.0) * max(math.exp(self.integral) * (1 + _DAMPING * excess) - 1, 0.0)
        )


class Prices:
    def __init__(self, saved: dict[str, Any] | None) -> None:
        self.accounts = {
            key: Account(**own | {"moments": Moments(**own["moments"])}) for key, own in (saved or {}).items()
        }

    def state(self) -> dict[str, Any] | None:
        return {key: asdict(account) for key, account in self.accounts.items()} or None

    def of(self, limits: Mapping[str, float]) -> dict[str, float]:
        return {key: self.accounts[key].price if key in self.accounts else 0.0 for key in limits}

    def forget_running(self) -> None:
        """The envs start new episodes."""
        for account in self.accounts.values():
            account.running = None

    def observe(self, record: Record, step: int, limits: Mapping[str, float], budget: float, pace: float) -> None:
        budget = min(max(budget, _SHORTEST_BUDGET), _LONGEST_BUDGET)
        rewards, ended = record.rewards[step], record.ends[step].nonzero()[0].tolist()
        for key, limit in limits.items():
            account = self.accounts.get(key) or self.accounts.setdefault(key, Account())
            running = np.zeros((3, len(rewards))) if account.running is None else account.running
            account.running = running = running + np.array([rewards, record.info[key][step], np.ones(len(rewards))])
            for env in ended:
                account.close_episode(*running[:, env].tolist(), limit, budget, pace)  # type: ignore[call-arg]
                running[:, env] = 0

    def figures(self, limits: Mapping[str, float]) -> dict[str, float]:
        """For the logs."""
        known = {key: one for key, one in self.accounts.items() if key in limits and one.episodes}
        costs = {f"cost/{key}": float(np.mean(one.episodes[-100:])) for key, one in known.items()}
        return costs | {f"multiplier/{key}": one.price for key, one in known.items()}

    def report_broken(self, limits: Mapping[str, float], n_steps: int) -> None:
        """Episodes from before the last tenth of the steps say little about the policy as it is now."""
        for key, limit in limits.items():
            account = self.accounts.get(key, Account())
            if not (costs := account.episodes[-max(int(0.1 * n_steps / (account.length or 1)), 5) :]):
                message = f"No episode has ended, so the limit on {key!r} has had no effect. Give the env a TimeLimit."
            elif (mean := np.mean(costs)) > limit + TOLERANCE * abs(limit) + 2 * np.std(costs) / len(costs) ** 0.5:
                message = (
                    f"The policy breaks the limit of {limit:g} on {key!r}: its last {len(costs)} episodes averaged "
                    f"{mean:.4g}. Train for longer, or check that any policy can keep this limit."
                )
            else:
                continue
            warnings.warn(message, LearningWarning, stacklevel=5)
