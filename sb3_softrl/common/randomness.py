"""The random generators that a model owns."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th

State = dict[str, Any]


def _backend(device: th.device) -> Any:
    """``torch.cuda``, ``torch.mps`` or the like, if the device has a generator of its own."""
    backend = getattr(th, device.type, None)
    return backend if hasattr(backend, "get_rng_state") else None


def _read_globals(device: th.device) -> State:
    legacy: Any = np.random.get_state()
    _, key, *rest = legacy
    version, words, spare = random.getstate()
    state = {
        "python": [version, list(words), spare],
        "numpy": [key.tolist(), *rest],
        "torch": th.get_rng_state().numpy().tobytes().hex(),
    }
    if backend := _backend(device):
        state[device.type] = backend.get_rng_state(device).numpy().tobytes().hex()
    return state


def _write_globals(state: State, device: th.device) -> None:
    def tensor(text: str) -> th.Tensor:
        return th.frombuffer(bytearray.fromhex(text), dtype=th.uint8)

    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    key, position, has_spare, spare = state["numpy"]
    np.random.set_state(("MT19937", key, position, has_spare, spare))
    th.set_rng_state(tensor(state["torch"]))
    if device.type in state:
        _backend(device).set_rng_state(tensor(state[device.type]), device)


@contextmanager
def preserved_globals(device: th.device) -> Iterator[None]:
    """Leave Python's, NumPy's and torch's global generators as they were before the block."""
    state = _read_globals(device)
    try:
        yield
    finally:
        _write_globals(state, device)


class Randomness:
    """A model's generators.

    ``train`` drives exploration and sampling. ``predict`` is apart, so that evaluating does not change a run.
    Dropout, gSDE, HER and many envs draw from the global generators instead, so the model also has its own state of
    those, which :meth:`installed` puts in place while it trains.
    """

    def __init__(self, seed: int | None, device: th.device) -> None:
        self.seed = seed
        self._device = device
        self._depth = 0
        entropy = np.random.randint(2**32, size=4, dtype=np.uint32).tolist() if seed is None else seed
        self.train, self.predict, seeds = np.random.default_rng(entropy).spawn(3)
        with preserved_globals(device):
            random.seed(int(seeds.integers(2**32)))
            np.random.seed(seeds.integers(2**32))
            th.default_generator.manual_seed(int(seeds.integers(2**32)))
            if backend := _backend(device):
                backend.set_rng_state(th.Generator(device).manual_seed(int(seeds.integers(2**32))).get_state(), device)
            self._globals = _read_globals(device)

    @property
    def is_installed(self) -> bool:
        """Whether the model is learning."""
        return self._depth > 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        if self._depth:
            yield
            return
        with preserved_globals(self._device):
            _write_globals(self._globals, self._device)
            self._depth = 1
            try:
                yield
            finally:
                self._depth = 0
                self._globals = _read_globals(self._device)

    def state(self) -> State:
        """Everything that :meth:`restore` needs, as plain JSON data."""
        return {
            "seed": self.seed,
            "train": self.train.bit_generator.state,
            "predict": self.predict.bit_generator.state,
            "globals": _read_globals(self._device) if self._depth else self._globals,
        }

    def restore(self, state: State) -> None:
        self.seed = state["seed"]
        self.train.bit_generator.state = state["train"]
        self.predict.bit_generator.state = state["predict"]
        self._globals = {**self._globals, **state["globals"]}
        if self._depth:
            _write_globals(self._globals, self._device)
