"""Logs of past decisions, as arrays. Nothing here imports torch."""

__all__: list[str] = []
