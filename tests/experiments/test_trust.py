"""No command runs or imports anything on a file's word."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl import KLPPO
from sb3_softrl.cli import main
from sb3_softrl.experiments import ExperimentError, evaluate, load_run, resume, sweep
from sb3_softrl.experiments.runs.restoring import SavedModel, normalizer_of
from sb3_softrl.plugins import get_algorithm, list_algorithms
from sb3_softrl.storage.stock_file import load_any
from tests.experiments.test_evaluation import altered
from tests.experiments.toys import MODULE, PLAIN, SMALL, interrupted, quick
from tests.storage.test_safe_loading import Marker

SHOP = f"""
import os
import gymnasium as gym
gym.register("Shop-v0", "{MODULE}:Pay")

def doubled(env):
    return gym.wrappers.TransformObservation(env, lambda x: 2 * x, env.observation_space)
"""


@pytest.fixture
def forget_shop(tmp_path, monkeypatch):
    """`shop.py` lies in the current folder. The function makes this process like a new one."""
    (tmp_path / "shop.py").write_text(SHOP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        sys.modules.pop("shop", None)
        gym.registry.pop("Shop-v0", None)

    yield forget
    forget()


@pytest.mark.parametrize(
    "command",
    [
        "evaluate mine.zip --env Pay-v0 --episodes 1",
        "collect mine.zip --env Pay-v0 --episodes 1 -o played.npz",
        "evaluate mine.zip --data missing.npz",
        "export mine.zip -o mine.txt",
        "train --algo kl_ppo --env Pay-v0 -n 1 -params n_steps:8 --no-progress -i mine.zip",
        "train --algo kl_ppo --env Pay-v0 -n 1 -params n_steps:8 temperature:1 prior:mine.zip --no-progress",
    ],
)
def test_a_models_code_runs_only_with_the_flag(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = KLPPO("MlpPolicy", "Pay-v0", seed=0)
    model.note = [Marker(tmp_path / "marker")]
    model.save("mine")
    assert main(command.split()) == 1 and "--no-safe" in capsys.readouterr().err
    assert not (tmp_path / "marker").exists()
    if "prior" not in command:  # A prior is saved again, and an open file can't be.
        main([*command.split(), "--no-safe"])
        assert (tmp_path / "marker").exists()


def test_a_runs_own_package_is_imported_once_the_user_names_it(forget_shop, tmp_path):
    run = interrupted(tmp_path, params={"env_wrapper": "shop.doubled"}, env="shop:Shop-v0")
    for command in (resume, evaluate):
        forget_shop()
        with pytest.raises(ExperimentError, match=r"names 'shop'.*pass --gym-packages shop .* or --no-safe"):
            command(run.path)
        assert "shop" not in sys.modules
    assert evaluate(resume(run.path, gym_packages=["shop"]).path, gym_packages=["shop"]).timesteps == 256
    forget_shop()
    assert evaluate(run.path, episodes=1, safe=False).mean == 5


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ("env_wrapper: {gymnasium.wrappers.RecordVideo: {video_folder: videos}}", "RecordVideo"),
        ("env_wrapper: shop.os.getcwd", "shop.os.getcwd"),
        ("env_wrapper: stable_baselines3.common.utils.os.getcwd", "os.getcwd"),
        ("env_kwargs: {pay_fn: os.getcwd}", "os.getcwd"),
        ("prior: shop.os.getcwd", "shop.os.getcwd"),
    ],
)
def test_trust_in_a_package_does_not_reach_beyond_it(config, name, forget_shop, tmp_path):
    path = altered(quick(tmp_path), tmp_path / "a.zip", "run/config.yml", config)
    with pytest.raises(ExperimentError, match=f"names '.*{name}', and its files may not run code"):
        evaluate(path, gym_packages=["shop"])


def test_a_sweep_trusts_what_its_own_config_names(forget_shop, tmp_path, started):
    params = SMALL | {"env_wrapper": "shop.doubled", "vec_env_wrapper": "stable_baselines3.common.vec_env.VecMonitor"}
    options = {"hyperparams": params, "conf_file": PLAIN, "n_timesteps": 32, "seeds": 1, "log_folder": tmp_path}
    for episodes in (1, 2):  # The second time, the model is one from an earlier process.
        assert sweep("kl_ppo", "Pay-v0", episodes=episodes, **options)[0].mean_return == 5
    assert len(started) == 2


def test_a_run_of_sb3s_resumes_and_plays_without_unpickling(tmp_path, monkeypatch):
    run = interrupted(tmp_path, "dqn", {"normalize": True, "learning_rate": "lin_0.01"})
    monkeypatch.setattr("cloudpickle.loads", lambda *_: pytest.fail("unpickled"))
    model, _ = load_run(resume(run.path).path)
    assert (type(model), model.replay_buffer.n_envs, model.num_timesteps) == (stable_baselines3.DQN, 1, 256)
    assert model.lr_schedule(0.5) == pytest.approx(0.005)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("algo", [spec.name for spec in list_algorithms() if "sb3_softrl" not in spec.class_path])
def test_every_stock_algorithm_acts_as_it_did(algo, tmp_path):
    cls, observation = get_algorithm(algo).cls, np.float32([0.1, 0.2, 0.3, 0.4])
    env = "CartPole-v1" if algo in ("dqn", "qrdqn", "maskable_ppo") else "Pendulum-v1"
    model = cls(next(iter(cls.policy_aliases)), env, seed=0)
    model.learn(8, **({"use_masking": False} if algo == "maskable_ppo" else {})).save(tmp_path / "model")
    observation = observation[: model.observation_space.shape[0]]
    loaded = load_any(cls, tmp_path / "model", safe=True)
    np.testing.assert_array_equal(*(one.predict(observation, deterministic=True)[0] for one in (model, loaded)))


def test_the_zoos_pickled_normaliser_is_read_without_running_it(tmp_path):
    run = quick(tmp_path, params={"normalize": True})
    path, (_, env) = run.path / "Pay-v0/vecnormalize.pkl", load_run(run.path)
    saved = SavedModel(run.model_path, normalizer=path)
    assert normalizer_of(saved, None, False, True)(env.venv).obs_rms.mean.tolist() == env.obs_rms.mean.tolist()
    env.note = Marker(tmp_path / "marker")
    VecNormalize.save(env, path)
    with pytest.raises(ExperimentError, match=r"vecnormalize\.pkl cannot be opened safely"):
        normalizer_of(saved, None, False, True)
    assert not (tmp_path / "marker").exists()
