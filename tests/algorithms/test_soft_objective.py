"""Every learner maximises the same regularised return."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import integrate, optimize, stats
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_softrl
from sb3_softrl import load
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import TabularMDP, soft_value_iteration
from tests.support import DISCRETE, ON_POLICY, Bandit, Each, Noise, random_mdp, slow_on_autograd, small

_SETTINGS = {
    "REINFORCE": {"learning_rate": "lin_0.1", "n_steps": 16},
    "SoftPG": {"learning_rate": "lin_0.1", "n_steps": 16},
    "KLPPO": {"learning_rate": "lin_0.05", "n_steps": 32, "batch_size": 128, "n_epochs": 2, "kl_target": None},
    "TRPO": {"learning_rate": 0.05, "n_steps": 32, "n_critic_updates": 2, "target_kl": lambda p: 0.02 * p**3 + 1e-6},
    "SoftDQN": {"learning_rate": "lin_0.05", "train_freq": 4, "gradient_steps": 1, "batch_size": 256},
}


def tabular(name, make_env, steps, **arguments):
    """A learner with a table for a network."""
    settings = {**_SETTINGS[name], "policy_kwargs": {"net_arch": []}, "seed": 0, "device": "cpu", **arguments}
    return getattr(sb3_softrl, name)("MlpPolicy", make_vec_env(make_env, 8), **settings).learn(steps, log_interval=None)


def two_steps():
    """Action 0 leads to a state where both actions are free, action 1 to a state where one is very costly."""
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, 1] = transitions[0, 1, 2] = transitions[1:, :, 3] = 1
    return TabularEnv(TabularMDP(transitions, [[0, 0], [0, 0], [0, -8], [0, 0]], [1, 0, 0, 0], np.arange(4) == 3))


@pytest.mark.parametrize("name", ON_POLICY)
@slow_on_autograd
def test_future_entropy_is_worth_something(name, engine):
    model = tabular(name, two_steps, 24_000, gamma=1.0, temperature=1.0, engine=engine)
    assert model.action_probabilities(0)[0] == pytest.approx(2 / 3, abs=0.04)


def test_a_bonus_in_the_loss_ignores_future_entropy():
    model = tabular("SoftPG", two_steps, 24_000, gamma=1.0, temperature=0.0, ent_coef=1.0)
    assert model.action_probabilities(0)[0] == pytest.approx(1 / 2, abs=0.04)


def reference_model(policy):
    """A model of the random MDP that has the given policy."""
    model = small("SoftPG", TabularEnv(random_mdp(1)), policy_kwargs={"net_arch": []})
    model.policy.action_net.weight.data[:] = th.tensor(np.log(policy).T)
    return model


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("kind", [pytest.param("uniform", marks=pytest.mark.slow), "vector", "model"])
def test_it_converges_to_the_optimum_under_a_prior(name, kind):
    mdp, table = random_mdp(1), np.random.default_rng(0).dirichlet([3, 3, 3], 5)
    exact = {"uniform": "uniform", "vector": [0.8, 0.0, 0.2], "model": table}[kind]
    prior = reference_model(table) if kind == "model" else exact
    steps = 72_000 if name == "REINFORCE" else 24_000  # Whole returns are noisier.
    model = tabular(name, lambda: TabularEnv(mdp), steps, gamma=0.9, temperature=0.7, prior=prior)
    plan = soft_value_iteration(mdp, gamma=0.9, temperature=0.7, prior=exact)
    np.testing.assert_allclose(model.action_probabilities(np.arange(4)), plan.policy[:4], atol=0.05)
    if kind == "vector":
        assert not model.action_probabilities(np.arange(4))[:, 1].any()


def best_squashed_gaussian(temperature):
    """The mean and log σ that maximise E[tanh u] + τ·H[tanh u], by quadrature."""

    def loss(params):
        def term(z):
            u = params[0] + np.exp(params[1]) * z
            return stats.norm.pdf(z) * (np.tanh(u) - 2 * temperature * np.log(np.cosh(u)))

        return -integrate.quad(term, -8, 8)[0] - temperature * params[1]

    return optimize.minimize(loss, [0, 0], method="Nelder-Mead", options={"xatol": 1e-2}).x


@pytest.mark.parametrize("name", ON_POLICY)
@slow_on_autograd
def test_sigma_settles_on_a_box_bandit(name, engine):
    """With clipping, the reward would saturate while τ·log σ grew for ever."""
    space = spaces.Box(2, 6, (1,))
    model = tabular(name, lambda: Bandit(space, lambda a: (a[0] - 4) / 2), 12_000, temperature=0.5, engine=engine)
    learned = model.policy.action_net.bias.item(), model.policy.log_std.item()
    np.testing.assert_allclose(learned, best_squashed_gaussian(0.5), atol=0.1)
    assert model.predict(np.zeros(1), deterministic=True)[0] == pytest.approx(4 + 2 * np.tanh(learned[0]))


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_box_policy_is_the_reference_tilted_by_the_reward(name):
    """If the reference is N(m, s²) before squashing and the reward is linear there, π* is N(m + s²/τ, s²)."""

    def env():
        return Bandit(spaces.Box(-1, 1, (1,), np.float64), lambda a: np.arctanh(np.clip(a[0], -0.99999, 0.99999)))

    reference = small("SoftPG", env(), temperature=1.0, policy_kwargs={"net_arch": [], "log_std_init": np.log(0.5)})
    reference.policy.action_net.bias.data[:] = -0.3
    model = tabular(name, env, 12_000, temperature=0.5, prior=reference)
    learned = model.policy.action_net.bias.item(), model.policy.log_std.exp().item()
    np.testing.assert_allclose(learned, [-0.3 + 0.25 / 0.5, 0.5], atol=0.05)


def test_an_unsquashed_reference_counts_as_a_truncated_gaussian():
    env = Bandit(spaces.Box(-1, 3, (1,)), lambda _: 0.0)
    reference = PPO("MlpPolicy", env, policy_kwargs={"net_arch": []}, device="cpu")
    reference.policy.action_net.bias.data[:] = 2.5
    model, actions = small("KLPPO", env, temperature=1.0, prior=reference, learning_rate=0.0), []
    model.learn(16, Each(lambda callback: actions.append(callback.locals["clipped_actions"][0])))
    log_pi = model.action_distribution(np.zeros(1)).log_prob(th.tensor(np.array(actions))).numpy()
    log_prior = stats.truncnorm(-3.5, 0.5, loc=2.5).logpdf(np.ravel(actions))
    np.testing.assert_allclose(model.rollout_buffer.rewards[:, 0], log_prior - log_pi, atol=1e-3)


@pytest.mark.parametrize("kind", ["ours", "SB3's"])
def test_a_reference_is_frozen_saved_and_sees_its_own_normalisation(kind, tmp_path):
    def env():
        return make_vec_env(lambda: Noise(spaces.Box(5, 9, (3,))))

    theirs = VecNormalize(env(), norm_reward=False)
    arguments = {"n_steps": 16, "batch_size": 16, "learning_rate": 0.05, "device": "cpu"}
    reference = (sb3_softrl.KLPPO if kind == "ours" else PPO)("MlpPolicy", theirs, **arguments).learn(32)
    raw = np.array([[5.0, 7.0, 9.0]], np.float32)
    expected = reference.policy.get_distribution(th.tensor(theirs.normalize_obs(raw))).distribution.probs.detach()
    # At this temperature Q has no say, so the policy is the prior.
    model = small("SoftDQN", env(), temperature=1e6, prior=reference)
    reference.learn(32)
    model.save(tmp_path / "agent")
    for one in (model, load(tmp_path / "agent", device="cpu")):
        np.testing.assert_allclose(one.action_probabilities(raw), expected, atol=1e-5)


def test_a_reference_must_have_the_same_spaces():
    with pytest.raises(ValueError, match=r"prior has the action_space Discrete\(2\), but the env has Discrete\(3\)"):
        small("KLPPO", prior=small("KLPPO", Noise(action_space=spaces.Discrete(2))))


def test_a_reference_sees_raw_states_while_the_learners_statistics_move():
    reference, seen = small("KLPPO").learn(64), []
    env = VecNormalize(make_vec_env(lambda: Noise(scale=0.0, length=99)), norm_reward=False)
    model = small("KLPPO", env, temperature=1.0, prior=reference, learning_rate=0.0)
    model.learn(16, Each(*[lambda _: seen.append(env.get_original_obs()[0])] * 2))
    buffer = model.rollout_buffer
    prior = reference.action_probabilities(np.array(seen[:16]))[np.arange(16), buffer.actions.ravel().astype(int)]
    np.testing.assert_allclose(buffer.rewards + buffer.log_probs, np.log(prior)[:, None], atol=1e-4)


def test_assigning_a_prior_takes_effect_and_is_checked():
    model, other = small("SoftDQN", temperature=1e6), small("KLPPO").learn(32)
    model.prior = [0.5, 0.5, 0]
    with pytest.raises(ValueError, match="3 probabilities"):
        model.prior = [1.0]
    np.testing.assert_allclose(model.action_probabilities(np.ones(3)), model.prior, atol=1e-5)
    model.prior = other
    assert model.prior is not other
    np.testing.assert_allclose(*(one.action_probabilities(np.ones(3)) for one in (model, other)), atol=1e-5)


def test_a_prior_that_cannot_do_its_job_warns():
    with pytest.warns(UserWarning, match="At temperature=0 the prior only forbids"):
        small("KLPPO", prior=small("KLPPO")).learn(16)
    with pytest.warns(UserWarning, match="SoftDQN at temperature 0"):
        small("KLPPO", prior=small("SoftDQN", temperature=0))


def test_a_reference_behind_a_frame_stack_is_refused():
    env = VecFrameStack(VecNormalize(make_vec_env(Noise)), 2)
    with pytest.raises(ValueError, match="Put VecFrameStack inside it"):
        small("KLPPO", env, prior=small("KLPPO", env))


def test_a_dimension_with_equal_bounds_does_not_break_a_reference():
    env = Noise(action_space=spaces.Box(np.float32([-1, 2]), np.float32([1, 2])))
    model = small("KLPPO", env, temperature=1.0, prior=small("KLPPO", env)).learn(16)
    assert np.abs(model.rollout_buffer.rewards).max() < 20
