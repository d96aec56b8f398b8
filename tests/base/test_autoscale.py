import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_softrl
from sb3_softrl import KLPPO, TRPO, SoftDQN
from sb3_softrl.base import SoftOnPolicyAlgorithm
from sb3_softrl.data.statistics import Statistics, Steps
from sb3_softrl.engines.coordinates import Coordinates, Units
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import soft_value_iteration
from tests.support import DISCRETE, Bandit, Each, Noise, env_for, on_every_engine, random_mdp, small, weights

pytestmark = pytest.mark.filterwarnings("ignore::sb3_softrl.LearningWarning", "ignore:No update has been made")

FAR = spaces.Box(np.float32([-3e3, 0, 500]), np.float32([1e3, 1e-3, 501]))
# Long enough to measure the units, and then to make a few updates.
ROLLOUTS = {"n_steps": 250}
REPLAY = {"learning_starts": 999, "train_freq": 50}
SLOW, OTHERS = pytest.mark.slow, ["REINFORCE", "SoftPG", "TRPO", "SoftQL"]


def brief(name, env, **kwargs):
    extra = {"batch_size": 125} if name in ("KLPPO", "TRPO") else {}
    return small(name, env, **{**(REPLAY if name in ("SoftDQN", "SoftQL") else ROLLOUTS), **extra, **kwargs})


class InUnits(gym.Wrapper):
    """The observation times ``factors`` plus ``offsets``, and the reward times ``scale``."""

    def __init__(self, env, factors, offsets, scale):
        super().__init__(env)
        self.factors, self.offsets, self.scale = np.array(factors), np.array(offsets), scale
        self.observation_space = spaces.Box(-np.inf, np.inf, self.factors.shape)

    def convert(self, observation):
        if isinstance(self.env.observation_space, spaces.Discrete):
            observation = np.eye(len(self.factors))[observation]
        return np.float32(observation * self.factors + self.offsets)

    def reset(self, **kwargs):
        return self.convert(self.env.reset(**kwargs)[0]), {}

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return self.convert(observation), reward * self.scale, *rest


def test_a_step_is_adams_on_the_standardised_layer():
    th.manual_seed(0)
    centre, scale, gain, shift = np.array([40.0, -3]), np.array([8.0, 0.1]), np.array([50.0]), np.array([-700.0])
    raw, standard = th.nn.Linear(2, 1), th.nn.Linear(2, 1)
    with th.no_grad():
        raw.weight.copy_(standard.weight * th.tensor(gain[:, None] / scale))
        raw.bias.copy_(standard.bias * 50 - 700 - raw.weight @ th.tensor(centre).float())
    norms = {one: [0.0, 0.0] for one in raw.parameters()}
    coordinates = Coordinates({raw: Units(centre, gain[:, None] / scale, gain, shift)}, norms)
    z = th.randn(16, 2)
    x, y = z * th.tensor(scale).float() + th.tensor(centre).float(), 100 * z[:, :1] - 650
    optimizers = [th.optim.Adam(layer.parameters(), 0.05) for layer in (raw, standard)]
    (raw(x) - y).square().mean().backward()
    (50 * standard(z) - 700 - y).square().mean().backward()
    expected = [one.grad / one.grad.norm() / 2**0.5 for one in standard.parameters()]
    coordinates.stepper({one: one.grad.numpy() for one in raw.parameters()}).take(optimizers[0].step)
    optimizers[1].step()
    th.testing.assert_close([one.grad for one in raw.parameters()], expected, rtol=1e-3, atol=1e-4)
    th.testing.assert_close(raw(x), 50 * standard(z) - 700, rtol=1e-5, atol=1e-2)


def test_statistics_merge_to_those_of_all_the_steps():
    rng, statistics = np.random.default_rng(0), Statistics()
    features, rewards = rng.normal(1e6, 30, (60, 2)), rng.normal(-4, 2, 60)
    for rows in np.split(np.arange(60), [1, 20]):
        statistics.add(features[rows], Steps(None, rewards[rows], rows % 10 == 0))
    np.testing.assert_allclose([statistics.centres, statistics.spreads], [features.mean(axis=0), features.std(axis=0)])
    assert (statistics.reward_mean, statistics.reward_deviation) == pytest.approx((rewards.mean(), rewards.std()))
    assert statistics.horizon(0.9) == pytest.approx(sum((0.9 * 0.9) ** t for t in range(500)))


@on_every_engine
def test_the_same_env_in_other_units_gives_the_same_agent(name, engine):
    results = []
    for factors, offsets, scale in [([64, 2**-10, 1], [900, 0, -30], 2**13), ([2**-9, 4096, 32], [0, -5e3, 7], 2**-13)]:
        env = InUnits(env_for(name), factors, offsets, scale)
        model = brief(name, env, engine=engine, temperature=0.2 * scale, learning_rate=3e-3)
        n_steps = model.n_steps
        model.n_steps = n_steps if name in ("SoftDQN", "SoftQL") else 1000  # No update comes before the measuring.
        model.learn(1000).n_steps = n_steps
        states = env.convert(np.random.default_rng(0).uniform(-1, 1, (20, 3)))

        def outputs(model=model, states=states, scale=scale):
            if name == "SoftQL":
                return model.q_values(states, np.full((20, 2), 0.5)) / scale
            if name == "SoftDQN":
                return model.q_values(states) / scale
            values = model.policy.predict_values(th.tensor(states)).detach().numpy() / scale
            return np.hstack([model.action_probabilities(states), values / 10])

        model.learn(50, reset_num_timesteps=False)
        before = outputs()
        model.learn(200, reset_num_timesteps=False)
        results.append((outputs(), outputs() - before))
    assert np.abs(results[0][1]).max() > 1e-3
    np.testing.assert_allclose(results[0][0], results[1][0], atol=0.1 * np.abs(results[0][1]).max())


@pytest.mark.parametrize(("name", "scale"), [("KLPPO", 1e4), ("SoftDQN", 1e-4)])
def test_the_optimum_and_the_values_are_those_of_the_envs_own_units(name, scale):
    mdp, prior = random_mdp(0), np.array([0.5, 0.3, 0.2])
    env = InUnits(TabularEnv(mdp), [1e4, 1e-3, 1, 50, 1], [0, 0.02, 300, -900, 0], scale)
    exact = soft_value_iteration(mdp, temperature=0.5, gamma=0.9, prior=prior)
    settings = {"n_steps": 1024, "batch_size": 256} if name == "KLPPO" else {"batch_size": 256, "gradient_steps": 4}
    cls, states = getattr(sb3_softrl, name), env.convert(np.arange(4))
    model = cls("MlpPolicy", env, "lin_2e-3", gamma=0.9, temperature=0.5 * scale, prior=prior, seed=0, **settings)
    model.learn(16_000)
    values = model.soft_value(states) if name == "SoftDQN" else model.policy.predict_values(th.tensor(states)).detach()
    np.testing.assert_allclose(model.action_probabilities(states), exact.policy[:4], atol=0.06)
    np.testing.assert_allclose(np.ravel(values) / scale, exact.v[:4], atol=0.1)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN", *(pytest.param(one, marks=SLOW) for one in OTHERS)])
@pytest.mark.parametrize("case", ["in range", "VecNormalize"])
def test_training_is_unchanged(name, case):
    def train(autoscale):
        env = env_for(name)
        if case == "VecNormalize":
            env = VecNormalize(make_vec_env(lambda: env_for(name, observation_space=FAR, scale=1e4)))
        return weights(brief(name, env, autoscale=autoscale, temperature=0.0).learn(1200))

    np.testing.assert_array_equal(train(True), train(False))


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "LunarLander-v3", "Taxi-v4"])
def test_the_classic_envs_are_in_range(env_id):
    both = [KLPPO("MlpPolicy", env_id, seed=0, autoscale=flag).learn(8000) for flag in (True, False)]
    np.testing.assert_array_equal(*map(weights, both))


@pytest.mark.parametrize("name", DISCRETE)
def test_the_engines_agree(name):
    models = [brief(name, Noise(FAR, scale=1e3), engine=one).learn(1250) for one in ("numpy", "autograd")]
    states = np.random.default_rng(0).uniform(FAR.low, FAR.high, (20, 3))
    first, second = (
        one.q_values(states) / 1e3 if name == "SoftDQN" else one.action_probabilities(states) for one in models
    )
    np.testing.assert_allclose(first, second, atol=2e-3)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN", *(pytest.param(one, marks=SLOW) for one in OTHERS)])
@pytest.mark.parametrize("stop", [500, 1250])
def test_resuming_is_bit_exact(name, stop):
    def start():
        early = {"learning_starts": 200} if name in ("SoftDQN", "SoftQL") else {}
        return brief(name, env_for(name, observation_space=FAR, scale=1e3, length=10), **early).learn(stop)

    whole, half, file, buffer = start().learn(750, reset_num_timesteps=False), start(), io.BytesIO(), io.BytesIO()
    half.save(file)
    loaded = type(half).load(file, half.get_env(), force_reset=False, safe=True)
    if name in ("SoftDQN", "SoftQL"):
        half.save_replay_buffer(buffer)
        loaded.load_replay_buffer(io.BytesIO(buffer.getvalue()))
    np.testing.assert_array_equal(weights(loaded.learn(750, reset_num_timesteps=False)), weights(whole))


def test_a_file_from_before_the_argument_trains_without_it():
    assert KLPPO.load("tests/saved/v1/KLPPO.zip").autoscale is False
    assert KLPPO.load("tests/saved/v1/KLPPO.zip", autoscale=True).autoscale is True


@pytest.mark.parametrize("how", ["before", "after a few steps", "in a callback"])
def test_weights_that_a_user_puts_in_are_kept_and_go_back_to_sb3(how):
    states, kwargs = np.random.default_rng(0).uniform(FAR.low, FAR.high, (20, 3)), {"net_arch": [8]}
    peer = PPO("MlpPolicy", Noise(FAR), policy_kwargs=kwargs, seed=5)
    peer.policy.action_net.weight.data *= 300
    expected = peer.policy.get_distribution(th.tensor(states)).distribution.probs.detach()
    model, given = brief("KLPPO", Noise(FAR, scale=1e3), learning_rate=1e-6), peer.get_parameters()
    if how == "after a few steps":
        model.learn(250)
    if how == "in a callback":
        model.learn(1500, Each(start=lambda one: one.num_timesteps or model.set_parameters(given)))
    else:
        model.set_parameters(given)
        model.learn(1500)
    np.testing.assert_allclose(model.action_probabilities(states), expected, atol=0.01)
    peer.set_parameters(model.learn(500).get_parameters())
    np.testing.assert_array_equal(*(one.predict(states, deterministic=True)[0] for one in (peer, model)))


class Sign(gym.Env):
    """One step. The right action is whether a feature is above its middle; it shows that from step ``onset`` on."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-np.inf, np.inf, (2,)))

    def __init__(self, middle, spread, prize, onset=0):
        self.middle, self.spread, self.prize, self.onset, self.t = middle, spread, prize, onset, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.z = self.np_random.normal(size=2)
        return {
            "a": 1,
            "b": np.float32([1e3 * self.z[1], self.middle + self.spread * self.z[0] * (self.t >= self.onset)]),
        }, {}

    def step(self, action):
        self.t += 1
        reward = self.prize * (action == (self.z[0] > 0)) * (self.t >= self.onset)
        return {"a": 0, "b": np.zeros(2, np.float32)}, reward, True, False, {}

    def accuracy(self, model):
        hits = [model.predict(self.reset()[0], deterministic=True)[0] == (self.z[0] > 0) for _ in range(100)]
        return np.mean(hits)


class Shared(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.layer = th.nn.Linear(2, 16)

    def forward(self, observations):
        return self.layer(observations["b"].flip(1)).relu()


class Plugin(SoftOnPolicyAlgorithm):
    def loss(self, now, batch):
        return -(batch.advantages * now.log_probs).mean() + (now.values - batch.returns).square().mean()


@pytest.mark.parametrize(
    ("cls", "env", "kwargs"),
    [
        (KLPPO, Sign(5e4, 10, 1e5), {"policy_kwargs": {"features_extractor_class": Shared}}),
        (Plugin, Sign(0.2, 1e-3, 1e-6), {"n_epochs": 3}),
        (TRPO, Sign(3, 1e4, 1e4, onset=1500), {"n_critic_updates": 2, "cg_max_steps": 5}),
        pytest.param(
            SoftDQN, Sign(3, 1e4, 1e-5, onset=1500), {"temperature": 0, "exploration_final_eps": 0.3}, marks=SLOW
        ),
    ],
    ids=["a shared custom extractor", "a plugin", "large, from late on", "small, from late on"],
)
def test_it_learns_from_a_dict_in_any_units(cls, env, kwargs):
    rollouts = {} if cls is SoftDQN else {"n_steps": 500, "batch_size": 125, "learning_rate": 2e-3}
    model = cls("MultiInputPolicy", env, seed=0, **rollouts, **kwargs).learn(5500 if env.onset else 3000)
    assert env.accuracy(model) > 0.9


def test_an_extractor_that_rescales_its_features_is_left_alone():
    class Own(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)

        def forward(self, observations):
            return observations / 1000

    kwargs = {"policy_kwargs": {"features_extractor_class": Own}}
    both = [brief("KLPPO", Noise(FAR), autoscale=flag, **kwargs).learn(1250) for flag in (True, False)]
    np.testing.assert_array_equal(*map(weights, both))


def test_a_gaussian_starts_over_the_whole_of_a_far_box_and_finds_its_best_point():
    env = Bandit(spaces.Box(np.float32([100, -1e9]), np.float32([500, 1e9])), lambda a: -(((a[0] - 420) / 100) ** 2))
    model = KLPPO("MlpPolicy", env, 3e-3, n_steps=500, batch_size=125, kl_target=0.1, seed=0)
    start = model.action_distribution(np.zeros(1))
    np.testing.assert_allclose([start.mean, start.stddev], [[300, 0], [200, 1]], rtol=1e-5)
    assert model.learn(6000).predict(np.zeros(1), deterministic=True)[0][0] == pytest.approx(420, abs=25)


def test_an_interrupted_step_leaves_the_weights_in_their_units(monkeypatch):
    """The fast engine's step is one compiled call, which nothing interrupts."""
    model = brief("KLPPO", Noise(FAR, scale=1e3), engine="autograd").learn(1250)
    before = weights(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Units, "to_raw", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.learn(250)
    states = th.tensor(np.float32([FAR.low, FAR.high]))
    after = model.policy.predict_values(states).detach()
    th.nn.utils.vector_to_parameters(th.tensor(before), model.policy.parameters())
    th.testing.assert_close(after, model.policy.predict_values(states).detach(), rtol=0.2, atol=0)


def test_a_constant_in_the_reward_changes_nothing_where_no_episode_terminates():
    def policy(constant):
        env = gym.wrappers.TransformReward(Noise(FAR, truncates=True), lambda reward: reward + constant)
        return (
            brief("SoftPG", env, gamma=0.9, learning_rate=lambda left: 0.1 * (left < 0.6))
            .learn(2500)
            .action_probabilities(FAR.low)
        )

    assert policy(100)[2] > 0.4
    np.testing.assert_allclose(policy(100), policy(-3000), atol=0.01)


def test_a_run_that_ends_before_its_first_update_says_so():
    with pytest.warns(UserWarning, match="No update has been made"):
        brief("KLPPO", Noise(FAR), n_steps=1000).learn(1000)
