"""The engine that runs any policy, on any device, through PyTorch."""

__all__: list[str] = []
