import json

import numpy as np
import pandas as pd
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_softrl import Dataset, load
from sb3_softrl.cli import main
from sb3_softrl.experiments import Run, load_run, resume, train

COLUMNS = ["--columns", "observation:['size','kind']", "action:offer", "reward:profit"]
CONFIG = "columns:\n  observation: [size, kind]\n  action: offer\n  reward: profit\nn_timesteps: 600\ntemperature: 1\n"


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A gift earns 20 with large customers and loses 20 with the others. The logger tosses a coin."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.uniform(0, 1000, 1500), "kind": rng.choice(["new", "old"], 1500)})
    frame["offer"], frame["p"] = rng.choice(["gift", "none"], 1500), 0.5
    frame["profit"] = (frame.offer == "gift") * np.where(frame["size"] > 500, 20, -20)
    frame.to_csv("my log.csv", index=False, sep=";")
    (tmp_path / "conf.yml").write_text(CONFIG)
    return frame


def softrl(capsys, *words):
    status, printed = main(list(map(str, words))), capsys.readouterr()
    assert status == 0, printed.err
    return printed.out.strip()


def test_a_table_is_learned_from_and_judged(table, capsys):
    run = softrl(capsys, "train", "--algo", "soft_dqn", "--data", "my log.csv", "-conf", "conf.yml", "--seed", 0)
    assert Run.open(run).config["columns"]["labels"] == {"kind": ["new", "old"], "offer": ["gift", "none"]}
    old = table[table.kind == "old"]  # One label is missing here.
    old.to_csv("later.csv", index=False)
    for extra in (["--columns", "probability:p"], []):
        estimate = json.loads(softrl(capsys, "evaluate", run, "--data", "later.csv", "--json", "--safe", *extra))
        assert estimate["mean"] == pytest.approx(20 * (old["size"] > 500).mean(), abs=1)
        assert estimate["logged_return"] == pytest.approx(old.profit.mean())
        least, most = estimate["gain_confidence_interval"]
        assert 0 < least < 20 * (old["size"] > 500).mean() - old.profit.mean() < most < least + 5
    old[old.offer == "none"].to_csv("no gifts.csv", index=False)
    command = "evaluate", run, "--data", "no gifts.csv", "--method", "fitted_q"
    assert json.loads(softrl(capsys, *command, "--json"))["gain_confidence_interval"] == [None, None]
    assert "the gain is 0 (95% CI -inf to inf)" in softrl(capsys, *command)
    assert main(["evaluate", run]) == 1 and "trained on a dataset alone" in capsys.readouterr().err


def test_a_run_is_collected_imitated_and_trained_further(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    common = "--env", "CartPole-v1", "--seed", 0, "--eval-episodes", 1
    first = softrl(capsys, "train", "--algo", "kl_ppo", "-n", 64, "-params", "n_steps:64", "normalize:True", *common)
    data = Dataset.load(softrl(capsys, "collect", first, "-o", "logs.npz", "--episodes", 30))
    model, env = load_run(first)
    probabilities = model.action_probabilities(env.normalize_obs(data.observations))[np.arange(len(data)), data.actions]
    assert data.probabilities == pytest.approx(probabilities) and (data.rewards == 1).all()
    imitated = softrl(capsys, "train", "--algo", "kl_ppo", "--data", "logs.npz", "-n", 50, *common)
    assert load(Run.open(imitated).model_path).held_out_log_likelihood == pytest.approx(np.log(0.5), abs=0.1)
    assert "CartPole-v1: mean return" in softrl(capsys, "evaluate", imitated, "--episodes", 1)
    softrl(capsys, "train", "--algo", "kl_ppo", "-i", imitated, "-n", 64, "-params", "n_steps:64", *common)
    for env_words in (common, ()):
        inverse = softrl(capsys, "train", "--algo", "inverse_soft_q", "--data", "logs.npz", "-n", 64, *env_words)
        model = load(Run.open(inverse).model_path)
        assert model.num_timesteps == 64 and (model.demonstrations is not None) == bool(env_words)


class FailsOnce(BaseCallback):
    armed = False

    def _on_step(self):
        if FailsOnce.armed and self.num_timesteps == 100:
            FailsOnce.armed = False
            raise RuntimeError("out of order")
        return True


@pytest.mark.parametrize("algo", ["kl_ppo", "soft_dqn"])
def test_a_fit_that_was_stopped_resumes(table, tmp_path, algo):
    FailsOnce.armed = True
    options = {"conf_file": "conf.yml", "n_timesteps": 200, "hyperparams": {"callback": FailsOnce}}
    with pytest.raises(RuntimeError, match="out of order"):
        train(algo, data="my log.csv", seed=0, **options)
    (folder,) = (tmp_path / "logs" / algo).iterdir()
    assert load(folder / "checkpoint.zip")._n_updates > 0 and not list(folder.glob("*.pkl"))
    assert load(resume(folder).model_path).num_timesteps == 200


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--algo", "kl_ppo", "--data", "my log.csv"], "columns must be named"),
        (["--algo", "kl_ppo", "--data", "my log.csv", *COLUMNS, "episodes:x"], "did you mean 'episode'"),
        (["--algo", "kl_ppo", "--data", "my log.csv", "--columns", "action:ofer"], "did you mean 'offer'"),
        (["--algo", "kl_ppo", "--data", "missing.csv", *COLUMNS], "is not a file"),
        (["--algo", "kl_ppo", "--data", "my log.csv", *COLUMNS, "-params", "normalize:True"], "describes an env"),
        (["--algo", "kl_ppo", "--data", "my log.csv", *COLUMNS, "--env", "CartPole-v1"], "make 3 numbers"),
        (["--algo", "soft_dqn", "--data", "my log.csv", *COLUMNS[:3], "-params", "prior:uniform"], "no rewards"),
        (["--algo", "ppo", "--data", "my log.csv", *COLUMNS], "cannot learn from --data"),
        (["--algo", "inverse_soft_q", "--env", "CartPole-v1"], "with --data"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(table, tmp_path, capsys, words, message):
    assert main(["train", *words]) == 1 and message in capsys.readouterr().err
    assert not list(tmp_path.glob("logs/*/*"))
