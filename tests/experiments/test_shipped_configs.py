import warnings

import pytest
from stable_baselines3.common.callbacks import BaseCallback

from sb3_softrl import load
from sb3_softrl.experiments import evaluate, train
from sb3_softrl.experiments.config.yaml_files import read_mapping
from sb3_softrl.plugins import get_algorithm

pytestmark = pytest.mark.slow

ALGORITHMS = ["reinforce", "soft_pg", "kl_ppo", "kl_trpo", "soft_dqn", "soft_ac", "soft_ql"]
BLOCKS = [
    (algo, env)
    for algo in ALGORITHMS
    for env in read_mapping(get_algorithm(algo).config)
    if env not in ("default", "atari")
]


class Enough(BaseException):
    pass


class StopEarly(BaseCallback):
    """The run keeps its budget, to which its schedules and some warnings refer."""

    def _on_step(self):
        if self.num_timesteps > (2200 if type(self.model).__name__ in ("SoftQL", "SoftAC") else 13_000):
            raise Enough
        return True


@pytest.mark.parametrize(("algo", "env"), BLOCKS)
def test_a_block_starts_without_a_warning(algo, env, tmp_path):
    with warnings.catch_warnings(record=True) as caught, pytest.raises(Enough):
        warnings.simplefilter("always")
        train(algo, env, log_folder=tmp_path, seed=0, eval_freq=-1, hyperparams={"callback": f"{__name__}.StopEarly"})
    assert [str(one.message) for one in caught if one.category.__name__ in ("UserWarning", "LearningWarning")] == []


@pytest.mark.parametrize(("algo", "steps"), [("soft_dqn", 20_000), ("kl_ppo", 20_000), ("kl_trpo", 80_000)])
@pytest.mark.filterwarnings("error::sb3_softrl.LearningWarning")
def test_the_default_block_reaches_a_goal_that_ends_the_episode(algo, steps, tmp_path):
    pytest.importorskip("minigrid")
    wrapper = {"env_wrapper": "minigrid.wrappers.ImgObsWrapper"}
    run = train(
        algo,
        "MiniGrid-Empty-5x5-v0",
        log_folder=tmp_path,
        seed=0,
        eval_freq=-1,
        n_timesteps=steps,
        hyperparams=wrapper,
    )
    assert evaluate(run.path, episodes=10).mean > 0.9


@pytest.mark.parametrize("algo", ["kl_ppo", "soft_dqn"])
def test_the_atari_block_starts_and_trains(algo, tmp_path):
    pytest.importorskip("ale_py")
    sooner = {"learning_starts": 900, "buffer_size": 2000} if algo == "soft_dqn" else {}
    run = train(
        algo, "PongNoFrameskip-v4", log_folder=tmp_path, seed=0, eval_freq=-1, n_timesteps=1024, hyperparams=sooner
    )
    model = load(run.model_path)
    assert model._n_updates and model.observation_space.shape == (4, 84, 84)
