import io
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.real_envs import Stock, Warehouse
from sb3_softrl import KLPPO, Dataset, SoftDQN, evaluate_offline, load
from sb3_softrl.base.offline_learning import temperature_for
from sb3_softrl.envs import TabularEnv
from sb3_softrl.tabular import TabularMDP, soft_value_iteration
from tests.offline.problems import logs_of
from tests.support import ON_POLICY, Bandit, Each, Noise, log_rows, random_mdp, slow_on_autograd, small, weights

MDP = random_mdp(1)
STATES = np.arange(4)
LOGGER = np.random.default_rng(0).dirichlet([3] * 3, 5)
LOGS = logs_of(MDP, LOGGER, 5000, 6, seed=0)


def reloaded(model, **kwargs):
    file = io.BytesIO()
    model.save(file)
    return load(file, safe=True, **kwargs)


@pytest.mark.parametrize(("name", "engine"), [(name, "numpy") for name in ON_POLICY] + [("KLPPO", "autograd")])
def test_imitation_finds_the_loggers_probabilities_and_stops(name, engine):
    model = small(name, LOGS, engine=engine).imitate(LOGS, learning_rate=0.02)
    assert_allclose(model.action_probabilities(STATES), LOGGER[:4], atol=0.03)
    assert model.held_out_log_likelihood == pytest.approx(np.log(LOGS.probabilities).mean(), abs=0.04)
    assert 0 < model.num_timesteps < 5000 and model.get_env() is None


def test_imitation_keeps_the_weights_with_the_best_held_out_likelihood():
    noise = Dataset.collect([1 / 3] * 3, Noise(spaces.Box(-1, 1, (20,))), 25, seed=0)
    model = KLPPO("MlpPolicy", noise, seed=0)
    rows = log_rows(model)
    model.imitate(noise)
    assert min(row["train/held_out_log_likelihood"] for row in rows) < np.log(1 / 3) - 0.3
    assert model.action_probabilities(noise.observations).max() < 0.5


@pytest.mark.parametrize("temperature", [0.0, 0.1])
def test_imitation_recovers_a_gaussian_that_was_clipped_or_squashed(temperature):
    env = Bandit(spaces.Box(-1, 1, (1,)), lambda action: 0.0)
    draws = np.random.default_rng(0).normal(0.6, 0.8, (6000, 1))
    fields = {"observations": np.zeros((6000, 1)), "episode_lengths": [1] * 6000, "terminated": [True] * 6000}
    actions = np.tanh(draws) if temperature else draws.clip(-1, 1)
    data = Dataset(observation_space=env.observation_space, action_space=env.action_space, actions=actions, **fields)
    policy = small("KLPPO", data, temperature=temperature).imitate(data, learning_rate=0.01).policy
    normal = policy.get_distribution(th.zeros(1, 1)).distribution
    assert (normal.mean.item(), normal.stddev.item()) == pytest.approx((0.6, 0.8), abs=0.06)


@pytest.mark.parametrize("normalized", [False, True])
def test_a_rule_in_raw_units_is_imitated_and_learning_goes_on_from_it(normalized):
    env = Stock()
    data = Dataset.collect(lambda _: int(env.rule()), env, 20, seed=0)
    table = {"stock": data.observations[:, 0], "day": data.observations[:, 1], "order": data.actions}
    logs = Dataset.from_table(table, observation=["stock", "day"], action="order", action_space=env.action_space)
    venv = VecNormalize(make_vec_env(Stock), norm_reward=False) if normalized else logs
    model = KLPPO("MlpPolicy", venv, n_steps=512, seed=0).imitate(logs, 1000, learning_rate=0.01)
    model = model if normalized else reloaded(model, env=Stock())

    def agreement():
        return Dataset.collect(model, Stock(), 5, deterministic=True, seed=1).returns().mean() / data.returns().mean()

    assert agreement() < 1.1
    before = weights(model)
    model.learn(2048)
    assert agreement() < 1.1 and (weights(model) != before).any()


def test_dict_observations_masks_and_pictures_are_imitated():
    env = Warehouse()
    data = Dataset.collect(lambda _: env.rule(), env, 5, seed=0)
    model = small("KLPPO", data, "MultiInputPolicy").imitate(data, 100, learning_rate=0.03)
    assert (
        model.predict(data.observations, deterministic=True, action_masks=data.masks)[0] == data.actions
    ).mean() > 0.7
    pictures = Dataset.collect([0, 1, 0], Noise(spaces.Box(0, 255, (36, 36, 3), np.uint8)), 2, seed=0)
    model = small("KLPPO", pictures, "CnnPolicy").imitate(pictures, 3)
    assert (model.predict(pictures.observations, deterministic=True)[0] == 1).all()


@slow_on_autograd
@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.filterwarnings("error")
def test_offline_learning_reaches_the_exact_optimum_under_the_imitated_prior(engine, n_steps):
    habit = small("KLPPO", LOGS).imitate(LOGS, learning_rate=0.02)
    settings = {"gamma": 0.9, "temperature": 0.5, "batch_size": 256, "learning_rate": "lin_0.1", "n_steps": n_steps}
    settings["policy_kwargs"] = {"net_arch": []}
    # As from a table: what followed an episode that was cut off is not known.
    data = replace(LOGS, final_observations=None)
    model = small("SoftDQN", data, prior=habit, engine=engine, **settings).learn_offline(data, 1500)
    exact = soft_value_iteration(TabularMDP.from_dataset(LOGS), 0.9, 0.5, prior=habit)
    assert_allclose(model.q_values(STATES), exact.q[:4], atol=0.03)
    assert_allclose(model.action_probabilities(STATES), exact.policy[:4], atol=0.02)
    assert model.replay_buffer.size() == 0 and model.num_timesteps == 1500


def steps(**fields):
    return Dataset(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2), **fields)


@pytest.mark.parametrize(
    ("ending", "value"),
    [
        ({"terminated": [True] * 2}, 1 + 0.5 * 3),
        ({"final_observations": [0, 0]}, (1 + 0.5 * 3) / 0.75),
        ({"final_observations": [0, 0], "masks": np.ones((4, 2)), "final_masks": [[1, 0]] * 2}, 2.5 / 0.75),
    ],
)
def test_an_episodes_end_bootstraps_only_from_what_is_known(ending, value):
    fields = {"observations": [0, 1] * 2, "actions": [0, 0, 1, 1], "rewards": [1, 3, 1, 3], "terminated": [False] * 2}
    data = steps(episode_lengths=[2, 2], **fields | ending)
    model = small("SoftDQN", data, gamma=0.5, temperature=0, learning_rate="lin_0.05").learn_offline(data, 600)
    assert_allclose(model.q_values(0), value, atol=0.02)


def test_the_last_row_of_a_cut_off_episode_is_no_target_and_is_refused_if_it_stands_out():
    fields = {"observations": [0] * 6, "actions": [0, 1, 0] * 2, "episode_lengths": [3, 3], "terminated": [0, 0]}
    data = steps(rewards=[1, 0, 1.2] * 2, **fields)
    model = small("SoftDQN", data, gamma=0.5, temperature=0, prior="uniform", learning_rate="lin_0.05", autoscale=False)
    assert_allclose(model.learn_offline(data, 600).q_values(0), [2, 1], atol=0.02)
    with pytest.raises(ValueError, match=r"last rows stand out.*terminated="):
        model.learn_offline(steps(rewards=[0, 0, 10] * 2, **fields))
    with pytest.raises(ValueError, match="No step of the dataset can be learned from"):
        model.learn_offline(replace(data, episode_lengths=[1] * 6, terminated=[0] * 6))


def test_an_action_that_was_never_logged_is_never_taken_even_by_a_saved_or_exported_model():
    costs = MDP.with_rewards(MDP.rewards - 3)
    data = logs_of(costs, np.tile([0.7, 0.3, 0], (5, 1)), 300, 6, seed=0)
    habit = small("KLPPO", data).imitate(data, 200, learning_rate=0.02)
    model = small("SoftDQN", data, prior=habit, temperature=0.01).learn_offline(data, 300)
    assert (habit.action_probabilities(STATES)[:, 2] > 0).all() and (model.q_values(STATES).argmax(axis=1) == 2).any()
    assert (reloaded(model).action_probabilities(STATES)[:, 2] == 0).all()
    assert (model.as_module().outputs(th.tensor(STATES))[1][:, 2] == 0).all()
    model.prior = habit
    assert (model.action_probabilities(STATES)[:, 2] > 0).any()


def test_train_on_a_filled_buffer_updates_the_target_network(engine):
    env = TabularEnv(TabularMDP(np.ones((1, 2, 1)), [[1, 1]], [1]))
    model = small("SoftDQN", env, gamma=0.5, temperature=0, target_update_interval=20, engine=engine)
    for action in (0, 1):
        model.replay_buffer.add(np.zeros(1), np.zeros(1), np.array([action]), np.ones(1), np.zeros(1), [{}])
    model.train(330, 8)
    assert_allclose(model.q_values(0), 2, atol=0.02)


@pytest.mark.parametrize("name", ["KLPPO", "SoftDQN"])
def test_callbacks_evaluate_and_stop_a_fit(name):
    model = small(name, LOGS)
    evaluation = EvalCallback(make_vec_env(lambda: TabularEnv(MDP)), eval_freq=30, verbose=0)
    fit = model.imitate if name == "KLPPO" else model.learn_offline
    fit(LOGS, 1000, callback=[evaluation, Each(lambda callback: callback.num_timesteps < 70)])
    assert model.num_timesteps == model._n_updates == 70 and evaluation.last_mean_reward > -np.inf


def test_a_seed_repeats_a_fit():
    first, second = (
        small("SoftDQN", LOGS, prior=small("KLPPO", LOGS).imitate(LOGS, 50)).learn_offline(LOGS, 50) for _ in "12"
    )
    assert_array_equal(weights(first), weights(second))


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match=r"no env to learn on.*imitate\(dataset\)"):
        small("KLPPO", LOGS).learn(10)
    with pytest.raises(ValueError, match="the model has the observation_space Box"):
        small("KLPPO").imitate(LOGS)
    with pytest.raises(ValueError, match="prior forbids the action 2"):
        small("KLPPO", LOGS, prior=[0.5, 0.5, 0]).imitate(LOGS)
    with pytest.raises(ValueError, match="no rewards"):
        SoftDQN("MlpPolicy", LOGS).learn_offline(replace(LOGS, rewards=None))
    with pytest.raises(TypeError, match="must be a Dataset"):
        small("SoftDQN").learn_offline("log.csv")
    with pytest.raises(TypeError, match="takes no prior"):
        small("SoftQL").learn_offline(LOGS)
    fewer = Dataset.from_table({"a": ["left", "up"]}, action="a")
    with pytest.raises(ValueError, match="labels="):
        small("KLPPO", Dataset.from_table({"a": ["left", "right", "up"]}, action="a")).imitate(fewer)


def test_a_model_of_a_table_is_a_prior_in_the_env():
    env, columns = gym.make("CartPole-v1"), list("abcd")
    data = Dataset.from_table(dict.fromkeys(columns, (0.5, 1)) | {"push": [0, 1]}, observation=columns, action="push")
    habit = small("KLPPO", data)
    assert small("SoftDQN", env, prior=habit).learn(16)._n_updates
    habit.set_env(env)
    assert habit.learn(16)._n_updates


def test_sorted_labels_are_not_taken_for_an_envs_codes():
    table = {"s": [0, 1, 2, 3], "a": ["run", "service", "replace", "run"], "r": [1, 2, 3, 4]}
    model, roles = small("KLPPO", TabularEnv(MDP)), {"observation": "s", "action": "a", "reward": "r"}
    for use in (model.imitate, lambda data: evaluate_offline(model, data, method="fitted_q")):
        with pytest.raises(ValueError, match=r"env's order.*labels=\{'a': \['replace', 'run', 'service'\]\}"):
            use(Dataset.from_table(table, **roles))
    assert model.imitate(Dataset.from_table(table, labels={"a": table["a"][:3]}, **roles), 2)._n_updates
    with pytest.raises(TypeError, match="through encode"):
        model.predict({"s": 1})


def test_a_model_of_sorted_labels_is_not_put_into_an_env():
    table = {"s": [0, 1, 2, 3, 4], "a": ["run", "service", "replace", "run", "run"]}
    unlisted, listed = (
        small("KLPPO", Dataset.from_table(table, observation="s", action="a", labels=labels))
        for labels in (None, {"a": table["a"][:3]})
    )
    for use in (unlisted.set_env, lambda env: reloaded(unlisted, env=env)):
        with pytest.raises(ValueError, match=r"env's order.*labels=\{'a': \['replace', 'run', 'service'\]\}"):
            use(TabularEnv(MDP))
    assert reloaded(listed, env=TabularEnv(MDP)).learn(16)._n_updates


def test_an_ending_at_a_fixed_time_does_not_raise_the_temperature():
    rewards = 1000 + np.random.default_rng(0).normal(size=400)
    fields = {"observations": [0] * 400, "actions": [0, 1] * 200, "rewards": rewards, "terminated": [True] * 40}
    fixed, varied = (steps(episode_lengths=lengths * 20, **fields) for lengths in ([10, 10], [2, 18]))
    assert temperature_for(fixed, 0.9) == pytest.approx(7 * rewards.std() / 20, rel=1e-3)
    assert temperature_for(varied, 0.9) > 100


def test_a_model_remembers_how_its_table_was_read():
    table, columns = {"x": [1, 2], "kind": ["u", "v"], "a": ["go", "stay"], "r": [0, 1]}, {"action": "a", "reward": "r"}
    model = reloaded(small("KLPPO", Dataset.from_table(table, observation=["x", "kind"], **columns)))
    assert model.encode({"kind": "v", "x": 7}).tolist() == [[7, 0, 1]] and model.labels["a"] == ["go", "stay"]
    with pytest.raises(ValueError, match=r"\['x', 'kind'\], in that order"):
        evaluate_offline(model, Dataset.from_table(table, observation=["kind", "x"], **columns), method="fitted_q")
    renamed = Dataset.from_table(table | {"a": ["walk", "stay"]}, observation=["x", "kind"], **columns)
    with pytest.raises(ValueError, match=r"prior knows the labels \['go', 'stay'\]"):
        small("SoftDQN", renamed, prior=model).learn_offline(renamed)


def test_a_short_fit_of_noisy_rewards_does_not_blow_up():
    rng, n = np.random.default_rng(0), 10_000
    table = {
        "s": rng.integers(8, size=n),
        "a": rng.integers(3, size=n),
        "r": rng.normal(50, 80, n),
        "e": np.arange(n) // 10,
    }
    data = Dataset.from_table(table, observation="s", action="a", reward="r", episode="e")
    model = SoftDQN("MlpPolicy", data, prior="uniform", temperature=5, seed=0).learn_offline(data, 2000)
    exact = soft_value_iteration(TabularMDP.from_dataset(data), 0.99, 5, "uniform", horizon=200)
    assert_allclose(model.soft_value(np.arange(8)), exact.v[0], rtol=0.25)


def test_values_stay_below_all_that_the_rewards_add_up_to():
    """Action 1 pushes the feature up to its limit, which the logger seldom reaches. A low feature ends the episode."""
    rng = np.random.default_rng(0)
    level, actions = rng.uniform(10, 85, 5000), (rng.random(5000) < 0.15).astype(int)
    later = np.clip(level - 5 + 22 * actions + rng.normal(0, 3, 5000), 0, 100)
    table = {"x": level, "a": actions, "r": level / 5 - 4 * actions, "later": later}
    table["end"] = rng.random(5000) < np.where(later < 20, 0.3, 0.02)
    roles = {"observation": ["x"], "action": "a", "reward": "r", "next_observation": ["later"], "terminated": "end"}
    data = Dataset.from_table(table, **roles)
    model = SoftDQN("MlpPolicy", data, seed=0).learn_offline(data, 1500)
    assert 0 < model.q_values(data.observations).max() < data.rewards.max() / (1 - model.gamma)


def test_by_default_a_fit_improves_on_the_logger_alike_in_any_unit_of_reward():
    """The logger takes the best action, or else the second best. The other three, which it never takes, cost 10."""
    rng, states = np.random.default_rng(0), np.arange(10)
    rewards = np.full((10, 5), -10.0)
    rewards[states, states % 5], rewards[states, (states + 1) % 5] = -1, -2
    s = rng.integers(10, size=2000)
    a = (s + (rng.random(2000) < 0.2)) % 5

    def fit(unit):
        data = Dataset.from_table({"s": s, "a": a, "r": unit * rewards[s, a]}, observation="s", action="a", reward="r")
        return SoftDQN("MlpPolicy", data, seed=0).learn_offline(data, 600)

    tiny, huge = fit(2.0**-14), fit(2.0**14)
    assert_allclose(tiny.action_probabilities(states), huge.action_probabilities(states), atol=1e-3)
    assert (tiny.action_probabilities(states) * rewards).sum(axis=1).mean() > -1.02
    assert huge.current_temperature == pytest.approx(7 * 2.0**14 * rewards[s, a].std() / 2000**0.5)


def test_an_action_that_a_small_group_gets_a_tenth_of_the_time_is_learned():
    rng = np.random.default_rng(0)
    member = rng.random(10_000) < 0.1
    offer = rng.random(10_000) < np.where(member, 0.1, 0.5)
    table = {"member": member * 1.0, "offer": offer * 1, "r": 10.0 * (member & offer)}
    data = Dataset.from_table(table, observation=["member"], action="offer", reward="r")
    assert SoftDQN("MlpPolicy", data, seed=0).learn_offline(data, 600).action_probabilities(np.ones(1))[1] > 0.99
