import csv
import itertools
import json
import logging

import markdown
import numpy as np
import pytest
from PIL import Image

from sb3_softrl.cli import main
from sb3_softrl.experiments import ExperimentError, report
from sb3_softrl.experiments.reports import summary
from sb3_softrl.experiments.reports.aggregates import bootstrap_interval, interquartile_mean
from tests.experiments.toys import quick


def fake_run(root, seed, score, algo="kl_ppo", env="Env-v0", **config):
    """The files of a scored run, whose training return rises in a line to `score`."""
    folder = root / algo / f"{env}_{len(list(root.glob(f'{algo}/*'))) + 1}"
    (folder / env).mkdir(parents=True)
    (folder / env / "args.yml").write_text(json.dumps({"algo": algo, "env": env, "seed": seed}))
    (folder / env / "config.yml").write_text(json.dumps({"n_timesteps": 100, **config}))
    steps = range(10 + seed, 101 + seed, 10)
    rows = ({"timesteps": step, "rollout/ep_rew_mean": (score or 0) * step / 100} for step in steps)
    (folder / "progress.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if score is not None:
        (folder / f"{env}.zip").touch()
        record = {"mean_return": score, "episodes": 9, "deterministic": True, "timesteps": 100, "wall_time": seed}
        (folder / "score.json").write_text(json.dumps(record))
    return folder


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_interval_is_that_of_all_possible_resamples():
    values = np.array([1.0, 2.0, 4.0, 8.0, 100.0])
    assert interquartile_mean(values) == pytest.approx(14 / 3)
    exact = [np.mean(sorted(resample)[1:-1]) for resample in itertools.product(values, repeat=5)]
    low, high = bootstrap_interval(values)
    # 10,000 resamples find the 2.5% quantile to within 0.5%, which is three standard errors.
    assert np.quantile(exact, 0.02) <= low <= np.quantile(exact, 0.03)
    assert np.quantile(exact, 0.97) <= high <= np.quantile(exact, 0.98)


def test_table_csv_and_curves_hold_the_statistics_over_seeds(tmp_path, monkeypatch):
    figures, save = [], summary.save_figure
    monkeypatch.setattr(summary, "save_figure", lambda figure, *rest: (figures.append(figure), save(figure, *rest)))
    for seed, score in enumerate([10, 20, 40, 1000]):
        fake_run(tmp_path, seed, score)
        fake_run(tmp_path, seed, -500, "ppo")
    fake_run(tmp_path, 0, 0.25, "ppo", "Other-v0")
    fake_run(tmp_path, 4, None)

    text = report(tmp_path).read_text()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:5]]
    assert table == [
        ["Env-v0", "kl_ppo", "4", "100", "267.5", "30.0", "10.0 to 1,000.0", "1.5"],
        ["Env-v0", "ppo", "4", "100", "-500.0", "-500.0", "-500.0 to -500.0", "1.5"],
        ["Other-v0", "ppo", "1", "100", "0.25", "0.25", "n/a", "0.0"],
    ]
    assert "kl_ppo/Env-v0_5: not finished" in text
    listed = rows(tmp_path / "report.csv")
    assert [(row["iqm"], row["iqm_low"]) for row in listed] == [("30.0", "10.0"), ("-500.0", "-500.0"), ("0.25", "")]
    assert [float(row["mean_return"]) for row in rows(tmp_path / "scores.csv")] == [10, 20, 40, 1000, *[-500] * 4, 0.25]
    first, second = figures[0].axes
    steps, returns = first.lines[0].get_data()
    assert (steps[0], steps[-1]) == (13, 100), "where all four seeds have data"
    assert returns == pytest.approx(30 * steps / 100)
    assert (len(first.collections), len(second.collections)) == (2, 0), "one seed has no band"
    assert Image.open(tmp_path / "report.png").format == "PNG"
    assert report(tmp_path, tmp_path / "again").read_text() == text


def test_different_configs_and_folders_are_never_pooled_and_a_seed_counts_once(tmp_path):
    fake_run(tmp_path / "a", 0, 1, gamma=0.5)
    fake_run(tmp_path / "a", 1, 2, gamma=0.9)
    fake_run(tmp_path / "b", 0, 3, gamma=0.5)
    fake_run(tmp_path / "b", 0, 4, gamma=0.5)
    assert "b/kl_ppo/Env-v0_1: Env-v0_2 repeats its seed" in report(tmp_path).read_text()
    assert [(row["algorithm"], row["seeds"], row["mean"]) for row in rows(tmp_path / "report.csv")] == [
        ("a/kl_ppo (gamma=0.5)", "1", "1.0"),
        ("a/kl_ppo (gamma=0.9)", "1", "2.0"),
        ("b/kl_ppo", "1", "4.0"),
    ]


def test_scores_over_different_episodes_are_never_pooled(tmp_path):
    fake_run(tmp_path, 0, 1)
    assert "over 9 episodes, with the most likely actions" in report(tmp_path).read_text()
    score = fake_run(tmp_path, 1, 2) / "score.json"
    score.write_text(json.dumps({**json.loads(score.read_text()), "episodes": 100}))
    assert "over 9 or 100 episodes" in report(tmp_path).read_text()
    assert [row["algorithm"] for row in rows(tmp_path / "report.csv")] == [f"kl_ppo (episodes={n})" for n in (9, 100)]


def test_linked_folders_are_found_and_count_once(tmp_path):
    root = tmp_path / "all"
    fake_run(tmp_path / "elsewhere", 0, 1)
    fake_run(root / "own", 0, 2)
    for name, target in {"linked": tmp_path / "elsewhere", "latest": root / "own", "loop": root}.items():
        (root / name).symlink_to(target)
    assert "Left out" not in report(root).read_text()
    assert [row["algorithm"] for row in rows(root / "report.csv")] == ["linked/kl_ppo", "own/kl_ppo"]


@pytest.mark.parametrize(
    ("name", "content", "seeds"),
    [
        ("progress.jsonl", "{\n", "2"),
        ("evaluations.npz", "", "2"),
        ("score.json", "", "1"),
        ("progress.jsonl", '5\n{"timesteps": 1, "rollout/ep_rew_mean": "a"}\n', "2"),
        (
            "score.json",
            '{"mean_return": NaN, "episodes": 9, "deterministic": true, "timesteps": 1, "wall_time": 1}',
            "1",
        ),
        (
            "score.json",
            '{"mean_return": 1, "episodes": [], "deterministic": true, "timesteps": 1, "wall_time": 1}',
            "1",
        ),
        ("Env-v0/args.yml", "", "1"),
        ("Env-v0/args.yml", "algo: kl_ppo\nenv: Env-v0", "1"),
        ("Env-v0/args.yml", None, "1"),
        ("Env-v0/config.yml", None, "1"),
    ],
)
def test_one_damaged_file_is_named_and_spares_the_rest(name, content, seeds, tmp_path, caplog):
    fake_run(tmp_path, 0, 1)
    path = fake_run(tmp_path, 1, 2) / name
    path.unlink() if content is None else path.write_text(content)
    text = report(tmp_path).read_text()
    assert [row["seeds"] for row in rows(tmp_path / "report.csv")] == [seeds]
    assert path.name in (caplog.text if seeds == "2" else text)
    assert "(report.png)" in text


def test_a_folders_name_stays_text(tmp_path):
    name = '=SUM(1,2) | <b>*x* _y_ "é" [a](b) $\\oops$'
    fake_run(tmp_path / name, 0, -1)
    html = markdown.markdown(report(tmp_path).read_text(encoding="utf-8"), extensions=["tables"])
    assert '<td>=SUM(1,2) | &lt;b&gt;*x* _y_ "é" [a](b) &#36;\\oops&#36;/kl_ppo</td>' in html
    (row,) = rows(tmp_path / "report.csv")
    assert (row["algorithm"], row["mean"]) == (f"'{name}/kl_ppo", "-1.0")


@pytest.mark.filterwarnings("ignore:Glyph")
def test_control_characters_and_undecodable_bytes_are_spelled_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # A parallel worker cannot send such a captured log.
    name, spelled = "a\r=1\n\x1b[2J\x9b\u202e\udce9 日本", r"a\r=1\n\x1b[2J\x9b\u202e\udce9 日本"
    fake_run(tmp_path / name, 0, 1)
    (fake_run(tmp_path / name, 1, 1) / "score.json").unlink()
    assert main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr()
    assert (output.out + output.err).replace("\n", "").isprintable() and spelled in output.err
    assert f"<td>{spelled}/kl_ppo</td>" in markdown.markdown(output.out, extensions=["tables"])
    assert [row["algorithm"] for row in rows(tmp_path / "scores.csv")] == [f"{spelled}/kl_ppo"]


def test_a_run_whose_env_raises_or_exits_while_it_is_scored_is_left_out(tmp_path):
    fake_run(tmp_path, 0, 1)
    for how in ("RuntimeError", "SystemExit"):
        quick(tmp_path / how, env="Faulty-v0", env_kwargs={"how": how})
    text = report(tmp_path).read_text()
    assert "Faulty-v0_1: RuntimeError: simulator lost" in text and "Faulty-v0_1: SystemExit: simulator lost" in text
    assert [row["env"] for row in rows(tmp_path / "report.csv")] == ["Env-v0"]


def test_runs_from_train_are_scored_first_and_a_damaged_one_is_left_out(tmp_path):
    good = quick(tmp_path, env_kwargs={"pay": 3})
    quick(tmp_path, "ppo").model_path.write_bytes(b"cut")
    for folder in (good.path, good.path.parent, tmp_path):
        text = report(folder).read_text()
        assert [(row["algorithm"], row["mean"]) for row in rows(folder / "report.csv")] == [("kl_ppo", "15.0")]
    assert "not a whole model file" in text


def test_a_folder_without_a_finished_run_is_an_error(tmp_path):
    fake_run(tmp_path, 0, None)
    with pytest.raises(ExperimentError, match="holds no finished run"):
        report(tmp_path)


def test_if_no_run_can_be_scored_that_is_an_error_and_an_earlier_report_does_not_stay(tmp_path):
    folder = fake_run(tmp_path, 0, 1)
    report(tmp_path)
    (folder / "score.json").write_text('{"mean_return": NaN}')
    with pytest.raises(ExperimentError, match=r"could be scored.*no finite mean_return"):
        report(tmp_path)
    assert rows(tmp_path / "report.csv") == [] and (tmp_path / "report.md").read_text().startswith("Left out")
