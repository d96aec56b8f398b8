import json
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image
from stable_baselines3.common.results_plotter import load_results

from sb3_softrl import KLPPO, load
from sb3_softrl.experiments import Evaluation, ExperimentError, Run, evaluate, load_run, plot, report, resume
from sb3_softrl.experiments.runs import episodes, restoring
from sb3_softrl.experiments.runs.logs import read_curves
from tests.experiments.toys import quick

FORMAT_1 = Path(__file__).with_name("run_format_1")


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return quick(tmp_path_factory.mktemp("logs"), env="CartPole-v1", gym_packages=[], eval_freq=32)


def test_the_interval_is_students():
    result = Evaluation(Path(), "Env-v0", 0, True, 0, (1.0, 2.0, 3.0, 6.0), (1,) * 4)
    margin = 3.182446 * np.sqrt(14 / 3) / 2  # t(0.975, 3 degrees of freedom) from a table
    assert result.confidence_interval == pytest.approx((3 - margin, 3 + margin))
    assert "mean return -0.000254 " in str(Evaluation(Path(), "Env-v0", 0, True, 0, (-2.54e-4,), (1,)))
    assert str(result) == "Env-v0: mean return 3.00 (95% CI -0.44 to 6.44, 4 episodes, deterministic actions)"
    assert Evaluation(Path(), "Env-v0", 0, True, 0, (1.0,), (1,)).to_dict()["confidence_interval"] is None


def test_returns_equal_those_of_a_plain_loop(cartpole):
    model, env, expected = load(cartpole.model_path), gym.make("CartPole-v1"), []
    for seed in (5, None, None):
        observation, done = env.reset(seed=seed)[0], False
        expected.append(0)
        while not done:
            observation, reward, done, *_ = env.step(model.predict(observation, deterministic=True)[0])
            expected[-1] += reward
    assert evaluate(cartpole.path, episodes=3, seed=5).returns == tuple(expected)


def test_sampling_is_seeded_and_differs_from_the_mode(cartpole):
    first, again, other = (evaluate(cartpole.path, deterministic=False, seed=seed).returns for seed in (0, 0, 1))
    assert first == again != other
    assert first != evaluate(cartpole.path).returns


@pytest.mark.parametrize("algo", ["kl_ppo", "ppo"])
def test_each_model_comes_with_the_normaliser_of_its_own_step(algo, tmp_path):
    run = quick(tmp_path, algo, params={"normalize": True}, n_timesteps=128, eval_freq=32, save_freq=96)
    alone = shutil.copy(run.path / "best_model.zip", tmp_path)
    # Every evaluation ties, so the first is the best. By step n the observations were 0, 1, ..., n.
    for path, best, step in [
        (run.path, True, 32),
        (alone, False, 32),
        (run.path / "rl_model_96_steps", False, 96),
        (run.path, False, 128),
    ]:
        model, env = load_run(path, best=best)
        env.reset()
        assert env.step([0])[1] == 1, "rewards stay raw"
        assert model.num_timesteps == step
        assert env.obs_rms.mean == pytest.approx(step / 2, rel=1e-4)


def test_env_kwargs_can_be_changed(tmp_path):
    assert evaluate(quick(tmp_path, env_kwargs={"pay": 2}).path, env_kwargs={"pay": 3}).mean == 15


def test_a_model_saved_from_python_needs_an_env(tmp_path, cartpole):
    KLPPO("MlpPolicy", "CartPole-v1", seed=0).save(tmp_path / "mine")
    with pytest.raises(ExperimentError, match="pass --env"):
        evaluate(tmp_path / "mine.zip")
    assert len(evaluate(tmp_path / "mine.zip", env="CartPole-v1", episodes=2).returns) == 2
    with pytest.raises(ExperimentError, match="spaces do not match"):
        evaluate(cartpole.path, env="Acrobot-v1")


def test_an_env_without_a_time_limit_gets_one(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(episodes, "MAX_EPISODE_STEPS", 7)
    assert evaluate(quick(tmp_path, env="CliffWalking-v1").path, episodes=2).lengths == (7, 7)
    assert "2 of 2 evaluation episodes were cut at 7 steps" in caplog.text


def test_an_episode_that_a_wrapper_ends_is_counted(tmp_path):
    run = quick(tmp_path, params={"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 4}}})
    assert load_results(str(run.path))["r"].tolist() == [4] * 16
    assert evaluate(run.path, episodes=2).returns == (4, 4)


def test_what_is_not_a_model_is_a_clear_error(tmp_path, cartpole):
    (tmp_path / "cut.zip").write_bytes(cartpole.model_path.read_bytes()[:1000])
    for path, options, message in [
        (tmp_path / "nothing", {}, "does not exist"),
        (tmp_path / "cut.zip", {}, "not a whole model file"),
        (cartpole.path.parent, {}, "not a run folder; did you mean .*CartPole-v1_1"),
        (cartpole.model_path, {"best": True}, "not a folder"),
        (quick(tmp_path).path, {"best": True}, "has no best_model.zip"),
        (cartpole.path, {"episodes": 0}, "episodes must be"),
        (cartpole.path, {"video": tmp_path / "a.txt"}, "must end in .mp4"),
        (quick(tmp_path).path, {"video": tmp_path / "a.mp4"}, "render"),
    ]:
        with pytest.raises(ExperimentError, match=message):
            evaluate(path, **options)


def test_safe_gives_the_same_result_and_unpickles_nothing(tmp_path, monkeypatch):
    params = {"normalize": True, "learning_rate": "lin_0.01", "env_wrapper": "gymnasium.wrappers.TimeAwareObservation"}
    run = quick(tmp_path, env="CartPole-v1", params=params, gym_packages=[])
    expected = evaluate(run.path, episodes=3, safe=False)
    for name in ("pickle.loads", "pickle.load", "cloudpickle.loads"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("unpickled"))
    assert evaluate(run.path, episodes=3, safe=True) == expected


def altered(run, target, name, content, compression=zipfile.ZIP_DEFLATED):
    """A copy of the run's model with one member replaced."""
    with zipfile.ZipFile(run.model_path) as old, zipfile.ZipFile(target, "w") as new:
        for member in old.namelist():
            new.writestr(member, *((content, compression) if member == name else (old.read(member),)))
    return target


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("frame_stack: 1e9", "frame_stack is 1,000,000,000"),
        ("frame_stack: 5000", "--no-safe: frame_stack is 5,000"),
        ("vec_env_wrapper: {stable_baselines3.common.vec_env.VecFrameStack: {n_stack: '1e3'}}", "n_stack is 1,000"),
        ("env_wrapper: [&a {gymnasium.wrappers.FrameStackObservation: 'dict(stack_size=9)'}, *a, *a]", "size is 729"),
        ("env_wrapper: {stable_baselines3.common.atari_wrappers.AtariWrapper: {screen_size: 9999}}", "screen_size"),
        ("env_wrapper: [&a gymnasium.wrappers.ClipAction" + ", *a" * 99 + "]", "number of wrappers is 100"),
        ("env_kwargs: {max_episode_steps: 1e12}", "max_episode_steps=.*pass it in --env-kwargs"),
    ],
    ids=lambda value: value[:12],
)
def test_safe_refuses_the_sizes_of_a_files_config_before_it_builds_anything(
    config, message, cartpole, tmp_path, monkeypatch
):
    monkeypatch.setattr(restoring, "load_model", lambda *_: pytest.fail("loaded"))
    with pytest.raises(ExperimentError, match=message):
        evaluate(altered(cartpole, tmp_path / "a.zip", "run/config.yml", config), safe=True)


def test_a_large_argument_is_trusted_once_the_user_repeats_it(cartpole, tmp_path):
    path = altered(cartpole, tmp_path / "a.zip", "run/config.yml", "env_kwargs: {max_episode_steps: 1e12}")
    assert (
        evaluate(path, safe=True, env_kwargs={"max_episode_steps": 10**12}).returns
        == evaluate(path, safe=False).returns
    )


@pytest.mark.parametrize(
    ("name", "content", "compression", "message"),
    [
        ("run/state.json", " " * 2**24, zipfile.ZIP_DEFLATED, "unpacks to more than"),
        ("run/config.yml", "a: 1", zipfile.ZIP_BZIP2, "compressed in an unknown way"),
        ("run/state.json", '{"format_version": 1, "algo": 3}', zipfile.ZIP_STORED, "no valid 'algo'"),
        ("run/config.yml", "", zipfile.ZIP_STORED, "empty"),
    ],
    ids=["size", "bzip2", "type", "empty"],
)
def test_a_bad_member_is_a_clear_error(name, content, compression, message, cartpole, tmp_path):
    with pytest.raises(ExperimentError, match=rf"a\.zip.*{message}"):
        evaluate(altered(cartpole, tmp_path / "a.zip", name, content, compression))


@pytest.mark.parametrize("name", ["CartPole-v1.zip", "evaluations.npz"])
def test_any_flipped_bit_in_a_zips_index_is_harmless_or_a_clear_error(name, cartpole, tmp_path):
    content, errors = (cartpole.path / name).read_bytes(), 0
    read = (lambda: restoring.find_model(tmp_path / name)) if name.endswith("zip") else lambda: read_curves(tmp_path)
    for position in range(content.rindex(b"PK\x01\x02"), len(content)):
        for bit in (1, 16):
            (tmp_path / name).write_bytes(
                content[:position] + bytes([content[position] ^ bit]) + content[position + 1 :]
            )
            try:
                read()
            except ExperimentError as error:
                assert name in str(error)
                errors += 1
    assert errors > 20


@pytest.mark.parametrize("name", ["-a film.mp4", "film.webm", "film.gif"])
def test_a_video_has_a_frame_for_each_step(name, cartpole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = evaluate(cartpole.path, episodes=1, video=name)
    path = tmp_path / name
    frames = Image.open(path).n_frames if name.endswith("gif") else len(list(imageio_ffmpeg.read_frames(path))) - 1
    assert frames == result.lengths[0]
    assert list(tmp_path.iterdir()) == [path]


def test_a_folder_of_format_1_opens_evaluates_plots_and_resumes(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    run = Run.open(folder)
    assert (run.format_version, run.algo, run.env_id, run.seed, run.finished) == (1, "kl_ppo", "CartPole-v1", 1, False)
    for safe in (False, True):
        model, env = load_run(folder, best=True, safe=safe)
        state = json.loads(zipfile.ZipFile(folder / "best_model.zip").read("run/state.json"))
        assert env.obs_rms.mean.tolist() == state["normalizer"]["observations"][""]["mean"]
        assert model.num_timesteps == 64
    # The best model still earns what it did in training, whose evaluation env had the seed 1 + n_envs.
    recorded = np.load(folder / "evaluations.npz")["results"][0]
    assert evaluate(folder, best=True, seed=2, episodes=len(recorded)).returns == tuple(recorded)
    assert plot(folder).exists()
    assert evaluate(resume(folder).path).timesteps == 192
    assert "| CartPole-v1 | kl_ppo" in report(folder).read_text()


def test_a_folder_of_a_later_format_is_refused(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run")
    (folder / "CartPole-v1/run.json").write_text('{"format_version": 2}')
    with pytest.raises(ExperimentError, match=r"run format 2.*upgrade"):
        evaluate(folder)
