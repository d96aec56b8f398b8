"""Losses, and the rules that adapt their coefficients."""

__all__: list[str] = []
