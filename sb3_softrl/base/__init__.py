"""The bases."""

__all__: list[str] = []
