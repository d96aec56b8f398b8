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
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
ONE_THREAD = {
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}


class Worker:
    """A process that runs this file, with the package in `checkout`."""

    def __init__(self, python=sys.executable, checkout=ROOT):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | ONE_THREAD | {"PYTHONPATH": str(checkout)}
        self._process = subprocess.Popen([python, __file__, checkout], env=env, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def run(self, **job):
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def make_env(env_id):
    import gymnasium as gym

    if env_id == "Pendulum-v1, rescaled":  # RLtools takes no other bounds.
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
    if env_id == "images":
        return pkgutil.resolve_name("stable_baselines3.common.envs:FakeImageEnv")(n_channels=4, channel_first=True)
    return pkgutil.resolve_name("real_envs:Warehouse")() if env_id == "Warehouse" else gym.make(env_id)


def bare(env_id, steps, **_):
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


def build(cls, env_id, n_envs, arguments, seed, native=False, normalize=False, policy="MlpPolicy"):
    import gymnasium as gym
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = gym.make_vec(env_id, n_envs) if native else make_vec_env(lambda: make_env(env_id), n_envs, seed=seed)
    policy = {"images": "CnnPolicy", "Warehouse": "MultiInputPolicy"}.get(env_id, policy)
    return pkgutil.resolve_name(cls)(
        policy, VecNormalize(env) if normalize else env, seed=seed, device="cpu", **arguments
    )


def learn(warm_up, steps, watched=False, filled=False, **job):
    """Steps per second of `learn`, after a warm-up in which a JIT compiles."""
    model = build(**job).learn(warm_up)
    if filled:  # The steps so far, over and over.
        buffer = model.replay_buffer
        for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
            getattr(buffer, name).flat[:] = getattr(buffer, name)[: buffer.pos].ravel()
        buffer.full = True
        model.learn(warm_up, reset_num_timesteps=False)
    callback = (lambda seen, _: seen["rewards"] is not None) if watched else None
    before, start = model.num_timesteps, time.perf_counter()
    model.learn(steps, callback, reset_num_timesteps=False)
    return (model.num_timesteps - before) / (time.perf_counter() - start)


def predict(warm_up, steps, **job):
    model = build(**job)
    observation = model.env.reset()[0]
    for count in (warm_up, steps):
        start = time.perf_counter()
        for _ in range(count):
            model.predict(observation, deterministic=True)
    return steps / (time.perf_counter() - start)


def rltools(env_id, arguments, warm_up, steps, seed, **_):
    """The default update of PPO or SAC in C++, compiled for this CPU and linked with MKL."""
    module, per_call = (_rltools_sac(env_id), 1) if "tau" in arguments else (_rltools_ppo(env_id), 2048)
    state = module.State(seed)
    for count in (warm_up // per_call, steps // per_call):
        start = time.perf_counter()
        for _ in range(count):
            state.step()
    return count * per_call / (time.perf_counter() - start)


@cache
def _rltools_sac(env_id):
    return pkgutil.resolve_name("rltools:SAC")(
        lambda: make_env(env_id), enable_evaluation=False, EPISODE_STEP_LIMIT=200
    )


@cache
def _rltools_ppo(env_id):
    return pkgutil.resolve_name("rltools:PPO")(
        lambda: make_env(env_id),
        enable_evaluation=False,
        TOTAL_STEP_LIMIT=10**7,
        N_ENVIRONMENTS=1,
        ON_POLICY_RUNNER_STEPS_PER_ENV=2048,
        EPISODE_STEP_LIMIT=200,
        ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
        CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
        ACTION_ENTROPY_COEFFICIENT=0.0,
        OPTIMIZER_ALPHA=3e-4,
    )


def rejax(env_id, n_envs, arguments, steps, seed, **_):
    """The whole of training as one compiled function, env included. Its second call is timed."""
    import jax

    train = _rejax_ppo(env_id, n_envs, arguments["n_steps"], steps)
    for _ in range(2):
        start = time.perf_counter()
        jax.block_until_ready(train(jax.random.PRNGKey(seed)))
    return steps / (time.perf_counter() - start)


@cache
def _rejax_ppo(env_id, n_envs, n_steps, steps):
    import jax

    ppo = pkgutil.resolve_name("rejax:PPO").create(
        env=env_id,
        agent_kwargs={"activation": "tanh"},
        num_envs=n_envs,
        num_steps=n_steps,
        num_minibatches=n_envs * n_steps // 64,
        num_epochs=10,
        max_grad_norm=0.5,
        ent_coef=0.0,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    )
    return jax.jit(lambda key: ppo.replace(eval_callback=lambda *_: 0).train(key)[0].actor_ts.params)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The plugin is the checkout's own too. Older commits keep the examples in docs/.
    sys.path += [os.path.join(sys.argv[1], folder, "awr_plugin") for folder in ("examples", "docs/examples")]
    if hasattr(os, "sched_setaffinity"):  # JAX starts threads of its own whatever it is told.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some peers print from C++.
    for line in sys.stdin:
        job = json.loads(line)
        rate = globals()[job.pop("what", "learn")](**job)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(json.dumps({"rate": rate, "peak_mib": peak}), file=results, flush=True)
