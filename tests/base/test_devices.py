"""What a machine with a GPU decides, as far as a CPU can show it. `test_cuda.py` needs the real thing."""

import numpy as np
import pytest
import torch as th

from sb3_softrl.base import model as model_module
from tests.support import IMAGE, Noise, small


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_auto_leaves_the_cpu_only_for_what_the_fast_engine_lacks(name, monkeypatch):
    monkeypatch.setattr(model_module, "get_device", lambda _: th.device("meta"))
    model = small(name, device="auto")
    assert (model.device.type, model.engine_name) == ("cpu", "numpy")
    model = small(name, Noise(IMAGE), "CnnPolicy", device="auto", policy_kwargs={}, _init_setup_model=False)
    model._setup_lr_schedule()
    model._build_policy_and_buffer()
    assert {one.device.type for one in model.policy.parameters()} == {model.device.type} == {"meta"}


def test_trpo_differentiates_an_lstm_twice_without_cudnn():
    model, enabled = small("TRPO", policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 4}), set()
    model.policy.action_net.register_forward_hook(
        lambda _, __, outputs: enabled.add((outputs.requires_grad and len(outputs) == 16, th.backends.cudnn.enabled))
    )
    model.learn(16)
    assert enabled == {(True, False), (False, True)}


def test_no_float64_tensor_is_made_on_mps(monkeypatch):
    engine, made = small("KLPPO", engine="autograd")._engine, []
    engine._device = th.device("mps")
    monkeypatch.setattr(th, "tensor", lambda array, device: made.append(array.dtype))
    engine.tensor(np.zeros(3)), engine.tensor(np.zeros(3, np.int64))
    assert made == [np.float32, np.int64]
