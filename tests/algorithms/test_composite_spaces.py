"""Dict and Tuple actions, and Tuple and nested observations."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from scipy import integrate, stats
from scipy.special import rel_entr, softmax
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_softrl
from sb3_softrl.base.diagnostics import change_since
from sb3_softrl.envs import UnnestObservation
from tests.support import BOX, ON_POLICY, Bandit, Noise, small, weights

MIXED = spaces.Dict(
    [
        ("push", spaces.Box(np.float32([-1, 10]), np.float32([1, 90]))),
        ("tool", spaces.Discrete(3, start=1)),
        ("rest", spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, (), np.float64), spaces.MultiDiscrete([2, 3])])),
    ]
)
CHOICES, BOXES = (
    spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]),
    spaces.Dict(a=BOX, b=spaces.Box(0, 2, (2, 2))),
)
NESTED = spaces.Dict(arm=spaces.Tuple([BOX, spaces.Discrete(4)]), goal=spaces.Dict(near=spaces.MultiBinary(2)))


class Sampled(gym.Env):
    """Refuses an action that is outside its space or its mask."""

    def __init__(self, action_space=MIXED, observation_space=BOX):
        self.action_space, self.observation_space = action_space, copy.deepcopy(observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        reward = np.sin(spaces.flatten(self.action_space, action)).cumsum().mean()
        return self.observation_space.sample(), float(reward), False, self.t == 6, {}


class Masked(Sampled):
    def action_masks(self):
        return np.array([self.t % 2, 1, 0, 1, 0, 1, 1, 1, 1, 0, 0, 1], bool)

    def step(self, action):
        assert action["tool"] <= 2 and action["tool"] > 1 - self.t % 2
        assert action["rest"][0][0] == 0 and action["rest"][2][1] == 2
        return super().step(action)


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize(("space", "temperature"), [(MIXED, 0.0), (MIXED, 0.2), (CHOICES, 0.2), (BOXES, 0.2)])
def test_the_engines_train_alike_and_predict_what_the_env_takes(name, space, temperature):
    kwargs = {"temperature": temperature, "policy_kwargs": {"net_arch": [8], "optimizer_kwargs": {"eps": 1e-3}}}
    kwargs |= {"ent_coef": 0.1} if name != "TRPO" else {}
    make = Masked if space is MIXED else Sampled
    fast, slow = (
        small(name, make_vec_env(lambda: make(space), 2), engine=one, **kwargs) for one in ("numpy", "autograd")
    )
    before = weights(fast)
    np.testing.assert_allclose(weights(fast.learn(64)), weights(slow.learn(64)), rtol=1e-3, atol=2e-3)
    assert np.abs(weights(fast) - before).max() > 0.01
    env = make(space)
    for deterministic in (False, True):
        observation = env.reset()[0]
        masks = env.action_masks() if space is MIXED else None
        env.step(fast.predict(observation, deterministic=deterministic, action_masks=masks)[0])


def test_the_kl_and_the_entropy_are_the_sums_of_the_closed_forms():
    space = spaces.Tuple([spaces.Box(-9, 9, (1,)), spaces.Discrete(3)])
    model = small("KLPPO", Bandit(space, lambda action: action[0][0] + action[1]), autoscale=False).learn(32)
    state, batch = np.zeros(1, np.float32), model._begin_update()
    (*old_logits, old_mean, old_log_std), (normal, choice) = batch.old_params[0], model.action_distribution(state).parts
    mean, std, old_std = normal.mean.item(), normal.stddev.item(), np.exp(old_log_std)
    expected = rel_entr(softmax(old_logits), choice.probs.numpy()).sum()
    expected += np.log(std / old_std) + (old_std**2 + (mean - old_mean) ** 2) / (2 * std**2) - 0.5
    assert expected > 1e-3 and change_since(batch, model._engine).kl == pytest.approx(expected, rel=1e-3)
    distribution = model.action_distribution(state)
    assert distribution.entropy() == pytest.approx(stats.entropy(choice.probs) + stats.norm(0, std).entropy(), rel=1e-5)
    action = distribution.sample()
    log_prob = stats.norm(mean, std).logpdf(action[0].item()) + choice.logits[action[1]].item()
    assert distribution.log_prob(action).item() == pytest.approx(log_prob, rel=1e-5)
    _, log_probs, _ = model.policy.evaluate_actions(th.zeros(1, 1), th.tensor([[action[1], action[0].item()]]))
    assert log_probs.item() == pytest.approx(log_prob, rel=1e-5)


@pytest.mark.parametrize(
    "name", [one if one == "KLPPO" else pytest.param(one, marks=pytest.mark.slow) for one in ON_POLICY]
)
@pytest.mark.parametrize("prior_is_model", [False, True])
def test_it_reaches_the_soft_optimum_of_a_one_step_problem(name, prior_is_model):
    """The Box part's reward is τ times a log-ratio of squashed Gaussians, so that the optimum is one."""
    space, tau, earnings = (
        spaces.Dict(dose=spaces.Box(2, 6, (1,)), drug=spaces.Discrete(3)),
        0.5,
        np.array([0, 0.6, 0.2]),
    )
    wanted, weights_of_prior = stats.norm(0.4, 0.6), np.array([0.5, 0.2, 0.3])

    def reward(action):
        u = np.arctanh(np.clip((float(action["dose"][0]) - 4) / 2, -1 + 1e-6, 1 - 1e-6))
        log_prior = -u * u / 2 if prior_is_model else -2 * np.log(np.cosh(u))
        return earnings[action["drug"]] + tau * (-(((u - 0.4) / 0.6) ** 2) / 2 - log_prior)

    env, prior = make_vec_env(lambda: Bandit(space, reward), 8), weights_of_prior
    if prior_is_model:
        prior = small("KLPPO", env, temperature=1.0)
        prior.policy.action_net.weight.data.zero_()
        prior.policy.action_net.bias.data[:3] = th.tensor(weights_of_prior).log()
    settings = {"n_steps": 32, "temperature": tau, "prior": prior, "learning_rate": "lin_3e-2"}
    settings |= {"KLPPO": {"batch_size": 256}, "TRPO": {"batch_size": 256, "target_kl": "lin_0.003"}}.get(name, {})
    parts = small(name, env, **settings).learn(16_000).action_distribution(np.zeros(1, np.float32)).parts
    np.testing.assert_allclose(parts["drug"].probs, softmax(np.log(weights_of_prior) + earnings / tau), atol=0.03)
    normal = parts["dose"].base_dist
    assert (normal.mean.item(), normal.stddev.item()) == pytest.approx((wanted.mean(), wanted.std()), abs=0.04)


def test_a_prior_of_probabilities_is_uniform_over_the_box_parts():
    model = small(
        "KLPPO",
        Sampled(spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9, (1,))])),
        temperature=1.0,
        prior=[0.25, 0.75],
    )

    def density(u):
        return np.exp(model.get_agent().prior.log_density(model.get_agent().family, None, None, np.array([[1, u]]))[0])

    assert integrate.quad(density, -20, 20)[0] == pytest.approx(0.75, rel=1e-5)


def test_it_saves_resumes_and_exports(tmp_path):
    model = small("KLPPO", Masked(MIXED, NESTED), "MultiInputPolicy", temperature=0.1).learn(32)
    model.save(tmp_path / "model")
    loaded = sb3_softrl.load(tmp_path / "model.zip", copy.deepcopy(model.env), force_reset=False, safe=True)
    np.testing.assert_array_equal(*(weights(one.learn(32, reset_num_timesteps=False)) for one in (model, loaded)))

    env = Masked(MIXED, NESTED)
    observation, masks = env.reset(seed=0)[0], env.action_masks()
    action = model.predict(observation, deterministic=True, action_masks=masks)[0]
    flat = {key: np.asarray(part)[None] for key, part in UnnestObservation(env).observation(observation).items()}
    assert list(flat) == ["arm/0", "arm/1", "goal/near"]
    model.export(tmp_path / "agent.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    found = dict(
        zip(
            (one.name for one in session.get_outputs()),
            session.run(None, flat | {"action_masks": masks[None]}),
            strict=True,
        )
    )
    assert list(found) == ["action/push", "action/tool", "action/rest/0", "action/rest/1", "action/rest/2"]
    np.testing.assert_allclose(found["action/push"][0], action["push"], atol=1e-4)
    nested = {"arm": (flat["arm/0"], flat["arm/1"]), "goal": {"near": flat["goal/near"]}}
    np.testing.assert_array_equal(model.as_module()(nested, masks[None])["rest"][2][0], action["rest"][2])


@pytest.mark.parametrize("observation_space", [NESTED, NESTED["arm"]])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_every_kind_of_env_gives_the_same_run(observation_space, mode):
    def make():
        return Sampled(MIXED, observation_space)

    envs = [
        make(),
        gym.vector.SyncVectorEnv([make], autoreset_mode=mode),
        make_vec_env(make, wrapper_class=UnnestObservation),
    ]
    envs += [make_vec_env(make)] if isinstance(observation_space, spaces.Tuple) else []
    models = [small("KLPPO", env, "MultiInputPolicy").learn(48) for env in envs]
    for model in models[1:]:
        np.testing.assert_array_equal(weights(model), weights(models[0]))
    assert evaluate_policy(models[0], envs[-1], 2, return_episode_rewards=True)[1] == [6, 6]


def test_what_cannot_be_combined_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="use KLPPO, TRPO"):
        small("SoftDQN", Sampled(CHOICES))
    with pytest.raises(ValueError, match="only be used with continuous actions"):
        small("KLPPO", Sampled(BOXES), use_sde=True)
    with pytest.raises(ValueError, match="finite lower and upper bound"):
        small("KLPPO", Sampled(spaces.Tuple([spaces.Box(0, np.inf)])))
    with pytest.raises(ValueError, match="The parts of an action must be"):
        small("KLPPO", Sampled(spaces.Tuple([spaces.Text(3)])))
    with pytest.raises(ValueError, match="rename one"):
        small("KLPPO", Noise(spaces.Dict({"a/0": BOX, "a": spaces.Tuple([BOX])})), "MultiInputPolicy")
    with pytest.raises(ValueError, match="A Dataset cannot hold"):
        sb3_softrl.Dataset.collect(small("KLPPO", Sampled()), Sampled(), 1)
