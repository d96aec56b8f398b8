import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
import sb3_contrib

import sb3_softrl
from sb3_softrl.cli import main
from sb3_softrl.experiments import evaluate, load_run, train
from sb3_softrl.experiments.runs.logs import read_curves
from sb3_softrl.plugins import AlgorithmSpec, PluginError, PluginWarning, get_algorithm, list_algorithms, registry

EXAMPLE = Path(__file__).parents[2] / "examples/awr_plugin"
OURS = {
    "reinforce": "REINFORCE",
    "soft_pg": "SoftPG",
    "kl_ppo": "KLPPO",
    "kl_trpo": "TRPO",
    "soft_dqn": "SoftDQN",
    "soft_ac": "SoftAC",
    "soft_ql": "SoftQL",
}
HEAD = "from sb3_softrl.plugins import AlgorithmSpec, hookimpl\n@hookimpl\n"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A scratch site-packages folder, and a registry that has not looked yet."""
    (folder := tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(folder)
    registry._registry.cache_clear()
    yield folder
    registry._registry.cache_clear()
    for path in folder.iterdir():
        for name in [name for name in sys.modules if name.partition(".")[0] == path.stem]:
            del sys.modules[name]


def install(site, package, source):
    (site / f"{package}.py").write_text(source)
    (info := site / f"{package}-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[sb3_softrl]\nown = {package}\n")


def registering(name, cls="stable_baselines3:A2C"):
    return f"{HEAD}def softrl_algorithms():\n    return [AlgorithmSpec(name={name!r}, cls={cls!r})]\n"


def test_our_names_give_our_classes_and_trpo_stays_sb3_contribs():
    assert {name: get_algorithm(name).cls for name in OURS} == {k: getattr(sb3_softrl, v) for k, v in OURS.items()}
    assert get_algorithm("trpo").cls is sb3_contrib.TRPO


def test_the_example_is_installed_listed_trained_loaded_and_evaluated(site, tmp_path, capsys):
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)

    assert main(["list", "awr"]) == 0
    assert (
        capsys.readouterr().out
        == "awr  softrl_awr.algorithm:AWR, registered by softrl-awr\n     tuned envs: CartPole-v1\n"
    )
    run = train("awr", "CartPole-v1", n_timesteps=2048, log_folder=tmp_path, seed=0, eval_freq=-1)
    model, _ = load_run(run.path)
    assert (type(model).__name__, model.beta) == ("AWR", 0.5)
    assert evaluate(run.path, episodes=5).mean > 50, "a random policy gets 22"
    curves = read_curves(run.path)
    assert (curves["rollout/best_return"][1] > curves["rollout/ep_rew_mean"][1]).all()
    assert '"softrl-awr": "0.1.0"' in (run.path / "CartPole-v1/run.json").read_text()


def test_a_clash_names_both_packages_and_only_when_that_name_is_asked_for(site, capsys):
    install(site, "rival", registering("soft_dqn"))
    assert get_algorithm("kl_ppo").cls is sb3_softrl.KLPPO
    with pytest.raises(PluginError, match=r"'soft_dqn' is registered by rival .* and sb3_softrl"):
        get_algorithm("soft_dqn")
    assert main(["list"]) == 0
    assert capsys.readouterr().out.count("name clash") == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        (f"{HEAD}def softrl_algorithms():\n    return 1 / 0", "ZeroDivisionError"),
        (f"{HEAD}def softrl_algorithms():\n    return AlgorithmSpec(name='a', cls=int)", "must return a list"),
        (f"{HEAD}def softrl_algorithm():\n    return []", "unknown hook 'softrl_algorithm'"),
        (f"{HEAD}def softrl_callbacks(model):\n    return []", "model"),
    ],
)
def test_a_broken_plugin_is_a_warning_and_the_rest_work(site, source, cause):
    install(site, "broken", source)
    install(site, "working", registering("mine"))
    with pytest.warns(PluginWarning, match=f"(?s)broken was left out.*{cause}"):
        names = {spec.name for spec in list_algorithms()}
    assert {"mine", "ppo", *OURS} <= names


@pytest.mark.parametrize(("cls", "cause"), [("not_installed:Mine", "No module named"), ("os:Mine", "no attribute")])
def test_a_class_that_cannot_be_imported_is_an_error_for_its_name_only(site, cls, cause, tmp_path, capsys):
    install(site, "hollow", registering("mine", cls))
    assert main(["list"]) == 0
    assert main(["train", "--algo", "mine", "--env", "CartPole-v1", "-f", str(tmp_path)]) == 1
    error = capsys.readouterr().err
    assert "hollow registers 'mine'" in error and cause in error


def test_an_algorithm_without_a_config_trains_on_its_defaults(site, tmp_path, caplog):
    install(site, "bare", registering("mine"))
    run = train("mine", "CartPole-v1", n_timesteps=10, log_folder=tmp_path, eval_freq=-1, seed=0)
    assert run.finished and run.config["n_steps"] == 5
    assert "mine has no config for CartPole-v1" in caplog.text


def test_a_callback_hook_must_return_callbacks(site, tmp_path):
    install(site, "odd", f"{HEAD}def softrl_callbacks(run):\n    return [run.algo]")
    with pytest.raises(PluginError, match=r"list of SB3 callbacks, got \['a2c'\]"):
        train("a2c", "CartPole-v1", n_timesteps=10, log_folder=tmp_path)


@pytest.mark.parametrize("options", [{"name": "../up"}, {"name": "Upper"}, {"cls": "no.colon"}, {"cls": 3}])
def test_a_spec_refuses_a_bad_name_or_class(options):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(options))} must"):
        AlgorithmSpec(**{"name": "fine", "cls": int, **options})


@pytest.mark.parametrize("name", OURS)
def test_samples_of_a_search_space_build_the_class_and_can_be_replayed(name):
    spec, study = get_algorithm(name), optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(5):
        trial = study.ask()
        arguments = spec.search_space(trial)
        model = spec.cls("MlpPolicy", "Pendulum-v1" if name in ("soft_ac", "soft_ql") else "CartPole-v1", **arguments)
        assert 1 - model.gamma == pytest.approx(0.01 / 2 ** trial.params["doublings_of_gamma"])
        for key in arguments.keys() & {"batch_size", "tau", "n_epochs", "gradient_steps", "n_critic_updates"}:
            default = inspect.signature(spec.cls).parameters[key].default
            assert arguments[key] == pytest.approx(
                default * 2 ** trial.params[f"doublings_of_{key}"], abs=0.5 * (default > 1)
            )
        assert spec.search_space(optuna.trial.FixedTrial(trial.params)) == arguments


@pytest.mark.parametrize("name", ["kl_ppo", "kl_trpo"])
def test_a_searched_rollout_does_not_grow_with_the_number_of_envs(name):
    for n_envs in (1, 16):
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        study.enqueue_trial({"doublings_of_n_steps": 1})
        (trial := study.ask()).set_user_attr("config", {"n_envs": n_envs})
        assert get_algorithm(name).search_space(trial)["n_steps"] * n_envs == 2048
