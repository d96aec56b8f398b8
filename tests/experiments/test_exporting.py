import numpy as np
import pytest
import torch as th

from sb3_softrl.cli import main
from sb3_softrl.deployment import files
from sb3_softrl.experiments import ExperimentError, export, load_run
from tests.experiments.toys import MODULE, quick

STACK = {"stable_baselines3.common.vec_env.VecFrameStack": {"n_stack": 2}}


def run_file(path, observations):
    if path.suffix == ".pt2":
        return th.export.load(path).module()(th.tensor(observations)).numpy()
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(["action"], {"observation": observations})[0]


@pytest.mark.parametrize("name", ["agent.pt2", pytest.param("agent.onnx", marks=pytest.mark.slow)])
def test_the_file_has_the_runs_normaliser_and_the_wrappers_are_named(name, tmp_path, capsys):
    params = {"normalize": True, "env_wrapper": {f"{MODULE}.Scale": {"factor": 0.5}}, "vec_env_wrapper": STACK}
    run = quick(tmp_path, env="Pendulum-v1", params=params)
    assert main(["export", str(run.path), "-o", str(path := tmp_path / "new folder" / name)]) == 0
    output = capsys.readouterr()
    assert output.out == f"{path}\n"
    assert f"{MODULE}.Scale(factor=0.5), stable_baselines3.common.vec_env.VecFrameStack(n_stack=2)" in output.err

    model, env = load_run(run.path)
    raw = np.random.default_rng(0).normal(size=(20, 6)).astype(np.float32)
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    assert run_file(path, raw) == pytest.approx(expected, abs=1e-6)
    assert model.predict(raw, deterministic=True)[0] != pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("algo", "params", "name", "message"),
    [
        ("ppo", {}, "agent.pt2", "holds a model of ppo; only sb3_softrl's"),
        ("kl_ppo", {"normalize": True, "frame_stack": 2}, "agent.pt2", "middle of the graph"),
        ("kl_ppo", {}, "agent.zip", r"must end in \.onnx or \.pt2"),
        ("kl_ppo", {}, "agent.onnx", r"pip install .*\[onnx\]"),
    ],
)
def test_a_refusal_gives_the_reason_and_keeps_the_earlier_file(algo, params, name, message, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "find_spec", lambda package: None)
    (tmp_path / name).write_text("earlier")
    with pytest.raises(ExperimentError, match=message):
        export(quick(tmp_path, algo, params=params).path, tmp_path / name)
    assert (tmp_path / name).read_text() == "earlier"
