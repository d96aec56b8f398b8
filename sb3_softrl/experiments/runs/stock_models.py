"""The models of SB3 and sb3-contrib from which ours can take weights or a prior."""

import json
from pathlib import Path
from typing import Any

import sb3_contrib
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_softrl.base import SoftOffPolicyAlgorithm, SoftOnPolicyAlgorithm
from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.zips import read_members

# SB3's save() does not record the class. The first of these attributes that it has recorded tells.
_ATTRIBUTES = {
    "cg_damping": "trpo",
    "clip_range": "ppo",
    "gae_lambda": "a2c",
    "n_quantiles": "qrdqn",
    "exploration_fraction": "dqn",
}
# These have PPO's attributes, but policies and rollout buffers of their own.
_PPO_VARIANTS = {"sb3_contrib.common.maskable": "maskable_ppo", "sb3_contrib.common.recurrent": "ppo_lstm"}


def stock_algorithm(path: Path) -> str | None:
    """The registered name of the class that saved a zip, found without unpickling. None if it is another one."""
    content = read_members(path, "is not a whole model file", "data").get("data", b"null")
    with blame(f"{path} is not a whole model file", ValueError, RecursionError):
        if not isinstance(data := json.loads(content), dict):
            raise ExperimentError("it holds no attributes of a model")
    for key in ("policy_class", "rollout_buffer_class"):
        module = str(data[key].get("__module__")) if isinstance(data.get(key), dict) else ""
        if variant := _PPO_VARIANTS.get(module.rpartition(".")[0]):
            return variant
    return next((name for attribute, name in _ATTRIBUTES.items() if attribute in data), None)


def has_network_of(model: Any, cls: type) -> bool:
    """Whether ``model`` is a stock one whose weights fit ``cls``, one of ours."""
    if isinstance(model, PPO | A2C | sb3_contrib.TRPO | sb3_contrib.MaskablePPO):
        return issubclass(cls, SoftOnPolicyAlgorithm)
    return (
        isinstance(model, DQN) and issubclass(cls, SoftOffPolicyAlgorithm) and DQNPolicy in cls.policy_aliases.values()
    )
