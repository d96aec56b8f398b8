"""``as_module`` acts as ``predict`` does, or refuses."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_softrl import KLPPO
from sb3_softrl.common.observations import map_arrays
from tests.deployment.cases import CASES, FAR, assert_same, make_env, numpy_rule, questions, shaken, trained, under
from tests.support import Noise, small, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:At temperature=0", "ignore:The prior is a DQN", "ignore:.*Casting input"
)


# The classes share the code for spaces and priors, so by default one class stands for the others.
REPEATS = ("SoftDQN sees", "SoftQL sees", "SoftQL does", "KLPPO under", "REINFORCE under", "SoftPG under")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(one, marks=pytest.mark.slow) if one.startswith(REPEATS) and one != "KLPPO under table" else one
        for one in CASES
    ],
)
def test_the_module_gives_predicts_actions(case):
    model = CASES[case]()
    raw, masks, answers = questions(model)
    assert_same(model.as_module()(map_arrays(th.tensor, raw), masks), answers["action"])


def test_a_loaded_model_brings_its_normaliser_and_its_masks(tmp_path):
    model = CASES["SoftDQN under PPO"]()
    raw, masks, answers = questions(model)
    model.save(tmp_path / "model")
    module = type(model).load(tmp_path / "model").as_module()
    assert_same(module(raw, masks), answers["action"])
    with pytest.raises(ValueError, match="needs action_masks"):
        module(raw)


def test_images_may_have_their_channels_last():
    space = spaces.Box(0, 255, (36, 38, 3), np.uint8)
    model = shaken(small("KLPPO", Noise(space, spaces.Box(-9, 9, (2,))), "CnnPolicy"))
    images = np.random.default_rng(0).integers(256, size=(4, *space.shape), dtype=np.uint8)
    assert_same(model.as_module()(images), model.predict(images, deterministic=True)[0])


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN", pytest.param("SoftQL", marks=pytest.mark.slow)])
def test_the_module_and_further_training_leave_each_other_alone(name):
    model, twin = trained(name, FAR, normalized=True), trained(name, FAR, normalized=True)
    raw, _, answers = questions(model)
    module = model.as_module()
    for one in (model, twin):
        one.learn(32, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(model), weights(twin))
    with th.inference_mode():
        assert_same(module(raw), answers["action"])
    assert not any(weight.requires_grad for weight in module.parameters())


def test_dropout_stays_off_in_training_mode():
    model = CASES["SoftDQN with dropout"]()
    raw, _, answers = questions(model)
    assert_same(model.as_module().train()(raw), answers["action"])


def test_bad_inputs_are_named():
    module, batch = trained("KLPPO", masked=True).as_module(), th.zeros(2, 3)
    with pytest.raises(ValueError, match=r"batch of the shape \(n, 3\), got \(3,\)"):
        module(batch[0], th.ones(1, 4))
    with pytest.raises(ValueError, match=r"action_masks must have the shape \(2, 4\), got \(4,\)"):
        module(batch, th.ones(4))
    with pytest.raises(ValueError, match="allows no action for observation or env 1"):
        module(batch, th.tensor([[1, 0, 0, 0], [0, 0, 0, 0]]))
    with pytest.raises(ValueError, match="needs discrete actions"):
        trained("SoftQL").as_module()(batch, th.ones(2, 4))
    with pytest.raises(ValueError, match="must be a dict with the keys"):
        CASES["SoftDQN sees dict"]().as_module()({"day": th.zeros(2)})


@pytest.mark.parametrize(("name", "role"), [("SoftDQN", "takes part in choosing"), ("KLPPO", "forbids some actions")])
def test_a_numpy_prior_that_changes_the_action_is_refused(name, role):
    with pytest.raises(ValueError, match=f"the function in prior {role}.*Write it in PyTorch"):
        under(name, lambda: numpy_rule).as_module()


def test_an_actor_goes_without_a_numpy_prior_that_has_no_zeros():
    model = under("KLPPO", lambda: lambda batch: 0.5 * numpy_rule(batch) + 0.125)
    raw, masks, answers = questions(model)
    with pytest.warns(UserWarning, match="is left out"):
        assert_same(model.as_module()(raw, masks), answers["action"])


def test_a_class_with_its_own_way_to_act_is_refused():
    class Contrary(KLPPO):
        def predict(self, *args, **kwargs):
            actions, state = super().predict(*args, **kwargs)
            return 3 - actions, state

    with pytest.raises(ValueError, match="gives other actions than predict"):
        shaken(Contrary("MlpPolicy", make_env(), seed=0)).as_module()


def test_frames_stacked_after_the_normaliser_are_refused():
    with pytest.raises(ValueError, match="Train with VecNormalize outermost"):
        small("KLPPO", VecFrameStack(make_env(normalized=True), 2)).as_module()
