"""Small envs in the style of real work: raw units, masks and mixed spaces. Each has a simple rule to beat.

A rule's numbers are the best of a grid, for that form of rule.
"""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Stock(gym.Env):
    """A shop orders crates of 50 for tomorrow. Demand peaks at the weekend. The reward is the day's cost in euros."""

    DEMAND = (60, 60, 70, 90, 160, 220, 40)
    observation_space = spaces.Box(0, np.array([600, 6], np.float32))  # units in stock, weekday
    action_space = spaces.Discrete(9)  # crates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.day = 200, 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.stock, self.day % 7], np.float32)

    def action_masks(self):
        return self.stock + 50 * np.arange(9) <= 600  # The shelves hold no more.

    def step(self, crates):
        demand = self.np_random.poisson(self.DEMAND[self.day % 7])
        missed, left = max(demand - self.stock, 0), max(self.stock - demand, 0)
        cost = 8 * missed + 1.5 * left + (150 if crates else 0)
        self.stock, self.day = left + 50 * int(crates), self.day + 1
        return self.observe(), -float(cost), False, self.day == 56, {}

    def rule(self, margin=40):
        """Order tomorrow's usual demand and a margin, less what should be left tonight."""
        left = max(self.stock - self.DEMAND[self.day % 7], 0)
        return min(max(self.DEMAND[(self.day + 1) % 7] + margin - left, 0), 600 - self.stock) // 50


class Warehouse(gym.Env):
    """Three products share a lorry, which costs the same however full it is. The reward is in cents."""

    DEMAND = np.array([[300, 1200, 40], [700, 900, 90]])  # on an ordinary day, and in a promotion
    PALLET, ROOM = np.array([400, 1000, 50]), np.array([3000, 8000, 400])
    HOLDING, SHORTAGE = np.array([8, 2, 60]), np.array([90, 25, 700])
    observation_space = spaces.Dict(stock=spaces.Box(0, ROOM.astype(np.float32)), promotion=spaces.Discrete(2))
    action_space = spaces.MultiDiscrete([5, 5, 5])  # pallets of each product, delivered the same morning

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.promotion, self.day = self.ROOM // 4, 0, 0
        return self.observe(), {}

    def observe(self):
        return {"stock": self.stock.astype(np.float32), "promotion": self.promotion}

    def action_masks(self):
        return (self.stock[:, None] + self.PALLET[:, None] * np.arange(5) <= self.ROOM[:, None]).ravel()

    def step(self, pallets):
        left = self.stock + self.PALLET * pallets - self.np_random.gamma(16, self.DEMAND[self.promotion] / 16).round()
        self.stock = np.maximum(left, 0)
        cost = self.HOLDING @ self.stock + self.SHORTAGE @ (self.stock - left) + (15_000 if pallets.any() else 0)
        self.promotion, self.day = int(self.np_random.random() < (0.2, 0.6)[self.promotion]), self.day + 1
        return self.observe(), -float(cost), False, self.day == 50, {}

    def rule(self, days=1.25):
        """Top each product up to so many days of its mean demand."""
        return np.clip(np.ceil((days * self.DEMAND.mean(axis=0) - self.stock) / self.PALLET), 0, 4).astype(int)


class Queues(gym.Env):
    """Each request goes to one of three unequal servers, and one may be down. The reward is −latency in seconds."""

    BYTES_PER_SECOND = np.array([4e8, 2e8, 0.5e8])
    observation_space = spaces.Box(0, np.inf, (4,))  # the three backlogs and the request, in bytes
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.backlog, self.served = np.zeros(3), 0
        return self.observe(), {}

    def observe(self):
        self.request, self.up = self.np_random.exponential(1e5), np.arange(3) != self.np_random.integers(20)
        return np.append(self.backlog, self.request).astype(np.float32)

    def action_masks(self):
        return self.up

    def step(self, server):
        self.backlog[server] += self.request
        latency = self.backlog[server] / self.BYTES_PER_SECOND[server]
        self.backlog = np.maximum(self.backlog - self.np_random.exponential(2.5e-4) * self.BYTES_PER_SECOND, 0)
        self.served += 1
        return self.observe(), -float(latency), False, self.served == 100, {}

    def rule(self):
        """Join the queue with the shortest wait, and the fastest server among equals."""
        return np.where(self.up, self.backlog / self.BYTES_PER_SECOND, np.inf).argmin()


class Battery(gym.Env):
    """A 1 MWh battery trades on an hourly price with a daily cycle. The reward is in euros."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))  # charge in Wh, euros per Wh, hour
    action_space = spaces.Box(-250, 250, (1,))  # kW bought

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.charge, self.hour, self.surprise = 0.0, 0, 0.0
        return self.observe(), {}

    def observe(self):
        self.price = 1e-4 * (1 - 0.3 * np.cos(2 * np.pi * (self.hour - 3) / 24) + self.surprise)
        return np.array([self.charge, self.price, self.hour % 24], np.float32)

    def step(self, power):
        bought = float(np.clip(1000 * power[0], -self.charge, 1e6 - self.charge))
        reward = -bought * self.price * (1.05 if bought > 0 else 0.95)
        self.charge, self.hour = self.charge + bought, self.hour + 1
        self.surprise = 0.7 * self.surprise + 0.2 * self.np_random.normal()
        return self.observe(), float(reward), False, self.hour == 96, {}

    def rule(self, night=1, day=14):
        """Charge for four hours at night, and sell for four in the day."""
        return np.float32([250 * ((0 <= self.hour % 24 - night < 4) - (0 <= self.hour % 24 - day < 4))])


class Pricing(gym.Env):
    """180 seats are sold over 30 days, and late buyers pay more. The reward is the day's takings in euros."""

    FARES: ClassVar = np.arange(60, 301, 30)
    # seats left, days left, and searches for this flight, which foretell its demand
    observation_space = spaces.Box(0, np.array([180, 30, 1e5], np.float32))
    action_space = spaces.Discrete(len(FARES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seats, self.days, self.searches = 180, 30, self.np_random.uniform(20_000, 60_000)
        return self.observe(), {}

    def observe(self):
        return np.array([self.seats, self.days, self.searches], np.float32)

    def action_masks(self):
        return (self.FARES >= 120) | (self.days > 7)  # No bargains in the last week.

    def step(self, choice):
        fare, budget = self.FARES[choice], 200 - 4.5 * self.days
        sold = min(self.np_random.poisson(self.searches / 1500 * np.exp(-((fare / budget) ** 2))), self.seats)
        self.seats, self.days = self.seats - sold, self.days - 1
        return self.observe(), float(fare * sold), bool(self.days == 0 or self.seats == 0), False, {}

    def rule(self, choice=3):
        """One fare throughout."""
        return choice


ENVS = {env.__name__: env for env in (Stock, Warehouse, Queues, Battery, Pricing)}
