"""
Write the files from which a run resumes, and those that it leaves when it ends.

The model always goes first. A replay buffer is far larger, and a run can go on without one.
"""

import dataclasses
import errno
import logging
import pickle
from pathlib import Path
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_softrl.base.algorithm import SoftAlgorithm
from sb3_softrl.common.atomic import atomic_write
from sb3_softrl.experiments.config.yaml_files import write_mapping
from sb3_softrl.experiments.errors import ExperimentError, blame, describe
from sb3_softrl.experiments.runs.folder import SCORE, Run, read_json, settings_dir, write_json
from sb3_softrl.experiments.runs.logged import method_of
from sb3_softrl.experiments.runs.logs import log_sizes
from sb3_softrl.experiments.runs.model_files import CHECKPOINT, read_state, save_model
from sb3_softrl.storage.replay_file import read_buffer, write_buffer

logger = logging.getLogger(__name__)

REPLAY_BUFFER = "replay_buffer.pkl"
NORMALIZER = "vecnormalize.pkl"
#: The errors of a disk, a quota or a file that can grow no more.
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_BUFFER = "checkpoint_replay_buffer_{}_steps.pkl"
_MOST_REFILLED = 20_000


def has_own_buffer(model: BaseAlgorithm, run: Run) -> bool:
    """A fit to a dataset reads the dataset again."""
    return isinstance(model, OffPolicyAlgorithm) and method_of(type(model), run.options) == "learn"


def _buffers(folder: Path) -> dict[int, Path]:
    """The checkpoints' replay buffers, by their step."""
    return {int(path.name.split("_")[-2]): path for path in folder.glob(_BUFFER.format("*[0-9]"))}


def _remove_buffers(folder: Path, keep: Path | None = None) -> None:
    for path in set(_buffers(folder).values()) - {keep}:
        path.unlink()


def _is_stock(model: Any, method: str) -> bool:
    return getattr(type(model), method) is getattr(OffPolicyAlgorithm, method)


def _save_buffer(model: Any, path: Path, for_the_zoo: bool = False) -> None:
    """SB3's own classes pickle every row, filled or not. rl_zoo3 can give them nothing else."""
    if _is_stock(model, "save_replay_buffer") and not for_the_zoo:
        write_buffer(model.replay_buffer, path)
    else:
        with atomic_write(path) as file:
            model.save_replay_buffer(file)


def _save_making_room(model: BaseAlgorithm, run: Run, path: Path, **extra: Any) -> None:
    try:
        save_model(model, run, path, **extra)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not _buffers(run.path):
            raise
        logger.warning("The disk is full: removing the checkpoint's replay buffer, to make room for the model")
        _remove_buffers(run.path)
        save_model(model, run, path, **extra)


def save_checkpoint(model: BaseAlgorithm, run: Run, wall_time: float) -> None:
    _save_making_room(model, run, run.path / CHECKPOINT, wall_time=wall_time, log_sizes=log_sizes(run.path))


def save_checkpoint_buffer(model: BaseAlgorithm, run: Run) -> None:
    """Follows :func:`save_checkpoint`. The previous buffer stays until this one is whole."""
    if has_own_buffer(model, run):
        path = run.path / _BUFFER.format(model.num_timesteps)
        try:
            _save_buffer(model, path)
        except Exception as error:
            logger.warning("The checkpoint is saved, but not its replay buffer: %s", describe(error))
        else:
            _remove_buffers(run.path, keep=path)


def save_final(model: BaseAlgorithm, run: Run, wall_time: float) -> None:
    """The final model marks the run as finished."""
    _save_making_room(model, run, run.model_path, wall_time=wall_time)
    (run.path / CHECKPOINT).unlink(missing_ok=True)
    _remove_buffers(run.path)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        with atomic_write(settings_dir(run) / NORMALIZER) as file:  # for rl_zoo3's tools
            pickle.dump(normalizer, file)
    if run.options.save_replay_buffer and has_own_buffer(model, run):
        _save_buffer(model, run.path / REPLAY_BUFFER, for_the_zoo=True)


def reopen(run: Run, more_steps: int) -> Run:
    """Make a finished run an unfinished one with a larger budget. Its final model stays, as the copy of its step."""
    state, record = read_state(run.model_path), settings_dir(run) / "run.json"
    if state is None:
        raise ExperimentError(f"{run.model_path} is not the model that the run saved; start from it with -i")
    step = state["timesteps"]
    longer = dataclasses.replace(
        run, config=run.config | {"n_timesteps": step + more_steps}, args=run.args | {"n_timesteps": step + more_steps}
    )
    write_json(record, read_json(record) | {"log_sizes": log_sizes(run.path)})
    with atomic_write(run.path / CHECKPOINT) as file:
        file.write(run.model_path.read_bytes())
    write_mapping(settings_dir(run) / "config.yml", longer.config)
    write_mapping(settings_dir(run) / "args.yml", longer.args)
    (run.path / SCORE).unlink(missing_ok=True)
    run.model_path.replace(run.path / f"rl_model_{step}_steps.zip")
    if (run.path / REPLAY_BUFFER).exists():
        (run.path / REPLAY_BUFFER).replace(run.path / _BUFFER.format(step))
    return longer


def sizes_at_the_end(run: Run) -> dict[str, int]:
    """Of the logs, for a checkpoint that was the final model."""
    return read_json(settings_dir(run) / "run.json").get("log_sizes", {})


def refill_buffer(model: Any, run: Run) -> None:
    """Without its replay buffer a trained model would forget, so it first plays for a while and learns nothing."""
    if not has_own_buffer(model, run) or model.replay_buffer.size() or model.num_timesteps <= model.learning_starts:
        return
    steps = min(
        model.num_timesteps, model.buffer_size, (run.config["n_timesteps"] - model.num_timesteps) // 5, _MOST_REFILLED
    )
    steps = max(steps, min(model.learning_starts, run.config["n_timesteps"] - model.num_timesteps))
    logger.warning("The checkpoint has no replay buffer: the model plays %s steps before it learns again", f"{steps:,}")
    gradient_steps, model.gradient_steps = model.gradient_steps, 0
    model.learn(steps, reset_num_timesteps=False, log_interval=None)
    model.gradient_steps = gradient_steps


def resume_buffer(model: OffPolicyAlgorithm, run: Run, safe: bool) -> None:
    """Give a checkpoint's model its replay buffer, or else an earlier one, if there is any."""
    buffers, step = _buffers(run.path), model.num_timesteps
    newest = max((one for one in buffers if one <= step), default=None)
    if newest is None:
        return
    if newest < step:
        logger.warning("The checkpoint has no replay buffer of its own: using that of step %s", f"{newest:,}")
    try:
        load_buffer(model, buffers[newest], safe)
    except ExperimentError as error:
        raise ExperimentError(f"{error}; delete it to resume without it") from error


def load_buffer(model: Any, path: Path, safe: bool) -> None:
    """Load a replay buffer whose unfinished episodes will not go on, because the env starts afresh."""
    with blame("the replay buffer", pickle.UnpicklingError, EOFError, ValueError):
        if isinstance(model, SoftAlgorithm):
            model.load_replay_buffer(path, **({} if safe else {"safe": False}))  # type: ignore[attr-defined]
        elif safe or _is_stock(model, "load_replay_buffer"):
            model.replay_buffer = read_buffer(path, model, truncate_last_traj=True, safe=safe)
        else:
            model.load_replay_buffer(path)
    buffer: Any = model.replay_buffer
    if buffer.size() and buffer.handle_timeout_termination and not isinstance(buffer, HerReplayBuffer):
        # Marked as time-outs, they still bootstrap, and no n-step target runs on into the next episode.
        last = buffer.pos - 1
        buffer.timeouts[last][buffer.dones[last] == 0] = 1
        buffer.dones[last] = 1
