"""Fine-tune an agent to a changed reward, with its old self as the prior, so that it keeps what the change leaves out.

The old agent learned to keep off the lawn (~), and walks round it on either side. Then road works (w) begin on one.
The new reward prices the road works, but says nothing about the lawn.
"""

import matplotlib.pyplot as plt
import numpy as np
from gymnasium.wrappers import TimeLimit
from scipy.special import rel_entr

from sb3_softrl import SoftDQN
from sb3_softrl.envs import GridWorld
from sb3_softrl.tabular import occupancy, plot_values, score_model

LAYOUT = [
    "..w..",
    ".~~~.",
    "S~~~G",
    ".~~~.",
    ".....",
]


def town(lawn, road_works):
    return GridWorld(LAYOUT, step_reward=-0.5, rewards={"G": 3, "~": lawn, "w": road_works})


def learner(env, seed, **objective):
    return SoftDQN(
        "MlpPolicy",
        TimeLimit(env, 50),
        learning_rate="lin_1e-1",
        learning_starts=1_000,
        batch_size=128,
        gamma=0.95,
        train_freq=32,
        gradient_steps=8,
        target_update_interval=200,
        policy_kwargs={"net_arch": []},
        seed=seed,
        **objective,
    )


def main(timesteps=10_000, seed=0, picture="fine_tuning.png"):
    old = learner(town(lawn=-2, road_works=0), seed, temperature=0.3).learn(timesteps)
    env = town(lawn=0, road_works=-5)
    models = {
        "old agent": old,
        # π ∝ prior·exp(Q/τ) and a new Q is near 0, so this one starts out as the old agent. A nat of KL costs τ.
        "fine-tuned, prior=old": learner(env, seed, prior=old, temperature=0.5).learn(timesteps),
        "retrained, no prior": learner(env, seed, temperature=0.3).learn(timesteps),
    }

    old_policy, results = score_model(env.mdp, old).policy, {}
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.3), layout="constrained")
    for ax, (name, model) in zip(axes, models.items(), strict=True):
        score = score_model(env.mdp, model)
        visits = occupancy(env.mdp, model, gamma=1, horizon=50).sum(axis=1)
        results[name] = {
            "new return": score.expected_return,
            "steps on the lawn": visits[env.cells == "~"].sum(),
            "steps in road works": visits[env.cells == "w"].sum(),
            "KL from old": np.average(rel_entr(score.policy, old_policy).sum(axis=1), weights=visits),
            "KL from its optimum": score.kl,
        }
        print(f"{name:22}", ", ".join(f"{key} {value:.3f}" for key, value in results[name].items()))
        plot_values(visits, score.policy, env.shape, terminal=env.mdp.terminal, ax=ax).set_title(name)
        ax.images[0].set_clim(0, 1.2)
        for state in np.flatnonzero(env.cells != "."):
            row, column = divmod(state, env.shape[1])
            ax.text(column - 0.45, row - 0.45, env.cells[state], va="top", bbox={"color": "white", "pad": 1})
    figure.supxlabel("colour: visits per episode;  ~ lawn,  w road works", fontsize="medium")
    figure.savefig(picture)
    return results


if __name__ == "__main__":
    main()
