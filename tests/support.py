"""Small envs and small models for the tests of the learners."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger

import sb3_softrl
from sb3_softrl.tabular import TabularMDP

ON_POLICY = ["REINFORCE", "SoftPG", "KLPPO", "TRPO"]
DISCRETE = [*ON_POLICY, "SoftDQN"]
CONTINUOUS = ["SoftQL", "SoftAC"]
ALL = [*DISCRETE, *CONTINUOUS]
# Every algorithm on every engine that it has.
EVERY_ENGINE = [(name, engine) for engine in ("autograd", "numpy") for name in ALL]
on_every_engine = pytest.mark.parametrize(("name", "engine"), EVERY_ENGINE)
# For a long run. The engines' steps are compared one by one elsewhere.
slow_on_autograd = pytest.mark.parametrize("engine", ["numpy", pytest.param("autograd", marks=pytest.mark.slow)])

BOX = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)

_REPLAY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 500, "train_freq": 4, "gradient_steps": 2}
_SMALL = {
    "REINFORCE": {"n_steps": 16},
    "SoftPG": {"n_steps": 16},
    "KLPPO": {"n_steps": 16, "batch_size": 8, "n_epochs": 2},
    "TRPO": {"n_steps": 16, "batch_size": 8, "n_critic_updates": 2, "cg_max_steps": 5},
    "SoftDQN": {**_REPLAY, "target_update_interval": 12},
    "SoftAC": _REPLAY,
    "SoftQL": {**_REPLAY, "n_particles": 4},
}


def small(name, env=None, policy="MlpPolicy", **kwargs):
    """A model that updates within 16 steps, at a constant rate."""
    defaults = {"learning_rate": 1e-2, "policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
    env = env_for(name) if env is None else env
    return getattr(sb3_softrl, name)(policy, env, **{**defaults, **_SMALL[name], **kwargs})


def env_for(name, **kwargs):
    return Noise(action_space=spaces.Box(-2, 2, (2,)) if name in CONTINUOUS else spaces.Discrete(3), **kwargs)


class Noise(gym.Env):
    """Random observations, and rewards that depend on the action. It refuses an action outside its space."""

    def __init__(self, observation_space=BOX, action_space=None, length=8, scale=1.0, truncates=False):
        self.observation_space = observation_space
        self.action_space = action_space or spaces.Discrete(3)
        self.length, self.scale, self.truncates = length, scale, truncates
        self.actions = []
        self.t = 0

    def observe(self):
        return draw(self.observation_space, self.np_random)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)[()]), action
        self.actions.append(np.array(action))
        self.t += 1
        reward = self.scale * (float(np.sum(action)) + self.np_random.normal())
        ended = self.t == self.length
        return self.observe(), reward, ended and not self.truncates, ended and self.truncates, {}


def draw(space, rng):
    if isinstance(space, spaces.Dict):
        return {key: draw(part, rng) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(part, rng) for part in space)
    if isinstance(space, spaces.Box):
        return np.asarray(rng.uniform(space.low, space.high)).astype(space.dtype)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(2, size=space.shape, dtype=np.int8)
    return space.start + rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec)


class Bandit(gym.Env):
    """One step from one state."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, reward):
        self.action_space, self.reward = action_space, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.reward(action)), True, False, {}


def random_mdp(seed, n_states=4, n_actions=3, ending=0.25, scale=1.0):
    """Stochastic, and ending with the given chance at each step. The last state is terminal."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((n_states + 1, n_actions, n_states + 1))
    transitions[:-1, :, :-1] = (1 - ending) * rng.dirichlet(np.ones(n_states), (n_states, n_actions))
    transitions[:, :, -1] = 1 - transitions.sum(axis=2)
    rewards = np.vstack([rng.uniform(-scale, scale, (n_states, n_actions)), np.zeros(n_actions)])
    terminal = np.arange(n_states + 1) == n_states
    return TabularMDP(transitions, rewards, ~terminal / n_states, terminal)


def weights(model):
    return np.concatenate([p.detach().cpu().numpy().ravel() for p in model.policy.parameters()])


def observations(model, n=5):
    rng = np.random.default_rng(0)
    batch = [draw(model.observation_space, rng) for _ in range(n)]
    return (
        {key: np.stack([one[key] for one in batch]) for key in batch[0]} if type(batch[0]) is dict else np.stack(batch)
    )


def outputs(model, batch):
    """Numbers that depend on all that a model needs in order to act."""
    everything = np.ones((len(batch), model.action_space.n), bool) if model._trained_with_masks else None
    actions = model.predict(batch, deterministic=True, action_masks=everything)[0]
    if isinstance(model, sb3_softrl.SoftQL):
        return model.q_values(batch, np.full_like(actions, 0.5))
    return model.action_distribution(batch).log_prob(th.as_tensor(actions)).detach().numpy()


class Each(BaseCallback):
    """Calls functions of the callback after each step, and before and after each rollout."""

    def __init__(self, step=None, start=None, end=None):
        super().__init__()
        self._functions = step, start, end

    def _call(self, index):
        return self._functions[index] and self._functions[index](self)

    def _on_step(self):
        return self._call(0) is not False

    def _on_rollout_start(self):
        self._call(1)

    def _on_rollout_end(self):
        self._call(2)


class _Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def close(self):
        pass


def log_rows(model):
    """A list that will receive each of the model's logs as a dict."""
    writer = _Rows()
    model.set_logger(Logger(None, [writer]))
    return writer.rows


def rollout_states(model):
    """A copy of the observations in a one-env rollout buffer, shaped as the env gives them."""

    def shaped(array, space):
        return array.reshape(-1, *space.shape).copy()

    stored, space = model.rollout_buffer.observations, model.observation_space
    return {key: shaped(stored[key], space[key]) for key in stored} if type(stored) is dict else shaped(stored, space)
