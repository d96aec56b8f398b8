"""REINFORCE with a leave-one-out baseline (Kool et al. 2019), a KL from the prior, and PPO's reuse of samples."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn
from tqdm.auto import tqdm

from sb3_softrl.common.errors import require_finite
from sb3_softrl.common.extras import import_extra
from sb3_softrl.common.randomness import Randomness
from sb3_softrl.common.rules import Schedulable, integer
from sb3_softrl.estimators.importance import effective_sample_size
from sb3_softrl.finetune import _checkpoint
from sb3_softrl.finetune._inputs import check_inputs, repeated, shuffled_rows
from sb3_softrl.finetune._processes import Accelerated, OneProcess
from sb3_softrl.finetune._samplers import check_module, frozen_copy, log_probs_of, trainable_weights, without_dropout
from sb3_softrl.finetune._scores import Score, call_score
from sb3_softrl.finetune._settings import check_settings, settings_at
from sb3_softrl.finetune._symptoms import Symptoms
from sb3_softrl.objectives import adapt_kl_coef, adapt_temperature_to_kl, sampled_kl, surrogate


class _Batch(NamedTuple):
    """n outputs, those of one input side by side."""

    parts: list[tuple[Any, Any]]  # the inputs and outputs of each micro-batch
    log_probs: list[th.Tensor]  # of each micro-batch, under the policy that drew it: (its size, T)
    scores: np.ndarray  # (n,)
    prior_kls: np.ndarray  # log(π/prior), (n,)
    lengths: np.ndarray  # (n,)


def _row_sums(parts: list[th.Tensor]) -> np.ndarray:
    return np.concatenate([part.detach().cpu().double().sum(dim=1).numpy() for part in parts])


class FineTuner:
    """Tunes ``sampler`` in place to maximise ``E[score] − τ·KL(π‖prior)``, whose optimum is ``prior·exp(score/τ)``.

    :param sampler: A module with ``sample(inputs)``, which draws one output per input, and ``log_prob(inputs,
        outputs)``, of shape (n,), or (n, T) with 0 at padding.
    :param score: ``score(inputs, outputs)`` gives one number per output. Higher is better.
    :param temperature: τ, the price of one nat of KL from the prior. A number, a function of the remaining progress,
        or ``"lin_0.1"``, as are ``target_prior_kl``, ``learning_rate``, ``kl_coef``, ``kl_target`` and ``clip_range``.
    :param prior: A module with ``log_prob``. By default the sampler as it is now, with any PEFT adapter off.
    :param target_prior_kl: Adapt τ, from ``temperature`` on, to hold the KL from the prior at these nats per output.
    :param learning_rate: Adam's. The default suits a pretrained transformer.
    :param group_size: The outputs drawn for each input. Each one's baseline is the mean of the others.
    :param batch_size: The inputs of a step, in each process.
    :param micro_batch_size: The most outputs that ``log_prob`` gets at once. It changes the memory, not the step.
    :param n_epochs: The gradient steps on each batch.
    :param kl_coef: β, the weight of ``KL(π_old‖π)`` after the first epoch, in standard deviations of the advantages.
    :param kl_target: The KL of a step, per token, that β is steered towards. ``None`` fixes β.
    :param clip_range: PPO's clip on each token's ratio.
    :param max_grad_norm: The gradient is scaled down to this norm.
    :param seed: Decides the order of the inputs and all draws from Python's, NumPy's and torch's global generators.
    :param accelerator: An ``accelerate.Accelerator``, to run in several processes.
    """

    def __init__(
        self,
        sampler: nn.Module,
        score: Score,
        *,
        temperature: Schedulable = 0.05,
        prior: nn.Module | None = None,
        target_prior_kl: Schedulable | None = None,
        learning_rate: Schedulable = 1e-5,
        group_size: int = 8,
        batch_size: int = 8,
        micro_batch_size: int | None = None,
        n_epochs: int = 1,
        kl_coef: Schedulable = 1.0,
        kl_target: Schedulable | None = 0.01,
        clip_range: Schedulable | None = None,
        max_grad_norm: float = 1.0,
        seed: int | None = None,
        accelerator: Any = None,
    ) -> None:
        check_module("sampler", sampler, "sample", "log_prob")
        if not callable(score):
            raise TypeError(f"score must be a function of (inputs, outputs), got {score!r}")
        self.sampler: Any = sampler
        self.score = score
        self.temperature = temperature
        self.target_prior_kl = target_prior_kl
        self.learning_rate = learning_rate
        self.group_size = group_size
        self.batch_size = batch_size
        self.micro_batch_size = micro_batch_size
        self.n_epochs = n_epochs
        self.kl_coef = kl_coef
        self.kl_target = kl_target
        self.clip_range = clip_range
        self.max_grad_norm = max_grad_norm
        check_settings(self)
        seed = int(np.random.randint(2**31)) if seed is None else integer(0)("seed", seed)

        self._processes = OneProcess(sampler) if accelerator is None else Accelerated(sampler, accelerator)
        self._weights = trainable_weights(sampler)
        if prior is not None:
            check_module("prior", prior, "log_prob")
            if not set(self._weights).isdisjoint(prior.parameters()):
                raise ValueError("prior shares weights that the sampler trains. Pass a copy.deepcopy of it, or None.")
        self.prior = frozen_copy(sampler) if prior is None else prior
        self._saved_modules = {"sampler": sampler} | ({"prior": self.prior} if prior is None else {})
        if accelerator is not None:
            self.prior.to(accelerator.device)
        fused = all(weight.device.type in ("cpu", "cuda") and weight.is_contiguous() for weight in self._weights)
        self._optimizer = th.optim.Adam(self._weights, fused=fused)
        self._seed: int = self._processes.gather([seed])[0]
        self._adapted: dict[str, float] = {}
        self._symptoms = Symptoms()
        self.history: list[dict[str, float]] = []
        """What each step has logged."""

    @property
    def num_steps(self) -> int:
        """The steps taken so far, with those of a loaded run."""
        return len(self.history)

    def learn(
        self,
        inputs: Any,
        steps: int,
        *,
        eval_inputs: Any = None,
        eval_freq: int = 50,
        callback: Callable[["FineTuner"], bool | None] | None = None,
        tensorboard_log: str | os.PathLike[str] | None = None,
        progress_bar: bool = True,
    ) -> "FineTuner":
        """Take ``steps`` more steps. Schedules run from the tuner's first step ever to the last one of this call.

        :param inputs: A list, an array or a tensor. The sampler and the score get batches of the same kind.
        :param eval_inputs: Held-out inputs to :meth:`evaluate` every ``eval_freq`` steps, and after the last.
        :param callback: Gets the tuner after each step, and stops the run by returning ``False``.
        :param tensorboard_log: A folder for TensorBoard's logs.
        """
        inputs = check_inputs("inputs", inputs)
        eval_inputs = None if eval_inputs is None else check_inputs("eval_inputs", eval_inputs)
        eval_freq, total = integer(1)("eval_freq", eval_freq), self.num_steps + integer(0)("steps", steps)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of the tuner, got {callback!r}")

        with ExitStack() as stack:
            main, board = self._processes.rank == 0, None
            if tensorboard_log is not None and main:
                writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
                board = stack.enter_context(writer(os.fspath(tensorboard_log), purge_step=self.num_steps + 1))
            bar = stack.enter_context(tqdm(initial=self.num_steps, total=total, disable=not (progress_bar and main)))
            while self.num_steps < total:
                with self._running(self.num_steps + 1):
                    log = self._step(inputs, 1 - self.num_steps / total)
                self.history.append(log)
                if eval_inputs is not None and (self.num_steps % eval_freq == 0 or self.num_steps == total):
                    log |= {f"eval/{name}": value for name, value in self.evaluate(eval_inputs).items()}
                if board is not None:
                    for name, value in log.items():
                        board.add_scalar(name, value, self.num_steps)
                bar.set_postfix({name: log[f"train/{name}"] for name in ("score", "prior_kl", "length")}, refresh=False)
                bar.update()
                if callback is not None:
                    verdict = callback(self)
                    if any(self._processes.gather([verdict is not None and not verdict])):
                        break
        return self

    def _step(self, inputs: Any, progress_remaining: float) -> dict[str, float]:
        now = settings_at(self, progress_remaining, self._adapted)
        first = (self.num_steps * self._processes.count + self._processes.rank) * self.batch_size
        batch = self._draw(inputs, shuffled_rows(len(inputs), self._seed, range(first, first + self.batch_size)), True)

        # The KL term is part of the return. As a term of the loss, its estimate would have another fixed point.
        penalties = now["temperature"] * batch.prior_kls
        advantages = self._advantages(batch.scores - penalties)
        # The returns hold log(π_old/prior). Once π moves they miss τ·log(π/π_old), which is one more KL from π_old.
        kl_weight = now["kl_coef"] * self._spread(batch.scores - penalties) + now["temperature"]

        self._optimizer.param_groups[0]["lr"] = now["learning_rate"]
        for epoch in range(self.n_epochs):
            self._descend(batch, advantages, kl_weight, now["clip_range"], epoch)

        self._symptoms.check(batch.scores.reshape(-1, self.group_size), batch.prior_kls, batch.lengths)
        log = self._summary([batch])
        log |= self._change_since(batch, log["length"])
        if now["target_prior_kl"] is not None:
            last_kl = self.history[-1]["train/prior_kl"] if self.history else log["prior_kl"]
            grip = self._spread(penalties) / (self._spread(batch.scores) + 1e-30)
            self._adapted["temperature"] = adapt_temperature_to_kl(
                now["temperature"], log["prior_kl"], last_kl, now["target_prior_kl"], grip
            )
        if now["kl_target"] is not None and self.n_epochs > 1:
            self._adapted["kl_coef"] = adapt_kl_coef(now["kl_coef"], log["kl"], now["kl_target"])
        log |= {name: now[name] for name in ("temperature", "kl_coef", "learning_rate")}
        return {f"train/{name}": value for name, value in log.items()}

    def _draw(self, all_inputs: Any, rows: Any, learning: bool) -> _Batch:
        """Sample a group of outputs for each of the rows, and score them."""
        inputs = repeated(all_inputs, rows, self.group_size, self._weights[0].device)
        with th.no_grad(), self._processes.precision():
            outputs = self.sampler.sample(inputs)
        if not hasattr(outputs, "__len__") or len(outputs) != len(inputs):
            got = f"a {type(outputs).__name__}" + (f" of {len(outputs)}" if hasattr(outputs, "__len__") else "")
            raise ValueError(f"sampler.sample must return one output for each of {len(inputs)} inputs, got {got}")
        size = self.micro_batch_size or len(inputs)
        parts = [(inputs[i : i + size], outputs[i : i + size]) for i in range(0, len(inputs), size)]
        scores = call_score(self.score, inputs, outputs)

        # If the batch is in one part, keeping its graph saves the first epoch a forward pass.
        keep_graph = learning and len(parts) == 1
        log_probs = [self._processes.log_probs(*parts[0])] if keep_graph else self._log_probs("sampler", parts)
        priors, lengths = self._log_probs("prior", parts), _row_sums([part != 0 for part in log_probs])
        return _Batch(parts, log_probs, scores, _row_sums(log_probs) - _row_sums(priors), lengths)

    def _advantages(self, returns: np.ndarray) -> np.ndarray:
        """Each return less the mean of the others in its group."""
        groups = returns.reshape(-1, self.group_size)
        return (groups - (groups.sum(axis=1, keepdims=True) - groups) / (self.group_size - 1)).ravel()

    def _descend(
        self, batch: _Batch, advantages: np.ndarray, kl_weight: float, clip_range: float | None, epoch: int
    ) -> None:
        """One gradient step on KLPPO's objective, ``Σ_tokens ρ·A − β·KL(π_old‖π)``. In epoch 0 that is REINFORCE."""
        self._optimizer.zero_grad()
        shares = th.from_numpy(advantages)[:, None].split(len(batch.log_probs[0]))
        for part, old, share in zip(batch.parts, batch.log_probs, shares, strict=True):
            with self._processes.accumulating(last=part is batch.parts[-1]):
                new = old if old.requires_grad and epoch == 0 else self._processes.log_probs(*part)
                gains = surrogate(new, old.detach(), share.to(new), clip_range)
                loss = (kl_weight * sampled_kl(new, old.detach()) - gains).sum() / len(advantages)
                loss.backward()
        require_finite("gradient's norm", nn.utils.clip_grad_norm_(self._weights, self.max_grad_norm).item())
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _change_since(self, batch: _Batch, length: float) -> dict[str, float]:
        """How far the step has moved the policy, on the step's own samples."""
        new = self._log_probs("sampler", batch.parts)
        kls = self._pooled(_row_sums([sampled_kl(a, b.detach()) for a, b in zip(new, batch.log_probs, strict=True)]))
        log_ratios = self._pooled(_row_sums(new) - _row_sums(batch.log_probs))
        size = effective_sample_size(np.exp(log_ratios - log_ratios.max()))
        return {"kl": float(kls.mean()) / max(length, 1), "effective_sample_size": float(size)}

    def evaluate(self, inputs: Any) -> dict[str, float]:
        """The mean ``score``, ``prior_kl`` and ``length`` of ``group_size`` outputs per input. It changes no run."""
        check_settings(self)
        inputs = check_inputs("inputs", inputs)
        rows, size = range(self._processes.rank, len(inputs), self._processes.count), self.batch_size
        with self._running(0):
            batches = [self._draw(inputs, rows[i : i + size], False) for i in range(0, len(rows), size)]
        return self._summary(batches)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write all that a run needs to go on to ``folder/tuner.npz``. If that fails, the old file stays whole."""
        if self._processes.rank == 0:
            state = {"seed": self._seed, "adapted": self._adapted, "history": self.history}
            _checkpoint.write(Path(folder), state, self._saved_modules, self._optimizer)

    def load(self, folder: str | os.PathLike[str]) -> "FineTuner":
        """Take up a saved run, in a tuner that was built as the saved one was. The settings stay this tuner's."""
        self._processes.gather([])  # The first process may still be saving.
        state = _checkpoint.read_into(Path(folder), self._saved_modules, self._optimizer)
        self._seed, self._adapted, self.history = state["seed"], state["adapted"], state["history"]
        return self

    @contextmanager
    def _running(self, step: int) -> Iterator[None]:
        """Each step has its own random stream, so neither a pause, a failure nor an evaluation changes the next."""
        seed = int(np.random.SeedSequence(self._seed, spawn_key=(step, self._processes.rank)).generate_state(1)[0])
        with Randomness(seed, self._weights[0].device).installed(), without_dropout(self.sampler, self.prior):
            yield

    def _log_probs(self, role: str, parts: list[tuple[Any, Any]]) -> list[th.Tensor]:
        with th.no_grad(), self._processes.precision():
            return [log_probs_of(role, getattr(self, role), *part) for part in parts]

    def _pooled(self, *arrays: np.ndarray) -> np.ndarray:
        return np.concatenate(self._processes.gather(list(arrays)))

    def _spread(self, returns: np.ndarray) -> float:
        return float(self._pooled(self._advantages(returns)).std())

    def _summary(self, batches: list[_Batch]) -> dict[str, float]:
        figures = self._pooled(*(np.stack([one.scores, one.prior_kls, one.lengths], axis=1) for one in batches))
        return dict(zip(("score", "prior_kl", "length"), figures.mean(axis=0).tolist(), strict=True))
