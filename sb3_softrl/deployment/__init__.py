"""A whole agent as one PyTorch module, and as a file that runs without this package."""

__all__: list[str] = []
