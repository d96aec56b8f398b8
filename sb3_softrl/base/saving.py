"""A model's ``save`` and ``load``."""

import copy
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.utils import get_system_info

from sb3_softrl.base.loading import load_model
from sb3_softrl.base.model import EnvArgument, SoftModel
from sb3_softrl.common.arguments import arguments_of, attribute_of
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.storage.archive import Archive, PathOrFile
from sb3_softrl.storage.missing import MissingFunction
from sb3_softrl.storage.networks import require_finite
from sb3_softrl.storage.saving import write_model

SelfT = TypeVar("SelfT", bound="SavingModel")


class SavingModel(SoftModel):
    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _size_limits(self) -> dict[str, int]:
        """The largest values that a file may give these arguments under ``safe=True``."""
        return {"n_envs": 10**5, "n_steps": 10**7, "batch_size": 10**7}

    def save(
        self, path: PathOrFile, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Save the model. Whatever goes wrong meanwhile, a file already at ``path`` stays whole.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Attributes to leave out.
        :param include: Attributes to keep that are left out by default, such as ``"env"``.
        """
        # Whatever is wrong, the weights are written: they may be all that there is of a long run.
        try:
            if self._assignments.changed(self):
                self._refresh()
        except (ValueError, TypeError) as error:
            warnings.warn(f"load will refuse this file unless it is given a better value: {error}", stacklevel=2)
        parts = {name: state for name, part in self._parts().items() if (state := part.state()) is not None}
        with preserved_globals(self.device):
            recipe = self._blueprint.recipe_for(self.policy, self._build_policy, self._rules)
        if recipe is None:
            warnings.warn(
                "model.policy is no longer what its class and arguments build, so load cannot restore it. To open this "
                "file, change a new model's policy in the same way, and call its set_parameters(path).",
                stacklevel=2,
            )
        state_dicts, tensor_names = self._get_torch_save_params()
        declared = {name: recursive_getattr(self, name) for name in (*state_dicts, *tensor_names)}
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        left_out |= {name.split(".")[0] for name in declared}
        attributes = vars(self) | dict(zip(["policy_class", "policy_kwargs"], recipe or (), strict=False))
        attributes = {name: value for name, value in attributes.items() if name not in left_out}
        require_finite(declared | attributes)
        write_model(
            path,
            type(self),
            attributes,
            arguments=set(map(attribute_of, arguments_of(type(self)))) - {"env"},
            schedules=self._rules.keys() - {"prior"},
            parts=parts,
            params=self.get_parameters(),
            tensors={name: declared[name] for name in tensor_names},
        )

    @classmethod
    def load(
        cls: type[SelfT],
        path: PathOrFile,
        env: EnvArgument = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        safe: bool = True,
        **kwargs: Any,
    ) -> SelfT:
        """Make a new model from a file.

        :param path: What ``save`` was given.
        :param env: An env to go on learning in. Predicting needs none.
        :param device: Where the model will run.
        :param custom_objects: Values to use in place of the saved attributes of these names, which are not read.
        :param print_system_info: Print the library versions of this process and of the file.
        :param force_reset: ``False`` goes on with the episodes in progress; ``env`` must then be the same object.
        :param safe: Run and import nothing on the file's word, and build nothing huge. ``False`` is for your own files.
        :param kwargs: New values for the constructor's arguments. And for a model that was trained under
            ``VecNormalize``, ``raw_observations``: whether ``predict`` is to normalise what it is given.
        """
        archive = Archive(path, safe)
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
            print("== SAVED MODEL SYSTEM INFO ==", (archive.read("system_info.txt") or b"").decode(), sep="\n")
        env = None if isinstance(env, Dataset) else env
        return load_model(cls, archive, env, device, custom_objects or {}, force_reset, kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a saved model, or from what ``get_parameters`` returned."""
        if isinstance(load_path_or_dict, dict):
            # An optimizer keeps the very tensors it is given, so two models would train each other's moments.
            params: Any = copy.deepcopy(load_path_or_dict)
        else:  # `load_state_dict` moves what belongs on the device. The rest may be float64, which MPS lacks.
            params = load_from_zip_file(load_path_or_dict, load_data=False, device="cpu")[1]
        if "actor.optimizer" in params.keys() - set(self._get_torch_save_params()[0]):
            raise ValueError(f"{type(self).__name__} cannot take SAC's or TD3's weights: its networks are not theirs")
        for name in params.keys() & set(self._get_torch_save_params()[0]):
            own, groups = recursive_getattr(self, name), params[name].get("param_groups")
            if groups and isinstance(own, th.optim.Optimizer) and _kind(groups) != _kind(own.param_groups):
                self._warn_once(
                    f"The source's optimizer is not {type(own).__name__} with the same parameter groups, so only its "
                    "weights are taken."
                )
                params[name] = own.state_dict()
        super().set_parameters(params, exact_match, device)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        for value in vars(self).values():
            if isinstance(value, MissingFunction):
                value.ask()
        return super()._setup_learn(*args, **kwargs)


def _kind(groups: list[dict[str, Any]]) -> tuple[set[str], list[int]]:
    """The settings that tell one kind of optimizer from another in any version of PyTorch, and its groups' sizes."""
    return groups[0].keys() & {"alpha", "betas", "dampening", "lr_decay", "rho"}, [len(one["params"]) for one in groups]
