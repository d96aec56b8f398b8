import io

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from scipy.stats import entropy
from stable_baselines3.common import evaluation
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan, VecMonitor

from sb3_softrl import SoftDQN
from sb3_softrl.envs import InfoActionMask
from tests.support import DISCRETE, ON_POLICY, Each, Noise, log_rows, small


class Doors(Noise):
    """The observation is the mask. A forbidden action fails the test."""

    def __init__(self, action_space=None, **kwargs):
        action_space = action_space or spaces.Discrete(4)
        self.sizes = np.ravel(getattr(action_space, "nvec", 4 if isinstance(action_space, spaces.Discrete) else [2, 2]))
        super().__init__(spaces.Box(0, 1, (self.sizes.sum(),)), action_space, **{"length": 7, **kwargs})

    def observe(self):
        draws = [self.np_random.random(size) for size in self.sizes]
        self.mask = np.concatenate([(one > 0.6) | (one == one.max()) for one in draws])
        return self.mask.astype(np.float32)

    def action_masks(self):
        return self.mask

    def step(self, action):
        choices = np.ravel(action) - getattr(self.action_space, "start", 0)
        assert self.mask[self.sizes.cumsum() - self.sizes + choices].all(), "a forbidden action was taken"
        return super().step(action)


@pytest.mark.parametrize("name", DISCRETE)
def test_no_forbidden_action_is_taken(name, engine):
    extra = {"learning_starts": 40, "exploration_final_eps": 0.5} if name == "SoftDQN" else {}
    env = make_vec_env(lambda: Doors(spaces.Discrete(4, start=-1), truncates=True), 2)
    model = small(name, env, engine=engine, temperature=0.5, **extra)
    model.learn(128, MaskableEvalCallback(Monitor(Doors(model.action_space)), eval_freq=32, n_eval_episodes=2))
    for deterministic in (True, False):
        evaluate_policy(model, env, 4, deterministic=deterministic)
    assert len(np.unique(env.get_attr("actions")[0])) == 4


def test_masks_cross_a_subprocess():
    env = SubprocVecEnv([Doors, Doors], start_method="fork")
    try:
        for name in DISCRETE:
            assert small(name, env).learn(64)._trained_with_masks
    finally:
        env.close()


def test_contribs_wrapper_is_honoured():
    env = Noise()
    small("KLPPO", ActionMasker(env, lambda _: np.array([True, False, True]))).learn(32)
    assert set(map(int, env.actions)) == {0, 2}


@pytest.mark.parametrize("name", ON_POLICY)
def test_logged_entropy_and_kl_use_each_states_mask(name, engine):
    model, seen = small(name, Doors(length=8), engine=engine), {}

    def note(callback):
        seen["states"] = states = model.rollout_buffer.observations.reshape(-1, 4).copy()
        seen["old"] = model.action_probabilities(states, action_masks=states)

    log_rows(model)
    model.learn(16, Each(end=note))
    new = model.action_probabilities(seen["states"], action_masks=seen["states"])
    assert (seen["old"][seen["states"] == 0] == 0).all()
    logged = model.logger.name_to_value
    assert logged["train/entropy"] == pytest.approx(entropy(seen["old"], axis=1).mean(), rel=1e-4)
    assert logged["train/kl"] == pytest.approx(entropy(seen["old"], new, axis=1).mean(), rel=1e-3)


class Corner(gym.Env):
    """State 0 allows both actions. A time limit falls in state 1, which allows only the one that is worth less."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {"action_mask": self.action_masks()}

    def step(self, action):
        self.state = 1
        return 1, 1.0, False, True, {"action_mask": self.action_masks()}

    def action_masks(self):
        return np.array([True, self.state == 0])


def corner_q(env, engine):
    """Q(0, ·) after training. State 1 is never acted in, so its values stay at 2 and 10."""
    model = small("SoftDQN", env, engine=engine, gamma=0.5, temperature=0.1, policy_kwargs={"net_arch": []})
    model.autoscale = False
    for network in (model.q_net, model.q_net_target):
        network.q_net[0].weight.data[:] = network.q_net[0].weight.new_tensor([[0, 2], [0, 10]])
        network.q_net[0].bias.data[:] = 0
    model.target_update_interval = 10**6
    return model.learn(800).q_values(0)


def test_the_target_at_a_time_limit_uses_the_final_states_mask(engine):
    for env in (Corner(), DummyVecEnv([lambda: InfoActionMask(Corner())])):
        np.testing.assert_allclose(corner_q(env, engine).max(), 1 + 0.5 * 2, atol=0.05)


def test_a_step_whose_final_mask_is_unknown_is_left_out(engine):
    np.testing.assert_array_equal(corner_q(DummyVecEnv([Corner]), engine), [0, 0])


def test_queries_take_masks():
    model, observation = small("SoftDQN", temperature=0.5), np.ones(3)
    q, mask = model.q_values(observation), [1, 0, 1]
    weights = np.exp(q / 0.5) * mask
    np.testing.assert_allclose(model.action_probabilities(observation, mask), weights / weights.sum(), rtol=1e-5)
    assert model.soft_value(observation, mask) == pytest.approx(0.5 * np.log(weights.sum()), rel=1e-5)
    assert model.q_values(observation, mask)[1] == -np.inf
    assert model.action_distribution(observation, mask).probs[1] == 0


def test_predicting_without_masks_is_an_error():
    model = small("KLPPO", Doors()).learn(16)
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.ones(4))
    with pytest.raises(ValueError, match="trained with action masks"):
        evaluation.evaluate_policy(model, Monitor(Noise(model.observation_space, model.action_space)))


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_sb3s_own_evaluation_plays_under_the_envs_masks(name):
    model = small(name, Doors()).learn(16, EvalCallback(Monitor(Doors()), eval_freq=8, verbose=0))
    ours, peers = (
        evaluate(model, make_vec_env(Doors, 2, seed=0), 6, return_episode_rewards=True)
        for evaluate in (evaluation.evaluate_policy, evaluate_policy)
    )
    assert ours == peers


def test_an_opponent_inside_the_env_is_not_given_the_masks_of_the_evaluation():
    opponent = small("KLPPO", Doors()).learn(16)

    class Duel(Doors):
        def step(self, action):
            opponent.predict(np.ones(4))
            return super().step(action)

    with pytest.raises(ValueError, match="trained with action masks"):
        evaluation.evaluate_policy(small("KLPPO", Doors()).learn(16), Monitor(Duel()))


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, 0, 0], "allows no action"), ([1, 1], r"shape \(3,\)"), ([0.5, 1, 1], "must hold booleans")],
)
def test_a_bad_mask_is_a_clear_error(name, mask, message):
    with pytest.raises(ValueError, match=message):
        small(name, ActionMasker(Noise(), lambda _: np.array(mask))).learn(16)
    with pytest.raises(ValueError, match=message):
        small(name).predict(np.ones(3), action_masks=mask)


def test_taxis_mask_is_taken_from_info():
    env = InfoActionMask(gym.make("Taxi-v4"))
    state, _ = env.reset(seed=0)
    np.testing.assert_array_equal(env.action_masks(), env.unwrapped.action_mask(state))
    rewards = []
    SoftDQN("MlpPolicy", env, seed=0).learn(450, Each(lambda callback: rewards.extend(callback.locals["rewards"])))
    assert len(rewards) >= 450 and -10 not in rewards  # the price of an illegal pick-up or drop-off
    with pytest.raises(ValueError, match="no 'action_mask'"):
        InfoActionMask(Noise()).reset()


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_mask_on_the_vec_env_is_honoured(name):
    class Masked(VecMonitor):
        def action_masks(self):
            return np.array([[True, False, True]])

    env = Noise()
    small(name, VecCheckNan(Masked(DummyVecEnv([lambda: env])))).learn(48)
    assert set(map(int, env.actions)) == {0, 2}


def test_action_masks_must_be_a_method():
    env = Noise()
    env.action_masks = None
    assert not small("KLPPO", DummyVecEnv([lambda: env])).learn(16)._trained_with_masks
    env.action_masks = np.ones(3, bool)
    with pytest.raises(TypeError, match="must be a method"):
        small("KLPPO", DummyVecEnv([lambda: env])).learn(16)


def test_logged_steps_can_be_added_with_masks_or_without_before_and_after_learning(engine):
    """Q_target(1, ·) = (2, 10), so each step's target shows whether its next mask was kept."""
    model = small("SoftDQN", Corner(), engine=engine, gamma=0.5, temperature=0, learning_rate=0.0, buffer_size=2)
    model.autoscale = False
    step = np.array([0]), np.array([1]), np.array([1]), np.ones(1), np.zeros(1), [{}]

    def loss(**masks):
        for _ in range(2):
            model.replay_buffer.add(*step, **masks)
        for parameter in model.policy.parameters():
            parameter.data.zero_()
        model.q_net_target.q_net[-1].bias.data[:] = model.q_net_target.q_net[-1].bias.new_tensor([2, 10])
        model.train(1, 4)
        return model.logger.name_to_value["train/loss"]

    log_rows(model)
    for _ in range(2):
        assert loss(action_masks=[1, 1], next_action_masks=[[1, 0]]) == (1 + 0.5 * 2) ** 2
        assert loss() == (1 + 0.5 * 10) ** 2
        model.learn(16)
    with pytest.raises(ValueError, match=r"action_masks must have the shape \(2,\)"):
        model.replay_buffer.add(*step, action_masks=[1, 1, 1])


class Newest(ReplayBuffer):
    def sample(self, batch_size, env=None):
        return self._get_samples(np.arange(batch_size) % 5 + self.pos - 5, env)


@pytest.mark.parametrize("kind", [ReplayBuffer, Newest])
def test_sampled_steps_come_with_their_masks_and_places_from_any_buffer(kind):
    model = small("SoftDQN", make_vec_env(lambda: Doors(length=99), 3), n_steps=1, replay_buffer_class=kind).learn(60)
    model.save_replay_buffer(file := io.BytesIO())
    assert b"sb3_softrl" not in file.getvalue() and kind.__name__.encode() in file.getvalue()
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    data, buffer = model._sample(50), model.replay_buffer
    np.testing.assert_array_equal(data.masks, data.observations)
    np.testing.assert_array_equal(data.next_masks, data.next_observations)
    np.testing.assert_array_equal(data.rewards, buffer.rewards.ravel()[data.indices])
    np.testing.assert_array_equal(data.actions, np.ravel(model.env.get_attr("actions"), "F")[data.indices])
    assert buffer.actions.shape[2] == 1


def test_a_buffer_that_stores_a_step_elsewhere_is_not_given_its_masks():
    class Mirrored(ReplayBuffer):
        def add(self, observations, next_observations, actions, *rest):
            super().add(observations, next_observations, 3 - actions, *rest)

    with pytest.raises(ValueError, match=r"Mirrored\.add does not store a step at `pos`"):
        small("SoftDQN", Doors(), replay_buffer_class=Mirrored).learn(16)
