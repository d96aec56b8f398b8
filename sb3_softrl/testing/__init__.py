"""A kit for the authors of algorithms."""

from sb3_softrl.testing.checks import check_algorithm

__all__ = ["check_algorithm"]
