"""Tune distilgpt2 to continue prompts positively, as a sentiment classifier judges. It needs the `lm` extra."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from sb3_softrl.finetune import FineTuner, LanguageModel

MODEL, JUDGE = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SETTINGS = {"temperature": 0.5, "learning_rate": "lin_6e-5", "group_size": 4, "batch_size": 4, "seed": 0}

THINGS = ["movie", "book", "meal", "hotel", "concert", "game", "trip", "show", "album", "class", "meeting", "phone"]
OPENINGS = [
    "I thought the {}",
    "The whole {} was",
    "Our {} will be",
    "After the {} we",
    "He said the {}",
    "So the {} got",
]
HELD_OUT_THINGS = ["film", "museum", "flight", "novel", "restaurant", "laptop", "festival", "interview"]
HELD_OUT_OPENINGS = ["That {} felt", "Honestly, the {}", "We left the {} and", "The new {} has"]
PROMPTS = [opening.format(thing) for opening in OPENINGS for thing in THINGS]
HELD_OUT = [opening.format(thing) for opening in HELD_OUT_OPENINGS for thing in HELD_OUT_THINGS]


def load_score():
    tokenizer, judge = AutoTokenizer.from_pretrained(JUDGE), AutoModelForSequenceClassification.from_pretrained(JUDGE)

    @torch.no_grad()
    def score(prompts, completions):
        """The log-odds that the whole text is positive."""
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        negative, positive = judge(**tokenizer(texts, padding=True, return_tensors="pt")).logits.T
        return positive - negative

    return score


def load_sampler():
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    return LanguageModel(model, tokenizer, max_new_tokens=12)


def main(steps=50):
    sampler, score = load_sampler(), load_score()
    tuner = FineTuner(sampler, score, **SETTINGS)
    before = tuner.evaluate(HELD_OUT)
    after = tuner.learn(PROMPTS, steps).evaluate(HELD_OUT)
    print(f"held-out score {before['score']:.2f} → {after['score']:.2f}, at a KL of {after['prior_kl']:.1f} nats")
    prompts = HELD_OUT[::7]
    for prompt, completion in zip(prompts, sampler.sample(prompts), strict=True):
        print(repr(prompt + completion))
    sampler.save_pretrained("positive_gpt2")
    return before, after


if __name__ == "__main__":
    main()
