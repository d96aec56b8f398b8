"""Masks, priors, `target_entropy` and `munchausen`, from YAML."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_softrl import SoftDQN, load
from sb3_softrl.agent.masks import FINAL_MASK
from sb3_softrl.envs import InfoActionMask
from sb3_softrl.experiments import ExperimentError, evaluate, load_run, resume
from tests.experiments.toys import MODULE, SMALL_DQN, habit, interrupted, quick

MASKED = "env_wrapper: sb3_softrl.envs.InfoActionMask"


@pytest.fixture
def from_yaml(tmp_path):
    def from_yaml(algo, env, *lines, **options):
        (tmp_path / "mine.yml").write_text("\n  ".join([f"{env}:", *lines]))
        return quick(tmp_path, algo, env, conf_file=tmp_path / "mine.yml", **options)

    return from_yaml


def test_the_strict_env_notices_a_forbidden_action(from_yaml):
    with pytest.raises(RuntimeError, match="forbidden action"):
        from_yaml("soft_dqn", "StrictTaxi-v0")


@pytest.mark.parametrize("algo", ["reinforce", "kl_ppo", "soft_dqn"])
@pytest.mark.parametrize(
    ("env", "lines"), [("StrictTaxi-v0", [MASKED]), ("OwnMasks-v0", ["normalize: {norm_reward: no}"])]
)
def test_no_forbidden_action_in_training_or_in_any_evaluation(algo, env, lines, from_yaml):
    run = from_yaml(algo, env, *lines, "n_envs: 2", *(["n_steps: 32"] if algo != "soft_dqn" else []), eval_freq=32)
    assert len(np.load(run.path / "evaluations.npz")["timesteps"]) >= 2
    for options in ({}, {"best": True}, {"deterministic": False}):
        assert len(evaluate(run.path, episodes=3, **options).returns) == 3


@pytest.mark.slow
def test_masks_cross_subprocess_envs(from_yaml):
    run = from_yaml("soft_dqn", "StrictTaxi-v0", MASKED, "n_envs: 2", vec_env="subproc", eval_freq=32)
    assert evaluate(run.path, episodes=2).lengths == (20, 20)


def test_masks_of_a_vec_env_wrapper_reach_every_evaluation(from_yaml):
    run = from_yaml("soft_dqn", "StrictTaxi-v0", f"vec_env_wrapper: {MODULE}.TaxiMasks", eval_freq=64, eval_episodes=1)
    assert evaluate(run.path, episodes=1, deterministic=False).lengths == (20,)


def test_taxi_is_masked_in_a_safe_evaluation(from_yaml):
    run = from_yaml("soft_dqn", "Taxi-v4", MASKED, gym_packages=[])
    result = evaluate(run.path, safe=True, deterministic=False, episodes=2)
    # A step costs 1 and a delivery pays 20. Only a forbidden pickup or drop-off costs 10.
    assert all(total + length in (0, 21) for total, length in zip(result.returns, result.lengths, strict=True))


def test_an_envs_own_masks_are_known_at_its_time_limit(from_yaml):
    env = load_run(from_yaml("soft_dqn", "OwnMasks-v0").path)[1]
    env.reset()
    infos = [env.step([action])[3][0] for action in (0, 1, 0)]
    assert infos[-1][FINAL_MASK].tolist() == [False, True]


def test_a_masked_model_saved_from_python_is_evaluated_with_masks_or_not_at_all(tmp_path):
    SoftDQN("MlpPolicy", InfoActionMask(gym.make("Taxi-v4")), seed=0, **SMALL_DQN).learn(32).save(tmp_path / "taxi")
    assert evaluate(tmp_path / "taxi", env=f"{MODULE}:StrictTaxi-v0", deterministic=False, episodes=2).lengths == (
        20,
        20,
    )
    SoftDQN("MlpPolicy", "OwnMasks-v0", seed=0, **SMALL_DQN).learn(32).save(tmp_path / "own")
    with pytest.raises(ExperimentError, match="trained with action masks, and this env gives none"):
        evaluate(tmp_path / "own", env="Pay-v0")


@pytest.mark.parametrize(("text", "expected"), [("uniform", [0.5, 0.5]), ("[0.9, '0.1']", [0.9, 0.1])])
def test_at_a_high_temperature_the_policy_is_the_prior(text, expected, from_yaml):
    model = load_run(from_yaml("soft_dqn", "CartPole-v1", f"prior: {text}", "temperature: 1e4").path)[0]
    assert model.action_probabilities(np.zeros(4)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("form", ["table", "file", "name", "function"])
def test_a_prior_may_depend_on_the_state(form, tmp_path):
    np.save(tmp_path / "habit.npy", table := habit(np.arange(16)))
    prior = {"table": table, "file": tmp_path / "habit.npy", "name": f"{MODULE}.habit", "function": habit}[form]
    run = interrupted(
        tmp_path, "soft_dqn", {"prior": prior, "temperature": 1e4}, 40, env="FrozenLake-v1", n_timesteps=64
    )
    (tmp_path / "habit.npy").unlink()
    model = load_run(resume(run.path, gym_packages=[MODULE]).path, gym_packages=[MODULE])[0]
    assert model.action_probabilities(np.arange(16)) == pytest.approx(table, abs=1e-3)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (f"{MODULE}.habbit", "prior: .* no class or function 'habbit'; did you mean 'habit'"),
        ("lost.npy", "prior: .*lost.npy: .*No such file"),
        ("lost.zip", "prior must be .*lost.zip does not exist"),
        ([[0.25] * 4] * 15, r"must have the shape \(16, 4\)"),
        ([[0.25] * 4] * 1251, "save it with numpy.save"),
    ],
)
def test_a_prior_that_cannot_be_used_leaves_no_run(prior, message, tmp_path):
    with pytest.raises(ExperimentError, match=message):
        quick(tmp_path, "soft_dqn", "FrozenLake-v1", {"prior": prior})
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("algo", ["kl_ppo", "ppo"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_trained_model_is_a_prior_together_with_its_normaliser(algo, as_folder, from_yaml, tmp_path, monkeypatch):
    old = quick(tmp_path, algo, "CartPole-v1", {"normalize": True, "learning_rate": 0.1})
    monkeypatch.chdir(tmp_path)
    path = (old.path if as_folder else old.model_path).relative_to(tmp_path)
    new = from_yaml("soft_dqn", "CartPole-v1", f"prior: {path}", "temperature: 1e4")

    observation = np.array([0.05, -0.2, 0.05, 0.3], np.float32)
    reference, env = load_run(old.path)

    def probabilities(observation):
        distribution = reference.policy.get_distribution(reference.policy.obs_to_tensor(observation)[0])
        return distribution.distribution.probs.detach().numpy()[0]

    expected = probabilities(env.normalize_obs(observation))
    assert load(new.model_path).action_probabilities(observation) == pytest.approx(expected, abs=1e-3)
    assert probabilities(observation) != pytest.approx(expected, abs=1e-2)


def test_resuming_needs_no_prior_file(tmp_path):
    old = quick(tmp_path / "old")
    run = interrupted(tmp_path, params={"prior": old.model_path, "temperature": 0.1})
    old.model_path.unlink()
    assert (
        type(load_run(resume(run.path, gym_packages=[MODULE]).path, gym_packages=[MODULE])[0].prior).__name__ == "KLPPO"
    )


@pytest.mark.parametrize(("algo", "lines"), [("soft_dqn", []), ("soft_pg", ["n_steps: 8"])])
def test_target_entropy_moves_the_temperature(algo, lines, from_yaml):
    run = from_yaml(algo, "CartPole-v1", "temperature: 1", "target_entropy: '0.1'", *lines, n_timesteps=256)
    model = load_run(run.path)[0]
    assert model.target_entropy == 0.1
    assert model.current_temperature < 1, "a new policy's entropy is near log 2"


def test_munchausen_runs_the_network_at_a_higher_temperature(from_yaml):
    model = load_run(from_yaml("soft_dqn", "CartPole-v1", "munchausen: 0.9", "temperature: 3e-2").path)[0]
    weights = np.exp(model.get_agent().outputs("q", np.ones((1, 4)))[0] / 0.3)
    assert model.action_probabilities(np.ones(4)) == pytest.approx(weights / weights.sum(), abs=1e-5)
