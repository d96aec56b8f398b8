import random

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_softrl import load
from tests.data.test_masks import Doors
from tests.support import BOX, DISCRETE, Each, Noise, env_for, observations, on_every_engine, small, weights


def disturb():
    random.seed(9), np.random.seed(9), th.manual_seed(9)


def assert_resumes(make_model, make_env, tmp_path, n=48):
    whole = make_model(make_env())
    boundaries = []
    whole.learn(2 * n, Each(end=lambda callback: boundaries.append(callback.model.num_timesteps)))
    middle = boundaries[len(boundaries) // 2 - 1]

    env = make_env()
    first = make_model(env).learn(middle)
    first.save(tmp_path / "agent")
    disturb()
    second = load(tmp_path / "agent", env, "cpu", force_reset=False)
    if hasattr(first, "replay_buffer"):
        first.save_replay_buffer(tmp_path / "buffer")
        second.load_replay_buffer(tmp_path / "buffer")
    second.learn(whole.num_timesteps - middle, reset_num_timesteps=False)

    assert not np.array_equal(weights(first), weights(whole))
    np.testing.assert_array_equal(weights(second), weights(whole))
    assert (second.num_timesteps, second._n_updates) == (whole.num_timesteps, whole._n_updates)
    assert second.current_temperature == whole.current_temperature


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SoftPG", {"target_entropy": 0.5}),
        ("SoftDQN", {"target_entropy": 0.5}),
        ("SoftDQN", {"munchausen": 0.9, "n_steps": 3, "prior": [0.1, 0.2, 0.3, 0.4]}),
        ("SoftDQN", {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3}),
        ("REINFORCE", {"baseline": "mean", "use_rms_prop": True}),
        ("TRPO", {"sub_sampling_factor": 2, "temperature": 0.1, "prior": "uniform"}),
    ],
)
def test_adapted_state_and_masks_resume(name, arguments, tmp_path):
    assert_resumes(lambda env: small(name, env, **arguments), Doors, tmp_path)


@pytest.mark.parametrize("name", DISCRETE)
def test_a_model_prior_resumes(name, tmp_path):
    prior = small("SoftDQN").learn(16)
    assert_resumes(lambda env: small(name, env, prior=prior, temperature=1.0), Noise, tmp_path)


def test_gsde_resumes(tmp_path):
    assert_resumes(lambda env: small("KLPPO", env, use_sde=True), lambda: Noise(action_space=BOX), tmp_path)


def test_correlated_action_noise_resumes(tmp_path):
    def make_model(env):
        return small("SoftQL", env, action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)))

    assert_resumes(make_model, lambda: env_for("SoftQL", length=7), tmp_path)


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize(("before", "after"), [("numpy", "autograd"), ("autograd", "numpy")])
def test_a_file_from_one_engine_continues_on_the_other(name, before, after, tmp_path):
    whole, env = small(name, engine=before).learn(64), Noise()
    first = small(name, env, engine=before).learn(32)
    first.save(tmp_path / "agent")
    second = load(tmp_path / "agent", env, "cpu", force_reset=False, engine=after)
    if name == "SoftDQN":
        second.replay_buffer = first.replay_buffer
    second.learn(32, reset_num_timesteps=False)
    assert second.engine_name == after
    np.testing.assert_allclose(weights(second), weights(whole), atol=2e-3 if name == "TRPO" else 1e-4)


@on_every_engine
def test_models_do_not_disturb_each_other(name, engine):
    alone = small(name, engine=engine).learn(32)
    first, second = small(name, engine=engine), small(name, engine=engine, seed=1)
    second.learn(32)
    disturb()
    first.predict(observations(first))
    first.learn(32, EvalCallback(Monitor(env_for(name)), n_eval_episodes=1, eval_freq=10, deterministic=False))
    np.testing.assert_array_equal(weights(first), weights(alone))
    assert not np.array_equal(weights(second), weights(alone))


def test_learning_leaves_the_global_generators_alone():
    model = small("KLPPO", Noise(action_space=spaces.Box(-1, 1, (1,))), use_sde=True)
    disturb()
    expected = random.random(), np.random.rand(), th.rand(1).item()
    disturb()
    model.learn(16)
    assert (random.random(), np.random.rand(), th.rand(1).item()) == expected


@on_every_engine
def test_a_schedule_never_sees_negative_progress(name, engine):
    seen = []
    model = small(name, engine=engine, learning_rate=lambda progress: seen.append(progress) or 0.01).learn(21)
    assert model.num_timesteps > 21 and min(seen) == 0


def test_going_on_needs_the_same_number_of_envs(tmp_path):
    small("SoftPG").learn(16).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="episodes of 1 envs, got 2"):
        load(tmp_path / "agent", make_vec_env(Noise, 2), force_reset=False)
    assert load(tmp_path / "agent", make_vec_env(Noise, 2)).learn(32).num_timesteps == 32


@pytest.mark.parametrize("name", ["REINFORCE", "SoftPG", "SoftDQN"])
def test_at_the_default_rate_many_short_calls_equal_one_long_one(name):
    whole, pieces = small(name, learning_rate=None).learn(96), small(name, learning_rate=None)
    for _ in range(6):
        pieces.learn(16, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(pieces), weights(whole))
    start = whole.lr_schedule(1)
    for step, fraction in [(50_000, 0.5), (300_000, 0.05)]:
        pieces.num_timesteps = step - 16
        pieces.learn(16, reset_num_timesteps=False)
        assert pieces.policy.optimizer.param_groups[0]["lr"] == pytest.approx(fraction * start)


@pytest.mark.parametrize("seed", [0, None])
def test_two_loads_draw_the_same_numbers_only_if_the_model_is_seeded(seed, tmp_path):
    small("KLPPO", seed=seed).learn(16).save(tmp_path / "agent")
    disturb()
    first, second = (load(tmp_path / "agent").predict(np.zeros((50, 3)))[0] for _ in range(2))
    assert np.array_equal(first, second) == (seed is not None)


def test_an_unseeded_model_resumes(tmp_path):
    def make_model(env):
        disturb()
        env.reset(seed=0)
        return small("SoftDQN", env, seed=None)

    assert_resumes(make_model, Noise, tmp_path)
