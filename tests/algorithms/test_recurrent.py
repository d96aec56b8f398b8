"""LSTM policies, against sb3-contrib's own step-by-step methods and against exact optima."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_softrl
from sb3_softrl import Dataset
from sb3_softrl.agent.recurrent import Padding
from sb3_softrl.tabular import TabularMDP, soft_value_iteration
from tests.algorithms.test_composite_spaces import MIXED, NESTED, Masked
from tests.support import BOX, IMAGE, ON_POLICY, Each, Noise, log_rows, small, weights

TAU, PRIOR = 0.4, np.array([0.5, 0.3, 0.2])


def remembering(name, env, policy="MlpLstmPolicy", network=None, **kwargs):
    return small(name, env, policy, policy_kwargs={"net_arch": [], "lstm_hidden_size": 8, **(network or {})}, **kwargs)


class Cue(gym.Env):
    """Shows one of two cues, waits a step, and then pays 1 for the action of that number. Waiting forbids action 2."""

    action_space = spaces.Discrete(3)

    def __init__(self, unit=1.0, offset=0.0):
        self.observation_space, self.unit, self.offset = spaces.Box(-np.inf, np.inf, (2,)), unit, offset

    def shown(self, cue, t):
        return np.float32([(2 * cue - 1) * (t == 0), t - 1]) * self.unit + self.offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.shown(self.cue, 0), {}

    def action_masks(self):
        return np.array([True, True, self.t != 1])

    def step(self, action):
        assert self.action_masks()[action]
        self.t += 1
        return self.shown(self.cue, self.t), float(self.t == 3 and action == self.cue), self.t == 3, False, {}


def optimum():
    """Of the MDP whose state is the cue and the time: (cue, time, action)."""
    transitions, rewards = np.zeros((7, 3, 7)), np.zeros((7, 3))
    for state, following in enumerate([1, 2, 6, 4, 5, 6, 6]):
        transitions[state, :, following] = 1
    rewards[2, 0] = rewards[5, 1] = 1
    prior = np.tile(PRIOR, (7, 1))
    prior[[1, 4]] = [0.625, 0.375, 0]
    mdp = TabularMDP(transitions, rewards, np.array([0.5, 0, 0, 0.5, 0, 0, 0]), np.arange(7) == 6)
    return soft_value_iteration(mdp, gamma=0.99, temperature=TAU, prior=prior).policy[:6].reshape(2, 3, 3)


def probabilities(model, env):
    found, state = [], None
    for t in range(3):
        seen, masks = np.stack([env.shown(cue, t) for cue in range(2)]), np.array([True, True, t != 1])
        found.append(model.action_probabilities(seen, masks, state=state))
        state = model.predict(seen, state, action_masks=masks)[1]
    return np.stack(found, axis=1)


def cued(name, prior=PRIOR, **units):
    settings = {"n_steps": 12, "temperature": TAU, "prior": prior, "learning_rate": "lin_3e-2"}
    settings |= {"KLPPO": {"batch_size": 384}, "TRPO": {"batch_size": 384, "target_kl": "lin_0.01"}}.get(name, {})
    return remembering(name, make_vec_env(lambda: Cue(**units), 32), **settings)


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("KLPPO", {"unit": 300.0, "offset": 5000.0}),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ON_POLICY),
    ],
)
def test_it_reaches_the_soft_optimum_of_the_fully_observed_mdp(name, units):
    model = cued(name, **units).learn(30_000 if units else 150_000)
    np.testing.assert_allclose(probabilities(model, Cue(**units)), optimum(), atol=0.04)


def test_it_imitates_a_logger_with_memory_and_then_serves_as_a_prior():
    env, exact, rng = Cue(), optimum(), np.random.default_rng(0)
    cues, times = rng.integers(2, size=3000).repeat(3), np.tile(np.arange(3), 3000)
    data = Dataset(
        observation_space=env.observation_space,
        action_space=env.action_space,
        observations=np.stack([env.shown(*both) for both in zip(cues, times, strict=True)]),
        actions=(exact[cues, times].cumsum(axis=1) > rng.random((9000, 1))).argmax(axis=1),
        masks=exact[cues, times] > 0,
        episode_lengths=np.full(3000, 3),
        terminated=np.ones(3000, bool),
    )
    habit = remembering("KLPPO", data).imitate(data, 300, learning_rate=2e-2)
    np.testing.assert_allclose(found := probabilities(habit, env), exact, atol=0.05)

    model = cued("SoftPG", prior=habit).learn(1)
    rollout = model.last_rollout
    cue, time = (rollout.observations[::3, :, 0] > 0).repeat(3, axis=0).astype(int), np.arange(12)[:, None] % 3
    log_ratios = model.rollout_buffer.log_probs - np.log(found[cue, time, rollout.actions])
    np.testing.assert_allclose(model.rollout_buffer.rewards, rollout.rewards - TAU * log_ratios, atol=1e-5)


def replayed(policy, observations, starts, actions):
    """The values and log-probabilities of one env's steps from a blank state, by sb3-contrib's own method."""
    blank = (th.zeros(policy.lstm_hidden_state_shape),) * 2
    tensors = th.tensor(observations), th.tensor(actions), RNNStates(blank, blank), th.tensor(starts).float()
    values, log_probs, _ = policy.evaluate_actions(*tensors)
    return values[:, 0], log_probs


NETWORKS = [
    {"n_lstm_layers": 2, "net_arch": [4]},
    {"shared_lstm": True},
    {"enable_critic_lstm": False, "share_features_extractor": False},
]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("watched", [False, True])
def test_memory_runs_on_between_rollouts_and_a_time_limit_bootstraps_from_it(network, watched):
    finals = []

    class Noting(Noise):
        def step(self, action):
            result = super().step(action)
            finals.append(result[0])
            return result

    model = remembering(
        "KLPPO", Noting(length=7, truncates=True), network=network, n_steps=5, learning_rate=0.0, autoscale=False
    )
    steps = []
    note = Each(end=lambda _: steps.append((model.last_rollout, copy.deepcopy(model.rollout_buffer))))
    note.softrl_passive = not watched
    model.learn(15, note)
    seen, starts, actions, raw = (
        np.concatenate([getattr(one, name)[:, 0] for one, _ in steps])
        for name in ("observations", "episode_starts", "actions", "rewards")
    )
    values, log_probs, rewards = (
        np.concatenate([getattr(one, name)[:, 0] for _, one in steps]) for name in ("values", "log_probs", "rewards")
    )
    with th.no_grad():
        np.testing.assert_allclose([values, log_probs], replayed(model.policy, seen, starts, actions), atol=1e-5)
        final = replayed(model.policy, np.stack([*seen[7:14], finals[13]]), np.zeros(8), actions[:8])[0][-1]
    assert rewards[13] == pytest.approx(raw[13] + 0.99 * final.item(), abs=1e-5)


@pytest.mark.parametrize("network", NETWORKS)
def test_the_gradient_goes_back_through_time_as_sb3_contribs_does(network):
    class Summed(sb3_softrl.KLPPO):
        def loss(self, now, batch):
            assert batch.observations.shape == (32, 3)
            return (now.log_probs + now.values.square()).sum()

    kwargs = {"net_arch": [], "lstm_hidden_size": 8, **network}
    settings = {"n_steps": 16, "n_epochs": 1, "learning_rate": 0.0, "max_grad_norm": 1e9, "seed": 0, "device": "cpu"}
    model = Summed(
        "MlpLstmPolicy", make_vec_env(lambda: Noise(length=5), 2), policy_kwargs=kwargs, autoscale=False, **settings
    ).learn(1)
    rollout, parameters, total = model.last_rollout, list(model.policy.parameters()), 0
    for env in range(2):
        values, log_probs = replayed(
            model.policy, rollout.observations[:, env], rollout.episode_starts[:, env], rollout.actions[:, env]
        )
        total = total + (log_probs + values.square()).sum()
    for parameter, expected in zip(parameters, th.autograd.grad(total, parameters), strict=True):
        np.testing.assert_allclose(parameter.grad, expected, atol=2e-5)


def test_sequences_of_very_different_lengths_are_padded_apart():
    lengths, lstm, inputs = [600, *[2] * 200, 90], th.nn.LSTM(2, 3), th.randn(1090, 2, generator=th.manual_seed(0))
    order = np.arange(1090) + np.repeat(np.arange(202), lengths)
    shuffled = np.random.default_rng(0).permutation(1090)
    padding = Padding(order[shuffled], "cpu")
    assert sum(len(grid) for _, grid in padding.blocks) < 3 * 1090
    expected = th.cat([lstm(piece)[0] for piece in inputs.split(lengths)])
    th.testing.assert_close(padding.run(lstm, inputs[shuffled], np.zeros((1090, 2, 1, 3))), expected[shuffled])


def test_trpos_bound_holds_over_whole_sequences():
    model = remembering("TRPO", Noise(length=11), n_steps=40, target_kl=0.02)
    old, rows = copy.deepcopy(model.policy), log_rows(model)
    rollout, blank = model.learn(1).last_rollout, (th.zeros(1, 1, 8),) * 2
    inputs = th.tensor(rollout.observations[:, 0]), blank, th.tensor(rollout.episode_starts[:, 0])
    kl = th.distributions.kl_divergence(*(one.get_distribution(*inputs)[0].distribution for one in (old, model.policy)))
    model.logger.dump()
    assert 0.005 < kl.mean() <= 0.02 and rows[-1]["train/kl"] == pytest.approx(kl.mean().item(), rel=1e-3)


def test_a_vector_envs_reset_step_leaves_no_memory():
    env = gym.wrappers.vector.TransformReward(gym.vector.SyncVectorEnv([lambda: Noise(length=3)]), lambda r: r)
    rollout = remembering("KLPPO", env).learn(1).last_rollout
    assert rollout.idle[:, 0].nonzero()[0].tolist() == [3, 7, 11, 15]
    assert (~rollout.memory.any(axis=(1, 2, 3, 4))).nonzero()[0].tolist() == [0, 3, 4, 7, 8, 11, 12, 15]


def test_predict_takes_and_gives_sb3_contribs_state():
    model = remembering("KLPPO", Noise(action_space=BOX), network={"n_lstm_layers": 2}, use_sde=True).learn(32)
    rng, ours, theirs = np.random.default_rng(0), None, None
    for starts in ([1, 1], [0, 0], [0, 1], [0, 0]):
        seen = rng.uniform(-1, 1, (2, 3)).astype(np.float32)
        action, ours = model.predict(seen, ours, np.array(starts), deterministic=True)
        expected, theirs = model.policy.predict(seen, theirs, np.array(starts), deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-6)
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    with pytest.raises(ValueError, match=r"two arrays of the shape \(2, 1, 8\)"):
        model.predict(seen[0], ours)
    assert evaluate_policy(model, model.env, 2, return_episode_rewards=True)[1] == [8, 8]


@pytest.mark.parametrize("name", ON_POLICY)
def test_resuming_from_a_safe_load_is_exact(name, tmp_path):
    def make(**kwargs):
        return remembering(name, Masked(MIXED, NESTED), "MultiInputLstmPolicy", temperature=0.1, **kwargs)

    model = make(prior=make(seed=1)).learn(16)
    model.save(tmp_path / "model")
    loaded = sb3_softrl.load(tmp_path / "model.zip", copy.deepcopy(model.env), force_reset=False, safe=True)
    np.testing.assert_array_equal(*(weights(one.learn(16, reset_num_timesteps=False)) for one in (model, loaded)))


def test_it_trains_on_pictures_with_sb3_contribs_model_as_its_prior():
    kwargs = {"lstm_hidden_size": 4, "features_extractor_kwargs": {"features_dim": 4}}
    prior = RecurrentPPO("CnnLstmPolicy", Noise(IMAGE), policy_kwargs=kwargs, device="cpu")
    model = remembering("SoftPG", Noise(IMAGE), "CnnLstmPolicy", kwargs, prior=prior, temperature=0.1)
    assert (weights(model) != weights(model.learn(16))).mean() > 0.1


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("pt2", marks=pytest.mark.slow)])
def test_an_exported_agent_carries_the_state(suffix, tmp_path):
    model, env = remembering("KLPPO", Cue(), network={"n_lstm_layers": 2}).learn(32), Cue()
    model.export(path := tmp_path / f"agent.{suffix}")
    state, hidden, cell = None, *np.zeros((2, 2, 3, 8), np.float32)
    for t in range(3):
        seen, masks = np.stack([env.shown(cue, t) for cue in (0, 1, 1)]), np.tile([True, True, t != 1], (3, 1))
        expected, state = model.predict(seen, state, deterministic=True, action_masks=masks)
        inputs = {"observation": seen, "hidden": hidden, "cell": cell, "action_masks": masks}
        if suffix == "onnx":
            action, hidden, cell = onnxruntime.InferenceSession(path).run(
                ["action", "next_hidden", "next_cell"], inputs
            )
        else:
            action, hidden, cell = th.export.load(path).module()(*map(th.as_tensor, inputs.values()))
        np.testing.assert_array_equal(action, expected)
        np.testing.assert_allclose([hidden, cell], state, atol=1e-5)


def test_what_cannot_be_combined_is_refused_with_the_way_out():
    class Own(RecurrentActorCriticPolicy):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    with pytest.raises(TypeError, match="Change the features extractor"):
        remembering("KLPPO", Noise(), Own)
    with pytest.raises(ValueError, match="engine='numpy' cannot be used"):
        remembering("KLPPO", Noise(), engine="numpy")
    with pytest.raises(ValueError, match="only bias and dropout"):
        remembering("KLPPO", Noise(), network={"lstm_kwargs": {"bidirectional": True}})
    with pytest.raises(ValueError, match="a prior without memory"):
        small("SoftDQN", Noise(), prior=remembering("KLPPO", Noise()))
    with pytest.raises(ValueError, match="KLPPO, TRPO, SoftPG or REINFORCE"):
        small("SoftDQN", Noise(), "MlpLstmPolicy")


def test_multi_discrete_observations_work_and_a_forgotten_state_is_warned_of():
    space = spaces.MultiDiscrete([2, 3])
    model = remembering("KLPPO", Noise(space)).learn(16)
    assert remembering("KLPPO", Noise(spaces.Dict(a=space)), "MultiInputLstmPolicy").learn(16).policy.features_dim == 5
    with pytest.warns(UserWarning, match="no state 100 times in a row"):
        for _ in range(100):
            model.predict([1, 2])
