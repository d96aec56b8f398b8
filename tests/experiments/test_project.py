"""Limits and numbers from info in a run, training it longer, and whether it has learned."""

import csv
import json

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo.classic import tictactoe_v3

from sb3_softrl.cli import main
from sb3_softrl.envs import SelfPlay
from sb3_softrl.experiments import ExperimentError, Run, evaluate, load_run, plot, report, resume
from sb3_softrl.experiments.reports import plots
from sb3_softrl.experiments.runs import supervision
from sb3_softrl.experiments.runs.logs import read_curves, read_episodes
from sb3_softrl.experiments.runs.verdict import is_rising, verdict
from tests.experiments.toys import MODULE, PLAIN, Pay, interrupted, quick
from tests.support import small


class Shop(Pay):
    """The reward is the action. Each of the five steps is a late delivery, and `left` ends at 0."""

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        return observation, float(action), *ends, {"late": True, "=left": self.left, "note": "text"}


gym.register("ProjectShop-v0", Shop)
gym.register("ProjectGame-v0", lambda opponent=None: SelfPlay(tictactoe_v3.env(), opponent))


def test_numbers_from_info_reach_the_logs_the_evaluation_and_the_report(tmp_path, capsys):
    run = quick(tmp_path, env="ProjectShop-v0", params={"limits": {"late": 9}}, eval_freq=32)
    last = {key: values[-1] for key, (_, values) in read_curves(run.path).items()}
    assert [last[key] for key in ("cost/late", "multiplier/late", "info/late", "eval/late_sum")] == [5, 0, 1, 5]
    assert main(["evaluate", str(run.path), "--json", "--episodes", "40"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["info"] == {"late": {"sum": 5, "last": 1}, "=left": {"sum": 10, "last": 0}}
    assert result["random_mean"] == pytest.approx(2.5, abs=0.5)
    assert not result["deterministic"], "only the samples keep a limit"
    assert "info['late']: 5.00 summed over an episode, 1.00 at its last step" in str(evaluate(run.path))
    assert "late 5 1" in " ".join(report(tmp_path).read_text("utf-8").replace("|", "").split())
    for name in ("scores.csv", "report.csv"):
        (row,) = csv.DictReader((tmp_path / name).read_text("utf-8").splitlines())
        assert float(row["info/=left/sum"]) == 10


def test_a_misspelt_limit_is_one_line(tmp_path):
    with pytest.raises(ExperimentError, match=r"info\['lat'\] is needed.*'late'"):
        quick(tmp_path, env="ProjectShop-v0", params={"limits": {"lat": 9}})


def test_the_best_model_keeps_its_limit_and_the_verdict_gives_the_cost(tmp_path, monkeypatch):
    scores = iter([(9.0, 8.0), (2.0, 5.2), (1.0, 0.0), (7.0, 6.0)])

    def play(*_):
        earned, cost = next(scores)
        return [earned], [5], {"cost": {"sum": cost}}

    monkeypatch.setattr(supervision, "play", play)
    run = quick(tmp_path, env="Bribed-v0", params={"limits": {"cost": 5}}, n_timesteps=128, eval_freq=32)
    assert load_run(run.path, best=True)[0].num_timesteps == 64
    assert "Mean 'cost': 5.00 in training, 6.00 in the last evaluation, 5.00 at random; limit 5." in verdict(run)
    result = evaluate(run.path)
    assert result.info["alarm"] == {"sum": 1, "last": 0} and "at its last step; limit 5" in str(result)


def test_a_game_is_trained_and_evaluated_against_itself_or_another(tmp_path):
    run = quick(tmp_path, env="ProjectGame-v0", eval_freq=32)
    for options in ({}, {"env_kwargs": {"opponent": "random"}}):
        assert set(evaluate(run.path, episodes=20, deterministic=False, **options).returns) >= {-1, 1}


@pytest.mark.parametrize("algo", ["kl_ppo", "soft_dqn", "dqn"])
def test_a_finished_run_is_trained_longer_with_its_curve_and_schedule(algo, tmp_path):
    run = quick(tmp_path, algo, params={"learning_rate": "lin_0.01"}, n_timesteps=320, eval_freq=160)
    final, episodes = run.model_path.read_bytes(), read_episodes(run.path)[0]
    report(tmp_path)
    assert main(["train", "--resume", str(run.path), "-n", "320", "--gym-packages", MODULE]) == 0
    longer, curves = Run.open(run.path), read_curves(run.path)
    assert longer.config == run.config | {"n_timesteps": 640} and load_run(run.path)[0].num_timesteps == 640
    assert (run.path / "rl_model_320_steps.zip").read_bytes() == final and not (run.path / "score.json").exists()
    assert curves["eval/mean_reward"][0].tolist() == [160, 320, 480, 640]
    assert read_episodes(run.path)[0].tolist() == list(range(5, 641, 5)) or algo != "kl_ppo"
    assert (read_episodes(run.path)[0][: len(episodes)] == episodes).all()
    steps, rates = curves["train/learning_rate"]
    assert 0.003 < rates[steps > 352].max() <= 0.005


def test_without_its_buffer_a_model_first_plays_and_learns_nothing(tmp_path):
    def updates(keep):
        run = quick(tmp_path, "soft_dqn", n_timesteps=320, save_replay_buffer=keep)
        before = load_run(run.path)[0]._n_updates
        return load_run(resume(run.path, n_timesteps=320, gym_packages=[MODULE]).path)[0]._n_updates - before

    assert (updates(True), updates(False)) == (320 // 16, (320 - 64) // 16)


def test_steps_are_not_added_to_an_unfinished_run(tmp_path):
    run = interrupted(tmp_path)
    with pytest.raises(ExperimentError, match="first finish this one: softrl train --resume"):
        resume(run.path, n_timesteps=100, gym_packages=[MODULE])


def with_returns(folder, returns):
    rows = "".join(f"{value},5,0\n" for value in returns)
    (folder / "0.monitor.csv").write_text("#{}\nr,l,t\n" + rows)
    return folder


@pytest.mark.parametrize(
    ("curve", "rising"),
    [
        (np.linspace(0, 100, 200), True),
        (np.r_[-4000, np.linspace(29, 373, 199)], True),
        (np.linspace(0, 200, 200).clip(max=100), False),
        (np.linspace(100, 0, 200), False),
        (np.linspace(0, 100, 9), None),
        (np.r_[np.full(14, 20), 106, 51, 194, 130, 189, 434], None),
    ],
)
def test_a_rise_is_told_from_noise(curve, rising, tmp_path):
    assert is_rising(with_returns(tmp_path, curve + np.random.default_rng(0).normal(0, 5, len(curve)))) is rising


def test_the_end_of_train_shows_the_score_of_random_actions_and_the_trend(tmp_path, capsys):
    command = f"train --algo kl_ppo --env ProjectShop-v0 -n 640 --seed 0 -conf {PLAIN} --eval-episodes 30 -f".split()
    assert main([*command, str(tmp_path), "-params", "n_steps:64", "kl_target:0.002"]) == 0
    said = capsys.readouterr().err
    assert float(said.partition(" at random")[0].split()[-1]) == pytest.approx(2.5, abs=0.5)
    assert " in the last evaluation" in said and "The training return was" in said


@pytest.mark.parametrize(("first", "is_cut"), [(-4000, True), (0, False)])
def test_a_very_bad_start_does_not_flatten_the_plot(first, is_cut, tmp_path, monkeypatch):
    run, drawn = quick(tmp_path), []
    rows = [{"timesteps": step, "rollout/ep_rew_mean": step or first} for step in range(0, 400, 10)]
    rows[-1]["eval/random_reward"] = first
    (run.path / "progress.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with_returns(run.path, range(200))
    monkeypatch.setattr(plots, "save_figure", lambda figure, labels, _: drawn.extend([figure.axes[0], labels]))
    plot(run.path)
    low, high = drawn[0].get_ylim()
    assert -100 < low < 80 and high > 390 and (low > first) == is_cut
    assert f"still rising; dotted: random actions, {first}" in drawn[1][0]


def test_a_number_that_only_some_episodes_report_is_logged_as_their_share():
    class Lucky(Pay):
        def step(self, action):
            return *super().step(action)[:-1], {"won": 1} if self.total % 20 == 0 else {}

    model = small("KLPPO", Lucky(), n_steps=40, batch_size=40).learn(40, log_interval=None)
    model.logger.dump = lambda step: None
    model.dump_logs()
    assert model.logger.name_to_value["info/won"] == 0.25
