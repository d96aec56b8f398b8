"""MinAtar's Breakout beside SB3, with equal settings, as a Markdown table: python -m benchmarks.pixels."""

import time
import warnings

import numpy as np
from minatar.gym import register_envs
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_softrl import KLPPO, SoftDQN

STEPS, SEEDS, EPISODES = 300_000, range(300, 303), 100
REPLAY = {"learning_rate": 5e-4, "buffer_size": 100_000, "learning_starts": 5000, "batch_size": 64, "train_freq": 4}
REPLAY |= {"gradient_steps": 1, "target_update_interval": 1000, "exploration_final_eps": 0.02}
ROLLOUTS = {"learning_rate": 1e-3, "n_steps": 128, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01}
LEARNERS = {
    "SoftDQN": (SoftDQN, 1, REPLAY | {"temperature": 0.01, "prior": "uniform"}),
    "SB3's DQN": (DQN, 1, REPLAY),
    "KLPPO": (KLPPO, 8, ROLLOUTS),
    "SB3's PPO": (PPO, 8, ROLLOUTS),
}


def run(cls, n_envs, settings, seed):
    def envs(count, seed):
        return make_vec_env(
            "MinAtar/Breakout-v1", count, seed, env_kwargs={"max_episode_steps": 5000, "render_mode": None}
        )

    model = cls(
        "MlpPolicy", envs(n_envs, seed), policy_kwargs={"net_arch": [128, 128]}, seed=seed, device="cpu", **settings
    )
    start = time.process_time()
    model.learn(STEPS)
    seconds = time.process_time() - start
    return evaluate_policy(model, envs(10, 10_000), EPISODES)[0], seconds


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    register_envs()
    print("| | mean | worst seed | best seed | seconds |\n|---|--:|--:|--:|--:|")
    for name, learner in LEARNERS.items():
        scores, seconds = np.transpose([run(*learner, seed) for seed in SEEDS])
        print(
            f"| {name} | **{scores.mean():.1f}** | {scores.min():.1f} | {scores.max():.1f} |",
            f"{np.median(seconds):.0f} |",
            flush=True,
        )
