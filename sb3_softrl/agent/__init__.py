"""The module that a model acts by: its normaliser, its networks, their distribution of actions and its prior."""

__all__: list[str] = []
