"""Errors, argument checks, schedules, spaces and other things that every layer needs."""

__all__: list[str] = []
