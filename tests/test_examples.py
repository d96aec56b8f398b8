"""Each script of the guide, run small, shows what the guide says it shows."""

import re
import runpy
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from sb3_softrl.tabular import soft_policy_evaluation

DOCS = Path(__file__).parents[1] / "docs"


def example(name):
    return runpy.run_path(str(DOCS.parent / "examples" / f"{name}.py"))


def assert_drawn(*names):
    for name in names:
        assert plt.imread(f"{name}.png").std() > 0


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.slow
def test_the_speller_learns_from_edit_distances_and_faster_with_reused_samples():
    script = example("edit_distance")
    assert script["edit_distance"]("kitten", "sitting") == 3
    curves = script["main"](steps=60, seeds=1)
    assert curves[4][0, -10:].mean() < curves[1][0, -10:].mean() < 0.75 * curves[1][0, 0]
    assert_drawn("edit_distance")


@pytest.mark.slow
def test_the_driver_finds_the_shortest_tour():
    script = example("tour")
    tour, towns = script["main"](), script["TOWNS"]
    distances = np.linalg.norm(towns[:, None] - towns, axis=2).tolist()

    @cache
    def shortest_way_home(town, left):
        ways = (distances[town][other] + shortest_way_home(other, left - {other}) for other in left)
        return min(ways, default=distances[town][0])

    assert sorted(tour) == list(range(len(towns)))
    assert script["length"](tour) == pytest.approx(shortest_way_home(0, frozenset(range(1, len(towns)))))
    assert_drawn("tour")


@pytest.mark.slow
def test_distilgpt2_turns_positive():
    before, after = example("positive_text")["main"](steps=15)
    assert before["prior_kl"] == 0 < after["prior_kl"]
    assert after["score"] > before["score"] + 2
    assert Path("positive_gpt2/model.safetensors").exists()


def test_every_gradient_estimator_is_unbiased_and_reuse_degrades():
    script = example("gradient_variance")
    estimates, moves = script["main"](n_batches=1_000)

    def expected_return(logits):
        policy = special.softmax(logits, axis=1)
        return soft_policy_evaluation(script["MDP"], policy, 1, 0, horizon=script["HORIZON"]).soft_return

    steps = 1e-4 * np.eye(100).reshape(100, 25, 4)
    truth = np.reshape([(expected_return(step) - expected_return(-step)) / 2e-4 for step in steps], (25, 4))
    assert_allclose(script["GRADIENT"], truth, atol=1e-7)
    variance = {name: batches.var(axis=0).sum() for name, batches in estimates.items()}
    for name, batches in estimates.items():
        # The squared error of an unbiased mean is about its variance.
        assert ((batches.mean(axis=0) - truth) ** 2).sum() < 3 * variance[name] / len(batches)
    assert variance["episode, none"] > variance["to_go, none"] > variance["to_go, mean"] > variance["to_go, value"]

    assert moves["surrogate"][0] == pytest.approx(moves["gain"][0], rel=0.05)
    assert moves["ess"][0] > 0.99 > 0.1 > moves["ess"][-1]
    assert np.ptp(moves["deciles"][-1]) > 5 * np.ptp(moves["deciles"][0])
    assert_drawn("gradient_variance")


def test_the_posterior_reaches_the_goal_and_gambles():
    arrived, plays = example("messages")["main"]()
    odds = np.cosh(np.linspace(0, 10, 41)) / np.e
    assert arrived > 0.99
    assert_allclose(plays["infer"], odds / (1 + odds))
    assert_allclose(plays["soft_value_iteration"], 1 / (1 + np.e))
    assert_drawn("messages", "lottery")


@pytest.mark.slow
@pytest.mark.parametrize("size", [{"timesteps": 9_600, "seeds": 1}, {"seeds": 10}], ids=["small", "full"])
def test_soft_pg_escapes_the_optimum_where_a_plain_gradient_sticks(size):
    finals = example("entropy_collapse")["main"](**size)
    near, far = 1, 3 * 0.95**7
    assert_allclose(finals["plain"], near, atol=0.02)
    assert_allclose(finals["SoftPG, τ = 0.1"], far, rtol=0.1)
    assert_drawn("entropy_collapse")


@pytest.mark.slow
def test_soft_dqn_on_the_fitted_reward_imitates_the_demonstrator():
    kl, weights = example("inverse_rl")["main"]()
    assert max(kl["per cell"], kl["per kind"], kl["SoftDQN"]) < 0.01
    assert kl["uniform"] > 0.3
    # Holding the pit at 0 instead of −8 adds 8 to the goal, and (1 − γ)·8 to each step.
    assert_allclose(weights, [-2 + 0.4, -4 + 0.4, 5 + 8], rtol=0.1)
    assert_drawn("inverse_rl")


def test_fine_tuning_follows_the_new_reward_and_keeps_the_old_habit():
    old, tuned, retrained = example("fine_tuning")["main"](timesteps=6_000).values()
    assert tuned["steps in road works"] < 0.05 < 0.4 < old["steps in road works"]
    assert tuned["steps on the lawn"] < 0.05 < 3 < retrained["steps on the lawn"]
    assert tuned["KL from old"] < retrained["KL from old"] / 5
    assert tuned["KL from its optimum"] < 0.01
    assert_drawn("fine_tuning")


@pytest.mark.parametrize("page", ["tabular", "fit_reward", "estimators"])
def test_the_code_on_a_reference_page_prints_what_its_comments_say(page, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL))
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The entropy term outweighs")
def test_a_temperature_escapes_a_local_optimum_gets_round_a_wall_and_keeps_both_routes():
    script, seeds = example("claims"), range(2)
    escapes, returns, shares = (script[name](seeds) for name in ("local_optimum", "robustness", "two_routes"))
    assert (escapes[-2, "τ = 0"], escapes[-2, "τ from 1 to 0"]) == (0, 2)
    assert returns["τ = 0.02, sampled"][1] > returns["τ = 0, sampled"][1] + 0.5
    assert shares["τ = 0"].max() < 0.01 and shares["τ = 0.02"].min() > 0.35
    assert_drawn("local_optimum", "robustness", "two_routes")
