"""How noisy each policy-gradient estimator is, and how far one batch of episodes can be reused."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import rel_entr, softmax

from sb3_softrl.envs import GridWorld
from sb3_softrl.estimators import importance_estimate
from sb3_softrl.tabular import occupancy, sample_trajectories, soft_policy_evaluation

MDP = GridWorld(slip=0.1, step_reward=-1, rewards={"G": 10, "X": -10}).mdp
HORIZON, BATCH = 30, 10

# The policy is a softmax with one logit per state and action. All are 0, so it is uniform.
POLICY = np.full((MDP.n_states, MDP.n_actions), 1 / MDP.n_actions)
EXACT = soft_policy_evaluation(MDP, POLICY, gamma=1, temperature=0, horizon=HORIZON)
VISITS = occupancy(MDP, POLICY, gamma=1, horizon=HORIZON, per_step=True)
GRADIENT = (VISITS * EXACT.advantage).sum(axis=0)


def gradient_estimates(n_batches, seed=0):
    """For each choice of return and baseline, its estimate from each batch: (n_batches, S, A)."""
    sample = sample_trajectories(MDP, POLICY, n_batches * BATCH, HORIZON, seed=seed)
    states, actions, rewards = (
        array.reshape(n_batches, BATCH, HORIZON) for array in (sample.states[:, :-1], sample.actions, sample.rewards)
    )
    to_go = rewards[..., ::-1].cumsum(axis=-1)[..., ::-1]
    total = to_go[..., :1]

    def others(returns):
        return (returns.sum(axis=1, keepdims=True) - returns) / (BATCH - 1)

    def estimate(weights):
        # ∇log π(a|s) is onehot(a) − π(·|s) in the logits of s.
        sums = np.zeros((n_batches, *POLICY.shape))
        np.add.at(sums, (np.arange(n_batches)[:, None, None], states, actions), weights * (actions >= 0))
        return (sums - sums.sum(axis=-1, keepdims=True) * POLICY) / BATCH

    return {
        "episode, none": estimate(total),
        "to_go, none": estimate(to_go),
        "episode, mean": estimate(total - others(total)),
        "to_go, mean": estimate(to_go - others(to_go)),
        "to_go, value": estimate(to_go - EXACT.v[np.arange(HORIZON), states]),
    }


def reuse(n_batches, n_episodes=200, seed=0):
    """Move the policy along the natural gradient, and predict its gain from episodes of the old one."""
    sample = sample_trajectories(MDP, POLICY, n_batches * n_episodes, HORIZON, seed=seed)
    returns = sample.rewards.sum(axis=1).reshape(n_batches, -1) - EXACT.soft_return
    time_in_state = VISITS.sum(axis=(0, 2))
    natural = GRADIENT / np.maximum(VISITS.sum(axis=0), 1e-12)

    def log_likelihood(policy):
        steps = np.log(policy[sample.states[:, :-1], sample.actions]) * (sample.actions >= 0)
        return steps.sum(axis=1).reshape(n_batches, -1)

    log_q, rows = log_likelihood(POLICY), []
    for size in np.geomspace(0.01, 1.28, 15):
        policy = softmax(size * natural, axis=1)
        estimates = [
            importance_estimate(*batch, warn_below=0)
            for batch in zip(returns, log_likelihood(policy), log_q, strict=True)
        ]
        rows.append(
            {
                "kl": np.average(rel_entr(POLICY, policy).sum(axis=1), weights=time_in_state),
                "gain": soft_policy_evaluation(MDP, policy, 1, 0, horizon=HORIZON).soft_return - EXACT.soft_return,
                "surrogate": (VISITS * policy / POLICY * EXACT.advantage).sum(),
                "deciles": np.quantile([e.mean for e in estimates], [0.1, 0.5, 0.9]),
                "ess": np.median([e.effective_sample_size for e in estimates]) / n_episodes,
            }
        )
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def main(n_batches=5_000, picture="gradient_variance.png"):
    estimates, moves = gradient_estimates(n_batches), reuse(n_batches // 25)
    variances = {name: batches.var(axis=0, ddof=1).sum() for name, batches in estimates.items()}
    for name, variance in variances.items():
        print(f"{name:14} variance {variance:6.0f}, {variances['episode, none'] / variance:4.1f} times less")
    for kl, gain, surrogate, deciles, ess in zip(*moves.values(), strict=True):
        print(f"KL {kl:.4f}: gain {gain:5.2f}, surrogate {surrogate:5.2f}, sampled {deciles.round(1)}, ESS {ess:.1%}")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(10, 3.2), layout="constrained")
    left.bar_label(left.barh(list(variances), list(variances.values())), fmt="%.0f", padding=2)
    left.margins(x=0.2)
    left.set(xlabel="variance of the gradient", ylabel="returns, baseline")
    left.invert_yaxis()
    middle.fill_between(moves["kl"], *moves["deciles"].T[::2], alpha=0.3, label="sampled, 10–90%")
    middle.plot(moves["kl"], moves["gain"], "k", label="true")
    middle.plot(moves["kl"], moves["surrogate"], "C1--", label="surrogate")
    middle.set(xscale="log", xlabel="KL per step", ylabel="gain in return")
    middle.legend(loc="upper left")
    right.plot(moves["kl"], moves["ess"])
    right.set(xscale="log", xlabel="KL per step", ylabel="effective sample size / n", ylim=(0, 1))
    figure.savefig(picture)
    return estimates, moves


if __name__ == "__main__":
    main()
