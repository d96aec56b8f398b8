"""What a plugin can write besides its loss: `info_keys`, `networks`, `rewards` and `network_outputs`."""

import io
import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import sb3_softrl
from sb3_softrl import KLPPO, SoftDQN
from sb3_softrl.base import Network
from sb3_softrl.testing import check_algorithm
from tests.data.test_masks import Doors
from tests.support import _SMALL, BOX, Noise, observations, weights

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples/random_network_distillation.py")
either = pytest.mark.parametrize("base", [KLPPO, SoftDQN])


class Costly(Noise):
    """A step costs 3 times its observation's first feature, plus its action."""

    def observe(self):
        self.last = super().observe()
        return self.last

    def step(self, action):
        cost = 3 * self.last[0] + np.sum(action)
        *results, _ = super().step(action)
        return *results, {"cost": cost}


def plugin(base, env=None, members=None, **arguments):
    settings = {"learning_rate": 1e-2, "policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}
    cls = type("Mine", (base,), members or {})
    return cls("MlpPolicy", env or Costly(), **(settings | _SMALL[base.__name__] | arguments))


class Frugal(KLPPO):
    info_keys = ("cost",)

    def networks(self):
        return {"cost_value": Network(outputs=1, hidden=(16,), layer_norm=True, takes_action=True, target=True)}

    def rewards(self, steps):
        return steps.rewards - 0.1 * steps.info["cost"]

    def loss(self, now, batch):
        return super().loss(now, batch) + (now["cost_value"][:, 0] - batch.info["cost"]).square().mean()


@either
@pytest.mark.parametrize("kind", ["one", "several", "reset steps", "own buffer"])
def test_a_batchs_info_is_that_of_its_own_steps(base, kind):
    env = {"several": make_vec_env(Costly, 3), "reset steps": VectorWrapper(SyncVectorEnv([Costly] * 2))}.get(kind)
    own = {"replay_buffer_class": type("Own", (ReplayBuffer,), {})} if kind == "own buffer" and base is SoftDQN else {}

    def loss(self, now, batch):
        th.testing.assert_close(batch.info["cost"], 3 * batch.observations[:, 0] + batch.actions)
        return base.loss(self, now, batch)

    assert plugin(base, env, {"info_keys": ("cost",), "loss": loss}, **own).learn(96)._n_updates


@either
@pytest.mark.parametrize("n_steps", [None, 3])
def test_rewards_train_like_a_wrapper_and_the_logs_keep_the_envs_own(base, n_steps, engine):
    class Charged(gym.Wrapper):
        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, np.float32(reward) - np.float32(rest[-1]["cost"]) + observation[1], *rest

    def rewards(self, steps):
        assert (steps.terminated.dtype, steps.actions.shape) == (bool, steps.rewards.shape)
        return steps.rewards - steps.info["cost"] + steps.next_observations[:, 1]

    settings = {"engine": engine, "policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-2}}}
    settings |= {"n_steps": n_steps} if n_steps else {}
    ours = plugin(base, None, {"info_keys": ("cost",), "rewards": rewards}, **settings).learn(48)
    wrapped = plugin(base, Charged(Costly()), **settings).learn(48)
    np.testing.assert_allclose(weights(ours), weights(wrapped), atol=1e-4)
    env, earned = Costly(), 0.0
    env.reset(seed=0)
    for action in ours.get_env().envs[0].unwrapped.actions[:8]:
        earned += env.step(action)[1]
    assert ours.ep_info_buffer[0]["r"] == pytest.approx(earned, abs=1e-4)


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(1, 3, (1,))], ids=str)
def test_a_declared_network_is_trained_on_the_fast_engine_and_saved(space):
    model = Frugal("MlpPolicy", Costly(action_space=space), 1e-2, 128, 32, seed=0).learn(1536)
    states, actions = observations(model, 50), np.arange(50) % 2 + 1
    if space.shape:  # An action that was drawn outside the box costs what it was clipped to.
        actions = np.float32(actions[:, None])
    found = model.network_outputs("cost_value", states, actions)
    assert model.engine_name == "numpy" and np.abs(found[:, 0] - 3 * states[:, 0] - actions.ravel()).mean() < 0.2
    np.testing.assert_allclose(model.network_outputs("cost_value_target", states, actions), found, atol=1e-5)
    model.save(file := io.BytesIO())
    np.testing.assert_allclose(Frugal.load(file).network_outputs("cost_value", states[0], actions[0]), found[0], 1e-4)


def test_a_target_network_follows_at_the_rate_of_qs_and_reads_next_observations():
    def loss(self, now, batch):
        later = now.network("v_target", next=True)
        np.testing.assert_allclose(later, self.network_outputs("v_target", batch.next_observations.numpy()), atol=1e-5)
        assert not later.requires_grad
        return SoftDQN.loss(self, now, batch) + (now["v"][:, 0] - batch.targets).square()

    members = {"networks": lambda _: {"v": Network(hidden=[], target=True)}, "loss": loss}
    model = plugin(SoftDQN, None, members, tau=0.25, target_update_interval=16, autoscale=False).learn(12)
    own, target = (model.policy.networks[name].layers[0].weight.clone() for name in ("v", "v_target"))
    model.learn(4, reset_num_timesteps=False)
    assert not th.equal(own, target)
    th.testing.assert_close(model.policy.networks["v_target"].layers[0].weight, 0.75 * target + 0.25 * own)


def test_a_loss_gets_logits_and_replayed_masks(engine):
    def on_policy(self, now, batch):
        th.testing.assert_close(now.logits.log_softmax(dim=1).gather(1, batch.actions[:, None])[:, 0], now.log_probs)
        assert th.equal(now.logits.softmax(dim=1) > 0, batch.observations > 0)
        return KLPPO.loss(self, now, batch)

    def off_policy(self, now, batch):
        assert th.equal(batch.masks, batch.observations > 0)
        going_on = batch.discounts > 0
        assert th.equal(batch.next_masks[going_on], batch.next_observations[going_on] > 0)
        return SoftDQN.loss(self, now, batch)

    for base, loss in [(KLPPO, on_policy), (SoftDQN, off_policy)]:
        assert plugin(base, Doors(), {"loss": loss}, engine=engine).learn(32)._n_updates


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3], start=[-1, 4]), spaces.Box(50, 60, ())], ids=str
)
def test_the_policy_takes_a_batchs_observations(space, engine):
    def loss(self, now, batch):
        th.testing.assert_close(self.policy.predict_values(batch.observations)[:, 0], now.values, atol=1e-4, rtol=1e-4)
        return KLPPO.loss(self, now, batch)

    assert plugin(KLPPO, Noise(space), {"loss": loss}, engine=engine).learn(32)._n_updates


@either
@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"info_keys": ("price",)}, ValueError, r"info\['price'\] is needed .* env 0 has only \['cost'"),
        ({"info_keys": "cost"}, TypeError, r"such as \('cost',\)"),
        ({"rewards": lambda _, steps: steps.rewards[:, None]}, ValueError, r"rewards\(\) must return .* shape"),
        ({"rewards": lambda _, steps: steps.rewards * np.nan}, FloatingPointError, r"from rewards\(\) is nan"),
        ({"networks": lambda _: {"v": th.nn.Linear(1, 1)}}, TypeError, "must give a Network"),
        ({"networks": lambda _: {"v": Network(outputs=0)}}, ValueError, "each width of 'v'"),
        ({"networks": lambda _: {"v_target": Network()}}, ValueError, "cannot be the name"),
        ({"loss": lambda _, now, batch: now["v"].mean()}, ValueError, "no network 'v'"),
        (
            {"networks": lambda _: {"v": Network()}, "loss": lambda _, now, batch: (now["v"] * 0).sqrt().mean()},
            FloatingPointError,
            "gradient is nan",
        ),
    ],
)
def test_a_mistake_is_named(base, members, error, message):
    with pytest.raises(error, match=message):
        plugin(base, None, members).learn(16)


def test_a_class_with_every_seam_passes_the_checks():
    check_algorithm(Frugal)


def test_distillation_learns_the_random_network_where_it_has_been():
    model = EXAMPLE["RND"]("MlpPolicy", Noise(), n_steps=256, learning_rate=3e-3, seed=0)
    random = model.policy.networks["random"].layers[2].weight.clone()
    model.learn(1536)

    def surprise(states):
        return np.square(model.network_outputs("random", states) - model.network_outputs("predictor", states)).mean()

    near = np.random.default_rng(0).uniform(BOX.low, BOX.high, (100, 3))
    assert model.engine_name == "numpy" and surprise(near + 4) > 20 * surprise(near)
    assert th.equal(model.policy.networks["random"].layers[2].weight, random)


@pytest.mark.slow
def test_distillation_finds_the_goal_of_mountain_car():
    assert EXAMPLE["goals_reached"](EXAMPLE["RND"], seed=10) > 10


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("KLPPO", spaces.Box(1000, 9000, (2,))),
        ("SoftQL", spaces.Box(1000, 9000, (2,))),
        ("KLPPO", spaces.Discrete(3, start=5)),
        ("SoftDQN", spaces.Discrete(3, start=5)),
        ("SoftDQN", spaces.MultiDiscrete([2, 3], start=[4, -2])),
    ],
)
def test_rewards_gets_the_actions_that_the_env_took(name, space):
    given = []

    def rewards(_, steps):
        given.extend(steps.actions)
        return steps.rewards

    cls = type("Own", (getattr(sb3_softrl, name),), {"rewards": rewards})
    settings = {"n_steps": 16, "batch_size": 8} if name == "KLPPO" else {"learning_starts": 8, "train_freq": 4}
    cls("MlpPolicy", env := Noise(action_space=space), seed=0, **settings).learn(16)
    distances = np.abs(np.array(given)[:, None] - np.array(env.actions)).reshape(len(given), 16, -1).max(axis=2)
    assert distances.min(axis=1).max() < 0.01


def test_rewards_refuses_a_reward_whose_units_drift():
    cls = type("Own", (KLPPO,), {"rewards": lambda _, steps: steps.rewards - 1})
    with pytest.raises(ValueError, match="norm_reward=False"):
        cls("MlpPolicy", VecNormalize(make_vec_env(Noise)), n_steps=16, batch_size=8).learn(16)


def test_the_parent_refuses_a_file_with_declared_networks():
    cls = type("Own", (KLPPO,), {"networks": lambda _: {"cost": Network(hidden=4)}})
    cls("MlpPolicy", Noise()).save(file := io.BytesIO())
    with pytest.warns(UserWarning, match="its parent"), pytest.raises(ValueError, match=r"Use Own\.load"):
        KLPPO.load(file)
