"""Envs, wrappers and callbacks that configs in these tests name. Importing this registers the envs."""

import builtins
import ctypes
import errno
import os
import shutil
import signal
import time
import warnings
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from gymnasium.envs.toy_text.taxi import TaxiEnv
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.experiments import TrainingInterrupted, load_run, train
from sb3_softrl.experiments.config.yaml_files import read_mapping, write_mapping

MODULE = __name__
ROOT = Path(__file__).parents[2]
SPY = f"{MODULE}.Spy"
SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"net_arch": [8]}}
SMALL_DQN = {"learning_starts": 32, "train_freq": 16, "gradient_steps": 1, "buffer_size": 1000}
# With this as `conf_file`, no test depends on how the shipped configs are tuned.
PLAIN = Path(__file__).with_name("plain.yml")


def quick(folder, algo="kl_ppo", env="Pay-v0", params=None, **options):
    """Train a tiny model for a moment."""
    small = {"kl_ppo": SMALL, "ppo": SMALL, "soft_dqn": SMALL_DQN, "dqn": SMALL_DQN}.get(algo, {})
    options = {"n_timesteps": 64, "seed": 0, "eval_freq": -1, "conf_file": PLAIN, "gym_packages": [MODULE], **options}
    return train(algo, env, log_folder=folder, hyperparams={**small, **(params or {})}, **options)


def signal_at(step, name, tmp_path, **options):
    return {f"{MODULE}.SignalOnce": {"step": step, "name": name, "marker": str(tmp_path / "signalled"), **options}}


def interrupted(tmp_path, algo="kl_ppo", params=None, step=100, name="SIGTERM", **options):
    """A run of 256 steps that a signal has stopped."""
    params = {"callback": [SPY, signal_at(step, name, tmp_path)], **(params or {})}
    with pytest.raises(TrainingInterrupted) as stop:
        quick(tmp_path, algo, params=params, **{"n_timesteps": 256, **options})
    assert stop.value.signal_number == getattr(signal, name)
    return stop.value.run


def weights(path):
    return load_run(path)[0].policy.parameters_to_vector()


def forget(folder, key):
    """Make a run folder look as if its class had not had the argument `key`."""
    (path,) = folder.glob("*/config.yml")
    write_mapping(path, {name: value for name, value in read_mapping(path).items() if name != key})


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def dawdle(marker):
    return {f"{MODULE}.DawdleOnce": {"step": 100, "marker": str(marker)}}


def dawdler(marker):
    """Wait until a run dawdles, and return its parent process and its own."""
    text = wait_for(lambda: marker.exists() and marker.read_text())
    return [psutil.Process(int(pid)) for pid in text.split()]


def habit(states):
    """A prior for four actions."""
    return 0.1 + 0.6 * np.eye(4)[states % 4]


def pay_space(trial):
    return {"env_kwargs": {"pay": trial.suggest_float("pay", 2, 3)}}


class Pay(gym.Env):
    """Pays `pay` on each of five steps. The observation counts all the steps so far, so its mean keeps rising."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, pay: float = 1.0):
        self.pay, self.total = pay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return np.array([self.total], np.float32), {}

    def step(self, action):
        self.total += 1
        self.left -= 1
        return np.array([self.total], np.float32), self.pay, self.left == 0, False, {"total": self.total}


class Bribed(Pay):
    """Each step pays `pay`, and costs as much. The first of an episode also has an alarm."""

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"cost": self.pay} | ({"alarm": 1} if self.left == 4 else {})


gym.register("Bribed-v0", Bribed)


def misbehave(how):
    """Raise the built-in exception of that name, die, or hang once the run has been sent a signal."""
    if how == "die":
        os._exit(3)
    if how == "twice":
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    if how.startswith("SIG"):
        signal.raise_signal(getattr(signal, how))
        time.sleep(600)
    if how in ("hang", "deadlock"):
        os.kill(int(os.environ["TRAINER"]) if "TRAINER" in os.environ else os.getpid(), signal.SIGTERM)
        if how == "hang":
            time.sleep(600)
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):  # compiled code, which no signal wakes
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
    raise getattr(builtins, how)("simulator lost")


class Faulty(Pay):
    """Misbehaves in the method `where`, once it has taken `at` steps."""

    def __init__(self, how: str = "RuntimeError", where: str = "step", at: int = 100):
        super().__init__()
        self.how, self.where, self.at = how, where, at
        self._visit("__init__")

    def _visit(self, method):
        if method == self.where and self.total >= self.at:
            misbehave(self.how)

    def reset(self, *, seed=None, options=None):
        self._visit("reset")
        return super().reset(seed=seed)

    def step(self, action):
        if self.how == "nan":
            self.pay = np.nan if self.total >= self.at else 1.0
        else:
            self._visit("step")
        return super().step(action)

    def close(self):
        self._visit("close")


class FaultyCallback(BaseCallback):
    """Raises in the hook `where`, from `step` on."""

    def __init__(self, where: str, step: int):
        super().__init__()
        setattr(self, where, lambda: self.model.num_timesteps < step or misbehave("KeyError"))

    def _on_step(self):
        return True


class FaultyExtractor(FlattenExtractor):
    def __init__(self, observation_space, how):
        misbehave(how)


class FaultyWrapper(gym.Wrapper):
    def __init__(self, env):
        misbehave("AssertionError")


class CopyFolder(BaseCallback):
    """Copies the run's folder at `step`, which gives what a kill at that moment would leave."""

    def __init__(self, step: int, target: str):
        super().__init__()
        self.step, self.target = step, Path(target)

    def _on_step(self):
        if self.num_timesteps == self.step and not self.target.exists():
            shutil.copytree(self.logger.dir, self.target)
        return True


class StrictTaxi(TaxiEnv):
    def step(self, action):
        if not self.action_mask(self.s)[action]:
            raise RuntimeError("forbidden action")
        return super().step(action)


class TaxiMasks(VecEnvWrapper):
    """Gives the masks of all the envs at once, as a VecEnv of another library would."""

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.venv.step_wait()

    def action_masks(self):
        return np.array([env.unwrapped.action_mask(env.unwrapped.s) for env in self.unwrapped.envs])


class OwnMasks(Pay):
    """Has `action_masks()`, which allows one action at a time."""

    def action_masks(self):
        return np.arange(2) == self.total % 2

    def step(self, action):
        if not self.action_masks()[action]:
            raise RuntimeError("forbidden action")
        return super().step(action)


class Screen(Pay):
    """Its observation is a picture, with the channel last."""

    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        return np.zeros((36, 36, 1), np.uint8), super().reset(seed=seed)[1]

    def step(self, action):
        return np.full((36, 36, 1), self.left, np.uint8), *super().step(action)[1:]


class Scale(gym.ObservationWrapper):
    def __init__(self, env, factor: float):
        super().__init__(env)
        self.factor = factor

    def observation(self, observation):
        return observation * self.factor


class NanReward(gym.Wrapper):
    """The reward is NaN on the env's step number `at`."""

    def __init__(self, env, at: int):
        super().__init__(env)
        self.at = at

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.unwrapped.total == self.at else reward, *rest


class SpoilWeights(BaseCallback):
    def __init__(self, step: int):
        super().__init__()
        self.step = step

    def _on_step(self):
        if self.num_timesteps == self.step:
            next(self.model.policy.parameters()).data.fill_(np.nan)
        return True


class Complain(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 10:
            warnings.warn("The policy has stopped\nmoving.", LearningWarning, stacklevel=1)
            warnings.warn("Something else.", stacklevel=1)
        return True


class PrintToClosedTerminal(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == 101:
            raise OSError(errno.EIO, "Input/output error")
        return True


class Spy(BaseCallback):
    """Notes the model's state whenever training starts or ends."""

    notes: ClassVar[list] = []

    def _note(self):
        model, normalizer = self.model, self.model.get_vec_normalize_env()
        buffer = getattr(model, "replay_buffer", None)
        self.notes.append(
            {
                "step": model.num_timesteps,
                "gamma": model.gamma,
                "temperature": getattr(model, "current_temperature", None),
                "kl_coef": getattr(model, "current_kl_coef", None),
                "stored": None if buffer is None else buffer.size(),
                "seen": None if normalizer is None else round(normalizer.obs_rms.count),
                "weights": model.policy.parameters_to_vector(),
                "threads": th.get_num_threads(),
            }
        )

    _on_training_start = _on_training_end = _note

    def _on_step(self):
        return True


class SignalOnce(BaseCallback):
    """Sends this process a signal at `step`, unless the file `marker` says that this has happened already."""

    def __init__(self, step: int, name: str, marker: str, seed: int | None = None, group: bool = False):
        super().__init__()
        self.step, self.name, self.marker, self.seed, self.group = step, name, Path(marker), seed, group

    def _on_step(self):
        if self.num_timesteps >= self.step and self.seed in (None, self.model.seed) and not self.marker.exists():
            self.marker.touch()
            (os.killpg if self.group else os.kill)(os.getpid(), getattr(signal, self.name))
        return True


class DawdleOnce(BaseCallback):
    """The first run to pass `step` writes its parent's and its own process id to `marker`, and then all but stops."""

    def __init__(self, step: int, marker: str):
        super().__init__()
        self.step, self.marker, self.slow = step, Path(marker), False

    def _on_step(self):
        if self.num_timesteps == self.step:
            try:
                with self.marker.open("x") as file:
                    file.write(f"{os.getppid()} {os.getpid()}\n")
                self.slow = True
            except FileExistsError:
                pass
        if self.slow:
            time.sleep(1)
        return True


if "Pay-v0" not in gym.registry:
    gym.register("Pay-v0", Pay, max_episode_steps=100)
    gym.register("Faulty-v0", Faulty, max_episode_steps=100)
    gym.register("AnyArguments-v0", lambda **arguments: Pay(**arguments), max_episode_steps=100)
    gym.register("Screen-v0", Screen, max_episode_steps=100)
    gym.register("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 4, "max_steps": 4})
    gym.register("OwnMasks-v0", OwnMasks, max_episode_steps=3)
    gym.register("StrictTaxi-v0", StrictTaxi, max_episode_steps=20)
