"""Write the files from which a run resumes, and those that it leaves when it ends."""

import pickle
from pathlib import Path
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.errors import blame
from sb3_softrl.experiments.runs.folder import Run, settings_dir
from sb3_softrl.experiments.runs.logs import log_sizes
from sb3_softrl.experiments.runs.model_files import CHECKPOINT, save_model

REPLAY_BUFFER = "replay_buffer.pkl"
NORMALIZER = "vecnormalize.pkl"


def checkpoint_buffer(folder: Path, timesteps: int) -> Path:
    return folder / f"checkpoint_replay_buffer_{timesteps}_steps.pkl"


def _save_buffer(model: BaseAlgorithm, path: Path) -> None:
    if isinstance(model, OffPolicyAlgorithm):
        with atomic_write(path) as file:
            model.save_replay_buffer(file)  # type: ignore[arg-type]


def _remove_buffers(folder: Path, keep: Path | None = None) -> None:
    for path in folder.glob("checkpoint_replay_buffer_*_steps.pkl"):
        if path != keep:
            path.unlink()


def save_checkpoint(model: BaseAlgorithm, run: Run, wall_time: float) -> None:
    """The zip is written after its buffer and before the old one goes, so a kill always leaves a matching pair."""
    buffer = checkpoint_buffer(run.path, model.num_timesteps)
    _save_buffer(model, buffer)
    save_model(model, run, run.path / CHECKPOINT, wall_time=wall_time, log_sizes=log_sizes(run.path))
    _remove_buffers(run.path, keep=buffer)


def save_final(model: BaseAlgorithm, run: Run, wall_time: float) -> None:
    """The final model marks the run as finished, so it is written last."""
    if run.args["save_replay_buffer"]:
        _save_buffer(model, run.path / REPLAY_BUFFER)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        with atomic_write(settings_dir(run) / NORMALIZER) as file:  # for rl_zoo3's tools
            pickle.dump(normalizer, file)
    save_model(model, run, run.model_path, wall_time=wall_time)
    (run.path / CHECKPOINT).unlink(missing_ok=True)
    _remove_buffers(run.path)


def load_buffer(model: OffPolicyAlgorithm, path: Path) -> None:
    """Load a replay buffer whose unfinished episodes will not go on, because the env starts afresh."""
    with blame(f"{path} is damaged", pickle.UnpicklingError, EOFError):
        model.load_replay_buffer(path)
    buffer: Any = model.replay_buffer
    if buffer.size() and buffer.handle_timeout_termination and not isinstance(buffer, HerReplayBuffer):
        # Marked as time-outs, they still bootstrap, and no n-step target runs on into the next episode.
        last = buffer.pos - 1
        buffer.timeouts[last][buffer.dones[last] == 0] = 1
        buffer.dones[last] = 1
