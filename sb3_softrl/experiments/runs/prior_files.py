"""Load the model or the table that a config's ``prior`` names."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_softrl.experiments.errors import ExperimentError, blame
from sb3_softrl.experiments.runs.restoring import find_model, load_model, names_its_class, normalizer_of
from sb3_softrl.experiments.runs.stock_models import stock_algorithm

_FORMS = "prior must be 'uniform', probabilities, a .npy file of them, a module.function, a saved model or a run folder"


def load_prior(path: Path, env: VecEnv, device: str, safe: bool) -> BaseAlgorithm | np.ndarray:
    if path.suffix == ".npy":
        with blame(f"prior: {path}", OSError, ValueError, EOFError):
            return np.load(path)
    with blame(_FORMS):
        saved = find_model(path)
    with blame("prior"):
        if not names_its_class(saved):
            saved = replace(saved, algo=stock_algorithm(saved.path))
            if saved.algo is None:
                raise ExperimentError(f"{saved.path} holds none of SB3's PPO, A2C, TRPO, MaskablePPO and DQN")
        prior = load_model(saved, device, safe)
        # SB3's own classes don't keep their normaliser, and a prior must see observations as it did in training.
        if not getattr(prior, "has_normalizer", False) and (normalize := normalizer_of(saved, prior, False, safe)):
            prior._vec_normalize_env = unwrap_vec_normalize(normalize(env))
    return prior
