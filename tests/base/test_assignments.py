"""An assignment takes effect as it does through `load`, and `save` writes what `load` can open, or says otherwise."""

import io

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import LinearSchedule

from sb3_softrl import load
from tests.support import ALL, BOX, Each, Noise, env_for, observations, outputs, small, weights


class OwnRollouts(RolloutBuffer):
    pass


@pytest.mark.parametrize(
    ("name", "arguments", "key", "value"),
    [
        *[(name, {}, "learning_rate", rate) for name in ALL for rate in (1e-4, "lin_0.1")],
        ("SoftPG", {"learning_rate": None}, "learning_rate", 0.05),
        ("KLPPO", {}, "kl_coef", 50.0),
        ("KLPPO", {"rollout_buffer_class": OwnRollouts}, "gamma", 0.5),
        ("SoftPG", {"target_entropy": 0.5}, "temperature", 9.0),
        ("SoftPG", {}, "target_entropy", 0.5),
        ("SoftDQN", {"target_entropy": 0.5}, "temperature", 9.0),
        ("SoftDQN", {}, "train_freq", 8),
        ("SoftDQN", {}, "exploration_schedule", LinearSchedule(0.9, 0.9, 1.0)),
        ("SoftQL", {}, "n_particles", 3),
        ("TRPO", {}, "seed", 5),
    ],
)
def test_an_assignment_gives_the_run_that_load_gives(name, arguments, key, value):
    def trained(how):
        model = small(name, env := env_for(name), **arguments).learn(32)
        if how == "assign":
            setattr(model, key, value)
        elif how == "load":
            model.save(file := io.BytesIO())
            buffer, model = getattr(model, "replay_buffer", None), load(file, env, force_reset=False, **{key: value})
            model.replay_buffer = buffer
        return weights(model.learn(32, reset_num_timesteps=False))

    np.testing.assert_array_equal(assigned := trained("assign"), trained("load"))
    assert not np.array_equal(assigned, trained("leave"))


def test_an_assignment_shows_at_once_and_is_saved():
    model = small("KLPPO").learn(64)
    model.kl_coef, model.engine = 50.0, "autograd"
    assert model.current_kl_coef == 50
    model.save(file := io.BytesIO())
    assert (load(file).current_kl_coef, model.engine_name) == (50, "autograd")


def test_a_callback_may_assign_a_rate_or_its_schedule():
    model, rates = small("SoftPG"), []
    steps = iter(
        [{"learning_rate": 0.5}, {"lr_schedule": lambda _: 0.25}, {}, {"learning_rate": 0, "lr_schedule": abs}]
    )

    def start(_):
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
        for key, value in next(steps, {}).items():
            setattr(model, key, value)

    model.learn(80, Each(start=start))
    assert rates == pytest.approx([0.01, 0.5, 0.25, 0.25, 0.2])


def test_the_exploration_schedule_is_dqns_and_can_be_replaced():
    model = small("SoftDQN", exploration_final_eps=0.2, exploration_fraction=0.5)
    built_in = model.exploration_schedule
    assert [built_in(progress) for progress in (1, 0.75, 0)] == pytest.approx([1, 0.6, 0.2])
    model.exploration_schedule = lambda progress: 0.5 + progress
    assert model.learn(16).exploration_rate == 0.5
    model.exploration_schedule = built_in
    model.learn(16).save(file := io.BytesIO())
    assert load(file, safe=True).exploration_rate == 0.2


def test_a_bad_assignment_is_an_error_but_loses_no_weights():
    model = small("KLPPO")
    model.gamma = 1.5
    with pytest.raises(ValueError, match=r"gamma must be between 0 and 1, got 1\.5"):
        model.learn(16)
    with pytest.warns(UserWarning, match="load will refuse this file.*gamma"):
        model.save(file := io.BytesIO())
    np.testing.assert_array_equal(weights(load(file, gamma=0.5)), weights(model))


@pytest.mark.parametrize(("key", "value"), [("buffer_size", 9), ("policy_kwargs", {"net_arch": [3]})])
def test_an_assignment_that_comes_too_late_says_so(key, value):
    model = small("SoftDQN")
    setattr(model, key, value)
    with pytest.warns(UserWarning, match=f"Assigning {key} has no effect"):
        model.learn(16)
    model.save(file := io.BytesIO())
    np.testing.assert_array_equal(weights(load(file)), weights(model))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("change", [{"net_arch": [5, 6]}, {"net_arch": [8], "activation_fn": th.nn.ELU}], ids=str)
@pytest.mark.filterwarnings("error")
def test_a_swapped_in_policy_loads(name, change):
    def env():
        return Noise(action_space=BOX) if name == "KLPPO" else env_for(name)

    model = small(name, env(), temperature=0.1)
    model.policy = small(name, env(), temperature=0.1, policy_kwargs=change).policy
    model.learn(32).save(file := io.BytesIO())
    batch = observations(model)
    np.testing.assert_array_equal(outputs(load(file, safe=True), batch), outputs(model, batch))


def test_a_policy_that_load_cannot_build_is_saved_with_a_warning():
    def changed():
        model = small("KLPPO")
        model.policy.value_net = th.nn.Sequential(model.policy.value_net, th.nn.Tanh())
        return model

    with pytest.warns(UserWarning, match="load cannot restore it.*set_parameters"):
        (model := changed().learn(16)).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="do not fit its policy_class and policy_kwargs"):
        load(file)
    (other := changed()).set_parameters(file)
    th.testing.assert_close(other.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)


def test_a_model_whose_optimizer_was_regrouped_loads_its_weights():
    model = small("KLPPO")
    first, *rest = model.policy.parameters()
    model.policy.optimizer = th.optim.Adam([{"params": [first]}, {"params": rest}])
    model.learn(16).save(file := io.BytesIO())
    with pytest.warns(UserWarning, match="only its weights are taken"):
        np.testing.assert_array_equal(weights(load(file)), weights(model))


def test_an_unsquashed_policy_is_not_trained_at_a_temperature():
    model = small("KLPPO", Noise(action_space=BOX), temperature=0.1)
    model.policy = small("KLPPO", Noise(action_space=BOX)).policy
    with pytest.raises(ValueError, match="needs a tanh-squashed policy"):
        model.learn(16)


def test_an_assignment_in_a_subclasss_collect_rollouts_holds_for_that_rollout():
    class Myopic(type(small("KLPPO"))):
        def collect_rollouts(self, *args, **kwargs):
            self.gamma = 0.25
            return super().collect_rollouts(*args, **kwargs)

        def _estimate_advantages(self, rollout, buffer, last_values):
            self.buffers_gamma = buffer.gamma
            super()._estimate_advantages(rollout, buffer, last_values)

    assert Myopic("MlpPolicy", "CartPole-v1", n_steps=16, n_epochs=1, seed=0).learn(16).buffers_gamma == 0.25
