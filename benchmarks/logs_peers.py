"""Runs in a peer's own environment: it learns from the arrays of `logs.py`, then answers observations with actions."""

import json
import os
import sys
import time

import numpy as np

GRADIENT_STEPS, ENV_STEPS = 50_000, 20_000


def by_d3rlpy(method, arrays, name, seed):
    """Its defaults, but for standardised units and a rate, batch and target interval that suit this budget."""
    import d3rlpy
    from d3rlpy.preprocessing import StandardObservationScaler, StandardRewardScaler

    d3rlpy.seed(seed)
    columns = (arrays[key] for key in ("observations", "actions", "rewards", "terminals", "timeouts"))
    data = d3rlpy.dataset.MDPDataset(*columns, action_size=int(arrays["n_actions"]))
    common = {"observation_scaler": StandardObservationScaler(), "batch_size": 256, "learning_rate": 1e-3}
    common["encoder_factory"] = d3rlpy.models.VectorEncoderFactory([64, 64])
    if method == "BC":
        config = d3rlpy.algos.DiscreteBCConfig(**common)
    else:
        config = d3rlpy.algos.DiscreteCQLConfig(
            reward_scaler=StandardRewardScaler(), target_update_interval=250, **common
        )
    model, quiet = config.create(), d3rlpy.logging.NoopAdapterFactory()
    model.fit(
        data,
        n_steps=GRADIENT_STEPS // (10 if method == "BC" else 1),
        n_steps_per_epoch=1000,
        logger_adapter=quiet,
        show_progress=False,
    )
    return lambda observation: model.predict(observation[None])[0]


def by_d3rlpy_in_a_box(method, arrays, name, seed):
    """Its defaults, with the scaling of its own scripts for D4RL, for the given CPU seconds."""
    import d3rlpy
    from d3rlpy.preprocessing import MinMaxActionScaler, ReturnBasedRewardScaler, StandardObservationScaler

    d3rlpy.seed(seed)
    columns = (arrays[key] for key in ("observations", "actions", "rewards", "terminals", "timeouts"))
    data = d3rlpy.dataset.MDPDataset(*columns, action_space=d3rlpy.ActionSpace.CONTINUOUS)
    common = {"observation_scaler": StandardObservationScaler(), "action_scaler": MinMaxActionScaler(*arrays["bounds"])}
    if method == "IQL":
        model = d3rlpy.algos.IQLConfig(reward_scaler=ReturnBasedRewardScaler(multiplier=1000), **common).create()
    else:
        model = d3rlpy.algos.TD3PlusBCConfig(**common).create()
    quiet, start = d3rlpy.logging.NoopAdapterFactory(), None
    for _ in model.fitter(data, n_steps=10**7, n_steps_per_epoch=100, logger_adapter=quiet, show_progress=False):
        start = start or time.process_time()  # Its set-up and first steps are free.
        if time.process_time() - start > arrays["seconds"]:
            return lambda observation: model.predict(observation[None])[0]


def by_imitation(method, arrays, name, seed):
    import gymnasium as gym
    from imitation.algorithms import bc, sqil
    from imitation.data.types import Transitions
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.utils import set_random_seed

    set_random_seed(seed)
    observations, actions = arrays["observations"], arrays["actions"]
    data = Transitions(
        observations, actions, np.array([{}] * len(actions)), arrays["next_observations"], arrays["terminals"]
    )
    if method == "BC":
        both = {"observation_space": gym.spaces.Box(-np.inf, np.inf, observations.shape[1:])}
        both["action_space"] = gym.spaces.Discrete(int(arrays["n_actions"]))
        trainer = bc.BC(**both, demonstrations=data, rng=np.random.default_rng(seed))
        trainer.train(n_batches=3000, progress_bar=False)
    else:
        settings = {"seed": seed, "learning_starts": 1000, "learning_rate": 1e-3, "target_update_interval": 500}
        env = make_vec_env(name.replace("LunarLander-v3", "LunarLander-v2"), seed=seed)  # its Gymnasium's newest
        trainer = sqil.SQIL(venv=env, demonstrations=data, policy="MlpPolicy", rl_kwargs=settings)
        trainer.train(total_timesteps=ENV_STEPS)
    return lambda observation: trainer.policy.predict(observation, deterministic=True)[0]


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Both libraries print as they train.
    (library, method), path, name, seed = sys.argv[1].split(), *sys.argv[2:]
    arrays = dict(np.load(path))
    learn = by_imitation if library == "imitation" else by_d3rlpy_in_a_box if "bounds" in arrays else by_d3rlpy
    act = learn(method, arrays, name, int(seed))
    for line in sys.stdin:
        print(act(np.array(json.loads(line), np.float32)).tolist(), file=answers, flush=True)


if __name__ == "__main__":
    main()
