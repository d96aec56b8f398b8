"""The job of examples/positive_text.py at several temperatures, and beside TRL's RLOO.

    python -m benchmarks.finetune --trl .venv-trl/bin/python

It takes about 30 minutes on one core. Run again, it keeps the finished runs in logs/finetune.
"""

import argparse
import json
import resource
import runpy
import subprocess
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from transformers import AutoModelForCausalLM

from sb3_softrl.finetune import FineTuner, LanguageModel

ROOT = Path(__file__).parents[1]
JOB = runpy.run_path(str(ROOT / "examples/positive_text.py"))
STEPS, TEMPERATURES = 50, (4.0, 1.5, 0.5, 0.0)


def held_out(sampler, score):
    """Figures from 8 completions of each held-out prompt, with a seed that no run has."""
    texts, scores = [], []

    def recording(prompts, completions):
        texts.extend(zip(prompts, completions, strict=True))
        scores.extend(score(prompts, completions).tolist())
        return scores[-len(prompts) :]

    figures = FineTuner(sampler, recording, prior=JOB["load_sampler"](), seed=1000).evaluate(JOB["HELD_OUT"])
    tokens = [token for _, completion in texts for token in completion.tokens]
    return figures | {
        "positive": float(np.mean(np.array(scores) > 0)),
        "distinct": len(set(tokens)) / len(tokens),
        "texts": [prompt + completion for prompt, completion in texts[::64]],
    }


def ours(score, steps=STEPS, between_steps=lambda: None, **settings):
    tuner = FineTuner(JOB["load_sampler"](), score, **JOB["SETTINGS"] | settings)
    clock = [time.process_time()]

    def callback(_):
        clock.append(time.process_time())
        between_steps()

    tuner.learn(JOB["PROMPTS"], steps, callback=callback, progress_bar=False)
    costs = {"seconds": np.diff(clock).tolist(), "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    return held_out(tuner.sampler, score) | costs | {"history": tuner.history}


def beside_trl(score, python, seed):
    """The two take turns step by step, so they meet the same load on the machine. Our code judges both models."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        command = [python, Path(__file__).with_name("finetune_trl.py"), folder, str(STEPS), str(seed)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def peers_step():
                print(file=peer.stdin, flush=True)
                seconds.append(float(peer.stdout.readline()))

            peer.stdout.readline()  # It has loaded.
            mine = ours(score, between_steps=peers_step, seed=seed)
            peak = float(peer.stdout.readline())
        sampler = JOB["load_sampler"]()
        tuned = AutoModelForCausalLM.from_pretrained(folder)
        theirs = held_out(LanguageModel(tuned, sampler.tokenizer, max_new_tokens=sampler.max_new_tokens), score)
    return {f"FineTuner, seed {seed}": mine, f"TRL, seed {seed}": theirs | {"seconds": seconds, "peak": peak}}


def plot(runs, picture):
    figure, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
    for temperature in TEMPERATURES:
        run = runs[name := f"τ = {temperature:g}"]
        curve = np.array([[log["train/prior_kl"], log["train/score"]] for log in run["history"]])
        (line,) = ax.plot(*curve.reshape(-1, 10, 2).mean(axis=1).T, ".-", label=name)
        ax.plot(run["prior_kl"], run["score"], "*", color=line.get_color(), markersize=13)
    ax.plot(runs["start"]["prior_kl"], runs["start"]["score"], "k*", markersize=13, label="held-out prompts")
    ax.set(xlabel="KL from distilgpt2, nats per completion", ylabel="score: log-odds of positive")
    ax.legend()
    figure.savefig(picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", help="a Python that has trl and this package")
    parser.add_argument("--seeds", type=int, default=1, help="for the comparison with TRL")
    parser.add_argument("--folder", type=Path, default=ROOT / "logs/finetune")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    record, score = options.folder / "runs.json", JOB["load_score"]()
    runs = json.loads(record.read_text()) if record.exists() else {}

    def keep(new):
        runs.update(new)
        record.write_text(json.dumps(runs))

    def run(name, **settings):
        if name not in runs:
            keep({name: ours(score, **settings)})

    def compare(seed):
        if options.trl and f"TRL, seed {seed}" not in runs:
            keep(beside_trl(score, options.trl, seed))

    compare(0)
    if "FineTuner, seed 0" in runs:  # The same run.
        keep({f"τ = {JOB['SETTINGS']['temperature']:g}": runs["FineTuner, seed 0"]})
    run("start", steps=0)
    for temperature in TEMPERATURES:
        run(f"τ = {temperature:g}", temperature=temperature)
    plot(runs, options.folder / "positive_text.png")
    for seed in range(1, options.seeds):
        compare(seed)

    print("| run | positive | score | KL | distinct tokens | CPU s per step | peak GiB so far |\n|---|" + "--:|" * 6)
    for name, one in sorted(runs.items()):
        print(
            f"| {name} | {one['positive']:.1%} | {one['score']:.2f} | {one['prior_kl']:.1f} | {one['distinct']:.0%} "
            f"| {np.median(one['seconds'] or [0]):.2f} | {one['peak']:.2f} |"
        )
    for name in ("start", *(f"τ = {temperature:g}" for temperature in TEMPERATURES)):
        print(name, *map(repr, runs[name]["texts"]), sep="\n  ")


if __name__ == "__main__":
    main()
