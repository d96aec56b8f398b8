"""The code in the README and on the pages about the learners runs, and those pages state the real defaults."""

import inspect
import re
from pathlib import Path

import pytest

import sb3_softrl
from sb3_softrl.base.algorithm import SoftAlgorithm
from tests.benchmarks.result_tables import tables

ROOT = Path(__file__).parents[1]
ALGORITHMS = {"reinforce": "REINFORCE", "soft_pg": "SoftPG", "kl_ppo": "KLPPO", "trpo": "TRPO", "soft_dqn": "SoftDQN"}
PAGES = [f"docs/algorithms/{page}.md" for page in ALGORITHMS]
PAGES += ["docs/temperature.md", "docs/masks.md", "docs/reliability.md"]


def run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    return names


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
def test_the_readmes_example_solves_cartpole(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("README.md")
    assert float(capsys.readouterr().out) >= 475


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    start = SoftAlgorithm._learning
    monkeypatch.setattr(SoftAlgorithm, "_learning", lambda self, steps, *rest: start(self, min(steps, 1200), *rest))
    monkeypatch.chdir(tmp_path)
    models = [value for value in run(page).values() if isinstance(value, SoftAlgorithm)]
    assert models and all(model._n_updates > 0 for model in models)


@pytest.mark.parametrize(("page", "name"), ALGORITHMS.items())
def test_a_page_states_the_real_defaults(page, name):
    text = (ROOT / f"docs/algorithms/{page}.md").read_text(encoding="utf-8")
    parameters = inspect.signature(getattr(sb3_softrl, name)).parameters
    assert all(f"`{key}`" in text for key, one in parameters.items() if one.kind == one.KEYWORD_ONLY)
    sentence = re.search(r"The defaults differ in (.*?), and ", text, re.DOTALL)
    for key, value in re.findall(r"`(\w+)=(.*?)`", sentence[1] if sentence else ""):
        assert parameters[key].default == eval(value)


def test_the_results_page_shows_the_recorded_scores():
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert tables()
    for table in tables():
        assert table in page
