import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_softrl import load
from tests.data.test_masks import Doors
from tests.support import ALL, BOX, IMAGE, ON_POLICY, Each, Noise, env_for, observations, small, weights

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:An MlpPolicy usually trains faster"),
]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_a_model_moves_between_devices(name, policy, tmp_path):
    env = env_for(name, observation_space=BOX if policy == "MlpPolicy" else spaces.Dict({"a": BOX, "b": IMAGE}))
    model = small(name, env, policy, device="cuda", temperature=0.1, learning_rate=1e-3).learn(32, Each())
    assert model.engine_name == "autograd" and next(model.policy.parameters()).is_cuda
    assert len(model.predict(observations(model))[0]) == 5
    for device in ("cpu", "cuda"):
        model.save(tmp_path / "agent")
        before, model = weights(model), load(tmp_path / "agent", env, device)
        np.testing.assert_array_equal(weights(model), before)
        assert not np.array_equal(weights(model.learn(32)), before)


@pytest.mark.parametrize("name", [*ON_POLICY, "SoftDQN"])
def test_masks_and_a_prior_from_the_cpu_give_the_cpus_update(name):
    prior = small("SoftPG", Doors())
    models = [small(name, Doors(), prior=prior, temperature=0.5, device=device) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*(weights(model.learn(16)) for model in models), atol=5e-3)
    assert models[1].action_distribution(np.ones(4)).logits.is_cuda


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize(
    ("space", "arguments"),
    [
        (BOX, {"use_sde": True}),
        (BOX, {"temperature": 0.1}),
        (spaces.MultiDiscrete([2, 3]), {}),
        (spaces.MultiBinary(2), {}),
    ],
)
def test_every_distribution_trains(name, space, arguments):
    model = small(name, Noise(action_space=space), device="cuda", **arguments)
    before = weights(model)
    assert not np.array_equal(weights(model.learn(32)), before)
    assert model.action_distribution(np.ones(3)).sample().is_cuda
