"""What is asked of a sampler: its two methods, no dropout, and a frozen copy."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch as th
from torch import nn

from sb3_softrl.common.errors import NonFiniteError
from sb3_softrl.finetune._scores import brief


def check_module(name: str, module: Any, *methods: str) -> None:
    wanted = f"{name} must be a torch.nn.Module with {' and '.join(methods)}"
    if isinstance(module, type):
        raise TypeError(f"{wanted}, got the class {module.__name__} itself. Pass {module.__name__}().")
    missing = [method for method in methods if not callable(getattr(module, method, None))]
    if missing or not isinstance(module, nn.Module):
        found = f"a {type(module).__name__}" + (f", which has no {' and no '.join(missing)}" if missing else "")
        raise TypeError(f"{wanted}, got {found}. Wrap a model from transformers in LanguageModel.")


def trainable_weights(sampler: nn.Module) -> list[nn.Parameter]:
    weights = [weight for weight in sampler.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError(
            "The sampler has no parameter with requires_grad=True, so there is nothing to tune. Open a saved adapter "
            "with PeftModel.from_pretrained(model, folder, is_trainable=True)."
        )
    if rough := {weight.dtype for weight in weights} & {th.float16, th.bfloat16}:
        raise ValueError(
            f"The sampler trains weights of {rough.pop()}, in which small steps are rounded away. Call its .float(), "
            "or freeze it and train an adapter."
        )
    return weights


def log_probs_of(name: str, module: Any, inputs: Any, outputs: Any) -> th.Tensor:
    """``module.log_prob``, checked, as (n, T) in at least float32."""
    log_probs, n = module.log_prob(inputs, outputs), len(inputs)
    if not isinstance(log_probs, th.Tensor) or log_probs.ndim not in (1, 2) or len(log_probs) != n:
        got = tuple(log_probs.shape) if isinstance(log_probs, th.Tensor) else f"a {type(log_probs).__name__}"
        raise ValueError(f"{name}.log_prob must return a tensor of shape ({n},) or ({n}, T), got {got}")
    if th.is_grad_enabled() and not log_probs.requires_grad:
        raise ValueError(f"{name}.log_prob has no gradient: compute it from the weights, without detach or no_grad")
    log_probs = log_probs.reshape(n, -1).to(th.promote_types(log_probs.dtype, th.float32))
    if len(bad := (~log_probs.isfinite()).nonzero()):
        row, column = bad[0].tolist()
        raise NonFiniteError(
            f"{name}.log_prob is {log_probs[row, column].item()} for the output {brief(outputs[row])} of the input "
            f"{brief(inputs[row])}. It must be finite for all that the sampler draws, and 0 at padding."
        )
    return log_probs


def frozen_copy(sampler: nn.Module) -> nn.Module:
    """The sampler as it is now. Weights that are already frozen are shared with it, not copied."""
    shared = {id(weight): weight for weight in sampler.parameters() if not weight.requires_grad}
    return copy.deepcopy(sampler, shared).requires_grad_(False)


def switch_adapters(frozen: nn.Module, on: bool) -> None:
    """Turn a frozen copy's PEFT adapters on or off."""
    verb = "enable" if on else "disable"
    for module in frozen.modules():
        if hasattr(module, "disable_adapter_layers") and hasattr(module, "peft_config"):
            getattr(module, f"{verb}_adapter_layers")()
        elif getattr(module, "_hf_peft_config_loaded", False):  # `transformers` has put the adapter in by itself.
            getattr(module, f"{verb}_adapters")()
    frozen.requires_grad_(False)


@contextmanager
def without_dropout(*roots: nn.Module) -> Iterator[None]:
    """Evaluation mode, so that ``log_prob`` describes what ``sample`` drew."""
    modes = {module: module.training for root in roots for module in root.modules()}
    # cuDNN differentiates a recurrent layer only in training mode.
    rates = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    try:
        for module in modes:
            module.training = module in rates
        for module in rates:
            module.dropout = 0.0
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for module, rate in rates.items():
            module.dropout = rate
