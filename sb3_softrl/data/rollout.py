"""An on-policy rollout, and the actor that takes its steps and evaluates them afterwards."""

from typing import Any, NamedTuple

import numpy as np

from sb3_softrl.agent.actor_critic import ActorCriticAgent
from sb3_softrl.agent.priors import Prior
from sb3_softrl.agent.sequences import Sequences, observations_in, order_of, recalled
from sb3_softrl.common.arrays import as_numpy
from sb3_softrl.common.observations import Observations, as_batch, count_rows, map_arrays, select_rows
from sb3_softrl.data.collector import Record


class Rollout(NamedTuple):
    """T steps of N envs, as NumPy arrays whose first two axes are (T, N)."""

    observations: Observations
    """As the env gave them."""
    actions: np.ndarray
    """As the policy drew them: counted from 0, and neither clipped nor squashed."""
    masks: np.ndarray | None
    """True where both the env and the prior allow an action; ``None`` if they allow all."""
    rewards: np.ndarray
    """As the env gave them. The rollout buffer's also hold ``−τ·log(π/prior)``, and the value at a time limit."""
    episode_starts: np.ndarray
    """1 where a step is the first of its episode."""
    episode_ends: np.ndarray
    """True where it is the last."""
    terminated: np.ndarray
    """True where it is the last, and not by a time limit."""
    idle: np.ndarray | None
    """True where a ``VectorEnv`` only reset an env, so that the step is not learned from; ``None`` if it never did."""
    old_params: np.ndarray
    """The distribution that each action was drawn from: its logits, or its mean followed by log σ."""
    memory: np.ndarray | None = None
    """What a recurrent policy held before each step."""
    info: Any = {}  # noqa: RUF012
    """For each of the class's ``info_keys``, that number of each step's info."""


def flatten(arrays: Observations) -> Observations:
    """(T, N, ...) as (T·N, ...), without a copy."""
    return map_arrays(lambda array: array.reshape(-1, *array.shape[2:]), arrays)


def unflatten(arrays: Observations, n_envs: int) -> Observations:
    return map_arrays(lambda array: array.reshape(-1, n_envs, *array.shape[1:]), arrays)


class Actor:
    """Acts for a collector. It only draws actions: all else is computed for the whole rollout at once, if it can be.

    :param first_starts: Whether each env's next step starts an episode.
    :param memories: What the policy and its prior hold, if they are recurrent.
    """

    def __init__(
        self,
        agent: ActorCriticAgent,
        record: Record,
        first_starts: Any,
        memories: tuple[Any, Any],
        rng: np.random.Generator,
    ) -> None:
        self.record, self._first_starts, self._rng = record, first_starts, rng
        self._memories = list(memories)
        # Of each step, where the record does not tell: what was allowed, the inputs with their memory, and log prior.
        self._allowed: list[np.ndarray] = []
        self._inputs: list[Sequences] = []
        self._log_priors: list[Any] = []
        self._plain = type(prior := agent.prior) is Prior and not agent.memory_shape
        # The statistics move, so only at its own step can an observation be turned back into what a prior sees.
        self._prior_per_step = prior.memory_shape or (prior.reads_observations and agent.vec_normalizer is not None)
        self.follow(agent)

    def follow(self, agent: ActorCriticAgent) -> None:
        """Act by this agent from now on."""
        self.agent, self._to_env = agent, agent.family.to_env
        self._draw = agent.engine.sampler(self.record.rewards.shape[1], self._rng)

    def act(self, observations: Observations, masks: np.ndarray | None) -> tuple[np.ndarray, Any]:
        if self._plain:
            return (actions := self._draw(observations, masks)), self._to_env(actions)
        agent, step, inputs = self.agent, self.record.n_steps, observations
        if (allowed := agent.allowed(observations, masks)) is not None:
            self._allowed.append(allowed := np.broadcast_to(allowed, (count_rows(observations), allowed.shape[1])))
        if agent.memory_shape:
            self._inputs.append(inputs := self._recall(observations, 0, step))
        actions = self._draw(inputs, allowed)
        if agent.memory_shape:
            self._memories[0] = inputs.after
        if self._prior_per_step:
            shown = agent.for_prior(observations)
            shown = self._recall(shown, 1, step) if agent.prior.memory_shape else shown
            self._log_priors.append(agent.prior.log_density(agent.family, shown, allowed, actions))
            self._memories[1] = getattr(shown, "after", None)
        return actions, self._to_env(actions)

    def memories(self, step: int) -> list[Any]:
        """Before the next step. One that only reset an env was no part of the episode which follows."""
        idle = self.record.idle.get(step - 1)
        return [one if one is None or idle is None else recalled(one, idle, one.shape[1:]) for one in self._memories]

    def _recall(self, observations: Observations, which: int, step: int) -> Sequences:
        shape = (2, *self.agent.prior.memory_shape[1:]) if which else self.agent.memory_shape
        starts = self.record.ends[step - 1] if step else self._first_starts
        return Sequences(observations, recalled(self.memories(step)[which], starts, shape))

    @property
    def last_allowed(self) -> np.ndarray | None:
        """In the last step."""
        return self._allowed[-1] if self._allowed else self.record.masks[-2] if self.record.masks else None

    def tensor(self, name: str) -> Any:
        """SB3's ``obs_tensor``, ``values`` or ``log_probs`` of the last step."""
        engine, step = self.agent.engine, self.record.n_steps - 1
        inputs = self._inputs[step] if self._inputs else self.record.seen(step)
        if name == "obs_tensor":
            return map_arrays(engine.tensor, observations_in(inputs))
        if name == "values":
            return engine.tensor(engine.outputs("critic", inputs))
        params = self.agent.family.masked(engine.outputs("actor", inputs), self.last_allowed)
        return engine.tensor(engine.log_probs(params, self.record.actions[step]))

    # After the last step.

    def rollout(self) -> Rollout:
        """Without its ``old_params``."""
        record, n_steps = self.record, self.record.n_steps
        observations, rewards, ends, info = (
            select_rows(field, slice(n_steps))
            for field in (record.observations, record.rewards, record.ends, record.info)
        )
        terminated, idle = np.zeros(ends.shape, bool), np.zeros(ends.shape, bool) if record.idle else None
        for place, final in record.finals.items():
            terminated[place] = final.terminated
        for step, envs in record.idle.items():
            idle[step] = envs  # type: ignore[index]
        allowed = self._allowed or record.masks[:n_steps]
        actions, masks = (
            unflatten(np.concatenate(record.actions), ends.shape[1]),
            np.array(allowed) if allowed else None,
        )
        memory = np.array([one.memory for one in self._inputs]) if self._inputs else None
        starts = np.concatenate([np.asarray(self._first_starts)[None], ends[:-1]])
        return Rollout(observations, actions, masks, rewards, starts, ends, terminated, idle, actions, memory, info)

    def evaluate(self, rollout: Rollout) -> tuple[Rollout, np.ndarray, np.ndarray, np.ndarray]:
        """The rollout with its ``old_params``, each step's value and log-probability, and the values after the last."""
        engine, shape, inputs = self.agent.engine, rollout.rewards.shape, flatten(rollout.observations)
        last = self.record.seen(shape[0])
        if rollout.memory is not None:
            inputs = Sequences(inputs, flatten(rollout.memory), flatten(order_of(rollout.memory)))
            last = self._recall(last, 0, shape[0])
        params, values = map(as_numpy, engine.evaluate(["actor", "critic"], inputs))
        params = self.agent.family.masked(params, None if rollout.masks is None else flatten(rollout.masks))
        log_probs = engine.log_probs(params, flatten(rollout.actions)).reshape(shape)
        last_values = engine.outputs("critic", last)[:, 0]
        return rollout._replace(old_params=unflatten(params, shape[1])), values.reshape(shape), log_probs, last_values

    def log_priors(self, rollout: Rollout) -> np.ndarray | float:
        """Of each step's action."""
        agent, family = self.agent, self.agent.family
        if family.box and not family.squashed:
            raise ValueError("temperature > 0 needs a tanh-squashed policy, and model.policy is not one")
        if self._log_priors:
            return np.array(self._log_priors)
        masks = None if rollout.masks is None else flatten(rollout.masks)
        shown = agent.for_prior(flatten(rollout.observations))
        terms = agent.prior.log_density(family, shown, masks, flatten(rollout.actions))
        return terms.reshape(rollout.rewards.shape) if isinstance(terms, np.ndarray) else terms

    def add_final_values(self, rewards: np.ndarray, gamma: float) -> None:
        """At a time limit, the critic stands in for the rewards that would have followed."""
        cut = {at: one.observation for at, one in self.record.finals.items() if not one.terminated}
        if cut := {at: as_batch(observation) for at, observation in cut.items() if observation is not None}:
            inputs = map_arrays(lambda *rows: np.concatenate(rows), *cut.values())
            if self._inputs:
                inputs = Sequences(inputs, np.array([self._inputs[step].after[env] for step, env in cut]))
            rewards[tuple(zip(*cut, strict=True))] += gamma * self.agent.engine.outputs("critic", inputs)[:, 0]
