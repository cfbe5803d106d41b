"""How often the rows of a time series come: their step, and the days and hours that have any."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd

from fedtrain.system.overrides import overridable

DAY = 86400.0
_MONTH = 30.44 * DAY
_EVERY_DAY = "1111111"
_FEWEST_DAYS = 3  # With fewer, the hours that have rows say nothing of the other days.
_DAYS_OF_A_MONTH = (pd.offsets.MonthEnd, pd.offsets.BMonthEnd, pd.offsets.BMonthBegin)


@dataclasses.dataclass(frozen=True)
class Frequency:
    """The usual time from one row to the next. Time stands still outside the open days and hours.

    Attributes:
      step: that time, in seconds if the times are dates.
      weekdays: NumPy's mask of the days from Monday on that have rows, such as 1111100.
      opens: the second of the day at which the rows begin.
      closes: one step after the last row of a day.
    """

    step: float = 0.0
    weekdays: str = _EVERY_DAY
    opens: float = 0.0
    closes: float = DAY

    @property
    def is_always_open(self) -> bool:
        return self == Frequency(self.step)

    def pauses(self, seconds: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Returns the open time from each row to the next. `offsets` are those from UTC."""
        if self.is_always_open:
            return np.diff(seconds)
        elapsed, is_open = self._open_time(seconds + offsets)
        return np.where(is_open[:-1] & is_open[1:], np.diff(elapsed), np.diff(seconds))

    def later(self, clock: np.ndarray, steps: int) -> np.ndarray:
        """Returns the dates `steps` after these, all in seconds on the rows' own clock."""
        if not self.is_always_open:
            elapsed, is_open = self._open_time(clock)
            days, rest = np.divmod(elapsed + steps * self.step, self.closes - self.opens)
            day = np.busday_offset("1970-01-01", days.astype(int), "forward", self.weekdays)
            later = day.astype(np.int64) * DAY + self.opens + rest
            return np.where(is_open, later, clock + steps * self.step)
        months, moments = round(self.step / _MONTH), pd.to_datetime(clock, unit="s")
        if not months or abs(self.step / months - _MONTH) > 3 * DAY:
            return clock + steps * self.step
        anchors = [kind for kind in _DAYS_OF_A_MONTH if (moments + kind(0) == moments).all()]
        if not anchors and moments.day_of_week.nunique() == 1 < moments.day.nunique():
            return clock + steps * self.step  # Four weeks are not a month.
        offset = anchors[0](months * steps) if anchors else pd.DateOffset(months=months * steps)
        return (moments + offset - pd.Timestamp(0)).total_seconds().to_numpy()

    def _open_time(self, clock: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the open seconds from 1970 to each time, and whether that time is open."""
        days, second = np.divmod(clock, DAY)
        dates = days.astype(np.int64).astype("datetime64[D]")
        # NumPy would count backwards from 1970 by another rule, so this counts from a far Monday.
        first = np.datetime64("0001-01-01")
        before = np.busday_count(first, [np.datetime64("1970-01-01")], self.weekdays)
        elapsed = (np.busday_count(first, dates, self.weekdays) - before) * (
            self.closes - self.opens
        )
        is_open = np.is_busday(dates, self.weekdays) & (self.opens <= second)
        return elapsed + second - self.opens, is_open & (second < self.closes)


def usual(pauses: np.ndarray) -> float:
    return float(np.quantile(pauses, 0.5, method="lower")) if len(pauses) else 0.0


@overridable
def with_open_times(step: float, clock: np.ndarray) -> Frequency:
    """Finds the days and hours that have rows. `step` is the usual pause, weekends and all."""
    days, seconds = np.divmod(clock, DAY)
    found = Frequency(step)
    if 0 < step < 6 * DAY and np.ptp(days) >= 7:
        has_rows = np.isin(np.arange(7), (days + 3) % 7)  # 1970 began on a Thursday.
        found = Frequency(step, "".join(map(str, has_rows.astype(int))))
    opens, closes = float(seconds.min()), float(seconds.max()) + step
    if step and closes - opens <= DAY - step and len(pd.unique(days)) >= _FEWEST_DAYS:
        found = dataclasses.replace(found, opens=opens, closes=closes)
    return found


def common(each: list[Frequency]) -> Frequency:
    """Returns the frequency of several sites, which is open whenever one of them is."""
    weekdays = "".join(map(max, zip(*(own.weekdays for own in each))))
    opens, closes = min(own.opens for own in each), max(own.closes for own in each)
    return Frequency(float(np.median([own.step for own in each])), weekdays, opens, closes)
