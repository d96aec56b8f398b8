import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3 import A2C, DQN
from stable_baselines3.common import callbacks
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_softrl import load
from tests.support import (
    BOX,
    DISCRETE,
    ON_POLICY,
    Each,
    Noise,
    env_for,
    log_rows,
    observations,
    on_every_engine,
    small,
    weights,
)

ACTION_SPACES = [
    spaces.Discrete(3, start=-7),
    spaces.MultiDiscrete([2, 3], start=[5, -5]),
    spaces.MultiBinary(3),
    spaces.Box(np.float32([-1, 10]), np.float32([0, 12])),
    spaces.Box(-1, 1, (2, 2)),
]


def assert_trains(model, steps=32):
    before = weights(model)
    after = weights(model.learn(steps))
    assert np.isfinite(after).all() and not np.array_equal(after, before)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_start_only_renames_observations_and_actions(name, engine):
    class Shifted(gym.Wrapper):
        observation_space, action_space = spaces.Discrete(4, start=10), spaces.Discrete(3, start=-5)

        def reset(self, **kwargs):
            return self.env.reset(**kwargs)[0] + 10, {}

        def step(self, action):
            observation, *rest = self.env.step(action + 5)
            return observation + 10, *rest

    plain = small(name, Noise(spaces.Discrete(4)), engine=engine).learn(48)
    shifted = small(name, Shifted(Noise(spaces.Discrete(4))), engine=engine).learn(48)
    np.testing.assert_array_equal(weights(shifted), weights(plain))
    assert shifted.predict(12, deterministic=True)[0] == plain.predict(2, deterministic=True)[0] - 5


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
@pytest.mark.parametrize("temperature", [0, 0.1])
def test_a_batch_of_observations_gives_a_batch_of_whole_actions(space, temperature):
    model = small("KLPPO", make_vec_env(lambda: Noise(action_space=space), 2), temperature=temperature)
    assert_trains(model)
    batch = observations(model)
    assert all(space.contains(action) for action in model.predict(batch)[0])
    distribution = model.action_distribution(batch)
    assert (distribution.batch_shape, distribution.event_shape) == ((5,), space.shape)


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize("squash", [False, True])
def test_gsde(name, squash):
    policy_kwargs = {"net_arch": [8], "squash_output": squash}
    assert_trains(small(name, Noise(action_space=BOX), use_sde=True, sde_sample_freq=4, policy_kwargs=policy_kwargs))


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_custom_policy_has_its_way(name):
    class NeverZero(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent):
            return self.action_dist.proba_distribution(self.action_net(latent) - th.tensor([50.0, 0, 0]))

    env = Noise()
    assert_trains(small(name, env, NeverZero))
    assert set(map(int, env.actions)) == {1, 2}


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_policys_own_forward_and_evaluate_actions_are_used(name):
    class Negated(ActorCriticPolicy):
        def forward(self, observations, deterministic=False):
            actions, values, log_probs = super().forward(-observations, deterministic)
            return actions, values, log_probs

        def evaluate_actions(self, observations, actions):
            return super().evaluate_actions(-observations, actions)

        def predict_values(self, observations):
            return super().predict_values(-observations)

    negated = gym.wrappers.TransformObservation(Noise(), np.negative, BOX)
    expected = weights(small(name, negated, engine="autograd", autoscale=False).learn(32))
    np.testing.assert_allclose(weights(small(name, Noise(), Negated, autoscale=False).learn(32)), expected, atol=2e-3)


def test_a_forward_that_picks_its_own_actions_is_refused():
    class Contrary(ActorCriticPolicy):
        def forward(self, observations, deterministic=False):
            actions, values, log_probs = super().forward(observations, deterministic)
            return (actions + 1) % 3, values, log_probs

    with pytest.raises(TypeError, match=r"Contrary\.forward must take its actions from self\.action_dist"):
        small("KLPPO", policy=Contrary).learn(16)


def test_what_a_custom_policy_cannot_change_is_not_ignored():
    class Greedy(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return super()._predict(observation, True)

    class Lazy(CategoricalDistribution):
        def sample(self):
            return self.mode()

    class WithLazy(ActorCriticPolicy):
        def _build(self, schedule):
            self.action_dist = Lazy(3)
            super()._build(schedule)

    with pytest.warns(UserWarning, match=r"Greedy\._predict is not used"):
        small("KLPPO", policy=Greedy)
    with pytest.raises(TypeError, match="got WithLazy with Lazy"):
        small("KLPPO", policy=WithLazy)


def test_a_replay_buffer_needs_vec_normalize_outermost():
    env = VecFrameStack(VecNormalize(make_vec_env(lambda: Noise(spaces.Dict({"a": BOX})))), 2)
    with pytest.raises(ValueError, match="Put VecNormalize outermost"):
        small("SoftDQN", env, "MultiInputPolicy")


@on_every_engine
def test_vectorised_envs_and_their_wrappers(name, engine):
    def trained(kind, **kwargs):
        env = make_vec_env(lambda: env_for(name, truncates=True), 2, vec_env_cls=kind, vec_env_kwargs=kwargs)
        env = VecNormalize(VecFrameStack(env, 2), norm_reward=False)
        try:
            return weights(small(name, env, engine=engine).learn(64))
        finally:
            env.close()

    np.testing.assert_array_equal(trained(SubprocVecEnv, start_method="fork"), trained(None))


@on_every_engine
def test_a_watching_callback_changes_nothing(name, engine):
    """Without one, the collectors take their short cuts."""

    def trained(callback):
        env = make_vec_env(lambda: env_for(name, length=5, truncates=True), 2)
        return weights(small(name, env, engine=engine, temperature=0.2).learn(96, callback))

    np.testing.assert_array_equal(trained(Each()), trained(None))


@pytest.mark.parametrize("name", DISCRETE)
def test_a_callback_finds_sb3s_locals(name, engine):
    def keys(model):
        found = {}
        model.learn(16, Each(lambda callback: found.update(callback.locals)))
        return found

    peer = DQN("MlpPolicy", Noise(), buffer_size=9) if name == "SoftDQN" else A2C("MlpPolicy", Noise(), device="cpu")
    theirs, ours = keys(peer), keys(small(name, engine=engine))
    assert theirs.keys() - {"idx", "done"} <= ours.keys()  # those two are a loop's variables
    for key in {"values", "log_probs", "obs_tensor", "new_obs", "rewards", "dones"} & theirs.keys():
        assert (type(ours[key]), ours[key].shape) == (type(theirs[key]), theirs[key].shape)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_custom_buffer_is_used(name, engine):
    calls = []

    class Rollouts(RolloutBuffer):
        def add(self, *args):
            calls.append("add")
            super().add(*args)

    class Replay(ReplayBuffer):
        def sample(self, batch_size, env=None):
            calls.append(f"sample {batch_size}")
            return super().sample(batch_size, env)

    custom = {"replay_buffer_class": Replay} if name == "SoftDQN" else {"rollout_buffer_class": Rollouts}
    assert_trains(small(name, engine=engine, **custom))
    assert calls.count("sample 8") == 12 if name == "SoftDQN" else calls == ["add"] * 32


@on_every_engine
def test_the_stock_callbacks_and_the_progress_bar(name, engine, tmp_path):
    stock = [
        callbacks.CheckpointCallback(16, tmp_path, save_replay_buffer=True),
        callbacks.EvalCallback(Monitor(env_for(name)), n_eval_episodes=1, eval_freq=16, best_model_save_path=tmp_path),
        callbacks.StopTrainingOnMaxEpisodes(5),
    ]
    model = small(name, engine=engine).learn(1000, stock, progress_bar=True)
    assert model.num_timesteps == 40
    assert load(tmp_path / "rl_model_32_steps").num_timesteps == 32
    assert type(load(tmp_path / "best_model")) is type(model)


_ON_POLICY_KEYS = {"entropy", "kl", "temperature", "effective_sample_size", "explained_variance"}
_KEYS = {
    "REINFORCE": _ON_POLICY_KEYS,
    "SoftPG": _ON_POLICY_KEYS,
    "KLPPO": {*_ON_POLICY_KEYS, "kl_coef"},
    "TRPO": {*_ON_POLICY_KEYS, "is_line_search_success"},
    "SoftDQN": {"entropy", "temperature", "loss"},
}


@pytest.mark.parametrize("name", DISCRETE)
def test_tensorboard_gets_the_diagnostics(name, tmp_path):
    small(name, tensorboard_log=str(tmp_path)).learn(96, log_interval=3)
    events = EventAccumulator(str(tmp_path / f"{name}_1")).Reload()
    assert {f"train/{key}" for key in _KEYS[name]} | {"rollout/ep_rew_mean"} <= set(events.Tags()["scalars"])


def test_the_logged_effective_sample_size_is_kishs(engine):
    model = small("KLPPO", engine=engine, learning_rate=0.1, kl_coef=0, kl_target=None)
    log_rows(model)
    buffer = model.learn(16).rollout_buffer
    new = model.action_distribution(buffer.observations[:, 0]).log_prob(th.tensor(buffer.actions[:, 0, 0]))
    ratios = np.exp(new.numpy() - buffer.log_probs[:, 0])
    expected = ratios.sum() ** 2 / (ratios**2).sum()
    assert model.logger.name_to_value["train/effective_sample_size"] == pytest.approx(expected, rel=1e-4)
    assert expected < 15.5


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
@pytest.mark.parametrize("kind", [spaces.Tuple, lambda parts: spaces.Dict(a=parts[0], b=parts[1])])
def test_mlp_policy_serves_for_observations_of_several_parts(name, kind):
    def trained(policy):
        return weights(small(name, Noise(kind([spaces.Box(0, 1, (2,)), spaces.Discrete(3)])), policy).learn(32))

    np.testing.assert_array_equal(trained("MlpPolicy"), trained("MultiInputPolicy"))


def test_a_maskable_policy_class_stands_for_the_plain_one():
    found = small("KLPPO", policy=MaskableActorCriticPolicy).learn(32)
    np.testing.assert_array_equal(weights(found), weights(small("KLPPO").learn(32)))


def test_a_caller_that_marks_episodes_but_drops_the_state_still_gets_a_memory():
    model = small("KLPPO", Noise(action_space=spaces.Box(-1, 1, (1,))), "MlpLstmPolicy").learn(16)
    steps, state, expected = list(zip(np.eye(3)[:, None], [[True], [False], [False]], strict=True)), None, []
    for observation, start in steps:
        action, state = model.predict(observation, state, np.array(start), deterministic=True)
        expected.append(action)
    found = [model.predict(one, None, np.array(start), deterministic=True)[0] for one, start in steps]
    np.testing.assert_array_equal(found, expected)
    assert found[2] != model.predict(steps[2][0], deterministic=True)[0]
