"""Tiny models, buffers and runs as a release wrote them, with what they did then.

To freeze a release, put a checkout of it first in PYTHONPATH, and run from outside this one:

    python -c "from tests.saved.releases import freeze; freeze('second_release')"

The frozen files name the classes here, so those stay, under these names.
"""

import inspect
import json
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl import KLPPO, SoftDQN, SoftQL
from sb3_softrl.experiments import evaluate, train


class Far(gym.Env):
    """Features near 2,000, rewards in the hundreds and, unless they are discrete, actions from 300 to 500."""

    fails_after = None

    def __init__(self, discrete=False):
        self.observation_space = spaces.Box(1000, 3000, (3,))
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(300, 500, (1,))
        self.t = self.steps = 0

    def observe(self):
        self.last = self.np_random.uniform(1000, 3000, 3).astype(np.float32)
        return self.last

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps == self.fails_after:
            raise RuntimeError("This leaves an unfinished run")
        chosen = 300 + 100 * action if self.action_space.shape == () else action[0]
        reward = 200 - abs(float(chosen) - 200 - float(self.last[0]) / 10)
        return self.observe(), reward, self.t == 8, False, {}


class Masked(Far):
    """Step t of an episode forbids action t mod 3."""

    def __init__(self):
        super().__init__(discrete=True)

    def action_masks(self):
        return np.arange(3) != self.t % 3


class WithRewardModel(KLPPO):
    def _setup_model(self):
        super()._setup_model()
        self.reward_model = th.nn.Linear(3, 1)


gym.register("Far-v0", f"{__name__}:Far")

_ANY = {"learning_rate": 0.01, "policy_kwargs": {"net_arch": [4]}}
_ON = {**_ANY, "n_steps": 64, "batch_size": 64, "n_epochs": 1}
_OFF = {**_ANY, "learning_starts": 16, "batch_size": 8, "buffer_size": 48, "train_freq": 16, "gradient_steps": 1}
# Autoscale is active by then.
_LONG = 1280

ENVS = {
    "box": Far,
    "q": lambda: Far(discrete=True),
    "soft_ql": Far,
    "lstm": Far,
    "her": lambda: BitFlippingEnv(3, max_steps=3),
    "masks": Masked,
    "idle": lambda: gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Masked] * 2)),
    "own_prior": lambda: Far(discrete=True),
    "ppo_prior": lambda: Far(discrete=True),
    "own_network": Far,
    "lambda": Far,
}
RUNS = {
    "kl_ppo": {"hyperparams": _ON},
    "soft_dqn": {"hyperparams": {**_OFF, "normalize": {"norm_reward": False}}, "env_kwargs": {"discrete": True}},
}


def _trained(name):
    env, on, off = ENVS[name](), {**_ON, "seed": 0}, {**_OFF, "seed": 0}
    if name == "her":
        her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
        return SoftDQN("MultiInputPolicy", env, **off, **her).learn(32)
    if name in ("q", "masks", "idle"):
        return SoftDQN("MlpPolicy", env, temperature=20.0, **off).learn(_LONG if name == "q" else 32)
    if name == "soft_ql":
        return SoftQL("MlpPolicy", env, temperature=20.0, n_particles=4, **off).learn(_LONG)
    if name == "lstm":
        on["policy_kwargs"] = {"net_arch": [], "lstm_hidden_size": 4}
        return KLPPO("MlpLstmPolicy", env, **on).learn(_LONG)
    if name == "own_prior":
        return SoftDQN("MlpPolicy", env, temperature=20.0, prior=_trained("q"), **off).learn(32)
    if name == "ppo_prior":
        prior = PPO("MlpPolicy", VecNormalize(make_vec_env(ENVS[name], seed=0)), **on).learn(256)
        return SoftDQN("MlpPolicy", env, temperature=20.0, prior=prior, **off).learn(32)
    if name == "own_network":
        model = WithRewardModel("MlpPolicy", env, **on).learn(64)
        th.nn.init.constant_(model.reward_model.weight, 7.0)
        return model
    if name == "lambda":  # From text, so that the file holds no path of the machine that wrote it.
        return KLPPO("MlpPolicy", env, **on | {"learning_rate": eval("lambda left: left / 100", {})}).learn(64)
    return KLPPO("MlpPolicy", env, **on).learn(_LONG)


def behaviour(name, model):
    """Numbers from one seeded episode, which depend on all that the file must keep in order to act."""
    env, state, numbers = Masked() if name == "idle" else ENVS[name](), None, []
    observation, _ = env.reset(seed=0)
    allowed = {"action_masks": np.ones(env.action_space.n, bool)} if name in ("masks", "idle") else {}
    for _ in range(3):
        action, state = model.predict(observation, state, deterministic=True, **allowed)
        if isinstance(model, SoftQL):  # Its search for the best action is not part of the file.
            action = np.float32([420])
            numbers += np.ravel(model.q_values(observation, action)).tolist()
        elif isinstance(model, SoftDQN):
            numbers += [*model.q_values(observation).tolist(), *model.action_probabilities(observation).tolist()]
        else:
            numbers += action.tolist()
        observation = env.step(action)[0]
    if isinstance(model, KLPPO) and name != "lstm":
        numbers += model.action_distribution(observation).log_prob(th.tensor([390.0])).ravel().tolist()
    return numbers


def freeze(release):
    expected, sys.orig_argv = {}, ["softrl", "train"]
    is_first = "autoscale" not in inspect.signature(KLPPO).parameters
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in sorted(ENVS.keys() - ({"lstm", "idle"} if is_first else set())):
            (model := _trained(name)).save(folder / name)
            expected[name] = {"behaviour": behaviour(name, model), "steps": model.num_timesteps}
            if hasattr(model, "replay_buffer"):
                model.save_replay_buffer(folder / name)
                expected[name]["rewards"] = model.replay_buffer.rewards.tolist()
        for algo, options in RUNS.items():
            Far.fails_after = _LONG + 24
            with suppress(RuntimeError):
                options = {"gym_packages": [__name__], "seed": 0, "eval_freq": -1, "save_freq": _LONG, **options}
                train(algo, "Far-v0", n_timesteps=_LONG + 128, log_folder=folder, **options)
            for extra in folder.glob("*/*/rl_model_*"):
                extra.unlink()
            result = evaluate(folder / algo / "Far-v0_1", episodes=2)
            expected[algo] = {"returns": result.returns, "steps": result.timesteps}
        (folder / "expected.json").write_text(json.dumps(expected))
        # Most of each file is the state of its generators, so together they shrink to a tenth.
        with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz"), "x:xz") as archive:
            for path in sorted(folder.iterdir()):
                archive.add(path, path.name)
