"""From a prompt to the tokens that a language model reads."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sb3_softrl.finetune._scores import brief

# Text, a conversation such as [{"role": "user", "content": "Hello"}], or a row with either as its "prompt".
Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]


def _content(prompt: Prompt) -> Any:
    if isinstance(prompt, Mapping) and "prompt" not in prompt:
        raise ValueError(f'A row needs a column named "prompt", but has {brief(list(prompt))}')
    content = prompt["prompt"] if isinstance(prompt, Mapping) else prompt
    messages = isinstance(content, Sequence) and content and all(isinstance(one, Mapping) for one in content)
    if not (messages or isinstance(content, str)):
        raise TypeError(f"A prompt must be a string or a list of messages, got {brief(content)}")
    return content


class Prompts(NamedTuple):
    tokenizer: Any
    causal: bool
    room: int  # the tokens that fit the model
    most_tokens: int | None  # the user's limit

    def encode(self, inputs: Sequence[Prompt]) -> list[list[int]]:
        if isinstance(inputs, str | Mapping):
            raise TypeError(f"inputs must be a list of prompts, got {brief(inputs)}")
        return [self._truncate(self._tokenize(_content(prompt))) for prompt in inputs]

    def is_continued(self, prompt: Prompt) -> bool:
        """Whether a completion goes on from the prompt's last word."""
        content = _content(prompt)
        return self.causal and (isinstance(content, str) or content[-1].get("role") == "assistant")

    def _tokenize(self, prompt: Any) -> list[int]:
        tokenizer, start, end = self.tokenizer, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if not isinstance(prompt, str):
            if tokenizer.chat_template is None:
                raise ValueError(
                    f"The tokenizer has no chat template, so a prompt must be a string, got {brief(prompt)}"
                )
            going_on = self.is_continued(prompt)
            text = tokenizer.apply_chat_template(
                list(prompt), add_generation_prompt=not going_on, continue_final_message=going_on, tokenize=False
            )
            return tokenizer.encode(text, add_special_tokens=False, verbose=False)  # The template has written them.
        own, ids = (tokenizer.encode(prompt, add_special_tokens=added, verbose=False) for added in (False, True))
        if self.causal and ids != own and ids[-1] == end and ids[-len(own) :] != own:
            ids = ids[:-1] or ids  # The text is to go on.
        if own[:1] == [start] and ids[: len(own) + 1] == [start, *own]:
            ids = ids[1:]  # A chat template has written the start token already.
        return ids or [end if start is None else start]

    def _truncate(self, ids: list[int]) -> list[int]:
        limit = min(self.most_tokens or self.room, self.room)
        if len(ids) <= limit:
            return ids
        if limit != self.most_tokens:
            warnings.warn(
                f"Prompts are cut to the {limit} tokens that fit the model: set max_prompt_tokens", stacklevel=2
            )
        # A start or an end token stays in its place.
        if self.causal:
            kept = ids[:1] if ids[0] == self.tokenizer.bos_token_id else []
            return kept + ids[len(kept) - limit :]
        kept = ids[-1:] if ids[-1] == self.tokenizer.eos_token_id else []
        return ids[: limit - len(kept)] + kept
