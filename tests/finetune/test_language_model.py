"""Tiny models with random weights, and a tokenizer of a few words."""

import json
import pickle
from collections import Counter
from itertools import product

import numpy as np
import peft
import pytest
import torch as th
import transformers
from numpy.testing import assert_allclose
from scipy.stats import chisquare
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from sb3_softrl.finetune import Completion, FineTuner, LanguageModel

START, END, A, B, C = range(5)
PROMPTS = ["a", "b c a b", "c c"]
IDS = {"vocab_size": 5, "bos_token_id": START, "eos_token_id": END}
TEMPLATE = "<s>{% for m in messages %} {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %} c{% endif %}"


def tokenizer(template="$A"):
    words = Tokenizer(models.WordLevel({"<s>": START, "</s>": END, "▁a": A, "▁b": B, "▁c": C}, unk_token="<s>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    words.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", START), ("</s>", END)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")


def model(kind):
    th.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, n_positions=12, initializer_range=0.3, **IDS)
        return transformers.GPT2LMHeadModel(config)
    if kind == "llama":
        size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(initializer_range=0.3, **size, **IDS))
    if kind == "mamba":  # It takes no positions.
        config = transformers.MambaConfig(
            hidden_size=8, num_hidden_layers=1, state_size=2, initializer_range=0.3, **IDS
        )
        return transformers.MambaForCausalLM(config)
    if kind in ("roberta", "encoder"):  # Its positions start after the padding token, which it never draws.
        size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        ids = IDS | {"vocab_size": 6, "pad_token_id": 5, "is_decoder": kind == "roberta"}
        bare = transformers.RobertaForCausalLM(transformers.RobertaConfig(initializer_range=0.5, **size, **ids))
        bare.lm_head.bias.data[5] = -100
        return bare
    if kind == "t5gemma":
        half = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        half |= IDS | {"num_key_value_heads": 2, "head_dim": 4, "pad_token_id": C, "initializer_range": 0.3}
        return transformers.T5GemmaForConditionalGeneration(
            transformers.T5GemmaConfig(encoder=half, decoder=dict(half), vocab_size=5)
        )
    size = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=START, **size, **IDS))


def sampler(kind, **settings):
    template = {"llama": "<s> $A", "t5": "$A </s>", "roberta": "<s> $A </s>"}.get(kind, "$A")
    return LanguageModel(model(kind), tokenizer(template), **{"max_new_tokens": 3} | settings)


def completions(*rows):
    return [Completion("", row) for row in rows]


def direct(lm, prompt_ids, tokens):
    """Each token's log-probability, from the bare model on one row without padding."""
    if lm.model.config.is_encoder_decoder:
        logits = lm.model.eval()(
            th.tensor([prompt_ids]), th.ones(1, len(prompt_ids)).long(), labels=th.tensor([tokens])
        ).logits[0]
    else:
        logits = lm.model.eval()(th.tensor([[*prompt_ids, *tokens]])).logits[0, len(prompt_ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def gradient(lm, log_probs):
    weights = [weight for weight in lm.parameters() if weight.requires_grad]
    return th.cat([one.flatten() for one in th.autograd.grad(log_probs.sum(), weights, materialize_grads=True)])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mamba", "t5"])
def test_log_prob_matches_the_frequencies_that_sample_draws(kind):
    lm, draws = sampler(kind), 3000
    # None of these may have a say, nor may dropout: the model is in training mode.
    lm.model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=5.0, min_length=9)
    every = [(*row, END)[:3] for size in range(4) for row in product([START, A, B, C], repeat=size)]
    drawn = lm.sample(PROMPTS * draws)
    for index, prompt in enumerate(PROMPTS):
        p = lm.log_prob([prompt] * len(every), completions(*every)).detach().double().sum(1).exp().numpy()
        assert p.sum() == pytest.approx(1, abs=1e-5)
        counter = Counter(completion.tokens for completion in drawn[index :: len(PROMPTS)])
        counts, common = np.array([counter[row] for row in every]), p * draws >= 5
        assert counts.sum() == draws and common.sum() > 10
        pooled = [[*values[common], values[~common].sum() + 1e-9] for values in (counts, draws * p / p.sum())]
        assert chisquare(*pooled).pvalue > 0.001
    assert lm.model.training


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mamba", "roberta", "t5", "t5gemma"])
@pytest.mark.parametrize("prompts", [PROMPTS, ["c a", "b c a b", "c a"]], ids=["distinct", "shared"])
def test_log_prob_and_its_gradient_are_the_models_own_whatever_else_is_in_the_batch(kind, prompts, monkeypatch):
    monkeypatch.setattr("sb3_softrl.finetune._language_model._WORTH_A_PASS", 1)
    lm, rows = sampler(kind), [(A, START, B), (END,), (C, END)]
    lm.sample(prompts)  # It checks itself.
    found = lm.log_prob(prompts, completions(*rows))
    end = -1 if kind == "roberta" else None
    own = [direct(lm, lm.tokenizer.encode(prompt)[:end], row) for prompt, row in zip(prompts, rows, strict=True)]
    assert_allclose(found.detach(), th.nn.utils.rnn.pad_sequence(own, batch_first=True).detach(), atol=1e-5)
    assert_allclose(gradient(lm, found), gradient(lm, th.cat(own)), atol=1e-4)


@pytest.mark.parametrize("build", [lambda: sampler("gpt2"), lambda: sampler("t5"), lambda: with_adapter("llama")])
def test_gradient_checkpointing_keeps_less_and_gives_the_same_gradient(build, monkeypatch):
    monkeypatch.setattr("sb3_softrl.finetune._language_model._WORTH_A_PASS", 1)
    lm, kept, gradients = build().train(), [], []
    for switch in (lm.model.gradient_checkpointing_disable, lm.model.gradient_checkpointing_enable):
        switch()
        kept.append([])
        with th.autograd.graph.saved_tensors_hooks(lambda one: kept[-1].append(one.numel()) or one, lambda one: one):
            found = lm.log_prob(PROMPTS * 2, completions((A, B)) * 6)
        gradients.append(gradient(lm, found))
    assert sum(kept[1]) < sum(kept[0]) / 2
    assert_allclose(*gradients, atol=1e-4)


def test_a_certain_token_still_counts_towards_the_length():
    lm = sampler("llama")
    lm.model.lm_head.weight.data *= 1e6
    drawn = lm.sample(PROMPTS)
    assert lm.log_prob(PROMPTS, drawn).abs().max() < 1e-20
    assert (lm.log_prob(PROMPTS, drawn) != 0).sum(1).tolist() == [len(one.tokens) for one in drawn]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_completion_stops_at_the_first_end_token_and_reads_as_text(kind):
    bare = model(kind)
    bare.generation_config.eos_token_id = [C]
    drawn = LanguageModel(bare, tokenizer(), max_new_tokens=3).sample(["a b"] * 300)
    assert {one.tokens[-1] for one in drawn if one.ended} == {END, C}
    for one in drawn:
        assert not {END, C} & set(one.tokens[:-1]) and (one.ended or len(one.tokens) == 3)
        text = "".join({A: " a", B: " b"}.get(token, "") for token in one.tokens)
        assert one == (text if kind == "gpt2" else text.lstrip())
    copy = pickle.loads(pickle.dumps(drawn[0]))
    assert (copy, copy.tokens, copy.ended) == (drawn[0], drawn[0].tokens, drawn[0].ended)


@pytest.mark.parametrize(
    ("kind", "prompt", "settings", "ids"),
    [
        ("gpt2", "", {}, [START]),
        ("gpt2", "a a b c", {"max_prompt_tokens": 2}, [B, C]),
        ("llama", "a a b c", {"max_prompt_tokens": 3}, [START, B, C]),
        ("t5", "a b c c", {"max_prompt_tokens": 3}, [A, B, END]),
        ("llama", [{"role": "user", "content": "a b"}], {}, [START, A, B, END, C]),
        ("llama", {"prompt": "a b", "answer": 1}, {}, [START, A, B]),
        ("llama", "<s> a b</s> c", {}, [START, A, B, END, C]),
        ("llama", [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}], {}, [START, A, END, B]),
        ("roberta", "a b", {}, [START, A, B]),
    ],
)
def test_what_the_model_is_given_for_a_prompt(kind, prompt, settings, ids):
    lm = sampler(kind, **settings)
    lm.tokenizer.chat_template = TEMPLATE
    assert_allclose(lm.log_prob([prompt], completions((A, B)))[0].detach(), direct(lm, ids, (A, B)).detach(), atol=1e-5)


def test_a_prompt_that_does_not_fit_is_cut_with_a_warning():
    lm = sampler("gpt2")
    with pytest.warns(UserWarning, match="cut to the 9 tokens"):
        log_probs = lm.log_prob(["a " * 30 + "b"], completions((A, B, C)))
    assert_allclose(log_probs[0].detach(), direct(lm, [A] * 8 + [B], (A, B, C)).detach(), atol=1e-5)


def count_b(prompts, texts):
    return [text.count("b") for text in texts]


def tuner(lm, **settings):
    return FineTuner(lm, count_b, temperature=0.2, learning_rate=0.03, batch_size=3, seed=0, **settings)


@pytest.mark.parametrize(
    ("kind", "auto"), [("gpt2", transformers.AutoModelForCausalLM), ("t5", transformers.AutoModelForSeq2SeqLM)]
)
def test_it_learns_and_saves_for_from_pretrained(kind, auto, tmp_path):
    lm = sampler(kind)
    run = tuner(lm, micro_batch_size=16)
    before = run.evaluate(PROMPTS * 4)["score"]
    assert run.learn(PROMPTS, 15, progress_bar=False).evaluate(PROMPTS * 4)["score"] > before + 1

    lm.save_pretrained(tmp_path)
    again = LanguageModel(
        auto.from_pretrained(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path), max_new_tokens=3
    )
    drawn = lm.sample(PROMPTS)
    assert_allclose(again.log_prob(PROMPTS, drawn).detach(), lm.log_prob(PROMPTS, drawn).detach(), atol=1e-5)


def with_adapter(kind, **settings):
    config = peft.LoraConfig(
        **settings,
        r=2,
        lora_dropout=0.5,
        init_lora_weights=False,
        task_type="SEQ_2_SEQ_LM" if kind == "t5" else "CAUSAL_LM",
        modules_to_save=["lm_head"] if kind == "llama" else None,
    )
    bare = sampler(kind)
    return LanguageModel(peft.get_peft_model(bare.model, config), bare.tokenizer, max_new_tokens=3)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_with_an_adapter_the_prior_is_the_start_and_shares_the_frozen_weights(kind, tmp_path):
    lm, bare = with_adapter(kind), sampler(kind)
    frozen = {weight for weight in lm.parameters() if not weight.requires_grad}
    run = tuner(lm).learn(PROMPTS, 3, progress_bar=False)
    assert frozen == {weight for weight in lm.parameters() if not weight.requires_grad}
    assert frozen == set(run.prior.parameters()) & set(lm.parameters())
    assert sum(map(th.numel, frozen)) == sum(map(th.numel, bare.parameters()))
    drawn = lm.sample(PROMPTS)
    tuned = lm.log_prob(PROMPTS, drawn).detach()
    assert_allclose(run.prior.log_prob(PROMPTS, drawn), with_adapter(kind).log_prob(PROMPTS, drawn).detach(), atol=1e-6)
    assert (tuned - run.prior.log_prob(PROMPTS, drawn)).abs().max() > 0.05

    lm.save_pretrained(tmp_path)
    again = LanguageModel(peft.PeftModel.from_pretrained(bare.model, tmp_path), bare.tokenizer, max_new_tokens=3)
    assert_allclose(again.log_prob(PROMPTS, drawn).detach(), tuned, atol=1e-5)


def with_adapter_put_in():
    lm = sampler("llama")
    lm.model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    return lm


@pytest.mark.parametrize("build", [lambda: with_adapter("llama"), with_adapter_put_in])
def test_a_run_of_format_1_keeps_its_bare_prior_and_its_rate(build, tmp_path):
    FineTuner(build(), count_b).save(tmp_path / "new")
    with np.load(tmp_path / "new/tuner.npz") as arrays:
        state = {"seed": 0, "adapted": {}, "history": []}
        manifest = json.loads(arrays["manifest"].tobytes()) | {"format_version": 1, "state": state}
        np.savez(
            tmp_path / "tuner.npz", **dict(arrays, manifest=np.frombuffer(json.dumps(manifest).encode(), np.uint8))
        )
    FineTuner(build(), count_b).load(tmp_path).save(tmp_path)
    run, drawn = FineTuner(build(), count_b).load(tmp_path).learn(PROMPTS, 2), build().sample(PROMPTS)
    assert [(log["train/learning_rate"], log["train/temperature"]) for log in run.history] == [(1e-5, 0.05)] * 2
    assert_allclose(run.prior.log_prob(PROMPTS, drawn), sampler("llama").log_prob(PROMPTS, drawn).detach(), atol=1e-6)
    assert run.load(tmp_path / "new").evaluate(PROMPTS)["prior_kl"] == pytest.approx(0, abs=1e-6)


def test_a_file_from_an_adapter_of_another_scale_is_refused(tmp_path):
    tuner(with_adapter("llama")).save(tmp_path)
    with pytest.raises(ValueError, match=r"scaled by \[4.0\] there, and scaled by \[16.0\] here"):
        tuner(with_adapter("llama", lora_alpha=32)).load(tmp_path / "tuner.npz")


@pytest.mark.parametrize("build", [lambda: sampler("gpt2"), lambda: with_adapter("llama")], ids=["tied", "adapter"])
def test_resuming_is_bit_exact(build, tmp_path):
    whole = tuner(build(), n_epochs=2).learn(PROMPTS, 2, progress_bar=False)
    whole.save(tmp_path)
    resumed = tuner(build(), n_epochs=2).load(tmp_path)
    for run in (whole, resumed):
        run.learn(PROMPTS, 2, progress_bar=False)
    assert all(map(th.equal, whole.sampler.parameters(), resumed.sampler.parameters()))


@pytest.mark.parametrize("chat", [False, True])
def test_a_reward_function_for_trl_gets_the_columns(chat):
    async def reward(completions, letter, prompts, completion_ids, trainer_state, **kwargs):
        assert prompts[0] in [row["prompt"] for row in rows] and trainer_state.max_steps == 2
        texts = [one[0]["content"] if chat else one for one in completions]
        assert completion_ids == [list(text.tokens) for text in texts]
        return [text.count(one) for text, one in zip(texts, letter, strict=True)]

    def own(rows, texts):
        return [text.count(row["letter"]) for row, text in zip(rows, texts, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": one}] if chat else one, "letter": one} for one in "ab"]
    histories = []
    for score in (reward, own):
        lm = sampler("llama")
        lm.tokenizer.chat_template = TEMPLATE
        histories.append(FineTuner(lm, score, batch_size=2, seed=0).learn(rows, 2).history)
    assert histories[0] == histories[1]


def with_virtual_tokens():
    return peft.get_peft_model(model("gpt2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LanguageModel("gpt2", tokenizer()), "model must come from AutoModelForCausalLM .* got a str"),
        (lambda: LanguageModel(model("gpt2").transformer, tokenizer()), "got a GPT2Model"),
        (lambda: LanguageModel(model("gpt2"), "gpt2"), "tokenizer must come from AutoTokenizer"),
        (lambda: LanguageModel(with_virtual_tokens(), tokenizer()), "use one such as LoRA"),
        (lambda: sampler("gpt2", max_new_tokens=11), "max_new_tokens must be at most 10"),
        (lambda: sampler("gpt2").sample("a b"), "must be a list of prompts"),
        (lambda: sampler("gpt2").sample([{"text": "a"}]), 'a column named "prompt", but has .*text'),
        (lambda: sampler("gpt2").sample([{"prompt": None}]), "a string or a list of messages, got None"),
        (lambda: sampler("encoder").sample(PROMPTS), "log_prob is .* from what sample drew.*is_decoder=True"),
        (lambda: sampler("gpt2").sample([[{"role": "user", "content": "a"}]]), "no chat template"),
        (lambda: sampler("gpt2").log_prob(["a"], ["b"]), "outputs must be what sample drew"),
        (lambda: FineTuner(model("gpt2"), count_b), "Wrap a model from transformers in LanguageModel"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
