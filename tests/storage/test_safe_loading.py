import json
import pickle
import sys
import zipfile
from collections import deque

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import LinearSchedule

from sb3_softrl import load
from sb3_softrl.storage.codec import decode, encode
from tests.storage.test_saving import rewrite
from tests.support import BOX, IMAGE, Noise, observations, outputs, small, weights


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


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"learning_rate": lambda progress: 0.1}, "learning_rate is the function"),
        ({"policy": OwnPolicy}, "policy_class is the class .*OwnPolicy"),
        ({"policy_kwargs": {"activation_fn": OwnActivation}}, r"policy_kwargs\['activation_fn'\] is the class"),
    ],
)
def test_anything_else_is_refused_by_name(arguments, field, tmp_path, no_unpickling):
    small("KLPPO", **arguments).save(tmp_path / "agent")
    with pytest.raises(ValueError, match=f"safe=True: {field}"):
        load(tmp_path / "agent", safe=True)


def test_a_refused_field_can_be_replaced(tmp_path, no_unpickling):
    model = small("KLPPO", learning_rate=lambda progress: 0.1)
    model.save(tmp_path / "agent")
    assert load(tmp_path / "agent", safe=True, custom_objects={"learning_rate": 0.5}).lr_schedule(1) == 0.5
    assert load(tmp_path / "agent", safe=True, learning_rate=0.25).lr_schedule(1) == 0.25


def test_a_prior_model_is_held_to_the_same_rule(tmp_path):
    model = small("KLPPO", temperature=1.0, prior=small("SoftDQN", prior=small("TRPO")))
    model.save(tmp_path / "stock")
    batch = observations(model)
    np.testing.assert_array_equal(
        outputs(load(tmp_path / "stock", safe=True).prior, batch), outputs(model.prior, batch)
    )
    for prior in (small("TRPO", policy=OwnPolicy), PPO("MlpPolicy", Noise())):
        small("KLPPO", prior=prior).save(tmp_path / "other")
        with pytest.raises(ValueError, match="prior"):
            load(tmp_path / "other", safe=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update({"class": "canary:Algorithm"}),
        lambda manifest: manifest["state"].update(env="canary:Env-v0"),
        lambda manifest: manifest["state"].update(_setup_model={"$": "class", "name": "nn.Tanh"}),
        lambda manifest: manifest["arguments"].update(policy_class={"$": "class", "name": "canary.Policy"}),
        lambda manifest: manifest["arguments"].update(gamma={"$": "record", "class": "nn.Tanh", "attributes": {}}),
        lambda manifest: manifest["state"].update(x={"$": "array", "dtype": "O", "shape": [1], "items": [1]}),
    ],
)
def test_an_edited_manifest_imports_nothing(change, tmp_path, monkeypatch, no_unpickling):
    (tmp_path / "canary.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    small("SoftPG").save(tmp_path / "agent.zip")
    rewrite(tmp_path / "agent.zip", "manifest.json", change)
    with pytest.raises(ValueError, match=r"safe=True|not a stock value"):
        load(tmp_path / "agent.zip", safe=True)
    assert "canary" not in sys.modules


def test_a_safe_model_does_not_log_where_the_file_says(tmp_path):
    small("SoftPG", tensorboard_log=str(tmp_path / "board")).save(tmp_path / "agent")
    load(tmp_path / "agent", Noise(), safe=True).learn(16)
    assert not (tmp_path / "board").exists()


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
