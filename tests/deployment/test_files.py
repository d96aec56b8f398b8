"""An exported file acts as ``predict`` does in a process without this package, or is not written."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

import sb3_softrl
from tests.deployment.cases import CASES, assert_same, numpy_rule, questions, trained, under
from tests.support import ALL, BOX, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:At temperature=0", "ignore:The prior is a DQN", "ignore:.*Casting input"
)

FILES = [(case, ".onnx") for case in CASES]
FILES += [(case, ".pt2") for case in (*ALL, "SoftDQN under torch function", "KLPPO under MaskablePPO", "gSDE")]
QUICK = [("SoftDQN", ".onnx")]


@pytest.mark.parametrize(
    ("case", "suffix"), [pytest.param(*one, marks=[] if one in QUICK else pytest.mark.slow) for one in FILES]
)
def test_the_file_gives_predicts_actions(case, suffix, tmp_path, capfd):
    model, path = CASES[case](), tmp_path / f"agent{suffix}"
    raw, masks, answers = questions(model)
    model.export(path)
    assert list(tmp_path.iterdir()) == [path]
    assert capfd.readouterr() == ("", "")
    inputs = raw if isinstance(raw, dict) else {"observation": raw}
    np.savez(tmp_path / "in", **inputs, **{} if masks is None else {"action_masks": masks})
    script = Path(__file__).with_name("run_alone.py")
    subprocess.run([sys.executable, script, path, "in.npz", "out.npz"], cwd=tmp_path, check=True)
    results = np.load(tmp_path / "out.npz")
    assert list(results) == (list(answers) if suffix == ".onnx" else ["action"])
    # Near a smooth peak, rounding decides whether the search takes its shortest step, a 2048th of the range.
    slack = float(np.max(model.action_space.high - model.action_space.low)) / 2048 if "SoftQL" in case else 0
    for name, result in results.items():
        assert_same(result, np.concatenate([answers[name][:1], answers[name]]), slack)
    if suffix == ".onnx":
        assert str(Path(sb3_softrl.__file__).parent).encode() not in path.read_bytes()


@pytest.mark.slow
def test_the_pages_code_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    expected = names["model"].predict(names["batch"], deterministic=True)[0]
    for name in ("from_onnx", "from_module", "from_pt2"):
        assert_same(names[name], expected)


def test_exporting_does_not_change_a_run(tmp_path):
    model, twin = trained("KLPPO"), trained("KLPPO")
    model.export(tmp_path / "agent.pt2")
    np.testing.assert_array_equal(weights(model.learn(32)), weights(twin.learn(32)))


class Branching(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(latent_pi if latent_pi.max() < 2 else latent_pi / 2)


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (lambda: trained("KLPPO"), "agent.zip", "must end in .onnx or .pt2, got .*agent.zip"),
        (lambda: under("SoftDQN", lambda: numpy_rule), "agent.onnx", "does not run on tensors"),
        (lambda: trained("KLPPO", spaces.Dict(action=BOX)), "agent.onnx", "has the key 'action'"),
        (lambda: trained("KLPPO", policy=Branching), "agent.pt2", "Branching.*data-dependent"),
    ],
)
def test_a_refusal_gives_its_reason_and_spares_the_old_file(make, name, reason, tmp_path):
    path = tmp_path / name
    path.write_text("old")
    with pytest.raises(ValueError, match=reason):
        make().export(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"onnxscript, .* pip install '.\[onnx\]'"):
        trained("KLPPO").export(tmp_path / "agent.onnx")
