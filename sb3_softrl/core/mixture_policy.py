"""SoftQL's policies, at the path under which pickles and configs name them."""

from sb3_softrl.agent.mixture_policy import MixtureCnnPolicy, MixtureMultiInputPolicy, MixturePolicy

__all__ = ["MixtureCnnPolicy", "MixtureMultiInputPolicy", "MixturePolicy"]
