"""MultiDiscrete actions, double Q, dueling networks and prioritised replay."""

import copy
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.special import logsumexp, softmax
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_softrl import KLPPO, Dataset, InverseSoftQ, SoftDQN, evaluate_offline
from sb3_softrl.agent import q_actions
from sb3_softrl.data.priorities import Priorities
from sb3_softrl.data.replay import read
from sb3_softrl.tabular import TabularMDP, soft_value_iteration
from tests.support import BOX, Noise, observations, small, weights

GAMMA, TAU = 0.7, 0.5
PAIR = spaces.MultiDiscrete([2, 3], start=[1, -1])
PRIORITIZED = {"prioritized_replay": True, "prioritized_replay_beta": 1.0}
DUELING = {"policy_kwargs": {"net_arch": [16], "dueling": True}}
EVERYTHING = {"double_q": True, **PRIORITIZED, **DUELING}


@pytest.fixture(params=["joint", "factored"])
def layout(request, monkeypatch):
    if request.param == "factored":
        monkeypatch.setattr(q_actions, "MOST_COMBINATIONS", 5)
    return request.param


class Masked(Noise):
    def action_masks(self):
        return np.array([True, self.t % 3 > 0, self.t % 2 == 0, True, True])

    def step(self, action):
        assert self.action_masks()[action - PAIR.start + [0, 2]].all()
        return super().step(action)


def walk(action_space, rewards, n_steps=4000, steered=True):
    """Random steps between two states, now and then with a windfall, and the MDP whose frequencies they have."""
    rng, (n_states, n_actions) = np.random.default_rng(0), rewards.shape
    actions = rng.integers(n_actions, size=n_steps)
    states = np.append(0, rng.random(n_steps) < ((actions + 1) / (n_actions + 1) if steered else 0.5)).astype(int)
    earned = rewards[states[:-1], actions] + 3 * (rng.random(n_steps) < 0.1)
    counts, totals = np.zeros((n_states, n_actions, n_states)), np.zeros(rewards.shape)
    np.add.at(counts, (states[:-1], actions, states[1:]), 1)
    np.add.at(totals, (states[:-1], actions), earned)
    mdp = TabularMDP(counts / counts.sum(axis=2, keepdims=True), totals / counts.sum(axis=2), np.array([1.0, 0]))
    if isinstance(action_space, spaces.MultiDiscrete):
        actions = np.stack(np.unravel_index(actions, action_space.nvec), axis=1) + action_space.start
    data = Dataset(
        observation_space=spaces.Discrete(2),
        action_space=action_space,
        observations=states[:-1],
        actions=actions,
        rewards=earned,
        episode_lengths=np.array([n_steps]),
        terminated=np.array([False]),
        final_observations=states[-1:],
    )
    return data, mdp


def fitted(data, **options):
    settings = {
        "gamma": GAMMA,
        "temperature": TAU,
        "learning_rate": "lin_1e-2",
        "batch_size": 256,
        "max_grad_norm": 1e9,
        "prior": "uniform",
    }
    model = SoftDQN(
        "MlpPolicy", data, seed=0, device="cpu", **settings | {"policy_kwargs": {"net_arch": [16]}} | options
    )
    return model.learn_offline(data, 2500)


REWARDS = np.array([[0.0, 0.5, -0.3, 0.8, 0.1, -0.6], [0.7, -0.5, 0.2, 0.0, 0.4, 0.9]])


@pytest.mark.parametrize(
    "options",
    [
        *(pytest.param(one, marks=pytest.mark.slow) for one in ({"double_q": True}, DUELING, PRIORITIZED, EVERYTHING)),
        EVERYTHING | {"n_steps": 3},
    ],
    ids=["double", "dueling", "prioritized", "all", "all and 3 steps"],
)
def test_each_option_leaves_the_exact_soft_q_as_the_fixed_point(options):
    data, mdp = walk(PAIR, REWARDS)
    model = fitted(data, **options)
    assert model.engine_name == "numpy"
    exact = soft_value_iteration(mdp, gamma=GAMMA, temperature=TAU, prior="uniform")
    np.testing.assert_allclose(model.q_values(np.arange(2)), exact.q, atol=0.08)


@pytest.mark.slow
def test_without_full_weights_priorities_move_the_fixed_point():
    data, mdp = walk(PAIR, REWARDS)
    model = fitted(data, **PRIORITIZED)
    model.prioritized_replay_beta, model._current_progress_remaining, model.learning_rate = 0.0, 1.0, 1e-3
    model.learn_offline(data, 10**6, callback=lambda *_: model.num_timesteps < 10_000)
    exact = soft_value_iteration(mdp, gamma=GAMMA, temperature=TAU, prior="uniform")
    assert (model.q_values(np.arange(2)) - exact.q).min() > 0.5


@pytest.mark.slow
def test_with_munchausen_and_a_prior_they_leave_the_exact_policy(layout):
    """Q is a sum over components where the reward is one, and no action steers the state."""
    rewards = (np.array([[0, 0.3], [0.2, 0]])[:, :, None] + np.array([[0, 0.2, -0.1], [0.3, 0, 0.1]])[:, None]).reshape(
        2, 6
    )
    data, mdp = walk(PAIR, rewards, 60_000, steered=False)
    model = fitted(data, munchausen=0.5, n_steps=2, prior=[0.3, 0.7, 0.5, 0.3, 0.2], **EVERYTHING)
    prior = np.outer([0.3, 0.7], [0.5, 0.3, 0.2]).ravel()
    exact = soft_value_iteration(mdp, gamma=GAMMA, temperature=TAU, prior=prior).policy
    every = th.tensor(list(itertools.product(range(2), range(3))))
    found = [model.action_distribution(state).log_prob(every).exp() for state in range(2)]
    np.testing.assert_allclose(found, exact, atol=0.025)


@pytest.mark.parametrize("temperature", [0.0, TAU])
def test_double_q_takes_the_policy_from_the_online_network_and_q_from_the_target(temperature):
    prior = np.array([0.2, 0.3, 0.5])
    model = small("SoftDQN", double_q=True, temperature=temperature, prior=prior, target_update_interval=10**6)
    with pytest.warns(UserWarning) if not temperature else np.errstate():
        data = model.learn(200)._sample(50)
    online, target = (
        net(th.tensor(data.next_observations)).detach().numpy() for net in (model.q_net, model.q_net_target)
    )
    assert (online.argmax(axis=1) != target.argmax(axis=1)).any()
    policy = softmax(online / (temperature or 1e-9) + np.log(prior), axis=1)
    values = (policy * (target - temperature * np.log(policy.clip(1e-30) / prior))).sum(axis=1)
    np.testing.assert_allclose(model._targets(data, 50), data.rewards + data.discounts * values, atol=1e-5)


def test_a_dueling_networks_mean_q_is_its_value_head():
    model = small("SoftDQN", munchausen=0, **DUELING).learn(100)
    states = observations(model)
    value = model.q_net.q_net[:-1](th.tensor(states))[:, -1].detach()
    np.testing.assert_allclose(model.q_values(states).mean(axis=1), value, atol=1e-6)


class OwnLoss(SoftDQN):
    def loss(self, now, batch):
        return super().loss(now, batch)


def test_the_engines_and_an_own_loss_train_alike(layout):
    kwargs = {"net_arch": [8], "dueling": True, "optimizer_kwargs": {"eps": 1e-3}}
    settings = EVERYTHING | {"policy_kwargs": kwargs, "n_steps": 2, "exploration_final_eps": 0.3, "prior": "uniform"}
    settings |= {
        "learning_starts": 8,
        "batch_size": 8,
        "train_freq": 4,
        "gradient_steps": 2,
        "seed": 0,
        "device": "cpu",
    }
    models = [
        cls("MlpPolicy", Masked(action_space=PAIR), engine=engine, **settings).learn(60)
        for cls, engine in itertools.product((SoftDQN, OwnLoss), ("autograd", "numpy"))
    ]
    for model in models[1:]:
        np.testing.assert_allclose(weights(model), weights(models[0]), atol=2e-5)


def test_values_and_probabilities_are_those_of_the_enumerated_combinations(layout):
    prior, mask = np.array([0.3, 0.7, 0.5, 0.3, 0.2]), np.array([True, True, False, True, True])
    model = small("SoftDQN", Masked(action_space=PAIR), prior=prior, temperature=TAU, exploration_final_eps=0.5).learn(
        60
    )
    state, every = observations(model)[0], th.tensor(list(itertools.product(range(2), range(3))))
    q = model.q_values(state, mask)
    q = q if layout == "joint" else np.add.outer(q[:2], q[2:]).ravel()
    assert np.isinf(q).tolist() == [True, False, False] * 2
    joint = np.outer([0.3, 0.7], [0, 0.6, 0.4]).ravel()
    value = TAU * logsumexp(q / TAU, b=joint)
    policy = joint * np.exp((q - value) / TAU)
    assert model.soft_value(state, mask) == pytest.approx(value, abs=1e-5)
    np.testing.assert_allclose(model.action_distribution(state, mask).log_prob(every).exp(), policy, atol=1e-5)
    assert (
        model.predict(state, deterministic=True, action_masks=mask)[0] == every[policy.argmax()].numpy() + PAIR.start
    ).all()
    if layout == "joint":
        np.testing.assert_allclose(model.action_probabilities(state, mask), policy, atol=1e-5)


def test_collected_probabilities_are_the_frequencies_of_play(layout):
    env = Masked(spaces.Discrete(1), PAIR, length=1)
    model = small("SoftDQN", env, temperature=1.0, exploration_final_eps=0.4).learn(200)
    data = Dataset.collect(model, env, 1500, seed=0)
    played = model.predict(np.zeros(20_000, int), action_masks=data.masks[0])[0]
    for action in np.unique(data.actions, axis=0):
        share = (played == action).all(axis=1).mean()
        assert data.probabilities[(data.actions == action).all(axis=1)] == pytest.approx(share, abs=0.012)
    assert evaluate_offline(model, data, method="importance").mean == pytest.approx(data.rewards.mean())


@pytest.mark.filterwarnings("ignore:At temperature=0")
@pytest.mark.parametrize("temperature", [0.0, TAU])
def test_its_module_acts_as_it_does_under_any_prior(layout, temperature):
    env = Masked(action_space=PAIR)
    trained = small("SoftDQN", env).learn(30), small("KLPPO", env).learn(16)
    for prior in (None, [0.3, 0.7, 0.0, 0.8, 0.2], *trained):
        model = small("SoftDQN", env, prior=prior, temperature=temperature, **DUELING).learn(30)
        states, masks = observations(model, 20), np.tile(env.action_masks(), (20, 1))
        expected = model.predict(states, deterministic=True, action_masks=masks)[0]
        np.testing.assert_array_equal(model.as_module()(states, masks), expected)


def test_it_learns_offline_under_an_imitated_prior(layout):
    data, _ = walk(PAIR, REWARDS, 600)
    data = Dataset(
        observation_space=data.observation_space,
        action_space=PAIR,
        observations=data.observations,
        actions=data.actions.clip(max=[2, 0]),
        rewards=data.actions.clip(max=[2, 0]).sum(axis=1) - 5.0,
        episode_lengths=np.ones(600, int),
        terminated=np.ones(600, bool),
    )
    habit = KLPPO("MlpPolicy", data, seed=0, device="cpu").imitate(data, 300)
    model = SoftDQN("MlpPolicy", data, prior=habit, temperature=0.05, seed=0, device="cpu").learn_offline(data, 600)
    assert model.predict(np.arange(2), deterministic=True)[0].tolist() == [[2, 0]] * 2


def filled(size, n_envs, n_steps):
    buffer, zeros = ReplayBuffer(size, BOX, spaces.Discrete(2), "cpu", n_envs), np.zeros(n_envs)

    def add(count):
        for _ in range(count):
            buffer.add(np.zeros((n_envs, 3)), np.zeros((n_envs, 3)), zeros, zeros, zeros, [{}] * n_envs)

    add(n_steps)
    return buffer, add


def test_steps_are_drawn_by_priority_and_weighted_back():
    (buffer, _), rng = filled(5000, 3, 700), np.random.default_rng(0)
    tree, errors = Priorities(buffer), rng.exponential(size=2100) * np.linspace(0, 1e4, 2100)
    tree.draw(1, 1.0, rng)
    tree.update(np.arange(2100), errors, 0.6)
    expected = (errors + 0.01 * errors.mean()) ** 0.6
    expected /= expected.sum()
    rows, shares = tree.draw(200_000, 0.5, rng)
    counts = np.bincount(rows, minlength=2100)
    assert ((counts - 2e5 * expected) ** 2 / (2e5 * expected)).sum() == pytest.approx(2100, abs=4 * np.sqrt(4200))
    np.testing.assert_allclose(shares, (2100 * expected[rows]) ** -0.5, rtol=1e-5)
    assert read(buffer, rows[:5], 1, 0.9, None).indices.tolist() == rows[:5].tolist()


@pytest.mark.parametrize(("before", "more"), [(4, 3), (8, 2), (8, 5), (13, 9), (4, 10)])
def test_new_steps_get_the_highest_priority_however_the_buffer_wraps(before, more):
    (buffer, add), rng = filled(10, 1, before), np.random.default_rng(0)
    tree = Priorities(buffer)
    tree.draw(1, 1.0, rng)
    tree.update(np.array([0]), np.array([100.0]), 1.0)
    tree.update(np.arange(buffer.size()), np.ones(buffer.size()), 1.0)
    expected = buffer.priorities[:, 0].copy()
    add(more)
    tree.draw(1, 1.0, rng)
    expected[np.arange(before, before + more) % 10] = 101
    np.testing.assert_allclose(buffer.priorities[:, 0], expected)
    assert (buffer.priorities[: buffer.size()] > 0).all() and tree._top.sum() == pytest.approx(
        buffer.priorities.sum(), 1e-6
    )


def test_resuming_with_the_saved_priorities_is_exact(tmp_path):
    options = EVERYTHING | {"prioritized_replay_beta": 0.4, "buffer_size": 50}
    model = small("SoftDQN", Masked(action_space=PAIR), **options).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = SoftDQN.load(tmp_path / "model", copy.deepcopy(model.env), force_reset=False, safe=True)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert len(np.unique(loaded.replay_buffer.priorities)) > 10
    for one in (model, loaded):
        one.learn(40, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(loaded), weights(model))


def test_what_cannot_be_combined_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="leave out either it or optimize_memory_usage"):
        small("SoftDQN", optimize_memory_usage=True, **PRIORITIZED)
    with pytest.raises(ValueError, match="replay_buffer_class=HerReplayBuffer"):
        small("SoftDQN", replay_buffer_class=HerReplayBuffer, **PRIORITIZED)
    with pytest.raises(ValueError, match="leave out prioritized_replay"):
        InverseSoftQ("MlpPolicy", gym.make("CartPole-v1"), **PRIORITIZED)
    with pytest.raises(ValueError, match="Let a KLPPO imitate it"):
        small("KLPPO", Noise(action_space=PAIR), prior=small("SoftDQN", Noise(action_space=PAIR)))

    class Averaged(SoftDQN):
        def loss(self, now, batch):
            return super().loss(now, batch).mean()

    with pytest.raises(ValueError, match="a number for each row"):
        Averaged("MlpPolicy", Noise(), learning_starts=8, **PRIORITIZED).learn(100)
