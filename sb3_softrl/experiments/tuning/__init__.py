"""Search for a better config."""

__all__: list[str] = []
