import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_softrl import REINFORCE
from tests.support import Each, Noise, small

GAMMA, N_STEPS = 0.8, 2
ESTIMATORS = [("value", "to_go"), ("mean", "to_go"), ("none", "to_go"), ("mean", "episode"), ("none", "episode")]
# The episodes of `Stop`, as their actions and rewards.
EPISODES = [([0], [1.0]), ([1, 0], [2.0, -1.0]), ([1, 1], [2.0, 3.0])]


class Stop(gym.Env):
    """Action 0 ends the episode at once, and action 1 leads to a second choice. Resets draw nothing."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, ended = [[1.0, 2.0], [-1.0, 3.0]][self.state][action], self.state == 1 or action == 0
        self.state = 1
        return 1, reward, bool(ended), False, {}


def exact_gradient(logits, returns):
    """Σ over episodes of P·Σₜ Gₜ·∇log π, times the expected number of episodes that begin within N_STEPS steps."""
    logits = logits.detach().double().requires_grad_()
    log_p, total = logits.log_softmax(dim=0), 0
    for actions, rewards in EPISODES:
        terms = th.stack([log_p[action, t] for t, action in enumerate(actions)])
        to_go = [sum(GAMMA**k * reward for k, reward in enumerate(rewards[t:])) for t in range(len(rewards))]
        total += terms.sum().exp().item() * (terms * th.tensor(to_go if returns == "to_go" else sum(rewards))).sum()
    return th.autograd.grad(total, logits)[0].numpy(), 1 + log_p[0, 0].exp().item()


@pytest.mark.parametrize(("baseline", "returns"), ESTIMATORS)
@pytest.mark.parametrize("n_envs", [1, 4])
def test_the_mean_gradient_is_the_enumerated_one(baseline, returns, n_envs, engine):
    """Every batch that the collector can gather is played through it, and weighted by its probability."""
    model = REINFORCE(
        "MlpPolicy",
        make_vec_env(Stop, n_envs),
        learning_rate=0.0,
        n_steps=N_STEPS,
        gamma=GAMMA,
        max_grad_norm=np.inf,
        policy_kwargs={"net_arch": []},
        seed=0,
        device="cpu",
        baseline=baseline,
        returns=returns,
        n_critic_updates=0,
        engine=engine,
        autoscale=False,
    )
    model.policy.action_net.weight.data[:] = th.tensor([[0.3, -0.4], [-0.2, 0.5]])
    model.policy.value_net.weight.data[:] = th.tensor([[3.0, -2.0]])
    probabilities = model.action_probabilities(np.arange(2))
    two_needed = baseline == "mean" and n_envs == 1
    # One env's episodes in a batch: a second one begins after a one-step episode, or if the baseline needs it.
    runs = [[one, two] for one in EPISODES for two in EPISODES if len(one[0]) == 1 or two_needed]
    runs += [[one] for one in EPISODES if len(one[0]) == 2 and not two_needed]

    mean, mass, scripts = 0, 0, []
    model.learn(0, log_interval=None)
    model._engine.sampler = lambda *_: lambda *_: np.array([next(script, 1) for script in scripts])
    # The envs are interchangeable, so one order stands for all orders of the same runs.
    for chosen in itertools.combinations_with_replacement(range(len(runs)), n_envs):
        batch = [runs[index] for index in chosen]
        scripts[:] = [itertools.chain(*(actions for actions, _ in run)) for run in batch]
        steps = [step for run in batch for actions, _ in run for step in enumerate(actions)]
        chance = len(set(itertools.permutations(chosen))) * np.prod([probabilities[step] for step in steps])
        model.collect_rollouts(model.env, model._init_callback(None), model.rollout_buffer, N_STEPS)
        model.train()
        mean, mass = mean - chance * model.policy.action_net.weight.grad.numpy(), mass + chance

    per_episode, n_episodes = exact_gradient(model.policy.action_net.weight, returns)
    assert mass == pytest.approx(1)
    np.testing.assert_allclose(mean, per_episode * (2 if two_needed else n_episodes) / N_STEPS, atol=1e-5)


class ShortCorridor(gym.Env):
    """Sutton and Barto's example 13.1: three states that look alike, with the actions swapped in the middle one."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state = max(0, self.state + (1 if (action == 1) != (self.state == 1) else -1))
        return 0, -1.0, self.state == 3, False, {}


@pytest.mark.parametrize("start", [0.05, pytest.param(0.95, marks=pytest.mark.slow)])
def test_it_finds_the_best_coin_for_the_short_corridor(start):
    model = REINFORCE(
        "MlpPolicy",
        make_vec_env(ShortCorridor, 8),
        learning_rate=lambda progress: 0.15 * progress**2,
        n_steps=100,
        gamma=1.0,
        policy_kwargs={"net_arch": []},
        seed=0,
        device="cpu",
    )
    model.policy.action_net.bias.data[:] = th.tensor([1 - start, start]).log()
    assert model.learn(200_000).action_probabilities(0)[1] == pytest.approx(2 - np.sqrt(2), abs=0.03)


@pytest.mark.parametrize("baseline", ["value", "mean", "none"])
@pytest.mark.parametrize("truncates", [False, True])
def test_only_the_value_baseline_bootstraps_and_only_at_a_time_limit(baseline, truncates, engine):
    model = small("REINFORCE", Noise(scale=0.0, truncates=truncates), gamma=0.5, baseline=baseline, engine=engine)
    model.policy.value_net.weight.data[:], model.policy.value_net.bias.data[:] = 0, 4
    expected = 4 * 0.5 ** np.arange(8, 0, -1) * (baseline == "value" and truncates)
    np.testing.assert_allclose(model.learn(16).rollout_buffer.returns[:8, 0], expected)


def test_every_rollout_starts_all_envs_afresh():
    lengths, starts = iter([5, 7, 11]), []
    model = small("REINFORCE", make_vec_env(lambda: Noise(length=next(lengths)), 3))
    model.learn(150, Each(start=lambda _: starts.append(model.env.get_attr("t"))))
    assert starts == [[0, 0, 0]] * 3 and model.num_timesteps == 3 * 3 * 22


@pytest.mark.parametrize(("baseline", "steps"), [("value", 4), ("mean", 0)])
def test_the_critic_takes_its_further_steps_even_with_a_frozen_actor(baseline, steps):
    model = small("REINFORCE", baseline=baseline, n_critic_updates=3)
    for part in (model.policy.mlp_extractor.policy_net, model.policy.action_net):
        part.requires_grad_(False)
    assert model.learn(16).policy.optimizer.state[model.policy.value_net.bias].get("step", 0) == steps
