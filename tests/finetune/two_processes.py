"""What each of two processes runs. It writes down what it saw, for test_accelerate.py."""

import json
import sys
from pathlib import Path

from accelerate import Accelerator

from tests.finetune import toy

SETTINGS = {"n_epochs": 2, "target_prior_kl": 0.1, "kl_target": 1e-4}


def run(accelerator, folder, micro_batch_size):
    rank, batches = accelerator.process_index, []

    def score(inputs, words):
        batches.append((inputs, words))
        return toy.score(inputs, words)

    def build(**settings):
        # Only the first process's starting weights and seed count.
        sampler = toy.Words(seed=rank)
        return toy.tuner(sampler, seed=rank, batch_size=3, accelerator=accelerator, **SETTINGS, **settings)

    def stop_from_the_second_process(tuner):
        return not (rank == 1 and tuner.num_steps == 3)

    whole = toy.learn(build(score=score, micro_batch_size=micro_batch_size), 6)
    paused = toy.learn(build(micro_batch_size=micro_batch_size), 6, callback=stop_from_the_second_process)
    paused.save(folder)
    resumed = toy.learn(build(micro_batch_size=micro_batch_size).load(folder), 3)
    return {
        "batches": batches[:],
        "logits": whole.sampler.logits.tolist(),
        "history": whole.history,
        "resumed": resumed.sampler.logits.tolist(),
        "evaluation": whole.evaluate([1]),
    }


def main(folder):
    accelerator = Accelerator(cpu=True)
    results = [run(accelerator, folder, size) for size in (None, 5)]
    Path(folder, f"{accelerator.process_index}.json").write_text(json.dumps(results))
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main(sys.argv[1])
