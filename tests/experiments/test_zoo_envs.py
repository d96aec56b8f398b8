import sys

import gymnasium as gym
import pytest

from sb3_softrl.experiments import ExperimentError, errors, evaluate, train
from sb3_softrl.experiments.config import zoo_envs
from sb3_softrl.experiments.config.environments import find_env
from tests.experiments.toys import MODULE, quick


@pytest.mark.parametrize(("name", "kept"), [("CartPole-v1", [1, 0, 1, 0]), ("Pendulum-v1", [1, 1, 0])])
def test_an_env_without_velocity_is_the_plain_one_with_zeros(name, kept):
    plain, hidden = gym.make(name), gym.make(find_env(name.replace("-v", "NoVel-v")))
    assert hidden.reset(seed=0)[0].tolist() == (plain.reset(seed=0)[0] * kept).tolist()
    plain.action_space.seed(0)
    action = plain.action_space.sample()
    assert hidden.step(action)[0].tolist() == (plain.step(action)[0] * kept).tolist()
    assert hidden.spec.max_episode_steps == plain.spec.max_episode_steps
    assert "rl_zoo3" not in sys.modules


def test_the_zoos_packages_are_imported_for_an_unknown_env(tmp_path, monkeypatch):
    (tmp_path / "arcade.py").write_text(f"import gymnasium\ngymnasium.register('Arcade-v0', '{MODULE}:Pay')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(zoo_envs, "PACKAGES", ("not_installed", "arcade"))

    def forget():
        del gym.registry["Arcade-v0"], sys.modules["arcade"]

    run = quick(tmp_path, env="Arcade-v0", gym_packages=[])
    forget()
    assert evaluate(run.path, episodes=1).mean == 5
    forget()


@pytest.mark.parametrize(("env", "simulator"), [("LunarLander-v3", "Box2D"), ("Hopper-v5", "mujoco")])
def test_without_its_simulator_an_env_names_the_extra(env, simulator, tmp_path, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    with pytest.raises(ExperimentError, match=rf"needs {simulator},.*\[envs\]"):
        train("kl_ppo", env, log_folder=tmp_path)
    assert not list(tmp_path.rglob("*.*"))
