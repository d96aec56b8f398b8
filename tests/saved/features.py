"""Tiny models that each keep something more in their file than weights and arguments."""

import copy

import numpy as np
from gymnasium import spaces

from sb3_softrl import Dataset, InverseSoftQ
from tests.support import BOX, Noise, small

NESTED = spaces.Dict(arm=spaces.Tuple([BOX, spaces.Discrete(4)]), near=spaces.MultiBinary(2))
MIXED = spaces.Dict(push=spaces.Box(10, 90, (2,)), tool=spaces.Discrete(3, start=1))


class Sampled(Noise):
    """For spaces with parts."""

    def observe(self):
        space = copy.deepcopy(self.observation_space)
        space.seed(int(self.np_random.integers(2**31)))
        return space.sample()

    def step(self, action):
        self.t += 1
        return self.observe(), float(spaces.flatten(self.action_space, action).sum()), self.t == 8, False, {}


ENVS = {
    "memory": lambda: Noise(action_space=BOX),
    "parts": lambda: Sampled(NESTED, MIXED),
    "units": lambda: Noise(spaces.Box(1000, 3000, (3,)), spaces.Box(0, 500, (1,)), scale=100.0),
    "priorities": Noise,
    "combinations": lambda: Noise(action_space=spaces.MultiDiscrete([2, 3])),
    "offline": Noise,
    "inverse": Noise,
}


def trained(name):
    env = ENVS[name]()
    if name in ("offline", "inverse"):
        data = Dataset.collect(lambda x: int(x[0] > 0), env, episodes=8, seed=0)
        if name == "inverse":
            options = {"learning_starts": 8, "buffer_size": 40, "policy_kwargs": {"net_arch": [8]}, "seed": 0}
            return InverseSoftQ("MlpPolicy", env, data, **options).learn(64)
        habit = small("KLPPO", data).imitate(data)
        return small("SoftDQN", data, prior=habit, temperature=0.5).learn_offline(data, 32)
    dueling = {"net_arch": [8], "dueling": True}
    algorithm, options = {
        "memory": ("KLPPO", {"policy": "MlpLstmPolicy", "policy_kwargs": {"net_arch": [], "lstm_hidden_size": 4}}),
        "parts": ("TRPO", {"policy": "MultiInputPolicy", "temperature": 0.1}),
        "units": ("SoftPG", {"temperature": 0}),
        "priorities": ("SoftDQN", {"prioritized_replay": True, "double_q": True, "policy_kwargs": dueling}),
        "combinations": ("SoftDQN", {}),
    }[name]
    return small(algorithm, env, **options).learn(1200 if name == "units" else 32)


def behaviour(name, model):
    """Numbers from one seeded episode, which depend on all that the file must keep in order to act."""
    env, state, numbers = ENVS[name](), None, []
    observation, _ = env.reset(seed=0)
    for _ in range(7):
        action, state = model.predict(observation, state, deterministic=True)
        numbers += spaces.flatten(env.action_space, action).tolist()
        if hasattr(model, "q_values"):
            numbers += [*model.q_values(observation).tolist(), *model.action_probabilities(observation).tolist()]
        observation = env.step(action)[0]
    return np.array(numbers)
