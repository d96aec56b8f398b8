"""The plugin that registers SB3's and sb3-contrib's algorithms under their rl-zoo names, where they have one."""

from importlib.util import find_spec
from pathlib import Path

from sb3_softrl.plugins import search_spaces
from sb3_softrl.plugins.hooks import hookimpl
from sb3_softrl.plugins.spec import AlgorithmSpec

_CLASSES = {
    "a2c": "stable_baselines3:A2C",
    "ddpg": "stable_baselines3:DDPG",
    "dqn": "stable_baselines3:DQN",
    "ppo": "stable_baselines3:PPO",
    "sac": "stable_baselines3:SAC",
    "td3": "stable_baselines3:TD3",
    "ars": "sb3_contrib:ARS",
    "crossq": "sb3_contrib:CrossQ",
    "maskable_ppo": "sb3_contrib:MaskablePPO",
    "ppo_lstm": "sb3_contrib:RecurrentPPO",
    "qrdqn": "sb3_contrib:QRDQN",
    "tqc": "sb3_contrib:TQC",
    "trpo": "sb3_contrib:TRPO",
}
_SEARCH_SPACES = {"ppo": search_spaces.ppo, "maskable_ppo": search_spaces.ppo}


def _zoo_config(name: str) -> Path | None:
    """Find rl_zoo3's file without importing rl_zoo3, which would replace gymnasium's ``TimeLimit``."""
    zoo = find_spec("rl_zoo3")
    if zoo is None or zoo.origin is None:
        return None
    path = Path(zoo.origin).parent / "hyperparams" / f"{name}.yml"
    return path if path.is_file() else None


@hookimpl
def softrl_algorithms() -> list[AlgorithmSpec]:
    return [
        AlgorithmSpec(name=name, cls=path, config=_zoo_config(name), search_space=_SEARCH_SPACES.get(name))
        for name, path in _CLASSES.items()
    ]
