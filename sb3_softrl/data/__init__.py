"""Stepping envs, and the buffers that keep the steps."""

__all__: list[str] = []
