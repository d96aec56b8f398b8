import io
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from tests.storage.test_safe_loading import Marker
from tests.support import BOX, Noise, small


class Marked(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.marks, self.seen = np.arange(self.buffer_size) == self.buffer_size - 1, {1, 2}


def her(**options):
    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": options}
    return {"env": BitFlippingEnv(3, max_steps=3), "policy": "MultiInputPolicy", **her}


@pytest.mark.parametrize("as_pickle", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"optimize_memory_usage": True},
        {"prioritized_replay": True},
        {"replay_buffer_class": Marked},
        {"env": Noise(spaces.Dict({"a/b": BOX, "c": spaces.Discrete(2)})), "policy": "MultiInputPolicy"},
        her(copy_info_dict=True, goal_selection_strategy="final"),
    ],
)
def test_a_buffer_comes_back_whole_from_its_used_rows_or_from_sb3s_pickle(arguments, as_pickle):
    model, file = small("SoftDQN", buffer_size=5000, **arguments).learn(32), io.BytesIO()
    saved = model.replay_buffer
    if as_pickle:
        pickle.dump(saved, file, protocol=5)
    else:
        model.save_replay_buffer(file)
        assert file.tell() < 20_000
        np.testing.assert_array_equal(np.load(io.BytesIO(file.getvalue()))["rewards"], saved.rewards[:33])
    model.load_replay_buffer(file, truncate_last_traj=False)
    loaded = model.replay_buffer
    assert type(loaded) is type(saved) and loaded is not saved and vars(loaded).keys() == vars(saved).keys()
    for name, value in vars(saved).items():
        comparable = np.ndarray.tolist if name == "infos" else lambda one: one
        np.testing.assert_equal(comparable(getattr(loaded, name)), comparable(value), name)
    model.learn(16, reset_num_timesteps=False)


@pytest.mark.parametrize("as_pickle", [False, True])
def test_a_buffers_code_runs_only_if_it_is_trusted(as_pickle, tmp_path):
    model, path = small("SoftDQN").learn(16), tmp_path / "buffer.pkl"
    model.replay_buffer.note = Marker(tmp_path / "marker")
    path.write_bytes(pickle.dumps(model.replay_buffer)) if as_pickle else model.save_replay_buffer(path)
    with pytest.raises(ValueError, match=r"buffer\.pkl cannot be opened safely: it names _?io:open.*safe=False"):
        model.load_replay_buffer(path)
    assert not (tmp_path / "marker").exists()
    model.load_replay_buffer(path, safe=False)
    model.replay_buffer.note.close()
    assert (tmp_path / "marker").exists()


def test_a_bad_buffer_is_refused_and_the_present_one_stays(tmp_path):
    model, path = small("SoftDQN").learn(16), tmp_path / "buffer.pkl"
    small("SoftDQN", make_vec_env(Noise, 2)).save_replay_buffer(path)
    with pytest.raises(ValueError, match="n_envs=2, but the model has 1"):
        model.load_replay_buffer(path)
    model.save(file := io.BytesIO())
    whole = pickle.dumps(model.replay_buffer)
    for content in (path.read_bytes()[:-100], whole[:-100], b"", pickle.dumps([1]), file.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, or is not a replay buffer"):
            model.load_replay_buffer(path)
    assert model.replay_buffer.size() == 16
