import io
import json
import pickle
import sys
import zipfile
from collections import deque
from importlib import import_module

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl import load
from sb3_softrl.storage.codec import decode, encode
from tests.storage.test_saving import rewrite
from tests.support import BOX, IMAGE, Each, Noise, observations, outputs, small, weights


class OwnPolicy(ActorCriticPolicy):
    pass


class OwnActivation(th.nn.Tanh):
    pass


@pytest.fixture
def no_unpickling(monkeypatch):
    for module in (pickle, cloudpickle):
        for name in ("load", "loads"):
            monkeypatch.setattr(module, name, lambda *_: pytest.fail("something was unpickled"))


@pytest.mark.parametrize(
    ("policy", "observation_space", "action_space"),
    [
        ("MlpPolicy", spaces.Discrete(4, start=2), spaces.MultiDiscrete([2, 3], start=[-1, 1])),
        ("CnnPolicy", IMAGE, spaces.MultiBinary(2)),
        ("MultiInputPolicy", spaces.Dict([("z", BOX), ("a", spaces.MultiBinary(2))]), spaces.Box(-1, 2, (2,))),
    ],
)
def test_stock_models_load_without_pickle(policy, observation_space, action_space, tmp_path, no_unpickling):
    policy_kwargs = {"net_arch": {"pi": [4], "vf": [5]}, "activation_fn": th.nn.ELU, "optimizer_class": th.optim.SGD}
    env, rate = Noise(observation_space, action_space), LinearSchedule(0.01, 0.001, 0.5)
    model = small("SoftPG", env, policy, learning_rate=rate, policy_kwargs=policy_kwargs).learn(16)
    model.save(tmp_path / "agent")
    loaded = load(tmp_path / "agent", env, "cpu", safe=True)
    assert loaded.lr_schedule(0.75) == pytest.approx(0.0055)
    np.testing.assert_array_equal(weights(loaded), weights(model))
    batch = observations(model)
    np.testing.assert_array_equal(*(one.predict(batch, deterministic=True)[0] for one in (model, loaded)))
    assert loaded.learn(16).num_timesteps == 16


class Marker:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def reloaded(model, *args, **kwargs):
    model.save(file := io.BytesIO())
    return load(file, *args, **kwargs)


@pytest.mark.parametrize("within", ["the model", "its prior", "a PPO prior"])
def test_a_files_code_runs_only_if_it_is_trusted(within, tmp_path):
    priors = {"its prior": lambda: small("TRPO"), "a PPO prior": lambda: PPO("MlpPolicy", Noise())}
    model = small("KLPPO", temperature=1.0, prior=priors[within]() if within in priors else None)
    (model.prior or model).note = Marker(tmp_path / "marker")
    with pytest.raises(ValueError, match=r"note (is an instance of .*Marker|names _?io:open).*safe=False"):
        reloaded(model)
    assert not (tmp_path / "marker").exists()
    loaded = reloaded(model, safe=False)
    (loaded.prior or loaded).note.close()
    assert (tmp_path / "marker").exists()


def test_the_programs_own_classes_are_found_by_name(no_unpickling):
    class Local(th.nn.Tanh):
        pass

    for activation in (OwnActivation, Local):
        policy = reloaded(small("KLPPO", policy=OwnPolicy, policy_kwargs={"activation_fn": activation})).policy
        assert (type(policy), policy.activation_fn) == (OwnPolicy, activation)


def test_a_class_that_is_not_imported_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("import torch\nclass Bent(torch.nn.Tanh): pass")
    monkeypatch.syspath_prepend(tmp_path)
    small("KLPPO", policy_kwargs={"activation_fn": import_module("mine").Bent}).save(tmp_path / "agent")
    del sys.modules["mine"]
    with pytest.raises(ValueError, match=r"policy_kwargs names mine:Bent, which this program has not imported"):
        load(tmp_path / "agent")
    assert "mine" not in sys.modules
    assert load(tmp_path / "agent", safe=False).policy.activation_fn is sys.modules.pop("mine").Bent


@pytest.mark.parametrize("name", ["learning_rate", "temperature", "clip_range"])
def test_a_lambda_schedule_does_not_stop_a_load_and_learn_asks_for_it(name, no_unpickling):
    model = small("KLPPO", **{name: lambda left: 0.1 + left / 7}).learn(16)
    with pytest.warns(UserWarning, match=f"function in {name} is code"):
        loaded, batch = reloaded(reloaded(model), Noise()), observations(model)
    np.testing.assert_array_equal(outputs(loaded, batch), outputs(model, batch))
    with pytest.raises(ValueError, match=rf"{name} was a function.*load\(path, {name}=\.\.\.\).*safe=False"):
        loaded.learn(16)
    setattr(loaded, name, 0.5)
    assert loaded.learn(16).scheduled_value(name) == 0.5
    for replacement in ({name: 0.25}, {"custom_objects": {name: 0.25}}):
        assert reloaded(model, Noise(), **replacement).learn(16).scheduled_value(name) == 0.25


def test_a_model_acts_at_the_temperature_that_its_lambda_had_reached():
    model = small("SoftDQN", temperature=lambda left: 0.5 + left).learn(70, Each(lambda one: one.num_timesteps < 20))
    loaded, batch = reloaded(model), observations(model)
    assert loaded.current_temperature == pytest.approx(1.5 - 20 / 70)
    np.testing.assert_array_equal(loaded.action_probabilities(batch), model.action_probabilities(batch))


def test_a_function_that_acting_needs_must_be_passed_again():
    def habit(batch):
        return np.tile([0.2, 0.3, 0.5], (len(batch), 1))

    model = small("SoftDQN", prior=habit, temperature=1e6)
    with pytest.raises(ValueError, match=r"prior is the function .*habit.*safe=False"):
        reloaded(model)
    for options in ({"prior": habit}, {"safe": False}):
        assert reloaded(model, **options).action_probabilities(np.zeros(3)) == pytest.approx([0.2, 0.3, 0.5], abs=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: small("SoftDQN", prior=small("TRPO"), temperature=lambda left: 0.5),
        lambda: PPO("MlpPolicy", VecNormalize(make_vec_env(Noise)), lambda left: 0.01, 8, 8, seed=0).learn(8),
        lambda: DQN("MlpPolicy", Noise(), buffer_size=8, seed=0).learn(8),
        lambda: MaskablePPO("MlpPolicy", Noise(), seed=0),
    ],
)
def test_a_model_as_the_prior_comes_back(make):
    model = small("SoftDQN", temperature=10.0, prior=make())
    loaded, batch = reloaded(model, Noise()), observations(model)
    assert type(loaded.prior) is type(model.prior)
    np.testing.assert_array_equal(loaded.action_probabilities(batch), model.action_probabilities(batch))
    copied = small("SoftDQN", temperature=10.0, prior=loaded.prior)
    np.testing.assert_array_equal(copied.action_probabilities(batch), model.action_probabilities(batch))
    assert loaded.learn(16).num_timesteps == 16


def test_attributes_of_stock_kinds_need_no_trust(no_unpickling):
    model = small("SoftDQN").learn(16)
    model.seen, model.rng, model.moments = {1, (2, b"x")}, np.random.default_rng(5), RunningMeanStd(0.5, (2,))
    model.grid, model.names = np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2) * 1j, np.array(["a", "bc"])
    model.save(file := io.BytesIO(), include=["replay_buffer"])
    loaded = load(file)
    assert (loaded.seen, loaded.moments.count, loaded.names.tolist()) == ({1, (2, b"x")}, 0.5, ["a", "bc"])
    assert loaded.rng.random() == np.random.default_rng(5).random()
    np.testing.assert_array_equal(loaded.grid, model.grid)
    np.testing.assert_array_equal(loaded.replay_buffer.observations, model.replay_buffer.observations)


def test_an_included_env_is_loaded_only_on_trust():
    small("SoftPG", Noise(length=5)).save(file := io.BytesIO(), include=["env"])
    with pytest.warns(UserWarning, match="env in The file is code"):
        assert load(file).env is None
    assert load(file, safe=False).env.get_attr("length") == [5]


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update({"class": "canary:Algorithm"}),
        lambda manifest: manifest["arguments"].update(policy_class={"$": "class", "name": "subprocess:Popen"}),
        lambda manifest: manifest["arguments"].update(policy_class={"$": "class", "name": "nn.Tanh"}),
        lambda manifest: manifest["state"].update(x={":serialized:": ""}),
        lambda manifest: manifest["state"].update(_setup_model={"$": "class", "name": "nn.Tanh"}),
        lambda manifest: manifest["arguments"].update(policy_class={"$": "class", "name": "canary:Policy"}),
        lambda manifest: manifest["arguments"].update(gamma={"$": "record", "class": "nn.Tanh", "attributes": {}}),
        lambda manifest: manifest["state"].update(x={"$": "array", "dtype": "O", "shape": [1], "items": [1]}),
    ],
)
def test_an_edited_manifest_imports_nothing(change, tmp_path, monkeypatch, no_unpickling):
    (tmp_path / "canary.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    small("SoftPG").save(tmp_path / "agent.zip")
    rewrite(tmp_path / "agent.zip", "manifest.json", change)
    with pytest.raises(ValueError, match=r"safe=False|not a stock value"):
        load(tmp_path / "agent.zip", safe=True)
    assert "canary" not in sys.modules


def test_an_envs_id_in_a_file_is_not_made(tmp_path):
    small("SoftPG").save(tmp_path / "agent.zip")
    rewrite(tmp_path / "agent.zip", "manifest.json", lambda manifest: manifest["state"].update(env="CartPole-v1"))
    with pytest.warns(UserWarning, match="was not loaded"):
        assert load(tmp_path / "agent.zip").env is None


def test_a_loaded_model_logs_where_it_did(tmp_path):
    assert reloaded(small("SoftPG", tensorboard_log=str(tmp_path))).tensorboard_log == str(tmp_path)


def test_an_oversized_manifest_is_refused_unread(tmp_path, monkeypatch):
    small("SoftPG").save(tmp_path / "agent")
    monkeypatch.setattr("sb3_softrl.storage.archive.MAX_MANIFEST_BYTES", 100)
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("a member was read"))
    with pytest.raises(ValueError, match=r"manifest\.json of over"):
        load(tmp_path / "agent", safe=True)


def round_trip(value):
    return decode(json.loads(json.dumps(encode(value, "value"), allow_nan=False)))


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("$")
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.lists(inner, max_size=3).map(lambda items: deque(items, maxlen=5))
        | st.dictionaries(st.text() | st.just("$") | st.integers(), inner, max_size=3)
    ),
)


@given(_VALUES)
def test_containers_survive_the_manifest(value):
    assert repr(round_trip(value)) == repr(value)


@given(hnp.arrays(st.sampled_from(["?", "u1", "i8", "u8", "f2", "f4", "f8"]), hnp.array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_the_manifest(array):
    np.testing.assert_array_equal(round_trip(array), array, strict=True)
    assert type(round_trip(array[()])) is type(array[()])


_SIZES = st.lists(st.integers(1, 5), min_size=1, max_size=3)
_SPACES = (
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-5, 5))
    | _SIZES.map(lambda sizes: spaces.MultiDiscrete(sizes, start=[-size for size in sizes]))
    | (st.integers(1, 4) | _SIZES).map(spaces.MultiBinary)
    | hnp.arrays("f4", hnp.array_shapes(), elements=st.floats(0, width=32)).map(lambda high: spaces.Box(-high, high))
    | st.just(IMAGE)
)


@given(_SPACES | st.dictionaries(st.text() | st.just("$"), _SPACES).map(lambda parts: spaces.Dict([*parts.items()])))
def test_spaces_survive_the_manifest(space):
    assert round_trip(space) == space and repr(round_trip(space)) == repr(space)
