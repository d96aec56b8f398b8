"""A pytest plugin that puts our classes in place of SB3's, and keeps the tests that use them."""

import functools
import inspect
import re

import pytest
import stable_baselines3

import sb3_softrl

# A pattern for the test's id, the classes that it concerns, and how they differ by design.
LEFT_OUT = [
    ("test_eval_callback_logs_are_written", "SoftDQN", "its TensorBoard folder has its own name, not DQN's"),
    (r"n_step_replay.py::test_run", "SoftDQN", "n_steps is a tree backup over the plain buffer, not a sum of rewards"),
    ("test_save_load_no_target_params", "SoftDQN", "it never wrote the files of SB3 < 2.4 that this repairs"),
    ("test_save_load_env_cnn", "SoftPG REINFORCE", "it never wrote the files of SB3 < 1.7 that this repairs"),
    ("test_ppo_warnings", "KLPPO", "a batch of one is valid, and so is a short last minibatch"),
    ("test_save_load_(backward_compatible|clip_range_portable)", "KLPPO", "clip_range stays as it was given"),
    (r"test_policy_hint\[MlpPolicy", "KLPPO", "its MlpPolicy takes Dict observations"),
    ("test_dict_nested", "KLPPO", "it takes nested observations"),
    ("test_gae_computation", "REINFORCE", "it has Monte Carlo returns, and no gae_lambda"),
    ("test_set_env|test_eval_friendly_error", "REINFORCE", "it finishes its episode, so it overshoots the step count"),
    (r"test_action_spaces\[env2", "REINFORCE", "it needs episodes that end, and this env's never do"),
    (
        r"test_discrete\[env2",
        "SoftPG KLPPO",
        "it has its own generators, and this budget is enough only for lucky draws: A2C and PPO pass on 2 seeds of 10",
    ),
    ("test_identity|test_infinite_horizon", "REINFORCE", "it updates once per episode, a few times in this budget"),
]
# These tests hold only for SB3's default hyper-parameters, so the class is given those.
WITH_SB3S_DEFAULTS = "test_gae.py|test_identity.py|test_performance_her|test_save_load_policy|train_with_batch_norm"
WITH_SB3S_DEFAULTS += r"|test_state_dependent_noise\[|test_features_extractor_target_net"
_NOT_SOFT = {"temperature": 0.0, "kl_coef": 0.0, "kl_target": None, "autoscale": False}
_PEERS = {name: getattr(stable_baselines3, name) for name in ("A2C", "DQN", "PPO")}


def pytest_addoption(parser):
    parser.addoption("--swap", help="pairs such as DQN=SoftDQN, joined by commas")


def pytest_configure(config):
    pairs = (pair.split("=") for pair in config.getoption("swap").split(","))
    config.swapped = {theirs: getattr(sb3_softrl, ours) for theirs, ours in pairs}
    for theirs, ours in config.swapped.items():
        setattr(stable_baselines3, theirs, ours)


def classes_in(item, swapped):
    """Our classes among a test's parameters or, if it is given no algorithm, named in its body."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    algorithm = stable_baselines3.common.base_class.BaseAlgorithm
    used = [value for value in values if isinstance(value, type) and issubclass(value, algorithm)]
    used = used or [item.function.__globals__.get(name) for name in item.function.__code__.co_names]
    return {
        ours.__name__ for ours in swapped.values() for one in used if isinstance(one, type) and issubclass(one, ours)
    }


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if classes_in(item, config.swapped)]
    for item in items:
        for pattern, names, reason in LEFT_OUT:
            for name in classes_in(item, config.swapped) & set(names.split()):
                if re.search(pattern, item.nodeid):
                    item.add_marker(pytest.mark.skip(reason=f"{item.name}: {name} differs by design: {reason}"))


@pytest.fixture(autouse=True)
def adapt(request, monkeypatch):
    raises = pytest.raises

    def also_value_error(expected, *args, **kwargs):
        """Where SB3 asserts, our classes raise ValueError."""
        return raises(
            (expected, ValueError) if expected in (AssertionError, NotImplementedError) else expected, *args, **kwargs
        )

    monkeypatch.setattr(pytest, "raises", also_value_error)
    if re.search(WITH_SB3S_DEFAULTS, request.node.nodeid):
        for theirs, ours in request.config.swapped.items():
            defaults = {name: one.default for name, one in inspect.signature(_PEERS[theirs]).parameters.items()}
            shared = inspect.signature(ours).parameters.keys() - {"policy", "env"}
            chosen = {name: value for name, value in (defaults | _NOT_SOFT).items() if name in shared}
            monkeypatch.setattr(ours, "__init__", functools.partialmethod(ours.__init__, **chosen))
