import json
import os
import re
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3
import torch as th
from stable_baselines3.common.results_plotter import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_softrl import Dataset
from sb3_softrl.base.callbacks import is_passive
from sb3_softrl.experiments import ExperimentError, Run, evaluate, load_run, resume
from sb3_softrl.experiments.runs import supervision
from sb3_softrl.experiments.runs.folder import claim_folder, exclusive
from sb3_softrl.experiments.runs.logs import read_curves
from sb3_softrl.plugins import get_algorithm, list_algorithms
from tests.experiments.toys import MODULE, PLAIN, ROOT, SPY, interrupted, quick, signal_at, weights


@pytest.mark.parametrize("algo", [spec.name for spec in list_algorithms() if spec.package == "sb3_softrl"])
def test_every_registered_algorithm_trains_resumes_and_evaluates(algo, tmp_path):
    on_policy, off_policy = {"n_steps": 16, "batch_size": 16}, {"learning_starts": 28, "batch_size": 8}
    short = {"n_steps": 8}
    params = {
        **dict.fromkeys(["ppo", "maskable_ppo", "ppo_lstm", "trpo", "kl_ppo", "kl_trpo"], on_policy),
        **dict.fromkeys(
            ["ddpg", "sac", "td3", "tqc", "crossq", "soft_ac", "soft_ql", "dqn", "qrdqn", "soft_dqn"], off_policy
        ),
        **dict.fromkeys(["reinforce", "soft_pg"], short),
        "ars": {"n_delta": 1},
        "inverse_soft_q": {**off_policy, "train_freq": 16},
    }.get(algo, {})
    env = "OwnMasks-v0" if "mask" in algo else "CartPole-v1" if re.search("dqn|inverse", algo) else "Pendulum-v1"
    options = {"env": env, "env_kwargs": {"max_episode_steps": 4}, "n_timesteps": 32, "eval_freq": 16}
    if "inverse" in algo:
        options["data"] = tmp_path / "shown.npz"
        Dataset.collect([0.5, 0.5], env, episodes=3, seed=0).save(options["data"])
    run = interrupted(tmp_path, algo, {**params, "callback": signal_at(3, "SIGTERM", tmp_path)}, **options)
    result = evaluate(resume(run.path).path, episodes=2)
    assert 32 <= result.timesteps <= 40
    assert result.lengths == (4, 4)
    assert type(load_run(run.path, best=True)[0]) is get_algorithm(algo).cls


def test_the_folder_has_the_zoos_layout_and_the_resolved_config(tmp_path):
    run = quick(
        tmp_path,
        "soft_dqn",
        params={"normalize": {"norm_reward": False}},
        n_timesteps=96,
        eval_freq=32,
        save_freq=48,
        save_replay_buffer=True,
    )
    assert run.path == tmp_path / "soft_dqn" / "Pay-v0_1"
    assert {path.relative_to(run.path).as_posix() for path in run.path.rglob("[!.]*.*")} == {
        *("Pay-v0.zip", "best_model.zip", "rl_model_48_steps.zip", "rl_model_96_steps.zip", "replay_buffer.pkl"),
        *("0.monitor.csv", "evaluations.npz", "progress.jsonl"),
        *(f"Pay-v0/{name}" for name in ("config.yml", "args.yml", "command.txt", "run.json", "vecnormalize.pkl")),
    }
    opened = Run.open(run.path)
    assert opened == run
    assert opened.config["n_timesteps"] == opened.args["n_timesteps"] == 96, "-n is recorded"
    assert (opened.config["train_freq"], opened.config["gamma"]) == (16, 0.99), "and so are overrides and defaults"
    versions = json.loads((run.path / "Pay-v0/run.json").read_text())["versions"]
    assert versions["stable_baselines3"] == stable_baselines3.__version__
    assert np.load(run.path / "evaluations.npz")["timesteps"].tolist() == [32, 64, 96]
    assert load_results(str(run.path))["r"].tolist() == [5] * 19


def test_a_run_is_repeated_by_its_own_config_and_recorded_seed(tmp_path):
    first = quick(tmp_path, env="CartPole-v1", seed=None, params={"learning_rate": "lin_0.01"}, n_timesteps=96)
    config = first.path / "CartPole-v1/config.yml"
    again, other = (
        quick(tmp_path, env="CartPole-v1", conf_file=config, n_timesteps=None, seed=seed, eval_freq=32)
        for seed in (first.seed, first.seed + 1)
    )
    assert np.array_equal(weights(first.path), weights(again.path)), "evaluating changes nothing either"
    assert not np.array_equal(weights(first.path), weights(other.path))


def test_env_kwargs_of_the_config_reach_the_evaluation_env(tmp_path):
    (tmp_path / "pay.yml").write_text("Pay-v0:\n  env_kwargs:\n    pay: 7\n")
    run = quick(tmp_path, conf_file=tmp_path / "pay.yml", eval_freq=32)
    assert set(np.load(run.path / "evaluations.npz")["results"].flat) == {35}
    assert evaluate(run.path).mean == 35


@pytest.mark.parametrize(
    ("algo", "name"), [("kl_ppo", "SIGINT"), ("ppo", "SIGTERM"), ("soft_dqn", "SIGTERM"), ("dqn", "SIGINT")]
)
def test_resuming_carries_everything_on(algo, name, tmp_path, notes):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    params = {"gamma": 0.5, "learning_rate": "lin_0.01", "normalize": {"norm_reward": False}}
    run = interrupted(tmp_path, algo, params, name=name, eval_freq=64)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert not run.finished
    saved = weights(run.path)
    resume(run.path)

    stop = 112 if "dqn" in algo else 128  # the end of the rollout under way
    _, start, end = notes
    assert (start["step"], end["step"]) == (stop, 256)
    assert start["gamma"] == 0.5
    assert np.array_equal(start["weights"], saved)
    assert (start["seen"], end["seen"]) == (stop + 2, 256 + 2), "every step, and two resets"
    assert (start["stored"], end["stored"]) == ((stop, 256) if "dqn" in algo else (None, None))
    steps, rates = read_curves(run.path)["train/learning_rate"]
    assert steps[-1] == 256 and steps[0] < stop
    # A logged rate is that of the last update, at most one rollout earlier.
    assert np.all((rates >= 0.01 * (1 - steps / 256) - 1e-9) & (rates <= 0.01 * (1 - (steps - 32) / 256) + 1e-9))
    assert np.load(run.path / "evaluations.npz")["timesteps"].tolist() == [64, 128, 192, 256]
    assert len(load_results(str(run.path))) == stop // 5 + (256 - stop) // 5
    assert not list(run.path.glob("checkpoint*"))


def test_resuming_keeps_the_schedule_of_the_temperature_and_the_adapted_kl_coef(tmp_path, notes):
    resume(interrupted(tmp_path, params={"temperature": "lin_0.4", "kl_target": 10.0}).path)
    assert notes[1]["temperature"] == pytest.approx(0.2)
    assert notes[1]["kl_coef"] == 1 / 2**4, "halved after each of four rollouts"


@pytest.mark.parametrize("algo", ["kl_ppo", "soft_dqn"])
def test_stacked_pictures_train_resume_and_evaluate(algo, tmp_path):
    params = {"policy": "CnnPolicy", "frame_stack": 3, "n_envs": 2}
    run = resume(interrupted(tmp_path, algo, params, step=40, env="Screen-v0", n_timesteps=128, eval_freq=64).path)
    assert load_run(run.path)[1].reset().shape == (1, 3, 36, 36)
    assert evaluate(run.path, episodes=1, best=True).mean == 5


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("algo", ["soft_dqn", "dqn"])
def test_hindsight_replay_resumes_and_evaluates(algo, tmp_path):
    params = {"policy": "MlpPolicy", "replay_buffer_class": "HerReplayBuffer"}
    run = resume(interrupted(tmp_path, algo, params, env="Bits-v0").path)
    assert evaluate(run.path, episodes=1).timesteps == 256


@pytest.mark.parametrize("algo", ["kl_ppo", "ppo"])
def test_a_normaliser_of_rewards_alone_resumes_and_evaluates(algo, tmp_path):
    params = {"normalize": {"norm_obs": False}, "callback": signal_at(100, "SIGTERM", tmp_path)}
    run = resume(interrupted(tmp_path, algo, params, eval_freq=64).path)
    assert load_run(run.path)[1].ret_rms.count == pytest.approx(256, abs=0.01)
    assert evaluate(run.path, best=True).mean == 5


def test_a_stop_does_not_wait_for_a_long_rollout_or_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "GRACE_SECONDS", 0.0)
    run = interrupted(tmp_path, params={"n_steps": 10**6}, n_timesteps=10**6, eval_freq=101, eval_episodes=10**6)
    assert 100 <= evaluate(run.path, episodes=1).timesteps < 10**6


@pytest.fixture
def hangup():
    """Set how SIGHUP is handled, for this test only."""
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize(("printing", "step"), [([], 128), ([f"{MODULE}.PrintToClosedTerminal"], 101)])
def test_a_closed_terminal_writes_a_checkpoint(printing, step, tmp_path, hangup):
    hangup(lambda *_: None)
    run = interrupted(tmp_path, params={"callback": [signal_at(100, "SIGHUP", tmp_path), *printing]}, name="SIGHUP")
    assert evaluate(run.path, episodes=1).timesteps == step


def test_under_nohup_a_closed_terminal_changes_nothing(tmp_path, hangup):
    hangup(signal.SIG_IGN)
    assert quick(tmp_path, params={"callback": signal_at(10, "SIGHUP", tmp_path)}).finished


@pytest.mark.parametrize("algo", ["kl_ppo", "soft_dqn"])
def test_a_nan_reward_leaves_a_checkpoint_that_resumes(algo, tmp_path):
    params = {"env_wrapper": {f"{MODULE}.NanReward": {"at": 100}}, "normalize": {"norm_reward": algo == "kl_ppo"}}
    with pytest.raises(FloatingPointError, match=r"is nan.*The model of step 100 is in .*checkpoint\.zip"):
        quick(tmp_path, algo, params=params, n_timesteps=128)
    run = resume(tmp_path / algo / "Pay-v0_1")
    assert run.finished and np.isfinite(weights(run.path)).all()


def test_spoilt_weights_do_not_replace_the_last_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="The model of step 96 is in"):
        quick(tmp_path, params={"callback": {f"{MODULE}.SpoilWeights": {"step": 140}}}, n_timesteps=256, save_freq=100)
    assert np.isfinite(weights(tmp_path / "kl_ppo/Pay-v0_1")).all()


@pytest.mark.parametrize("algo", ["reinforce", "soft_pg", "soft_dqn"])
@pytest.mark.parametrize("given", [{}, {"learning_rate": None}])
def test_the_default_decay_of_the_learning_rate_survives_resuming_and_repeating(algo, given, tmp_path):
    params = {**given, **({} if algo == "soft_dqn" else {"n_steps": 20})}
    run = resume(interrupted(tmp_path, algo, params).path)
    again = quick(tmp_path, algo, conf_file=run.path / "Pay-v0/config.yml", n_timesteps=None)
    assert Run.open(again.path).config == run.config
    for folder in (run.path, again.path):
        model = load_run(folder)[0]
        rate = model.policy.optimizer.param_groups[0]["lr"]
        assert model.learning_rate is None
        assert rate / model.lr_schedule(1) == pytest.approx(1 - model.num_timesteps / 100_000, abs=2e-4)


def test_a_normalising_env_wrapper_is_warned_of_in_training_and_evaluation(tmp_path, caplog):
    run = quick(tmp_path, params={"env_wrapper": "gymnasium.wrappers.NormalizeObservation"}, eval_freq=32)
    assert caplog.text.count("use the key 'normalize'") == 1
    evaluate(run.path, episodes=1)
    assert caplog.text.count("statistics of NormalizeObservation are not saved") == 2


def test_a_signal_in_the_last_rollout_lets_the_run_finish(tmp_path):
    assert quick(tmp_path, params={"callback": signal_at(60, "SIGTERM", tmp_path)}).finished


def test_checkpoints_are_also_taken_by_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "CHECKPOINT_SECONDS", 0.0)
    steps = []
    monkeypatch.setattr(supervision, "save_checkpoint", lambda model, *_: steps.append(model.num_timesteps))
    quick(tmp_path, n_timesteps=96)
    assert steps == [0, 32, 64]


def command(tmp_path, algo, callback, *options):
    return [
        *(sys.executable, "-m", "sb3_softrl", "train", "--algo", algo, "--env", f"{MODULE}:Pay-v0", "-n", "640"),
        *("-f", tmp_path, "-conf", PLAIN, "--eval-freq", "128", *options, f"callback:{[SPY, callback]}"),
    ]


@pytest.mark.parametrize("really", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sigkill_loses_at_most_one_interval(really, tmp_path, notes):
    if really:
        options = ("--save-freq", "100", "-params", "train_freq:16", "learning_starts:32", "gradient_steps:1")
        killed = subprocess.run(command(tmp_path, "soft_dqn", signal_at(390, "SIGKILL", tmp_path), *options), cwd=ROOT)
        assert killed.returncode == -signal.SIGKILL
        folder = tmp_path / "soft_dqn/Pay-v0_1"
    else:
        folder = tmp_path / "killed"
        params = {"callback": [SPY, {f"{MODULE}.CopyFolder": {"step": 390, "target": folder}}]}
        quick(tmp_path, "soft_dqn", params=params, n_timesteps=640, eval_freq=128, save_freq=100)
        notes.clear()
    (folder / ".0123.partial").write_text("half a file")
    resume(folder)
    start, end = notes
    assert 290 <= start["step"] == start["stored"] < 390
    assert end["step"] == end["stored"] == 640
    assert np.all(np.diff([json.loads(line)["timesteps"] for line in (folder / "progress.jsonl").open()]) >= 0)
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [128, 256, 384, 512, 640]
    assert len(load_results(str(folder))) == start["step"] // 5 + (640 - start["step"]) // 5
    assert not list(folder.glob(".*.partial"))


@pytest.mark.slow
def test_ctrl_c_reaches_subprocess_envs_too_and_still_writes_a_checkpoint(tmp_path):
    callback = signal_at(100, "SIGINT", tmp_path, group=True)
    words = command(tmp_path, "kl_ppo", callback, "--vec-env", "subproc", "-params", "n_steps:64", "n_epochs:1")
    stopped = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, start_new_session=True, timeout=300)
    assert stopped.returncode == 130, stopped.stderr
    assert f"softrl train --resume {tmp_path / 'kl_ppo/Pay-v0_1'}" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert 100 <= evaluate(tmp_path / "kl_ppo/Pay-v0_1", episodes=1).timesteps <= 128


def test_a_run_without_a_checkpoint_starts_again_and_a_finished_one_is_left_alone(tmp_path):
    run = quick(tmp_path, env="CartPole-v1")
    expected, episodes = weights(run.path), len(load_results(str(run.path)))
    run.model_path.unlink()
    resume(run.path)
    assert np.array_equal(weights(run.path), expected)
    assert len(load_results(str(run.path))) == episodes
    written = run.model_path.stat().st_mtime_ns
    assert resume(run.path).model_path.stat().st_mtime_ns == written


def test_a_folder_can_be_moved_before_it_is_resumed(tmp_path):
    moved = interrupted(tmp_path, "soft_dqn").path.rename(tmp_path / "else [where] é")
    assert evaluate(resume(moved).path, episodes=1).timesteps == 256


@pytest.mark.parametrize("algo", ["soft_dqn", "dqn"])
def test_a_damaged_replay_buffer_is_a_clear_error_and_the_checkpoint_stays(algo, tmp_path):
    run = interrupted(tmp_path, algo)
    (buffer,) = run.path.glob("checkpoint*.pkl")
    os.truncate(buffer, 100)
    with pytest.raises(ExperimentError, match=buffer.name):
        resume(run.path)
    assert evaluate(run.path, episodes=1).timesteps == 112


def test_a_run_that_is_being_trained_cannot_be_resumed(tmp_path):
    run = interrupted(tmp_path)
    with exclusive(run.path), pytest.raises(ExperimentError, match="being trained by another process"):
        resume(run.path)


def test_runs_started_at_once_get_different_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "iterdir", lambda self: iter([]))  # each looks before any other has made its folder
    with ThreadPoolExecutor(8) as pool:
        names = [path.name for path in pool.map(lambda _: claim_folder(tmp_path, "Env-v0"), range(20))]
    assert sorted(names) == sorted(f"Env-v0_{number}" for number in range(1, 21))


@pytest.mark.parametrize("algo", ["soft_dqn", "dqn"])
def test_a_trained_agent_gives_a_new_run_its_weights_buffer_and_normaliser(algo, tmp_path, notes):
    normalize = {"normalize": {"norm_reward": False}}
    first = quick(tmp_path, algo, params={**normalize, "policy_kwargs": {"net_arch": [5]}}, save_replay_buffer=True)
    second = quick(tmp_path, algo, params={**normalize, "callback": SPY, "gamma": 0.5}, trained_agent=first.model_path)
    assert second.path.name == "Pay-v0_2"
    assert np.array_equal(notes[0]["weights"], weights(first.path))
    assert [notes[0][key] for key in ("step", "stored", "seen", "gamma")] == [0, 64, 66, 0.5]
    with pytest.raises(ExperimentError, match="with a normaliser, unlike this config"):
        quick(tmp_path, algo, trained_agent=first.path)
    with pytest.raises(ExperimentError, match="and kl_ppo is KLPPO"):
        quick(tmp_path, params=normalize, trained_agent=first.path)


def test_tensorboard_gets_one_run_across_a_resume(tmp_path):
    resume(interrupted(tmp_path, tensorboard_log=tmp_path / "board").path)
    (folder,) = (tmp_path / "board/Pay-v0").iterdir()
    events = EventAccumulator(str(folder)).Reload().Scalars("rollout/ep_rew_mean")
    assert {event.step for event in events} == set(range(32, 257, 32))


def test_num_threads_holds_for_the_run_only(tmp_path, notes):
    before = th.get_num_threads()
    quick(tmp_path, params={"callback": SPY}, num_threads=before + 1)
    assert (notes[0]["threads"], th.get_num_threads()) == (before + 1, before)


@pytest.mark.slow
def test_short_rollouts_are_not_all_logged(tmp_path):
    run = quick(tmp_path, "soft_pg", params={"n_steps": 2, "n_envs": 1, "autoscale": False}, n_timesteps=2000)
    assert np.unique(np.diff(read_curves(run.path)["train/entropy"][0])).tolist() == [4]


@pytest.mark.parametrize(("interval", "steps"), [(-1, [32, 64, 96, 128]), (2, [64, 128]), (-2, [128])])
def test_log_interval_counts_rollouts(interval, steps, tmp_path):
    run = quick(tmp_path, n_timesteps=128, log_interval=interval)
    assert read_curves(run.path)["rollout/ep_rew_mean"][0].tolist() == steps


def test_the_evaluation_envs_have_their_own_number_and_arguments(tmp_path, monkeypatch):
    sizes, play = [], supervision.play
    monkeypatch.setattr(
        supervision, "play", lambda model, env, *rest: sizes.append(env.num_envs) or play(model, env, *rest)
    )
    options = {"env_kwargs": {"pay": 2, "max_episode_steps": 3}, "eval_env_kwargs": {"pay": 7}}
    run = quick(tmp_path, eval_freq=64, n_eval_envs=3, eval_episodes=4, **options)
    assert sizes == [3]
    assert np.load(run.path / "evaluations.npz")["results"].tolist() == [[35] * 4], "as in the zoo, they replace"
    assert evaluate(run.path, episodes=1).mean == 6


def test_uuid_ends_the_folders_name(tmp_path):
    name, _, ending = quick(tmp_path, uuid=True).path.name.rpartition("_")
    assert (name, uuid.UUID(ending).version) == ("Pay-v0_1", 4)


def test_supervision_keeps_the_fast_collector():
    assert is_passive(supervision.Supervisor.__new__(supervision.Supervisor))
