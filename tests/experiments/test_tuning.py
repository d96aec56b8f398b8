import csv
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_softrl.cli import main
from sb3_softrl.experiments import ExperimentError, Run, errors, train, tune
from sb3_softrl.experiments.runs.episodes import RandomPlayer
from sb3_softrl.experiments.runs.options import RunOptions
from sb3_softrl.experiments.runs.training import plan_run
from sb3_softrl.experiments.sweeps import jobs, pools
from sb3_softrl.experiments.tuning.rehearsal import _reward_scale, rehearse
from sb3_softrl.experiments.tuning.study import Study, Trial
from sb3_softrl.plugins import get_algorithm, list_algorithms
from tests.experiments.toys import MODULE, PLAIN, ROOT, SMALL, dawdle, dawdler, forget, pay_space
from tests.support import Noise

TINY = {"conf_file": PLAIN, "gym_packages": [MODULE], "hyperparams": SMALL, "episodes": 1, "eval_episodes": 1}
TINY |= {"seeds": 1, "finalists": 1, "jobs": 1}


def paying(*pays):
    """A search space whose trials get these rewards in turn. An episode has five steps."""
    return lambda trial: {"gamma": trial.suggest_float("g", 0.5, 1), "env_kwargs": {"pay": pays[trial.number - 1]}}


def table(folder):
    with next(folder.glob("*/*/trials.csv")).open() as file:
        return list(csv.DictReader(file))


def test_a_study_prunes_survives_a_failure_and_writes_the_config_that_wins_on_fresh_seeds(tmp_path, started):
    space = paying(2, 3, float("nan"), 4, 5, 2.5, 6)
    result = tune("kl_ppo", "Pay-v0", trials=7, search_space=space, log_folder=tmp_path, **{**TINY, "finalists": 2})
    rows = table(tmp_path)
    assert [row["state"][:4] for row in rows] == ["fini", "fini", "fini", "fail", "fini", "fini", "prun", "fini"]
    assert "nan" in rows[3]["error"]
    pruned = result.conf_file.parent / "trials/6"
    assert np.load(pruned / "evaluations.npz")["timesteps"].tolist() == [13, 26], "12.5 is below the median of 15"
    assert not list(pruned.glob("checkpoint*"))

    assert [(number, runs[0].mean_return) for number, runs in result.finalists.items()] == [(7, 30), (5, 25), (0, 5)]
    assert {runs[0].run.seed for runs in result.finalists.values()} == {1_000_000}
    assert (result.study.best_trial.number, result.study.best_value) == (7, 30)
    assert "env_kwargs: {'pay': 6} (was not set)" in str(result)
    run = train("kl_ppo", "Pay-v0", conf_file=result.conf_file, log_folder=tmp_path / "logs", eval_freq=-1, seed=0)
    assert run.config == result.finalists[7][0].run.config


def test_the_best_trial_loses_to_the_untuned_config_if_its_score_was_luck(tmp_path, started, monkeypatch):
    def lucky(folder, scoring, should_stop):
        jobs.do_job(folder, scoring)
        if folder.name == "1":
            (folder / "score.json").write_text((folder / "score.json").read_text().replace("2.5", "99"))

    monkeypatch.setattr(pools, "run_job", lucky)
    result = tune("kl_ppo", "Pay-v0", trials=1, search_space=paying(0.5), log_folder=tmp_path, **TINY)
    assert (result.study.best_value, list(result.finalists)) == (99, [0, 1])
    assert "No trial beat the untuned config" in str(result) and "pay" not in result.conf_file.read_text()


@pytest.mark.parametrize("algo", ["kl_ppo", pytest.param("maskable_ppo", marks=pytest.mark.slow)])
def test_trials_get_the_masks_and_keep_the_keys_of_params(algo, tmp_path, started):
    options = {**TINY, "hyperparams": {"n_steps": 8, "n_epochs": 1, "gamma": 0.5}, "n_timesteps": 16}
    result = tune(algo, "OwnMasks-v0", trials=1, log_folder=tmp_path, **options)
    assert [row["mean_return"] for row in table(tmp_path)] == ["3.0", "3.0"], "a forbidden action would raise"
    config = result.finalists[1][0].run.config
    assert (config["n_steps"], config["n_epochs"], config["gamma"]) == (8, 1, 0.5)
    assert not result.study.trials[1].params.keys() & {f"doublings_of_{key}" for key in options["hyperparams"]}


@pytest.mark.slow
@pytest.mark.parametrize("algo", [spec.name for spec in list_algorithms() if spec.search_space])
def test_each_built_in_search_space_gives_a_config_that_trains(algo, tmp_path, started):
    env = "Pendulum-v1" if algo in ("soft_ac", "soft_ql") else "OwnMasks-v0" if "mask" in algo else "CartPole-v1"
    tune(algo, env, trials=1, n_timesteps=128, log_folder=tmp_path, **{**TINY, "hyperparams": None})
    assert [row["state"] for row in table(tmp_path)] == ["finished"] * 2


@pytest.mark.slow
def test_the_manuals_search_space_is_searched(tmp_path, started, monkeypatch):
    code = (ROOT / "docs/tuning.md").read_text("utf-8").partition("```python")[2].partition("```")[0]
    small = {**TINY, "n_timesteps": 64, "trials": 1, "hyperparams": {"n_steps": 64}, "log_folder": tmp_path}
    monkeypatch.setattr("sb3_softrl.experiments.tune", lambda *args, **kw: tune(*args, **kw | small))
    exec(code, names := {})
    width = names["result"].study.best_params["width"]
    assert names["result"].finalists[1][0].run.config["policy_kwargs"] == {"net_arch": [width, width]}


def test_the_same_call_goes_on_where_a_study_stopped_and_another_config_is_refused(tmp_path, started, monkeypatch):
    options, run_job = {**TINY, "search_space": f"{MODULE}.pay_space", "log_folder": tmp_path}, pools.run_job
    monkeypatch.setattr(
        pools, "run_job", lambda folder, *rest: sys.exit() if folder.name == "1" else run_job(folder, *rest)
    )
    with pytest.raises(SystemExit):
        tune("kl_ppo", "Pay-v0", trials=2, **options)
    first = table(tmp_path)
    assert [row["state"] for row in first] == ["finished", "running"]
    monkeypatch.setattr(pools, "run_job", run_job)
    forget(started[0], "gamma")
    for _ in range(2):
        tune("kl_ppo", "Pay-v0", trials=2, **options)
    assert [folder.name for folder in started] == ["0", "1", "2", "Pay-v0_1", "Pay-v0_1"]
    assert first[1]["env_kwargs"] == table(tmp_path)[1]["env_kwargs"] != table(tmp_path)[2]["env_kwargs"]
    for change, message in [({"n_timesteps": 128}, "n_timesteps=64"), ({"seed": 1}, "seed=0")]:
        with pytest.raises(ExperimentError, match=f"began with {message}, and this command has"):
            tune("kl_ppo", "Pay-v0", **options, **change)


@pytest.mark.slow
def test_a_study_whose_trials_all_fail_stops_early_and_can_be_corrected(tmp_path, started, monkeypatch):
    options = {**TINY, "search_space": pay_space, "log_folder": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(pools, "run_job", lambda *_: "=no licence")
        with pytest.raises(ExperimentError, match=r"every trial so far has failed: =no licence \(see .*sweep.log"):
            tune("kl_ppo", "Pay-v0", **options)
    assert [row["error"] for row in table(tmp_path)] == ["'=no licence"] * 5
    tune("kl_ppo", "Pay-v0", trials=1, n_timesteps=32, **options)
    assert [row["state"] for row in table(tmp_path)] == ["finished"] * 2


def test_the_sampler_is_seeded_learns_from_the_record_and_avoids_what_fails(tmp_path):
    def search(seed, count):
        study = Study(tmp_path, {"seed": seed}, 1.0, [Trial(0, state="finished", mean_return=9.0)])
        for _ in range(count):
            trial, x = study.suggest(lambda trial: trial.suggest_float("x", 0, 1), {})
            trial.state, trial.mean_return = ("failed", None) if x > 0.5 else ("finished", -abs(x - 0.3))
            study.trials.append(trial)
        return np.array([trial.params["x"] for trial in study.trials[1:]])

    xs = search(0, 40)
    assert search(0, 12).tolist() == xs[:12].tolist() != search(1, 12).tolist()
    assert np.median(abs(xs[20:] - 0.3)) < 0.16, "study.optimize gives 0.08 to 0.13, and uniform samples 0.25"
    assert (xs[20:] > 0.5).mean() <= 0.3, "uniform samples give 0.5"


def test_a_rehearsal_measures_the_rewards_and_the_episodes():
    plan, _ = plan_run(RunOptions("soft_dqn", f"{MODULE}:OwnMasks-v0", conf_file=PLAIN, env_kwargs={"pay": -500}))
    assert rehearse(plan) == (500, 3)


def test_the_first_trials_differ_from_the_best_so_far_in_two_keys_and_gamma_suits_the_episodes(tmp_path):
    study = Study(tmp_path, {"seed": 0}, 1.0, [Trial(0, state="finished", mean_return=0.0)])
    hints = {"config": {"learning_rate": 1e-3, "gamma": 0.99, "kl_target": "auto"}, "episode_steps": 30}
    for number in range(1, 14):
        best = study.ranking()[0].params
        trial, settings = study.suggest(get_algorithm("kl_ppo").search_space, hints)
        moves = [abs(value - best.get(name, 0)) for name, value in trial.params.items()]
        assert sorted(moves) == [0, 0, 0, 0, 1, 1] or number > 10
        assert settings.get("gamma", 0.99) <= 0.99 and "kl_target" not in settings
        assert settings.get("learning_rate", 1e-3) == 1e-3 * 2 ** trial.params["doublings_of_learning_rate"]
        trial.state, trial.mean_return = "finished", settings.get("n_epochs", 10) - 10.0
        study.trials.append(trial)
    assert len({str(trial.params) for trial in study.trials}) == 14 and study.ranking()[0].mean_return > 0


@pytest.mark.parametrize(
    ("rewards", "ends", "scale"),
    [([97, 103, 97, 103], [0, 1, 0, 1], 3), ([97, 103, 97, 103], [1, 0, 0, 1], 100), ([0, 0], [0, 1], 1)],
)
def test_a_rewards_offset_counts_only_if_episodes_differ_in_length(rewards, ends, scale):
    assert _reward_scale(np.array(rewards, float), np.array(ends, bool)) == scale


@pytest.mark.parametrize(
    ("space", "mask", "action"),
    [
        (gym.spaces.Discrete(3, start=-1), [1, 0, 0], -1),
        (gym.spaces.MultiDiscrete([2, 3], start=[5, 0]), [0, 1, 0, 0, 1], [6, 2]),
        (gym.spaces.MultiBinary(2), [0, 1, 1, 0], [1, 0]),
    ],
)
def test_random_play_keeps_to_the_masks(space, mask, action):
    (env := Noise(action_space=space)).action_masks = lambda: mask
    assert RandomPlayer(DummyVecEnv([lambda: env]), 0).predict(None)[0].tolist() == [action]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "a2c"}, "a2c has no search space"),
        ({"algo": "soft_ql", "hyperparams": {}}, "soft_ql on Pay-v0: .*action space Discrete"),
        ({"hyperparams": {"gamma": 1.5}}, "gamma must be"),
        ({"search_space": f"{MODULE}.pay_spac"}, "--search-space: .*did you mean 'pay_space'"),
        ({"search_space": lambda trial: {"gama": trial.suggest_float("g", 0, 1)}}, "search space: unknown key 'gama'"),
        ({"search_space": lambda trial: None}, "must return a dict"),
        ({"search_space": lambda trial: {"n_steps": trial.suggest_int("n", 8, 9)}}, "nothing to search"),
        ({"trials": 0}, "trials must be"),
        ({"eval_episodes": 0}, "eval_episodes must be"),
    ],
)
def test_a_slip_stops_the_study_before_any_run(options, message, tmp_path):
    with pytest.raises(ExperimentError, match=message):
        tune(**{"algo": "kl_ppo", "env": "Pay-v0", **TINY, **options}, log_folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_without_optuna_the_error_names_the_extra(monkeypatch, capsys):
    monkeypatch.setattr(errors, "find_spec", lambda module: None)
    assert main(["tune", "--algo", "kl_ppo", "--env", "CartPole-v1"]) == 1
    assert "pip install '.[tune]'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_study_that_was_killed_resumes_its_trial_from_a_checkpoint(tmp_path, capsys):
    command = f"tune --algo kl_ppo --env {MODULE}:Pay-v0 -n 256 --episodes 1 --seeds 1 --trials 1 -j 1".split()
    command += ["--search-space", f"{MODULE}.pay_space", "-conf", str(PLAIN), "-f", str(tmp_path), "-params"]
    command += [f"{key}:{value}" for key, value in (SMALL | {"callback": dawdle(tmp_path / "marker")}).items()]
    with subprocess.Popen([sys.executable, "-m", "sb3_softrl", *command], cwd=ROOT) as process:
        dawdler(tmp_path / "marker")
        process.kill()
    assert main(command) == 0
    assert os.path.isfile(capsys.readouterr().out.splitlines()[-1])
    assert [row["state"] for row in table(tmp_path)] == ["finished"] * 2
    assert "Resuming at step 1" in (tmp_path / "kl_ppo/Pay-v0/trials/0/sweep.log").read_text()


@pytest.mark.slow
def test_a_cluster_runs_and_prunes_trials(cluster, tmp_path):
    options = {**TINY, "jobs": None, "scheduler": cluster[0], "log_folder": tmp_path / "studies"}
    result = tune("kl_ppo", "Pay-v0", trials=6, search_space=paying(2, 3, 4, 5, 6, 0.5), **options)
    assert [row["state"] for row in table(tmp_path / "studies")] == ["finished"] * 6 + ["pruned"]
    assert next(iter(result.finalists)) == 5
    trial = Run.open(result.conf_file.parent / "trials/1")
    assert f"in {tmp_path / 'worker'}" in (trial.path / "sweep.log").read_text()


@pytest.mark.slow
def test_a_trial_that_breaks_a_limit_loses_to_one_that_keeps_it(tmp_path):
    options = TINY | {"hyperparams": SMALL | {"limits": {"cost": 10}}, "n_timesteps": 64, "finalists": 2}
    tuning = tune("kl_ppo", "Bribed-v0", trials=3, search_space=paying(9, 2, 4), log_folder=tmp_path, **options)
    assert list(tuning.finalists) == [2, 0, 3] and "trial 3, over its limits" in str(tuning)


def test_keeping_the_limits_ranks_before_the_return(tmp_path):
    results = [(1.0, 0.0), (9.0, 0.5), (2.0, 0.0), (5.0, 0.1)]
    trials = [Trial(i, state="finished", mean_return=mean, excess=excess) for i, (mean, excess) in enumerate(results)]
    assert [trial.number for trial in Study(tmp_path, {}, 1.0, trials).ranking()] == [2, 0, 3, 1]
