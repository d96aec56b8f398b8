import io
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_softrl import Dataset, SoftAC, evaluate_offline, load
from sb3_softrl.base import Network
from sb3_softrl.data import replay
from sb3_softrl.experiments.config.hyperparameters import check_block, model_arguments
from sb3_softrl.experiments.config.yaml_files import read_mapping
from tests.support import Bandit, Noise, env_for, observations, small, weights

LINE, STATE = spaces.Box(10, 30, (1,)), np.zeros(1)
QUICK = {"policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 64, "learning_starts": 200, "seed": 0}


def bandit(unit=1.0):
    """The best action is 23, which is 0.3 in [−1, 1]."""
    return Bandit(LINE, lambda action: -unit * ((action[0] - 23) / 10) ** 2 * 10)


def gaussian_prior(env, mean, deviation, temperature=0.0):
    """Clipped, in the env's units, or with a temperature squashed."""
    model = small("KLPPO", env, autoscale=False, temperature=temperature)
    with th.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias.fill_(mean)
        model.policy.log_std.fill_(np.log(deviation))
    return model


@pytest.mark.parametrize("kind", [None, "uniform", "clipped", "squashed"])
@pytest.mark.parametrize(("layer_norm", "temperature"), [(False, 0.7), (True, "auto")])
def test_the_kernels_update_is_that_of_autograd_and_of_a_loss_on_the_fast_engine(kind, layer_norm, temperature):
    """With "auto" and no termination, Q is the critics' mean. The second of the three steps spares the actor."""

    class Own(SoftAC):
        def loss(self, now, batch):
            return super().loss(now, batch)

    def change(cls, engine):
        env = env_for("SoftAC", truncates=True)
        priors = {"clipped": (0.5, 0.7), "squashed": (0.2, 0.5, 0.1)}
        prior = gaussian_prior(env, *priors[kind]) if kind in priors else kind
        # Plain gradients, nearly: with a large ε, Adam's step is proportional to them.
        network = {"net_arch": {"pi": [8], "qf": [32, 130]}, "layer_norm": layer_norm, "optimizer_kwargs": {"eps": 10}}
        settings = {"learning_starts": 19, "batch_size": 75, "gradient_steps": 3, "tau": 0.5, "n_steps": 2}
        settings |= {"temperature": temperature, "learning_rate": 0.1, "autoscale": False, "policy_kwargs": network}
        model = cls("MlpPolicy", env, buffer_size=99, prior=prior, engine=engine, seed=0, **settings)
        before = weights(model)
        return weights(model.learn(20)) - before, model.logger.name_to_value

    expected, logs = change(SoftAC, "autograd")
    for cls in (SoftAC, Own):
        found, own_logs = change(cls, "numpy")
        assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())
        for name in ("train/critic_loss", "train/actor_loss", "train/entropy"):
            assert own_logs[name] == pytest.approx(logs[name], rel=1e-3)


@pytest.mark.parametrize("with_prior", [False, True])
def test_it_reaches_the_optimum_of_a_quadratic_bandit(with_prior):
    """``exp(r/τ)`` is a Gaussian with σ = 1 around 23. Times the prior's around 19, it lies at 21 with σ = √½."""
    prior = gaussian_prior(bandit(), 19, 1) if with_prior else None
    model = SoftAC("MlpPolicy", bandit(), temperature=0.2, learning_rate="lin_3e-3", prior=prior, **QUICK).learn(1500)
    actions = model.predict(np.zeros((4000, 1)))[0]
    assert (actions.mean(), actions.std()) == pytest.approx((21, 0.5**0.5) if with_prior else (23, 1), abs=0.12)


class Regulator(gym.Env):
    """``x' = x + a``, at a cost of ``x² + a²``. The bounds are too wide to matter."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Box(-4, 4, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.np_random.uniform(-1.5, 1.5), 0
        return np.float32([self.x]), {}

    def step(self, action):
        cost, self.x, self.t = self.x**2 + action[0] ** 2, np.clip(self.x + action[0], -9, 9), self.t + 1
        return np.float32([self.x]), -float(cost), False, self.t == 3, {}


@pytest.mark.slow
@pytest.mark.parametrize("deviation", [None, 0.5])
def test_it_reaches_the_optimum_of_a_linear_quadratic_problem(deviation):
    gamma, temperature = 0.7, 0.4
    cost = 1 + (temperature / 2 / deviation**2 if deviation else 0)  # A prior around 0 is one more cost of acting.
    p = optimize.brentq(lambda p: 1 + gamma * p * cost / (cost + gamma * p) - p, 1, 9)  # V = c − p·x²
    prior = deviation and gaussian_prior(Regulator(), 0, deviation)
    settings = QUICK | {"batch_size": 128, "gamma": gamma, "temperature": temperature, "learning_rate": "lin_3e-3"}
    model = SoftAC("MlpPolicy", Regulator(), prior=prior, **settings).learn(6000)
    for x in (-1.0, 0.0, 1.0):
        actions = model.predict(np.full((4000, 1), x))[0]
        assert actions.mean() == pytest.approx(-gamma * p / (cost + gamma * p) * x, abs=0.05)
        assert actions.std() == pytest.approx(np.sqrt(temperature / 2 / (cost + gamma * p)), abs=0.03)


def test_a_clipped_prior_counts_as_truncated():
    agent = small("SoftAC", bandit(), temperature=0.1, prior=gaussian_prior(bandit(), 28, 5)).get_agent()
    density, u = agent.prior.box_density(agent.family, np.zeros((1, 1), np.float32)), np.linspace(-9, 9, 999)
    found = np.exp(density.at(u[:, None]))
    assert integrate.trapezoid(found, u) == pytest.approx(1, abs=1e-4)
    assert_allclose(
        found, stats.truncnorm(-3.6, 0.4, 28, 5).pdf(20 + 10 * np.tanh(u)) * 10 / np.cosh(u) ** 2, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["SoftAC", "SoftQL"])
def test_auto_trains_alike_in_any_unit_of_reward(name):
    tiny, huge = (small(name, env_for(name, scale=scale)).learn(40) for scale in (2.0**-14, 2.0**14))
    states = observations(tiny)
    assert_allclose(*(one.predict(states, deterministic=True)[0] for one in (tiny, huge)), atol=1e-3)
    assert huge.current_temperature == pytest.approx(2**28 * tiny.current_temperature, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "expected"), [(None, np.log(2) - 1.5), (0.0, 0.0)])
def test_the_temperature_is_steered_to_a_kl_from_uniform_or_to_an_entropy(target, expected):
    model = SoftAC("MlpPolicy", bandit(), target_entropy=target, **QUICK).learn(5000)
    policy = model.action_distribution(STATE)
    assert -policy.log_prob(policy.sample((9000,))).mean().item() - np.log(10) == pytest.approx(expected, abs=0.15)


def test_a_sum_of_rewards_stops_at_an_episodes_end_and_at_the_newest_step():
    model = small("SoftAC", env_for("SoftAC", length=4), learning_starts=99, train_freq=1, gamma=0.5).learn(6)
    buffer = model.replay_buffer
    steps, r = replay.summed(model._read(np.array([0, 2, 4]), 3)), buffer.rewards[:, 0]
    assert_allclose(steps.rewards, [r[0] + r[1] / 2 + r[2] / 4, r[2] + r[3] / 2, r[4] + r[5] / 2], rtol=1e-6)
    assert_allclose(steps.discounts, [1 / 8, 0, 1 / 4])
    assert_allclose(steps.next_observations, buffer.next_observations[[2, 3, 5], 0])


def test_a_subclass_adds_a_network_to_the_loss(engine):
    class Predicting(SoftAC):
        def networks(self):
            return {"reward": Network(hidden=16, takes_action=True)}

        def loss(self, now, batch):
            return super().loss(now, batch) + (now["reward"][:, 0] - batch.rewards).square()

    env = Bandit(LINE, lambda action: (action[0] - 20) / 10)
    settings = {"learning_starts": 100, "train_freq": 101, "gradient_steps": 80, "learning_rate": 0.02}
    model = Predicting("MlpPolicy", env, engine=engine, **QUICK | settings).learn(101)
    assert_allclose(model.network_outputs("reward", np.zeros((2, 1)), [[14], [26]])[:, 0], [-0.6, 0.6], atol=0.15)


def test_ent_coef_is_the_temperature():
    assert [small("SoftAC", ent_coef=one).temperature for one in (0.2, "auto", "auto_0.1")] == [0.2, "auto", "auto"]
    with pytest.raises(ValueError, match="pass only one"):
        small("SoftAC", ent_coef=0.1, temperature=0.2)


def test_use_sde_keeps_the_noise_for_some_steps():
    env = Noise(spaces.Box(0, 0, (1,)), LINE, length=99)
    settings = {"use_sde": True, "sde_sample_freq": 3, "use_sde_at_warmup": True, "learning_starts": 99}
    small("SoftAC", env, temperature=0.1, **settings).learn(12)
    assert (np.diff(np.ravel(env.actions)) != 0).tolist() == [False, False, True] * 3 + [False, False]


def test_every_block_of_the_zoo_for_sac_makes_a_model():
    for block in read_mapping(Path(find_spec("rl_zoo3").origin).parent / "hyperparams/sac.yml").values():
        block = {key: value for key, value in block.items() if key not in ("env_wrapper", "callback")}
        env = BitFlippingEnv(2, True) if "replay_buffer_class" in block else env_for("SoftAC")
        arguments = model_arguments(check_block(block, SoftAC), SoftAC, env.action_space)
        model = SoftAC(env=env, **arguments | {"buffer_size": 9, "engine": "autograd"})
        assert model.use_sde == block.get("use_sde", False)


def test_it_trains_with_her():
    model = small("SoftAC", BitFlippingEnv(3, True, 3), replay_buffer_class=HerReplayBuffer)
    before = weights(model)
    assert (weights(model.learn(24)) != before).any()


def test_it_is_a_prior_and_its_policy_acts_alone_as_it_does():
    model = small("SoftAC").learn(40)
    states = observations(model)
    assert_allclose(*(one.predict(states, deterministic=True)[0] for one in (model, model.policy)), atol=1e-5)
    small("KLPPO", env_for("SoftAC"), temperature=0.1, prior=model).learn(16).save(file := io.BytesIO())
    assert_allclose(weights(load(file).prior), weights(model))


def test_from_logs_it_improves_on_the_logger_and_its_mode_can_be_judged():
    data = Dataset.collect(gaussian_prior(bandit(), 19, 2), bandit(), 1500, seed=0)
    model = SoftAC("MlpPolicy", data, learning_rate="lin_3e-3", **QUICK).learn_offline(data, 1500)
    (action,) = model.predict(STATE, deterministic=True)[0]
    assert 20 < action < 23
    estimate = evaluate_offline(model, data, method="fitted_q", deterministic=True)
    assert estimate.mean == pytest.approx(bandit().reward([action]), abs=0.05)
    assert estimate.gain_confidence_interval[0] > 0
    with pytest.raises(ValueError, match="method='fitted_q'"):
        evaluate_offline(model, data, deterministic=True)


@pytest.mark.parametrize("mean", [8, 14, 20, 27, 30])
def test_on_logs_a_clipped_prior_keeps_its_mean_action(mean):
    agent = small("SoftAC", bandit(), temperature=0.1, prior=gaussian_prior(bandit(), mean, 4)).get_agent()
    density, u = agent.prior.logged_density(agent.family, np.zeros((1, 1), np.float32)), np.linspace(-9, 9, 999)
    found = integrate.trapezoid(np.exp(density.at(u[:, None])) * (20 + 10 * np.tanh(u)), u)
    assert found == pytest.approx(stats.norm(mean, 4).expect(lambda a: np.clip(a, 10, 30)), abs=0.3)


@pytest.mark.parametrize(("reward", "holds"), [(lambda a: -((a[0] - 20) ** 2), True), (lambda a: np.sin(a[0]), False)])
def test_random_actions_are_held_only_while_the_reward_is_a_mere_cost_of_acting(reward, holds):
    class Endless(gym.Wrapper):
        def step(self, action):
            observation, reward, *_ = self.env.step(action)
            return observation, reward, False, False, {}

    model = SoftAC("MlpPolicy", Endless(Bandit(LINE, reward)), gradient_steps=0, **QUICK).learn(800)
    repeats = np.diff(model.replay_buffer.actions[:800, 0, 0]) == 0
    assert not repeats[:199].any() and repeats[200:].any() == holds


def test_a_run_with_use_sde_is_logged_and_loaded(capsys, tmp_path):
    model = SoftAC("MlpPolicy", bandit(), use_sde=True, verbose=1, **QUICK).learn(210)
    assert "critic_loss" in capsys.readouterr().out
    model.save(tmp_path / "agent")
    assert load(tmp_path / "agent").use_sde


def test_ent_coef_keeps_its_role_beside_a_target_entropy():
    fixed, adapted = (SoftAC("MlpPolicy", bandit(), ent_coef=one, target_entropy=-1, **QUICK) for one in (5, "auto_5"))
    assert fixed.current_temperature == adapted.current_temperature == 5
    assert adapted.learn(210).current_temperature < fixed.learn(210).current_temperature == 5
