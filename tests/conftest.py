import os

import gymnasium as gym
import pytest
from hypothesis import settings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")

if "Taxi-v4" not in gym.registry:  # The oldest Gymnasium has the version before it.
    gym.register("Taxi-v4", gym.spec("Taxi-v3").entry_point, max_episode_steps=200)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Compile here, so that no test sees the notice or waits."""
    from sb3_softrl.engines.fast.engine import compiling

    compiling.load()


@pytest.fixture(params=["autograd", "numpy"])
def engine(request):
    return request.param
