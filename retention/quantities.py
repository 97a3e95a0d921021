"""Exact times and prices, and how they are written for people.

Every time in this package is a whole number of microseconds, and every price a `Fraction`, so
that an age of 3.001 s is never a hit under a timeout of 3 s and ties are ties.
"""

import decimal
from fractions import Fraction

from specjax.io.errors import UserError, require

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MONTH = 730 * HOUR
LONGEST = 2**48  # Nearly nine years. No log and no timeout is longer, which keeps sums in range.
GIB = 2**30

# In the order in which a value is tried. A flag takes the first, which keeps every digit.
Number = str | Fraction | decimal.Decimal | int | float


def exact(value: Number, name: str) -> Fraction:
    """A finite, non-negative number as written: the float 0.1 is one tenth."""
    problem = f"{name} should be a finite number, zero or more, such as 0.001; got {value!r}."
    if not isinstance(value, Fraction):
        try:
            written = decimal.Decimal(str(value).strip())
        except decimal.InvalidOperation:
            raise UserError(problem) from None
        require(written.is_finite(), problem)
        require(-1000 <= written.adjusted() <= 100, f"{name} should lie within 1e-1000 and 1e100.")
        value = Fraction(written)
    require(value >= 0, problem)
    return value


def microseconds(seconds: Number, name: str) -> int:
    time = round(exact(seconds, name) * SECOND)
    require(time <= LONGEST, f"{name} is in seconds, and {seconds} s is more than eight years.")
    return time


def amount(value: float | Fraction) -> str:
    return f"{float(value):,.0f}" if value >= 100 else f"{float(value):.3g}"


def memory(blocks: float | Fraction, block_bytes: int | None) -> str:
    """In GiB, where the size of a block is known."""
    return (
        f"{amount(blocks * block_bytes / GIB)} GiB" if block_bytes else f"{amount(blocks)} blocks"
    )


def duration(seconds: float, digits: int = 6) -> str:
    """A time in the largest unit that it fills twice: `90 s`, `5 min`, `2.5 h`."""
    if seconds * SECOND >= LONGEST:
        return "no limit"
    for name, unit in (("days", DAY), ("h", HOUR), ("min", MINUTE)):
        if seconds * SECOND >= 2 * unit:
            return f"{seconds * SECOND / unit:.3g} {name}"
    return f"{seconds:.{digits}g} s"
