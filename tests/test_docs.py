"""Each page opens with code, the Python on it runs, and the algorithms' pages state the real defaults."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import sb3_contrib
from stable_baselines3 import A2C, DQN, PPO, SAC

import sb3_softrl
from benchmarks.real_envs import Stock
from sb3_softrl.base import SoftOffPolicyAlgorithm
from sb3_softrl.base.algorithm import SoftAlgorithm

ROOT = Path(__file__).parents[1]
ALGORITHMS = {"reinforce": "REINFORCE", "soft_pg": "SoftPG", "kl_ppo": "KLPPO", "trpo": "TRPO", "soft_dqn": "SoftDQN"}
ALGORITHMS |= {"soft_ql": "SoftQL", "soft_ac": "SoftAC"}
PEERS = {"REINFORCE": A2C, "SoftPG": A2C, "KLPPO": PPO, "TRPO": sb3_contrib.TRPO, "SoftDQN": DQN, "SoftQL": SAC}
PEERS["SoftAC"] = SAC
PAGES = [f"docs/algorithms/{page}.md" for page in ALGORITHMS]
PAGES += ["docs/temperature.md", "docs/masks.md", "docs/reliability.md", "docs/own_algorithm.md", "docs/own_env.md"]
PAGES += ["docs/algorithms/inverse_soft_q.md", "docs/memory.md", "docs/spaces.md", "docs/limits.md", "docs/games.md"]
PAGES += ["docs/index.md", "docs/from_sb3.md", "docs/models.md", "docs/files.md", "docs/performance.md"]
# The tests of these pages also check what their code gives, or run their commands.
TESTED_APART = "tutorial logs datasets offline api plugins deployment tabular fit_reward estimators finetune finetuner"
TESTED_APART += " cli runs configs sweeps tuning zoo results guide contributing"


def run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {"__file__": page}
    exec("\n".join(blocks), names)
    return names


def defaults(cls):
    return {key: one.default for key, one in inspect.signature(cls).parameters.items()}


def test_every_page_opens_with_code_and_has_a_test():
    pages = {path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in ROOT.glob("docs/**/*.md")}
    assert [page for page, text in pages.items() if "\n```" not in text.partition("\n## ")[0][:500]] == []
    assert pages.keys() == {*PAGES, *(f"docs/{name}.md" for name in TESTED_APART.split())}


def test_the_references_imports_work():
    assert run("docs/api.md")["load"] is sb3_softrl.load


def test_the_page_on_plugins_makes_a_spec_and_a_model():
    names = run("docs/plugins.md")
    assert names["softrl_algorithms"]()[0].name == "my_algo"
    assert type(names["MyAlgo"]("MyPolicy", "CartPole-v1").policy) is names["MyPolicy"]
    assert isinstance(names["model"], sb3_softrl.SoftDQN)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_the_readmes_example_solves_cartpole(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("README.md")
    assert float(capsys.readouterr().out) >= 475


def shorten(monkeypatch, most):
    start = SoftAlgorithm._learning
    monkeypatch.setattr(SoftAlgorithm, "_learning", lambda self, steps, *rest: start(self, min(steps, most), *rest))


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tutorial_ends_in_a_file_that_acts_as_the_agent(whole, tmp_path, monkeypatch):
    shorten(monkeypatch, 100_000 if whole else 4096)
    monkeypatch.chdir(tmp_path)
    names = run("docs/tutorial.md")
    assert names["by_file"] == pytest.approx(names["by_agent"], rel=1e-3)
    assert names["by_agent"] > names["by_rule"] or not whole
    assert inspect.getsource(Stock) in (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize("page", ["README.md", *PAGES])
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    shorten(monkeypatch, 120 if "ql" in page else 1020 if "_ac" in page else 3000 if "spaces" in page else 1200)
    monkeypatch.chdir(tmp_path)
    models = [value for value in run(page).values() if isinstance(value, SoftAlgorithm)]
    assert models and all(model._n_updates > 0 for model in models)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_the_page_on_logs_ends_in_a_policy_that_beats_the_logger(steps, tmp_path, monkeypatch):
    monkeypatch.setattr(SoftOffPolicyAlgorithm.learn_offline, "__defaults__", (steps,))
    monkeypatch.chdir(tmp_path)
    estimate = run("docs/logs.md")["estimate"]
    assert estimate.confidence_interval[0] > estimate.logged_return
    assert set(run("docs/datasets.md")["noisy"].probabilities.round(6)) == {0.1, 0.9}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [1000, pytest.param(20_000, marks=pytest.mark.slow)])
def test_the_page_on_the_offline_methods_finds_a_gain(steps, monkeypatch):
    monkeypatch.setattr(SoftOffPolicyAlgorithm.learn_offline, "__defaults__", (steps,))
    assert run("docs/offline.md")["estimate"].gain_confidence_interval[0] > 0


@pytest.mark.parametrize(("page", "name"), ALGORITHMS.items())
def test_a_page_states_the_real_defaults(page, name):
    """Every default that is not the peer's is stated, in the table or the text of "Arguments", and stated right."""
    text = (ROOT / f"docs/algorithms/{page}.md").read_text(encoding="utf-8").partition("## Arguments")[2]
    ours, theirs = (defaults(cls) for cls in (getattr(sb3_softrl, name), PEERS[name]))
    shared = (ROOT / "docs/models.md").read_text(encoding="utf-8").partition("## Shared arguments")[2]
    stated = {key: ast.literal_eval(value) for key, value in re.findall(r"\[`(\w+)=([^`]+)`", shared) if key in ours}
    for keys, values in re.findall(r"^\| ((?:`\w+`,? )+)\| (.*?) \| .* \|$", text.partition("\n## ")[0], re.MULTILINE):
        values = [ast.literal_eval(value.strip("`").replace(",", "")) for value in values.split(", ")]
        stated |= dict(zip(re.findall(r"\w+", keys), values, strict=True))
    for key, value in re.findall(r"`(\w+)=([^`]+)`", text.strip().partition("\n\n")[0]):
        stated[key] = ast.literal_eval(value)
    assert stated == {key: ours[key] for key in stated}
    assert {key for key in ours if key not in theirs or ours[key] != theirs[key]} <= stated.keys()
