"""A program that follows the last release's manual still runs. `released.txt` holds that manual's Python."""

import sys
from unittest.mock import MagicMock

import pytest

from sb3_softrl import experiments
from tests.manual.record import blocks, released
from tests.test_docs import shorten

RELEASED = released()
# Each of these goes on from another page, with its names or its files.
FOLLOWS = {"docs/datasets.md": "docs/logs.md", "docs/finetuner.md": "docs/finetune.md"}
# No other test runs all of today's code on these.
ONLY_HERE = {"docs/plugins.md", "docs/sweeps.md"}
BUDGETS = {"docs/algorithms/soft_ql.md": 120, "docs/spaces.md": 3000, "docs/tutorial.md": 4096}
SLOW = {f"docs/{name}.md" for name in ("cli", "deployment", "sweeps", "tuning", "tutorial")}


@pytest.fixture
def small_jobs(monkeypatch):
    """Sweeps and studies train in other processes, which `shorten` does not reach. No cluster is at hand."""
    sweep, tune, small = experiments.sweep, experiments.tune, {"n_timesteps": 64, "seeds": 1, "episodes": 1, "jobs": 1}
    monkeypatch.setattr(experiments, "sweep", lambda *args, **kw: sweep(*args, **kw | small | {"scheduler": None}))
    monkeypatch.setattr(experiments, "tune", lambda *args, **kw: tune(*args, **kw | small | {"trials": 1}))
    monkeypatch.setitem(sys.modules, "dask_jobqueue", MagicMock())


@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page in SLOW)) for page in RELEASED if page not in FOLLOWS],
)
def test_a_released_pages_code_runs(page, small_jobs, tmp_path, monkeypatch):
    pages = [page, *(later for later, first in FOLLOWS.items() if first == page)]
    if page not in ONLY_HERE and all(blocks(one) == RELEASED[one] for one in pages):
        pytest.skip("today's page has the same code, and its own test runs that")
    shorten(monkeypatch, BUDGETS.get(page, 1200))
    monkeypatch.chdir(tmp_path)
    without_downloads = [block for one in pages for block in RELEASED[one] if "from_pretrained" not in block]
    exec("\n".join(without_downloads), {})
