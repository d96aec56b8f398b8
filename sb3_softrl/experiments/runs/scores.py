"""A finished run's score: the final model's mean return, kept in the run folder as ``score.json``."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.episodes import MAX_RETURN
from sb3_softrl.experiments.runs.evaluation import evaluate
from sb3_softrl.experiments.runs.folder import SCORE, Run, read_json, write_json
from sb3_softrl.experiments.runs.model_files import read_state

DEFAULT_EPISODES = 100

# Training seeds its envs with seed, seed + 1, ..., and the score should not come from the same starts.
_SEED_OFFSET = 2**31


@dataclass(frozen=True)
class RunScore:
    """
    :param wall_time: Seconds of training, or None in a folder that rl_zoo3 wrote.
    :param info: As in :class:`Evaluation`.
    """

    mean_return: float
    episodes: int
    deterministic: bool
    timesteps: int
    wall_time: float | None
    info: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)


def read_score(run: Run) -> RunScore | None:
    path = run.path / SCORE
    if not (run.finished and path.exists()):
        return None
    record = read_json(path)
    values = {field.name: record.get(field.name, ...) for field in dataclasses.fields(RunScore)[:-1]}
    for name, value in values.items():
        if not (isinstance(value, int | float) and abs(value) < MAX_RETURN) and (name, value) != ("wall_time", None):
            raise ExperimentError(f"{path} has no finite {name}")
    with blame(f"{path} has no valid info", AttributeError, TypeError, ValueError):
        info = {key: {kind: float(mean) for kind, mean in own.items()} for key, own in record.get("info", {}).items()}
    return RunScore(**values, info=info)


def measure_score(
    run: Run, episodes: int = DEFAULT_EPISODES, deterministic: bool | None = None, **options: Any
) -> RunScore:
    """Evaluate the final model on one thread, and save the result. ``options`` are for :func:`evaluate`."""
    seed = (run.seed + _SEED_OFFSET) % 2**32
    device = run.args.get("device", "auto")
    result = evaluate(
        run.path,
        episodes=episodes,
        deterministic=deterministic,
        seed=seed,
        device=device,
        num_threads=1,
        baseline=False,
        **options,
    )
    wall_time = (read_state(run.model_path) or {}).get("wall_time")
    score = RunScore(result.mean, episodes, result.deterministic, result.timesteps, wall_time, result.info)
    write_json(run.path / SCORE, {**dataclasses.asdict(score), "seed": seed, "returns": result.returns})
    return score
