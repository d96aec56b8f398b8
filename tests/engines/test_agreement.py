"""The NumPy engine's closed forms against autograd."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from sb3_softrl.base import RolloutBatch
from sb3_softrl.objectives.policy_gradient import Surrogate
from tests.support import BOX, IMAGE, Noise, observations, small, weights

_WIDTHS = st.lists(st.integers(1, 9), max_size=3)
_OBSERVATIONS = st.sampled_from([BOX, spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(5, start=-2), IMAGE])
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


def policy_kwargs(net_arch):
    activations = st.sampled_from([th.nn.Tanh, th.nn.ReLU])
    return st.fixed_dictionaries({"net_arch": net_arch, "activation_fn": activations, "optimizer_kwargs": _ADAM})


def twins(name, env, seed, **arguments):
    models = [small(name, env, engine=engine, seed=seed, **arguments) for engine in ("numpy", "autograd")]
    for model in models:
        model.policy.optimizer.param_groups[0]["lr"] = 0.01
        generator = th.Generator().manual_seed(seed)
        for parameter in model.policy.parameters():
            fan_in = parameter.shape[-1] if parameter.ndim == 2 else 9
            parameter.data.normal_(0, fan_in**-0.5, generator=generator)
    return models


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5 * max(1, np.abs(np.clip(expected, -9, 9)).max()))


def gradients(parameters):
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in parameters])


@given(
    seed=st.integers(0, 999),
    size=st.integers(1, 20),
    observation_space=_OBSERVATIONS,
    actions=st.sampled_from(["Discrete", "masked", "Box", "squashed"]),
    kwargs=policy_kwargs(_WIDTHS | st.fixed_dictionaries({"pi": _WIDTHS, "vf": _WIDTHS})),
    objective=_OBJECTIVES,
)
def test_actor_critics_agree(seed, size, observation_space, actions, kwargs, objective):
    env = Noise(observation_space, spaces.Discrete(4) if actions in ("Discrete", "masked") else BOX)
    models = twins("SoftPG", env, seed, policy_kwargs=kwargs, temperature=float(actions == "squashed"))
    ours, reference = (model._engine for model in models)
    rng, states = np.random.default_rng(seed), observations(models[0], size)
    masks = (rng.random((size, 4)) < 0.5) | np.eye(4, dtype=bool)[rng.integers(4, size=size)]
    masks = masks if actions == "masked" else None

    params, values = reference.evaluate(states, masks)
    for found, expected in zip(ours.evaluate(states, masks), (params, values), strict=True):
        assert_close(found, expected)

    old = params + rng.normal(0, 0.2, params.shape).astype(np.float32)
    taken = ours.family.sample(old, rng)
    noise, advantages, returns = rng.normal(size=(3, size)).astype(np.float32)
    batch = RolloutBatch(
        states, taken, masks, old, ours.family.log_prob(old, taken), values + noise / 3, advantages, returns
    )
    assert_close(*(engine.actor_gradient(objective._replace(value_weight=0), batch) for engine in (ours, reference)))
    vector = rng.normal(size=ours.actor_weights().shape).astype(np.float32) / 3
    assert_close(ours.fisher(batch)(vector), reference.fisher(batch)(vector))

    for step in range(4):
        if step == 2:  # The critic alone, so that its step count runs ahead of the actor's.
            assert_close(ours.fit_values(batch), reference.fit_values(batch))
        assert_close(*([*engine.descend(objective, batch).values()] for engine in (ours, reference)))
        if objective.value_weight:
            assert_close(*(gradients(model.policy.parameters()) for model in models))
        assert_close(*map(weights, models))


@given(
    seed=st.integers(0, 999),
    size=st.integers(1, 20),
    observation_space=_OBSERVATIONS,
    kwargs=policy_kwargs(_WIDTHS),
    max_grad_norm=st.sampled_from([0.1, np.inf]),
    partial=st.booleans(),
)
def test_q_networks_agree(seed, size, observation_space, kwargs, max_grad_norm, partial):
    models = twins("SoftDQN", Noise(observation_space), seed, policy_kwargs=kwargs, buffer_size=1)
    engines = [model._engine for model in models]
    rng, states = np.random.default_rng(seed), observations(models[0], size)
    for _ in range(4):
        batch = rng.integers(3, size=size), rng.normal(size=size).astype(np.float32)
        shares = np.maximum(rng.normal(1, 1, size), 0).astype(np.float32) if partial else None
        errors = engines[1].q_values(states)[np.arange(size), batch[0]] - batch[1]
        for engine in engines:
            loss, found = engine.regress(states, *batch, shares, max_grad_norm)
            assert_close(found, errors)
            assert_close(loss, np.mean(errors**2 * (shares if partial else 1)))
        assert_close(*(gradients(model.q_net.parameters()) for model in models))
        for engine in engines:
            engine.update_target(0.3)
        assert_close(*map(weights, models))
        for target in (False, True):
            assert_close(*(engine.q_values(states, target) for engine in engines))


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_long_batch_is_evaluated_like_a_short_one(name, engine):
    model = small(name, Noise(IMAGE), engine=engine)
    states = observations(model, 1700)
    np.testing.assert_allclose(model.action_probabilities(states)[-3:], model.action_probabilities(states[-3:]), 1e-4)
