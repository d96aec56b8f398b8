"""A model from ``transformers`` as a sampler."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch as th
from torch import nn
from torch.utils.checkpoint import checkpoint

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.extras import import_extra
from sb3_softrl.common.rules import integer, optional
from sb3_softrl.finetune._prompts import Prompt, Prompts
from sb3_softrl.finetune._samplers import without_dropout
from sb3_softrl.finetune._scores import brief

# The mean gap per token, in nats, that rounding may leave between drawing and `log_prob`: in float32, and in 16 bits.
_ROUNDING, _ROUGH_ROUNDING = 0.1, 0.5
# One more pass through the weights costs about as much as this many tokens.
_WORTH_A_PASS = 128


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


def _choose(probabilities: th.Tensor) -> th.Tensor:
    """A draw from each row, from (n, V) to (n, 1)."""
    require_finite("sum of the next token's probabilities", probabilities.sum().item())
    if probabilities.device.type != "cpu":
        return probabilities.multinomial(1)
    # multinomial draws V random numbers a row, which is slow on a CPU. The inverse CDF draws one.
    cdf = probabilities.cumsum(dim=-1, dtype=th.float64)
    return th.searchsorted(cdf, (1 - th.rand_like(cdf[:, :1])) * cdf[:, -1:])


@contextmanager
def _checkpointing(model: nn.Module) -> Iterator[bool]:
    """``transformers`` checkpoints a layer only in training mode, which would turn its dropout on."""

    def run(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with without_dropout(layer):
            return forward(*args, **kwargs)

    kind = import_extra("transformers.modeling_layers", "lm").GradientCheckpointingLayer
    layers = [one for one in model.modules() if isinstance(one, kind) and one.gradient_checkpointing]
    with ExitStack() as stack:
        for layer in layers if th.is_grad_enabled() else ():
            forward = partial(checkpoint, partial(run, layer, layer.forward), use_reentrant=False)
            stack.enter_context(patch.object(layer, "forward", forward))
        yield bool(layers) and th.is_grad_enabled()


class LanguageModel(nn.Module):
    """Draws from a model's plain softmax, with no dropout and none of the sampling settings of its generation config.

    A prompt is a string, a list of messages for the tokenizer's chat template, or a row with either as its
    ``"prompt"``. An assistant's message at the end is continued.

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
        starts = [getattr(one, "decoder_start_token_id", None) for one in (base.config, base.generation_config)]
        starts.append(getattr(getattr(base.config, "decoder", None), "bos_token_id", None))
        self._decoder_start = next((start for start in starts if start is not None), None)
        if not self._causal and self._decoder_start is None:
            raise ValueError("An encoder-decoder model needs model.config.decoder_start_token_id, which is not set")
        # Relative positions, such as T5's, set no limit.
        positions = getattr(base.config.get_text_config(decoder=True), "max_position_embeddings", None) or 2**31
        if self.max_new_tokens > positions - 2:
            raise ValueError(f"max_new_tokens must be at most {positions - 2} for this model, got {max_new_tokens}")
        # RoBERTa and its kin number their positions from after the padding token, so they are left to do it.
        offset = any(hasattr(module, "create_position_ids_from_input_ids") for module in base.modules())
        self._takes_positions = self._shares_prompts = self._causal and "position_ids" in self._arguments and not offset
        self._room = positions - self.max_new_tokens - 2 * offset if self._causal else positions
        self._checked = False

    @property
    def _prompts(self) -> Prompts:
        return Prompts(self.tokenizer, self._causal, self._room, self.max_prompt_tokens)

    @th.no_grad()
    def sample(self, inputs: Sequence[Prompt]) -> list[Completion]:
        """One completion for each prompt. Its text has no special tokens."""
        prompts = self._prompts.encode(inputs)
        drawn: dict[int, tuple[list[int], th.Tensor]] = {}
        with without_dropout(self):
            for rows, ids, mask in self._batches(prompts):
                tokens, log_probs = self._draw(ids, mask)
                drawn.update(zip(rows, zip(tokens.tolist(), log_probs, strict=True), strict=True))
        completions = [self._decode(prompt, prompts[row], drawn[row][0]) for row, prompt in enumerate(inputs)]
        if not self._checked:
            rows = sorted({0, min(drawn, key=lambda row: len(prompts[row]))})  # The shortest has the most padding.
            self._check(
                [inputs[row] for row in rows], [completions[row] for row in rows], [drawn[row][1] for row in rows]
            )
        return completions

    def _check(self, inputs: list[Prompt], outputs: list[Completion], drawn: list[th.Tensor]) -> None:
        """:param drawn: The log-probabilities that the tokens had as they were drawn."""
        rows = zip(outputs, drawn, self.log_prob(inputs, outputs), strict=True)
        gap = th.cat([own[: len(text.tokens)] - found[: len(text.tokens)] for text, own, found in rows]).abs().mean()
        rough = th.is_autocast_enabled(gap.device.type) or any(one.element_size() < 4 for one in self.parameters())
        if gap > (_ROUGH_ROUNDING if rough else _ROUNDING):
            raise ValueError(
                f"log_prob is {gap:.2g} nats per token from what sample drew, so this model cannot be tuned. It may "
                "be reading later tokens: load a model of the BERT family with is_decoder=True."
            )
        self._checked = True

    def log_prob(self, inputs: Sequence[Prompt], outputs: Sequence[Completion]) -> th.Tensor:
        """The log-probability of each token of each completion, (n, T), with 0 at padding."""
        for output in outputs:
            if not getattr(output, "tokens", None):
                raise TypeError(f"outputs must be what sample drew, or Completion(text, tokens), got {brief(output)}")
        tokens, real = self._pad([output.tokens for output in outputs], left=False)
        log_probs, width = tokens.new_zeros(tokens.shape, dtype=th.float32), tokens.shape[1]
        with without_dropout(self), _checkpointing(self.model) as recomputed:
            for rows, ids, mask in self._batches(self._prompts.encode(inputs)):
                past = None if recomputed else self._read_once(ids, mask)  # A second pass would add to the cache.
                result = self._run(ids, mask, tokens[rows, :-1], width, past, use_cache=past is not None)
                logits = result.logits[:, -width:]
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
        together = not self._causal or self._takes_positions
        for length in sorted({0 if together else len(ids) for ids in prompts}):
            rows = [row for row, ids in enumerate(prompts) if together or len(ids) == length]
            yield rows, *self._pad([prompts[row] for row in rows], left=self._causal)

    def _read_once(self, ids: th.Tensor, mask: th.Tensor) -> Any:
        """The cache of all but the prompts' last tokens, for which each distinct prompt is run once. Or ``None``."""
        distinct, rows = th.cat([ids, mask], dim=1).unique(dim=0, return_inverse=True)
        if (
            not self._shares_prompts
            or (len(ids) - len(distinct)) * ids.shape[1] < _WORTH_A_PASS
            or mask.sum(dim=1).min() < 2
        ):
            return None
        ids, mask = (half[:, :-1] for half in distinct.chunk(2, dim=1))
        past = self._run(ids, mask, ids[:, :0], 1, None, use_cache=True).get(self._cache)
        kinds = {type(one).__name__ for one in (past, *getattr(past, "layers", ()))}
        # Only a cache of attention alone can be given several more tokens at once.
        self._shares_prompts = kinds <= {"DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer"}
        if not self._shares_prompts:
            return None
        past.reorder_cache(rows)
        return past

    def _draw(self, ids: th.Tensor, mask: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Tokens for each prompt, until every row has had an end token, and their log-probabilities."""
        drawn, end_tokens, log_probs = ids[:, :0], ids.new_tensor(self._ends), []
        past, encoded = self._read_once(ids, mask), dict[str, Any]()
        while drawn.shape[1] < self.max_new_tokens and not th.isin(drawn, end_tokens).any(dim=1).all():
            result = self._run(ids, mask, drawn, 1, past, use_cache=True, **encoded)
            past = result.get(self._cache)
            if not self._causal:
                output = import_extra("transformers.modeling_outputs", "lm").BaseModelOutput
                encoded["encoder_outputs"] = output(result.encoder_last_hidden_state)
            probabilities = result.logits[:, -1].float().softmax(dim=-1)
            tokens = _choose(probabilities)
            log_probs.append(probabilities.gather(1, tokens).log().to(ids.device))
            drawn = th.cat([drawn, tokens.to(ids)], dim=1)
        return drawn, th.cat(log_probs, dim=1)

    def _run(self, ids: th.Tensor, mask: th.Tensor, drawn: th.Tensor, keep: int, past: Any, **kwargs: Any) -> Any:
        """The logits at the last ``keep`` of the prompts' and the drawn tokens. ``past`` is the cache of the others."""
        fresh = slice(None if past is None else -keep, None)
        kwargs |= {} if past is None else {self._cache: past}
        if not self._causal:
            drawn = th.cat([ids.new_full((len(ids), 1), self._decoder_start), drawn], dim=1)  # type: ignore[arg-type]
            kwargs["decoder_attention_mask"] = th.ones_like(drawn)  # Or T5Gemma would hide a drawn padding token.
            return self.model(input_ids=ids, attention_mask=mask, decoder_input_ids=drawn[:, fresh], **kwargs)
        ids, mask = th.cat([ids, drawn], dim=1), th.cat([mask, th.ones_like(drawn)], dim=1)
        if self._takes_positions:  # They count from a prompt's own first token, not from its padding.
            kwargs |= {"attention_mask": mask, "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)[:, fresh]}
        if "logits_to_keep" in self._arguments:  # A count would slice, and a frozen head is slow on a strided input.
            kwargs["logits_to_keep"] = th.arange(-keep, 0, device=ids.device)
        return self.model(input_ids=ids[:, fresh], **kwargs)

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
        context = prompt_ids if self._prompts.is_continued(prompt) else []
        return Completion(text(context + drawn[:end]).removeprefix(text(context)), drawn[: end + 1], end < len(drawn))
