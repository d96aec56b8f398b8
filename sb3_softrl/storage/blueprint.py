"""Making sure that ``load`` will build the policy that ``save`` takes the weights from."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from sb3_softrl.common.arguments import copy_kwargs

# The model supplies these to the policy's constructor.
_SUPPLIED = ("observation_space", "action_space", "lr_schedule", "use_sde")


def _structure(policy: Any) -> tuple[Any, ...]:
    """What must agree, if the same weights are to give the same actions."""
    return (
        [(name, type(module)) for name, module in policy.named_modules(remove_duplicate=False)],
        {name: tensor.shape for name, tensor in policy.state_dict().items()},
        [getattr(policy, name, None) for name in ("normalize_images", "squash_output", "share_features_extractor")],
    )


class Blueprint:
    """The class and the arguments that a model's policy was built from. A user may since have changed either side."""

    def __init__(self, policy: Any, policy_class: type, policy_kwargs: dict[str, Any]) -> None:
        self._recipe = policy_class, copy_kwargs("policy_kwargs", policy_kwargs)
        self._structure = _structure(policy)

    def recipe_for(
        self, policy: Any, build: Callable[[type, dict[str, Any]], Any], of_the_model: Collection[str]
    ) -> tuple[type, dict[str, Any]] | None:
        """A class and arguments from which ``build`` makes a network like ``policy``, if any are known.

        :param of_the_model: Arguments that the policy gets from the model, and not through ``policy_kwargs``.
        """
        structure = _structure(policy)
        if structure == self._structure:
            return self._recipe
        with suppress(Exception):  # Any class may refuse its own account of its arguments.
            kwargs = policy._get_constructor_parameters()
            left_out = {*_SUPPLIED, *of_the_model, *(() if kwargs.get("use_sde") else ["squash_output"])}
            kwargs = {name: value for name, value in kwargs.items() if name not in left_out}
            if hasattr(policy, "share_features_extractor") and not policy.share_features_extractor:
                kwargs["share_features_extractor"] = False  # SB3's account leaves it out.
            if _structure(build(type(policy), kwargs)) == structure:
                return type(policy), kwargs
        return None
