import dataclasses
import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_softrl import Dataset, evaluate_offline, load
from tests.support import DISCRETE, Noise, small


class Board(Noise):
    """An illegal move fails the test. A state that ends the game allows nothing."""

    def __init__(self, width=4, **kwargs):
        space = spaces.Dict(observation=spaces.Box(-1, 1, (2,)), action_mask=spaces.Box(0, 1, (width,), np.int8))
        super().__init__(space, spaces.Discrete(4), **{"length": 5, **kwargs})

    def observe(self):
        draws = self.np_random.random(self.observation_space["action_mask"].shape)
        self.mask = ((draws > 0.7) | (draws == draws.max())) & (self.t < self.length or self.truncates)
        return {"observation": draws[:2].astype(np.float32), "action_mask": self.mask.astype(np.int8)}

    def step(self, action):
        assert self.mask[action], "an illegal move"
        return super().step(action)


ENVS = {
    "plain": Board,
    "normalized": lambda: VecNormalize(make_vec_env(Board, 2), norm_reward=False),
    "stacked": lambda: VecFrameStack(make_vec_env(Board, 2), 2),
    "resetting": lambda: gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([Board, Board]), -9, 9),
}


@pytest.mark.parametrize(("name", "kind"), [*((one, "plain") for one in DISCRETE), *(("SoftDQN", one) for one in ENVS)])
def test_no_illegal_move_is_made_in_training_or_by_predict(name, kind):
    model = small(name, ENVS[kind]()).learn(64)
    for deterministic in (True, False) if kind != "resetting" else ():
        evaluate_policy(model, model.get_env(), 4, deterministic=deterministic)
    assert model._n_updates > 0


def test_the_mask_at_a_time_limit_is_that_of_the_final_observation():
    buffer = small("SoftDQN", make_vec_env(lambda: Board(truncates=True))).learn(24).replay_buffer
    assert (buffer.forbidden[:24, :, 1] == (buffer.next_observations["action_mask"][:24] == 0)).all()


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_a_loaded_model_its_module_and_its_dataset_obey_it(name):
    small(name, Board()).learn(32).save(file := io.BytesIO())
    model, batch = load(file), {"observation": np.zeros((4, 2), np.float32), "action_mask": np.eye(4, dtype=np.int8)}
    assert model.predict(batch)[0].tolist() == model.as_module()(batch).tolist() == [0, 1, 2, 3]
    assert (model.action_probabilities(batch) == np.eye(4)).all()
    data = Dataset.collect(model, Board(), 3, seed=0)
    assert (data.masks == data.observations["action_mask"]).all()
    with pytest.raises(ValueError, match="allows no action"):
        model.predict(batch, action_masks=[1, 1, 1, 0])


@pytest.mark.slow
def test_an_exported_file_takes_no_further_mask(tmp_path):
    small("KLPPO", Board()).learn(32).export(tmp_path / "agent.pt2")
    batch = {"action_mask": th.eye(4, dtype=th.int8), "observation": th.zeros(4, 2)}
    assert th.export.load(tmp_path / "agent.pt2").module()(batch)[0].tolist() == [0, 1, 2, 3]


def test_a_mask_of_another_width_is_named():
    with pytest.raises(ValueError, match=r"observation\['action_mask'\] must have 4 flags"):
        small("KLPPO", Board(width=5)).learn(16)


def test_a_dataset_from_arrays_has_the_masks_in_its_observations():
    played = Dataset.collect([0.25] * 4, Board(), 30, seed=0)
    bare = dataclasses.replace(played, masks=None, final_masks=None)
    estimate = evaluate_offline([0.25] * 4, bare, method="importance")  # the logger itself, so each weight is 1
    assert estimate.mean == pytest.approx(estimate.logged_return)
    assert estimate.effective_sample_size == pytest.approx(30)
