"""The models, buffers and runs of each release open whole, act as they did and train on."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO

from sb3_softrl import SoftQL, load
from sb3_softrl.experiments import evaluate, resume
from sb3_softrl.experiments.config.expressions import import_name
from sb3_softrl.storage.pickles import unpickle
from tests.saved import releases
from tests.support import weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module", params=["first_release", "second_release"])
def folder(request, tmp_path_factory):
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(target := tmp_path_factory.mktemp(request.param), filter="data")
    return target


def recorded(folder, name):
    return json.loads((folder / "expected.json").read_text()).get(name) or pytest.skip("That release had none")


@pytest.mark.parametrize("name", releases.ENVS)
def test_a_model_acts_as_it_did_and_trains_on(folder, name):
    expected = recorded(folder, name)
    options = {"lambda": {"learning_rate": 0.01}, "own_network": {"safe": False}}.get(name, {})
    model = load(folder / name, releases.ENVS[name](), device="cpu", **options)
    np.testing.assert_allclose(releases.behaviour(name, model), expected["behaviour"], rtol=2e-4, atol=1e-3)
    assert model.num_timesteps == expected["steps"]
    if "rewards" in expected:
        model.load_replay_buffer(folder / name)
        if name != "idle":
            assert model.replay_buffer.rewards.tolist() == expected["rewards"]
    before = weights(model)
    assert not np.array_equal(weights(model.learn(64, reset_num_timesteps=False)), before)


@pytest.mark.parametrize("name", ["box", "q", "lstm"])
def test_training_on_at_a_rate_of_zero_leaves_the_actions_as_they_were(folder, name):
    expected = recorded(folder, name)
    model = load(folder / name, releases.ENVS[name](), device="cpu", learning_rate=0.0)
    model.learn(64, reset_num_timesteps=False)
    np.testing.assert_allclose(releases.behaviour(name, model), expected["behaviour"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("name", "culprit"), [("lambda", "learning_rate"), ("own_network", "reward_model")])
def test_a_file_that_holds_code_must_be_trusted(folder, name, culprit):
    with pytest.raises(ValueError, match=f"{culprit} is .*safe=False"):
        load(folder / name)


def test_a_network_that_a_subclass_made_has_its_weights(folder):
    assert th.equal(load(folder / "own_network", safe=False).reward_model.weight, th.full((1, 3), 7.0))


def test_sb3_refuses_an_old_file_and_takes_its_weights(folder):
    with pytest.raises(ImportError, match="sb3_softrl"):
        PPO.load(folder / "box")
    PPO("MlpPolicy", releases.Far(), policy_kwargs={"net_arch": [4]}).set_parameters(folder / "box")


@pytest.mark.parametrize("module", ["sb3_softrl.core.mixture_policy", "sb3_softrl.policies.mixture_policy"])
def test_pickles_and_configs_find_a_class_that_has_moved(module):
    found = [unpickle(io.BytesIO(f"c{module}\nMixturePolicy\n.".encode()), safe) for safe in (False, True)]
    assert [*found, import_name(f"{module}.MixturePolicy")] == [SoftQL.policy_aliases["MlpPolicy"]] * 3


def test_a_buffer_keeps_its_masks(folder):
    model = load(folder / "masks", releases.Masked())
    model.load_replay_buffer(folder / "masks")
    steps = np.arange(32) % 8
    np.testing.assert_array_equal(model.replay_buffer.forbidden[:32, 0, 0], np.eye(3, dtype=bool)[steps % 3])
    assert model.replay_buffer.actions.shape == (48, 1, 1)


def test_a_buffer_keeps_the_infos_of_her(folder):
    model = load(folder / "her", releases.ENVS["her"]())
    model.load_replay_buffer(folder / "her")
    buffer = model.replay_buffer
    assert [info["is_success"] for info in buffer.infos[:32, 0]] == (buffer.rewards[:32, 0] == 0).tolist()
    assert buffer.infos[40, 0] == {} and buffer.env is model.env


def test_steps_that_only_reset_an_env_become_copies_of_real_ones(folder):
    rewards = np.array(recorded(folder, "idle")["rewards"])[:16]
    model = load(folder / "idle", releases.ENVS["idle"]())
    model.load_replay_buffer(folder / "idle")
    buffer, real = model.replay_buffer, np.arange(16) != 8  # Both envs end their episode at their eighth step.
    assert not hasattr(buffer, "has_idle_steps") and not buffer.timeouts.any() and not rewards[8].any()
    np.testing.assert_array_equal(buffer.rewards[:16][real], rewards[real])
    for env in range(2):
        ((step, source),) = np.argwhere(rewards == buffer.rewards[8, env])
        for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.dones, buffer.forbidden):
            np.testing.assert_array_equal(array[8, env], array[step, source])


@pytest.mark.parametrize("algo", releases.RUNS)
def test_a_run_earns_what_it_did_and_resumes(folder, algo, tmp_path, caplog):
    expected, run = recorded(folder, algo), shutil.copytree(folder / algo / "Far-v0_1", tmp_path / "run")
    result = evaluate(run, episodes=2)
    assert (result.returns, result.timesteps) == (pytest.approx(expected["returns"], rel=1e-3), expected["steps"])
    assert evaluate(resume(run).path, episodes=1).timesteps >= 1408
    assert "no replay buffer" not in caplog.text
