"""Freeze tiny models in the present file format: python -m tests.saved.make

Run it for each new format version or new kind of model. A file that exists is never written again.
"""

import json
from pathlib import Path

import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from sb3_softrl.storage.archive import FORMAT_VERSION
from tests.saved import features
from tests.saved.custom import Rotating, SharedBodyPolicy, TwoComponents
from tests.support import BOX, Noise, observations, outputs, small


def models():
    normalized = VecNormalize(make_vec_env(lambda: Noise(action_space=BOX)), norm_reward=False)
    relu = {"net_arch": [4], "activation_fn": th.nn.ReLU}
    return {
        "REINFORCE": small("REINFORCE", baseline="mean", learning_rate=LinearSchedule(0.01, 0.001, 1.0)),
        "SoftPG": small("SoftPG", target_entropy=0.5, prior=[0.2, 0.3, 0.5]),
        "KLPPO": small("KLPPO", normalized, temperature="lin_0.1", policy_kwargs=relu),
        "TRPO": small("TRPO", temperature=0.5, prior=small("SoftDQN", temperature=0.3).learn(16)),
        "SoftDQN": small("SoftDQN", n_steps=2, munchausen=0.5, buffer_size=40),
        "SoftQL": small("SoftQL", buffer_size=40),
        "SoftAC": small("SoftAC", buffer_size=40),
        "SoftDQN_masked": small("SoftDQN", Rotating(), temperature=0.3, buffer_size=40),
        "SoftQL_own_policy": small("SoftQL", policy=TwoComponents, buffer_size=40),
        "KLPPO_own_policy": small("KLPPO", policy=SharedBodyPolicy),
    }


if __name__ == "__main__":
    folder = Path(__file__).parent / f"v{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    record = folder / "expected.json"
    expected = json.loads(record.read_text()) if record.exists() else {}
    for name, model in models().items():
        if name in expected:
            continue
        batch = observations(model)
        model.learn(32).save(folder / name)
        normalizer = model.get_vec_normalize_env()
        expected[name] = {
            "observations": batch.tolist(),
            "outputs": outputs(model, normalizer.normalize_obs(batch) if normalizer else batch).tolist(),
            "temperature": model.current_temperature,
            "kl_coef": getattr(model, "current_kl_coef", None),
        }
        if hasattr(model, "replay_buffer"):
            model.save_replay_buffer(folder / name)
            expected[name]["rewards"] = float(model.replay_buffer.rewards.sum())
    for name in features.ENVS.keys() - expected.keys():
        model = features.trained(name)
        model.save(folder / name)
        expected[name] = {"behaviour": features.behaviour(name, model).tolist()}
        if name == "priorities":
            model.save_replay_buffer(folder / name)
            expected[name]["priorities"] = model.replay_buffer.priorities[:32].ravel().tolist()
    record.write_text(json.dumps(expected) + "\n")
