"""The options of a run: what ``args.yml`` holds."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sb3_softrl.experiments.config.sizes import MAX_ENVS
from sb3_softrl.experiments.errors import ExperimentError, check_count, suggestion

PathLike = str | os.PathLike[str]

_VEC_ENVS = ("dummy", "subproc")


@dataclass(frozen=True)
class RunOptions:
    """The names are rl_zoo3's, and :func:`train` explains them. A default is also what an older folder meant."""

    algo: str
    env: str
    n_timesteps: int | None = None
    conf_file: PathLike | None = None
    hyperparams: dict[str, Any] | None = None
    env_kwargs: dict[str, Any] | None = None
    gym_packages: Sequence[str] = ()
    trained_agent: PathLike | None = None
    tensorboard_log: PathLike | None = None
    seed: int | None = None
    device: str = "auto"
    vec_env: str = "dummy"
    num_threads: int = -1
    eval_freq: int = -1
    eval_episodes: int = 5
    n_eval_envs: int = 1
    eval_env_kwargs: dict[str, Any] | None = None
    save_freq: int = -1
    save_replay_buffer: bool = False
    log_interval: int = -1
    uuid: bool = False
    verbose: int = 0
    data: PathLike | None = None
    # Without one, `env` is the name of the dataset's file.
    has_env: bool = True

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> "RunOptions":
        """Take the options from among a function's arguments, or from ``args.yml``."""
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls) if field.name in values})

    def __post_init__(self) -> None:
        if self.seed not in (None, -1):
            check_count("seed", self.seed, least=0, most=2**32 - 1)
        check_count("eval_episodes", self.eval_episodes, most=10**9)
        check_count("n_eval_envs", self.n_eval_envs, most=MAX_ENVS)
        check_count("num_threads", self.num_threads, least=-1, most=4096)
        check_count("eval_freq", self.eval_freq, least=-1)
        check_count("save_freq", self.save_freq, least=-1)
        if type(self.log_interval) is not int or self.log_interval == 0:
            raise ExperimentError(f"log_interval must be at least 1, or -2 for no logs, got {self.log_interval!r}")
        if self.vec_env not in _VEC_ENVS:
            raise ExperimentError(f"unknown vec_env {self.vec_env!r}; {suggestion(self.vec_env, _VEC_ENVS)}")
