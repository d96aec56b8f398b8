"""The job of examples/positive_text.py beside TRL's RLOO.

    python -m benchmarks.finetune --trl .venv-trl/bin/python

It takes about 15 minutes on one core.
"""

import argparse
import resource
import runpy
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM

from sb3_softrl.finetune import FineTuner, LanguageModel

ROOT = Path(__file__).parents[1]
JOB = runpy.run_path(str(ROOT / "examples/positive_text.py"))


def held_out(sampler, score):
    """Figures from 8 completions of each held-out prompt, with a seed that no run has."""
    return FineTuner(sampler, score, prior=JOB["load_sampler"](), seed=1000).evaluate(JOB["HELD_OUT"])


def ours(score, steps, between_steps, seed):
    tuner = FineTuner(JOB["load_sampler"](), score, **JOB["SETTINGS"] | {"seed": seed})
    clock = [time.process_time()]

    def callback(_):
        clock.append(time.process_time())
        between_steps()

    tuner.learn(JOB["PROMPTS"], steps, callback=callback, progress_bar=False)
    costs = {"seconds": np.diff(clock).tolist(), "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}
    return held_out(tuner.sampler, score) | costs


def beside_trl(score, python, steps, seed):
    """The two take turns step by step, so they meet the same load on the machine. Our code judges both models."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        command = [python, Path(__file__).with_name("finetune_trl.py"), folder, str(steps), str(seed)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def peers_step():
                print(file=peer.stdin, flush=True)
                seconds.append(float(peer.stdout.readline()))

            peer.stdout.readline()  # It has loaded.
            mine = ours(score, steps, peers_step, seed)
            peak = float(peer.stdout.readline())
        sampler = JOB["load_sampler"]()
        tuned = AutoModelForCausalLM.from_pretrained(folder)
        theirs = held_out(LanguageModel(tuned, sampler.tokenizer, max_new_tokens=sampler.max_new_tokens), score)
    return {"FineTuner": mine, "TRL": theirs | {"seconds": seconds, "peak": peak}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl", required=True, help="a Python that has trl and this package")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| | score | KL | CPU s per step | peak GiB |\n|---|" + "--:|" * 4)
    for name, one in beside_trl(JOB["load_score"](), options.trl, options.steps, options.seed).items():
        figures = one["score"], one["prior_kl"], np.median(one["seconds"]), one["peak"]
        print(f"| {name} |", " | ".join(f"{figure:.2f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
