"""Files of every format version open, whole, for good."""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_softrl import load
from tests.saved import features
from tests.saved.custom import Rotating, SharedBodyPolicy, TwoComponents
from tests.support import ALL, Noise, outputs, weights

OWN_POLICIES = {"SoftQL_own_policy": TwoComponents, "KLPPO_own_policy": SharedBodyPolicy}
every_version = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("v[0-9]*")))


@every_version
@pytest.mark.parametrize("name", [*ALL, "SoftDQN_masked", *OWN_POLICIES])
def test_a_saved_model_gives_its_outputs_and_learns_on(folder, name):
    if (folder.name, name) == ("v1", "SoftAC"):
        pytest.skip("The class is newer than that format")
    expected = json.loads((folder / "expected.json").read_text())[name]
    model = load(folder / f"{name}.zip", device="cpu")
    env = Rotating() if name == "SoftDQN_masked" else Noise(action_space=model.action_space)
    batch = np.float32(expected["observations"])
    if model.has_normalizer:
        env = model.restore_normalizer(env)
        batch = env.normalize_obs(batch)
    assert (type(model).__name__, model.num_timesteps) == (name.partition("_")[0], 32)
    assert type(model.policy) is OWN_POLICIES.get(name, model.policy_aliases["MlpPolicy"])
    np.testing.assert_allclose(outputs(model, batch), expected["outputs"], atol=1e-4)
    assert model.current_temperature == expected["temperature"]
    assert getattr(model, "current_kl_coef", None) == expected["kl_coef"]
    assert max(state["step"] for state in model.policy.optimizer.state.values()) > 0

    model.set_env(env)
    if "rewards" in expected:
        model.load_replay_buffer(folder / f"{name}.pkl")
        assert (model.replay_buffer.size(), model.replay_buffer.rewards.sum()) == (
            32,
            pytest.approx(expected["rewards"]),
        )
    before = weights(model)
    assert not np.array_equal(weights(model.learn(32, reset_num_timesteps=False)), before)


@every_version
def test_a_saved_replay_buffer_keeps_its_masks(folder):
    """With Q = (100, 0, 0) everywhere and τ = 0, the target is r + 100·γ exactly where action 0 is allowed next."""
    model = load(folder / "SoftDQN_masked.zip", Rotating(), temperature=0.0, learning_rate=0.0, gamma=0.5)
    model.load_replay_buffer(folder / "SoftDQN_masked.pkl")
    model.learn(0)
    state = {key: 0 * one for key, one in model.policy.state_dict().items()}
    state["q_net_target.q_net.2.bias"][0] = 100
    model.policy.load_state_dict(state)
    model.replay_buffer.rewards[:] = 0
    model.train(1, 20_000)
    # An episode's next states are t = 1, ..., 8, of which 3 and 6 forbid action 0.
    assert model.logger.name_to_value["train/loss"] == pytest.approx(6 / 8 * 50**2, rel=0.02)


@every_version
@pytest.mark.parametrize("name", features.ENVS)
def test_a_model_with_more_than_weights_acts_as_it_did_and_learns_on(folder, name):
    expected = json.loads((folder / "expected.json").read_text())[name]
    model = load(folder / f"{name}.zip", features.ENVS[name](), device="cpu")
    np.testing.assert_allclose(features.behaviour(name, model), expected["behaviour"], rtol=1e-4, atol=1e-4)
    if "priorities" in expected:
        model.load_replay_buffer(folder / f"{name}.pkl")
        assert model.replay_buffer.priorities[:32].ravel().tolist() == expected["priorities"]
    before = weights(model)
    assert not np.array_equal(weights(model.learn(64, reset_num_timesteps=False)), before)
