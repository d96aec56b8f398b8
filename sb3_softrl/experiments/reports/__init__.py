"""Tables and pictures of runs."""

__all__: list[str] = []
