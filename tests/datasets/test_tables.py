import gzip
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from sb3_softrl import KLPPO, Dataset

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
    "CR": CLEAN.replace("\n", "\r"),
    "quoted names and semicolons": ";".join(f'"{name}"' for name in HEADER)
    + "\n"
    + "".join(LINES[1:]).replace(",", ";"),
    "quotes after spaces": "".join(", ".join(f'"{cell}"' for cell in row) + "\n" for row in [HEADER, *ROWS]),
    "two files joined": "".join([*LINES[:3], "\ufeff", LINES[0], *LINES[3:]]),
    "a comma after each row but the header": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "a typographic minus": CLEAN.replace("-2", "\u22122"),
    "spaces around an id": CLEAN.replace("b,8", " b\u00a0,8"),
    "a title with a quote": '"Orders\n' + CLEAN,
    "inches in a note": CLEAN.replace("closed\n", "closed,note\n").replace("False\n", 'False,5" #2\n'),
    "a note of two lines": CLEAN.replace("closed\n", "closed,note\n").replace("True\n", 'True,"late,\nagain"\n'),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_file_as_people_save_it_gives_the_same_dataset(read, dialect):
    assert_is_the_log(read(DIALECTS[dialect]))


def test_a_data_frame_a_dict_and_parquet_give_the_same_dataset(tmp_path):
    frame = pd.DataFrame(ROWS, columns=HEADER, index=[9, 3, 3, 1, 0])
    frame.to_parquet(tmp_path / "log.parquet")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    tables = [frame.astype(kind) for kind in (object, str, "category")] + [frame.convert_dtypes()]
    tables += [frame.to_dict("list"), frame.to_dict("records"), pa.table(frame), *tmp_path.iterdir()]
    tables += [frame.reset_index(drop=True).reindex(range(-1, 6)), pd.concat([frame] * 2).astype(str)[5:]]
    for table in (frame, *tables):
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
        (CLEAN.replace("30.5", '"1,200"'), {}, "'1,200' in 'stock', but its ',' may mark .* pass decimal="),
        (CLEAN.replace("30.5", '"1,200.5"'), {}, "'1,200.5' in 'stock', .* pass decimal="),
        (CLEAN, {"decimal": ","}, "'30.5' in 'stock', but it must be a finite number"),
        (CLEAN, {"decimal": "comma"}, "decimal must be"),
        (CLEAN.replace("\n", ",\n").replace("30.5", "1,200"), {}, "row 2 .* more cells than the header"),
        (
            CLEAN.replace("closed\n", "closed,note\n")
            .replace("\n", ",\n")
            .replace("note,", "note")
            .replace("30.5", "1,200"),
            {},
            "row 2 .* more cells",
        ),
        (CLEAN.replace("True", '"True'), {}, "row 2 .* opens a quote"),
        (CLEAN.replace("some", '"some'), {}, "row 1 .* opens a quote"),
        (CLEAN + "# end\n", {}, "row 6 .* blank cell"),
        (CLEAN.replace("many", "# late"), {}, "row 3 .* looks like a comment"),
        *[(CLEAN.replace("many", cell), {}, "row 3 .* missing value.* labels=") for cell in ("NA", ".", "-", "?")],
        (CLEAN.replace("many", "none."), {}, "also holds 'none.'"),
        (CLEAN.replace("many", "2.5"), {}, "row 3 .* looks like an amount"),
        (
            CLEAN,
            {"observation": ["stock"], "next_observation": ["profit"]},
            "row 1 .* '1.5' in 'profit', .* pass time=",
        ),
        (CLEAN.replace("30.5", "1,200"), {}, "row 2 .* more cells than the header"),
        (CLEAN.replace("8,Mon", "8,mon"), {}, "row 1 .* 'Mon' in 'day', but the column also holds 'mon'"),
        (CLEAN.replace("many", "#N/A"), {}, "row 3 .* looks like a missing value"),
        (CLEAN.replace("Mon", "$10").replace("Tue", "$5"), {}, "looks like an amount or a date"),
        (CLEAN.replace("Tue", "2024-03-01"), {}, "row 2 .* looks like an amount or a date"),
        (DIALECTS["decimal commas"].replace("30,5", "1.200"), {}, "'1.200' in 'stock', but its '.' may mark"),
        (CLEAN.replace("b,9", "b,8"), {"time": "stock"}, "row 4 .* has the same time"),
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


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("x,a\n950,0\n1.200,0", None, 1.2),
        ("x;a;other\n950;0;2.5\n1.200;0;1", None, 1.2),
        ("x;a;other\n950;0;2,5\n1,200;0;1", None, 1.2),
        ("x;a;other\n950;0;2,5\n1.200;0;1", None, None),
        ("x;a\n950;0\n1.200;0", None, None),
        ("x;a\n" + "0,5;0\n" * 2000 + "1.200;0", None, None),
        ("x;a\n" + "1,125;0\n" * 2000 + "0,5;0", None, 0.5),
        ("x;a\n950;0\n1.200;0", ",", 1200),
        ("x;a\n950;0\n1.200;0", ".", 1.2),
        ("x;a\n950;0\n-1\u202f234,5;0", ",", -1234.5),
        ('x,a\n950,0\n"1,234,567.5",0', ".", 1234567.5),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_mark_before_three_digits_is_settled_by_the_table_or_by_decimal(tmp_path, text, decimal, expected):
    (path := tmp_path / "log.csv").write_text(text, "utf-8")
    model = Dataset.from_table({"x": [0.5], "a": [0]}, observation="x", action="a")
    for call in (
        lambda: Dataset.from_table(path, observation=["x"], action="a", decimal=decimal).observations,
        lambda: model.encode(path, decimal=decimal),
    ):
        if expected is None:
            with pytest.raises(ValueError, match=r"'1\.200' in 'x', .* pass decimal="):
                call()
        else:
            assert call()[-1, 0] == np.float32(expected)


def in_time(times, **arguments):
    table = pd.DataFrame({"e": 1, "t": times, "a": range(3)}).iloc[[2, 0, 1]]
    return Dataset.from_table(table, action="a", episode="e", time="t", **arguments).actions.tolist()


@pytest.mark.parametrize(
    "times",
    [
        ["2024-10-27T02:20:00+02:00", "2024-10-27T02:40:00+02:00", "2024-10-27T02:00:00+01:00"],
        ["2024-01-01 09:00:00 UTC", "2024-01-01 09:00:00.5 UTC", "2024-01-01 10:00:00 UTC"],
        ["2024/1/9 9:00", "2024/1/9 10:00", "2024/1/10"],
        ["9,5", "10", "10,25"],
        pd.period_range("2023Q4", periods=3, freq="Q"),
        pd.date_range("2024-10-27 02:20+02:00", periods=3, freq="30min").tz_convert("Europe/Berlin"),
        pd.date_range("2024-01-09", periods=3).date,
        pd.to_timedelta([9, 10, 100], "s"),
    ],
)
def test_times_of_every_kind_give_the_true_order(times):
    assert in_time(times) == [0, 1, 2]


@pytest.mark.parametrize(
    ("times", "time_format"),
    [
        (["30/01/24", "31/01/24", "01/02/24"], "%d/%m/%y"),
        (["01/02/2024", "01/03/2024", "02/01/2024"], "%m/%d/%Y"),
        (["2024-03-01 12:30 AM", "2024-03-01 11:00 AM", "2024-03-01 02:00 PM"], "%Y-%m-%d %I:%M %p"),
    ],
)
def test_other_dates_need_their_format(times, time_format):
    with pytest.raises(ValueError, match=f"'{times[2]}' in 't', .* time_format="):
        in_time(times)
    assert in_time(times, time_format=time_format) == [0, 1, 2]


def test_times_with_and_without_an_offset_are_refused():
    with pytest.raises(ValueError, match="only some times have a UTC offset"):
        in_time(["2024-01-01 09:00", "2024-01-01 09:30+01:00", "2024-01-01 10:00"])


def test_objects_in_a_data_frame_keep_their_values():
    rewards = pd.Series([0] * 3000 + [0.4, Decimal("0.1"), "2.5", np.float32(3)], dtype=object)
    frame = pd.DataFrame({"unused": pd.Period("2024-01"), "a": pd.cut(np.arange(3004) % 2, [-1, 0, 1]), "r": rewards})
    data = Dataset.from_table(frame, action="a", reward="r")
    assert data.rewards[-5:].tolist() == [0, 0.4, 0.1, 2.5, 3] and data.labels == {"a": ["(-1, 0]", "(0, 1]"]}
    for table in (lists := pd.DataFrame({"a": [[0, 1], [1, 0]]}), pa.table(lists)):
        with pytest.raises(ValueError, match="'a' holds a list in each cell"):
            Dataset.from_table(table, action="a")


def test_labels_that_look_the_same_are_one_and_those_listed_are_taken_as_they_are():
    cells = ["top up", "top\u00a0up", "top  up\u200b", "caf\u00e9", "cafe\u0301", "bin #1"]
    data = Dataset.from_table({"a": cells}, action="a")
    assert (data.labels["a"], data.actions.tolist()) == (["bin #1", "caf\u00e9", "top up"], [2, 2, 2, 1, 1, 0])
    data = Dataset.from_table({"a": ["NA", "0,5", "TRUE"]}, action="a", labels={"a": [True, 0.5, "NA"]})
    assert data.actions.tolist() == [2, 1, 0]


@pytest.mark.parametrize("cell", ["NA", "140 kg", None, pd.Timestamp("2024-01-01")])
def test_encode_refuses_what_is_no_number_in_a_column_of_numbers(cell):
    data = Dataset.from_table({"weight": [70.5], "dose": [0]}, observation=["weight"], action="dose")
    for rows in ([cell], [80, cell]):
        with pytest.raises(ValueError, match=f"row {len(rows)} .* in 'weight'"):
            data.encode({"weight": rows})


@pytest.mark.parametrize(("observation", "cells"), [(["x"], [[np.nan]]), (["x"], [[None]]), ("x", [0, 0.5])])
def test_predict_checks_an_array_of_objects_as_one_of_floats(observation, cells):
    model = KLPPO("MlpPolicy", Dataset.from_table({"x": [0, 1], "a": [0, 1]}, observation=observation, action="a"))
    with pytest.raises(ValueError, match=r"observation .*is (nan|0\.5)"):
        model.predict(np.array(cells, object))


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
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"\[data\]"):
        Dataset.from_table({"a": [0]}, action="a")
