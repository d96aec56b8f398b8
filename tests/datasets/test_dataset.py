import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_equal

from sb3_softrl import KLPPO, Dataset

SAVED = Path(__file__).parents[1] / "saved" / "dataset_1.npz"


def example():
    observed = [
        ("z", spaces.Box(0, 9, (1,), np.float64)),
        ("a", spaces.Discrete(3, start=-1)),
        ("m", spaces.MultiBinary(1)),
    ]
    return Dataset(
        observation_space=spaces.Dict(observed),
        action_space=spaces.MultiDiscrete([2, 1], start=[5, 0]),
        observations={"z": np.arange(6.0)[:, None], "a": [-1, 0, 1, 1, 0, -1], "m": np.ones((6, 1))},
        final_observations={"z": [[7], [8], [9]], "a": [0, 0, 1], "m": np.zeros((3, 1))},
        actions=[[5, 0], [6, 0]] * 3,
        rewards=[1, 2, 3, 4, 5, 6],
        probabilities=[0.5] * 6,
        masks=np.ones((6, 3)),
        episode_lengths=[2, 1, 3],
        terminated=[True, False, True],
        labels={"größe": ["ä", "b"]},
    )


def assert_same(one, other):
    for field in fields(Dataset):
        ours, theirs = (getattr(data, field.name) for data in (one, other))
        assert ours == theirs if isinstance(ours, spaces.Space) else assert_equal(ours, theirs) is None
    assert list(one.observation_space) == list(other.observation_space)


def test_a_file_holds_everything_and_no_pickle(tmp_path):
    data = replace(example(), times=np.datetime64("2024-01-01") + np.arange(6))
    data.save(tmp_path / "logs")
    assert_same(Dataset.load(tmp_path / "logs"), data)
    with np.load(tmp_path / "logs.npz", allow_pickle=False) as arrays:
        assert all(array.dtype != object for array in arrays.values())


def test_a_file_of_the_first_format_opens():
    assert_same(Dataset.load(SAVED), example())


@pytest.mark.parametrize(("kind", "name"), [(Dataset, "table_1.npz"), (KLPPO, "table_1.zip")])
def test_what_the_first_format_kept_of_a_table_encodes_as_it_did(kind, name):
    """Commit 4f56bb8 wrote both files from these rows, and told apart the two labels that look alike."""
    rows = {"stock": [20, 30.5, 7], "shelf": ["top up", "top\u00a0up", "cafe\u0301"], "open": [True, False, True]}
    saved = kind.load(SAVED.with_name(name))
    assert saved.labels["order"] == ["none", "some"]
    assert saved.encode(rows | {"size": [50, 0, 100]}).tolist() == [
        [20, 0, 1, 0, 1, 0, 1, 0],
        [30.5, 0, 0, 1, 0, 1, 0, 0],
        [7, 1, 0, 0, 1, 0, 0, 1],
    ]


def test_other_files_are_refused(tmp_path):
    (tmp_path / "cut.npz").write_bytes(SAVED.read_bytes()[:-50])
    (tmp_path / "log.csv").write_text("a,b\n1,2\n")
    np.savez(tmp_path / "pickle.npz", description=np.array({}, object))
    for name in ("cut.npz", "log.csv", "pickle.npz"):
        with pytest.raises(ValueError, match=r"not a whole file from Dataset\.save"):
            Dataset.load(tmp_path / name)
    np.savez(tmp_path / "new.npz", description='{"format_version": 3}')
    with pytest.raises(ValueError, match="upgrade"):
        Dataset.load(tmp_path / "new.npz")


def test_returns_next_observations_and_selections():
    data = example()
    assert data.returns(0.5).tolist() == [2, 3, 4 + 2.5 + 1.5]
    assert data.next_observations["z"].ravel().tolist() == [1, 7, 8, 4, 5, 9]
    assert data.select([2, 0]).next_observations["z"].ravel().tolist() == [4, 5, 9, 1, 7]
    parts = data.split(0.6, seed=0)
    assert [part.n_episodes for part in parts] == [2, 1]
    assert sorted(np.concatenate([part.returns(0.5) for part in parts])) == [2, 3, 8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1, 2, np.nan, 4, 5, 6]}, r"rewards\[2\] is nan"),
        ({"rewards": [1]}, r"rewards must be numbers of the shape \(6,\)"),
        ({"probabilities": [1, 1, 1, 1.5, 1, 1]}, r"probabilities\[3\] is 1.5"),
        ({"actions": [[5, 0]] * 5 + [[7, 0]]}, r"actions\[5\] is \[7 0\], but it lies outside"),
        ({"masks": np.tile([1, 0, 1], (6, 1))}, r"actions\[1\] .* mask forbids"),
        ({"times": list("abcdef")}, "times must be 6 numbers or dates"),
        ({"episode_lengths": [6, 0, 0]}, "at least 1"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        replace(example(), **change)


def test_the_summary_shows_shares_and_what_was_never_logged():
    table = {"e": [1, 1, 1, 2], "x": [1, 2, 3, 6], "a": list("uuuw"), "r": [1, 1, 2, -4]}
    columns = {"observation": ["x"], "action": "a", "reward": "r", "episode": "e", "labels": {"a": list("uvw")}}
    text = str(Dataset.from_table(table, **columns))
    for part in (
        "4 steps in 2 episodes",
        "1 to 6, mean 3",
        "'u' 75.0%, 'w' 25.0%; never logged: 'v'",
        "-4 to 4, mean 0",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("times", "gaps"),
    [
        ([4, 5, 8, 9, 100, 101], "the usual gap is 1; the largest is 3, after 5"),
        (
            [f"2024-01-{day:02}" for day in (4, 5, 8, 9, 29, 30)],
            "the usual gap is 1 day; the largest is 3 days, after 2024-01-05",
        ),
    ],
)
def test_the_summary_shows_the_largest_gap_within_an_episode(times, gaps):
    data = Dataset.from_table({"e": list("xxxxyy"), "t": times, "a": [0] * 6}, action="a", episode="e", time="t")
    assert gaps + "\n" in str(data) and "after" in str(data.select(1)) and "is 3" not in str(data.select(1))


def test_minaris_tuple_and_nested_observations_get_the_keys_that_a_model_gives_them():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(x=spaces.Box(0, 9, (1,)))])
    seen = (np.array([0, 1, 2]), {"x": np.array([[4], [5], [6]])})
    episode = SimpleNamespace(observations=seen, actions=[1, 0], rewards=[1, 2], terminations=[False, True])
    both = {"observation_space": space, "action_space": spaces.Discrete(2)}
    data = Dataset.from_minari(SimpleNamespace(iterate_episodes=lambda: [episode], **both))
    assert_equal(data.observations, {"0": [0, 1], "1/x": [[4], [5]]})
    assert_equal(data.next_observations, {"0": [1, 2], "1/x": [[5], [6]]})


def test_minaris_episodes_are_read():
    episode_of = pytest.importorskip("minari").EpisodeData
    episodes = [
        episode_of(
            0, np.array([0, 1, 2]), np.array([1, 0]), np.array([1.0, 2]), np.array([False, True]), np.zeros(2), {}
        ),
        episode_of(1, np.array([1, 0]), np.array([1]), np.array([3.0]), np.array([False]), np.ones(1), {}),
    ]
    both = {"observation_space": spaces.Discrete(3), "action_space": spaces.Discrete(2)}
    data = Dataset.from_minari(SimpleNamespace(iterate_episodes=lambda: iter(episodes), **both))
    assert (data.observations.tolist(), data.next_observations.tolist()) == ([0, 1, 1], [1, 2, 0])
    assert (data.returns().tolist(), data.terminated.tolist()) == ([3, 3], [True, False])


def test_a_dataset_needs_no_torch():
    code = "import sys; from sb3_softrl import Dataset; Dataset.load(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, SAVED]).returncode == 0
