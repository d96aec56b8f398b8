"""The kernels on their own, and what keeps them inside their arrays."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_softrl.base import RolloutBatch
from sb3_softrl.objectives.policy_gradient import Surrogate
from tests.support import BOX, Noise, observations, small, weights


def through_one_unit(activation):
    """A Q-network whose first value is the activation of its observation."""
    env, kwargs = Noise(spaces.Box(-1, 1, (1,))), {"net_arch": [1], "activation_fn": activation}
    model = small("SoftDQN", env, policy_kwargs=kwargs, engine="numpy")
    for name, parameter in model.q_net.named_parameters():
        parameter.data.fill_(name.endswith("weight"))
    return lambda x: model._engine.outputs("q", x[:, None])[:, 0]


@pytest.mark.parametrize("activation", [th.nn.Tanh, th.nn.ReLU, th.nn.LeakyReLU, th.nn.ELU])
def test_an_activation_is_torchs_to_a_few_roundings_and_passes_a_nan_on(activation):
    sizes = np.concatenate([np.geomspace(1e-20, 1e30, 5000), np.linspace(0, 20, 5000)])
    x, ours = np.float32([*sizes, *-sizes, np.nan]), through_one_unit(activation)
    np.testing.assert_allclose(ours(x), activation()(th.tensor(x).double()), rtol=6e-7)


def test_a_saturated_tanh_is_exactly_one():
    found = through_one_unit(th.nn.Tanh)(np.linspace(5, 20, 10_000, dtype=np.float32))
    assert found.max() == 1 and (found[3000:] == 1).all()


def test_log_probabilities_are_exact_to_a_few_roundings_however_far_apart_the_logits_are():
    gaps = np.concatenate([np.linspace(0, 120, 5000), [1e30]])
    logits, engine = np.float32([0 * gaps, -gaps, gaps / 7]).T, small("KLPPO", engine="numpy")._engine
    for action in range(3):
        expected = th.tensor(logits).double().log_softmax(dim=1)[:, action]
        np.testing.assert_allclose(engine.log_probs(logits, np.full(len(gaps), action)), expected, 3e-7, 2e-7)


def batch_of(model, size=8):
    states, ones = observations(model, size), np.ones(size, np.float32)
    params = model._engine.outputs("actor", states)
    return RolloutBatch(states, np.zeros(size, int), None, params, -ones, ones, ones, ones)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("observations", np.full(8, 5), "outside the observation space"),
        ("observations", np.full(8, -1), "outside the observation space"),
        ("observations", np.full(8, np.nan), "outside the observation space"),
        ("observations", np.zeros((8, 2)), "shape of the observation space"),
        ("observations", np.zeros(7), "shape of the observation space"),
        ("actions", np.full(8, 3), "outside the action space"),
        ("actions", np.full(8, -1), "outside the action space"),
        ("actions", np.zeros((8, 2)), "fit the action space"),
        ("masks", np.ones((8, 2), bool), "masks do not fit"),
        ("masks", np.ones((7, 3), bool), "masks do not fit"),
        ("old_params", np.zeros((8, 2)), "fit the action space"),
        ("advantages", np.zeros(7), "differ in length"),
        ("advantages", np.zeros((8, 1)), "should have 1 axes"),
        ("masks", np.ones(3, bool), "should have 2 axes"),
        ("returns", np.zeros(7), "differ in length"),
    ],
)
def test_a_bad_batch_is_an_error_and_changes_no_weight(field, value, message):
    model = small("KLPPO", Noise(spaces.Discrete(5)), engine="numpy")
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        model._engine.descend(Surrogate(value_weight=1.0), batch_of(model)._replace(**{field: value}))
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("action", [-1, 3, 2**40])
def test_a_bad_action_in_the_replay_buffer_is_an_error(action):
    model = small("SoftDQN", engine="numpy", temperature=0.3).learn(16)
    model.replay_buffer.actions[:] = action
    with pytest.raises(ValueError, match="outside the action space"):
        model.train(1, 8)


def test_a_layer_of_another_size_is_an_error():
    model = small("KLPPO", engine="numpy")
    model.policy.action_net = th.nn.Linear(5, 3)
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    with pytest.raises(ValueError, match="do not fit each other"):
        model.predict(np.zeros(3))


def test_observations_may_be_read_only_or_strided():
    model = small("KLPPO", Noise(BOX))
    states = observations(model, 10)
    expected = model.action_probabilities(states)
    states.flags.writeable = False
    for view in (states, np.asfortranarray(states), states.astype(">f4")):
        np.testing.assert_array_equal(model.action_probabilities(view), expected)


@pytest.mark.slow
def test_processes_that_start_together_compile_once_and_no_size_compiles_again(tmp_path):
    def start(width):
        kwargs = {"net_arch": [width]}
        code = f"from sb3_softrl import TRPO; TRPO('MlpPolicy', 'CartPole-v1', policy_kwargs={kwargs}).learn(1)"
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
        return subprocess.Popen([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    together = [process.communicate()[0].decode() for process in [start(8), start(9)]]
    assert sorted("data saved" in text for text in together) == [False, True]
    assert any("is compiling its fast engine" in text for text in together)
    later = start(300).communicate()[0].decode()
    assert "data loaded" in later and "data saved" not in later and "compiling" not in later
