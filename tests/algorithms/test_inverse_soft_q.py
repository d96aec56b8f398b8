import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.real_envs import Stock
from sb3_softrl import Dataset, InverseSoftQ, load
from sb3_softrl.envs import GridWorld, LearnedReward
from sb3_softrl.tabular import occupancy, soft_value_iteration
from tests.offline.problems import logs_of
from tests.support import Noise, weights

GRID = GridWorld(slip=0.2, step_reward=-0.2)
DEMONSTRATOR = soft_value_iteration(GRID.mdp, 0.95, 0.1).policy
SHOWN = logs_of(GRID.mdp, DEMONSTRATOR, 300, 100, seed=1)
QUICK = {"learning_starts": 8, "batch_size": 9, "train_freq": 4, "gradient_steps": 3, "learning_rate": 0.01, "seed": 0}


@pytest.mark.parametrize("online", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_exact_optimum_of_the_learned_reward_is_the_demonstrator(online):
    model = InverseSoftQ("MlpPolicy", gym.wrappers.TimeLimit(GRID, 100) if online else SHOWN, SHOWN, seed=1)
    model.learn(20_000) if online else model.learn_offline(SHOWN, 2000)
    rewards = model.reward(*np.indices((25, 4, 25)).reshape(3, -1)).reshape(25, 4, 25)
    optimum = soft_value_iteration(GRID.mdp.with_rewards(rewards), model.gamma, model.temperature).policy
    visits = occupancy(GRID.mdp, DEMONSTRATOR, 0.95)
    assert (visits * np.log(DEMONSTRATOR / optimum)).sum() / visits.sum() < 0.05


def test_the_loss_has_the_gradient_of_iq_learns_objective():
    """``−E_demonstrated[r] + E_mixed[V − γV'] + share·E[r²]/2``, where own steps have that share of the mixture.

    Their ``V − Q`` is left out, since its gradient has the mean 0.
    """
    share = 1 / 51
    seen = []

    class Watched(InverseSoftQ):
        def loss(self, now, batch):
            shown, r = batch.rewards > 0, now.q - (batch.targets - batch.rewards)
            paper = shown * ((1 - share) * now.values - r) + ~shown * share * now.q + share * r.square() / 2
            ours = (1 - share) * super().loss(now, batch)
            seen.append([th.autograd.grad(one.sum(), now.q_values, retain_graph=True)[0] for one in (ours, paper)])
            assert shown.tolist() == [True, False] * 4
            return ours

    Watched("MlpPolicy", GRID, SHOWN, **QUICK | {"batch_size": 8}).learn(16)
    assert seen and all(th.allclose(*pair, atol=1e-5) for pair in seen)


def test_an_ending_is_worth_its_pull_for_ever():
    env = Noise(length=1)
    model = InverseSoftQ("MlpPolicy", env, Dataset.collect([1, 0, 0], env, 5, seed=0), gamma=0.8, **QUICK).learn(8)
    data = model._sample(6)
    later = model.q_net_target(th.tensor(data.observations)).detach().numpy()[np.arange(6), data.actions]
    assert_allclose(model._targets(data, 6), [1, -1] * 3 + 0.8 * later, rtol=1e-5)


def test_the_envs_reward_changes_nothing():
    shown = Dataset.collect([0.8, 0.1, 0.1], Noise(), 5, seed=0)
    first, second = (InverseSoftQ("MlpPolicy", Noise(scale=scale), shown, **QUICK).learn(100) for scale in (1, -1e6))
    assert_array_equal(weights(first), weights(second))


def test_a_saved_model_goes_on_with_its_demonstrations_and_masks(engine):
    env, file = Stock(), io.BytesIO()
    shown = Dataset.collect(lambda _: int(env.rule()), env, 2, seed=0)
    InverseSoftQ("MlpPolicy", Stock(), shown, engine=engine, **QUICK).learn(64).save(file)
    model = load(file, Stock(), safe=True)
    assert_array_equal(model.demonstrations.masks, shown.masks)
    expected = model.learn(32).predict(shown.observations, deterministic=True, action_masks=shown.masks)[0]
    assert_array_equal(model.as_module()(th.tensor(shown.observations), shown.masks), expected)
    assert load(file, demonstrations=shown.select(0)).demonstrations.n_episodes == 1
    model.demonstrations, file = None, io.BytesIO()
    model.save(file)
    with pytest.raises(ValueError, match="nothing to imitate"):
        load(file, Stock()).learn(8)


def test_the_wrapper_pays_q_less_the_discounted_next_value():
    model = InverseSoftQ("MlpPolicy", Noise(), gamma=0.5, seed=0)
    env = LearnedReward(Noise(length=2), model)
    first, _ = env.reset(seed=0)
    second, reward, _, _, info = env.step(1)
    assert reward == pytest.approx(model.q_values(first)[1] - 0.5 * model.soft_value(second)) != info["env_reward"]
    assert env.step(2)[1] == pytest.approx(model.q_values(second)[2])
