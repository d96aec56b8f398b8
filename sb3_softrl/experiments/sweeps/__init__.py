"""Many runs, on this machine or on a cluster."""

__all__: list[str] = []
