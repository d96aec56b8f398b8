import numpy as np
import pytest
from PIL import Image

from sb3_softrl.experiments import ExperimentError, plot
from sb3_softrl.experiments.reports import plots
from sb3_softrl.experiments.runs.logs import read_curves
from tests.experiments.toys import quick


@pytest.fixture
def panels(monkeypatch):
    """The lines of the last figure that was saved, by the title of their panel."""
    seen, save = {}, plots.save_figure

    def spy(figure, labels, path):
        save(figure, labels, path)
        seen.update({panel.get_title("left"): [line.get_ydata() for line in panel.lines] for panel in figure.axes})
        seen["legend"] = [text.get_text() for text in figure.legends[0].get_texts()]

    monkeypatch.setattr(plots, "save_figure", spy)
    return seen


def test_each_run_feeds_the_panels_that_it_logged(tmp_path, panels):
    ours = quick(tmp_path, params={"kl_target": 10.0}, n_timesteps=128, env_kwargs={"pay": 2})
    soft = quick(tmp_path, "soft_dqn", params={"temperature": 0.25}, eval_freq=32)
    stock = quick(tmp_path, "ppo", "CartPole-v1").path.rename(tmp_path / r"_$\oops$")
    picture = plot([ours.path, soft.path, stock], tmp_path / "new/all.png")
    assert Image.open(picture).format == "PNG"
    returns, entropy, kl, beta, tau, legend = panels.values()
    assert (set(returns[0]), set(returns[1])) == ({10}, {5})
    assert len(entropy) == 3 and entropy[2] == pytest.approx(np.log(2), abs=0.01)
    assert len(kl) == 2
    assert [line.tolist() for line in beta] == [[1, 0.5, 0.125]], "the last update replaces the one before at step 128"
    assert [set(line) for line in tau] == [{0.25}]
    assert legend[2].endswith(r"/_$\oops$")


def test_without_a_progress_file_the_monitor_gives_the_curve_that_sb3_logs(tmp_path):
    run = quick(tmp_path, "dqn", "CartPole-v1", n_timesteps=400)
    steps, expected = read_curves(run.path)["rollout/ep_rew_mean"]
    (run.path / "progress.jsonl").unlink()
    assert np.interp(steps, *read_curves(run.path)["rollout/ep_rew_mean"]) == pytest.approx(expected)


def test_a_half_written_line_is_ignored_and_a_damaged_one_is_named(tmp_path):
    run = quick(tmp_path)
    with (run.path / "progress.jsonl").open("a") as file:
        file.write('{"timesteps": 9')
        file.flush()
        assert plot(run.path) == run.path / "curves.png"
        file.write("\n")
    with pytest.raises(ExperimentError, match=r"progress\.jsonl"):
        plot(run.path)


def test_the_picture_cannot_replace_a_model(tmp_path):
    run = quick(tmp_path)
    with pytest.raises(ExperimentError, match=r"must end in \.png"):
        plot(run.path, run.model_path)
