"""The plugin that registers this package's algorithms."""

from importlib.resources import files

from sb3_softrl.plugins import search_spaces
from sb3_softrl.plugins.hooks import hookimpl
from sb3_softrl.plugins.spec import AlgorithmSpec

_ALGORITHMS = [
    ("reinforce", "reinforce:REINFORCE", search_spaces.reinforce),
    ("soft_pg", "soft_pg:SoftPG", search_spaces.soft_pg),
    ("kl_ppo", "kl_ppo:KLPPO", search_spaces.kl_ppo),
    ("kl_trpo", "trpo:TRPO", search_spaces.kl_trpo),
    ("soft_dqn", "soft_dqn:SoftDQN", search_spaces.soft_dqn),
    ("soft_ac", "soft_ac:SoftAC", search_spaces.soft_ac),
    ("soft_ql", "soft_ql:SoftQL", search_spaces.soft_ql),
    ("inverse_soft_q", "inverse_soft_q:InverseSoftQ", None),
]


@hookimpl
def softrl_algorithms() -> list[AlgorithmSpec]:
    configs = files("sb3_softrl.zoo_configs")
    return [
        AlgorithmSpec(
            name=name, cls=f"sb3_softrl.algorithms.{path}", config=str(configs / f"{name}.yml"), search_space=space
        )
        for name, path, space in _ALGORITHMS
    ]
