"""Record episodes in SB3's Monitor files."""

import json
import time
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor


def monitored(env: gym.Env, path: Path | None, options: dict[str, Any]) -> Monitor:
    if path is None or not path.exists() or not path.stat().st_size:
        return Monitor(env, None if path is None else str(path), **options)
    # A resumed run appends, with times that count from the header's start.
    with path.open(encoding="utf-8") as file:
        header = json.loads(file.readline()[1:])
    monitor = Monitor(env, str(path), **{**options, "override_existing": False})
    monitor.t_start = header["t_start"]
    return monitor


class RecordCutEpisodes(gym.Wrapper):
    """
    Records an episode that a wrapper outside ``monitor`` has ended, such as a ``TimeLimit`` in ``env_wrapper``.

    The Monitor never sees such an end, so SB3 would log no return, and its evaluation would wait for ever.
    """

    def __init__(self, env: gym.Env, monitor: Monitor) -> None:
        super().__init__(env)
        self._monitor = monitor

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and "episode" not in info:
            monitor = self._monitor
            episode = {"r": sum(monitor.rewards), "l": len(monitor.rewards), "t": time.time() - monitor.t_start}
            if monitor.results_writer:
                monitor.results_writer.write_row(episode)
            info = {**info, "episode": episode}
        return observation, reward, terminated, truncated, info
