"""A model's ``save`` and ``load``."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_softrl.base.model import EngineT, EnvArgument, SoftModel
from sb3_softrl.common.randomness import preserved_globals
from sb3_softrl.datasets.dataset import Dataset
from sb3_softrl.storage.archive import Archive, PathOrFile
from sb3_softrl.storage.loading import load_model, read_parameters
from sb3_softrl.storage.saving import save_model

SelfT = TypeVar("SelfT", bound="SavingModel")


class SavingModel(SoftModel[EngineT]):
    safe_classes: ClassVar[Sequence[type]] = ()
    """Classes that ``load(safe=True)`` may build for this algorithm, besides the stock ones and ``policy_aliases``."""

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
        state = {"_random_state": self._random.state(), "_saved_units": self._autoscaler.to_save()}
        state["_saved_normalizer"] = self._normalizer.to_save(self._vec_normalize_env)  # type: ignore[assignment]
        with preserved_globals(self.device):
            recipe = self._blueprint.recipe_for(self.policy, self._build_policy, self._rules)
        if recipe is None:
            warnings.warn(
                "model.policy is no longer what its class and arguments build, so load cannot restore it. To open this "
                "file, change a new model's policy in the same way, and call its set_parameters(path).",
                stacklevel=2,
            )
        state |= dict(zip(["policy_class", "policy_kwargs"], recipe or (), strict=False))  # type: ignore[arg-type]
        save_model(self, path, exclude or (), include or (), state)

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
        safe: bool = False,
        **kwargs: Any,
    ) -> SelfT:
        """Make a new model from a file.

        :param path: What ``save`` was given.
        :param env: An env to go on learning in. Predicting needs none.
        :param device: Where the model will run.
        :param custom_objects: Values to use in place of the saved attributes of these names, which are not read.
        :param print_system_info: Print the library versions of this process and of the file.
        :param force_reset: ``False`` goes on with the episodes in progress; ``env`` must then be the same object.
        :param safe: Unpickle nothing, import nothing that the file names and build nothing huge, or refuse the file.
        :param kwargs: New values for the constructor's arguments.
        """
        archive = Archive(path, safe)
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
            print("== SAVED MODEL SYSTEM INFO ==", (archive.read("system_info.txt") or b"").decode(), sep="\n")
        env = None if isinstance(env, Dataset) else env
        return load_model(cls, archive, env, device, custom_objects or {}, force_reset, safe, kwargs)

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load weights and optimizer state from a saved model, or from what ``get_parameters`` returned."""
        super().set_parameters(read_parameters(self, load_path_or_dict, device), exact_match, device)
