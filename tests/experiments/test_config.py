import codecs
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3 import PPO

from sb3_softrl.experiments import ExperimentError, load_run, train
from sb3_softrl.experiments.config.environments import factories
from sb3_softrl.experiments.config.expressions import parse_expression, parse_option, to_objects
from sb3_softrl.experiments.config.hyperparameters import check_block, class_defaults, model_arguments
from sb3_softrl.experiments.config.keywords import Keywords
from sb3_softrl.experiments.config.yaml_files import MAX_BYTES, MAX_DEPTH, read_mapping, write_mapping
from sb3_softrl.experiments.config.zoo_envs import register_envs_without_velocity
from sb3_softrl.experiments.runs.options import RunOptions
from sb3_softrl.experiments.runs.training import plan_run
from sb3_softrl.plugins import get_algorithm
from tests.experiments.toys import MODULE
from tests.support import IMAGE, Noise

ZOO = Path(find_spec("rl_zoo3").origin).parent / "hyperparams"
OURS = ["reinforce", "soft_pg", "kl_ppo", "kl_trpo", "soft_dqn", "soft_ac", "soft_ql"]
CLEAN = """\
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 1000
  n_envs: 2
  normalize: true
  learning_rate: 0.001
  batch_size: 32
  normalize_advantage: false
  policy_kwargs: {net_arch: [16, 16], activation_fn: torch.nn.ReLU}
"""


@pytest.fixture
def resolve(tmp_path):
    def resolve(content, algo="kl_ppo", env="CartPole-v1", **options):
        path = tmp_path / "mine.yml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return plan_run(RunOptions(algo, env, conf_file=path, **options))[0].config

    return resolve


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)

    def __init__(self, action_space):
        self.action_space = action_space


def stand_in(config):
    """An env whose spaces fit a block, since most of the zoo's envs are not installed."""
    if config["policy"] != "CnnPolicy":
        return gym.make("Pendulum-v1" if config.get("use_sde") else "CartPole-v1")
    return Screen(gym.spaces.Box(-1, 1, (1,)) if config.get("use_sde") else gym.spaces.Discrete(2))


@pytest.mark.parametrize(
    ("theirs", "ours"), [("ppo", "kl_ppo"), ("a2c", "soft_pg"), ("dqn", "soft_dqn"), ("trpo", "kl_trpo")]
)
def test_every_block_of_the_zoo_builds_our_matching_class(theirs, ours):
    cls = get_algorithm(ours).cls
    blocks, expected = read_mapping(ZOO / f"{theirs}.yml"), yaml.safe_load((ZOO / f"{theirs}.yml").read_text())
    assert blocks.keys() == expected.keys()
    for name, block in blocks.items():
        config = check_block(block, cls)
        model = cls(env=stand_in(config), **model_arguments(config, cls))
        assert config["n_timesteps"] == int(expected[name]["n_timesteps"]), name
        for key in {"gamma", "n_steps", "ent_coef", "batch_size", "learning_rate"} & block.keys():
            assert getattr(model, key) == expected[name][key], (name, key)


@pytest.mark.parametrize("algo", ["a2c", "ars", "crossq", "ddpg", "dqn", "ppo", "qrdqn", "sac", "td3", "tqc", "trpo"])
def test_the_zoos_files_pass_the_checks_of_their_own_classes(algo):
    cls = get_algorithm(algo).cls
    for name, block in read_mapping(ZOO / f"{algo}.yml").items():
        assert check_block(block, cls).keys() == block.keys(), name


def test_the_zoos_atari_wrapper_and_block_are_found(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Pong-v4", "ale_py.env:AtariEnv")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    config = plan_run(RunOptions("kl_ppo", spec.id, conf_file=ZOO / "ppo.yml"))[0].config
    assert (config["policy"], config["frame_stack"]) == ("CnnPolicy", 4)
    assert [factory.func.__name__ for factory in factories(config, "env_wrapper")] == ["AtariWrapper"]


@pytest.mark.parametrize("algo", OURS)
def test_shipped_configs_build_and_read_the_same_in_the_zoos_parser(algo):
    register_envs_without_velocity()
    spec = get_algorithm(algo)
    blocks = read_mapping(spec.config)
    assert blocks == yaml.safe_load(spec.config.read_text())
    assert "default" in blocks
    for name, block in blocks.items():
        default = "Pendulum-v1" if algo in ("soft_ac", "soft_ql") else "CartPole-v1"
        env = Noise(IMAGE) if name == "atari" else gym.make(default if name == "default" else name)
        config = check_block(block, spec.cls)
        assert {"policy", "n_timesteps"} <= config.keys(), "rl_zoo3 needs both"
        assert spec.cls(env=env, **model_arguments(config, spec.cls, env.action_space)).policy is not None


@pytest.mark.parametrize(
    ("algo", "peer"),
    {"kl_ppo": "ppo", "kl_trpo": "trpo", "soft_pg": "a2c", "soft_dqn": "dqn", "soft_ql": "sac"}.items(),
)
def test_shipped_budgets_are_at_most_the_zoos(algo, peer):
    def budgets(path):  # by task, whatever its version
        blocks = read_mapping(path).items()
        return {name.rpartition("-v")[0]: float(block["n_timesteps"]) for name, block in blocks if "-v" in name}

    ours, theirs = budgets(get_algorithm(algo).config), budgets(ZOO / f"{peer}.yml")
    shared = ours.keys() & theirs.keys()
    assert shared and not [task for task in shared if ours[task] > theirs[task]]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  # é\n\n"),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace("\n", "\t# note\n\t# note\n \t\n").replace(": ", ":\t"),
        "rate: &rate 0.001\nwidths: [&w 16]\n" + CLEAN.replace("0.001", "*rate").replace("16, 16", "*w, *w"),
        CLEAN + "not_in_use: {gamma: 0.5}\nOther-v0:\n",
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", '"0.001"'),
        CLEAN.replace("0.001", "'1e-3'"),
        CLEAN.replace("1000", "!!float 1e3"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("1000", '"1e3"'),
        CLEAN.replace("32", '"32"').replace("[16, 16]", "['16', '16']").replace("n_envs: 2", "n_envs: '2'"),
        CLEAN.replace("true", "yes").replace("false", "'False'"),
        CLEAN.replace(
            "{net_arch: [16, 16], activation_fn: torch.nn.ReLU}", "dict(net_arch=[16]*2, activation_fn=nn.ReLU)"
        ),
        "base: &base\n  batch_size: 32\n  n_envs: 7\n" + CLEAN.replace("batch_size: 32", "<<: *base"),
        CLEAN.removeprefix("CartPole-v1:\n"),
    ],
    ids=lambda content: "",
)
def test_other_spellings_give_the_same_config(resolve, content):
    config = resolve(content)
    assert repr(sorted(config.items())) == repr(sorted(resolve(CLEAN).items()))
    assert (config["learning_rate"], config["n_timesteps"], config["normalize_advantage"]) == (0.001, 1000, False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("learning_rate", "learning_rte"), "'learning_rte'; did you mean 'learning_rate'"),
        (CLEAN.replace("n_envs", "n_env"), "'n_env'; did you mean 'n_envs'"),
        (CLEAN.replace("net_arch", "net_arc"), "'net_arc'; did you mean 'net_arch'"),
        (CLEAN.replace("ReLU", "Relu"), "'Relu'; did you mean 'ReLU'"),
        (CLEAN.replace("MlpPolicy", "MLPPolicy"), "did you mean 'MlpPolicy'"),
        (CLEAN.replace("CartPole", "cartpole") + "default: {}", "'cartpole-v1'.*did you mean 'CartPole-v1'"),
        (CLEAN.replace("CartPole-v1", "CartPol-v1") + "default: {}", "'CartPol-v1'.*did you mean 'CartPole-v1'"),
        (CLEAN.replace("CartPole-v1", "Acrobot-v1"), "no block for CartPole-v1 and no 'default'"),
        (CLEAN + "  n_envs: 4\n", "duplicate key 'n_envs' on lines 4 and 10"),
        (CLEAN + CLEAN, "duplicate key 'CartPole-v1'"),
        ("a: &a {gamma: 0.5}\n" + CLEAN + "  <<: *a\n  n_envs: 4\n", "duplicate key 'n_envs'"),
        (CLEAN.replace("0.001", "cos_0.01"), "learning_rate: unknown schedule 'cos_0.01'"),
        (CLEAN + "  temperature: cos_0.01\n", "temperature: unknown schedule 'cos_0.01'"),
        (CLEAN.replace("0.001", "0,001"), "learning_rate.*'0,001'"),
        (CLEAN.replace("32", "many"), "batch_size must be a whole number, got 'many'"),
        (CLEAN.replace("1000", "0"), "n_timesteps must be a whole number of at least 1"),
        (CLEAN.replace("true", "{norm_ob: true}"), "did you mean 'norm_obs'"),
        (CLEAN + "  gamma: 1.5\n", "gamma must be"),
        (CLEAN + "  seed: 3\n", "pass --seed"),
        (CLEAN + "  env_kwargs: {sutton_barto_rewards: true}\n", "did you mean 'sutton_barto_reward'"),
        (CLEAN + "  env_wrapper: gymnasium.wrappers.TimeLimt\n", "did you mean 'TimeLimit'"),
        (CLEAN + "  env_wrapper: sb3_softrl.envs.InfoActionMask\n", "info has no 'action_mask'"),
        (CLEAN + "  callback: collections.OrderedDict\n", "callback"),
        (CLEAN + "  prior: unifrom\n", "prior must be 'uniform'.*unifrom does not exist"),
        (CLEAN.replace("  n_envs", "\tn_envs"), "line 4: not valid YAML"),
        (CLEAN + "  gamma: !!python/object/apply:os.getcwd []\n", "line 10: not valid YAML"),
        (CLEAN + "gamma: 0.5\n", "'gamma' stands beside the block 'CartPole-v1'"),
        (CLEAN + "gama: 0.5\n", "'gama' is in no block; indent it, as 'gamma'"),
        (CLEAN + "net_arch: [8]\n", "'net_arch' is in no block"),
        (CLEAN + "net_arch:\n  pi: [8]\n", "'net_arch' is in no block"),
        (CLEAN + "  env_kwargs: {render_mode: off}\n", "render_mode takes text, got False; put .* in quotes"),
        (CLEAN + "  frame_stack: 1e9\n", "frame_stack is 1,000,000,000, above the limit"),
        (CLEAN.replace("n_envs: 2", "n_envs: 1e9"), "n_envs is 1,000,000,000, above the limit"),
        (CLEAN.replace("0.001", "lin_1e999"), "must follow 'lin_'"),
        ("CartPole-v1:\n\xa0\xa0gamma: 0.5\n", "line 2: the file has no-break spaces"),
        (CLEAN.replace("n_envs: ", "n_envs:\xa0"), "no-break spaces"),
        ("", "empty"),
        ("- a\n- b\n", "key: value"),
        pytest.param(CLEAN + "#" * MAX_BYTES, "larger than the limit of 256 KiB", id="size"),
        pytest.param("a: " + "[" * 50_000, f"nested more than {MAX_DEPTH}", id="depth"),
        pytest.param("a: &a [*a]", "an alias stands inside its own anchor", id="cycle"),
        pytest.param(
            "k0: &k0 1\n" + "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 9}]\n" for i in range(12)),
            "more than 100,000 values",
            id="aliases",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value[:30],
)
def test_a_mistake_names_the_file_and_the_cause_and_leaves_no_run(tmp_path, content, message):
    (tmp_path / "mine.yml").write_text(content, encoding="utf-8")
    with pytest.raises(ExperimentError, match=rf"mine\.yml.*{message}"):
        train("kl_ppo", "CartPole-v1", conf_file=tmp_path / "mine.yml", log_folder=tmp_path)
    assert not list(tmp_path.glob("kl_ppo/*"))


def test_unquoted_yes_no_on_and_off_are_booleans_at_any_depth_as_in_the_zoo(resolve):
    arguments = """{a: no, b: [Off, {c: YES}], d: 'no', e: "on", y: n, f: !!str off, g: none}"""
    config = resolve(CLEAN + f"  env_kwargs: {arguments}\n")
    expected = {"a": False, "b": [False, {"c": True}], "d": "no", "e": "on", "y": "n", "f": "off", "g": "none"}
    assert config["env_kwargs"] == expected == yaml.safe_load(arguments)


def test_the_rest_of_yaml_1_1_is_not_taken_over(resolve):
    config = resolve(CLEAN + "  env_kwargs: {on: 1:30, no: 010, n: 1e-3}\n")
    assert config["env_kwargs"] == {"on": "1:30", "no": 10, "n": 0.001}


def test_quoted_text_stays_text_for_an_argument_that_takes_either():
    def make(either: bool | str = True, switch: bool = True): ...

    assert Keywords.of(make).fit({"either": "no", "switch": "no"}) == {"either": "no", "switch": False}


class Closed(PPO):
    def __init__(
        self,
        policy,
        env,
        *,
        gamma: float = 0.9,
        n_steps: int = 8,
        n_epochs: int = 3,
        device="cpu",
        _init_setup_model=True,
    ):
        super().__init__(
            policy,
            env,
            gamma=gamma,
            n_steps=n_steps,
            batch_size=2,
            n_epochs=n_epochs,
            _init_setup_model=_init_setup_model,
        )


class Plugin(Closed):
    def __init__(self, policy, env, *, beta=1.0, **kwargs):
        kwargs.setdefault("n_steps", 4)
        super().__init__(policy, env, n_epochs=1, **kwargs)


def test_a_plugins_kwargs_are_followed_into_its_base():
    assert check_block({"beta": 2, "gamma": "0.5"}, Plugin) == {"beta": 2, "gamma": 0.5}
    with pytest.raises(ExperimentError, match="unknown key 'clip_range'"):
        check_block({"clip_range": 0.1}, Plugin)
    config = class_defaults(Plugin)
    assert [config[key] for key in ("beta", "gamma", "n_steps", "n_epochs")] == [1.0, 0.9, 4, 1], "those in effect"
    model = Plugin(env="CartPole-v1", **model_arguments({**config, "n_steps": 8}, Plugin))
    assert (model.gamma, model.n_steps, model.n_epochs) == (0.9, 8, 1)


def test_an_env_may_keep_some_of_its_kwargs():
    class Windy(CartPoleEnv):
        def __init__(self, **kwargs):
            self.wind = kwargs.pop("wind")
            super().__init__(**kwargs)

    assert Keywords.of(Windy).fit({"wind": 3}) == {"wind": 3}


def test_falling_back_to_default_is_announced(resolve, caplog):
    assert resolve("CartPole-v0: {gamma: 0.1}\ndefault: {gamma: 0.5}")["gamma"] == 0.5
    assert "no block for CartPole-v1 (it has CartPole-v0): using 'default'" in caplog.text
    caplog.clear()
    resolve(CLEAN)
    assert not caplog.text


def test_overrides_win_and_env_kwargs_merge(resolve):
    content = CLEAN + "  env_kwargs: {a: 1, b: 2}\n"
    config = resolve(content, hyperparams={"batch_size": 8, "n_timesteps": 5}, env_kwargs={"b": 3}, n_timesteps=7)
    assert (config["batch_size"], config["n_timesteps"], config["env_kwargs"]) == (8, 7, {"a": 1, "b": 3})


def test_a_folder_of_configs_gives_each_algorithm_its_file():
    assert plan_run(RunOptions("dqn", "CartPole-v1", conf_file=ZOO))[0].config["train_freq"] == 256


def test_lin_is_a_linear_schedule_for_sb3s_classes_too(resolve):
    cls = get_algorithm("ppo").cls
    schedule = model_arguments(resolve(CLEAN.replace("0.001", "lin_0.02"), "ppo"), cls)["learning_rate"]
    assert [schedule(left) for left in (1.0, 0.25, 0.0)] == pytest.approx([0.02, 0.005, 0.0])


def test_expressions_give_what_python_would():
    text = "dict(activation_fn=nn.ReLU, net_arch=dict(pi=[64] * 2, vf=(8,)), log_std_init=-2.5, a={'b': None})"
    assert to_objects(parse_expression(text)) == eval(text, {"nn": th.nn})


@pytest.mark.parametrize("text", ["open('ran', 'w')", "dict(a=open('ran', 'w'))", "[x for x in (1,)]", "9**9**9"])
def test_code_in_an_expression_is_refused_and_not_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ExperimentError, match="is code"):
        parse_expression(text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("true", True),
        ("no", False),
        ("dict(a=OFF)", {"a": False}),
        ("'no'", "no"),
        ("None", None),
        ("8x8", "8x8"),
        ("'5'", "5"),
        ("runs/a.zip", "runs/a.zip"),
    ],
)
def test_command_line_values(text, value):
    assert parse_option(text) == value


def test_written_files_read_back_the_same_in_both_parsers(tmp_path):
    data = {"rate": 1e-5, "word": "no", "number": "1e3", "pair": (1, "step"), "path": "a: #b", "date": "2020-01-01"}
    write_mapping(tmp_path / "a.yml", data)
    assert read_mapping(tmp_path / "a.yml") == data == yaml.full_load((tmp_path / "a.yml").read_text())


def test_every_env_key_takes_effect(tmp_path, notes):
    (tmp_path / "all.yml").write_text(f"""
Pay-v0:
  n_timesteps: 60
  n_steps: 10
  batch_size: 10
  n_envs: 3
  env_kwargs: {{pay: 2}}
  env_wrapper:
    - {MODULE}.Scale:
        factor: 10
  vec_env_wrapper:
    - stable_baselines3.common.vec_env.VecFrameStack:
        n_stack: 2
  frame_stack: 2
  normalize: "dict(norm_obs=True, clip_obs=1e9)"
  monitor_kwargs: dict(info_keywords=('total',))
  callback: {MODULE}.Spy
  policy_kwargs: "dict(activation_fn=nn.ELU)"
""")
    run = train("kl_ppo", "Pay-v0", conf_file=tmp_path / "all.yml", log_folder=tmp_path, seed=0)
    assert [note["step"] for note in notes] == [0, 60]
    first_episode = (run.path / "2.monitor.csv").read_text().splitlines()[2].split(",")
    assert (float(first_episode[0]), first_episode[3]) == (10, "5")
    model, env = load_run(run.path)
    assert model.policy.activation_fn is th.nn.ELU
    assert env.reset().shape == (1, 4)
    env.step([0])
    env.step([0])
    assert env.get_original_obs().tolist() == [[10, 20]]


def test_a_block_may_name_its_env_with_the_module_as_the_command_line_does(resolve):
    assert resolve("default: {gamma: 0.1}\nmine:CartPole-v1:\n  gamma: 0.5\n")["gamma"] == 0.5
