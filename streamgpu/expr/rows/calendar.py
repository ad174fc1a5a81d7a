"""The proleptic Gregorian calendar, by Howard Hinnant's method. Days are counted from 1970-01-01.

Years are taken to start in March, which puts the leap day last, and repeat in eras of 400.
"""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.kernels.lang import inline

ERA_DAYS = 146_097
"""The days in 400 years, after which the calendar repeats."""
EPOCH_DAY = 719_468
"""1970-01-01, in days from 0000-03-01."""
EPOCH_YEAR = 1970
SMALL = (1 << 18) - 1
"""A mask that changes no count of days in an era. It shows the compiler that a division needs no sign or width."""


def civil(days: int) -> tuple[int, int, int]:
    """Return the year, month and day."""
    era = (days + EPOCH_DAY) // ERA_DAYS
    day_of_era = (days + EPOCH_DAY - era * ERA_DAYS) & SMALL
    year_of_era = ((day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) & SMALL) // 365
    day_of_year = (day_of_era - (365 * year_of_era + year_of_era // 4 - year_of_era // 100)) & SMALL
    from_march = (5 * day_of_year + 2) // 153
    month = from_march + choose(from_march < 10, 3, -9)
    return era * 400 + year_of_era + choose(month <= 2, 1, 0), month, day_of_year - (153 * from_march + 2) // 5 + 1


def first_day(months: int) -> int:
    """Return the first day of a month, which is counted from January 1970."""
    from_march = months + 12 * EPOCH_YEAR - 2
    year = from_march // 12
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * (from_march - 12 * year) + 2) // 5 - EPOCH_DAY


@inline
def year_of(days: int) -> int:
    return civil(days)[0]


@inline
def month_of(days: int) -> int:
    return civil(days)[1]


@inline
def day_of(days: int) -> int:
    return civil(days)[2]


@inline
def weekday_of(days: int) -> int:
    """Monday is 1. The epoch was a Thursday."""
    return (days + 3) % 7 + 1


@inline
def ordinal_day_of(days: int) -> int:
    return days - first_day(12 * (year_of(days) - EPOCH_YEAR)) + 1


def truncate_to_months(days: int, every: int) -> int:
    year, month, _ = civil(days)
    months = 12 * (year - EPOCH_YEAR) + month - 1
    # From year 0, so that "10y" gives decades and "100y" centuries.
    return first_day(months - (months + 12 * EPOCH_YEAR) % every)


def add_months(days: int, months: int) -> int:
    """A day that the month lacks becomes its last."""
    year, month, day = civil(days)
    months += 12 * (year - EPOCH_YEAR) + month - 1
    return min(first_day(months) + day, first_day(months + 1)) - 1


def months_between(start: int, end: int, per_day: int) -> int:
    """The most months that can be added to the earlier of two times without passing the later, signed."""
    early, late = min(start, end), max(start, end)
    first, last = civil(early // per_day), civil(late // per_day)
    months = 12 * (last[0] - first[0]) + last[1] - first[1]
    months -= choose(add_months(early // per_day, months) * per_day + early % per_day > late, 1, 0)
    return choose(start <= end, months, -months)


@inline
def thursday_of(days: int) -> int:
    """The day that decides which year and which of its weeks an ISO week is."""
    return days - weekday_of(days) + 4
