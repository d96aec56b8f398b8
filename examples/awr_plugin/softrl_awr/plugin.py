"""The hooks. Every ``softrl`` command imports this module, so it leaves torch for later."""

from pathlib import Path
from typing import Any

from sb3_softrl.plugins import AlgorithmSpec, hookimpl


def search_space(trial: Any) -> dict[str, Any]:
    return {"beta": trial.suggest_float("beta", 0.1, 10.0, log=True)}


@hookimpl
def softrl_algorithms() -> list[AlgorithmSpec]:
    config = Path(__file__).with_name("awr.yml")
    return [AlgorithmSpec(name="awr", cls="softrl_awr.algorithm:AWR", config=config, search_space=search_space)]


@hookimpl
def softrl_callbacks(run: Any) -> list[Any]:
    from softrl_awr.callback import LogBestReturn

    return [LogBestReturn()] if run.algo == "awr" else []
