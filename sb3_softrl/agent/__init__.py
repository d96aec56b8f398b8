"""Action distributions, masks, priors and SoftQL's networks."""

__all__: list[str] = []
