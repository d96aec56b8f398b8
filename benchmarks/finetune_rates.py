"""FineTuner's own rate beside fixed ones: python -m benchmarks.finetune_rates. Finished runs are kept.

Every other argument has its default, except that the language models draw 4 × 4 completions a step.
"""

import argparse
import json
import re
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import torch as th

from sb3_softrl.finetune import FineTuner, LanguageModel

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_BATCHES = {"batch_size": 4, "group_size": 4}


@cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


class Speller(th.nn.Module):
    """Writes 6 letters out of 8, given a first one."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = (
            th.nn.Embedding(8, 16),
            th.nn.GRU(16, 32, batch_first=True),
            th.nn.Linear(32, 8),
        )

    def sample(self, inputs):
        letters, state = [inputs[:, None]], None
        for _ in range(6):
            features, state = self.gru(self.embed(letters[-1]), state)
            letters.append(self.head(features[:, 0]).softmax(-1).multinomial(1))
        return th.cat(letters[1:], dim=1)

    def log_prob(self, inputs, outputs):
        features, _ = self.gru(self.embed(th.cat([inputs[:, None], outputs[:, :-1]], dim=1)))
        return self.head(features).log_softmax(-1).gather(2, outputs[..., None])[..., 0]


def gru():
    """The score is the share of letters that are 3 on from the one before."""

    def score(inputs, letters):
        return (th.cat([inputs[:, None], letters], dim=1).diff() % 8 == 3).float().mean(dim=1)

    return Speller(), score, th.arange(8), th.arange(8).repeat(20), {}


def distilgpt2():
    job = example("positive_text")
    return job["load_sampler"](), job["load_score"](), job["PROMPTS"], job["HELD_OUT"], SMALL_BATCHES


def smollm2():
    """Answers are to be finished within 12 tokens, and to name the thing that was asked about."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def rows(things):
        asks = ("Tell me about a {}.", "What makes a good {}?", "Describe your last {}.", "Why do people like a {}?")
        return [
            {
                "prompt": [{"role": "system", "content": "Help."}, {"role": "user", "content": ask.format(thing)}],
                "thing": thing,
            }
            for ask in asks
            for thing in things
        ]

    def score(rows, texts):
        return [
            (text.ended + (row["thing"] in text) + bool(re.search("[.!?]", text))) / 3
            for row, text in zip(rows, texts, strict=True)
        ]

    name, job = "HuggingFaceTB/SmolLM2-135M-Instruct", example("positive_text")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), LoraConfig(r=8, lora_alpha=16))
    sampler = LanguageModel(model, AutoTokenizer.from_pretrained(name), max_new_tokens=12)
    return sampler, score, rows(job["THINGS"]), rows(job["HELD_OUT_THINGS"]), SMALL_BATCHES


# The job, its steps, and the fixed rates to try. distilgpt2's lies between the best two of seed 0. No rate can give
# SmolLM2 a score above 1.
JOBS = {
    "GRU": (gru, 200, [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]),
    "distilgpt2": (distilgpt2, 40, [5e-5]),
    "SmolLM2": (smollm2, 40, []),
}


def run(name, rate, seed):
    """The held-out figures at the end. A rate of None takes no step."""
    build, steps, _ = JOBS[name]
    th.manual_seed(seed)
    sampler, score, inputs, held_out, settings = build()
    tuner = FineTuner(sampler, score, learning_rate=rate or "auto", seed=seed, **settings)
    return tuner.learn(inputs, steps if rate else 0, progress_bar=False).evaluate(held_out), tuner.history


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(200, 203))
    parser.add_argument("--keep", type=Path, default=Path("logs/finetune_rates.jsonl"))
    parser.add_argument("--rates", nargs="+", type=float, help="in place of each job's fixed rates")
    parser.add_argument("--bf16", action="store_true", help="for matrix products: 3 times as fast, if the CPU has it")
    options = parser.parse_args()
    th.backends.mkldnn.matmul.fp32_precision = "bf16" if options.bf16 else "ieee"
    options.keep.parent.mkdir(parents=True, exist_ok=True)
    print("| model | rate | score | KL |\n|---|---|--:|--:|")
    with options.keep.open("a+") as file:
        file.seek(0)
        results = {tuple(job): result for job, result in map(json.loads, file)}
        for name in options.jobs:
            for rate in (None, "auto", *(options.rates or JOBS[name][2])):
                for job in ((name, rate, seed) for seed in options.seeds if (name, rate, seed) not in results):
                    results[job] = run(*job)[0]
                    print(json.dumps([job, results[job]]), file=file, flush=True)
                scores, kls = np.array(
                    [[results[name, rate, seed][key] for seed in options.seeds] for key in ("score", "prior_kl")]
                )
                print(
                    f"| {name} | {rate or 'untuned'} | {scores.mean():.2f} ({scores.min():.2f}) | {kls.mean():.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
