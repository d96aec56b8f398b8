import copy
import inspect
import io
import re
import sys

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
from gymnasium import spaces
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes

import sb3_softrl
from tests.support import ALL, BOX, DISCRETE, Noise, small


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("gamma", 1.5),
        ("gamma", "0.9"),
        ("gamma", np.nan),
        ("temperature", -0.1),
        ("temperature", "cos_0.1"),
        ("temperature", "lin_-1"),
        ("learning_rate", -1),
        ("seed", -1),
        ("engine", "jax"),
        ("device", "gpu"),
        ("verbose", "1"),
        ("policy_kwargs", {"activation_fn": "relu"}),
        ("policy_kwargs", "dict(net_arch=[8])"),
    ],
)
def test_a_bad_shared_argument_is_named_with_its_value(name, argument, value):
    with pytest.raises((ValueError, TypeError), match=f"{argument}.*{re.escape(str(value))}"):
        small(name, **{argument: value})


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        ("KLPPO", "batch_size", 0),
        ("KLPPO", "n_epochs", 2.5),
        ("KLPPO", "kl_coef", 0.0),
        ("KLPPO", "kl_coef", "lin_1"),
        ("KLPPO", "clip_range", 0),
        ("KLPPO", "normalize_advantage", "no"),
        ("TRPO", "target_kl", 0),
        ("TRPO", "target_kl", None),
        ("TRPO", "line_search_shrinking_factor", 1),
        ("REINFORCE", "baseline", "median"),
        ("REINFORCE", "returns", "episode"),
        ("SoftPG", "n_steps", 0),
        ("SoftPG", "target_entropy", 1.2),
        ("SoftPG", "prior", [0.5, 0.5]),
        ("SoftPG", "prior", [0.5, 0.6, -0.1]),
        ("SoftPG", "prior", "flat"),
        ("SoftDQN", "batch_size", 0),
        ("SoftDQN", "munchausen", 1),
        ("SoftDQN", "target_entropy", -1.0),
        ("SoftDQN", "train_freq", 0),
        ("SoftDQN", "tau", 1.5),
    ],
)
def test_a_bad_argument_of_one_class_is_named_with_its_value(name, argument, value):
    with pytest.raises((ValueError, TypeError), match=f"{argument}.*{re.escape(str(value))}"):
        small(name, **{argument: value})


def test_arguments_that_exclude_each_other():
    with pytest.raises(ValueError, match="use_sde=True needs temperature=0"):
        small("KLPPO", Noise(action_space=BOX), use_sde=True, temperature=0.1)
    for name in ("SoftPG", "SoftDQN"):
        with pytest.raises(ValueError, match=r"target_entropy=0\.5 .* temperature='lin_1'"):
            small(name, target_entropy=0.5, temperature="lin_1")


@pytest.mark.parametrize(
    ("name", "space", "advice"),
    [
        ("SoftDQN", BOX, "use SoftAC"),
        ("SoftDQN", spaces.MultiBinary(2), "use KLPPO"),
        ("SoftQL", spaces.Discrete(2), "use SoftDQN"),
        ("TRPO", spaces.Sequence(BOX), "wrap the env"),
        ("KLPPO", spaces.Box(-np.inf, np.inf, (1,)), "finite lower and upper bound"),
    ],
)
def test_an_unsupported_action_space_names_the_way_out(name, space, advice):
    with pytest.raises(ValueError, match=advice):
        small(name, Noise(action_space=space))


@pytest.mark.parametrize("name", ALL)
def test_arguments_are_not_mutated(name):
    arguments = {"policy_kwargs": {"net_arch": [4], "optimizer_kwargs": {"eps": 1e-6}}}
    arguments |= {"use_rms_prop": True} if name in ("SoftPG", "REINFORCE") else {}
    arguments |= {"prior": [0.2, 0.3, 0.5], "temperature": 0.1} if name in DISCRETE else {}
    arguments["replay_buffer_kwargs" if name in ("SoftDQN", "SoftQL", "SoftAC") else "rollout_buffer_kwargs"] = {}
    before = copy.deepcopy(arguments)
    small(name, **arguments).learn(16)
    assert arguments == before


def test_whole_floats_and_numpy_numbers_are_accepted():
    model = small("SoftDQN", buffer_size=1e2, batch_size=np.int64(4), gamma=np.float32(0.5), train_freq=[2, "step"])
    assert model.learn(2e1).num_timesteps == 20 and model.replay_buffer.buffer_size == 100


@pytest.mark.parametrize(
    ("name", "peer"), [("KLPPO", sb3.PPO), ("SoftPG", sb3.A2C), ("TRPO", sb3_contrib.TRPO), ("SoftDQN", sb3.DQN)]
)
def test_the_peers_arguments_come_in_the_same_order_and_ours_by_keyword(name, peer):
    ours = inspect.signature(getattr(sb3_softrl, name)).parameters.values()
    assert [one.name for one in ours if one.kind != one.KEYWORD_ONLY] == list(inspect.signature(peer).parameters)


@pytest.mark.parametrize(("name", "value"), [("KLPPO", "current_kl_coef"), ("SoftDQN", "current_temperature")])
def test_adapted_values_are_read_only(name, value):
    with pytest.raises(AttributeError):
        setattr(small(name), value, 1.0)


def test_a_layer_needs_a_width():
    with pytest.raises(ValueError, match=r"net_arch .* got \[8, 0\]"):
        small("SoftDQN", policy_kwargs={"net_arch": [8, 0]})


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.MultiDiscrete([[2, 2]]), r"MultiDiscrete\(.*FlattenObservation"),
        (spaces.Dict({"a": BOX, "b": spaces.Sequence(BOX)}), r"Sequence.* under the key 'b'.*FilterObservation"),
        (spaces.Sequence(BOX), "TransformObservation"),
    ],
)
def test_an_unsupported_observation_space_is_named_with_a_wrapper(space, message):
    with pytest.raises(ValueError, match=message):
        small("KLPPO", Noise(space))


@pytest.mark.parametrize("name", ALL)
def test_the_budget_may_be_infinite_or_fractional_as_in_sb3(name):
    model = small(name, learning_rate=None if name != "SoftQL" else "lin_0.01")
    assert model.learn(float("inf"), StopTrainingOnMaxEpisodes(5)).num_timesteps == 40
    model.save(io.BytesIO())
    assert model.learn(16.5).num_timesteps == small(name).learn(17).num_timesteps
    for budget in (-1, float("nan"), "16"):
        with pytest.raises((ValueError, TypeError), match="total_timesteps must be a number of at least 0"):
            model.learn(budget)


def test_tensorboard_log_without_tensorboard_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match=r"\.\[tensorboard\]"):
        small("KLPPO", tensorboard_log=str(tmp_path)).learn(1)
