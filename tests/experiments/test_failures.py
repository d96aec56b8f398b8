"""Whatever stops a run, its last sound model is left, and the error is about what failed."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
import traceback
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import psutil
import pytest

from sb3_softrl.cli import main
from sb3_softrl.experiments import ExperimentError, TrainingInterrupted, evaluate, load_run, resume, train
from sb3_softrl.experiments.runs import checkpoints, stopping, supervision
from sb3_softrl.experiments.runs.logs import read_curves
from sb3_softrl.experiments.runs.model_files import read_state
from tests.experiments.toys import MODULE, PLAIN, ROOT, SPY, Pay, interrupted, misbehave, quick, weights


def faulty(folder, algo="kl_ppo", n_timesteps=256, params=None, **fault):
    return quick(folder, algo, "Faulty-v0", params, n_timesteps=n_timesteps, env_kwargs=fault)


def saved_step(folder):
    (path,) = folder.glob("*/*/checkpoint.zip")
    return read_state(path)["timesteps"]


def functions(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize(
    ("algo", "kind"),
    [
        ("kl_ppo", RuntimeError),
        ("soft_dqn", ValueError),
        ("ppo", MemoryError),
        ("dqn", SystemExit),
        ("kl_ppo", EOFError),
    ],
)
def test_an_error_of_the_env_is_passed_on_and_leaves_a_run_that_resumes(algo, kind, tmp_path, caplog):
    with pytest.raises(kind, match="simulator lost") as raised:
        faulty(tmp_path, algo, 160, how=kind.__name__)
    assert raised.type is kind and "misbehave" in functions(raised.value)
    folder = tmp_path / algo / "Faulty-v0_1"
    assert saved_step(tmp_path) in (100, 101), "a collector may count the step that failed"
    assert f"The model of step {saved_step(tmp_path)} is in {folder / 'checkpoint.zip'}" in caplog.text
    assert resume(folder).finished


@pytest.mark.parametrize(
    ("hook", "at", "step"),
    [("_on_step", 40, 40), ("_on_rollout_start", 1, 32), ("_on_rollout_end", 40, 64), ("_on_training_end", 0, 64)],
)
def test_an_error_of_a_callback_leaves_every_update(hook, at, step, tmp_path):
    with pytest.raises(KeyError):
        quick(tmp_path, params={"callback": {f"{MODULE}.FaultyCallback": {"where": hook, "step": at}}})
    learned = quick(tmp_path / "whole", n_timesteps=64 if hook == "_on_training_end" else 32)
    assert saved_step(tmp_path) == step
    assert np.array_equal(weights(tmp_path / "kl_ppo/Pay-v0_1"), weights(learned.path))


def test_an_error_in_the_last_evaluation_leaves_the_whole_training(tmp_path):
    with pytest.raises(RuntimeError, match="simulator lost"):
        quick(tmp_path, env="Faulty-v0", eval_freq=1000, eval_env_kwargs={"at": 0})
    assert saved_step(tmp_path) == 64


def test_a_resumed_run_that_fails_at_once_keeps_and_names_its_checkpoint(tmp_path, monkeypatch, caplog):
    run = interrupted(tmp_path)
    monkeypatch.setattr(Pay, "step", lambda *_: misbehave("OSError"))
    caplog.clear()
    with pytest.raises(OSError, match="simulator lost"):
        resume(run.path)
    assert "The model of step 128 is in" in caplog.text and saved_step(tmp_path) == 128


def test_spoilt_weights_of_sb3s_own_class_do_not_replace_the_checkpoint(tmp_path, caplog):
    params = {"callback": {f"{MODULE}.SpoilWeights": {"step": 140}}}
    with pytest.raises(ValueError, match="nan"):
        quick(tmp_path, "ppo", params=params, n_timesteps=256, save_freq=100)
    assert "The model of step 96 is in" in caplog.text
    assert np.isfinite(weights(tmp_path / "ppo/Pay-v0_1")).all()


def test_an_env_that_fails_to_close_does_not_fail_a_finished_run(tmp_path, caplog):
    assert faulty(tmp_path, n_timesteps=64, where="close", at=0).finished
    assert "Closing the env failed: RuntimeError: simulator lost" in caplog.text


@pytest.fixture
def impatient(monkeypatch):
    """Interrupt a hung run soon. If that fails, fail the test, and don't end the process that runs the tests."""
    outlasts = stopping.StopRequest._outlasts_patience
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(stopping.StopRequest, "_outlasts_patience", lambda self: next(first, False) and outlasts(self))
    first = iter([True])


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("name", "where"), [("SIGTERM", "step"), ("SIGINT", "step"), ("SIGUSR1", "reset"), ("twice", "step")]
)
def test_a_signal_stops_a_hung_env(name, where, tmp_path):
    with pytest.raises(TrainingInterrupted) as stop:
        faulty(tmp_path, how=name, where=where, at=70)
    assert stop.value.signal_number == getattr(signal, name, signal.SIGINT)
    assert saved_step(tmp_path) in ((70, 71) if where == "step" else (69, 70))


@pytest.mark.usefixtures("impatient")
def test_a_signal_stops_a_hung_evaluation(tmp_path):
    with pytest.raises(TrainingInterrupted):
        quick(tmp_path, env="Faulty-v0", eval_freq=50, eval_env_kwargs={"how": "SIGTERM", "at": 2})
    assert saved_step(tmp_path) == 50


def test_a_run_that_swallows_the_interruption_is_saved_by_another_thread(tmp_path, monkeypatch, caplog):
    statuses, step = [], Pay.step

    def retry_for_ever(env, action):
        if env.total == 40 and not statuses:
            signal.raise_signal(signal.SIGTERM)
            while not statuses:
                try:
                    time.sleep(0.01)
                except BaseException:
                    continue
            raise SystemExit
        return step(env, action)

    monkeypatch.setattr(Pay, "step", retry_for_ever)
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(os, "_exit", lambda status: statuses.append((status, len(list(tmp_path.glob("*/*/*.zip"))))))
    with pytest.raises(SystemExit):
        quick(tmp_path)
    assert statuses == [(143, 1)] and "does not respond. The model of step" in caplog.text


@pytest.mark.usefixtures("impatient")
def test_a_slow_checkpoint_is_not_taken_for_a_hang(tmp_path, monkeypatch):
    save = supervision.save_checkpoint
    monkeypatch.setattr(supervision, "save_checkpoint", lambda *arguments: (time.sleep(0.3), save(*arguments)))
    interrupted(tmp_path, step=127)
    assert saved_step(tmp_path) == 128


def test_a_signal_to_a_process_that_the_env_forked_does_not_stop_the_run(tmp_path, monkeypatch):
    step, statuses = Pay.step, []

    def fork_a_helper(env, action):
        if env.total == 10:
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        return step(env, action)

    monkeypatch.setattr(Pay, "step", fork_a_helper)
    assert quick(tmp_path, n_timesteps=128).finished and statuses == [-signal.SIGTERM]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "vec_env", "status", "message"),
    [
        ("deadlock", "dummy", 143, "does not respond"),
        ("hang", "subproc", 143, "stopped by SIGTERM"),
        ("die", "subproc", 1, "a process of Faulty-v0 has died"),
        ("ValueError", "subproc", 1, "simulator lost"),
    ],
)
def test_the_command_outlives_compiled_code_and_worker_processes(how, vec_env, status, message, tmp_path):
    script = "import os, sys; os.environ['TRAINER'] = str(os.getpid()); import sb3_softrl.cli as c; sys.exit(c.main())"
    words = f"train --algo kl_ppo --env {MODULE}:Faulty-v0 -n 256 --vec-env {vec_env} --env-kwargs how:{how}".split()
    command = [sys.executable, "-c", script, *words, "-f", tmp_path, "-conf", PLAIN, "-params", "n_steps:64"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert ended.returncode == status and message in ended.stderr, ended.stderr
    assert "checkpoint.zip" in ended.stderr and saved_step(tmp_path) in (100, 101)


@pytest.fixture
def no_room_for_buffers(monkeypatch):
    def fail(model, path, **_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    return lambda: monkeypatch.setattr(checkpoints, "_save_buffer", fail)


def test_a_buffer_that_does_not_fit_leaves_the_final_model(tmp_path, no_room_for_buffers, caplog):
    no_room_for_buffers()
    with pytest.raises(OSError, match=r"replay_buffer\.pkl"):
        quick(tmp_path, "soft_dqn", save_replay_buffer=True)
    assert f"The final model is in {tmp_path}" in caplog.text
    assert evaluate(tmp_path / "soft_dqn/Pay-v0_1", episodes=1).timesteps == 64


@pytest.mark.parametrize("algo", ["soft_dqn", "dqn"])
def test_a_checkpoint_without_its_buffer_resumes_and_says_so(algo, tmp_path, no_room_for_buffers, caplog, notes):
    no_room_for_buffers()
    run = interrupted(tmp_path, algo)
    assert "saved, but not its replay buffer" in caplog.text
    updates = load_run(run.path)[0]._n_updates
    resume(run.path)
    assert "has no replay buffer" in caplog.text
    assert [(note["step"], note["stored"]) for note in notes[1:]] == [(112 + 32, 32), (256, 144)]
    assert load_run(run.path)[0]._n_updates - updates == (144 - 32) // 16, "learning_starts steps come first"


def test_a_checkpoint_without_its_buffer_takes_the_previous_one(tmp_path, no_room_for_buffers, caplog, notes):
    with pytest.raises(RuntimeError):
        faulty(tmp_path, "soft_dqn", params={"callback": SPY})
    no_room_for_buffers()
    with pytest.raises(RuntimeError):
        resume(tmp_path / "soft_dqn/Faulty-v0_1")
    resume(tmp_path / "soft_dqn/Faulty-v0_1")
    assert (
        notes[2]["step"] >= 200
        and notes[2]["stored"] == 100
        and f"using that of step {notes[1]['step']}" in caplog.text
    )


def test_on_a_full_disk_the_old_buffer_makes_room_for_the_model(tmp_path, monkeypatch):
    run, save = interrupted(tmp_path, "soft_dqn"), checkpoints.save_model

    def save_if_there_is_room(*arguments, **extra):
        if list(run.path.glob("*.pkl")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(*arguments, **extra)

    monkeypatch.setattr(checkpoints, "save_model", save_if_there_is_room)
    assert resume(run.path).finished


def test_a_log_line_that_a_full_disk_cut_is_dropped(tmp_path, monkeypatch):
    def cut_a_line(env, action):
        if env.total == 40:
            with (tmp_path / "kl_ppo/Pay-v0_1/progress.jsonl").open("a") as file:
                file.write('{"timest')
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return step(env, action)

    step = Pay.step
    monkeypatch.setattr(Pay, "step", cut_a_line)
    with pytest.raises(OSError, match="No space"):
        quick(tmp_path)
    saved = saved_step(tmp_path)
    curves = read_curves(resume(tmp_path / "kl_ppo/Pay-v0_1").path)
    assert curves["rollout/ep_rew_mean"][0].tolist() == [32, saved + 32]


@pytest.mark.parametrize("algo", ["soft_dqn", "dqn"])
def test_only_the_used_rows_of_a_buffer_are_written(algo, tmp_path):
    (path,) = interrupted(tmp_path, algo, {"buffer_size": 10**6}).path.glob("checkpoint_replay_buffer_*")
    assert path.stat().st_size < 20_000


@pytest.mark.parametrize("pay", [np.nan, -np.inf, 1e200])
def test_a_return_that_is_not_finite_is_an_error_in_every_evaluation(pay, tmp_path, capsys):
    with pytest.raises(FloatingPointError, match=r"return of evaluation episode 1 is .*The model of step 40 is in"):
        quick(tmp_path, eval_freq=40, eval_env_kwargs={"pay": pay})
    folder = tmp_path / "kl_ppo/Pay-v0_1"
    assert not (folder / "best_model.zip").exists()
    assert main(["evaluate", str(folder), "--json", "--env-kwargs", "pay:1e999"]) == 1
    output = capsys.readouterr()
    assert not output.out and "episode 1 is inf" in output.err


def extractor(how):
    return {"features_extractor_class": f"{MODULE}.FaultyExtractor", "features_extractor_kwargs": {"how": how}}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ValueError, {"env_kwargs": {"how": "ValueError", "where": "reset", "at": 0}}),
        (KeyError, {"env_kwargs": {"how": "KeyError", "where": "__init__", "at": 0}}),
        (AssertionError, {"params": {"env_wrapper": f"{MODULE}.FaultyWrapper"}}),
        (ValueError, {"params": {"policy_kwargs": extractor("ValueError")}}),
        (RuntimeError, {"params": {"policy_kwargs": extractor("RuntimeError")}}),
    ],
)
def test_a_bug_in_the_users_code_keeps_its_traceback_and_leaves_no_run(kind, options, tmp_path):
    with pytest.raises(kind) as raised:
        quick(tmp_path, env="Faulty-v0", **options)
    assert raised.type is kind and "misbehave" in functions(raised.value)
    assert not list(tmp_path.glob("kl_ppo/*"))


@pytest.mark.parametrize(("how", "where"), [("ConnectionError", "step"), ("TypeError", "__init__")])
def test_the_command_does_not_shorten_an_error_of_the_users_code(how, where, tmp_path):
    words = f"train --algo kl_ppo --env Faulty-v0 --env-kwargs how:{how} where:{where} at:0 -f".split()
    with pytest.raises((ConnectionError, TypeError), match="simulator lost"):
        main([*words, str(tmp_path)])


@pytest.mark.parametrize("options", [{"gym_packages": ["needy"]}, {"params": {"env_wrapper": "needy.Wrapper"}}])
def test_an_import_that_fails_inside_the_users_module_is_shown(options, tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import a_missing_simulator")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="a_missing_simulator"):
        quick(tmp_path, **options)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (gym.spaces.Dict(image=gym.spaces.Box(0, 1), mission=gym.spaces.Text(9)), "'mission' is not supported; wrap"),
        (gym.spaces.MultiDiscrete([[2, 2]]), "MultiDiscrete.*FlattenObservation"),
    ],
)
def test_a_fault_of_the_envs_space_is_not_blamed_on_the_shipped_config(space, message, tmp_path, monkeypatch):
    monkeypatch.setattr(Pay, "observation_space", space)
    with pytest.raises(ExperimentError, match=rf"^Pay-v0: .*{message}"):
        train("soft_dqn", "Pay-v0", log_folder=tmp_path, hyperparams={"buffer_size": 10}, seed=0)


def test_a_reset_that_breaks_the_api_is_blamed_on_the_env(tmp_path, monkeypatch):
    monkeypatch.setattr(Pay, "reset", lambda self, seed=None, options=None: np.zeros(1))
    with pytest.raises(ExperimentError, match=r"^Pay-v0: at the first reset: "):
        quick(tmp_path)


@pytest.mark.parametrize(
    "params",
    [
        {"env_wrapper": "gymnasium.wrappers.ClipAction"},
        {"vec_env_wrapper": "stable_baselines3.common.vec_env.VecTransposeImage", "n_envs": 2},
        {"gamma": 2},
    ],
)
def test_no_file_is_open_when_a_failed_runs_folder_is_removed(params, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(shutil, "rmtree", lambda _: seen.append([one.path for one in psutil.Process().open_files()]))
    with pytest.raises(ExperimentError):
        quick(tmp_path, params=params)
    assert [[path for path in paths if path.startswith(str(tmp_path))] for paths in seen] == [[]]


def test_memory_that_runs_out_in_an_update_names_the_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr("stable_baselines3.common.buffers.ReplayBuffer.sample", Mock(side_effect=MemoryError))
    with pytest.raises(ExperimentError, match=r"out of memory.*lower batch_size \(5,000\).*model of step 48"):
        quick(tmp_path, "dqn", params={"batch_size": 5000})
