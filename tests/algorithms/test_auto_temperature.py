"""`temperature="auto"`, and the defaults that go with it."""

import io

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from benchmarks.defaults import Corridor
from sb3_softrl import SoftDQN, load
from sb3_softrl.agent.holding import with_holds
from tests.support import Bandit, Each, Noise, observations, small, weights

STATE = np.zeros(1)


def bandit(scale=1.0):
    return Bandit(spaces.Discrete(3), lambda action: scale * [0.0, 0.5, 1.0][int(action)])


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_soft_dqn_finds_the_plain_q_values_and_a_temperature_in_their_units(scale):
    model = SoftDQN("MlpPolicy", bandit(scale), n_steps=1, seed=0).learn(8000)
    np.testing.assert_allclose(model.q_values(STATE) / scale, [0, 0.5, 1], atol=0.05)
    # The network's gap is ten times the true one of 1, its τ a tenth of that, and the objective's a tenth again.
    assert model.current_temperature / scale == pytest.approx(0.1, rel=0.15)
    expected = np.exp(np.array([0, 0.5, 1]) * scale / model.current_temperature)
    np.testing.assert_allclose(model.action_probabilities(STATE), expected / expected.sum(), atol=0.01)


def test_soft_pg_trains_alike_in_any_unit_of_reward():
    small_scale, large_scale = (small("SoftPG", Noise(scale=scale)).learn(64) for scale in (2.0**-10, 2.0**10))
    states = observations(small_scale)
    np.testing.assert_allclose(*(one.action_probabilities(states) for one in (small_scale, large_scale)), atol=1e-3)
    assert large_scale.current_temperature == pytest.approx(2**20 * small_scale.current_temperature, rel=1e-2)
    assert small_scale.current_temperature > 0


def test_without_a_prior_a_state_is_worth_no_more_than_its_best_action():
    model = small("SoftDQN").learn(128)
    states = observations(model)
    outputs, temperature = model.get_agent().outputs("q", states), 10 * model.current_temperature
    expected = temperature * np.log(np.exp(outputs.astype(float) / temperature).mean(axis=1))
    np.testing.assert_allclose(model.soft_value(states), expected, rtol=1e-4)


def test_soft_qls_value_is_measured_against_the_uniform_policy():
    model, grid = small("SoftQL").learn(32), np.linspace(-1.99, 1.99, 200)
    state, temperature = observations(model)[0], model.current_temperature
    q = model.q_values(state, np.stack(np.meshgrid(grid, grid), axis=2)).astype(float)
    expected = q.max() + temperature * np.log(np.exp((q - q.max()) / temperature).mean())
    assert model.soft_value(state, n_particles=2**15) == pytest.approx(expected, abs=0.3 * temperature)


def test_a_number_brings_none_of_the_aids_and_a_given_aid_is_kept():
    def settings(**arguments):
        model = SoftDQN("MlpPolicy", Noise(), buffer_size=9, **arguments)
        return model.munchausen, model.n_steps, model.exploration_final_eps, model.policy.net_arch

    assert settings() == (0.9, 8, 0.01, [128, 128])
    assert settings(temperature=0.3) == settings(target_entropy=0.5) == (0, 1, 0, [64, 64])
    assert settings(munchausen=0, n_steps=2, exploration_final_eps=0, policy_kwargs={"net_arch": []}) == (0, 2, 0, [])


def test_layer_norm_comes_with_the_default_network_or_on_request():
    def count(**arguments):
        model = SoftDQN("MlpPolicy", Noise(), buffer_size=9, **arguments)
        assert model.engine_name == "numpy"
        return sum(isinstance(layer, nn.LayerNorm) for layer in model.q_net_target.modules())

    assert count() == 2 and count(temperature=0.3) == count(policy_kwargs={"net_arch": [8]}) == 0
    assert count(policy_kwargs={"layer_norm": False}) == 0
    assert count(policy_kwargs={"net_arch": [8] * 3, "layer_norm": True, "dueling": True}) == 3


def test_short_episodes_keep_a_random_action_each_until_the_last_third():
    model = small("SoftDQN", Noise(length=5)).learn(400)
    model._total_timesteps = 10**6
    assert [model.exploration_schedule(left) for left in (0.5, 1 / 6, 0)] == pytest.approx([0.2, 0.1, 0.01], abs=0.005)


def test_the_default_network_keeps_its_size_when_it_is_loaded_with_a_number():
    (model := SoftDQN("MlpPolicy", Noise(), buffer_size=9)).save(file := io.BytesIO())
    np.testing.assert_array_equal(weights(load(file, temperature=0.3)), weights(model))


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_holds_take_the_given_share_of_steps(share):
    agent, rng, holds = small("SoftDQN").get_agent(), np.random.default_rng(0), [[] for _ in range(100)]
    steps = [with_holds(holds, np.full(100, -1), share, agent, np.zeros((1, 3)), rng) for _ in range(1500)]
    assert np.mean(np.array(steps[200:]) >= 0) == pytest.approx(share, abs=0.015)


def test_a_hold_ends_at_a_forbidden_action():
    agent, holds = small("SoftDQN").get_agent(), [[5, 2], [5, 2]]
    log_prior = np.array([[0, 0, -np.inf], [-np.inf, 0, 0]])
    assert with_holds(holds, np.array([1, 1]), 0, agent, log_prior, None).tolist() == [1, 2]
    assert holds == [[], [4, 2]]


@pytest.mark.parametrize(("scale", "held"), [(0.0, True), (1.0, False)])
def test_actions_are_held_only_where_rewards_are_rare(scale, held):
    env = Noise(length=1000, scale=scale)
    small("SoftDQN", env, exploration_final_eps=1.0, gradient_steps=8, train_freq=16).learn(1000)
    repeated = np.mean(np.diff(np.ravel(env.actions[100:])) == 0)
    assert repeated > 0.6 if held else repeated == pytest.approx(1 / 3, abs=0.05)


def test_a_run_resumes_in_the_middle_of_its_holds():
    def make():
        return small("SoftDQN", make_vec_env(Corridor, 3), exploration_final_eps=1.0).learn(120)

    whole, first = make().learn(120, reset_num_timesteps=False), make()
    first.save(file := io.BytesIO())
    assert any(first._holds)
    second = load(file, first.env, force_reset=False)
    second.replay_buffer = first.replay_buffer
    second.learn(120, reset_num_timesteps=False)
    np.testing.assert_array_equal(second.replay_buffer.actions, whole.replay_buffer.actions)


def test_short_calls_of_learn_share_one_warm_up():
    model = small("SoftDQN", learning_starts=20)
    assert [model.learn(8)._n_updates for _ in range(4)] == [0, 0, 2, 6]


def test_a_model_that_is_loaded_without_its_buffer_fills_one_before_it_learns():
    small("SoftDQN", learning_starts=20).learn(32).save(file := io.BytesIO())
    model = load(file, Noise())
    before = model._n_updates
    assert model.learn(20, reset_num_timesteps=False)._n_updates == before > 0
    assert model.learn(4, reset_num_timesteps=False)._n_updates > before


def test_no_update_of_klppo_passes_twice_its_target(engine):
    seen = []
    model = small("KLPPO", engine=engine, learning_rate=0.1, kl_target=1e-3, kl_coef=1e-3)
    model.learn(96, Each(start=lambda _: seen.append(model.logger.name_to_value.get("train/kl"))), log_interval=None)
    assert all(5e-4 < kl <= 2e-3 for kl in seen[1:]) and len(seen) == 6


@pytest.mark.slow
def test_soft_dqn_finds_a_reward_that_is_25_moves_away():
    model = SoftDQN("MlpPolicy", Corridor(), seed=0).learn(50_000)
    assert model.predict(np.arange(25.0)[:, None], deterministic=True)[0].all()


def test_epsilon_falls_under_an_endless_budget_as_under_the_default_one():
    def rate(budget):
        model = SoftDQN("MlpPolicy", "CartPole-v1", gradient_steps=0, seed=0)
        return model.learn(budget, lambda *_: model.num_timesteps < 600).exploration_rate

    assert rate(np.inf) == pytest.approx(rate(100_000)) == pytest.approx(1 - 0.99 * 600 / 30_000)


@pytest.mark.parametrize(("prize", "lasting"), [(20, 0.25), (-1, 0.02), (-20, 0.02)])
def test_exploration_lasts_while_some_episodes_time_out_short_of_a_prize(prize, lasting):
    class Errand(Noise):
        """Every fourth episode runs out of time. A step costs 1, except the one that terminates."""

        episode = 0

        def step(self, action):
            observation, _, *ends, info = super().step(action)
            self.episode += (over := any(ends))
            arrives = over and self.episode % 4 > 0
            return observation, prize if arrives else -1, arrives, over and not arrives, info

    small("SoftDQN", Errand(spaces.Discrete(4), length=40), train_freq=200).learn(2400).save(file := io.BytesIO())
    model = load(file)
    model._total_timesteps = 10**6
    assert model.exploration_schedule(0.5) == pytest.approx(lasting, abs=0.02)
