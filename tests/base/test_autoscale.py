import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import sb3_softrl
from sb3_softrl import KLPPO, TRPO, SoftDQN
from sb3_softrl.agent.statistics import Moments, RewardMoments
from sb3_softrl.base import SoftOnPolicyAlgorithm
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import soft_value_iteration
from tests.support import DISCRETE, Bandit, Each, Noise, env_for, on_every_engine, outputs, random_mdp, small, weights

pytestmark = pytest.mark.filterwarnings("ignore::sb3_softrl.LearningWarning")

FAR = spaces.Box(np.float32([-3e3, 0, 500]), np.float32([1e3, 1e-3, 501]))
# Long enough to measure the units, and then to make a few updates.
ROLLOUTS = {"n_steps": 250}
REPLAY = {"learning_starts": 999, "train_freq": 50}
SLOW, OTHERS = pytest.mark.slow, ["REINFORCE", "SoftPG", "TRPO", "SoftQL"]


def brief(name, env, **kwargs):
    extra = {"batch_size": 125} if name in ("KLPPO", "TRPO") else {}
    return small(name, env, **{**(REPLAY if name in ("SoftDQN", "SoftQL", "SoftAC") else ROLLOUTS), **extra, **kwargs})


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


def test_a_balanced_step_is_that_of_the_standardised_layer(engine):
    """With no hidden layer, Q = shift + scale·(W·z + b) for the standardised z."""
    kwargs = {"net_arch": [], "optimizer_kwargs": {"eps": 0.1}}
    model = brief("SoftDQN", Noise(FAR, scale=1e3), policy_kwargs=kwargs, learning_starts=1000, engine=engine).learn(
        1000
    )
    model._begin_update()
    states, layer = model.replay_buffer.observations[:1000, 0].astype(float), model.q_net.q_net[0]
    z, frame = th.tensor((states - states.mean(axis=0)) / states.std(axis=0))[:64], model.get_agent().normalizer.frame
    own = [one.detach().double().requires_grad_() for one in layer.parameters()]
    q = frame.value_shift + frame.value_scale * (z @ own[0].T + own[1])
    np.testing.assert_allclose(model.q_values(states[:64]), q.detach(), rtol=1e-3, atol=0.1)
    (q[:, 0] - 500).square().mean().backward()
    model._engine.regress("q", states[:64], np.full(64, 500, np.float32), 64, picks=np.zeros(64, int))
    for found, before in zip(layer.parameters(), own, strict=True):
        gradient = before.grad / before.grad.norm() / 2**0.5
        np.testing.assert_allclose(
            found.detach(), (before - 0.01 * gradient / (gradient.abs() + 0.1)).detach(), atol=1e-5
        )


def test_moments_merge_to_those_of_all_the_steps():
    rng, features, rewards = np.random.default_rng(0), Moments(), RewardMoments()
    seen, earned = rng.normal(1e9, 30, (60, 2)), rng.normal(-4, 2, 60)
    for rows in np.split(np.arange(60), [1, 20]):
        features.add(seen[rows])
        rewards.add_steps(earned[rows], rows % 10 == 0)
    np.testing.assert_allclose([features.mean, features.spreads], [seen.mean(axis=0), seen.std(axis=0)])
    assert (rewards.mean[0], rewards.variance[0]) == pytest.approx((earned.mean(), earned.var()))
    assert rewards.horizon(0.9) == pytest.approx(sum((0.9 * 0.9) ** t for t in range(500)))


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN", "SoftQL", "SoftAC"])
def test_once_the_units_have_settled_measuring_changes_nothing_that_the_networks_compute(name, engine):
    env = InUnits(env_for(name), [64, 0.1, 1], [900, 0, -30], 50.0)
    model = brief(name, env, engine=engine, temperature=0.3).learn(1600)
    states, frame = env.convert(np.random.default_rng(0).uniform(-1, 1, (20, 3))), model.get_agent().normalizer.frame
    before, model.learning_rate = outputs(model, states), 0.0
    env.factors, env.offsets, env.scale = 2 * env.factors, env.offsets + env.factors, 500.0
    model.tau = 0.0
    model.learn(2100, reset_num_timesteps=False)
    assert model.get_agent().normalizer.frame.value_scale > 3 * frame.value_scale
    np.testing.assert_allclose(outputs(model, states), before, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_timestamp_is_learned_from_like_the_seconds_since_its_start(name, engine):
    def agent(start):
        space = spaces.Box(start, start + 60, (2,), np.float64)
        model = small(
            name,
            Noise(space),
            temperature=0.3,
            engine=engine,
            policy_kwargs={"net_arch": [8], "optimizer_kwargs": {"eps": 1e-2}},
        )
        model.learn(64).save(file := io.BytesIO())
        states, twin = start + np.linspace([0, 60], [60, 10], 9), small(name, Noise(space), temperature=0.3)
        twin.set_parameters(model.get_parameters())
        found = [one.action_probabilities(states) for one in (model, sb3_softrl.load(file), twin)]
        np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-5)
        assert (model.as_module()(th.tensor(states)).numpy() == found[0].argmax(axis=1)).all()
        return found[0]

    assert np.ptp(agent(0.0), axis=0).max() > 0.005
    np.testing.assert_allclose(agent(1.7e9), agent(0.0), atol=1e-3)


@on_every_engine
def test_the_same_env_in_other_units_gives_the_same_agent(name, engine):
    results = []
    for factors, offsets, scale in [([64, 2**-10, 1], [900, 0, -30], 2**13), ([2**-9, 4096, 32], [0, -5e3, 7], 2**-13)]:
        env = InUnits(env_for(name), factors, offsets, scale)
        model = brief(name, env, engine=engine, temperature=0.2 * scale, learning_rate=3e-3)
        model.learn(1000)
        states = env.convert(np.random.default_rng(0).uniform(-1, 1, (20, 3)))

        def computed(model=model, states=states, scale=scale):
            if name in ("SoftQL", "SoftAC"):
                return model.q_values(states, np.full((20, 2), 0.5)) / scale
            if name == "SoftDQN":
                return model.q_values(states) / scale
            values = model.policy.predict_values(th.tensor(states)).detach().numpy() / scale
            return np.hstack([model.action_probabilities(states), values / 10])

        model.learn(50, reset_num_timesteps=False)
        before = computed()
        model.learn(200, reset_num_timesteps=False)
        results.append((computed(), computed() - before))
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
        early = {"learning_starts": 200} if name in ("SoftDQN", "SoftQL", "SoftAC") else {}
        return brief(name, env_for(name, observation_space=FAR, scale=1e3, length=10), **early).learn(stop)

    whole, half, file, buffer = start().learn(750, reset_num_timesteps=False), start(), io.BytesIO(), io.BytesIO()
    half.save(file)
    loaded = type(half).load(file, half.get_env(), force_reset=False, safe=True)
    if name in ("SoftDQN", "SoftQL", "SoftAC"):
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
    assert not brief("KLPPO", Noise(FAR), **kwargs).learn(250).get_agent().normalizer.reads_features


@pytest.mark.parametrize("other_use", [lambda x: (x[:, :1] > -1000).float(), lambda x: x[:, :1].clamp(-5, 5)])
def test_features_that_an_extractor_also_uses_in_another_way_reach_it_as_they_are(other_use):
    class Own(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 4)

        def forward(self, observations):
            self.seen = observations
            return th.cat([observations, other_use(observations)], dim=1)

    model = brief("KLPPO", Noise(FAR), policy_kwargs={"features_extractor_class": Own}).learn(250)
    model.predict(FAR.high)
    np.testing.assert_array_equal(model.policy.features_extractor.seen[0], FAR.high)


def test_a_frozen_layer_keeps_its_very_weights():
    model = brief("KLPPO", Noise(FAR))
    layer = model.policy.mlp_extractor.policy_net[0].requires_grad_(False)
    inputs = th.tensor(FAR.high[None])
    before = layer.weight.clone(), layer(inputs)
    model.learn(3500)
    th.testing.assert_close((layer.weight, layer(inputs)), before, rtol=0, atol=0)


def test_weights_that_were_trained_by_hand_before_learning_are_not_redrawn():
    model, states = brief("KLPPO", Noise(FAR), learning_rate=0.0), np.float32([FAR.low, FAR.high])
    model.policy.action_net.weight.data *= 100
    before = model.action_probabilities(states)
    np.testing.assert_allclose(model.learn(500).action_probabilities(states), before, atol=1e-3)


def test_a_gaussian_starts_over_the_whole_of_a_far_box_and_finds_its_best_point():
    env = Bandit(spaces.Box(np.float32([100, -1e30]), np.float32([500, 1e30])), lambda a: -(((a[0] - 420) / 100) ** 2))
    model = KLPPO("MlpPolicy", env, 3e-3, n_steps=500, batch_size=125, kl_target=0.1, seed=0)
    start = model.action_distribution(np.zeros(1))
    np.testing.assert_allclose([start.mean, start.stddev], [[300, 0], [120, 0.6]], rtol=1e-5)
    assert model.learn(6000).predict(np.zeros(1), deterministic=True)[0][0] == pytest.approx(420, abs=25)


@pytest.mark.parametrize("high", [0.01, 40, 1e6])
def test_an_action_range_of_any_width_is_learned_alike(high):
    def share(high):
        env = Bandit(spaces.Box(0, high, (1,)), lambda action: -abs(action[0] / high - 0.7))
        return (
            small("KLPPO", env, n_steps=64, batch_size=64).learn(640).predict(np.zeros(1), deterministic=True)[0] / high
        )

    assert share(high) == pytest.approx(share(1.0), abs=0.01) and abs(share(high) - 0.7) < 0.1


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


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
@pytest.mark.parametrize("left_out", [0, 1, -1])
def test_a_state_dict_with_a_gap_leaves_that_weight_as_it_was(name, left_out):
    policy = small(name, Noise(spaces.Box(50, 60, (3,)), scale=100)).learn(32).policy
    before = policy.state_dict()
    given = {key: th.full_like(one, 0.5) for key, one in before.items() if key != list(before)[left_out]}
    expected = {key: given.get(key, one.clone()) for key, one in before.items()}
    policy.load_state_dict(given, strict=False)
    th.testing.assert_close(dict(policy.state_dict()), expected)
