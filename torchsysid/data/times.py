"""Time columns: numbers, or dates in any spelling that has one reading."""

from __future__ import annotations

import contextlib
import datetime
import re
from typing import Any

import numpy as np
import pandas as pd

from torchsysid.data.cells import Locate, is_missing, number, numbers

_CLOCK = re.compile(r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[ap]m)?", re.IGNORECASE)
_YEAR_FIRST = re.compile(r"\d{4}([-/.]\d|\d{4}[T ])")
_ALL_DIGITS = re.compile(r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d\d)(?!\d),?")
_MONTH_NAME = re.compile(r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_ZONE = re.compile(r":\d\d(\.\d+)? ?(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$")
_DAY = np.timedelta64(1, "D")
FEW = 200


def parse_times(
    values: Any, locate: Locate, date_format: str | None
) -> tuple[np.ndarray, pd.DatetimeIndex | None]:
    """A time column as float64, and its dates if it holds dates. They count in days from the earliest."""
    dates = _dates(values, locate, date_format)
    if dates is not None:
        utc = (dates if dates.tz is None else dates.tz_convert(None)).to_numpy()
        times = (utc - np.fmin.reduce(utc)) / _DAY
    elif values.dtype.kind == "m":
        times = np.array(pd.TimedeltaIndex(values) / _DAY, dtype=np.float64)
    else:
        times = numbers(values, locate)
    missing = np.isnan(times)
    if missing.any():
        raise ValueError(
            f"{locate(int(missing.argmax()))}: the time is missing. Fill it in or delete the row"
        )
    return times, dates


def _dates(values: Any, locate: Locate, date_format: str | None) -> pd.DatetimeIndex | None:
    kind = values.dtype.kind
    if kind == "M":
        return pd.DatetimeIndex(values, copy=False)
    if kind in "biufm" and date_format is None:
        return _compact_dates(values) if kind in "iuf" else None
    first = next((cell for cell in values if not is_missing(cell)), None)
    if isinstance(first, pd.Period):
        return pd.PeriodIndex(values).to_timestamp()
    if first is None or (date_format is None and number(first) is not None):
        return None
    if isinstance(first, str) and (dates := _at_once(values, first, locate, date_format)) is not None:
        return dates
    text = pd.Series([None if is_missing(cell) else _text(cell) for cell in values], dtype=object)
    readings = {date_format: _parse(text, date_format)} if date_format else _readings(text, locate)
    return _only_reading(readings, text, locate) if readings else None


def _at_once(
    cells: np.ndarray, first: str, locate: Locate, date_format: str | None
) -> pd.DatetimeIndex | None:
    """The dates without a look at each cell, if they are all spelt alike. What is wrong shows cell by cell."""
    dates = None
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        if date_format or _YEAR_FIRST.match(first):
            dates = _parse(cells, date_format or "ISO8601")
        elif len(cells) > FEW and _ALL_DIGITS.match(first) and " " in first:
            dates = _days_and_clocks(cells, locate)
    return None if dates is None or dates.hasnans else dates


def _days_and_clocks(cells: np.ndarray, locate: Locate) -> pd.DatetimeIndex | None:
    """Both repeat in a long column, so each is read once."""
    (day, days), (clock, clocks) = (
        pd.factorize(np.array([cell.partition(" ")[k] for cell in cells], dtype=object)) for k in (0, 2)
    )
    dates, times = _dates(days, locate, None), _dates("2000-01-01 " + clocks, locate, None)
    return (
        None if dates is None or times is None else times[clock] + (dates - pd.Timestamp("2000-01-01"))[day]
    )


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return " ".join(str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).split())


def _compact_dates(values: np.ndarray) -> pd.DatetimeIndex | None:
    """Dates written as 20120131. Taken as numbers, they would put 70 days between two months."""
    if (
        not (values[0] >= 18000101 and values.min() >= 18000101 and values.max() <= 22001231)
        or (values % 1).any()
    ):
        return None
    dates = _parse(pd.Series(values.astype(np.int64).astype(str)), "%Y%m%d")
    return None if dates.hasnans else dates


def _parse(text: pd.Series | np.ndarray, date_format: str) -> pd.DatetimeIndex:
    """NaT where a cell does not fit. Dates with offsets, which summer time changes, become UTC."""
    dates = pd.to_datetime(np.asarray(text), format=date_format, errors="coerce", utc=True, cache=False)
    first = next((cell for cell in text if isinstance(cell, str)), "")
    return dates if _ZONE.search(first.strip()) else dates.tz_localize(None)


def _parse_year_first(text: pd.Series) -> pd.DatetimeIndex:
    dates = _parse(text, "ISO8601")
    # "mixed" also takes clocks such as 1:05 PM, but is many times slower.
    return _parse(text.where(text.str.match(_YEAR_FIRST, na=False)), "mixed") if dates.hasnans else dates


def _readings(text: pd.Series, locate: Locate) -> dict[str, pd.DatetimeIndex]:
    """The column in each order of day, month and year that its first cell allows."""
    row = int(text.notna().argmax())
    first = text[row]
    if _CLOCK.fullmatch(first):
        raise ValueError(
            f"{locate(row)}: {first!r} is a clock time, which gives neither a date nor the model's unit of "
            "time. Write numbers or full dates such as 2024-01-31 14:05, or number the rows with time=None"
        )
    if _YEAR_FIRST.match(first):
        return {"%Y-%m-%d": _parse_year_first(text)}
    if digits := _ALL_DIGITS.match(first):
        mark, year = first[digits.end(1)], "%Y" if len(digits[3]) == 4 else "%y"
        orders = [("%d", "%m", year)]
        if mark != ".":  # nobody who writes dots puts the month first
            orders += [("%m", "%d", year)] + [("%y", "%m", "%d")] * (year == "%y" and len(digits[1]) == 2)
        return {mark.join(order): _parse_in_order(text, order) for order in orders}
    if _MONTH_NAME.search(first) and re.search(r"\d{4}|\d\D+\d\d", first):
        return {"%d %b %Y": _parse(text.where(text.str.contains(_MONTH_NAME, na=False)), "mixed")}
    return {}


def _parse_in_order(text: pd.Series, order: tuple[str, ...]) -> pd.DatetimeIndex:
    def year_first(cell: str) -> str:
        digits = _ALL_DIGITS.match(cell)
        if digits is None:
            return cell if _YEAR_FIRST.match(cell) else "?"
        part = {code[1].lower(): int(group) for code, group in zip(order, digits.groups(), strict=True)}
        year = part["y"] + (0 if part["y"] > 99 else 2000 if part["y"] < 69 else 1900)
        return f"{year}-{part['m']:02}-{part['d']:02}{cell[digits.end() :]}" if part["m"] <= 12 else "?"

    rewritten = text.map(year_first, na_action="ignore").astype(object)
    return _parse_year_first(rewritten)


def _only_reading(readings: dict[str, pd.DatetimeIndex], text: pd.Series, locate: Locate) -> pd.DatetimeIndex:
    present = text.notna().to_numpy()
    failed = {name: dates.isna() & present for name, dates in readings.items()}
    whole = [name for name in readings if not failed[name].any()]
    if not whole:
        row = int(min(failed.values(), key=np.sum).argmax())
        raise ValueError(
            f"{locate(row)}: {text[row]!r} is not a date in the form of the column. Correct the cell, or "
            "state the form, as in date_format='%d/%m/%Y %H:%M'"
        )
    dates = readings[whole[0]]
    for name in whole[1:]:
        differs = (readings[name] != dates) & present
        if differs.any():
            row = int(differs.argmax())
            clock = " %H:%M:%S"[: 3 * text[row].count(":") + 3] if ":" in text[row] else ""
            raise ValueError(
                f"{locate(row)}: the date {text[row]!r} is ambiguous: it may be {dates[row]:%d %B %Y} or "
                f"{readings[name][row]:%d %B %Y}. Pass date_format='{whole[0]}{clock}' or "
                f"date_format='{name}{clock}'"
            )
    last = int(dates.argmax())
    if dates.max().year - dates.min().year > 90 and not re.search(r"\d{4}", text[last]):
        raise ValueError(f"{locate(last)}: the century of {text[last]!r} is ambiguous. Write years in full")
    return dates
