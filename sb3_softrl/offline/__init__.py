"""Judging a policy from a dataset."""

__all__: list[str] = []
