import sys

import duckdb
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from sb3_softrl import Dataset

HEADER = ["store", "stock", "day", "order", "profit", "p", "closed"]
ROWS = [
    ["a", 20, "Mon", "some", 1.5, 0.5, False],
    ["a", 30.5, "Tue", "none", -2, 0.25, True],
    ["b", 7, "Tue", "many", 0, 1, False],
    ["b", 8, "Mon", "none", 4, 0.125, False],
    ["b", 9, "Mon", "some", 3, 0.5, False],
]
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *ROWS])
COLUMNS = {"observation": ["stock", "day"], "action": "order", "reward": "profit", "episode": "store"}
COLUMNS |= {"probability": "p", "terminated": "closed"}


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.csv", **changes):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Dataset.from_table(tmp_path / name, **(COLUMNS | changes))

    return read


def assert_is_the_log(data):
    assert data.observation_space == spaces.Box(-np.inf, np.inf, (3,)) and data.action_space == spaces.Discrete(3)
    assert_array_equal(data.observations, [[20, 1, 0], [30.5, 0, 1], [7, 0, 1], [8, 1, 0], [9, 1, 0]])
    assert data.labels == {"day": ["Mon", "Tue"], "order": ["many", "none", "some"]}
    assert data.actions.tolist() == [2, 1, 0, 1, 2] and data.rewards.tolist() == [1.5, -2, 0, 4, 3]
    assert data.probabilities.tolist() == [0.5, 0.25, 1, 0.125, 0.5]
    assert data.episode_lengths.tolist() == [2, 3] and data.terminated.tolist() == [True, False]


LINES = CLEAN.splitlines(keepends=True)
DIALECTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "a BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "spaces": CLEAN.replace(",", ", "),
    "quotes": "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in [HEADER, *ROWS]),
    "empty rows": "\n" + CLEAN.replace("True\n", "True\n\n,,,,,,\n  \n") + "\n\n",
    "a title": "Orders, week 3\n" + CLEAN,
    "a title that fills its row": "Orders,,,,,,\n,,,,,,\n" + CLEAN,
    "a title with a column's name": "order\n" + CLEAN.replace(",", ";"),
    "a comma at the end of each row": CLEAN.replace("\n", ",\n"),
    "yes and no": CLEAN.replace("False", "no").replace("True", "YES"),
    "1 and 0": CLEAN.replace("False", "0.0").replace("True", "1"),
    "non-breaking spaces": CLEAN.replace("8,Mon", "8,Mon\u00a0"),
    "interleaved": "".join(LINES[index] for index in (0, 1, 3, 4, 2, 5)),
    "a note of two lines": CLEAN.replace("closed\n", "closed,note\n").replace("True\n", 'True,"late,\nagain"\n'),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_file_as_people_save_it_gives_the_same_dataset(read, dialect):
    assert_is_the_log(read(DIALECTS[dialect]))


def test_a_data_frame_a_dict_and_parquet_give_the_same_dataset(tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER, index=[9, 3, 3, 1, 0])
    duckdb.from_df(frame).write_parquet(str(tmp_path / "log.parquet"))
    for table in (frame, frame.astype({"order": "category"}), frame.to_dict("list"), tmp_path / "log.parquet"):
        assert_is_the_log(Dataset.from_table(table, **COLUMNS))


def test_names_of_files_and_columns_stay_text(read, tmp_path):
    (tmp_path / "log1.csv").write_text("other,columns\n1,2\n")
    odd = "stock\" AS x, 'y'; --"
    text = CLEAN.replace("stock", '"' + odd.replace('"', '""') + '"')
    assert_is_the_log(read(text, name="log[1].csv", observation=[odd, "day"]))
    frame = pd.DataFrame(ROWS, columns=HEADER).rename(columns={"stock": odd})
    assert_is_the_log(Dataset.from_table(frame, **COLUMNS | {"observation": [odd, "day"]}))


@pytest.mark.parametrize(
    ("text", "changes", "message"),
    [
        (CLEAN, {"reward": "Profits"}, "no column 'Profits'; did you mean 'profit'"),
        (CLEAN, {"reward": "xyz"}, r"no column 'xyz'; its header has \['store', 'stock'"),
        (CLEAN.replace("day", "stock"), {"observation": ["stock"]}, "2 columns named 'stock'"),
        (CLEAN.replace("30.5", ""), {}, "row 2 under the header, has a blank cell in 'stock'"),
        ("Title\n" + CLEAN.replace("many", " "), {}, "row 3 under the header, has a blank cell in 'order'"),
        (CLEAN.replace("True\n", "True\n,,,,,,\n").replace("b,8", ",8"), {}, "row 5 .* blank cell in 'store'"),
        (CLEAN.replace("b,8", "b,n/a"), {}, "row 4 .* 'n/a' in 'stock', but it must be a finite number"),
        (CLEAN.replace(",-2,", ",inf,"), {}, "row 2 .* 'inf' in 'profit'"),
        (CLEAN.replace("0.125", "0"), {}, r"row 4 .* '0' in 'p', but .* \(0, 1\]"),
        (CLEAN.replace("0.125", "12.5"), {}, r"row 4 .* '12.5' in 'p', but .* \(0, 1\]"),
        (CLEAN.replace("True", "maybe"), {}, "row 2 .* 'maybe' in 'closed', but it must be true or false"),
        (CLEAN.replace("1,False", "1,True"), {}, "row 3 .* later rows have the same episode"),
        (CLEAN.replace("30.5", '"1,200"'), {}, "'1,200' may mark decimals or thousands"),
        (CLEAN.replace("30.5", "1,200"), {}, "row 2 .* more cells than the header"),
        (CLEAN.replace("8,Mon", "8,mon"), {}, "row 1 .* 'Mon' in 'day', but the column also holds 'mon'"),
        (CLEAN.replace("many", "#N/A"), {}, "row 3 .* looks like a missing value"),
        (CLEAN.replace("Mon", "$10").replace("Tue", "$5"), {}, "looks like an amount or a date"),
        (CLEAN.replace("Tue", "2024-03-01"), {}, "row 2 .* looks like an amount or a date"),
        (DIALECTS["decimal commas"].replace("30,5", "1.200"), {}, "'1.200' may mark decimals or thousands"),
        (CLEAN.replace("b,9", "b,8"), {"time": "stock"}, "row 5 .* has the same time"),
        (CLEAN, {"time": "day", "observation": "stock"}, "row 1 .* or a date such as"),
        (CLEAN, {"labels": {"order": ["none", "some"]}}, "row 3 .* 'many' in 'order', but it must be one of"),
        (CLEAN, {"action": "profit", "reward": None, "action_space": spaces.Discrete(5)}, "row 1 .* '1.5' .* outside"),
        (CLEAN, {"action_space": spaces.Discrete(2)}, "row 1 .* 'some' .* outside action_space"),
        (CLEAN, {"observation_space": spaces.Box(0, 1, (2,))}, "make 3 numbers, with one for each label"),
        (CLEAN, {"observation": ["order"]}, "'order' is the action"),
        (CLEAN.replace("Mon", "Món").encode("latin-1"), {}, "(?i)cannot read .*utf-8"),
        (CLEAN.encode("utf-16"), {}, "(?i)cannot read .*utf-8"),
        (LINES[0], {}, "no rows under its header"),
        ("", {}, "is empty"),
    ],
)
def test_bad_input_is_named(read, text, changes, message):
    with pytest.raises(ValueError, match=message):
        read(text, **changes)


@pytest.mark.parametrize(
    ("late", "outcome"), [("1.5,x", None), ("1,new", None), ("oops,x", "'oops'"), ("1,200,x", "row 30001")]
)
def test_what_comes_late_in_a_long_file_is_read_as_if_it_came_first(read, late, outcome):
    text = "a,b\n" + "1,x\n" * 30_000 + late + "\n"
    columns = dict.fromkeys(COLUMNS) | {"observation": ["a"], "action": "b"}
    if outcome:
        with pytest.raises(ValueError, match=outcome):
            read(text, **columns)
    else:
        data = read(text, **columns)
        assert f"{data.observations[-1, 0]:g},{data.labels['b'][data.actions[-1]]}" == late


@pytest.mark.parametrize(
    ("table", "arguments", "observation_space", "action_space", "actions"),
    [
        ({"a": [1, 3]}, {}, spaces.Discrete(1), spaces.Discrete(4), [1, 3]),
        (
            {"a": [-1.0, 1.0], "s": [5, 2]},
            {"observation": "s"},
            spaces.Discrete(6),
            spaces.Discrete(3, start=-1),
            [-1, 1],
        ),
        ({"a": [True, False], "s": ["x", "y"]}, {"observation": "s"}, spaces.Discrete(2), spaces.Discrete(2), [1, 0]),
        (
            {"a": [0.5, 2], "s": [0.5, 1]},
            {"observation": "s"},
            spaces.Box(-np.inf, np.inf),
            spaces.Box(0.5, 2),
            [[0.5], [2]],
        ),
        ({"a": [50.0, 0.0]}, {"labels": {"a": [0, 50, 100]}}, spaces.Discrete(1), spaces.Discrete(3), [1, 0]),
        (
            {"a": [1, 0], "b": ["y", "x"]},
            {"action": ["a", "b"]},
            spaces.Discrete(1),
            spaces.MultiDiscrete([2, 2]),
            [[1, 1], [0, 0]],
        ),
        ({"a": [1, 0]}, {"action_space": spaces.Box(0, 9)}, spaces.Discrete(1), spaces.Box(0, 9), [[1], [0]]),
    ],
)
def test_the_spaces_follow_the_columns(table, arguments, observation_space, action_space, actions):
    data = Dataset.from_table(table, **{"action": "a"} | arguments)
    assert (data.observation_space, data.action_space, data.actions.tolist()) == (
        observation_space,
        action_space,
        actions,
    )
    assert data.episode_lengths.tolist() == [1, 1] and data.terminated.all()


def test_masks_several_episode_columns_and_next_observations():
    table = {"shop": [1, 1, 2, 1], "year": [1, 2, 1, 1], "s": list("xxyy"), "s2": list("yzxx"), "a": [0, 1, 1, 0]}
    table |= {"m0": [1, 0, 1, 1], "m1": [0, 1, 1, 1]}
    columns = {"observation": "s", "next_observation": "s2", "action": "a", "episode": ["shop", "year"]}
    data = Dataset.from_table(table, masks=["m0", "m1"], **columns)
    assert data.observations.tolist() == [0, 1, 0, 1] and data.next_observations.tolist() == [1, 0, 2, 0]
    assert data.masks.tolist() == [[1, 0], [1, 1], [0, 1], [1, 1]] and data.episode_lengths.tolist() == [2, 1, 1]
    with pytest.raises(ValueError, match=r"row 1 .* masks forbid"):
        Dataset.from_table(table, masks=["m1", "m0"], **columns)


@pytest.mark.parametrize("times", [[10, 9, 5, 100], ["2024-02-01", "2024-01-31 18:00", "2023-01-01", "2024-02-01"]])
def test_a_time_column_orders_the_rows_and_labels_sort_by_their_numbers(times):
    table = {"e": list("xxyy"), "t": times, "a": ["W10", "W2", "W1", "W2"], "end": [1, 0, 0, 0]}
    data = Dataset.from_table(table, action="a", episode="e", time="t", terminated="end")
    assert (data.actions.tolist(), data.terminated.tolist(), data.labels) == (
        [1, 2, 0, 1],
        [1, 0],
        {"a": ["W1", "W2", "W10"]},
    )


def test_new_rows_are_encoded_with_the_old_labels(read):
    data = read(CLEAN)
    assert data.encode({"day": "Tue", "stock": 3}).tolist() == [[3, 0, 1]]
    assert data.encode([{"day": "Tue", "stock": 3}, {"day": "Mon", "stock": 0.5}]).tolist() == [[3, 0, 1], [0.5, 1, 0]]
    with pytest.raises(ValueError, match="'Sun' in 'day'"):
        data.encode({"day": "Sun", "stock": 3})


def test_limits_are_refused():
    with pytest.raises(ValueError, match="1,001 different labels"):
        Dataset.from_table({"a": [f"x{i}" for i in range(1001)]}, action="a")
    with pytest.raises(ValueError, match="limit is 100,000"):
        Dataset.from_table({"a": [0, 4006381333931]}, action="a")


def test_done_flags_without_episodes_warn():
    with pytest.warns(UserWarning, match="each row is an episode"):
        Dataset.from_table({"a": [0, 1], "done": [0, 1]}, action="a", terminated="done")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match=r"\[data\]"):
        Dataset.from_table({"a": [0]}, action="a")
