"""The features of a reward, and the linear map from their weights to the rewards."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sb3_softrl.tabular._checks import as_floats, check_finite
from sb3_softrl.tabular.mdp import TabularMDP


@dataclass(frozen=True, eq=False)
class Features:
    names: tuple[str, ...]
    tables: tuple[np.ndarray, ...] | None
    """Each is (S,) or (S, A). ``None`` is one indicator for each state."""

    @classmethod
    def read(cls, mdp: TabularMDP, features: Any) -> "Features":
        if features is None:
            return cls(tuple(f"state {state}" for state in range(mdp.n_states)), None)
        if hasattr(features, "items"):  # a dict or a DataFrame
            named = [(str(name), f"features[{name!r}]", one) for name, one in features.items()]
            if not named:
                raise ValueError("features must hold at least one feature")
            tables = [_checked(mdp, label, as_floats(label, one)[..., None])[..., 0] for _, label, one in named]
            return cls(tuple(name for name, _, _ in named), tuple(tables))
        table = _checked(mdp, "features", as_floats("features", features))
        return cls(tuple(f"feature {index}" for index in range(table.shape[-1])), tuple(np.moveaxis(table, -1, 0)))

    def changed(self, mdp: TabularMDP, features: Any) -> "Features":
        """A dict replaces the features that it names, and an array replaces all."""
        new = Features.read(mdp, features)
        if not hasattr(features, "items"):
            if len(new.names) != len(self.names):
                raise ValueError(f"features must hold the fit's {len(self.names)} features, got {len(new.names)}")
            return Features(self.names, new.tables)
        if unknown := [name for name in new.names if name not in self.names]:
            raise ValueError(f"the fit has no feature {unknown[0]!r}; it has {', '.join(map(repr, self.names[:10]))}")
        tables = dict(zip(self.names, self.tables or np.eye(mdp.n_states), strict=True))
        return Features(self.names, tuple((tables | dict(zip(new.names, new.tables or (), strict=True))).values()))

    def design(self, mdp: TabularMDP, gamma: float) -> Any:
        """(S·A, k), and sparse for the indicators. A terminal state's payment goes to the step that enters it."""
        own_state = sparse.kron(sparse.eye_array(mdp.n_states), np.ones((mdp.n_actions, 1)))
        live = np.repeat(~mdp.terminal, mdp.n_actions)[:, None]
        payments = sparse.csr_array((own_state + gamma * mdp.transitions * mdp.terminal) * live)
        if self.tables is None:
            return payments
        return np.column_stack([payments @ one if one.ndim == 1 else one.ravel() for one in self.tables]) * live


def _checked(mdp: TabularMDP, name: str, table: np.ndarray) -> np.ndarray:
    given = table.shape
    if table.ndim > 1 and len(table) == mdp.n_states - 1 and mdp.terminal[-1]:
        table = np.concatenate([table, np.zeros((1, *given[1:]))])
    if table.shape[:-1] not in (mdp.rewards.shape, (mdp.n_states,)) or not table.size:
        more, found = (", k", given) if name == "features" else ("", given[:-1])
        raise ValueError(
            f"{name} must have shape ({mdp.n_states}{more or ','}) or ({mdp.n_states}, {mdp.n_actions}{more}), "
            f"got {found}"
        )
    check_finite(name, table, ("state", "feature") if table.ndim == 2 else ("state", "action", "feature"))
    return table
