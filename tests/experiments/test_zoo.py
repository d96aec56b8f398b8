"""Against the installed rl_zoo3, which runs in another process because importing it patches gymnasium."""

import csv
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_softrl import KLPPO, SoftDQN
from sb3_softrl.experiments import ExperimentError, evaluate, load_run, plot, report, resume
from sb3_softrl.experiments.config.yaml_files import read_mapping
from sb3_softrl.plugins import get_algorithm
from tests.experiments.toys import MODULE, ROOT, quick

OURS = ["reinforce", "soft_pg", "kl_ppo", "kl_trpo", "soft_dqn", "soft_ac", "soft_ql"]
BOX_ONLY = "soft_ac", "soft_ql"
CONFIG = """
default:
  policy: MlpPolicy
  n_timesteps: 64
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: !!float 1e5
  n_steps: 32
  batch_size: 32
  learning_rate: lin_0.001
  normalize: "dict(norm_reward=False)"
  frame_stack: 2
  env_kwargs: {sutton_barto_reward: true, max_episode_steps: 3}
  env_wrapper: gymnasium.wrappers.TimeAwareObservation
  policy_kwargs: "dict(activation_fn=nn.ReLU, net_arch=[8])"
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    (folder / "mine.yml").write_text(CONFIG)
    (folder / "bare.yml").write_text("CartPole-v1: {policy: MlpPolicy, n_timesteps: 64}")
    quick(folder / "ours", env="CartPole-v1", conf_file=folder / "mine.yml", gym_packages=[])
    train = "zoo train --env CartPole-v1 -n 64 --seed 0 --eval-freq 32 --eval-episodes 1 --algo"
    enjoy = "zoo enjoy --env CartPole-v1 --no-render -n 30 --algo"
    optimize = "zoo train -conf mine.yml -f tuning -optimize --n-trials 1 --seed 0 --eval-episodes 1 --no-optim-plots"
    masked = f"-f masked --env OwnMasks-v0 --gym-packages {MODULE}"  # A forbidden action is an error there.
    commands = {
        "shipped": f"{train} soft_dqn",
        "kl_ppo": f"{train} kl_ppo -conf mine.yml -params temperature:'lin_0.1' normalize_advantage:False",
        "decay": f"{train} soft_pg -f decay -conf bare.yml",
        "decay continued": f"{train} soft_pg -f decay -conf bare.yml -i decay/soft_pg/CartPole-v1_1/CartPole-v1.zip",
        "enjoy decay": f"{enjoy} soft_pg -f decay",
        "trpo": f"{train} trpo -conf mine.yml",
        "continued": f"{train} kl_ppo -conf mine.yml -f more -i logs/kl_ppo/CartPole-v1_1/CartPole-v1.zip",
        "enjoy soft_dqn": f"{enjoy} soft_dqn",
        "enjoy kl_ppo": f"{enjoy} kl_ppo",
        "enjoy ours": f"{enjoy} kl_ppo -f ours",
        "masked": f"{train} kl_ppo {masked} -conf mine.yml -params n_steps:32 batch_size:32",
        "enjoy masked": f"{enjoy} kl_ppo {masked}",
        "enjoy missing": f"{enjoy} ppo",
        **{
            f"optimize {algo}": f"{optimize} --algo {algo} --env {'Pendulum' if algo in BOX_ONLY else 'Acrobot'}-v1"
            for algo in OURS
        },
    }
    words = json.dumps({name: command.split() for name, command in commands.items()})
    script, environment = Path(__file__).with_name("zoo_session.py"), os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, script, words], cwd=folder, env=environment, check=True, timeout=240)
    return folder, json.loads((folder / "results.json").read_text())


# One test, so that parallel test workers don't each repeat the session.
@pytest.mark.slow
def test_the_zoo_trains_enjoys_and_tunes_our_algorithms_and_we_read_its_folders(session, subtests):
    folder, results = session
    logs = folder / "logs"

    with subtests.test("no name is overwritten"):
        assert results.pop("overwritten") == []
        assert type(load_run(logs / "trpo/CartPole-v1_1")[0]).__module__.startswith("sb3_contrib")

    with subtests.test("a missing model is not downloaded"):
        assert "logs/ppo" in results.pop("enjoy missing")[0]

    assert {name: status for name, (status, _) in results.items() if status != 0} == {}

    with subtests.test("train finds the shipped config, and the user's wins"):
        shipped = read_mapping(get_algorithm("soft_dqn").config)["CartPole-v1"]
        assert read_mapping(logs / "soft_dqn/CartPole-v1_1/CartPole-v1/config.yml").keys() == shipped.keys()
        assert type(load_run(logs / "soft_dqn/CartPole-v1_1")[0]) is SoftDQN
        model = load_run(logs / "kl_ppo/CartPole-v1_1")[0]
        assert (type(model), model.n_steps, model.temperature) == (KLPPO, 32, "lin_0.1")

    with subtests.test("a config without a learning rate keeps the built-in decay"):
        assert load_run(folder / "decay/soft_pg/CartPole-v1_2")[0].learning_rate is None

    with subtests.test("enjoy rebuilds the env, from its folders and from ours"):
        for name in ("enjoy kl_ppo", "enjoy ours"):
            assert "10 Episodes\nMean reward: 0.00" in results[name][1]
            assert "normalised" not in results[name][1]

    for algo in OURS:
        with subtests.test("-optimize completes a trial", algo=algo):
            (table,) = folder.glob(f"tuning/{algo}/report_*.csv")
            (trial,) = csv.DictReader(table.read_text().splitlines())
            assert trial["state"] == "COMPLETE"
            assert float(trial["value"]) < 0 and abs(int(trial["params_doublings_of_learning_rate"])) <= 2

    for algo in ("kl_ppo", "trpo"):
        with subtests.test("its folders open with their wrappers and normaliser", algo=algo):
            run = logs / algo / "CartPole-v1_1"
            for best in (False, True):
                result = evaluate(run, episodes=2, best=best)
                assert (result.returns, result.lengths) == ((0, 0), (3, 3))
            saved = pickle.loads((run / "CartPole-v1/vecnormalize.pkl").read_bytes())
            assert load_run(run)[1].obs_rms.mean.tolist() == saved.obs_rms.mean.tolist()
            assert load_run(run)[0].lr_schedule(0.5) == pytest.approx(0.0005)
            assert plot(run).exists()
            with pytest.raises(ExperimentError, match="start from its zip with -i"):
                resume(run)

    with subtests.test("a report covers its folders"):
        assert report(logs).read_text().count("| CartPole-v1 |") == 3

    assert "rl_zoo3" not in sys.modules, "reading its folders needs no import of it"
