import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import integrate
from scipy.special import logsumexp
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl import SoftQL
from sb3_softrl.envs import FourGoals
from tests.support import BOX, IMAGE, Bandit, Each, Noise, env_for, log_rows, observations, small, weights

STATE = np.zeros(1, np.float32)
EXAMPLE = Path(__file__).parents[2] / "examples" / "four_goals.py"


def box(dimensions):
    return spaces.Box(-1, 1, (dimensions,))


def two_peaks(actions):
    """Of unequal height and width, on the diagonal. It takes arrays and tensors."""
    first, second = -8 * ((actions + 0.6) ** 2).sum(-1), -0.1 - 4 * ((actions - 0.5) ** 2).sum(-1)
    return (first + second + abs(first - second)) / 2


def slope(actions):
    """Highest in a corner of the box."""
    return actions.sum(-1)


class Formula(th.nn.Module):
    """A Q-network that is a given function of the action, in a bandit's one state."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs[:, 1:])[:, None]


def with_known_q(function, dimensions, **kwargs):
    model = small("SoftQL", Bandit(box(dimensions), function), **kwargs)
    for critic in (model.policy.critic, model.policy.critic_target):
        critic.q_networks = th.nn.ModuleList([Formula(function)])
    return model


def integral(function, dimensions):
    """Over [−1, 1]ᵈ, by Simpson's rule."""
    axis = np.linspace(-1, 1, 4001 if dimensions == 1 else 401)
    values = function(np.stack(np.meshgrid(*[axis] * dimensions), axis=-1))
    for _ in range(dimensions):
        values = integrate.simpson(values, x=axis)
    return values


def exact_value(q, temperature, dimensions):
    return temperature * np.log(integral(lambda actions: np.exp(q(actions) / temperature), dimensions))


# The value estimate.


@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize("temperature", [0.3, 2.0])
@pytest.mark.parametrize("q", [two_peaks, slope])
def test_the_value_matches_numerical_integration_with_an_untrained_proposal(q, temperature, dimensions):
    model = with_known_q(q, dimensions, temperature=temperature)
    estimate = model.soft_value(STATE, n_particles=2**14)
    assert estimate == pytest.approx(exact_value(q, temperature, dimensions), abs=0.02 * temperature)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_value_of_a_trained_network_matches_numerical_integration(dimensions):
    model = small("SoftQL", Noise(action_space=spaces.Box(1, 5, (dimensions,))), temperature=0.5).learn(100)
    states = observations(model, 3)
    expected = [exact_value(lambda a, s=state: model.q_values(s, 3 + 2 * a), 0.5, dimensions) for state in states]
    np.testing.assert_allclose(model.soft_value(states), expected, atol=0.01)


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_integral_behind_the_targets_is_unbiased_with_few_particles(dimensions):
    agent = with_known_q(two_peaks, dimensions).get_agent()
    particles = agent.draw(np.zeros((20_000, 1), np.float32), 5, np.random.default_rng(0), target=True)
    estimates = np.exp(particles.value(0.5) / 0.5)
    error = estimates.std() / np.sqrt(len(estimates))
    assert error < 0.01 * estimates.mean()
    assert estimates.mean() == pytest.approx(np.exp(exact_value(two_peaks, 0.5, dimensions) / 0.5), abs=4 * error)


@pytest.mark.parametrize("temperature", [0, 1e-6])
def test_without_temperature_the_value_is_the_maximum_and_training_stays_finite(temperature):
    model = with_known_q(lambda actions: 1 + two_peaks(actions), 1, temperature=temperature)
    assert model.soft_value(STATE) == pytest.approx(1, abs=1e-3)
    rows = log_rows(model)
    model.learn(40)
    assert np.isfinite(weights(model)).all() and np.isfinite(list(rows[-1].values())).all()
    assert rows[-1]["train/effective_sample_size"] == pytest.approx(1)


def test_q_is_the_lowest_of_the_critics():
    model = with_known_q(slope, 1)
    model.policy.critic.q_networks.append(Formula(lambda actions: -slope(actions)))
    np.testing.assert_array_equal(model.q_values(STATE, [[-0.5], [0.25]]), [-0.5, -0.25])


# The sampler.


@pytest.mark.parametrize("dimensions", [1, 2])
def test_the_proposal_learns_both_peaks_and_actions_follow_the_energy(dimensions):
    temperature = 0.2
    model = with_known_q(two_peaks, dimensions, temperature=temperature, n_particles=16, learning_starts=20)
    model.learn(20)
    model.train(1, 256)
    before = model.logger.name_to_value["train/effective_sample_size"]
    model.train(200, 32)
    model.train(1, 256)
    logs = model.logger.name_to_value
    value = exact_value(two_peaks, temperature, dimensions)

    def expectation(function):
        return integral(lambda a: np.exp((two_peaks(a) - value) / temperature) * function(a), dimensions)

    actions, _ = model.predict(np.zeros((10_000, 1), np.float32))
    assert (actions.sum(axis=1) < 0).mean() == pytest.approx(expectation(lambda a: a.sum(-1) < 0), abs=0.03)
    assert two_peaks(actions).mean() == pytest.approx(expectation(two_peaks), abs=0.015)
    assert logs["train/entropy"] == pytest.approx((value - expectation(two_peaks)) / temperature, abs=0.05)
    assert logs["train/temperature"] == temperature
    assert before < 8 and 11 < logs["train/effective_sample_size"] <= 16
    assert model.soft_value(STATE) == pytest.approx(value, abs=0.002)


@pytest.mark.slow
def test_the_proposal_finds_a_corner_in_six_dimensions():
    temperature = 0.1
    model = with_known_q(slope, 6, temperature=temperature, n_particles=16, learning_starts=20).learn(20)
    model.train(300, 32)
    exact = 6 * temperature * np.log(2 * temperature * np.sinh(1 / temperature))
    assert model.soft_value(STATE) == pytest.approx(exact, abs=0.01)
    assert model.logger.name_to_value["train/effective_sample_size"] > 8


@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize(
    ("q", "peak"), [(two_peaks, -0.6), (slope, 1.0), (lambda a: -(abs(a) - 0.5).square().sum(-1), 0.5)]
)
def test_the_deterministic_action_is_a_mode(q, peak, dimensions):
    model = with_known_q(q, dimensions)
    with th.inference_mode():
        action, _ = model.predict(STATE, deterministic=True)
    # The last function has equal peaks at ±0.5, whose mean is its lowest point.
    np.testing.assert_allclose(abs(action) if peak == 0.5 else action, peak, atol=2e-3)


def test_the_mode_slides_along_a_bound():
    model = with_known_q(lambda a: 100 * a[:, 0] - (a[:, 1] - 0.3) ** 2, 2)
    np.testing.assert_allclose(model.predict(STATE, deterministic=True)[0], [1, 0.3], atol=0.01)


# Learning.


class Endless(Bandit):
    """The bandit's state follows itself, and every step meets a time limit."""

    def step(self, action):
        state, reward, *_ = super().step(action)
        return state, reward, False, True, {}


@pytest.mark.parametrize(("env_class", "horizon"), [(Bandit, 1), (Endless, 2)])
def test_q_converges_to_the_soft_fixed_point_and_bootstraps_only_at_a_time_limit(env_class, horizon):
    """With r = a and γ = 1/2, V = τ·log(2τ·sinh(1/τ)) in the bandit, and twice that if it never ends."""
    env = env_class(spaces.Box(0, 4, (1,)), lambda action: action[0] / 2 - 1)
    arguments = {"gamma": 0.5, "tau": 0.2, "learning_starts": 200, "n_particles": 16, "temperature": 1.0}
    model = small(
        "SoftQL", env, policy_kwargs={"net_arch": [], "n_critics": 1}, learning_rate=0.03, autoscale=False, **arguments
    )
    model.learn(200).train(250, 64)
    value = horizon * np.log(2 * np.sinh(1))
    assert model.soft_value(STATE) == pytest.approx(value, abs=0.02)
    np.testing.assert_allclose(
        model.q_values(STATE, [[0], [4]]), np.array([-1, 1]) + (horizon - 1) * value / 2, atol=0.02
    )


def test_the_target_critics_follow_at_the_given_rate_and_interval():
    model = small("SoftQL", tau=0.25, target_update_interval=2).learn(8)
    flat = th.nn.utils.parameters_to_vector
    start = flat(model.policy.critic_target.parameters())
    model.train(1, 8)
    assert th.equal(flat(model.policy.critic_target.parameters()), start)
    model.train(1, 8)
    expected = 0.75 * start + 0.25 * flat(model.policy.critic.parameters())
    th.testing.assert_close(flat(model.policy.critic_target.parameters()), expected)
    assert not th.allclose(expected, start)


def four_goals_value(temperature, gamma):
    """The start's V, by soft value iteration with positions 0.05 apart and the trapezoid rule over actions."""
    axis = np.linspace(-1.5, 1.5, 61)
    positions = np.stack(np.meshgrid(axis, axis), axis=-1)
    distances = np.linalg.norm(positions[:, :, None] - np.array(FourGoals.goals), axis=-1).min(axis=-1)
    widths = np.array([0.1, *[0.2] * 9, 0.1])
    values = np.zeros_like(distances)
    for _ in range(40):
        arrival = np.pad(gamma * values * (distances > FourGoals.radius) - distances, 5, mode="edge")
        q = np.lib.stride_tricks.sliding_window_view(arrival, (11, 11))
        values = temperature * logsumexp(q / temperature, axis=(2, 3), b=np.outer(widths, widths))
    return values[30, 30]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_every_goal_is_reached_and_the_value_is_the_exact_one(seed):
    example = runpy.run_path(str(EXAMPLE))
    model = example["train"](SoftQL, seed)
    shares = np.bincount(example["play"](model, 400)[1], minlength=5) / 400
    assert shares[:4].min() >= 0.1 and shares[4] <= 0.02
    assert model.soft_value(np.zeros(2)) == pytest.approx(four_goals_value(model.temperature, model.gamma), abs=0.05)


def test_the_example_draws_both_algorithms(tmp_path):
    results = runpy.run_path(str(EXAMPLE))["main"](tmp_path, seeds=[0], steps=70, episodes=5)
    assert list(results) == [("SoftQL", 0), ("SAC", 0)]
    assert [shares.sum() for shares in results.values()] == pytest.approx([1, 1])
    assert (tmp_path / "four_goals.png").read_bytes().startswith(b"\x89PNG")


# Spaces, policies and SB3's tools.


@pytest.mark.parametrize(
    ("policy", "space", "shared"),
    [
        ("MlpPolicy", spaces.Discrete(3, start=-1), False),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3]), False),
        ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64), True),
        ("CnnPolicy", IMAGE, False),
        ("CnnPolicy", IMAGE, True),
        ("MultiInputPolicy", spaces.Dict({"vector": BOX, "choice": spaces.Discrete(2), "image": IMAGE}), False),
    ],
)
def test_every_policy_trains_all_its_networks(policy, space, shared):
    policy_kwargs = {"net_arch": {"pi": [8], "qf": [6]}, "share_features_extractor": shared}
    model = small("SoftQL", env_for("SoftQL", observation_space=space), policy, policy_kwargs=policy_kwargs)
    before = {name: value.clone() for name, value in model.policy.named_parameters()}
    model.learn(16)
    assert [name for name, value in model.policy.named_parameters() if th.equal(value, before[name])] == []
    assert (model.policy.proposal.features_extractor is None) == shared
    states = observations(model, 3)
    assert model.predict(states)[0].shape == model.predict(states, deterministic=True)[0].shape == (3, 2)
    assert model.soft_value(states).shape == (3,)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0.1, 0.7, (2, 3), np.float64),
        spaces.Box(np.float32([-3, 1, 10]), np.float32([-2, 1, 30])),
        spaces.Box(-1, 2, (), np.float32),
    ],
)
@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.filterwarnings("ignore:.*Casting input x")
def test_actions_fit_any_bounded_box(space, n_envs):
    env = make_vec_env(lambda: Noise(action_space=space), n_envs)
    noise = NormalActionNoise(np.zeros(space.shape or 1), np.ones(space.shape or 1))
    model = small("SoftQL", env, action_noise=noise).learn(24)
    taken = np.array(env.envs[0].unwrapped.actions)
    stored = model.replay_buffer.actions[: len(taken), 0].reshape(taken.shape)
    np.testing.assert_allclose(space.low + (stored + 1) / 2 * (space.high - space.low), taken, atol=1e-5)
    for deterministic in (False, True):
        action, _ = model.predict(np.zeros(3), deterministic=deterministic)
        assert space.contains(action) and np.isfinite(model.q_values(np.zeros(3), action))


def test_action_noise_is_added_to_scaled_actions():
    env = env_for("SoftQL")
    small("SoftQL", env, action_noise=NormalActionNoise(np.array([2.0, -2.0]), np.zeros(2))).learn(16)
    np.testing.assert_array_equal(env.actions, [[2, -2]] * 16)


def test_queries_take_one_observation_or_a_batch():
    model = small("SoftQL")
    states, actions = observations(model, 3), np.random.default_rng(0).uniform(-2, 2, (3, 4, 2))
    table = model.q_values(states, actions)
    inputs = th.tensor(np.concatenate([states[1], actions[1, 2] / 2]), dtype=th.float32)
    assert table[1, 2] == pytest.approx(min(net(inputs).item() for net in model.policy.critic.q_networks), abs=1e-6)
    np.testing.assert_allclose(model.q_values(states, actions[:, 2]), table[:, 2], atol=1e-6)
    np.testing.assert_allclose(model.q_values(states[1], actions[1]), table[1], atol=1e-6)
    assert np.shape(model.q_values(states[1], actions[1, 2])) == np.shape(model.soft_value(states[1])) == ()
    assert model.soft_value(states[1]) == pytest.approx(model.soft_value(np.tile(states, (20, 1)))[58], abs=1e-5)


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros(2), r"shape \(3, \.\.\., 2\), got \(2,\)"),
        (np.zeros((3, 1)), r"got \(3, 1\)"),
        (np.zeros((4, 2)), r"got \(4, 2\)"),
        (np.full((3, 2), 2.5), "must lie in .* got 2.5"),
        (np.full((3, 2), np.nan), "must lie in .* got nan"),
    ],
)
def test_q_values_refuses_bad_actions(actions, message):
    model = small("SoftQL")
    with pytest.raises(ValueError, match=message):
        model.q_values(observations(model, 3), actions)


def test_hindsight_replay_feeds_relabelled_goals_to_the_critics():
    env = BitFlippingEnv(6, continuous=True, max_steps=4)
    model = small("SoftQL", env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, gamma=0.0, learning_starts=80)
    model.learn(80).train(60, 32)
    # At γ = 0, Q is the reward: −1 at nearly every real step, and 0 wherever a relabelled goal is met.
    assert model.replay_buffer.rewards[:80].mean() < -0.9
    data = model.replay_buffer.sample(200)
    states = {key: value.numpy() for key, value in data.observations.items()}
    assert model.q_values(states, data.actions.numpy()).mean() > -0.8


def test_training_sees_normalised_observations():
    space = spaces.Box(999, 1001, (3,))
    env = VecNormalize(make_vec_env(lambda: env_for("SoftQL", observation_space=space), 2), norm_reward=False)
    model, largest = small("SoftQL", env, autoscale=False), []
    for critic in (model.policy.critic, model.policy.critic_target):
        critic.features_extractor.register_forward_hook(lambda _, __, output: largest.append(output.abs().max()))
    model.learn(32)
    assert model.replay_buffer.observations[:16].min() >= 999
    assert model._n_updates > 0 and max(largest) <= env.clip_obs


def test_the_policy_acts_on_its_own(tmp_path):
    model = small("SoftQL", temperature="lin_0.5", n_particles=7).learn(16)
    model.policy.save(tmp_path / "policy")
    policy = type(model.policy).load(tmp_path / "policy", "cpu")
    assert (policy.temperature, policy.n_particles) == (model.current_temperature, 7)
    states = observations(model)
    np.testing.assert_allclose(
        policy.predict(states, deterministic=True)[0], model.predict(states, deterministic=True)[0], atol=1e-6
    )
    assert len(np.unique(policy.predict(states[[0] * 20])[0], axis=0)) == 20


# Saving, resuming and randomness.


@pytest.mark.parametrize("safe", [False, True])
def test_a_loaded_model_gives_the_same_answers(safe, tmp_path):
    model = small("SoftQL", temperature=0.3, policy_kwargs={"net_arch": [8], "n_components": 2}).learn(32)
    model.save(tmp_path / "agent")
    loaded, states = SoftQL.load(tmp_path / "agent", device="cpu", safe=safe), observations(model)
    np.testing.assert_array_equal(loaded.soft_value(states), model.soft_value(states))
    for deterministic in (False, True):
        np.testing.assert_array_equal(*(one.predict(states, deterministic=deterministic)[0] for one in (loaded, model)))


def drifting_noise():
    return {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))}


@pytest.mark.parametrize(
    ("make_env", "arguments"),
    [
        (lambda: env_for("SoftQL", length=7), {"target_update_interval": 5}),
        (lambda: env_for("SoftQL", length=7), drifting_noise()),
        (lambda: make_vec_env(lambda: env_for("SoftQL", length=7), 2), drifting_noise()),
        (
            lambda: BitFlippingEnv(4, continuous=True, max_steps=5),
            {"policy": "MultiInputPolicy", "replay_buffer_class": HerReplayBuffer},
        ),
    ],
)
def test_a_resumed_run_is_bit_identical(make_env, arguments, tmp_path):
    whole = small("SoftQL", make_env(), **arguments).learn(48)
    env = make_env()
    first = small("SoftQL", env, **arguments).learn(24)
    first.save(tmp_path / "agent")
    first.save_replay_buffer(tmp_path / "buffer")
    np.random.seed(9), th.manual_seed(9)
    second = SoftQL.load(tmp_path / "agent", env, "cpu", force_reset=False)
    second.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    second.learn(24, reset_num_timesteps=False)
    assert not np.array_equal(weights(first), weights(whole))
    np.testing.assert_array_equal(weights(second), weights(whole))


def test_noise_follows_a_change_in_the_number_of_envs(tmp_path):
    small("SoftQL", make_vec_env(lambda: env_for("SoftQL"), 2), **drifting_noise()).learn(8).save(tmp_path / "agent")
    model = SoftQL.load(tmp_path / "agent", make_vec_env(lambda: env_for("SoftQL"), 3)).learn(12)
    assert model.action_noise().shape == (3, 2)


def test_queries_do_not_disturb_training():
    def query(callback):
        model, state = callback.model, np.zeros(3)
        model.predict(state), model.predict(state, deterministic=True), model.soft_value(state, n_particles=8)

    np.testing.assert_array_equal(weights(small("SoftQL").learn(24, Each(query))), weights(small("SoftQL").learn(24)))


def test_train_draws_from_the_models_own_generators():
    first, second = small("SoftQL").learn(8), small("SoftQL").learn(8)
    first.train(2, 4)
    second.train(2, 4)
    np.testing.assert_array_equal(weights(first), weights(second))


# Bad numbers and bad arguments.


@pytest.mark.parametrize("fault", ["reward", "critic", "proposal"])
def test_a_bad_loss_or_gradient_stops_the_run_before_any_weight_changes(fault):
    model = small("SoftQL").learn(16)
    before = weights(model)
    if fault == "reward":
        model.replay_buffer.rewards[:] = np.nan
    else:
        next(getattr(model.policy, fault).parameters()).register_hook(lambda gradient: gradient * np.nan)
    with pytest.raises(
        FloatingPointError, match=f"{'loss' if fault == 'reward' else 'gradient'} is .* step 20 of Noise"
    ):
        model.learn(16, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize(("network", "quantity"), [("critic", "Q-value"), ("proposal", "proposal's density")])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_broken_network_gives_no_action(network, quantity, deterministic):
    model = small("SoftQL")
    next(getattr(model.policy, network).parameters()).data[:] = np.nan
    with pytest.raises(FloatingPointError, match=f"{quantity} is nan"):
        model.predict(np.zeros(3), deterministic=deterministic)


def test_bad_noise_never_reaches_the_env():
    model = small("SoftQL", action_noise=NormalActionNoise(np.full(2, np.nan), np.ones(2)))
    with pytest.raises(FloatingPointError, match="action noise from env 0 is nan"):
        model.learn(8)


def test_huge_rewards_warn_and_a_batch_of_one_stays_finite():
    with pytest.warns(UserWarning, match="Scale the rewards down"):
        model = small("SoftQL", env_for("SoftQL", scale=1e8), batch_size=1, autoscale=False).learn(24)
    assert np.isfinite(weights(model)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ent_coef": "auto"}, "ent_coef, got 'auto'.*temperature="),
        ({"ent_coef": 0.2}, "ent_coef, got 0.2.*temperature="),
        ({"engine": "jax"}, "engine.*'jax'"),
        ({"n_particles": 1}, "n_particles.*at least 2, got 1"),
        ({"n_particles": 2.5}, "n_particles.*2.5"),
        ({"n_steps": 3}, "n_steps must be 1.*got 3"),
        ({"temperature": -1}, "temperature.*-1"),
        ({"gamma": 1.5}, "gamma.*1.5"),
        ({"prior": "uniform"}, "prior"),
        ({"action_noise": 0.1}, "action_noise.*0.1"),
        ({"action_noise": NormalActionNoise(np.zeros(3), np.ones(3))}, r"action_noise.*\(2,\), got \(3,\)"),
        ({"policy_kwargs": {"n_components": 0}}, "n_components.*0"),
        ({"policy_kwargs": {"n_critics": 0}}, "n_critics.*0"),
        ({"policy_kwargs": {"net_arch": {"pi": [8], "vf": [8]}}}, "net_arch.*'vf'"),
        ({"policy_kwargs": {"temperature": 1.0}}, "temperature=1.0 to SoftQL itself"),
        ({"env": gym.make("CartPole-v1")}, "use SoftDQN"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        small("SoftQL", **arguments)


def test_train_needs_stored_steps():
    with pytest.raises(ValueError, match="replay buffer is empty"):
        small("SoftQL").train(1)
