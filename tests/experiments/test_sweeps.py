import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from sb3_softrl.cli import main
from sb3_softrl.experiments import ExperimentError, Run, evaluate, report, resume, sweep
from sb3_softrl.experiments.config.expressions import parse_options
from sb3_softrl.experiments.sweeps import jobs, pools
from tests.experiments.toys import (
    MODULE,
    PLAIN,
    ROOT,
    SMALL,
    SPY,
    dawdle,
    dawdler,
    forget,
    interrupted,
    quick,
    signal_at,
    wait_for,
    weights,
)

TINY = {"conf_file": PLAIN, "gym_packages": [MODULE], "hyperparams": SMALL, "episodes": 2}


def words(folder, callback, *options):
    params = [f"{key}:{value}" for key, value in {**SMALL, "callback": callback}.items()]
    return [
        *("sweep", "--algo", "kl_ppo", "--env", "CartPole-v1", "-n", "256", "--episodes", "3"),
        *("-conf", str(PLAIN), "-f", str(folder), *options, "-params", *params),
    ]


def lines_without_warnings(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("  warning: ")]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def same_as_alone(run, scratch):
    alone = quick(scratch, env="CartPole-v1", n_timesteps=256, seed=run.seed, num_threads=1)
    return np.array_equal(weights(run.path), weights(alone.path))


@pytest.mark.slow
def test_a_killed_run_fails_alone_and_the_next_sweep_resumes_it(tmp_path, capsys):
    command = words(
        tmp_path, signal_at(100, "SIGKILL", tmp_path, seed=0), "--seeds", "2", "--save-freq", "32", "-j", "1"
    )
    assert main(command) == 1
    failed, passed, total = lines_without_warnings(capsys)
    assert "seed 0: FAILED: killed by signal 9" in failed
    assert total == "1 of 2 runs finished, 1 failed"
    broken, whole = (Run.open(tmp_path / f"kl_ppo/CartPole-v1_{number}") for number in (1, 2))
    assert same_as_alone(whole, tmp_path / "alone")
    assert passed.endswith(f"mean return {evaluate(whole.path, episodes=3, seed=2**31 + 1).mean:.2f}")

    log = (whole.path / "sweep.log").read_text()
    assert main(command) == 0
    assert lines_without_warnings(capsys)[1:] == [f"{passed} (finished earlier)", "2 of 2 runs finished, 0 failed"]
    assert (whole.path / "sweep.log").read_text() == log
    assert "Resuming at step 96" in (broken.path / "sweep.log").read_text()
    assert json.loads((broken.path / "score.json").read_text())["timesteps"] == 256


def test_a_runs_error_reaches_the_summary_and_its_model_is_kept(tmp_path):
    (outcome,) = sweep("kl_ppo", "Faulty-v0", seeds=1, n_timesteps=256, log_folder=tmp_path, **TINY)
    assert (outcome.mean_return, outcome.error) == (None, "RuntimeError: simulator lost")
    log = (outcome.run.path / "sweep.log").read_text()
    assert "Traceback" in log and f"is in {outcome.run.path / 'checkpoint.zip'}" in log


def test_a_job_waits_for_its_sweep_on_another_descriptor_than_stdin(tmp_path, monkeypatch):
    """On Windows, a thread that reads from stdin makes the import of NumPy hang."""
    read, write = os.pipe()
    stdin, readers = os.dup(0), []
    monkeypatch.setattr(jobs.threading, "Thread", lambda args, **_: readers.extend(args) or Mock())
    monkeypatch.setattr(jobs.logging, "basicConfig", Mock())
    os.dup2(read, 0)
    try:
        assert jobs._main(str(tmp_path), '{"episodes": 1, "deterministic": true}') == 1
        os.write(write, b"x")
        assert (os.read(0, 1), os.read(readers[0], 1)) == (b"", b"x")
    finally:
        os.dup2(stdin, 0)
        for descriptor in (read, write, stdin, *readers):
            os.close(descriptor)


@pytest.mark.slow
def test_stopping_a_sweep_stops_a_run_whose_env_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER", str(os.getpid()))
    with pytest.raises(SystemExit, match="143"):
        sweep("kl_ppo", "Faulty-v0", seeds=1, n_timesteps=256, env_kwargs={"how": "hang"}, log_folder=tmp_path, **TINY)
    assert evaluate(tmp_path / "kl_ppo/Faulty-v0_1", episodes=1).timesteps in (100, 101)


def test_a_score_that_is_not_finite_fails_the_run(tmp_path, started):
    options = {**TINY, "env_kwargs": {"how": "nan", "at": 69}, "episodes": 20}
    (outcome,) = sweep("kl_ppo", "Faulty-v0", seeds=1, log_folder=tmp_path, **options)
    assert outcome.mean_return is None and "episode 14 is nan" in outcome.error
    assert outcome.run.finished and not (outcome.run.path / "score.json").exists()


def test_a_damaged_run_is_passed_over_and_an_older_ones_missing_keys_are_the_defaults(tmp_path, started):
    old, damaged = interrupted(tmp_path, n_timesteps=64, step=20), quick(tmp_path, seed=1)
    forget(old.path, "gamma")
    (damaged.path / "Pay-v0/config.yml").unlink()
    options = {**TINY, "hyperparams": old.args["hyperparams"], "seeds": 2, "log_folder": tmp_path, "jobs": 1}
    outcomes = sweep("kl_ppo", "Pay-v0", grid={"gamma": [0.99]}, **options)
    assert [(one.run.path.name, one.mean_return) for one in outcomes] == [("Pay-v0_1", 5), ("Pay-v0_3", 5)]
    assert outcomes[0].variant == {"gamma": 0.99}
    assert [one.skipped for one in sweep("kl_ppo", "Pay-v0", **options)] == [True, True]
    report(tmp_path)
    assert (tmp_path / "report.csv").read_text().splitlines()[1].startswith("Pay-v0,kl_ppo,2,")
    with pytest.raises(ExperimentError, match=r"without the key gamma, and this sweep has 0\.5"):
        sweep("kl_ppo", "Pay-v0", **{**options, "hyperparams": options["hyperparams"] | {"gamma": 0.5}})


@pytest.mark.slow
def test_sigterm_checkpoints_the_run_under_way_and_starts_no_other(tmp_path):
    def terminate():
        parent, _ = dawdler(tmp_path / "marker")
        assert parent == psutil.Process()
        parent.send_signal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool, pytest.raises(SystemExit, match="143"):
        pool.submit(terminate)
        options = {**TINY, "hyperparams": {**SMALL, "callback": dawdle(tmp_path / "marker")}}
        sweep("kl_ppo", "CartPole-v1", seeds=2, n_timesteps=256, log_folder=tmp_path, jobs=1, **options)
    assert 100 <= evaluate(tmp_path / "kl_ppo/CartPole-v1_1", episodes=1).timesteps <= 128
    assert not (tmp_path / "kl_ppo/CartPole-v1_2/sweep.log").exists()


def test_the_grid_is_complete_and_grows_without_repeating_work(tmp_path, started, notes):
    options = {**TINY, "hyperparams": {**SMALL, "callback": SPY}, "log_folder": tmp_path, "jobs": 1, "first_seed": 7}
    outcomes = sweep(["kl_ppo", "ppo", "ppo"], ["Pay-v0", "CartPole-v1"], seeds=1, **options)
    assert [(one.run.algo, one.run.env_id, one.run.seed) for one in outcomes] == [
        (algo, env, 7) for algo in ("kl_ppo", "ppo") for env in ("Pay-v0", "CartPole-v1")
    ]
    assert outcomes[0].mean_return == 5
    assert [one.skipped for one in sweep("ppo", "Pay-v0", seeds=2, **options)] == [True, False]
    assert len(started) == len(notes) / 2 == 5

    (rescored,) = sweep("ppo", "Pay-v0", seeds=1, **{**options, "episodes": 4, "deterministic": False})
    score = json.loads((rescored.run.path / "score.json").read_text())
    assert (len(score["returns"]), score["deterministic"], len(notes)) == (4, False, 10), "scored anew, not trained"


def test_another_config_is_refused_unless_the_run_never_trained(tmp_path, started):
    def with_gamma(gamma, seeds=1):
        options = {**TINY, "hyperparams": {**SMALL, "gamma": gamma}}
        return sweep("kl_ppo", "Pay-v0", seeds=seeds, log_folder=tmp_path, jobs=1, **options)[0]

    assert "gamma must be" in with_gamma(1.5).error
    assert with_gamma(0.5).error is None
    with pytest.raises(ExperimentError, match=r"gamma=0\.5, and this sweep has 0\.9"):
        with_gamma(0.9, seeds=2)
    assert [path.name for path in (tmp_path / "kl_ppo").iterdir()] == ["Pay-v0_1"]


def test_a_queued_run_that_another_sweep_took_over_is_not_reported_as_ours(tmp_path, started, monkeypatch):
    options, run_job = {**TINY, "log_folder": tmp_path, "jobs": 1}, pools.run_job

    def let_another_sweep_in(*job):
        monkeypatch.setattr(pools, "run_job", run_job)
        sweep("kl_ppo", "Pay-v0", seeds=1, first_seed=1, n_timesteps=128, **options)
        run_job(*job)

    monkeypatch.setattr(pools, "run_job", let_another_sweep_in)
    ours, taken = sweep("kl_ppo", "Pay-v0", seeds=2, **options)
    assert (ours.mean_return, taken.mean_return) == (5, None)
    assert "another sweep gave it another config" in taken.error


def test_a_broken_run_takes_the_new_device_and_a_damaged_score_is_measured_again(tmp_path, started, monkeypatch):
    options = {**TINY, "seeds": 1, "n_timesteps": 128, "log_folder": tmp_path, "jobs": 1}
    assert "simulator lost" in sweep("kl_ppo", "Faulty-v0", device="auto", save_freq=32, **options)[0].error
    command = tmp_path / "kl_ppo/Faulty-v0_1/Faulty-v0/command.txt"
    began_with = command.read_text()
    monkeypatch.setattr(sys, "orig_argv", ["a", "later", "command"])
    (outcome,) = sweep("kl_ppo", "Faulty-v0", device="cpu", save_freq=64, eval_freq=64, **options)
    args = Run.open(outcome.run.path).args
    assert (outcome.error, args["device"], args["save_freq"], args["eval_freq"]) == (None, "cpu", 64, -1)
    assert command.read_text() == began_with

    (outcome.run.path / "score.json").write_bytes(b"")
    (again,) = sweep("kl_ppo", "Faulty-v0", **options)
    assert (again.mean_return, again.skipped) == (5, False)


def test_a_grid_runs_every_combination_resumes_and_is_reported_by_what_differs(tmp_path, started, capsys):
    command = ["sweep", "--algo", "kl_ppo", "--env", f"{MODULE}:Pay-v0", "-conf", str(PLAIN), "-f", str(tmp_path)]
    command += ["--seeds", "1", "--episodes", "2", "-j", "1", "-params", *(f"{k}:{v}" for k, v in SMALL.items())]
    assert main([*command, "--grid", "gamma:0.5,0.99", "env_kwargs:dict(pay=1),dict(pay=2)"]) == 0
    assert "gamma=0.99, env_kwargs={'pay': 2}, seed 0: mean return 10.00" in capsys.readouterr().out
    assert main([*command, "--grid", "gamma:0.9,5e-1", "env_kwargs:dict(pay=2)"]) == 0
    assert main([*command, "gamma:0.5", "--env-kwargs", "pay:1"]) == 0
    assert len(started) == 5, "only gamma=0.9 was new"
    assert main([*command, "vf_coef:0.1", "--grid", "gamma:0.5"]) == 1

    report(tmp_path)
    with (tmp_path / "report.csv").open() as file:
        means = {row["algorithm"]: float(row["mean"]) for row in csv.DictReader(file)}
    pairs = [(1, 0.5), (2, 0.5), (1, 0.99), (2, 0.99), (2, 0.9)]
    assert means == {f"kl_ppo (env_kwargs={{'pay': {pay}}}, gamma={gamma})": 5 * pay for pay, gamma in pairs}


def test_a_grids_values_are_split_outside_brackets_and_quotes():
    assert parse_options("[8,8],lin_1e-3,None,'a,b',dict(a=1,b=')')") == [
        [8, 8],
        "lin_1e-3",
        None,
        "a,b",
        {"a": 1, "b": ")"},
    ]
    for text in ("1,", "[1,2"):
        with pytest.raises(ExperimentError, match="expected values"):
            parse_options(text)


def test_a_run_of_train_counts_unless_it_began_from_a_trained_agent(tmp_path, started):
    first = quick(tmp_path, seed=0)
    quick(tmp_path, seed=1, trained_agent=first.path)
    outcomes = sweep("kl_ppo", "Pay-v0", seeds=2, log_folder=tmp_path, jobs=1, **TINY)
    assert [outcome.run.path.name for outcome in outcomes] == ["Pay-v0_1", "Pay-v0_3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algos": ["kl_ppo", "kl_pop"]}, "did you mean 'kl_ppo'"),
        ({"envs": ["Pay-v0", "Cartpole-v1"]}, "did you mean 'CartPole-v1'"),
        ({"algos": ["kl_ppo", "soft_dqn"]}, "unknown key 'n_epochs'"),
        ({"env_kwargs": {"pai": 2}}, "Pay-v0: env_kwargs: unknown key 'pai'; did you mean 'pay'"),
        ({"envs": "AnyArguments-v0", "env_kwargs": {"wage": 2}}, "unexpected keyword argument 'wage'"),
        ({"hyperparams": {"env_wrapper": "gymnasium.wrappers.TimeLimt"}}, "did you mean 'TimeLimit'"),
        ({"grid": {"gama": [0.9]}}, "--grid: unknown key 'gama'; did you mean 'gamma'"),
        ({"grid": {"gamma": [0.9, "9e-1"]}}, "comes twice"),
        ({"grid": {"prior": "uniform"}}, "prior needs a list of values"),
        ({"grid": {"n_steps": [8, 16]}}, "--grid varies n_steps, and -params or -n fixes it"),
        ({"seeds": 0}, "seeds must be"),
        ({"jobs": 2, "scheduler": "127.0.0.1:1"}, "--jobs is for this machine"),
    ],
)
def test_a_slip_stops_the_sweep_before_any_run(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sweep(**{"algos": "kl_ppo", "envs": "Pay-v0", **TINY, **options}, log_folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_comes_back_finished_loses_its_checkpoint(tmp_path):
    run = interrupted(tmp_path, "soft_dqn")
    away = tmp_path / "away"
    pools._unpack(pools._pack(run.path), away)
    resume(away)
    pools._unpack(pools._pack(away), run.path)
    assert evaluate(run.path, episodes=1).timesteps == 256
    assert not list(run.path.glob("checkpoint*"))


@pytest.mark.slow
def test_a_cluster_survives_the_loss_of_a_worker_and_gives_the_local_results(cluster, tmp_path):
    address, workers = cluster

    def kill_a_busy_worker():
        worker, job = dawdler(tmp_path / "marker")
        (victim,) = (process for process in workers if process.pid == worker.pid)
        addresses, variables = {connection.laddr.ip for connection in worker.net_connections()}, job.environ()
        victim.kill()
        assert (addresses, variables["OMP_NUM_THREADS"]) == ({"127.0.0.1"}, "1")
        wait_for(lambda: has_ended(job))

    with ThreadPoolExecutor() as pool:
        killing = pool.submit(kill_a_busy_worker)
        assert main(words(tmp_path / "logs", dawdle(tmp_path / "marker"), "--seeds", "2", "--scheduler", address)) == 0
        killing.result()

    assert sorted(worker.poll() is None for worker in workers) == [False, True]
    for name in ("worker1", "worker2"):
        shutil.rmtree(tmp_path / name)
    for number in (1, 2):
        run = Run.open(tmp_path / f"logs/kl_ppo/CartPole-v1_{number}")
        assert f"in {tmp_path / 'worker'}" in (run.path / "sweep.log").read_text(), "it trained in the worker's folder"
        assert same_as_alone(run, tmp_path / "alone")
        returns = json.loads((run.path / "score.json").read_text())["returns"]
        assert tuple(returns) == evaluate(run.path, episodes=3, seed=2**31 + run.seed).returns


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and its children would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.slow
@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_brings_a_checkpoint_back_from_the_cluster_and_it_resumes_there(cluster, tmp_path):
    command = words(tmp_path / "logs", dawdle(tmp_path / "marker"), "--seeds", "1", "--scheduler", cluster[0])
    with subprocess.Popen([sys.executable, "-m", "sb3_softrl", *command], cwd=ROOT) as client:
        dawdler(tmp_path / "marker")
        client.send_signal(signal.SIGINT)
    assert client.returncode == 130
    folder = tmp_path / "logs/kl_ppo/CartPole-v1_1"
    step = evaluate(folder, episodes=1).timesteps
    assert 100 <= step <= 128
    assert main(command) == 0
    assert f"Resuming at step {step}" in (folder / "sweep.log").read_text()


def test_an_address_that_is_not_a_schedulers_is_a_clear_error(tmp_path):
    with pytest.raises(ExperimentError, match="can't reach a Dask scheduler at tpc://"):
        sweep("kl_ppo", "Pay-v0", seeds=1, log_folder=tmp_path, scheduler="tpc://127.0.0.1:0", **TINY)


@pytest.mark.slow
def test_the_summary_repeats_a_runs_learning_warnings(tmp_path, capsys):
    assert main(words(tmp_path, f"{MODULE}.Complain", "--seeds", "1")) == 0
    assert "  warning: The policy has stopped" in capsys.readouterr().out.splitlines()
