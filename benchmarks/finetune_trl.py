"""TRL's side of finetune.py, in TRL's own environment. It takes a step for each line that it reads."""

import resource
import runpy
import sys
import time
from pathlib import Path

from datasets import Dataset
from transformers import TrainerCallback
from trl import RLOOConfig, RLOOTrainer

JOB = runpy.run_path(str(Path(__file__).parents[1] / "examples/positive_text.py"))


class Turns(TrainerCallback):
    def __init__(self, pipe):
        self.pipe = pipe

    def on_train_begin(self, *args, **kwargs):
        print("ready", file=self.pipe, flush=True)

    def on_step_begin(self, *args, **kwargs):
        sys.stdin.readline()
        self.start = time.process_time()

    def on_step_end(self, *args, **kwargs):
        print(time.process_time() - self.start, file=self.pipe, flush=True)


def main(folder, steps, seed):
    turns, sys.stdout = Turns(sys.stdout), sys.stderr
    settings, sampler, score = JOB["SETTINGS"], JOB["load_sampler"](), JOB["load_score"]()
    # TRL gives GPT-2 no positions when it scores a padded prompt. Prompts of one length spare it that error.
    assert len({len(ids) for ids in sampler.tokenizer(JOB["PROMPTS"]).input_ids}) == 1
    config = RLOOConfig(
        output_dir=folder,
        max_steps=int(steps),
        seed=int(seed),
        beta=settings["temperature"],
        learning_rate=float(settings["learning_rate"].removeprefix("lin_")),
        lr_scheduler_type="linear",
        num_generations=settings["group_size"],
        per_device_train_batch_size=settings["group_size"] * settings["batch_size"],
        max_completion_length=sampler.max_new_tokens,
        disable_dropout=True,
        # These two are on by default, and would slow TRL down on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    sampler.tokenizer.pad_token = sampler.tokenizer.eos_token
    trainer = RLOOTrainer(
        sampler.model,
        lambda prompts, completions, **_: score(prompts, completions).tolist(),
        config,
        train_dataset=Dataset.from_dict({"prompt": JOB["PROMPTS"]}),
        processing_class=sampler.tokenizer,
        callbacks=[turns],
    )
    trainer.train()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, file=turns.pipe, flush=True)
    trainer.save_model(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
