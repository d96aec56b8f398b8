"""A two-player PettingZoo game as a Gymnasium env."""

import inspect
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

__all__ = ["SelfPlay"]

# Left to itself, a model soon plays the same few openings, and never learns the answers to the others. So while it
# learns, this share of the games opens with this mean number of random moves.
_RANDOM_SHARE, _RANDOM_MOVES = 0.8, 2.0
# Secrets are looked for in this many of those positions.
_MOST_POSITIONS = 2000


class SelfPlay(gym.Env):
    """Each episode is one game from a random seat. A step is a move, with the rewards up to that seat's next.

    The observation is the game's ``"observation"``, and ``action_masks()`` is its ``"action_mask"``.

    :param env: A PettingZoo AEC env with two players, who have the same spaces.
    :param opponent: Who plays the other seat. By default it is the model that learns in this env. Otherwise it is a
        model, ``"random"``, or a function from the game's own observation to an action. Models sample their moves.
    """

    def __init__(self, env: Any, opponent: Any = None) -> None:
        if not hasattr(env, "agent_iter") or isinstance(env, type):
            raise TypeError(f"SelfPlay takes a PettingZoo AEC env, as in tictactoe_v3.env(), got {env!r}")
        if len(seats := env.possible_agents) != 2:
            raise ValueError(f"SelfPlay takes a game of two players, got {seats}")
        if not (opponent in (None, "random") or callable(opponent) or hasattr(opponent, "predict")):
            raise TypeError(f"opponent must be None, 'random', a model or a function, got {opponent!r}")
        own, other = ((env.observation_space(seat), env.action_space(seat)) for seat in seats)
        if own != other:
            raise ValueError(f"One model plays both seats, so they need the same spaces, got {own} and {other}")
        self.game, self.opponent = env, opponent
        space, self.action_space = own
        self._wrapped = isinstance(space, spaces.Dict) and space.keys() - {"action_mask"} == {"observation"}
        self.observation_space = space["observation"] if self._wrapped else space
        self.metadata, self.render_mode = env.metadata, getattr(env, "render_mode", None)
        self._learner: Any = None
        self._earned = 0.0
        #: Whether the players have been seen to know different things. Random openings would then mislead them.
        self.has_secrets = self._explores = False
        self._positions: dict[tuple[Any, int], int] = {}
        if not isinstance(self.action_space, spaces.Box):
            self.action_masks = lambda: self._mask(self._seat)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self.opponent is None and self._learner is None:
            raise ValueError(
                "SelfPlay has no opponent: pass opponent=. Only a model that learns in it, in this process, takes that "
                "seat by itself."
            )
        self._seat = self.game.possible_agents[self.np_random.integers(2)]
        # With the same seed, the game's first draw would be tied to the seat.
        self._deal(None if seed is None else int(self.np_random.integers(2**31)), options)
        if self._explores and not self.has_secrets and self.np_random.random() < _RANDOM_SHARE:
            self._open_at_random(options)
        self._let_opponent_move()
        return self._observation(self._seat), dict(self.game.infos[self._seat])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game, seat = self.game, self._seat
        if not self._is_out(seat):  # The game can end before its first move, and that result counts too.
            self._move(action)
            self._let_opponent_move()
        earned, self._earned = self._earned, 0.0
        return self._observation(seat), earned, game.terminations[seat], game.truncations[seat], dict(game.infos[seat])

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _deal(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.game.reset(seed=seed, options=options)
        self._earned, self._memory = 0.0, None
        self._views: dict[Any, Any] = {}

    def _open_at_random(self, options: dict[str, Any] | None) -> None:
        for _ in range(self.np_random.geometric(1 / _RANDOM_MOVES)):
            seats, mover = self.game.possible_agents, self.game.agent_selection
            other, looks = seats[seats[0] == mover], len(self._positions) < _MOST_POSITIONS
            before = looks and self._digest(other)
            self._move(self._random_move(mover))
            if any(map(self._is_out, seats)):
                self._deal(None, options)
                return
            if looks:  # The other player has missed the move, or cannot tell what the mover sees.
                seen, own = self._digest(other), self._digest(mover)
                self.has_secrets |= seen == before or self._positions.setdefault((other, seen), own) != own

    def _digest(self, seat: Any) -> int:
        return hash(np.asarray(spaces.flatten(self.observation_space, self._observation(seat))).tobytes())

    def _random_move(self, seat: Any) -> Any:
        if isinstance(space := self.action_space, spaces.Discrete):
            allowed = np.flatnonzero(self._mask(seat))
            return space.start + allowed[self.np_random.integers(len(allowed))]
        space.seed(int(self.np_random.integers(2**31)))
        if not isinstance(space, spaces.MultiDiscrete):
            return space.sample()
        return space.sample(tuple(np.split(self._mask(seat).astype(np.int8), space.nvec.cumsum()[:-1])))

    def _is_out(self, seat: Any) -> bool:
        return self.game.terminations[seat] or self.game.truncations[seat]

    def _move(self, action: Any) -> None:
        self.game.step(int(action) if action is not None and isinstance(self.action_space, spaces.Discrete) else action)
        self._earned, self._views = self._earned + float(self.game.rewards[self._seat]), {}

    def _let_opponent_move(self) -> None:
        while not self._is_out(self._seat) and (seat := self.game.agent_selection) != self._seat:
            self._move(None if self._is_out(seat) else self._choice_of(seat))

    def _choice_of(self, seat: Any) -> Any:
        player, masked = self._learner if self.opponent is None else self.opponent, hasattr(self, "action_masks")
        if isinstance(player, str):
            return self._random_move(seat)
        if not hasattr(player, "predict"):
            return player(self._view(seat))
        masked = masked and (player is self._learner or "action_masks" in inspect.signature(player.predict).parameters)
        masks = {"action_masks": self._mask(seat)} if masked else {}
        action, self._memory = player.predict(self._observation(seat), self._memory, **masks)
        return action

    def _view(self, seat: Any) -> Any:
        if seat not in self._views:
            self._views[seat] = self.game.observe(seat)
        return self._views[seat]

    def _observation(self, seat: Any) -> Any:
        return self._view(seat)["observation"] if self._wrapped else self._view(seat)

    def _mask(self, seat: Any) -> np.ndarray:
        """PettingZoo lets a game keep it in the observation or in the info."""
        view, space = self._view(seat), self.action_space
        mask = (view if isinstance(view, dict) and "action_mask" in view else self.game.infos[seat]).get("action_mask")
        if mask is None or (self._is_out(seat) and not np.any(mask)):
            return np.ones(2 * space.shape[0] if isinstance(space, spaces.MultiBinary) else spaces.flatdim(space), bool)
        return np.asarray(mask, bool)


def take_seats(model: Any, envs: Iterable[gym.Env], normalized: bool, learns: bool) -> list[SelfPlay]:
    """Make a model the opponent in each game that has none, and return those."""
    games = []
    for env in envs:
        if isinstance(game := env.unwrapped, SelfPlay) and game.opponent is None:
            layer: Any = env
            while layer is not game and not isinstance(layer, gym.ObservationWrapper | gym.ActionWrapper):
                layer = layer.env
            if normalized or layer is not game:
                raise ValueError(
                    f"{'VecNormalize' if normalized else type(layer).__name__} changes the game for one seat only. "
                    "Wrap the game itself with SuperSuit, inside SelfPlay."
                )
            game._learner, game._explores = model, learns
            games.append(game)
    return games
