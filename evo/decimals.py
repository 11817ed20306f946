"""Short decimals for the constants of printed rules."""

import math


def shortest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`, and of those the nearest to their middle."""
    low, high = float(low), float(high)
    middle = low / 2 + high / 2
    if low <= 0 <= high:
        return 0.0
    magnitude = math.floor(math.log10(max(abs(low), abs(high))))
    rounded = (round(middle, places) for places in range(max(-magnitude, -307), 17 - magnitude))
    return next((number for number in rounded if low <= number <= high), middle)


def between(low: float, high: float) -> float:
    """A short number in the middle half of the gap between two values."""
    quarter = high / 4 - low / 4
    return shortest(low + quarter, high - quarter)
