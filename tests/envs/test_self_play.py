from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import supersuit
from pettingzoo.classic import rps_v2, tictactoe_v3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks import games
from benchmarks.games import Kuhn, best_moves, exploitability, share_lost
from benchmarks.units import random_action, score
from sb3_softrl.envs import SelfPlay
from tests.support import DISCRETE, Each, small


def minimax(view):
    return best_moves(tuple((view["observation"] @ [1, -1]).ravel().tolist()))[1][0]


def test_the_judges_know_perfect_play_from_poor_play():
    equilibrium = [0, 1 / 3, 0, 0, 0, 0, 1 / 3, 1 / 3, 0, 1, 1, 1]  # Kuhn (1950)
    assert exploitability(equilibrium) == pytest.approx(0, abs=1e-12)
    assert exploitability([0.5] * 12) == pytest.approx(11 / 24)
    assert share_lost(SimpleNamespace(predict=lambda view, **_: (minimax({"observation": view}), None))) == 0
    assert share_lost(SimpleNamespace(predict=lambda _, action_masks, **__: (action_masks.argmax(), None))) > 0.5


def test_a_step_has_the_rewards_up_to_the_seats_next_move():
    env = SelfPlay(tictactoe_v3.env(), opponent=minimax)
    assert score(env, lambda _, seen: minimax({"observation": seen}), 6) == 0
    assert score(env, lambda env, _: random_action(env), 20) < -0.6
    assert score(SelfPlay(Kuhn(), opponent=lambda _: 0), lambda *_: 1, 20) == 1, "it folds to each bet, in either seat"


def test_a_game_that_ends_before_the_seats_first_move_counts():
    class Resigning(Kuhn):
        TURNS = ("",)
        winnings = staticmethod(lambda *_: -1)

    env = SelfPlay(Resigning(), opponent="random")
    results = {(env.reset(seed=seed), env.step(0)[1:3])[1] for seed in range(9)}
    assert results == {(-1, True), (1, True)}


def test_a_seed_does_not_tie_the_games_first_draw_to_the_seat():
    class Tossing(Kuhn):
        def reset(self, seed=None, options=None):
            super().reset(seed, options)
            self.favoured = self.possible_agents[np.random.default_rng(seed).integers(2)]

    env = SelfPlay(Tossing(), opponent="random")
    favoured = [env.reset(seed=seed) and env.game.favoured == env._seat for seed in range(200)]
    assert np.mean(favoured) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("name", DISCRETE)
def test_the_model_takes_both_seats_and_makes_no_illegal_move(name):
    """Without its wrappers, the game raises on one."""
    env = make_vec_env(lambda: SelfPlay(tictactoe_v3.raw_env()), 2)
    model, calls = small(name, env), []
    predict = model.predict
    model.predict = lambda *args, **kwargs: calls.append(1) or predict(*args, **kwargs)
    model.learn(64, Each())
    assert len(calls) > 40 and {episode["r"] for episode in model.ep_info_buffer} >= {-1, 1}


def test_a_fixed_opponent_is_not_replaced_and_a_seed_repeats_the_games():
    rival = small("KLPPO", SelfPlay(Kuhn()))
    first, second = (small("KLPPO", SelfPlay(Kuhn(), "random")).learn(32).last_rollout for _ in range(2))
    assert (first.observations == second.observations).all() and (first.rewards == second.rewards).all()
    rival.predict = lambda *_, **__: (np.int64(0), None)
    rewards = small("KLPPO", SelfPlay(Kuhn(), rival)).learn(32).last_rollout.rewards
    assert np.abs(rewards).max() == 1, "a pot of 2 needs a bet from both"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SoftDQN", "KLPPO"])
def test_with_default_arguments_it_never_loses_tic_tac_toe(name):
    assert games.run("tic-tac-toe", name, seed=0) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SelfPlay(gym.make("CartPole-v1")), "AEC env"),
        (lambda: SelfPlay(rps_v2.parallel_env()), "AEC env"),
        (lambda: SelfPlay(SimpleNamespace(agent_iter=1, possible_agents=[0, 1, 2])), "two players"),
        (lambda: SelfPlay(Kuhn(), opponent="minimax"), "opponent must be"),
        (lambda: SelfPlay(Kuhn()).reset(), "pass opponent="),
        (lambda: small("KLPPO", gym.wrappers.FlattenObservation(SelfPlay(Kuhn()))).learn(1), "for one seat only"),
        (lambda: small("KLPPO", VecNormalize(make_vec_env(lambda: SelfPlay(tictactoe_v3.env())))).learn(1), "one seat"),
        (lambda: small("KLPPO", rps_v2.env()), "SelfPlay.*SuperSuit"),
        (lambda: small("KLPPO", rps_v2.parallel_env()), "SelfPlay.*SuperSuit"),
        (lambda: small("KLPPO", supersuit.pettingzoo_env_to_vec_env_v1(rps_v2.parallel_env())), "concat_vec_envs"),
    ],
)
def test_what_cannot_be_played_gets_an_error_with_the_way_out(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_supersuits_vec_env_trains_with_a_seed():
    vector = supersuit.pettingzoo_env_to_vec_env_v1(rps_v2.parallel_env())
    assert small("KLPPO", supersuit.concat_vec_envs_v1(vector, 1, base_class="stable_baselines3")).learn(32)._n_updates


@pytest.mark.parametrize(("make", "has_secrets"), [(tictactoe_v3.env, False), (Kuhn, True)])
def test_only_an_open_game_gets_random_openings(make, has_secrets):
    small("KLPPO", env := SelfPlay(make())).learn(256)
    assert env.has_secrets == has_secrets
    if not has_secrets:
        assert max(env.reset()[0].sum() for _ in range(30)) > 1, "a game's first two positions have at most one mark"
