"""The torch modules and the optimizer stay the only state, whatever is done to them."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from tests.storage.test_safe_loading import OwnPolicy
from tests.support import ALL, BOX, IMAGE, Each, Noise, observations, small, weights

either = pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])


def first_layer(model):
    return next(module for module in model.policy.modules() if isinstance(module, th.nn.Linear))


def reload_optimizer(model):
    state = copy.deepcopy(model.policy.optimizer.state_dict())
    for entry in state["state"].values():
        entry["exp_avg"] *= -3
    model.policy.optimizer.load_state_dict(state)


def through_double(model):
    model.policy.double()
    first_layer(model).weight.data *= 0.5
    model.policy.float()


def replace_parameter(model):
    layer, group = first_layer(model), model.policy.optimizer.param_groups[0]
    old, layer.bias = layer.bias, th.nn.Parameter(th.ones_like(layer.bias))
    group["params"] = [layer.bias if parameter is old else parameter for parameter in group["params"]]


def transpose_square(model):
    [layer] = [one for one in model.policy.modules() if isinstance(one, th.nn.Linear) and one.weight.shape == (8, 8)][
        :1
    ]
    layer.weight.data = layer.weight.data.t()


def split_groups(model):
    optimizer = model.policy.optimizer
    optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop(0)], "weight_decay": 5.0})


def replace_optimizer(model, kind):
    model.policy.optimizer = kind(model.policy.optimizer.param_groups[0]["params"], lr=0.01)


# What is done to a model, and the engine that must run it afterwards.
MEDDLING = {
    "optimizer.load_state_dict": (reload_optimizer, "numpy"),
    "load_from_vector": (lambda model: model.policy.load_from_vector(weights(model) / 2), "numpy"),
    "double and float": (through_double, "numpy"),
    "write in place": (lambda model: first_layer(model).weight.data.mul_(-1), "numpy"),
    "transpose": (transpose_square, "numpy"),
    "deep copy of the policy": (lambda model: setattr(model, "policy", copy.deepcopy(model.policy)), "numpy"),
    "new Adam": (lambda model: replace_optimizer(model, th.optim.Adam), "numpy"),
    "cleared Adam": (lambda model: model.policy.optimizer.state.clear(), "numpy"),
    "zero_grad": (lambda model: model.policy.optimizer.zero_grad(), "numpy"),
    "betas": (lambda model: model.policy.optimizer.param_groups[0].update(betas=(0.2, 0.5), eps=0.1), "numpy"),
    "new RMSprop": (lambda model: replace_optimizer(model, partial(th.optim.RMSprop, eps=0.01)), "numpy"),
    "new AdamW": (lambda model: replace_optimizer(model, partial(th.optim.AdamW, weight_decay=9)), "numpy"),
    "share_memory": (lambda model: model.policy.share_memory(), "autograd"),
    "new parameter": (replace_parameter, "numpy"),
    "frozen layer": (lambda model: first_layer(model).requires_grad_(False), "autograd"),
    "forward hook": (lambda model: first_layer(model).register_forward_hook(lambda *args: -args[2]), "autograd"),
    "gradient hook": (lambda model: first_layer(model).weight.register_hook(th.neg), "autograd"),
    "second group": (split_groups, "autograd"),
    "SGD": (lambda model: replace_optimizer(model, th.optim.SGD), "autograd"),
}


@either
@pytest.mark.parametrize("what", MEDDLING)
def test_a_callbacks_meddling_is_honoured(name, what):
    meddle, engine_after = MEDDLING[what]

    def run(engine):
        def step(callback):
            if callback.num_timesteps == 21:
                meddle(callback.model)

        return small(name, engine=engine, policy_kwargs={"net_arch": [8, 8]}).learn(48, Each(step))

    model, reference = run("auto"), run("autograd")
    assert model.engine_name == engine_after
    np.testing.assert_allclose(weights(model), weights(reference), atol=1e-4)


@either
def test_predict_sees_new_weights(name):
    model, other = (small(name, autoscale=False, **own).learn(16) for own in ({}, {"seed": 1, "engine": "autograd"}))
    model.policy.load_from_vector(weights(other))
    batch = observations(model)
    np.testing.assert_allclose(model.action_probabilities(batch), other.action_probabilities(batch), atol=1e-6)


@either
def test_set_parameters_shares_nothing(name, engine):
    source, copied = small(name, engine=engine).learn(16), small(name, engine=engine, seed=1)
    copied.set_parameters(source.get_parameters())
    before = copy.deepcopy(source.get_parameters())
    copied.learn(16)
    th.testing.assert_close(source.get_parameters()["policy.optimizer"]["state"], before["policy.optimizer"]["state"])
    th.testing.assert_close(source.get_parameters()["policy"], before["policy"])


@either
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_trains_on_its_own(name, duplicate):
    model = small(name).learn(16)
    twin, before = duplicate(model), weights(model)
    twin.learn(32, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), before)
    assert twin.engine_name == "numpy"
    np.testing.assert_array_equal(weights(twin), weights(model.learn(32, reset_num_timesteps=False)))


@either
def test_torch_can_step_the_optimizer_afterwards(name):
    model = small(name).learn(16)
    optimizer = model.policy.optimizer
    steps = [state["step"].item() for state in optimizer.state.values()]
    optimizer.step()
    assert min(steps) > 0 and [state["step"].item() - 1 for state in optimizer.state.values()] == steps


@either
def test_a_graph_from_before_an_update_is_not_silently_stale(name):
    model = small(name)
    loss = first_layer(model).weight.square().sum()
    model.learn(16)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_adams_moments_never_become_denormal():
    model = small("SoftDQN", train_freq=16, gradient_steps=4, autoscale=False).learn(16)
    engine, state = model._engine, model.policy.optimizer.state[first_layer(model).weight]
    assert state["exp_avg"].any()
    for _ in range(1200):  # Inputs of 0 give the first layer no gradient.
        engine.regress("q", np.zeros((1, 3), np.float32), np.ones(1, np.float32), 1)
        moments = state["exp_avg"].abs()
        assert ((moments == 0) | (moments >= np.finfo(np.float32).tiny)).all()


@pytest.mark.parametrize("name", ALL)
def test_the_numpy_engine_is_the_default(name):
    assert small(name, policy_kwargs=None).engine_name == "numpy"


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"policy": OwnPolicy}, "OwnPolicy, not the stock MlpPolicy"),
        ({"policy": "CnnPolicy", "env": Noise(IMAGE)}, "not the stock MlpPolicy"),
        ({"policy_kwargs": {"activation_fn": th.nn.GELU}}, "GELU"),
        ({"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "not plain Adam"),
        ({"policy_kwargs": {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"momentum": 0.9}}}, "not plain"),
        ({"policy_kwargs": {"activation_fn": partial(th.nn.LeakyReLU, -1)}}, "rising activation"),
        ({"env": Noise(action_space=BOX), "use_sde": True}, "StateDependentNoise"),
        ({"policy": "MultiInputPolicy", "env": Noise(spaces.Dict(picture=IMAGE))}, "does more than flatten"),
    ],
)
def test_where_it_cannot_apply_it_says_why(arguments, reason):
    assert small("SoftPG", **arguments).engine_name == "autograd"
    with pytest.raises(ValueError, match=f"engine='numpy' cannot be used: .*{reason}"):
        small("SoftPG", engine="numpy", **arguments)


def test_a_forced_fall_back_warns_and_ends_with_its_cause():
    model = small("KLPPO", engine="numpy")
    first_layer(model).requires_grad_(False)
    with pytest.warns(UserWarning, match="Falling back .* frozen"):
        model.learn(16)
    first_layer(model).requires_grad_(True)
    for state in model.policy.optimizer.state.values():
        state["step"].fill_(4)
    assert model.learn(16).engine_name == "numpy"


@either
def test_an_engine_rebuilt_in_inference_mode_leaves_ordinary_weights(name):
    model = small(name)
    through_double(model)
    with th.inference_mode():
        model.predict(np.zeros(3))
    first_layer(model)(th.ones(3, requires_grad=True)).sum().backward()
    assert not first_layer(model).weight.is_inference()
