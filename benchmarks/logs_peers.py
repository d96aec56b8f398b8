"""Runs in d3rlpy's own environment: it learns from the arrays of `logs.py`, then answers observations with actions."""

import json
import os
import sys
import time

import numpy as np

GRADIENT_STEPS = 50_000


def by_d3rlpy(method, arrays, seed):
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


def by_d3rlpy_in_a_box(method, arrays, seed):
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


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # d3rlpy prints as it trains.
    method, path, seed = sys.argv[1:]
    arrays = dict(np.load(path))
    learn = by_d3rlpy_in_a_box if "bounds" in arrays else by_d3rlpy
    act = learn(method, arrays, int(seed))
    for line in sys.stdin:
        print(act(np.array(json.loads(line), np.float32)).tolist(), file=answers, flush=True)


if __name__ == "__main__":
    main()
