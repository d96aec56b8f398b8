"""Recover a reward from demonstrations on a slippery grid with mud (~), and train SoftDQN on it."""

import matplotlib.pyplot as plt
import numpy as np
from gymnasium.wrappers import TimeLimit
from scipy.special import rel_entr

from sb3_softrl import SoftDQN
from sb3_softrl.envs import GridWorld, TabularEnv
from sb3_softrl.tabular import fit_reward, plot_values, sample_trajectories, score_model, soft_value_iteration

LAYOUT = [
    "S...G",
    ".~~~.",
    "S~~~.",
    "...X.",
    "S....",
]
GAMMA = 0.95


def main(n_episodes=500, timesteps=40_000, seed=0, picture="inverse_rl.png"):
    # GridWorld pays on arrival, a step before fit_reward's state features do. Hence the factor γ.
    env = GridWorld(LAYOUT, slip=0.2, step_reward=-2, rewards={"G": 5 * GAMMA, "X": -8 * GAMMA, "~": -2 * GAMMA})
    expert = soft_value_iteration(env.mdp, GAMMA)
    episodes = sample_trajectories(env.mdp, expert.policy, n_episodes, horizon=100, seed=seed).episodes

    fit = fit_reward(env.mdp, episodes, gamma=GAMMA)
    kinds = [np.isin(env.cells, list(kind)) for kind in ("S.", "~", "G")]
    by_kind = fit_reward(env.mdp, episodes, np.stack(kinds, axis=1), GAMMA)

    fitted_env = TimeLimit(TabularEnv(env.mdp.with_rewards(fit.rewards)), 100)
    model = SoftDQN(
        "MlpPolicy",
        fitted_env,
        temperature=1.0,
        gamma=GAMMA,
        learning_rate="lin_1e-1",
        learning_starts=1_000,
        batch_size=256,
        train_freq=32,
        gradient_steps=8,
        target_update_interval=200,
        policy_kwargs={"net_arch": []},
        seed=seed,
    ).learn(timesteps)
    imitation = model.action_probabilities(np.arange(env.mdp.n_states))

    visited = np.unique(np.concatenate(episodes)[:, 0])
    policies = {"uniform": 0.25, "per cell": fit.policy, "per kind": by_kind.policy, "SoftDQN": imitation}
    kl = {name: rel_entr(expert.policy, policy).sum(axis=1)[visited].mean() for name, policy in policies.items()}
    print(f"{sum(map(len, episodes))} steps over {len(visited)} states; converged: {fit.converged}")
    print("mean KL from the demonstrator:", {name: round(float(value), 4) for name, value in kl.items()})
    print("SoftDQN under the true reward:", score_model(env.mdp, model))
    print("weights of floor, mud and goal:", by_kind.weights.round(2))

    true_reward = np.select([env.cells == kind for kind in "GX~"], [5, -8, -4], -2)
    panels = {
        "true reward, demonstrator": (true_reward, expert.policy),
        "fitted reward and its policy": (fit.weights, fit.policy),
        "SoftDQN's values and policy": (model.soft_value(np.arange(env.mdp.n_states)) * ~env.mdp.terminal, imitation),
    }
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.1), layout="constrained")
    for ax, (title, (colors, policy)) in zip(axes, panels.items(), strict=True):
        plot_values(colors, policy, env.shape, terminal=env.mdp.terminal, ax=ax).set_title(title)
    figure.savefig(picture)
    return kl, by_kind.weights


if __name__ == "__main__":
    main()
