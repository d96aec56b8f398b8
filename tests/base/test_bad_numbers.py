import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_softrl import load
from tests.support import ALL, DISCRETE, ON_POLICY, Bandit, Each, Noise, env_for, on_every_engine, small, weights


class Poisoned(gym.Wrapper):
    """One bad number, at one step."""

    def __init__(self, env, quantity, value, at=21):
        super().__init__(env)
        self.quantity, self.value, self.left = quantity, value, at

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.left -= 1
        if self.left == 0 and self.quantity == "reward":
            reward = self.value
        elif self.left == 0:
            observation[1] = self.value
        return observation, reward, *rest


@on_every_engine
@pytest.mark.parametrize(
    ("quantity", "value", "at"),
    [("reward", np.nan, 21), ("reward", np.inf, 21), ("observation", -np.inf, 21), ("final observation", np.nan, 24)],
)
def test_a_bad_number_from_the_env_stops_the_run(name, engine, quantity, value, at):
    env = DummyVecEnv([lambda: env_for(name), lambda: Poisoned(env_for(name), quantity, value, at)])
    model = small(name, env, engine=engine)
    with pytest.raises(FloatingPointError, match=f"The {quantity} from env 1 is {value} at step {2 * at} of Noise"):
        model.learn(100)
    assert np.isfinite(weights(model.learn(64, reset_num_timesteps=False))).all()


@pytest.mark.parametrize("quantity", ["reward", "observation"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_vec_normalize_hides_nothing_and_the_model_can_still_be_saved(quantity, tmp_path):
    env = VecNormalize(make_vec_env(lambda: Poisoned(Noise(), quantity, np.inf)))
    model = small("KLPPO", env)
    with pytest.raises(FloatingPointError, match=f"{quantity} from env 0 is inf at step 21"):
        model.learn(100)
    model.save(tmp_path / "agent")
    assert load(tmp_path / "agent").restore_normalizer(Noise()).ret_rms.count == pytest.approx(20, abs=0.01)


@on_every_engine
@pytest.mark.filterwarnings("ignore")
def test_an_overflowing_loss_changes_no_weight(name, engine):
    model = small(name, env_for(name, scale=1e30), engine=engine, autoscale=False)
    before = weights(model)
    with pytest.raises(FloatingPointError, match=r"The (loss|gradient) is (inf|nan) at step \d+ of Noise"):
        model.learn(100)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("name", ALL)
def test_predict_refuses_a_nan(name):
    with pytest.raises(ValueError, match=r"observation .* is nan"):
        small(name).predict(np.array([0, np.nan, 0]))


@on_every_engine
@pytest.mark.filterwarnings("error")
def test_a_batch_of_one_stays_finite(name, engine):
    arguments = {"n_steps": 1, "normalize_advantage": True} if name in ON_POLICY else {"batch_size": 1}
    model = small(name, env_for(name, length=1), engine=engine, **arguments)
    before = weights(model)
    assert np.isfinite(weights(model.learn(12))).all() and not np.array_equal(weights(model), before)


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.filterwarnings("error")
def test_all_zero_advantages_leave_the_actor_alone(name, engine):
    model = small(
        name, engine=engine, normalize_advantage=True, **({"kl_target": None, "kl_coef": 0} if name == "KLPPO" else {})
    )
    before = model.policy.action_net.weight.detach().clone()
    model.learn(32, Each(end=lambda _: model.rollout_buffer.advantages.fill(0)))
    assert np.isfinite(weights(model)).all() and th.equal(model.policy.action_net.weight, before)


@pytest.mark.filterwarnings("error")
def test_huge_q_over_temperature_stays_finite(engine):
    model = small("SoftDQN", engine=engine, temperature=1e-4, n_steps=2, munchausen=0.1, prior="uniform")
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1].bias.data[:] = th.tensor([100.0, -100.0, 50.0])
    model.learn(64)
    assert model.soft_value(np.zeros(3)) == pytest.approx(model.q_values(np.zeros(3)).max(), abs=1e-3)
    np.testing.assert_array_equal(model.action_probabilities(np.zeros(3)), [1, 0, 0])


@on_every_engine
def test_huge_rewards_warn(name, engine):
    with pytest.warns(UserWarning, match="Returns exceed"):
        model = small(name, env_for(name, scale=1e8), engine=engine, autoscale=False).learn(32)
    assert np.isfinite(weights(model)).all()


@pytest.mark.parametrize("name", DISCRETE)
def test_a_schedule_that_turns_negative_is_named(name):
    with pytest.raises(ValueError, match="temperature must be finite and at least 0, but is -"):
        small(name, temperature=lambda progress: progress - 0.5).learn(128)


def test_reinforce_stops_on_an_env_that_never_ends():
    with pytest.raises(RuntimeError, match=r"max_episode_steps=50.*TimeLimit"):
        small("REINFORCE", Noise(length=None), max_episode_steps=50).learn(16)
    assert small("REINFORCE", Noise(length=50), max_episode_steps=50).learn(16).num_timesteps == 50


def test_a_reward_too_large_for_float32_is_caught():
    with pytest.raises(FloatingPointError, match="reward from env 0 is inf"), pytest.warns(RuntimeWarning):
        small("SoftPG", Bandit(spaces.Discrete(2), lambda _: 1e300)).learn(16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_at_a_reset_leaves_the_statistics_whole():
    inner = Noise()
    env = VecNormalize(make_vec_env(lambda: inner))
    model = small("KLPPO", env).learn(16)
    mean, inner.observe = env.obs_rms.mean.copy(), lambda: np.full(3, np.nan, np.float32)
    with pytest.raises(FloatingPointError, match="observation from env 0 is nan"):
        model.learn(16)
    np.testing.assert_array_equal(env.obs_rms.mean, mean)
