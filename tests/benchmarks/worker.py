"""Times jobs for the speed and scale benchmarks: one JSON job per line in, one JSON result per line out.

It imports only what a job names, so it runs in any environment, and its peak memory is that of the library alone.
"""

import json
import os
import pkgutil
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

ONE_THREAD = {
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


class Worker:
    """A process that runs this file."""

    def __init__(self, python=sys.executable):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([python, __file__], env=os.environ | ONE_THREAD, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def run(self, **job):
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def make_env(env_id):
    import gymnasium as gym
    from stable_baselines3.common.envs import FakeImageEnv

    return FakeImageEnv(n_channels=4, channel_first=True) if env_id == "images" else gym.make(env_id)


def bare_steps(env_id, steps):
    """The env alone, under random actions that are drawn beforehand."""
    env = make_env(env_id)
    env.reset(seed=0)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(steps)]
    start = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return steps / (time.perf_counter() - start)


def learning_steps(cls, env_id, n_envs, arguments, warm_up, steps, seed):
    """Steps per second of `learn`, after a warm-up in which a JIT compiles."""
    from stable_baselines3.common.env_util import make_vec_env

    env = make_vec_env(lambda: make_env(env_id), n_envs, seed=seed)
    policy = "CnnPolicy" if env_id == "images" else "MlpPolicy"
    model = pkgutil.resolve_name(cls)(policy, env, seed=seed, device="cpu", **arguments).learn(warm_up)
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.path.append(str(Path(__file__).parents[2] / "docs/examples/awr_plugin"))
    if hasattr(os, "sched_setaffinity"):  # JAX starts threads of its own whatever it is told.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    results, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        job = json.loads(line)
        rate = learning_steps(**job) if "cls" in job else bare_steps(**job)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(json.dumps({"rate": rate, "peak_mib": peak}), file=results, flush=True)
