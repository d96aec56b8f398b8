"""The Monte Carlo policy gradient (Williams 1992)."""

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_softrl.agent.priors import PriorArgument
from sb3_softrl.base import Rollout, SoftOnPolicyAlgorithm
from sb3_softrl.base.model import EnvArgument
from sb3_softrl.base.on_policy import with_rms_prop
from sb3_softrl.common.arguments import FINITE, NON_NEGATIVE, POSITIVE, flag, integer, one_of, schedulable
from sb3_softrl.common.mismatches import check_finite
from sb3_softrl.common.observations import map_arrays
from sb3_softrl.common.schedules import Schedulable
from sb3_softrl.data.sources import checked_statistics
from sb3_softrl.estimators.returns import discounted_sums, other_episode_means
from sb3_softrl.objectives.policy_gradient import Surrogate

__all__ = ["REINFORCE"]


class EndlessEpisodeError(ValueError, RuntimeError):
    """An episode has outlasted ``max_episode_steps``."""


class REINFORCE(SoftOnPolicyAlgorithm):
    """Follows ``Σₙ Σₜ (Gₜ − bₜ)·∇log π(aₜ|sₜ)`` over whole episodes of the current policy.

    It takes the arguments of SB3's A2C, except ``gae_lambda``, and these. An env that has made ``n_steps`` steps
    finishes its episode before the update.

    :param learning_rate: By default it falls in a line from 5e-3 to a twentieth of that, over at least 100,000 steps.
    :param baseline: ``"value"`` for a learned V(s), ``"mean"`` for the mean return of other episodes, or ``"none"``.
    :param returns: ``"to_go"`` for the discounted rewards from each step on, ``"episode"`` for the episode's total.
    :param n_critic_updates: Further steps for V(s) alone after each update, so that it keeps up with the policy.
    :param max_episode_steps: A longer episode stops the run with an error, before it can use up the memory.
    :param temperature: τ: the reward becomes ``r − τ·log(π/prior)``. A number, a schedule or ``"lin_0.1"``.
    :param prior: ``None`` for plain entropy, ``"uniform"``, a vector or table of probabilities, a function or a model.
    :param limits: For keys of the env's ``info``: the most that an episode's sum may be, on average.
    :param engine: ``"auto"``, ``"numpy"`` or ``"autograd"``.
    :param autoscale: Measure the env's units, and learn in standard ones.
    """

    _default_rate = 5e-3
    _rules = SoftOnPolicyAlgorithm._rules | {
        "ent_coef": schedulable(FINITE),
        "normalize_advantage": flag,
        "rms_prop_eps": POSITIVE,
        "use_rms_prop": flag,
        "vf_coef": NON_NEGATIVE,
        "baseline": one_of("value", "mean", "none"),
        "max_episode_steps": integer(1),
        "n_critic_updates": integer(0),
        "returns": one_of("to_go", "episode"),
    }
    _built_into = SoftOnPolicyAlgorithm._built_into | dict.fromkeys(["use_rms_prop", "rms_prop_eps"], "policy")
    _tied_to_weights = ("policy_kwargs", "use_rms_prop")

    baseline: str
    returns: str
    n_critic_updates: int
    max_episode_steps: int

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: EnvArgument,
        learning_rate: Schedulable | None = None,
        n_steps: int = 400,
        gamma: float = 0.99,
        ent_coef: Schedulable = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = False,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        baseline: str = "value",
        returns: str = "to_go",
        n_critic_updates: int = 10,
        max_episode_steps: int = 30_000,
        temperature: Schedulable = 0.0,
        prior: PriorArgument = None,
        limits: dict[str, float] | None = None,
        engine: str = "auto",
        autoscale: bool = True,
    ) -> None:
        if use_rms_prop:
            policy_kwargs = with_rms_prop(policy_kwargs, rms_prop_eps)
        super().__init__(**self._keep_own(locals()), gae_lambda=1.0, batch_size=None, n_epochs=None)

    def _check_combinations(self) -> None:
        super()._check_combinations()
        if self.baseline == "value" and self.returns == "episode":
            raise ValueError(
                "baseline='value' predicts the rewards to go, so it does not fit returns='episode'; "
                "use baseline='mean' or 'none'"
            )

    def _objective(self) -> Surrogate:
        return Surrogate(
            entropy_weight=self.scheduled_value("ent_coef"),
            value_weight=self.vf_coef if self.baseline == "value" else 0.0,
            # The number of steps or episodes depends on the actions: dividing by it would bias the gradient.
            divisor=self.n_steps * self.n_envs,
            max_grad_norm=self.max_grad_norm,
        )

    def train(self) -> None:
        """Take one gradient step on the collected episodes."""
        used = None
        if self.n_envs > 1 and self.last_rollout is not None:
            last = [ends[-1] for ends in self._boundaries(self.last_rollout)]
            used = np.arange(len(self.last_rollout.rewards))[:, None] < last
        batch, objective = self._begin_update(used), self._objective()
        loss = self._descend(objective, batch)
        for _ in range(self.n_critic_updates if objective.value_weight else 0):
            self._fit_critic(batch)
        self._n_updates += 1
        self._end_update(batch, [loss] if loss else [])

    def _estimate_advantages(self, rollout: Rollout, buffer: RolloutBuffer, last_values: np.ndarray) -> None:
        """Write ``Gₜ`` and ``Gₜ − bₜ`` into the buffer."""
        episodes = [[np.s_[a:b, env] for a, b in pairwise(ends)] for env, ends in enumerate(self._boundaries(rollout))]
        if self.returns == "to_go":
            buffer.returns[:] = discounted_sums(buffer.rewards, np.where(rollout.episode_ends, 0.0, self.gamma))
        else:
            for steps in chain(*episodes):
                buffer.returns[steps] = buffer.rewards[steps].sum(dtype=np.float64)
        buffer.advantages[:] = buffer.returns
        if self.baseline == "value":
            buffer.advantages -= buffer.values
        elif self.baseline == "mean":
            # An episode's total is one number, where its rewards to go are one per step.
            length = None if self.returns == "to_go" else 1
            means = other_episode_means([[buffer.returns[steps][:length] for steps in own] for own in episodes])
            for steps, mean in zip(chain(*episodes), chain(*means), strict=True):
                buffer.advantages[steps] -= mean

    # Collecting whole episodes.

    @property
    def _bootstraps(self) -> bool:
        return self.baseline == "value"

    def _suffices(self, ends: list[int]) -> bool:
        """Whether an env is done, given the steps before which its episodes end, after a leading 0.

        Every episode that begins within ``n_steps`` is kept whole. Dropping unfinished ones would favour short ones.
        """
        return ends[-1] >= self.n_steps and len(ends) > (2 if self.baseline == "mean" and self.n_envs == 1 else 1)

    def _boundaries(self, rollout: Rollout) -> list[list[int]]:
        """For each env, the bounds of the episodes that count. It took any later steps only to wait for the others."""
        boundaries = [[0] for _ in range(self.n_envs)]
        for step, env in np.argwhere(rollout.episode_ends).tolist():
            if not self._suffices(boundaries[env]):
                boundaries[env].append(step + 1)
        return boundaries

    def _start_rollout(self, env: VecEnv, n_steps: int) -> Callable[[int, Sequence[int]], bool]:
        if not np.all(self._last_episode_starts):
            with checked_statistics(self._vec_normalize_env):
                self._last_obs = map_arrays(np.array, env.reset())
            self._prices.forget_running()
            self._last_episode_starts = np.ones(env.num_envs, dtype=bool)
            check_finite("observation", self._last_obs)
        unfinished = {index: [0] for index in range(env.num_envs)}

        def is_complete(length: int, ended: Sequence[int]) -> bool:
            for index, ends in list(unfinished.items()):
                if index in ended:
                    ends.append(length)
                    if self._suffices(ends):
                        del unfinished[index]
                elif length - ends[-1] >= self.max_episode_steps:
                    raise EndlessEpisodeError(
                        f"An episode of env {index} has not ended after max_episode_steps={self.max_episode_steps}. "
                        "REINFORCE needs whole episodes: wrap the env in gymnasium.wrappers.TimeLimit, "
                        "or raise max_episode_steps."
                    )
            return not unfinished

        return is_complete
