"""Dates as people save them, and the features that they become."""

from datetime import UTC, datetime

import duckdb
import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbed.engine import UsageError
from torchbed.extras.tables.data import Table
from torchbed.extras.tables.features import Features

DAYS = pandas.date_range("2019-12-25", periods=60, freq="11D")
MOMENTS = DAYS + pandas.to_timedelta(np.arange(60) * 97 % 1440, "min")


def write(folder, cells):
    pandas.DataFrame({"day": cells, "y": np.arange(len(cells)) ** 0.5}).to_csv(
        path := folder / "a.csv", index=False
    )
    return str(path)


def load(path, **options):
    data = Table(path, "y", regression=True, val_fraction=0, test_fraction=0, **options)
    return data, data.setup(None)


def seconds(moments):
    return [moment.replace(tzinfo=UTC).timestamp() for moment in moments]


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%-m/%-d/%Y"),
        *("%-m/%-d/%y", "%-d-%b-%y", "%d %B %Y", "%b %-d, %Y", "%A, %B %-d, %Y", "%B %-dth %Y"),
        *("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S.%fZ", "%-m/%-d/%Y %-I:%M %p", "%d.%m.%Y, %H:%M"),
        *("%a, %d %b %Y %H:%M:%S GMT", " %Y-%m-%d %H:%M:%S +0000"),
    ],
)
def test_each_spelling_gives_the_same_moments(tmp_path, form):
    moments = MOMENTS if "%M" in form else DAYS
    data, _ = load(write(tmp_path, [*moments.strftime(form), "n/a"]))
    np.testing.assert_array_equal(data.train.raw[:, 0], [*seconds(moments), np.nan])


def test_a_zone_counts_and_parquet_keeps_its_dates(tmp_path):
    local = MOMENTS.tz_localize("UTC").tz_convert("Europe/Berlin")
    assert load(write(tmp_path, local))[0].train.raw[:, 0].tolist() == seconds(MOMENTS)
    path = str(tmp_path / "a.parquet")
    duckdb.read_csv(write(tmp_path, MOMENTS)).write_parquet(path)
    assert load(path)[0].train.raw[:, 0].tolist() == seconds(MOMENTS)


@settings(max_examples=40)
@given(
    st.lists(st.dates(datetime(1990, 1, 1).date(), datetime(2030, 1, 1).date()), min_size=2),
    st.sampled_from(["dmY", "mdY", "dmy", "mdy", "ymd"]),
    st.sampled_from("-/."),
)
def test_a_date_is_read_rightly_or_refused(tmp_path_factory, days, letters, mark):
    moments = pandas.DatetimeIndex(days)
    cells = moments.strftime(mark.join(f"%{letter}" for letter in letters))
    path = write(tmp_path_factory.mktemp("dates"), cells)
    try:
        data, _ = load(path)
    except UsageError as error:
        assert f"data.date_order={letters.lower()}" in str(error)
        data, _ = load(path, date_order=letters.lower())
    assert data.train.raw[:, 0].tolist() == seconds(moments)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["01/01/2020", "01/02/2020"], "row 3 .*date_order=dmy or data.date_order=mdy"),
        (["2020-01-01", "2020-02-30"], "row 3 .*no date"),
        (["2020-01-01", "2020-01-02", "soon"], "row 4 .*data.missing"),
        (["13/01/2020", "01/13/2020"], "row 3 .*alike"),
        (["4. März 2001", "5. Mai 2001"], "row 2 .*data.ignore"),
        (["4-Mar-55", "4-Mar-75"], "row 2 .*century"),
    ],
)
def test_dates_that_are_unclear_are_refused(tmp_path, cells, words):
    with pytest.raises(UsageError, match=words):
        load(write(tmp_path, cells))


@pytest.mark.parametrize("order", [None, "dmy"])
def test_a_slip_does_not_turn_the_order_round(tmp_path, order):
    with pytest.raises(UsageError, match="date_order"):
        load(write(tmp_path, ["27/02/21", "31/02/21"]), date_order=order)


def test_a_date_can_mean_that_there_is_none(tmp_path):
    data, _ = load(write(tmp_path, ["1970-01-02", "9999-12-31"]), missing=["9999-12-31"])
    np.testing.assert_array_equal(data.train.raw[:, 0], [86400, np.nan])


def test_decimal_years_stay_numbers(tmp_path):
    assert load(write(tmp_path, [2019.1, 2019.5]))[0].train.raw[:, 0].tolist() == [2019.1, 2019.5]


def test_new_rows_have_the_trainings_order_only_if_it_had_one(tmp_path):
    def read(form):
        spec = load(write(tmp_path, DAYS.strftime(form)))[1]
        return Table.read_inputs(write(tmp_path, ["03/04/2021"]), spec).raw.item()

    expected = seconds([datetime(2021, 4, 3), datetime(2021, 3, 4)])
    assert [read("%d/%m/%Y"), read("%m/%d/%Y")] == expected
    with pytest.raises(UsageError, match="date_order"):
        read("%Y-%m-%d")


@pytest.mark.parametrize(
    ("step", "cycles"),
    [("YS", []), ("MS", ["year"]), ("D", ["year", "week"]), ("h", ["week", "day"])],
)
def test_a_date_becomes_its_trend_and_the_cycles_that_it_shows(tmp_path, step, cycles):
    moments = pandas.date_range("1700-01-01", periods=400, freq=step)
    (column,) = load(write(tmp_path, moments))[1]["columns"]
    assert column["cycles"] == cycles

    known = np.array(seconds(moments))
    times = np.array([known[7], known[-1] + 1e8, np.nan])
    trend = (np.array([known[7], known[-1], np.median(known)]) - known.mean()) / known.std()
    lengths = np.array([{"year": 365.2425, "week": 7, "day": 1}[name] for name in cycles])
    angles = 2 * np.pi * times[:, None] / 86400 / lengths
    expected = np.nan_to_num(np.column_stack([trend, np.sin(angles), np.cos(angles)]))
    found = Features([column])(torch.from_numpy(times)[:, None])
    np.testing.assert_allclose(found, expected, atol=1e-5)
