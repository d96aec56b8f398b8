"""REINFORCE with a leave-one-out baseline (Kool et al. 2019), a KL from the prior, and PPO's reuse of samples."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_softrl.common.errors import require_finite
from sb3_softrl.estimators.importance import effective_sample_size
from sb3_softrl.finetune import _mismatch
from sb3_softrl.finetune._processes import OneProcess
from sb3_softrl.finetune._samplers import log_probs_of
from sb3_softrl.objectives import sampled_kl, surrogate

#: Inputs and their outputs. Those of one input stand side by side.
Part = tuple[Any, Any]
# A step's KL is measured on one in this many outputs, but on enough for the second number of tokens.
_THINNING, _LEAST_TOKENS = 4, 32


class Taken(NamedTuple):
    prior_kls: np.ndarray  # log(π/prior) before the step, (n,)
    lengths: np.ndarray  # (n,)
    kl: float  # from before the step, per token
    effective_sample_size: float


def _row_sums(parts: list[th.Tensor]) -> np.ndarray:
    return np.concatenate([part.detach().cpu().double().sum(dim=1).numpy() for part in parts])


def _lengths(own: list[th.Tensor], priors: list[th.Tensor]) -> np.ndarray:
    """Padding has a log-probability of 0. So has a token that the policy is sure of, but seldom the prior too."""
    return np.maximum(*(_row_sums([part != 0 for part in parts]) for parts in (own, priors)))


def _aligned(*pair: th.Tensor) -> list[th.Tensor]:
    """Fewer rows may have less padding, on either side."""
    width = min(one.shape[1] for one in pair)
    if all(one.shape[1] == width for one in pair):
        return list(pair)
    return [one.gather(1, (one == 0).byte().argsort(dim=1, stable=True))[:, :width] for one in pair]


def _advantages(returns: np.ndarray, group_size: int) -> np.ndarray:
    """Each return less the mean of the others in its group. Equal returns give exactly 0."""
    groups = returns.reshape(-1, group_size)
    groups = groups - groups[:, :1]
    return (groups - groups.mean(axis=1, keepdims=True)).ravel() * group_size / (group_size - 1)


class Learner:
    def __init__(self, weights: list[nn.Parameter], processes: OneProcess) -> None:
        self._weights, self._processes = weights, processes
        fused = all(weight.device.type in ("cpu", "cuda") and weight.is_contiguous() for weight in weights)
        self.optimizer = th.optim.Adam(weights, fused=fused)

    def step(
        self, sampler: nn.Module, prior: nn.Module, parts: list[Part], scores: np.ndarray, now: dict[str, Any]
    ) -> Taken:
        """``n_epochs`` steps on KLPPO's objective, ``Σ_tokens ρ·A − β·KL(π_old‖π)``. The first is REINFORCE."""
        temperature, group, size = now["temperature"], now["group_size"], len(parts[0][0])
        # An advantage needs log π of its whole group. If a micro-batch holds that, one pass gives the gradient too.
        olds = self._log_probs("sampler", sampler, parts) if size % group else []
        priors = _row_sums(prior_parts := self._log_probs("prior", prior, parts))
        kl_weight = 0.0
        self.optimizer.param_groups[0]["lr"] = now["learning_rate"]
        for epoch in range(now["n_epochs"]):
            self.optimizer.zero_grad()
            for index, part in enumerate(parts):
                with self._processes.accumulating(last=part is parts[-1]):
                    new = self._processes.log_probs(*part)
                    if index == len(olds):
                        olds.append(new.detach())
                    # The KL is part of the return. As a term of the loss, its estimate would have another fixed point.
                    known = len(sums := _row_sums(olds))
                    returns = scores[:known] - temperature * (prior_kls := sums - priors[:known])
                    share = th.from_numpy(_advantages(returns, group)[index * size :][:size, None] / now["unit"])
                    gains = surrogate(new, olds[index], share.to(new), now["clip_range"])
                    ((kl_weight * sampled_kl(new, olds[index]) - gains).sum() / len(scores)).backward()
            if epoch == 0:
                lengths = _lengths(olds, prior_parts)
                if _mismatch.prior_fits_better(self._processes.pooled(prior_kls), self._processes.pooled(lengths)):
                    raise ValueError(_mismatch.MESSAGE)
                # The returns hold log(π_old/prior). Once π moves they miss τ·log(π/π_old): one more KL from π_old.
                kl_weight = (now["kl_coef"] * self.spread(returns, group) + temperature) / now["unit"]
            require_finite("gradient's norm", nn.utils.clip_grad_norm_(self._weights, now["max_grad_norm"]).item())
            self.optimizer.step()
        self.optimizer.zero_grad()
        return Taken(prior_kls, lengths, *self._change(sampler, parts, olds, lengths))

    def _change(
        self, sampler: nn.Module, parts: list[Part], olds: list[th.Tensor], lengths: np.ndarray
    ) -> tuple[float, float]:
        """How far the step has moved the policy, on some of its own samples."""
        pooled, size = self._processes.pooled(lengths), len(parts[0][0])
        stride = int(np.clip(pooled.sum() // _LEAST_TOKENS, 1, _THINNING))
        picks = [(index, slice(-index * size % stride, None, stride)) for index in range(len(parts))]
        picks = [(index, rows) for index, rows in picks if rows.start < len(olds[index])]
        news = self._log_probs("sampler", sampler, [(parts[i][0][rows], parts[i][1][rows]) for i, rows in picks])
        olds = [olds[index][rows] for index, rows in picks]
        kls = _row_sums([sampled_kl(*_aligned(new, old)) for new, old in zip(news, olds, strict=True)])
        tokens = self._processes.pooled(lengths[::stride]).sum()
        log_ratios = self._processes.pooled(_row_sums(news) - _row_sums(olds))
        share = effective_sample_size(np.exp(log_ratios - log_ratios.max())) / len(log_ratios)
        return float(self._processes.pooled(kls).sum() / max(tokens, 1)), float(share * len(pooled))

    def distances(self, sampler: nn.Module, prior: nn.Module, parts: list[Part]) -> tuple[np.ndarray, np.ndarray]:
        """log(π/prior) and the length of each output."""
        own, priors = self._log_probs("sampler", sampler, parts), self._log_probs("prior", prior, parts)
        return _row_sums(own) - _row_sums(priors), _lengths(own, priors)

    def spread(self, returns: np.ndarray, group_size: int) -> float:
        """The standard deviation of the advantages, over all processes."""
        return float(self._processes.pooled(_advantages(returns, group_size)).std())

    def _log_probs(self, role: str, module: nn.Module, parts: list[Part]) -> list[th.Tensor]:
        with th.no_grad(), self._processes.precision():
            return [log_probs_of(role, module, *part) for part in parts]
