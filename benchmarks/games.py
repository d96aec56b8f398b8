"""Self-play, judged exactly: python -m benchmarks.games. It needs PettingZoo."""

import argparse
import warnings
from functools import cache
from itertools import permutations, product

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv
from pettingzoo.classic import tictactoe_v3

import sb3_softrl
from sb3_softrl.envs import SelfPlay

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def after(board, cell):
    """A board has 1 for the player to move, and −1 for the other."""
    return tuple(-1 if index == cell else -mark for index, mark in enumerate(board))


def is_lost(board):
    return any(all(board[cell] == -1 for cell in line) for line in LINES)


@cache
def best_moves(board):
    """The minimax value for the player to move, and the moves that reach it."""
    if is_lost(board) or all(board):
        return -int(is_lost(board)), []
    values = {cell: -best_moves(after(board, cell))[0] for cell in range(9) if not board[cell]}
    return max(values.values()), [cell for cell, value in values.items() if value == max(values.values())]


def share_lost(model):
    """The exact chance that the model's mode, in a random seat, loses to one who plays any best move at random."""

    @cache
    def chance(board, own_turn):
        if is_lost(board) or all(board):
            return float(own_turn and is_lost(board))
        if not own_turn:
            return np.mean([chance(after(board, cell), True) for cell in best_moves(board)[1]])
        view = np.equal.outer(board, [1, -1]).reshape(3, 3, 2).astype(np.int8)
        return chance(after(board, model.predict(view, deterministic=True, action_masks=np.equal(board, 0))[0]), False)

    return (chance((0,) * 9, True) + chance((0,) * 9, False)) / 2


class Kuhn(AECEnv):
    """Kuhn's poker: three cards, an ante of 1, and one bet of 1. Action 0 passes or folds, and 1 bets or calls."""

    metadata, possible_agents = {"name": "kuhn"}, (0, 1)
    # The histories at which someone moves.
    TURNS = ("", "0", "1", "01")

    def observation_space(self, agent):
        return spaces.Discrete(12)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "_rng"):
            self._rng = np.random.default_rng(seed)
        self._cards, self._history, self.agents, self.agent_selection = self._rng.permutation(3), "", [0, 1], 0
        self.rewards, self.infos = {0: 0, 1: 0}, {0: {}, 1: {}}
        self.terminations, self.truncations = {0: False, 1: False}, {0: False, 1: False}

    def observe(self, agent):
        return 4 * self._cards[agent] + (self.TURNS.index(self._history) if self._history in self.TURNS else 0)

    def step(self, action):
        self._history += str(action)
        self.agent_selection = len(self._history) % 2
        if self._history not in self.TURNS:
            won = self.winnings(self._cards, self._history)
            self.rewards, self.terminations = {0: won, 1: -won}, {0: True, 1: True}

    @staticmethod
    def winnings(cards, history):
        """The first player's."""
        return {"10": 1, "010": -1}.get(history, (1 if cards[0] > cards[1] else -1) * (1 + ("1" in history)))


def exploitability(bets):
    """What a best response wins per hand, over both seats, against these 12 probabilities of betting."""

    def value(cards, history, players):
        if history not in Kuhn.TURNS:
            return Kuhn.winnings(cards, history)
        p = players[len(history) % 2][4 * cards[len(history) % 2] + Kuhn.TURNS.index(history)]
        return (1 - p) * value(cards, history + "0", players) + p * value(cards, history + "1", players)

    def best(seat, card):
        deals = [cards for cards in permutations(range(3), 2) if cards[seat] == card]
        rivals = ([plan * 3, bets] if seat == 0 else [bets, plan * 3] for plan in product([0, 1], repeat=4))
        return max((1 - 2 * seat) * sum(value(cards, "", players) for cards in deals) for players in rivals) / 6

    return sum(best(seat, card) for seat in range(2) for card in range(3)) / 2


GAMES = {
    "tic-tac-toe": (tictactoe_v3.env, share_lost),
    "Kuhn": (Kuhn, lambda model: exploitability(model.action_probabilities(np.arange(12))[:, 1])),
}
# Small steps circle less widely round an equilibrium, and a temperature draws the circles in.
GENTLE = {"temperature": 0.05, "kl_target": 3e-4, "n_steps": 1024, "batch_size": 256, "n_epochs": 4}
ROWS = [
    ("tic-tac-toe", "SoftDQN", 100_000, {}),
    ("tic-tac-toe", "KLPPO", 100_000, {}),
    ("Kuhn", "KLPPO", 100_000, {}),
    ("Kuhn", "KLPPO", 1_000_000, GENTLE),
]


def run(game, name, seed, steps=100_000, **arguments):
    make, judge = GAMES[game]
    return judge(getattr(sb3_softrl, name)("MlpPolicy", SelfPlay(make()), seed=seed, **arguments).learn(steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(200, 203))
    parser.add_argument("--rows", nargs="+", type=int, default=range(len(ROWS)))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for game, name, steps, arguments in [ROWS[row] for row in options.rows]:
        print(
            f"{game}, {name}, {steps:,}:",
            *(f"{run(game, name, seed, steps, **arguments):.4f}" for seed in options.seeds),
            flush=True,
        )


if __name__ == "__main__":
    main()
