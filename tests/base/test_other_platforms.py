"""What differs on other devices and in other releases of the libraries, imitated here."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.nn.utils import clip_grad
from torch.utils import _foreach_utils

from sb3_softrl import load
from sb3_softrl.common.randomness import Randomness
from tests.support import ALL, small, weights


@pytest.mark.parametrize("name", ALL)
def test_a_device_without_foreach_kernels_takes_the_same_steps(name, monkeypatch):
    expected = weights(small(name, engine="autograd").learn(16))
    for module in (clip_grad, _foreach_utils):
        monkeypatch.setattr(module, "_device_has_foreach_support", lambda device: False)
    np.testing.assert_allclose(weights(small(name, engine="autograd").learn(16)), expected, atol=1e-6)


def test_the_generator_of_any_accelerator_is_the_models_own_and_is_saved(monkeypatch):
    chip, device, make = th.Generator().manual_seed(5), th.device("mps"), th.Generator
    backend = SimpleNamespace(get_rng_state=lambda _: chip.get_state(), set_rng_state=lambda s, _: chip.set_state(s))
    monkeypatch.setattr(th, "mps", backend)
    monkeypatch.setattr(th, "Generator", lambda _: make())

    def draw(randomness):
        with randomness.installed():
            return th.rand((), generator=chip).item()

    whole, first, second = (Randomness(seed, device) for seed in (0, 0, 1))
    assert draw(first) == draw(whole) != draw(second)
    second.restore(first.state())
    assert draw(second) == draw(whole)
    assert th.equal(chip.get_state(), make().manual_seed(5).get_state())


def test_a_model_loads_where_discrete_takes_no_dtype(monkeypatch):
    small("SoftDQN").save(file := io.BytesIO())
    build = spaces.Discrete.__init__
    monkeypatch.setattr(spaces.Discrete, "__init__", lambda self, n, seed=None, start=0: build(self, n, seed, start))
    assert load(file).action_space == spaces.Discrete(3)
