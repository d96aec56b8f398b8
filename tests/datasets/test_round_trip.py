"""A random table, written in a random dialect, is read back as it was."""

import csv
import io
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sb3_softrl import Dataset

# In the order in which labels are sorted.
LABELS = ['5" nail', "=A1", "a, b", "a;b", "bin #1", "café", "it's", "x|y", "寸稻"]
NOTES = ["", "ok", "# late", 'say "when"', "one,\ntwo;\n", "NA", "tab\there"]
NAMES = ["shop", "when", "weight, kg", 'the "choice"', "profit; net", "done", "note"]
ROLES = dict(zip(["episode", "time", "observation", "action", "reward", "terminated"], NAMES, strict=False))


def random_log(rng):
    """The arrays of a dataset, and the rows that hold them."""
    lengths = rng.integers(1, 6, rng.integers(1, 8))
    ids, ended = np.repeat(np.arange(len(lengths)), lengths), rng.random(len(lengths)) < 0.5
    done = np.zeros(n := len(ids), bool)
    done[np.cumsum(lengths) - 1] = ended
    weights, rewards = (rng.normal(size=(2, n)) * 10.0 ** rng.integers(-6, 7, (2, 1))).round(rng.integers(9))
    weights[0] = 0.5  # This shows which mark is the decimal one.
    actions, minutes = rng.integers(len(LABELS), size=n), np.cumsum(rng.integers(1, 3000, n))
    times = [datetime(2024, 1, 30, tzinfo=timezone.utc) + timedelta(minutes=int(one)) for one in minutes]
    columns = [[f"s{one}" for one in ids], times, weights.tolist(), [LABELS[one] for one in actions], rewards.tolist()]
    rows = list(zip(*columns, done.tolist(), rng.choice(NOTES, n).tolist(), strict=True))
    # Episodes are numbered by their first rows, so only the other rows are shuffled.
    first = np.cumsum(lengths) - lengths
    order = [*first, *rng.permutation(np.delete(np.arange(n), first))]
    arrays = {"observations": np.float32(weights)[:, None], "rewards": rewards, "episode_lengths": lengths}
    return arrays | {"terminated": ended}, [LABELS[one] for one in actions], [rows[at] for at in order]


def in_a_random_dialect(rng, rows):
    def pick(*options):
        return options[rng.integers(len(options))]

    mark, flags, zoned, space = (
        pick(".", ","),
        pick("FT", "01", ("no", "Yes"), ("FALSE", "TRUE")),
        pick(0, 1),
        pick("", " "),
    )

    def spell(cell):
        if isinstance(cell, datetime):
            return cell.astimezone(timezone(timedelta(hours=pick(-5, 0, 9)))).isoformat() if zoned else f"{cell:%F %R}"
        if isinstance(cell, str):
            return pick(cell, cell.replace(" ", "\u00a0").replace("é", "e\u0301"))
        return flags[cell] if isinstance(cell, bool) else repr(cell).replace(".", mark)

    file, order, extra = io.StringIO(), rng.permutation(len(NAMES)), pick([], [""])
    quoting, end = pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), pick("\n", "\r\n")
    writer = csv.writer(file, delimiter=(separator := pick(*",;\t|")), quoting=quoting, lineterminator=end)
    writer.writerows(pick([], [["Orders, week 3"], []], [["# shop", "7"]]))
    for row in [NAMES, *rows]:
        writer.writerow([space + spell(row[at]) + space for at in order] + extra)
        writer.writerows(pick(*[[]] * 9, [[]], [[""] * len(NAMES)], [[NAMES[at] for at in order] + extra]))
    # Between commas, a cell like "1,250" is ambiguous whatever the other columns hold.
    decimal = mark if mark == separator else pick(None, None, mark)
    return (pick("", "\ufeff") + file.getvalue().removesuffix(pick("", end))).encode(), decimal


@pytest.mark.parametrize("seed", range(4))
def test_a_random_table_in_a_random_dialect_is_read_back(tmp_path, seed):
    rng, path = np.random.default_rng(seed), tmp_path / "log.csv"
    for _ in range(25):
        arrays, actions, rows = random_log(rng)
        text, decimal = in_a_random_dialect(rng, rows)
        path.write_bytes(text)
        data = Dataset.from_table(path, **ROLES, decimal=decimal)
        for name, expected in arrays.items():
            assert_array_equal(getattr(data, name), expected, name)
        assert (labels := data.labels[ROLES["action"]]) == [label for label in LABELS if label in actions]
        assert [labels[code] for code in data.actions] == actions
        assert_array_equal(data.encode(path, decimal=decimal)[:, 0], np.float32([row[2] for row in rows]))


def test_stray_quotes_are_refused_or_lose_no_row(tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "log.csv", 0
    for _ in range(100):
        cells = np.array([[str(row), "ok", "fine"] for row in range(8)], object)
        cells[rng.integers(8, size=3), rng.integers(1, 3, 3)] = rng.choice(
            ['"rush', 'a 5" nail', '"done"', '"', '5"'], 3
        )
        path.write_text("a,note,more\n" + "\n".join(map(",".join, cells)))
        try:
            assert Dataset.from_table(path, action="a").actions.tolist() == list(range(8))
        except ValueError as error:
            assert "quote" in str(error)
            refused += 1
    assert 0 < refused < 100


def test_a_wide_table_is_read_back(tmp_path):
    pixels, names = np.random.default_rng(0).integers(256, size=(20, 785)), [f"p{index}" for index in range(785)]
    np.savetxt(tmp_path / "log.csv", pixels, "%d", ",", header=",".join(names), comments="")
    data = Dataset.from_table(tmp_path / "log.csv", observation=names[1:], action="p0")
    assert_array_equal(np.column_stack([data.actions, data.observations]), pixels)
