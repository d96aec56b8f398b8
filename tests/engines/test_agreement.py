"""The fast engine's kernels against autograd."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_softrl import KLPPO
from sb3_softrl.base import Network, RolloutBatch
from sb3_softrl.common.arrays import as_numpy
from sb3_softrl.engines.fast import network
from sb3_softrl.engines.fast.kernels import compiling
from sb3_softrl.objectives.policy_gradient import Surrogate
from tests.support import BOX, DISCRETE, IMAGE, Noise, observations, small, weights

_WIDTHS = st.lists(st.integers(1, 9) | st.sampled_from([16, 37, 64, 130]), max_size=3)
_SIZES = st.integers(1, 20) | st.sampled_from([64, 65, 150])
_CODES = spaces.MultiDiscrete([3, 2], start=[1, -1])
_PARTS = [BOX, spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(5, start=-2), _CODES, spaces.MultiBinary(3)]
_OBSERVATIONS = st.sampled_from([*_PARTS, IMAGE, spaces.Dict(list(zip("zaybx", _PARTS, strict=True)))])
_ACTIONS = st.sampled_from([spaces.Discrete(4), spaces.MultiDiscrete([3, 1, 2]), spaces.MultiBinary(2), BOX])
_WEIGHT = st.just(0.0) | st.floats(0.01, 2)
_RANGE = st.none() | st.floats(0.05, 0.5)
_OBJECTIVES = st.builds(
    Surrogate,
    kl_weight=_WEIGHT,
    entropy_weight=_WEIGHT,
    value_weight=_WEIGHT,
    clip_range=_RANGE,
    value_clip_range=_RANGE,
    divisor=st.none() | st.integers(1, 50),
    max_kl=st.none(),
    max_grad_norm=st.sampled_from([0.1, np.inf]),
)
# A large ε keeps Adam from magnifying the rounding errors of gradients that are nearly 0.
_ADAM = st.fixed_dictionaries(
    {"eps": st.just(1e-2), "betas": st.sampled_from([(0.9, 0.999), (0.5, 0.9)]), "weight_decay": _WEIGHT}
)


_OPTIMIZERS = st.tuples(st.sampled_from([th.optim.Adam, th.optim.AdamW]), _ADAM) | st.tuples(
    st.just(th.optim.RMSprop),
    st.fixed_dictionaries({"eps": st.just(1e-1), "alpha": st.just(0.9), "weight_decay": _WEIGHT}),
)
_ACTIVATIONS = st.sampled_from([th.nn.Tanh, th.nn.ReLU, partial(th.nn.LeakyReLU, 0.2), partial(th.nn.ELU, 0.7)])


@st.composite
def policy_kwargs(draw, net_arch):
    optimizer = dict(zip(["optimizer_class", "optimizer_kwargs"], draw(_OPTIMIZERS), strict=True))
    return {"net_arch": draw(net_arch), "activation_fn": draw(_ACTIVATIONS), **optimizer}


@pytest.fixture(autouse=True, scope="module")
def checked_calls():
    """Numba checks the types that the engine passes, which it otherwise takes on trust."""
    with mock.patch.object(compiling, "load", partial(compiling.load, checked=True)):
        yield


def twins(name, env, seed, **arguments):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    models = [small(name, env, policy, engine=engine, seed=seed, **arguments) for engine in ("numpy", "autograd")]
    for model in models:
        model.policy.optimizer.param_groups[0]["lr"] = 0.01
        generator = th.Generator().manual_seed(seed)
        for parameter in model.policy.parameters():
            fan_in = parameter.shape[-1] if parameter.ndim == 2 else 9
            parameter.data.normal_(0, fan_in**-0.5, generator=generator)
        if seed % 2:  # Units in which nothing is 0 or 1.
            model._measure_features(observations(model, 9))
            model._measure_rewards(np.float32([0.1, -0.3, 0.2]), np.array([0, 0, seed % 4 == 1]))
    return models


def assert_linearized_alike(engines, name, states, rng):
    both = [engine.linearize(name, states) for engine in engines]
    slopes, direction = (
        rng.normal(size=one.shape).astype(np.float32) / 3 for one in (both[0].outputs, engines[0].weights(name))
    )
    assert_close(*(one.pull_back(slopes) for one in both))
    assert_close(*(one.push_forward(direction) for one in both))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5 * max(1, np.abs(np.clip(expected, -9, 9)).max()))


def gradients(parameters):
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in parameters])


@given(
    seed=st.integers(0, 999),
    size=_SIZES,
    observation_space=_OBSERVATIONS,
    action_space=_ACTIONS,
    masked_or_squashed=st.booleans(),
    kwargs=policy_kwargs(_WIDTHS | st.fixed_dictionaries({"pi": _WIDTHS, "vf": _WIDTHS})),
    objective=_OBJECTIVES,
)
def test_actor_critics_agree(seed, size, observation_space, action_space, masked_or_squashed, kwargs, objective):
    env = Noise(observation_space, action_space)
    models = twins("SoftPG", env, seed, policy_kwargs=kwargs, temperature=float(masked_or_squashed))
    ours, reference = (model._engine for model in models)
    rng, states, masks = np.random.default_rng(seed), observations(models[0], size), None
    family = ours.agent.family
    if masked_or_squashed and (parts := family.parts):
        masks = rng.random((size, parts[-1].stop)) < 0.5
        for part in parts:
            masks[np.arange(size), rng.integers(part.start, part.stop, size)] = True

    (params, values), found = ([*map(as_numpy, one.evaluate(["actor", "critic"], states))] for one in (reference, ours))
    params, values = family.masked(params, masks), values[:, 0]
    assert_close(found[1][:, 0], values)
    found = family.masked(found[0], masks)  # Logits may differ by a constant.
    assert_close(*(family.normalized(one) if family.parts else one for one in (found, params)))

    assert_close(*(engine.sampler(size, np.random.default_rng(0))(states, masks) for engine in (ours, reference)))

    old = params + rng.normal(0, 0.2, params.shape).astype(np.float32)
    taken = family.sample(old, rng)
    assert_close(ours.log_probs(params, taken), family.log_prob(params, taken))
    noise, advantages, returns = rng.normal(size=(3, size)).astype(np.float32)
    batch = RolloutBatch(
        states, taken, masks, old, family.log_prob(old, taken), values + noise / 3, advantages, returns
    )
    assert_linearized_alike((ours, reference), "actor", states, rng)

    for step in range(4):
        if step == 2:  # The critic alone, so that its step count runs ahead of the actor's.
            assert_close(*(model._fit_critic(batch) for model in models))
        assert_close(*([*engine.descend(objective, batch).values()] for engine in (ours, reference)))
        if objective.value_weight:
            assert_close(*(gradients(model.policy.parameters()) for model in models))
        assert_close(*map(weights, models))


@pytest.mark.parametrize("max_kl", [None, 0.01])
@pytest.mark.parametrize(("size", "batch_size"), [(150, 64), (129, 64), (300, 200), (5, 1)])
def test_epochs_agree_however_they_are_cut_up(size, batch_size, max_kl, monkeypatch):
    monkeypatch.setattr(network, "_WORK", 1)
    kwargs = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-2}}
    models = twins("KLPPO", Noise(), 0, policy_kwargs=kwargs)
    engines, rng, states = [model._engine for model in models], np.random.default_rng(0), observations(models[0], size)
    params, values = (engines[1].outputs(name, states) for name in ("actor", "critic"))
    taken = engines[1].sample(params, rng)
    advantages, returns = rng.normal(3, 2, (2, size)).astype(np.float32)
    batch = RolloutBatch(
        states, taken, None, params, engines[1].log_probs(params, taken), values[:, 0], advantages, returns
    )
    assert_linearized_alike(engines, "actor", states, rng)
    objective, counts = Surrogate(kl_weight=0.01, value_weight=0.5, max_kl=max_kl), set()
    for seed in range(12):
        epochs = [one.run_epoch(objective, batch, batch_size, True, np.random.default_rng(seed)) for one in engines]
        counts.add(len(epochs[0]))
        assert_close(*([0.0, *(loss for step in epoch for loss in step.values())] for epoch in epochs))
    assert (min(counts) * batch_size < size) == (max_kl is not None)
    assert_close(*(model._fit_critic(batch, batch_size) for model in models))
    assert_close(*map(weights, models))


@pytest.mark.parametrize("name", DISCRETE)
def test_a_dict_of_one_vector_trains_exactly_like_the_vector(name):
    plain, keyed = small(name, Noise(BOX)), small(name, Noise(spaces.Dict(x=BOX)), "MultiInputPolicy")
    np.testing.assert_array_equal(weights(plain.learn(48)), weights(keyed.learn(48)))
    assert keyed.engine_name == "numpy"


@given(
    seed=st.integers(0, 999),
    size=_SIZES,
    observation_space=_OBSERVATIONS,
    kwargs=policy_kwargs(_WIDTHS),
    max_grad_norm=st.sampled_from([0.1, np.inf]),
    weighted=st.booleans(),
)
def test_q_networks_agree(seed, size, observation_space, kwargs, max_grad_norm, weighted):
    models = twins("SoftDQN", Noise(observation_space), seed, policy_kwargs=kwargs, buffer_size=1)
    engines = [model._engine for model in models]
    rng, states = np.random.default_rng(seed), observations(models[0], size)
    for _ in range(4):
        batch = rng.integers(3, size=size), rng.normal(size=size).astype(np.float32)
        shares = np.maximum(rng.normal(1, 1, size), 0).astype(np.float32) if weighted else None
        errors = engines[1].outputs("q", states)[np.arange(size), batch[0]] - batch[1]
        for engine in engines:
            [loss], found = engine.regress("q", states, batch[1], size, max_grad_norm, batch[0], shares)
            assert_close(found, errors)
            assert_close(loss, np.mean(errors**2 * (shares if weighted else 1)))
        assert_close(*(gradients(model.q_net.parameters()) for model in models))
        for engine in engines:
            engine.update_targets(0.3)
        assert_close(*map(weights, models))
        for name in ("q", "q_target"):
            assert_close(*(engine.outputs(name, states) for engine in engines))
    assert_linearized_alike(engines, "q", states, rng)


@given(
    seed=st.integers(0, 999),
    size=_SIZES,
    observation_space=_OBSERVATIONS,
    hidden=st.lists(st.sampled_from([7, 16, 37, 130]), max_size=2),
    layer_norm=st.booleans(),
)
def test_declared_networks_agree_with_their_gradients_to_actions(seed, size, observation_space, hidden, layer_norm):
    """One network chooses the action that another one scores, as in soft actor-critic."""
    networks = {"chooser": Network(3, hidden, layer_norm), "judge": Network(2, hidden, layer_norm, True, True)}
    with mock.patch.object(KLPPO, "networks", lambda _: networks):
        kwargs = {"net_arch": [], "optimizer_kwargs": {"eps": 1e-1}}
        models = twins("KLPPO", Noise(observation_space, BOX), seed, policy_kwargs=kwargs)
    engines, states = [model._engine for model in models], observations(models[0], size)
    assert engines[0].name == "numpy"
    for _ in range(2):
        for engine in engines:
            actions = engine.forward(["chooser"], states)[0].tanh()
            engine.step(engine.forward(["judge"], states, actions)[0].square().mean() + actions.square().mean(), 1e9)
            engine.update_targets(0.3)
        assert_close(
            *(gradients(one for one in model.policy.networks.parameters() if one.requires_grad) for model in models)
        )
        assert_close(*map(weights, models))
    tried = np.random.default_rng(0).uniform(-1, 1, (size, 4, 3)).astype(np.float32)
    assert_close(*(as_numpy(engine.evaluate(["judge_target"], states, tried)[0]) for engine in engines))
    assert_linearized_alike(engines, "chooser", states, np.random.default_rng(seed))


def test_soft_qls_update_agrees():
    kwargs = {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-2}}
    models = [small("SoftQL", engine=engine, policy_kwargs=kwargs).learn(12) for engine in ("numpy", "autograd")]
    assert models[0]._n_updates
    assert_close(*map(weights, models))


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_long_batch_is_evaluated_like_a_short_one(name, engine):
    model = small(name, Noise(IMAGE), engine=engine)
    states = observations(model, 1700)
    np.testing.assert_allclose(model.action_probabilities(states)[-3:], model.action_probabilities(states[-3:]), 1e-4)
