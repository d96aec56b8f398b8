"""The function that every model file names."""

from typing import NoReturn


def refuse_other_class(algorithm: str) -> NoReturn:
    """Saved files name this function. SB3's ``load`` calls it in place of ``_setup_model``; ours never reads it."""
    raise ValueError(
        f"This file holds sb3_softrl's {algorithm}: open it with sb3_softrl.load(path). "
        "To give another algorithm its weights, use model.set_parameters(path)."
    )
