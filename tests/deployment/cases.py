"""Models of every kind, and inputs on which to hold a stand-in against their ``predict``."""

import inspect
from functools import partial

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_softrl.base import SoftOffPolicyAlgorithm, SoftOnPolicyAlgorithm
from sb3_softrl.common.observations import select_rows
from tests.support import ALL, BOX, CONTINUOUS, IMAGE, ON_POLICY, Noise, small

FOUR = spaces.Discrete(4)


def discrete_of(dtype, n, start):
    """The oldest Gymnasium has no other dtype than int64."""
    extra = {"dtype": dtype} if "dtype" in inspect.signature(spaces.Discrete).parameters else {}
    return spaces.Discrete(n, start=start, **extra)


SHIFTED = spaces.Discrete(5, start=-2)
FAR = spaces.Box(np.float32([900, -1e-3, -5]), np.float32([1100, 1e-3, 5]))
TORQUES = spaces.Box(np.float32([-2, 10]), np.float32([1, 30]))
CHOICES = spaces.MultiDiscrete([3, 2, 4], start=[1, 0, -3])
MIXED = spaces.Dict({"stock level": FAR, "day": SHIFTED, "cat": spaces.MultiBinary(2), "where": spaces.Box(0, 1, ())})

OBSERVATIONS = {
    "float64 matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "integers": spaces.Box(-5, 5, (3,), np.int16),
    "discrete": SHIFTED,
    "uint8 discrete": discrete_of(np.uint8, 6, start=1),
    "multi-discrete": spaces.MultiDiscrete([3, 4], np.int32, start=[-1, 2]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "image": IMAGE,
    "dict": spaces.Dict({**MIXED, "stock level": BOX}),
}
ACTIONS = {
    "shifted": discrete_of(np.int8, 4, start=-1),
    "multi-discrete": CHOICES,
    "multi-binary": spaces.MultiBinary(3),
    "box": TORQUES,
    "float64 matrix": spaces.Box(-1, 3, (2, 2), np.float64),
    "float16": spaces.Box(-1, 3, (2,), np.float16),
    "scalar": spaces.Box(-1, 3, ()),
}


def masks_for(space, n, rng):
    """Each forbids one choice in each dimension of the action."""
    sizes = [2] * space.n if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    sizes = [space.n] if sizes is None else sizes
    return np.hstack([np.arange(size) != rng.integers(size, size=(n, 1)) for size in sizes])


def elements(space, n, seed):
    batch = batch_space(space, n)
    batch.seed(seed)
    return batch.sample()


class AnySpace(Noise):
    def observe(self):
        return select_rows(elements(self.observation_space, 1, int(self.np_random.integers(2**31))), 0)


class Masked(AnySpace):
    def action_masks(self):
        return masks_for(self.action_space, 1, self.np_random)[0]


def make_env(observation=BOX, action=FOUR, masked=False, normalized=False):
    env = (Masked if masked else AnySpace)(observation, action)
    if not normalized:
        return env
    keys = {"norm_obs_keys": ["stock level"]} if isinstance(observation, spaces.Dict) else {}
    return VecNormalize(DummyVecEnv([lambda: env]), norm_reward=False, clip_obs=1.5, **keys)


def shaken(model):
    """With weights under which the action depends on the observation."""
    generator = th.Generator().manual_seed(model.seed)
    with th.no_grad():
        for name, weight in model.policy.named_parameters():
            if weight.ndim > 1 and "log_std" not in name:
                weight.copy_(th.randn(weight.shape, generator=generator) * 1.5 / weight[0].numel() ** 0.5)
    return model


def trained(name, observation=BOX, action=None, masked=False, normalized=False, **kwargs):
    action = action or (TORQUES if name in CONTINUOUS else FOUR)
    kwargs.setdefault("policy", "MultiInputPolicy" if isinstance(observation, spaces.Dict) else "MlpPolicy")
    if observation is IMAGE:
        kwargs |= {"policy": "CnnPolicy", "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}}
    return shaken(small(name, make_env(observation, action, masked, normalized), **kwargs).learn(16))


def foreign(cls, masked=False, **kwargs):
    """One of SB3's models, with a normaliser of its own."""
    env = make_env(FAR, masked=masked, normalized=True)
    return shaken(cls("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, seed=1, device="cpu", **kwargs).learn(8))


def under(name, make_prior, observation=FAR, **kwargs):
    settings = {"masked": True, "normalized": observation is FAR, "temperature": 0.5}
    return trained(name, observation, prior=make_prior(), **settings | kwargs)


def torch_rule(batch):
    """Forbids the first action where the last feature is positive."""
    last = th.as_tensor(batch)[:, -1:]
    weights = th.cat([(last <= 0).to(last.dtype), last.abs() + 0.1, th.ones_like(last), 2 * th.ones_like(last)], dim=1)
    return weights / weights.sum(dim=1, keepdim=True)


def numpy_rule(batch):
    return np.where(batch[:, -1:] > 0, [0, 0.2, 0.2, 0.6], [0.7, 0.1, 0.1, 0.1])


TABLE = np.array([np.roll([0, 0.1, 0.2, 0.7], shift) for shift in range(5)])
_ROLLOUT = {"n_steps": 8, "batch_size": 8, "n_epochs": 1}
PRIORS = {
    "vector": (lambda: [0.6, 0.3, 0.1, 0], FAR),
    "table": (lambda: TABLE, SHIFTED),
    "function of a discrete state": (lambda: lambda states: TABLE[states + 2], SHIFTED),
    "torch function": (lambda: torch_rule, FAR),
    "KLPPO": (lambda: trained("KLPPO", FAR, normalized=True, seed=1, prior=[0.5, 0, 0.2, 0.3], temperature=1), FAR),
    "SoftDQN": (lambda: trained("SoftDQN", FAR, normalized=True, seed=1), FAR),
    "PPO": (partial(foreign, PPO, **_ROLLOUT), FAR),
    "MaskablePPO": (partial(foreign, MaskablePPO, masked=True, **_ROLLOUT), FAR),
    "DQN": (partial(foreign, DQN, buffer_size=16, exploration_final_eps=0.2), FAR),
    "greedy DQN": (partial(foreign, DQN, buffer_size=16, exploration_final_eps=0), FAR),
}


class OwnForward(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        return super().forward(-obs, deterministic)

    def evaluate_actions(self, obs, actions):
        return super().evaluate_actions(-obs, actions)


class OwnHead(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(latent_pi.flip(1))


class OnPolicyPlugin(SoftOnPolicyAlgorithm):
    def loss(self, now, batch):
        return -(batch.advantages * now.log_probs).mean()


class OffPolicyPlugin(SoftOffPolicyAlgorithm):
    def loss(self, now, batch):
        return (now.q - batch.targets).abs()


def plugin(cls, **kwargs):
    model = cls("MlpPolicy", make_env(masked=True), prior=[0.6, 0.3, 0.1, 0], temperature=1, seed=0, **kwargs)
    return shaken(model.learn(16))


def with_dropout(name):
    return trained(name, policy_kwargs={"net_arch": [8], "activation_fn": partial(nn.Dropout, 0.5)})


# Each builds a model.
CASES = {name: partial(trained, name, MIXED, masked=name not in CONTINUOUS, normalized=True) for name in ALL}
for _kind, _space in OBSERVATIONS.items():
    for _name in ("KLPPO", "SoftDQN", "SoftQL"):
        CASES[f"{_name} sees {_kind}"] = partial(trained, _name, _space)
for _kind, _space in ACTIONS.items():
    if isinstance(_space, spaces.Box):
        CASES[f"KLPPO clips {_kind}"] = partial(trained, "KLPPO", action=_space, temperature=0)
        CASES[f"KLPPO squashes {_kind}"] = partial(trained, "KLPPO", action=_space, temperature=0.1)
        CASES[f"SoftQL does {_kind}"] = partial(trained, "SoftQL", action=_space)
    else:
        CASES[f"KLPPO does {_kind}"] = partial(trained, "KLPPO", action=_space, masked=True)
for _name in ON_POLICY:
    CASES[f"{_name} under a Box prior"] = partial(under, _name, lambda: "uniform", action=TORQUES, masked=False)
for _kind, _prior in PRIORS.items():
    for _name in ("KLPPO", "SoftDQN"):
        CASES[f"{_name} under {_kind}"] = partial(under, _name, *_prior)
CASES |= {
    "SoftDQN does shifted": partial(trained, "SoftDQN", action=ACTIONS["shifted"]),
    "SoftDQN at temperature 0": partial(under, "SoftDQN", *PRIORS["vector"], temperature=0),
    "SoftDQN with munchausen": partial(under, "SoftDQN", *PRIORS["vector"], munchausen=0.9),
    "SoftDQN with dropout": partial(with_dropout, "SoftDQN"),
    "SoftQL with tanh": partial(
        trained, "SoftQL", policy_kwargs={"net_arch": [8], "activation_fn": nn.Tanh, "share_features_extractor": True}
    ),
    "multi-discrete prior": partial(under, "KLPPO", lambda: [0.5, 0.5, 0, 0.5, 0.5, 0, 0.2, 0.4, 0.4], action=CHOICES),
    "gSDE": partial(trained, "KLPPO", action=TORQUES, use_sde=True),
    "squashed gSDE": partial(trained, "KLPPO", action=TORQUES, use_sde=True, policy_kwargs={"squash_output": True}),
    "own forward": partial(trained, "KLPPO", policy=OwnForward),
    "own head": partial(trained, "TRPO", policy=OwnHead),
    "on-policy plugin": partial(plugin, OnPolicyPlugin, n_steps=16, batch_size=8),
    "off-policy plugin": partial(plugin, OffPolicyPlugin, buffer_size=32),
}


def questions(model, n=40):
    """Raw observations, their masks or ``None``, and the model's own answers by name."""
    raw, normalizer = elements(model.observation_space, n, 0), model.get_vec_normalize_env()
    seen = raw if normalizer is None else normalizer.normalize_obs(raw)
    masked = model.env.has_attr("action_masks")
    masks = {"action_masks": masks_for(model.action_space, n, np.random.default_rng(0))} if masked else {}
    answers = {"action": model.predict(seen, deterministic=True, **masks)[0]}
    if isinstance(model.action_space, spaces.Discrete):
        answers["probabilities"] = model.action_probabilities(seen, **masks).astype(np.float32)
    assert len(np.unique(answers["action"], axis=0)) > 1
    return raw, masks.get("action_masks"), answers


def assert_same(got, expected, slack=0.0):
    """Equal but for rounding, in the same shape and type."""
    tolerance = 2e-3 if expected.dtype == np.float16 else 1e-4
    got = np.asarray(got)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance + slack)
