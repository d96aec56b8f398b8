"""The model file, and the normaliser that goes with it."""

__all__: list[str] = []
