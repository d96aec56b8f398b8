import json
import re
import shlex
import subprocess
import sys

import pytest
from stable_baselines3 import PPO

from sb3_softrl import cli
from sb3_softrl.cli import main
from sb3_softrl.experiments import Run, load_run
from tests.experiments.toys import MODULE, PLAIN, ROOT, signal_at

TRAIN = f"train --algo kl_ppo --env {MODULE}:Pay-v0 -conf {shlex.quote(str(PLAIN))} -params n_steps:32 batch_size:32"


@pytest.fixture
def softrl(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def softrl(command, status=0):
        try:
            actual = main(shlex.split(command))
        except SystemExit as stop:
            actual = stop.code
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return softrl


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["list"]])
def test_help_and_list_import_nothing_heavy(words):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sb3_softrl", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "sb3_softrl.cli" in imported
    assert not imported & {"torch", "numba", "numpy", "gymnasium", "stable_baselines3", "rl_zoo3"}


def test_from_a_config_to_an_evaluated_and_plotted_model(softrl, tmp_path):
    output = softrl(
        f"{TRAIN} 'policy_kwargs:dict(net_arch=[4], activation_fn=nn.ReLU)' learning_rate:lin_1e-3 -n 1.28e2"
        " -f 'my logs' --seed 3 --device cpu --vec-env dummy --num-threads 1 --eval-freq 64 --eval-episodes 2"
        f" --save-freq 64 --save-replay-buffer --env-kwargs pay:2.5 --gym-packages {MODULE} -tb board"
    )
    assert output.out == "my logs/kl_ppo/Pay-v0_1\n"
    assert re.search(r"128/128.*return 12\.5", output.err), "the progress bar shows the return"
    run = Run.open(output.out.strip())
    assert run.config["policy_kwargs"] == {"net_arch": [4], "activation_fn": "torch.nn.ReLU"}
    assert [run.args[key] for key in ("seed", "num_threads", "eval_episodes", "save_freq")] == [3, 1, 2, 64]

    folder = shlex.quote(str(run.path))
    assert softrl(f"evaluate {folder}").out.startswith("Pay-v0: mean return 12.50 (95% CI 12.50 to 12.50, 10 episodes")
    result = json.loads(softrl(f"evaluate {folder} --best --stochastic --episodes 2 --json").out)
    assert (result["timesteps"], result["deterministic"], result["returns"]) == (64, False, [12.5, 12.5])
    other = softrl(f"evaluate {folder} --safe --gym-packages {MODULE} --env-kwargs pay:1").out
    assert "mean return 5.00 (95% CI 5.00 to 5.00" in other and "Random actions earn 5.00" in other
    assert (tmp_path / softrl(f"plot {folder}").out.strip()).read_bytes().startswith(b"\x89PNG")
    assert softrl("report 'my logs'").out == (tmp_path / "my logs/report.md").read_text()
    assert "Pay-v0_2" in softrl(f"{TRAIN} -f 'my logs' -i {folder}/best_model.zip --no-progress").out


def test_the_printed_command_resumes_a_stopped_run(softrl, tmp_path):
    callback = shlex.quote(f"callback:{signal_at(40, 'SIGTERM', tmp_path)}")
    stopped = softrl(f'{TRAIN} {callback} -n 128 -f "it\'s here"', status=143)
    command = stopped.err.rpartition("softrl ")[2]
    assert "first finish this one" in softrl(f"{command} -n 999", status=1).err
    assert "Resuming at step 64" in softrl(command).err
    assert "already finished" in softrl(command).err


@pytest.mark.parametrize("status", [0, 1])
def test_train_repeats_the_warnings_about_learning_at_its_end(softrl, status):
    wrapper = f"""'env_wrapper:{{"{MODULE}.NanReward":dict(at=20)}}'""" if status else ""
    lines = softrl(f"{TRAIN} callback:{MODULE}.Complain {wrapper} --no-progress", status).err.splitlines()
    assert lines[-1 - status] == "warning during this run: The policy has stopped moving."
    assert [sum(text in line for line in lines) for text in ("stopped moving", "Something else")] == [2, 1]


def test_a_wrapper_in_the_current_folder_is_found(softrl, tmp_path):
    (tmp_path / "local_wrapper.py").write_text(
        "import gymnasium\nclass Triple(gymnasium.ObservationWrapper):\n"
        "    def observation(self, observation):\n        print('chatter')\n        return 3 * observation\n"
    )
    softrl(f"{TRAIN} env_wrapper:local_wrapper.Triple")
    output = softrl("evaluate logs/kl_ppo/Pay-v0_1 --json")
    assert json.loads(output.out)["mean"] == 5 and "chatter" in output.err


def test_a_zip_of_plain_sb3_is_evaluated_with_algo(softrl):
    PPO("MlpPolicy", "Pay-v0", seed=0).save("plain.zip")
    command = "evaluate plain.zip --env Pay-v0"
    assert "pass --algo" in softrl(command, status=1).err
    assert "mean return 5.00" in softrl(f"{command} --algo ppo").out
    assert "loaded as dqn" in softrl(f"{command} --algo dqn", status=1).err
    assert "not saved by kl_ppo" in softrl(f"{command} --algo kl_ppo", status=1).err
    assert "--device foo can't be used" in softrl(f"{command} --algo ppo --device foo", status=1).err
    assert type(load_run("plain.zip", algo="ppo", env="Pay-v0")[0]) is PPO
    assert "trained with kl_ppo, not ppo" in softrl(f"evaluate {softrl(TRAIN).out} --algo ppo", status=1).err


def test_trpo_says_in_one_line_whose_it_is(softrl):
    lines = softrl(TRAIN.replace("kl_ppo", "trpo")).err.splitlines()
    assert len([line for line in lines if "sb3-contrib's" in line and "kl_trpo" in line]) == 1


def test_list_gives_origins_and_tuned_envs(softrl):
    listing = " ".join(softrl("list").out.split())
    assert re.search(r"soft_dqn sb3_softrl\S+:SoftDQN, registered by sb3_softrl tuned envs: [^:]*CartPole-v1", listing)
    assert "trpo sb3_contrib:TRPO" in listing and "default" not in listing
    assert "Swimmer-v4" in softrl("list ppo").out


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train --algo softdqn --env CartPole-v1", 1, "did you mean 'soft_dqn'"),
        ("train --algo soft_dqn --env cartpole-v1", 1, "did you mean 'CartPole-v1'"),
        ("train --algo soft_dqn --env Pendulum-v1", 1, "Box"),
        ("train --algo soft_dqn", 1, "needs --algo and --env"),
        ("train --resume nowhere", 1, "nowhere does not exist"),
        (f"{TRAIN} gama:0.9", 1, "-params: unknown key 'gama'; did you mean 'gamma'"),
        (f"{TRAIN} gamma=0.9", 2, "expected key:value"),
        (f"{TRAIN} n_steps:8", 2, "duplicate key 'n_steps'"),
        (f"{TRAIN} -conf missing.yml", 1, "missing.yml: No such file"),
        (f"{TRAIN} --device gpu", 1, "--device gpu"),
        (f"{TRAIN} --gym-packages not_installed", 1, "No module named 'not_installed'"),
        (f"{TRAIN} -n 1.5", 2, "expected a whole number"),
        (f"{TRAIN} -i missing.zip", 1, "missing.zip does not exist"),
        (f"{TRAIN} --env-kwargs pay:1e999", 1, "reward from env 0 is inf"),
        (f"{TRAIN} --device xla", 1, "--device xla can't be used here"),
        (f"{TRAIN} vec_env_wrapper:stable_baselines3.common.vec_env.VecNormalize", 1, "use the key 'normalize'"),
        (f"{TRAIN} policy:MultiInputPolicy", 1, "use MlpPolicy"),
        (f"{TRAIN} policy:MultiInputPolicy --algo ppo", 1, "use MlpPolicy"),
        (f"{TRAIN} 'policy_kwargs:dict(net_arch=[-1])' --algo ppo", 1, "each width in net_arch must be"),
        (f"{TRAIN} 'policy_kwargs:dict(net_arch=[1000000000000000])'", 1, "check policy and policy_kwargs"),
        ("train --algo soft_dqn --env CartPole-v1 -params buffer_size:1e15", 1, "lower buffer_size"),
        ("train --algo reinforce --env Acrobot-v1 --seed 0 -params max_episode_steps:5", 1, "max_episode_steps=5"),
        ("train --algo soft_dqn --env CartPole-v1 -params batch_size:1e10", 1, "lower batch_size"),
        (f"{TRAIN} stats_window_size:1e30", 1, "lower stats_window_size"),
        (f"{TRAIN} --log-interval 0", 1, "log_interval must be"),
        (f"{TRAIN} --n-eval-envs 0", 1, "n_eval_envs must be"),
        (f"{TRAIN} --eval-env-kwargs pai:1", 1, "--eval-env-kwargs: env_kwargs: unknown key 'pai'"),
        (f"{TRAIN} -f {shlex.quote(str(PLAIN))}", 1, "plain.yml is a file, not a folder"),
        (f"sweep --algo ppo --env CartPole-v1 -f {shlex.quote(str(PLAIN))}/a", 1, "plain.yml is a file, not a folder"),
        ("evaluate 'a\x1b[2J\r'", 1, r"a\x1b[2J\r does not exist"),
        ("evaluate .", 1, "not a run folder"),
        ("report nowhere", 1, "nowhere does not exist"),
        ("list ppoo", 1, "did you mean 'ppo'"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_mistake_is_one_message_and_a_status(softrl, command, status, message):
    output = softrl(command, status)
    assert message in output.err.splitlines()[-1]
    assert not output.out


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), flags=re.DOTALL)


def test_the_manuals_python_runs(softrl, tmp_path):
    exec("\n".join(blocks("cli", "python")), {})
    assert (tmp_path / "logs/soft_dqn/CartPole-v1_1/curves.png").exists()


def test_the_manuals_configs_train(softrl, tmp_path):
    cases = [
        (text, env) for text in blocks("configs", "yaml") for env in re.findall(r"^(\S+-v\d):", text, re.MULTILINE)
    ]
    for text, env in cases:
        (tmp_path / "mine.yml").write_text(text)
        softrl(f"train --algo soft_dqn --env {env} -conf mine.yml -n 64 --eval-freq -1 -params learning_starts:32")
    assert len(list(tmp_path.glob("logs/soft_dqn/*/*-v?.zip"))) == len(cases) > 0


def commands_in(text):
    return re.findall(r"^softrl (.*)", text.replace("\\\n", ""), flags=re.MULTILINE)


def test_the_manual_shows_every_command_and_names_only_real_options():
    manual, parser = "\n".join(path.read_text("utf-8") for path in ROOT.glob("docs/**/*.md")), cli._parser()
    commands = parser._subparsers._group_actions[0].choices.values()
    used = {parser.parse_args(shlex.split(example, comments=True)).handler for example in commands_in(manual)}
    assert used == {command.get_default("handler") for command in commands}
    actions = [action for command in commands for action in command._actions]
    assert set(re.findall(r"`(--[a-z-]+)", manual)) <= {flag for action in actions for flag in action.option_strings}
    assert all(action.help for action in actions if action.option_strings)


# The last of two equal options wins.
SMALL = {"train": "-n 64 --eval-freq -1", "sweep": "-n 64 --seeds 1 --episodes 1", "zoo": "-n 64"}
SMALL["tune"] = "-n 64 --trials 1 --seeds 1 --episodes 1"


@pytest.mark.parametrize(
    "page",
    ["runs", *(pytest.param(page, marks=pytest.mark.slow) for page in ("cli", "sweeps", "tuning", "zoo", "results"))],
)
def test_a_pages_commands_run_in_turn(page, softrl, tmp_path):
    for command in commands_in("".join(blocks(page, "bash"))):
        words = shlex.split(command, comments=True)
        words += ("-n 64" if "--resume" in words else SMALL.get(words[0], "")).split()
        if page == "zoo":  # Importing rl_zoo3 patches Gymnasium.
            subprocess.run([sys.executable, "-m", "sb3_softrl", *words], check=True)
        else:
            softrl(shlex.join(words))
    assert list(tmp_path.rglob("*-v?.zip"))
