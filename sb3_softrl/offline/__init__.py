"""Playing a policy into a dataset, and judging a policy from one."""

__all__: list[str] = []
