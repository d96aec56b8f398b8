"""A run of fine-tuning: its inputs, scores, logs and files."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from torch import nn
from tqdm.auto import tqdm

from sb3_softrl.common.errors import LearningWarning
from sb3_softrl.common.extras import import_extra
from sb3_softrl.common.randomness import Randomness
from sb3_softrl.common.rules import Schedulable, integer
from sb3_softrl.finetune import _checkpoint, _mismatch
from sb3_softrl.finetune._inputs import check_inputs, repeated, shuffled_rows
from sb3_softrl.finetune._language_model import LanguageModel
from sb3_softrl.finetune._processes import Accelerated, OneProcess
from sb3_softrl.finetune._samplers import check_module, frozen_copy, switch_adapters, trainable_weights, without_dropout
from sb3_softrl.finetune._scores import Scores, call_score, evened, named_scores
from sb3_softrl.finetune._settings import check_settings, settings_at
from sb3_softrl.finetune._steering import Steering
from sb3_softrl.finetune._update import Learner, Part

_PATIENCE = 20


def _warn_of_idle_scores(history: list[dict[str, float]]) -> None:
    for key in history[-1]:
        if key.startswith("train/score/") and all(math.isnan(log.get(key, math.nan)) for log in history):
            message = f"In {len(history)} steps, the score {key.removeprefix('train/score/')!r} has given only None."
            warnings.warn(message, LearningWarning, stacklevel=3)
    if all(log.get("train/score_spread") == 0 for log in history):
        message = (
            f"In {len(history)} steps, no two outputs of one input have differed in score, so there is nothing to "
            "learn from. Check that sample draws at random, raise group_size, or give partial credit."
        )
        warnings.warn(message, LearningWarning, stacklevel=3)


class FineTuner:
    """Tunes ``sampler`` in place to maximise ``E[score] − τ·KL(π‖prior)``, whose optimum is ``prior·exp(score/τ)``.

    :param sampler: A module with ``sample(inputs)``, which draws one output per input, and ``log_prob(inputs,
        outputs)``, of shape (n,), or (n, T) with 0 at padding.
    :param score: ``score(inputs, outputs)`` gives one number per output, where higher is better, or ``None`` for one
        that it cannot judge. A dict or a list of them is summed. A reward function for TRL is called as TRL
        would call it.
    :param score_weights: For a dict or a list of scores. The default weight is 1.
    :param temperature: τ, the price of one nat of KL from the prior. ``"auto"`` is a tenth of the scores' spread. Or a
        number, a function of the remaining progress, or ``"lin_0.1"``, as are ``target_prior_kl``, ``learning_rate``,
        ``kl_coef``, ``kl_target`` and ``clip_range``.
    :param prior: A module with ``log_prob``. By default the sampler as it is now.
    :param target_prior_kl: Adapt τ, from ``temperature`` on, to hold the KL from the prior at these nats per output.
    :param learning_rate: Adam's. ``"auto"`` starts at 1e-6, and is steered so that a step's KL is ``kl_target``.
    :param group_size: The outputs drawn for each input. Each one's baseline is the mean of the others.
    :param batch_size: The inputs of a step, in each process.
    :param micro_batch_size: The most outputs that ``log_prob`` gets at once. It changes the memory, not the step.
    :param n_epochs: The gradient steps on each batch.
    :param kl_coef: β, the weight of ``KL(π_old‖π)`` after the first epoch, in standard deviations of the advantages.
    :param kl_target: The KL of a step, per token, that an automatic rate, or else β, is steered to. ``None`` fixes β.
    :param clip_range: PPO's clip on each token's ratio.
    :param max_grad_norm: The gradient is scaled down to this norm.
    :param seed: Decides the order of the inputs and all draws from Python's, NumPy's and torch's global generators.
    :param accelerator: An ``accelerate.Accelerator``, to run in several processes.
    """

    def __init__(
        self,
        sampler: nn.Module,
        score: Scores,
        *,
        score_weights: Mapping[str, float] | Sequence[float] | None = None,
        temperature: Schedulable = "auto",
        prior: nn.Module | None = None,
        target_prior_kl: Schedulable | None = None,
        learning_rate: Schedulable = "auto",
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
        named_scores(score, score_weights)
        self.sampler: Any = sampler
        self.score = score
        self.score_weights = score_weights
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
        self._learner = Learner(self._weights, self._processes)
        self._seed: int = self._processes.gather([seed])[0]
        self._steering, self._prior_has_adapters = Steering(), True
        self._last_step = 1  # of the latest call of `learn`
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

        :param inputs: A list or a data set, whose rows are read as needed and come as lists. Or an array or a
            tensor, whose batches are of the same kind.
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
            hidden = None if progress_bar and main else True  # With None, tqdm looks for a terminal or a notebook.
            bar = stack.enter_context(tqdm(initial=self.num_steps, total=total, disable=hidden))
            self._last_step = total
            if total and not self.history:
                self._check_log_prob(inputs)
            while self.num_steps < total:
                with self._running(self.num_steps + 1):
                    log = self._step(inputs, 1 - self.num_steps / total)
                self.history.append(log)
                if self.num_steps == _PATIENCE:
                    _warn_of_idle_scores(self.history)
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
        settings, learner = settings_at(self, progress_remaining), self._learner
        first = (self.num_steps * self._processes.count + self._processes.rank) * self.batch_size
        batch = self._draw(inputs, shuffled_rows(len(inputs), self._seed, range(first, first + self.batch_size)))
        judged, parts = self._judge(*batch), self._split(*batch)
        scores = evened(judged, self.group_size) @ self._score_weights()
        spread = learner.spread(scores, self.group_size)
        now = self._steering.completed(settings, spread)
        taken = learner.step(self.sampler, self.prior, parts, scores, now)

        log = self._summary([np.column_stack([taken.prior_kls, taken.lengths, judged])])
        log |= {"score_spread": spread, "kl": taken.kl, "effective_sample_size": taken.effective_sample_size}
        last_kl = self.history[-1]["train/prior_kl"] if self.history else log["prior_kl"]
        grip = learner.spread(now["temperature"] * taken.prior_kls, self.group_size) / (spread + 1e-30)
        self._steering.update(now, log, last_kl, grip, self.num_steps + 1)
        log |= {name: now[name] for name in ("temperature", "kl_coef", "learning_rate")}
        return {f"train/{name}": value for name, value in log.items()}

    def _draw(self, all_inputs: Any, rows: Any) -> Part:
        """A group of outputs for each of the rows."""
        inputs = repeated(all_inputs, rows, self.group_size, self._weights[0].device)
        with th.no_grad(), self._processes.precision():
            outputs = self.sampler.sample(inputs)
        if not hasattr(outputs, "__len__") or len(outputs) != len(inputs):
            got = f"a {type(outputs).__name__}" + (f" of {len(outputs)}" if hasattr(outputs, "__len__") else "")
            raise ValueError(f"sampler.sample must return one output for each of {len(inputs)} inputs, got {got}")
        return inputs, outputs

    def _split(self, inputs: Any, outputs: Any) -> list[Part]:
        """Micro-batches, of whole groups if one fits."""
        size = self.micro_batch_size or len(inputs)
        size = size - size % self.group_size or size
        return [(inputs[i : i + size], outputs[i : i + size]) for i in range(0, len(inputs), size)]

    def _judge(self, inputs: Any, outputs: Any) -> np.ndarray:
        """(n, scores), with NaN for ``None``."""
        scores, progress = named_scores(self.score, self.score_weights), (self.num_steps, self._last_step)
        return np.column_stack([call_score(name, one, inputs, outputs, *progress) for name, (one, _) in scores.items()])

    def _score_weights(self) -> np.ndarray:
        return np.array([weight for _, weight in named_scores(self.score, self.score_weights).values()])

    def _check_log_prob(self, inputs: Any) -> None:
        kind = type(self.sampler)
        if kind.sample is LanguageModel.sample and kind.log_prob is LanguageModel.log_prob:
            return  # It checks itself, exactly.
        rows = shuffled_rows(len(inputs), self._seed, range(self.batch_size))
        count = math.ceil(_mismatch.OUTPUTS / (self.batch_size * self.group_size))

        def draw() -> list[Part]:
            return [part for _ in range(count) for part in self._split(*self._draw(inputs, rows))]

        with self._running(0), self._processes.precision(cache=False):
            found = _mismatch.other_weights_fit_better(self.sampler, self._weights, draw)
        if any(self._processes.gather([found])):
            raise ValueError(_mismatch.MESSAGE)

    def evaluate(self, inputs: Any) -> dict[str, float]:
        """The mean ``score``, ``prior_kl`` and ``length`` of ``group_size`` outputs per input. It changes no run."""
        check_settings(self)
        inputs = check_inputs("inputs", inputs)
        rows, size = range(self._processes.rank, len(inputs), self._processes.count), self.batch_size
        figures = []
        with self._running(0):
            for start in range(0, len(rows), size):
                batch = self._draw(inputs, rows[start : start + size])
                distances = self._learner.distances(self.sampler, self.prior, self._split(*batch))
                figures.append(np.column_stack([*distances, self._judge(*batch)]))
        return self._summary(figures)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write all that a run needs to go on to ``folder/tuner.npz``. If that fails, the old file stays whole."""
        if self._processes.rank == 0:
            state = {"seed": self._seed, "history": self.history, "steering": asdict(self._steering)}
            state["prior_has_adapters"] = self._prior_has_adapters
            _checkpoint.write(Path(folder), state, self._saved_modules, self._learner.optimizer)

    def load(self, folder: str | os.PathLike[str]) -> "FineTuner":
        """Take up a saved run, in a tuner that was built as the saved one was. The settings stay this tuner's."""
        self._processes.gather([])  # The first process may still be saving.
        state = _checkpoint.read_into(Path(folder), self._saved_modules, self._learner.optimizer)
        self._seed, self.history, self._steering = state["seed"], state["history"], Steering(**state["steering"])
        if "prior" in self._saved_modules and state["prior_has_adapters"] != self._prior_has_adapters:
            self._prior_has_adapters = state["prior_has_adapters"]
            switch_adapters(self.prior, self._prior_has_adapters)
        return self

    @contextmanager
    def _running(self, step: int) -> Iterator[None]:
        """Each step has its own random stream, so neither a pause, a failure nor an evaluation changes the next."""
        seed = int(np.random.SeedSequence(self._seed, spawn_key=(step, self._processes.rank)).generate_state(1)[0])
        with Randomness(seed, self._weights[0].device).installed(), without_dropout(self.sampler, self.prior):
            yield

    def _summary(self, figures: list[np.ndarray]) -> dict[str, float]:
        """:param figures: For each output, log(π/prior), its length and its scores."""
        table = self._processes.pooled(*figures)
        judged = np.ma.masked_invalid(table[:, 2:])
        means = {"score": (judged * self._score_weights()).sum(axis=1).mean()}
        means |= {"prior_kl": table[:, 0].mean(), "length": table[:, 1].mean()}
        names = named_scores(self.score, self.score_weights)
        means |= {f"score/{name}": mean for name, mean in zip(names, judged.mean(axis=0), strict=True) if name}
        return {name: float(np.ma.filled(mean, np.nan)) for name, mean in means.items()}
