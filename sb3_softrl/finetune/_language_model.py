"""A model from ``transformers`` as a sampler."""

import inspect
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.extras import import_extra
from sb3_softrl.common.rules import integer, optional
from sb3_softrl.finetune._samplers import without_dropout
from sb3_softrl.finetune._scores import brief

# Text, or a conversation such as [{"role": "user", "content": "Hello"}].
Prompt = str | Sequence[Mapping[str, Any]]


class Completion(str):
    """Generated text that remembers its tokens, since tokenising the text again may give others."""

    tokens: tuple[int, ...]
    """The tokens that were drawn, with the end token if there was one."""
    ended: bool
    """Whether the model ended the text, rather than ``max_new_tokens``."""

    def __new__(cls, text: str, tokens: Sequence[int] = (), ended: bool = False) -> "Completion":
        completion = super().__new__(cls, text)
        completion.tokens, completion.ended = tuple(tokens), ended
        return completion


def _choose(logits: th.Tensor) -> th.Tensor:
    """A draw from each row's softmax, from (n, V) to (n, 1)."""
    probabilities = logits.float().softmax(dim=-1)
    require_finite("sum of the next token's probabilities", probabilities.sum().item())
    if logits.device.type != "cpu":
        return probabilities.multinomial(1)
    # multinomial draws V random numbers a row, which is slow on a CPU. The inverse CDF draws one.
    cdf = probabilities.cumsum(dim=-1, dtype=th.float64)
    return th.searchsorted(cdf, (1 - th.rand_like(cdf[:, :1])) * cdf[:, -1:])


class LanguageModel(nn.Module):
    """Draws from a model's plain softmax, with no dropout and none of the sampling settings of its generation config.

    A prompt is a string, or a list of messages for the tokenizer's chat template.

    :param model: A causal or an encoder-decoder model from ``transformers``, with or without a PEFT adapter.
    :param tokenizer: Its tokenizer. It needs no padding token, and is not changed.
    :param max_new_tokens: A completion stops here, unless an end token of the tokenizer or the model comes first.
    :param max_prompt_tokens: A longer prompt loses its start for a causal model, and its end for an encoder. By default
        a prompt is cut only to fit the model, with a warning.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, max_new_tokens: int = 32, max_prompt_tokens: int | None = None
    ) -> None:
        super().__init__()
        transformers = import_extra("transformers", "lm")
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not isinstance(base, transformers.PreTrainedModel) or not base.can_generate():
            raise TypeError(
                f"model must come from AutoModelForCausalLM or AutoModelForSeq2SeqLM, got a {type(model).__name__}"
            )
        if base is not model and model.active_peft_config.is_prompt_learning:
            raise ValueError("Adapters that add tokens to the prompt are not supported: use one such as LoRA")
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise TypeError(f"tokenizer must come from AutoTokenizer, got a {type(tokenizer).__name__}")
        self.model, self.tokenizer = model, tokenizer
        self.max_new_tokens = integer(1)("max_new_tokens", max_new_tokens)
        self.max_prompt_tokens = optional(integer(2))("max_prompt_tokens", max_prompt_tokens)

        self._causal = not base.config.is_encoder_decoder
        self._arguments = set(inspect.signature(base.forward).parameters)
        self._cache = "cache" if "cache" in self._arguments else "past_key_values"  # Its name in older releases.
        ends = base.generation_config.eos_token_id
        self._ends = sorted({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})
        self._decoder_start = getattr(base.config, "decoder_start_token_id", None)
        if not self._causal and self._decoder_start is None:
            raise ValueError("An encoder-decoder model needs model.config.decoder_start_token_id, which is not set")
        # Relative positions, such as T5's, set no limit.
        positions = getattr(base.config.get_text_config(decoder=True), "max_position_embeddings", None) or 2**31
        if self.max_new_tokens > positions - 2:
            raise ValueError(f"max_new_tokens must be at most {positions - 2} for this model, got {max_new_tokens}")
        self._room = positions - self.max_new_tokens if self._causal else positions

    @th.no_grad()
    def sample(self, inputs: Sequence[Prompt]) -> list[Completion]:
        """One completion for each prompt. Its text has no special tokens."""
        prompts = self._encode(inputs)
        drawn: dict[int, list[int]] = {}
        with without_dropout(self):
            for rows, ids, mask in self._batches(prompts):
                drawn.update(zip(rows, self._draw(ids, mask).tolist(), strict=True))
        return [self._decode(prompt, prompts[row], drawn[row]) for row, prompt in enumerate(inputs)]

    def log_prob(self, inputs: Sequence[Prompt], outputs: Sequence[Completion]) -> th.Tensor:
        """The log-probability of each token of each completion, (n, T), with 0 at padding."""
        for output in outputs:
            if not getattr(output, "tokens", None):
                raise TypeError(f"outputs must be what sample drew, or Completion(text, tokens), got {brief(output)}")
        tokens, real = self._pad([output.tokens for output in outputs], left=False)
        log_probs, width = tokens.new_zeros(tokens.shape, dtype=th.float32), tokens.shape[1]
        with without_dropout(self):
            for rows, ids, mask in self._batches(self._encode(inputs)):
                logits = self._run(ids, mask, tokens[rows, :-1], keep=width, use_cache=False).logits[:, -width:]
                log_probs[rows] = logits.float().log_softmax(-1).to(ids.device).gather(2, tokens[rows, :, None])[..., 0]
        # The offset tells a token that is certain from padding.
        return (log_probs - 1e-30).masked_fill(real == 0, 0)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save the model, or only its adapter, and the tokenizer, for ``from_pretrained``."""
        os.makedirs(folder, exist_ok=True)  # Given a file, transformers would only log an error.
        self.model.save_pretrained(os.fspath(folder))
        self.tokenizer.save_pretrained(os.fspath(folder))

    def _batches(self, prompts: list[list[int]]) -> Iterator[tuple[list[int], th.Tensor, th.Tensor]]:
        """Rows that can run together, their tokens and mask. Padding would shift a model that takes no positions."""
        together = not self._causal or "position_ids" in self._arguments
        for length in sorted({0 if together else len(ids) for ids in prompts}):
            rows = [row for row, ids in enumerate(prompts) if together or len(ids) == length]
            yield rows, *self._pad([prompts[row] for row in rows], left=self._causal)

    def _draw(self, ids: th.Tensor, mask: th.Tensor) -> th.Tensor:
        """Tokens for each prompt, until every row has had an end token."""
        drawn, end_tokens = ids[:, :0], ids.new_tensor(self._ends)
        past: dict[str, Any] = {}
        while drawn.shape[1] < self.max_new_tokens and not th.isin(drawn, end_tokens).any(dim=1).all():
            result = self._run(ids, mask, drawn, keep=1, use_cache=True, **past)
            past = {self._cache: result.get(self._cache)}
            if not self._causal:
                past["encoder_outputs"] = (result.encoder_last_hidden_state,)
            drawn = th.cat([drawn, _choose(result.logits[:, -1]).to(ids)], dim=1)
        return drawn

    def _run(self, ids: th.Tensor, mask: th.Tensor, drawn: th.Tensor, keep: int, **kwargs: Any) -> Any:
        """The model on the prompts and the tokens drawn so far. With a cache, it is fed only the last of them."""
        fresh = slice(None) if kwargs.get(self._cache) is None else slice(-1, None)
        if not self._causal:
            drawn = th.cat([ids.new_full((len(ids), 1), self._decoder_start), drawn], dim=1)  # type: ignore[arg-type]
            return self.model(input_ids=ids, attention_mask=mask, decoder_input_ids=drawn[:, fresh], **kwargs)
        ids, mask = th.cat([ids, drawn], dim=1), th.cat([mask, th.ones_like(drawn)], dim=1)
        if "position_ids" in self._arguments:  # They count from a prompt's own first token, not from its padding.
            kwargs |= {"attention_mask": mask, "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, fresh]}
        if "logits_to_keep" in self._arguments:  # A count would slice, and a frozen head is slow on a strided input.
            kwargs["logits_to_keep"] = th.arange(-keep, 0, device=ids.device)
        return self.model(input_ids=ids[:, fresh], **kwargs)

    def _encode(self, inputs: Sequence[Prompt]) -> list[list[int]]:
        if isinstance(inputs, str):
            raise TypeError(f"inputs must be a list of prompts, got the string {brief(inputs)}")
        return [self._truncate(self._tokenize(prompt)) for prompt in inputs]

    def _tokenize(self, prompt: Prompt) -> list[int]:
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
            return tokenizer.encode(prompt, verbose=False) or [start]
        if not isinstance(prompt, Sequence) or not prompt or not all(isinstance(one, Mapping) for one in prompt):
            raise TypeError(f"A prompt must be a string or a list of messages, got {brief(prompt)}")
        if tokenizer.chat_template is None:
            raise ValueError(f"The tokenizer has no chat template, so a prompt must be a string, got {brief(prompt)}")
        # The template writes the special tokens itself.
        text = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, tokenize=False)
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _truncate(self, ids: list[int]) -> list[int]:
        limit = min(self.max_prompt_tokens or self._room, self._room)
        if len(ids) <= limit:
            return ids
        if limit != self.max_prompt_tokens:
            warnings.warn(
                f"Prompts are cut to the {limit} tokens that fit the model: set max_prompt_tokens", stacklevel=2
            )
        # A start or an end token stays in its place.
        if self._causal:
            kept = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            return kept + ids[len(kept) - limit :]
        kept = ids[-1:] if ids[-1] == self.tokenizer.eos_token_id else []
        return ids[: limit - len(kept)] + kept

    def _pad(self, rows: Sequence[Sequence[int]], left: bool) -> tuple[th.Tensor, th.Tensor]:
        """The rows as one tensor, and a mask that is 0 at its padding."""
        device, side = self.model.get_input_embeddings().weight.device, "left" if left else "right"
        ids = nn.utils.rnn.pad_sequence([th.tensor(row) for row in rows], True, -1, side).to(device)
        return ids.masked_fill(ids < 0, self.tokenizer.pad_token_id or 0), (ids >= 0).long()

    def _decode(self, prompt: Prompt, prompt_ids: list[int], drawn: list[int]) -> Completion:
        def text(ids: list[int]) -> str:
            return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        end = next((index for index, token in enumerate(drawn) if token in self._ends), len(drawn))
        # Some tokenizers drop the space before a text's first word, which a continuation needs.
        context = prompt_ids if self._causal and isinstance(prompt, str) else []
        return Completion(text(context + drawn[:end]).removeprefix(text(context)), drawn[: end + 1], end < len(drawn))
