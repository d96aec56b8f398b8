"""Film evaluation episodes."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.experiments.errors import ExperimentError, require

_CODECS = {".mp4": "libx264", ".webm": "libvpx", ".gif": "gif"}


def check_video(path: Path) -> None:
    if path.suffix.lower() not in _CODECS:
        raise ExperimentError(f"the video's name must end in {', '.join(_CODECS)}, got {path.name!r}")
    require("moviepy", "video")


@contextmanager
def filming(env: VecEnv, path: Path) -> Iterator[Callable[[], None]]:
    """Yield a function that adds the env's current frame. Frames stream to the encoder, so memory stays flat."""
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    if "rgb_array" not in env.metadata.get("render_modes", []):
        raise ExperimentError("this env has no 'rgb_array' render mode, so it can't be filmed")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".video") as folder:
        draft = Path(folder).resolve() / f"draft{path.suffix.lower()}"
        writer = None

        def add_frame() -> None:
            nonlocal writer
            frame = np.asarray(env.get_images()[0], dtype=np.uint8)
            if writer is None:
                fps = env.metadata.get("render_fps") or 30
                writer = FFMPEG_VideoWriter(str(draft), frame.shape[1::-1], fps, codec=_CODECS[draft.suffix])
            writer.write_frame(frame)

        try:
            yield add_frame
        finally:
            if writer is not None:
                writer.close()
        os.replace(draft, path)
