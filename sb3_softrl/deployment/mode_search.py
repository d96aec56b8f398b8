"""SoftQL's deterministic action, which is a climb up Q's gradient, as a module."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_softrl.agent import particles


class ModeSearch(nn.Module):
    """:func:`particles.mode` for a copy of a ``MixturePolicy``, which reads observations through ``inputs``."""

    points: th.Tensor
    steps: th.Tensor

    def __init__(self, inputs: nn.Module, policy: Any) -> None:
        super().__init__()
        del policy.critic_target
        self.inputs, self.policy = inputs, policy
        self.gradient: nn.Module | None = None
        self.register_buffer("points", particles.mode_points(policy.action_dim))
        self.register_buffer("steps", th.tensor(particles.MODE_STEPS))

    def forward(self, observations: PyTorchObs, masks: None) -> th.Tensor:
        inputs, critic = self.inputs(observations), self.policy.critic
        features = critic.features(inputs)
        proposal, _ = self.policy.propose(inputs, features)
        starts = proposal.transform(self.points.expand(features.shape[0], -1, -1))
        best, _ = particles.best_of(starts, critic.lowest(features, starts))

        def unfinished(done: th.Tensor, moved: th.Tensor, best: th.Tensor) -> th.Tensor:
            return moved & (done < particles.MODE_ROUNDS)

        def one_round(done: th.Tensor, moved: th.Tensor, best: th.Tensor) -> tuple[th.Tensor, ...]:
            slope = (
                particles.slope_of(critic, features, best) if self.gradient is None else self.gradient(features, best)
            )
            best, moved = particles.climb(critic, features, best, slope, self.steps)
            return done + 1, moved, best

        state: tuple[th.Tensor, ...] = th.zeros((), dtype=th.int64), th.ones((), dtype=th.bool), best
        if th.compiler.is_exporting():
            return th.while_loop(unfinished, one_round, state)[2][:, 0]
        while unfinished(*state):
            state = one_round(*state)
        return state[2][:, 0]

    def record_gradient(self) -> None:
        """Replace autograd, which ``torch.export`` cannot follow, by the operations that it runs."""
        critic = self.policy.critic
        # Equal sizes would be taken for one and the same, and a batch of one for a fixed size.
        size = critic.features_dim + self.policy.action_dim + 1
        simple_operations: Any = th.export.default_decompositions().materialize()
        record = make_fx(
            lambda features, actions: particles.slope_of(critic, features, actions),
            simple_operations,
            tracing_mode="symbolic",
            _allow_non_fake_inputs=True,
        )
        self.gradient = record(th.zeros(size, critic.features_dim), th.zeros(size, 1, self.policy.action_dim))
        self.gradient.graph.eliminate_dead_code()
        self.gradient.recompile()
